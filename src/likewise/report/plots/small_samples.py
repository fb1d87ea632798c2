"""Plots that compare first-order and higher-order inference."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtr

from likewise.numerics.reference_distributions import compute_critical_value
from likewise.report.plots.canvas import create_figure, create_panel_grid
from likewise.report.plots.fit_plots import draw_normal_qq

_TEST_NAMES = {"wald": "Wald", "lr": "r", "rstar": "r*"}
_MAX_PANELS = 12


def _draw_curves(axes: Axes, curves: pd.DataFrame) -> None:
    """Draw each column of `curves`. The last is the most accurate, and has a solid line."""
    styles = [":", "--", "-"][-curves.shape[1] :]
    for (label, column), style in zip(curves.items(), styles, strict=True):
        axes.plot(curves.index, column, style, label=label)
    axes.set_xlabel(str(curves.index.name))


def plot_significance(roots: pd.DataFrame, level: float) -> Figure:
    """Plot each signed root, and its normal CDF, against the quantity of interest."""
    critical_value = compute_critical_value(level)
    with create_figure(1, 2, size=(4.6, 3.6)) as (figure, (left, right)):
        _draw_curves(left, ndtr(roots))
        _draw_curves(right, roots)
        for cutoff in (-critical_value, critical_value):
            left.axhline(ndtr(cutoff), color="0.7", linewidth=0.8)
            right.axhline(cutoff, color="0.7", linewidth=0.8)
        left.set_ylabel("Probability to the left of the data")
        right.set(ylabel="Statistic", ylim=(-critical_value - 1.5, critical_value + 1.5))
        left.legend()
    return figure


def plot_profiles(curves: pd.DataFrame, level: float) -> Figure:
    """Plot relative log-likelihoods, with the cut-off for `level`."""
    cutoff = compute_critical_value(level) ** 2 / 2
    with create_figure(size=(5.6, 3.8)) as (figure, axes):
        _draw_curves(axes, curves)
        axes.axhline(-cutoff, color="0.7", linewidth=0.8)
        axes.set(ylabel="Relative log-likelihood", ylim=(-2.2 * cutoff, 0.2))
        axes.legend(loc="lower center")
    return figure


def plot_densities(curves: pd.DataFrame, observed: float, title: str) -> Figure:
    """Plot approximate densities of an estimator, with a line at `observed`."""
    with create_figure(size=(6.4, 3.8)) as (figure, axes):
        _draw_curves(axes, curves)
        axes.axvline(observed, color="0.5", linewidth=0.8, label="Observed")
        axes.set(ylabel="Density", title=title, ylim=(0, 1.3 * curves.max().max()))
        axes.legend(loc="upper left", ncols=3, fontsize="small")
    return figure


def plot_statistic_quantiles(statistics: Mapping[str, pd.DataFrame]) -> Figure:
    """Draw a normal Q-Q plot of the test statistics for each hypothesis."""
    selected = list(statistics.items())[:_MAX_PANELS]
    with create_panel_grid(len(selected), (4.0, 3.8)) as (figure, grid):
        for axes, (title, frame) in zip(grid, selected, strict=True):
            for name, column in frame.items():
                if column.notna().any():
                    draw_normal_qq(axes, column.to_numpy(), _TEST_NAMES.get(str(name), str(name)))
            low, high = axes.get_ylim()
            axes.set(title=title, ylabel="Statistic", ylim=(max(low, -6), min(high, 6)))
            axes.legend(loc="upper left")

    return figure
