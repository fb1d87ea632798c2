"""Sparse Cholesky factors made by eliminating many unconnected variables at once.

Each round takes variables with no entry between them as a diagonal pivot, so that it is a few
whole-array operations. Nested groups need one round for each level, a chain needs a logarithmic
number (cyclic reduction), and crossed groups need one before a dense remainder. The inverse is
found only where the matrix has entries, by running the rounds backwards (Takahashi's equations).

A symmetric matrix is a flat array of entries, at the indices that its layout's
`get_entry_indices` gives.
"""

from functools import cached_property
from typing import Protocol

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack

from likewise.errors import TooLargeError
from likewise.numerics.arrays import Array

#: Up to this many variables, one dense factor is quicker than rounds.
_MAX_UNSPLIT_SIZE = 32
_MAX_DENSE_SIZE = 4000
_MAX_PAIRS = 30_000_000


class SparseFactorization(Protocol):
    """A factored positive definite matrix."""

    #: The standard error of `log_determinant`.
    @property
    def error(self) -> float: ...

    @property
    def log_determinant(self) -> float: ...

    def solve(self, right: Array) -> Array:
        """For `right` of shape (size,) or (size, columns)."""

    def apply_covariance_root(self, noise: Array) -> Array:
        """`inv(L).T @ noise`, for the Cholesky factor L in the order of elimination."""

    def inverse(self) -> Array:
        """The entries of the inverse, laid out as those of the matrix were."""


class SparseLayout(Protocol):
    """Where the entries of a pattern are kept, and how it is factored."""

    length: int
    #: Roughly the time to factor and invert, counted in sparse products.
    work: float

    def get_entry_indices(self, i: Array, j: Array) -> Array: ...

    def factor(self, entries: Array) -> SparseFactorization | None:
        """None unless the matrix is positive definite."""


def plan_elimination(stages: Array, keys: Array, fill_budget: float | None = None) -> SparseLayout:
    """A layout for a pattern. Variables go in the order of their `stages`, which must ascend.

    `keys` are the sorted distinct values of `key(i, j, size)` over the off-diagonal entries.
    Raises `TooLargeError` if the factor would fill in too much.
    """
    size = len(stages)
    if size == 0 or (len(keys) and size <= _MAX_UNSPLIT_SIZE):
        return DenseLayout(size)
    if fill_budget is None:
        fill_budget = 20 * (size + len(keys)) + 4e6
    return EliminationRound(stages, keys, fill_budget)


def encode_pair(i: Array, j: Array, size: int) -> Array:
    """One integer for each unordered pair of variables."""
    return np.minimum(i, j).astype(np.int64) * size + np.maximum(i, j)


def sort_unique(keys: Array) -> Array:
    """The different keys, sorted."""
    keys = np.sort(keys)
    return keys[np.diff(keys, prepend=-1) != 0]


class DenseLayout:
    """The lower triangle of a column-major square."""

    def __init__(self, size: int) -> None:
        self.size, self.length = size, size * size
        self.work = size**3 / 50

    def get_entry_indices(self, i: Array, j: Array) -> Array:
        return np.minimum(i, j) * self.size + np.maximum(i, j)

    def to_square(self, entries: Array) -> Array:
        return entries.reshape(self.size, self.size).T

    def factor(self, entries: Array) -> SparseFactorization | None:
        if not self.size:
            return _DenseFactor(self.to_square(entries))
        root, failed = lapack.dpotrf(self.to_square(entries), lower=1, clean=0, overwrite_a=1)
        return None if failed or not np.isfinite(root[-1, -1]) else _DenseFactor(root)


class _DenseFactor:
    error = 0.0

    def __init__(self, root: Array) -> None:
        self.root = root
        self.log_determinant = float(self.log_pivots().sum())

    def log_pivots(self) -> Array:
        return 2 * np.log(self.root.diagonal())

    def solve(self, right: Array) -> Array:
        return lapack.dpotrs(self.root, right, lower=1)[0] if right.size else right

    def apply_covariance_root(self, noise: Array) -> Array:
        return lapack.dtrtrs(self.root, noise, lower=1, trans=1)[0] if noise.size else noise

    def inverse(self) -> Array:
        return lapack.dpotri(self.root, lower=1)[0].T.ravel() if self.root.size else np.empty(0)


class PivotPartition:
    """A pattern as [[D, B], [B', C]], where the pivots D are diagonal."""

    def __init__(self, stages: Array, keys: Array) -> None:
        self.size, self.keys = len(stages), keys
        self.length = self.size + len(keys)
        i, j = np.divmod(keys, self.size)
        chosen = stages == stages[0]
        # Of two linked candidates keep the one with fewer factors of 2, which halves a chain.
        conflicts = np.flatnonzero(chosen[j])
        a, b = i[conflicts] + 1, j[conflicts] + 1
        chosen[np.where((a & -a) <= (b & -b), b, a) - 1] = False
        self.count = int(chosen.sum())
        self.pivots: Array | slice = np.flatnonzero(chosen)
        self.others: Array | slice = np.flatnonzero(~chosen)
        local_index = (np.where(chosen, np.cumsum(chosen), np.cumsum(~chosen)) - 1).astype(np.int32)
        touching = chosen[i] | chosen[j]
        edges, other_edges = np.flatnonzero(touching), np.flatnonzero(~touching)
        pivot = np.where(chosen[i], i, j)[edges]
        order = np.argsort(pivot, kind="stable")
        #: B: the slot, row and column of each entry, by rows.
        self.edges = self.size + edges[order]
        self.row, self.column = (
            local_index[pivot[order]],
            local_index[((i + j)[edges] - pivot)[order]],
        )
        self.pointers = np.searchsorted(self.row, np.arange(self.count + 1)).astype(np.int32)
        #: C: likewise, with its diagonal first.
        self.rest = self.size - self.count
        self.kept = np.concatenate([self.others, self.size + other_edges])
        self.kept_i, self.kept_j = (
            np.concatenate([np.arange(self.rest), local_index[end[other_edges]]]) for end in (i, j)
        )
        if chosen[: self.count].all():
            self.pivots, self.others = slice(0, self.count), slice(self.count, self.size)

    def get_entry_indices(self, i: Array, j: Array) -> Array:
        return np.where(
            i == j, i, self.size + np.searchsorted(self.keys, encode_pair(i, j, self.size))
        )

    def make_border_matrix(self, entries: Array) -> sparse.csr_array:
        return sparse.csr_array((entries, self.column, self.pointers), (self.count, self.rest))


class EliminationRound(PivotPartition):
    """One round of elimination, and the layout of the Schur complement that it leaves."""

    def __init__(self, stages: Array, keys: Array, fill_budget: float) -> None:
        super().__init__(stages, keys)
        degree = np.diff(self.pointers).astype(np.int64)
        pairs, cells = int(degree @ degree), self.count * self.rest
        fits = self.rest <= _MAX_DENSE_SIZE
        # Dense arithmetic is some fifty times faster for each product.
        prefers_dense = pairs > _MAX_PAIRS or (
            pairs > 4 * len(self.row) and 50 * pairs > cells * self.rest
        )
        self.panel = fits and prefers_dense and cells < 2 * _MAX_PAIRS
        self.next: SparseLayout
        if self.panel:
            self.next = DenseLayout(self.rest)
        elif pairs > _MAX_PAIRS or (not fits and pairs > min(fill_budget, 10 * self.length)):
            raise TooLargeError("The Cholesky factor would be too dense.")
        else:
            self._plan_fill_in(stages[self.others], fill_budget - pairs)
        self.kept_indices = self.next.get_entry_indices(self.kept_i, self.kept_j)
        self.work = self.next.work + (cells * self.rest / 50 if self.panel else pairs)

    def _plan_fill_in(self, stages: Array, fill_budget: float) -> None:
        """List for each entry of B the rest of its row, with itself, and where the products go."""
        entries = np.arange(len(self.row))
        widths = self.pointers[self.row + 1] - entries
        self.starts = np.append(0, np.cumsum(widths))
        self.partners = np.repeat(entries - self.starts[:-1], widths)
        self.partners += np.arange(len(self.partners))
        i, j = np.repeat(self.column, widths), self.column[self.partners]
        kept = encode_pair(self.kept_i[self.rest :], self.kept_j[self.rest :], self.rest)
        if self.rest <= _MAX_DENSE_SIZE and len(i) > self.rest**2 / 100:
            self.next = DenseLayout(self.rest)
            self.targets = self.next.get_entry_indices(i, j).astype(np.intp)
            filled = np.zeros(self.next.length, bool)
            filled[self.targets] = filled[kept] = True
            filled[:: self.rest + 1] = False
            if np.count_nonzero(filled) > self.rest**2 / 50:
                return
            keys = np.flatnonzero(filled)
        else:
            keys = sort_unique(np.concatenate([kept, encode_pair(i[i < j], j[i < j], self.rest)]))
        dense = self.rest <= _MAX_DENSE_SIZE and (len(keys) > self.rest**2 / 50 or fill_budget < 0)
        self.next = (
            DenseLayout(self.rest)
            if dense
            else plan_elimination(stages, keys, fill_budget - len(keys))
        )
        self.targets = self.next.get_entry_indices(i, j).astype(np.intp)

    def factor(self, entries: Array) -> SparseFactorization | None:
        pivots = entries[self.pivots]
        if not pivots.min() > 0:
            return None
        border = entries[self.edges]
        ratios = border / pivots[self.row]
        if not self.rest:
            return _RoundFactor(self, pivots, ratios, None, _DenseFactor(np.empty((0, 0))))
        panel = self.make_border_matrix(ratios).toarray() if self.panel else None
        if panel is not None:
            scaled = panel * np.sqrt(pivots)[:, None]
            schur = blas.dsyrk(-1.0, scaled.T, lower=1).T.ravel()
        else:
            shape = (len(border), self.next.length)
            others = ratios.take(self.partners, mode="clip")
            schur = sparse.csr_array((others, self.targets, self.starts), shape).T @ -border
        schur[self.kept_indices] += entries[self.kept]
        rest = self.next.factor(schur)
        return rest and _RoundFactor(self, pivots, ratios, panel, rest)


class BorderedFactor:
    """The steps that are the same however the Schur complement `rest` is held."""

    def __init__(
        self, split: PivotPartition, pivots: Array, ratios: Array, rest: SparseFactorization
    ) -> None:
        self.split, self.pivots, self.ratios, self.rest = split, pivots, ratios, rest

    @cached_property
    def multipliers(self) -> tuple[sparse.csr_array, sparse.csc_array]:
        matrix = self.split.make_border_matrix(self.ratios)
        return matrix, matrix.T

    @property
    def log_determinant(self) -> float:
        return float(np.log(self.pivots).sum()) + self.rest.log_determinant

    @property
    def error(self) -> float:
        return self.rest.error

    def solve(self, right: Array) -> Array:
        first = right[self.split.pivots]
        scaled = (first.T / self.pivots).T
        if not self.split.rest:
            return scaled
        return self._back_substitute(
            scaled, self.rest.solve(right[self.split.others] - self.multipliers[1] @ first)
        )

    def apply_covariance_root(self, noise: Array) -> Array:
        scaled = (noise[self.split.pivots].T / np.sqrt(self.pivots)).T
        if not self.split.rest:
            return scaled
        return self._back_substitute(
            scaled, self.rest.apply_covariance_root(noise[self.split.others])
        )

    def _back_substitute(self, first: Array, second: Array) -> Array:
        result = np.empty((self.split.size, *first.shape[1:]))
        result[self.split.pivots] = first - self.multipliers[0] @ second
        result[self.split.others] = second
        return result

    def _assemble_inverse(self, cross: Array, kept: Array) -> Array:
        """From the entries of `inv(D) @ B @ inv(S)` on B's pattern and of `inv(S)` on C's."""
        split = self.split
        entries = np.empty(split.length)
        entries[split.kept], entries[split.edges] = kept, -cross
        entries[split.pivots] = 1 / self.pivots + np.bincount(
            split.row, self.ratios * cross, split.count
        )
        return entries


class _RoundFactor(BorderedFactor):
    split: EliminationRound

    def __init__(
        self,
        split: EliminationRound,
        pivots: Array,
        ratios: Array,
        panel: Array | None,
        rest: SparseFactorization,
    ) -> None:
        super().__init__(split, pivots, ratios, rest)
        self.panel = panel

    def log_pivots(self) -> Array:
        """Each variable's part of the log-determinant."""
        logs = np.empty(self.split.size)
        logs[self.split.pivots] = np.log(self.pivots)
        logs[self.split.others] = self.rest.log_pivots()  # type: ignore[attr-defined]
        return logs

    def inverse(self) -> Array:
        split = self.split
        if not split.rest:
            return 1 / self.pivots
        rest = self.rest.inverse()
        if isinstance(split.next, DenseLayout) and self.panel is not None:
            product = blas.dsymm(1.0, split.next.to_square(rest), self.panel.T, lower=1)
            cross = product[split.column, split.row]
        else:
            values, shape = rest.take(split.targets, mode="clip"), (len(self.ratios),) * 2
            upper = sparse.csr_array((values, split.partners, split.starts), shape)
            cross = upper @ self.ratios + upper.T @ self.ratios
            cross -= values[split.starts[:-1]] * self.ratios
        return self._assemble_inverse(cross, rest[split.kept_indices])
