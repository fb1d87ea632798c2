"""A check for single-precision arrays whose rounding has changed the data."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from likewise.errors import DataError

#: The largest accepted ratio of the spacing of float32 numbers to an array's standard deviation.
_MAX_RELATIVE_SPACING = 1e-3
#: Values whose last four significand bits are all zero, such as years, are taken to be exact.
_LOW_BITS = 0b1111


def check_precision(array: Any, description: str) -> None:
    """Raise DataError if `array` is float32, with a rounding error that is large for its spread."""
    if getattr(array, "dtype", None) != np.float32:
        return
    values = np.asarray(array)
    values = values[np.isfinite(values)]
    if not (values.view(np.uint32) & _LOW_BITS).any() or not np.ptp(values):
        return
    spacing, sd = np.spacing(np.abs(values).max()), values.std(dtype=float)
    if spacing > _MAX_RELATIVE_SPACING * sd:
        raise DataError(
            f"{description} is in single precision (float32), which rounds its values near "
            f"{values.mean(dtype=float):.3g} to multiples of {spacing:.3g}, while their standard "
            f"deviation is {sd:.3g}. JAX rounds an array that is created outside the function: "
            "keep the original as a float64 NumPy array."
        )


def check_constant_precision(jaxpr: Jaxpr) -> None:
    """Apply `check_precision` to every array that a traced function closes over."""
    for constant in _get_constants(jaxpr):
        check_precision(constant, f"A constant of shape {np.shape(constant)} in the function")


def _get_constants(jaxpr: Jaxpr) -> Iterator[Any]:
    yield from jaxpr.consts
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from _get_constants(inner)
