"""Vectorised simulation of the sequential coalescent SMC' (Marjoram and Wall 2006)."""

import numpy as np

from likewise.models.applications.recombination.haplotypes import Haplotypes
from likewise.numerics.arrays import Array


def simulate_haplotypes(
    size: int, rho: float, sites: float, count: int, rng: np.random.Generator
) -> list[Haplotypes]:
    """Simulate `count` samples of `size` haplotypes, with `sites` expected sites each.

    Positions are in [0, 1], and `rho` is the recombination rate across that interval.
    """
    trees, theta = _Trees(size, count, rng), sites / np.sum(1 / np.arange(1, size))
    position, mutations = np.zeros(count), []
    while (position < 1).any():
        lengths = np.cumsum(
            np.where(trees.end_times < np.inf, trees.end_times - trees.start_times, 0), axis=1
        )
        total = lengths[:, -1]
        step = np.minimum(2 * rng.exponential(size=count) / (max(rho, 1e-12) * total), 1 - position)
        sample_index = np.repeat(np.arange(count), rng.poisson(theta / 2 * total * step))
        positions = position[sample_index] + step[sample_index] * rng.random(len(sample_index))
        mutations.append(
            (
                sample_index,
                positions,
                trees.leaf_masks[sample_index, _sample_branches(lengths[sample_index], rng)],
            )
        )
        position = np.where(step < 1 - position, position + step, 1.0)
        trees.recombine(_sample_branches(lengths, rng), rng)
    sample_index, positions, alleles = (
        np.concatenate(part) for part in zip(*mutations, strict=True)
    )
    samples = np.split(
        np.lexsort([positions, sample_index]),
        np.cumsum(np.bincount(sample_index, minlength=count))[:-1],
    )
    all_called = np.uint64(2**size - 1)
    return [
        Haplotypes(size, positions[rows], alleles[rows], np.full(len(rows), all_called))
        for rows in samples
    ]


def _sample_branches(lengths: Array, rng: np.random.Generator) -> Array:
    """Sample a branch in proportion to its length, for each row of cumulative `lengths`."""
    return (lengths < lengths[:, -1:] * rng.random((len(lengths), 1))).sum(axis=1)


class _Trees:
    """For each tree and branch: the times of its two ends, and a bit for each leaf below it."""

    def __init__(self, size: int, count: int, rng: np.random.Generator) -> None:
        self.rows = rows = np.arange(count)
        self.start_times = np.zeros((count, 2 * size - 1))
        self.end_times = np.full((count, 2 * size - 1), np.inf)
        self.leaf_masks = np.zeros((count, 2 * size - 1), np.uint64)
        self.leaf_masks[:, :size] = np.uint64(1) << np.arange(size, dtype=np.uint64)
        for node in range(size, 2 * size - 1):
            lineage_count = 2 * size - node
            time = self.start_times[:, node - 1] + rng.exponential(
                2 / (lineage_count * (lineage_count - 1)), count
            )
            order = np.argpartition(
                rng.random((count, node)) + (self.end_times[:, :node] < np.inf), 1
            )
            a, b = order[:, 0], order[:, 1]
            self.start_times[:, node] = self.end_times[rows, a] = self.end_times[rows, b] = time
            self.leaf_masks[:, node] = self.leaf_masks[rows, a] | self.leaf_masks[rows, b]

    def recombine(self, cut: Array, rng: np.random.Generator) -> None:
        """Prune each tree on the branch `cut`, and regraft the subtree above the pruning time."""
        rows, bottom, top, leaves = self.rows, self.start_times, self.end_times, self.leaf_masks
        height = rng.uniform(bottom[rows, cut], top[rows, cut])
        times = np.maximum(bottom, height[:, None]) + rng.standard_exponential(top.shape)
        target = np.where(times < top, times, np.inf).argmin(axis=1)
        rows, cut, target = (array[target != cut] for array in (rows, cut, target))
        time, parent_time, subtree = (
            times[rows, target],
            top[rows, cut][:, None],
            leaves[rows, cut][:, None],
        )
        parent = (bottom[rows] == parent_time).argmax(axis=1)
        sibling = ((top[rows] == parent_time) & (leaves[rows] != subtree)).argmax(axis=1)
        target = np.where(target == parent, sibling, target)
        top[rows, sibling] = top[rows, parent]
        kept = np.where(bottom[rows] >= parent_time, leaves[rows] & ~subtree, leaves[rows])
        joined = kept[np.arange(len(rows)), target][:, None]
        above = (kept & joined == joined) & (bottom[rows] > time[:, None])
        leaves[rows] = np.where(above, kept | subtree, kept)
        leaves[rows, parent] = (joined | subtree)[:, 0]
        bottom[rows, parent], top[rows, parent] = time, top[rows, target]
        top[rows, target] = top[rows, cut] = time
