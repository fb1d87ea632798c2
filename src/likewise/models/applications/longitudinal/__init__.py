"""Marginal models for repeated and clustered outcomes."""
