"""A regression's rows as normal scores: a value if continuous, and else an interval."""

from functools import partial

import numpy as np
from scipy.special import ndtri_exp

from likewise.distributions.families.special import HALF_LOG_2PI
from likewise.distributions.links import CDF_LINKS, CdfLink
from likewise.likelihoods.composite.margins import Margins
from likewise.likelihoods.independent.separation import find_separating_direction
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.numerics.arrays import Array
from likewise.numerics.bivariate import INFINITE_BOUND


def build_normal_margins(fixed: FixedEffectsModel) -> Margins:
    """Build the normal-score margins of a normal, binary or ordinal regression."""
    y, mean = fixed.response.y, fixed.mean
    design, offset = np.zeros((2, fixed.size, len(y))), np.zeros((2, len(y)))
    matrix = np.asarray(mean.matrix).T
    if fixed.family.name == "gaussian":
        design[0, mean.columns], design[1, -1] = matrix, 1
        offset[0], offset[1] = mean.offset, fixed.predictors["s"].offset
        return Margins(partial(_standardize_response, y), design, offset)
    # A binary score is negated, so that a success lies below the linear predictor.
    is_binary = fixed.family.name == "binomial"
    codes, sign = (1 - y, 1) if is_binary else (y, -1)
    thresholds = np.arange(len(fixed.response.levels) - 1)
    threshold_index = codes - np.array([[1], [0]])
    design[:, mean.columns] = sign * matrix
    if not is_binary:
        design[:, mean.columns.stop :] = threshold_index[:, None] == thresholds[:, None]
    offset = np.select(
        [threshold_index < 0, threshold_index > thresholds[-1]],
        [-np.inf, np.inf],
        sign * mean.offset,
    )
    return Margins(partial(_compute_interval_limits, CDF_LINKS[fixed.family.link]), design, offset)


def find_separation_direction(fixed: FixedEffectsModel, size: int) -> Array | None:
    """The direction in which separated margins diverge, padded with zeros to `size`."""
    direction = find_separating_direction(fixed)
    return None if direction is None else np.pad(direction, (0, size - len(direction)))


def _standardize_response(y: Array, predictors: Array) -> tuple[Array, Array]:
    mean, log_sd = predictors
    precision = np.exp(-log_sd)
    z = (y - mean) * precision
    return np.array([z, -log_sd]), np.array([[-precision, -z], [0 * z, -np.ones(len(z))]])


def _compute_interval_limits(link: CdfLink, predictors: Array) -> tuple[Array, Array]:
    is_finite = np.isfinite(predictors)
    t = predictors[is_finite]
    z, derivative = t, np.ones(len(t))
    if link is not CDF_LINKS["probit"]:
        z = ndtri_exp(link.log_cdf(t))
        derivative = np.exp(link.log_density(t)[0] + z * z / 2 + HALF_LOG_2PI)
    values, derivatives = np.zeros((3, is_finite.shape[1])), np.zeros(is_finite.shape)
    values[:2] = predictors
    values[:2][is_finite], derivatives[is_finite] = (
        z,
        np.where(np.abs(z) < INFINITE_BOUND, derivative, 0),
    )
    return np.clip(values, -INFINITE_BOUND, INFINITE_BOUND), np.eye(3, 2)[..., None] * derivatives
