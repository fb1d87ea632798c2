"""Survival times, right-censored and with delayed entry."""

from functools import cached_property

import numpy as np
from scipy.special import gammaln

from likewise.distributions.families.base import AuxiliaryParameter, Distribution
from likewise.distributions.families.responses import Response
from likewise.numerics.arrays import Array


class RelativeHazard(Distribution):
    """Cox's family. With no baseline hazard a row has no density of its own."""

    links = ("log",)
    scale = "log"

    @classmethod
    def prepare(cls, response: Response) -> dict[str, Array]:
        return {"y": response.y, "constant": np.zeros(())}


class Weibull(Distribution):
    """Hazard shape * time^(shape - 1) * exp(t). It is log-concave with the shape itself as "s".

    The distribution function and draws are conditional on surviving to entry.
    """

    links = ("log",)
    scale = "log"
    parameters = (AuxiliaryParameter("s", "shape", power=1),)

    @classmethod
    def prepare(cls, response: Response) -> dict[str, Array]:
        log_y = np.log(response.y)
        event = np.ones(response.y.shape[-1]) if response.event is None else response.event
        data = {"y": response.y, "log_y": log_y, "event": event, "constant": -event * log_y}
        if response.entry is not None:
            late = response.entry > 0
            data |= {"late": late, "log_entry": np.log(np.where(late, response.entry, 1))}
        return data

    @classmethod
    def estimate_initial_parameters(cls, response: Response, mean: Array) -> dict[str, float]:
        return {"s": float(np.pi / np.sqrt(6) / np.std(np.log(response.y / mean)))}

    def log_hazard(self, log_time: Array) -> Array:
        """The log of the cumulative hazard."""
        return self.t + self.extras["s"] * log_time

    def log_time(self, log_hazard: Array | float) -> Array:
        return (log_hazard - self.t) / self.extras["s"]

    def factor(self, log_time: Array) -> Array:
        """What differentiating in "s" brings down, up to its sign."""
        return log_time

    @cached_property
    def exit_hazard(self) -> Array:
        return np.exp(self.log_hazard(self.data["log_y"]))

    @cached_property
    def entry_hazard(self) -> Array:
        if "late" not in self.data:
            return np.zeros(())
        return np.where(self.data["late"], np.exp(self.log_hazard(self.data["log_entry"])), 0.0)

    def compute_exposure(self, power: int) -> Array:
        """The cumulative hazard times a power of `factor`, at exit less at entry."""
        total = self.exit_hazard * self.factor(self.data["log_y"]) ** power
        if "late" in self.data:
            total = total - self.entry_hazard * self.factor(self.data["log_entry"]) ** power
        return total

    def d_(self) -> Array:
        rate = self.log_hazard(self.data["log_y"]) + np.log(self.extras["s"])
        return self.data["event"] * rate + self["ee"]

    def d_e(self) -> Array:
        return self.data["event"] + self["ee"]

    def d_ee(self) -> Array:
        return self.entry_hazard - self.exit_hazard

    def d_eee(self) -> Array:
        return self["ee"]

    def d_s(self) -> Array:
        return self.data["event"] * (1 / self.extras["s"] + self.data["log_y"]) + self["es"]

    def d_es(self) -> Array:
        return -self.compute_exposure(1)

    def d_ees(self) -> Array:
        return self["es"]

    def d_ss(self) -> Array:
        return -self.data["event"] / self.extras["s"] ** 2 - self.compute_exposure(2)

    def mean(self) -> Array:
        log_scale = self.log_time(0.0)
        return np.exp(log_scale + gammaln(1 + self.log_time(1.0) - log_scale))

    def cdf(self, y: Array) -> Array:
        return -np.expm1(self.entry_hazard - np.exp(self.log_hazard(np.log(np.maximum(y, 1e-300)))))

    def quantile(self, p: Array) -> Array:
        return np.exp(self.log_time(np.log(self.entry_hazard - np.log1p(-p))))


class AcceleratedWeibull(Weibull):
    """log(time) = t + sigma * error. The predictor "s" is log sigma."""

    parameters = (AuxiliaryParameter("s", "sigma"),)

    @classmethod
    def estimate_initial_parameters(cls, response: Response, mean: Array) -> dict[str, float]:
        return {"s": -float(np.log(super().estimate_initial_parameters(response, mean)["s"]))}

    @cached_property
    def shape(self) -> Array:
        return np.exp(-self.extras["s"])

    @cached_property
    def accrued(self) -> Array:
        return self.exit_hazard - self.entry_hazard

    def log_hazard(self, log_time: Array) -> Array:
        return (log_time - self.t) * self.shape

    def log_time(self, log_hazard: Array | float) -> Array:
        return self.t + log_hazard / self.shape

    def factor(self, log_time: Array) -> Array:
        return self.log_hazard(log_time)

    @cached_property
    def z(self) -> Array:
        return self.log_hazard(self.data["log_y"])

    def d_(self) -> Array:
        return self.data["event"] * (self.z - self.extras["s"]) - self.accrued

    def d_e(self) -> Array:
        return (self.accrued - self.data["event"]) * self.shape

    def d_ee(self) -> Array:
        return -self.accrued * self.shape**2

    def d_eee(self) -> Array:
        return self.accrued * self.shape**3

    def d_s(self) -> Array:
        return self.compute_exposure(1) - self.data["event"] * (self.z + 1)

    def d_es(self) -> Array:
        return -self["e"] - self.compute_exposure(1) * self.shape

    def d_ees(self) -> Array:
        return (2 * self.accrued + self.compute_exposure(1)) * self.shape**2

    def d_ss(self) -> Array:
        return self.data["event"] * self.z - self.compute_exposure(1) - self.compute_exposure(2)
