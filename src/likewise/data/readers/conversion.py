"""The type of each column of a file, decided by its role in the model."""

import unicodedata
from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np
import pandas as pd

from likewise.data.formula.factors import DATE_PATTERN, as_factor, find_non_numeric_row
from likewise.data.frames import exceeds_float_precision
from likewise.data.readers.cells import Cells, ReadOptions, describe_cell
from likewise.data.readers.numbers import (
    NUMBER_PATTERN,
    cast_numbers,
    find_decimal_marks,
    has_only_numbers,
    match_all,
    parse_numbers,
    parse_with_mark,
)
from likewise.errors import DataError

#: - text: cells stay as written.
#: - label: cells keep their identity; numeric labels are ordered by value.
#: - term: numbers if every cell is one, or else a factor. Mostly numeric text is refused.
#: - number: each cell that is a number is converted, whatever the others hold.
#: - label_and_term: numbers if every cell is one and no two labels would merge, or else text.
type Role = Literal["text", "label", "term", "number", "label_and_term"]

_ISO_TIME = r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?"
_UTC_OFFSET = r" ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)"
#: An integer that a float holds exactly, as printed from an integer or from a float.
_PLAIN_INTEGER = r"(?:-?(?:0|[1-9]\d{0,14})(?:\.0)?)"
#: A long identifier as a spreadsheet exports it after rounding, such as 1.23457E+16.
_ROUNDED_IDENTIFIER = r"\d[.,]\d+[eE]\+(?:1[1-9]|2\d)"
_FORMATTED_NUMBER = "(?:[-+\u2212(]?[$€£¥]? ?[-+]?\\d[\\d.,' ]*[-%$€£¥)]?)"
_EVIDENCE_ROW_COUNT = 5_000


def convert_columns(
    cells: Cells, roles: Mapping[str, Role], default_role: Role, options: ReadOptions
) -> pd.DataFrame:
    """Return the table with each column typed by its role, and the index of `cells`."""
    roles = {unicodedata.normalize("NFC", name): role for name, role in roles.items()}
    names = [unicodedata.normalize("NFC", str(name)) for name in cells.table.columns]
    column_roles = [roles.get(name, default_role) if name else "text" for name in names]
    table = cells.table.copy(deep=False)
    if not cells.is_text:
        for position, numbers in cells.stored_numbers.items():
            if _selects_stored_numbers(table.iloc[:, position], column_roles[position]):
                table.isetitem(position, numbers)
        return table
    converter = _Converter(cells, options, [roles.get(name) for name in names])
    for position, (name, role) in enumerate(zip(names, column_roles, strict=True)):
        if name in roles or role != "text":
            values = converter.convert(position, role)
            has_gaps = len(values) < len(table)
            if has_gaps and values.dtype.kind == "i" and exceeds_float_precision(values):
                values = values.astype("Int64")
            table.isetitem(position, values.reindex(table.index))
    return table


def clean_cells(values: pd.Series, options: ReadOptions) -> pd.Series:
    """Return the cells that are not missing, without padding and in Unicode form NFC."""
    values = values.str.strip()
    if not values.str.isascii().all():
        values = values.str.normalize("NFC").str.replace("\u00a0", " ")
    is_missing = values.isin(options.missing_markers)
    return values[~is_missing] if is_missing.any() else values


def _selects_stored_numbers(labelled: pd.Series, role: Role) -> bool:
    """A Stata variable with labels on only some of its values is a measurement."""
    is_fully_labelled = all(isinstance(category, str) for category in labelled.cat.categories)
    return role == "number" or (role not in ("text", "label") and not is_fully_labelled)


class _Converter:
    """Converts the non-missing cells of text columns."""

    def __init__(self, cells: Cells, options: ReadOptions, stated_roles: list[Role | None]) -> None:
        self.cells, self.options, self.stated_roles = cells, options, stated_roles
        decimal = options.decimal or cells.default_decimal
        self.has_plain_notation = decimal == "." and not (options.missing or cells.stored_numbers)

    def convert(self, position: int, role: Role) -> pd.Series:
        raw = self.cells.table.iloc[:, position]
        # Most columns need no cleaning.
        may_cast = self.has_plain_notation and role in ("term", "number")
        if may_cast and (numbers := cast_numbers(raw)) is not None:
            return numbers
        text = clean_cells(raw, self.options)
        stored = self.cells.stored_numbers.get(position, pd.Series(dtype=float))
        stored = stored[stored.index.isin(text.index)] if len(stored) else stored
        if len(stored) == len(text):
            return stored
        if role == "text":
            return text
        if (parsed := _parse_dates_or_booleans(text)) is not None:
            return text if "label" in role and _merges_labels(text, parsed) else parsed
        if role == "label":
            return _convert_labels(text)
        written = text.drop(index=stored.index) if len(stored) else text
        if role != "number" and not has_only_numbers(written):
            is_term = role == "term" or self.stated_roles[position] == "label_and_term"
            return _check_factor(text) if is_term else text
        numbers = parse_numbers(
            written, self.options.decimal, self.cells.default_decimal, self._list_evidence()
        )
        if len(stored):
            numbers = pd.concat([stored, numbers]).sort_index()
        if len(numbers) == len(text):
            return text if "label" in role and _merges_labels(text, numbers) else numbers
        if role == "term":
            raise DataError(
                f"{describe_cell(text, text.index.difference(numbers.index)[0])}, which has "
                "another decimal mark than --decimal or the other cells."
            )
        return _mix_numbers_with_text(text, numbers) if role == "number" else text

    def _list_evidence(self) -> Iterator[pd.Series]:
        """Yield the cells that may show the file's decimal mark. Labels such as 1.10 do not."""
        for position, role in enumerate(self.stated_roles):
            if role not in ("text", "label"):
                values = self.cells.table.iloc[:_EVIDENCE_ROW_COUNT, position]
                stored = self.cells.stored_numbers.get(position, values[:0])
                yield clean_cells(values[~values.index.isin(stored.index)], self.options)


def _merges_labels(text: pd.Series, values: pd.Series) -> bool:
    return values.nunique() < text.nunique()


def _parse_dates_or_booleans(text: pd.Series) -> pd.Series | None:
    if match_all(text, "(?i:true|false)"):
        return (text.str.lower() == "true").astype("boolean")
    has_offsets = match_all(text, _ISO_TIME + _UTC_OFFSET)
    if has_offsets or match_all(text, _ISO_TIME):
        iso_text = text.str.replace(" ?UTC", "Z", regex=True) if has_offsets else text
        dates = pd.to_datetime(iso_text, format="ISO8601", errors="coerce", utc=has_offsets)
        return None if dates.hasnans else dates
    return None


def _convert_labels(text: pd.Series) -> pd.Series:
    """Plain integers are held as integers, which print as written. Other labels stay text."""
    codes, distinct = pd.factorize(text, sort=True)
    labels = pd.Series(distinct)
    if not (marks := find_decimal_marks(labels)):
        return text
    if (is_rounded := labels.str.fullmatch(_ROUNDED_IDENTIFIER)).any():
        raise DataError(
            f"{describe_cell(text, text.index[is_rounded.to_numpy()[codes].argmax()])}, a label "
            "that was rounded as a number, so groups may have merged. Export the column as text."
        )
    values = parse_with_mark(labels, marks[0])
    if values.is_unique and match_all(labels, _PLAIN_INTEGER):
        return pd.Series(values.to_numpy(np.int64)[codes], text.index)
    categories = distinct[np.argsort(values.to_numpy(), kind="stable")]
    categorical = pd.Categorical.from_codes(codes, distinct).reorder_categories(categories)
    return pd.Series(categorical, text.index)


def _check_factor(text: pd.Series) -> pd.Series:
    """Return `text`, unless it holds measurements that could not be read as numbers or dates."""
    advice = f"If the column holds labels, write C({text.name}) in the formula."
    factor = as_factor(text)
    if (index := find_non_numeric_row(factor, allow_classes=True)) is not None:
        raise DataError(
            f"{describe_cell(text, text.index[index])}, which otherwise holds numbers. Correct "
            "the cell, declare it with --missing, or exclude its row with --data-rows. " + advice
        )
    labels = pd.Series(factor.levels, dtype=text.dtype)
    if match_all(labels, f"(?:{DATE_PATTERN})"):
        is_valid = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True).notna()
        raise DataError(
            f"{describe_cell(text, is_valid.idxmin())}. Write every date as 2024-01-31, and "
            f"either all times or none with a UTC offset. {advice}"
        )
    if match_all(labels.str.normalize("NFKC"), f"(?:{_FORMATTED_NUMBER}|{NUMBER_PATTERN})"):
        row_number = text.str.fullmatch(NUMBER_PATTERN).idxmin()
        raise DataError(
            f"{describe_cell(text, row_number)}. Write plain numbers, with no percent sign, "
            f"currency or other formatting. {advice}"
        )
    return text


def _mix_numbers_with_text(text: pd.Series, numbers: pd.Series) -> pd.Series:
    mixed = text.astype(object)
    values = [int(number) if number.is_integer() else number for number in numbers.tolist()]
    mixed.loc[numbers.index] = np.array(values, object)
    return mixed if values else text
