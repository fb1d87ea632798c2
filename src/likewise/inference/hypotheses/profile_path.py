"""Constrained maxima along one quantity, from which profiles and intervals are computed."""

from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from likewise.inference.estimation.maximum import OptimizerResult
from likewise.inference.fitted import FitState
from likewise.inference.hypotheses.statistics import HypothesisStatistics
from likewise.inference.quantities import Quantity
from likewise.numerics.arrays import zero_non_finite

if TYPE_CHECKING:
    pass


class ProfilePath:
    """Constrained fits along one quantity, each started from the nearest one already solved.

    Searches run on an axis `t`: the quantity's working coordinate if it has one, or else its value.
    """

    def __init__(self, fit: FitState, target: Quantity) -> None:
        self.fit, self.target = fit, target
        x, block = fit.maximum.point.x, target.scalar_block
        self.centre = self.to_axis(target.value(x))
        self.axis_limits = (block.lower[0], block.upper[0]) if block else target.limits
        with np.errstate(all="ignore"):
            gradient = zero_non_finite(target.gradient(x))
        if block:
            gradient = np.eye(len(x))[next(iter(target.get_fixing_bounds(target.value(x)) or {}))]
        self.gradient = gradient
        se = np.sqrt(max(gradient @ fit.working_covariance @ gradient, 0.0))
        has_se = se > 0 and not fit.maximum.spectrum.is_unidentified(gradient)
        #: About a standard error along the axis.
        self.step_scale = (
            min(se, 3 * np.linalg.norm(gradient)) if has_se else np.linalg.norm(gradient) / 4
        )
        if fit.status == "separation" and not has_se:
            # The likelihood is flat over the whole distance that the optimiser travelled.
            self.step_scale *= max(1.0, np.linalg.norm(x) / 5)
        self.step_scale = float(self.step_scale or 0.1)
        self._solutions: dict[float, OptimizerResult] = {self.centre: fit.maximum.point}
        self._statistics_cache: dict[float, HypothesisStatistics] = {}

    def clone(self) -> ProfilePath:
        clone = copy(self)
        clone.fit, clone._solutions, clone._statistics_cache = (
            clone_fit(self.fit),
            dict(self._solutions),
            {},
        )
        return clone

    def to_axis(self, value: float) -> float:
        block = self.target.scalar_block
        with np.errstate(all="ignore"):
            return float(block.to_working(np.array([value]))[0]) if block else value

    def from_axis(self, t: float) -> float:
        block = self.target.scalar_block
        with np.errstate(all="ignore"):
            return float(block.to_natural(np.array([t]))[0]) if block else t

    def compute_initial_step(self, se_count: float) -> float:
        """Return a step of `se_count` standard errors, shortened for a nonlinear quantity."""
        step, x = se_count * self.step_scale, self.fit.maximum.point.x
        if self.target.scalar_block or self.target.is_linear:
            return step
        direction, bounds = (
            self.fit.working_covariance @ self.gradient,
            self.fit.maximum.restriction,
        )
        with np.errstate(all="ignore"):
            shifted_x = x + se_count * direction / np.sqrt(self.gradient @ direction)
            actual_step = (
                self.target.value(np.clip(shifted_x, bounds.lower, bounds.upper)) - self.centre
            )
        return actual_step if 0 < actual_step / step < 1 else step

    def evaluate(self, value: float) -> HypothesisStatistics:
        if value not in self._statistics_cache:
            t, constraints = self.to_axis(value), [(self.target, value)]
            # Start from the inner side: a fit farther out may be in another mode.
            low, high = sorted([self.centre, t])
            inner = [
                s for s in self._solutions if low <= s <= high or abs(s - t) < self.step_scale / 4
            ]
            nearest = min(inner or self._solutions, key=lambda s: abs(s - t))
            null = self.fit.maximum.maximize_under(
                constraints, self._solutions[nearest], thorough=False
            )
            if null.point.converged:
                self._solutions[t] = null.point
            self._statistics_cache[value] = replace(
                self.fit.get_statistics(constraints), precomputed_null=null
            )
        return self._statistics_cache[value]

    def confirm_global_maximum(self, value: float) -> bool:
        """Return whether a multistart finds no higher maximum at `value`; cache it if it does."""
        statistics = self.evaluate(value)
        if len(statistics.full.likelihood.get_constrained_starts()) < 2:
            return True
        null = statistics.full.maximize_under(statistics.constraints, statistics.null.point)
        if not null.point.value > statistics.null.point.value + 1e-3:
            return True
        self._statistics_cache = {value: replace(statistics, precomputed_null=null)}
        self._solutions = {self.centre: statistics.full.point, self.to_axis(value): null.point}
        return False


def clone_fit(fit: FitState) -> FitState:
    """Copy `fit` for an independent search, so that results do not depend on `n_jobs`."""
    clone, maximum = copy(fit), copy(fit.maximum)
    vars(maximum).update(spectrum=fit.maximum.spectrum, likelihood=fit.likelihood.clone())
    vars(clone).update(maximum=maximum, meat=fit.meat)
    vars(clone).pop("calibration", None)
    return clone


def get_worker_count(fit: FitState, n_jobs: int) -> int:
    """Return `n_jobs`, or 1 for a partitioned model, which already uses every worker."""
    return 1 if fit.model.is_partitioned else n_jobs


def compute_corrected_root(statistics: HypothesisStatistics) -> float:
    """Return the signed likelihood root, scaled by the calibration."""
    return statistics.root / float(np.sqrt(statistics.eigenvalues[0]))
