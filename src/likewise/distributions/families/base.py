"""What every response distribution provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from likewise.distributions.derivatives import Partials
from likewise.distributions.families.responses import Response
from likewise.distributions.links import TaylorSeries
from likewise.numerics.arrays import Array

Arrays = Mapping[str, Array]

#: The curvature of the penalty that keeps a mean inside its range.
_PENALTY_CURVATURE = 1e8


@dataclass(frozen=True)
class AuxiliaryParameter:
    """A parameter besides the mean, with the key that names its predictor in derivatives."""

    predictor_name: str
    name: str
    #: The parameter is this power of its predictor or, with None, its exponential.
    power: float | None = None
    #: The power of a precision weight that multiplies the parameter, if such weights apply.
    precision: float | None = None


class Distribution(Partials):
    """The distribution of each row at given predictors, and the derivatives of its log density.

    All arrays broadcast together. The derivatives leave out `constant`, a term in the data alone.
    """

    #: The links that apply, the default first, and the scale that `t` is on.
    links: ClassVar[tuple[str, ...]]
    scale: ClassVar[str]
    parameters: ClassVar[tuple[AuxiliaryParameter, ...]] = ()
    discrete = False

    def __init__(self, data: Arrays, t: Array, extras: Arrays) -> None:
        self.data, self.t, self.extras = data, t, extras

    @classmethod
    def prepare(cls, response: Response) -> dict[str, Array]:
        """The arrays that depend on the data alone, among them `y` and `constant`."""
        raise NotImplementedError

    @classmethod
    def compute_initial_mean(cls, response: Response) -> Array:
        """Return each observation, clipped to the range of the mean."""
        return response.y

    @classmethod
    def estimate_initial_parameters(cls, response: Response, mean: Array) -> dict[str, float]:
        """Return starting values of the other predictors, given approximate fitted means."""
        return {}

    def mean(self) -> Array:
        raise NotImplementedError

    def cdf(self, y: Array) -> Array:
        raise NotImplementedError

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return self.quantile(rng.random(shape))

    def quantile(self, p: Array) -> Array:
        """Return the smallest value whose distribution function reaches `p`. The default is for
        counts.
        """
        return compute_count_quantile(self.cdf, p)

    def compute_left_cdf(self, y: Array) -> Array:
        """P(Y < y)."""
        if not self.discrete:
            return self.cdf(y)
        return np.where(y > 0, self.cdf(np.maximum(y - 1, 0)), 0.0)


class WrappedDistribution(Distribution):
    """The same distribution as another, with other derivatives."""

    def __init__(self, inner: Distribution) -> None:
        super().__init__(inner.data, inner.t, inner.extras)
        self.inner, self.discrete = inner, inner.discrete

    def mean(self) -> Array:
        return self.inner.mean()

    def cdf(self, y: Array) -> Array:
        return self.inner.cdf(y)

    def compute_left_cdf(self, y: Array) -> Array:
        return self.inner.compute_left_cdf(y)

    def quantile(self, p: Array) -> Array:
        return self.inner.quantile(p)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return self.inner.draw(rng, shape)


class Reparametrised(WrappedDistribution):
    """Derivatives after one predictor has been written as a function of another."""

    def __init__(self, inner: Distribution, predictor_name: str, series: TaylorSeries) -> None:
        super().__init__(inner)
        self.predictor_name, self.series = predictor_name, series

    def derivative(self, key: str) -> Array:
        order, rest = key.count(self.predictor_name), key.replace(self.predictor_name, "")
        if order == 0:
            return self.inner[key]
        first, second = self.series[1:3]
        total = self.inner[rest + self.predictor_name] * self.series[order]
        if order == 2:
            total = total + self.inner[key] * first * first
        elif order == 3:
            total = total + first * (3 * self.inner[key[:2]] * second + self.inner[key] * first**2)
        return total


class PenalisedDomain(WrappedDistribution):
    """A log density extended past the bounds of the linear predictor by a quadratic penalty.

    The maximum can lie on a bound, where an infinite barrier would stall Newton's method. `inner`
    is evaluated just inside the bounds, `gap` away from the linear predictor, which is `excess`
    beyond them.
    """

    def __init__(self, inner: Distribution, gap: Array, excess: Array) -> None:
        super().__init__(inner)
        self.gap, self.excess = gap, excess

    def derivative(self, key: str) -> Array:
        penalty_gradient = _PENALTY_CURVATURE * self.excess
        match key:
            case "":
                return (
                    self.inner[""] + self.inner["e"] * self.gap - penalty_gradient * self.excess / 2
                )
            case "e":
                return self.inner["e"] - penalty_gradient
            case "ee":
                return self.inner["ee"] * (self.gap == 0) - _PENALTY_CURVATURE * (self.excess != 0)
        return self.inner[key]


class Weighted(WrappedDistribution):
    """With each row's log density multiplied by a weight."""

    def __init__(self, inner: Distribution, weights: Array) -> None:
        super().__init__(inner)
        self.weights = weights

    def derivative(self, key: str) -> Array:
        return self.weights * self.inner[key]


def compute_count_quantile(cdf: Callable[[Array], Array], p: Array) -> Array:
    """Invert a distribution function on 0, 1, 2, ... by doubling and then bisection."""
    reached = cdf(np.zeros(1)) - p
    low, high = np.full(reached.shape, -1.0), np.zeros(reached.shape)
    while (is_below := (cdf(high) < p) & (high < 2.0**52)).any():
        low, high = np.where(is_below, high, low), np.where(is_below, 2 * high + 1, high)
    while (high - low > 1).any():
        middle = np.ceil((low + high) / 2)
        is_below = cdf(middle) < p
        low = np.where(is_below, np.minimum(middle, high - 1), low)
        high = np.where(is_below, high, middle)
    return np.where(np.isnan(reached), np.nan, high)


def unwrap_distribution(distribution: Distribution) -> Distribution:
    """Return the distribution without the wrappers that change its derivatives."""
    while isinstance(distribution, WrappedDistribution):
        distribution = distribution.inner
    return distribution
