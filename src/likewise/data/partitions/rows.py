"""Row selection in a partitioned table: complete cases, representative rows and samples."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import dask
import numpy as np
import pandas as pd

from likewise.data.formula.expressions import Expression
from likewise.data.formula.factors import Basis, Factor, as_factor, is_text
from likewise.data.formula.matrices import MAX_DESIGN_COLUMNS
from likewise.data.formula.records import Product
from likewise.data.missing import get_rules
from likewise.data.partitions.executor import KEY_COLUMN, ROW_COLUMN, Partitions, hash_rows
from likewise.data.tables import find_missing_rows, format_dropped_note, select_complete_rows
from likewise.errors import DataError
from likewise.numerics.arrays import Array

#: More than the categories that any response may have.
_MAX_DISTINCT_VALUES = 128
_MAX_SAMPLED_ROWS_PER_GROUP = 200


class PartitionedSample(NamedTuple):
    """The partitions of the rows that a model uses, the row count, and notes on dropped rows."""

    partitions: Partitions
    size: int
    notes: list[str]


def select_model_rows(
    frame: Any,
    names: Sequence[str],
    weights: Sequence[str],
    preprocess: Callable[[pd.DataFrame], pd.DataFrame] | None = None,
    trial_counts: Sequence[Expression] = (),
) -> PartitionedSample:
    """Return the complete rows of nonzero weight, after `preprocess` filters each partition.

    A row in which all the `trial_counts` are zero is dropped too.
    """
    clean = dask.delayed(
        partial(
            _filter_partition,
            names=names,
            weights=weights,
            preprocess=preprocess,
            trial_counts=trial_counts,
        )
    )
    persisted = Partitions([clean(part, k) for k, part in enumerate(frame.to_delayed())]).persist()
    partition_counts = list(persisted.map(itemgetter(1)))
    total: Counter[Any] = sum(partition_counts, Counter())
    if not (row_count := total["given"]):
        raise DataError(
            "No row with a weight is in this domain." if preprocess else "The data have no rows."
        )
    labels = dict.fromkeys([*names, *(rule.label for rule in get_rules(names))])
    missing = ", ".join(f"{label}: {total[label,]:,}" for label in labels if total[label,])
    notes = []
    for dropped, reason in (
        (total["incomplete"], f"missing values ({missing})"),
        (total["weightless"], "zero weight"),
        (total["no trials"], "no trials"),
    ):
        notes += [format_dropped_note(dropped, row_count, reason)] if dropped else []
        row_count -= dropped
    return PartitionedSample(
        persisted.map_lazily(itemgetter(0)).select_partitions(
            [t["used"] for t in partition_counts]
        ),
        row_count,
        notes,
    )


def _filter_partition(
    table: pd.DataFrame,
    partition_index: int,
    names: Sequence[str],
    weights: Sequence[str],
    preprocess: Callable[[pd.DataFrame], pd.DataFrame] | None,
    trial_counts: Sequence[Expression],
) -> tuple[pd.DataFrame, Counter[Any]]:
    table = table.assign(**{ROW_COLUMN: (partition_index << 40) + np.arange(len(table))})
    table = preprocess(table) if preprocess else table
    missing = pd.DataFrame(find_missing_rows(table, names))
    counts: Counter[Any] = Counter({(name,): int(count) for name, count in missing.sum().items()})
    counts["given"], counts["incomplete"] = len(table), int(missing.any(axis=1).sum())
    if counts["incomplete"] < len(table):
        table = select_complete_rows(table, [*names, ROW_COLUMN]).table
        for name in weights:
            # Keep negative weights, so that building the model reports their column.
            table = table[Expression.from_column(name).evaluate_numeric(table) != 0]
        counts["weightless"] = counts["given"] - counts["incomplete"] - len(table)
        if trial_counts:
            is_empty = np.all(
                [count.evaluate_numeric(table) == 0 for count in trial_counts], axis=0
            )
            table, counts["no trials"] = table[~is_empty], int(is_empty.sum())
        counts["used"] = len(table)
    return table.reset_index(drop=True), counts


def select_representative_rows(table: pd.DataFrame, terms: Sequence[Product]) -> pd.DataFrame:
    """Return a subset of rows that represents `terms`.

    It covers each term's factor combinations, and each numeric expression's extremes and first
    `_MAX_DISTINCT_VALUES` distinct values. The representative rows of a whole table are among those
    of its partitions.
    """
    values = {part: part.evaluate(table) for term in terms for part in term}
    codes = {part: as_factor(v).codes for part, v in values.items() if is_text(v)}
    selected_indices = [np.zeros(1, np.intp)]
    for term in terms:
        if factors := [codes[part] for part in term if part in codes]:
            selected_indices.append(
                _find_first_occurrences(hash_rows(factors, len(table)), MAX_DESIGN_COLUMNS + 2)
            )
    for part in values.keys() - codes.keys():
        numbers = values[part].values if isinstance(values[part], Basis) else values[part]
        for row in np.atleast_2d(numbers) if np.shape(numbers)[-1:] == (len(table),) else ():
            selected_indices += [
                np.array([row.argmin(), row.argmax()]),
                _find_first_occurrences(row, _MAX_DISTINCT_VALUES),
            ]
    return table.iloc[np.unique(np.concatenate(selected_indices))]


def _find_first_occurrences(values: Array, max_count: int) -> Array:
    """Return the index of the first occurrence of up to `max_count` distinct values."""
    for prefix in (values[: 4 * max_count], values):
        if len(first_indices := np.flatnonzero(~pd.Series(prefix).duplicated())) >= max_count:
            break
    return first_indices[:max_count]


def hash_groups(table: pd.DataFrame, factors: Product) -> Array:
    """Return a hash of each row's group, consistent across partitions."""
    labels = [part.evaluate(table) for part in factors]
    columns = [pd.Index(v.levels)[v.codes] if isinstance(v, Factor) else v for v in labels]
    return hash_rows(columns, len(table))


def sample_rows(table: pd.DataFrame, size: int) -> pd.DataFrame:
    """Return a deterministic pseudorandom sample: of groups if `table` has `KEY_COLUMN`, else of
    rows.

    The sample of a whole table is a subset of the samples of its partitions.
    """
    row_hashes = pd.util.hash_array(table[ROW_COLUMN].to_numpy())
    if KEY_COLUMN not in table:
        return table[row_hashes <= _select_order_statistic(row_hashes, size)]
    keys = table[KEY_COLUMN].to_numpy()
    indices = np.flatnonzero(keys <= _select_order_statistic(pd.unique(keys), size))
    table = table.iloc[indices[np.lexsort((row_hashes[indices], keys[indices]))]]
    return table.groupby(KEY_COLUMN, sort=False).head(_MAX_SAMPLED_ROWS_PER_GROUP).head(size)


def _select_order_statistic(values: Array, rank: int) -> np.uint64:
    """Return the `rank`-th smallest of `values`, or the largest if there are fewer."""
    index = min(rank, len(values)) - 1
    return np.partition(values, index)[index]
