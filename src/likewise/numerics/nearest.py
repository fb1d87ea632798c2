"""Nearest-neighbour lookup on a line."""

import numpy as np

from likewise.numerics.arrays import Array


def find_nearest(sorted_values: Array, queries: Array) -> Array:
    """The index of the entry of `sorted_values` that is nearest to each of `queries`."""
    return np.searchsorted((sorted_values[1:] + sorted_values[:-1]) / 2, queries)
