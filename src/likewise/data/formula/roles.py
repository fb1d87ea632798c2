"""Which columns a model reads as labels, and which as values."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pandas as pd

from likewise.data.formula.expressions import Expression
from likewise.data.formula.records import Formula
from likewise.data.frames import exceeds_float_precision
from likewise.data.tables import get_column
from likewise.errors import DataError

if TYPE_CHECKING:
    import dask.dataframe as dd


@dataclass
class ColumnUses:
    """The names of the columns used in each way. A column may be in both sets."""

    labels: set[str] = field(default_factory=set)
    terms: set[str] = field(default_factory=set)

    def add_formula(self, formula: Formula, has_graph: bool = False) -> None:
        """Record the columns of `formula`. With a graph, `neighbours(site)` takes labels."""
        products = [*formula.terms, *(term for group in formula.groups for term in group.terms)]
        values = [part for product in products for part in product]
        values += [*formula.offsets, *(formula.response.parts if formula.response else ())]
        values += [part for term in formula.fields for part in term.coordinates]
        values += [term.time for term in formula.autoregressions]
        factors = [part for group in formula.groups for part in group.factors]
        factors += [part for term in formula.autoregressions for part in term.factors]
        factors += formula.strata
        for term in formula.neighbourhoods:
            (factors if has_graph else values).extend(term.coordinates)
            for option, names in (("replicate", self.labels), ("given", self.terms)):
                if isinstance(name := term.options.get(option), str):
                    names.add(name)
        self.labels.update(part.label for part in factors if part.columns == (part.label,))
        self.add_expressions([*values, *(p for p in factors if p.columns != (p.label,))])

    def add_expressions(self, expressions: Iterable[Expression]) -> None:
        """Record the columns of expressions that are evaluated for their values."""
        for expression in expressions:
            self.labels.update(expression.label_columns)
            self.terms.update(set(expression.columns) - set(expression.label_columns))


def check_label_precision(values: pd.Series) -> None:
    """Refuse labels that are floats too large to tell consecutive integers apart."""
    if values.dtype.kind == "f" and exceeds_float_precision(values):
        raise DataError(
            f"{values.name!r} holds labels such as {values.abs().max():.0f} as {values.dtype}, "
            "which rounds integers of that size, so groups may have merged. Read the column from "
            f"its source as text, as in pd.read_csv(path, dtype={{{values.name!r}: str}})."
        )


def check_formula_labels(formula: Formula, table: pd.DataFrame) -> None:
    """Apply `check_label_precision` to each column that `formula` reads as labels."""
    uses = ColumnUses()
    uses.add_formula(formula)
    for name in sorted(uses.labels):
        check_label_precision(get_column(table, name))


def check_numeric_text(formula: Formula, frame: dd.DataFrame) -> None:
    """Refuse a term whose column in a Dask `frame` is text that holds only numbers.

    Dask converts object columns to text, so such a column may have been numeric.
    """
    parts = (part for product in formula.terms for part in product)
    names = {part.label for part in parts if part.columns == (part.label,)}
    for name in sorted(names & set(frame.columns)):
        if not isinstance(frame.dtypes[name], pd.StringDtype):
            continue
        sample = frame[name].partitions[0].compute().dropna()
        if len(sample) and pd.to_numeric(sample.drop_duplicates(), errors="coerce").notna().all():
            raise DataError(
                f"{name!r} holds numbers such as {sample.iloc[0]!r} as text, which is how Dask "
                f"stores an object column. Write as.numeric({name}) for a covariate, or "
                f"C({name}) for a factor."
            )
