"""Batched linear algebra in which a failure affects only its own matrix."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from likewise.numerics.arrays import Array


def apply_or_nan(operation: Callable[..., Array], matrices: Array, *operands: Array) -> Array:
    """Apply a `numpy.linalg` operation to a batch, giving NaN for each matrix on which it fails.

    The result must have the shape of the last argument, as for `inv`, `cholesky` and `solve`.
    """
    arguments = (matrices, *operands)
    with suppress(np.linalg.LinAlgError):
        return operation(*arguments)
    result = np.full(arguments[-1].shape, np.nan)
    for index in np.ndindex(matrices.shape[:-2]):
        with suppress(np.linalg.LinAlgError):
            result[index] = operation(*(argument[index] for argument in arguments))
    return result
