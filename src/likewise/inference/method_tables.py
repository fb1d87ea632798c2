"""The test and interval functions by the value of `method`, excluding "auto"."""

from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

import pandas as pd

from likewise.errors import check_choice, check_options
from likewise.inference.fitted import FitState
from likewise.inference.higher_order.adjusted import (
    compute_adjusted_intervals,
    compute_adjusted_wald_intervals,
    run_adjusted_test,
    run_adjusted_wald_test,
)
from likewise.inference.higher_order.cluster_leverage import compute_cr2_intervals, run_cr2_test
from likewise.inference.higher_order.conditional import (
    compute_conditional_intervals,
    run_conditional_test,
)
from likewise.inference.higher_order.denominator_df import (
    compute_kenward_roger_intervals,
    compute_satterthwaite_intervals,
    run_kenward_roger_test,
    run_satterthwaite_test,
)
from likewise.inference.higher_order.least_squares import compute_exact_intervals, run_exact_test
from likewise.inference.higher_order.rstar import compute_rstar_intervals, run_rstar_test
from likewise.inference.hypotheses.bartlett import compute_bartlett_intervals, run_bartlett_test
from likewise.inference.hypotheses.bootstrap import compute_bootstrap_intervals
from likewise.inference.hypotheses.f_calibration import (
    compute_f_profile_intervals,
    run_f_ratio_test,
)
from likewise.inference.hypotheses.intervals import (
    Interval,
    compute_profile_intervals,
    compute_score_intervals,
    compute_wald_intervals,
)
from likewise.inference.hypotheses.separation import (
    compute_ratio_score_intervals,
    run_ratio_score_test,
)
from likewise.inference.hypotheses.test_result import Test
from likewise.inference.hypotheses.testing import (
    run_bootstrap_test,
    run_ratio_test,
    run_score_test,
    run_wald_test,
)
from likewise.inference.quantities import Constraints
from likewise.introspection import get_parameters

#: Each takes `(fit, constraints, alternative)` and keyword-only options.
EXPLICIT_TESTS: Mapping[str, Callable[..., Test]] = {
    "lr": run_ratio_test,
    "wald": run_wald_test,
    "score": run_score_test,
    "lr-score": run_ratio_score_test,
    "lr-f": run_f_ratio_test,
    "bootstrap": run_bootstrap_test,
    "bartlett": run_bartlett_test,
    "rstar": run_rstar_test,
    "conditional": run_conditional_test,
    "cr2": run_cr2_test,
    "exact": run_exact_test,
    "adjusted": run_adjusted_test,
    "adjusted-wald": run_adjusted_wald_test,
    "satterthwaite": run_satterthwaite_test,
    "kenward-roger": run_kenward_roger_test,
}
#: Each takes `(fit, quantities, level)` and keyword-only options. A frame may add columns.
EXPLICIT_INTERVALS: Mapping[str, Callable[..., list[Interval] | pd.DataFrame]] = {
    "profile": compute_profile_intervals,
    "wald": compute_wald_intervals,
    "score": compute_score_intervals,
    "lr-score": compute_ratio_score_intervals,
    "lr-f": compute_f_profile_intervals,
    "bootstrap": compute_bootstrap_intervals,
    "bartlett": compute_bartlett_intervals,
    "rstar": compute_rstar_intervals,
    "conditional": compute_conditional_intervals,
    "cr2": compute_cr2_intervals,
    "exact": compute_exact_intervals,
    "adjusted": compute_adjusted_intervals,
    "adjusted-wald": compute_adjusted_wald_intervals,
    "satterthwaite": compute_satterthwaite_intervals,
    "kenward-roger": compute_kenward_roger_intervals,
}
#: A profile interval inverts the likelihood ratio test, so the two names are synonyms.
_METHOD_ALIASES = {"lr": "profile", "profile": "lr"}
#: Every method accepts these, so that a caller need not know which ones use them.
_COMMON_OPTIONS = ("seed", "n_jobs")
_METHODS_REQUIRING_ML = ("lr", "profile", "score", "lr-score", "bootstrap", "bartlett")
_ML_REFIT_NOTE = "Ratio tests and profiles of fixed effects use a refit by ML, since REML has none."


def bind_method[Result](
    name: str, table: Mapping[str, Callable[..., Result]], options: Mapping[str, Any]
) -> Callable[..., Result]:
    """Return `table[name]` with `options` validated and bound."""
    name = name if name in table else _METHOD_ALIASES.get(name, name)
    check_choice("method", name, table)
    function = table[name]
    accepted_options = [
        p.name for p in get_parameters(function).values() if p.kind is Parameter.KEYWORD_ONLY
    ]
    check_options(options, {*accepted_options, *_COMMON_OPTIONS}, f"option of method {name!r}:")
    bound = {option: value for option, value in options.items() if option in accepted_options}
    return lambda *arguments: function(*arguments, **bound)


def run_test(
    fit: FitState,
    method: str,
    constraints: Constraints,
    alternative: str,
    options: Mapping[str, Any],
) -> Test:
    """Run the test that `method` names, on an ML refit if it requires one."""
    tested_fit = (
        fit.refit_by_ml_if_needed([target for target, _ in constraints])
        if method in _METHODS_REQUIRING_ML
        else fit
    )
    test = bind_method(method, EXPLICIT_TESTS, options)(tested_fit, constraints, alternative)
    test.notes.extend([] if tested_fit is fit else [_ML_REFIT_NOTE])
    return test
