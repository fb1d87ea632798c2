"""Decomposition of a NumPyro model's latents into independent sums and integrals."""
