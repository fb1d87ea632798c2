"""Link functions. A family is written on one scale, and any link is carried to that scale."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_ndtr, logit, ndtri

from likewise.distributions.derivatives import LOG_DERIVATIVES, apply_chain_rule
from likewise.distributions.families.special import HALF_LOG_2PI, softplus
from likewise.numerics.arrays import Array

#: A function's value and its first three derivatives.
TaylorSeries = Sequence[Any]


class Link(ABC):
    """Takes a mean to the linear predictor when called."""

    #: Whether the linear predictor carries the units of the response.
    has_units = False

    @abstractmethod
    def __call__(self, mean: Array) -> Array: ...

    @abstractmethod
    def inverse(self, eta: Array) -> TaylorSeries:
        """The mean as a function of the linear predictor."""

    def compute_mean_on_scale(self, scale: str, eta: Array) -> TaylorSeries:
        """The mean on the identity, log or logit scale."""
        mean = self.inverse(eta)
        if scale == "identity":
            return mean
        series = _take_series_log(mean)
        if scale == "log":
            return series
        complement = _take_series_log([1 - mean[0], *(-derivative for derivative in mean[1:])])
        return [a - b for a, b in zip(series, complement, strict=True)]


class Log(Link):
    """For a positive mean."""

    def __call__(self, mean: Array) -> Array:
        return np.log(mean)

    def inverse(self, eta: Array) -> TaylorSeries:
        return [np.exp(eta)] * 4


@dataclass(frozen=True)
class PowerLink(Link):
    """The mean is `eta ** power`."""

    power: int
    has_units = True

    def __call__(self, mean: Array) -> Array:
        return mean ** (1 / self.power)

    def inverse(self, eta: Array) -> TaylorSeries:
        if self.power == 1:
            return eta, 1.0, 0.0, 0.0
        if self.power == 2:
            return np.where(eta < 0, np.nan, eta * eta), 2 * eta, 2.0, 0.0
        mean = 1 / eta
        return mean, -(mean**2), 2 * mean**3, -6 * mean**4


@dataclass(frozen=True)
class CdfLink(Link):
    """A link whose inverse is a distribution function F, in logs for precision in the tails."""

    quantile: Callable[[Array], Array]
    log_cdf: Callable[[Array], Array]
    log_survival: Callable[[Array], Array]
    #: The log of the density and its first two derivatives.
    log_density: Callable[[Array], TaylorSeries]

    def __call__(self, mean: Array) -> Array:
        return self.quantile(mean)

    def compute_cdf_derivatives(self, eta: Array, log_divisor: Array | float = 0.0) -> list[Array]:
        """The first three derivatives of F, each divided by `exp(log_divisor)`."""
        value, first, second = self.log_density(eta)
        ratio = np.exp(value - log_divisor)
        return [ratio, ratio * first, ratio * (first * first + second)]

    def inverse(self, eta: Array) -> TaylorSeries:
        return [np.exp(self.log_cdf(eta)), *self.compute_cdf_derivatives(eta)]

    def compute_mean_on_scale(self, scale: str, eta: Array) -> TaylorSeries:
        if scale != "logit":
            return super().compute_mean_on_scale(scale, eta)
        below, above = self.log_cdf(eta), self.log_survival(eta)
        cdf_derivatives = _compute_log_derivatives(self.compute_cdf_derivatives(eta, below))
        survival_derivatives = _compute_log_derivatives(
            [-derivative for derivative in self.compute_cdf_derivatives(eta, above)]
        )
        return [
            below - above,
            *(a - b for a, b in zip(cdf_derivatives, survival_derivatives, strict=True)),
        ]


def _take_series_log(series: TaylorSeries) -> TaylorSeries:
    return [
        np.log(series[0]),
        *_compute_log_derivatives([derivative / series[0] for derivative in series[1:]]),
    ]


def _compute_log_derivatives(ratios: Sequence[Array]) -> list[Array]:
    return [
        apply_chain_rule(LOG_DERIVATIVES, lambda key: ratios[len(key) - 1], "e" * k)
        for k in (1, 2, 3)
    ]


def _differentiate_logistic(eta: Array) -> TaylorSeries:
    half = np.tanh(eta / 2)
    return eta - 2 * softplus(eta), -half, (half * half - 1) / 2


def _compute_gumbel_hazard(eta: Array) -> Array:
    # Past these limits a probability is 0 or 1 to rounding, and its slopes would be 0 * inf.
    return np.exp(np.clip(eta, -700, 30))


def _gumbel_log_cdf(eta: Array) -> Array:
    hazard = _compute_gumbel_hazard(eta)
    return np.where(hazard < 1, np.log(-np.expm1(-hazard)), np.log1p(-np.exp(-hazard)))


def _differentiate_gumbel(eta: Array) -> TaylorSeries:
    hazard = _compute_gumbel_hazard(eta)
    return np.log(hazard) - hazard, 1 - hazard, -hazard


def _differentiate_cauchy(eta: Array) -> TaylorSeries:
    r = 1 / (1 + eta * eta)
    return np.log(r / np.pi), -2 * eta * r, 2 * r * (1 - 2 * r)


CDF_LINKS = {
    "logit": CdfLink(
        logit, lambda t: -softplus(-t), lambda t: -softplus(t), _differentiate_logistic
    ),
    "probit": CdfLink(
        ndtri, log_ndtr, lambda t: log_ndtr(-t), lambda t: (-t * t / 2 - HALF_LOG_2PI, -t, -1.0)
    ),
    "cloglog": CdfLink(
        lambda p: np.log(-np.log1p(-p)),
        _gumbel_log_cdf,
        lambda t: -_compute_gumbel_hazard(t),
        _differentiate_gumbel,
    ),
    "cauchit": CdfLink(
        lambda p: np.tan(np.pi * (p - 0.5)),
        lambda t: np.log(np.arctan2(1, -t) / np.pi),
        lambda t: np.log(np.arctan2(1, t) / np.pi),
        _differentiate_cauchy,
    ),
}
LINKS: dict[str, Link] = {
    **CDF_LINKS,
    "log": Log(),
    "identity": PowerLink(1),
    "sqrt": PowerLink(2),
    "inverse": PowerLink(-1),
}
