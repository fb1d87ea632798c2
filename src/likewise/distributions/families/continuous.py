"""Distributions of measurements."""

from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy import special

from likewise.distributions.families.base import AuxiliaryParameter, Distribution
from likewise.distributions.families.responses import Response
from likewise.distributions.families.special import (
    HALF_LOG_2PI,
    differentiate_log1p_ratio,
    differentiate_log_rising,
    differentiate_stirling_error,
)
from likewise.numerics.arrays import Array

_SIGMA = AuxiliaryParameter("s", "sigma", precision=-0.5)


class Gaussian(Distribution):
    """The predictor "s" is log sigma."""

    links = ("identity", "log", "inverse")
    scale = "identity"
    parameters: ClassVar[tuple[AuxiliaryParameter, ...]] = (_SIGMA,)

    @classmethod
    def prepare(cls, response: Response) -> dict[str, Array]:
        return {"y": response.y, "constant": np.array(-HALF_LOG_2PI)}

    @classmethod
    def estimate_initial_parameters(cls, response: Response, mean: Array) -> dict[str, float]:
        return {"s": float(np.log(np.mean((response.y - mean) ** 2)) / 2)}

    @cached_property
    def precision(self) -> Array:
        """1 / sigma."""
        return np.exp(-self.extras["s"])

    @cached_property
    def z(self) -> Array:
        return (self.data["y"] - self.t) * self.precision

    @cached_property
    def q(self) -> Array:
        return self.z * self.z

    def _broadcast(self, value: Array | float) -> Array:
        return np.broadcast_to(value, self.z.shape)

    def d_(self) -> Array:
        return -0.5 * self.q - self.extras["s"]

    def d_e(self) -> Array:
        return self.z * self.precision

    def d_ee(self) -> Array:
        return self._broadcast(-(self.precision**2))

    def d_eee(self) -> Array:
        return self._broadcast(0.0)

    def d_s(self) -> Array:
        return self.q - 1

    def d_es(self) -> Array:
        return -2 * self["e"]

    def d_ees(self) -> Array:
        return self._broadcast(2 * self.precision**2)

    def d_ss(self) -> Array:
        return -2 * self.q

    def mean(self) -> Array:
        return self.t

    def cdf(self, y: Array) -> Array:
        return special.ndtr((y - self.t) * self.precision)

    def quantile(self, p: Array) -> Array:
        return self.t + special.ndtri(p) / self.precision

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return self.t + rng.standard_normal(shape) / self.precision


class StudentT(Gaussian):
    """The predictor "n" is 1 / df, so that 0 is the Gaussian. `mean` gives the centre."""

    parameters = (_SIGMA, AuxiliaryParameter("n", "df", power=-1))

    @classmethod
    def estimate_initial_parameters(cls, response: Response, mean: Array) -> dict[str, float]:
        distance = np.abs(response.y - mean)
        return {"s": float(np.log(1.3 * np.median(distance) or distance.mean())), "n": 0.2}

    @cached_property
    def u(self) -> Array:
        return self.extras["n"] * self.q

    @cached_property
    def r(self) -> Array:
        return 1 / (1 + self.u)

    @cached_property
    def weight(self) -> Array:
        return (1 + self.extras["n"]) * self.r

    def d_(self) -> Array:
        n = self.extras["n"]
        kernel = (1 + n) / 2 * self.q * differentiate_log1p_ratio(self.u, 0)
        return differentiate_log_rising(0.5, 2 * n, 0) - self.extras["s"] - kernel

    def d_e(self) -> Array:
        return self.weight * self.z * self.precision

    def d_ee(self) -> Array:
        return self.weight * (1 - 2 * self.r) * self.precision**2

    def d_eee(self) -> Array:
        return 2 * self.extras["n"] * self["e"] * self.r * (1 - 4 * self.r) * self.precision**2

    def d_s(self) -> Array:
        return self.weight * self.q - 1

    def d_es(self) -> Array:
        return -2 * self.r * self["e"]

    def d_ees(self) -> Array:
        return self["eee"] * self.z / self.precision - 2 * self["ee"]

    def d_ss(self) -> Array:
        return -2 * self.r * self.weight * self.q

    def d_n(self) -> Array:
        n, q = self.extras["n"], self.q
        kernel = (
            q
            * (
                differentiate_log1p_ratio(self.u, 0)
                + (1 + n) * q * differentiate_log1p_ratio(self.u, 1)
            )
            / 2
        )
        return 2 * differentiate_log_rising(0.5, 2 * n, 1) - kernel

    def d_nn(self) -> Array:
        n, q = self.extras["n"], self.q
        kernel = (
            q
            * q
            * (
                differentiate_log1p_ratio(self.u, 1)
                + (1 + n) / 2 * q * differentiate_log1p_ratio(self.u, 2)
            )
        )
        return 4 * differentiate_log_rising(0.5, 2 * n, 2) - kernel

    def d_en(self) -> Array:
        return self.z * (1 - self.q) * self.r**2 * self.precision

    def d_een(self) -> Array:
        slope = 3 * self.q - 1 - 4 * self.u * (self.q - 1) * self.r
        return slope * (self.r * self.precision) ** 2

    def d_ns(self) -> Array:
        return self.q * (1 - self.q) * self.r**2

    @property
    def df(self) -> Array:
        return 1 / np.maximum(self.extras["n"], 1e-14)

    def cdf(self, y: Array) -> Array:
        return special.stdtr(self.df, (y - self.t) * self.precision)

    def quantile(self, p: Array) -> Array:
        return self.t + special.stdtrit(self.df, p) / self.precision

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return self.t + rng.standard_t(self.df, shape) / self.precision


class Gamma(Distribution):
    """Variance mu^2 / shape. The predictor "s" is log shape."""

    links = ("log", "inverse", "identity")
    scale = "log"
    parameters = (AuxiliaryParameter("s", "shape", precision=1),)

    @classmethod
    def prepare(cls, response: Response) -> dict[str, Array]:
        log_y = np.log(response.y)
        return {"y": response.y, "log_y": log_y, "constant": -log_y - HALF_LOG_2PI}

    @classmethod
    def estimate_initial_parameters(cls, response: Response, mean: Array) -> dict[str, float]:
        log_variance = np.var(np.log(response.y / mean))
        return {"s": float(np.log((1 + np.sqrt(1 + 2 * log_variance)) / (2 * log_variance)))}

    @cached_property
    def shape(self) -> Array:
        return np.exp(self.extras["s"])

    @cached_property
    def log_residual(self) -> Array:
        return self.data["log_y"] - self.t

    @cached_property
    def kernel(self) -> Array:
        return self.shape * self.log_residual - self["e"]

    def d_(self) -> Array:
        return self.kernel + (
            self.extras["s"] / 2 - differentiate_stirling_error(1 / self.shape, 0)
        )

    def d_e(self) -> Array:
        return self.shape * np.expm1(self.log_residual)

    def d_ee(self) -> Array:
        return -self["eee"]

    def d_eee(self) -> Array:
        return self["e"] + self.shape

    def d_s(self) -> Array:
        return self.kernel + (0.5 + differentiate_stirling_error(1 / self.shape, 1) / self.shape)

    def d_es(self) -> Array:
        return self["e"]

    def d_ees(self) -> Array:
        return self["ee"]

    def d_ss(self) -> Array:
        v = 1 / self.shape
        return self.kernel - v * (
            differentiate_stirling_error(v, 1) + v * differentiate_stirling_error(v, 2)
        )

    def mean(self) -> Array:
        return np.exp(self.t)

    def cdf(self, y: Array) -> Array:
        return special.gammainc(self.shape, self.shape * np.maximum(y, 0) / self.mean())

    def quantile(self, p: Array) -> Array:
        return special.gammaincinv(self.shape, p) * self.mean() / self.shape

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return np.maximum(rng.gamma(self.shape, self.mean() / self.shape, shape), 1e-300)


class Beta(Distribution):
    """Variance mu (1 - mu) / (1 + phi). The predictor "s" is log phi."""

    links = ("logit", "probit", "cloglog", "cauchit")
    scale = "identity"
    parameters = (AuxiliaryParameter("s", "phi", precision=1),)

    @classmethod
    def prepare(cls, response: Response) -> dict[str, Array]:
        low, high = np.log(response.y), np.log1p(-response.y)
        return {"y": response.y, "low": low, "high": high, "constant": -low - high}

    @classmethod
    def compute_initial_mean(cls, response: Response) -> Array:
        return np.clip(response.y, response.y.mean() / 20, 1 - (1 - response.y.mean()) / 20)

    @classmethod
    def estimate_initial_parameters(cls, response: Response, mean: Array) -> dict[str, float]:
        ratio = np.mean(mean * (1 - mean)) / np.mean((response.y - mean) ** 2)
        return {"s": float(np.log(max(ratio - 1, 0.5)))}

    @cached_property
    def phi(self) -> Array:
        return np.exp(self.extras["s"])

    @cached_property
    def shapes(self) -> tuple[Array, Array]:
        mean = np.clip(self.t, 1e-100, 1 - 1e-16)
        return mean * self.phi, (1 - mean) * self.phi

    @cached_property
    def first(self) -> tuple[Array, Array]:
        a, b = self.shapes
        return self.data["low"] - special.digamma(a), self.data["high"] - special.digamma(b)

    @cached_property
    def second(self) -> list[Array]:
        return [-special.zeta(2, shape) for shape in self.shapes]

    @cached_property
    def third(self) -> list[Array]:
        return [2 * special.zeta(3, shape) for shape in self.shapes]

    def d_(self) -> Array:
        a, b = self.shapes
        normaliser = special.gammaln(self.phi) - special.gammaln(a) - special.gammaln(b)
        return normaliser + a * self.data["low"] + b * self.data["high"]

    def d_e(self) -> Array:
        return self.phi * (self.first[0] - self.first[1])

    def d_ee(self) -> Array:
        return self.phi**2 * (self.second[0] + self.second[1])

    def d_eee(self) -> Array:
        return self.phi**3 * (self.third[0] - self.third[1])

    def d_s(self) -> Array:
        a, b = self.shapes
        return self.phi * special.digamma(self.phi) + a * self.first[0] + b * self.first[1]

    def d_es(self) -> Array:
        a, b = self.shapes
        return self["e"] + self.phi * (a * self.second[0] - b * self.second[1])

    def d_ees(self) -> Array:
        a, b = self.shapes
        return 2 * self["ee"] + self.phi**2 * (a * self.third[0] + b * self.third[1])

    def d_ss(self) -> Array:
        a, b = self.shapes
        normaliser_term = self.phi**2 * special.zeta(2, self.phi)
        return self["s"] + normaliser_term + a * a * self.second[0] + b * b * self.second[1]

    def mean(self) -> Array:
        return self.t

    def cdf(self, y: Array) -> Array:
        return special.betainc(*self.shapes, np.clip(y, 0, 1))

    def quantile(self, p: Array) -> Array:
        return special.betaincinv(*self.shapes, p)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return np.clip(rng.beta(*self.shapes, shape), 1e-300, 1 - 1e-16)
