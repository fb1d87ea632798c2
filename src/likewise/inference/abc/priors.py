"""Priors from SciPy and NumPyro, as one joint distribution."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from likewise.errors import ModelError
from likewise.inference.abc.base_prior import Prior
from likewise.inference.abc.rowwise import apply_rowwise
from likewise.numerics.arrays import Array

_MAX_REJECTION_ROUNDS = 2000


class ProductPrior(Prior):
    """Independent factors, keyed by a name or a tuple of names, truncated to the region `where`."""

    def __init__(self, factors: Any, where: Callable[..., Any] | None = None) -> None:
        if not isinstance(factors, Mapping):
            raise ModelError("Give a prior by name, as in prior={'mu': scipy.stats.norm(0, 2)}.")
        keys = [[key] if isinstance(key, str) else list(key) for key in factors]
        self.names, self.where = [name for key in keys for name in key], where
        if len(set(self.names)) < len(self.names):
            raise ModelError(f"A parameter has two priors, among {self.names}.")
        self.factors = [
            _make_factor(key, distribution)
            for key, distribution in zip(keys, factors.values(), strict=True)
        ]
        self.lower = np.concatenate([np.empty(0), *(f.lower for f in self.factors)])
        self.upper = np.concatenate([np.empty(0), *(f.upper for f in self.factors)])
        self.is_discrete = np.concatenate(
            [np.empty(0, bool), *(f.is_discrete for f in self.factors)]
        )

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        def sample_factors(size: int) -> Array:
            return np.hstack([np.empty((size, 0)), *(f.sample(size, rng) for f in self.factors)])

        return (
            sample_by_rejection(sample_factors, self._is_inside, n)
            if self.where
            else sample_factors(n)
        )

    def log_mass(self, values: Array) -> Array:
        ends = np.cumsum([len(factor.names) for factor in self.factors])
        parts = zip(self.factors, np.split(values, ends, axis=1), strict=False)
        total = sum((factor.log_mass(part) for factor, part in parts), np.zeros(len(values)))
        return np.where(self._is_inside(values), total, -np.inf) if self.where else total

    def _is_inside(self, values: Array) -> Array:
        where, named = self.where, self.to_named_columns(values)
        assert where is not None
        inside = apply_rowwise(
            lambda: where(named), lambda i: where({k: v[i] for k, v in named.items()}), len(values)
        )
        return inside[:, 0] > 0


class EmpiricalPrior(Prior):
    """A prior known only by its draws. Their range is taken as its support."""

    def __init__(self, names: list[str], points: Array) -> None:
        self.names, self.points = names, points
        self.is_discrete = (points == np.round(points)).all(axis=0)
        self.lower, self.upper = np.full((2, len(names)), [[-np.inf], [np.inf]])

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        return rng.choice(self.points, n)

    def log_mass(self, values: Array) -> Array:
        inside = (values >= self.points.min(axis=0)) & (values <= self.points.max(axis=0))
        return np.where(inside.all(axis=1), np.nan, -np.inf)


def sample_by_rejection(
    draw: Callable[[int], Array], is_valid: Callable[[Array], Array], n: int
) -> Array:
    """Return `n` points from `draw` for which `is_valid` is true."""
    kept: list[Array] = []
    for _ in range(_MAX_REJECTION_ROUNDS):
        points = draw(max(n, 100))
        kept.append(points[is_valid(points)])
        if sum(map(len, kept)) >= n:
            return np.vstack(kept)[:n]
    raise ModelError("Almost none of the prior lies in the region that where= allows.")


def _make_factor(names: list[str], distribution: Any) -> Prior:
    if type(distribution).__module__.startswith("numpyro"):
        from likewise.inference.abc.numpyro_priors import NumPyroPrior

        return NumPyroPrior(names, distribution)
    return _SciPyPrior(names, distribution)


class _SciPyPrior(Prior):
    """A distribution with `rvs(size, random_state)`, and optionally `logpdf` or `logpmf`."""

    def __init__(self, names: list[str], distribution: Any) -> None:
        self.names, self.distribution, size = names, distribution, len(names)
        try:
            self.sample(3, np.random.default_rng(0))
        except (AttributeError, TypeError, ValueError) as error:
            raise ModelError(
                f"The prior of {', '.join(names)} must be a distribution of {size} value(s) with "
                f"its parameters given, such as scipy.stats.norm(0, 2): {error}"
            ) from error
        limits = distribution.support() if hasattr(distribution, "support") else (-np.inf, np.inf)
        self.lower, self.upper = (np.broadcast_to(limit, size).astype(float) for limit in limits)
        self.is_discrete = np.full(
            size, hasattr(getattr(distribution, "dist", distribution), "logpmf")
        )
        if hasattr(distribution, "sample"):  # SciPy's newer classes have both kinds of density.
            self.is_discrete[:] = np.isinf(distribution.logpdf(distribution.median()))

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        distribution = self.distribution
        draws = (
            distribution.sample(n, rng=rng)
            if hasattr(distribution, "sample")
            else distribution.rvs(size=n, random_state=rng)
        )
        return np.reshape(draws, (n, len(self.names))).astype(float)

    def log_mass(self, values: Array) -> Array:
        function = getattr(self.distribution, "logpmf" if self.is_discrete[0] else "logpdf", None)
        if function is None:
            return np.full(len(values), np.nan)
        if len(self.names) == 1:
            return function(values[:, 0])

        def evaluate_row(i: int) -> float:
            with suppress(ValueError):  # SciPy raises this for a point outside a simplex.
                return function(values[i])
            return -np.inf

        return apply_rowwise(lambda: function(values), evaluate_row, len(values))[:, 0]
