"""Estimation by Monte Carlo EM, with each curve's effects integrated out."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from likewise.likelihoods.marginal.integrands import Curvature
from likewise.likelihoods.marginal.modes import Modes
from likewise.models.applications.curves.curve_batch import CurveBatch
from likewise.models.applications.curves.integrands import CurveIntegrands
from likewise.models.applications.curves.kernels import (
    FIRST_ANCHOR,
    LOG_AMPLITUDE,
    LOG_SCALE,
    SPLINE_MARGIN,
)
from likewise.models.applications.curves.m_step import MStep
from likewise.models.applications.curves.model import CurveModel
from likewise.numerics.arrays import Array
from likewise.report.progress import iterate_with_progress

FOLD_COUNT = 5
_EM_ITERATIONS = 10
_MAX_KNOTS = 40
#: With more values than this, one draw of each curve's effects is enough.
_SINGLE_DRAW_THRESHOLD = 40_000
#: The structured covariance of the effects has the prior weight of this many curves.
_STRUCTURE_WEIGHT = 20


class CurveEstimate(NamedTuple):
    """The fitted model, and the fold of each curve."""

    #: Templates by (variant, class): variant f excludes fold f, and the last uses all folds.
    model: CurveModel
    folds: Array


def estimate_curve_model(
    curves: CurveBatch, labels: Array, anchors: int, rng: np.random.Generator
) -> CurveEstimate:
    """Fit the model to standardised `curves`, with class codes `labels` from zero."""
    sizes = np.bincount(labels)
    folds = np.empty(len(labels), int)
    folds[np.lexsort((rng.random(len(labels)), labels))] = np.arange(len(labels)) % FOLD_COUNT
    model = _initialize_model(curves, (FOLD_COUNT + 1) * len(sizes), anchors)
    draw_count = 1 if curves.values.size > _SINGLE_DRAW_THRESHOLD else 2
    updates = MStep(
        curves, folds * len(sizes) + labels, (FOLD_COUNT, len(sizes)), draw_count, model
    )
    latents: Array = np.zeros((len(curves), len(model.root)))
    updates.set_draws(model, latents[:, None].repeat(draw_count, axis=1))
    model = updates.mean(model)
    # Classes of at most 2 curves use the full template: out-of-fold ones would swap their warps.
    templates = np.where(sizes[labels] > 2, folds, FOLD_COUNT) * len(sizes) + labels
    for iteration in iterate_with_progress(
        range(1, _EM_ITERATIONS + 1), "Fitting curves", _EM_ITERATIONS
    ):
        pairs = CurveIntegrands(model, curves, templates)
        pairs.initial_latents = latents
        modes, _ = pairs.find_best_modes(pairs.sample_starts(3, rng))
        model, offsets = _center_effects(model, modes.location, labels)
        updates.set_draws(
            model, _resample_latents(pairs, modes, draw_count, rng) - offsets[:, None]
        )
        model, latents = updates.mean(model), modes.location - offsets
        # The first iteration keeps the initial process, so that curves align by overall shape.
        if iteration > 1:
            model = updates.update_process(updates.update_process(model))
            model = updates.scale(updates.scale(model))
            model = updates.update_dof(updates.update_correlation(model))
        if iteration > 2:
            root = _update_effects_root(model.root, latents, modes.curvature)
            model, latents = (
                replace(model, root=root),
                np.linalg.solve(root, model.root @ latents.T).T,
            )
    return CurveEstimate(model, folds)


def _initialize_model(curves: CurveBatch, templates: int, anchors: int) -> CurveModel:
    coordinate_count = curves.values.shape[1]
    knots = int(min(np.median(curves.lengths) - 1, _MAX_KNOTS) * (1 + 2 * SPLINE_MARGIN))
    process = [
        0.02,
        0.05,
        0.3,
        max(0.03, np.median(curves.time_steps[np.isfinite(curves.time_steps)])),
        0.3,
        1,
    ]
    loadings, variance_index = _build_effect_loadings(anchors)
    sds = np.array([0.1, 0.2, 0.03, 0.1, 0.03])[variance_index]
    return CurveModel(
        mean=np.zeros((templates, coordinate_count, knots + 3)),
        log_scale=np.zeros((templates, coordinate_count, knots + 3)),
        process=np.tile(process, (templates, coordinate_count, 1)),
        correlation=np.tile(np.eye(coordinate_count), (templates, 1, 1)),
        dof=5.0,
        root=np.linalg.cholesky((loadings * sds**2) @ loadings.T),
    )


def _build_effect_loadings(anchors: int) -> tuple[Array, Array]:
    """Return the effects' loadings on independent components, and each one's variance index.

    The five variances are those of the amplitude, the scale, a shift of the start, a Brownian
    bridge, and a shift of the end.
    """
    times = np.linspace(0, 1, anchors + 2)
    inner = times[1:-1]
    loadings = np.eye(FIRST_ANCHOR + len(times))
    loadings[FIRST_ANCHOR:, FIRST_ANCHOR], loadings[FIRST_ANCHOR:, -1] = 1 - times, times
    bridge = np.minimum.outer(inner, inner) - np.outer(inner, inner)
    loadings[FIRST_ANCHOR + 1 : -1, FIRST_ANCHOR + 1 : -1] = np.linalg.cholesky(bridge)
    return loadings, np.array([0, 1, 2, *[3] * anchors, 4])


def _update_effects_root(root: Array, latents: Array, curvature: Curvature) -> Array:
    """Update the covariance root of the effects by EM on each curve's linearised likelihood."""
    loadings, variance_index = _build_effect_loadings(len(root) - FIRST_ANCHOR - 2)
    inverse_loadings, inverse = np.linalg.inv(loadings), np.linalg.inv(root)
    white = curvature.whiten(np.broadcast_to(inverse.T[:, None], (len(root), *latents.shape)))
    precisions = np.einsum("ink,jnk->nij", white, white)
    data_precision, natural_mean = (
        precisions - inverse.T @ inverse,
        precisions @ (latents @ root.T)[..., None],
    )
    covariance, weight = root @ root.T, _STRUCTURE_WEIGHT / (_STRUCTURE_WEIGHT + len(latents))
    for _ in range(3):
        posterior = np.linalg.inv(data_precision + np.linalg.inv(covariance))
        means = posterior @ natural_mean
        moments = (posterior + means @ means.mT).mean(0)
        totals = np.bincount(
            variance_index, np.diag(inverse_loadings @ moments @ inverse_loadings.T)
        )
        variances = totals[variance_index] / np.bincount(variance_index)[variance_index]
        covariance = (1 - weight) * moments + weight * (loadings * variances) @ loadings.T
    return np.linalg.cholesky(covariance)


def _center_effects(model: CurveModel, latents: Array, labels: Array) -> tuple[CurveModel, Array]:
    """Absorb each class's mean amplitude and scale into its templates, to accelerate EM.

    Also return the offset to subtract from each curve's latents.
    """
    effects = latents @ model.root.T
    average = np.array([effects[labels == k].mean(0) for k in range(labels.max() + 1)])
    average[:, FIRST_ANCHOR:] = 0
    shifts = np.tile(average, (FOLD_COUNT + 1, 1))[:, :, None, None]
    centered = replace(
        model,
        mean=model.mean * np.exp(shifts[:, LOG_AMPLITUDE]),
        log_scale=model.log_scale + shifts[:, LOG_SCALE],
    )
    return centered, np.linalg.solve(model.root, average.T).T[labels]


def _resample_latents(
    pairs: CurveIntegrands, modes: Modes, draw_count: int, rng: np.random.Generator
) -> Array:
    """Return posterior draws (count, draws, dim) by importance resampling around `modes`."""
    noise = rng.standard_normal((32, pairs.count, pairs.dim))
    points = modes.location + modes.curvature.apply_covariance_root(noise)
    weights = softmax(pairs.log_density(points) + (noise**2).sum(2) / 2, axis=0)
    chosen = (weights.cumsum(0)[..., None] < (np.arange(draw_count) + 0.5) / draw_count).sum(0)
    return points[chosen, np.arange(pairs.count)[:, None]]
