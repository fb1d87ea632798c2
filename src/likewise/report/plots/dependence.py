"""Plots of fitted against observed dependence, and of return levels."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from likewise.numerics.arrays import Array
from likewise.report.plots.canvas import create_figure

_MAX_POINTS = 4000


def plot_extremal_coefficients(
    distances: Array, observed: Array, fitted: Array, label: str, title: str
) -> Figure:
    """Plot the observed and fitted extremal coefficients of pairs against distance."""
    order = np.argsort(distances)
    indices = order[:: len(order) // _MAX_POINTS + 1]
    is_small = len(order) < 100
    with create_figure(size=(6.0, 4.0)) as (figure, axes):
        marker_style = {"color": "0.4" if is_small else "0.75", "markersize": 6 if is_small else 2}
        axes.plot(
            distances[indices], observed[indices], ".", label="Pairs (madogram)", **marker_style
        )
        # An anisotropic fit is not a function of the distance.
        is_monotone = (np.diff(fitted[order]) > -1e-9).all()
        axes.plot(
            distances[indices],
            fitted[indices],
            "-" if is_monotone else ".",
            markersize=2,
            label="Fit",
        )
        if not is_small:
            bins = np.array_split(order, min(20, len(order) // 20))
            means = [[values[b].mean() for b in bins] for values in (distances, observed)]
            axes.plot(*means, "o", color="C1", markersize=4, label="Binned means")
        axes.axhline(2, color="0.5", linewidth=0.8, linestyle=":")
        axes.set(xlabel=label, ylabel="Extremal coefficient", ylim=(1, 2.3), title=title)
        axes.legend(loc="lower right")
    return figure


def plot_return_levels(curve: pd.DataFrame, observed: Array, name: str, method: str) -> Figure:
    """Plot `curve`, which has `estimate`, `lower` and `upper` indexed by return period."""
    periods = (len(observed) + 1) / np.arange(len(observed), 0, -1)
    indices = np.unique(len(observed) - np.geomspace(1, len(observed), 400).astype(int))
    with create_figure(size=(6.0, 4.0)) as (figure, axes):
        upper_limit = curve["estimate"].max() + np.ptp(curve["estimate"])
        band = curve.index, curve["lower"], curve["upper"].clip(upper=10 * abs(upper_limit))
        axes.fill_between(*band, alpha=0.2, linewidth=0, label=f"95% {method} interval")
        axes.plot(curve["estimate"], label="Fit")
        axes.plot(periods[indices], np.sort(observed)[indices], "k.", markersize=4, label="Data")
        axes.set(xscale="log", xlabel="Return period", ylabel=f"Return level of {name}")
        axes.set_ylim(
            min(observed.min(), curve["lower"].min()), max(upper_limit, 1.05 * observed.max())
        )
        axes.xaxis.set_major_formatter("{x:g}")
        axes.legend(loc="upper left")
    return figure


def plot_correlations(table: pd.DataFrame, title: str) -> Figure:
    """Plot the columns `fitted`, `estimate` and `se` of `table` for each class of pair."""
    positions, label = np.arange(len(table)), table.index.name
    with create_figure(size=(min(11.0, 4.5 + 0.25 * len(table)), 3.8)) as (figure, axes):
        legend_label = "Each class by itself, with 95% interval"
        axes.errorbar(
            positions, table["estimate"], 1.96 * table["se"], fmt="ko", ms=4, label=legend_label
        )
        axes.plot(positions, table["fitted"], "_", markersize=22, markeredgewidth=2, label="Fit")
        axes.axhline(0, color="0.7", linewidth=0.8)
        axes.set_xticks(positions, table.index, rotation=90 if len(table) > 8 else 0)
        axes.set(xlabel=label, ylabel="Correlation", xlim=(-0.6, len(table) - 0.4), title=title)
        figure.legend(loc="outside lower center", ncols=2)
    return figure
