"""Adaptive quadrature of low-dimensional blocks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from likewise.errors import TooLargeError
from likewise.likelihoods.marginal.integrands import (
    DifferentiableIntegrand,
    IntegrandBatch,
    ParameterDerivatives,
)
from likewise.likelihoods.marginal.modes import Modes, find_distinct_modes, find_modes
from likewise.likelihoods.marginal.quadrature_rules import (
    NODE_COUNTS,
    find_max_level,
    get_rule,
    logsumexp_and_softmax,
    refine_until_converged,
)
from likewise.likelihoods.marginal.starts import select_search_starts
from likewise.numerics.arrays import Array
from likewise.numerics.linalg.dense import DenseCurvature
from likewise.numerics.parallel import make_rng

_START_COUNT = 4
_POINTS_PER_CHUNK = 1 << 17


class PosteriorNodes(NamedTuple):
    """Weighted nodes that represent the posteriors of a subset of the blocks."""

    #: Ascending indices. A multimodal block may appear in several chunks.
    blocks: Array
    #: (n, len(blocks), dim).
    points: Array
    #: (n, len(blocks)). Over all chunks they sum to 1 for each block.
    weights: Array


class QuadratureIntegrals:
    """The log integral of each block, refined until it changes by less than `tolerance`.

    Blocks not known to be unimodal are searched for modes. Each mode has a separate grid, and a
    smooth partition of unity divides the integrand among them. Grids have at most `max_nodes`
    nodes: a block that needs more keeps a larger error. `previous`, the integrals of the same
    blocks at nearby parameters, is a warm start.
    """

    value: Array
    error: Array
    levels: Array
    #: The number of central nodes of each block with a NaN density. They are given no mass.
    invalid: Array

    def __init__(
        self,
        blocks: IntegrandBatch,
        tolerance: float = 1e-7,
        max_nodes: float = 2e5,
        previous: QuadratureIntegrals | None = None,
    ) -> None:
        max_level = find_max_level(blocks.dim, max_nodes)
        if max_level < 1:
            raise TooLargeError(
                f"Quadrature cannot integrate over {blocks.dim} latent variables at once. "
                "Use method='monte-carlo'."
            )
        self.blocks = blocks
        self.block_indices, self.modes = _find_grid_centres(blocks, previous)
        self.invalid = np.zeros(blocks.count, int)
        self.mode_offsets = np.searchsorted(self.block_indices, np.arange(blocks.count + 1))
        # Only the coarse rules can agree by chance on a function that is far from normal.
        initial_levels = np.full(blocks.count, 1 if blocks.is_unimodal else 3)
        if previous is not None:
            initial_levels = np.maximum(
                initial_levels, previous.levels - (previous.error < tolerance / 100)
            )
        with np.errstate(all="ignore"):
            self.value, self.error, self.levels = refine_until_converged(
                self._apply_rule, initial_levels, max_level, tolerance
            )
        self.error[np.isnan(self.value) | (self.invalid > 0) & np.isinf(self.value)] = np.inf
        #: The number of block density evaluations in the final rules.
        self.evaluations = int((NODE_COUNTS[self.levels[self.block_indices]] ** blocks.dim).sum())

    @property
    def dominant_modes(self) -> Modes:
        """The mode with the largest mass in each block."""
        return self.modes.take(self.mode_offsets[:-1])

    def posterior(self) -> Iterator[PosteriorNodes]:
        """Yield the nodes of the final rules in chunks of bounded size."""
        for level in np.unique(self.levels):
            for index, points, terms in self._iterate_log_terms(
                np.flatnonzero(self.levels == level), level
            ):
                with np.errstate(all="ignore"):
                    weights = np.fmax(np.exp(terms - self.value[index]), 0)
                # Tail nodes have negligible weight, and derivatives at them may overflow.
                centre = points[weights.argmax(axis=0), np.arange(len(index))]
                has_weight = weights > 1e-16
                points = np.where(has_weight[..., None], points, centre)
                is_needed = has_weight.any(axis=1)
                if is_needed.any():
                    yield PosteriorNodes(
                        index, points[is_needed], (weights * has_weight)[is_needed]
                    )

    def compute_moments(self) -> tuple[Array, Array]:
        """Return the posterior mean (count, dim) and covariance (count, dim, dim)."""
        centre = self.dominant_modes.location
        mean, second_moment = np.zeros_like(centre), np.zeros((*centre.shape, self.blocks.dim))
        for index, points, weights in self.posterior():
            offsets = points - centre[index]
            mean[index] += np.einsum("nb,nbi->bi", weights, offsets)
            second_moment[index] += np.einsum("nb,nbi,nbj->bij", weights, offsets, offsets)
        return centre + mean, second_moment - mean[:, :, None] * mean[:, None, :]

    def _apply_rule(self, index: Array, level: int) -> Array:
        total = np.full(self.blocks.count, -np.inf)
        self.invalid[index] = 0
        is_central = (get_rule(level, self.blocks.dim).nodes ** 2).sum(axis=1) < 36
        for chunk, _, terms in self._iterate_log_terms(index, level):
            total[chunk] = np.logaddexp(total[chunk], logsumexp_and_softmax(terms)[0])
            self.invalid[chunk] += np.isnan(terms[is_central]).sum(axis=0)
        return total[index]

    def _iterate_log_terms(self, index: Array, level: int) -> Iterator[tuple[Array, Array, Array]]:
        """Yield block indices, nodes and log terms, for one mode of each block at a time."""
        nodes, log_weights = get_rule(int(level), self.blocks.dim)
        chunk_size = max(1, _POINTS_PER_CHUNK // len(nodes))
        mode_counts = np.diff(self.mode_offsets)
        for rank in range(mode_counts[index].max()):
            selected = index[mode_counts[index] > rank]
            for chunk in np.split(selected, range(chunk_size, len(selected), chunk_size)):
                modes = self.modes.take(self.mode_offsets[chunk] + rank)
                noise = np.broadcast_to(nodes[:, None], (len(nodes), *modes.location.shape))
                points = modes.location + modes.curvature.apply_covariance_root(noise)
                blocks = self.blocks if len(chunk) == self.blocks.count else self.blocks.take(chunk)
                terms = blocks.log_density(points) + log_weights[:, None]
                terms -= modes.curvature.log_determinant() / 2
                if (is_multimodal := mode_counts[chunk] > 1).any():
                    terms[:, is_multimodal] += self._compute_log_responsibility(
                        chunk[is_multimodal], rank, points[:, is_multimodal]
                    )
                yield chunk, points, terms

    def _compute_log_responsibility(self, index: Array, rank: int, points: Array) -> Array:
        """Return the log responsibility of mode `rank` for `points`, by normal approximations."""
        mode_counts = np.diff(self.mode_offsets)[index]
        log_densities = np.full((mode_counts.max(), *points.shape[:2]), -np.inf)
        for j, log_density in enumerate(log_densities):
            modes = self.modes.take(self.mode_offsets[index[mode_counts > j]] + j)
            distance = modes.curvature.whiten(points[:, mode_counts > j] - modes.location)
            log_density[:, mode_counts > j] = modes.value - (distance**2).sum(axis=2) / 2
        return log_densities[rank] - logsumexp_and_softmax(log_densities)[0]


class DifferentiableIntegrals(QuadratureIntegrals):
    """The integrals of one part, and their derivatives."""

    blocks: DifferentiableIntegrand

    def compute_derivatives(self) -> ParameterDerivatives:
        means: Array | None = None
        information = 0.0
        for index, points, weights in self.posterior():
            blocks = self.blocks if len(index) == self.blocks.count else self.blocks.take(index)
            scores, curvature = blocks.compute_derivatives(points, weights)
            if means is None:
                means = np.zeros((self.blocks.count, scores.shape[-1]))
            weighted = scores * weights[..., None]
            means[index] += weighted.sum(axis=0)
            if curvature is not None:
                information += curvature - np.tensordot(weighted, scores, ((0, 1), (0, 1)))
        assert means is not None
        return ParameterDerivatives(
            means, None if curvature is None else information + means.T @ means
        )


def _find_grid_centres(
    blocks: IntegrandBatch, previous: QuadratureIntegrals | None
) -> tuple[Array, Modes]:
    if blocks.is_unimodal:
        modes = find_modes(blocks, previous.modes.location if previous else None, 1e-3)
        if previous and not modes.converged.all():
            modes = find_modes(blocks, None, 1e-3)
        return np.arange(blocks.count), _densify_curvature(modes)
    if previous:
        mode_counts = np.diff(previous.mode_offsets)
        previous_indices = (
            previous.mode_offsets[:-1] + np.arange(mode_counts.max())[:, None] % mode_counts
        )
        starts = np.concatenate(
            [
                previous.modes.location[previous_indices],
                blocks.sample_starts(_START_COUNT, make_rng(0)),
            ]
        )
    else:
        starts = select_search_starts(blocks, make_rng(0))
    block_indices, modes = find_distinct_modes(blocks, starts)
    return block_indices, _rescale_curvature(blocks.take(block_indices), modes)


def _densify_curvature(modes: Modes) -> Modes:
    if isinstance(modes.curvature, DenseCurvature):
        return modes
    count, dim = modes.location.shape
    axes = np.broadcast_to(np.eye(dim)[:, None], (dim, count, dim))
    root = modes.curvature.whiten(axes).swapaxes(0, 1)
    return Modes(
        modes.location, modes.value, DenseCurvature.from_matrices(root @ root.mT), modes.converged
    )


def _rescale_curvature(blocks: IntegrandBatch, modes: Modes) -> Modes:
    """Correct the scale of each axis where a plateau or a kink makes the curvature misleading."""
    assert isinstance(modes.curvature, DenseCurvature)
    count, dim = modes.location.shape
    axes = modes.curvature.inverse_root.swapaxes(0, 1)
    scale = np.ones((dim, count))
    with np.errstate(all="ignore"):
        for _ in range(24):
            offsets = scale[..., None] * axes
            values = blocks.log_density(modes.location + np.concatenate([offsets, -offsets]))
            decrease = modes.value - np.fmax(values[:dim], values[dim:])
            factor = np.where(decrease < 0.05, 2.0, np.where(decrease < 3, 1.0, 0.4))
            factor[:, ~np.isfinite(modes.value)] = 1
            factor[(decrease < 0) & (scale >= 1)] = 1  # This axis leads to another mode.
            if (factor == 1).all():
                break
            scale *= factor
    root, inverse = modes.curvature.root, modes.curvature.inverse_root
    curvature = DenseCurvature(
        root / scale.T[:, None, :],
        inverse * scale.T[:, :, None],
        modes.curvature.is_positive_definite,
    )
    return Modes(modes.location, modes.value, curvature, modes.converged)
