"""Orders of points in space, and their nearest neighbours. Points have shape (n, dim)."""

import numpy as np
from scipy.spatial import cKDTree

from likewise.errors import TooLargeError
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import map_chunks

MAX_PAIRS = 2e7

#: The number of query points in one chunk.
_QUERY_CHUNK_SIZE = 8192


def build_kd_tree(points: Array) -> cKDTree:
    """A k-d tree that is quick to build."""
    return cKDTree(points, balanced_tree=False, compact_nodes=False)


def query_nearest(kd_tree: cKDTree, points: Array, count: int) -> Array:
    """Indices (n, count) of the nearest points in a tree, nearest first."""
    ranks = np.arange(1, min(count, kd_tree.n) + 1)
    chunks = np.array_split(points, len(points) // _QUERY_CHUNK_SIZE + 1)
    return np.concatenate(map_chunks(lambda chunk: kd_tree.query(chunk, ranks)[1], chunks))


def compute_maxmin_order(points: Array) -> Array:
    """An approximate max-min order: the first k points cover the region evenly, for every k.

    A grid is coarsened step by step, and each cell keeps the point nearest its centre. The
    longer a point lasts, the earlier it comes. The given order of the points plays no part.
    """
    dim = points.shape[1]
    points = points - points.min(axis=0)
    rng = np.random.default_rng(0)
    remaining = rng.permutation(np.argsort(points @ rng.uniform(1, 2, dim)))
    distances = build_kd_tree(points).query(points[remaining[:200]], [2])[0]
    distances = distances[np.isfinite(distances) & (distances > 0)]
    width = np.quantile(distances, 0.25) if len(distances) else 1e-9 * points.max() or 1.0
    hash_weights = rng.integers(1, 2**62, dim) * 2 + 1
    levels = []
    while len(remaining) > 1:
        cells, within = np.divmod(points[remaining] / width, 1)
        codes = cells.astype(np.int64) @ hash_weights
        by_centre = np.argsort(np.square(within - 0.5).sum(axis=1))
        kept = np.zeros(len(remaining), bool)
        kept[by_centre[np.unique(codes[by_centre], return_index=True)[1]]] = True
        levels.append(remaining[~kept])
        remaining = remaining[kept]
        width *= 2 ** (1 / min(dim, 4))
    return np.concatenate([remaining, *levels[::-1]])


def find_earlier_neighbours(points: Array, rows: Array, count: int) -> Array:
    """For each of the ascending `rows`, its `count` nearest earlier points; -1 fills gaps."""
    neighbours = np.full((len(rows), count), -1, np.int32)
    stop = len(rows)
    while stop:
        # Most points in a tree that ends at the last row of a block precede all of the block.
        last = rows[stop - 1]
        sparse = 8 * stop < last
        first = 0 if last < 8 * count else last // 2 if sparse else last - last // 5
        start = int(np.searchsorted(rows, first))
        _fill_earlier_neighbours(neighbours[start:stop], points[: last + 1], rows[start:stop])
        stop = start
    return neighbours


def _fill_earlier_neighbours(neighbours: Array, points: Array, rows: Array) -> None:
    count = neighbours.shape[1]
    kd_tree = build_kd_tree(points)
    # Queries that follow one another through the tree stay in the cache.
    tree_index = np.empty(len(points), int)
    tree_index[kd_tree.indices] = np.arange(len(points))
    queue = np.argsort(tree_index[rows])

    def search(pending: Array) -> None:
        query_count = count + count // 3 + 2
        while len(pending):
            at = rows[pending]
            near = kd_tree.query(points[at], np.arange(1, min(query_count, kd_tree.n) + 1))[1]
            earlier = near < at[:, None]
            rank = np.cumsum(earlier, axis=1, dtype=np.int32)
            which, where = np.nonzero(earlier & (rank <= count))
            neighbours[pending[which], rank[which, where] - 1] = near[which, where]
            pending = pending[rank[:, -1] < np.minimum(count, at)]
            query_count *= 2

    map_chunks(search, np.array_split(queue, 2 * (len(queue) // _QUERY_CHUNK_SIZE + 1)))


def find_pairs_within(points: Array, radius: float) -> Array:
    """The pairs i < j, of shape (2, pairs), that are no further apart than `radius`."""
    kd_tree = build_kd_tree(points)
    probes = points[:: len(points) // 1000 + 1]
    expected = len(points) * (kd_tree.query_ball_point(probes, radius, return_length=True) - 1) / 2
    if expected.mean() > MAX_PAIRS:
        raise TooLargeError(
            f"About {expected.mean():.2g} pairs lie within the cutoff, and the limit is "
            f"{MAX_PAIRS:.0g}. Use a shorter cutoff."
        )
    pairs = kd_tree.query_pairs(radius, output_type="ndarray")
    return np.array(np.divmod(np.sort(pairs @ [len(points), 1]), len(points)))


def find_nearest_pairs(points: Array, count: int) -> Array:
    """The pairs i < j, of shape (2, pairs), in which one is among the other's `count` nearest."""
    size = len(points)
    if size * min(count, size) > MAX_PAIRS:
        raise TooLargeError(
            f"{count:,} neighbours of {size:,} points make over {MAX_PAIRS:.0g} pairs, which is "
            "the limit. Use fewer neighbours."
        )
    near, indices = (
        query_nearest(build_kd_tree(points), points, count + 1),
        np.arange(size)[:, None],
    )
    codes = (np.minimum(near, indices) * size + np.maximum(near, indices))[near != indices]
    return np.array(np.divmod(np.unique(codes), size))
