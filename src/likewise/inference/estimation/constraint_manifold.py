"""Local coordinates on the manifold where nonlinear equality constraints hold.

One pivot coordinate is solved for per constraint, and the others are free. Every point that the
optimiser evaluates is thus feasible, however steep the constraint functions are.
"""

import numpy as np

from likewise.inference.quantities import (
    Constraints,
    compute_constraint_jacobian,
    compute_constraint_residuals,
)
from likewise.numerics.arrays import Array, zero_non_finite
from likewise.numerics.optimize import Evaluation, Objective


class ConstraintManifold:
    """The manifold for a batch of problems. It stores the last feasible point of each."""

    def __init__(self, equations: Constraints, lower: Array, upper: Array, start: Array) -> None:
        self.equations, self.lower, self.upper = equations, lower, upper
        self.last_points = np.array(
            [self._project_point(x, np.flatnonzero(lower < upper)) for x in start]
        )
        feasible_rows = np.flatnonzero(np.isfinite(self.last_points).all(axis=1))
        self.pivot_indices = self._select_pivots(
            self.last_points[feasible_rows[0]] if len(feasible_rows) else start[0]
        )
        self.free_indices = np.setdiff1d(np.flatnonzero(lower < upper), self.pivot_indices)
        self.tangents = np.array([self.compute_tangent_basis(x) for x in self.last_points])

    def lift_point(self, u: Array, row: int) -> Array:
        """Return the feasible point of problem `row` with free coordinates `u`, or NaN."""
        x = self.last_points[row] + self.tangents[row] @ (
            u - self.last_points[row, self.free_indices]
        )
        x[self.free_indices] = u
        x = self._project_point(np.clip(x, self.lower, self.upper), self.pivot_indices)
        tangent = self.compute_tangent_basis(x)
        if not np.isfinite(tangent).all():
            return np.full_like(x, np.nan)
        self.last_points[row], self.tangents[row] = x, tangent
        return x

    def compute_tangent_basis(self, x: Array) -> Array:
        """Return the derivatives of all coordinates with respect to the free ones."""
        basis = np.eye(len(x))[:, self.free_indices]
        jacobian = (
            compute_constraint_jacobian(self.equations, x)
            if np.isfinite(x).all()
            else np.full((1, 1), np.nan)
        )
        if not np.isfinite(jacobian).all():
            return np.nan * basis
        basis[self.pivot_indices] = -_solve_least_squares(
            jacobian[:, self.pivot_indices], jacobian[:, self.free_indices]
        )
        return basis

    def reduce_objective(self, objective: Objective) -> Objective:
        """Return `objective` as a function of the free coordinates.

        Its curvature omits the constraints' second derivatives, so it needs the secant correction.
        """

        def evaluate_reduced(points: Array, rows: Array) -> Evaluation:
            lifted = np.array(
                [self.lift_point(u, row) for u, row in zip(points, rows, strict=True)]
            )
            is_feasible = np.isfinite(lifted).all(axis=1)
            value, gradient, curvature = objective(np.nan_to_num(self.last_points[rows]), rows)
            basis = self.tangents[rows]
            if curvature is not None:
                curvature = basis.mT @ zero_non_finite(np.asarray(curvature)) @ basis
            reduced_gradient = np.einsum(
                "bi,bij->bj", np.where(basis.any(axis=2), gradient, 0), basis
            )
            return Evaluation(np.where(is_feasible, value, -np.inf), reduced_gradient, curvature)

        return evaluate_reduced

    def _project_point(self, x: Array, indices: Array) -> Array:
        """Project `x` by damped Gauss-Newton steps in the coordinates `indices`; NaN on failure."""
        if not np.isfinite(x).all():
            return x
        residuals = compute_constraint_residuals(self.equations, x)
        for _ in range(60):
            jacobian = compute_constraint_jacobian(self.equations, x)[:, indices]
            if not (np.isfinite(jacobian).all() and np.isfinite(residuals).all()):
                break
            scale = np.maximum(np.linalg.norm(jacobian, axis=1), 1e-300)
            if np.abs(residuals / scale).max() < 1e-13 * (1 + np.abs(x).max()):
                return x
            step = np.zeros_like(x)
            step[indices] = -_solve_least_squares(jacobian, residuals)
            is_blocked = np.where(step < 0, x <= self.lower, x >= self.upper)
            step[indices] = -_solve_least_squares(jacobian * ~is_blocked[indices], residuals)
            size = np.abs(step).max()
            for length in min(1.0, 2 / max(size, 1e-300)) * 0.5 ** np.arange(30):
                trial = np.clip(x + length * step, self.lower, self.upper)
                trial_residuals = compute_constraint_residuals(self.equations, trial)
                if np.linalg.norm(trial_residuals / scale) < np.linalg.norm(residuals / scale):
                    break
            else:
                return x if np.abs(residuals / scale).max() < 1e-9 else np.full_like(x, np.nan)
            x, residuals = trial, trial_residuals
            if size < 1e-9 and not is_blocked[indices].any():
                return x
        return np.full_like(x, np.nan)

    def _select_pivots(self, x: Array) -> Array:
        """Select pivots by the size of their derivatives, weighted by distance to the bounds."""
        jacobian = zero_non_finite(compute_constraint_jacobian(self.equations, x))
        jacobian /= np.maximum(np.linalg.norm(jacobian, axis=1, keepdims=True), 1e-300)
        jacobian *= np.clip(np.minimum(x - self.lower, self.upper - x), 1e-6, 1) * (
            self.lower < self.upper
        )
        pivots = []
        for row in jacobian:
            if np.abs(row).max() > 1e-13:
                pivots.append(int(np.abs(row).argmax()))
                jacobian -= np.outer(jacobian[:, pivots[-1]], row / row[pivots[-1]])
        return np.array(pivots, int)


def _solve_least_squares(jacobian: Array, rhs: Array) -> Array:
    scale = np.maximum(np.linalg.norm(jacobian, axis=1, keepdims=True), 1e-300)
    return np.linalg.lstsq(jacobian / scale, (rhs.T / scale.T).T.reshape(rhs.shape), 1e-12)[0]
