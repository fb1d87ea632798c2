"""Descriptive estimates, and any model, under a survey design."""
