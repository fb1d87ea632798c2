"""R's operators on columns. Logic is three-valued: `NA & FALSE` is false, `NA | TRUE` true."""

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np
import pandas as pd

from likewise.data.formula.factors import format_level
from likewise.data.formula.values import (
    ISO_DATE,
    Value,
    is_categorical,
    is_label,
    is_logical,
    is_missing,
    list_levels,
    make_logical,
    parse_dates,
    to_labels,
    to_numbers,
    to_text,
)
from likewise.errors import DataError, ModelError, TooLargeError, check_choice
from likewise.numerics.arrays import Array

MAX_SEQUENCE_LENGTH = 10_000

COMPARATORS: dict[str, Callable[[Value, Value], Value]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def _apply_and(left: Array, right: Array) -> Value:
    false = (left == 0) | (right == 0)
    return make_logical(~false, (np.isnan(left) | np.isnan(right)) & ~false)


def _apply_or(left: Array, right: Array) -> Value:
    true = (np.abs(left) > 0) | (np.abs(right) > 0)
    return make_logical(true, (np.isnan(left) | np.isnan(right)) & ~true)


def _divide_floor(left: Array, right: Array) -> Array:
    return np.where(np.isinf(left), left / right, np.floor_divide(left, right))


#: Elementwise operators whose operands are converted to numbers.
NUMERIC_OPERATORS: dict[str, Callable[..., Value]] = {
    "+": lambda *operands: reduce(np.add, operands),
    "-": lambda *operands: (np.negative if len(operands) == 1 else np.subtract)(*operands),
    "*": np.multiply,
    "/": np.divide,
    "**": np.power,
    **dict.fromkeys(("%", "%%"), np.mod),
    **dict.fromkeys(("//", "%/%"), _divide_floor),
    "!": lambda operand: make_logical(operand == 0, np.isnan(operand)),
    "&": _apply_and,
    "|": _apply_or,
}


def compare(symbol: str, left: Value, right: Value) -> Value:
    """Compare numbers, text, or the levels of an ordered factor."""
    if isinstance(left, list) or isinstance(right, list):
        raise ModelError(f"{symbol} cannot take a vector. Write x %in% c(...).")
    missing = is_missing(left) | is_missing(right)
    equality = symbol in ("==", "!=")
    factors = [side for side in (left, right) if is_categorical(side)]
    if not equality and factors and (factors[0].cat.ordered or is_label(left) == is_label(right)):
        left, right = (_rank_levels(factors[0], side, symbol) for side in (left, right))
    elif is_label(left) != is_label(right):
        left, right = _coerce_to_numbers(left, right), _coerce_to_numbers(right, left)
        if not equality:
            left, right = (to_numbers(side, f"An operand of {symbol}") for side in (left, right))
    if is_label(left) or is_label(right):
        left, right = (to_text(side).to_numpy(object, na_value="") for side in (left, right))
        return make_logical(COMPARATORS[symbol](left, right).reshape(missing.shape), missing)
    # Integers are not converted, so that large identifiers compare exactly.
    left, right = (to_numbers(side) if is_logical(side) else side for side in (left, right))
    return make_logical(COMPARATORS[symbol](left, right), missing)


def is_member(values: Value, choices: Value) -> Value:
    """Evaluate `values %in% choices`. A missing value is a member only if `choices` has NA."""
    if not isinstance(choices, list | str) and np.ndim(is_missing(choices)):
        raise ModelError("The right side of %in% must be constants, as in g %in% c('a', 'b').")
    choices = choices if isinstance(choices, list) else [choices]
    codes, levels = pd.factorize(to_labels(values))
    distinct = pd.Series(levels) if is_label(values) else np.asarray(levels)
    is_match = np.zeros(len(levels), bool)
    for choice in choices:
        if not is_missing(choice):
            is_match |= compare("==", distinct, choice)
    return np.append(is_match, any(map(is_missing, choices)))[codes]


def select_values(test: Value, yes: Value, no: Value) -> Value:
    """Evaluate `ifelse`. The result is missing where `test` or the selected branch is."""
    if any(isinstance(value, list) for value in (test, yes, no)):
        raise ModelError("ifelse() takes columns and single values, not c(...).")
    test = to_numbers(test, "The condition of ifelse()")
    if is_label(yes) or is_label(no):
        yes, no = (to_text(branch).to_numpy(object) for branch in (yes, no))
        return pd.Series(np.where(np.isnan(test), np.nan, np.where(test, yes, no)), dtype="str")
    result = np.where(np.isnan(test), np.nan, np.where(test, to_numbers(yes), to_numbers(no)))
    if all(
        is_logical(branch) or (np.ndim(branch) == 0 and is_missing(branch)) for branch in (yes, no)
    ):
        return make_logical(result == 1, np.isnan(result))
    return result


def make_sequence(
    from_: float, to: float, by: float | None = None, length_out: int | None = None
) -> list[float]:
    """Evaluate `seq` or `from:to`."""
    if by is None:
        by = (to - from_) / max(length_out - 1, 1) if length_out else 1 if to >= from_ else -1
    count = length_out or np.floor((to - from_) / by + 1e-10) + 1
    if count > MAX_SEQUENCE_LENGTH:
        raise TooLargeError(f"A sequence may have at most {MAX_SEQUENCE_LENGTH:,} values.")
    if not count >= 1:
        raise ModelError(f"by={by} does not lead from {from_} to {to}.")
    return np.clip(from_ + by * np.arange(int(count)), min(from_, to), max(from_, to)).tolist()


def _rank_levels(factor: pd.Series, value: Value, symbol: str) -> Array:
    if not factor.cat.ordered:
        raise DataError(
            f"{symbol} needs an ordered factor. Write ordered(g, levels=c('low', ..., 'high'))."
        )
    levels, texts = list_levels(factor), to_text(value)
    for text in texts.dropna().unique():
        check_choice("level", text, levels)
    return pd.Index(levels).get_indexer(texts).reshape(is_missing(value).shape)


def _coerce_to_numbers(value: Value, other: Value) -> Value:
    """Convert labels that are all numbers, or an ISO date, for comparison with numeric `other`."""
    if not is_label(value):
        return value
    if isinstance(value, str):
        if ISO_DATE.match(value):
            return parse_dates(value)
        if is_logical(other) and value.upper() in ("TRUE", "FALSE"):
            return value.upper() == "TRUE"
    codes, levels = pd.factorize(to_labels(value))
    parsed = pd.to_numeric([format_level(level) for level in levels], errors="coerce")
    if np.isnan(parsed).any():
        return value
    # The code -1 selects the last element; `compare` marks those rows as missing.
    return parsed[0] if isinstance(value, str) else np.append(parsed, 0)[codes]
