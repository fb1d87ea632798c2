"""Fitted survival curves, and coefficients over time."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from likewise.numerics.arrays import Array
from likewise.report.plots.canvas import create_figure, create_panel_grid
from likewise.report.summary import format_value

_MAX_LABELS, _MAX_POINTS = 10, 2000


def plot_survival_curves(rows: pd.DataFrame, times: Array, curves: Array, steps: bool) -> Figure:
    """Plot one survival curve per row, labelled with the row's first four values."""
    with create_figure(size=(6.0, 4.0)) as (figure, axes):
        for k, curve in enumerate(curves):
            label = ", ".join(
                f"{name} = {format_value(rows[name].iloc[k])}" for name in rows.columns[:4]
            )
            style = "steps-post" if steps else "default"
            axes.plot(np.append(0, times), np.append(1, curve), drawstyle=style, label=label[:70])
        axes.set(xlabel="Time", ylabel="Probability of survival", ylim=(0, 1.02), xlim=(0, None))
        if len(rows) <= _MAX_LABELS and rows.shape[1]:
            axes.legend(fontsize=8)
    return figure


def plot_time_varying_coefficients(
    residuals: pd.DataFrame, transformed_time: Array, weights: Array, estimates: pd.Series
) -> Figure:
    """Plot each column of `residuals` against `transformed_time`.

    Each panel has a weighted cubic fit and its pointwise 95% confidence band.
    """
    panel_count, degree = residuals.shape[1], min(3, len(np.unique(transformed_time)) - 1)
    time_grid, stride = (
        np.linspace(transformed_time.min(), transformed_time.max(), 100),
        len(transformed_time) // _MAX_POINTS + 1,
    )
    powers, grid_powers = (
        np.vander(values - time_grid.mean(), degree + 1) for values in (transformed_time, time_grid)
    )
    smoother = np.linalg.pinv(powers * np.sqrt(weights)[:, None]) * np.sqrt(weights)
    ticks = np.unique(transformed_time, return_index=True)[1]
    ticks = ticks[np.unique(transformed_time[ticks].searchsorted(time_grid[::24]))]
    with create_panel_grid(panel_count, (3.8, 2.8)) as (figure, grid):
        for axes, (name, values) in zip(grid, residuals.items(), strict=True):
            coefficients = smoother @ values.to_numpy()
            errors = smoother * (values.to_numpy() - powers @ coefficients)
            half_width = 1.96 * np.sqrt(
                np.sum(grid_powers @ (errors @ errors.T) * grid_powers, axis=1)
            )
            smooth = grid_powers @ coefficients
            axes.plot(
                transformed_time[::stride], values.iloc[::stride], ".", markersize=3, alpha=0.5
            )
            axes.fill_between(
                time_grid, smooth - half_width, smooth + half_width, color="C1", alpha=0.25, lw=0
            )
            axes.plot(time_grid, smooth, "C1")
            axes.axhline(estimates[name], color="0.3", linewidth=0.8, linestyle="--")
            axes.set_xticks(
                transformed_time[ticks], [f"{time:.4g}" for time in residuals.index[ticks]]
            )
            axes.set(xlabel="Time", ylabel="Coefficient", title=name)
    return figure
