"""Conversion of Arrow tables and dicts to pandas, without rounding long integers."""

from collections.abc import Callable, Hashable, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa

NULLABLE_INTEGER_TYPES = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}


def exceeds_float_precision(values: pd.Series) -> bool:
    """Return whether a numeric column reaches the range where floats skip integers."""
    if values.dtype.kind not in "iuf":
        return False
    is_single = values.dtype.kind == "f" and values.dtype.itemsize == 4
    return bool((values.abs() >= 2 ** (24 if is_single else 53)).any())


def restore_long_integers(
    frame: pd.DataFrame, get_column: Callable[[str], pa.Array | pa.ChunkedArray]
) -> pd.DataFrame:
    """Return `frame`, with a nullable type for long integers that nulls had turned into floats.

    `get_column` returns a column of the table from which `frame` was converted.
    """
    for position, name in enumerate(frame.columns):
        values = frame.iloc[:, position]
        if values.dtype.kind == "f" and exceeds_float_precision(values):
            exact = get_column(str(name)).to_pandas(types_mapper=NULLABLE_INTEGER_TYPES.get)
            frame.isetitem(position, exact.array)
    return frame


def convert_mapping(columns: Mapping[Hashable, object]) -> pd.DataFrame:
    """Return a data frame. Long integers with gaps stay Python integers, and not floats."""
    is_single_row = all(map(np.isscalar, columns.values()))
    frame = pd.DataFrame(dict(columns), index=[0] if is_single_row else None, copy=False)
    for position, original in enumerate(columns.values()):
        values = frame.iloc[:, position]
        if (
            isinstance(original, list | tuple | np.ma.MaskedArray)
            and values.dtype.kind == "f"
            and exceeds_float_precision(values)
        ):
            items = original.tolist() if isinstance(original, np.ma.MaskedArray) else list(original)
            frame.isetitem(position, pd.array(items))
    return frame
