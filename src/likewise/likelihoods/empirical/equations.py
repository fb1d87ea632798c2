"""The interface of estimating equations for empirical likelihood, and ways to extend them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from likewise.numerics.arrays import Array
from likewise.numerics.differences import approximate_jacobian
from likewise.numerics.parameters import Parameters


class Moments(NamedTuple):
    """The estimating functions at one point, and their derivatives in the working vector."""

    #: Shape (equations, rows).
    values: Array
    #: From weights on the rows, the Jacobian (equations, p) of the weighted totals.
    compute_total_jacobian: Callable[[Array], Array]
    #: From multipliers of the equations, the gradient (p, rows) of each row's combination.
    compute_row_gradients: Callable[[Array], Array]


class Equations(Protocol):
    """Functions of each row and the parameters, whose expectations are zero."""

    parameters: Parameters
    #: Whether they are affine in the working vector.
    is_linear: bool

    def evaluate(self, x: Array) -> Moments: ...


@dataclass
class FiniteDifferenceEquations:
    """Differentiates a `function` that returns values (rows, equations), such as scores."""

    function: Callable[[Array], Array]
    parameters: Parameters
    is_linear: bool = False

    def evaluate(self, x: Array) -> Moments:
        derivatives = approximate_jacobian(
            self.function, x, 1e-5, self.parameters.lower, self.parameters.upper
        )
        return Moments(
            np.ascontiguousarray(self.function(x).T),
            lambda weights: np.tensordot(weights, derivatives, 1),
            lambda multipliers: (multipliers @ derivatives).T,
        )


def append_constraints(moments: Moments, constraints: Array) -> Moments:
    """Append `constraints` (count, rows), which are equations with no parameters."""
    values, total_jacobian, row_gradients = moments
    return Moments(
        np.vstack([values, constraints]),
        lambda weights: np.pad(total_jacobian(weights), [(0, len(constraints)), (0, 0)]),
        lambda multipliers: row_gradients(multipliers[: len(values)]),
    )


def append_balancing_row(moments: Moments, shares: Array) -> Moments:
    """Append the row `-values @ shares`, which puts zero inside every convex hull."""
    values, total_jacobian, row_gradients = moments

    def append_row(matrix: Array) -> Array:
        return np.column_stack([matrix, -matrix @ shares])

    return Moments(
        append_row(values),
        lambda weights: total_jacobian(weights[:-1] - weights[-1] * shares),
        lambda multipliers: append_row(row_gradients(multipliers)),
    )
