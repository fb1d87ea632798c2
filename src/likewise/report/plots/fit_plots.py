"""Plots of profiles, residuals and estimates."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from scipy import special

from likewise.numerics.arrays import Array
from likewise.report.plots.canvas import create_figure

_MAX_POINTS = 5000


def plot_profile(
    statistic: pd.Series,
    estimate: float,
    se: float,
    critical_values: Mapping[float, float],
    title: str,
) -> Figure:
    """Plot a profile log-likelihood, its Wald approximation and each level's cut-off."""
    with create_figure(size=(5.6, 3.8)) as (figure, axes):
        values = statistic.index.to_numpy(float)
        axes.plot(values, -statistic.to_numpy() / 2, label="Profile")
        if np.isfinite(se):
            grid = np.interp(np.linspace(0, len(values) - 1, 200), range(len(values)), values)
            axes.plot(grid, -(((grid - estimate) / se) ** 2) / 2, "--", label="Wald parabola")
        for level, critical_value in critical_values.items():
            axes.axhline(-critical_value / 2, color="0.7", linewidth=0.8)
            annotation_options = {
                "xycoords": axes.get_yaxis_transform(),
                "va": "center",
                "color": "0.4",
            }
            axes.annotate(f" {100 * level:g}%", (1, -critical_value / 2), **annotation_options)
        axes.set(xlabel=statistic.index.name, ylabel="Relative log-likelihood", title=title)
        axes.set_ylim(-0.65 * max(critical_values.values()), 0.2)
        if _needs_log_scale(values):
            _set_log_scale(axes, axes.xaxis)
        figure.legend(loc="outside lower center", ncols=2)
    return figure


def plot_contours(
    statistic: pd.Series,
    estimate: Sequence[float],
    critical_values: Mapping[float, float],
    title: str,
) -> Figure:
    """Plot joint confidence regions from the likelihood ratio `statistic`.

    `statistic` is indexed by both quantities. The grid of the second may vary with the first.
    """
    # The square root of the statistic is nearly conical, so a coarse grid interpolates it well.
    roots = np.sqrt(statistic.astype(float).clip(upper=9 * max(critical_values.values())))
    points = roots.rename_axis(["first", "second"]).reset_index(name="root")
    rows = [row.to_numpy().T for _, row in points.groupby("first")]
    fractions = np.linspace(0, 1, max(row.shape[1] for row in rows))
    x, y, heights = np.stack(
        [[np.interp(fractions, np.linspace(0, 1, len(v)), v) for v in row] for row in rows], axis=1
    )
    with create_figure(size=(5.0, 4.4)) as (figure, axes):
        labels = {
            float(np.sqrt(critical_value)): f"{100 * level:g}%"
            for level, critical_value in critical_values.items()
        }
        lines = axes.contour(x, y, heights, list(labels), colors="C0")
        for axis, grid in ((axes.xaxis, x), (axes.yaxis, y)):
            if _needs_log_scale(grid):
                _set_log_scale(axes, axis)
        axes.clabel(lines, fmt=labels)
        axes.plot(*estimate, "k+")
        axes.set(xlabel=statistic.index.names[0], ylabel=statistic.index.names[1], title=title)
    return figure


def draw_normal_qq(axes: Axes, values: Array, label: str | None = None) -> None:
    """Draw a normal Q-Q plot on `axes`. A long series is thinned, keeping its tails."""
    values = np.sort(values[np.isfinite(values)])
    expected = special.ndtri((np.arange(len(values)) + 0.5) / len(values))
    indices = np.arange(len(values))
    if len(values) > _MAX_POINTS:
        indices = np.unique(expected.searchsorted(np.linspace(expected[0], expected[-1], 2000)))
    axes.plot(expected[indices], values[indices], ".", markersize=4, label=label)
    axes.axline((0, 0), slope=1, color="0.5", linewidth=0.8)
    axes.set_xlabel("Normal quantile")


def _draw_qq_envelope(axes: Axes, count: int) -> None:
    """Draw pointwise 95% limits for the order statistics of `count` normal draws."""
    quantiles = np.linspace(-1, 1, 80) * special.ndtri(1 - 0.5 / max(count, 1))
    ranks = count * special.ndtr(quantiles) + 0.5
    limits = (
        special.ndtri(special.betaincinv(ranks, count + 1 - ranks, p)) for p in (0.025, 0.975)
    )
    axes.fill_between(quantiles, *limits, color="0.88", linewidth=0, zorder=0)


def _needs_log_scale(values: Array) -> bool:
    """Return whether `values` are positive and too right-skewed for a linear axis."""
    low, median, high = np.nanquantile(values, [0, 0.5, 1])
    return bool(high / 1e6 < low and 10 * low < high and median < high / 4)


def _set_log_scale(axes: Axes, axis: Axis) -> None:
    (axes.set_xscale if axis is axes.xaxis else axes.set_yscale)("log")
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def plot_residuals(values: Array, fitted: Array | None, title: str) -> Figure:
    """Plot residuals against normal quantiles, and against `fitted` or the row index."""
    with create_figure(1, 2, size=(4.4, 3.6), sharey=True) as (figure, (left, right)):
        draw_normal_qq(left, values)
        _draw_qq_envelope(left, int(np.isfinite(values).sum()))
        left.set_ylabel("Quantile residual")
        abscissa = np.arange(len(values)) if fitted is None else fitted
        stride = -(-len(values) // _MAX_POINTS)
        right.plot(abscissa[::stride], values[::stride], ".", markersize=4, alpha=0.6)
        # Tied fitted values share a bin, so that row order cannot create a trend.
        points = pd.DataFrame({"across": abscissa, "residual": values}).dropna()
        bin_count = np.clip(len(points) // 20, 2, 12)
        means = points.groupby(np.ceil(bin_count * points["across"].rank(pct=True))).mean()
        right.plot(means["across"], means["residual"], "C1")
        right.axhline(0, color="0.5", linewidth=0.8)
        right.set_xlabel("Row" if fitted is None else "Fitted value")
        right.locator_params("x", nbins=5)
        if fitted is not None and _needs_log_scale(fitted):
            _set_log_scale(right, right.xaxis)
        figure.suptitle(title, wrap=True)
    return figure


def plot_estimates(table: pd.DataFrame, label: str, title: str) -> Figure:
    """Plot estimates with their intervals. An unbounded interval extends to the axis limit."""
    with create_figure(size=(6.0, 1.4 + 0.28 * len(table))) as (figure, axes):
        numbers = table[["estimate", "lower", "upper"]].to_numpy(float)
        finite = np.append(numbers[np.isfinite(numbers)], 0.0)
        margin = 0.05 * np.ptp(finite) or 1.0
        limits = np.clip(numbers[:, 1:], finite.min() - margin, finite.max() + margin)
        rows = np.arange(len(table))
        axes.axvline(0, color="0.7", linewidth=0.8)
        axes.hlines(rows, limits[:, 0], limits[:, 1])
        axes.plot(numbers[:, 0], rows, "o")
        axes.set_yticks(rows, table.index)
        axes.set(xlabel=label, ylim=(len(table) - 0.5, -0.5))
        figure.suptitle(title, wrap=True)
    return figure
