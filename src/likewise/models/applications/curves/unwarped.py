"""A Student t model with an unrestricted covariance, for curves that need no alignment.

The warped model's deviations are a Markov process, which cannot describe correlations between
distant parts of a curve. For aligned curves those can be estimated directly, on a common grid.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.covariance import ledoit_wolf

from likewise.models.applications.curves.curve_batch import CurveBatch
from likewise.numerics.arrays import Array

#: Degrees of freedom. Heavy tails keep the odds moderate for a curve that is far from all classes.
_DOF = 8
#: The largest number of grid points times coordinates.
_MAX_FEATURES = 256
#: Added to the variances, in standardised units, so that constant curves leave them positive.
_MIN_VARIANCE = 1e-6


@dataclass(frozen=True)
class UnwarpedModel:
    """A mean for each class and one covariance: discriminant analysis with heavy tails."""

    #: Shaped (classes, features). The features are the grid points of each coordinate in turn.
    means: Array
    covariance: Array
    #: The divisor of its log-likelihoods.
    temperature: float = 1.0

    @classmethod
    def fit(cls, features: Array, labels: Array, class_count: int) -> UnwarpedModel:
        """Estimate the means, and the pooled covariance with Ledoit and Wolf's shrinkage."""
        members = labels == np.arange(class_count)[:, None]
        means = members @ features / members.sum(axis=1, keepdims=True).clip(1)
        covariance, _ = ledoit_wolf(features - means[labels], assume_centered=True)
        return cls(means, covariance + _MIN_VARIANCE * np.eye(len(covariance)))

    def compute_scores(self, curves: CurveBatch) -> Array:
        """Return tempered log-likelihoods (curves, classes), up to a constant for each curve.

        Grid points that fall in a gap of a curve are integrated out.
        """
        features, observed = interpolate_curves(
            curves, self.means.shape[1] // curves.values.shape[1]
        )
        patterns, pattern_index = np.unique(observed, axis=0, return_inverse=True)
        scores = np.empty((len(curves), len(self.means)))
        for k, pattern in enumerate(patterns):
            rows = pattern_index == k
            root = np.linalg.cholesky(self.covariance[np.ix_(pattern, pattern)])
            points, centres = (
                np.linalg.solve(root, array[:, pattern].T).T
                for array in (features[rows], self.means)
            )
            distances = cdist(points, centres, "sqeuclidean")
            scores[rows] = -(_DOF + pattern.sum()) / 2 * np.log1p(distances / _DOF)
        return scores / self.temperature


def choose_grid_size(curves: CurveBatch) -> int:
    """Return the median length of a curve, or fewer points if the covariance would be too large."""
    return int(min(np.median(curves.lengths), _MAX_FEATURES // curves.values.shape[1]))


def interpolate_curves(curves: CurveBatch, grid_size: int) -> tuple[Array, Array]:
    """Return each curve on an even grid (curves, features), and where a measurement is near."""
    grid = np.linspace(0, 1, grid_size)
    shape = len(curves), curves.values.shape[1], grid_size
    features, observed = np.zeros(shape), np.zeros(shape, bool)
    for curve, coordinate in np.ndindex(shape[:2]):
        points = slice(
            curves.start_indices[curve], curves.start_indices[curve] + curves.lengths[curve]
        )
        is_observed = curves.is_observed[points, coordinate]
        if is_observed.any():
            times = curves.relative_times[points][is_observed]
            features[curve, coordinate] = np.interp(
                grid, times, curves.values[points, coordinate][is_observed]
            )
            distances = np.abs(grid[:, None] - times).min(axis=1)
            observed[curve, coordinate] = distances <= grid[1] / 2
    return features.reshape(len(curves), -1), observed.reshape(len(curves), -1)
