"""Readers of table files, which keep cells as written until a column's role is known."""
