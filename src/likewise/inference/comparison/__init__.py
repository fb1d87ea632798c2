"""Ranking of candidate models by their likelihood, with numerical errors."""
