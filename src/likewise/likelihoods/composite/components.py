"""Which rows make up each component. Members are row numbers, of shape (size, components)."""

import numpy as np

from likewise.errors import ModelError, TooLargeError, check_integer, check_positive
from likewise.numerics.arrays import Array
from likewise.numerics.neighbours import MAX_PAIRS, find_nearest_pairs, find_pairs_within


def batch_groups_by_size(groups: Array) -> list[Array]:
    """Return the row indices of the groups, as one array (size, groups) for each group size."""
    order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)
    starts = np.cumsum(sizes) - sizes
    return [
        order[starts[sizes == size] + np.arange(size)[:, None]]
        for size in np.unique(sizes[sizes > 0])
    ]


def find_group_pairs(
    groups: Array,
    points: Array | None = None,
    cutoff: float | None = None,
    neighbours: int | None = None,
) -> Array:
    """Return pairs i < j in one group: all, those within `cutoff`, or the nearest `neighbours`."""
    if cutoff is None and neighbours is None:
        sizes = np.bincount(groups).astype(float)
        check_pair_count(sizes @ (sizes - 1) / 2)
        batches = [
            rows[np.array(np.triu_indices(len(rows), 1))] for rows in batch_groups_by_size(groups)
        ]
        return np.hstack([batch.mT.reshape(2, -1) for batch in batches])
    if points is None:
        raise ModelError("cutoff= and neighbours= need the place or time of each row.")
    if cutoff is not None:
        check_positive("cutoff", cutoff, "distance")
    diameter = 1.0 + 2 * float(np.linalg.norm(np.ptp(points, axis=0)))
    # An extra coordinate separates the groups by more than the search radius.
    separated_points = np.column_stack([points, groups * 2 * diameter]) if groups.any() else points
    # A lattice's spacing is within the cutoff even after rounding.
    radius = diameter if cutoff is None else min(cutoff * (1 + 1e-9), diameter)
    if neighbours is None:
        return find_pairs_within(separated_points, radius)
    check_integer("neighbours", neighbours, 1)
    candidates = find_nearest_pairs(separated_points, int(neighbours))
    return candidates[
        :,
        np.linalg.norm(separated_points[candidates[0]] - separated_points[candidates[1]], axis=1)
        <= radius,
    ]


def check_pair_count(count: float) -> None:
    """Raise TooLargeError if `count` pairs exceed the memory limit."""
    if count > MAX_PAIRS:
        raise TooLargeError(
            f"There would be {count:.2g} pairs, and the limit is {MAX_PAIRS:.0g}. Keep only the "
            "close ones, with cutoff=."
        )


def split_into_compact_blocks(groups: Array, points: Array | None, size: int) -> Array:
    """Split groups into blocks of at most `size` rows, by recursive bisection of the longest axis.

    Without `points`, the blocks are runs of consecutive rows. Returns the block label of each row.
    """
    if not isinstance(size, int | np.integer) or size < 1:
        raise ModelError(f"block must be a column, or a size of 1 or more, not {size!r}.")
    if points is None:
        points = np.arange(len(groups))[:, None]
    labels = np.empty(len(groups), int)
    pending = [rows for batch in batch_groups_by_size(groups) for rows in batch.T][::-1]
    count = 0
    while pending:
        rows = pending.pop()
        if len(rows) <= size:
            labels[rows], count = count, count + 1
            continue
        coordinates = points[rows, np.ptp(points[rows], axis=0).argmax()]
        rows, split_index = (
            rows[np.argsort(coordinates, kind="stable")],
            size * (-(-len(rows) // size) // 2),
        )
        pending += [rows[split_index:], rows[:split_index]]
    return labels
