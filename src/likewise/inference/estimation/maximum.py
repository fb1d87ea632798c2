"""Maximisation of a likelihood, with and without additional constraints."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from likewise.errors import ModelError
from likewise.inference.estimation.curvature import InformationEigendecomposition
from likewise.inference.estimation.restriction import Restriction
from likewise.inference.quantities import (
    Constraints,
    compute_constraint_jacobian,
    compute_constraint_residuals,
)
from likewise.likelihoods.base import Likelihood
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, vectorize_objective
from likewise.report.progress import track_progress


class OptimizerResult(NamedTuple):
    """The final iterate of an optimisation."""

    x: Array
    value: float
    gradient: Array
    #: As `Likelihood.evaluate` gives it, or NaN.
    curvature: Array
    converged: bool


@dataclass(frozen=True)
class Maximum:
    """A likelihood at its maximum under a restriction."""

    likelihood: Likelihood
    restriction: Restriction
    point: OptimizerResult
    #: Whether H must be the observed information, as sandwich errors require.
    uses_observed_information: bool = False

    @cached_property
    def information(self) -> Array:
        return compute_observed_information(self.likelihood, self.point)

    @cached_property
    def sensitivity(self) -> Array | None:
        with np.errstate(all="ignore"):
            return (
                None
                if self.uses_observed_information
                else self.likelihood.compute_sensitivity(self.point.x)
            )

    @property
    def curvature(self) -> Array:
        """H: the sensitivity where the likelihood has one, and otherwise the information."""
        return self.information if self.sensitivity is None else self.sensitivity

    @cached_property
    def spectrum(self) -> InformationEigendecomposition:
        """The decomposition of H on the directions that constraints and active bounds allow."""
        x = self.point.x
        tangent = self.restriction.compute_tangent_basis(x, self.restriction.find_active_bounds(x))
        exact = self.likelihood.has_exact_curvature or self.sensitivity is not None
        ridge = self.likelihood.find_ridge(x, tangent)
        if ridge.size:
            return InformationEigendecomposition.from_information_with_ridge(
                self.curvature, tangent, exact, ridge
            )
        return InformationEigendecomposition.from_information(self.curvature, tangent, exact)

    def maximize_under(
        self,
        constraints: Constraints,
        start_point: OptimizerResult | None = None,
        thorough: bool = True,
    ) -> Maximum:
        """Maximise with `constraints` added, from `start_point`. The value is -inf if infeasible.

        With `thorough`, a likelihood that may be multimodal is also maximised from its restarts.
        """
        restriction = self.restriction.with_constraints(constraints)
        start_point = start_point or self.point
        point = self._maximize(restriction, self._predict_maximum(start_point.x, constraints))
        if not np.isfinite(point.value):
            point = self._maximize_by_continuation(constraints, start_point)
        starts = (
            self.likelihood.get_constrained_starts()
            if thorough or not point.converged
            else np.empty(0)
        )
        if len(starts) > 1 or not point.converged:
            other = self._maximize(restriction, starts)
            if other.value > point.value - (1e-6 if other.converged else 0):
                point = other
        return Maximum(self.likelihood, restriction, point, self.uses_observed_information)

    def reoptimize(self, other: Likelihood) -> Maximum:
        """Maximise a more accurate likelihood `other` from this point, under this restriction."""
        return Maximum(
            other,
            self.restriction,
            maximize_from_starts(other, self.restriction, self.point.x[None]),
        )

    def _maximize(self, restriction: Restriction, starts: Array) -> OptimizerResult:
        return maximize_from_starts(
            self.likelihood,
            restriction,
            np.atleast_2d(starts),
            self.spectrum.regularized_information,
        )

    def _predict_maximum(self, x: Array, constraints: Constraints) -> Array:
        """Return the constrained maximum of the quadratic approximation at `x`."""
        with np.errstate(all="ignore"):
            jacobian = compute_constraint_jacobian(constraints, x)
            changes = -compute_constraint_residuals(constraints, x)
            for row, (target, value) in enumerate(constraints):
                if target.scalar_block is not None and (box := target.get_fixing_bounds(value)):
                    ((i, (bound, _)),) = box.items()
                    jacobian[row], changes[row] = np.arange(len(x)) == i, bound - x[i]
                elif not target.is_linear and target.get_fixing_bounds(value) is None:
                    # Linearisation is unreliable beyond 2 standard errors.
                    max_change = 2 * np.sqrt(jacobian[row] @ self.spectrum.inverse @ jacobian[row])
                    changes[row] *= abs(changes[row]) <= max_change
            directions = self.spectrum.inverse @ jacobian.T
            if not (np.isfinite(directions).all() and np.isfinite(changes).all()):
                return x
            scale = np.sqrt(np.maximum(np.einsum("ki,ik->k", jacobian, directions), 1e-200))
            scaled_inverse = np.linalg.pinv(jacobian @ directions / np.outer(scale, scale), 1e-12)
            step = directions / scale @ scaled_inverse @ (changes / scale)
        return x + step / max(1.0, np.abs(step).max() / 5)

    def _maximize_by_continuation(
        self, constraints: Constraints, start_point: OptimizerResult
    ) -> OptimizerResult:
        """Move the constraint values gradually from `start_point`, to remain feasible."""
        origin = [target.value(start_point.x) for target, _ in constraints]
        reached_fraction, increment = 0.0, 0.5
        for _ in range(40 if np.isfinite(origin).all() else 0):
            fraction = min(1.0, reached_fraction + increment)
            partial_constraints = [
                (t, a + fraction * (b - a)) for (t, b), a in zip(constraints, origin, strict=True)
            ]
            point = self._maximize(
                self.restriction.with_constraints(partial_constraints),
                self._predict_maximum(start_point.x, partial_constraints),
            )
            if np.isfinite(point.value) and fraction == 1:
                return point
            if np.isfinite(point.value):
                start_point, reached_fraction, increment = point, fraction, 2 * increment
            elif (increment := increment / 4) < 1e-3 * (1 - reached_fraction):
                break
        return start_point._replace(value=-np.inf, converged=False)


def find_maximum(
    likelihood: Likelihood, restriction: Restriction, starts: Array, multistart: bool = False
) -> Maximum:
    """Maximise, escape saddle points, and refine the likelihood until it is accurate enough.

    With `multistart`, the likelihood may add starting points after the first maximum is found.
    """
    point = _maximize_with_progress(likelihood, restriction, starts)
    if not np.isfinite(point.value):
        raise ModelError(
            "The log-likelihood is not finite at the starting values. Check that the model can "
            "produce these data, or give other values in start=."
        )
    while True:
        maximum = _escape_saddle_points(Maximum(likelihood, restriction, point))
        if multistart:
            maximum, multistart = _try_alternative_starts(maximum), False
        next_likelihood = (
            None
            if maximum.point.converged
            else likelihood.make_fallback_likelihood(maximum.point.x)
        )
        next_likelihood = next_likelihood or likelihood.make_refined_likelihood(
            maximum.point.x, maximum.spectrum.inverse
        )
        if next_likelihood is None:
            return maximum
        likelihood = next_likelihood
        point = _maximize_with_progress(
            likelihood, restriction, maximum.point.x[None], maximum.spectrum.regularized_information
        )


def _maximize_with_progress(
    likelihood: Likelihood, restriction: Restriction, starts: Array, guess: Array | None = None
) -> OptimizerResult:
    """As `maximize_from_starts`, with a progress meter if the likelihood is expensive."""
    if not likelihood.is_expensive:
        return maximize_from_starts(likelihood, restriction, starts, guess)
    expected_count, counter = len(starts) * (10 + starts.shape[1]), count(1)
    with track_progress(
        f"Maximising the likelihood ({likelihood.method})", expected_count
    ) as report:

        def evaluate(x: Array) -> Evaluation:
            report(min(next(counter), expected_count - 1))
            return likelihood.evaluate(x)

        return maximize_from_starts(likelihood, restriction, starts, guess, evaluate)


def maximize_from_starts(
    likelihood: Likelihood,
    restriction: Restriction,
    starts: Array,
    guess: Array | None = None,
    evaluate: Callable[[Array], Evaluation] | None = None,
) -> OptimizerResult:
    """Return the best result over `starts`. `evaluate` overrides `likelihood.evaluate`."""
    objective = vectorize_objective(evaluate or likelihood.evaluate)
    optimum = restriction.maximize(
        objective, starts, guess=guess, **get_optimizer_options(likelihood)
    )
    best = int(np.argmax(optimum.value + 1e-6 * optimum.converged))
    if not optimum.converged[best] and optimum.converged.any():
        # A large final gradient indicates a singularity, such as a collapsing mixture component.
        is_steep = np.abs(optimum.gradient[best]).max() > 0.1
        best = (
            int(np.argmax(np.where(optimum.converged, optimum.value, -np.inf)))
            if is_steep
            else best
        )
    curvature = np.asarray(optimum.curvature)[best]
    value, converged = float(optimum.value[best]), bool(optimum.converged[best])
    return OptimizerResult(optimum.x[best], value, optimum.gradient[best], curvature, converged)


def get_optimizer_options(likelihood: Likelihood) -> dict[str, Any]:
    """Return the optimiser's options for `likelihood`."""
    return {"tolerance": likelihood.tolerance, "secant": not likelihood.has_exact_curvature}


def compute_observed_information(likelihood: Likelihood, point: OptimizerResult) -> Array:
    """Return the observed information, reusing `point.curvature` if that is exact."""
    if likelihood.has_exact_curvature and not np.isnan(point.curvature).all():
        return point.curvature
    with np.errstate(all="ignore"):
        return likelihood.compute_information(point.x)


def _try_alternative_starts(maximum: Maximum) -> Maximum:
    """Return the highest converged result among `maximum` and those from alternative starts."""
    likelihood, restriction = maximum.likelihood, maximum.restriction
    if not maximum.point.converged:
        return maximum
    starts = likelihood.find_alternative_starts(maximum.point.x, maximum.spectrum.inverse)
    if not len(starts):
        return maximum
    point = maximize_from_starts(likelihood, restriction, starts)
    if not (point.converged and point.value > maximum.point.value + 1e-4):
        return maximum
    return _escape_saddle_points(Maximum(likelihood, restriction, point))


def _escape_saddle_points(maximum: Maximum) -> Maximum:
    for _ in range(3):
        ascent_direction = maximum.spectrum.ascent_direction
        if ascent_direction is None or not maximum.point.converged:
            break
        starts = maximum.point.x + np.outer([0.3, -0.3], ascent_direction)
        point = maximize_from_starts(maximum.likelihood, maximum.restriction, starts)
        if not point.value > maximum.point.value + 1e-8:
            break
        maximum = Maximum(maximum.likelihood, maximum.restriction, point)
    return maximum
