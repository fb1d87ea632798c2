"""An iterative replacement for a sparse Cholesky factor that would be too dense to store.

One round of elimination is exact. Its Schur complement is never formed: solves use conjugate
gradients, and the log-determinant and the inverse are estimated from fixed random probes, by
Lanczos quadrature (Ubaru, Chen and Saad 2017) and Hutchinson's identity.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import sparse

from likewise.errors import TooLargeError
from likewise.numerics.arrays import Array
from likewise.numerics.linalg.elimination import BorderedFactor, PivotPartition, SparseFactorization
from likewise.numerics.parallel import map_chunks

_PROBE_COUNT = 24
_MAX_ITERATIONS = 1000


class IterativeLayout(PivotPartition):
    """A layout whose Schur complement is solved by iteration."""

    work = np.inf

    def __init__(self, stages: Array, keys: Array, rng: np.random.Generator) -> None:
        super().__init__(stages, keys)
        self.probes = rng.choice([-1.0, 1.0], (self.rest, _PROBE_COUNT))

    def factor(self, entries: Array) -> SparseFactorization | None:
        pivots, border, kept = entries[self.pivots], entries[self.edges], entries[self.kept]
        ratios = border / pivots[self.row]
        diagonal = kept[: self.rest] - np.bincount(self.column, border * ratios, self.rest)
        if not (pivots.min() > 0 and diagonal.min() > 0):
            return None
        scale = diagonal**-0.5
        half = self.make_border_matrix(border / np.sqrt(pivots)[self.row] * scale[self.column])
        kept = kept * scale[self.kept_i] * scale[self.kept_j]
        kept[: self.rest] /= 2
        triangle = sparse.csr_array((kept, (self.kept_i, self.kept_j)), (self.rest, self.rest))
        corner = triangle + triangle.T
        schur = _SchurComplement(lambda v: corner @ v - half.T @ (half @ v), scale, self.probes)
        return _StochasticFactor(self, pivots, ratios, schur)


class _SchurComplement:
    """S, where `times` multiplies by M = `scale * S * scale`, whose diagonal is 1."""

    def __init__(self, matvec: Callable[[Array], Array], scale: Array, probes: Array) -> None:
        self.matvec, self.scale, self.probes = matvec, scale, probes

    def solve(self, right: Array) -> Array:
        scaled = right.reshape(len(right), -1) * self.scale[:, None]
        return (_solve_conjugate_gradients(self.matvec, scaled)[0] * self.scale[:, None]).reshape(
            right.shape
        )

    @cached_property
    def probe_solutions(self) -> tuple[Array, Array]:
        """`inv(M) @ z`, and an unbiased estimate of log det M, for each probe z."""
        runs = map_chunks(
            lambda z: _solve_conjugate_gradients(self.matvec, np.ascontiguousarray(z)),
            np.split(self.probes, 2, axis=1),
        )
        logs = []
        for _, lengths, residual_ratios in runs:
            for length, residual_ratio in zip(lengths.T, residual_ratios.T, strict=True):
                length, residual_ratio = length[length > 0], residual_ratio[length > 0][:-1]
                lanczos = np.diag(1 / length + np.append(0, residual_ratio / length[:-1]))
                values, vectors = np.linalg.eigh(
                    lanczos + np.diag(np.sqrt(residual_ratio) / length[:-1], -1)
                )
                # M - I has no trace, and taking it out removes most of the noise.
                logs.append(len(self.scale) * vectors[0] ** 2 @ (np.log(values) - values + 1))
        return np.hstack([run[0] for run in runs]), np.array(logs)

    @property
    def log_determinant(self) -> float:
        return float(self.probe_solutions[1].mean() - 2 * np.log(self.scale).sum())

    @property
    def error(self) -> float:
        return float(self.probe_solutions[1].std(ddof=1) / np.sqrt(_PROBE_COUNT))

    def apply_covariance_root(self, noise: Array) -> Array:
        raise TooLargeError("These crossed effects are too many to draw from their posterior.")

    def inverse(self) -> Array:
        """Two thin matrices `a` and `b` such that inv(S) is about `diag(scale**2) + a @ b.T`."""
        sides = [(self.probe_solutions[0] - self.probes) / _PROBE_COUNT, self.probes]
        return np.stack(sides) * self.scale[:, None]


class _StochasticFactor(BorderedFactor):
    rest: _SchurComplement

    def inverse(self) -> Array:
        split, known = self.split, self.rest.scale**2
        a, b = self.rest.inverse()
        left, right = np.hstack([a, b]) / 2, np.hstack([b, a])
        cross = _compute_product_entries(self.multipliers[0] @ left, right, split.row, split.column)
        kept = _compute_product_entries(left, right, split.kept_i, split.kept_j)
        kept[: split.rest] += known
        return self._assemble_inverse(cross + self.ratios * known[split.column], kept)


def _compute_product_entries(left: Array, right: Array, i: Array, j: Array) -> Array:
    """`(left @ right.T)[i, j]`."""

    def compute_chunk(start: int) -> Array:
        at = slice(start, start + 4096)
        return np.einsum("ek,ek->e", left.take(i[at], axis=0), right.take(j[at], axis=0))

    return np.concatenate(map_chunks(compute_chunk, range(0, len(i), 4096)))


def _solve_conjugate_gradients(matvec: Callable[[Array], Array], right: Array) -> tuple[Array, ...]:
    """Solve for every column. The step lengths and residual ratios give the Lanczos matrices."""
    solution, residual, direction = np.zeros_like(right), right.copy(), right.copy()
    norm = np.einsum("ik,ik->k", right, right)
    threshold = 1e-18 * norm
    lengths: list[Array] = []
    residual_ratios: list[Array] = []
    while (is_running := norm > threshold).any():
        if len(lengths) == _MAX_ITERATIONS:
            raise TooLargeError(
                "The crossed effects are too many to factor and too ill-conditioned to solve "
                "iteratively. Drop or simplify a grouping term."
            )
        product = matvec(direction)
        length = (
            is_running * norm / np.where(is_running, np.einsum("ik,ik->k", direction, product), 1)
        )
        solution += length * direction
        residual -= length * product
        last, norm = norm, np.einsum("ik,ik->k", residual, residual)
        residual_ratio = is_running * norm / np.where(is_running, last, 1)
        direction = residual + residual_ratio * direction
        lengths.append(length)
        residual_ratios.append(residual_ratio)
    return solution, np.array(lengths), np.array(residual_ratios)
