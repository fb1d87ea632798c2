"""A transport map for posteriors with many funnels, as under a horseshoe prior.

Take a latent with a normal prior whose log scale is linear in a few other coordinates, its
parents, and with a roughly normal likelihood. In centred and non-centred forms alike, its
conditional precision is `c (1 + exp(u))` with `u` linear in the parents, and its conditional mean
is linear in `s` and `sqrt(s (1 - s))`, where `s = expit(u)` is the shrinkage factor. The map
standardises every such latent. It is fitted to the curvature of the density, which has no
sampling noise, so it extrapolates into necks that the draws have not reached.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, maximize

_MAX_PARENTS = 3
#: A coordinate whose log precision has a smaller standard deviation has no funnel.
_MIN_LOG_PRECISION_SD = 0.15
#: The share of the variance of a log precision that the parents may leave unexplained.
_MAX_UNEXPLAINED = 0.15
#: A further regressor must reduce the residual sum of squares to this fraction.
_REQUIRED_REDUCTION = 0.8
#: The finite-difference step, in posterior standard deviations.
_STEP = 0.05
_MAX_PROBE_DEPTH = 10.0


class ConditionalScale(NamedTuple):
    """`x = mean(parents) + scale sqrt(1 - s) z` for each child. Other coordinates are unchanged."""

    #: (count, 1, dim): 1 for a child and 0 for any other coordinate.
    is_child: Array
    #: `u = intercept + x @ slopes`, of shapes (count, 1, dim) and (count, dim, dim).
    intercept: Array
    slopes: Array
    log_scale: Array
    #: (count, 3, dim): the mean's coefficients of 1, `s` and `sqrt(s (1 - s))`.
    mean_coefficients: Array
    #: (count, dim, dim): the mean has the further term `s * (x @ location_slopes)`.
    location_slopes: Array

    @classmethod
    def fit(cls, points: Array, log_density: Callable[[Array], Array]) -> ConditionalScale | None:
        """Fit to draws (count, n, dim), or return None if no coordinate is a child.

        This evaluates `log_density` at up to `1.5 n (2 dim + 1)` points of each block.
        """

        def fit_blocks(*arrays: Array) -> ConditionalScale:
            fits = [_fit_block(*block) for block in zip(*arrays, strict=True)]
            return cls(*map(np.stack, zip(*fits, strict=True)))

        observed = points, *_compute_conditionals(points, log_density)
        initial = fit_blocks(*observed)
        if not initial.is_child.any():
            return None
        # In a neck the mean must be right to within a tiny scale, which needs points from there.
        probes = initial._move_into_necks(points[:, ::2])
        probed = probes, *_compute_conditionals(probes, log_density)
        refined = fit_blocks(*map(np.hstack, zip(observed, probed, strict=True)))
        return refined if refined.is_child.sum() >= initial.is_child.sum() else initial

    def _move_into_necks(self, x: Array) -> Array:
        """Shift the parents, so that the children's mean `u` rises by 2 to `_MAX_PROBE_DEPTH`."""
        total = self.slopes.sum(2)[:, None]
        direction = x.var(1, keepdims=True) * total
        rate = (direction * total).sum(2, keepdims=True) + 1e-300
        direction *= self.is_child.sum(2, keepdims=True) / rate
        depths = np.linspace(2, _MAX_PROBE_DEPTH, x.shape[1])[:, None]
        return self.forward(self.inverse(x) + depths * np.nan_to_num(direction))[0]

    def forward(self, z: Array) -> tuple[Array, Array]:
        """The original points, and the log Jacobian."""
        mean, log_sd = self._compute_moments(z)
        return mean + np.exp(log_sd) * z, log_sd.sum(2)

    def inverse(self, x: Array) -> Array:
        mean, log_sd = self._compute_moments(x)
        return (x - mean) * np.exp(-log_sd)

    def apply_vjp(self, z: Array, gradient: Array) -> Array:
        """The gradient in `z` of a log density with its Jacobian, from that in `x`."""
        shrinkage, complement, log_sd = self._compute_shrinkage(z)
        _, linear, root = np.split(self.mean_coefficients, 3, 1)
        variance, direct = shrinkage * complement, gradient * np.exp(log_sd)
        mean_derivative = (linear + z @ self.location_slopes) * variance
        mean_derivative += root * np.sqrt(variance) * (0.5 - shrinkage)
        through_u = gradient * mean_derivative - shrinkage / 2 * (direct * z + 1)
        through_location = (gradient * shrinkage) @ self.location_slopes.mT
        return direct + through_u @ self.slopes.mT + through_location

    def _compute_shrinkage(self, x: Array) -> tuple[Array, Array, Array]:
        """`s`, `1 - s` and the log standard deviation."""
        odds = np.exp((self.intercept + x @ self.slopes).clip(max=700))
        complement = 1 / (1 + odds)
        log_sd = self.is_child * (self.log_scale + np.log(complement) / 2)
        return odds * complement, complement, log_sd

    def _compute_moments(self, x: Array) -> tuple[Array, Array]:
        shrinkage, complement, log_sd = self._compute_shrinkage(x)
        constant, linear, root = np.split(self.mean_coefficients, 3, 1)
        mean = constant + (linear + x @ self.location_slopes) * shrinkage
        return mean + root * np.sqrt(shrinkage * complement), log_sd


def _compute_conditionals(
    points: Array, log_density: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """The precision and mean of the normal approximation along each axis through each point."""
    dim = points.shape[2]
    steps = _STEP * np.subtract(*np.quantile(points, [0.84, 0.16], axis=1))[:, None] / 2
    centre, n = log_density(points), points.shape[1]
    precision, gradient = np.empty((2, *points.shape))
    for axis in range(dim):
        step = steps[..., axis]
        offset = steps * (np.arange(dim) == axis)
        values = log_density(np.concatenate([points + offset, points - offset], 1))
        above, below = values[:, :n], values[:, n:]
        precision[..., axis] = (2 * centre - above - below) / step**2
        gradient[..., axis] = (above - below) / (2 * step)
    return precision, points + gradient / precision


def _fit_block(points: Array, precision: Array, mean: Array) -> ConditionalScale:
    """The fields for one block, without their leading axis."""
    dim = points.shape[1]
    is_child, intercept, log_scale = np.zeros((3, 1, dim))
    slopes, location_slopes = np.zeros((2, dim, dim))
    coefficients = np.zeros((3, dim))
    log_precision = np.log(precision)
    finite = np.isfinite(log_precision + mean).all(0)
    candidates = np.flatnonzero(finite & (log_precision.std(0) > _MIN_LOG_PRECISION_SD))
    if len(candidates):
        centre, sd = points.mean(0), points.std(0) + 1e-300
        fit = _fit_precisions((points - centre) / sd, log_precision[:, candidates].T, candidates)
        is_parent = np.zeros(dim, bool)
        # Children and parents must be disjoint for the map to be triangular.
        for k in np.argsort(fit.unexplained):
            child, parents = candidates[k], fit.slopes[k] != 0
            conflict = is_parent[child] or is_child[0, parents].any()
            if fit.unexplained[k] < _MAX_UNEXPLAINED and not conflict:
                is_child[0, child], is_parent[parents] = 1, True
                slopes[:, child], log_scale[0, child] = fit.slopes[k] / sd, -fit.log_floor[k] / 2
                intercept[0, child] = fit.intercept[k] - centre @ slopes[:, child]
    u, others = intercept + points @ slopes, np.flatnonzero(is_child[0] == 0)
    for child in np.flatnonzero(is_child[0]):
        coefficients[:, child], location_slopes[others, child] = _fit_mean(
            u[:, child], mean[:, child], points[:, others]
        )
    return ConditionalScale(is_child, intercept, slopes, log_scale, coefficients, location_slopes)


class _PrecisionFit(NamedTuple):
    """By candidate: `log_precision = log_floor + softplus(intercept + x @ slopes)`."""

    log_floor: Array
    intercept: Array
    slopes: Array
    unexplained: Array


def _fit_precisions(x: Array, log_precision: Array, candidates: Array) -> _PrecisionFit:
    """Nonlinear least squares for each row of `log_precision`, with forward selection from `x`."""
    count, n = log_precision.shape
    rows, total = np.arange(count), n * log_precision.var(1)
    parents, design = np.empty((count, 0), int), np.ones((count, n, 1))
    lowest = log_precision.min(1) - 0.3
    theta = np.column_stack([lowest, np.log(np.expm1(log_precision.mean(1) - lowest))])

    def linearise(theta: Array, rows: Array) -> tuple[Array, Array]:
        u = (design[rows] @ theta[:, 1:, None])[..., 0]
        jacobian = np.concatenate([design[rows, :, :1], expit(u)[..., None] * design[rows]], 2)
        return log_precision[rows] - theta[:, :1] - np.logaddexp(0, u), jacobian

    def objective(theta: Array, rows: Array) -> Evaluation:
        residual, jacobian = linearise(theta, rows)
        information = jacobian.mT @ jacobian + 1e-6 * np.eye(theta.shape[1])
        return Evaluation(-squares(residual) / 2, (residual[:, None] @ jacobian)[:, 0], information)

    def squares(residual: Array) -> Array:
        return (residual**2).sum(1)

    slopes = np.zeros((count, x.shape[1]))
    best = _PrecisionFit(np.zeros(count), np.zeros(count), slopes, np.ones(count))
    for _ in range(min(_MAX_PARENTS, x.shape[1] - 1)):
        residual, jacobian = linearise(theta, rows)
        weight = jacobian[..., 1]
        score = ((residual * weight) @ x) ** 2 / (weight**2 @ x**2 + 1e-300)
        score[rows[:, None], np.column_stack([candidates, parents])] = -1
        parents = np.column_stack([parents, score.argmax(1)])
        design = np.concatenate([design, x.T[parents[:, -1], :, None]], 2)
        start = np.column_stack([theta, np.zeros(count)])
        optimum = maximize(objective, start, tolerance=1e-3, max_iterations=25, max_step=2.0)
        theta, unexplained = optimum.x, -2 * optimum.value / total
        better = (unexplained < _REQUIRED_REDUCTION * best.unexplained) & (best.unexplained > 1e-5)
        best.log_floor[better], best.intercept[better] = theta[better, :2].T
        best.slopes[rows[better, None], parents[better]] = theta[better, 2:]
        best.unexplained[better] = unexplained[better]
    return best


def _fit_mean(u: Array, mean: Array, others: Array) -> tuple[Array, Array]:
    """Regress a conditional mean, weighted by its precision, with at most one location parent."""
    shrinkage, complement = expit(u), expit(-u)
    weight = 1 / np.sqrt(complement[:, None] + 1e-30)
    basis = weight * np.column_stack([np.ones(len(u)), shrinkage, np.sqrt(shrinkage * complement)])
    targets = weight * np.column_stack([mean, shrinkage[:, None] * others])
    solution = np.linalg.lstsq(basis, targets)[0]
    residuals = targets - basis @ solution
    products, norms = residuals[:, 0] @ residuals[:, 1:], (residuals**2).sum(0) + 1e-300
    gains, slopes = products**2 / norms[1:], np.zeros(others.shape[1])
    if gains[best := gains.argmax()] > (1 - _REQUIRED_REDUCTION) * norms[0]:
        slopes[best] = products[best] / norms[1 + best]
    return solution[:, 0] - solution[:, 1:] @ slopes, slopes
