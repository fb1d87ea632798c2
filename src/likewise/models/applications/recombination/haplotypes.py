"""Phased haplotypes, read and packed into bits."""

from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from likewise.data.tables import as_frame
from likewise.errors import DataError
from likewise.models.applications.recombination.vcf import SiteCalls, read_vcf
from likewise.numerics.arrays import Array
from likewise.numerics.nearest import find_nearest

#: A site's alleles are the bits of one number.
MAX_HAPLOTYPES = 64
#: Starts the name of each column of a table that holds the phase sets of a haplotype.
PHASE_SET_PREFIX = "phase_set_"


@dataclass(frozen=True, eq=False)
class Haplotypes:
    """Sites with two alleles, whose calls are packed as bits."""

    count: int
    #: Ascending.
    positions: Array
    #: For each site, a bit for each haplotype that has the second allele, and for each one called.
    alleles: Array
    called: Array
    #: Shape (sites, haplotypes). Two calls are on one haplotype only if their labels are equal.
    #: None if the phase is known across the whole region.
    phase_sets: Array | None = None

    @classmethod
    def from_calls(
        cls, positions: Array, calls: Array, phase_sets: Array | None = None
    ) -> Haplotypes:
        """Pack `calls` (sites, haplotypes) of 0, 1 or NaN into bit masks."""
        if phase_sets is not None and (phase_sets == phase_sets[0]).all():
            phase_sets = None
        alleles, called = _pack_bits(calls == 1), _pack_bits(~np.isnan(calls))
        return cls(calls.shape[1], positions, alleles, called, phase_sets)

    def find_known_pairs(self, first: Array, second: Array) -> Array:
        """Return each site pair's mask of haplotypes called at both in one phase set."""
        both = self.called[first] & self.called[second]
        if self.phase_sets is None:
            return both
        return both & _pack_bits(self.phase_sets[first] == self.phase_sets[second])

    def copy_phase_sets(self, sample: Haplotypes, fraction: float = 1.0) -> Haplotypes:
        """Return `sample` with the phase sets of the nearest sites here.

        The positions of `sample` are in [0, 1], which spans the first `fraction` of this region.
        """
        if self.phase_sets is None:
            return sample
        positions = self.positions[0] + fraction * np.ptp(self.positions) * sample.positions
        return replace(sample, phase_sets=self.phase_sets[find_nearest(self.positions, positions)])

    def unpack_calls(self) -> Array:
        shifts = np.arange(self.count, dtype=np.uint64)
        alleles, called = ((bits[:, None] >> shifts) & 1 for bits in (self.alleles, self.called))
        return np.where(called, alleles, np.nan)

    def take(self, sites: Array | slice) -> Haplotypes:
        phase_sets = None if self.phase_sets is None else self.phase_sets[sites]
        return Haplotypes(
            self.count, self.positions[sites], self.alleles[sites], self.called[sites], phase_sets
        )


def _pack_bits(flags: Array) -> Array:
    return flags @ (np.uint64(1) << np.arange(flags.shape[1], dtype=np.uint64))


def read_haplotypes(data: Any, positions: Any, region: str | None) -> SiteCalls:
    """Read a VCF file, a table with a row per site, or an array and its `positions`."""
    if isinstance(data, str | PathLike):
        return read_vcf(data, region)
    if region is not None:
        raise DataError("region= applies to a VCF file.")
    phase_sets = None
    if hasattr(data, "columns") and positions is None and "position" in data.columns:
        table = as_frame(data)
        labels = [name for name in table if str(name).startswith(PHASE_SET_PREFIX)]
        positions, data = table["position"], table.drop(columns=["position", *labels]).T
        if labels:
            if len(labels) != len(data):
                raise DataError(
                    f"The table has {len(labels)} columns {PHASE_SET_PREFIX}* for {len(data)} "
                    "haplotypes. Give one for each haplotype, or none."
                )
            codes = [pd.factorize(table[name])[0] for name in labels]
            phase_sets = np.array(codes, np.int32).T
    if positions is None:
        raise DataError("Give the position of each site, as positions=.")
    try:
        calls, positions = np.array(data, float).T, np.asarray(positions, float)
    except (TypeError, ValueError) as error:
        raise DataError(f"Haplotypes and positions must be numbers: {error}") from None
    if calls.ndim != 2 or positions.shape != calls.shape[:1]:
        raise DataError(
            f"The haplotypes need a row each, and a column for each of the {positions.size:,} "
            f"positions, but have shape {calls.shape[::-1]}."
        )
    if not np.isfinite(positions).all():
        raise DataError("A position is missing or infinite.")
    calls[calls == -1] = np.nan
    if (invalid := calls[~np.isnan(calls) & (calls != 0) & (calls != 1)]).size:
        raise DataError(
            f"Phased haplotypes are 0 or 1, or -1 or NaN if missing, but one is {invalid[0]:g}. "
            "Genotypes must be phased first, and sites with a third allele dropped."
        )
    return SiteCalls(positions, calls, phase_sets, [])
