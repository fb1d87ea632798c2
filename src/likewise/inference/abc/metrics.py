"""Distances between simulated and observed statistics."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from likewise.errors import ModelError
from likewise.inference.abc.rowwise import apply_rowwise
from likewise.numerics.arrays import Array

#: A statistic enters a regression if its squared t ratio is above this. It is high, as each one
#: that enters by chance moves the posterior by about 0.1 standard deviations.
_F_TO_ENTER = 30.0
#: Statistics are damped beyond this many median deviations.
_ASINH_SCALE = 20.0


@dataclass(frozen=True)
class Metric:
    """The Euclidean distance, or a user's `distance`, between unscaled summaries."""

    distance: Callable[[Array, Array], float] | None = None

    def compute_summaries(self, statistics: Array) -> Array:
        return statistics

    def compute_distances(self, summaries: Array, target: Array) -> Array:
        """Return the distance of each row from `target`: infinite for a failed simulation."""
        distances, distance = np.full(len(summaries), np.inf), self.distance
        is_valid = np.isfinite(summaries).all(axis=1)
        rows = summaries[is_valid]
        if distance is None:
            distances[is_valid] = np.linalg.norm(rows - target, axis=1)
        elif len(rows):
            values = apply_rowwise(
                lambda: distance(rows, target), lambda i: distance(rows[i], target), len(rows)
            )
            if values.shape[1] != 1 or (values < 0).any():
                raise ModelError("distance(simulated, observed) must give one number, 0 or more.")
            distances[is_valid] = np.where(np.isnan(values[:, 0]), np.inf, values[:, 0])
        return distances


@dataclass(frozen=True)
class ScaledMetric(Metric):
    """Divides each summary by its scale in the latest simulations (Prangle 2017)."""

    scales: Array | float = 1.0

    def compute_summaries(self, statistics: Array) -> Array:
        return statistics / self.scales


class RegressionMetric(Metric):
    """Uses regression estimates of the parameters, divided by their errors, as summaries."""

    def __init__(self, statistics: Array, parameters: Array) -> None:
        self.centre, self.scales = np.median(statistics, axis=0), compute_robust_scales(statistics)
        covariance = np.cov(
            np.hstack([self._asinh_transform(statistics), parameters]), rowvar=False
        )
        size, count = statistics.shape[1], len(statistics)
        outputs = range(size, len(covariance))
        self.coefficients = np.column_stack(
            [_fit_forward_selection(covariance, size, k, count) for k in outputs]
        )

    def compute_summaries(self, statistics: Array) -> Array:
        return self._asinh_transform(statistics) @ self.coefficients

    def _asinh_transform(self, statistics: Array) -> Array:
        """Apply a transform that is nearly linear in the centre and logarithmic in the tails."""
        return _ASINH_SCALE * np.arcsinh((statistics - self.centre) / self.scales / _ASINH_SCALE)


def _fit_forward_selection(covariance: Array, size: int, output: int, count: int) -> Array:
    """Regress variable `output` on the first `size` variables by forward selection.

    Return the coefficients divided by the residual standard deviation.
    """
    residual, selected = covariance.copy(), list[int]()
    while len(selected) < min(size, count // 10):
        variances = np.diag(residual)[:size]
        usable = variances > 1e-9 * np.diag(covariance)[:size]
        gains = usable * residual[output, :size] ** 2 / np.where(usable, variances, 1)
        best = int(gains.argmax())
        if not gains[best] or (
            selected and count * gains[best] < _F_TO_ENTER * residual[output, output]
        ):
            break
        selected.append(best)
        residual -= np.outer(residual[best], residual[best]) / residual[best, best]
    coefficients = np.zeros(size)
    coefficients[selected] = np.linalg.solve(
        covariance[np.ix_(selected, selected)], covariance[selected, output]
    )
    return coefficients / np.sqrt(max(residual[output, output], 1e-6 * covariance[output, output]))


def compute_robust_scales(statistics: Array) -> Array:
    """Return each column's median absolute deviation; if zero, the mean one; if constant, 1."""
    deviations = np.abs(statistics - np.median(statistics, axis=0))
    rounding = 1e-12 * np.median(np.abs(statistics), axis=0)
    median, mean = np.median(deviations, axis=0), deviations.mean(axis=0)
    return np.select([median > rounding, mean > rounding], [median, mean], 1.0)
