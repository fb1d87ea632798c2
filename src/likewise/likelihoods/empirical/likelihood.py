"""Empirical likelihood (Owen 1988; Qin and Lawless 1994), and its pseudo form under weights."""

from functools import cached_property

import numpy as np
from scipy import special

from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.empirical.dual import DualSolution, DualSolver
from likewise.likelihoods.empirical.equations import (
    Equations,
    Moments,
    append_balancing_row,
    append_constraints,
)
from likewise.numerics.arrays import Array, cache_last_point
from likewise.numerics.optimize import Evaluation

#: A finite substitute for the infinite drop in log-likelihood outside the convex hull.
OUTSIDE_HULL_PENALTY = 1e6
#: A sample is small if it has at most this many rows for each parameter.
_SMALL_SAMPLE_ROWS = 30


class EmpiricalLikelihood(Likelihood):
    """The maximum of `weights @ log(p)` over row masses p under which the equations hold.

    `known` has further equations (count, rows) with no parameters. `adjusted` adds the balancing
    row of Chen, Variyath and Abraham (2008). With `repeated`, the weights are frequencies.
    """

    method = "empirical"
    kind = "empirical"
    impossible_null_message = (
        "The hypothesis is outside the convex hull of the data, or on its edge: no positive "
        "weights on the rows satisfy the estimating equations there."
    )

    def __init__(
        self,
        equations: Equations,
        weights: Array,
        start: Array,
        known: Array | None = None,
        adjusted: bool = False,
        repeated: bool = False,
    ) -> None:
        self.equations, self.parameters, self.start = equations, equations.parameters, start
        self.weights, self.constraints, self.adjusted = weights, known, adjusted
        self.has_frequency_weights, self.has_exact_curvature = repeated, equations.is_linear
        self.solver = DualSolver(np.append(weights, 1.0) if adjusted else weights)
        all_weights = self.solver.weights
        #: The unconstrained maximum.
        self.max_value = -all_weights.sum() * np.log(all_weights.sum())
        if not (repeated or self.solver.has_unit_weights):
            self.max_value += special.xlogy(all_weights, all_weights).sum()
        #: Earlier points, each with its multipliers and their Jacobian, for warm starts.
        self._warm_starts: list[tuple[Array, Array, Array]] = []

    def get_starts(self) -> Array:
        return self.start[None]

    def get_constrained_starts(self) -> Array:
        """Return extra starts for a small sample, whose profile can have several local maxima."""
        size = len(self.start)
        if size < 2 or len(self.weights) > _SMALL_SAMPLE_ROWS * size:
            return self.get_starts()
        errors = compute_whitening_matrix(self.compute_sensitivity(self.start))
        return np.vstack([self.start, *(self.start + k * errors for k in (-3, -1.5, 1.5, 3))])

    def compute_moments(self, x: Array) -> Moments:
        moments = self.equations.evaluate(x)
        if self.constraints is not None:
            moments = append_constraints(moments, self.constraints)
        if self.adjusted:
            size = self.weights.sum()
            moments = append_balancing_row(moments, max(1, np.log(size) / 2) / size * self.weights)
        return moments

    def evaluate_extended(self, x: Array) -> Evaluation:
        """Evaluate at `x`. Outside the hull, return a penalised quadratic that rises toward it."""
        if np.isfinite((result := self.evaluate(x)).value):
            return result
        values, total_jacobian, _ = self.compute_moments(x)
        # A fixed metric makes the value consistent with its gradient.
        start_values = self.compute_moments(self.start).values
        root = compute_whitening_matrix(np.dot(start_values, start_values.T))
        residuals, jacobian = root @ (values @ self.weights), root @ total_jacobian(self.weights)
        value = self.max_value - OUTSIDE_HULL_PENALTY - residuals @ residuals / 2
        return Evaluation(value, -residuals @ jacobian, jacobian.T @ jacobian)

    @cache_last_point
    @np.errstate(all="ignore")
    def evaluate(self, x: Array) -> Evaluation:
        """Evaluate at `x`. The curvature omits the second derivatives of the equations."""
        moments = self.compute_moments(x)
        if (dual := self._solve_dual(x, moments.values)) is None:
            return Evaluation.make_infeasible(x)
        masses = (
            dual.mass_ratios
            if self.solver.has_unit_weights
            else self.solver.weights * dual.mass_ratios
        )
        jacobian, row_gradients = (
            moments.compute_total_jacobian(masses),
            moments.compute_row_gradients(dual.multipliers),
        )
        weighted_gradients = row_gradients * (masses * dual.mass_ratios)
        cross = dual.root @ (jacobian - np.dot(moments.values, weighted_gradients.T))
        self._warm_starts = [
            (x.copy(), dual.multipliers, dual.root.T @ cross),
            *self._warm_starts[:7],
        ]
        curvature = cross.T @ cross - np.dot(weighted_gradients, row_gradients.T)
        return Evaluation(self.max_value - dual.value, -dual.multipliers @ jacobian, curvature)

    def _solve_dual(self, x: Array, values: Array) -> DualSolution | None:
        initial = np.zeros(len(values))
        if self._warm_starts:
            nearest, multipliers, jacobian = min(
                self._warm_starts, key=lambda s: np.abs(s[0] - x).max()
            )
            initial = multipliers + jacobian @ (x - nearest)
            # A warm start from near the boundary, or from a distant point, is worse than zero.
            if np.dot(initial, values).min() <= -1 or np.abs(x - nearest).max() > 1:
                initial = 0 * initial
        return self.solver.solve(values, initial, self._resolution)

    @cached_property
    def _resolution(self) -> float:
        """The floating-point resolution of the parameters, in working units."""
        sizes = np.abs(self.parameters.to_natural(self.start))
        steps = np.linalg.norm(self.parameters.jacobian(self.start), axis=1)
        return 4e-15 * (1 + float(np.max(sizes[steps > 0] / steps[steps > 0], initial=0)))

    def compute_masses(self, x: Array) -> Array | None:
        """Return the fitted masses of the rows, which sum to 1, or None outside the hull."""
        with np.errstate(all="ignore"):
            dual = self._solve_dual(x, self.compute_moments(x).values)
        if dual is None:
            return None
        masses = self.weights * dual.mass_ratios[: len(self.weights)]
        return masses / masses.sum()

    def linearise(self, x: Array) -> tuple[Array, Array]:
        """Return the centred row values and the Jacobian of their totals, both whitened."""
        values, total_jacobian, _ = self.compute_moments(x)
        count, weights = len(self.weights), self.weights
        jacobian = total_jacobian(np.append(weights, 0.0) if self.adjusted else weights)
        centred = values[:, :count] - (values[:, :count] @ weights)[:, None] / weights.sum()
        root = compute_whitening_matrix(np.dot(centred * weights, centred.T))
        return np.dot(root, centred), root @ jacobian

    def compute_sensitivity(self, x: Array) -> Array:
        jacobian = self.linearise(x)[1]
        return jacobian.T @ jacobian

    def compute_scores(self, x: Array) -> Array:
        """Return each row's first-order contribution to the gradient."""
        values, jacobian = self.linearise(x)
        return -(np.dot(jacobian.T, values) * self.weights).T


def compute_whitening_matrix(gram: Array) -> Array:
    """Return R such that R @ gram @ R.T is the identity, with rank(gram) rows."""
    scale = np.sqrt(gram.diagonal()) + 1e-300
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(gram / scale / scale[:, None]))
    is_positive = eigenvalues > 1e-12
    return (eigenvectors[:, is_positive] / np.sqrt(eigenvalues[is_positive])).T / scale
