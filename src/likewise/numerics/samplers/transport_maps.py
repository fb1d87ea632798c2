"""Changes of variable, fitted to draws, that bring a posterior nearer to a normal."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from likewise.numerics.arrays import Array
from likewise.numerics.linalg.batched import apply_or_nan

_SCORES = np.linspace(-2.4, 2.4, 13)
#: The fall in chi-square that earns a coordinate a shape of its own.
_MIN_CHI_SQUARE_REDUCTION = 10.0


class SinhArcsinhMap(NamedTuple):
    """Skew and tail weight for each coordinate: `centre + scale sinh(tail asinh(z) + skew)`."""

    centre: Array  # each (count, 1, dim)
    scale: Array
    tail: Array
    skew: Array

    @classmethod
    def fit(cls, points: Array) -> SinhArcsinhMap:
        """Match the gaps between quantiles, which no outlier can upset."""
        n = points.shape[1]
        quantiles = np.sort(points.swapaxes(1, 2))[..., (ndtr(_SCORES) * n).astype(int)]
        gaps = np.diff(quantiles)
        log_gaps = np.log(gaps + 1e-3 * np.median(gaps, axis=2, keepdims=True) + 1e-300)
        tails, skews, shapes = _build_shape_grid()
        weight = np.diff(ndtr(_SCORES)) / np.ptp(ndtr(_SCORES))
        level, shape_level = log_gaps @ weight, shapes @ weight
        shapes = shapes - shape_level[:, None]
        misfit = shapes**2 @ weight - 2 * (log_gaps * weight) @ shapes.T
        misfit[..., 0] -= _MIN_CHI_SQUARE_REDUCTION / n
        best = misfit.argmin(2)
        scale = np.exp(level - shape_level[best])
        centre = quantiles[..., len(_SCORES) // 2] - scale * np.sinh(skews[best])
        return cls(centre[:, None], scale[:, None], tails[best][:, None], skews[best][:, None])

    def forward(self, z: Array) -> tuple[Array, Array]:
        """The original points, and the log Jacobian."""
        grown = np.exp(self.tail * np.arcsinh(z) + self.skew)
        slope = (grown + 1 / grown) / np.sqrt(1 + z * z)
        log_jacobian = np.log(slope * (self.scale * self.tail / 2)).sum(2)
        return self.centre + self.scale / 2 * (grown - 1 / grown), log_jacobian

    def inverse(self, x: Array) -> Array:
        return np.sinh((np.arcsinh((x - self.centre) / self.scale) - self.skew) / self.tail)

    def apply_vjp(self, z: Array, gradient: Array) -> Array:
        """The gradient in `z` of a log density with its Jacobian, from that in `x`."""
        angle, root = self.tail * np.arcsinh(z) + self.skew, np.sqrt(1 + z * z)
        along = gradient * self.scale * np.cosh(angle) + np.tanh(angle)
        return (self.tail * along - z / root) / root


class FunnelMap(NamedTuple):
    """A triangular map in which one coordinate, `neck`, sets the locations and scales of the
    others, as a group's sd does.

    A second coordinate, `hub`, may shift them too, as a group's mean does. Both are left unchanged.
    """

    #: (count, dim, 2) and (count, 1, 2): the standardised neck and hub are `x @ pick + offset`.
    selector: Array
    offset: Array
    #: Coefficients (count, features, dim) of each coordinate's location and log scale.
    location: Array
    log_scale: Array

    @classmethod
    def fit(cls, points: Array, with_hub: bool) -> FunnelMap:
        count, n, dim = points.shape
        centre, scale = points.mean(1, keepdims=True), points.std(1, keepdims=True) + 1e-300
        standard = (points - centre) / scale
        ranks = points.argsort(1).argsort(1) / n
        hub = _find_leading_coordinate(ranks, ranks) if with_hub else np.zeros((count, dim, 1))
        leading = standard @ hub
        rest = standard - leading * (leading * standard).mean(1, keepdims=True)
        distances = np.abs(rest - np.median(rest, axis=1, keepdims=True))
        neck = _find_leading_coordinate(
            ranks, distances.argsort(1).argsort(1) / n * (1 - hub.swapaxes(1, 2))
        )
        chosen = np.concatenate([neck, hub * (1 - neck)], 2)
        pick = chosen / scale.swapaxes(1, 2)
        features = _build_features(points @ pick - centre @ pick)
        location, log_scale = _fit_location_scale(features, standard)
        location *= scale
        location[:, :1] += centre
        log_scale[:, :1] += np.log(scale)
        moved = 1 - chosen.sum(2)[:, None]
        return cls(pick, -centre @ pick, location * moved, log_scale * moved)

    def round_location(self) -> FunnelMap:
        """Return the map centred exactly on zero or on `hub`, as a fitted location is too noisy at
        small scales.
        """
        scale, offset = self.selector[..., 1].sum(1, keepdims=True), self.offset[..., 1]
        slope = np.round(self.location[:, 3] * scale) / np.where(scale > 0, scale, 1)
        location = np.stack([-slope * offset, 0 * slope, 0 * slope, slope], 1)
        return self._replace(location=location)

    def forward(self, z: Array) -> tuple[Array, Array]:
        features = _build_features(z @ self.selector + self.offset)
        log_scale = features @ self.log_scale
        return features @ self.location + np.exp(log_scale) * z, log_scale.sum(2)

    def inverse(self, x: Array) -> Array:
        features = _build_features(x @ self.selector + self.offset)
        return (x - features @ self.location) * np.exp(-features @ self.log_scale)

    def apply_vjp(self, z: Array, gradient: Array) -> Array:
        features = _build_features(z @ self.selector + self.offset)
        direct = gradient * np.exp(features @ self.log_scale)
        back = gradient @ self.location.swapaxes(1, 2) + (direct * z + 1) @ self.log_scale.swapaxes(
            1, 2
        )
        neck = back[..., 1] + back[..., 2] * features[..., 1] / features[..., 2]
        return direct + np.stack([neck, back[..., 3]], 2) @ self.selector.swapaxes(1, 2)


@cache
def _build_shape_grid() -> tuple[Array, Array, Array]:
    """Tails and skews to choose from, the normal first, with the log gaps of their quantiles."""
    tails, skews = np.meshgrid(1.12 ** np.arange(16), 0.15 * np.arange(-12, 13))
    tails, skews = np.append(1, tails), np.append(0, skews)
    quantiles = np.sinh(tails[:, None] * np.arcsinh(_SCORES) + skews[:, None])
    return tails, skews, np.log(np.diff(quantiles))


def _build_features(leaders: Array) -> Array:
    """A constant, the neck, a smooth hinge in the neck, and the hub."""
    neck, hub = leaders[..., 0], leaders[..., 1]
    return np.stack([np.ones_like(neck), neck, np.sqrt(1 + neck**2), hub], 2)


def _find_leading_coordinate(causes: Array, effects: Array) -> Array:
    """An indicator (count, dim, 1) of the coordinate that covaries most with the others."""
    dim = causes.shape[2]
    covariance = (causes - causes.mean(1, keepdims=True)).swapaxes(1, 2) @ effects
    strength = (covariance**2 * (1 - np.eye(dim))).sum(2)
    return (np.arange(dim) == strength.argmax(1)[:, None])[..., None].astype(float)


def _fit_location_scale(features: Array, y: Array) -> tuple[Array, Array]:
    """Fit each column's location, linear in `hub`, and its log scale, a function of `neck`.

    The location must be accurate where the scale is tiny, so terms proportional to the scale are
    fitted with it and then discarded: a later map removes them.
    """
    count, n, dim = y.shape
    scale_features, location_features = features[..., :3], features[..., [0, 3]]
    projection = np.linalg.pinv(np.where(np.isfinite(scale_features), scale_features, 0))
    location = np.stack([np.median(y, axis=1), np.zeros((count, dim))], 1)
    residuals = y - location_features @ location
    ridge = np.diag([1e-9, 1e-9, 1.0, 1.0])
    shrinking = np.broadcast_to(features[:, None, :, :2], (count, dim, n, 2))
    for _ in range(5):
        fitted_log_scale = scale_features @ (projection @ np.log(np.abs(residuals) + 1e-300))
        inverse = np.exp(-fitted_log_scale).swapaxes(1, 2)[..., None]
        design = np.concatenate([location_features[:, None] * inverse, shrinking], 3)
        scaled = y.swapaxes(1, 2)[..., None] * inverse
        gram = design.mT @ design
        regularised = gram * (1 + 1e-12 * np.eye(4)) + ridge
        fit = apply_or_nan(np.linalg.solve, regularised, design.mT @ scaled)
        residuals = ((scaled - design @ fit) / inverse)[..., 0].swapaxes(1, 2)
    # The log of a residual is noisy near zero: one scoring step on its size regains the loss.
    log_scale = projection @ np.log(np.abs(residuals) + 1e-300)
    relative = np.abs(residuals) * np.exp(-scale_features @ log_scale)
    log_scale += projection @ ((relative / relative.mean(1, keepdims=True)).clip(max=5) - 1)
    zero = np.zeros((count, dim))
    location = np.stack([fit[:, :, 0, 0], zero, zero, fit[:, :, 1, 0]], 1)
    return location, np.concatenate([log_scale, zero[:, None]], 1)
