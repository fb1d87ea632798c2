"""Likelihoods can be compared only if they are probabilities of the same data."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from likewise.errors import DataError
from likewise.inference.description import ModelDescription
from likewise.numerics.arrays import Array


def check_same_data(models: Mapping[str, ModelDescription]) -> None:
    """Raise `DataError` unless all `models` have the same observations."""
    (first_name, first), *others = models.items()
    for name, model in others:
        if (difference := _describe_difference(first, model)) is not None:
            raise DataError(f"{first_name!r} and {name!r} cannot be compared: {difference}")


def _describe_difference(first: ModelDescription, second: ModelDescription) -> str | None:
    a, b = first.observations, second.observations
    if not (np.size(a.values) and np.size(b.values)):
        return None
    same_values = np.array_equal(
        _sort_values(a.unmasked_values), _sort_values(b.unmasked_values), equal_nan=True
    )
    if not same_values and (a.name != b.name or np.array_equal(a.rows, b.rows)):
        subject = f"{a.name} and {b.name}" if a.name != b.name else f"the values of {a.name}"
        return f"their responses differ ({subject})."
    if not same_values or not _has_same_rows(first, second):
        return (
            f"they use different rows ({len(a.rows)} and {len(b.rows)} of them), as missing values "
            "can cause. Pass common_rows=True (--common-rows) to refit on the rows that all use."
        )
    weights = [np.ones(len(o.rows)) if o.weights is None else o.weights for o in (a, b)]
    weighted = a.weights is not None or b.weights is not None
    if weighted and not np.array_equal(_sort_values(weights[0]), _sort_values(weights[1])):
        return "their weights differ."
    if a.discrete != b.discrete:
        return "one gives probabilities of a discrete response and the other densities."
    return None


def _has_same_rows(first: ModelDescription, second: ModelDescription) -> bool:
    """Return whether two models use the same rows, up to order and a reset index."""
    if first.table is None or second.table is None:
        return True
    tables = first.table, second.table
    renumbered = any(table.index.equals(pd.RangeIndex(len(table))) for table in tables)
    if not renumbered and set(first.table.index) != set(second.table.index):
        return False
    if len(first.table) != len(second.table):
        return True
    if np.array_equal(first.observations.rows, second.observations.rows):
        return True
    shared = first.table.columns.intersection(second.table.columns)
    hashes = [np.sort(pd.util.hash_pandas_object(table[shared], index=False)) for table in tables]
    return shared.empty or np.array_equal(hashes[0], hashes[1])


def _sort_values(values: Array) -> Array:
    return np.sort(np.asarray(values, float), axis=None)
