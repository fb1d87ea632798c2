"""Curves and their labels, from arrays or from a long table."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from likewise.data.formula.factors import require_numeric
from likewise.data.tables import as_frame, get_column
from likewise.errors import DataError
from likewise.models.applications.curves.curve_batch import CurveBatch
from likewise.numerics.arrays import Array


class TableLayout(NamedTuple):
    """The columns of a long table. With no `coordinates`, they are found from the table."""

    id: str
    time: str
    coordinates: Sequence[str] | None


def is_table(data: Any) -> bool:
    """Whether data have named columns, unlike an array or a list of curves."""
    return isinstance(data, Mapping) or hasattr(data, "columns")


def _is_wide(data: Any, layout: TableLayout) -> bool:
    """Whether a table has a row for each curve: no id or time column, and numbered columns."""
    names = list(getattr(data, "columns", ()))
    numbered = all(any(map(str.isdigit, str(name))) for name in names)
    return bool(names) and numbered and not {layout.id, layout.time} & set(names)


def read_curves(
    data: Any, layout: TableLayout, label: object = None
) -> tuple[CurveBatch, list[str] | None]:
    """Return the curves, and their coordinate names if `data` is a long table.

    The curves of a table are sorted by id, so that the result does not depend on the row order.
    """
    if _is_wide(data, layout):
        data = np.column_stack([_to_floats(values) for _, values in as_frame(data).items()])
    if is_table(data):
        return _read_long_table(as_frame(data), layout, label)
    if isinstance(data, str) or not np.iterable(data):
        raise DataError(
            "Give the curves as a list of (points, coordinates) arrays or as a long table, not as "
            f"{type(data).__name__}."
        )
    items = list(data)
    if not items:
        raise DataError("There are no curves.")
    if all(isinstance(item, pd.DataFrame) and layout.time in item for item in items):
        numbered = [item.assign(**{layout.id: number}) for number, item in enumerate(items)]
        return _read_long_table(as_frame(pd.concat(numbered)), layout, label)
    is_padded = isinstance(data, np.ndarray) and data.dtype != object
    times, values = zip(
        *(_read_curve(item, k, is_padded) for k, item in enumerate(items)), strict=True
    )
    for number, curve in enumerate(values):
        if curve.shape[1] != values[0].shape[1]:
            raise DataError(
                f"Curve {number} has {curve.shape[1]} coordinates and curve 0 has "
                f"{values[0].shape[1]}. Each must be shaped (points, coordinates)."
            )
    ids = np.arange(len(items))
    curve_index = ids.repeat([len(curve) for curve in values])
    return _build_batch(curve_index, np.concatenate(times), np.concatenate(values), ids), None


def read_labels(data: Any, labels: Any, layout: TableLayout, ids: Array) -> Array:
    """Return one label for each of `ids`.

    For a long table, `labels` is a column's name, a mapping or Series by id, a label for each row,
    or a label for each curve in order of first appearance.
    """
    is_long = is_table(data) and not _is_wide(data, layout)
    if labels is None or (isinstance(labels, str) and not is_long):
        raise DataError("Give a label for each curve, or a long table and its column of labels.")
    if isinstance(labels, str):
        labels = get_column(as_frame(data), labels).to_numpy()
    elif isinstance(labels, Mapping) or (is_long and _is_by_id(labels, ids, layout.id)):
        return pd.Series(list(pd.Series(labels).reindex(ids))).to_numpy()
    if np.ndim(labels) != 1:
        raise DataError(f"The labels must form one column, but have the shape {np.shape(labels)}.")
    label_values = pd.Series(list(labels))
    if is_long:
        curve_index = pd.Index(ids).get_indexer(get_column(as_frame(data), layout.id))
        if len(label_values) == len(curve_index):
            by_curve = label_values.groupby(curve_index)
            _reject_invalid_curves(
                by_curve.nunique() > 1, ids, "has several labels. Each curve needs its own id"
            )
            label_values = by_curve.first()
        elif len(label_values) == len(ids):
            label_values = label_values.set_axis(pd.unique(curve_index)).sort_index()
    if len(label_values) != len(ids):
        raise DataError(f"There are {len(ids)} curves and {len(label_values)} labels.")
    return label_values.to_numpy()


def _is_by_id(labels: Any, ids: Array, id_column: str) -> bool:
    """Whether `labels` is a Series whose index holds curve ids, and not row numbers."""
    if not isinstance(labels, pd.Series) or not labels.index.is_unique:
        return False
    index = labels.index
    if index.name == id_column or (index.dtype.kind == "O" and index.isin(ids).any()):
        return True
    return not isinstance(index, pd.RangeIndex) and set(index) == set(ids)


def _read_long_table(
    table: pd.DataFrame, layout: TableLayout, label: object
) -> tuple[CurveBatch, list[str]]:
    if not len(table):
        raise DataError("There are no curves: the table has no rows.")
    curve_index, ids = pd.factorize(get_column(table, layout.id), sort=True)
    if (curve_index < 0).any():
        raise DataError(f"{layout.id!r} is missing in {(curve_index < 0).sum():,} rows.")
    times = get_column(table, layout.time)
    if times.dtype.kind in "mM":
        times = (times - times.min()).dt.total_seconds()
    names = list(
        layout.coordinates
        or _find_coordinate_columns(table, curve_index, [layout.id, layout.time, label])
    )
    if not names:
        raise DataError("The table has no column of measurements beside id, time and label.")
    values = np.column_stack([_to_floats(get_column(table, name)) for name in names])
    return _build_batch(curve_index, _to_floats(times), values, np.asarray(ids)), names


def _find_coordinate_columns(
    table: pd.DataFrame, curve_index: Array, excluded: list[object]
) -> list[str]:
    """Return the columns that vary within a curve, except row counters and `excluded`."""
    names = [name for name in table if name not in [o for o in excluded if isinstance(o, str)]]
    varying = [
        name
        for name in names
        if get_column(table, name).groupby(curve_index).nunique().max() > 1
        and not (table[name].dtype.kind == "i" and (table[name].diff().iloc[1:] == 1).all())
    ]
    return varying or names


def _to_floats(values: pd.Series) -> Array:
    if values.dtype.kind in "biuf":
        return values.to_numpy(float, na_value=np.nan)
    floats, present = np.full(len(values), np.nan), values.notna().to_numpy()
    if present.any():
        inferred = values[present].infer_objects()
        raw_values = (
            inferred.to_numpy() if inferred.dtype.kind in "biuf" else inferred.astype("string")
        )
        floats[present] = require_numeric(raw_values, str(values.name), finite=False)
    return floats


def _read_curve(curve: Any, number: int, is_padded: bool) -> tuple[Array, Array]:
    """Return a curve's times and values. If `is_padded`, trailing NaN rows are dropped."""
    has_times = isinstance(curve, tuple) and len(curve) == 2 and np.iterable(curve[0])
    try:
        values: Array = np.ma.filled(np.ma.asarray(curve[1] if has_times else curve, float), np.nan)
        values = np.asarray(values[:, None] if values.ndim == 1 else values)
        times = np.asarray(curve[0], float) if has_times else np.arange(float(len(values)))
    except TypeError, ValueError:
        raise DataError(f"Curve {number} is not an array of numbers.") from None
    if values.ndim != 2 or times.shape != values.shape[:1]:
        raise DataError(
            f"Curve {number} must be shaped (points, coordinates), with one time for each point."
        )
    kept = ~np.isnan(values[::-1]).all(axis=1)
    end = len(values) - int(kept.argmax()) if is_padded and kept.any() else len(values)
    return times[:end], values[:end]


def _build_batch(curve_index: Array, times: Array, values: Array, ids: Array) -> CurveBatch:
    """Validate and sort the points, and drop all-NaN ones except a curve's first and last."""

    def count_by_curve(points: Any) -> Array:
        return np.bincount(curve_index[points], minlength=len(ids))

    _reject_invalid_curves(
        count_by_curve(~np.isfinite(times)) > 0, ids, "has a missing or infinite time"
    )
    _reject_invalid_curves(
        count_by_curve(np.isinf(values).any(1)) > 0,
        ids,
        "has an infinite value. Mark a gap with NaN",
    )
    order = np.lexsort((times, curve_index))
    curve_index, times, values = curve_index[order], times[order], values[order]
    first, last = np.diff(curve_index, prepend=-1) > 0, np.diff(curve_index, append=len(ids)) > 0
    measured = ~np.isnan(values).all(1)
    _reject_invalid_curves(
        count_by_curve(measured) < 2, ids, "has fewer than two points with values"
    )
    repeated = ~first & (np.diff(times, prepend=np.nan) == 0)
    _reject_invalid_curves(
        count_by_curve(repeated) > 0, ids, "has two points at one time. Each curve needs its own id"
    )
    kept = measured | first | last
    return CurveBatch(
        (times - times[first][curve_index])[kept], values[kept], count_by_curve(kept), ids
    )


def _reject_invalid_curves(is_invalid: Any, ids: Array, problem: str) -> None:
    if len(invalid_ids := ids[np.asarray(is_invalid)].tolist()):
        suffix = f" (and {len(invalid_ids) - 1:,} more)" if len(invalid_ids) > 1 else ""
        raise DataError(f"Curve {invalid_ids[0]!r}{suffix} {problem}.")
