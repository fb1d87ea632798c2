"""A fit as tables, a summary and plain data."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from likewise.errors import NotApplicableError, format_truncated_list
from likewise.inference.fitted import FitState
from likewise.inference.method_tables import bind_method
from likewise.inference.methods import (
    INTERVALS,
    compute_confidence_intervals,
    get_primary_method,
    run_hypothesis_test,
)
from likewise.inference.output.summary_intervals import (
    TRANSFORMED_WALD,
    compute_summary_intervals,
    fill_bounded_intervals,
)
from likewise.numerics.reference_distributions import compute_critical_value
from likewise.report.summary import Summary, format_value

_MAX_DERIVED = 25
_KIND_PREFIXES = {
    "full": "",
    "restricted": "restricted (REML), ",
    "partial": "partial, ",
    "composite": "composite, ",
    "weighted": "design-weighted, ",
    "empirical": "",
}
_INTERVAL_LABELS = {
    "profile": "profile likelihood",
    "wald": "Wald",
    "cr2": "CR2 t",
    "lr-f": "F-calibrated profile likelihood",
    "lr-score": "profile or score",
    "rstar": "r*",
    "satterthwaite": "Satterthwaite t",
    "kenward-roger": "Kenward-Roger",
    "adjusted": "adjusted profile likelihood",
    "adjusted-wald": "adjusted Wald t",
    TRANSFORMED_WALD: "transformed Wald",
}
_TEST_LABELS = {
    **_INTERVAL_LABELS,
    "exact": "t",
    "lr-f": "F-calibrated likelihood ratio",
    "lr-score": "likelihood ratio or score",
    "profile": "likelihood ratio",
    "adjusted": "adjusted likelihood ratio",
}
_T_METHODS = ("exact", "satterthwaite", "kenward-roger", "adjusted-wald", "cr2")


def get_interval_label(method: str) -> str:
    """Return the caption label of an interval method."""
    return _INTERVAL_LABELS.get(method, method)


def build_parameter_table(
    fit: FitState, method: str, level: float, options: Mapping[str, Any]
) -> pd.DataFrame:
    """Return the table of `Fit.table`. P-values test 0 for the unbounded parameters."""
    parameters, is_automatic = fit.model.parameters, method == "auto"
    if is_automatic and fit.status != "not-converged":
        compute_critical_value(level)
        bind_method(method, INTERVALS, options)
        intervals = compute_summary_intervals(fit, level, options.get("n_jobs", 1))
        intervals.attrs["notes"] = [*fit.status_messages, *intervals.attrs["notes"]]
    else:
        intervals = compute_confidence_intervals(fit, None, level, method, options)
        intervals = intervals.drop(columns="status", errors="ignore")
    methods = intervals.get("method", pd.Series(method, intervals.index))
    limits = {name: parameters.limits[parameters.index(name)] for name in intervals.index}
    bounded = [name for name, ends in limits.items() if np.isfinite(ends).any()]
    pvalues = {}
    if "se" in intervals:
        errors, centres = intervals.pop("se"), (intervals["lower"] + intervals["upper"]) / 2
        df = intervals["df"].clip(upper=1e15)
        pvalues = dict(2 * special.stdtr(df, -abs(centres / errors)).dropna())
        if (abs(errors / fit.se - 1) > 0.005).any():
            intervals["adjusted_se"] = errors
    for name in [name for name in limits if name not in bounded and name not in pvalues]:
        is_default = is_automatic and methods[name] != "wald"
        with suppress(NotApplicableError):
            pvalues[name] = run_hypothesis_test(
                fit, {name: 0}, method if is_default else methods[name], "two-sided", options
            ).pvalue
    if method in _T_METHODS:
        missing = [name for name in bounded if intervals.loc[name, "lower_end"] == "failed"]
        fill_bounded_intervals(fit, intervals, missing, level)
    table = pd.concat([fit.params, fit.se, intervals], axis=1).reindex(fit.params.index)
    table.insert(4, "pvalue", pd.Series(pvalues, dtype=float))
    if fit.monte_carlo_se.max() > 0:
        table.insert(2, "monte_carlo_se", fit.monte_carlo_se)
    method = get_primary_method(intervals, "profile" if method == "lr" else method)
    table.attrs = {**intervals.attrs, "level": level, "method": method}
    return table


def _describe_methods(table: pd.DataFrame) -> tuple[str, list[str]]:
    """Return the caption of a summary's table, and a note for each method that it omits."""
    primary_method, level = table.attrs["method"], table.attrs["level"]
    methods = (
        table["method"].dropna() if "method" in table else pd.Series(primary_method, table.index)
    )
    caption = f"{100 * level:g}% {get_interval_label(primary_method)} intervals"
    if table["pvalue"].notna().any():
        test_method = methods.get(table["pvalue"].first_valid_index(), primary_method)
        caption += f", and {_TEST_LABELS.get(test_method, test_method)} tests of zero"
    notes = [
        f"The intervals of {format_truncated_list(list(methods.index[methods == method]), 4)} are "
        f"by {get_interval_label(method)}."
        for method in methods.unique()
        if method != primary_method
    ]
    return caption, notes


def build_fit_summary(fit: FitState, table: pd.DataFrame) -> Summary:
    """Return the summary of `fit`, given its `table` from `build_parameter_table`."""
    kind = fit.estimates.kind
    facts: dict[str, object] = {**fit.model.summary_metadata, "Observations": f"{fit.nobs:,}"}
    facts["Likelihood"] = _KIND_PREFIXES[kind] + fit.method
    facts["Log-likelihood"] = f"{fit.loglik:.3f}{_format_loglik_error(fit.loglik_se)}"
    if kind != "empirical":
        label = "AIC, BIC" if kind in ("full", "restricted", "partial") else "Sandwich AIC, BIC"
        facts[label] = f"{fit.aic:.1f}, {fit.bic:.1f}"
    if fit.clusters is not False:
        is_clustered = isinstance(fit.clusters, np.ndarray)
        facts["Errors"] = "sandwich" + (
            f", {np.max(fit.clusters) + 1} clusters" if is_clustered else ""
        )
    if fit.fixed:
        facts["Held fixed"] = ", ".join(f"{name} = {value:g}" for name, value in fit.fixed.items())
    facts["Status"] = fit.status
    display_table = table.drop(index=[name for name in fit.fixed if name in table.index])
    display_table = display_table.drop(
        columns=["lower_end", "upper_end", "form", "method"], errors="ignore"
    )
    display_table = display_table.astype(object)
    for side in ("lower", "upper"):
        for name in display_table.index[table.loc[display_table.index, f"{side}_end"] == "limit"]:
            display_table.loc[name, side] = f"{format_value(table.loc[name, side])} (limit)"
    display_table["pvalue"] = [_format_pvalue(value) for value in display_table["pvalue"]]
    caption, method_notes = _describe_methods(table)
    if (display_table["pvalue"] == "").all():
        display_table = display_table.drop(columns="pvalue")
    display_table = display_table.rename(
        columns={"pvalue": "p", "monte_carlo_se": "MC error", "adjusted_se": "se for t"}
    )
    if "se for t" in display_table:
        display_table["se for t"] = display_table["se for t"].fillna("")
    if "df" in display_table:
        display_table["df"] = [_format_df(df) for df in display_table["df"]]
    tables = {caption: display_table} if len(display_table) else {}
    if 0 < len(fit.model.derived) <= _MAX_DERIVED:
        tables["Derived"] = fit.estimate(list(fit.model.derived))
    notes = list(dict.fromkeys([*fit.notes, *table.attrs["notes"], *method_notes]))
    return Summary(fit.model.description, facts, tables, notes)


def convert_to_dict(fit: FitState) -> dict[str, Any]:
    """Return the estimates and metadata of `fit` as plain data."""
    attribute_names = (
        "loglik",
        "loglik_se",
        "method",
        "status",
        "notes",
        "nobs",
        "df",
        "aic",
        "bic",
        "fixed",
    )
    content = {
        "model": fit.model.description,
        "facts": dict(fit.model.summary_metadata),
        "params": fit.params.to_dict(),
        "se": fit.se.to_dict(),
    }
    if fit.monte_carlo_se.max() > 0:
        content["monte_carlo_se"] = fit.monte_carlo_se.to_dict()
    return content | {name: getattr(fit, name) for name in attribute_names}


def run_term_tests(fit: FitState, method: str, options: Mapping[str, Any]) -> pd.DataFrame:
    """Test each term after dropping those that contain it, so that coding has no effect."""
    model, options = fit.model, dict(options)
    alternative = options.pop("alternative", "two-sided")
    terms = {
        name: term
        for name, term in model.terms.items()
        if name != "Intercept" and not name.endswith(":Intercept")
    }
    free = {
        name: [p for p in term.parameters if p not in model.aliased and p not in fit.fixed]
        for name, term in terms.items()
    }
    if not any(free.values()):
        raise NotApplicableError("This model has no terms to test.")
    rows: dict[str, tuple[float, float, float, str]] = {}
    methods: dict[str, str] = {}
    for name, term in terms.items():
        if not free[name]:
            rows[name] = (np.nan, 0, np.nan, "aliased or fixed")
            continue
        containing_terms = {
            parameter: other.null
            for label, other in terms.items()
            if term.variables and term.variables < other.variables
            for parameter in free[label]
        }
        null = dict.fromkeys(free[name], term.null)
        limits = model.parameters.limits[model.parameters.index(free[name][0])]
        if term.null in limits and method not in ("auto", "lr", "profile", "adjusted", "bootstrap"):
            continue  # The other methods do not hold on a boundary.
        if method in ("auto", *_T_METHODS):
            # The t and F tests keep the variances of the full fit.
            test = run_hypothesis_test(
                fit, null, method, alternative, {"given": containing_terms, **options}
            )
        else:
            needs_ml_refit = fit.estimates.kind == "restricted" and method == "lr"
            base = fit.ml_fit if containing_terms and needs_ml_refit else fit
            base = (
                base.holding(containing_terms)
                if containing_terms and fit.status != "not-converged"
                else base
            )
            test = run_hypothesis_test(base, null, method, alternative, options)
        rows[name] = (test.statistic, test.df, test.pvalue, test.reference)
        methods[name] = test.method
    frame = pd.DataFrame.from_dict(
        rows, "index", columns=["statistic", "df", "pvalue", "reference"]
    )
    if method == "auto":
        frame["method"] = pd.Series(methods, dtype=object)
    if fit.status != "ok":
        frame["status"] = fit.status
    frame.attrs["method"] = next(iter(methods.values()), method)
    return frame


def _format_loglik_error(se: float) -> str:
    if np.isnan(se):
        return " (error of the approximation not measured)"
    return f" (numerical error {format_value(se, 1 if se < 0.01 else 2)})" if se > 1e-9 else ""


def _format_pvalue(value: float) -> str:
    return "" if np.isnan(value) else "<0.0001" if value < 1e-4 else f"{value:.4f}"


def _format_df(df: float) -> str:
    return "" if np.isnan(df) else f"{df:.4g}" if df < 1e4 else ">9999"
