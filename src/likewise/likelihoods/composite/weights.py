"""The weights of components that make an estimator most precise (Lindsay, Yi and Sun 2011)."""

import numpy as np

from likewise.errors import NotApplicableError
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, maximize, vectorize_objective


def compute_optimal_weights(covariance: Array, gradients: Array) -> Array:
    """Minimise the generalised variance of the estimands whose gradients are rows of `gradients`.

    `covariance` (K, p, K, p) is that of the scores of K components. Each is a true log-likelihood,
    so its diagonal block is also its expected curvature.
    """
    curvatures = np.einsum("kakb->kab", covariance)
    # Working with the weights of components of unit size keeps the search well scaled.
    traces = np.einsum("kaa->k", curvatures)
    scale = np.divide(1, traces, out=np.zeros(len(traces)), where=traces > 1e-14 * traces.max())

    def evaluate_precision(scaled_weights: Array) -> Evaluation:
        weights = scaled_weights * scale
        h, cross = np.tensordot(weights, curvatures, 1), np.tensordot(covariance, weights, (2, 0))
        if not np.linalg.eigvalsh(h)[0] > 0:
            return Evaluation(-np.inf, np.zeros(len(scaled_weights)))
        j, influence = np.tensordot(weights, cross, 1), np.linalg.solve(h, gradients.T)
        variance = influence.T @ j @ influence
        projection = influence @ np.linalg.solve(variance, influence.T)
        gradient = np.tensordot(curvatures, np.linalg.solve(h, j) @ projection) - np.tensordot(
            cross, projection
        )
        return Evaluation(-np.linalg.slogdet(variance)[1], 2 * gradient * scale)

    starts = [traces / traces.mean()]
    if covariance.shape[1] == 1:
        balanced = covariance[:, 0, :, 0] * np.outer(scale, scale)
        starts = [np.linalg.lstsq(balanced, traces * scale, 1e-12)[0]]
    maximum = maximize(
        vectorize_objective(evaluate_precision), np.array(starts), max_iterations=5000
    )
    if not np.isfinite(maximum.value[0]):
        raise NotApplicableError("These components do not determine every parameter.")
    weights = maximum.x[0] * scale
    return weights / np.abs(weights).mean()
