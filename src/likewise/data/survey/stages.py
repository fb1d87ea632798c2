"""Strata and clusters, and the variance of an estimated total from the totals of the clusters.

Only cluster totals are needed, so they can be accumulated over the partitions of a table.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from likewise.numerics.arrays import Array

LONELY_PSU_RULES = ("fail", "certainty", "adjust", "average")


@dataclass(frozen=True)
class Stage:
    """One stage of sampling. A later stage's strata lie within the units of the one before."""

    #: The unit of each row, and the stratum of each unit, coded from zero.
    units: Array
    strata: Array
    #: By stratum: the sampling fraction, or 0 if it is unknown.
    fractions: Array
    #: By stratum: the product of the sampling fractions of the earlier stages.
    reach: Array
    lonely: str = "fail"

    @cached_property
    def sizes(self) -> Array:
        return np.bincount(self.strata)

    @cached_property
    def is_singleton(self) -> Array:
        """The mask of the strata that contribute variance but have only one sampled unit."""
        return (self.sizes == 1) & (self.fractions < 1) & (self.reach > 0)

    def compute_variance_factors(self, occupied: Array | None = None) -> Array:
        """Return the multiplier of each stratum's with-replacement variance.

        `occupied` marks the strata that have rows in the domain.
        """
        variance_factors = self.reach * (1 - self.fractions)
        if self.lonely == "adjust":
            return variance_factors
        if self.lonely == "average":
            is_singleton = self.is_singleton if occupied is None else self.is_singleton[occupied]
            variance_factors = variance_factors * (
                len(is_singleton) / (~is_singleton).sum() if not is_singleton.all() else np.nan
            )
        return np.where(self.is_singleton, 0.0, variance_factors)

    def compute_deviations(self, totals: Array, occupied: Array | None = None) -> Array:
        """Return D such that D @ D.T is this stage's variance.

        `totals` has shape (variables, units).
        """
        sizes, sums = self.sizes, sum_by_code(totals, self.strata, len(self.sizes))
        centres, variance_factors = sums / sizes, self.compute_variance_factors(occupied)
        if self.lonely == "adjust":
            in_domain = np.ones(len(sizes), bool) if occupied is None else occupied
            centres[:, self.is_singleton & in_domain] = (
                sums.sum(axis=1, keepdims=True) / sizes[in_domain].sum()
            )
        scale = np.sqrt(variance_factors * sizes / np.maximum(sizes - 1, 1))
        return (totals - centres[:, self.strata]) * scale[self.strata]

    def find_occupied(self, rows: Array) -> tuple[Array, Array]:
        """Return the masks of the units and of the strata that contain any of `rows`."""
        units = np.zeros(len(self.strata), bool)
        units[self.units[rows]] = True
        return units, np.bincount(self.strata[units], minlength=len(self.sizes)) > 0


def sum_by_code(values: Array | Sequence[Array], codes: Array, count: int) -> Array:
    """Sum `values` (variables, rows) by `codes`, to give shape (variables, count)."""
    return np.array([np.bincount(codes, row, count) for row in values]).reshape(-1, count)
