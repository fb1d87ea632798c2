"""Difficult densities with known integrals, gradients and exact samplers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from likewise.likelihoods.marginal.integrands import IntegrandBatch


@dataclass
class NormalisedDensity:
    """A normalised density: `log_density` maps (n, dim) to (n,), and `draw(n, rng)` is exact."""

    dim: int
    log_density: Callable
    draw: Callable
    gradient: Callable | None = None


class RepeatedIntegrand(IntegrandBatch):
    def __init__(self, density, count=1, prior_sd=3.0):
        self.density, self.count, self.dim, self.prior_sd = density, count, density.dim, prior_sd
        self.is_differentiable = density.gradient is not None

    def log_density(self, w):
        return self.density.log_density(w.reshape(-1, self.dim)).reshape(w.shape[:2])

    def gradient(self, w):
        return self.log_density(w), self.density.gradient(w.reshape(-1, self.dim)).reshape(w.shape)

    def take(self, index):
        return RepeatedIntegrand(self.density, len(index), self.prior_sd)

    def sample_starts(self, n, rng):
        return self.prior_sd * super().sample_starts(n, rng)


def _log_normal(x, mean=0.0, sd=1.0):
    return -0.5 * ((x - mean) / sd) ** 2 - np.log(sd) - 0.5 * np.log(2 * np.pi)


def make_normal(dim, mean=0.0, sd=1.0, correlation=0.0):
    lags = np.abs(np.subtract.outer(np.arange(dim), np.arange(dim)))
    covariance = sd**2 * correlation**lags
    distribution, precision = (
        stats.multivariate_normal(np.full(dim, mean), covariance),
        np.linalg.inv(covariance),
    )
    return NormalisedDensity(
        dim,
        lambda x: np.atleast_1d(distribution.logpdf(x)),
        lambda n, rng: distribution.rvs(n, rng).reshape(n, dim),
        lambda x: (mean - x) @ precision,
    )


def make_funnel(dim):
    """Neal's funnel, with its neck last."""

    def log_density(x):
        v = x[:, -1:]
        return _log_normal(v[:, 0], 0, 3) + _log_normal(x[:, :-1], 0, np.exp(v / 2)).sum(1)

    def gradient(x):
        v, effects = x[:, -1:], x[:, :-1]
        log_variance_gradient = -v / 9 + (effects**2 * np.exp(-v) - 1).sum(1, keepdims=True) / 2
        return np.hstack([-effects * np.exp(-v), log_variance_gradient])

    def draw(n, rng):
        v = 3 * rng.standard_normal((n, 1))
        return np.hstack([np.exp(v / 2) * rng.standard_normal((n, dim - 1)), v])

    return NormalisedDensity(dim, log_density, draw, gradient)


def make_student(dim, df):
    """Independent heavy-tailed coordinates."""
    constant = stats.t.logpdf(0, df)
    return NormalisedDensity(
        dim,
        lambda x: (constant - (df + 1) / 2 * np.log1p(x**2 / df)).sum(1),
        lambda n, rng: rng.standard_t(df, (n, dim)),
        lambda x: -(df + 1) * x / (df + x**2),
    )


def make_log_gamma(dim, shape, mixing=0.0):
    """Skewed coordinates, each mixed with its neighbour."""
    matrix = np.eye(dim) + mixing * np.eye(dim, k=1)
    return NormalisedDensity(
        dim,
        lambda x: (shape * (x @ matrix) - np.exp(x @ matrix) - special.gammaln(shape)).sum(1),
        lambda n, rng: np.log(rng.gamma(shape, size=(n, dim))) @ np.linalg.inv(matrix),
        lambda x: (shape - np.exp(x @ matrix)) @ matrix.T,
    )


def make_banana(dim, curvature=1.0):
    """Pairs of coordinates, the second of each following the square of the first."""

    def log_density(x):
        a, b = x[:, ::2], x[:, 1::2]
        return (_log_normal(a) + _log_normal(b, curvature * a**2, 0.4)).sum(1)

    def gradient(x):
        a, b = x[:, ::2], x[:, 1::2]
        scaled_residual = (b - curvature * a**2) / 0.16
        return np.stack([2 * curvature * a * scaled_residual - a, -scaled_residual], 2).reshape(
            x.shape
        )

    def draw(n, rng):
        a, noise = rng.standard_normal((2, n, dim // 2))
        return np.stack([a, curvature * a**2 + 0.4 * noise], 2).reshape(n, dim)

    return NormalisedDensity(dim, log_density, draw, gradient)


def make_normal_mixture(dim, weights, means, sds):
    """Return a mixture of spherical normals along the diagonal."""
    weights, means, sds = (np.array(v, float) for v in (weights, means, sds))

    def terms(x):
        return np.log(weights) + _log_normal(x[..., None], means, sds).sum(1)

    def draw(n, rng):
        k = rng.choice(len(weights), (n, 1), p=weights)
        return means[k] + sds[k] * rng.standard_normal((n, dim))

    def gradient(x):
        return (special.softmax(terms(x), 1)[:, None] * (means - x[..., None]) / sds**2).sum(2)

    return NormalisedDensity(dim, lambda x: np.logaddexp.reduce(terms(x), 1), draw, gradient)


def make_iid(dim, distribution):
    """Copies of a frozen SciPy distribution, which may be bounded."""
    return NormalisedDensity(
        dim, lambda x: distribution.logpdf(x).sum(1), lambda n, rng: distribution.rvs((n, dim), rng)
    )


DENSITIES = {
    "correlated": make_normal(50, 3, 2, 0.9),
    "funnel": make_funnel(10),
    "cauchy": make_student(3, 1),
    "skewed": make_log_gamma(8, 0.5, 0.5),
    "banana": make_banana(4),
    "two peaks": make_normal_mixture(3, [0.3, 0.7], [-10, 10], [1, 0.3]),
    "positive": make_iid(3, stats.gamma(0.5)),
    "bounded": make_iid(4, stats.beta(0.5, 2)),
}
