"""Maximisation under bounds and equality constraints on parameters or functions of them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from likewise.inference.estimation.constraint_manifold import ConstraintManifold
from likewise.inference.quantities import (
    Constraints,
    compute_constraint_jacobian,
    compute_constraint_residuals,
)
from likewise.numerics.arrays import Array, zero_non_finite
from likewise.numerics.optimize import Evaluation, Objective, Optimum, maximize

_MAX_STEP = 3.0


@dataclass(frozen=True)
class Restriction:
    """Bounds on the working coordinates, and the equality constraints that are not bounds."""

    lower: Array
    upper: Array
    linear_constraints: Constraints = field(default_factory=list)
    nonlinear_constraints: Constraints = field(default_factory=list)

    def with_constraints(self, constraints: Constraints) -> Restriction:
        lower, upper = self.lower.copy(), self.upper.copy()
        linear, nonlinear = list(self.linear_constraints), list(self.nonlinear_constraints)
        for target, value in constraints:
            box = target.get_fixing_bounds(value)
            if box is None:
                (linear if target.is_linear else nonlinear).append((target, value))
                continue
            for i, (low, high) in box.items():
                lower[i], upper[i] = np.clip([low, high], lower[i], upper[i])
        return Restriction(lower, upper, linear, nonlinear)

    def find_active_bounds(self, x: Array) -> Array:
        """Return which coordinates of `x` are not fixed and lie on a bound."""
        return ((x <= self.lower) | (x >= self.upper)) & (self.lower < self.upper)

    def compute_tangent_basis(self, x: Array, frozen: Array | None = None) -> Array:
        """Return an orthonormal basis of the feasible directions at `x`, with `frozen` fixed."""
        free = self.lower < self.upper if frozen is None else (self.lower < self.upper) & ~frozen
        return _compute_null_space(
            compute_constraint_jacobian(self.linear_constraints + self.nonlinear_constraints, x),
            free,
        )

    def maximize(self, objective: Objective, start: Array, **options: Any) -> Optimum:
        """As `numerics.optimize.maximize`; the derivatives returned are those of `objective`."""
        options = {"max_step": _MAX_STEP, **options}
        with np.errstate(all="ignore"):
            return self._resolve_degenerate_bounds(
                objective, self._solve(objective, start, options), options
            )

    def _resolve_degenerate_bounds(
        self, objective: Objective, best: Optimum, options: dict[str, Any]
    ) -> Optimum:
        """Resolve bounds at which the gradient vanishes, as at a standard deviation of zero.

        Newton's method approaches such a bound without reaching it, and on the bound it cannot
        distinguish a maximum from a saddle point.
        """
        free = self.lower < self.upper
        if not (free & (np.isfinite(self.lower) | np.isfinite(self.upper))).any():
            return best
        value_tolerance = max(1e-9, 10 * options.get("tolerance", 0) ** 2)
        for offset in (0.0, 0.05, 1e-3):
            below, above = best.x - self.lower, self.upper - best.x
            distance, inward = np.minimum(below, above), np.where(below <= above, 1.0, -1.0)
            is_flat = np.abs(best.gradient) * (offset or distance) < (
                1e-7 if offset else 1e4 * value_tolerance
            )
            selected = (
                free & is_flat & (distance == 0 if offset else (distance > 0) & (distance < 1e-3))
            )
            rows = np.flatnonzero(selected.any(axis=1) & np.isfinite(best.value))
            if not len(rows):
                continue
            bound = np.where(inward > 0, self.lower, self.upper)
            start = np.where(selected, bound + inward * offset, best.x)[rows]
            if offset:
                gradient = objective(np.clip(start, self.lower, self.upper), rows).gradient
                is_increasing = ((gradient * inward[rows] > 1e-8) & selected[rows]).any(axis=1)
                rows, start = rows[is_increasing], start[is_increasing]
            if len(rows):
                retry = self._solve(_select_problems(objective, rows), start, options)
                is_better = retry.value > best.value[rows] + (
                    value_tolerance if offset else -value_tolerance
                )
                best.overwrite(retry, is_better, rows)
        return best

    def _solve(self, objective: Objective, start: Array, options: dict[str, Any]) -> Optimum:
        start = np.clip(start, self.lower, self.upper)
        recorder = _RecordingObjective(objective, start)
        solver = (
            self._maximize_on_manifold if self.nonlinear_constraints else self._maximize_on_subspace
        )
        optimum = solver(recorder, start, options)
        return recorder.complete_optimum(optimum)

    @cached_property
    def _affine_subspace(self) -> tuple[Array, Array, Array, Array]:
        """An origin, basis and bounds for the solutions of the box and the linear equations."""
        origin = np.clip(0.0, self.lower, self.upper)
        rows, free = (
            compute_constraint_jacobian(self.linear_constraints, origin),
            self.lower < self.upper,
        )
        if self.linear_constraints:
            origin = origin - np.linalg.pinv(rows * free) @ compute_constraint_residuals(
                self.linear_constraints, origin
            )
        basis = _compute_null_space(rows, free)
        is_unconstrained = free & ~rows.any(axis=0)
        origin[is_unconstrained] = 0
        infinite_bounds = np.full(basis.shape[1] - is_unconstrained.sum(), np.inf)
        return (
            origin,
            basis,
            np.r_[self.lower[is_unconstrained], -infinite_bounds],
            np.r_[self.upper[is_unconstrained], infinite_bounds],
        )

    def _maximize_on_subspace(
        self, objective: Objective, start: Array, options: dict[str, Any]
    ) -> Optimum:
        origin, basis, lower, upper = self._affine_subspace
        used = np.flatnonzero(basis.any(axis=1))
        span = basis[used]

        def project_matrix(matrix: Any) -> Any:
            return None if matrix is None else span.T @ matrix[..., used[:, None], used] @ span

        def evaluate_reduced(points: Array, rows: Array) -> Evaluation:
            value, gradient, curvature = objective(origin + points @ basis.T, rows)
            return Evaluation(value, gradient[:, used] @ span, project_matrix(curvature))

        options = {**options, "guess": project_matrix(options.get("guess"))}
        optimum = maximize(evaluate_reduced, (start - origin) @ basis, lower, upper, **options)
        return replace(optimum, x=origin + optimum.x @ basis.T)

    def _maximize_on_manifold(
        self, objective: Objective, start: Array, options: dict[str, Any]
    ) -> Optimum:
        """Maximise under nonlinear constraints, selecting new pivots after each failure."""
        for _ in range(4):
            surface = ConstraintManifold(
                self.linear_constraints + self.nonlinear_constraints, self.lower, self.upper, start
            )
            free, guess = surface.free_indices, options.get("guess")
            tangent = np.nan_to_num(surface.tangents[0])
            guess = None if guess is None else tangent.T @ guess @ tangent
            optimum = maximize(
                surface.reduce_objective(objective),
                surface.last_points[:, free],
                self.lower[free],
                self.upper[free],
                **{**options, "guess": guess, "secant": True, "max_iterations": 25},
            )
            start = np.array([surface.lift_point(u, row) for row, u in enumerate(optimum.x)])
            if optimum.converged[np.isfinite(optimum.value)].all():
                break
        return replace(optimum, x=start)


class _RecordingObjective:
    """Records each problem's last evaluation, which is nearly always at its optimum."""

    def __init__(self, objective: Objective, start: Array) -> None:
        self.objective = objective
        self.x, self.gradient = np.full((2, *start.shape), np.nan)
        self.value = np.full(len(start), -np.inf)
        self.curvature = np.full((*start.shape, start.shape[1]), np.nan)

    def __call__(self, points: Array, rows: Array) -> Evaluation:
        result = self.objective(points, rows)
        self.x[rows], self.value[rows], self.gradient[rows] = points, result.value, result.gradient
        if result.curvature is not None:
            self.curvature[rows] = result.curvature
        return result

    def complete_optimum(self, optimum: Optimum) -> Optimum:
        solved = np.isfinite(optimum.x).all(axis=1)
        stale = np.flatnonzero(solved & (np.abs(self.x - optimum.x) > 1e-13).any(axis=1))
        if len(stale):
            self(optimum.x[stale], stale)
        value = np.where(solved & ~np.isnan(self.value), self.value, -np.inf)
        return replace(
            optimum, x=self.x, value=value, gradient=self.gradient, curvature=self.curvature
        )


def _select_problems(objective: Objective, selected: Array) -> Objective:
    return lambda points, rows: objective(points, selected[rows])


def _compute_null_space(rows: Array, free: Array) -> Array:
    """Return a basis of the null space of `rows` on the `free` coordinates.

    Coordinates that no row involves come first and unchanged, so that they keep their bounds.
    """
    rows = zero_non_finite(rows)
    involved = free & rows.any(axis=0)
    identity = np.eye(len(free))
    if not involved.any():
        return identity[:, free]
    lengths = np.linalg.norm(rows[:, involved], axis=1, keepdims=True)
    _, singular_values, directions = np.linalg.svd(
        rows[:, involved] / np.where(lengths > 0, lengths, 1)
    )
    null_basis = directions[np.sum(singular_values > 1e-11) :].T
    return np.hstack([identity[:, free & ~involved], identity[:, involved] @ null_basis])
