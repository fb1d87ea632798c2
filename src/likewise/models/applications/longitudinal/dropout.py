"""A test of whether visits are missed completely at random."""

import numpy as np
import pandas as pd

from likewise.models.applications.longitudinal.structures import MAX_OCCASIONS
from likewise.numerics.arrays import Array
from likewise.numerics.reference_distributions import compute_chi_square_tail


def compute_dropout_pvalue(y: Array, clusters: Array, times: Array | None) -> float:
    """Test whether the response `y` at a visit predicts that the next occasion is missed.

    The statistic is their covariance within occasions, over its cluster-robust standard error.
    `times` holds ordered codes. Without it, the rows of a cluster are in order of time.
    """
    if times is None or times.max() >= MAX_OCCASIONS:
        order = pd.Series(np.zeros(len(y)) if times is None else times)
        times = order.groupby(clusters).rank(method="first").to_numpy(np.intp)
    cells = clusters * (times.max() + 2) + times
    columns = pd.DataFrame({"y": y, "is_missed": ~np.isin(cells + 1, cells)}, dtype=float)
    centred = columns - columns.groupby(times).transform("mean")
    scores = np.bincount(clusters, centred["y"] * centred["is_missed"])
    variance = scores @ scores
    return compute_chi_square_tail(scores.sum() ** 2 / variance, 1) if variance > 0 else 1.0
