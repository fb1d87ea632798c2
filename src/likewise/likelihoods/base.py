"""The interface between a likelihood and the inference methods."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np

from likewise.errors import NotApplicableError
from likewise.numerics.arrays import Array
from likewise.numerics.differences import approximate_jacobian
from likewise.numerics.optimize import Evaluation, Optimum, maximize, vectorize_objective
from likewise.numerics.parallel import make_rng
from likewise.numerics.parameters import Parameters

LikelihoodKind = Literal["full", "restricted", "partial", "composite", "weighted", "empirical"]
#: The point at which a test evaluates the variance of the score.
EvaluationPoint = Literal["null", "estimate", "midway"]


class ValueWithError(NamedTuple):
    """A number and its numerical standard error."""

    value: float
    se: float = 0.0


class ApproximationBias(NamedTuple):
    """The bias of the estimates from an approximate likelihood, relative to the exact MLE."""

    #: The largest bias of any estimate, in its standard errors; NaN if it cannot be measured.
    size: float
    #: A sentence that says how to get more accurate estimates.
    remedy: str


def make_generic_point(size: int) -> Array:
    """Return a fixed working vector with no zeros or ties, at which ranks are maximal."""
    return make_rng(0).uniform(0.3, 0.9, size)


class Likelihood(ABC):
    """A log-likelihood or pseudo-log-likelihood, as a function of the working vector `x`.

    The value includes every normalising constant and is a smooth, deterministic function of `x`: a
    sampled likelihood uses common random numbers. Only `get_starts` and `evaluate` are abstract.
    """

    parameters: Parameters
    #: How the value is computed, as users spell it in `method=`.
    method: str = "exact"
    #: Likelihoods of different kinds are never compared.
    kind: LikelihoodKind = "full"
    #: Identifies the components of a composite or partial likelihood. Comparison requires equality.
    component_fingerprint: object = None
    #: Whether `evaluate` returns the observed information, rather than an approximation or None.
    has_exact_curvature: bool = True
    #: Estimation stops within this many standard errors of the maximum.
    tolerance: float = 1e-6
    #: Whether the cost of an evaluation per row is too high for profile intervals in a summary.
    is_expensive: bool = False
    #: Whether the likelihood is user-defined, so any null may leave parameters unidentified.
    is_user_defined: bool = False
    #: Denominator degrees of freedom, where the variance of the score is itself estimated.
    residual_df: float = np.inf
    calibration_point: EvaluationPoint = "null"
    #: The reason reported for rejecting a hypothesis under which the value is always -inf.
    impossible_null_message: str = "The data are impossible under this hypothesis."

    @abstractmethod
    def get_starts(self) -> Array:
        """Return starting points (count, p). All are optimised, and the highest maximum is kept."""

    @abstractmethod
    def evaluate(self, x: Array) -> Evaluation:
        """Return the value, gradient and dense curvature. The value is -inf at infeasible `x`."""

    def get_constrained_starts(self) -> Array:
        """Return starting points for maximisation under a hypothesis."""
        return self.get_starts()

    def find_alternative_starts(self, x: Array, covariance: Array) -> Array:
        """Return starts (count, p) that may lead to a higher maximum than the one at `x`."""
        return np.empty((0, len(x)))

    def find_approximate_maxima(
        self, tolerance: float, starts: Array | None = None, **options: Any
    ) -> Optimum:
        """Maximise to a loose `tolerance`, to initialise a more expensive likelihood.

        `options` are passed to `maximize`.
        """
        starts = self.get_starts() if starts is None else starts
        bounds = self.parameters.lower, self.parameters.upper
        return maximize(
            vectorize_objective(self.evaluate), starts, *bounds, tolerance=tolerance, **options
        )

    def compute_value(self, x: Array) -> float:
        return float(self.evaluate(x).value)

    def compute_information(self, x: Array) -> Array:
        """Return the observed information, the negative Hessian at `x`."""
        if self.has_exact_curvature:
            return np.asarray(self.evaluate(x).curvature)
        bounds = self.parameters.lower, self.parameters.upper
        hessian = approximate_jacobian(
            lambda point: self.evaluate(point).gradient, x, 1e-4, *bounds
        )
        return -(hessian + hessian.T) / 2

    def compute_sensitivity(self, x: Array) -> Array | None:
        """Return H if standard errors should use it instead of the observed information."""
        return None

    def compute_variability(self, x: Array) -> Array | None:
        """Return the score variance J if it differs from H, for sandwich errors and tests."""
        return None

    def compute_scores(self, x: Array) -> Array:
        """Return the gradient of each independent unit, with shape (units, p)."""
        self.raise_unsupported("scores from independent units")

    def get_unit_indices(self) -> Array | None:
        """Return the independent unit of each data row, or None if each row is a unit."""
        return None

    def get_frequencies(self) -> Array | None:
        """Return the number of identical units summed in each row of scores; None means 1."""
        return None

    def estimate_error(self, x: Array) -> float:
        """Return the numerical error of the value at `x`, or NaN if it was not measured."""
        return 0.0

    def estimate_difference_error(self, x: Array, other: Array) -> float:
        """Return the numerical error of the difference between the values at `x` and `other`."""
        return float(np.hypot(self.estimate_error(x), self.estimate_error(other)))

    def estimate_gradient_covariance(self, x: Array) -> Array | None:
        """Return the Monte Carlo covariance of the gradient, or None if it is not sampled."""
        return None

    def estimate_bias(self, x: Array, covariance: Array) -> ApproximationBias | None:
        """Return the bias at the maximum `x` of an approximation that `method="auto"` chose.

        None means that the likelihood is exact, or that the user asked for this approximation.
        A large or unmeasured bias gives the fit the status "approximate".
        """
        return None

    def make_refined_likelihood(self, x: Array, covariance: Array) -> Likelihood | None:
        """Return a likelihood that is more accurate near the maximum `x`.

        None means that this one is accurate enough or that the budget is exhausted. Estimation
        maximises again from `x` until it receives None.
        """
        return None

    def make_fallback_likelihood(self, x: Array) -> Likelihood | None:
        """Return a fallback likelihood after optimisation fails to converge at `x`, or None."""
        return None

    def increase_sample_size(self, points: Sequence[Array]) -> Likelihood | None:
        """Return a likelihood with less error at all `points`, for an unresolved test, or None."""
        return None

    def find_separation_direction(self, x: Array) -> Array | None:
        """Return a direction of unbounded increase if the data are separated, or None."""
        return None

    def find_ridge(self, x: Array, tangent: Array) -> Array:
        """Return the directions at `x`, within the span of `tangent`, that the design leaves flat.

        The result has one column for each. Other ridges are found from the information.
        """
        return tangent[:, :0]

    def get_boundary_warnings(self, x: Array) -> list[str]:
        """Return a warning for each boundary at `x` that is not a bound of one parameter."""
        return []

    def get_notes(self, x: Array) -> list[str]:
        """Return notes on the accuracy of a fit at `x`."""
        return []

    def clone(self) -> Likelihood:
        """Return a copy with separate warm-start caches, so that batches are independent."""
        duplicate = copy(self)
        for name, attribute in vars(self).items():
            if isinstance(attribute, Likelihood):
                setattr(duplicate, name, attribute.clone())
            elif isinstance(attribute, dict | list):
                setattr(duplicate, name, copy(attribute))
        return duplicate

    def raise_unsupported(self, capability: str) -> NoReturn:
        """Raise `NotApplicableError` for a `capability` that this likelihood does not have."""
        raise NotApplicableError(
            f"This needs {capability}, which this likelihood (method={self.method!r}) lacks."
        )
