"""Curves before and after alignment."""

import pandas as pd
from matplotlib.figure import Figure

from likewise.errors import TooLargeError
from likewise.report.plots.canvas import create_figure

_MAX_CLASSES = 30


def plot_alignment(points: pd.DataFrame) -> Figure:
    """Plot recorded curves, aligned curves and time warps for each class.

    The columns of `points` are curve, class, time, warped time, value and class mean.
    """
    time, value = map(str, points.columns[[2, 4]])
    points = points.set_axis(["curve", "class", "time", "warped", "value", "mean"], axis=1)
    classes = points.groupby("class")
    if len(classes) > _MAX_CLASSES:
        raise TooLargeError(
            f"A plot shows up to {_MAX_CLASSES} classes, not {len(classes)}. Pass fewer curves."
        )
    with create_figure(len(classes), 3, (3.6, 2.1), squeeze=False) as (figure, axes):
        for (name, members), (recorded, aligned, warps) in zip(classes, axes, strict=True):
            for _, curve in members.groupby("curve"):
                recorded.plot(curve["time"], curve["value"], linewidth=0.9)
                aligned.plot(curve["warped"], curve["value"], linewidth=0.9)
                warps.plot(curve["time"] / curve["time"].max(), curve["warped"], linewidth=0.9)
            ordered = members.sort_values("warped")
            aligned.plot(ordered["warped"], ordered["mean"], "k", linewidth=1.8)
            aligned.sharey(recorded)
            warps.plot([0, 1], [0, 1], "k:", linewidth=1)
            recorded.set_ylabel(f"class {name}\n{value}")
            warps.set_ylabel("warped time")
        titles = "As recorded", "Aligned, with the class mean", "Warps"
        for top, bottom, title, label in zip(
            axes[0], axes[-1], titles, (time, "warped time", "share of the duration"), strict=True
        ):
            top.set_title(title)
            bottom.set_xlabel(label)
    return figure
