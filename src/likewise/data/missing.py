"""Column names that carry the rule by which a missing value excludes a row."""

from collections.abc import Iterable
from typing import Protocol, Self

import pandas as pd

from likewise.numerics.arrays import Array


class MissingRule(Protocol):
    """A term whose missing rows are not simply those of its columns, such as `is.na(x)`."""

    @property
    def label(self) -> str: ...

    @property
    def columns(self) -> tuple[str, ...]: ...

    def find_missing(self, table: pd.DataFrame) -> Array: ...


class ConditionalColumn(str):
    """A column name for `complete_rows`, which drops the rows that any of `rules` finds missing.

    Unless `required` is true, a missing value in the column itself does not drop the row.
    """

    required: bool
    rules: tuple[MissingRule, ...]

    def __new__(cls, name: str, required: bool = True, rules: tuple[MissingRule, ...] = ()) -> Self:
        self = super().__new__(cls, name)
        self.required, self.rules = required, rules
        return self


def is_required(name: str) -> bool:
    """Return whether every row with a missing value in column `name` is dropped."""
    return not isinstance(name, ConditionalColumn) or name.required


def get_rules(names: Iterable[str]) -> tuple[MissingRule, ...]:
    """Return the distinct rules attached to `names`."""
    conditional = (name for name in names if isinstance(name, ConditionalColumn))
    return tuple(dict.fromkeys(rule for name in conditional for rule in name.rules))


def merge_columns(names: Iterable[str]) -> list[str]:
    """Deduplicate `names` in order. A column is required if any of its occurrences is."""
    merged: dict[str, str] = {}
    for name in names:
        pair = merged.get(name, name), name
        required, rules = any(map(is_required, pair)), get_rules(pair)
        merged[name] = name if required and not rules else ConditionalColumn(name, required, rules)
    return list(merged.values())
