"""The sections of the HTML report of a fit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from os import PathLike
from typing import TYPE_CHECKING, Any

import pandas as pd

from likewise.errors import NotApplicableError, TooLargeError
from likewise.inference.checks import run_checks
from likewise.inference.fitted import FitState
from likewise.inference.hypotheses.profiles import compute_profile
from likewise.inference.residuals import collect_plot_functions
from likewise.inference.selection import is_quick_to_profile
from likewise.report.page import write_page
from likewise.report.summary import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_MAX_PROFILES = 8
_ACCURACY_KEYS = ("Likelihood", "Log-likelihood", "Errors", "Status")


def write_fit_report(fit: FitState, path: str | PathLike[str], summary: Summary) -> None:
    """Write the HTML report of `fit` to `path`, with the estimates in `summary`."""
    model_metadata = {k: v for k, v in summary.facts.items() if k not in _ACCURACY_KEYS}
    accuracy = {k: v for k, v in summary.facts.items() if k in _ACCURACY_KEYS}
    accuracy["Computed by"] = f"likewise {version('likewise')}, with seed {fit.seed}"
    notes = [note for note in summary.notes if note not in fit.model.notes]
    sections: dict[str, Any] = {
        "Model": [Summary("", model_metadata)],
        "Estimates": [replace(summary, title="", facts={}, notes=fit.status_messages)],
        "Accuracy": [
            Summary("", accuracy, notes=[n for n in notes if n not in fit.status_messages])
        ],
        "Data": [Summary("", tables=_summarise_columns(fit.model.table), notes=fit.model.notes)],
    }
    if fit.status != "not-converged":
        sections |= {
            "Diagnostics": _generate_diagnostics(fit),
            "Profile likelihoods": _generate_profile_plots(fit),
        }
    write_page(path, summary.title, sections)


def _summarise_columns(table: pd.DataFrame | None) -> dict[str, pd.DataFrame]:
    """Return summary statistics of each column of `table`, without individual rows."""
    if table is None:
        return {}
    numeric = table.select_dtypes("number").astype(float)
    ranges = numeric.agg(["mean", "std", "min", "median", "max"]).T if numeric.shape[1] else numeric
    distinct_counts = table.drop(columns=numeric.columns).nunique().to_frame("distinct values")
    tables = {
        "Numeric columns": ranges.rename(columns={"std": "sd"}),
        "Other columns": distinct_counts,
    }
    return {caption: frame for caption, frame in tables.items() if frame.size}


def _generate_diagnostics(fit: FitState) -> Iterator[Summary | Figure]:
    with suppress(NotApplicableError, TooLargeError):
        yield replace(run_checks(fit, 0).summary(), title="")
    for plot_function in (
        plot_function
        for kind, plot_function in collect_plot_functions(fit.model).items()
        if kind != "estimates"
    ):
        with suppress(NotApplicableError, TooLargeError):
            yield plot_function(fit)


def _generate_profile_plots(fit: FitState) -> Iterator[Figure]:
    free = [name for name in fit.model.parameters.names if name not in fit.fixed]
    for name in (
        free[:_MAX_PROFILES]
        if is_quick_to_profile(fit) and fit.estimates.kind != "restricted"
        else ()
    ):
        with suppress(NotApplicableError):
            yield compute_profile(fit, fit._resolve_targets(name), None, None).plot()
