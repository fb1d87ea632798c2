"""Optimiser, samplers, linear algebra and parameter transforms."""
