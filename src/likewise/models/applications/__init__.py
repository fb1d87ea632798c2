"""Models for particular kinds of data."""
