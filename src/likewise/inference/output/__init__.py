"""A fit as tables, as a page and as a saved file."""
