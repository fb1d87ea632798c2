"""The modes of a batch of blocks, and the normal approximations around them."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from likewise.errors import NotApplicableError
from likewise.likelihoods.marginal.integrands import Curvature, IntegrandBatch
from likewise.numerics.arrays import Array
from likewise.numerics.linalg.dense import DenseCurvature
from likewise.numerics.optimize import Evaluation, maximize
from likewise.numerics.parallel import make_rng
from likewise.numerics.reference_distributions import LOG_2PI


@dataclass(frozen=True)
class Modes:
    """The mode of each block, and the curvature at it."""

    #: (count, dim).
    location: Array
    #: The log density at `location`.
    value: Array
    #: A `DenseCurvature`, unless the blocks' `expand` gives a structured one.
    curvature: Curvature
    converged: Array

    def compute_laplace_values(self) -> Array:
        """Return the Laplace approximation to the log of each integral."""
        dim = self.location.shape[1]
        return self.value + (dim * LOG_2PI - self.curvature.log_determinant()) / 2

    def take(self, index: Array) -> Modes:
        assert isinstance(self.curvature, DenseCurvature)
        curvature = self.curvature.take(index)
        return Modes(self.location[index], self.value[index], curvature, self.converged[index])


def find_modes(
    blocks: IntegrandBatch,
    start: Array | None = None,
    tolerance: float = 1e-6,
    max_iterations: int = 100,
) -> Modes:
    """Maximise every block from `start`, (count, dim), or by default from its prior centre."""
    if start is None:
        start = blocks.sample_starts(1, make_rng(0))[0]

    def objective(points: Array, rows: Array) -> Evaluation:
        return _expand_with_differences(
            blocks if len(rows) == blocks.count else blocks.take(rows), points
        )

    optimum = maximize(objective, start, tolerance=tolerance, max_iterations=max_iterations)
    curvature: Curvature
    if isinstance(optimum.curvature, np.ndarray):
        curvature = DenseCurvature.from_matrices(optimum.curvature)
    elif blocks.count == 1:
        curvature = cast(Curvature, optimum.curvature)
    else:  # The last evaluation may have been of only some of the blocks.
        curvature = cast(Curvature, blocks.expand(optimum.x)[2])
    return Modes(optimum.x, optimum.value, curvature, optimum.converged)


def find_distinct_modes(
    blocks: IntegrandBatch, starts: Array, max_log_ratio: float = 25.0
) -> tuple[Array, Modes]:
    """Return the block indices and the distinct modes reached from `starts`, (n, count, dim).

    Modes are sorted by block, then by decreasing mass. A mode whose log mass is more than
    `max_log_ratio` below the largest in its block is dropped.
    """
    n, count, dim = starts.shape
    block_indices = np.repeat(np.arange(count), n)
    flat_starts = starts.swapaxes(0, 1).reshape(-1, dim)
    modes = find_modes(blocks.take(block_indices), flat_starts, blocks.mode_tolerance)
    assert isinstance(modes.curvature, DenseCurvature)
    log_mass = np.nan_to_num(modes.compute_laplace_values(), nan=-np.inf, neginf=-np.inf).reshape(
        count, n
    )
    # An unconverged point or a saddle point is kept only if it is higher than every maximum.
    is_maximum = (modes.converged & modes.curvature.is_positive_definite).reshape(count, n)
    values = np.nan_to_num(modes.value, nan=-np.inf, neginf=-np.inf).reshape(count, n)
    is_maximum[np.arange(count), values.argmax(axis=1)] |= (
        np.where(is_maximum, values, -np.inf).max(axis=1) <= values.max(axis=1) - 0.01
    )
    log_mass = np.where(is_maximum, log_mass, -np.inf)
    order = np.argsort(-log_mass, axis=1, kind="stable")
    log_mass = np.take_along_axis(log_mass, order, axis=1)
    order += n * np.arange(count)[:, None]
    keep = log_mass > log_mass[:, :1] - max_log_ratio
    keep[:, 0] = True
    locations = modes.location[order.T]
    for k in range(n - 1):
        distance = modes.curvature.take(order[:, k]).whiten(locations[k + 1 :] - locations[k])
        keep[:, k + 1 :] &= ((distance**2).sum(axis=2) > 0.25).T
    return block_indices[order[keep]], modes.take(order[keep])


def _expand_with_differences(blocks: IntegrandBatch, w: Array) -> Evaluation:
    """Call `blocks.expand`, with finite differences for any derivatives that it lacks."""
    steps = 1e-4 * np.eye(blocks.dim)[:, None, :]
    try:
        value, gradient, curvature = blocks.expand(w)
        if curvature is not None:
            return Evaluation(value, gradient, curvature)
        gradients = blocks.gradient(np.concatenate([w + steps, w - steps]))[1]
    except NotApplicableError:  # There is no gradient.
        centres = np.concatenate([w + steps, w - steps, w[None]])[:, None]
        points = np.stack([centres + steps, centres - steps])
        above, below = blocks.log_density(points.reshape(-1, *w.shape)).reshape(points.shape[:-1])
        gradients = (above - below).swapaxes(1, 2) / 2e-4
        value, gradient = blocks.log_density(w[None])[0], gradients[-1]
    differences = gradients[: blocks.dim] - gradients[blocks.dim : 2 * blocks.dim]
    hessian = differences.swapaxes(0, 1) / 2e-4
    return Evaluation(value, gradient, -(hessian + hessian.mT) / 2)
