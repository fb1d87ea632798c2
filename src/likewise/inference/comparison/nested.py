"""Tests between nested fits: find the null that gives the smaller fit, and test it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Protocol, runtime_checkable

import numpy as np
import pandas as pd

from likewise.errors import LikewiseError, NotApplicableError
from likewise.inference.description import ModelDescription
from likewise.inference.fit import Fit
from likewise.inference.hypotheses.test_result import Test
from likewise.inference.hypotheses.testing import (
    compute_chi_bar_square_pvalue,
    format_chi_square_name,
)
from likewise.inference.quantities import Quantity, resolve_constraints
from likewise.numerics.reference_distributions import compute_chi_square_tail

_MAX_GUESSED_PARAMETERS = 4
_COLUMNS = ("statistic", "df", "pvalue", "pvalue_se", "reference", "method")

type Null = dict[str | Quantity, float]


@runtime_checkable
class SupportsContrasts(Protocol):
    """A model that can state a nested model with another coding as linear constraints."""

    def find_nesting_contrasts(self, other: ModelDescription) -> dict[Quantity, float]:
        """Return the values of coefficient contrasts under `other`, a nested model."""


def run_nested_tests(
    fits: Mapping[str, Fit], seed: int | None, n_jobs: int
) -> tuple[pd.DataFrame, list[str]]:
    """Test each fit against the largest of the others that is nested in it. Also return notes."""
    rows, notes = {}, []
    sizes = {name: (fit.df, len(fit.x) - len(fit.fixed)) for name, fit in fits.items()}
    by_size = sorted(fits, key=sizes.__getitem__)
    for name in by_size:
        for smaller in reversed([other for other in by_size if sizes[other] < sizes[name]]):
            try:
                test = _test_pair(fits[name], fits[smaller], seed, n_jobs)
            except NotApplicableError as error:
                notes.append(f"{name!r} was not tested against {smaller!r}. {error}")
                continue
            if test is not None:
                rows[name] = smaller, *(getattr(test, column) for column in _COLUMNS)
                break
    frame = pd.DataFrame.from_dict(rows, "index", columns=["against", *_COLUMNS])
    is_simulated = (frame["pvalue_se"] > 1e-6).any()
    return frame if is_simulated else frame.drop(columns="pvalue_se"), notes


def _test_pair(large: Fit, small: Fit, seed: int | None, n_jobs: int) -> Test | None:
    """Run the default test of `large` for the null that gives `small`. None if there is none."""
    boundary = (
        None if large.fixed != small.fixed else large.model.find_nesting_constraints(small.model)
    )
    ratio, df = 2 * (large.loglik - small.loglik), large.df - small.df
    ratio = 0.0 if ratio < 1e-7 else ratio
    # For a large sample the default test is the ratio test, which needs no further fit.
    is_exact = large.meat is None and not large.loglik_se > 1e-3
    fallback = _test_ratio(boundary, ratio, df) if large.meat is None and df else None
    if fallback and is_exact and large.correction == "lr":
        return fallback
    tolerance = 0.01 + 8 * np.nan_to_num(np.hypot(large.loglik_se, small.loglik_se))
    for null in _generate_nulls(large, small, boundary):
        try:
            constraints = resolve_constraints(large.model, null, large.x)
        except LikewiseError:
            continue  # The working coordinates cannot represent this limit.
        # The restricted maximum must be that of `small`. It is not when a mixture loses a class.
        if (
            large.meat is None
            and not abs(large.get_statistics(constraints).ratio - ratio) < tolerance
        ):
            continue
        test = large.test(null, seed=seed, n_jobs=n_jobs)
        if test.method == "bootstrap":
            return replace(test, df=df or test.df)
        if test.df == df or large.meat is not None:
            return test
    return fallback


def _test_ratio(boundary: Mapping[str, float] | None, ratio: float, df: int) -> Test | None:
    """Return the ratio test from the two maxima, if `boundary` determines its distribution."""
    if boundary is None:
        return None
    if not boundary:
        return Test(
            "",
            ratio,
            df,
            compute_chi_square_tail(ratio, df),
            format_chi_square_name(df),
            method="lr",
        )
    if len(boundary) == 1 and np.isinf(list(boundary.values())).all():
        return Test("", ratio, df, *compute_chi_bar_square_pvalue(ratio, df), method="lr")
    return None


def _generate_nulls(large: Fit, small: Fit, boundary: Mapping[str, float] | None) -> Iterator[Null]:
    """Yield hypotheses that may reduce `large` to `small`, given their nesting `boundary`."""
    if any(small.fixed.get(name) != value for name, value in large.fixed.items()):
        return
    parameters, small_names = large.model.parameters, small.model.parameters.names
    constraints: Null = {
        name: value for name, value in small.fixed.items() if name not in large.fixed
    }
    constraints.update((boundary or {}).items())
    extra = [
        name for name in parameters.names if name not in small_names and name not in constraints
    ]
    if boundary is not None:
        # Bounded parameters that vanish at the boundary, such as correlations, stay free.
        unbounded = [n for n in extra if np.isinf(parameters.limits[parameters.index(n)]).all()]
        by_name: Null = {**constraints, **dict.fromkeys(unbounded, 0.0)}
        contrasts: Null = {}
        if isinstance(large.model, SupportsContrasts):
            contrasts.update(large.model.find_nesting_contrasts(small.model).items())
        if by_name and (not contrasts or len(contrasts) == len(unbounded)):
            yield by_name
        if contrasts or (unbounded and constraints):
            yield constraints | contrasts
    if not boundary and (null := _guess_null(large, small, constraints, extra)):
        yield null


def _guess_null(large: Fit, small: Fit, constraints: Null, extra: list[str]) -> Null | None:
    """Return values of the `extra` parameters at which `large` has the maximum of `small`.

    Zero, one and the bounds are tried, and each guess is verified by comparing the likelihoods.
    """
    parameters, small_parameters = large.model.parameters, small.model.parameters
    shared = dict(zip(small_parameters.names, small_parameters.to_natural(small.x), strict=True))
    choices = [
        [
            value
            for value in dict.fromkeys([0.0, 1.0, *parameters.limits[parameters.index(name)]])
            if _is_attainable(large, name, value)
        ]
        for name in extra
    ]
    guesses = (
        product(*choices)
        if len(extra) <= _MAX_GUESSED_PARAMETERS
        else [tuple(c[0] for c in choices if c)]
    )
    tolerance = 1e-5 + 4 * np.nan_to_num(np.hypot(large.loglik_se, small.loglik_se))
    for guess in guesses:
        with suppress(LikewiseError, ValueError), np.errstate(all="ignore"):
            values = dict(zip(extra, guess, strict=True))
            x = parameters.parse_values(shared | values)
            if abs(large.likelihood.compute_value(x) - small.loglik) < tolerance:
                return dict([*constraints.items(), *values.items()])
    return None


def _is_attainable(fit: Fit, name: str, value: float) -> bool:
    parameters = fit.model.parameters
    index = parameters.index(name)
    lower, upper = parameters.limits[index]
    if not lower <= value <= upper:
        return False
    box = parameters.get_fixing_bounds(index, value) or {0: (value, value)}
    return not any(low == high and np.isinf(low) for low, high in box.values())
