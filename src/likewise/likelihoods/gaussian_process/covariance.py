"""The covariance of a field, of grouping terms beside it, and of noise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array, hstack

from likewise.distributions.kernels.correlation import Kernel
from likewise.distributions.kernels.transforms import Expm1Transform
from likewise.errors import TooLargeError
from likewise.likelihoods.gaussian_process.groups import GroupDesign
from likewise.numerics.arrays import Array, split_rows
from likewise.numerics.parallel import map_chunks
from likewise.numerics.parameters import Block, Parameters

_MAX_BYTES = 8e9
_CHUNK_SIZE = 40_000


@dataclass(frozen=True)
class Covariance:
    """The working coordinates are, in order: field variance, kernel, each group, nugget."""

    kernel: Kernel
    #: Coordinates, of shape (dim, size).
    axes: Array
    field: Expm1Transform
    nugget: Expm1Transform | None
    #: The multiple of the nugget at each point.
    noise: Array
    groups: Sequence[GroupDesign] = ()
    #: The fraction of the field's variance that is added to the diagonal, for numerical stability.
    jitter: float = 1e-12

    @property
    def size(self) -> int:
        return self.axes.shape[1]

    @cached_property
    def blocks(self) -> list[Block]:
        groups = [block for group in self.groups for block in group.term.blocks]
        return [self.field, *self.kernel.blocks, *groups, *filter(None, [self.nugget])]

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.blocks)

    def shape(self, x: Array) -> Array:
        """Return the kernel's coordinates in `x`."""
        return x[1 : 1 + len(self.kernel.blocks)]

    def split_by_group(self, x: Array) -> list[tuple[GroupDesign, Array]]:
        """Return each group with its coordinates in `x`."""
        ends = np.cumsum([1 + len(self.kernel.blocks), *(g.term.size for g in self.groups)])
        return list(zip(self.groups, np.split(x, ends)[1:], strict=False))

    def make_group_start(self) -> Array:
        terms = [group.term for group in self.groups]
        return np.concatenate(
            [[], *(term.make_start(np.full(len(term.effects), 0.4)) for term in terms)]
        )

    def drop_groups(self) -> tuple[Covariance, Array]:
        """Return the covariance without groups, and the indices of its coordinates in `x`."""
        indices = np.arange(1 + len(self.kernel.blocks))
        if self.nugget:
            indices = np.r_[indices, self.parameters.size - 1]
        return replace(self, groups=()), indices

    def take(self, rows: Array) -> Covariance:
        groups = [group.take(rows) for group in self.groups]
        return replace(self, axes=self.axes.take(rows, 1), noise=self.noise[rows], groups=groups)

    def compute_nugget_variance(self, x: Array) -> float:
        return self.nugget.power(x[-1])[0] if self.nugget else 0.0

    def compute_entries(self, x: Array, i: Array, j: Array) -> Array:
        """Return the entries at broadcast `i` and `j`, then their derivatives, on a new axis 0."""
        correlation, derivatives = self.kernel.correlation(
            self.axes.take(i, 1) - self.axes.take(j, 1), self.shape(x)
        )
        is_diagonal = i == j
        correlation[is_diagonal] = 1 + self.jitter
        variance, variance_derivative = self.field.power(x[0])
        entries = np.zeros((1 + len(x), *is_diagonal.shape))
        np.multiply(variance, correlation, out=entries[0])
        np.multiply(variance_derivative, correlation, out=entries[1])
        index = 2
        for derivative in derivatives:
            np.multiply(variance, derivative, out=entries[index])
            index += 1
        for group, group_x in self.split_by_group(x):
            group_entries = group.compute_entries(group_x, i, j)
            entries[0] += group_entries[0]
            entries[index : index + len(group_x)] = group_entries[1:]
            index += len(group_x)
        if self.nugget:
            noise = np.broadcast_to(self.noise[i], is_diagonal.shape)[is_diagonal]
            variance, variance_derivative = self.nugget.power(x[-1])
            entries[0][is_diagonal] += variance * noise
            entries[-1][is_diagonal] = variance_derivative * noise
        return entries

    def build_matrices(self, x: Array, count: int | None = None) -> Array:
        """Return the dense covariance and its derivatives, or the first `count` of these."""
        count = count or 1 + len(x)
        self.check_dense_memory(count + 3)
        matrices, indices = np.empty((count, self.size, self.size)), np.arange(self.size)

        def fill(rows: slice) -> None:
            entries = self.compute_entries(x, indices[rows, None], indices[None, : rows.stop])[
                :count
            ]
            matrices[:, rows, : rows.stop] = entries
            matrices[:, : rows.stop, rows] = entries.transpose(0, 2, 1)

        map_chunks(fill, split_rows(self.size, max(16, _CHUNK_SIZE // self.size)))
        return matrices

    def check_dense_memory(self, matrix_count: int, size: int | None = None) -> None:
        byte_count = 8.0 * matrix_count * (size or self.size) ** 2
        if byte_count > _MAX_BYTES:
            raise TooLargeError(
                f"A dense covariance for {self.size:,} points would need about "
                f"{byte_count / 1e9:,.0f} GB, and the limit is {_MAX_BYTES / 1e9:.0f} GB. "
                "Use method='vecchia'."
            )

    def build_group_root(self, x: Array) -> csr_array:
        """Return A, with one column per group effect, such that the groups add A A'."""
        roots = [group.build_loadings(group_x) for group, group_x in self.split_by_group(x)]
        return hstack([csr_array((self.size, 0)), *roots], format="csr")
