"""Plots of approximate posteriors and of model choice."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from likewise.numerics.arrays import Array
from likewise.report.plots.canvas import create_figure

_MAX_PARAMETERS = 6


def plot_posterior(draws: pd.DataFrame, weights: Array, sample: pd.DataFrame) -> Figure:
    """Plot weighted marginal histograms, and pairwise scatter plots of the unweighted `sample`."""
    names = list(draws)[:_MAX_PARAMETERS]
    size = (5.0, 3.6) if len(names) == 1 else (2.6, 2.3)
    with create_figure(len(names), len(names), size, squeeze=False, sharex="col") as (figure, grid):
        for (i, j), axes in np.ndenumerate(grid):
            values = draws[names[j]]
            if i == j:
                is_discrete = values.dtype.kind == "i" and np.ptp(values) < 60
                bins = np.arange(values.min() - 0.5, values.max() + 1) if is_discrete else 30
                axes.hist(values, bins, weights=weights, density=True)
                axes.set(yticks=[], ylabel="Density")
            elif i > j:
                axes.plot(sample[names[j]], sample[names[i]], ".", markersize=2, alpha=0.5)
                axes.set_ylabel(names[i] if j == 0 else "")
            else:
                axes.set_visible(False)
            axes.set_xlabel(names[j] if i == len(names) - 1 else "")
    return figure


def plot_tolerance_sensitivity(table: pd.DataFrame) -> Figure:
    """Plot each parameter's posterior mean and standard deviation against the tolerance."""
    names = table.index.unique(0)[:_MAX_PARAMETERS]
    with create_figure(1, len(names), (3.6, 3.2), squeeze=False) as (figure, grid):
        for axes, name in zip(grid.flat, names, strict=True):
            epsilon, mean, sd, error = table.loc[name].to_numpy().T
            axes.fill_between(epsilon, mean - sd, mean + sd, alpha=0.2, label="One sd each way")
            axes.errorbar(epsilon, mean, 2 * error, marker="o", label="Mean, with 2 MC errors")
            axes.set(xlabel="Tolerance", title=name, xlim=(0, None))
        grid[0, 0].legend(fontsize=8)
    return figure


def plot_model_choice(table: pd.DataFrame, confusion: pd.DataFrame) -> Figure:
    """Plot the posterior model probabilities and the confusion matrix of simulated data."""
    with create_figure(1, 2, (4.2, 3.4)) as (figure, (left, right)):
        left.barh([str(name) for name in table.index], table["probability"], xerr=2 * table["se"])
        left.set(xlim=(0, 1), xlabel="Probability given the summaries")
        left.invert_yaxis()
        labels, positions = [str(name) for name in confusion.index], range(len(confusion))
        right.imshow(confusion, cmap="Blues", vmin=0, vmax=1)
        for (i, j), proportion in np.ndenumerate(confusion.to_numpy()):
            colour = "white" if proportion > 0.6 else "black"
            right.text(j, i, f"{proportion:.0%}", ha="center", va="center", color=colour)
        right.set_xticks(positions, labels)
        right.set_yticks(positions, labels)
        right.set(xlabel="Assigned to", ylabel="Simulated from")
    return figure
