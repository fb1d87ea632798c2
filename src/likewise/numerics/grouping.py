"""Rows that fall into groups, which are coded from zero."""

import numpy as np
from scipy import sparse

from likewise.numerics.arrays import Array


def make_group_sum_matrix(codes: Array, count: int | None = None) -> sparse.csc_array:
    """Return the matrix (groups, rows) that sums the rows of each group."""
    shape = count or codes.max() + 1, len(codes)
    return sparse.csc_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)), shape)


def rank_within_groups(codes: Array) -> Array:
    """Return the zero-based index of each row within its group."""
    order = np.argsort(codes, kind="stable")
    ordered, ranks = codes[order], np.empty(len(codes), np.intp)
    ranks[order] = np.arange(len(codes)) - np.searchsorted(ordered, ordered)
    return ranks
