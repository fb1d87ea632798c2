"""Shrinkage of class parameters toward pooled ones, with cross-validated weights.

Inputs are statistics summed by (fold, class). Outputs are indexed by (variant, class): variant f
excludes fold f, and the last variant uses every curve.
"""

import numpy as np

from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, maximize

_SHRINKAGE_GRID = np.array([0.002, 0.02, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 1.0])


class Shrinker:
    """Two-level penalised least squares: a pooled fit, then each class's deviation from it.

    The penalty weights persist between calls, and each call takes a few optimisation steps on them.
    """

    def __init__(
        self, penalties: Array, coordinates: int, start: Array, min_log_weights: Array
    ) -> None:
        self.penalties = penalties
        self.log_weights = np.tile(start, (2, coordinates, 1))
        self.start, self.min_log_weights = start, min_log_weights

    def __call__(self, normal: Array, rhs: Array) -> Array:
        """Solve the normal equations (folds, classes, coordinates, size, size) with `rhs`."""
        pooled = self.fit_level(0, normal.sum(1, keepdims=True), rhs.sum(1, keepdims=True), 0)
        return pooled + self.fit_level(1, normal, rhs, pooled)

    def fit_level(self, level: int, normal: Array, rhs: Array, centre: Array | float) -> Array:
        centre = np.broadcast_to(centre, (len(rhs) + 1, *rhs.shape[1:]))
        train_normal = sum_training_folds(normal)
        train_rhs = sum_training_folds(rhs) - _multiply_vectors(train_normal, centre)
        test_rhs = rhs - _multiply_vectors(normal, centre[:-1])

        def evaluate_held_out(log_weights: Array, rows: Array) -> Evaluation:
            penalties = np.exp(log_weights)[:, :, None, None] * self.penalties
            system, test = train_normal[:-1, :, rows] + penalties.sum(1), normal[:, :, rows]
            fit = _solve(system, train_rhs[:-1, :, rows])
            fit_jacobian = -np.linalg.solve(system, np.einsum("rqij,fkrj->fkriq", penalties, fit))
            residual = test_rhs[:, :, rows] - _multiply_vectors(test, fit)
            deviation = (log_weights - self.start) / 5
            return Evaluation(
                np.einsum("fkri,fkri->r", fit, residual + test_rhs[:, :, rows]) / 2
                - (deviation**2).sum(1) / 2,
                np.einsum("fkri,fkriq->rq", residual, fit_jacobian) - deviation / 5,
                (fit_jacobian.swapaxes(-1, -2) @ test @ fit_jacobian).sum((0, 1))
                + np.eye(len(self.start)) / 25,
            )

        weights = self.log_weights[level]
        weights[:] = maximize(
            evaluate_held_out,
            weights,
            self.min_log_weights,
            16,
            tolerance=0.3,
            max_iterations=2,
            max_step=1.5,
        ).x
        penalty = np.einsum("rq,qij->rij", np.exp(weights), self.penalties)
        return _solve(train_normal + penalty, train_rhs)


def make_spline_shrinker(size: int, coordinates: int, min_log_weights: Array) -> Shrinker:
    """Build a shrinker that penalises spline coefficients and their first two differences."""
    differences = [np.diff(np.eye(size), order, axis=0) for order in range(3)]
    return Shrinker(
        np.array([d.T @ d for d in differences]),
        coordinates,
        np.maximum([0.0, 3, 3], min_log_weights),
        min_log_weights,
    )


def shrink_correlations(scatter: Array, counts: Array) -> Array:
    """Return correlations (variants, classes, d, d) from scatter matrices by fold and class."""
    pooled = _shrink_to_target(
        scatter.sum(1, keepdims=True), counts.sum(1, keepdims=True), np.eye(scatter.shape[-1])
    )
    return _shrink_to_target(scatter, counts, pooled)


def sum_training_folds(by_fold: Array) -> Array:
    """Return the leave-one-fold-out sums, followed by the sum over all folds."""
    total = by_fold.sum(0, keepdims=True)
    return np.concatenate([total - by_fold, total])


def _shrink_to_target(scatter: Array, counts: Array, target: Array) -> Array:
    summed = sum_training_folds(scatter) + target
    sd = np.sqrt(np.einsum("...ii->...i", summed))
    empirical = summed / sd[..., None] / sd[..., None, :]

    def compute_held_out_loss(weight: float) -> float:
        blend = ((1 - weight) * empirical + weight * target)[:-1]
        trace = np.einsum("fkii->", np.linalg.solve(blend, scatter))
        return trace + (counts * np.linalg.slogdet(blend)[1]).sum()

    weight = min(_SHRINKAGE_GRID, key=compute_held_out_loss)
    return (1 - weight) * empirical + weight * target


def _multiply_vectors(matrices: Array, vectors: Array) -> Array:
    return (matrices @ vectors[..., None])[..., 0]


def _solve(matrices: Array, vectors: Array) -> Array:
    return np.linalg.solve(matrices, vectors[..., None])[..., 0]
