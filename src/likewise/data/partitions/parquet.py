"""A directory of Parquet files as a Dask data frame, with its columns checked and typed."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from urllib.parse import unquote

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from likewise.data.frames import NULLABLE_INTEGER_TYPES
from likewise.errors import DataError

_SUFFIXES = (".parquet", ".parq", ".pq")
_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"


def read_parquet_directory(directory: Path) -> dd.DataFrame:
    """Open the files lazily. A named index that pandas stored becomes a column."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    if not (paths := [path for path in paths if path.suffix in _SUFFIXES]):
        raise DataError(f"it has no file whose name ends in {', '.join(_SUFFIXES)}.")
    options: dict[str, object] = {}
    first_names = None
    for path in paths:
        metadata = parquet.read_metadata(path)
        names = metadata.schema.to_arrow_schema().names
        first_names = first_names or [name for name in names if not name.startswith("__index")]
        if absent := [name for name in first_names if name not in names]:
            raise DataError(f"{path} lacks the column {absent[0]!r}, which {paths[0]} has.")
        if _may_have_long_integers(metadata):
            options["arrow_to_pandas"] = {"types_mapper": NULLABLE_INTEGER_TYPES.get}
    if schema := _build_key_schema([path.parent.relative_to(directory) for path in paths]):
        options["dataset"] = {"partitioning": {"flavor": "hive", "schema": schema}}
    frame = dd.read_parquet(directory, **options)
    index_name = frame.index.name
    return frame if index_name in (None, *frame.columns) else frame.reset_index()


def _may_have_long_integers(metadata: parquet.FileMetaData) -> bool:
    """Return whether the default conversion to floats might round an integer column."""
    for position, column in enumerate(metadata.schema):
        if column.physical_type != "INT64" or column.logical_type.type not in ("NONE", "INT"):
            continue
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            statistics = group.column(position).statistics
            if statistics is None or not statistics.has_min_max:
                return True
            if max(-statistics.min, statistics.max) >= 2**53:
                return True
    return False


def _build_key_schema(directories: Sequence[Path]) -> pa.Schema:
    """Return the types of the partition keys, which are spelled as in `year=2024/site=002`."""
    values_by_key = defaultdict(set)
    for directory in directories:
        for key, separator, value in (part.partition("=") for part in directory.parts):
            if separator:
                values_by_key[unquote(key)].add(unquote(value))
    return pa.schema(
        {key: _select_key_type(values - {_NULL_KEY}) for key, values in values_by_key.items()}
    )


def _select_key_type(values: Collection[str]) -> pa.DataType:
    """A key is a number only if it prints as it was written."""
    if all(re.fullmatch(r"0|-?[1-9]\d{0,14}", value) for value in values):
        return pa.int64()
    numbers = pd.to_numeric(pd.Series(list(values)), errors="coerce").astype(float)
    if all(value == repr(number) for value, number in zip(values, numbers.tolist(), strict=True)):
        return pa.float64()
    return pa.string()
