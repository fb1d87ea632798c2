"""Compiled algebra for very many small covariance matrices.

The batch is the last axis and the innermost loop, so that each step is one vector instruction.
A matrix is held as its entries below the diagonal, row by row. In NumPy the same steps take four
times as long, and hold the lock that a second thread needs.
"""

import numpy as np
from numba import njit

from likewise.numerics.arrays import Array
from likewise.numerics.compilation import make_compiler

#: The length of a batch must be a multiple of this.
SIMD_WIDTH = 32

_compile_kernel = make_compiler({"contract"})
_compile_inline = njit(nogil=True, error_model="numpy", fastmath={"contract"}, forceinline=True)


@_compile_kernel
def compute_differences(coordinates: Array, out: Array) -> None:
    """From coordinates (dim, size, batch) to their differences (dim, entries, batch)."""
    dim, size, batch = coordinates.shape
    for axis in range(dim):
        entry = 0
        for i in range(size):
            for j in range(i):
                for b in range(batch):
                    out[axis, entry, b] = coordinates[axis, i, b] - coordinates[axis, j, b]
                entry += 1


def regress_last(
    below: Array, diagonal: Array, slopes: Array, contrast: Array, moves: Array, pushed: Array
) -> None:
    """For each matrix S, the `contrast` u that ends in 1 and makes S u zero but for its last entry.

    `diagonal` gets each variable's variance given those before it. `slopes` holds the first
    derivatives of S, off the diagonal; `pushed` comes with the diagonals of all of them. `moves`
    gets the derivatives of u. `pushed` gets dS u whitened by the leading block, and ends in u'dS u.
    """
    arrays = below, diagonal, slopes, contrast, moves, pushed
    _regress(
        *(
            each.reshape(*each.shape[:-1], each.shape[-1] // SIMD_WIDTH, SIMD_WIDTH)
            for each in arrays
        )
    )


@_compile_kernel
def _regress(
    below: Array, diagonal: Array, slopes: Array, contrast: Array, moves: Array, pushed: Array
) -> None:
    size, last = len(diagonal), len(diagonal) - 1
    # The factor by rows, with the reciprocal of each pivot on the diagonal.
    root = np.empty((size * (size + 1) // 2, SIMD_WIDTH))
    u, work, total = (
        np.empty((size, SIMD_WIDTH)),
        np.empty((size, SIMD_WIDTH)),
        np.empty(SIMD_WIDTH),
    )
    for run in range(diagonal.shape[1]):
        for i in range(size):
            row = i * (i + 1) // 2
            for j in range(i):
                for b in range(SIMD_WIDTH):
                    total[b] = below[row - i + j, run, b]
                _subtract_products(total, root, row, root, j * (j + 1) // 2, j)
                for b in range(SIMD_WIDTH):
                    root[row + j, b] = total[b] * root[j * (j + 3) // 2, b]
            for b in range(SIMD_WIDTH):
                total[b] = diagonal[i, run, b]
            _subtract_products(total, root, row, root, row, i)
            for b in range(SIMD_WIDTH):
                diagonal[i, run, b], root[row + i, b] = total[b], 1 / np.sqrt(total[b])
        for i in range(size):
            for b in range(SIMD_WIDTH):
                u[i, b] = root[last * size // 2 + i, b] if i < last else 1.0
        _solve_upper_negated(root, u, total)
        _store(u, contrast, run)

        for k in range(len(pushed)):
            for i in range(size):
                for b in range(SIMD_WIDTH):
                    total[b] = pushed[k, i, run, b] * u[i, b]
                for j in range(i if k < len(slopes) else 0):
                    for b in range(SIMD_WIDTH):
                        total[b] += slopes[k, i * (i - 1) // 2 + j, run, b] * u[j, b]
                        work[j, b] += slopes[k, i * (i - 1) // 2 + j, run, b] * u[i, b]
                for b in range(SIMD_WIDTH):
                    work[i, b] = total[b]
            for i in range(last):
                for b in range(SIMD_WIDTH):
                    total[b] = work[i, b]
                    work[last, b] += total[b] * u[i, b]
                _subtract_products(total, root, i * (i + 1) // 2, work, 0, i)
                for b in range(SIMD_WIDTH):
                    work[i, b] = total[b] * root[i * (i + 3) // 2, b]
            _store(work, pushed[k], run)
            _solve_upper_negated(root, work, total)
            for b in range(SIMD_WIDTH):
                work[last, b] = 0.0
            _store(work, moves[k], run)


@_compile_inline
def _subtract_products(total: Array, x: Array, i: int, y: Array, j: int, count: int) -> None:
    """Subtract x[i + k] y[j + k] for k < count. Four at a time spare loads of the total."""
    for k in range(0, count - 3, 4):
        for b in range(SIMD_WIDTH):
            total[b] -= (x[i + k, b] * y[j + k, b] + x[i + k + 1, b] * y[j + k + 1, b]) + (
                x[i + k + 2, b] * y[j + k + 2, b] + x[i + k + 3, b] * y[j + k + 3, b]
            )
    for k in range(count - count % 4, count):
        for b in range(SIMD_WIDTH):
            total[b] -= x[i + k, b] * y[j + k, b]


@_compile_inline
def _solve_upper_negated(root: Array, right: Array, total: Array) -> None:
    """In place, with the leading block of the factor."""
    for i in range(len(right) - 2, -1, -1):
        for b in range(SIMD_WIDTH):
            total[b] = right[i, b]
        for j in range(i + 1, len(right) - 1):
            for b in range(SIMD_WIDTH):
                total[b] += root[j * (j + 1) // 2 + i, b] * right[j, b]
        for b in range(SIMD_WIDTH):
            right[i, b] = -total[b] * root[i * (i + 3) // 2, b]


@_compile_inline
def _store(values: Array, out: Array, run: int) -> None:
    for i in range(len(values)):
        for b in range(SIMD_WIDTH):
            out[i, run, b] = values[i, b]
