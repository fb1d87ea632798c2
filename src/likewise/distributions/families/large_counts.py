"""Count distributions in saddle-point form, which keeps full precision for very large counts.

The usual log density is a difference of terms of size `y log y`, so at y = 1e9 its rounding error
is about 1e-6 a row, and a line search cannot confirm a step. Here `constant` is the log density
of the saturated model, and the rest is minus half the deviance, in which nothing large cancels.
"""

from functools import cached_property

import numpy as np
from numpy.polynomial.polynomial import polyder, polyval

from likewise.distributions.families.base import Distribution
from likewise.distributions.families.counts import Binomial, NegativeBinomial, Poisson
from likewise.distributions.families.responses import Response
from likewise.distributions.families.special import (
    HALF_LOG_2PI,
    differentiate_stirling_error,
    softplus,
)
from likewise.numerics.arrays import Array

#: Up to this count the usual formulas, which are faster, have errors under 1e-9 a row.
_MAX_SMALL_COUNT = 1e5
#: The power series of (a - log(1 + a)) / a**2, and the largest |a| for which it is used.
_REMAINDER_SERIES = (-1.0) ** np.arange(12) / np.arange(2, 14)
_SERIES_RADIUS = 0.02


class LargeBinomial(Binomial):
    """The binomial distribution, for very many trials."""

    @classmethod
    def prepare(cls, response: Response) -> dict[str, Array]:
        y, trials = response.y, response.trials
        assert trials is not None
        successes, failures, total = map(_compute_saturated_log_density, (y, trials - y, trials))
        return {"y": y, "trials": trials, "constant": successes + failures - total}

    def d_(self) -> Array:
        y, trials = self.data["y"], self.data["trials"]
        successes = _compute_half_deviance(y, np.log(trials) - softplus(-self.t))
        failures = _compute_half_deviance(trials - y, np.log(trials) - softplus(self.t))
        return -successes - failures


class LargePoisson(Poisson):
    """The Poisson distribution, for very large counts."""

    @classmethod
    def prepare(cls, response: Response) -> dict[str, Array]:
        return {"y": response.y, "constant": _compute_saturated_log_density(response.y)}

    def d_(self) -> Array:
        return -_compute_half_deviance(self.data["y"], self.t)


class LargeNegativeBinomial(NegativeBinomial, LargePoisson):
    """The negative binomial distribution, for very large counts.

    With s = 1 / theta, d = (y - mu) / (1 + s mu), a = s d and g(a) = (a - log(1 + a)) / a**2, the
    terms in mu are `y log(1 - d / y) + d (1 - a g)`, and their derivative in s is `d**2 g`.
    """

    @cached_property
    def _remainders(self) -> tuple[Array, Array]:
        """g(a) and its derivative."""
        s = self.extras["s"]
        a, ratio = s * self["e"], (1 + s * self.data["y"]) * self.r
        value = (a - np.log(ratio)) / a**2
        derivative = (1 / ratio - 2 * value) / a
        is_small = np.abs(a) < _SERIES_RADIUS
        return (
            np.where(is_small, polyval(a, _REMAINDER_SERIES), value),
            np.where(is_small, polyval(a, polyder(_REMAINDER_SERIES)), derivative),
        )

    def _compute_normaliser(self, order: int) -> Array:
        """Return a derivative in s of the terms that do not depend on mu."""
        y, s = self.data["y"], self.extras["s"]
        r = 1 / (1 + s * y)
        if order == 0:
            terms = differentiate_stirling_error(s * r, 0) - np.log1p(s * y) / 2
        elif order == 1:
            terms = differentiate_stirling_error(s * r, 1) * r * r - y * r / 2
        else:
            terms = (
                differentiate_stirling_error(s * r, 2) * r
                - 2 * y * differentiate_stirling_error(s * r, 1)
            ) * r**3 + (y * r) ** 2 / 2
        return terms - differentiate_stirling_error(s, order)

    def d_(self) -> Array:
        y, residual = self.data["y"], self["e"]
        relative = residual / np.maximum(y, 1)
        # Where mu is far below y, 1 - relative is computed without the subtraction.
        direct = np.log(self.damped * (1 / np.maximum(y, 1) + self.extras["s"]))
        log_ratio = np.where(relative < 0.5, np.log1p(-relative), direct)
        rest = residual * (1 - self.extras["s"] * residual * self._remainders[0])
        return self._compute_normaliser(0) + y * log_ratio + rest

    def d_s(self) -> Array:
        return self._compute_normaliser(1) + self["e"] ** 2 * self._remainders[0]

    def d_ss(self) -> Array:
        residual, (value, derivative) = self["e"], self._remainders
        change = residual * self.r * derivative - 2 * self.damped * value
        return self._compute_normaliser(2) + residual**2 * change


_LARGE_FORMS: dict[type[Distribution], type[Distribution]] = {
    Binomial: LargeBinomial,
    Poisson: LargePoisson,
    NegativeBinomial: LargeNegativeBinomial,
}


def select_count_distribution(kind: type[Distribution], response: Response) -> type[Distribution]:
    """Return the saddle-point form of `kind` if the counts need it, and otherwise `kind`."""
    counts = response.y if response.trials is None else response.trials
    if kind in _LARGE_FORMS and counts.max(initial=0) > _MAX_SMALL_COUNT:
        return _LARGE_FORMS[kind]
    return kind


def _compute_saturated_log_density(y: Array) -> Array:
    """Return the Poisson log density of `y` at the mean `y`."""
    positive = np.maximum(y, 1)
    return np.where(
        y > 0,
        -HALF_LOG_2PI - np.log(positive) / 2 - differentiate_stirling_error(1 / positive, 0),
        0.0,
    )


def _compute_half_deviance(y: Array, log_mean: Array) -> Array:
    """Return `y log(y / mean) + mean - y`."""
    log_ratio = log_mean - np.log(np.maximum(y, 1))
    return np.where(y > 0, y * (np.expm1(log_ratio) - log_ratio), np.exp(log_mean))
