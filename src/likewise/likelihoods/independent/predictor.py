"""A linear predictor in working coordinates."""

from dataclasses import dataclass, replace
from typing import Any

from likewise.numerics.arrays import Array


@dataclass(frozen=True)
class Predictor:
    """`offset + matrix @ x[columns]`. Without a matrix, it is one coordinate for all rows."""

    columns: slice
    #: Shape (rows, coordinates), with each column contiguous.
    matrix: Array | None = None
    offset: Array | float = 0.0

    def values(self, x: Array) -> Array:
        """Map `x` (..., p) to (..., rows), or to (..., 1) if all rows have the same value."""
        coordinates = x[..., self.columns]
        linear = coordinates if self.matrix is None else coordinates @ self.matrix.T
        return (
            linear if isinstance(self.offset, float) and not self.offset else linear + self.offset
        )

    def apply_vjp(self, derivatives: Array) -> Array:
        """Return the gradient in `x[columns]`, from `derivatives` (..., rows) in the predictor."""
        return (
            derivatives.sum(axis=-1, keepdims=True)
            if self.matrix is None
            else derivatives @ self.matrix
        )

    def compute_row_gradients(self, derivatives: Array) -> Array:
        """Return each row's contribution to that gradient, shape (..., rows, coordinates)."""
        return (
            derivatives[..., None] if self.matrix is None else derivatives[..., None] * self.matrix
        )

    def take(self, rows: Any) -> Predictor:
        matrix = self.matrix
        if matrix is not None:
            matrix = matrix[rows] if isinstance(rows, slice) else matrix.T.take(rows, axis=1).T
        offset = self.offset if isinstance(self.offset, float) else self.offset[rows]
        return replace(self, matrix=matrix, offset=offset)
