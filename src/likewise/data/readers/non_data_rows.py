"""Rows of a text file or sheet that are not observations: units, totals and other summaries."""

import re

import numpy as np
import pandas as pd

from likewise.data.readers.cells import SAMPLE_ROW_COUNT, ReadOptions, describe_cell
from likewise.data.readers.conversion import clean_cells
from likewise.data.readers.numbers import NUMBER_PATTERN
from likewise.errors import DataError
from likewise.numerics.arrays import Array

_TOTAL_LABEL = re.compile(r"(?i)(.* )?(sub-?)?(totals?|sum)\b.*")
_STATISTIC_LABEL = re.compile(
    r"(?i)(mean|average|avg|median|sd|std\.?( ?dev\.?)?|min|max|count|all|overall):?"
)
_FOOTER_ROW_COUNT = 8
#: Allows for cells that were rounded after they were summed.
_RELATIVE_TOLERANCE = 1e-3
#: The number of non-zero terms from which an unlabelled sum is not taken for a coincidence.
_MIN_TERM_COUNT = 8


def check_units_row(text: pd.DataFrame, options: ReadOptions) -> None:
    """Refuse a first data row that has no number, and has words above columns of numbers."""
    first_row = clean_cells(text.iloc[0].reset_index(drop=True), options)
    if len(text) < 3 or first_row.str.fullmatch(NUMBER_PATTERN).any():
        return
    positions = []
    for position in first_row.index:
        below = clean_cells(text.iloc[1:SAMPLE_ROW_COUNT, position], options)
        if len(below) > 1 and below.str.fullmatch(NUMBER_PATTERN).all():
            positions.append(position)
    if len(positions) > 1 or (positions and len(first_row) < text.shape[1]):
        row_number = text.index[0]
        raise DataError(
            f"{describe_cell(text.iloc[:, positions[0]], row_number)}, above numbers. If it is a "
            f"row of units, give --data-rows {row_number + 1}: (or {row_number}: if it is data)."
        )


def check_summary_rows(text: pd.DataFrame, table: pd.DataFrame) -> None:
    """Refuse a row that summarises others. `table` is `text` after type conversion.

    The candidates are the first row, the last few, and the first one that mentions a total.
    """
    numbers = np.asfortranarray(table.select_dtypes("number").to_numpy(float, na_value=np.nan))
    row_count = len(text)
    candidates = {0, *range(max(row_count - _FOOTER_ROW_COUNT, 0), row_count)}
    for position in np.flatnonzero([dtype.kind == "O" for dtype in table.dtypes]):
        mentions = text.iloc[:, position].str.contains("otal|OTAL")
        candidates.add(int(mentions.argmax()))
    for index in sorted(candidates):
        if evidence := _find_summary_evidence(text, numbers, index):
            row_number = text.index[index]
            excluded = f":{row_number - 1}" if index else f"{row_number + 1}:"
            raise DataError(
                f"row {row_number}, {evidence}, sums up other rows and is not data. Remove every "
                f"such row, or give --data-rows {excluded} (or --data-rows : if it is data)."
            )


def _find_summary_evidence(text: pd.DataFrame, numbers: Array, index: int) -> str | None:
    """Return a description of the cell that marks row `index` as a summary, or None for data."""
    summarised = slice(index) if index else slice(1, None)
    values, other_values = numbers[index], numbers[summarised]
    if len(other_values) < 2:
        return None
    with np.errstate(all="ignore"):
        sums = np.nansum(other_values, axis=0)
        means = sums / np.count_nonzero(~np.isnan(other_values), axis=0)
        largest = np.fmax.reduce(np.abs(other_values), axis=0)
        is_sum = np.isclose(values, sums, _RELATIVE_TOLERANCE, 0) & (np.abs(values) > largest)
        is_mean = np.isclose(values, means, 10 * _RELATIVE_TOLERANCE, 0)
        # Each term of a doubling series is nearly the sum of the earlier ones.
        is_outlier = np.abs(values) > 2.1 * largest
    cells = [cell.strip() for cell in text.iloc[index]]
    is_incomplete = any(
        not cell and text.iloc[summarised, position].ne("").all()
        for position, cell in enumerate(cells)
    )
    is_total, has_many_rows = is_sum & is_outlier, len(other_values) >= _MIN_TERM_COUNT
    for position, cell in enumerate(cells):
        if _TOTAL_LABEL.fullmatch(cell):
            if is_total.any():
                return f"labelled {cell!r}"
            is_plausible = is_sum.any() or (has_many_rows and is_outlier.any())
        elif _STATISTIC_LABEL.fullmatch(cell):
            is_plausible = is_total.any() or (has_many_rows and is_mean.any())
        else:
            continue
        if (is_incomplete or is_plausible) and text.iloc[:, position].str.strip().eq(
            cell
        ).sum() == 1:
            return f"labelled {cell!r}"
    term_count = np.count_nonzero(np.nan_to_num(other_values[:, is_total]))
    if term_count >= _MIN_TERM_COUNT or (term_count and is_incomplete):
        return f"with the value {values[is_total][0]:.10g}"
    return None
