"""Conversion of a formula's left side to numbers, validated against the family."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from likewise.data.formula.categorical import has_order
from likewise.data.formula.expressions import Expression
from likewise.data.formula.factors import as_factor, is_text, require_numeric
from likewise.data.formula.records import Outcome
from likewise.errors import DataError, ModelError, format_truncated_list
from likewise.numerics.arrays import Array

_MAX_CATEGORIES = 100
#: Words for the outcome that is counted, where the alphabet would put it first.
_SUCCESSES = {"yes", "y", "true", "t", "success", "present", "positive", "case"}
_EVENTS = {*_SUCCESSES, "1", "dead", "death", "died", "event", "failed", "failure"} - {"success"}
#: The range of each family: a test, its wording, and advice.
_COUNTS = (
    lambda y: (y >= 0) & (y == np.floor(y)),
    "whole numbers of 0 or more",
    "For a rate, model the count with offset(log(exposure)). For a measurement, use "
    "family='gamma' or 'gaussian'.",
)
_SUPPORT: dict[str, tuple[Callable[[Array], Array], str, str]] = {
    "poisson": _COUNTS,
    "negative_binomial": _COUNTS,
    "gamma": (
        lambda y: y > 0,
        "positive values",
        "For exact zeros add hurdle='~ 1'. For negative values use family='gaussian'.",
    ),
    "beta": (
        lambda y: (y > 0) & (y < 1),
        "values strictly between 0 and 1",
        "For exact zeros add hurdle='~ 1'. For counts out of trials use family='binomial'.",
    ),
}


@dataclass(frozen=True)
class Response:
    """Arrays with rows on the last axis. `y` and `event` may have leading axes of replicates."""

    name: str
    #: Values, successes, category codes from 0, or exit times.
    y: Array
    #: None means one trial a row, no censoring, and entry at time 0.
    trials: Array | None = None
    event: Array | None = None
    entry: Array | None = None
    #: The labels of the codes in `y`, for a binary or ordinal response.
    levels: tuple[Any, ...] = ()

    def take(self, rows: Any) -> Response:
        arrays = {name: getattr(self, name) for name in ("y", "trials", "event", "entry")}
        return replace(self, **{k: v[..., rows] for k, v in arrays.items() if v is not None})

    def replace_values(self, values: Array) -> Response:
        """With simulated values: shaped (..., rows), or (..., rows, 2) as time and event."""
        values = np.asarray(values, float)
        if self.event is None:
            return replace(self, y=values)
        return replace(self, y=values[..., 0], event=values[..., 1])

    def values(self) -> Array:
        """Everything observed, one row each, for telling whether two fits have the same data."""
        parts = [a for a in (self.y, self.trials, self.event, self.entry) if a is not None]
        return self.y if len(parts) == 1 else np.column_stack(parts)


def read_response(
    outcome: Outcome,
    table: pd.DataFrame,
    family: str,
    zeros: bool = False,
    trials: Array | None = None,
) -> Response:
    """`zeros` admits exact zeros to any family. `trials` goes with binomial proportions."""
    if family in ("weibull", "cox"):
        return read_survival(outcome, table, ranked=family == "cox")
    if outcome.kind == "Surv":
        raise ModelError(f"{outcome.label} needs family='weibull' or 'cox', not {family!r}.")
    if family == "binomial":
        return _read_binomial(outcome, table, trials)
    if outcome.kind == "cbind":
        raise ModelError(f"{outcome.label} needs family='binomial', not {family!r}.")
    name, part = outcome.label, outcome.parts[0]
    if family == "ordinal":
        return _read_ordinal(part, part.evaluate(table))
    y = part.evaluate_numeric(table, advice="For categories use family='binomial' or 'ordinal'.")
    if family in _SUPPORT:
        inside, description, advice = _SUPPORT[family]
        _require_valid(
            inside(y) | (zeros & (y == 0)), y, name, f"{family} needs {description}", advice
        )
    return Response(name, y)


def read_survival(outcome: Outcome, table: pd.DataFrame, ranked: bool = False) -> Response:
    """Times from `time`, `Surv(time, status)` or `Surv(start, stop, status)`.

    With `ranked` only their order matters, so a time may be zero.
    """
    if outcome.kind == "cbind":
        raise ModelError(f"{outcome.label} is not a time. Write Surv(time, status).")
    times = outcome.parts[:-1] or outcome.parts
    *entry, y = (part.evaluate_numeric(table) for part in times)
    advice = "" if y.min() < 0 else "Record such times as half a unit, or use family='cox'."
    allowed = y >= 0 if ranked else y > 0
    _require_valid(allowed, y, times[-1].label, "a survival time must be positive", advice)
    response = Response(outcome.label, y)
    if entry:
        rule = f"entry must be at 0 or later and before {times[1].label!r}"
        _require_valid((entry[0] >= 0) & (entry[0] < y), entry[0], times[0].label, rule, "")
        response = replace(response, entry=entry[0] if entry[0].any() else None)
    if len(outcome.parts) == 1:
        return response
    status = outcome.parts[-1]
    values = status.evaluate(table)
    rule = "a status is 1 for an event and 0 if censored"
    if isinstance(values, np.ndarray) and set(np.unique(values)) in ({1, 2}, {2}):
        # The coding of R's survival package.
        event, levels = _read_binary(values - 1, status.label, rule)[0], tuple[Any, ...]((1, 2))
    else:
        event, levels = _read_binary(values, status.label, rule, "", _EVENTS)
    if is_text(values) and str(levels[1]).lower() not in _EVENTS:
        raise DataError(
            f"Which value of {status.label!r} is the event? Say so in the formula, as in "
            f"Surv(time, {status.label} == {levels[1]!r})."
        )
    if not event.any():
        raise DataError(f"{status.label!r} has no events, so there is nothing to estimate.")
    return replace(response, event=None if event.all() else event, levels=levels)


def _read_binomial(outcome: Outcome, table: pd.DataFrame, trials: Array | None) -> Response:
    name = outcome.label
    if outcome.kind == "cbind":
        if trials is not None:
            raise ModelError(f"{name} gives the trials already: drop precision_weights.")
        y, failures = counts = [part.evaluate_numeric(table) for part in outcome.parts]
        for part, count in zip(outcome.parts, counts, strict=True):
            rule = "cbind(successes, failures) needs whole numbers of 0 or more"
            _require_valid(_COUNTS[0](count), count, part.label, rule, "")
        trials = y + failures
    elif trials is not None:
        proportion = outcome.parts[0].evaluate_numeric(table)
        _require_valid(
            _COUNTS[0](trials), trials, "precision_weights", "trials are whole numbers", ""
        )
        y = np.round(proportion * trials)
        is_integer = (
            (np.abs(proportion - y / trials) < 1e-3) & (proportion >= 0) & (proportion <= 1)
        )
        _require_valid(
            is_integer,
            proportion,
            name,
            "it must be a whole number of successes over the trials",
            "",
        )
    else:
        advice = (
            "For counts out of trials write cbind(successes, failures). For proportions with no "
            "trials use family='beta', and for counts with no limit 'poisson'."
        )
        y, levels = _read_binary(
            outcome.parts[0].evaluate(table), name, "binomial needs 0 or 1", advice
        )
        return Response(name, y, levels=levels)
    return Response(name, y, trials=None if (trials == 1).all() else trials)


def _read_binary(
    values: Any,
    name: str,
    rule: str,
    advice: str = "",
    success_labels: Collection[str] = _SUCCESSES,
) -> tuple[Array, tuple[Any, ...]]:
    if not is_text(values):
        y = require_numeric(values, name)
        if y.ndim != 1:
            raise DataError(f"{name} must give one value for each row.")
        _require_valid((y == 0) | (y == 1), y, name, rule, advice)
        return y, (False, True) if values.dtype == bool else (0, 1)
    factor = as_factor(values)
    if len(factor.levels) != 2:
        listed = ", ".join(map(repr, factor.levels[:6]))
        raise DataError(
            f"{name!r} must have two levels, but has {len(factor.levels)}: {listed}. "
            "For ordered categories use family='ordinal'."
        )
    first, second = (str(level).lower() in success_labels for level in factor.levels)
    if first and not second:
        return 1.0 - factor.codes, factor.levels[::-1]
    return factor.codes.astype(float), factor.levels


def _read_ordinal(part: Expression, values: Any) -> Response:
    name = part.label
    if not (part.legacy or has_order(values)):
        levels = format_truncated_list(map(repr, as_factor(values).levels), 6)
        raise DataError(
            f"The order of the levels of {name!r} ({levels}) is not known. Give numbers, an "
            f"ordered categorical, or C({part.columns[0]}, levels=['lowest', ..., 'highest'])."
        )
    factor = as_factor(values)
    if not 2 <= len(factor.levels) <= _MAX_CATEGORIES:
        raise DataError(
            f"ordinal needs 2 to {_MAX_CATEGORIES} categories, but {name!r} has "
            f"{len(factor.levels)}."
        )
    return Response(name, factor.codes.astype(float), levels=factor.levels)


def _require_valid(valid: Array, values: Array, name: str, rule: str, advice: str) -> None:
    if not valid.all():
        raise DataError(f"{name!r} holds {values[~valid][0]:g}, but {rule}. {advice}".strip())
