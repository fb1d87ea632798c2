"""Simulated H and J as smooth functions of the parameters of dependence.

In a small region those parameters are estimated poorly, and so are H and J at the estimate. Tests
therefore take them at the null, and refer to t and F distributions that allow for the
remaining error.
"""

from dataclasses import dataclass, replace

import numpy as np

from likewise.likelihoods.composite.variability import Matrices, VariabilityEstimator
from likewise.numerics.arrays import Array

#: If no parameter of dependence has a larger standard error, the estimate of J is accurate.
_NEGLIGIBLE_SE = 0.1
#: The step of the finite differences in standard errors, and its limits in working coordinates.
_STEP_IN_SE, _MIN_STEP, _MAX_STEP = 1.5, 0.1, 1.0
#: In steps: the limit of extrapolation, and the distance beyond which H and J are simulated anew.
_MAX_EXTRAPOLATION, _MAX_DISTANCE = 2.0, 4.0
_MAX_LOG_FACTOR = 3.0
#: Satterthwaite's first-order formula understates the df of a very noisy variance.
_MIN_DF = 10


@dataclass(frozen=True)
class _LogLinearMatrix:
    """The semi-definite `root @ expm(sum of distances[k] * log_derivatives[k]) @ root.T`."""

    root: Array
    log_derivatives: Array

    @classmethod
    def interpolate(cls, centre: Array, neighbours: list[Array]) -> _LogLinearMatrix:
        """Return the interpolant: `centre` at the origin, and `neighbours[k]` at 1 on axis k."""
        values, vectors = np.linalg.eigh(centre)
        is_positive = values > 1e-12 * values[-1]
        whitening = vectors[:, is_positive] / np.sqrt(values[is_positive])
        factors, eigenvectors = np.linalg.eigh(whitening.T @ np.array(neighbours) @ whitening)
        logs = np.log(np.clip(factors, *np.exp([-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR])))
        return cls(whitening * values[is_positive], eigenvectors * logs[:, None] @ eigenvectors.mT)

    def evaluate(self, distances: Array) -> Array:
        logs, eigenvectors = np.linalg.eigh(np.tensordot(distances, self.log_derivatives, 1))
        factor = self.root @ eigenvectors
        return factor * np.exp(np.clip(logs, -_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)) @ factor.T


def interpolate_variability(
    estimator: VariabilityEstimator,
    estimate: Array,
    dependence: slice,
    upper: Array,
    coefficients: slice,
) -> VariabilityEstimator:
    """Return `estimator`, interpolated in the coordinates `dependence` and calibrated at the null.

    `estimator` must give H as well as J. Its df become Satterthwaite's for a typical estimated
    variance among the coordinates `coefficients`.
    """
    sensitivity, variability = centre = estimator.matrices(estimate)
    assert sensitivity is not None
    if not np.isfinite(sensitivity + variability).all():
        return estimator
    covariance = _compute_covariance(centre)
    errors = np.sqrt(np.abs(covariance.diagonal()))
    steps = np.clip(_STEP_IN_SE * errors, _MIN_STEP, _MAX_STEP)
    steps = np.where(estimate + steps > upper, -steps, steps)
    neighbours = []
    if errors[dependence].max() > _NEGLIGIBLE_SE:
        neighbours = [estimator.matrices(point) for point in estimate + np.diag(steps)[dependence]]
    if not neighbours or not np.isfinite(np.array(neighbours)).all():
        return replace(
            estimator, matrices=lambda x: centre if (x == estimate).all() else estimator.matrices(x)
        )
    surfaces = [
        _LogLinearMatrix.interpolate(matrix, list(np.array(neighbours)[:, index]))
        for index, matrix in enumerate((sensitivity, variability))
    ]

    def compute_matrices(x: Array) -> Matrices:
        distances = (x - estimate) / steps
        if np.abs(distances).max() > _MAX_DISTANCE:
            return estimator.matrices(x)
        distances = np.clip(distances[dependence], -_MAX_EXTRAPOLATION, _MAX_EXTRAPOLATION)
        return surfaces[0].evaluate(distances), surfaces[1].evaluate(distances)

    # The delta method gives the variance of the log of each coefficient's estimated variance.
    variances = np.array([_compute_covariance(matrices).diagonal() for matrices in neighbours])
    log_derivatives = (
        np.log(variances[:, coefficients] / errors[coefficients] ** 2).T / steps[dependence]
    )
    log_variances = np.nan_to_num(
        np.vecdot(log_derivatives @ covariance[dependence, dependence], log_derivatives)
    )
    df = 1 / (log_variances.sum() / max(2 * len(log_variances), 1) + 1 / estimator.residual_df)
    return VariabilityEstimator(compute_matrices, estimator.source, max(round(df), _MIN_DF), "null")


def _compute_covariance(matrices: Matrices) -> Array:
    assert matrices[0] is not None
    inverse = np.linalg.pinv(matrices[0], 1e-12, hermitian=True)
    return inverse @ matrices[1] @ inverse
