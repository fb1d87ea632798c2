"""Sparse Cholesky factors by the multifrontal method, so that the work is done by dense LAPACK."""

from dataclasses import dataclass, field

import numpy as np
from scipy.linalg import lapack
from scipy.sparse import csr_array

from likewise.errors import TooLargeError
from likewise.numerics.arrays import Array
from likewise.numerics.linalg.dissection import dissect

#: The most entries of a factor: 3.2 GB.
_MAX_ENTRIES = 4e8


@dataclass
class _Front:
    """A run of pivots, and the later rows that their columns reach."""

    pivots: slice
    border: Array
    #: The matrix entries in these columns, and their flat indices in the front.
    entries: Array
    flat_indices: Array
    #: Each child, with the indices of its border in this front.
    children: list[tuple[int, Array]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.pivots.stop - self.pivots.start + len(self.border)


class Pattern:
    """Where a symmetric matrix has entries: the diagonal, and each other pair listed once.

    `points`, of shape (size, dim), are the rows' coordinates; linked rows should be nearby.
    """

    def __init__(self, rows: Array, columns: Array, points: Array) -> None:
        self.size, self.count = len(points), len(rows)
        graph = csr_array((np.ones(len(rows), np.float32), (rows, columns)), (self.size,) * 2)
        separators = dissect(graph + graph.T, points)
        self.order = np.concatenate([separator.vertices for separator in separators])
        self.rank = np.argsort(self.order)
        ends = np.cumsum([len(separator.vertices) for separator in separators])
        low = np.minimum(self.rank[rows], self.rank[columns])
        high = np.maximum(self.rank[rows], self.rank[columns])
        by_column = np.argsort(low)
        entries_by_front = np.split(by_column, np.searchsorted(low[by_column], ends[:-1]))
        self.fronts: list[_Front] = []
        stored = 0
        for separator, end, entries in zip(separators, ends, entries_by_front, strict=True):
            start = end - len(separator.vertices)
            below = [self.fronts[child].border for child in separator.children]
            reached = np.zeros(self.size - start, bool)
            reached[np.concatenate([high[entries], *below]) - start] = True
            front_rows = start + np.flatnonzero(reached)
            indices = (
                np.searchsorted(front_rows, high[entries]) * len(front_rows) + low[entries] - start
            )
            front = _Front(slice(start, end), front_rows[end - start :], entries, indices)
            front.children = [
                (child, np.searchsorted(front_rows, border))
                for child, border in zip(separator.children, below, strict=True)
            ]
            self.fronts.append(front)
            stored += len(front_rows) * (end - start)
        stored += 3 * max(front.size for front in self.fronts) ** 2
        if stored > _MAX_ENTRIES:
            raise TooLargeError(
                f"The sparse factor for these {self.size:,} sites would need "
                f"{8e-9 * stored:.0f} GB, and the limit is {8e-9 * _MAX_ENTRIES:.1f} GB. "
                "Use fewer neighbours or a shorter cutoff, or method='pairwise'."
            )


class SparseCholesky:
    """The factor of a matrix with these values on a pattern. Vectors run along the first axis.

    Raises `LinAlgError` if the matrix is not positive definite.
    """

    def __init__(self, pattern: Pattern, values: Array) -> None:
        self.pattern = pattern
        #: For each front, the inverse of its diagonal block of the factor, and the block below.
        self.panels: list[tuple[Array, Array]] = []
        self.log_determinant = 0.0
        updates: dict[int, Array] = {}
        for index, front in enumerate(pattern.fronts):
            size, pivot_count = front.size, front.size - len(front.border)
            matrix = np.zeros((size, size))
            matrix.ravel()[front.flat_indices] = values[front.entries]
            for child, indices in front.children:
                # Gathering columns from a copy with a zero at its end is faster than scattering.
                source = np.full(size, len(indices))
                source[indices] = np.arange(len(indices))
                matrix[indices] += updates.pop(child).take(source, axis=1)
            root, failed = lapack.dpotrf(matrix[:pivot_count, :pivot_count], lower=True)
            if failed:
                raise np.linalg.LinAlgError("The matrix is not positive definite.")
            self.log_determinant += 2 * np.log(root.diagonal()).sum()
            inverse = lapack.dtrtri(root, lower=True, overwrite_c=True)[0]
            below = matrix[pivot_count:, :pivot_count] @ inverse.T
            self.panels.append((inverse, below))
            update = updates[index] = np.zeros((size - pivot_count, size - pivot_count + 1))
            np.subtract(matrix[pivot_count:, pivot_count:], below @ below.T, out=update[:, :-1])

    def solve(self, right: Array) -> Array:
        work = right[self.pattern.order]
        for front, (inverse, below) in zip(self.pattern.fronts, self.panels, strict=True):
            work[front.pivots] = inverse @ work[front.pivots]
            work[front.border] -= below @ work[front.pivots]
        return self.apply_covariance_root(work)

    def apply_covariance_root(self, noise: Array) -> Array:
        """Map standard normals to draws whose covariance is the inverse of the matrix."""
        work = noise.copy()
        for front, (inverse, below) in zip(
            self.pattern.fronts[::-1], self.panels[::-1], strict=True
        ):
            work[front.pivots] = inverse.T @ (work[front.pivots] - below.T @ work[front.border])
        return work[self.pattern.rank]

    def compute_selected_inverse(self) -> Array:
        """The inverse on the pattern, by Takahashi's recursion from the last front down."""
        values = np.empty(self.pattern.count)
        known: dict[int, Array] = {}
        for index, front in reversed(list(enumerate(self.pattern.fronts))):
            inverse, below = self.panels[index]
            pivot_count = len(inverse)
            matrix = np.empty((front.size, front.size))
            matrix[pivot_count:, pivot_count:] = outer = known.pop(index, np.empty((0, 0)))
            slope = below @ -inverse
            matrix[pivot_count:, :pivot_count] = cross = outer @ slope
            matrix[:pivot_count, pivot_count:] = cross.T
            matrix[:pivot_count, :pivot_count] = inverse.T @ inverse + slope.T @ cross
            values[front.entries] = matrix.ravel()[front.flat_indices]
            for child, indices in front.children:
                known[child] = matrix[indices].take(indices, axis=1)
        return values
