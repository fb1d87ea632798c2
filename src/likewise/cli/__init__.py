"""Commands. No statistics."""
