"""Predicted latent variables in rank order, with their intervals."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from likewise.report.plots.canvas import create_panel_grid

_MAX_LABELS, _MAX_LEVELS, _MAX_PANELS = 40, 500, 12


def plot_caterpillars(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot each table's `estimate`, `lower` and `upper`, which are indexed by level."""
    titles = list(tables)[:_MAX_PANELS]
    max_label_count = max(
        (len(tables[t]) for t in titles if len(tables[t]) <= _MAX_LABELS), default=0
    )
    size = 4.0, max(3.6, 1 + 0.15 * max_label_count)
    with create_panel_grid(len(titles), size) as (figure, grid):
        for axes, title in zip(grid, titles, strict=True):
            table = tables[title].sort_values("estimate")
            is_labelled = len(table) <= _MAX_LABELS
            ranks = np.unique(np.linspace(0, len(table) - 1, _MAX_LEVELS).round().astype(int))
            displayed_rows = table.iloc[ranks]
            axes.axvline(0, color="0.6", linewidth=0.8)
            axes.hlines(
                ranks + 1,
                displayed_rows["lower"],
                displayed_rows["upper"],
                alpha=1 if is_labelled else 0.35,
                linewidth=1,
            )
            axes.plot(
                displayed_rows["estimate"],
                ranks + 1,
                "o",
                color="black",
                markersize=4 if is_labelled else 1.5,
            )
            axes.set(title=title, xlabel="Estimate and 95% interval")
            if is_labelled:
                axes.set_yticks(
                    ranks + 1, [str(label)[:30] for label in displayed_rows.index], fontsize=8
                )
            else:
                axes.set_ylabel("Rank")
    return figure
