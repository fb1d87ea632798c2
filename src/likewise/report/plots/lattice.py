"""Maps of values on a lattice."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from likewise.numerics.arrays import Array
from likewise.report.plots.canvas import create_figure


def plot_lattice_maps(
    layers: Mapping[str, Array], points: Array, spacing: float, names: Sequence[str], label: str
) -> Figure:
    """Plot each layer's values at `points` (sites, 2), on the first layer's colour scale."""
    first_layer, long_axis = next(iter(layers.values())), int(np.ptp(points, axis=0).argmax())
    spans = np.ptp(points, axis=0) + spacing
    width = min(10.0, 4 * spans.max() / spans.min())
    size = width + 1.5, width * spans.min() / spans.max() + 0.8
    corners = spacing / 2 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    cells = points[:, None, [long_axis, 1 - long_axis]] + corners
    style: dict[str, Any] = {
        "clim": (first_layer.min(), first_layer.max()),
        "edgecolors": "face",
        "linewidths": 0.3,
    }
    with create_figure(len(layers), 1, size, sharex=True) as (figure, panels):
        for axes, (title, values) in zip(panels, layers.items(), strict=True):
            collection = axes.add_collection(PolyCollection(list(cells), array=values, **style))
            axes.autoscale(tight=True)
            axes.set(title=title, ylabel=names[1 - long_axis], aspect="equal")
        panels[-1].set_xlabel(names[long_axis])
        figure.set_layout_engine("compressed")
        ticks = MaxNLocator(integer=bool(np.all(first_layer == np.round(first_layer))))
        figure.colorbar(collection, ax=panels, label=label, shrink=0.4, ticks=ticks)
    return figure
