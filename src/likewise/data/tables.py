"""Conversion of input tables to pandas, and selection of complete cases."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from likewise.data.frames import convert_mapping, exceeds_float_precision, restore_long_integers
from likewise.data.missing import get_rules, is_required, merge_columns
from likewise.data.partitions.sources import check_collected_size, collect_table, is_partitioned
from likewise.errors import DataError, format_unknown_name
from likewise.numerics.arrays import Array

_NUMPY_TYPES = {"b": bool, "i": np.int64, "u": np.uint64, "f": float}


class UnknownColumnError(DataError):
    """A table has no column of the given name."""


def as_frame(data: Any) -> pd.DataFrame:
    """Convert a table or a dict of columns to a pandas data frame with string column names."""
    if isinstance(data, Mapping | np.recarray):
        try:
            data = convert_mapping(data) if isinstance(data, Mapping) else pd.DataFrame(data)
        except ValueError as error:
            raise DataError(f"The entries of the data do not form a table: {error}") from None
    elif is_partitioned(data):
        data = collect_table(data)
    elif isinstance(data, str | PathLike):
        raise DataError(
            f"{data} is not a directory of Parquet files. Read a single file with pandas."
        )
    elif not isinstance(data, pd.DataFrame):
        import narwhals

        table = narwhals.from_native(data, pass_through=True)
        if isinstance(table, narwhals.LazyFrame):
            cell_count = table.select(narwhals.len()).collect().item() * len(table.collect_schema())
            check_collected_size(
                8 * cell_count, "Only a Dask frame or a Parquet directory is read in partitions."
            )
            table = table.collect()
        if not isinstance(table, narwhals.DataFrame):
            raise DataError(
                "The data must be a pandas, Polars, Arrow or Dask table, a dict of columns or a "
                f"directory of Parquet files, not {type(data).__name__}."
            )
        data = restore_long_integers(table.to_pandas(), lambda name: table[name].to_arrow())
    return data if all(isinstance(name, str) for name in data) else data.rename(columns=str)


def select_columns(frame: Any, names: Iterable[str]) -> Any:
    """Select the columns `names` of a Dask data frame, so that the others are never read."""
    header = pd.DataFrame(columns=frame.columns)
    return frame[list(dict.fromkeys(get_column(header, name).name for name in names))]


def get_column(table: pd.DataFrame, name: str) -> pd.Series:
    """Return the column `name` of `table`, matching names under Unicode normalisation."""
    if name not in table.columns:
        names_by_normal_form = {
            unicodedata.normalize("NFC", str(other)): other for other in table.columns
        }
        if unicodedata.normalize("NFC", str(name)) not in names_by_normal_form:
            raise UnknownColumnError(format_unknown_name("column", name, table.columns))
        name = names_by_normal_form[unicodedata.normalize("NFC", str(name))]
    if isinstance(values := table[name], pd.DataFrame):
        raise DataError(f"The data have {values.shape[1]} columns named {name!r}.")
    return values


@dataclass(frozen=True)
class Sample:
    """The rows and columns that a model uses."""

    table: pd.DataFrame
    #: The index of each row in the input table.
    rows: Array
    notes: tuple[str, ...] = ()

    def drop_rows(self, dropped: Array, reason: str) -> Sample:
        if not dropped.any():
            return self
        note = format_dropped_note(dropped.sum(), len(dropped), reason)
        return Sample(self.table[~dropped], self.rows[~dropped], (*self.notes, note))

    def align_to_input(self, results: pd.DataFrame, input_table: pd.DataFrame) -> pd.DataFrame:
        """Reindex `results` for this sample to `input_table`, with NaN in dropped rows."""
        return (
            results.set_axis(self.rows).reindex(range(len(input_table))).set_axis(input_table.index)
        )


def format_dropped_note(dropped_count: int, row_count: int, reason: str) -> str:
    """Return a note on the dropped rows. Raise `DataError` if all rows were dropped."""
    if dropped_count == row_count:
        raise DataError(f"No rows are left after dropping those with {reason}.")
    return f"Dropped {dropped_count:,} of {row_count:,} rows with {reason}."


def select_complete_rows(table: pd.DataFrame, names: Iterable[str]) -> Sample:
    """Return the columns `names`, in rows where no required column or term is missing."""
    if not len(table):
        raise DataError("The data have no rows.")
    names = merge_columns(names)
    # Arrays, unlike Series, are not aligned on an index that may repeat.
    arrays = {str(name): get_column(table, name).array for name in names}
    sample = Sample(pd.DataFrame(arrays, table.index, copy=True), np.arange(len(table)))
    masks = find_missing_rows(table, names)
    counts = ", ".join(f"{label}: {mask.sum():,}" for label, mask in masks.items())
    dropped = reduce(np.logical_or, masks.values(), np.zeros(len(table), bool))
    sample = sample.drop_rows(dropped, f"missing values ({counts})")
    for name, dtype in sample.table.dtypes.items():
        if (not isinstance(dtype, np.dtype) or dtype.kind == "O") and not sample.table[
            name
        ].hasnans:
            sample.table[name] = _to_numpy_type(sample.table[name])
    return sample


def find_missing_rows(table: pd.DataFrame, names: Sequence[str]) -> dict[str, Array]:
    """Return the rows that each required column, or each term's rule, excludes, by its label."""
    masks = {
        str(n): np.asarray(pd.isna(get_column(table, n).array)) for n in names if is_required(n)
    }
    for rule in get_rules(names):
        mask = rule.find_missing(table)
        # Where the term is missing exactly when a column is, the column is the clearer cause.
        column_masks = {name: get_column(table, name).isna().to_numpy() for name in rule.columns}
        masks |= (
            column_masks
            if (mask == np.any([*column_masks.values()], axis=0)).all()
            else {rule.label: mask}
        )
    return {label: mask for label, mask in masks.items() if mask.any()}


def _to_numpy_type(values: pd.Series) -> Any:
    """Convert complete object, decimal or nullable numeric `values` to a NumPy dtype."""
    if values.dtype.kind in _NUMPY_TYPES:
        return values.to_numpy(_NUMPY_TYPES[values.dtype.kind])
    if isinstance(values.dtype, pd.CategoricalDtype):
        return values.array
    match pd.api.types.infer_dtype(values):
        case "floating" | "decimal" | "mixed-integer-float":
            floats = values.astype(float)
            # Databases return long integer identifiers as decimals.
            if exceeds_float_precision(floats) and (floats % 1 == 0).all():
                integers = pd.Series([*map(int, values)])
                return (integers if integers.dtype.kind in "iu" else floats).to_numpy()
            return floats.to_numpy()
        case "integer" | "boolean":
            return values.infer_objects().array
        case "date" | "datetime":
            return pd.to_datetime(values).array
        case "string" | "datetime64" | "timedelta64":
            return values.array
    return values.astype(str).array
