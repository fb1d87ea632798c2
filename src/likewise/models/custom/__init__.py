"""User-defined models: NumPyro functions and plain JAX log-likelihoods."""

from likewise.models.custom.build import build_custom_model, restore_custom_model

__all__ = ["build_custom_model", "restore_custom_model"]
