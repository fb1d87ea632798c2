"""Tables too large for memory, read one partition at a time."""
