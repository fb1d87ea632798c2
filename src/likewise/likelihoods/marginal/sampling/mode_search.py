"""Multistart search for the modes of each block, and a mixture approximation on them."""

from typing import NamedTuple

import numpy as np

from likewise.likelihoods.marginal.integrands import IntegrandBatch
from likewise.likelihoods.marginal.modes import Modes, find_distinct_modes, find_modes
from likewise.likelihoods.marginal.sampling.density_adapters import (
    WhitenedIntegrand,
    compute_covariance_root,
)
from likewise.likelihoods.marginal.sampling.ray_search import search_rays
from likewise.likelihoods.marginal.starts import sample_overdispersed_starts, select_search_starts
from likewise.numerics.arrays import Array
from likewise.numerics.linalg.dense import DenseCurvature
from likewise.numerics.samplers.mixture import Mixture, compute_squared_norm, get_max_df
from likewise.numerics.samplers.weights import compute_log_sum, normalize_weights

#: A unimodal block of higher dimension is whitened by its structured curvature, not a dense one.
MAX_DENSE_DIMENSION = 200
#: A mode this far below the dominant one in log mass is dropped.
_NEGLIGIBLE_LOG_RATIO = 12.0
#: Three modes within this log mass of the dominant one suggest more, as under label switching.
_COMPARABLE_LOG_RATIO = 3.0
_MAX_MULTIMODAL_BLOCKS = 8
#: Starts times dimensions, in one round of `_enumerate_modes`.
_VALUES_PER_ROUND = 1 << 10
_MAX_ROUNDS = 16
_MAX_RAY_STARTS = 16
#: A log importance weight this far above the log mass of the modes is beyond any tail of theirs.
_UNEXPLAINED_EXCESS = 12.0
_MAX_SYMMETRY_DIMENSION = 24
_MAX_ENUMERATED_MODES = 160


class ModeSearchResult(NamedTuple):
    """The result of a mode search in each block."""

    #: The blocks to sample, which may be a whitened view of those given.
    blocks: IntegrandBatch
    mixture: Mixture
    #: (count, dim): the mode with the largest mass, in the original coordinates.
    mode: Array
    #: Whether `mode` converged, and the mixture includes every mode that was found.
    is_complete: Array
    #: The estimated increase in the log integral from modes that the mixture lacks.
    log_missed_mass: Array
    #: The largest log ratio of the density to the mixture in the ray search.
    max_excess: Array | float = -np.inf


class ExtendedModes(NamedTuple):
    """Modes in the order of `find_distinct_modes`, after a search for those with small basins."""

    block_indices: Array
    modes: Modes
    #: For each mode, whether that search found it.
    is_new: Array
    #: For each block, the ray search's `max_excess`; or -inf if the block gained a mode.
    max_excess: Array


def search_modes(
    blocks: IntegrandBatch,
    starts: int | None,
    max_modes: int,
    rng: np.random.Generator,
    thorough: bool = False,
    ray_evaluations: int = 0,
) -> ModeSearchResult:
    """Search each block for modes, and return a mixture on the `max_modes` with the most mass.

    With `thorough`, a block with many comparable modes is searched until no new ones are found.
    `ray_evaluations` of each block go to the search for modes with small basins.
    """
    count, dim = blocks.count, blocks.dim
    log_missed_mass = np.zeros(count)
    if blocks.is_unimodal:
        modes = find_modes(blocks, tolerance=1e-3)
        if dim <= MAX_DENSE_DIMENSION:
            return ModeSearchResult(
                blocks, make_mode_mixture(modes), modes.location, modes.converged, log_missed_mass
            )
        whitened = WhitenedIntegrand(blocks, modes.location, modes.curvature)
        return ModeSearchResult(
            whitened,
            Mixture.make_standard(1, dim),
            modes.location,
            modes.converged,
            log_missed_mass,
        )
    points = (
        select_search_starts(blocks, rng)
        if starts is None
        else sample_overdispersed_starts(blocks, starts, rng)
    )
    block_indices, modes = find_distinct_modes(blocks, points, _NEGLIGIBLE_LOG_RATIO)
    # When most starts reach a mode of their own, others have surely been missed.
    is_complete = np.bincount(block_indices) <= min(max_modes, max(2, len(points) // 4))
    max_excess = np.full(count, -np.inf)
    if ray_evaluations:
        block_indices, modes, _, max_excess = _add_narrow_modes(
            blocks, block_indices, modes, ray_evaluations, rng
        )
        is_complete &= np.bincount(block_indices) <= max_modes
    offsets = np.searchsorted(block_indices, np.arange(count))
    if thorough and len(multimodal := _find_multimodal_blocks(block_indices, modes)):
        mode_sets = [
            modes.take(np.flatnonzero(block_indices == block)[:max_modes]) for block in range(count)
        ]
        for block in multimodal:
            mode_sets[block], log_missed_mass[block] = _enumerate_modes(
                blocks.take(np.array([block])), mode_sets[block], rng
            )
        block_indices = np.repeat(np.arange(count), [len(mode_set.value) for mode_set in mode_sets])
        modes, max_modes, is_complete[multimodal] = (
            _concatenate_modes(mode_sets),
            _MAX_ENUMERATED_MODES,
            True,
        )
        offsets, max_excess[multimodal] = np.searchsorted(block_indices, np.arange(count)), -np.inf
    mixture = make_mode_mixture(modes, block_indices, max_modes)
    is_complete &= modes.converged[offsets]
    return ModeSearchResult(
        blocks, mixture, modes.location[offsets], is_complete, log_missed_mass, max_excess
    )


def _add_narrow_modes(
    blocks: IntegrandBatch,
    block_indices: Array,
    modes: Modes,
    evaluation_count: int,
    rng: np.random.Generator,
) -> ExtendedModes:
    """Add the modes reached from a ray search and from the maxima of the density's components."""
    offsets = np.searchsorted(block_indices, np.arange(blocks.count))
    origin = modes.location[offsets]
    start_count = int(np.clip(_VALUES_PER_ROUND // (blocks.count * blocks.dim), 2, _MAX_RAY_STARTS))
    mixture = make_mode_mixture(modes, block_indices, int(np.clip(4096 // blocks.dim**2, 4, 64)))
    rays = search_rays(blocks, mixture, evaluation_count, start_count, rng)
    starts, is_valid = rays.starts, rays.is_valid
    if len(maxima := blocks.find_component_starts(origin)):
        # A term that is no component of a mixture can have its maximum where there is no mass.
        is_plausible = (
            blocks.log_density(maxima) > modes.value[offsets] - _NEGLIGIBLE_LOG_RATIO * blocks.dim
        )
        starts, is_valid = (
            np.concatenate([starts, maxima]),
            np.concatenate([is_valid, is_plausible]),
        )
    if not len(searched := np.flatnonzero(is_valid.any(0))):
        return ExtendedModes(
            block_indices, modes, np.zeros(len(block_indices), bool), rays.max_excess
        )
    starts = np.where(is_valid[..., None], starts, origin)[is_valid.any(1)][:, searched]
    new_block_indices, new_modes = find_distinct_modes(
        blocks.take(searched), starts, _NEGLIGIBLE_LOG_RATIO
    )
    new_block_indices = searched[new_block_indices]
    # An optimisation that stalls above a proper maximum may have reached a cusp or an edge.
    highest = np.where(modes.converged[offsets], np.maximum.reduceat(modes.value, offsets), np.inf)
    stalled_above = new_modes.value > highest[new_block_indices] + 1
    assert isinstance(new_modes.curvature, DenseCurvature)
    keep = (new_modes.converged & new_modes.curvature.is_positive_definite) | stalled_above
    for index in np.flatnonzero(keep):
        displacements = (
            modes.location[block_indices == new_block_indices[index]] - new_modes.location[index]
        )
        curvature = new_modes.take(np.array([index])).curvature
        keep[index] = (compute_squared_norm(curvature.whiten(displacements[:, None])) > 1).all()
    is_new = np.arange(len(block_indices) + keep.sum()) >= len(block_indices)
    block_indices = np.append(block_indices, new_block_indices[keep])
    modes = _concatenate_modes([modes, new_modes.take(np.flatnonzero(keep))])
    log_mass = np.fmax(modes.compute_laplace_values(), -np.inf)
    order = np.lexsort((-log_mass, block_indices))
    dominant = order[np.searchsorted(block_indices[order], np.arange(blocks.count))][
        block_indices[order]
    ]
    order = order[
        (order == dominant) | (log_mass[order] > log_mass[dominant] - _NEGLIGIBLE_LOG_RATIO)
    ]
    rays.max_excess[block_indices[order[is_new[order]]]] = -np.inf
    return ExtendedModes(block_indices[order], modes.take(order), is_new[order], rays.max_excess)


def estimate_missed_mass(
    blocks: IntegrandBatch,
    block_indices: Array,
    modes: Modes,
    evaluation_count: int,
    rng: np.random.Generator,
) -> Array:
    """Return the mass that further searches find in each block, relative to that of `modes`.

    It is infinite if the density at some point is far higher than the modes can explain.
    """
    log_mass = np.logaddexp.reduceat(
        modes.compute_laplace_values(), np.searchsorted(block_indices, range(blocks.count))
    )
    search = _add_narrow_modes(blocks, block_indices, modes, evaluation_count, rng)
    relative_mass = np.exp(search.modes.compute_laplace_values() - log_mass[search.block_indices])
    missed = np.bincount(search.block_indices, np.where(search.is_new, relative_mass, 0))
    for block in _find_multimodal_blocks(block_indices, modes):
        known_modes = modes.take(np.flatnonzero(block_indices == block))
        all_modes, log_factor = _enumerate_modes(blocks.take(np.array([block])), known_modes, rng)
        total = compute_log_sum(all_modes.compute_laplace_values()) + log_factor
        missed[block] = max(missed[block], np.expm1(total - log_mass[block]))
    return np.where(search.max_excess > log_mass + _UNEXPLAINED_EXCESS, np.inf, missed)


def _find_multimodal_blocks(block_indices: Array, modes: Modes) -> Array:
    """Return the blocks with 3 or more comparable modes; or none, if there are too many."""
    log_mass = modes.compute_laplace_values()
    is_comparable = modes.converged & (
        log_mass > log_mass[np.searchsorted(block_indices, block_indices)] - _COMPARABLE_LOG_RATIO
    )
    multimodal = np.flatnonzero(np.bincount(block_indices, is_comparable) >= 3)
    return multimodal if len(multimodal) <= _MAX_MULTIMODAL_BLOCKS else multimodal[:0]


def _enumerate_modes(
    block: IntegrandBatch, modes: Modes, rng: np.random.Generator
) -> tuple[Modes, float]:
    """Search in rounds until every mode with non-negligible mass has been hit several times.

    Return the modes with the most mass, and the log ratio of the total mass to theirs. The unseen
    mass is Chao's capture-recapture estimate, from the modes hit only once or twice.
    """
    hit_counts, n = np.ones(len(modes.value)), int(np.clip(_VALUES_PER_ROUND // block.dim, 3, 120))
    swaps = _find_symmetries(block, modes)
    for _ in range(_MAX_ROUNDS):
        if len(swaps):
            # Start from the modes with the fewest hits, whose neighbours are least explored.
            sources = np.flatnonzero(modes.value > modes.value[0] - _COMPARABLE_LOG_RATIO)
            sources = np.resize(
                sources[np.argsort(hit_counts[sources] + rng.random(len(sources)))], n
            )
            starts = modes.location[sources[:, None], rng.choice(swaps, n)][:, None]
        else:
            starts = sample_overdispersed_starts(block, n + 1, rng)[1:]
        new_modes = find_distinct_modes(block, starts, _NEGLIGIBLE_LOG_RATIO)[1]
        is_same = (
            compute_squared_norm(
                modes.curvature.whiten(new_modes.location[:, None] - modes.location)
            )
            < 1
        )
        new_indices = np.flatnonzero(~is_same.any(1) & new_modes.converged)
        modes, hit_counts = (
            _concatenate_modes([modes, new_modes.take(new_indices)]),
            np.append(hit_counts + is_same.any(0), [1] * len(new_indices)),
        )
        log_mass = np.fmax(modes.compute_laplace_values(), -np.inf)
        weights = normalize_weights(log_mass)
        singleton_mass, doubleton_mass = (
            weights[hit_counts == 1].sum(),
            weights[hit_counts == 2].sum(),
        )
        if singleton_mass + doubleton_mass / 3 < 0.003:
            break
    typical = weights[hit_counts == 1] @ weights[hit_counts == 1] / (singleton_mass + 1e-300)
    unseen = singleton_mass**2 / (2 * (doubleton_mass + typical) + 1e-300)
    order = np.argsort(-log_mass)[:_MAX_ENUMERATED_MODES]
    order = order[log_mass[order] > log_mass.max() - _NEGLIGIBLE_LOG_RATIO]
    return modes.take(order), float(np.log((1 + unseen) / weights[order].sum()))


def _find_symmetries(block: IntegrandBatch, modes: Modes) -> Array:
    """Return the coordinate transpositions that map the dominant mode to an equally high one."""
    dim, dominant = block.dim, modes.location[0]
    # Random starts find the few permutations of 3 coordinates, and other modes as well.
    if not 3 < dim <= _MAX_SYMMETRY_DIMENSION:
        return np.empty((0, dim), int)
    left, right = np.triu_indices(dim, 1)
    swaps, rows = np.tile(np.arange(dim), (len(left), 1)), np.arange(len(left))
    swaps[rows, left], swaps[rows, right] = right, left
    optima = find_modes(block.take(0 * rows), dominant[swaps], 1e-2, 15)
    start_distance, dominant_distance = (
        compute_squared_norm(optima.curvature.whiten(optima.location - x))
        for x in (dominant[swaps], dominant)
    )
    return swaps[
        (np.abs(optima.value - modes.value[0]) < 0.01)
        & (dominant_distance > 1 + 4 * start_distance)
    ]


def _concatenate_modes(mode_sets: list[Modes]) -> Modes:
    rows = []
    for modes in mode_sets:
        dense = modes.curvature
        assert isinstance(dense, DenseCurvature)
        factors = dense.root, dense.inverse_root, dense.is_positive_definite
        rows.append((modes.location, modes.value, modes.converged, *factors))
    location, value, converged, *columns = map(np.concatenate, zip(*rows, strict=True))
    return Modes(location, value, DenseCurvature(*columns), converged)


def make_mode_mixture(
    modes: Modes, block_indices: Array | None = None, max_modes: int = 1
) -> Mixture:
    """Return a Student-t component at each mode, weighted by its Laplace mass.

    `modes` must be in the order of `find_distinct_modes`.
    """
    mode_count, dim = modes.location.shape
    mode_counts = np.ones(mode_count, int) if block_indices is None else np.bincount(block_indices)
    rank = np.arange(min(mode_counts.max(), max_modes))
    is_used = rank < mode_counts[:, None]
    index = (np.cumsum(mode_counts) - mode_counts)[:, None] + rank * is_used
    log_mass = np.nan_to_num(modes.compute_laplace_values(), nan=-1e300, neginf=-1e300)
    root = compute_covariance_root(modes.curvature, mode_count, dim)
    log_weight = np.where(is_used, log_mass[index], -np.inf)
    return Mixture.from_parameters(
        log_weight, modes.location[index], root[index], get_max_df(dim) / 3
    )
