"""Detection of numeric and categorical values, and encoding of factors."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from likewise.errors import DataError
from likewise.numerics.arrays import Array

_NUMBER = re.compile(r"\s*[-+\u2212]?[$€£]?(\d[\d.,' \u00a0]*|[.,]\d+)([eE][-+]?\d+)?%?\s*")
#: A date in any common order, with an optional time.
DATE_PATTERN = (
    r"(?:\d{1,4}[-/. ](?:\d\d?|[A-Za-z]{3,9})[-/. ]|[A-Za-z]{3,9} \d\d?, )\d{2,4}"
    r"(?:[ T]\d\d?:[-+\d:. ZUTCAPM]*)?"
)
#: A number with or without a unit, or a date.
_MEASUREMENT = re.compile(rf"{_NUMBER.pattern}(?:[^\W\d]+|[$€£])?|\d+[-/. ]\w+[-/. ]\d+[\d :T]*")
_NUMERIC_LABEL = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_MAX_NUMERIC_LABELS = 20
#: Sums of squares and their derivatives overflow for much larger values.
MAX_MAGNITUDE = 1e100


@dataclass(frozen=True)
class Factor:
    """Codes into the levels that occur. The first level is the reference."""

    codes: Array
    levels: tuple[Any, ...]
    contrasts: str = "treatment"
    #: The requested reference level, if any.
    reference: Any = None

    def recode(self, levels: Sequence[Any]) -> Array:
        """Return the code of each row among `levels`, or -1. See `match_levels`."""
        return match_levels(self.levels, levels)[self.codes]


class _CrossedLevels(tuple[str, ...]):
    """The labels "a:b" of combinations of levels."""

    #: The factors that were crossed, each with one row for each combination.
    components: Sequence[Factor]


@dataclass(frozen=True)
class Basis:
    """Several numeric columns from one expression, such as a spline. Shape (columns, rows)."""

    values: Array
    names: Sequence[str]


def is_text(values: Any) -> bool:
    """Return whether `values` are labels, as opposed to numbers, booleans or times."""
    if isinstance(values, pd.Series):
        return values.dtype.kind not in "biufMm"
    return isinstance(values, Factor)


def as_factor(values: Any) -> Factor:
    """Encode `values` with sorted levels, or in a categorical's order. Drop unused levels."""
    if isinstance(values, Factor):
        return values
    if not isinstance(values, pd.Series | np.ndarray) or values.ndim != 1:
        raise DataError("A factor must be made from one column.")
    codes, levels = pd.factorize(values, sort=True, use_na_sentinel=False)
    return Factor(codes, tuple(levels.tolist()))


def format_level(level: Any) -> str:
    """Format `level`. An integer-valued float is formatted as an integer."""
    return str(int(level) if isinstance(level, float) and level.is_integer() else level)


def match_levels(levels: Sequence[object], known: Sequence[object]) -> Array:
    """Return the index of each of `levels` in `known`, or -1.

    Two strings match only if they are equal. A number has lost its spelling, so it also matches
    a string of the same value: 2 matches "2" or else "002".
    """
    if isinstance(levels, _CrossedLevels) and isinstance(known, _CrossedLevels):
        pairs = zip(levels.components, known.components, strict=True)
        keys = pd.MultiIndex.from_arrays([new.recode(old.levels) for new, old in pairs])
        return pd.MultiIndex.from_arrays([old.codes for old in known.components]).get_indexer(keys)
    indices_by_text = {format_level(level): index for index, level in enumerate(known)}
    indices = np.array([indices_by_text.get(format_level(level), -1) for level in levels], np.intp)
    level_types = {*map(type, levels), *map(type, known)}
    if len(level_types) == 1:
        return indices
    number_type = float if float in level_types else Decimal
    indices_by_value = defaultdict(list)
    for index, level in enumerate(known):
        if (value := _parse_level(level, number_type)) is not None:
            indices_by_value[value].append(index)
    for position, level in enumerate(levels):
        is_inexact = isinstance(level, float) and not (level.is_integer() and abs(level) < 2**53)
        if indices[position] >= 0 and not is_inexact:
            continue
        candidates = [
            index
            for index in indices_by_value.get(_parse_level(level, number_type), ())  # type: ignore[arg-type]
            if not (isinstance(level, str) and isinstance(known[index], str))
        ]
        if len(candidates) > 1:
            raise DataError(
                f"The number {level!r} may be the label {known[candidates[0]]!r} or "
                f"{known[candidates[1]]!r}. Give the column as text, as it was when fitted."
            )
        if candidates:
            indices[position] = candidates[0]
    return indices


def respell_labels(labels: Iterable[object], known: Sequence[object]) -> list[object]:
    """Return `labels`, with each one that matches a level in `known` replaced by that level."""
    input_labels = list(labels)
    indices = match_levels(input_labels, known)
    return [known[k] if k >= 0 else label for label, k in zip(input_labels, indices, strict=True)]


def _parse_level(level: object, number_type: type[float | Decimal]) -> float | Decimal | None:
    text = format_level(level)
    return number_type(text.replace(",", ".")) if _NUMERIC_LABEL.fullmatch(text) else None


def describe_similar_levels(factor: Factor, label: str) -> list[str]:
    """Return a note on the first two levels that differ only in case, spaces or final dots."""
    first_levels: dict[str, str] = {}
    for level in factor.levels:
        if isinstance(level, str) and len(level) > 2:
            normal_form = "".join(
                unicodedata.normalize("NFKC", level).casefold().rstrip(".").split()
            )
            if first_levels.setdefault(normal_form, level) != level:
                return [
                    f"In {label}, {first_levels[normal_form]!r} and {level!r} are taken as "
                    "different levels. If they are one, spell them alike."
                ]
    return []


def cross_factors(factors: Sequence[Factor]) -> Factor:
    """Return the factor of the observed combinations of `factors`, labelled "a:b"."""
    if len(factors) == 1:
        return factors[0]
    codes, level_codes = factors[0].codes, [np.arange(len(factors[0].levels))]
    for factor in factors[1:]:
        codes, pairs = pd.factorize(codes * len(factor.levels) + factor.codes, sort=True)
        outer, inner = np.divmod(pairs, len(factor.levels))
        level_codes = [*(previous[outer] for previous in level_codes), inner]
    components = [Factor(c, f.levels) for c, f in zip(level_codes, factors, strict=True)]
    texts = [np.array([*map(format_level, f.levels)], object)[f.codes] for f in components]
    levels = _CrossedLevels(map(":".join, zip(*texts, strict=True)))
    levels.components = components
    return Factor(codes, levels)


def require_numeric(
    values: Any,
    name: str,
    advice: str = "",
    finite: bool = True,
    max_magnitude: float = MAX_MAGNITUDE,
) -> Array:
    """Return `values` as floats, or raise a `DataError` that shows a non-numeric value."""
    if is_text(values):
        factor = as_factor(values)
        check_numbers_as_text(factor, name, advice="")
        example = factor.levels[0] if factor.levels else ""
        raise DataError(f"{name!r} must hold numbers, but has labels such as {example!r}. {advice}")
    if not isinstance(values, np.ndarray | np.generic | float | int):
        raise DataError(f"{name} must give one number for each row.")
    array = np.asarray(values, float)
    if finite and not (np.abs(array) <= max_magnitude).all():
        if not (invalid := ~np.isfinite(array)).any():
            raise DataError(
                f"{name!r} holds {array.flat[np.abs(array).argmax()]:g}, but values must be at "
                "most 1e100 in magnitude. Rescale it, or mark the value as missing."
            )
        raise DataError(
            f"{name!r} is not a finite number in {invalid.sum():,} of {array.size:,} rows. Remove "
            "those rows, or change the formula so that it is."
        )
    return array


def find_non_numeric_row(factor: Factor, allow_classes: bool) -> int | None:
    """Return the first row that is not a number, if there is one and the rest mostly are.

    With `allow_classes`, a few labels such as 0, 1, 2-3 and 4+ count as a factor.
    """
    texts = [str(level) for level in factor.levels]
    is_number = np.array([bool(_NUMBER.fullmatch(text)) for text in texts], bool)
    are_classes = len(texts) <= 10 and all(re.fullmatch(r"\d+(\+|-\d+)?", text) for text in texts)
    if is_number.all() or (are_classes and allow_classes):
        return None
    numeric_rows = is_number[factor.codes]
    if numeric_rows.mean() > 0.5 or is_number.sum() > max(10, len(texts) / 2):
        return int(numeric_rows.argmin())
    return None


def check_numbers_as_text(factor: Factor, name: str, advice: str) -> None:
    """Raise `DataError` if `factor` appears to be a numeric column that was read as text."""
    texts = [str(level) for level in factor.levels]
    if (index := find_non_numeric_row(factor, allow_classes=bool(advice))) is not None:
        raise DataError(
            f"{name!r} holds numbers, but also values such as {texts[factor.codes[index]]!r}. "
            f"Correct them or mark them as missing. {advice}"
        )
    has_many_levels = len(texts) > min(_MAX_NUMERIC_LABELS, max(len(factor.codes) / 2, 4))
    non_integers = [text for text in texts if not re.fullmatch(r"-?\d+", text)]
    if has_many_levels and non_integers and all(map(_MEASUREMENT.fullmatch, texts)):
        raise DataError(
            f"{name!r} holds numbers or dates written as text, such as {non_integers[0]!r}. "
            f"Make them plain numbers, or dates such as 2024-01-31. {advice}"
        )
