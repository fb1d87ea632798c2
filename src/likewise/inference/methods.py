"""Tests and confidence intervals by the value of `method`, including "auto"."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from likewise.errors import ModelError, check_choice
from likewise.inference.fitted import FitState
from likewise.inference.hypotheses.intervals import FAILED_INTERVAL, Interval
from likewise.inference.hypotheses.test_result import ALTERNATIVES, Test
from likewise.inference.method_tables import (
    EXPLICIT_INTERVALS,
    EXPLICIT_TESTS,
    bind_method,
    run_test,
)
from likewise.inference.quantities import format_constraints, resolve_constraints
from likewise.inference.selection import compute_auto_intervals, run_auto_test
from likewise.numerics.reference_distributions import compute_critical_value

#: The values of `method` for a test or an interval. "lr" and "profile" are synonyms.
Method = Literal[
    "auto",
    "lr",
    "profile",
    "wald",
    "score",
    "lr-score",
    "lr-f",
    "bootstrap",
    "bartlett",
    "rstar",
    "conditional",
    "cr2",
    "exact",
    "adjusted",
    "adjusted-wald",
    "satterthwaite",
    "kenward-roger",
]

TESTS: Mapping[str, Callable[..., Test]] = {"auto": run_auto_test, **EXPLICIT_TESTS}
INTERVALS: Mapping[str, Callable[..., list[Interval] | pd.DataFrame]] = {
    "auto": compute_auto_intervals,
    **EXPLICIT_INTERVALS,
}


def run_hypothesis_test(
    fit: FitState, null: Any, method: str, alternative: str, options: Mapping[str, Any]
) -> Test:
    """Validate the arguments of `Fit.test`, run the test, and attach the status of `fit`."""
    check_choice("alternative", alternative, ALTERNATIVES)
    bind_method(method, TESTS, options)
    constraints = resolve_constraints(fit.model, null, fit.x)
    fit._check_free([target for target, _ in constraints])
    if len(constraints) > 1 and alternative != "two-sided":
        raise ModelError(
            f"alternative={alternative!r} requires a null of one parameter; got {len(constraints)}."
        )
    if fit.status == "not-converged":
        test = Test(method, np.nan, len(constraints), np.nan, "nothing")
    elif method == "auto":
        test = bind_method(method, TESTS, options)(fit, constraints, alternative)
    else:
        test = run_test(fit, method, constraints, alternative, options)
    status = fit.status if test.status == "ok" else test.status
    labels: dict[str, Any] = {
        "null": format_constraints(constraints),
        "method": test.method if method == "auto" and test.method else method,
        "alternative": alternative,
    }
    return replace(test, **labels, status=status, notes=[*fit.status_messages, *test.notes])


def compute_confidence_intervals(
    fit: FitState, names: Any, level: float, method: str, options: Mapping[str, Any]
) -> pd.DataFrame:
    """Validate the arguments of `Fit.confint`, and return its table with the status of `fit`."""
    compute_critical_value(level)
    run, targets = bind_method(method, INTERVALS, options), fit._resolve_targets(names)
    fit._check_free(targets)
    has_failed = fit.status == "not-converged"
    intervals = [FAILED_INTERVAL] * len(targets) if has_failed else run(fit, targets, level)
    frame = (
        intervals
        if isinstance(intervals, pd.DataFrame)
        else pd.DataFrame(intervals, columns=Interval._fields)
    )
    frame.index = pd.Index([target.name for target in targets])
    if fit.status != "ok":
        frame["status"] = fit.status
    frame.attrs.update(method=get_primary_method(frame, method), level=level)
    return fit._attach_status(frame)


def get_primary_method(intervals: pd.DataFrame, method: str) -> str:
    """Return `method`, or for "auto" the method of the first interval."""
    return intervals["method"].iloc[0] if "method" in intervals and len(intervals) else method
