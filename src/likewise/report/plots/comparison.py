"""The plot of a comparison."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from likewise.numerics.arrays import Array
from likewise.report.plots.canvas import create_figure

_MAX_CANDIDATES = 40


def plot_comparison(
    names: Sequence[str], log_ratios: Array, errors: Array, probabilities: Array
) -> Figure:
    """Plot the first `_MAX_CANDIDATES` candidates, which are ordered best first."""
    rows = np.arange(min(len(names), _MAX_CANDIDATES))
    finite = rows[np.isfinite(log_ratios[rows])]
    size = (4.0, 1.2 + 0.3 * len(rows))
    with create_figure(1, 2, size, sharey=True, width_ratios=[2, 1]) as (figure, (left, right)):
        left.axvline(0, color="0.8", linewidth=1)
        half_width = 1.96 * np.nan_to_num(errors[finite], posinf=0)
        left.errorbar(log_ratios[finite], finite, xerr=half_width, fmt="o", capsize=3)
        left.set_xlabel("Log-likelihood ratio to the first, with 95% interval")
        left.set_yticks(rows, names[: len(rows)])
        left.set_ylim(len(rows) - 0.4, -0.6)
        bars = right.barh(rows, probabilities[rows], height=0.6)
        right.bar_label(bars, fmt="%.3f", padding=3)
        right.set(xlabel="Probability", xlim=(0, 1.25), xticks=[0, 0.5, 1])
    return figure
