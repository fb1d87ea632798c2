"""Plots of fluorescent spots."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from likewise.numerics.arrays import Array
from likewise.report.plots.canvas import create_figure

_MAX_LABELS = 30


def plot_fitted_image(
    counts: Array, mean: Array, residuals: Array, centres: Array, title: str
) -> Figure:
    """Plot an image, its fitted mean and its residuals."""
    grayscale_options = {"cmap": "gray", "vmin": np.nanmin(counts), "vmax": np.nanmax(counts)}
    with create_figure(1, 3, size=(3.9, 3.6), sharex=True, sharey=True) as (
        figure,
        (left, middle, right),
    ):
        left.imshow(counts, **grayscale_options)
        figure.colorbar(middle.imshow(mean, **grayscale_options), shrink=0.8)
        figure.colorbar(right.imshow(residuals, "RdBu_r", vmin=-4, vmax=4), shrink=0.8)
        left.plot(*centres.T, "+", color="C3", scalex=False, scaley=False)
        for spot, centre in enumerate(centres if len(centres) <= _MAX_LABELS else []):
            middle.annotate(str(spot), centre, (4, 4), textcoords="offset points", color="C1")
        left.set(title="Counts", xlabel="x", ylabel="y")
        middle.set(title="Fitted mean", xlabel="x")
        right.set(title="Standardised residuals", xlabel="x")
        figure.suptitle(title)
    return figure


def plot_tracks(image: Array, spots: pd.DataFrame) -> Figure:
    """Plot the tracks over `image`, and their brightness by frame."""
    with create_figure(1, 2, size=(4.6, 4.0)) as (figure, (left, right)):
        left.imshow(image, "gray")
        for _, track in spots.groupby("track"):
            left.plot(track["x"], track["y"], ".-", markersize=3, scalex=False, scaley=False)
            right.errorbar(track["frame"], track["brightness"], track["brightness_se"], fmt=".-")
        left.set(title="Tracks", xlabel="x", ylabel="y")
        right.set(xlabel="Frame", ylabel="Brightness, with its standard error", ylim=(0, None))
        right.locator_params("x", integer=True)
    return figure
