"""CSV and other delimited text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from likewise.data.readers.cells import (
    SAMPLE_ROW_COUNT,
    TEXT_DTYPE,
    Cells,
    ReadOptions,
    find_header_index,
    select_data_rows,
)
from likewise.errors import DataError

_DETECTED_DELIMITERS = "\t;,|"
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_QUOTE_ADVICE = 'Remove the quote, or enclose the cell in quotes and double it, as in "5"" pipe".'


def read_delimited(content: bytes, options: ReadOptions) -> Cells:
    """Read every cell as text."""
    text = _decode_text(content, options.encoding)
    sample_count = SAMPLE_ROW_COUNT + (options.header_row or 0)
    lines = [line[0] for line in islice(re.finditer(r".*\n|.+", text), sample_count)]
    declaration = re.match(r"sep=(.) *$", text, re.MULTILINE)
    delimiter = options.delimiter or (declaration[1] if declaration else _detect_delimiter(lines))
    if len((delimiter := _DELIMITER_NAMES.get(delimiter, delimiter)).encode()) != 1:
        raise DataError(f"--delimiter must be an ASCII character, tab or space, not {delimiter!r}.")
    rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    header_index = find_header_index([[], *rows[1:]] if declaration else rows, options)
    column_count = len(rows[header_index])
    grid = _parse_grid(text, delimiter, max(map(len, rows)))
    if '"' in text and text.count("\n", 0, -1) >= len(grid):
        _check_multiline_rows(grid, text.split("\n"), delimiter, column_count)
    table = select_data_rows(grid, header_index, options)
    if (is_too_long := table.iloc[:, column_count:].ne("").any(axis=1)).any():
        raise _make_long_row_error(is_too_long.idxmax(), column_count)
    hint = (
        f"the header is row {header_index + 1} (--header-row) and the delimiter is "
        f"{delimiter!r} (--delimiter)"
    )
    return Cells(table.iloc[:, :column_count], True, {}, "." if delimiter == "," else None, hint)


def _decode_text(content: bytes, encoding: str) -> str:
    advice = (
        "Save it uncompressed as UTF-8 CSV, .xlsx, .parquet or .dta, or name its encoding, such "
        "as --encoding cp1252 or utf-16."
    )
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read().removeprefix("\ufeff")
    except UnicodeError:
        raise DataError(f"it is not {encoding.removesuffix('-sig')} text. {advice}") from None
    except LookupError:
        raise DataError(f"--encoding {encoding} is not a known text encoding.") from None
    if (position := text.find("\0")) >= 0:
        line_number = text.count("\n", 0, position) + 1
        raise DataError(f"line {line_number} has a NUL character. Remove it. {advice}")
    return text


def _detect_delimiter(lines: Sequence[str]) -> str:
    """Return the delimiter that splits the most lines into one number of cells, at least 2."""

    def count_regular_lines(delimiter: str) -> int:
        counts = Counter(map(len, csv.reader(lines, delimiter=delimiter)))
        return max((count for cell_count, count in counts.items() if cell_count > 1), default=0)

    return max(_DETECTED_DELIMITERS, key=count_regular_lines)


def _parse_grid(text: str, delimiter: str, width: int) -> pd.DataFrame:
    # Arrow is several times faster than pandas, but takes no short rows and no padded quotes.
    if delimiter != " " and ' "' not in text:
        with suppress(pa.ArrowInvalid):
            return _parse_regular_grid(text, delimiter, width)
    try:
        return pd.read_csv(
            io.BytesIO(text.encode()),
            sep=delimiter,
            names=range(width),
            dtype=TEXT_DTYPE,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        if match := re.search(r"fields in line (\d+)", str(error)):
            raise _make_long_row_error(int(match[1]), width) from None
        if match := re.search(r"inside string starting at row (\d+)", str(error)):
            raise DataError(
                f"row {int(match[1]) + 1} opens a quote that is never closed. {_QUOTE_ADVICE}"
            ) from None
        raise


def _parse_regular_grid(text: str, delimiter: str, width: int) -> pd.DataFrame:
    names = [str(position) for position in range(width)]
    table = arrow_csv.read_csv(
        pa.BufferReader(text.encode()),
        arrow_csv.ReadOptions(column_names=names, use_threads=False),
        arrow_csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    return table.combine_chunks().to_pandas(types_mapper=lambda _: TEXT_DTYPE)


def _make_long_row_error(row_number: int, column_count: int) -> DataError:
    return DataError(
        f"row {row_number} has more cells than the {column_count} in the header. Name every "
        "column, including any row names, and quote a cell that holds the delimiter, or give "
        "--header-row or --delimiter."
    )


def _check_multiline_rows(
    grid: pd.DataFrame, lines: Sequence[str], delimiter: str, column_count: int
) -> None:
    """Refuse a quoted cell that spans lines because a stray quote has joined several rows."""
    break_counts = np.sum([values.str.count("\n") for _, values in grid.items()], axis=0)
    starts = np.arange(len(grid)) + np.cumsum(break_counts) - break_counts
    for index in np.flatnonzero(break_counts):
        spanned = lines[starts[index] : starts[index] + break_counts[index] + 1]
        are_rows = all(line.count(delimiter) == column_count - 1 for line in spanned if line)
        if (are_rows and column_count > 1) or not _is_well_quoted("\n".join(spanned), delimiter):
            raise DataError(
                f"row {index + 1} opens a quote that joins {len(spanned)} lines into one row: "
                f"{spanned[0][:80]!r}. {_QUOTE_ADVICE}"
            )


def _is_well_quoted(record: str, delimiter: str) -> bool:
    separator = re.escape(delimiter)
    cell = rf'(?> *"(?:[^"]|"")*+" *|[^"{separator}]*)'
    return bool(re.fullmatch(rf"{cell}(?:{separator}{cell})*+", record))
