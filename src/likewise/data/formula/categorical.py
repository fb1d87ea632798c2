"""The functions of a formula that make factors, and convert labels."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np
import pandas as pd

from likewise.data.formula.factors import Factor, as_factor, cross_factors, format_level, is_text
from likewise.data.formula.values import (
    Value,
    is_categorical,
    is_label,
    is_missing,
    list_levels,
    make_categorical,
    make_logical,
    parse_dates,
    to_labels,
    to_numbers,
    to_text,
)
from likewise.errors import (
    DataError,
    ModelError,
    check_choice,
    check_integer,
    format_truncated_list,
)
from likewise.numerics.arrays import Array

MAX_INTERVALS = 1_000


def _make_treatment_contrast(reference: Value = None, base: Value = None) -> tuple[str, Value]:
    return "treatment", base if reference is None else reference


def _make_sum_contrast() -> tuple[str, Value]:
    return "sum", None


def _make_factor(
    x: Value,
    contrasts: Value = None,
    levels: Value = None,
    ref: Value = None,
    labels: Value = None,
    ordered: bool = False,
) -> Value:
    if isinstance(contrasts, list):
        # R's positional order is factor(x, levels, labels).
        contrasts, levels, labels = None, contrasts, levels if labels is None else labels
    if levels is not None:
        x = _apply_levels(x, list({format_level(v): v for v in levels}.values()), labels)
    elif labels is not None:
        raise ModelError("labels= needs levels=, as in factor(g, levels=0:1, labels=c('a', 'b')).")
    elif ordered and is_text(x) and not has_order(x):
        raise ModelError("An ordered factor of text needs levels=c('lowest', ..., 'highest').")
    elif ordered and not is_categorical(x):
        x = _apply_levels(x, list_levels(x), None)
    if contrasts is None and ref is None and is_categorical(x):
        return x
    kind, reference = contrasts if isinstance(contrasts, tuple) else (contrasts or "treatment", ref)
    check_choice("contrast", kind, ["treatment", "sum"])
    return replace(as_factor(x), contrasts=kind, reference=reference)


def _make_ordered(x: Value, levels: Value = None, labels: Value = None) -> Value:
    return _make_factor(x, levels=levels, labels=labels, ordered=True)


def _apply_levels(x: Value, levels: list[Value], labels: Value) -> pd.Series:
    if labels is not None and len(labels) != len(levels):
        raise ModelError(f"labels= has {len(labels)} values, but levels= has {len(levels)}.")
    factor = as_factor(x)
    codes = factor.recode(levels)
    if (unlisted := (codes < 0) & ~is_missing(x)).any():
        value = factor.levels[factor.codes[unlisted.argmax()]]
        raise DataError(f"The value {value!r} is not among the levels {levels}.")
    return make_categorical(codes, list(map(format_level, levels if labels is None else labels)))


def has_order(x: Value) -> bool:
    """Return whether the levels of `x` have a declared order, or are increasing numbers."""
    if not is_text(x) or (is_categorical(x) and x.cat.ordered):
        return True
    if not (isinstance(x, Factor) or is_categorical(x)):
        return False
    levels = as_factor(x).levels
    values = pd.to_numeric([float(v) if isinstance(v, bool) else v for v in levels], "coerce")
    return bool((np.diff(values) > 0).all())


def _move_reference_first(x: Value, ref: Value) -> Factor:
    factor = as_factor(x)
    levels = sorted(factor.levels, key=lambda level: format_level(level) != format_level(ref))
    return Factor(factor.recode(levels), tuple(levels), reference=ref)


def _cross_strata(*factors: Value) -> Factor:
    return cross_factors([as_factor(factor) for factor in factors])


def _make_interaction(*factors: Value, sep: str = ".", drop: bool = True) -> pd.Series:
    """The first factor varies fastest. Combinations that do not occur are always dropped."""
    combinations = _cross_strata(*reversed(factors))
    first_rows = np.unique(combinations.codes, return_index=True)[1]
    texts = [to_text(to_labels(factor).iloc[first_rows]).fillna("") for factor in factors]
    codes = np.where(reduce(np.logical_or, map(is_missing, factors)), -1, combinations.codes)
    return make_categorical(codes, [sep.join(parts) for parts in zip(*texts, strict=True)], False)


def cut_values(
    state: dict[str, Value],
    x: Array,
    breaks: Value,
    labels: Value = None,
    include_lowest: bool = False,
    right: bool = True,
    dig_lab: int = 3,
    ordered_result: bool = True,
) -> Value:
    """Evaluate `cut`. A value outside `breaks` is missing. A count of intervals sets `state`."""
    if not isinstance(breaks, list):
        check_integer("breaks", breaks, 2, MAX_INTERVALS)
        if not state:
            low, high = np.nanmin(x), np.nanmax(x)
            margin = (high - low) / 1000
            state["breaks"] = np.linspace(low, high, breaks + 1)
            state["breaks"][[0, -1]] += -margin, margin
        breaks = state["breaks"]
    edges = np.sort(np.array(breaks, float))
    if len(edges) < 2 or not (edges[1:] > edges[:-1]).all():
        raise DataError(
            f"cut() needs two or more distinct breaks; got {format_truncated_list(edges, 10)}."
        )
    count = len(edges) - 1
    codes = np.searchsorted(edges, x, "left" if right else "right") - 1
    if include_lowest:
        codes[x == edges[0 if right else -1]] = 0 if right else count - 1
    codes[codes == count] = -1
    if labels is False:
        return np.where(codes < 0, np.nan, codes + 1)
    if labels is None:
        labels = _format_intervals(edges, include_lowest, right, dig_lab)
    if len(labels) != count:
        raise ModelError(f"labels= has {len(labels)} values, but breaks= gives {count} intervals.")
    return make_categorical(codes, list(map(format_level, labels)))


def _format_intervals(edges: Array, include_lowest: bool, right: bool, digits: int) -> list[str]:
    check_integer("dig.lab", digits, 1, 17)
    for precision in range(digits, 18):
        texts = [f"{edge + 0.0:.{precision}g}".replace("inf", "Inf") for edge in edges]
        if len(set(texts)) == len(texts):
            break
    opening, closing = "(]" if right else "[)"
    labels = [f"{opening}{texts[k]},{texts[k + 1]}{closing}" for k in range(len(texts) - 1)]
    if include_lowest:
        index = 0 if right else -1
        labels[index] = f"[{labels[index][1:-1]}]"
    return labels


def convert_to_numbers(state: dict[str, Value], x: Value) -> Array:
    """Evaluate `as.numeric`: a factor gives its codes from 1, and text the numbers it spells."""
    if not state and (isinstance(x, Factor) or is_categorical(x)):
        state["levels"] = list_levels(x)
    if not (state or is_label(x)):
        return to_numbers(x)
    texts = to_text(x)
    if state:
        codes = pd.Index(state["levels"]).get_indexer(texts)
        result = np.where(codes < 0, np.nan, codes + 1)
        reason = f"is not among the fitted levels {format_truncated_list(state['levels'], 20)}"
    else:
        result = pd.to_numeric(texts, errors="coerce").to_numpy(float)
        reason = "is not a number. For the codes of labels, write as.numeric(factor(g))"
    if len(invalid := texts[np.isnan(result) & texts.notna()]):
        raise DataError(f"In as.numeric(), {invalid.iloc[0]!r} {reason}.")
    return result[0] if isinstance(x, str) else result


def _convert_to_date(x: Value, format: str = "ISO8601") -> Value:
    return np.floor(parse_dates(x, format=format) if is_label(x) else to_numbers(x))


def _starts_with(x: Value, prefix: str) -> Value:
    return make_logical(to_text(x).str.startswith(prefix), is_missing(x))


def _extract_substring(x: Value, start: int, stop: int) -> pd.Series:
    return to_text(x).str.slice(max(start, 1) - 1, stop)


#: Functions whose unnamed arguments, for a factor only the first, are labels and not numbers.
LABEL_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("C", "factor", "as.factor", "droplevels"), _make_factor),
    **dict.fromkeys(("ordered", "as.ordered"), _make_ordered),
    "relevel": _move_reference_first,
    "interaction": _make_interaction,
    "strata": _cross_strata,
    "as.character": to_text,
    "tolower": lambda x: to_text(x).str.lower(),
    "toupper": lambda x: to_text(x).str.upper(),
    "substr": _extract_substring,
    "startsWith": _starts_with,
}
CONTRASTS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("Treatment", "contr.treatment"), _make_treatment_contrast),
    **dict.fromkeys(("Sum", "contr.sum"), _make_sum_contrast),
}
CONVERSIONS: dict[str, Callable[..., Value]] = {"as.Date": _convert_to_date, "is.na": is_missing}
