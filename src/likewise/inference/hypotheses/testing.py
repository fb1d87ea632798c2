"""Likelihood ratio, Wald, score and bootstrap tests with their reference distributions."""

from contextlib import suppress
from dataclasses import replace
from typing import Literal, get_args

import numpy as np

from likewise.errors import NotApplicableError, check_choice, check_integer
from likewise.inference.fitted import FitState
from likewise.inference.hypotheses.bootstrap import describe_failures, make_ratio_simulator
from likewise.inference.hypotheses.nonregular import run_nonregular_test
from likewise.inference.hypotheses.regularity import (
    Regularity,
    assess_regularity,
    count_df,
    select_at_limits,
)
from likewise.inference.hypotheses.statistics import HypothesisStatistics, compute_quadratic_form
from likewise.inference.hypotheses.test_result import Test, compute_root_pvalue
from likewise.inference.quantities import Constraints, format_constraints
from likewise.numerics.reference_distributions import (
    compute_chi_square_tail,
    compute_weighted_chi_square_tail,
)

Adjustment = Literal["exact", "moment", "satterthwaite", "chandler-bate", "pace-salvan-sartori"]


def run_ratio_test(
    fit: FitState,
    constraints: Constraints,
    alternative: str,
    *,
    adjustment: Adjustment = "exact",
    alpha: float = 0.05,
    replicates: int | None = None,
    seed: int | None = 0,
    n_jobs: int = 1,
) -> Test:
    """Run the likelihood ratio test.

    A sampled likelihood is refined until the p-value is resolved on one side of `alpha`.
    """
    check_choice("adjustment", adjustment, get_args(Adjustment))
    if replicates is not None:
        check_integer("replicates", replicates, 2)
    statistics = fit.get_statistics(constraints)
    regularity = assess_regularity(fit, statistics)
    if fit.likelihood.is_user_defined and not regularity.limit_count:
        _check_regular(fit, statistics, regularity)
    if regularity.is_singular:
        return run_nonregular_test(
            fit,
            constraints,
            alternative,
            alpha=alpha,
            replicates=replicates,
            seed=seed,
            n_jobs=n_jobs,
        )
    df, replicates = count_df(fit, constraints), replicates or 999
    # A bootstrap adds nothing if the bound on p is far below the least that it could give.
    bound = (
        compute_chi_bar_square_pvalue(statistics.ratio, df + regularity.vanished_count)[0]
        if regularity.limit_count
        else 1
    )
    if regularity.limit_count > 1 and not 10 * bound * replicates < 1:
        note = (
            "The null is on the boundary, and no simple mixture of chi-squares holds there, so "
            "the test is a bootstrap."
        )
        with suppress(NotApplicableError):
            test = run_bootstrap_test(
                fit, constraints, alternative, replicates=replicates, seed=seed, n_jobs=n_jobs
            )
            return replace(test, notes=[note, *test.notes])
    while True:
        test = _build_ratio_test(statistics, regularity, df, alternative, adjustment)
        points = [statistics.full.point.x, statistics.null.point.x]
        is_resolved = not test.pvalue_se > min(
            abs(test.pvalue - alpha) / 3, 0.05 * test.pvalue + 1e-4
        )
        refined_likelihood = (
            None if is_resolved else statistics.full.likelihood.increase_sample_size(points)
        )
        if refined_likelihood is None:
            break
        full, null = (
            statistics.full.reoptimize(refined_likelihood),
            statistics.null.reoptimize(refined_likelihood),
        )
        statistics = replace(statistics, full=full, precomputed_null=null)
    if abs(test.pvalue - alpha) < 3 * test.pvalue_se:
        test.notes.append(f"The numerical error leaves it unclear whether p is below {alpha:g}.")
    return test


def run_bootstrap_test(
    fit: FitState,
    constraints: Constraints,
    alternative: str,
    *,
    replicates: int = 999,
    seed: int | None = 0,
    n_jobs: int = 1,
) -> Test:
    """Refer the likelihood ratio to its distribution in data simulated under the null."""
    statistics = fit.get_statistics(constraints)
    if np.isinf(statistics.ratio):
        return run_ratio_test(fit, constraints, alternative)
    check_integer("replicates", replicates, 2)
    simulate = make_ratio_simulator(fit, statistics, alternative, seed, n_jobs)
    exceedances = simulate(range(replicates))
    valid_exceedances = exceedances[~np.isnan(exceedances)]
    notes = describe_failures(replicates - len(valid_exceedances), replicates)
    pvalue = (1 + valid_exceedances.sum()) / (1 + len(valid_exceedances))
    return Test(
        "Bootstrap likelihood ratio",
        max(statistics.ratio, 0.0),
        count_df(fit, constraints),
        float(pvalue),
        f"bootstrap, {len(valid_exceedances)} replicates",
        statistics.root if len(constraints) == 1 else None,
        float(np.sqrt(pvalue * (1 - pvalue) / len(valid_exceedances))),
        {"failures": replicates - len(valid_exceedances)},
        notes,
    )


def run_wald_test(fit: FitState, constraints: Constraints, alternative: str) -> Test:
    """Run the Wald test, from the estimates and their covariance."""
    statistics = fit.get_statistics(constraints)
    test = _build_test(
        "Wald",
        statistics.wald,
        statistics,
        _check_boundary_regularity(fit, statistics),
        alternative,
    )
    if np.isnan(test.statistic):
        test.notes.append("The estimate has no standard error. Use the likelihood ratio test.")
    return test


def run_score_test(fit: FitState, constraints: Constraints, alternative: str) -> Test:
    """Run the score test, from the gradient and the curvature at the constrained fit."""
    statistics = fit.get_statistics(constraints)
    regularity, value = _check_boundary_regularity(fit, statistics), statistics.score
    steps, variances = (
        statistics.score_step if np.isfinite(value) else (np.full(len(constraints), np.nan), None)
    )
    sign = float(np.sign(steps[0]))
    for i, (target, null) in enumerate(constraints):
        # A step out of the parameter space is no evidence against the null.
        if variances and (null, np.sign(steps[i])) in zip(target.limits, (-1, 1), strict=True):
            value -= steps[i] ** 2 / variances.robust[i, i]
    test = _build_test("Score", max(value, 0.0), statistics, regularity, alternative, sign)
    if np.isnan(test.statistic):
        test.notes.append("The information at the null is not positive. Use the ratio test.")
    return test


def _build_ratio_test(
    statistics: HypothesisStatistics,
    regularity: Regularity,
    df: float,
    alternative: str,
    adjustment: str,
) -> Test:
    full, null, ratio = statistics.full, statistics.null, max(statistics.ratio, 0.0)
    ratio = 0.0 if ratio < 1e-9 else ratio
    weights = statistics.eigenvalues
    # A ratio of zero needs no scale, and on a boundary it may have none.
    weights = weights if ratio else np.nan_to_num(weights, nan=1.0)
    scale = float(weights.mean())
    if statistics.is_corrected and adjustment == "satterthwaite":
        scale = weights @ weights / weights.sum()
        df = weights.sum() / scale
    elif statistics.is_corrected and adjustment == "chandler-bate" and ratio:
        scale = (
            compute_quadratic_form(
                statistics.constraint_residuals, statistics.estimate_variances.naive
            )
            / statistics.wald
        )
    elif statistics.is_corrected and adjustment == "pace-salvan-sartori" and ratio:
        scale = compute_quadratic_form(statistics.score_step[0], statistics.score_step[1].naive)
        scale /= statistics.score
    is_weighted_sum = (
        statistics.is_corrected and adjustment == "exact" and df > 1 and not regularity.limit_count
    )

    def build_test(value: float) -> Test:
        test = _build_test(
            "Likelihood ratio", value / scale, statistics, regularity, alternative, df=df
        )
        if not is_weighted_sum:
            return test
        pvalue = compute_weighted_chi_square_tail(
            value, weights, statistics.calibration.residual_df
        )
        return replace(test, pvalue=pvalue, reference=f"weighted {test.reference}")

    test = build_test(ratio)
    if statistics.is_corrected:
        test.details.update(ratio=ratio, eigenvalues=weights, adjustment=adjustment)
    if np.isinf(ratio):
        test.notes.append(full.likelihood.impossible_null_message)
        return test
    if statistics.ratio < -0.01:
        test.notes.append(describe_higher_maximum(statistics))
    if statistics.ratio < -0.01 or not null.point.converged:
        test.notes.append("No maximum was found under one of the two hypotheses.")
        return replace(test, pvalue=np.nan, status="not-converged")
    error = 2 * full.likelihood.estimate_difference_error(full.point.x, null.point.x)
    if not error > 0:
        return test
    test.details.update(statistic_se=error / scale)
    pvalue_range = build_test(max(ratio - error, 1e-8)).pvalue - build_test(ratio + error).pvalue
    return replace(test, pvalue_se=abs(pvalue_range) / 2)


def describe_higher_maximum(statistics: HypothesisStatistics) -> str:
    """Return the note for a constrained fit whose log-likelihood exceeds the full fit's."""
    return (
        f"The log-likelihood is {-statistics.ratio / 2:.3g} higher at "
        f"{format_constraints(statistics.constraints)} "
        "than at the fit, which is thus a local maximum. Fit again from there with start=."
    )


def _build_test(
    name: str,
    value: float,
    statistics: HypothesisStatistics,
    regularity: Regularity,
    alternative: str,
    sign: float | None = None,
    df: float | None = None,
) -> Test:
    """Return the test of `value`, a statistic on the chi-square scale."""
    is_scalar = len(statistics.constraints) == 1
    df = (len(statistics.constraints) if df is None else df) + regularity.vanished_count
    df = int(df) if df == int(df) else df
    residual_df = statistics.calibration.residual_df
    sign = float(np.sign(statistics.constraint_residuals[0])) if sign is None else sign
    root = float(sign * np.sqrt(value)) if is_scalar else None

    details = {"residual_df": residual_df} if np.isfinite(residual_df) else {}
    if not regularity.limit_count:
        pvalue = compute_chi_square_tail(value, df, residual_df)
        if root is not None and alternative != "two-sided":
            pvalue = compute_root_pvalue(root, alternative, residual_df)
        return Test(
            name, value, df, pvalue, format_chi_square_name(df, residual_df), root, details=details
        )
    pvalue, mixture = compute_chi_bar_square_pvalue(value, df, residual_df)
    target, null = statistics.constraints[0]
    if alternative == ("less" if null == target.limits[0] else "greater"):
        pvalue = 1.0
    note = f"The null is on the boundary, so the statistic is referred to a {mixture}."
    if regularity.limit_count > 1:
        note += " With several parameters there, that gives an upper bound on the p-value."
    pvalue = np.nan if np.isnan(value) else pvalue
    return Test(name, value, df, pvalue, mixture, root, details=details, notes=[note])


def format_chi_square_name(df: float, residual_df: float = np.inf) -> str:
    """Return the name of the chi-square or scaled F distribution with these df."""
    if np.isinf(residual_df) or not df:
        return f"chi-square({df:.4g})"
    return f"{df:.4g} x F({df:.4g}, {residual_df:g})".removeprefix("1 x ")


def compute_chi_bar_square_pvalue(
    value: float, df: float, residual_df: float = np.inf
) -> tuple[float, str]:
    """Return the p-value for one parameter on a boundary, and the name of the mixture."""
    pvalue = sum(compute_chi_square_tail(value, k, residual_df) for k in (df - 1, df)) / 2
    components = " and ".join(format_chi_square_name(k, residual_df) for k in (df - 1, df))
    return pvalue, f"50:50 mixture of {components}"


def _check_regular(fit: FitState, statistics: HypothesisStatistics, regularity: Regularity) -> None:
    """Raise if the null makes the model degenerate, as merging mixture components does."""
    constraints = statistics.constraints
    if np.isinf(statistics.ratio) and select_at_limits(constraints):
        # The coordinates may not reach a limit at which the data are possible after all.
        near, nearer = (
            fit.get_statistics(
                [(t, v + fraction * (t.value(fit.x) - v)) for t, v in constraints]
            ).ratio
            for fraction in (1e-5, 1e-7)
        )
        if nearer < near + 0.1:
            raise NotApplicableError(
                f"The model degenerates at {format_constraints(constraints)}, so the ratio "
                "follows no "
                "chi-square distribution. Fit the smaller model as well, and rank the two with "
                "compare()."
            )
    if regularity.is_singular:
        raise NotApplicableError(
            f"At {format_constraints(constraints)} the information is singular, so the ratio "
            "follows no "
            'chi-square distribution. Use the default method, or method="bootstrap".'
        )


def _check_boundary_regularity(fit: FitState, statistics: HypothesisStatistics) -> Regularity:
    """Return the regularity of the null for a Wald or score test.

    On a boundary these require one constraint at its limit with a non-zero score, or else raise.
    """
    at_limit = select_at_limits(statistics.constraints)
    if not at_limit:
        return Regularity()
    regularity, (target, value) = assess_regularity(fit, statistics), at_limit[0]
    gradient = statistics.null.point.gradient[list(target.get_fixing_bounds(value) or {})]
    if regularity != Regularity(1) or np.isinf(value) or not np.abs(gradient).sum() > 1e-7:
        raise NotApplicableError(
            f"{format_constraints(at_limit)} is on a boundary at which Wald and score statistics "
            "have no "
            'known distribution. Use method="lr" or method="bootstrap".'
        )
    return regularity
