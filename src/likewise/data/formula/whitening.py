"""Whitening of a design matrix, which makes a fit invariant to scaling and centring."""

from dataclasses import dataclass

import numpy as np

from likewise.numerics.arrays import Array, split_rows
from likewise.numerics.parallel import map_chunks

#: A column is aliased if its residual norm is below these fractions of its SD or its RMS.
_SD_TOLERANCE, _RMS_TOLERANCE = 1e-8, 1e-12


@dataclass(frozen=True)
class Whitening:
    """A change of basis that makes a design's columns orthogonal, with equal norms."""

    #: The indices of the columns that are linearly independent of earlier ones.
    independent_columns: Array
    #: Upper triangular. It maps the independent columns to orthogonal ones of mean square 1.
    basis: Array
    #: A basis of the design's null space: one vector per aliased column, scaled by its RMS.
    null_space: Array

    def apply(self, matrix: Array) -> Array:
        """Return the whitened columns. They overwrite `matrix`, which may be very large."""
        result = matrix[:, : len(self.independent_columns)]
        columns = (
            slice(None)
            if len(self.independent_columns) == matrix.shape[1]
            else self.independent_columns
        )

        def whiten(rows: slice) -> None:
            result[rows] = (self.basis.T @ matrix[rows, columns].T).T

        map_chunks(whiten, split_rows(len(matrix)))
        return result

    def is_estimable(self, matrix: Array) -> Array:
        """Return whether each row of `matrix` is an estimable function of the coefficients."""
        tolerance = 1e-7 * (np.abs(matrix) @ np.abs(self.null_space) + 1e-2)
        return (np.abs(matrix @ self.null_space) <= tolerance).all(axis=1)


def compute_whitening(matrix: Array) -> Whitening:
    """Return the whitening of `matrix`, omitting columns that depend linearly on earlier ones."""
    n, p = matrix.shape
    chunks = [matrix[rows] for rows in split_rows(n)]
    column_rms = np.sqrt(np.diag(gram := sum(map_chunks(lambda part: part.T @ part, chunks)) / n))
    column_rms[column_rms == 0] = 1
    gram = gram / column_rms / column_rms[:, None]
    if p == 0 or np.linalg.eigvalsh(gram)[0] > 1e-7:
        basis = np.triu(np.linalg.inv(np.linalg.cholesky(gram).T)) / column_rms[:, None]
        return Whitening(np.arange(p), basis, np.empty((p, 0)))
    # The cross-products have lost too many digits to tell near from exact dependence.
    r_factors = map_chunks(lambda part: np.linalg.qr(part / column_rms, mode="r"), chunks)
    r_factor = np.linalg.qr(np.vstack(r_factors), mode="r") / np.sqrt(n)
    independent_columns = _find_independent_columns(
        r_factor, np.maximum(_SD_TOLERANCE * matrix.std(axis=0) / column_rms, _RMS_TOLERANCE)
    )
    rotation, reduced = np.linalg.qr(r_factor[:, independent_columns])
    signs = np.sign(np.diag(reduced))
    basis = np.triu(np.linalg.inv(reduced)) * signs
    aliased = np.setdiff1d(np.arange(p), independent_columns)
    null_space = -np.eye(p)[:, aliased]
    null_space[independent_columns] = basis @ (rotation * signs).T @ r_factor[:, aliased]
    return Whitening(
        independent_columns,
        basis / column_rms[independent_columns, None],
        null_space / column_rms[:, None],
    )


def _find_independent_columns(r_factor: Array, tolerances: Array) -> Array:
    """Select columns from left to right whose Gram-Schmidt residual exceeds `tolerances`."""
    independent_columns: list[int] = []
    orthonormal_basis = np.empty(r_factor.shape[::-1])
    for index, residual in enumerate(r_factor.T):
        previous_basis = orthonormal_basis[: len(independent_columns)]
        for _ in range(2):
            residual = residual - (previous_basis @ residual) @ previous_basis
        if (length := np.linalg.norm(residual)) > tolerances[index]:
            orthonormal_basis[len(independent_columns)] = residual / length
            independent_columns.append(index)
    return np.array(independent_columns, np.intp)
