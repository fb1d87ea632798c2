"""Besag's auto-models on a lattice or any graph, by pseudo-likelihood."""
