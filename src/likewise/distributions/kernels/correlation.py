"""Correlation functions. A kernel's keyword arguments are its options in `field(...)`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from numbers import Real
from typing import Any

import numpy as np

from likewise.distributions.kernels.matern import (
    MAX_SMOOTHNESS,
    differentiate_smoothness,
    evaluate_matern,
)
from likewise.distributions.kernels.space import Extent, Space, compute_extent
from likewise.distributions.kernels.transforms import Expm1Transform
from likewise.errors import ModelError
from likewise.numerics.arrays import Array
from likewise.numerics.neighbours import build_kd_tree, query_nearest
from likewise.numerics.parameters import Block, Bounded, Positive


class Kernel(ABC):
    """A stationary correlation, with one working coordinate for each of its blocks."""

    blocks: list[Block]
    #: The scales that the data can resolve, for each parameter that is a range.
    extents: Mapping[str, Extent] = {}
    #: Whether the nearest sites are the same for all values of the parameters.
    isotropic = False

    @abstractmethod
    def correlation(self, delta: Array, x: Array) -> tuple[Array, list[Array]]:
        """The correlation at differences (dim, ...), and its derivative in each coordinate."""

    @abstractmethod
    def starts(self) -> list[list[float]]:
        """Working values to try, from short correlation to long."""

    def get_white_noise_limit(self) -> tuple[list[str], float]:
        """Parameters, and a value for all of them, at which distinct sites are uncorrelated."""
        return list(self.extents), 1e-100

    def compute_axis_scales(self, x: Array) -> Array | float:
        """A factor for each axis, after which the nearest points are the most correlated."""
        return 1.0


class Matern(Kernel):
    """The Matern correlation."""

    isotropic = True

    def __init__(self, space: Space, *, smoothness: float | None = None) -> None:
        self.space, self.extent = (
            space,
            compute_extent(space.get_spatial_coordinates(space.points), "place"),
        )
        self.extents = {"range": self.extent}
        self.blocks = [Positive("range", self.extent.middle)]
        if smoothness is None:
            self.blocks.append(Positive("smoothness", 1.0, 0.05, MAX_SMOOTHNESS))
        elif smoothness != np.inf:
            _validate_option("smoothness", smoothness, 0.05, MAX_SMOOTHNESS)
        self.smoothness = smoothness

    def correlation(self, delta: Array, x: Array) -> tuple[Array, list[Array]]:
        # A smoother function of the arc than the exponential is not positive definite.
        distance = self.space.distance(delta, arc=(self.smoothness or 1) <= 0.5)
        distance *= np.exp(-x[0]) / self.extent.middle
        return self.shape(distance, x)

    def shape(self, u: Array, x: Array) -> tuple[Array, list[Array]]:
        smoothness = self.smoothness or float(np.exp(x[1]))
        value, derivative = evaluate_matern(u, smoothness)
        return value, [derivative] if self.smoothness else [
            derivative,
            differentiate_smoothness(u, smoothness),
        ]

    def starts(self) -> list[list[float]]:
        return [[start, 0.0][: len(self.blocks)] for start in self.extent.make_log_ranges(7)]


class PowerExponential(Kernel):
    """exp(-sum gamma_i |d_i|^alpha), for inputs that differ in units and importance."""

    def __init__(self, space: Space, *, alpha: float | None = None) -> None:
        if space.sphere:
            raise ModelError("The power-exponential kernel has no great-circle form.")
        self.alpha = alpha if alpha is None else _validate_option("alpha", alpha, 0.05, 2)
        spans = [
            compute_extent(axis[:, None], repr(name)).diameter
            for name, axis in zip(space.names, space.points.T, strict=True)
        ]
        self.gammas = [
            Expm1Transform(f"gamma[{name}]", span ** -(alpha or 1.9), knee=1e-4)
            for name, span in zip(space.names, spans, strict=True)
        ]
        self.blocks = [*self.gammas, *([] if alpha else [Bounded("alpha", 0.05, 2)])]
        self.spacing = len(space.points) ** (-1 / len(spans))

    def correlation(self, delta: Array, x: Array) -> tuple[Array, list[Array]]:
        gammas, gamma_derivatives = self._compute_gammas(x)
        logs = np.log(np.fmax(np.abs(delta), 1e-150))
        powers = np.exp((self.alpha or x[-1]) * logs) * (delta != 0)
        value = np.exp(-np.tensordot(gammas, powers, 1))
        derivatives = [
            -derivative * power * value
            for derivative, power in zip(gamma_derivatives, powers, strict=True)
        ]
        if not self.alpha:
            derivatives.append(-np.tensordot(gammas, powers * logs, 1) * value)
        return value, derivatives

    def starts(self) -> list[list[float]]:
        count = len(self.gammas)
        gammas = np.geomspace(1 / self.spacing**2, 0.1 / count, 7)
        return [[np.log1p(g / 1e-4)] * count + ([] if self.alpha else [1.9]) for g in gammas]

    def get_white_noise_limit(self) -> tuple[list[str], float]:
        return [block.names[0] for block in self.gammas], 1e100

    def compute_axis_scales(self, x: Array) -> Array:
        gammas = self._compute_gammas(x)[0] + [1e-3 * block.unit for block in self.gammas]
        return gammas ** (1 / (self.alpha or x[-1]))

    def _compute_gammas(self, x: Array) -> Array:
        return np.array([block.power(x[k]) for k, block in enumerate(self.gammas)]).T


class Separable(Kernel):
    """A Matern in space times exp(-|lag| / time_range)."""

    def __init__(self, space: Space, *, smoothness: float | None = 0.5) -> None:
        self.spatial = Matern(space, smoothness=smoothness)
        self.times = compute_extent(space.points[:, -1:], "time")
        self.extents = {**self.spatial.extents, "time_range": self.times}
        self.blocks = [*self.spatial.blocks, Positive("time_range", self.times.middle)]
        self.first = len(self.spatial.blocks)

    def correlation(self, delta: Array, x: Array) -> tuple[Array, list[Array]]:
        value, derivatives = self.spatial.correlation(delta, x)
        decay, derivative = evaluate_matern(np.abs(delta[-1]) / self._get_time_range(x), 0.5)
        return value * decay, [*(each * decay for each in derivatives), value * derivative]

    def starts(self) -> list[list[float]]:
        both = product(self.spatial.starts()[::2], self.times.make_log_ranges(4)[:3])
        return [[*spatial, time] for spatial, time in both]

    def compute_axis_scales(self, x: Array) -> Array:
        """Time counts as the distance over which the correlation falls as far.

        But neighbours must span both places and times, or one of the ranges cannot be estimated.
        """
        points = self.spatial.space.points
        probes = points[:: len(points) // 200 + 1]
        stretch = np.ones(points.shape[1])
        speed = self.spatial.extent.middle * np.exp(x[0]) / self._get_time_range(x)
        stretch[-1] = np.clip(speed, *self._get_speed_limits())
        for _ in range(20):
            moved = (
                points[query_nearest(build_kd_tree(points * stretch), probes * stretch, 16)]
                != probes[:, None]
            )
            elsewhere, other_times = moved[..., :-1].any(axis=-1).mean(), moved[..., -1].mean()
            if (elsewhere < 0.3) == (other_times < 0.3):
                break
            stretch[-1] *= 1.5 if elsewhere < 0.3 else 1 / 1.5
        return stretch

    def _get_speed_limits(self) -> tuple[float, float]:
        spatial_extent, times = self.spatial.extent, self.times
        return spatial_extent.spacing / times.diameter, spatial_extent.diameter / times.spacing

    def _get_time_range(self, x: Array) -> float:
        return self.times.middle * np.exp(x[self.first])


class Gneiting(Separable):
    """Matern(d / psi^(interaction / 2)) / psi^k, with psi = 1 + |lag / time_range|^time_power.

    k is half the number of spatial dimensions, or 1 if that is more. No interaction is separable.
    """

    def __init__(self, space: Space, *, smoothness: float | None = 0.5) -> None:
        super().__init__(space, smoothness=smoothness)
        self.blocks += [Bounded("time_power", 0.05, 2), Bounded("interaction", 0, 1)]
        self.order = max(1, (space.points.shape[1] - 1) / 2)

    def correlation(self, delta: Array, x: Array) -> tuple[Array, list[Array]]:
        power, interaction = x[-2:]
        logs = np.log(np.fmax(np.abs(delta[-1]) / self._get_time_range(x), 1e-150))
        growth = np.exp(power * logs) * (delta[-1] != 0)
        log_psi = np.log1p(growth)
        u = self.spatial.space.distance(delta, arc=False) / self.spatial.extent.middle
        value, spatial = self.spatial.shape(u * np.exp(-x[0] - interaction / 2 * log_psi), x)
        decay = np.exp(-self.order * log_psi)
        value, spatial = value * decay, [each * decay for each in spatial]
        by_growth = (interaction / 2 * spatial[0] - self.order * value) * growth / (1 + growth)
        return value, [*spatial, -power * by_growth, logs * by_growth, log_psi / 2 * spatial[0]]

    def starts(self) -> list[list[float]]:
        return [[*start, 1.0, 0.5] for start in super().starts()]


def _make_fixed_matern(smoothness: float, space: Space) -> Kernel:
    return Matern(space, smoothness=smoothness)


KERNELS: Mapping[str, Callable[..., Kernel]] = {
    "exponential": partial(_make_fixed_matern, 0.5),
    "matern": Matern,
    "squared-exponential": partial(_make_fixed_matern, np.inf),
    "power-exponential": PowerExponential,
    "separable": Separable,
    "gneiting": Gneiting,
}
#: The kernels whose last coordinate is time.
SPACE_TIME_KERNELS = ("separable", "gneiting")


def _validate_option(name: str, value: Any, lower: float, upper: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not lower <= float(value) <= upper:
        raise ModelError(f"{name} must be a number from {lower:g} to {upper:g}, not {value!r}.")
    return float(value)
