"""The sample structure of formula models, from the working weights of their rows."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from likewise.inference.sample_structure import SampleStructure, WorkingModel
from likewise.likelihoods.independent.observations import ObservationModel
from likewise.likelihoods.latent_gaussian.effects import Effects
from likewise.numerics.arrays import Array
from likewise.numerics.grouping import make_group_sum_matrix

if TYPE_CHECKING:
    from likewise.likelihoods.latent_gaussian.modes import LatentGaussianModel


def describe_regression(fixed: ObservationModel) -> SampleStructure:
    """Return the structure of a model with independent rows."""
    if fixed.family.name == "cox":
        return SampleStructure(_count_informative_rows(fixed), is_canonical=True)
    build = partial(_build_regression_model, fixed) if fixed.family.parameters else None
    return SampleStructure(_count_informative_rows(fixed), None, build)


def describe_latent_model(rows: LatentGaussianModel, group_count: int) -> SampleStructure:
    """Return the structure of a model with normal effects on its linear predictor."""
    build = partial(_build_latent_model, rows)
    return _describe_groups(rows.fixed, group_count, build)


def describe_frailty_model(
    fixed: ObservationModel, codes: Array, compute_hazards: Callable[[Array], Array], power: int
) -> SampleStructure:
    """Return the structure of a model with a shared frailty.

    `codes` gives the group of each row, and `compute_hazards` its cumulative hazard at a frailty
    of 1. The variance of the frailty is the last working coordinate raised to `power`.
    """
    build = partial(_build_frailty_model, fixed, codes, compute_hazards, power)
    return _describe_groups(fixed, int(codes.max()) + 1, build)


def _describe_groups(
    fixed: ObservationModel, group_count: int, build: Callable[[Array], WorkingModel]
) -> SampleStructure:
    is_categorical = fixed.family.name in ("binomial", "ordinal", "cox")
    row_count = _count_informative_rows(fixed)
    return SampleStructure(row_count, group_count, build, is_categorical=is_categorical)


def _count_informative_rows(fixed: ObservationModel) -> float:
    response = fixed.response
    frequencies = np.ones(len(response.y)) if fixed.frequencies is None else fixed.frequencies
    row_count = float(frequencies.sum())
    if response.event is not None:
        return float(frequencies @ response.event)
    if fixed.family.name == "binomial":
        trials = row_count if response.trials is None else frequencies @ response.trials
        successes = frequencies @ response.y
        return float(2 * min(successes, trials - successes))
    if fixed.family.name in ("poisson", "negative_binomial"):
        return float(min(row_count, frequencies @ response.y))
    return row_count


def _build_design(fixed: ObservationModel, coordinate_count: int) -> tuple[Array, Array, Array]:
    """Return the design with any absorbed intercept, and the first fields of a `WorkingModel`."""
    design = np.asarray(fixed.mean.matrix)
    column_count = design.shape[1]
    if fixed.family.name in ("ordinal", "cox"):
        design = np.column_stack([design, -np.ones(len(design))])
    projection = np.zeros((coordinate_count, design.shape[1]))
    projection[:column_count, :column_count] = np.eye(column_count)
    # Raising every threshold of an ordinal response lowers its intercept.
    projection[column_count : len(fixed.blocks[0].lower), column_count:] = 1
    return design, projection, np.arange(len(fixed.blocks[0].lower), coordinate_count)


def _compute_weights(
    fixed: ObservationModel, estimates: Array, latent: Array | None, x: Array
) -> Array:
    """Return the rows' curvatures at the estimated predictor and the dispersion in `x`."""
    coefficient_count = len(fixed.blocks[0].lower)
    point = np.append(estimates[:coefficient_count], x[coefficient_count:])
    return np.broadcast_to(
        np.abs(fixed.make_distribution(point, latent)["ee"]), fixed.response.y.shape
    )


def _build_regression_model(fixed: ObservationModel, estimates: Array) -> WorkingModel:
    design, projection, variance_indices = _build_design(fixed, len(estimates))

    def compute_information(x: Array) -> Array:
        return (design.T * _compute_weights(fixed, estimates, None, x)) @ design

    return WorkingModel(projection, variance_indices, compute_information)


def _build_latent_model(rows: LatentGaussianModel, estimates: Array) -> WorkingModel:
    from likewise.likelihoods.latent_gaussian.modes import COARSE_MODE_TOLERANCE, find_joint_mode

    design, projection, variance_indices = _build_design(rows.fixed, len(estimates))
    mode = find_joint_mode(rows, estimates.copy(), None, COARSE_MODE_TOLERANCE)
    get_weights = partial(
        _compute_weights,
        rows.fixed,
        estimates[rows.fixed_effect_indices],
        mode.latent if mode else None,
    )
    has_dispersion = rows.fixed.size > len(rows.fixed.blocks[0].lower)
    estimated_weights = get_weights(estimates[rows.fixed_effect_indices])

    def compute_information(x: Array) -> Array:
        weights = get_weights(x[rows.fixed_effect_indices]) if has_dispersion else estimated_weights
        return _integrate_effects(
            design, weights, rows.make_effects(x[rows.covariance_parameter_slice])
        )

    return WorkingModel(projection, variance_indices, compute_information)


def _integrate_effects(design: Array, weights: Array, effects: Effects) -> Array:
    """Return X' inv(inv(W) + A inv(Q) A') X, in a form that is free of cancellation."""
    if (factor := effects.factorize(weights)) is None:
        return np.full((design.shape[1],) * 2, np.nan)
    explained = factor.solve(effects.apply_design_transpose(weights[:, None] * design))
    residuals = design - effects.apply_design(explained)
    return (residuals.T * weights) @ residuals + explained.T @ effects.apply_precision(explained)


def _build_frailty_model(
    fixed: ObservationModel,
    codes: Array,
    compute_hazards: Callable[[Array], Array],
    power: int,
    estimates: Array,
) -> WorkingModel:
    """Treat the rows as Poisson counts with a random intercept for each group."""
    design, projection, variance_indices = _build_design(fixed, len(estimates))
    response, group_sum = fixed.response, make_group_sum_matrix(codes, int(codes.max()) + 1)
    events = np.ones(len(codes)) if response.event is None else response.event
    events = events if fixed.frequencies is None else events * fixed.frequencies
    hazards, variance = compute_hazards(estimates)[: len(codes)], estimates[-1] ** power
    frailties = (1 + variance * (group_sum @ events)) / (1 + variance * (group_sum @ hazards))
    weights = hazards * frailties[codes]
    totals = np.maximum(group_sum @ weights, 1e-300)
    means = group_sum @ (weights[:, None] * design) / totals[:, None]
    deviations = design - means[codes]
    within = (deviations.T * weights) @ deviations

    def compute_information(x: Array) -> Array:
        return within + (means.T * (totals / (1 + x[-1] ** power * totals))) @ means

    return WorkingModel(projection, variance_indices, compute_information)
