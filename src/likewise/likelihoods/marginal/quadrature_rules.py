"""A sequence of increasingly fine quadrature rules for approximately standard normal integrands.

The low levels are Gauss-Hermite rules, which are optimal for a nearly normal integrand. The high
levels are trapezoid rules after a double-exponential transform: they converge much faster for a
skewed integrand, and cover polynomial tails.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from likewise.numerics.arrays import Array

#: The numbers of nodes of the Gauss-Hermite levels.
_HERMITE_NODE_COUNTS = (3, 5, 7, 10, 14)
#: The step, and the number of steps on each side of zero.
_TRAPEZOID_GRIDS = (
    (0.4, 10),
    (0.29, 17),
    (0.21, 28),
    (0.14, 52),
    (0.08, 110),
    (0.04, 250),
    (0.01, 1050),
)
#: From this level on, refinement is expensive, so the blocks pool their tolerances.
_MIN_POOLED_TOLERANCE_LEVEL = 4
#: The number of nodes along each axis, by level.
NODE_COUNTS = np.array([*_HERMITE_NODE_COUNTS, *(2 * side + 1 for _, side in _TRAPEZOID_GRIDS)])


class QuadratureRule(NamedTuple):
    """The nodes and weights of one level."""

    #: (n, dim).
    nodes: Array
    #: Such that the integral of f is the sum of `exp(log_weights) * f(nodes)`.
    log_weights: Array


class RefinementResult(NamedTuple):
    """The log of each integral, with its error estimate."""

    value: Array
    #: The change from the previous level. The true error is usually far smaller.
    error: Array
    #: The level of each value.
    levels: Array


@cache
def get_rule(level: int, dim: int = 1) -> QuadratureRule:
    """Return the product rule of `level` in `dim` dimensions, in row-major order."""
    if level < len(_HERMITE_NODE_COUNTS):
        nodes, weights = hermegauss(_HERMITE_NODE_COUNTS[level])
        log_weights = np.log(weights) + nodes**2 / 2
    else:
        step, half_count = _TRAPEZOID_GRIDS[level - len(_HERMITE_NODE_COUNTS)]
        t = step * np.arange(-half_count, half_count + 1) / 3
        nodes = 2 * np.sinh(1.5 * np.sinh(t))
        log_weights = np.log(step * np.cosh(1.5 * np.sinh(t)) * np.cosh(t))
    grid = np.indices((len(nodes),) * dim).reshape(dim, -1).T
    return QuadratureRule(nodes[grid], log_weights[grid].sum(axis=1))


def find_max_level(dim: int, max_nodes: float) -> int:
    """Return the highest level with at most `max_nodes` nodes in `dim` dimensions, or -1."""
    return (
        int(np.searchsorted(dim * np.log(NODE_COUNTS), np.log(max(max_nodes, 1)), side="right")) - 1
    )


def refine_until_converged(
    apply_rule: Callable[[Array, int], Array],
    initial_levels: Array,
    max_level: int,
    tolerance: float,
    slack: float = 1,
) -> RefinementResult:
    """Refine each block from `initial_levels` until it changes by less than `tolerance`.

    `apply_rule(index, level)` returns the log integrals of the blocks at `index`. If only the total
    matters, a block may stop at `slack * tolerance` while the summed error is within tolerance.
    """
    levels = np.clip(initial_levels, 1, max_level)
    value, error = np.full(len(levels), np.nan), np.full(len(levels), np.inf)
    is_active = np.ones(len(levels), bool)
    for level in range(levels.min(initial=max_level) - 1, max_level + 1):
        index = np.flatnonzero(is_active & (levels <= level + 1))
        if not len(index):
            continue
        new_value = apply_rule(index, level)
        with np.errstate(invalid="ignore"):
            change = np.where(new_value == value[index], 0, np.abs(new_value - value[index]))
        error[index] = np.where(np.isnan(change), np.inf, change)
        value[index], levels[index] = new_value, np.maximum(levels[index], level)
        is_active &= error > tolerance
        within_slack = np.flatnonzero(
            is_active & (error <= slack * tolerance) & (level >= _MIN_POOLED_TOLERANCE_LEVEL)
        )
        within_slack = within_slack[np.argsort(error[within_slack])]
        is_active[within_slack] = (
            np.cumsum(error[within_slack]) > 0.8 * tolerance * len(levels) - error[~is_active].sum()
        )
    return RefinementResult(value, error, levels)


def logsumexp_and_softmax(log_terms: Array, axis: int = 0) -> tuple[Array, Array]:
    """Return the log-sum-exp and the softmax along `axis`. A NaN term has zero weight."""
    with np.errstate(invalid="ignore", divide="ignore"):
        maximum = np.fmax.reduce(log_terms, axis=axis, keepdims=True, initial=-1e300)
        weights = np.fmax(np.exp(log_terms - maximum), 0)
        total = weights.sum(axis=axis, keepdims=True)
        weights /= np.maximum(total, 1)
        return np.squeeze(maximum + np.log(total), axis), weights
