"""Maps, variograms and leave-one-out checks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from likewise.numerics.arrays import Array
from likewise.report.plots.canvas import create_figure
from likewise.report.plots.fit_plots import draw_normal_qq

_MAX_POINTS = 3000


def plot_surface(
    coordinates: Array, values: Array, sites: Array, names: Sequence[str], label: str, aspect: Any
) -> Figure:
    """Plot a predicted field and its standard error.

    `coordinates` and `sites` have shape (dim, n). `values` stacks estimates and standard errors.
    """
    if len(coordinates) == 1:
        with create_figure(size=(6.4, 3.6)) as (figure, axes):
            order = np.argsort(coordinates[0])
            x, (estimate, se) = coordinates[0, order], values[:, order]
            axes.fill_between(x, estimate - 1.96 * se, estimate + 1.96 * se, alpha=0.25)
            axes.plot(x, estimate)
            rug_positions = _thin_points(sites[0])
            axes.plot(
                rug_positions,
                0 * rug_positions,
                "k|",
                transform=axes.get_xaxis_transform(),
                alpha=0.4,
            )
            axes.set(xlabel=names[0], ylabel=f"{label}, with a 95% band")
        return figure
    with create_figure(1, 2, size=(5.0, 4.4), sharex=True, sharey=True) as (figure, panels):
        titles, colormaps = (label, "Standard error"), ("viridis", "magma")
        for axes, layer, title, colormap in zip(panels, values, titles, colormaps, strict=True):
            colorbar_axes = axes.inset_axes((1.04, 0, 0.045, 1))
            figure.colorbar(_draw_heatmap(axes, coordinates, layer, colormap), colorbar_axes)
            if sites.shape[1] <= _MAX_POINTS:
                axes.plot(*sites, ".", color="white", markersize=2.5, markeredgewidth=0)
            axes.set(xlabel=names[0], title=title, aspect=aspect)
            axes.locator_params(nbins=4)
        panels[0].set_ylabel(names[1])
    return figure


def _draw_heatmap(axes: Axes, coordinates: Array, values: Array, colormaps: str) -> Any:
    """Draw `values` as a mesh if `coordinates` lie on a grid, or else as a scatter plot."""
    (xs, column), (ys, row) = (np.unique(axis, return_inverse=True) for axis in coordinates)
    if len(xs) * len(ys) > 20 * len(values) or min(len(xs), len(ys)) < 5 or len(values) < 50:
        size = np.clip(3e4 / len(values), 1, 40)
        return axes.scatter(coordinates[0], coordinates[1], size, values, cmap=colormaps)
    image = np.full((len(ys), len(xs)), np.nan)
    image[row, column] = values
    return axes.pcolormesh(xs, ys, image, cmap=colormaps, shading="nearest")


def plot_variogram(table: pd.DataFrame, label: str, title: str) -> Figure:
    """Plot a variogram from the columns lag, distance, observed, model, lower and upper."""
    with create_figure(size=(6.0, 4.0)) as (figure, axes):
        has_multiple_lags = table["lag"].nunique() > 1
        for k, (lag, part) in enumerate(table.groupby("lag")):
            colour, x = f"C{k}", part["distance"]
            axes.fill_between(x, part["lower"], part["upper"], color=colour, alpha=0.15, lw=0)
            fitted = "Fitted model, with 95% of its simulations" if k == 0 else None
            axes.plot(x, part["model"], color=colour, label=fitted)
            observed = f"Data, time lag {lag:.3g}" if has_multiple_lags else "Data"
            axes.plot(x, part["observed"], "o", color=colour, markersize=4, label=observed)
        axes.set(xlabel=label, ylabel="Semivariance of the residuals", xlim=0, ylim=0)
        axes.set_title(title, fontsize="medium", wrap=True)
        figure.legend(loc="outside lower center", ncols=2)
    return figure


def plot_leave_one_out(
    predicted: Array, observed: Array, residuals: Array, name: str, same_scale: bool
) -> Figure:
    """Plot leave-one-out predictions against the data, and a Q-Q plot of their residuals."""
    with create_figure(1, 2, size=(4.4, 4.0)) as (figure, (left, right)):
        left.plot(_thin_points(predicted), _thin_points(observed), ".", markersize=4)
        if same_scale:
            left.axline((predicted.mean(),) * 2, slope=1, color="0.5", linewidth=0.8)
        left.set(xlabel="Predicted from the other rows", ylabel=name)
        draw_normal_qq(right, residuals)
        coverage = np.mean(np.abs(residuals) < 1.96)
        right.set(ylabel="Leave-one-out residual", title=f"{coverage:.1%} inside their 95% limits")
    return figure


def _thin_points(values: Array) -> Array:
    return values[:: len(values) // _MAX_POINTS + 1]
