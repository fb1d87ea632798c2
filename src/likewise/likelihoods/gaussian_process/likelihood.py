"""The base class of the likelihoods of a Gaussian response.

Each is `-(n log 2 pi + log_determinant + r' B r) / 2` for the residual r, with its own n and B.
So the covariance matters only through a few moments of the design and the response, and a change
in the coefficients alone costs nothing.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.gaussian_process.covariance import Covariance
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation
from likewise.numerics.parameters import Coefficients, Parameters
from likewise.numerics.reference_distributions import LOG_2PI


@dataclass(frozen=True)
class GaussianData:
    """A normal response and its design, with the covariance of the rows."""

    coefficients: Coefficients
    #: The working design, and then the response less its offset: (coefficients + 1, rows).
    columns: Array
    covariance: Covariance
    reml: bool = False

    @property
    def parameters(self) -> Parameters:
        return Parameters([self.coefficients, *self.covariance.blocks])


class Moments(NamedTuple):
    """The log-determinant and the whitened cross-products, from which the likelihood follows."""

    term_count: float
    log_determinant: float
    #: D' B D for the columns D.
    gram: Array
    #: Derivatives in the covariance's coordinates, which run along the first axis.
    log_determinant_derivatives: Array
    gram_derivatives: Array
    #: The expected information in those coordinates, or an approximation.
    information: Array

    @property
    def least_squares(self) -> Array:
        """The GLS coefficients. Any that a subset of the rows leaves undetermined are zero."""
        return np.linalg.lstsq(self.gram[:-1, :-1], self.gram[:-1, -1], 1e-14)[0]


class GaussianLikelihood(Likelihood):
    """Subclasses compute the `Moments`, exactly or by an approximation."""

    has_exact_curvature = False
    #: Added to the diagonal of the optimiser's curvature.
    _damping = 0.0

    def __init__(self, data: GaussianData, starts: Callable[[], Array]) -> None:
        self.data, self.covariance, self._starts = data, data.covariance, starts
        self.parameters, self.coefficient_count = data.parameters, len(data.columns) - 1
        if data.reml:
            self.kind = "restricted"
        self.is_expensive = self.covariance.size > 300
        # The last digits of a large fit cost whole passes through the data.
        self.tolerance = float(np.clip(2e-7 * self.covariance.size, 1e-5, 0.02))
        self._moment_cache: dict[bytes, Moments | None] = {}

    @abstractmethod
    def compute_moments(self, x: Array, with_derivatives: bool) -> Moments:
        """Compute the moments at the covariance coordinates `x`.

        Unless `with_derivatives` is set, the derivatives may be left empty.
        """

    def get_moments(self, x: Array, with_derivatives: bool = True) -> Moments | None:
        """Return the cached moments at `x`, or None if the covariance is not positive definite."""
        key = x.tobytes()
        if key in self._moment_cache:
            return self._moment_cache[key]
        try:
            with np.errstate(all="ignore"):
                result = self.compute_moments(x, with_derivatives)
            moments = result if np.isfinite(result.gram + result.log_determinant).all() else None
        except np.linalg.LinAlgError:
            moments = None
        if with_derivatives:
            self._moment_cache = dict([*self._moment_cache.items(), (key, moments)][-16:])
        return moments

    def get_starts(self) -> Array:
        return self._starts()

    def compute_value(self, x: Array) -> float:
        moments = self.get_moments(x[self.coefficient_count :], with_derivatives=False)
        return -np.inf if moments is None else self._compute_value(moments, x)

    def _compute_value(self, moments: Moments, x: Array) -> float:
        p, contrast = self.coefficient_count, np.r_[-x[: self.coefficient_count], 1]
        total = moments.term_count * LOG_2PI + moments.log_determinant
        if self.data.reml:
            total += np.linalg.slogdet(moments.gram[:p, :p] / (2 * np.pi))[1]
            total -= 2 * np.linalg.slogdet(self.data.coefficients.basis)[1]
        return -float(total + contrast @ moments.gram @ contrast) / 2

    def evaluate(self, x: Array) -> Evaluation:
        p, moments = self.coefficient_count, self.get_moments(x[self.coefficient_count :])
        curvature = self.compute_expected_information(x) + self._damping * np.eye(len(x))
        if moments is None:
            return Evaluation(-np.inf, np.zeros(len(x)), curvature)
        contrast = np.r_[-x[:p], 1]
        derivatives = (
            moments.log_determinant_derivatives + moments.gram_derivatives @ contrast @ contrast
        )
        if self.data.reml:
            inverse = np.linalg.inv(moments.gram[:p, :p])
            derivatives = derivatives + np.einsum(
                "kij,ij->k", moments.gram_derivatives[:, :p, :p], inverse
            )
        gradient = np.r_[moments.gram[:p] @ contrast, -derivatives / 2]
        return Evaluation(self._compute_value(moments, x), gradient, curvature)

    def make_fallback_likelihood(self, x: Array) -> Likelihood | None:
        """Damp the steps and loosen the tolerance.

        A range far below the spacing leaves a flat, curved ridge between the field and the nugget.
        A smooth field without noise is so nearly singular that rounding error exceeds the gain.
        """
        if self._damping:
            return None
        rounding = max(
            abs(self.compute_value(x * (1 - k * 1e-13)) - self.compute_value(x)) for k in (1, 2, 3)
        )
        self.tolerance = float(np.clip(3 * np.sqrt(rounding), max(self.tolerance, 0.01), 0.5))
        self._damping = 0.05
        return self

    def compute_sensitivity(self, x: Array) -> Array | None:
        return self.compute_expected_information(x)

    def compute_expected_information(self, x: Array) -> Array:
        """Return the expected information, which avoids ill-conditioned finite differences."""
        p, moments, information = (
            self.coefficient_count,
            self.get_moments(x[self.coefficient_count :]),
            np.zeros((len(x),) * 2),
        )
        if moments is not None:
            information[:p, :p], information[p:, p:] = moments.gram[:p, :p], moments.information
        return information
