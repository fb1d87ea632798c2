"""Removal of rows that exactly duplicate another row at the same site."""

import numpy as np

from likewise.distributions.kernels.space import find_distinct_points
from likewise.errors import DataError
from likewise.likelihoods.gaussian_process.covariance import Covariance
from likewise.models.formula.fixed_effects import FixedEffectsModel


def drop_duplicate_rows(
    fixed: FixedEffectsModel, covariance: Covariance, noiseless: bool = False
) -> FixedEffectsModel | None:
    """Keep one row for each site and group. Return None if no rows repeat or if any differ.

    Without noise a duplicate adds no information. With an estimated nugget, exact duplicates would
    drive it to zero and the likelihood to infinity.
    """
    effects = [part for group in covariance.groups for part in (group.codes, group.design)]
    site_index = find_distinct_points(np.column_stack([covariance.axes.T, *effects]))[1]
    if site_index.max() + 1 == len(site_index):
        return None
    first_indices = np.unique(site_index, return_index=True)[1]
    rows = np.column_stack([fixed.response.y - fixed.mean.offset, np.asarray(fixed.mean.matrix)])
    differs = (np.abs(rows - rows[first_indices[site_index]]) > 1e-9 * fixed.designs["e"].unit).any(
        axis=1
    )
    if differs.any() and noiseless:
        row = differs.argmax()
        first_row, second_row = 1 + fixed.rows[[first_indices[site_index[row]], row]]
        raise DataError(
            f"Rows {first_row:,} and {second_row:,}, counting from 1, are at the same site but "
            "differ, which is impossible without noise. Drop nugget=False, or average such rows."
        )
    if differs.any():
        return None
    deduplicated = FixedEffectsModel(fixed.formula, fixed.table.iloc[first_indices], fixed.options)
    deduplicated.rows = fixed.rows[first_indices]
    reason = "there is no nugget" if noiseless else "no two rows at one site differ, as noise would"
    dropped_count = len(site_index) - len(first_indices)
    note = f"Dropped {dropped_count:,} rows that repeat others exactly, since {reason}."
    deduplicated.notes = [*fixed.notes, note]
    return deduplicated
