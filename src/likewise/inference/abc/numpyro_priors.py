"""A NumPyro distribution as a prior."""

from typing import Any

import jax
import numpy as np

from likewise.errors import ModelError
from likewise.inference.abc.base_prior import Prior
from likewise.numerics.arrays import Array


def get_support_bounds(distribution: Any, size: int) -> tuple[Array, Array, Array]:
    """Return the lower bounds, upper bounds and discreteness of `size` values."""
    support = getattr(distribution.support, "base_constraint", distribution.support)
    default_bounds = (
        (0, 1) if support.is_discrete and repr(support) == "Boolean()" else (-np.inf, np.inf)
    )
    lower, upper = (
        np.broadcast_to(np.ravel(getattr(support, side, default)), size).astype(float)
        for side, default in zip(("lower_bound", "upper_bound"), default_bounds, strict=True)
    )
    return lower, upper, np.full(size, bool(support.is_discrete))


def compute_log_mass(distribution: Any, value: Any) -> Any:
    """Return the log probability, with -inf outside the support, which NumPyro does not check."""
    return jax.numpy.where(distribution.support(value), distribution.log_prob(value), -np.inf)


class NumPyroPrior(Prior):
    """A NumPyro distribution as the prior of some parameters."""

    def __init__(self, names: list[str], distribution: Any) -> None:
        self.names, self.distribution = names, distribution
        if np.prod(distribution.shape()) != len(names):
            raise ModelError(
                f"The prior of {names} must have one value for each name; "
                f"got shape {distribution.shape()}."
            )
        self.lower, self.upper, self.is_discrete = get_support_bounds(distribution, len(names))

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        with jax.enable_x64(True):
            try:
                draws = self.distribution.sample(jax.random.key(rng.integers(2**62)), (n,))
            except NotImplementedError:
                raise ModelError(f"The prior of {self.names} cannot be sampled.") from None
            return np.asarray(draws, float).reshape(n, -1)

    def log_mass(self, values: Array) -> Array:
        shaped = values.reshape(-1, *self.distribution.shape()).astype(
            int if self.is_discrete[0] else float
        )
        with jax.enable_x64(True):
            return (
                np.asarray(compute_log_mass(self.distribution, shaped))
                .reshape(len(values), -1)
                .sum(axis=1)
            )
