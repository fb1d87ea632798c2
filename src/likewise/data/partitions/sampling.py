"""A survey design for a partitioned table, stored as a table of its cells.

A cell is a last-stage sampling unit. If the rows themselves were sampled, a cell is their stratum,
represented by two proxy rows, and the within-cell variance is added separately.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from likewise.data.formula.expressions import Expression
from likewise.data.partitions.executor import KEY_COLUMN, Partitions, concatenate_tables, hash_rows
from likewise.data.survey import reading
from likewise.data.survey.stages import sum_by_code
from likewise.data.survey.structure import Survey
from likewise.data.tables import get_column, select_columns
from likewise.errors import DataError, TooLargeError
from likewise.numerics.arrays import Array

#: Names of the added columns: each row's weight, and the hash of its cell.
WEIGHT_COLUMN, CELL_COLUMN = "(weight)", "(cell)"
LABEL_OPTIONS, WEIGHT_OPTIONS = (
    ("strata", "psu", "fpc"),
    ("weights", "probabilities", "response_probabilities"),
)
MAX_CELLS = 5_000_000
_COUNT_COLUMN = "(count)"

#: The columns that each option of a design names.
ColumnsByOption = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class PartitionedSurvey:
    """The design of a survey whose rows are partitioned."""

    columns_by_option: ColumnsByOption
    #: By cell: its hash, in ascending order, and its number of rows.
    keys: Array
    counts: Array
    #: The design of the proxy rows, and the cell index of each.
    survey: Survey
    cells: Array
    rows_are_units: bool

    @classmethod
    def read(
        cls, frame: Any, names: ColumnsByOption, lonely_psu: str, df: float | None
    ) -> PartitionedSurvey:
        table = _tabulate_cells(
            select_columns(frame, _list_option_columns(names, LABEL_OPTIONS) or frame.columns[:1]),
            names,
        )
        strata, psu, fpc = (list(names[option]) for option in LABEL_OPTIONS)
        counts, rows_are_units = (
            table[_COUNT_COLUMN].to_numpy(),
            max(len(strata), len(fpc), 1) > len(psu),
        )
        if (
            len(fpc) > len(psu)
            and (sizes := Expression.from_column(fpc[-1]).evaluate(table)).max() > 1
        ):
            if (sizes < counts * (1 - 1e-9)).any():
                raise DataError(f"{fpc[-1]!r} (fpc) gives a stratum fewer units than were sampled.")
            stratum_columns = [*strata, *psu]
            if len(
                table[stratum_columns].drop_duplicates() if stratum_columns else table[:1]
            ) < len(table):
                raise DataError(f"{fpc[-1]!r} (fpc) must be constant within a stratum.")
            table[fpc[-1]] = np.minimum(counts / sizes, 1)
        cells = np.repeat(np.arange(len(table)), np.minimum(counts, 1 + rows_are_units))
        proxy_rows, weights = table.iloc[cells], np.ones(len(cells))
        stages = reading.read_stages(
            proxy_rows, strata or None, psu or None, fpc or None, lonely_psu
        )
        if not (names["weights"] or names["probabilities"]):
            weights = reading.read_weights(proxy_rows, stages, None, None, None)[0]
        survey = Survey(weights, stages, np.ones(len(cells), bool), stated_df=df)
        return cls(names, table[KEY_COLUMN].to_numpy(), counts, survey, cells, rows_are_units)

    def make_weighting_function(self, domain: Sequence[Expression]) -> Any:
        """Return a function that filters a partition to `domain`.

        It adds the columns `WEIGHT_COLUMN` and `CELL_COLUMN`.
        """
        weights = self.survey.weights[np.searchsorted(self.cells, np.arange(len(self.keys)))]
        cell_weights = None if (weights == 1).all() else (self.keys, weights)
        return partial(
            _apply_weights, names=self.columns_by_option, cell_weights=cell_weights, domain=domain
        )

    def find_occupied_cells(self, partitions: Partitions) -> Array:
        """Return the mask of the cells that contain a row of `partitions`."""
        occupied = np.zeros(len(self.keys), bool)
        for keys in partitions.map(lambda table: table[CELL_COLUMN].unique()):
            occupied[np.searchsorted(self.keys, keys)] = True
        return occupied

    def restrict_to_cells(self, occupied: Array, count: int) -> tuple[PartitionedSurvey, Array]:
        """Return the design for `count` rows in the `occupied` cells, and its proxy rows.

        Only the degrees of freedom of the design change.
        """
        rows, survey = np.flatnonzero(occupied[self.cells]), self.survey
        is_certainty_sample = all((stage.fractions == 1).all() for stage in survey.stages[:-1])
        if self.rows_are_units and is_certainty_sample and survey.stated_df is None:
            survey = replace(survey, stated_df=count - int(occupied.sum()))
        return replace(self, survey=survey), rows

    def get_summary_metadata(self, rows: Array) -> dict[str, str]:
        facts = self.survey.get_summary_metadata(rows)
        if self.rows_are_units and len(self.survey.stages) == 1:
            units = f"{len(self.cells):,} PSUs", f"{self.counts.sum():,} PSUs"
            facts["Design"] = facts["Design"].replace(*units)
        return facts

    def compute_variance(self, partitions: Partitions, values: Any, rows: Array) -> Array:
        """Return the covariance matrix of the estimated totals.

        `values(table)` yields pairs of a table and its weighted values (rows, variables).
        """
        stage, strata = self.survey.stages[-1], self.keys[:0]
        factors = np.zeros(len(self.keys))
        if self.rows_are_units:
            variance_factors = stage.compute_variance_factors(stage.find_occupied(rows)[1])[
                stage.strata[stage.units]
            ]
            factors[self.cells], strata = variance_factors, self.keys
            factors *= self.counts / np.maximum(self.counts - 1, 1)
        sums = partial(_sum_by_cell, values=values, strata=strata, factors=factors[: len(strata)])
        totals, squares = np.zeros(0), 0.0
        for keys, part, square in (
            item for partition in partitions.map(sums) for item in partition
        ):
            totals = totals if totals.size else np.zeros((len(part), len(self.keys)))
            totals[:, np.searchsorted(self.keys, keys)] += part
            squares += square
        proxy_totals = (totals / np.bincount(self.cells))[:, self.cells[rows]]
        within_cell_variance = squares - (totals * factors / self.counts) @ totals.T
        return self.survey.compute_variance(proxy_totals, rows) + within_cell_variance


def _list_option_columns(names: ColumnsByOption, options: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name for option in options for name in names[option]))


def _hash_cells(table: pd.DataFrame, names: ColumnsByOption) -> Array:
    return hash_rows(
        [get_column(table, name) for name in _list_option_columns(names, LABEL_OPTIONS)], len(table)
    )


def _tabulate_cells(frame: Any, names: ColumnsByOption) -> pd.DataFrame:
    def tabulate_partition(table: pd.DataFrame) -> pd.DataFrame:
        for option in LABEL_OPTIONS:
            reading.resolve_columns(table, option, list(names[option]))
        return _merge_cell_tables(
            [table.assign(**{KEY_COLUMN: _hash_cells(table, names), _COUNT_COLUMN: 1})]
        )

    results: list[pd.DataFrame] = []
    for table in Partitions(frame.to_delayed()).map(tabulate_partition):
        results.append(table)
        if sum(map(len, results)) > 2 * MAX_CELLS:
            results = [_merge_cell_tables(results)]
    return _merge_cell_tables(results)


def _merge_cell_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    table = concatenate_tables(tables)
    _, first, cell = np.unique(table[KEY_COLUMN], return_index=True, return_inverse=True)
    if len(first) > MAX_CELLS:
        raise TooLargeError(f"A design over partitions may have at most {MAX_CELLS:,} clusters.")
    counts = np.bincount(cell, table[_COUNT_COLUMN]).astype(np.int64)
    return table.iloc[first].assign(**{_COUNT_COLUMN: counts})


def _apply_weights(
    table: pd.DataFrame, names: ColumnsByOption, cell_weights: Any, domain: Sequence[Expression]
) -> pd.DataFrame:
    # An extra row of ones stops `read_weights` from rejecting a partition of zero weights.
    weight_table = table[_list_option_columns(names, WEIGHT_OPTIONS)].reset_index(drop=True)
    weight_table = weight_table.reindex(range(len(table) + 1), fill_value=1)
    weights = reading.read_weights(
        weight_table, (), *(list(names[o]) or None for o in WEIGHT_OPTIONS)
    )[0][:-1]
    keys = _hash_cells(table, names)
    if cell_weights is not None:
        weights = weights * cell_weights[1][np.searchsorted(cell_weights[0], keys)]
    in_domain = weights > 0
    for condition in domain if len(table) else ():
        in_domain &= reading.read_domain(table, condition)
    return table.assign(**{WEIGHT_COLUMN: weights, CELL_COLUMN: keys})[in_domain]


def _sum_by_cell(
    table: pd.DataFrame, values: Any, strata: Array, factors: Array
) -> list[tuple[Any, ...]]:
    results = []
    for chunk, weighted_values in values(table):
        cell, keys = pd.factorize(chunk[CELL_COLUMN].to_numpy())
        squares = (
            (weighted_values.T * factors[np.searchsorted(strata, keys)][cell]) @ weighted_values
            if len(strata)
            else 0.0
        )
        results.append((keys, sum_by_code(weighted_values.T, cell, len(keys)), squares))
    return results
