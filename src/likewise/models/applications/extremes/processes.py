"""Max-stable processes: dependence as a function of the lag between sites, and exact draws."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from scipy.special import ndtr

from likewise.errors import TooLargeError
from likewise.likelihoods.composite.traces import factor_covariances
from likewise.models.applications.extremes import bivariate_densities
from likewise.models.formula.terms.covariance_transforms import BoundaryAttainingTransform
from likewise.numerics.arrays import Array
from likewise.numerics.parameters import Block, Bounded, Positive

MAX_SIMULATED_SITES = 2000

#: Draws n spectral functions (n, sites) that are 1 at one site.
SpectralSampler = Callable[[int, int], Array]


class MaxStableProcess(ABC):
    """Lags have shape (dim, pairs). `unit` is a typical distance."""

    #: A function from `bivariate_densities`.
    bivariate_log_density: ClassVar[Any]
    blocks: list[Block]
    #: Candidate starting points, on the working scale.
    start_candidates: Array

    def __init__(self, dim: int, unit: float) -> None:
        self.unit = unit
        # The range is unidentified as smooth tends to 0, so its working coordinate is bounded.
        scale = Positive("range", unit)
        range_block = BoundaryAttainingTransform(
            "range", (0, np.inf), (-15, 15), scale.to_natural, scale.to_working
        )
        self.blocks = [range_block, Bounded("smooth", 0, 2)]
        self.start_candidates = np.column_stack([np.linspace(-4, 4, 17), np.ones(17)])

    @abstractmethod
    def compute_dependence(self, x: Array, lags: Array) -> tuple[Array, Array]:
        """Return the bivariate dependence parameter at `lags`, and its Jacobian (len(x), pairs)."""

    @abstractmethod
    def compute_extremal_coefficient(self, dependence: Array) -> Array:
        """Return the extremal coefficient: 1 for complete dependence, 2 for independence."""

    @abstractmethod
    def make_spectral_sampler(self, dependence: Array, rng: np.random.Generator) -> SpectralSampler:
        """Build a sampler from the site-by-site `dependence` matrix, ignoring its diagonal."""

    def draw(self, x: Array, points: Array, n: int, rng: np.random.Generator) -> Array:
        """Draw unit Frechet values (n, sites) by extremal functions (Dombry et al. 2016)."""
        site_count = len(points)
        if site_count > MAX_SIMULATED_SITES:
            raise TooLargeError(
                f"Simulation takes at most {MAX_SIMULATED_SITES:,} sites, not {site_count:,}."
            )
        lags = (points.T[:, None] - points.T[..., None]).reshape(points.shape[1], site_count**2)
        with np.errstate(all="ignore"):
            spectral = self.make_spectral_sampler(
                self.compute_dependence(x, lags)[0].reshape(site_count, site_count), rng
            )
        maxima = np.zeros((n, site_count))
        for site in range(site_count):
            arrivals, rows = rng.standard_exponential(n), np.arange(n)
            while len(rows := rows[arrivals[rows] * maxima[rows, site] < 1]):
                functions = spectral(len(rows), site) / arrivals[rows, None]
                # A function that exceeds an earlier site's maximum was already drawn there.
                is_extremal = (functions[:, :site] < maxima[rows, :site]).all(axis=1)
                maxima[rows[is_extremal]] = np.maximum(
                    maxima[rows[is_extremal]], functions[is_extremal]
                )
                arrivals[rows] += rng.standard_exponential(len(rows))
        return maxima

    def _compute_log_power(self, x: Array, lags: Array) -> tuple[Array, Array]:
        """Return log((distance / range) ** smooth) and its Jacobian."""
        scaled = np.log(np.linalg.norm(lags, axis=0) / self.unit) - x[0]
        return x[1] * scaled, np.array([np.full(len(scaled), -x[1]), scaled])


class BrownResnick(MaxStableProcess):
    """a ** 2 = 2 (distance / range) ** smooth is the variance of a Gaussian increment."""

    bivariate_log_density = staticmethod(bivariate_densities.evaluate_husler_reiss)

    def compute_dependence(self, x: Array, lags: Array) -> tuple[Array, Array]:
        power, jacobian = self._compute_log_power(x, lags)
        return (power + np.log(2)) / 2, jacobian / 2

    def compute_extremal_coefficient(self, dependence: Array) -> Array:
        return 2 * ndtr(np.exp(dependence) / 2)

    def make_spectral_sampler(self, dependence: Array, rng: np.random.Generator) -> SpectralSampler:
        semivariogram = np.exp(2 * dependence) / 2
        np.fill_diagonal(semivariogram, 0)
        root = factor_covariances((semivariogram[0] + semivariogram[:, :1] - semivariogram)[None])[
            0
        ]

        def draw(n: int, site: int) -> Array:
            field = rng.standard_normal((n, len(root))) @ root.T
            return np.exp(field - field[:, site, None] - semivariogram[site])

        return draw


class Smith(BrownResnick):
    """Gaussian-shaped spectral functions, with a ** 2 = lag' inverse(cov) lag."""

    def __init__(self, dim: int, unit: float) -> None:
        self.covariance = _SmithCovariance(dim, unit)
        self.blocks = [self.covariance]
        self.start_candidates = np.outer(np.linspace(-4, 4, 17), self.covariance.is_diagonal)

    def compute_dependence(self, x: Array, lags: Array) -> tuple[Array, Array]:
        covariance = self.covariance
        factor, (i, j) = covariance.build_precision_root(x), covariance.upper_indices
        white = factor @ lags
        squared = np.square(white).sum(axis=0)
        d_factor = np.where(covariance.is_diagonal, factor[i, j], 1 / covariance.unit)
        return np.log(squared) / 2, white[i] * lags[j] * d_factor[:, None] / squared


class _SmithCovariance(Block):
    """A covariance matrix, by the triangular factor of its inverse, with a log diagonal."""

    def __init__(self, dim: int, unit: float) -> None:
        self.dim, self.unit, self.upper_indices = dim, unit, np.triu_indices(dim)
        self.is_diagonal = np.equal(*self.upper_indices)
        self.names = [f"cov{i + 1}{j + 1}" for i, j in zip(*self.upper_indices, strict=True)]
        self.upper = np.full(len(self.names), np.inf)
        self.lower = -self.upper
        self.limits = np.column_stack([np.where(self.is_diagonal, 0, -np.inf), self.upper])

    def build_precision_root(self, x: Array) -> Array:
        factor = np.zeros((self.dim, self.dim))
        factor[self.upper_indices] = (
            np.where(self.is_diagonal, np.exp(np.clip(x, -100, 100)), x) / self.unit
        )
        return factor

    def to_natural(self, x: Array) -> Array:
        root = np.linalg.inv(self.build_precision_root(x))
        return (root @ root.T)[self.upper_indices]

    def to_working(self, values: Array) -> Array:
        covariance = np.zeros((self.dim, self.dim))
        covariance[self.upper_indices] = covariance.T[self.upper_indices] = values
        try:
            entries = (
                np.linalg.cholesky(np.linalg.inv(covariance)).T[self.upper_indices] * self.unit
            )
        except np.linalg.LinAlgError:
            return np.full(len(values), np.nan)
        return np.log(entries, out=entries, where=self.is_diagonal)


class Schlather(MaxStableProcess):
    """The Gaussian correlation is exp(-(distance / range) ** smooth)."""

    bivariate_log_density = staticmethod(bivariate_densities.evaluate_schlather)

    def compute_dependence(self, x: Array, lags: Array) -> tuple[Array, Array]:
        power, jacobian = self._compute_log_power(x, lags)
        decay = np.exp(np.minimum(power, 6))
        return np.log(-np.expm1(-decay)), jacobian * decay / np.expm1(decay)

    def compute_extremal_coefficient(self, dependence: Array) -> Array:
        return 1 + np.sqrt(np.exp(dependence) / 2)

    def make_spectral_sampler(self, dependence: Array, rng: np.random.Generator) -> SpectralSampler:
        correlation = -np.expm1(dependence)
        np.fill_diagonal(correlation, 1)
        root = factor_covariances(correlation[None])[0]

        def draw(n: int, site: int) -> Array:
            field = rng.standard_normal((n, len(root))) @ root.T
            residual = field - correlation[site] * field[:, site, None]
            return np.maximum(correlation[site] + residual / rng.rayleigh(size=(n, 1)), 0)

        return draw


class Logistic(MaxStableProcess):
    """Exchangeable, with `dependence` from 0 (complete) to 1 (independence)."""

    bivariate_log_density = staticmethod(bivariate_densities.evaluate_logistic)

    def __init__(self, dim: int, unit: float) -> None:
        self.blocks = [Bounded("dependence", 0, 1)]
        self.start_candidates = np.linspace(0.05, 0.95, 19)[:, None]

    def compute_dependence(self, x: Array, lags: Array) -> tuple[Array, Array]:
        return np.full(lags.shape[1], x[0]), np.ones((1, lags.shape[1]))

    def compute_extremal_coefficient(self, dependence: Array) -> Array:
        return 2**dependence

    def make_spectral_sampler(self, dependence: Array, rng: np.random.Generator) -> SpectralSampler:
        alpha = dependence[0, 0]

        def draw(n: int, site: int) -> Array:
            ratios = rng.gamma(1 - alpha, size=(n, 1)) / rng.exponential(size=(n, len(dependence)))
            ratios[:, site] = 1
            return ratios**alpha

        return draw


PROCESSES: dict[str, type[MaxStableProcess]] = {
    "brown-resnick": BrownResnick,
    "schlather": Schlather,
    "smith": Smith,
    "logistic": Logistic,
}
