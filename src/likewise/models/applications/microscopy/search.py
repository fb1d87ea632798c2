"""Stepwise addition and removal of spots, vectorised over a batch of images."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from likewise.errors import DataError, TooLargeError
from likewise.models.applications.microscopy.censoring import compute_mills_ratio
from likewise.models.applications.microscopy.likelihood import evaluate_pixels
from likewise.models.applications.microscopy.pixels import (
    BACKGROUND,
    PSI,
    WIDTH,
    Pixels,
    TileIntensity,
    get_spots,
    replace_spots,
)
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, maximize

MAX_SPOTS = 1000
_TRIAL_WIDTHS = np.array([1.0, 1.5, 2.2, 3.3, 5.0, 7.5])
_MAX_REMOVAL_CANDIDATES = 6
_MIN_VARIANCE = 1e-2


@dataclass(frozen=True)
class SpotFits:
    """A batch of fitted parameter vectors with the same number of spots."""

    theta: Array
    loglik: Array

    @property
    def count(self) -> int:
        return get_spots(self.theta).shape[1]


class _FilterResponse(NamedTuple):
    """For a new spot at each pixel: its score statistic and its brightness."""

    scores: Array
    brightness: Array
    width: Array


@dataclass(frozen=True)
class SpotSearch:
    """Fits spots to images that share one pixel grid, and adds and removes spots."""

    frame: Pixels
    #: (images, pixels).
    counts: Array
    #: The spot width, or None to estimate it.
    width: float | None

    def fit_background(self) -> SpotFits:
        terms = np.vstack([np.ones(len(self.frame.x)), self.frame.trend_basis])
        surface = np.linalg.lstsq(terms.T, self.counts.T)[0].T
        mean = surface @ terms
        psi = np.maximum((self.counts - mean).var(axis=1) - mean.min(axis=1), 0)
        width = np.full(len(mean), self.width or 1.0)
        return self.fit_from_starts(np.column_stack([surface[:, 0], psi, width, surface[:, 1:]]))

    def fit_from_starts(self, theta: Array, max_iterations: int = 60) -> SpotFits:
        """Run Fisher scoring from each row of `theta`. Row k is fitted to image k mod images."""
        count = get_spots(theta).shape[1]
        scales, (lower, upper) = self.frame.compute_scales(count), self.frame.compute_bounds(count)
        # Scale unbounded parameters by their size: brightness and psi may need large steps.
        scales = np.where(np.isinf(upper), np.maximum(scales, np.abs(theta).max(axis=0)), scales)
        if self.width or not count:
            lower[WIDTH] = upper[WIDTH] = self.width or 1.0

        def objective(points: Array, rows: Array) -> Evaluation:
            counts = self.counts[rows % len(self.counts)]
            value, gradient, information = evaluate_pixels(
                self.frame, counts, points * scales, True
            )
            # Coincident spots, or a brightness of zero, make the Fisher information singular.
            damped = np.asarray(information) * np.outer(scales, scales) + 1e-2 * np.eye(len(scales))
            return Evaluation(value, gradient * scales, damped)

        options: dict[str, Any] = {
            "tolerance": 0.03,
            "max_iterations": max_iterations,
            "max_step": 2.0,
        }
        result = maximize(objective, theta / scales, lower / scales, upper / scales, **options)
        return SpotFits(result.x * scales, result.value)

    def add_spot(self, theta: Array) -> SpotFits:
        """Return the better fit of a new spot at the highest peak and the best split of a spot."""
        images, peaks = np.arange(len(theta)), self._apply_matched_filter(theta)
        best = peaks.scores.argmax(axis=1)
        new = [self.frame.x[best], self.frame.y[best], peaks.brightness[images, best]]
        starts = [np.column_stack([theta, *new])]
        starts[0][:, WIDTH] = peaks.width
        if get_spots(theta).size:
            scores, halves = self._propose_splits(theta)
            split_index, spots = scores.argmax(axis=1), get_spots(theta).copy()
            spots[images, split_index] = halves[0, images, split_index]
            starts.append(np.hstack([replace_spots(theta, spots), halves[1, images, split_index]]))
        trials = self.fit_from_starts(np.vstack(starts), max_iterations=15)
        better = trials.loglik.reshape(len(starts), -1).argmax(axis=0) * len(theta) + images
        return SpotFits(trials.theta[better], trials.loglik[better])

    def add_significant_spots(self, threshold: float, fits: SpotFits | None = None) -> SpotFits:
        """For one image, add batches of spots whose score statistics exceed `threshold`."""
        fits = fits or self.fit_background()
        while (start := self._propose_spots(fits.theta, threshold)) is not None:
            self.check_spot_count(len(get_spots(start)))
            larger = self.fit_from_starts(start[None], max_iterations=15)
            if not larger.loglik[0] > fits.loglik[0] + threshold / 4:
                break
            fits = larger
        fits = self.fit_from_starts(fits.theta)
        if fits.theta[0, BACKGROUND] + fits.theta[0, PSI] < _MIN_VARIANCE:
            raise DataError(
                "The background has next to no noise, so the likelihood has no maximum. Use raw "
                "counts, not a clipped or rescaled image, or give the camera's gain and offset."
            )
        return fits

    def with_trend(self, has_trend: bool) -> SpotSearch:
        return replace(self, frame=replace(self.frame, has_trend=has_trend))

    def remove_spot(self, theta: Array) -> SpotFits:
        """For one image, return the best fit without one of the spots of lowest Wald statistic."""
        spots, scales = get_spots(theta[0]), self.frame.compute_scales(len(get_spots(theta[0])))
        information = np.asarray(evaluate_pixels(self.frame, self.counts, theta, True).curvature)[0]
        variances = np.diag(
            np.linalg.inv(information + np.diag(1e-9 * np.diag(information) + 1e-6 / scales**2))
        )
        wald = spots[:, 2] ** 2 / get_spots(variances)[:, 2]
        starts = []
        for spot in np.argsort(wald)[: np.clip(np.sum(wald < 30), 1, _MAX_REMOVAL_CANDIDATES)]:
            removed, others = spots[spot], np.delete(spots, spot, axis=0)
            distances = np.hypot(*(others[:, :2] - removed[:2]).T)
            if distances.min(initial=np.inf) < 1.5 * theta[0, WIDTH]:
                nearest = others[distances.argmin()]
                nearest[2] += removed[2]
                nearest[:2] += (removed[:2] - nearest[:2]) * removed[2] / max(nearest[2], 1e-9)
            starts.append(replace_spots(theta[0], others))
        trials = self.fit_from_starts(np.array(starts)) if len(spots) > 1 else self.fit_background()
        best = [trials.loglik.argmax()]
        return SpotFits(trials.theta[best], trials.loglik[best])

    def check_spot_count(self, count: int) -> None:
        if count > (max_count := min(MAX_SPOTS, len(self.frame.x) // 8)):
            raise TooLargeError(
                f"This frame may hold {max_count} spots at most, and it seems to need more. Crop "
                "it, or check that its background is even and that gain= and offset= are right."
            )

    def _propose_spots(self, theta: Array, threshold: float) -> Array | None:
        """Return `theta` with the highest-scoring well-separated candidates added, or None."""
        frame, peaks, spots = (
            self.frame,
            self._apply_matched_filter(theta),
            get_spots(theta[0]).copy(),
        )
        split_scores, halves = self._propose_splits(theta)
        scores, width = np.append(split_scores, peaks.scores), peaks.width[0]
        new = np.vstack([halves[1, 0], np.column_stack([frame.x, frame.y, peaks.brightness[0]])])
        image = frame.to_image(peaks.scores[0], 0.0)
        is_local_maximum = (image == ndimage.maximum_filter(image, 3))[frame.y, frame.x]
        # Defer weak candidates, which may be residuals of strong ones.
        is_candidate = np.append(np.ones(len(spots), bool), is_local_maximum)
        is_candidate &= scores > max(threshold, scores.max() / 25)
        chosen: list[int] = []
        for k in np.flatnonzero(is_candidate)[np.argsort(-scores[is_candidate])][: 4 * MAX_SPOTS]:
            if np.hypot(*(new[chosen, :2] - new[k, :2]).T).min(initial=np.inf) > 3 * width:
                chosen.append(k)
        if not chosen:
            return None
        split = [k for k in chosen if k < len(spots)]
        spots[split] = halves[0, 0, split]
        start = replace_spots(theta[0], np.vstack([spots, new[chosen]]))
        start[WIDTH] = width
        return start

    def _compute_pixel_scores(self, theta: Array) -> tuple[Array, Array]:
        """Return each pixel's score and information for its mean, at a fixed variance."""
        mean = self.frame.mean(theta)
        precision = 1 / (mean + theta[:, PSI, None])
        score = (self.counts - mean) * precision
        if (mask := self.counts >= self.frame.censoring_level).any():
            inverse_sd = np.sqrt(precision[mask])
            z = (mean[mask] - self.frame.censoring_level) * inverse_sd
            ratio = compute_mills_ratio(z)
            score[mask] = ratio * inverse_sd
            precision[mask] *= np.maximum(ratio * (z + ratio), 1e-9)
        return score, precision

    def _apply_matched_filter(self, theta: Array) -> _FilterResponse:
        """Apply a matched filter, at several widths for the first spot if the width is unknown."""
        frame = self.frame
        pixel_score, precision = (
            frame.to_image(part, 0.0) for part in self._compute_pixel_scores(theta)
        )
        widths = [self.width or np.median(theta[:, WIDTH])]
        if not self.width and not get_spots(theta).size:
            widths = list(_TRIAL_WIDTHS[: np.searchsorted(4 * _TRIAL_WIDTHS, max(frame.shape))])
        best = _FilterResponse(
            np.full(self.counts.shape, -1.0), 0 * self.counts, np.zeros(len(theta))
        )
        for width in widths:
            half = int(np.ceil(3 * width))
            kernel = np.exp(-((np.arange(-half, half + 1) / width) ** 2))
            score = np.maximum(_apply_separable_filter(pixel_score, kernel)[:, frame.y, frame.x], 0)
            brightness = score / _apply_separable_filter(precision, kernel**2)[:, frame.y, frame.x]
            better = (score * brightness).max(axis=1) > best.scores.max(axis=1)
            best.scores[better] = (score * brightness)[better]
            best.brightness[better], best.width[better] = brightness[better], width
        return best if len(widths) > 1 else best._replace(width=theta[:, WIDTH])

    def _propose_splits(self, theta: Array) -> tuple[Array, Array]:
        """Return a score statistic for each spot's elongation, and the two spots it implies."""
        spots, (pixel_score, precision) = get_spots(theta), self._compute_pixel_scores(theta)
        score, information = np.zeros(spots.shape[:2], complex), np.full(spots.shape[:2], 1e-12)
        for pixels, tile_spots in self.frame.iterate_tiles(theta):
            tile = TileIntensity(self.frame, pixels, theta, tile_spots)
            quadrupole = tile.shape * (tile.dx + 1j * tile.dy) ** 2
            score[:, tile_spots] += np.einsum("nkm,nm->nk", quadrupole, pixel_score[:, pixels])
            squares = (tile.shape * tile.squared_distance) ** 2 / 2
            information[:, tile_spots] += np.einsum("nkm,nm->nk", squares, precision[:, pixels])
        step = np.sqrt(score / information / np.maximum(spots[..., 2], 1e-9))
        step *= theta[:, WIDTH, None] / np.maximum(np.abs(step), 1)
        offset = np.stack([step.real, step.imag, 0 * step.real], axis=-1)
        halves = np.stack([spots + offset, spots - offset]) * [1, 1, 0.5]
        return np.abs(score) ** 2 / information, halves


def _apply_separable_filter(images: Array, kernel: Array) -> Array:
    for axis in (-1, -2):
        images = ndimage.correlate1d(images, kernel, axis, mode="constant")
    return images
