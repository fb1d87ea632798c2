"""The inner problem of empirical likelihood: the best masses under which equations hold.

Row i has mass `weights[i] / (weights.sum() * u[i])`, with `u = 1 + multipliers @ values`, where
the multipliers maximise the concave `weights @ log(u)`.
"""

from typing import NamedTuple

import numpy as np

from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, maximize

#: The maximum number of changes of basis, and of Newton steps between two of them.
_MAX_ROUNDS, _STEPS_PER_ROUND = 30, 12


class DualSolution(NamedTuple):
    """The solution of the inner problem."""

    #: Minus the log of the empirical likelihood ratio.
    value: float
    multipliers: Array
    #: One over `u`.
    mass_ratios: Array
    #: R such that R.T @ R is the inverse of the curvature in the multipliers.
    root: Array


class DualSolver:
    """Solves the dual problem for rows with non-negative `weights`."""

    def __init__(self, weights: Array) -> None:
        self.weights, self.has_unit_weights = weights, bool((weights == 1).all())
        self.positive_weight_mask = None if weights.all() else weights > 0
        # No mass is above 1, which gives each `u` a lower limit.
        self.lower_limits = weights / weights.sum()
        self.max_lower_limit = self.lower_limits.max()
        # Where there is no solution, some row alone keeps the Newton step above its weight.
        self.tolerance = 1e-4 * min(1.0, np.sqrt(weights[weights > 0].min()))

    def solve(
        self, values: Array, initial_multipliers: Array, resolution: float = 1e-15
    ) -> DualSolution | None:
        """Return the solution, or None if zero is not inside the convex hull of the columns of
        `values`.

        A point within `resolution` of the boundary, relative to the scale of `values`, is on it.
        Near the boundary the multipliers diverge, so the basis is changed every few steps.
        """
        if self.positive_weight_mask is not None:
            values = values * self.positive_weight_mask
        basis, multipliers = np.eye(len(values)), initial_multipliers
        for _ in range(_MAX_ROUNDS):
            problem = _DualObjective(self, values, 1 / resolution)
            maximum = maximize(
                problem,
                multipliers[None],
                tolerance=self.tolerance,
                max_iterations=_STEPS_PER_ROUND,
            )
            multipliers = maximum.x[0]
            if problem.is_unbounded or not np.isfinite(maximum.value[0]):
                return None
            curvature = np.asarray(maximum.curvature)[0]
            scale = np.sqrt(curvature.diagonal()) + 1e-300
            eigenvalues, eigenvectors = np.linalg.eigh(curvature / scale / scale[:, None])
            root = (eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-14))).T / scale
            if maximum.converged[0]:
                # One more step, unchecked, leaves an error of the square of the tolerance.
                whitened_gradient = root @ maximum.gradient[0]
                multipliers = multipliers + whitened_gradient @ root
                u = np.dot(multipliers, values)
                u += 1
                value = float(maximum.value[0] + whitened_gradient @ whitened_gradient / 2)
                return DualSolution(
                    value, multipliers @ basis, np.reciprocal(u, out=u), root @ basis
                )
            values, basis = root @ values, root @ basis
            multipliers = np.linalg.solve(root.T, multipliers)
        return None


class _DualObjective:
    """The dual objective, with each logarithm extended quadratically below its lower limit."""

    def __init__(self, solver: DualSolver, values: Array, max_projection: float) -> None:
        self.solver, self.values, self.max_projection, self.is_unbounded = (
            solver,
            values,
            max_projection,
            False,
        )

    def __call__(self, points: Array, rows: Array) -> Evaluation:
        solver, values = self.solver, self.values
        u = np.dot(points[0], values)
        minimum, maximum = u.min(), u.max()
        if maximum > 0 and (minimum >= 0 or (maximum > self.max_projection and minimum > -1)):
            # All the values lie on one side of a plane. A zero gradient stops the search.
            self.is_unbounded = True
            return Evaluation(np.array([1e300]), 0 * points, np.eye(len(values))[None])
        u += 1
        if minimum + 1 >= solver.max_lower_limit:
            scaled, logs = values / u, np.log(u, out=u)
            gradient_factors: Array | None = None
        else:
            clipped = np.maximum(u, solver.lower_limits)
            shortfall = 1 - u / clipped
            logs, scaled, gradient_factors = (
                np.log(clipped) - shortfall - shortfall**2 / 2,
                values / clipped,
                1 + shortfall,
            )
        weighted = scaled if solver.has_unit_weights else scaled * solver.weights
        gradient = weighted.sum(axis=1) if gradient_factors is None else weighted @ gradient_factors
        value = logs.sum() if solver.has_unit_weights else logs @ solver.weights
        return Evaluation(np.array([value]), gradient[None], np.dot(weighted, scaled.T)[None])
