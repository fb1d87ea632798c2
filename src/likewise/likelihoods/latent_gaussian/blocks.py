"""The independent blocks of a mixed model's latents, for the engines that sample them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from likewise.distributions.derivatives import Partials
from likewise.errors import TooLargeError
from likewise.likelihoods.independent.observations import ObservationModel
from likewise.likelihoods.latent_gaussian.autoregression import AR1Precision
from likewise.likelihoods.latent_gaussian.group_segments import GroupSegments, concatenate_ranges
from likewise.likelihoods.latent_gaussian.modes import LatentGaussianModel
from likewise.likelihoods.latent_gaussian.structure import GroupEffects, LatentStructure
from likewise.likelihoods.marginal.integrands import DifferentiableIntegrand, ParameterDerivatives
from likewise.numerics.arrays import Array, cache_last_point
from likewise.numerics.parallel import map_chunks
from likewise.numerics.reference_distributions import LOG_2PI

_CHUNK_SIZE = 1 << 16
_MAX_CURVATURE_ENTRIES = 1e8


@dataclass(frozen=True)
class BlockMembership:
    """The latents and rows of a set of blocks of equal dimension."""

    #: (count, dim), ascending within a block.
    latents: Array
    #: The rows sorted by block, the offset of each block, and each row's latents within its block.
    rows: Array
    offsets: Array
    local_indices: Array
    fixed: ObservationModel

    def take(self, index: Array) -> BlockMembership:
        positions, offsets = concatenate_ranges(np.append(self.offsets, len(self.rows)), index)
        return BlockMembership(
            self.latents[index],
            self.rows[positions],
            offsets,
            self.local_indices[:, positions],
            self.fixed.take(positions),
        )


def build_memberships(structure: LatentStructure, fixed: ObservationModel) -> list[BlockMembership]:
    """Return one membership for each distinct block dimension."""
    dims = np.bincount(structure.components)
    latents = np.argsort(structure.components, kind="stable")
    block_starts = np.cumsum(dims) - dims
    local = np.empty(structure.size, np.intp)
    local[latents] = np.arange(structure.size) - np.repeat(block_starts, dims)
    order = np.argsort(structure.units, kind="stable")
    bounds = np.append(0, np.cumsum(np.bincount(structure.units)))
    result = []
    for dim in np.unique(dims):
        blocks = np.flatnonzero(dims == dim)
        positions, offsets = concatenate_ranges(bounds, blocks)
        rows, block_latents = order[positions], latents[block_starts[blocks, None] + np.arange(dim)]
        result.append(
            BlockMembership(
                block_latents, rows, offsets, local[structure.index[:, rows]], fixed.take(rows)
            )
        )
    return result


class GroupBlocks(DifferentiableIntegrand):
    """Independent blocks with the same number of latents."""

    def __init__(
        self, rows: LatentGaussianModel, x: Array, effects: GroupEffects, members: BlockMembership
    ) -> None:
        self.rows, self.x, self.effects, self.members = rows, x, effects, members
        self.count, self.dim = members.latents.shape
        self.is_unimodal = rows.fixed.family.is_concave
        self.segments = GroupSegments(rows, members.fixed, x, members.offsets)
        #: The index of each row's latents among those of all the blocks: (columns, rows).
        self.latent_indices = members.local_indices + self.dim * self.segments.segment_ids
        self.values = effects.values[:, members.rows]
        self.constant = (
            self.segments.sum_segments(members.fixed.density.constants) - self.dim * LOG_2PI / 2
        )
        self.ar1_precision = None
        if effects.ar1_precision:
            # A latent is linked only to the one numbered just before it, which is in its block.
            predecessors = members.latents[:, 1:] - 1
            self.ar1_precision = AR1Precision(
                effects.ar1_precision.phi[predecessors],
                effects.ar1_precision.phi_jacobian[:, predecessors],
            )
            self.constant += self.ar1_precision.compute_log_determinant() / 2

    def take(self, index: Array) -> GroupBlocks:
        return GroupBlocks(self.rows, self.x, self.effects, self.members.take(index))

    @cached_property
    def _design(self) -> tuple[sparse.csr_array, sparse.csc_array]:
        pointers = np.arange(0, self.values.size + 1, len(self.values))
        entries = self.values.T.ravel(), self.latent_indices.T.ravel(), pointers
        matrix = sparse.csr_array(entries, (self.values.shape[1], self.count * self.dim))
        return matrix, matrix.T

    @cache_last_point
    def _compute_partials(self, w: Array) -> Partials:
        return self.segments.compute_partials(
            np.ascontiguousarray((self._design[0] @ w.reshape(len(w), -1).T).T)
        )

    def _compute_joint_density(self, w: Array, partials: Partials) -> tuple[Array, Array]:
        """Return the joint log density, and the precision times `w`."""
        precision_product = self.ar1_precision.apply_precision(w) if self.ar1_precision else w
        prior = self.constant - np.einsum("nbi,nbi->nb", w, precision_product) / 2
        return self.segments.sum_segments(partials[""]) + prior, precision_product

    def _split_draws(self, n: int) -> list[slice]:
        step = max(1, _CHUNK_SIZE // len(self.members.rows))
        return [slice(start, start + step) for start in range(0, n, step)]

    def log_density(self, w: Array) -> Array:
        chunks = map_chunks(
            lambda chunk: self._compute_joint_density(w[chunk], self._compute_partials(w[chunk]))[
                0
            ],
            self._split_draws(len(w)),
        )
        return np.concatenate(chunks)

    def _compute_value_and_gradient(self, w: Array, partials: Partials) -> tuple[Array, Array]:
        value, precision_product = self._compute_joint_density(w, partials)
        return value, (self._design[1] @ partials["e"].T).T.reshape(w.shape) - precision_product

    def gradient(self, w: Array) -> tuple[Array, Array]:
        chunks = map_chunks(
            lambda chunk: self._compute_value_and_gradient(
                w[chunk], self._compute_partials(w[chunk])
            ),
            self._split_draws(len(w)),
        )
        values, gradients = zip(*chunks, strict=True)
        return np.concatenate(values), np.concatenate(gradients)

    def expand(self, w: Array) -> tuple[Array, Array, Array]:
        if (size := self.count * self.dim**2) > _MAX_CURVATURE_ENTRIES:
            raise TooLargeError(
                f"Blocks of {self.dim:,} random effects are too large to sample. "
                "Use method='laplace'."
            )
        partials = self._compute_partials(w[None])
        value, gradient = self._compute_value_and_gradient(w[None], partials)
        flat_indices = self.latent_indices[:, None] * self.dim + self.members.local_indices
        products = self.values[:, None] * self.values * -partials["ee"]
        curvature: Array = np.bincount(flat_indices.ravel(), products.ravel(), size)
        curvature = curvature.reshape(-1, self.dim, self.dim)
        axes = np.eye(self.dim)[:, None]
        curvature += (
            self.ar1_precision.apply_precision(axes) if self.ar1_precision else axes
        ).swapaxes(0, 1)
        return value[0], gradient[0], curvature

    def compute_derivatives(self, w: Array, weights: Array | None = None) -> ParameterDerivatives:
        needs_information = weights is not None and self.ar1_precision is None
        loadings = [(a, c, d[self.members.rows]) for a, c, d in self.effects.structure.loadings]

        def differentiate_chunk(chunk: slice) -> ParameterDerivatives:
            partials, flat = self._compute_partials(w[chunk]), w[chunk].reshape(len(w[chunk]), -1)
            predictor_jacobian = np.zeros(
                (self.effects.structure.parameter_count, *partials["e"].shape)
            )
            for coordinate, column, design in loadings:
                np.multiply(
                    flat.take(self.latent_indices[column], axis=1),
                    design,
                    out=predictor_jacobian[coordinate],
                )
            scores = self.segments.compute_scores(partials, predictor_jacobian)
            if chain := self.ar1_precision:
                phi_gradient = chain.differentiate_quadratic_form(
                    w[chunk] ** 2, w[chunk, :, 1:] * w[chunk, :, :-1]
                )
                scores[self.rows.covariance_parameter_slice] += np.einsum(
                    "kbi,nbi->knb", chain.phi_jacobian, phi_gradient + chain.coupling
                )
            information = (
                self.segments.compute_information(partials, predictor_jacobian, weights[chunk])
                if needs_information and weights is not None
                else None
            )
            return ParameterDerivatives(scores.transpose(1, 2, 0), information)

        scores, informations = zip(
            *map_chunks(differentiate_chunk, self._split_draws(len(w))), strict=True
        )
        return ParameterDerivatives(
            np.concatenate(scores), np.sum(informations, axis=0) if needs_information else None
        )
