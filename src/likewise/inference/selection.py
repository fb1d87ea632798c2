"""The selection rule for `method="auto"`, shared by tests, intervals, tables and means."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from likewise.errors import NotApplicableError, TooLargeError
from likewise.inference.fitted import FitState
from likewise.inference.higher_order.adjusted import AdjustedFit
from likewise.inference.higher_order.canonical import CANONICAL_FORM, SKOVGAARD_EXACT_FORM
from likewise.inference.higher_order.cluster_leverage import BiasReducedWald, supports_cr2
from likewise.inference.higher_order.denominator_df import has_free_coefficients
from likewise.inference.higher_order.forms import require_regular_fit
from likewise.inference.higher_order.least_squares import is_sigma
from likewise.inference.hypotheses.f_calibration import needs_f_calibration
from likewise.inference.hypotheses.intervals import Interval
from likewise.inference.hypotheses.nonregular import run_nonregular_test
from likewise.inference.hypotheses.regularity import count_df, requires_bootstrap, select_at_limits
from likewise.inference.hypotheses.test_result import Test
from likewise.inference.hypotheses.testing import Adjustment
from likewise.inference.method_tables import EXPLICIT_INTERVALS, bind_method, run_test
from likewise.inference.quantities import Constraints, Quantity
from likewise.inference.sample_structure import SampleStructure

#: With more rows for each parameter, or groups for each coefficient and two more, a likelihood
#: ratio test at 5% rejects under about 5.5%, and needs no correction.
_ROWS_PER_PARAMETER, _GROUPS_PER_COEFFICIENT = 40, 20
#: A Gaussian mixed model of up to this many rows is refitted by REML however many its groups.
_MAX_REFITTED_ROWS = 10_000
#: The limits of `is_quick_to_profile`: parameters, and work without and with latent terms.
_MAX_PROFILED_PARAMETERS, _MAX_ROW_WORK, _MAX_LATENT_WORK = 25, 30_000, 120_000
#: The fixed cost of evaluating a likelihood with latent terms, as a number of rows.
_LATENT_OVERHEAD_ROWS = 1500
#: The relative cost of a non-Gaussian field or series, whose mode is found at every evaluation.
_LATENT_FIELD_COST = 8


def select_method(fit: FitState, targets: Sequence[Quantity]) -> str:
    """Return the method that `auto` uses for an interval or a joint test of these quantities."""
    correction = get_correction(fit)
    is_linear = correction != "lr" and all(_is_linear(fit, target) for target in targets)
    match correction:
        case "exact":
            return "exact" if is_linear or is_sigma(targets) else "adjusted"
        case "adjusted" if is_linear and _are_coefficients(fit, targets):
            adjusted = fit.get_or_build(AdjustedFit)
            if not adjusted.holds_variances and is_quick_to_profile(fit):
                return "adjusted"
            return "satterthwaite" if adjusted.is_reml else "adjusted-wald"
        case "cr2":
            are_coefficients = all(
                fit.get_or_build(BiasReducedWald).compute_contrast(t) is not None for t in targets
            )
            return "cr2" if is_linear and are_coefficients else "lr"
        case "lr-score" if any(np.isfinite(target.limits).any() for target in targets):
            return "lr"
        case _:
            return correction


def select_test_method(fit: FitState, constraints: Constraints) -> str:
    """As `select_method`, but allowing for a null that is singular or on a boundary."""
    limit_count = len(select_at_limits(constraints))
    # Away from zero and the limits, a grouping term cannot vanish: that saves a restricted fit.
    is_regular = get_correction(fit) == "exact" or (
        get_correction(fit) == "adjusted"
        and not (fit.get_or_build(AdjustedFit).is_unreplicated or limit_count)
        and all(value for _, value in constraints)
    )
    if not is_regular and requires_bootstrap(fit, constraints):
        return "bootstrap"
    if limit_count > (get_correction(fit) == "adjusted") or count_df(fit, constraints) < len(
        constraints
    ):
        return "lr"
    return select_method(fit, [target for target, _ in constraints])


def get_correction(fit: FitState) -> str:
    """Return the cached result of `select_correction`."""
    if fit._correction is None:
        fit._correction = select_correction(fit)
    return fit._correction


def select_correction(fit: FitState) -> str:
    """Return the family of methods that suits a fit, by the name of its main member."""
    model, kind = fit.model, fit.estimates.kind
    if fit.status == "not-converged" or model.is_partitioned or not fit.df:
        return "lr"
    if kind == "empirical" and needs_f_calibration(fit):
        return "lr-f"
    if supports_cr2(fit):
        return "cr2"
    # The ratio test of any other likelihood is calibrated by its sandwich or its design.
    if kind not in ("full", "restricted", "partial") or fit.clusters is not False:
        return "lr"
    if (sample := model.describe_sample()) is None or fit.meat is not None:
        return "lr"
    gaussian_model = model.build_gaussian_model()
    if gaussian_model is not None and gaussian_model.has_independent_rows:
        return "exact" if has_free_coefficients(fit) else "adjusted"
    has_few_rows = sample.informative_rows < _ROWS_PER_PARAMETER * fit.df
    if gaussian_model is not None:
        is_small = fit.nobs <= _MAX_REFITTED_ROWS and not fit.likelihood.is_expensive
        needs_reml = kind == "restricted" or is_small or _has_few_groups(fit, sample)
        return "adjusted" if needs_reml else "lr"
    coefficient_errors = fit.se.iloc[model.parameters.rows[0]]
    has_errors = not len(coefficient_errors) or coefficient_errors.notna().any()
    can_adjust = bool(sample.build_working_model and has_errors and fit.status != "separation")
    if sample.group_count is not None:
        return "adjusted" if can_adjust and (has_few_rows or _has_few_groups(fit, sample)) else "lr"
    if not has_few_rows:
        return "lr"
    if fit.status == "separation":
        return "lr-score"
    form = _find_rstar_form(fit, sample)
    # A sum over the support of each count, or r* for many parameters, is slow to invert.
    if can_adjust and (form in (None, SKOVGAARD_EXACT_FORM) or not is_quick_to_profile(fit)):
        return "adjusted"
    return "rstar" if form else "lr"


def is_quick_to_profile(fit: FitState, count: int | None = None) -> bool:
    """Return whether `count` profile intervals, by default all, take about a second or less."""
    count = fit.df if count is None else count
    if count > _MAX_PROFILED_PARAMETERS or fit.likelihood.is_expensive:
        return False
    sample, row_count = fit.model.describe_sample(), len(fit.model.observations.rows)
    if sample is not None and sample.group_count is not None:
        work: float = count * fit.df * (row_count + _LATENT_OVERHEAD_ROWS)
        if sample.group_count == 1 and fit.model.build_gaussian_model() is None:
            work *= _LATENT_FIELD_COST
        # Under separation every restricted fit integrates over an almost flat likelihood.
        return work <= _MAX_LATENT_WORK and fit.status != "separation"
    # Near a boundary Wald intervals mislead at any size, so more work is justified there.
    work = row_count * count * max(1.0, fit.df / _MAX_PROFILED_PARAMETERS)
    return work <= _MAX_ROW_WORK * (10 if fit.status == "boundary" else 1)


def _has_few_groups(fit: FitState, sample: SampleStructure) -> bool:
    coefficient_count = len(fit.model.parameters.blocks[0].names)
    return (sample.group_count or np.inf) < _GROUPS_PER_COEFFICIENT * (coefficient_count + 2)


def _is_linear(fit: FitState, target: Quantity) -> bool:
    """Return whether `target` is a coefficient, or an expression such as "a - b"."""
    if target.is_linear or target.index is not None:
        return target.is_linear
    gradient = target.gradient(fit.x)
    is_used, size = gradient != 0, len(fit.model.parameters.blocks[0].lower)
    if is_used[size:].any() or not is_used.any():
        return False
    shifted_gradient = target.gradient(fit.x + is_used * np.sin(np.arange(len(fit.x)) + 1.0))
    return bool(np.abs(shifted_gradient - gradient).max() < 1e-7 * np.abs(gradient).max())


def _are_coefficients(fit: FitState, targets: Sequence[Quantity]) -> bool:
    indices = fit.get_or_build(AdjustedFit).working_model.variance_indices
    return not any(target.gradient(fit.x)[indices].any() for target in targets)


def _find_rstar_form(fit: FitState, sample: SampleStructure) -> str | None:
    """Return the form of r* that needs no simulation, or None if there is none for this fit."""
    try:
        require_regular_fit(fit)
        if sample.is_canonical:
            return CANONICAL_FORM
        with np.errstate(all="ignore"):
            canonical = fit.model.build_canonical_parameter(fit.x[None])
    except NotApplicableError, TooLargeError:
        return None
    return canonical.form if canonical else None


def _resolve_method(fit: FitState, method: str) -> tuple[str, dict[str, Any]]:
    """Return the explicit method and options that compute a choice of `select_method`."""
    if method == "satterthwaite":
        return "adjusted-wald", {}
    sample = fit.model.describe_sample() if method == "rstar" else None
    return method, {"form": "canonical"} if sample and sample.is_canonical else {}


def run_auto_test(
    fit: FitState,
    constraints: Constraints,
    alternative: str,
    *,
    given: Any = None,
    adjustment: Adjustment = "exact",
    alpha: float = 0.05,
    replicates: int | None = None,
    seed: int | None = 0,
    n_jobs: int = 1,
) -> Test:
    """Run the test that `select_test_method` chooses. `given` is as for Satterthwaite's test.

    Where r* is undefined at the null, one quantity gets the ratio test, as the end of its interval
    does, and several get the bootstrap.
    """
    method = select_test_method(fit, constraints)
    simulation: dict[str, Any] = {"replicates": replicates, "seed": seed, "n_jobs": n_jobs}
    options = {
        "lr": {**simulation, "alpha": alpha, "adjustment": adjustment},
        "adjusted": {**simulation, "alpha": alpha},
        "bootstrap": {**simulation, "replicates": replicates or 999},
        "rstar": {},
        "lr-score": {},
        "lr-f": {"adjustment": adjustment},
    }
    if given and method in options:
        return run_auto_test(
            _apply_given_constraints(fit, given), constraints, alternative, **options["lr"]
        )
    if method == "bootstrap":
        tested_fit = fit.refit_by_ml_if_needed([target for target, _ in constraints])
        test = run_nonregular_test(tested_fit, constraints, alternative, alpha=alpha, **simulation)
        return replace(test, method=method)
    candidates = [method, *["bootstrap"] * (method == "rstar" and len(constraints) > 1)]
    for name in candidates if method != "lr" else ():
        explicit_method, extra_options = _resolve_method(fit, name)
        with suppress(NotApplicableError):
            test = run_test(
                fit,
                explicit_method,
                constraints,
                alternative,
                options.get(name, {"given": given}) | extra_options,
            )
            if not np.isnan(test.pvalue):
                return replace(test, method=name)
    fit = _apply_given_constraints(fit, given) if given else fit
    return replace(run_test(fit, "lr", constraints, alternative, options["lr"]), method="lr")


def _apply_given_constraints(fit: FitState, given: Any) -> FitState:
    """Return the ML fit under `given`, since REML cannot compare sets of coefficients."""
    return (fit.ml_fit if fit.estimates.kind == "restricted" else fit).holding(given)


def compute_auto_intervals(
    fit: FitState, targets: list[Quantity], level: float, *, n_jobs: int = 1
) -> pd.DataFrame:
    """Return each quantity's interval by the method that `select_method` chooses for it."""
    methods = [select_method(fit, [target]) for target in targets]
    return compute_intervals(fit, targets, methods, level, n_jobs)


def compute_intervals(
    fit: FitState, targets: list[Quantity], methods: list[str], level: float, n_jobs: int
) -> pd.DataFrame:
    """Return intervals by a method for each quantity, which the column `method` names."""
    frames, notes = [], []
    for method in dict.fromkeys(methods):
        indices = [index for index, name in enumerate(methods) if name == method]
        frame = _run_intervals(fit, [targets[index] for index in indices], method, level, n_jobs)
        notes += frame.attrs.pop("notes", [])
        frames.append(frame.set_axis(indices))
    columns = [*Interval._fields, "se", "df", "method"]
    table = pd.concat(frames).sort_index() if frames else pd.DataFrame(columns=columns)
    optional = [name for name in ("se", "df") if name not in table or table[name].isna().all()]
    table = table[[name for name in columns if name not in optional]]
    table.attrs["notes"] = list(dict.fromkeys(notes))
    return table


def _run_intervals(
    fit: FitState, targets: list[Quantity], method: str, level: float, n_jobs: int
) -> pd.DataFrame:
    """Return intervals by `method`, with the profile endpoint wherever it is undefined."""
    explicit_method, options = _resolve_method(fit, method)
    result = bind_method(explicit_method, EXPLICIT_INTERVALS, {**options, "n_jobs": n_jobs})(
        fit, targets, level
    )
    frame = pd.DataFrame(result, columns=None if hasattr(result, "attrs") else Interval._fields)
    frame = frame.reset_index(drop=True).assign(method="profile" if method == "lr" else method)
    frame.attrs["notes"] = (
        [] if method == "rstar" else getattr(result, "attrs", {}).get("notes", [])
    )
    if method not in ("rstar", "adjusted"):
        return frame
    for row in np.flatnonzero((frame[["lower_end", "upper_end"]] == "failed").any(axis=1)):
        (profile,) = bind_method("profile", EXPLICIT_INTERVALS, {})(fit, [targets[row]], level)
        for side in ("lower", "upper"):
            if frame.loc[row, f"{side}_end"] == "failed" != getattr(profile, f"{side}_end"):
                frame.loc[row, side] = getattr(profile, side)
                frame.loc[row, f"{side}_end"] = getattr(profile, f"{side}_end")
                frame.attrs["notes"].append(
                    f"The {side} end for {targets[row].name} is that of the profile interval, "
                    f"because method={method!r} is undefined there."
                )
    return frame
