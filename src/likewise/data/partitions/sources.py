"""Detection, opening and collection of partitioned tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from likewise.errors import DataError, TooLargeError

#: A table of at most this many rows is collected into memory, since it would be a single task.
MAX_COLLECTED_ROWS = 100_000
MAX_COLLECTED_BYTES = 1e9
_DEFAULT_ADVICE = "This cannot be done a partition at a time."


def is_partitioned(data: Any) -> bool:
    """Return whether `data` is a Dask data frame or the path of a directory."""
    if isinstance(data, str | PathLike):
        return bool(fspath(data)) and Path(data).is_dir()
    return hasattr(data, "map_partitions") and hasattr(data, "columns")


def open_partitioned_table(data: Any) -> Any:
    """Return `data` as a Dask data frame with string column names."""
    if not isinstance(data, str | PathLike):
        return data if all(isinstance(name, str) for name in data) else data.rename(columns=str)
    try:
        from likewise.data.partitions.parquet import read_parquet_directory
    except ImportError:
        raise DataError(
            "A directory of Parquet files needs: pip install 'dask[complete]'."
        ) from None
    try:
        return read_parquet_directory(Path(data).resolve())
    except Exception as error:  # a damaged file raises any of several errors
        raise DataError(f"Cannot read the Parquet files in {data}: {error}") from None


def is_large(frame: Any) -> bool:
    """Return whether `frame` has more than `MAX_COLLECTED_ROWS` rows."""
    return count_table_rows(frame) > MAX_COLLECTED_ROWS


@contextmanager
def translate_partition_errors() -> Iterator[None]:
    """Convert I/O errors and killed workers during a pass to `DataError` and `TooLargeError`."""
    from pyarrow import ArrowException

    try:
        yield
    except (OSError, ArrowException) as error:
        raise DataError(
            f"Cannot read the partitions: {error}. Every file must be intact, have the same "
            "columns and types, and be readable by every worker."
        ) from None
    except _get_worker_errors() as error:
        raise TooLargeError(
            "Workers died repeatedly on one partition. Use smaller partitions, or more memory."
        ) from error


def _get_worker_errors() -> tuple[type[Exception], ...]:
    """Return the errors that report a killed worker, or none if `distributed` is not installed."""
    try:
        from distributed import KilledWorker
    except ImportError:
        return ()
    return (KilledWorker,)


@translate_partition_errors()
def count_table_rows(frame: Any) -> int:
    """Return the number of rows in the partitioned table `frame`."""
    return len(frame)


@translate_partition_errors()
def collect_table(data: Any, advice: str = _DEFAULT_ADVICE) -> Any:
    """Return the whole table in memory. If it is too large, raise an error with `advice`."""
    frame = open_partitioned_table(data)
    check_collected_size(
        count_table_rows(frame) * sum(getattr(k, "itemsize", 8) for k in frame.dtypes), advice
    )
    if not all(dtype.kind in "biufMm" for dtype in frame.dtypes):
        check_collected_size(frame.memory_usage(index=False, deep=True).sum().compute(), advice)
    table = frame.compute()
    return table.reset_index(drop=True) if isinstance(data, str | PathLike) else table


def check_collected_size(byte_count: float, advice: str = _DEFAULT_ADVICE) -> None:
    """Raise `TooLargeError` if `byte_count` exceeds `MAX_COLLECTED_BYTES`."""
    if byte_count > MAX_COLLECTED_BYTES:
        raise TooLargeError(
            f"{advice} The table would take about {byte_count / 1e9:.2g} GB of memory, and at most "
            f"{MAX_COLLECTED_BYTES / 1e9:g} GB is collected automatically. Pass fewer rows or "
            "columns, or collect it yourself and pass the result."
        )
