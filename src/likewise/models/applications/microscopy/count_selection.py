"""Selection of the number of spots in a frame.

Under the hypothesis of one spot fewer, that spot's position is unidentified, so the likelihood
ratio statistic is not chi-square. Its null distribution comes from the same search on simulated
images.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from likewise.models.applications.microscopy.pixels import (
    PSI,
    WIDTH,
    Pixels,
    get_spots,
    replace_spots,
)
from likewise.models.applications.microscopy.search import SpotFits, SpotSearch
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng

CRITERIA = ("test", "bic", "aic")
#: Above these limits on pixels and on pixels times spots, a test is calibrated on a crop.
_MAX_PIXELS, _MAX_WORK = 64 * 64, 20_000
#: The 1% point of chi-square(5), and the minimum side of a frame that is tested for a trend.
_TREND_CRITICAL_VALUE, _MIN_TREND_SIDE = 15.1, 16
_INITIAL_BATCH_SIZE, _PIXELS_PER_BATCH, _TAIL_REPLICATES = 10, 50_000, 80


@dataclass
class CountSelector:
    """Selects the spots of one frame, and records the model comparisons."""

    search: SpotSearch
    #: One of `CRITERIA`, or the number of spots if that is known.
    criterion: str | int
    alpha: float = 0.01
    seed: int | None = 0
    #: Whether to test for a quadratic background, and to switch `search` to it if significant.
    chooses_background: bool = False
    _logliks: dict[int, float] = field(default_factory=dict)
    _tests: dict[int, tuple[float, float]] = field(default_factory=dict)
    _tail_rates: dict[int, float] = field(default_factory=dict)

    def select_spots(self) -> Array:
        """Return the selected `theta`, with the spots sorted by row and then column."""
        # The Bonferroni threshold over all pixels. Pruning still tests the weakest spot.
        threshold = 2 * np.log(len(self.search.frame.x) / self.alpha)
        start = self._select_background(threshold) if self.chooses_background else None
        fits = self._prune_spots(self.search.add_significant_spots(threshold, start))
        count = fits.count
        while self.criterion != fits.count:
            larger = self.search.add_spot(fits.theta)
            if not self._prefers_larger(larger, fits):
                break
            self.search.check_spot_count(larger.count)
            fits = self.search.fit_from_starts(larger.theta)
        theta = (self._prune_spots(fits) if fits.count > max(count, 1) else fits).theta[0]
        spots = get_spots(theta)
        return replace_spots(theta, spots[np.lexsort(spots[:, :2].T)])

    def tabulate_comparisons(self) -> pd.DataFrame:
        """Return a row per count that was fitted, with its test against one spot fewer."""
        loglik = pd.Series(self._logliks).sort_index().rename_axis("spots")
        df = np.array([self._count_parameters(count) for count in loglik.index])
        table = pd.DataFrame({"loglik": loglik})
        table = table.assign(
            **{c: self._compute_penalty(c) * df - 2 * loglik for c in ("aic", "bic")}
        )
        return table.join(pd.DataFrame(self._tests, ["statistic", "pvalue"], dtype=float).T)

    def _select_background(self, threshold: float) -> SpotFits | None:
        """Select the background, given the spots that exceed `threshold`. Return its fit."""
        constant, quadratic = self.search, self.search.with_trend(True)
        if (side := min(constant.frame.shape)) < _MIN_TREND_SIDE:
            return None
        quadratic_fit = quadratic.add_significant_spots(threshold)
        constant_fit = constant.fit_from_starts(
            replace_spots(quadratic_fit.theta[:, :3], get_spots(quadratic_fit.theta))
        )
        if 2 * (quadratic_fit.loglik[0] - constant_fit.loglik[0]) < _TREND_CRITICAL_VALUE:
            return constant_fit
        # A single broad spot can resemble a quadratic background.
        broad_fit = (
            constant_fit
            if constant_fit.count
            else constant.fit_from_starts(constant.add_spot(constant_fit.theta).theta)
        )
        if broad_fit.theta[0, WIDTH] < side / 4 and broad_fit.loglik[0] > quadratic_fit.loglik[0]:
            return constant_fit
        self.search = quadratic
        return quadratic_fit

    def _prune_spots(self, fits: SpotFits) -> SpotFits:
        while fits.count and not self._prefers_larger(
            fits, smaller := self.search.remove_spot(fits.theta)
        ):
            fits = smaller
        return fits

    def _prefers_larger(self, larger: SpotFits, smaller: SpotFits) -> bool:
        self._logliks |= {fit.count: float(fit.loglik[0]) for fit in (larger, smaller)}
        statistic = max(2 * float(larger.loglik[0] - smaller.loglik[0]), 0.0)
        pvalue = (
            self._compute_pvalue(statistic, smaller.theta[0])
            if self.criterion == "test"
            else np.nan
        )
        self._tests[larger.count] = statistic, pvalue
        if not isinstance(self.criterion, str):
            return larger.count <= self.criterion
        if self.criterion == "test":
            return pvalue <= self.alpha
        added = self._count_parameters(larger.count) - self._count_parameters(smaller.count)
        return statistic > self._compute_penalty(self.criterion) * added

    def _count_parameters(self, count: int) -> int:
        return (
            2
            + len(self.search.frame.trend_basis)
            + 3 * count
            + (count > 0 and not self.search.width)
        )

    def _compute_penalty(self, criterion: str) -> float:
        return 2.0 if criterion == "aic" else float(np.log(len(self.search.frame.x)))

    def _compute_pvalue(self, statistic: float, theta: Array) -> float:
        frame = self.search.frame
        bound = len(frame.x) * (1 + statistic) * np.exp(-statistic / 2)
        if bound < self.alpha / 100:
            return float(bound)
        is_large = len(frame.x) > _MAX_PIXELS or len(frame.x) * len(get_spots(theta)) > _MAX_WORK
        if is_large or self.alpha < 1e-3:
            return self._approximate_tail_pvalue(statistic, theta)
        # Simulation stops as soon as rejection is impossible (Besag and Clifford 1991).
        replicates, completed, exceedances = max(int(np.ceil(2 / self.alpha)), 200) - 1, 0, 0
        while completed < replicates and 1 + exceedances <= self.alpha * (1 + replicates):
            size = min(
                max(completed, _INITIAL_BATCH_SIZE),
                replicates - completed,
                _PIXELS_PER_BATCH // len(frame.x),
            )
            statistics = _simulate_null_statistics(
                frame, theta, self.search.width, size, make_rng(self.seed, completed)
            )
            completed, exceedances = (
                completed + size,
                exceedances + int(np.sum(statistics >= statistic)),
            )
        return (1 + exceedances) / (1 + completed)

    def _approximate_tail_pvalue(self, statistic: float, theta: Array) -> float:
        """Approximate the p-value: peaks above t are Poisson with mean c t^a exp(-t / 2).

        c is proportional to the area, and is estimated from the upper half of the simulated maxima.
        """
        frame, spots = self.search.frame, get_spots(theta)
        width = self.search.width or (theta[WIDTH] if len(spots) else None)
        power = 0.5 if width else 1.0

        def tail_shape(t: Array | float) -> Array:
            return np.maximum(t, 2) ** power * np.exp(-t / 2)

        key = round(4 * np.log(10 * width)) if width else 0
        if key not in self._tail_rates:
            side = int(min(max(40, 12 * (width or 0)), 128))
            corner = [max((size - side) // 2, 0) for size in frame.shape[::-1]]
            crop_shape = min(side, frame.shape[0]), min(side, frame.shape[1])
            y, x = np.indices(crop_shape).reshape(2, -1)
            crop = replace(frame, x=x, y=y, shape=crop_shape, has_trend=False)
            shifted = spots - [*corner, 0]
            inside = ((shifted[:, :2] >= 0) & (shifted[:, :2] <= [x.max(), y.max()])).all(axis=1)
            crop_theta, rng = replace_spots(theta[:3], shifted[inside]), make_rng(self.seed)
            statistics = _simulate_null_statistics(crop, crop_theta, width, _TAIL_REPLICATES, rng)
            median = np.median(statistics)
            rate = np.sum(statistics > median) / tail_shape(np.maximum(statistics, median)).sum()
            self._tail_rates[key] = rate * len(frame.x) / len(x)
        return float(-np.expm1(-self._tail_rates[key] * tail_shape(statistic)))


def _simulate_null_statistics(
    frame: Pixels, theta: Array, width: float | None, count: int, rng: np.random.Generator
) -> Array:
    """Return the ratio statistic for one more spot, in `count` images simulated from `theta`.

    Photons are drawn as Poisson counts, whose skewness gives more false peaks than the normal
    approximation.
    """
    mean = np.tile(frame.mean(theta[None]), (count, 1))
    photons = np.clip(mean, 0, 1e12)
    noise = np.sqrt(mean + theta[PSI] - photons) * rng.standard_normal(mean.shape)
    search = SpotSearch(frame, mean + rng.poisson(photons) - photons + noise, width)
    null = search.fit_from_starts(np.tile(theta, (count, 1)))
    return 2 * (search.add_spot(null.theta).loglik - null.loglik)
