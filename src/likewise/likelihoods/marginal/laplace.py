"""Laplace's approximation as a likelihood."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from likewise.likelihoods.base import ApproximationBias, Likelihood
from likewise.numerics.arrays import Array, cache_last_point


class ApproximationError(NamedTuple):
    """The exact log-likelihood minus an approximation, and the gradient of that difference."""

    value: float
    gradient: Array


def compute_bias(error: ApproximationError, covariance: Array) -> float:
    """Return the largest shift of any estimate that `error` causes, in its standard errors."""
    standard_errors = np.sqrt(np.fmax(covariance.diagonal(), 1e-300))
    return float((np.abs(covariance @ error.gradient) / standard_errors).max(initial=0))


class Laplace(Likelihood):
    """Base class of the Laplace likelihoods, which reports the approximation error."""

    method = "laplace"
    #: Measures the error of the approximation at `x`, if that can be done.
    measure_error: Callable[[Array], ApproximationError | None] | None = None
    #: Set if method="auto" chose this likelihood. Maps a maximum and its covariance to a more
    #: accurate likelihood, or to None if that would exceed the budget.
    upgrade: Callable[[Array, Array], Likelihood | None] | None = None
    #: How to get more accurate estimates, where `auto` keeps a biased approximation.
    remedy = "Refit with method='quadrature', which is slower."
    _bias = np.nan

    def estimate_numerical_error(self, x: Array) -> float:
        """Return the numerical error in computing the approximation itself."""
        return 0.0

    @cache_last_point
    def get_approximation_error(self, x: Array) -> ApproximationError | None:
        """Return the approximation error at `x`, or None if it cannot be measured."""
        return self.measure_error(x) if self.measure_error else None

    def estimate_error(self, x: Array) -> float:
        error = self.get_approximation_error(x)
        return (
            np.nan
            if error is None
            else float(np.hypot(error.value, self.estimate_numerical_error(x)))
        )

    def estimate_difference_error(self, x: Array, other: Array) -> float:
        numerical_error = float(
            np.hypot(self.estimate_numerical_error(x), self.estimate_numerical_error(other))
        )
        if self.upgrade is None:  # The user asked for this likelihood, not for the exact one.
            return numerical_error
        error, other_error = self.get_approximation_error(x), self.get_approximation_error(other)
        return (
            float(np.hypot(error.value - other_error.value, numerical_error))
            if error and other_error
            else np.nan
        )

    def make_refined_likelihood(self, x: Array, covariance: Array) -> Likelihood | None:
        return self.upgrade(x, covariance) if self.upgrade else None

    def estimate_bias(self, x: Array, covariance: Array) -> ApproximationBias | None:
        if self.upgrade is None:
            return None
        error = self.get_approximation_error(x)
        self._bias = np.nan if error is None else compute_bias(error, covariance)
        return ApproximationBias(self._bias, self.remedy)

    def get_notes(self, x: Array) -> list[str]:
        if self.upgrade is None:
            return [
                "This is Laplace's approximation, which can be far off where groups hold little "
                "information. method='auto' gives the exact likelihood where it can."
            ]
        prefix = "The exact likelihood is out of reach, so this is Laplace's approximation."
        if (error := self.get_approximation_error(x)) is None:
            return [f"{prefix} Its error could not be measured."]
        note = (
            f"{prefix} Its log-likelihood is too {'low' if error.value > 0 else 'high'} by about "
            f"{abs(error.value):.2g}"
        )
        if np.isfinite(self._bias):
            note += f", and the estimates are off by up to about {self._bias:.2g} standard errors"
        return [f"{note}."]
