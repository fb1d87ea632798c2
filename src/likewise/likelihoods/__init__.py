"""Ways to get a likelihood."""
