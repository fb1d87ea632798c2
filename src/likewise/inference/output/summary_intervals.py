"""The intervals of a summary: the default ones, or approximations where those would be slow."""

import numpy as np
import pandas as pd
from scipy import special

from likewise.errors import format_truncated_list
from likewise.inference.fitted import FitState
from likewise.inference.higher_order.adjusted import AdjustedFit
from likewise.inference.hypotheses.intervals import FAILED_INTERVAL, Interval
from likewise.inference.methods import compute_confidence_intervals
from likewise.inference.selection import (
    compute_intervals,
    get_correction,
    is_quick_to_profile,
    select_method,
)
from likewise.numerics.reference_distributions import compute_critical_value

TRANSFORMED_WALD = "transformed-wald"
_PROFILING_METHODS = ("lr", "lr-f", "lr-score", "rstar", "adjusted")


def compute_summary_intervals(fit: FitState, level: float, n_jobs: int) -> pd.DataFrame:
    """Return an interval for each free parameter, with its method in the column `method`."""
    targets = fit._resolve_targets(None)
    methods = [select_method(fit, [target]) for target in targets]
    profiled = [index for index, method in enumerate(methods) if method in _PROFILING_METHODS]
    slow = [] if is_quick_to_profile(fit, len(profiled)) else profiled
    bounded = [index for index in slow if np.isfinite(targets[index].limits).any()]
    if is_quick_to_profile(fit, len(bounded)):
        slow, bounded = [index for index in slow if index not in bounded], []
    methods = ["wald" if index in slow else method for index, method in enumerate(methods)]
    frame = compute_intervals(fit, targets, methods, level, n_jobs)
    frame.index = pd.Index([target.name for target in targets])
    source = (
        fit.get_or_build(AdjustedFit).fit if bounded and get_correction(fit) == "adjusted" else fit
    )
    for name in frame.index[bounded]:
        interval = _compute_transformed_wald(source, name, level)
        frame.loc[name, [*Interval._fields, "method"]] = [*interval, TRANSFORMED_WALD]
    if missing := [name for name in frame.index[slow] if frame.loc[name, "lower_end"] == "failed"]:
        frame.attrs["notes"].append(
            "Profiling is slow for this fit. Call confint() for "
            f"{format_truncated_list(missing, 4)}."
        )
    return frame


def fill_bounded_intervals(
    fit: FitState, intervals: pd.DataFrame, names: list[str], level: float
) -> None:
    """Complete a table of t intervals with those of the parameters that have limits."""
    if not names:
        return
    name_list, columns = format_truncated_list(names, 4), list(Interval._fields)
    if is_quick_to_profile(fit, len(names)):
        note = f"Profile intervals are given for {name_list}."
        intervals.loc[names, columns] = compute_confidence_intervals(
            fit, names, level, "profile", {}
        )[columns]
    else:
        note = f"Transformed Wald intervals are given for {name_list}."
        for name in names:
            intervals.loc[name, columns] = list(_compute_transformed_wald(fit, name, level))
    notes = [message for message in intervals.attrs["notes"] if "Profile the others" not in message]
    intervals.attrs["notes"] = [*notes, note]


def _compute_transformed_wald(fit: FitState, name: str, level: float) -> Interval:
    """Return Wald's interval on the log of the distance from one limit, or the logit of two."""
    parameters = fit.model.parameters
    lower, upper = parameters.limits[parameters.index(name)]
    centre, se = fit.params[name], fit.se[name]
    if not (lower < centre < upper and np.isfinite(se)):
        return FAILED_INTERVAL
    sample = fit.model.describe_sample() if fit.meat is None else None
    if name.startswith("sd(") and sample is not None and (sample.group_count or 0) > 1:
        return _compute_sd_interval(centre, se, (sample.group_count or 0) - 1, level)
    below, above = centre - lower, upper - centre
    offsets = compute_critical_value(level, fit.calibration.residual_df) * se * np.array([-1, 1])
    with np.errstate(over="ignore"):
        if np.isinf(upper):
            ends = lower + below * np.exp(offsets / below)
        elif np.isinf(lower):
            ends = upper - above * np.exp(-offsets / above)
        else:
            odds = above / below * np.exp(-offsets / below - offsets / above)
            ends = lower + (upper - lower) / (1 + odds)
    return Interval(float(ends[0]), float(ends[1]), "found", "found")


def _compute_sd_interval(sd: float, se: float, group_df: int, level: float) -> Interval:
    """Treat the variance of a group mean, `sd**2` plus noise, as a scaled chi-square variable."""
    df = max(float(group_df), sd**2 / (2 * se**2))
    total = 2 * sd * se * np.sqrt(df / 2)
    quantiles = special.chdtri(df, [(1 - level) / 2, (1 + level) / 2])
    lower, upper = np.sqrt(np.maximum(sd**2 + total * (df / quantiles - 1), 0))
    return Interval(float(lower), float(upper), "found" if lower else "limit", "found")
