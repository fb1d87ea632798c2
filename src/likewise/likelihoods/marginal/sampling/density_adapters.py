"""Adapters of integrands for the samplers: counting, whitening and stacking."""

from collections.abc import Sequence
from copy import copy

import numpy as np

from likewise.likelihoods.marginal.integrands import Curvature, IntegrandBatch
from likewise.numerics.arrays import Array
from likewise.numerics.linalg.batched import apply_or_nan

_VALUES_PER_CHUNK = 1 << 16


class CountingDensity:
    """Blocks as a sampler's target, with points laid out (count, n, dim).

    A NaN or infinite density is counted and given no mass. The counts are kept by block, and
    shared with every `take`.
    """

    def __init__(self, blocks: IntegrandBatch) -> None:
        self.blocks, self.is_differentiable = blocks, blocks.is_differentiable
        self.index = np.arange(blocks.count)
        self.evaluations, self.invalid = np.zeros((2, blocks.count), int)

    def take(self, index: Array) -> CountingDensity:
        if np.array_equal(index, np.arange(self.blocks.count)):
            return self
        subset = copy(self)
        subset.blocks, subset.index = self.blocks.take(index), self.index[index]
        return subset

    def log_density(self, x: Array) -> Array:
        value = np.concatenate([self.blocks.log_density(w) for w in self._split_and_count(x)]).T
        valid = value < np.inf
        if valid.all():
            return value
        self.invalid[self.index] += (~valid & np.isfinite(x).all(2)).sum(1)
        return np.where(valid, value, -np.inf)

    def gradient(self, x: Array) -> tuple[Array, Array]:
        values, gradients = zip(*map(self.blocks.gradient, self._split_and_count(x)), strict=True)
        value = np.concatenate(values).T
        return np.where(value < np.inf, value, -np.inf), np.concatenate(gradients).swapaxes(0, 1)

    def _split_and_count(self, x: Array) -> list[Array]:
        count, n, dim = x.shape
        self.evaluations[self.index] += n
        chunk_size = int(np.clip(_VALUES_PER_CHUNK // (count * dim), 8, 512))
        return np.split(np.ascontiguousarray(x.swapaxes(0, 1)), range(chunk_size, n, chunk_size))


class WhitenedIntegrand(IntegrandBatch):
    """One large block, in the coordinates that make its normal approximation standard."""

    count = 1

    def __init__(self, block: IntegrandBatch, centre: Array, curvature: Curvature) -> None:
        self.block, self.centre, self.curvature = block, centre, curvature
        self.dim, self.is_differentiable = block.dim, block.is_differentiable
        self.log_jacobian = -curvature.log_determinant() / 2

    def unwhiten(self, z: Array) -> Array:
        return self.centre + self.curvature.apply_covariance_root(z)

    def log_density(self, w: Array) -> Array:
        return self.block.log_density(self.unwhiten(w)) + self.log_jacobian

    def gradient(self, w: Array) -> tuple[Array, Array]:
        value, gradient = self.block.gradient(self.unwhiten(w))
        return value + self.log_jacobian, self.curvature.whiten(self.curvature.solve(gradient))

    def take(self, index: Array) -> IntegrandBatch:
        return self


class StackedIntegrands(IntegrandBatch):
    """Blocks of one dimension from several candidates, as one batch."""

    def __init__(self, members: Sequence[IntegrandBatch], order: Array | None = None) -> None:
        self.members, self.dim = members, members[0].dim
        self.is_unimodal = all(member.is_unimodal for member in members)
        self.is_differentiable = all(member.is_differentiable for member in members)
        self.offsets = np.cumsum([0] + [member.count for member in members])
        self.count = int(self.offsets[-1])
        #: The index of each block of the batch in the concatenation of the members.
        self.order = np.arange(self.count) if order is None else order
        self.member_indices = np.split(np.argsort(self.order), self.offsets[1:-1])

    def log_density(self, w: Array) -> Array:
        return self._gather_results(
            [member.log_density(points) for member, points in self._scatter_points(w)], 1
        )

    def gradient(self, w: Array) -> tuple[Array, Array]:
        results = [member.gradient(points) for member, points in self._scatter_points(w)]
        values, gradients = zip(*results, strict=True)
        return self._gather_results(values, 1), self._gather_results(gradients, 1)

    def expand(self, w: Array) -> tuple[Array, Array, Array | None]:
        results = [member.expand(points) for member, points in self._scatter_points(w)]
        values, gradients, curvatures = zip(*results, strict=True)
        matrices = None
        if all(curvature is not None for curvature in curvatures):
            pairs = zip(curvatures, gradients, strict=True)
            matrices = self._gather_results([_to_dense_curvature(c, *g.shape) for c, g in pairs], 0)
        return self._gather_results(values, 0), self._gather_results(gradients, 0), matrices

    def sample_starts(self, n: int, rng: np.random.Generator) -> Array:
        return self._gather_results([member.sample_starts(n, rng) for member in self.members], 1)

    def find_component_starts(self, w: Array) -> Array:
        pairs = self._scatter_points(w)
        starts = [member.find_component_starts(points) for member, points in pairs]
        start_count = max(map(len, starts))
        padded = [
            np.concatenate(
                [member_starts, points[None].repeat(start_count - len(member_starts), 0)]
            )
            for member_starts, (_, points) in zip(starts, pairs, strict=True)
        ]
        return self._gather_results(padded, 1)

    def take(self, index: Array) -> IntegrandBatch:
        stacked_index = self.order[index]
        member_index = np.searchsorted(self.offsets, stacked_index, side="right") - 1
        members = [
            self.members[k].take(stacked_index[member_index == k] - self.offsets[k])
            for k in np.unique(member_index)
        ]
        if len(members) == 1:
            return members[0]
        return StackedIntegrands(members, np.argsort(np.argsort(member_index, kind="stable")))

    def _scatter_points(self, w: Array) -> list[tuple[IntegrandBatch, Array]]:
        return [
            (member, w[..., index, :])
            for member, index in zip(self.members, self.member_indices, strict=True)
        ]

    def _gather_results(self, arrays: Sequence[Array], axis: int) -> Array:
        return np.concatenate(arrays, axis).take(self.order, axis)


def compute_covariance_root(curvature: Curvature, count: int, dim: int) -> Array:
    """Return the matrices (count, dim, dim) of `curvature.apply_covariance_root`."""
    return curvature.apply_covariance_root(np.eye(dim)[:, None].repeat(count, 1)).transpose(1, 2, 0)


def _to_dense_curvature(curvature: Array | Curvature, count: int, dim: int) -> Array:
    if isinstance(curvature, np.ndarray):
        return curvature
    inverse = apply_or_nan(np.linalg.inv, compute_covariance_root(curvature, count, dim))
    return inverse.mT @ inverse
