"""Mixtures of Student-t densities: normalised, easy to draw from, and fitted to draws."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import betainc, gammaln

from likewise.numerics.arrays import Array
from likewise.numerics.linalg.batched import apply_or_nan
from likewise.numerics.samplers.weights import (
    compute_log_sum,
    normalize_weights,
    select_by_quantile,
)

#: The weight shared equally among components, so that a mode with few draws is still proposed.
_MIN_WEIGHT = 0.05
#: This share of each component is wider and heavy-tailed, to reach what a fit has overlooked.
_WIDE_SHARE, _WIDE_SCALE, _WIDE_DF = 0.04, 1.6, 2.0


class Mixture(NamedTuple):
    """One mixture for each of `count` densities. A component is `mean + root @ t`."""

    log_weight: Array  # (count, components)
    mean: Array  # (count, components, dim)
    #: (count, components, dim, dim), or without the last axis if diagonal.
    root: Array
    inverse: Array
    log_determinant: Array
    df: Array  # (count,)

    @classmethod
    def from_parameters(
        cls, log_weight: Array, mean: Array, root: Array, df: Array | float
    ) -> Mixture:
        """A valid mixture. A component with a singular or non-finite `root` becomes diagonal."""
        if root.ndim == 4 and root.shape[-1] == 1:
            root = np.abs(root[..., 0])
        inverse, log_determinant, valid = _invert_root(root)
        if not valid.all():
            root = _repair_root(root, valid)
            inverse, log_determinant, _ = _invert_root(root)
        mean = np.where(np.isfinite(mean), mean, 0)
        used = log_weight > -np.inf
        weight = normalize_weights(log_weight) + _MIN_WEIGHT * normalize_weights(
            np.where(used, 0, -np.inf)
        )
        with np.errstate(divide="ignore"):
            log_weight = np.log(weight / (1 + _MIN_WEIGHT))
        return cls(log_weight, mean, root, inverse, log_determinant, np.zeros(len(mean)) + df)

    @classmethod
    def from_points(cls, points: Array, dense: bool, df: float = 8.0) -> Mixture:
        """One component, with the points' medians and spreads and no correlation."""
        low, centre, high = np.quantile(points, [0.16, 0.5, 0.84], axis=1)[:, :, None]
        scale = np.where(high > low, (high - low) / 2, points.std(1, keepdims=True))
        scale = np.where(scale > 0, scale, 1e-3 * (1 + np.abs(centre)))
        root = scale[..., None] * np.eye(points.shape[-1]) if dense else scale
        return cls.from_parameters(np.zeros((len(points), 1)), centre, root, df)

    @classmethod
    def make_standard(cls, count: int, dim: int) -> Mixture:
        ones = np.ones((count, 1, dim))
        return cls.from_parameters(np.zeros((count, 1)), 0 * ones, ones, 4 * get_max_df(dim))

    @property
    def dense(self) -> bool:
        return self.root.ndim == 4

    def take(self, index: Array) -> Mixture:
        """These densities' mixtures, without the components that none of them uses."""
        used = (self.log_weight[index] > -np.inf).any(0)
        return Mixture._make([*(field[index][:, used] for field in self[:-1]), self.df[index]])

    def merge_components(self, other: Mixture, share: Array | None = None) -> Mixture:
        """The components of both. `share`, (count,), is the total weight of those of `other`."""
        if share is not None:
            log_odds = np.log(share / (1 - share))[:, None]
            other = other._replace(log_weight=other.log_weight + log_odds)
        fields = zip(self[:3], other[:3], strict=True)
        log_weight, mean, root = (np.concatenate(pair, 1) for pair in fields)
        return Mixture.from_parameters(log_weight, mean, root, self.df)

    def whiten(self, x: Array) -> Array:
        """The standard coordinates (count, components, n, dim) of points in every component."""
        return _apply_matrix(self.inverse, x[:, None] - self.mean[:, :, None])

    def unwhiten(self, white: Array, labels: Array) -> Array:
        """The points with these standard coordinates in the components `labels`."""
        return select_component(
            self.mean[:, :, None] + _apply_matrix(self.root, white[:, None]), labels
        )

    def whiten_gradient(self, gradient: Array, labels: Array) -> Array:
        """A gradient, in the standard coordinates of the components `labels`."""
        transposed = self.root.swapaxes(2, 3) if self.dense else self.root
        return select_component(_apply_matrix(transposed, gradient[:, None]), labels)

    def compute_component_log_densities(self, white: Array) -> Array:
        """The log of each weighted component, (count, components, n), from `whiten`."""
        constant = (self.log_weight - self.log_determinant)[:, :, None]
        return constant + compute_standard_log_density(
            compute_squared_norm(white), self.df[:, None, None], white.shape[-1]
        )

    def log_density(self, x: Array) -> Array:
        return compute_log_sum(self.compute_component_log_densities(self.whiten(x)), 1)

    def draw(self, n: int, rng: np.random.Generator) -> Array:
        count, components, dim = self.mean.shape
        wide = rng.random((count, n, 1)) < _WIDE_SHARE
        df = np.where(wide, _WIDE_DF, self.df[:, None, None])
        scale = np.where(wide, _WIDE_SCALE, 1) * np.sqrt(df / rng.chisquare(df))
        white = scale * rng.standard_normal((count, n, dim))
        if components == 1:
            return self.unwhiten(white, np.zeros((count, n), int))
        return self.unwhiten(white, select_by_quantile(self.log_weight, rng.random((count, n))))

    def split(self, points: Array, components: int, rng: np.random.Generator) -> Mixture:
        """Copies of the first component, narrowed and spread over the points by k-means++."""
        white = self.whiten(points)[:, 0].clip(-4, 4)
        count, n, _ = white.shape
        rows, distance, centres = np.arange(count), np.full((count, n), 1e9), []
        for _ in range(components):
            chosen = select_by_quantile(np.log(distance + 1e-300), rng.random((count, 1)))[:, 0]
            centres.append(points[rows, chosen])
            distance = np.minimum(
                distance, compute_squared_norm(white - white[rows, chosen][:, None])
            )
        root = self.root[:, :1].repeat(components, 1) * 0.7
        return Mixture.from_parameters(
            np.zeros((count, components)), np.stack(centres, 1), root, self.df
        )

    def add_wide_components(self, axes: Array) -> Mixture:
        """With a light copy that reaches three times as far along the `axes`, (count, dim)."""
        factor = np.where(axes, 3.0, 1.0)[:, None]
        root = self.root * (factor[..., None] if self.dense else factor)
        return self.merge_components(self._replace(log_weight=self.log_weight - 3, root=root))

    def add_outlier_components(self, points: Array, rng: np.random.Generator) -> Mixture:
        """With three more components, started among the points that this one explains worst."""
        worst = self.log_density(points).argsort(1)[:, : points.shape[1] // 8]
        outlying = np.take_along_axis(points, worst[..., None], 1)
        patches = Mixture.from_points(points, self.dense).split(outlying, 3, rng)
        return self.merge_components(patches._replace(log_weight=patches.log_weight - 2)).fit_em(
            points, 6
        )

    def fit_em(self, points: Array, iterations: int) -> Mixture:
        """EM steps toward the points, whose two halves must be independent of each other.

        Each step keeps only as much of a change as both halves support. That protects a good
        start, such as a Laplace approximation in many dimensions, from the noise of few draws.
        """
        mixture = self
        for step in range(iterations):
            mixture = mixture._step_em(points)
            if step >= iterations - 2:
                mixture = mixture._fit_df(points[:, :: max(1, points.shape[1] // 400)])
        return mixture

    def _step_em(self, points: Array) -> Mixture:
        white = self.whiten(points)
        n, dim = white.shape[2:]
        share = normalize_weights(self.compute_component_log_densities(white), 1)
        weight = (
            share
            * (self.df[:, None, None] + dim)
            / (self.df[:, None, None] + compute_squared_norm(white))
        )
        first, second = (
            _compute_moments(white[:, :, half], weight[:, :, half], self.dense)
            for half in (slice(n // 2), slice(n // 2, None))
        )
        shift, log_variance, *correlation = map(_shrink_estimates, first, second, strict=True)
        size = share.sum(2)
        trust = (size / (size + dim + 2))[..., None]
        scale = np.exp(trust * log_variance / 2)
        if self.dense:
            matrix = np.eye(dim) + (trust * correlation[0]).reshape(self.root.shape)
            root = self.root @ (scale[..., None] * apply_or_nan(np.linalg.cholesky, matrix))
        else:
            root = self.root * scale
        mean = self.mean + _apply_matrix(self.root, shift[:, :, None])[:, :, 0]
        log_weight = np.where(self.log_weight > -np.inf, np.log(size + 1e-9), -np.inf)
        # A component whose update is not finite keeps its current parameters.
        failed = ~np.isfinite(root.reshape(*size.shape, -1).sum(2) + mean.sum(2) + size)
        root[failed], mean[failed] = self.root[failed], self.mean[failed]
        log_weight[failed] = self.log_weight[failed]
        return Mixture.from_parameters(log_weight, mean, root, self.df)

    def _fit_df(self, points: Array) -> Mixture:
        """Choose the degrees of freedom, and rescale to suit, from the points' distances."""
        white = self.whiten(points)
        dim = white.shape[-1]
        radii = (
            compute_squared_norm(
                select_component(white, self.compute_component_log_densities(white).argmax(1))
            )
            + 1e-12
        )
        choices = np.geomspace(1, get_max_df(dim), 6)[:, None, None]
        scale = np.median(radii, axis=1)[:, None] / dim
        for _ in range(2):
            weight = 1 / (choices + radii / scale)
            scale = (weight * radii).sum(2, keepdims=True) / weight.sum(2, keepdims=True) / dim
        fit = compute_t_log_density(radii / scale, choices, dim).mean(2) - dim / 2 * np.log(
            scale[..., 0]
        )
        best = fit.argmax(0)
        factor = np.sqrt(scale[best, np.arange(len(best)), 0])
        factor = np.where(np.isfinite(np.log(factor)), factor, 1)
        stretch = factor.reshape(-1, *[1] * (self.root.ndim - 1))
        return self._replace(
            root=self.root * stretch,
            inverse=self.inverse / stretch,
            log_determinant=self.log_determinant + dim * np.log(factor)[:, None],
            df=choices.ravel()[best],
        )


def get_max_df(dim: int) -> float:
    """Degrees of freedom that cost a Gaussian target little, yet outlast any exponential tail."""
    return 20.0 + 4 * dim


def draw_antithetic(n: int, count: int, dim: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Draws (n, count, dim) of a standard component, and their log density.

    They come in opposite pairs at stratified distances, which removes most of the error of a mean.
    """
    pairs = n // 2
    shares = (np.arange(pairs)[:, None] + rng.random((pairs, count))) / pairs
    radii = np.exp(np.interp(np.log(shares / (1 - shares)), *_compute_radial_quantiles(dim)))
    directions = rng.standard_normal((pairs, count, dim))
    z = directions * np.sqrt(radii / compute_squared_norm(directions))[..., None]
    log_density = compute_standard_log_density(radii, np.array(get_max_df(dim) / 3), dim)
    return np.concatenate([z, -z]), np.concatenate([log_density, log_density])


@cache
def _compute_radial_quantiles(dim: int) -> tuple[Array, Array]:
    """Logits of the distribution function of the squared distance, and the log distances."""
    radii = dim * np.exp(np.sinh(np.linspace(-7, 7, 8001)) / 14)
    below = above = np.zeros(1)
    parts = (1 - _WIDE_SHARE, get_max_df(dim) / 3, 1), (_WIDE_SHARE, _WIDE_DF, _WIDE_SCALE**2)
    for share, df, variance in parts:
        below = below + share * betainc(dim / 2, df / 2, radii / (radii + df * variance))
        above = above + share * betainc(df / 2, dim / 2, df * variance / (radii + df * variance))
    return np.log((below + 1e-300) / above), np.log(radii)


def compute_standard_log_density(radii: Array, df: Array, dim: int) -> Array:
    """The log density of a component in its standard coordinates, at squared distances."""
    wide = compute_t_log_density(radii / _WIDE_SCALE**2, np.array(_WIDE_DF), dim) - dim * np.log(
        _WIDE_SCALE
    )
    core = np.exp(compute_t_log_density(radii, df, dim) - wide)
    return wide + np.log(_WIDE_SHARE + (1 - _WIDE_SHARE) * core)


def compute_t_log_density(radii: Array, df: Array, dim: int) -> Array:
    """The standard multivariate Student-t log density, at squared distances from the centre."""
    constant = gammaln((df + dim) / 2) - gammaln(df / 2) - dim / 2 * np.log(df * np.pi)
    return constant - (df + dim) / 2 * np.log1p(radii / df)


def compute_squared_norm(vectors: Array) -> Array:
    """The squared lengths along the last axis."""
    if vectors.shape[-1] == 1:
        return vectors[..., 0] ** 2
    return np.einsum("...i,...i->...", vectors, vectors)


def select_component(by_component: Array, labels: Array) -> Array:
    """From (count, components, n, dim), each point's own component."""
    if by_component.shape[1] == 1:
        return by_component[:, 0]
    count, n = labels.shape
    return by_component[np.arange(count)[:, None], labels, np.arange(n)]


@np.errstate(all="ignore")
def _invert_root(root: Array) -> tuple[Array, Array, Array]:
    """The inverse and log determinant of each root, and whether both are finite."""
    if root.ndim == 3:
        inverse, log_determinant = 1 / root, np.log(root).sum(-1)
    else:
        inverse, log_determinant = apply_or_nan(np.linalg.inv, root), np.linalg.slogdet(root)[1]
    total = inverse.reshape(*log_determinant.shape, -1).sum(2) + log_determinant
    return inverse, log_determinant, np.isfinite(total)


@np.errstate(all="ignore")
def _repair_root(root: Array, valid: Array) -> Array:
    """Replace each root that is not `valid` by its marginal scales, or by 1 where they fail."""
    scale = np.linalg.norm(root, axis=3) if root.ndim == 4 else root
    scale = np.where((scale > 1e-150) & (scale < 1e150), scale, 1.0)
    if root.ndim == 3:
        return np.where(valid[..., None], root, scale)
    return np.where(valid[..., None, None], root, scale[..., None] * np.eye(root.shape[-1]))


def _apply_matrix(matrix: Array, vectors: Array) -> Array:
    return vectors @ matrix.swapaxes(2, 3) if matrix.ndim == 4 else vectors * matrix[:, :, None]


def _compute_moments(white: Array, weight: Array, dense: bool) -> list[Array]:
    """Means, log variances and flattened correlations, all zero for a component with no points."""
    total = weight.sum(2)[..., None]
    weight = (weight / (total + 1e-3))[:, :, None]
    mean = weight @ white
    centred = white - mean
    variance = (weight @ centred**2)[:, :, 0] + np.where(total < 2, 1, 1e-8)
    moments = [mean[:, :, 0], np.log(variance)]
    if dense:
        scaled = centred / np.sqrt(variance)[:, :, None]
        correlation = (scaled.swapaxes(2, 3) * weight) @ scaled * (1 - np.eye(white.shape[-1]))
        moments.append(correlation.reshape(*total.shape[:2], -1))
    return moments


def _shrink_estimates(first: Array, second: Array) -> Array:
    """The mean of two estimates, shrunk to zero by the share of it that is noise (James-Stein)."""
    mean, noise = (first + second) / 2, (first - second) / 2
    return (
        mean
        * (1 - compute_squared_norm(noise) / (compute_squared_norm(mean) + 1e-300)).clip(0)[
            ..., None
        ]
    )
