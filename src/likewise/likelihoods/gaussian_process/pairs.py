"""The selection of pairs of rows for a pairwise or tapered likelihood."""

from typing import NamedTuple

import numpy as np

from likewise.distributions.kernels.space import Space, find_distinct_points
from likewise.errors import ModelError
from likewise.likelihoods.composite.base import hash_components
from likewise.likelihoods.gaussian_process.options import PairOptions
from likewise.numerics.arrays import Array
from likewise.numerics.neighbours import (
    build_kd_tree,
    find_nearest_pairs,
    find_pairs_within,
    query_nearest,
)

_TAPER_NEIGHBOURS = 30


class Pairs(NamedTuple):
    """The two rows of each pair."""

    first: Array
    second: Array
    #: A description of the selection rule.
    description: str
    #: A positive definite function that falls to zero at the cutoff, if there is one.
    taper: Array | None = None

    def compute_fingerprint(self, axes: Array, tapered: bool = False) -> str:
        """Return a hash of the pairs of locations that is invariant to the order of the rows."""
        projections = np.einsum("ij,i->j", axes, np.sqrt(2.0 + np.arange(len(axes))))
        weights = self.taper if tapered and self.taper is not None else 1.0
        return hash_components(projections[np.array([self.first, self.second])], weights)

    def make_notes(self, row_count: int) -> list[str]:
        unpaired_count = row_count - len(np.union1d(self.first, self.second))
        warnings = [
            f"{unpaired_count:,} rows are in no pair, and play no part. Raise cutoff= to use them."
        ]
        return [f"The likelihood is a sum over {len(self.first):,} pairs: {self.description}."] + (
            warnings if unpaired_count else []
        )


def select_likelihood_pairs(
    space: Space, axis_scales: Array | float, options: PairOptions, max_pairs: int, neighbours: int
) -> Pairs:
    """Select pairs by `options`; by default all if at most `max_pairs`, else nearest neighbours."""
    row_count = len(space.points)
    if options.cutoff is not None:
        return _select_within_cutoff(space, axis_scales if space.timed else 1.0, options.cutoff)
    if options.neighbours is None and row_count * (row_count - 1) // 2 <= max_pairs:
        first, second = np.triu_indices(row_count, 1)
        return Pairs(first, second, "all of them")
    # Rows that share a site must not take up all of one another's neighbours.
    count = options.neighbours or neighbours + 2 * (
        row_count // len(find_distinct_points(space.points)[0]) - 1
    )
    first, second = find_nearest_pairs(space.points * axis_scales, count)
    return Pairs(first, second, f"each row with its {count} nearest")


def select_taper_pairs(space: Space, axis_scales: Array | float, options: PairOptions) -> Pairs:
    """Select pairs within `options.cutoff`, or the median distance to the k-th neighbour."""
    if options.cutoff is not None:
        return _select_within_cutoff(space, axis_scales if space.timed else 1.0, options.cutoff)
    sites = find_distinct_points(space.points)[0] * axis_scales
    probes = sites[:: len(sites) // 500 + 1]
    farthest = query_nearest(
        build_kd_tree(sites), probes, 1 + (options.neighbours or _TAPER_NEIGHBOURS)
    )[:, -1]
    radius = float(np.median(np.linalg.norm(sites[farthest] - probes, axis=1)))
    return _select_within_cutoff(space, axis_scales, float(f"{radius:.2g}"))


def _select_within_cutoff(
    space: Space, axis_scales: Array | float, cutoff: float | tuple[float, float]
) -> Pairs:
    """Select by `cutoff`: a number bounds the scaled distance, and a pair the distance and lag."""
    points = space.points
    if isinstance(cutoff, tuple):
        spans = (
            np.linalg.norm(np.ptp(space.get_spatial_coordinates(points), axis=0)),
            np.ptp(points[:, -1]),
        )
        limits = np.array([space.chord(cutoff[0]), cutoff[1]])
        radii = np.minimum(limits, spans)
        axes = np.r_[np.full(points.shape[1] - 1, radii[0]), radii[1]]
        first, second = find_pairs_within(points / axes, np.sqrt(2) * (1 + 1e-12))
        delta = points[first] - points[second]
        ratios = [space.distance(delta.T, arc=False) / limits[0], np.abs(delta[:, -1]) / limits[1]]
        description = f"those within {cutoff[0]:g} in space and {cutoff[1]:g} in time"
    else:
        points, radius = points * axis_scales, space.chord(cutoff)
        first, second = find_pairs_within(points, radius * (1 + 1e-12))
        ratios = [np.linalg.norm(points[first] - points[second], axis=1) / radius]
        description = f"those within {cutoff:g}" + ", with time scaled to distance" * space.timed
    is_inside = np.max(ratios, axis=0) <= 1 + 1e-12
    if not (np.max(ratios, axis=0)[is_inside] > 0).any() and np.isfinite(cutoff).all():
        raise ModelError(f"No two sites lie within the cutoff {cutoff}. Raise cutoff=.")
    taper = np.prod(
        [_evaluate_wendland(ratio[is_inside], points.shape[1]) for ratio in ratios], axis=0
    )
    return Pairs(first[is_inside], second[is_inside], description, taper)


def _evaluate_wendland(ratio: Array, dim: int) -> Array:
    power = max(dim, 3) // 2 + 3
    return np.maximum(1 - ratio, 0) ** power * (1 + power * ratio)
