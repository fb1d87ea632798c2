"""Likelihoods that integrate over latent variables."""
