"""Integrals over latent variables by sampling and bridging."""
