"""The pixels of one frame, and their mean intensity under a set of spots.

`theta` has one row per parameter vector of a batch: background, psi and width, five trend
coefficients if the background is quadratic, and then x, y and brightness for each spot.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import ndimage

from likewise.errors import DataError
from likewise.numerics.arrays import Array

BACKGROUND, PSI, WIDTH = range(3)
#: The coefficients of a quadratic background.
TREND_NAMES = tuple(f"background_{term}" for term in ("x", "y", "xx", "xy", "yy"))
#: The minimum width of a spot, in pixels.
MIN_WIDTH = 0.5
#: At this many widths a spot has fallen to 1e-11 of its peak.
SUPPORT_RADIUS = 5.0
_TILE_SIZE = 40
#: How far beyond the outermost pixels the centre of a spot may lie.
_MARGIN = 1.5


def count_shared_parameters(size: int) -> int:
    """Return how many of the `size` entries of `theta` precede the spots."""
    return 3 + len(TREND_NAMES) if size % 3 else 3


def get_spots(theta: Array) -> Array:
    """Return a view of the spot parameters in `theta`, shaped (..., spots, 3)."""
    spot_parameters = theta[..., count_shared_parameters(theta.shape[-1]) :]
    return spot_parameters.reshape(*theta.shape[:-1], spot_parameters.shape[-1] // 3, 3)


def replace_spots(theta: Array, spots: Array) -> Array:
    """Return the shared parameters of `theta` followed by `spots`."""
    first = theta[..., : count_shared_parameters(theta.shape[-1])]
    return np.concatenate([first, spots.reshape(*theta.shape[:-1], -1)], axis=-1)


def detect_hot_pixels(image: Array, width: float | None) -> Array:
    """Flag pixels too bright relative to their neighbours to be a spot, such as cosmic rays."""
    neighbour_ratio = np.exp(-1 / min(width or np.inf, 0.7) ** 2)
    excess = np.nan_to_num(image - np.median(image[~np.isnan(image)]))
    noise = np.sqrt(np.median(np.diff(excess) ** 2) + 1 + neighbour_ratio * np.abs(excess))
    cross = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
    brightest_neighbour = ndimage.maximum_filter(excess, footprint=cross, mode="mirror")
    return np.maximum(brightest_neighbour, 0) + 2 * noise < neighbour_ratio * excess


@dataclass(frozen=True)
class Pixels:
    """`x` is the column and `y` the row of each pixel that has a count, from 0."""

    x: Array
    y: Array
    counts: Array
    shape: tuple[int, int]
    has_trend: bool = False
    #: A count at or above this level is saturated: it is known only to have reached the level.
    censoring_level: float = np.inf

    @classmethod
    def from_image(cls, image: Array, censoring_level: float = np.inf) -> Pixels:
        y, x = np.nonzero(~np.isnan(image))
        counts = image[y, x].astype(float)
        if len(counts) < 25 or np.ptp(counts) == 0:
            raise DataError("A frame needs 25 or more pixels with counts that are not all equal.")
        return cls(x, y, counts, image.shape, censoring_level=censoring_level)

    def crop_around(self, centre: Array, radius: float) -> Pixels:
        """Return the pixels within `radius` of `centre` on both axes, keeping their coordinates."""
        kept = (np.abs(self.x - centre[0]) <= radius) & (np.abs(self.y - centre[1]) <= radius)
        return replace(self, x=self.x[kept], y=self.y[kept], counts=self.counts[kept])

    def to_image(self, values: Array, missing: float = np.nan) -> Array:
        grid = np.full((*values.shape[:-1], *self.shape), missing)
        grid[..., self.y, self.x] = values
        return grid

    def compute_bounds(self, count: int) -> tuple[Array, Array]:
        rows, columns = self.shape
        unbounded = np.full(len(self.trend_basis), np.inf)
        lower = [-np.inf, 0, MIN_WIDTH, *-unbounded, *[-_MARGIN, -_MARGIN, 0] * count]
        spot = [columns - 1 + _MARGIN, rows - 1 + _MARGIN, np.inf]
        return np.array(lower), np.array(
            [np.inf, np.inf, max(self.shape) / 2, *unbounded, *spot * count]
        )

    def compute_scales(self, count: int) -> Array:
        """Return the typical scale of each parameter, for `count` spots."""
        noise = self._noise_scale
        return np.array(
            [noise, noise**2, 1, *[noise] * len(self.trend_basis), *[1, 1, 10 * noise] * count]
        )

    @cached_property
    def trend_basis(self) -> Array:
        """The basis (terms, pixels) of a quadratic background. Each term has mean about zero."""
        if not self.has_trend:
            return np.empty((0, len(self.x)))
        u, v = 2 * self.x / (self.shape[1] - 1) - 1, 2 * self.y / (self.shape[0] - 1) - 1
        return np.array([u, v, u * u - 1 / 3, u * v, v * v - 1 / 3])

    def mean(self, theta: Array) -> Array:
        mean = np.empty((len(theta), len(self.x)))
        for pixels, spots in self.iterate_tiles(theta):
            mean[:, pixels] = TileIntensity(self, pixels, theta, spots).mean
        return mean

    def iterate_tiles(self, theta: Array) -> Iterator[tuple[Array, Array]]:
        """Yield each tile's pixel indices, and the spots that overlap it in any row of `theta`."""
        centres, radius = get_spots(theta)[..., :2], SUPPORT_RADIUS * theta[:, WIDTH, None, None]
        low, high = (centres - radius).min(axis=0), (centres + radius).max(axis=0)
        for pixels, first, last in self._tiles:
            yield pixels, np.flatnonzero(((high >= first) & (low <= last)).all(axis=1))

    @cached_property
    def _tiles(self) -> list[tuple[Array, Array, Array]]:
        coordinates = np.column_stack([self.x, self.y])
        tile_column, tile_row = ((coordinates - coordinates.min(axis=0)) // _TILE_SIZE).T
        keys = tile_row * (tile_column.max() + 1) + tile_column
        order = np.argsort(keys, kind="stable")
        parts = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
        return [
            (part, coordinates[part].min(axis=0), coordinates[part].max(axis=0)) for part in parts
        ]

    @cached_property
    def _noise_scale(self) -> float:
        return max(float(np.median(np.abs(np.diff(self.counts)))), 1.0)


class TileIntensity:
    """The mean of one tile, and its derivatives in the parameters at `columns`."""

    def __init__(self, frame: Pixels, pixels: Array, theta: Array, spots: Array) -> None:
        self.trend_basis, self.shared_count = (
            frame.trend_basis[:, pixels],
            count_shared_parameters(theta.shape[1]),
        )
        spot_columns = self.shared_count + 3 * spots[:, None] + np.arange(3)
        self.columns = np.append(np.arange(self.shared_count), spot_columns)
        x, y, self.brightness = np.moveaxis(get_spots(theta)[:, spots], -1, 0)[..., None]
        self.width = theta[:, WIDTH, None, None]
        self.dx, self.dy = (frame.x[pixels] - x) / self.width, (frame.y[pixels] - y) / self.width
        self.squared_distance = self.dx**2 + self.dy**2
        # The floor keeps products of these clear of subnormal numbers, which are slow.
        self.shape = np.exp(-np.minimum(self.squared_distance, 100))
        self.mean = theta[:, BACKGROUND, None] + (self.brightness.mT @ self.shape)[:, 0]
        if frame.has_trend:
            self.mean += theta[:, 3 : self.shared_count] @ self.trend_basis
        self.variance = self.mean + theta[:, PSI, None]

    @cached_property
    def jacobian(self) -> Array:
        """The derivatives of the mean, shaped (batch, columns, pixels)."""
        d_offset = 2 * self.brightness / self.width * self.shape
        jacobian = np.empty((len(d_offset), len(self.columns), d_offset.shape[-1]))
        jacobian[:, BACKGROUND], jacobian[:, PSI] = 1, 0
        jacobian[:, WIDTH] = np.einsum("nkm,nkm->nm", d_offset, self.squared_distance)
        jacobian[:, 3 : self.shared_count], spot_jacobian = (
            self.trend_basis,
            jacobian[:, self.shared_count :],
        )
        np.multiply(d_offset, self.dx, out=spot_jacobian[:, 0::3])
        np.multiply(d_offset, self.dy, out=spot_jacobian[:, 1::3])
        spot_jacobian[:, 2::3] = self.shape
        return jacobian

    def compute_weighted_hessian(self, weights: Array) -> Array:
        """Return the Hessian of the mean, summed over the pixels with `weights`."""
        width, weighted = self.width[..., None], (self.shape * weights[:, None])[:, :, None]
        # Derivatives of the log of a spot's shape, in its x and y and in the width.
        logs = np.stack([self.dx, self.dy, self.squared_distance], axis=2) * (2 / width)
        first = logs @ weighted.mT
        second = (logs * weighted) @ logs.mT
        second -= np.diag([2.0, 2, 0]) * weighted.sum(axis=-1, keepdims=True) / width**2
        cross = first / width * np.array([[0, 0, 2], [0, 0, 2], [0, 0, 1.5]])
        second = (second - cross - cross.mT) * self.brightness[..., None]
        blocks = np.block([[second, first], [first.mT, np.zeros((*first.shape[:2], 1, 1))]])
        x_columns = np.arange(self.shared_count, len(self.columns), 3)
        indices = np.column_stack(
            [x_columns, x_columns + 1, np.full_like(x_columns, WIDTH), x_columns + 2]
        )
        total = np.zeros((len(weights), len(self.columns), len(self.columns)))
        batch_index = np.arange(len(total))[:, None, None, None]
        np.add.at(total, (batch_index, indices[:, :, None], indices[:, None]), blocks)
        return total
