"""Samplers that tune themselves, for a batch of densities at once.

Points have shape (count, n, dim): `n` for each of `count` densities.
"""
