"""The plot of empirical likelihood weights."""

import numpy as np
from matplotlib.figure import Figure

from likewise.numerics.arrays import Array
from likewise.report.plots.canvas import create_figure

_MAX_POINTS = 5000


def plot_empirical_weights(ratios: Array, title: str) -> Figure:
    """Plot each row's ratio of fitted weight to sample weight.

    Only the `_MAX_POINTS` ratios farthest from 1 on the log scale are drawn.
    """
    rows = np.argsort(-np.abs(np.log(ratios)))[:_MAX_POINTS]
    with create_figure() as (figure, axes):
        axes.vlines(rows, 1, ratios[rows], linewidth=0.6)
        axes.plot(rows, ratios[rows], ".", markersize=4)
        axes.axhline(1, color="0.5", linewidth=0.8)
        axes.set(xlabel="Row", ylabel="Fitted mass over share of the sample")
        axes.set_ylim(0, max(2, 1.05 * ratios.max()))
        figure.suptitle(title, wrap=True)
    return figure
