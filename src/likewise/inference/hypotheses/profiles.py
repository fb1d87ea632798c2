"""Profile likelihoods of one or two quantities on a grid."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from likewise.errors import ModelError, NotApplicableError
from likewise.inference.estimation.maximum import OptimizerResult
from likewise.inference.fitted import FitState
from likewise.inference.hypotheses.intervals import find_interval_end
from likewise.inference.hypotheses.profile_path import (
    ProfilePath,
    clone_fit,
    compute_corrected_root,
    get_worker_count,
)
from likewise.inference.hypotheses.statistics import HypothesisStatistics
from likewise.inference.quantities import Quantity
from likewise.numerics.parallel import parallel_map
from likewise.numerics.reference_distributions import compute_critical_value
from likewise.report.summary import Reportable, Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Profile(Reportable):
    """A profile likelihood. `table` holds `loglik` and the calibrated ratio `statistic`."""

    names: list[str]
    table: pd.DataFrame
    estimate: list[float]
    se: list[float]
    residual_df: float
    status: str
    notes: list[str] = field(default_factory=list)

    def summary(self) -> Summary:
        title = f"Profile likelihood of {' and '.join(self.names)}"
        return Summary(title, {"Status": self.status}, {"": self.table}, self.notes)

    def plot(self, levels: tuple[float, ...] = (0.8, 0.95, 0.99)) -> Figure:
        """Plot the profile with its Wald parabola and cut-offs, or contours for two quantities."""
        from likewise.report.plots import fit_plots

        title = "" if self.status == "ok" else f"Status: {self.status}"
        if len(self.names) == 2:
            cutoffs = {
                level: _compute_joint_cutoff(level, self.residual_df) for level in sorted(levels)
            }
            return fit_plots.plot_contours(self.table["statistic"], self.estimate, cutoffs, title)
        cutoffs = {level: compute_critical_value(level, self.residual_df) ** 2 for level in levels}
        return fit_plots.plot_profile(
            self.table["statistic"], self.estimate[0], self.se[0], cutoffs, title
        )


def compute_profile(
    fit: FitState, targets: list[Quantity], points: int | None, values: Any, n_jobs: int = 1
) -> Profile:
    """Tabulate one or two quantities at `values`, or on `points` that cover their intervals."""
    if len(targets) not in (1, 2):
        raise ModelError(f"profile() requires 1 or 2 quantities; got {len(targets)}.")
    slices = [ProfilePath(fit, target) for target in targets]
    if values is None:
        grids = [
            _make_grid(path, points or (31, 17)[len(targets) - 1], len(targets)) for path in slices
        ]
    else:
        grids = [
            np.sort(np.asarray(grid, float)) for grid in ([values] if len(targets) == 1 else values)
        ]
    path, sorted_values, n_jobs = (
        slices[0],
        _sort_by_distance(grids[0], slices[0]),
        get_worker_count(fit, n_jobs),
    )
    if len(targets) == 1:
        sides = [
            [v for v in sorted_values if (path.to_axis(v) > path.centre) == up] for up in (0, 1)
        ]
        parts = parallel_map(_profile_one_side, [(path.clone(), side) for side in sides], n_jobs)
    else:
        ridges = [(first, path.evaluate(first).null.point) for first in sorted_values]
        get_second_grid = (
            _make_ridge_grid_function(path, slices[1], grids[1])
            if values is None
            else lambda ridge_point: grids[1]
        )
        tasks = (
            (clone_fit(fit), targets, get_second_grid(ridge_point), first, ridge_point)
            for first, ridge_point in ridges
        )
        parts = parallel_map(_profile_second_quantity, tasks, n_jobs)
    rows = {point_key: row for part in parts for point_key, row in part.items()}
    names = [target.name for target in targets]
    table = pd.DataFrame.from_dict(rows, "index").sort_index().rename_axis(names)
    x = fit.maximum.point.x
    estimate, se = [t.value(x) for t in targets], [fit.compute_standard_error(t) for t in targets]
    return Profile(
        names, table, estimate, se, fit.calibration.residual_df, fit.status, fit.status_messages
    )


def _make_ridge_grid_function(
    first: ProfilePath, second: ProfilePath, grid: np.ndarray
) -> Callable[[OptimizerResult], np.ndarray]:
    """Return a function that gives the second quantity's grid at a point of the ridge.

    If the estimates are highly correlated, a fixed `grid` would miss the narrow confidence region.
    """
    gradients = np.array([path.gradient for path in (first, second)])
    with np.errstate(all="ignore"):
        covariance = gradients @ first.fit.working_covariance @ gradients.T
        width = np.sqrt(1 - covariance[0, 1] ** 2 / (covariance[0, 0] * covariance[1, 1]))
    if not 0 < width < 0.5:
        return lambda point: grid
    half_width = 5.5 * width * second.step_scale

    def make_grid(point: OptimizerResult) -> np.ndarray:
        middle = second.to_axis(second.target.value(point.x)) if point.converged else second.centre
        positions = np.clip(
            middle + np.linspace(-half_width, half_width, len(grid)), *second.axis_limits
        )
        return np.unique([second.from_axis(t) for t in positions])

    return make_grid


def _profile_one_side(task: tuple[ProfilePath, list[float]]) -> dict[Any, dict[str, float]]:
    """Return the profile at values on one side of the estimate, nearest first."""
    path, values = task
    return {
        v: {
            **_make_profile_row(statistics := path.evaluate(v)),
            "signed_root": compute_corrected_root(statistics),
        }
        for v in values
    }


def _profile_second_quantity(
    task: tuple[FitState, list[Quantity], np.ndarray, float, OptimizerResult],
) -> dict[Any, Any]:
    """Return the profile along the second quantity, in both directions from the ridge."""
    fit, targets, grid, first, ridge = task
    ridge = ridge if ridge.converged else fit.maximum.point
    middle, rows = targets[1].value(ridge.x), {}
    for side in (grid[grid >= middle], grid[grid < middle][::-1]):
        start_point = ridge
        for second in side:
            constraints = [(targets[0], first), (targets[1], float(second))]
            null = fit.maximum.maximize_under(constraints, start_point, thorough=False)
            start_point = null.point if null.point.converged else start_point
            rows[first, second] = _make_profile_row(
                replace(fit.get_statistics(constraints), precomputed_null=null)
            )
    return rows


def _make_profile_row(statistics: HypothesisStatistics) -> dict[str, float]:
    point = statistics.null.point
    if np.isfinite(point.value) and not point.converged:
        return {"loglik": np.nan, "statistic": np.nan}
    ratio = max(statistics.ratio, 0.0)
    return {"loglik": point.value, "statistic": ratio / statistics.eigenvalues.mean()}


def _sort_by_distance(grid: np.ndarray, path: ProfilePath) -> list[float]:
    return sorted(grid.tolist(), key=lambda value: abs(path.to_axis(value) - path.centre))


def _make_grid(path: ProfilePath, points: int, dimensions: int) -> np.ndarray:
    """Return values that extend past the 99% cut-off, or 8 step scales if there is none."""
    half_width = compute_critical_value(
        (0.995, 0.999)[dimensions - 1], path.fit.calibration.residual_df
    )
    ends = [
        find_interval_end(path, compute_corrected_root, side, half_width, tolerance=0.05)[0]
        for side in (-1, 1)
    ]
    low, high = sorted(path.to_axis(end) for end in ends)
    low = low if np.isfinite(low) else min(path.centre, high) - 8 * path.step_scale
    high = high if np.isfinite(high) else max(path.centre, low) + 8 * path.step_scale
    if not np.isfinite([low, high]).all():
        raise NotApplicableError(f"The profile of {path.target.name} could not be followed.")
    grid = np.array([path.from_axis(t) for t in np.linspace(low, high, points)])
    return np.unique(grid[np.isfinite(grid)])


def _compute_joint_cutoff(level: float, residual_df: float) -> float:
    """Return the `level` quantile of chi-square(2), or of twice F(2, `residual_df`)."""
    cutoff = -2 * np.log1p(-level)
    return float(cutoff if np.isinf(residual_df) else residual_df * np.expm1(cutoff / residual_df))
