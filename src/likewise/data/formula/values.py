"""The values of expressions, and conversions between them.

| Kind | One for each row | Scalar | Missing |
|---|---|---|---|
| Numbers | NumPy array | int, float | NaN |
| Logical | NumPy array, or `BooleanArray` if any is missing | bool | NA |
| Labels | Series or `Factor` | str | NaN |

A vector that is not indexed by row, such as `c(1, 2)`, is a list.
"""

import re
from typing import Any

import numpy as np
import pandas as pd
from pandas.arrays import BooleanArray

from likewise.data.formula.factors import Factor, as_factor, format_level, is_text, require_numeric
from likewise.errors import DataError
from likewise.numerics.arrays import Array

#: Any of the above, a `Basis`, a contrast or None. Each function converts what it is given.
type Value = Any

ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def read_column(series: pd.Series) -> Value:
    """Convert a column. Dates and durations become days."""
    if series.hasnans and series.dtype.kind in "biufO" and not is_categorical(series):
        kind = pd.api.types.infer_dtype(series)
        if kind == "boolean":
            return pd.array(series, "boolean")
        if kind in ("integer", "floating", "decimal", "mixed-integer-float", "empty"):
            return series.to_numpy(float, na_value=np.nan)
        if kind in ("date", "datetime"):
            series = pd.to_datetime(series)
    if is_text(series):
        return series
    return (to_days(series) if series.dtype.kind in "Mm" else series).to_numpy()


def to_days(times: pd.Series) -> pd.Series:
    """Convert durations to days, and dates to days from 1970-01-01."""
    origin = pd.Timestamp(0, tz=times.dt.tz) if times.dtype.kind == "M" else pd.Timedelta(0)
    return (times - origin) / pd.Timedelta(days=1)


def parse_dates(texts: Value, timezone: Any = None, format: str = "ISO8601") -> Value:
    """Convert text to days. Text with no UTC offset is taken to be in `timezone`."""
    labels = to_labels(texts).astype(object)
    dates = pd.to_datetime(labels, format=format, errors="coerce")
    if len(invalid := labels[dates.isna() & labels.notna()]):
        expected = "such as '2024-01-31'" if format == "ISO8601" else f"in the format {format!r}"
        raise DataError(f"{invalid.iloc[0]!r} is not a date {expected}.")
    if dates.dt.tz is None:
        dates = dates.dt.tz_localize(timezone)
    days = to_days(dates).to_numpy()
    return days[0] if isinstance(texts, str) else days


def is_categorical(value: Value) -> bool:
    """Return whether `value` is a Series with declared levels."""
    return isinstance(value, pd.Series) and isinstance(value.dtype, pd.CategoricalDtype)


def is_label(value: Value) -> bool:
    """Return whether `value` is a string, or has a label for each row."""
    return isinstance(value, str) or is_text(value)


def is_logical(value: Value) -> bool:
    """Return whether `value` is boolean."""
    return isinstance(value, bool | BooleanArray) or getattr(value, "dtype", None) == np.bool_


def is_missing(value: Value) -> Value:
    """Return whether each element is missing."""
    return np.asarray(pd.isna(to_labels(value) if isinstance(value, Factor) else value))


def to_numbers(value: Value, label: str = "The argument") -> Array:
    """Convert to floats, with NaN for missing values. Labels raise an error that names `label`."""
    if isinstance(value, BooleanArray):
        return value.to_numpy(float, na_value=np.nan)
    if isinstance(value, list):
        return np.array([require_numeric(item, label, finite=False) for item in value])
    return require_numeric(value, label, finite=False)


def make_logical(truth: Value, missing: Value) -> Value:
    """Combine the booleans `truth` with the mask `missing`."""
    truth, missing = np.broadcast_arrays(truth, missing)
    if not missing.any():
        return truth.astype(bool)[()]
    return BooleanArray(truth.astype(bool), missing.copy()) if truth.ndim else np.nan


def to_labels(value: Value) -> pd.Series:
    """Convert to a Series indexed by position. A scalar gives one element."""
    if isinstance(value, Factor):
        return pd.Series(np.array(value.levels, object)[value.codes])
    if isinstance(value, pd.Series):
        return value.reset_index(drop=True)
    return pd.Series(value if np.ndim(value) else [value])


def to_text(value: Value) -> pd.Series:
    """Convert to strings, with whole numbers spelt without a fraction. NaN stays missing."""
    codes, levels = pd.factorize(to_labels(value))
    return pd.Series(pd.array([*map(format_level, levels.tolist()), None], "str").take(codes))


def list_levels(value: Value) -> list[str]:
    """Return the declared levels of a categorical, or else the levels that occur, as text."""
    levels = value.cat.categories if is_categorical(value) else as_factor(value).levels
    return [format_level(level) for level in levels if not pd.isna(level)]


def make_categorical(codes: Array, levels: list[str], ordered: bool = True) -> pd.Series:
    """Return labels from codes into `levels`, where -1 is missing. Equal levels are merged."""
    merged, distinct = pd.factorize(np.array(levels, object))
    return pd.Series(pd.Categorical.from_codes(np.append(merged, -1)[codes], distinct, ordered))
