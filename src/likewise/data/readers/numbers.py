"""Numbers written as text, with either decimal mark."""

import re
from collections.abc import Iterable

import pandas as pd
import pyarrow as pa

from likewise.data.readers.cells import describe_cell
from likewise.errors import DataError

_THOUSANDS_SEPARATORS = {".": "[,' \u2019\u202f]", ",": "[.' \u2019\u202f]"}
_PATTERNS = {
    mark: (
        f"(?:[-+\u2212]?(?:(?:(?:[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{3}})+|[0-9]+)"
        f"(?:{re.escape(mark)}[0-9]*)?|{re.escape(mark)}[0-9]+)(?:[eE][-+]?[0-9]+)?"
        "|[iI]nf(?:inity)?))"
    )
    for mark, separator in _THOUSANDS_SEPARATORS.items()
}
#: A number with either decimal mark.
NUMBER_PATTERN = f"(?:{'|'.join(_PATTERNS.values())})"
_SAMPLE_SIZE = 100


def match_all(cells: pd.Series, pattern: str) -> bool:
    """Return whether every cell matches. A sample is tested first, as most columns fail early."""
    if not all(map(re.compile(pattern, re.ASCII).fullmatch, cells.array[:_SAMPLE_SIZE].tolist())):
        return False
    return len(cells) <= _SAMPLE_SIZE or bool(cells.str.fullmatch(pattern).all())


def has_only_numbers(cells: pd.Series) -> bool:
    """Return whether every cell is a number with some decimal mark."""
    return cast_numbers(cells) is not None or match_all(cells, NUMBER_PATTERN)


def parse_numbers(
    cells: pd.Series, decimal: str | None, default: str | None, columns: Iterable[pd.Series]
) -> pd.Series:
    """Return the values of those `cells` that are numbers.

    Without `decimal`, the mark is the one that `cells` show, or else the one that the file's
    other `columns` show, or else the format's `default`. If there is none, the cell is refused.
    """
    plain = cast_numbers(cells)
    if plain is not None and (
        plain.dtype.kind == "i"
        or decimal == "."
        or (decimal is None and not match_all(cells, _PATTERNS[","]))
    ):
        return plain
    mark = decimal or _infer_decimal_mark(cells, default, columns)
    return parse_with_mark(cells[cells.str.fullmatch(_PATTERNS[mark])], mark)


def parse_with_mark(cells: pd.Series, mark: str) -> pd.Series:
    """Return the values of `cells`, which are all numbers with the decimal mark `mark`."""
    cells = cells.str.replace(f"{_THOUSANDS_SEPARATORS[mark]}|^\\+", "", regex=True)
    numbers = cast_numbers(cells.str.replace("\u2212", "-").str.replace(mark, "."))
    assert numbers is not None
    return numbers


def find_decimal_marks(cells: pd.Series) -> list[str]:
    """Return the decimal marks with which every cell is a number."""
    return [mark for mark, pattern in _PATTERNS.items() if match_all(cells, pattern)]


def cast_numbers(cells: pd.Series) -> pd.Series | None:
    """Return the values if all cells are plain numbers with a decimal point, or else None."""
    array = pa.array(cells.array)
    for dtype in (pa.int64(), pa.float64()):
        try:
            array[:_SAMPLE_SIZE].cast(dtype)
            return pd.Series(array.cast(dtype).to_numpy(), cells.index)
        except pa.ArrowInvalid:
            continue
    return None


def _infer_decimal_mark(cells: pd.Series, default: str | None, columns: Iterable[pd.Series]) -> str:
    with_point, with_comma = (cells.str.fullmatch(_PATTERNS[mark]) for mark in ".,")
    if (with_point != with_comma).any():
        return "." if with_point.sum() >= with_comma.sum() else ","
    ambiguous = cells[with_point & cells.str.contains("[.,]")]
    if ambiguous.empty:
        return "."
    shown = {marks[0] for marks in map(find_decimal_marks, columns) if len(marks) == 1}
    if len(shown) == 1:
        return shown.pop()
    if default and not shown and not ambiguous.str.contains(",").any():
        return default
    raise DataError(
        f"{describe_cell(cells, ambiguous.index[0])}, which may have a decimal mark or a thousands "
        "separator. Give the decimal mark: --decimal . or --decimal ,"
    )
