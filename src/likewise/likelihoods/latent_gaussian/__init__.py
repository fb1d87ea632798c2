"""Engines for Gaussian latent variables that act on independent rows."""
