"""Kriging limits that allow for the error of an estimated covariance.

The covariance parameters are drawn from their posterior under a vague prior, and the limits
are those of the mixture of the kriging distributions.
"""

from collections.abc import Callable
from copy import copy
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import special

from likewise.likelihoods.gaussian_process.exact import ExactLikelihood
from likewise.likelihoods.gaussian_process.likelihood import GaussianData
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng
from likewise.numerics.reference_distributions import compute_critical_value

if TYPE_CHECKING:
    from likewise.inference.fit import Fit

#: With more rows, the error of the covariance costs under about a point of coverage.
MAX_ROWS = 100
_DRAW_COUNT, _THINNING = 24, 20
#: The prior is flat in sd(field), sigma and the other working coordinates, within this distance
#: of the estimate.
_PRIOR_RADIUS = 4.0
_BISECTION_COUNT = 30


def compute_mixture_limits(
    fit: Fit, data: GaussianData, predict: Callable[[Fit], pd.DataFrame], level: float
) -> Array:
    """Return lower and upper limits (2, rows). `predict` gives normal limits for one fit."""
    frames = [predict(draw) for draw in _draw_fits(fit, data)]
    lower, upper = (np.array([frame[side] for frame in frames]) for side in ("lower", "upper"))
    means, sds = (
        (lower + upper) / 2,
        np.fmax(upper - lower, 1e-300) / (2 * compute_critical_value(level)),
    )
    # A quantile of the mixture lies among those of its components.
    low, high = np.array([lower, upper]).min(axis=1), np.array([lower, upper]).max(axis=1)
    probabilities = np.array([[1 - level], [1 + level]]) / 2
    for _ in range(_BISECTION_COUNT):
        middle = (low + high) / 2
        with np.errstate(over="ignore"):
            is_below = special.ndtr((middle[:, None] - means) / sds).mean(axis=1) < probabilities
        low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
    return (low + high) / 2


def _draw_fits(fit: Fit, data: GaussianData) -> list[Fit]:
    """Return copies of `fit` along a Metropolis chain, each with GLS coefficients."""
    likelihood = ExactLikelihood(data, fit.x.copy)
    coefficient_count, restriction, rng = (
        likelihood.coefficient_count,
        fit.maximum.restriction,
        make_rng(fit.seed),
    )
    lower = np.maximum(restriction.lower, fit.x - _PRIOR_RADIUS)
    upper = np.minimum(restriction.upper, fit.x + _PRIOR_RADIUS)
    tangent = restriction.compute_tangent_basis(fit.x)
    coefficient_axes = tangent[:coefficient_count, tangent[:coefficient_count].any(axis=0)]
    axes = tangent[:, tangent[coefficient_count:].any(axis=0)]
    information = (
        axes.T @ likelihood.compute_expected_information(fit.x) @ axes + np.eye(axes.shape[1]) / 2
    )
    scales = np.sqrt(information.diagonal())
    eigenvalues, eigenvectors = np.linalg.eigh(information / np.outer(scales, scales))
    step_root = (
        axes
        / scales
        @ (eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-12) * len(eigenvalues) / 4))
    )

    def evaluate(x: Array) -> tuple[float, Array, Array]:
        """Return the log posterior, `x` with the GLS coefficients, and their covariance."""
        is_inside = ((lower <= x) & (x <= upper))[coefficient_count:].all()
        moments = (
            likelihood.get_moments(x[coefficient_count:], with_derivatives=False)
            if is_inside
            else None
        )
        covariance = np.zeros_like(fit.working_covariance)
        if moments is None:
            return -np.inf, x, covariance
        gram = (
            coefficient_axes.T
            @ moments.gram[:coefficient_count, :coefficient_count]
            @ coefficient_axes
        )
        covariance[:coefficient_count, :coefficient_count] = coefficient_axes @ np.linalg.solve(
            gram, coefficient_axes.T
        )
        x = x + covariance[:, :coefficient_count] @ moments.gram[:coefficient_count] @ np.append(
            -x[:coefficient_count], 1
        )
        contrast = np.append(-x[:coefficient_count], 1)
        deviance = moments.log_determinant + np.linalg.slogdet(gram)[1]
        # The coordinates of the two variances are their logs, except near 0.
        deviance -= x[coefficient_count] + (x[-1] if data.covariance.nugget else 0)
        return -float(deviance + contrast @ moments.gram @ contrast) / 2, x, covariance

    state, draws = evaluate(fit.x), []
    for _ in range(_DRAW_COUNT):
        for _ in range(_THINNING):
            proposal = evaluate(state[1] + step_root @ rng.standard_normal(len(eigenvalues)))
            if proposal[0] - state[0] > -rng.exponential():
                state = proposal
        draws.append(copy(fit))
        _, draws[-1].x, draws[-1].working_covariance = state
    return draws
