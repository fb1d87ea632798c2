"""The local canonical parameter phi, which is all that r* needs besides the likelihood.

Every form of r* is one formula in phi. In the tangent exponential form phi is the derivative of
the log-likelihood with respect to the data. In Skovgaard's it is the covariance, under the fitted
model, of the score at the estimate with the log-likelihood.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from likewise.likelihoods.base import Likelihood
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, Objective

TANGENT_EXPONENTIAL_FORM = "tangent exponential"
EXPECTED_SCORES_FORM = "expected scores"
SKOVGAARD_EXACT_FORM = "Skovgaard, exact"
SKOVGAARD_SIMULATED_FORM = "Skovgaard, simulated"
CANONICAL_FORM = "canonical"

#: The number of groups of simulated data sets in the jackknife estimate of Monte Carlo error.
JACKKNIFE_GROUP_COUNT = 20


class Phi(NamedTuple):
    """The canonical parameter and its derivatives, for a batch of points."""

    #: (n, p), one component for each working coordinate of the estimate.
    value: Array
    #: (n, p, p), with the coordinate of differentiation last.
    jacobian: Array


class CanonicalParameter(ABC):
    """phi for each of a batch of estimates."""

    form: str

    @abstractmethod
    def compute_phi(self, points: Array) -> Phi:
        """Return phi and its Jacobian at one working point for each estimate."""


class IdentityCanonical(CanonicalParameter):
    """For a log-likelihood that is an exponential family in the working coordinates.

    Cox's partial likelihood is one, given the risk sets.
    """

    form = CANONICAL_FORM

    def compute_phi(self, points: Array) -> Phi:
        return Phi(points, np.tile(np.eye(points.shape[1]), (len(points), 1, 1)))


class DirectionalCanonical(CanonicalParameter):
    """phi by central differences in the response, for any model that accepts new responses."""

    form = TANGENT_EXPONENTIAL_FORM

    def __init__(
        self,
        replicates: Callable[[Array], Objective],
        responses: Array,
        displacements: Array,
        steps: Array,
    ) -> None:
        """`displacements`, shape (n, p, ...), are the directions V times `steps`, (n, p)."""
        perturbed = responses[:, None] + np.stack([displacements, -displacements])
        self.objective, self.steps = replicates(perturbed.reshape(-1, *responses.shape[1:])), steps

    def compute_phi(self, points: Array) -> Phi:
        count, size = points.shape
        repeated_points = np.tile(np.repeat(points, size, axis=0), (2, 1))
        value, gradient, _ = self.objective(repeated_points, np.arange(len(repeated_points)))
        values = np.reshape(value, (2, count, size))
        gradients = gradient.reshape(2, count, size, -1)
        width = 2 * self.steps
        return Phi(
            (values[0] - values[1]) / width, (gradients[0] - gradients[1]) / width[..., None]
        )


class SimulatedCanonical(CanonicalParameter):
    """Skovgaard's covariances from data simulated at one estimate.

    `compute_phi` returns the result from all data sets, and then with each group omitted.
    """

    form = SKOVGAARD_SIMULATED_FORM

    def __init__(self, evaluate: Callable[[Array], Evaluation], x: Array) -> None:
        self.evaluate, self.x = evaluate, x
        values, scores = self._evaluate(x)
        self.is_finite = np.isfinite(values) & np.isfinite(scores).all(axis=1)
        self.values, self.scores = values[self.is_finite], scores[self.is_finite]
        group = np.arange(len(self.values)) % JACKKNIFE_GROUP_COUNT
        is_included = group != np.arange(-1, JACKKNIFE_GROUP_COUNT)[:, None]
        weights = is_included / np.maximum(is_included.sum(axis=1, keepdims=True), 1)
        self.centred_scores = weights[:, None] * (
            self.scores.T - (weights @ self.scores)[..., None]
        )

    def compute_phi(self, points: Array) -> Phi:
        if np.abs(displacement := points[0] - self.x).max() < 1e-6:
            jacobian = self.centred_scores @ self.scores
            return Phi(jacobian @ displacement, jacobian)
        values, scores = self._evaluate(points[0])
        return Phi(
            self.centred_scores @ (values[self.is_finite] - self.values),
            self.centred_scores @ scores[self.is_finite],
        )

    def _evaluate(self, x: Array) -> tuple[Array, Array]:
        value, gradient, _ = self.evaluate(x)
        return np.asarray(value), gradient


class TiltedLikelihood(Likelihood):
    """The log-likelihood plus `tilt @ phi`: that of other data, in the tangent model."""

    has_exact_curvature = False

    def __init__(self, likelihood: Likelihood, canonical: CanonicalParameter, tilt: Array) -> None:
        self.likelihood, self.canonical, self.tilt = likelihood, canonical, tilt
        self.parameters, self.tolerance = likelihood.parameters, likelihood.tolerance

    def get_starts(self) -> Array:
        return self.likelihood.get_starts()

    def evaluate(self, x: Array) -> Evaluation:
        value, gradient, _ = self.likelihood.evaluate(x)
        phi, jacobian = (part[0][self.tilt != 0] for part in self.canonical.compute_phi(x[None]))
        tilt = self.tilt[self.tilt != 0]
        return Evaluation(value + tilt @ phi, gradient + tilt @ jacobian)


def compute_jackknife_se(values: Array) -> float:
    """Return the standard error of `values[0]` from the leave-one-group-out `values[1:]`."""
    return float(np.sqrt(len(values) - 2) * np.std(values[1:])) if len(values) > 2 else 0.0
