"""Encoding of values as JSON trees. A non-JSON type is an object whose one key is its tag."""

import datetime as dt
import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from likewise.errors import DataError
from likewise.numerics.arrays import Array

#: The maximum nesting depth of encoded content.
_MAX_DEPTH = 64

#: The constructor for each tag. Reading a file can call nothing else.
_BUILDERS: dict[str, Callable[..., Any]] = {
    "float": float,
    "tuple": lambda *items: items,
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "scalar": lambda array: array[()],
    "objects": lambda items, shape: np.fromiter(items, object).reshape(shape),
    "NA": lambda: pd.NA,
    "NaT": lambda: pd.NaT,
    "decimal": Decimal,
    "date": dt.date.fromisoformat,
    "time": dt.time.fromisoformat,
    "item": lambda column: column[0],
    "column": lambda index: _get_values(index),
    "categorical": pd.Categorical.from_codes,
    "zoned": lambda utc, zone: pd.DatetimeIndex(utc, tz="UTC").tz_convert(_parse_zone(zone)).array,
    "periods": lambda ordinals, freq: pd.PeriodIndex.from_ordinals(ordinals, freq=freq).array,
    "intervals": pd.arrays.IntervalArray.from_arrays,
    "strings": lambda items, missing: pd.array(items, pd.StringDtype(na_value=missing)),
    "extension": lambda items, dtype: pd.array(items, _parse_extension_dtype(dtype)),
    "index": lambda values, name: pd.Index(values, values.dtype, name=name, tupleize_cols=False),
    "multiindex": lambda *levels: pd.MultiIndex.from_arrays(levels),
    "series": lambda values, index, name: pd.Series(values, index, values.dtype, name),
    "frame": lambda columns, index, names: _build_frame(columns, index, names),
}


def encode(value: Any, arrays: list[Array], depth: int = 0) -> Any:
    """Return the tree of `value`. Its arrays are appended to `arrays` and referenced by index."""
    if depth > _MAX_DEPTH:
        raise DataError(f"Cannot save content that is nested more than {_MAX_DEPTH} deep.")
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list):
        return [encode(item, arrays, depth + 1) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufcmMU":
        arrays.append(value)
        return {"array": len(arrays) - 1}
    tag, *parts = _decompose_value(value)
    return {tag: [encode(part, arrays, depth + 1) for part in parts]}


def decode(tree: Any, read_array: Callable[[int], Array], depth: int = 0) -> Any:
    """Return the value that `tree` encodes. `read_array` reads a stored array by its index."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"its content is nested more than {_MAX_DEPTH} deep")
    if isinstance(tree, list):
        return [decode(item, read_array, depth + 1) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((tag, parts),) = tree.items()
    if tag == "array":
        return read_array(parts)
    if tag not in _BUILDERS:
        raise ValueError(f"it holds a value of the unknown type {tag!r}")
    arguments = [decode(part, read_array, depth + 1) for part in parts]
    # An empty array costs no bytes however long its first axis is.
    if any(isinstance(part, np.ndarray) and part.ndim > 1 for part in arguments) and tag != "tuple":
        raise ValueError(f"a value of type {tag!r} is made from an array of several axes")
    return _BUILDERS[tag](*arguments)


def _decompose_value(value: Any) -> tuple[Any, ...]:
    """Return the tag of `value`, followed by the arguments of that tag's constructor."""
    match value:
        case float():
            return "float", repr(value)
        case tuple():
            return "tuple", *value
        case Mapping():
            return "dict", list(value), list(value.values())
        case np.generic():
            return "scalar", np.asarray(value)
        case np.ndarray() if value.dtype == object:
            return "objects", list(value.flat), list(value.shape)
        case _ if value is pd.NA or value is pd.NaT:
            return ("NA" if value is pd.NA else "NaT",)
        case Decimal():
            return "decimal", str(value)
        case dt.datetime() | dt.timedelta() | pd.Period() | pd.Interval():
            return "item", pd.Index([value])
        case dt.date() | dt.time():
            return "date" if isinstance(value, dt.date) else "time", value.isoformat()
        case pd.DataFrame():
            return "frame", [_get_values(c) for _, c in value.items()], value.index, value.columns
        case pd.Series():
            return "series", _get_values(value), value.index, value.name
        case pd.MultiIndex():
            return "multiindex", *map(value.get_level_values, range(value.nlevels))
        case pd.Index():
            return "index", _get_values(value), value.name
        case pd.api.extensions.ExtensionArray():
            return _decompose_column(value)
    raise DataError(f"Cannot save a value of type {type(value).__name__}: it is not plain data.")


def _decompose_column(column: Any) -> tuple[Any, ...]:
    match column.dtype:
        case pd.CategoricalDtype():
            return "categorical", column.codes, column.categories, column.ordered
        case pd.DatetimeTZDtype(tz=zone):
            return "zoned", column.tz_convert(None).to_numpy(), _format_zone(zone)
        case pd.PeriodDtype():
            return "periods", column.asi8, column.freqstr
        case pd.IntervalDtype():
            return "intervals", column.left, column.right, column.closed
        case pd.StringDtype(na_value=missing):
            return "strings", column.to_numpy(object, na_value=None).tolist(), missing
    if column.dtype.kind not in "biuf":
        # Arrow's text, dates and decimals keep their values, in pandas's own types.
        return "column", pd.Index(column.tolist())
    return "extension", column.tolist(), str(column.dtype)


def _format_zone(zone: dt.tzinfo) -> str:
    """Return the offset of a fixed zone, whose name is arbitrary, or else the zone's name."""
    offset = zone.utcoffset(None)
    return str(zone if offset is None or hasattr(zone, "key") else dt.timezone(offset))


def _parse_zone(text: str) -> dt.tzinfo:
    """Return the zone whose `str` is `text`, for zones of the standard library, dateutil and pytz.

    The instants are stored in UTC, so an unknown zone is replaced by UTC without changing them.
    """
    if match := re.fullmatch(r"tzoffset\(.*, (-?\d+)\)|pytz\.FixedOffset\((-?\d+)\)", text):
        return dt.timezone(dt.timedelta(seconds=int(match[1] or 0), minutes=int(match[2] or 0)))
    if match := re.fullmatch(r"tz(?:file|str)\('(?:.*zoneinfo/)?(.*)'\)", text):
        text = match[1]
    try:
        # pandas would open the path that follows "dateutil/".
        return pd.DatetimeTZDtype(tz=text.replace("dateutil/", "")).tz
    except LookupError, ValueError, OSError:
        return dt.UTC


def _parse_extension_dtype(name: str) -> Any:
    dtype = pd.api.types.pandas_dtype(name)
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds a column of type {name}")
    return dtype


def _get_values(column: pd.Series | pd.Index) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _build_frame(columns: list[Any], index: pd.Index, names: pd.Index) -> pd.DataFrame:
    if any(column.shape != (len(index),) for column in columns):
        raise ValueError("the columns of a table differ in length")
    typed = {index: pd.Series(c, dtype=c.dtype) for index, c in enumerate(columns)}
    return pd.DataFrame(typed, range(len(index))).set_axis(index).set_axis(names, axis=1)
