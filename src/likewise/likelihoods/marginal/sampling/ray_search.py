"""A search for modes with small basins, by evaluating the density along rays from a known mode.

Optimisation from prior draws finds a mode in proportion to the volume of its basin. A ray needs
only to cross the basin: the density then increases with the distance from the ray's origin.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from likewise.likelihoods.marginal.integrands import IntegrandBatch
from likewise.likelihoods.marginal.sampling.density_adapters import CountingDensity
from likewise.numerics.arrays import Array
from likewise.numerics.samplers.mixture import Mixture, compute_squared_norm

_BUDGET_FRACTION = 0.02
_MIN_BATCH_EVALUATIONS = 8192
#: The points of a ray, as fractions of its length.
_RAY_FRACTIONS = 0.7 ** np.arange(5, -1, -1)
#: The fraction of the remaining rays that may change exactly 1, 2 and 3 coordinates.
_SPARSE_RAY_FRACTIONS = 0.1, 0.5, 0.5
#: Rays that change few coordinates are repeated at most this many times for each sign pattern.
_MAX_REPEATS = 4
#: The length of the shortest rays, in standard deviations of the mode at their origin.
_MIN_LENGTH = 12.0
#: A smaller increase in log density along a ray is attributed to rounding.
_MIN_INCREASE = 1e-3
_VALUES_PER_CHUNK = 1 << 17


class RaySearchResult(NamedTuple):
    """The result of the ray search in each block."""

    #: (start_count, count, dim): points beyond a local minimum along a ray, best first.
    starts: Array
    #: (start_count, count): False where a block has fewer such points than `start_count`.
    is_valid: Array
    #: The largest log ratio of the density to the mixture at any point of any ray.
    max_excess: Array


def compute_search_size(blocks: IntegrandBatch, budget: float) -> int:
    """Return the number of evaluations of each block for the ray search.

    It is a fixed fraction of `budget`, or less in low dimension, where few rays cover the space.
    """
    sufficient_count = max(_MIN_BATCH_EVALUATIONS // blocks.count, 8 * 4**blocks.dim)
    return int(min(_BUDGET_FRACTION * budget, sufficient_count))


def search_rays(
    blocks: IntegrandBatch,
    mixture: Mixture,
    evaluation_count: int,
    start_count: int,
    rng: np.random.Generator,
) -> RaySearchResult:
    """Evaluate each block about `evaluation_count` times, on rays from its dominant component."""
    count, dim = blocks.count, blocks.dim
    density, rows = CountingDensity(blocks), np.arange(count)
    dominant = mixture.log_weight.argmax(1)
    origin = mixture.mean[rows, dominant][:, None]
    local = Mixture.from_parameters(
        np.zeros((count, 1)), origin, mixture.root[rows, dominant][:, None], 1.0
    )
    prior = Mixture.from_points(blocks.sample_starts(64, rng).swapaxes(0, 1), dense=False)
    scale = prior.root + np.abs(origin - prior.mean) / 2
    directions = _make_directions(max(2, evaluation_count // len(_RAY_FRACTIONS)), dim, rng)
    chunk_size = max(1, _VALUES_PER_CHUNK // (mixture.mean.size * len(_RAY_FRACTIONS)))
    starts, scores = origin.repeat(start_count, 1), np.full((count, start_count), -np.inf)
    max_excess = np.full(count, -np.inf)
    for chunk in np.split(directions, range(chunk_size, len(directions), chunk_size)):
        offsets = scale * chunk
        # Under a vague prior, half of the rays have lengths between the posterior's and its scale.
        length = np.sqrt(compute_squared_norm(local.whiten(origin + offsets)[:, 0]))
        exponent = rng.uniform(-1, 1, length.shape).clip(0)
        offsets *= (np.fmin(_MIN_LENGTH / length, 1) ** exponent)[..., None]
        rays = origin[:, None] + offsets[:, :, None] * _RAY_FRACTIONS[:, None]
        points = rays.reshape(count, -1, dim)
        values = density.log_density(points).reshape(rays.shape[:3])
        excess = np.fmax(values - mixture.log_density(points).reshape(values.shape), -np.inf)
        max_excess = np.maximum(max_excess, excess.max((1, 2)))
        increasing = np.diff(values, prepend=np.inf) > _MIN_INCREASE
        excess = np.where(increasing, excess, -np.inf)
        peaks = np.take_along_axis(rays, excess.argmax(2)[..., None, None], 2)[:, :, 0]
        starts, scores = np.concatenate([starts, peaks], 1), np.hstack([scores, excess.max(2)])
        best = rows[:, None], np.argsort(-scores, 1, kind="stable")[:, :start_count]
        starts, scores = starts[best], scores[best]
    return RaySearchResult(starts.swapaxes(0, 1), (scores > -np.inf).T, max_excess)


def _make_directions(ray_count: int, dim: int, rng: np.random.Generator) -> Array:
    """Return ray endpoints in prior standard deviations: sparse ones, then Gaussian ones."""
    directions = []
    for size, fraction in enumerate(_SPARSE_RAY_FRACTIONS[: dim - 1], 1):
        pattern_count = math.comb(dim, size) * 2**size
        n = min(int(fraction * ray_count), _MAX_REPEATS * pattern_count)
        if pattern_count <= n:
            subsets = np.array(list(itertools.combinations(range(dim), size)))
            patterns = np.arange(n) % pattern_count
            axes = subsets[patterns >> size]
            signs = 2 * (patterns[:, None] >> np.arange(size) & 1) - 1
        else:
            axes, signs = rng.integers(dim, size=(n, size)), rng.choice([-1, 1], (n, size))
        sparse = np.zeros((n, dim))
        np.put_along_axis(sparse, axes, signs * rng.uniform(1, 2.4, (n, size)), 1)
        directions.append(sparse)
        ray_count -= n
    return np.vstack([*directions, 1.5 * rng.standard_normal((ray_count, dim))])
