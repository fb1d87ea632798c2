"""The pairs of nearby sites, summed by distance."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from likewise.models.applications.recombination import two_locus
from likewise.models.applications.recombination.haplotypes import Haplotypes
from likewise.numerics.arrays import Array

#: The bin width in log distance. Pairs are evaluated at the mean distance of their bin.
_LOG_BIN_WIDTH = 0.02
_CHUNK_SIZE = 200_000
MIN_CALLED = 4


class _PairChunk(NamedTuple):
    """Pairs that share a table."""

    table: two_locus.TwoLocusTable
    states: Array
    distances: Array


def _iterate_chunks(data: Haplotypes, neighbours: int) -> Iterator[_PairChunk]:
    """Yield chunks of site pairs, splitting the haplotypes into groups that fit a table."""
    sites, groups = len(data.positions), -(-data.count // two_locus.MAX_SAMPLE_SIZE)
    stride = max(_CHUNK_SIZE // neighbours, 1)
    for start in range(0, sites, stride):
        i = np.repeat(np.arange(start, min(start + stride, sites)), neighbours)
        j = i + 1 + np.arange(len(i)) % neighbours
        i, j = i[j < sites], j[j < sites]
        distances = data.positions[j] - data.positions[i]
        known = data.find_known_pairs(i, j)
        for group in range(groups):
            members = np.uint64(sum(1 << k for k in range(group, data.count, groups)))
            called, a, b = known & members, data.alleles[i], data.alleles[j]
            gametes = [~a & ~b, ~a & b, a & ~b, a & b]
            counts = np.array([np.bitwise_count(called & gamete) for gamete in gametes], np.intp).T
            sizes = np.bitwise_count(called) * (distances > 0)
            for size in np.flatnonzero(np.bincount(sizes)[MIN_CALLED:]) + MIN_CALLED:
                table, rows = two_locus.get_table(int(size)), np.flatnonzero(sizes == size)
                states = table.states.find_indices(counts[rows])
                rows, states = rows[states >= 0], states[states >= 0]
                yield _PairChunk(table, states, distances[rows])


class BinnedPairs:
    """Site pairs binned by distance: each bin's mean distance, count and summed coefficients."""

    def __init__(self, data: Haplotypes, neighbours: int) -> None:
        gaps = np.diff(np.unique(data.positions))
        min_gap = gaps.min(initial=np.inf)
        bin_count = int(np.log(max(gaps.sum() / min_gap, 1)) / _LOG_BIN_WIDTH) + 2
        sums = np.zeros((bin_count, two_locus.evaluate_basis(np.zeros(1)).size + 3))
        tables: Counter[two_locus.TwoLocusTable] = Counter()
        for table, states, distances in _iterate_chunks(data, neighbours):
            bin_index = (np.log(distances / min_gap) / _LOG_BIN_WIDTH).astype(np.intp)
            state_counts = sparse.coo_array(
                (np.ones(len(bin_index)), (bin_index, states)), (bin_count, len(table.coefficients))
            )
            sums[:, 1:] += state_counts @ np.column_stack(
                [np.ones(len(table.coefficients)), table.compute_r_squared(), table.coefficients]
            )
            sums[:, 0] += np.bincount(bin_index, distances, bin_count)
            tables[table] += len(bin_index)
        sums = sums[sums[:, 1] > 0]
        self.counts, self.coefficients = sums[:, 1], sums[:, 3:]
        self.distances, self.r_squared = sums[:, 0] / self.counts, sums[:, 2] / self.counts
        #: The table of the most frequent sample size.
        self.table = max(tables, key=tables.__getitem__, default=two_locus.get_table(MIN_CALLED))

    def loglik(self, rates: Array) -> Array:
        """Return the log-likelihood at `rates`. It is -inf at 0 if a pair has all four gametes."""
        values = np.einsum(
            "rbk,bk->r",
            two_locus.evaluate_basis(np.outer(rates, self.distances)),
            self.coefficients,
        )
        return np.where((rates == 0) & self.coefficients[:, -1].any(), -np.inf, values)

    def compute_score(self, rate: float) -> float:
        return float(
            self.distances
            @ (two_locus.differentiate_basis(rate * self.distances) * self.coefficients).sum(axis=1)
        )

    def compute_information(self, rate: float) -> float:
        per_bin = self.distances**2 * self.table.compute_information(rate * self.distances)
        return float(self.counts @ per_bin)
