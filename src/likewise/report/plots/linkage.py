"""Plots of linkage and of recombination rates."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from likewise.numerics.arrays import Array
from likewise.report.plots.canvas import create_figure

#: The approximate number of observed points in the linkage decay plot.
_DECAY_POINT_COUNT = 20


def plot_linkage_decay(distances: Array, counts: Array, observed: Array, expected: Array) -> Figure:
    """Plot squared correlation against distance, merging bins by their pair `counts`."""
    group = pd.factorize(
        np.floor(_DECAY_POINT_COUNT * np.sqrt(np.cumsum(counts) / (counts.sum() + 1)))
    )[0]
    x, y = (
        np.bincount(group, counts * v) / np.bincount(group, counts) for v in (distances, observed)
    )
    with create_figure() as (figure, axes):
        axes.plot(distances, expected, label="Fitted")
        axes.plot(x, y, "o", color="black", markersize=4, label="Observed")
        axes.set(xscale="log", xlim=(x[0] / 1.5, None), ylim=(0, None))
        axes.set(xlabel="Distance between sites", ylabel="Mean squared correlation")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.legend()
    return figure


def plot_rate_map(windows: pd.DataFrame, overall: float) -> Figure:
    """Plot each window's recombination rate and interval against position."""
    midpoints = (windows["start"] + windows["stop"]) / 2
    with create_figure(size=(7.0, 3.4)) as (figure, axes):
        upper_limit = 2 * windows["upper"][np.isfinite(windows["upper"])].max()
        axes.vlines(
            midpoints, windows["lower"], windows["upper"].clip(upper=upper_limit), alpha=0.5
        )
        axes.hlines(
            windows["rho"], windows["start"], windows["stop"], label="Window, with interval"
        )
        axes.axhline(overall, color="0.4", linestyle="--", linewidth=1, label="Whole region")
        axes.set(xlabel="Position", ylabel="rho per unit of position")
        axes.set_yscale("symlog", linthresh=overall / 30 if 0 < overall < np.inf else 1)
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter("{x:g}")
        figure.legend(loc="outside lower center", ncols=2)
    return figure
