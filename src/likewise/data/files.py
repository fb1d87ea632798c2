"""Reading of tables from delimited text, workbooks, Stata and Parquet files."""

import io
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path

import pandas as pd

from likewise.data.frames import restore_long_integers
from likewise.data.partitions.sources import collect_table, is_partitioned
from likewise.data.readers.cells import DEFAULT_MISSING, Cells, ReadOptions
from likewise.data.readers.conversion import Role, convert_columns
from likewise.data.readers.delimited import read_delimited
from likewise.data.readers.non_data_rows import check_summary_rows, check_units_row
from likewise.data.readers.stata import read_stata
from likewise.data.readers.workbook import read_workbook
from likewise.errors import DataError, LikewiseError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")


class TableFile:
    """A CSV, TSV, Parquet, Excel or Stata file, read by its suffix, with its cells as written.

    `source` may also be "-" for standard input, or a directory of Parquet files that fits in
    memory.
    """

    def __init__(self, source: str | PathLike[str], options: ReadOptions) -> None:
        self.name, self.options = "standard input" if source == "-" else str(source), options
        self.cells = Cells(collect_table(source)) if is_partitioned(source) else self._read(source)
        self.columns = [str(name) for name in self.cells.table.columns if name != ""]
        with self._report_errors():
            if not self.cells.is_text:
                check_typed_format_options(options)
            elif self.cells.table.empty:
                raise DataError(f"it has no rows of data; {self.cells.header_hint}.")

    def convert(
        self, roles: Mapping[str, Role], default_role: Role = "text", check_rows: bool = True
    ) -> pd.DataFrame:
        """Return the table with each column typed by its role.

        With `check_rows`, rows of units and totals are refused unless `data_rows` is stated.
        """
        check_rows = check_rows and self.cells.is_text and self.options.data_rows is None
        with self._report_errors():
            if check_rows:
                check_units_row(self.cells.table, self.options)
            table = convert_columns(self.cells, roles, default_role, self.options)
            if check_rows:
                check_summary_rows(self.cells.table, table)
        return _drop_unnamed_columns(table)

    def copy_columns(self, names: list[str]) -> pd.DataFrame:
        """Return the table with `names` as written, including markers of missing values."""
        options = replace(self.options, missing=(), not_missing=DEFAULT_MISSING)
        roles: dict[str, Role] = dict.fromkeys(names, "text")
        return _drop_unnamed_columns(convert_columns(self.cells, roles, "text", options))

    def _read(self, source: str | PathLike[str]) -> Cells:
        try:
            content = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
        except OSError as error:
            raise DataError(f"Cannot open {self.name}: {error.strerror}.") from None
        suffix = Path(source).suffix.lower()
        with self._report_errors():
            try:
                if not content:
                    raise DataError("it is empty.")
                if suffix in (".parquet", ".pq"):
                    return _read_parquet(content)
                if suffix == ".dta":
                    return read_stata(content)
                if suffix in WORKBOOK_SUFFIXES:
                    return read_workbook(content, self.options)
                return read_delimited(content, self.options)
            except LikewiseError:
                raise
            except Exception as error:  # Each library has its own errors for a damaged file.
                raise DataError(str(error).strip()) from None

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except LikewiseError as error:
            raise DataError(f"Cannot read {self.name}: {error}") from None


def read_table(
    source: str | PathLike[str],
    options: ReadOptions | None = None,
    default_role: Role = "label_and_term",
) -> pd.DataFrame:
    """Read a file in which every column has the same role."""
    return TableFile(source, options or ReadOptions()).convert({}, default_role)


def check_typed_format_options(options: ReadOptions) -> None:
    """Refuse the options that a Parquet or Stata file would otherwise silently ignore."""
    if options.header_row or options.data_rows or options.missing:
        raise DataError(
            "--header-row, --data-rows and --missing apply only to text files and workbooks."
        )


def _read_parquet(content: bytes) -> Cells:
    """Parse a Parquet file. A named index that pandas stored becomes a column."""
    from pyarrow import parquet

    stored = parquet.read_table(io.BytesIO(content))
    table = restore_long_integers(stored.to_pandas(), stored.column)
    if names := [name for name in table.index.names if name is not None and name not in table]:
        table = table.reset_index(names)
    return Cells(table.rename(columns=str))


def _drop_unnamed_columns(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[:, table.columns != ""].reset_index(drop=True)
