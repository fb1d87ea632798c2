"""Starting points for a multistart search for the modes of each block."""

import numpy as np

from likewise.likelihoods.marginal.integrands import IntegrandBatch
from likewise.numerics.arrays import Array

_MAX_SCREENED_DIMENSION = 6
#: The number of starts selected by prominence from the screened points.
_PROMINENT_POINT_COUNT = 8


def select_search_starts(blocks: IntegrandBatch, rng: np.random.Generator) -> Array:
    """Return starts (n, count, dim), where n decreases with the number and size of the blocks."""
    count, dim = blocks.count, blocks.dim
    n = int(np.clip(2**13 // (count * dim + dim**2), 12 if dim < 100 else 3, 60))
    if dim > _MAX_SCREENED_DIMENSION:
        return sample_overdispersed_starts(blocks, n, rng)
    candidate_points = sample_overdispersed_starts(
        blocks, int(np.clip(np.sqrt(2**23 / count), 24, 768)), rng
    )
    return np.concatenate(
        [
            candidate_points[: n - _PROMINENT_POINT_COUNT],
            _select_prominent_points(blocks, candidate_points),
        ]
    )


def sample_overdispersed_starts(blocks: IntegrandBatch, n: int, rng: np.random.Generator) -> Array:
    """Return `n` prior draws, some inflated because a mode may lie in the prior's tail."""
    points = blocks.sample_starts(n, rng)
    inflation = np.resize([1, 1, 1, 1, 1, 1, 1, 1, 2.5, -2.5, 6, -6], n)[:, None, None]
    return points[0] + inflation * (points - points[0])


def _select_prominent_points(blocks: IntegrandBatch, candidate_points: Array) -> Array:
    """Return the most prominent `candidate_points` of each block.

    A point's prominence is the number of points nearer to it than any with a higher density. An
    evaluation costs much less than an optimisation, so this screening finds much narrower modes.
    """
    with np.errstate(all="ignore"):
        values = np.fmax(blocks.log_density(candidate_points), -np.inf).T
    scales = candidate_points.std(0) + 1e-300
    scaled = ((candidate_points - candidate_points[0]) / scales).swapaxes(0, 1)
    chosen = []
    chunk_size = max(1, 2**18 // len(candidate_points) ** 2)
    for start in range(0, blocks.count, chunk_size):
        x, chunk_values = scaled[start : start + chunk_size], values[start : start + chunk_size]
        squared_norms = (x**2).sum(2)
        distance = squared_norms[:, None] - 2 * x @ x.mT
        is_higher = chunk_values[:, None] > chunk_values[..., None]
        distance_to_higher = np.where(is_higher, distance, np.inf).min(2, keepdims=True)
        prominence = np.where(chunk_values > -np.inf, (distance < distance_to_higher).sum(2), -1)
        chosen.append(np.argsort(-prominence, 1, kind="stable")[:, :_PROMINENT_POINT_COUNT])
    return np.take_along_axis(candidate_points, np.concatenate(chosen).T[..., None], 0)
