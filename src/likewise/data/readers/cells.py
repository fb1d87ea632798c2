"""The cells of a file before type conversion, and the location of the table among them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from likewise.errors import DataError, ModelError, check_choice

DEFAULT_MISSING = ("NA", "N/A", "n/a", "NaN", "nan", ".", "#N/A", "NULL", "null")
#: The number of leading rows from which the delimiter and the header row are detected.
SAMPLE_ROW_COUNT = 200
TEXT_DTYPE = pd.StringDtype("pyarrow", na_value=np.nan)


@dataclass(frozen=True)
class ReadOptions:
    """The file options of the commands. Rows are numbered from 1, as in a spreadsheet."""

    sheet: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    delimiter: str | None = None
    #: Markers of missing values to add to `DEFAULT_MISSING`, and to remove from it.
    missing: Sequence[str] = ()
    not_missing: Sequence[str] = ()
    header_row: int | None = None
    #: "FIRST:LAST", inclusive. Either end may be omitted.
    data_rows: str | None = None

    def __post_init__(self) -> None:
        if self.decimal is not None:
            check_choice("decimal mark", self.decimal, [".", ","])
        if self.data_rows is not None and not re.fullmatch(r"\d*:\d*", self.data_rows):
            raise ModelError(
                f"--data-rows must be FIRST:LAST, such as 3:62 or 3:, not {self.data_rows!r}."
            )

    @property
    def missing_markers(self) -> list[str]:
        """The cells that are missing values. A code such as -99 also stands for -99.0."""
        codes = [marker for marker in self.missing if marker.removeprefix("-").isdecimal()]
        padded = [code + mark + "0" * k for code in codes for mark in ".," for k in range(1, 9)]
        defaults = [marker for marker in DEFAULT_MISSING if marker not in self.not_missing]
        return ["", *defaults, *self.missing, *padded]


@dataclass(frozen=True)
class Cells:
    """A table as its file stores it."""

    #: If `is_text`, every cell is a string and the index holds the row numbers in the file.
    table: pd.DataFrame
    is_text: bool = False
    #: By column position, the numbers behind a workbook's numeric cells or Stata's value labels.
    stored_numbers: Mapping[int, pd.Series] = field(default_factory=dict)
    #: The decimal mark of a value such as 1.234, if the format implies one.
    default_decimal: str | None = None
    #: Where the header was read, and the options that select another one.
    header_hint: str = ""


def find_header_index(rows: Sequence[Sequence[str]], options: ReadOptions) -> int:
    """Return the header's index: the first row with as many filled cells as most rows have."""
    filled_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if not any(filled_counts):
        raise DataError("it is empty.")
    if (number := options.header_row) is not None:
        if not 1 <= number <= len(rows) or not filled_counts[number - 1]:
            raise DataError(f"--header-row is {number}, but that row is empty.")
        return number - 1
    modal_count = Counter(filter(None, filled_counts)).most_common(1)[0][0]
    required_count = max(modal_count, min(2, max(filled_counts)))
    index = next(k for k, count in enumerate(filled_counts) if count >= required_count)
    # A header with an unnamed column is less full than the row of numbers under it.
    has_number = any(re.fullmatch(r"[-+]?[\d.,]+", cell.strip()) for cell in rows[index])
    if index and has_number and 2 * filled_counts[index - 1] >= required_count:
        return index - 1
    return index


def select_data_rows(grid: pd.DataFrame, header_index: int, options: ReadOptions) -> pd.DataFrame:
    """Return the non-blank data rows, named by the header and indexed by row number."""
    names = [name.replace("\u00a0", " ").strip() for name in grid.iloc[header_index]]
    table = grid.set_axis(names, axis=1).set_axis(pd.RangeIndex(1, len(grid) + 1))
    first, _, last = (options.data_rows or ":").partition(":")
    table = table.loc[max(int(first or 0), header_index + 2) : int(last) if last else None]
    blank_rows = table
    for position in range(table.shape[1]):
        if blank_rows.empty:
            break
        blank_rows = blank_rows[blank_rows.iloc[:, position].str.strip() == ""]
    return table.drop(index=blank_rows.index) if len(blank_rows) else table


def describe_cell(values: pd.Series, row_number: int) -> str:
    """Return the location and content of a cell, for an error message."""
    return f"row {row_number} has {values[row_number][:80]!r} in the column {values.name!r}"
