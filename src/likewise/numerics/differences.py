"""Finite differences, for the derivatives that have no closed form."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from likewise.numerics.arrays import Array


def approximate_jacobian(
    function: Callable[[Array], ArrayLike],
    x: Array,
    steps: ArrayLike = 1e-5,
    lower: ArrayLike = -np.inf,
    upper: ArrayLike = np.inf,
) -> Array:
    """Second-order differences, one-sided beside a bound. The last axis runs over `x`."""
    steps, lower, upper = (np.broadcast_to(bound, x.shape) for bound in (steps, lower, upper))

    def evaluate_shifted(shift: Array) -> Array:
        return np.asarray(function(x + shift), float)

    columns = []
    for i, shift in enumerate(np.diag(steps)):
        if lower[i] <= x[i] - steps[i] and x[i] + steps[i] <= upper[i]:
            difference = evaluate_shifted(shift) - evaluate_shifted(-shift)
        else:
            sign = 1 if x[i] - steps[i] < lower[i] else -1
            difference = sign * (
                4 * evaluate_shifted(sign * shift)
                - evaluate_shifted(2 * sign * shift)
                - 3 * evaluate_shifted(0 * shift)
            )
        columns.append(difference / (2 * steps[i]))
    return np.stack(columns, axis=-1) if columns else np.empty((*evaluate_shifted(x).shape, 0))


def make_inward_steps(x: Array, step: float, upper: Array) -> Array:
    """Return steps for first-order differences: forward, or backward next to an upper bound."""
    return np.where(x + step > upper, -step, step)
