"""Expectation propagation for grouping terms and series, with a second-order correction.

The correction of Opper, Paquet and Winther has no analytic gradient. It is added as its linear
expansion about the maximum, so the corrected likelihood costs little more than the plain one.
"""

from copy import copy
from typing import NamedTuple

import numpy as np

from likewise.likelihoods.base import ApproximationBias, Likelihood
from likewise.likelihoods.latent_gaussian.expectation_propagation import (
    EPState,
    ExpectationPropagation,
)
from likewise.likelihoods.latent_gaussian.marginal import GroupedLatentModel
from likewise.likelihoods.marginal.laplace import ApproximationError, compute_bias
from likewise.likelihoods.marginal.method_selection import suggest_exact_method
from likewise.numerics.arrays import Array
from likewise.numerics.grouping import make_group_sum_matrix
from likewise.numerics.optimize import Evaluation

CORRECTED_METHOD = "ep-corrected"
#: The error that remains, as a fraction of the correction. Comparisons with quadrature on binary,
#: count and continuous responses mostly give less.
_REMAINING_ERROR_FRACTION = 1 / 3
#: Within this many standard errors of its origin, the expansion and the information are reused.
_MAX_DISTANCE = 0.3
_MAX_EXPANSIONS = 3
#: The mismatch allowed when gradients are differenced. It does not grow with the rows, since the
#: information on a term with few levels does not either.
_DIFFERENCE_PRECISION = 2e-5


class _Expansion(NamedTuple):
    """The correction and the information at `origin`."""

    origin: Array
    correction: ApproximationError
    information: Array


class GroupPropagation(ExpectationPropagation):
    """Corrected if the correction moves an estimate by at least `min_bias` standard errors.

    `is_automatic` says that `method="auto"` chose this likelihood.
    """

    def __init__(
        self, marginal: GroupedLatentModel, is_automatic: bool, min_bias: float = 0.0
    ) -> None:
        super().__init__(marginal.make_laplace())  # type: ignore[arg-type]
        self.marginal, self.is_automatic, self.min_bias = marginal, is_automatic, min_bias
        self.method = "ep" if min_bias else CORRECTED_METHOD
        #: The likelihood to return to if the search fails.
        self.fallback: Likelihood | None = None
        self._expansion: _Expansion | None = None
        self._last_expansion: _Expansion | None = None
        self._expansion_count = 0

    def get_starts(self) -> Array:
        if self.marginal.structure.series:  # Laplace's likelihood may have false maxima.
            return super().get_starts()
        return self.laplace.find_approximate_maxima(0.5, max_iterations=30, max_step=2).x

    def compute_state(self, x: Array, tolerance: float | None = None) -> EPState | None:
        if tolerance and not self.marginal.structure.series:
            tolerance = min(tolerance, _DIFFERENCE_PRECISION)
        return super().compute_state(x, tolerance)

    def compute_value(self, x: Array) -> float:
        if self._expansion is not None or self.method != CORRECTED_METHOD:
            return super().compute_value(x)
        state = self.compute_state(x)
        return -np.inf if state is None else state.value + state.correction

    @np.errstate(all="ignore")
    def evaluate(self, x: Array) -> Evaluation:
        result = super().evaluate(x)
        if result.value > -np.inf and not self.marginal.structure.series:
            # The average information is singular where a covariance matrix is.
            result = result._replace(curvature=self.laplace.evaluate(x).curvature)
        if self._expansion is None:
            return result
        origin, correction, _ = self._expansion
        value = result.value + correction.value + correction.gradient @ (x - origin)
        return Evaluation(value, result.gradient + correction.gradient, result.curvature)

    def compute_information(self, x: Array) -> Array:
        return self._compute_expansion(x).information

    def _compute_expansion(self, x: Array) -> _Expansion:
        """Return the correction and the information at `x`, or at a point very near it."""
        if (last := self._last_expansion) is not None:
            displacement = x - last.origin
            if (
                abs(displacement @ last.information @ displacement) <= _MAX_DISTANCE**2
                and abs(displacement).max() < 0.1
            ):
                return last
        information, state = super().compute_information(x), self.compute_state(x)
        correction = ApproximationError(
            np.nan if state is None else state.correction, self._error_gradient
        )
        self._last_expansion = _Expansion(x.copy(), correction, information)
        return self._last_expansion

    def make_refined_likelihood(self, x: Array, covariance: Array) -> Likelihood | None:
        self._covariance, measured = covariance, self._compute_expansion(x)
        if measured is self._expansion or self._expansion_count == _MAX_EXPANSIONS:
            return None
        bias = compute_bias(measured.correction, covariance)
        if self._is_noiseless(x) or not (
            bias >= self.min_bias and np.isfinite(measured.correction.value)
        ):
            return None
        corrected = copy(self)
        corrected.method, corrected.min_bias, corrected._expansion = CORRECTED_METHOD, 0, measured
        corrected._expansion_count += 1
        return corrected

    def make_fallback_likelihood(self, x: Array) -> Likelihood | None:
        return super().make_fallback_likelihood(x) or self.fallback

    def _is_noiseless(self, x: Array) -> bool:
        return bool(self.marginal.find_noiseless_series(x))

    def get_unit_indices(self) -> Array | None:
        return self.laplace.get_unit_indices()

    def compute_scores(self, x: Array) -> Array:
        """Return the scores of plain expectation propagation, centred for the correction."""
        row_units, latent_units = self.marginal.get_units()
        if (state := self.compute_state(x)) is None:
            self.raise_unsupported("scores from independent units")
        rows, unit_count = self.rows, latent_units.max() + 1
        by_row = np.empty((rows.row_count, rows.size))
        for (name, predictor), row_scores in zip(
            rows.fixed.predictors.items(), state.predictor_scores, strict=True
        ):
            by_row[:, rows.predictor_indices[name]] = predictor.compute_row_gradients(row_scores)
        by_row[:, rows.covariance_parameter_slice] = (
            state.residuals[:, None] * state.effect_derivatives.predictor
        )
        scores = make_group_sum_matrix(row_units, unit_count) @ by_row
        by_latent = state.effect_derivatives.prior + state.traces.derivatives
        scores[:, rows.covariance_parameter_slice] += (
            make_group_sum_matrix(latent_units, unit_count) @ by_latent
        )
        if self._expansion is not None:
            scores += self._expansion.correction.gradient / unit_count
        return scores

    @property
    def _error_fraction(self) -> float:
        return _REMAINING_ERROR_FRACTION if self.method == CORRECTED_METHOD else 1.0

    def estimate_error(self, x: Array) -> float:
        state = self.compute_state(x)
        noise = np.nan if state is None else state.factor.error / 2
        return float(np.hypot(self._error_fraction * super().estimate_error(x), noise))

    def _compute_bias(self, x: Array, covariance: Array) -> float:
        return self._error_fraction * compute_bias(
            self._compute_expansion(x).correction, covariance
        )

    def estimate_bias(self, x: Array, covariance: Array) -> ApproximationBias | None:
        if not self.is_automatic or self._is_noiseless(x):
            return None
        remedy = suggest_exact_method(self.marginal)
        return ApproximationBias(self._compute_bias(x, covariance), remedy)

    def get_notes(self, x: Array) -> list[str]:
        correction = " with a second-order correction" * (self.method == CORRECTED_METHOD)
        return [
            f"This is expectation propagation{correction}. Its log-likelihood is off by roughly "
            f"{self.estimate_error(x):.2g}, and its estimates by up to about "
            f"{self._compute_bias(x, self._covariance):.2g} standard errors."
        ]
