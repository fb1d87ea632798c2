"""Excel workbooks."""

import datetime as dt
import io
import re
import warnings
from contextlib import closing
from typing import TYPE_CHECKING

import pandas as pd

from likewise.data.readers.cells import (
    SAMPLE_ROW_COUNT,
    TEXT_DTYPE,
    Cells,
    ReadOptions,
    find_header_index,
    select_data_rows,
)
from likewise.errors import check_choice, format_truncated_list

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

#: The text of a cell, and its value if it is numeric.
type _Cell = tuple[str, float | None]
_EMPTY_CELL = "", None


def read_workbook(content: bytes, options: ReadOptions) -> Cells:
    """Read `options.sheet`, or else the first visible sheet that is not empty."""
    from openpyxl import load_workbook

    with (
        # openpyxl warns of each style or extension that it would not write back.
        warnings.catch_warnings(action="ignore", category=UserWarning),
        closing(load_workbook(io.BytesIO(content), read_only=True, data_only=True)) as book,
    ):
        sheet_names = [sheet.title for sheet in book.worksheets]
        candidates = sorted(sheet_names, key=lambda name: book[name].sheet_state != "visible")
        if options.sheet is not None:
            check_choice("sheet", options.sheet, sheet_names)
            candidates = [options.sheet]
        for sheet_name in candidates:
            if any(rows := _read_rows(book[sheet_name])):
                break
    width = max(map(len, rows), default=0)
    rows = [row + [_EMPTY_CELL] * (width - len(row)) for row in rows]
    texts = [[text for text, _ in row] for row in rows]
    header_index = find_header_index(texts[: SAMPLE_ROW_COUNT + (options.header_row or 0)], options)
    grid = pd.DataFrame(texts, dtype=TEXT_DTYPE)
    table = select_data_rows(grid, header_index, options)
    numbers = pd.DataFrame([[number for _, number in row] for row in rows], dtype=object)
    numbers = numbers.iloc[table.index - 1].set_axis(table.index)
    stored = {position: values.dropna().infer_objects() for position, values in numbers.items()}
    hint = f"the header is row {header_index + 1} (--header-row) of the sheet {sheet_name!r}"
    if other_names := [repr(name) for name in sheet_names if name != sheet_name]:
        hint += f"; --sheet selects another of {format_truncated_list(other_names, 10)}"
    return Cells(table, True, stored, header_hint=hint)


def _read_rows(sheet: ReadOnlyWorksheet) -> list[list[_Cell]]:
    sheet.reset_dimensions()  # Some programs write wrong ones.
    rows = []
    for cells in sheet.rows:
        row = [_read_cell(cell) for cell in cells]
        while row and row[-1] == _EMPTY_CELL:
            row.pop()
        rows.append(row)
    return rows


def _read_cell(cell: ReadOnlyCell) -> _Cell:
    match value := cell.value:
        case None:
            return _EMPTY_CELL
        case str() if cell.data_type == "e":
            return _EMPTY_CELL
        case bool():
            return str(value).upper(), None
        case dt.datetime():
            return value.isoformat(" ").removesuffix(" 00:00:00"), None
        case dt.timedelta():
            days = value / dt.timedelta(days=1)
            return str(days), days
        case int() | float():
            number = int(value) if value.is_integer() and abs(value) < 1e15 else value
            if isinstance(number, int) and re.fullmatch("00+", cell.number_format):
                return str(number).zfill(len(cell.number_format)), None
            return str(number), number
    return str(value), None
