"""Local-linear regression adjustment (Beaumont, Zhang and Balding 2002)."""

import numpy as np
from scipy.special import chdtri

from likewise.inference.abc.base_prior import Prior
from likewise.numerics.arrays import Array


def adjust_by_regression(
    prior: Prior, points: Array, offsets: Array, distances: Array, weights: Array
) -> Array:
    """Return `points` adjusted to the observed summaries by local regression.

    `offsets` are the simulated minus the observed summaries. The regression is in the prior's
    unconstrained coordinates. Discrete parameters, and draws that would leave the support, are
    unchanged.
    """
    if len(points) < 10 * (offsets.shape[1] + 1) or not distances.max():
        return points
    kernel = weights * (1 - (distances / (1.01 * distances.max())) ** 2)
    kernel /= kernel.sum()
    if len(points) >= 100 * offsets.shape[1]:
        # With enough draws, quadratic terms remove the bias from a nonlinear relation.
        offsets = np.hstack([offsets, offsets**2])
    unconstrained, centred = prior.unconstrain(points)[0], offsets - kernel @ offsets
    scales, root = np.sqrt(kernel @ centred**2) + 1e-300, np.sqrt(kernel)[:, None]
    design, responses = root * centred / scales, root * (unconstrained - kernel @ unconstrained)
    coefficients, _, rank, _ = np.linalg.lstsq(design, responses, 1e-6)
    # Drop a non-significant regression: it would only add noise, as with a bimodal posterior.
    r_squared = ((design @ coefficients) ** 2).sum(axis=0) / ((responses**2).sum(axis=0) + 1e-300)
    coefficients *= r_squared > (kernel @ kernel) * chdtri(max(rank, 1), 1e-3)
    adjusted_points = np.where(
        prior.is_discrete, points, prior.constrain(unconstrained - offsets / scales @ coefficients)
    )
    return np.where(prior.log_density(adjusted_points)[:, None] == -np.inf, points, adjusted_points)


def is_observed_outlying(offsets: Array, weights: Array) -> bool:
    """Return whether the observed summaries are a Mahalanobis outlier among the accepted ones."""
    mean = weights @ offsets
    scales = np.abs(offsets).max(axis=0) + 1e-300
    standardised = np.vstack([offsets - mean, -mean]) / scales
    covariance = (standardised[:-1].T * weights) @ standardised[:-1] + 1e-10 * np.eye(len(mean))
    squared_distances = np.einsum(
        "ij,ji->i", standardised, np.linalg.solve(covariance, standardised.T)
    )
    return bool(squared_distances[-1] > max(np.quantile(squared_distances[:-1], 0.99), 1e-6))
