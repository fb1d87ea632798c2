"""Distributions of counts."""

from functools import cached_property

import numpy as np
from scipy.special import betainc, betaincc, expit, gammaincc, gammaln

from likewise.distributions.families.base import AuxiliaryParameter, Distribution
from likewise.distributions.families.responses import Response
from likewise.distributions.families.special import (
    differentiate_log1p_ratio,
    differentiate_log_rising,
    softplus,
)
from likewise.numerics.arrays import Array


class Binomial(Distribution):
    """Successes out of `trials`. Its mean is the probability of one success."""

    links = ("logit", "probit", "cloglog", "cauchit", "log", "identity")
    scale = "logit"
    discrete = True

    @classmethod
    def prepare(cls, response: Response) -> dict[str, Array]:
        y, n = response.y, response.trials
        assert n is not None
        constant = gammaln(n + 1) - gammaln(y + 1) - gammaln(n - y + 1)
        return {"y": y, "trials": n, "constant": constant}

    @classmethod
    def compute_initial_mean(cls, response: Response) -> Array:
        # For single trials this start is close to a Newton step from a probability of a half.
        return (response.y + 0.15) / ((1 if response.trials is None else response.trials) + 0.3)

    @cached_property
    def p(self) -> Array:
        return expit(self.t)

    def d_(self) -> Array:
        return self.data["y"] * self.t - self.data["trials"] * softplus(self.t)

    def d_e(self) -> Array:
        return self.data["y"] - self.data["trials"] * self.p

    def d_ee(self) -> Array:
        return self.data["trials"] * (self.p * (self.p - 1))

    def d_eee(self) -> Array:
        return self["ee"] * (1 - 2 * self.p)

    def mean(self) -> Array:
        return self.p

    def cdf(self, y: Array) -> Array:
        left = self.data.get("trials", 1) - y
        return np.where(left > 0, betaincc(y + 1, np.maximum(left, 1), self.p), 1.0)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return rng.binomial(self.data["trials"].astype(np.int64), self.p, shape).astype(float)


class Bernoulli(Binomial):
    """One trial a row, where one exponential and one logarithm give everything."""

    @classmethod
    def prepare(cls, response: Response) -> dict[str, Array]:
        return {"y": response.y, "against": 1 - 2 * response.y, "constant": np.zeros(())}

    @cached_property
    def outcome_probability(self) -> Array:
        """The probability of the outcome that was seen."""
        odds = self.data["against"] * self.t
        np.exp(odds, out=odds)
        odds += 1
        return np.reciprocal(odds, out=odds)

    @cached_property
    def shortfall(self) -> Array:
        return self.outcome_probability - 1

    def d_(self) -> Array:
        return np.log(self.outcome_probability)

    def d_e(self) -> Array:
        return self.data["against"] * self.shortfall

    def d_ee(self) -> Array:
        return self.outcome_probability * self.shortfall

    def d_eee(self) -> Array:
        return self["ee"] * self.data["against"] * (self.outcome_probability + self.shortfall)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return (rng.random(shape) < self.p).astype(float)


class Poisson(Distribution):
    """Counts whose variance is their mean."""

    links = ("log", "identity", "sqrt")
    scale = "log"
    discrete = True

    @classmethod
    def prepare(cls, response: Response) -> dict[str, Array]:
        return {"y": response.y, "constant": -gammaln(response.y + 1)}

    @classmethod
    def compute_initial_mean(cls, response: Response) -> Array:
        return response.y + 0.5

    @cached_property
    def mu(self) -> Array:
        return np.exp(self.t)

    def d_(self) -> Array:
        return self.data["y"] * self.t - self.mu

    def d_e(self) -> Array:
        return self.data["y"] - self.mu

    def d_ee(self) -> Array:
        return -self.mu

    def d_eee(self) -> Array:
        return self["ee"]

    def mean(self) -> Array:
        return self.mu

    def cdf(self, y: Array) -> Array:
        return gammaincc(y + 1, self.mu)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return _draw_poisson(rng, self.mu, shape)


class NegativeBinomial(Poisson):
    """Variance mu + mu^2 / theta. The predictor "s" is 1 / theta, so that 0 is the Poisson."""

    parameters = (AuxiliaryParameter("s", "theta", power=-1),)

    @classmethod
    def estimate_initial_parameters(cls, response: Response, mean: Array) -> dict[str, float]:
        excess = np.sum((response.y - mean) ** 2 - mean) / np.sum(mean * mean)
        return {"s": float(np.clip(excess, 0.05, 2))}

    @cached_property
    def u(self) -> Array:
        return self.extras["s"] * self.mu

    @cached_property
    def r(self) -> Array:
        return 1 / (1 + self.u)

    @cached_property
    def damped(self) -> Array:
        return self.mu * self.r

    def compute_log_rising(self, order: int) -> Array:
        y, s = self.data["y"], self.extras["s"]
        if np.size(s) == 1 and y.size and (top := y.max()) < y.size:
            return differentiate_log_rising(np.arange(top + 1), np.ravel(s), order)[
                y.astype(np.intp)
            ]
        return differentiate_log_rising(y, s, order)

    def d_(self) -> Array:
        kernel = self.data["y"] * (self.t - np.log1p(self.u)) - self.mu * differentiate_log1p_ratio(
            self.u, 0
        )
        return self.compute_log_rising(0) + kernel

    def d_e(self) -> Array:
        return self.data["y"] * self.r - self.damped

    def d_ee(self) -> Array:
        return -(1 + self.extras["s"] * self.data["y"]) * self.damped * self.r

    def d_eee(self) -> Array:
        return self["ee"] * (2 * self.r - 1)

    def d_s(self) -> Array:
        return (
            self.compute_log_rising(1)
            - self.data["y"] * self.damped
            - self.mu**2 * differentiate_log1p_ratio(self.u, 1)
        )

    def d_es(self) -> Array:
        return -self["e"] * self.damped

    def d_ees(self) -> Array:
        return -self.damped * (self.data["y"] * self.r + 2 * self["ee"])

    def d_ss(self) -> Array:
        kernel = self.data["y"] * self.damped**2 - self.mu**2 * self.mu * differentiate_log1p_ratio(
            self.u, 2
        )
        return self.compute_log_rising(2) + kernel

    def cdf(self, y: Array) -> Array:
        s = self.extras["s"]
        theta = 1 / np.maximum(s, 1e-12)
        return np.where(s > 1e-12, 1 - betainc(y + 1, theta, self.u * self.r), super().cdf(y))

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        s = np.maximum(self.extras["s"], 1e-12)
        return _draw_poisson(rng, self.mu * rng.gamma(1 / s, s, shape), shape)


def _draw_poisson(rng: np.random.Generator, mean: Array, shape: tuple[int, ...]) -> Array:
    # NumPy refuses means that overflow its integers.
    return rng.poisson(np.minimum(mean, 1e18), shape).astype(float)
