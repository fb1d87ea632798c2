"""Zero-inflated and hurdle distributions. The predictor "z" is the logit of P(zero)."""

from functools import cached_property

import numpy as np
from scipy.special import expit

from likewise.distributions.derivatives import apply_chain_rule
from likewise.distributions.families.base import Distribution
from likewise.distributions.families.special import softplus
from likewise.numerics.arrays import Array

_ZERO = np.zeros(())


def _differentiate_softplus(probability: Array, order: int) -> Array:
    """Return derivative `order` (1 to 3) of softplus at the logit of `probability`."""
    if order == 1:
        return probability
    variance = probability * (1 - probability)
    return variance if order == 2 else variance * (1 - 2 * probability)


class ZeroInflated(Distribution):
    """A structural zero, or else a count that may be zero too."""

    def __init__(self, inner: Distribution, z: Array) -> None:
        super().__init__(inner.data, inner.t, inner.extras)
        self.inner, self.z, self.zero_probability, self.discrete = (
            inner,
            z,
            expit(z),
            inner.discrete,
        )

    @cached_property
    def outer_derivatives(self) -> list[Array]:
        """Derivatives of softplus at the log odds that a row is not a structural zero."""
        probability = np.where(self.data["zero"], expit(self.inner[""] - self.z), 1.0)
        return [_differentiate_softplus(probability, order) for order in (1, 2, 3)]

    def _log_odds(self, key: str) -> Array:
        return self.inner[key] if "z" not in key else _ZERO - (key == "z")

    def derivative(self, key: str) -> Array:
        if not key:
            either = np.logaddexp(self.z, self.inner[""])
            return np.where(self.data["zero"], either, self.inner[""]) - softplus(self.z)
        total = apply_chain_rule(self.outer_derivatives, self._log_odds, key)
        if set(key) != {"z"}:
            return total
        return total + (key == "z") - _differentiate_softplus(self.zero_probability, len(key))

    def mean(self) -> Array:
        return (1 - self.zero_probability) * self.inner.mean()

    def cdf(self, y: Array) -> Array:
        return self.zero_probability + (1 - self.zero_probability) * self.inner.cdf(y)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return self.inner.draw(rng, shape) * (rng.random(shape) >= self.zero_probability)


class Hurdle(Distribution):
    """A zero, or else a positive value. `at_zero` is the inner count distribution at y = 0."""

    def __init__(self, inner: Distribution, z: Array, at_zero: Distribution | None) -> None:
        super().__init__(inner.data, inner.t, inner.extras)
        self.inner, self.z, self.zero_probability, self.discrete = (
            inner,
            z,
            expit(z),
            inner.discrete,
        )
        self.at_zero = at_zero

    @cached_property
    def positive(self) -> Array:
        """The chance of a positive value under the inner distribution."""
        return _ZERO + 1 if self.at_zero is None else -np.expm1(self.at_zero[""])

    @cached_property
    def outer_derivatives(self) -> list[Array]:
        """Derivatives of -log(1 - exp(g)) at the log probability g of an inner zero."""
        odds = 1 / self.positive - 1
        return [odds, odds * (1 + odds), odds * (1 + odds) * (1 + 2 * odds)]

    def derivative(self, key: str) -> Array:
        zero = self.data["zero"]
        if not key:
            truncated = self.inner[""] - np.log(self.positive)
            return np.where(zero, self.z, truncated) - softplus(self.z)
        if "z" in key:
            # The log density is a sum of a term in "z" and a term in the other predictors.
            total = zero * (key == "z") - _differentiate_softplus(self.zero_probability, len(key))
            return np.broadcast_to(total if set(key) == {"z"} else 0.0, self[""].shape)
        total = self.inner[key]
        if self.at_zero is not None:
            total = total + apply_chain_rule(self.outer_derivatives, self.at_zero.__getitem__, key)
        return np.where(zero, 0.0, total)

    def mean(self) -> Array:
        return (1 - self.zero_probability) * self.inner.mean() / self.positive

    def cdf(self, y: Array) -> Array:
        return 1 - (1 - self.zero_probability) * np.minimum(
            (1 - self.inner.cdf(y)) / self.positive, 1
        )

    def compute_left_cdf(self, y: Array) -> Array:
        return np.where(y > 0, super().compute_left_cdf(y), 0.0)

    def quantile(self, p: Array) -> Array:
        upper_tail = np.clip((1 - p) / (1 - self.zero_probability), 0, 1) * self.positive
        minimum = 1.0 if self.discrete else 1e-300
        return np.where(
            p > self.zero_probability, np.maximum(self.inner.quantile(1 - upper_tail), minimum), 0.0
        )
