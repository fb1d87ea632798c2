"""Comparing fits: information criteria, and ratio tests where one model is nested in another."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from likewise.errors import ModelError, NotApplicableError, check_choice
from likewise.inference.comparison.nested import run_nested_tests
from likewise.inference.comparison.result import Comparison
from likewise.inference.comparison.same_data import check_same_data
from likewise.inference.fit import Fit

_CRITERIA = ("aic", "bic", "loglik")
#: Fits whose probabilities differ by less than this fraction are tied.
_TIE_TOLERANCE = 1e-6


def compare_fits(
    fits: Mapping[str, Fit],
    criterion: str | None = None,
    prior: Mapping[str, float] | None = None,
    tol: float = 0.05,
    seed: int | None = 0,
    n_jobs: int = 1,
) -> Comparison:
    """Rank fits to the same data. A sampled likelihood gets more draws to reach error `tol`."""
    criterion = (criterion or "aic").lower()
    check_choice("criterion", criterion, _CRITERIA)
    check_same_data({name: fit.model for name, fit in fits.items()})
    notes = []
    if any(fit.estimates.kind == "restricted" for fit in fits.values()) and not _is_reml_comparable(
        fits
    ):
        fits = {n: f.ml_fit if f.estimates.kind == "restricted" else f for n, f in fits.items()}
        notes.append("Refitted by ML: REML likelihoods compare only with the same fixed effects.")
    _check_comparable(fits)
    fits = {name: _refit_to_tolerance(fit, tol / np.sqrt(2)) for name, fit in fits.items()}
    fit_list = list(fits.values())
    columns = pd.DataFrame(
        [(fit.estimates.effective_df, fit.aic, fit.bic) for fit in fit_list],
        columns=["df", "aic", "bic"],
    )
    if (columns["df"] % 1 == 0).all():
        columns["df"] = columns["df"].astype(int)
    else:
        notes.append("The criteria have the sandwich penalty tr(H^-1 J), shown as df.")
    if any(fit.status != "ok" for fit in fit_list):
        columns["status"] = [fit.status for fit in fit_list]
        notes += [f"{name}: {note}" for name, fit in fits.items() for note in fit.status_messages]
    notes += [
        f"{name}: the error of its {fit.method} approximation was not measured."
        for name, fit in fits.items()
        if np.isnan(fit.loglik_se)
    ]
    tests, test_notes = run_nested_tests(fits, seed, n_jobs)
    result = Comparison.from_logliks(
        list(fits),
        [fit.loglik for fit in fit_list],
        np.nan_to_num([fit.loglik_se for fit in fit_list]),
        prior=prior,
        criterion=None if criterion == "loglik" else (criterion, columns[criterion].to_numpy()),
        diagnostics=columns.drop(columns=criterion, errors="ignore"),
        tests=tests if len(tests) else None,
        notes=[*notes, *test_notes],
        method=", ".join(dict.fromkeys(fit.method for fit in fit_list)),
    )
    result.table = _break_ties(result.table, fits)
    return result


def _break_ties(table: pd.DataFrame, fits: Mapping[str, Fit]) -> pd.DataFrame:
    """Order the fits that tie for first by their number of parameters, fewest first."""
    probabilities = table["probability"].to_numpy()
    is_tied = probabilities > (1 - _TIE_TOLERANCE) * probabilities[0]
    sizes = [len(fits[name].params) - len(fits[name].fixed) for name in table.index]
    return table.iloc[np.argsort(np.where(is_tied, sizes, np.inf), kind="stable")]


def _is_reml_comparable(fits: Mapping[str, Fit]) -> bool:
    """Return whether all `fits` are by REML with the same fixed effects in the same coding."""
    if len({_get_constrained_effects(fit) for fit in fits.values()}) > 1:
        return False
    designs = [
        fit.model.get_fixed_design() if fit.estimates.kind == "restricted" else None
        for fit in fits.values()
    ]
    first = designs[0]
    return first is not None and all(
        d is not None and d.shape == first.shape and np.allclose(d, first) for d in designs
    )


def _get_constrained_effects(fit: Fit) -> frozenset[tuple[str, float]]:
    parameters = fit.model.parameters
    bounded_names = np.array(parameters.names)[np.isfinite(parameters.limits).any(axis=1)]
    return frozenset(item for item in fit.fixed.items() if item[0] not in bounded_names)


def _check_comparable(fits: Mapping[str, Fit]) -> None:
    (first_name, first), *others = fits.items()
    for name, fit in fits.items():
        if fit.status == "not-converged":
            raise NotApplicableError(
                f"The fit {name!r} is not-converged, so it has no maximum to compare."
            )
    if first.estimates.kind == "empirical":
        raise NotApplicableError(
            "Empirical likelihoods are not compared across models. Use Fit.test."
        )
    for name, fit in others:
        if fit.estimates.kind != first.estimates.kind:
            raise ModelError(
                f"{first_name!r} has a {first.estimates.kind} likelihood and {name!r} a "
                f"{fit.estimates.kind} one, which are on different scales. Fit both the same way."
            )
        if (
            fit.estimates.kind != "full"
            and fit.likelihood.component_fingerprint != first.likelihood.component_fingerprint
        ):
            raise ModelError(
                f"The likelihoods of {first_name!r} and {name!r} are made of different components, "
                "so they are on different scales. Fit both the same way."
            )


def _refit_to_tolerance(fit: Fit, tol: float) -> Fit:
    while (
        fit.loglik_se > tol
        and (likelihood := fit.likelihood.increase_sample_size([fit.x])) is not None
    ):
        maximum = fit.maximum.reoptimize(likelihood)
        fit = Fit.from_maximum(
            fit.model, maximum, fit.fixed, fit.requested_method, fit.seed, fit.clusters
        )
    return fit
