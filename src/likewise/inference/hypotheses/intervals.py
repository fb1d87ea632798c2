"""Confidence intervals by test inversion, with a status label for each endpoint."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from likewise.inference.fitted import FitState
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
from likewise.numerics.roots import EndpointStatus, find_root
from likewise.report.progress import iterate_with_progress

#: A statistic on the scale of the signed root, as a function of the restricted fit.
SignedRootFunction = Callable[[HypothesisStatistics], float]


class Interval(NamedTuple):
    """Each end is `found`, at the parameter's `limit`, `unbounded`, or `failed` (and then NaN)."""

    lower: float
    upper: float
    lower_end: EndpointStatus
    upper_end: EndpointStatus


FAILED_INTERVAL = Interval(np.nan, np.nan, "failed", "failed")


def compute_profile_intervals(
    fit: FitState, targets: list[Quantity], level: float, *, n_jobs: int = 1
) -> list[Interval]:
    """Return the intervals that invert the likelihood ratio test."""
    return invert_tests(fit, targets, level, compute_corrected_root, n_jobs)


def compute_score_intervals(
    fit: FitState, targets: list[Quantity], level: float, *, n_jobs: int = 1
) -> list[Interval]:
    """Return the intervals that invert the score test."""

    def compute_root(statistics: HypothesisStatistics) -> float:
        # Reject every value at which the information is not positive definite.
        score = statistics.score
        return float(
            np.sign(statistics.constraint_residuals[0])
            * np.sqrt(np.inf if np.isnan(score) else score)
        )

    return invert_tests(fit, targets, level, compute_root, n_jobs)


def compute_wald_intervals(fit: FitState, targets: list[Quantity], level: float) -> list[Interval]:
    """Return symmetric intervals from the standard errors."""
    cutoff = compute_critical_value(level, fit.calibration.residual_df)
    pairs = [
        (target.value(fit.x), cutoff * fit.compute_standard_error(target)) for target in targets
    ]
    return [
        Interval(centre - half_width, centre + half_width, "found", "found")
        if np.isfinite(half_width)
        else FAILED_INTERVAL
        for centre, half_width in pairs
    ]


def invert_test(
    path: ProfilePath,
    root: SignedRootFunction,
    cutoff: tuple[float, float],
    root_at_estimate: float = 0.0,
    **options: Any,
) -> Interval:
    """Return the interval on which `root` runs from `cutoff[0]` (lower) to `-cutoff[1]`.

    `root_at_estimate` is the statistic at the estimate, which is not zero for r*.
    """
    ends = []
    for side, side_cutoff in zip((-1, 1), cutoff, strict=True):
        if side_cutoff + side * root_at_estimate >= 0:
            ends.append(
                find_interval_end(path, root, side, side_cutoff, root_at_estimate, **options)
            )
        else:
            ends.append(
                find_interval_end(path, root, -side, -side_cutoff, root_at_estimate, **options)
            )
    (lower, lower_end), (upper, upper_end) = ends
    return Interval(lower, upper, lower_end, upper_end)


def find_interval_end(
    path: ProfilePath,
    root: SignedRootFunction,
    side: int,
    cutoff: float,
    root_at_estimate: float = 0.0,
    **options: Any,
) -> tuple[float, EndpointStatus]:
    """Return the nearest value above (`side` 1) or below the estimate with |root| = `cutoff`."""
    target, fit = path.target, path.fit
    limit = target.limits[side > 0]
    is_increasing = path.from_axis(path.axis_limits[1]) > path.from_axis(path.axis_limits[0])
    direction = side if is_increasing else -side
    end = path.axis_limits[direction > 0]
    if path.centre == end or fit.get_estimate(target) == limit:
        return limit, "limit" if np.isfinite(end) or np.isfinite(limit) else "unbounded"
    if not np.isfinite(path.centre):
        return np.nan, "failed"

    # Separated data can leave a profile flat until the arithmetic overflows.
    flat_distance = np.inf
    if fit.status == "separation" and np.isinf(end):
        flat_distance = 2 * np.linalg.norm(path.gradient) * max(np.linalg.norm(fit.x), 10)
    is_unbounded = False

    def compute_excess(t: float) -> float:
        nonlocal is_unbounded
        value = path.from_axis(t)
        if value == limit and t != end:
            return -cutoff
        statistics = path.evaluate(value)
        if statistics.ratio < -0.01:
            return np.nan
        if statistics.ratio < 1e-6 and abs(t - path.centre) > flat_distance:
            is_unbounded = True
            return 0.0
        difference = -side * root(statistics) - cutoff
        # An unconverged fit bounds the ratio above: it can accept a value, but not reject it.
        is_reliable = statistics.null.point.converged or np.isinf(statistics.ratio)
        return difference if is_reliable or difference < 0 else np.nan

    initial_excess = -side * root_at_estimate - cutoff
    options = {"tolerance": max(1e-6, fit.maximum.likelihood.tolerance), **options}
    for _ in range(3):
        step = path.compute_initial_step(direction * max(-initial_excess, 0.1))
        t, label = find_root(compute_excess, path.centre, initial_excess, step, end, **options)
        if is_unbounded:
            t, label = end, "unbounded"
        if label != "found" or path.confirm_global_maximum(path.from_axis(t)):
            break
    value = path.from_axis(t)
    return value, "limit" if label == "unbounded" and np.isfinite(value) else label


def invert_tests(
    fit: FitState, targets: list[Quantity], level: float, root: SignedRootFunction, n_jobs: int
) -> list[Interval]:
    """Return for each quantity the values at which `root` is within its critical value."""
    cutoff = compute_critical_value(level, fit.calibration.residual_df)

    def find_end(task: tuple[FitState, Quantity, int]) -> tuple[float, EndpointStatus]:
        local_fit, target, side = task
        return find_interval_end(ProfilePath(local_fit, target), root, side, cutoff)

    tasks = (
        (clone_fit(fit.refit_by_ml_if_needed([t])), t, side) for t in targets for side in (-1, 1)
    )
    results = parallel_map(find_end, tasks, get_worker_count(fit, n_jobs))
    ends = list(iterate_with_progress(results, "Intervals", 2 * len(targets)))
    pairs = zip(ends[::2], ends[1::2], strict=True)
    return [
        Interval(lower, upper, lower_label, upper_label)
        for (lower, lower_label), (upper, upper_label) in pairs
    ]
