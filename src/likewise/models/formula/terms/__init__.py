"""The latent terms of a formula."""
