"""Known population means, as constraints on the masses of an empirical likelihood."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from likewise.data.survey.calibration import read_margins
from likewise.data.survey.structure import Survey
from likewise.errors import ModelError, TooLargeError
from likewise.numerics.arrays import Array

_MAX_STRATA, _MAX_CELLS = 50, 50_000_000


def build_known_mean_constraints(table: pd.DataFrame, rows: Array, means: Any) -> dict[str, Array]:
    """Return an array (count, rows) for each column's mean, or its counts or shares by level."""
    if not isinstance(means, Mapping):
        raise ModelError(
            "Give known_means by column, as in {'age': 41, 'sex': {'f': 52, 'm': 48}}."
        )
    constraints = {}
    for key, value in means.items():
        margin = read_margins(table, rows, {key: value})
        if len(margin.totals) * len(rows) > _MAX_CELLS:
            raise TooLargeError(f"{key!r} has too many levels. Use Design.poststratify for it.")
        values = margin.matrix[rows].toarray().T
        if hasattr(value, "items"):
            constraints[str(key)] = (values - margin.totals[:, None] / margin.totals.sum())[1:]
        else:
            constraints[str(key)] = values - margin.totals[:, None]
    return constraints


def build_stratum_constraints(survey: Survey, rows: Array) -> list[Array]:
    """Return constraints on each stratum's share of the mass, if the design fixes the shares.

    See Wu and Rao (2006). Shares that vary between samples, as with clusters of unequal size, are
    not constrained.
    """
    if not survey.stages:
        return []
    strata, codes = np.unique(survey.stages[0].strata[survey.stages[0].units[rows]], False, True)
    if not 1 < len(strata) <= min(_MAX_STRATA, _MAX_CELLS / 10 / len(rows)):
        return []
    shares = survey.weights[rows] / survey.weights[rows].sum()
    members = codes == np.arange(1, len(strata))[:, None]
    centred = members - (members @ shares)[:, None]
    is_fixed = np.abs(survey.compute_deviations(centred * shares, rows)).max() < 1e-10
    return [centred] if is_fixed else []
