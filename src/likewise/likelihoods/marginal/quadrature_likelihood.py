"""The marginal likelihood by adaptive quadrature."""

from collections.abc import Callable
from typing import Any

import numpy as np

from likewise.errors import TooLargeError
from likewise.likelihoods.base import ApproximationBias, Likelihood
from likewise.likelihoods.marginal.protocol import LatentModel, MarginalLikelihood, QuadratureSums
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation

#: The maximum of rows times nodes in one evaluation, with every block at the finest permitted rule.
_MAX_EVALUATION_COST = 2e8
_MAX_NODES = 3e5


class Quadrature(MarginalLikelihood):
    """Each evaluation refines its rules to convergence, so profiles far from the fit are exact.

    The score and the information are posterior moments (Fisher's and Louis's identities).
    `fallback` returns a replacement likelihood if the finest permitted rules do not converge.
    """

    method = "quadrature"

    def __init__(
        self,
        model: LatentModel,
        fallback: Callable[[Array], Likelihood | None] | None = None,
        target: float | None = None,
    ) -> None:
        super().__init__(model)
        self.fallback = fallback
        self.has_exact_curvature = model.has_second_derivatives
        # A line search cannot verify steps smaller than the quadrature error.
        self.tolerance = 1e-3 if model.evaluation_cost > 20_000 or model.grid_dim > 1 else 1e-4
        #: The error allowed in the log-likelihood.
        self.target_error = target or max(3e-4, 5e-8 * model.evaluation_cost)
        self.max_nodes = min(_MAX_NODES, max(_MAX_EVALUATION_COST / model.evaluation_cost, 60))
        if 5.0 ** min(model.grid_dim, 99) > self.max_nodes:
            raise TooLargeError(
                f"Quadrature would need a grid in {model.grid_dim} dimensions, which is too many "
                "for these data. Use method='monte-carlo' or 'laplace'."
            )
        self.is_expensive = (
            model.evaluation_cost * 14.0**model.grid_dim * self.parameters.size > 1.5e6
        )
        self._cache_key: bytes | None = None
        self._sums: list[QuadratureSums] = []
        self._result: Evaluation | None = None

    def get_starts(self) -> Array:
        starts = self.model.get_starts()
        if self.model.evaluation_cost * 14**self.model.grid_dim < 5e4:
            return starts
        return (
            self.model.make_laplace()
            .find_approximate_maxima(0.5, starts, max_iterations=30, max_step=2)
            .x
        )

    def find_alternative_starts(self, x: Array, covariance: Array) -> Array:
        return self.model.make_laplace().find_alternative_starts(x, covariance)

    def compute_value(self, x: Array) -> float:
        value = (
            sum(sums.value.sum() for sums in self._integrate(x))
            + self.model.evaluate_exact_terms(x).value
        )
        return float(value) if np.isfinite(value) else -np.inf

    def evaluate(self, x: Array) -> Evaluation:
        value = self.compute_value(x)
        if value == -np.inf:
            return Evaluation(
                value, np.zeros(len(x)), np.eye(len(x)) if self.has_exact_curvature else None
            )
        if self._result is None:
            exact_terms, parts = (
                self.model.evaluate_exact_terms(x),
                [sums.compute_derivatives() for sums in self._sums],
            )
            gradient = exact_terms.gradient + sum(part.scores.sum(axis=0) for part in parts)
            informations: list[Any] = [exact_terms.curvature, *(part.information for part in parts)]
            information = np.sum(informations, axis=0) if self.has_exact_curvature else None
            self._result = Evaluation(value, gradient, information)
        return self._result

    def compute_scores(self, x: Array) -> Array:
        blocks = [sums.compute_derivatives().scores for sums in self._integrate(x)]
        return np.vstack([*blocks, self.model.compute_exact_term_scores(x)])

    def estimate_error(self, x: Array) -> float:
        return float(sum(sums.error.sum() for sums in self._integrate(x)))

    def make_refined_likelihood(self, x: Array, covariance: Array) -> Likelihood | None:
        return (
            self.fallback(x)
            if self.fallback and self.estimate_error(x) > max(0.05, self.target_error)
            else None
        )

    def estimate_bias(self, x: Array, covariance: Array) -> ApproximationBias | None:
        if self.fallback is None or self.estimate_error(x) < max(0.5, 3 * self.target_error):
            return None
        return ApproximationBias(np.nan, "Refit with method='monte-carlo', which needs no grid.")

    def get_notes(self, x: Array) -> list[str]:
        notes = []
        if (error := self.estimate_error(x)) > 3 * self.target_error:
            notes.append(
                "Quadrature had not settled when its budget ended: the last refinement changed "
                f"the log-likelihood by {error:.2g}."
            )
        if invalid := sum(int(sums.invalid.sum()) for sums in self._integrate(x)):
            notes.append(
                f"The log density was NaN at {invalid} quadrature nodes, which were given no "
                "mass. Check that it is defined for every value of the latent variables."
            )
        return notes

    def _integrate(self, x: Array) -> list[QuadratureSums]:
        if self._cache_key != x.tobytes():
            usable = all(np.isfinite(sums.value).all() for sums in self._sums)
            previous = self._sums if usable else []
            with np.errstate(all="ignore"):
                self._sums = self.model.integrate(x, self.target_error, self.max_nodes, previous)
            self._cache_key, self._result = x.tobytes(), None
        return self._sums
