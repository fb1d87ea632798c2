"""Simulators made from JAX functions, NumPyro functions and formula models."""
