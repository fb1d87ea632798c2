"""Engines for a non-Gaussian response, for which the field is a latent variable."""
