"""Distributions of a frailty w, which multiplies the hazard of every member of a group.

A group with d events and cumulative hazard L contributes F = log E[w^d exp(-w L)].
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from scipy import special

from likewise.distributions.families.special import (
    HALF_LOG_2PI,
    differentiate_log1p_ratio,
    differentiate_log_rising,
)
from likewise.likelihoods.marginal.integrands import IntegrandBatch
from likewise.likelihoods.marginal.quadrature import QuadratureIntegrals
from likewise.numerics.arrays import Array
from likewise.numerics.reference_distributions import compute_critical_value

_MIN_VARIANCE = 1e-14


class FrailtyMoments(NamedTuple):
    """F and its derivatives, which are moments of w given the group's data."""

    value: Array
    mean: Array
    variance: Array
    #: Derivatives with respect to `s`: dF/ds, d(mean)/ds and d2F/ds2.
    score: Array
    mean_derivative: Array
    second_derivative: Array
    error: float = 0.0


class Frailty(ABC):
    """The distribution of w, which has one parameter `s`."""

    name: str
    method: str

    @abstractmethod
    def get_parameter_name(self, group: str) -> str:
        """Return the name of the dispersion parameter `s`, which is zero without frailty."""

    @abstractmethod
    def compute_moments(self, events: Array, hazard: Array, s: float) -> FrailtyMoments: ...

    @abstractmethod
    def summarize_log_frailty(
        self, events: Array, hazard: Array, s: float
    ) -> tuple[Array, Array, Array, Array]:
        """Return the posterior mean, standard deviation and 95% limits of log w."""

    @abstractmethod
    def draw(self, s: float, shape: tuple[int, ...], rng: np.random.Generator) -> Array: ...

    @abstractmethod
    def compute_log_moment(self, events: Array, hazard: Array, s: float) -> Array:
        """Return F without its derivatives. `events` may be any real power of w."""


class GammaFrailty(Frailty):
    """A gamma frailty with mean 1 and variance `s`."""

    name, method = "gamma", "exact"

    def get_parameter_name(self, group: str) -> str:
        return "frailty_variance"

    @np.errstate(all="ignore")
    def compute_moments(self, events: Array, hazard: Array, s: float) -> FrailtyMoments:
        u, parameter = s * hazard, np.array([s])
        mean, damped = (1 + s * events) / (1 + u), hazard / (1 + u)
        return FrailtyMoments(
            self.compute_log_moment(events, hazard, s),
            mean,
            s * mean / (1 + u),
            differentiate_log_rising(events, parameter, 1)
            - events * damped
            - hazard**2 * differentiate_log1p_ratio(u, 1),
            (events - hazard) / (1 + u) ** 2,
            differentiate_log_rising(events, parameter, 2)
            + events * damped**2
            - hazard**3 * differentiate_log1p_ratio(u, 2),
        )

    @np.errstate(all="ignore")
    def compute_log_moment(self, events: Array, hazard: Array, s: float) -> Array:
        damping = events * np.log1p(s * hazard) + hazard * differentiate_log1p_ratio(s * hazard, 0)
        # A negative power of w has no mean once the variance is large enough.
        return np.where(
            1 + s * events > 0, differentiate_log_rising(events, np.array([s]), 0) - damping, np.inf
        )

    def summarize_log_frailty(
        self, events: Array, hazard: Array, s: float
    ) -> tuple[Array, Array, Array, Array]:
        shape, rate = np.array([events, hazard]) + 1 / max(s, _MIN_VARIANCE)
        lower, upper = np.log(special.gammaincinv(shape, [[0.025], [0.975]]) / rate)
        return special.digamma(shape) - np.log(rate), np.sqrt(special.zeta(2, shape)), lower, upper

    def draw(self, s: float, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        variance = max(s, _MIN_VARIANCE)
        return rng.gamma(1 / variance, variance, shape)


class LogNormalFrailty(Frailty):
    """log w is normal, with mean 0 and standard deviation `s`."""

    name, method = "lognormal", "quadrature"

    def get_parameter_name(self, group: str) -> str:
        return f"sd(Intercept|{group})"

    def compute_moments(self, events: Array, hazard: Array, s: float) -> FrailtyMoments:
        integrals, sums = _integrate_groups(events, hazard, s), np.zeros((5, len(events)))
        for index, points, weights in integrals.posterior():
            u = points[..., 0]
            w = np.exp(s * u)
            score = u * (events[index] - hazard[index] * w)
            second_derivative = score**2 - hazard[index] * u * u * w
            terms = [w, w * w, score, w * (u + score), second_derivative]
            sums[:, index] += [np.einsum("nb,nb->b", term, weights) for term in terms]
        mean, second_moment, mean_score, cross_moment, second_derivative = sums
        derivatives = (
            mean_score,
            cross_moment - mean * mean_score,
            second_derivative - mean_score**2,
        )
        return FrailtyMoments(
            integrals.value, mean, second_moment - mean**2, *derivatives, integrals.error.sum()
        )

    def compute_log_moment(self, events: Array, hazard: Array, s: float) -> Array:
        return _integrate_groups(events, hazard, s).value

    def summarize_log_frailty(
        self, events: Array, hazard: Array, s: float
    ) -> tuple[Array, Array, Array, Array]:
        centre, variance = _integrate_groups(events, hazard, s).compute_moments()
        mean, sd = s * centre[:, 0], s * np.sqrt(variance[:, 0, 0])
        return (
            mean,
            sd,
            mean - compute_critical_value(0.95) * sd,
            mean + compute_critical_value(0.95) * sd,
        )

    def draw(self, s: float, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        return rng.lognormal(0, s, shape)


FRAILTIES = {frailty.name: frailty for frailty in (GammaFrailty(), LogNormalFrailty())}


def _integrate_groups(events: Array, hazard: Array, s: float) -> QuadratureIntegrals:
    return QuadratureIntegrals(_LogNormalIntegrands(events, hazard, s), 1e-9)


class _LogNormalIntegrands(IntegrandBatch):
    """The integrands over standard normal log frailties."""

    dim, is_unimodal = 1, True

    def __init__(self, events: Array, hazard: Array, s: float) -> None:
        self.events, self.hazard, self.s, self.count = events, hazard, s, len(events)

    @np.errstate(over="ignore")
    def log_density(self, w: Array) -> Array:
        u = w[..., 0]
        return (
            self.s * u * self.events - self.hazard * np.exp(self.s * u) - u * u / 2 - HALF_LOG_2PI
        )

    def expand(self, w: Array) -> tuple[Array, Array, Array]:
        expected = self.hazard[:, None] * np.exp(self.s * w)
        gradient = self.s * (self.events[:, None] - expected) - w
        return self.log_density(w), gradient, (1 + self.s**2 * expected)[..., None]

    def take(self, index: Array) -> IntegrandBatch:
        return _LogNormalIntegrands(self.events[index], self.hazard[index], self.s)
