"""The M-step: each parameter of the amplitude model in turn, given draws of the effects.

Residuals are always computed from out-of-fold templates. The scales then include the estimation
error of the mean, and no curve is aligned to its own noise.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from likewise.models.applications.curves.curve_batch import CurveBatch
from likewise.models.applications.curves.integrands import build_noise_patterns
from likewise.models.applications.curves.kernels import (
    LOG_AMPLITUDE,
    LOG_SCALE,
    PRECISION,
    build_filter_table,
    compute_innovations,
)
from likewise.models.applications.curves.model import (
    CurveModel,
    build_spline_basis,
    evaluate_splines,
)
from likewise.models.applications.curves.shrinkage import (
    Shrinker,
    make_spline_shrinker,
    shrink_correlations,
)
from likewise.numerics.arrays import Array

#: Candidate degrees of freedom of the innovations.
_DOF_GRID = (2.0, 3.0, 4.0, 6.0, 9.0, 14.0, 25.0, 50.0)
#: The maximum step in a log process parameter, and the bounds of that parameter.
_MAX_LOG_STEP, _LOG_RANGE = 1.5, (-14.0, 8.0)
_DIFFERENCE_STEP = 1e-5


class _Innovations(NamedTuple):
    """Each point's innovation under the current model."""

    residual: Array
    table: Array
    log_scale: Array
    #: The inverse of the scale, including the curve's scale effect.
    inverse_scale: Array
    standardized: Array
    #: The variance that rounding of the data adds to the standardised innovation.
    rounding_variance: Array
    distance: Array
    observed_count: Array
    #: The weight that turns a Student t likelihood into least squares.
    weight: Array


class MStep:
    """The M-step, on the training curves repeated per draw and sorted by (fold, class) cell."""

    def __init__(
        self, curves: CurveBatch, cells: Array, grid: tuple[int, int], draws: int, start: CurveModel
    ) -> None:
        self.order, self.grid, self.draw_count = np.argsort(cells, kind="stable"), grid, draws
        self.curves = curves.take(self.order.repeat(draws))
        self.cell_index = cells[self.order].repeat(draws)[self.curves.curve_index]
        edges = np.searchsorted(self.cell_index, np.arange(grid[0] * grid[1] + 1))
        self.cells = [slice(*ends) for ends in pairwise(edges)]
        self.values = np.nan_to_num(self.curves.values)
        self.rounding_variance = _estimate_resolution(curves) ** 2 / 6 + 1e-6
        _, width, size = start.mean.shape
        self.mean_shrinker = make_spline_shrinker(size, width, np.full(3, -5.0))
        # Warps can overfit noise to a rough scale, so its roughness penalty has a higher floor.
        self.scale_shrinker = make_spline_shrinker(size, width, np.array([-5.0, -5.0, 3.0]))
        self.process_shrinker = Shrinker(np.eye(6)[None], width, np.array([1.0]), np.array([-1.0]))
        self.initial_log_process = np.log(start.process[0])

    def set_draws(self, model: CurveModel, latents: Array) -> None:
        """Set the draws of the latents, shaped (curves, draws, dim)."""
        effects = model.compute_effects(latents[self.order].reshape(len(self.curves), -1))
        self.times = model.warp_times(self.curves, effects)
        self.basis = build_spline_basis(self.times, model.mean.shape[2])
        self.size = np.exp(effects[self.curves.curve_index, LOG_AMPLITUDE, None])
        self.log_scale_effect = effects[self.curves.curve_index, LOG_SCALE, None]

    def mean(self, model: CurveModel) -> CurveModel:
        """Update the means by generalised least squares, filtering both splines and data."""
        residuals = self._compute_innovations(model)
        _, width, size = model.mean.shape
        root = np.sqrt(residuals.weight) * residuals.inverse_scale

        def compute_products(cell: slice) -> Array:
            columns = np.empty((cell.stop - cell.start, width, size + 1))
            columns[..., :size] = (self.basis[cell].toarray() * self.size[cell])[:, None]
            columns[..., size] = self.values[cell]
            white = (
                compute_innovations(residuals.table[cell], columns) * root[cell, :, None]
            ).swapaxes(0, 1)
            return white.mT @ white

        augmented = self._sum_by_cell(compute_products)
        mean = self.mean_shrinker(augmented[..., :size, :size], augmented[..., :size, size])
        return replace(model, mean=_zero_end_derivatives(mean.reshape(model.mean.shape)))

    def update_process(self, model: CurveModel) -> CurveModel:
        """Take one Fisher scoring step in the log process parameters."""
        residuals, current = self._compute_innovations(model), np.log(model.process)
        precision = np.where(self.curves.is_observed, residuals.table[..., PRECISION], 1)
        mean_derivatives, scale_derivatives = np.empty((2, *precision.T.shape, current.shape[2]))
        for k, perturbation in enumerate(_DIFFERENCE_STEP * np.eye(current.shape[2])):
            table = self._build_table(np.exp(current + perturbation))
            ratio = np.where(self.curves.is_observed, table[..., PRECISION] / precision, 1)
            standardized = (
                compute_innovations(table, residuals.residual)[..., 0]
                * residuals.inverse_scale
                / ratio
            )
            mean_derivatives[..., k] = (
                np.sqrt(residuals.weight) * (standardized - residuals.standardized)
            ).T / _DIFFERENCE_STEP
            scale_derivatives[..., k] = (ratio - 1).T / _DIFFERENCE_STEP
        scores = (
            scale_derivatives
            * (1 - residuals.weight * (residuals.standardized**2 + residuals.rounding_variance)).T[
                ..., None
            ]
        )
        scores -= (
            mean_derivatives * (np.sqrt(residuals.weight) * residuals.standardized).T[..., None]
        )
        normal = self._sum_by_cell(
            lambda cell: mean_derivatives[:, cell].mT @ mean_derivatives[:, cell]
        )
        normal += 2 * self._sum_by_cell(
            lambda cell: scale_derivatives[:, cell].mT @ scale_derivatives[:, cell]
        )
        displacement = (current - self.initial_log_process)[: len(self.cells)].reshape(
            *normal.shape[:-1], 1
        )
        rhs = (
            self._sum_by_cell(lambda cell: scores[:, cell].sum(1)) + (normal @ displacement)[..., 0]
        )
        step = (
            self.initial_log_process
            + self.process_shrinker(normal, rhs).reshape(current.shape)
            - current
        )
        step /= np.maximum(np.abs(step).max(axis=2, keepdims=True) / _MAX_LOG_STEP, 1)
        return replace(model, process=np.exp(np.clip(current + step, *_LOG_RANGE)))

    def scale(self, model: CurveModel) -> CurveModel:
        """Take one Fisher scoring step in the spline coefficients of the log scale."""
        residuals, seen = self._compute_innovations(model), self.curves.is_observed
        information = seen * (2 - 6 / (model.dof + residuals.observed_count + 2))[:, None]
        score = seen * (
            residuals.weight * (residuals.standardized**2 + residuals.rounding_variance) - 1
        )
        working = information * residuals.log_scale + score

        def compute_products(cell: slice) -> Array:
            splines = self.basis[cell].toarray()
            normal = (splines.T * information[cell].T[:, None]) @ splines
            return np.concatenate([normal, (working[cell].T @ splines)[..., None]], axis=2)

        augmented = self._sum_by_cell(compute_products)
        target = self.scale_shrinker(augmented[..., :-1], augmented[..., -1]).reshape(
            model.log_scale.shape
        )
        step = np.clip(_zero_end_derivatives(target) - model.log_scale, -1, 1)
        return replace(model, log_scale=model.log_scale + step)

    def update_correlation(self, model: CurveModel) -> CurveModel:
        if model.correlation.shape[1] == 1:
            return model
        residuals = self._compute_innovations(model)
        scatter = self._sum_by_cell(
            lambda cell: (
                (residuals.weight * residuals.standardized)[cell].T @ residuals.standardized[cell]
            )
        )
        counts = self._sum_by_cell(lambda cell: np.array(cell.stop - cell.start))
        correlation = shrink_correlations(scatter, counts)
        return replace(model, correlation=correlation.reshape(model.correlation.shape))

    def update_dof(self, model: CurveModel) -> CurveModel:
        residuals = self._compute_innovations(model)
        counts, repeats = np.unique(residuals.observed_count, return_counts=True)

        def compute_loglik(dof: float) -> float:
            constants = gammaln((dof + counts) / 2) - gammaln(dof / 2) - counts / 2 * np.log(dof)
            return (
                repeats @ constants
                - (dof + residuals.observed_count) @ np.log1p(residuals.distance / dof) / 2
            )

        return replace(model, dof=max(_DOF_GRID, key=compute_loglik))

    def _compute_innovations(self, model: CurveModel) -> _Innovations:
        table = self._build_table(model.process)
        residual = self.values - self.size * evaluate_splines(
            model.mean, self.times, self.cell_index
        )
        log_scale = -np.log(evaluate_splines(np.exp(-model.log_scale), self.times, self.cell_index))
        inverse_scale = np.exp(-log_scale - self.log_scale_effect)
        standardized = compute_innovations(table, residual[..., None])[..., 0] * inverse_scale
        rounding = self.rounding_variance * (table[..., PRECISION] * inverse_scale) ** 2
        pattern, whiteners, _, counts = build_noise_patterns(
            model, self.curves.is_observed, self.cell_index
        )
        white = np.stack(
            [(row[pattern] * standardized).sum(1) for row in whiteners.swapaxes(0, 1)], 1
        )
        distance, count = (white**2 + rounding).sum(1), counts[pattern]
        weight = ((model.dof + count) / (model.dof + distance))[:, None]
        return _Innovations(
            residual[..., None],
            table,
            log_scale,
            inverse_scale,
            standardized,
            rounding,
            distance,
            count,
            weight,
        )

    def _build_table(self, process: Array) -> Array:
        return build_filter_table(
            self.curves.time_steps, self.curves.is_observed, process, self.cell_index
        )

    def _sum_by_cell(self, statistic: Callable[[slice], Array]) -> Array:
        """Return `statistic` for each cell, averaged over draws, as (folds, classes, ...)."""
        sums = np.array([statistic(cell) for cell in self.cells]) / self.draw_count
        return sums.reshape(*self.grid, *sums.shape[1:])


def _estimate_resolution(curves: CurveBatch) -> Array:
    """Estimate the sensor resolution, which bounds the scale, from the smallest changes."""
    changes = np.abs(np.diff(curves.values, axis=0, prepend=np.nan))
    changes[curves.start_indices] = np.nan
    smallest = np.minimum.reduceat(np.where(changes > 0, changes, np.inf), curves.start_indices)
    return np.quantile(np.where(np.isfinite(smallest), smallest, 0), 0.25, axis=0)


def _zero_end_derivatives(coefficients: Array) -> Array:
    """Zero the derivative at both ends, so that constant extrapolation is differentiable."""
    coefficients[..., [0, -1]] = coefficients[..., [2, -3]]
    return coefficients
