"""Empirical likelihood for estimating equations."""
