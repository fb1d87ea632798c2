"""The interface of a prior, and its transform to unconstrained coordinates."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import special

from likewise.numerics.arrays import Array


class Prior(ABC):
    """A joint prior, whose points are rows.

    A discrete parameter is dequantised: a real value represents the nearest integer, so samplers
    handle only densities.
    """

    names: list[str]
    lower: Array
    upper: Array
    is_discrete: Array

    @abstractmethod
    def sample(self, n: int, rng: np.random.Generator) -> Array: ...

    @abstractmethod
    def log_mass(self, values: Array) -> Array:
        """Return the unnormalised log prior, or NaN if the prior can only be sampled."""

    def draw(self, n: int, rng: np.random.Generator) -> Array:
        values = self.sample(n, rng)
        return values + self.is_discrete * rng.uniform(-0.5, 0.5, values.shape)

    def values(self, points: Array) -> Array:
        return np.where(self.is_discrete, np.round(points), points)

    def log_density(self, points: Array) -> Array:
        with np.errstate(all="ignore"):
            return self.log_mass(self.values(points))

    def to_named_columns(self, points: Array) -> dict[str, Array]:
        columns = zip(self.names, self.values(points).T, self.is_discrete, strict=True)
        return {
            name: column.astype(int) if is_discrete else column
            for name, column, is_discrete in columns
        }

    def unconstrain(self, points: Array) -> tuple[Array, Array]:
        """Return `points` in unconstrained coordinates, and the log Jacobian of that map."""
        low, high = self._get_dequantised_bounds()
        log_lower_gap, log_upper_gap = (
            np.log(np.maximum(np.where(np.isfinite(gap), gap, 1), 1e-300))
            for gap in (points - low, high - points)
        )
        is_unbounded = np.isinf(low) & np.isinf(high)
        log_jacobian = -(log_lower_gap + log_upper_gap).sum(axis=1)
        return np.where(is_unbounded, points, log_lower_gap - log_upper_gap), log_jacobian

    def constrain(self, unconstrained: Array) -> Array:
        low, high = self._get_dequantised_bounds()
        with np.errstate(all="ignore"):
            choices = (
                low + (high - low) * special.expit(unconstrained),
                low + np.exp(unconstrained),
                high - np.exp(-unconstrained),
            )
        conditions = [np.isfinite(high - low), np.isfinite(low), np.isfinite(high)]
        return np.select(conditions, choices, unconstrained)

    def _get_dequantised_bounds(self) -> tuple[Array, Array]:
        return self.lower - self.is_discrete / 2, self.upper + self.is_discrete / 2
