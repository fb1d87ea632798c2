"""Row-wise application of a user's function that may be vectorised."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from likewise.numerics.arrays import Array


def apply_rowwise(
    evaluate_batch: Callable[[], Any], evaluate_row: Callable[[int], Any], count: int
) -> Array:
    """Return `evaluate_row(i)` for each of `count` rows, stacked.

    The result of `evaluate_batch()` is used instead if it agrees at the first, middle and last
    rows.
    """
    probes = sorted({0, count // 2, count - 1})
    expected = np.array([np.ravel(evaluate_row(i)) for i in probes], float)
    try:
        with warnings.catch_warnings(action="ignore"):
            batch_result = np.atleast_1d(np.asarray(evaluate_batch(), float))
    except Exception:  # The function is not required to be vectorised.
        batch_result = np.empty(0)
    for table in (batch_result, batch_result.T):
        if len(table) == count and table.size == count * expected.shape[1]:
            table = table.reshape(count, -1)
            if np.allclose(table[probes], expected, 1e-6, 1e-12, equal_nan=True):
                return table
    return np.array([np.ravel(evaluate_row(i)) for i in range(count)], float)
