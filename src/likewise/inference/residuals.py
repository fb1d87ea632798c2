"""Quantile residuals, and the plots that any fit can draw."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from likewise.errors import NotApplicableError
from likewise.inference.description import ModelDescription
from likewise.inference.fitted import FitState
from likewise.inference.output.tabulation import build_parameter_table
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def compute_quantile_residuals(fit: FitState, seed: int | None) -> pd.Series:
    """Return the randomised quantile residuals of Dunn and Smyth (1996)."""
    values = _draw_residuals(fit, seed, slice(None))
    residuals = pd.Series(values, fit.model.get_row_labels(len(values)), name="residual")
    mask = fit.model.observations.mask
    return residuals if mask is None else residuals[mask.ravel()]


def draw_representative_residuals(fit: FitState, seed: int | None) -> tuple[Array, Array | slice]:
    """Return residuals and their row indices, resampled in proportion to any weights."""
    weights, rows = fit.model.observations.weights, slice(None)
    if weights is None or not np.ptp(weights):
        return _draw_residuals(fit, seed, rows), rows
    weights = np.maximum(weights, 0)
    size = weights.sum()
    size = size**2 / (weights @ weights) if fit.estimates.kind == "weighted" else min(size, 1e5)
    positions = (np.arange(np.ceil(size)) + 0.5) / np.ceil(size)
    indices = np.searchsorted(np.cumsum(weights), positions * weights.sum())
    return _draw_residuals(fit, seed, indices), indices


def _draw_residuals(fit: FitState, seed: int | None, rows: Array | slice) -> Array:
    cdf_below, cdf_at = (np.ravel(side)[rows] for side in fit.model.compute_cdf_bounds(fit.x))
    uniform = cdf_below + make_rng(seed, *b"residuals").random(len(cdf_below)) * (
        cdf_at - cdf_below
    )
    return special.ndtri(np.clip(uniform, 1e-16, 1 - 1e-16))


def collect_plot_functions(model: ModelDescription) -> dict[str, Callable[..., Figure]]:
    """Return the plot functions for a fit of `model` by name, the default first."""
    plots: dict[str, Callable[..., Figure]] = {}
    if type(model).compute_cdf_bounds is not ModelDescription.compute_cdf_bounds:
        plots["residuals"] = _plot_residuals
    return {**plots, **model.get_plot_functions(), "estimates": _plot_estimates}


def _plot_residuals(fit: FitState, seed: int | None = 0) -> Figure:
    from likewise.report.plots import fit_plots

    (residuals, rows), fitted = draw_representative_residuals(fit, seed), None
    with suppress(NotApplicableError):
        predicted = fit.model.predict_for_residual_plot(fit).to_numpy()[rows]
        if predicted.shape == residuals.shape and len(np.unique(predicted)) > 1:
            fitted = predicted
    return fit_plots.plot_residuals(residuals, fitted, _format_title(fit))


def _plot_estimates(
    fit: FitState, method: str = "auto", level: float = 0.95, **options: Any
) -> Figure:
    from likewise.report.plots import fit_plots

    table = build_parameter_table(fit, method, level, options)
    label = f"Estimate and {table.attrs['level']:.0%} {table.attrs['method']} interval"
    return fit_plots.plot_estimates(table, label, _format_title(fit))


def _format_title(fit: FitState) -> str:
    return fit.model.description + ("" if fit.status == "ok" else f" (status: {fit.status})")
