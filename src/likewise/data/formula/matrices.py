"""Design matrices of terms, with the encoding of the training rows reused for new rows."""

from collections.abc import Iterator, Sequence
from itertools import combinations, product
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from likewise.data.formula.expressions import Expression, State
from likewise.data.formula.factors import (
    Basis,
    Factor,
    as_factor,
    check_numbers_as_text,
    cross_factors,
    format_level,
    is_text,
    match_levels,
    require_numeric,
)
from likewise.data.formula.records import Product, format_term_label
from likewise.errors import DataError, ModelError, TooLargeError, format_unknown_name
from likewise.numerics.arrays import Array

MAX_DESIGN_COLUMNS = 5_000
MAX_DESIGN_CELLS = 500_000_000
MAX_REPEATED_ROWS = 10_000_000

#: A product in which each factor has a column for every level (True) or drops one (False).
Coding = dict[Expression, bool]


class Encoder:
    """Fits levels, knots and other state to `table`, and encodes any table with them.

    With `frequencies`, the state is that of a table with its rows repeated. With `full`, every
    level of each factor gets a column.
    """

    def __init__(
        self,
        terms: Sequence[Product],
        table: pd.DataFrame,
        frequencies: Array | None = None,
        full: bool = False,
    ) -> None:
        self.state: State = {}
        self.expressions = list(dict.fromkeys(part for term in terms for part in term))
        values = {part: part.evaluate(table, self.state) for part in self.expressions}
        if self.state and frequencies is not None and frequencies.sum() <= MAX_REPEATED_ROWS:
            repeated = table.iloc[
                np.repeat(np.arange(len(table)), np.ceil(frequencies).astype(int))
            ]
            self.state = {}
            for part in self.expressions:
                part.evaluate(repeated, self.state)
        self.factors = {p: _fit_factor(p, v) for p, v in values.items() if is_text(v)}
        self._bases = {p: v.names for p, v in values.items() if isinstance(v, Basis)}
        self._codings: list[Coding] = []
        #: The name of each column, and the names of the columns of each term.
        self.names: list[str] = []
        self.terms: dict[Product, list[str]] = {}
        spanned: set[frozenset[Expression]] = set()
        for term in terms:
            self.terms[term] = []
            for coding in (
                [dict.fromkeys(term, True)] if full else self._select_codings(term, spanned)
            ):
                labels = [
                    self._format_labels(part, all_levels) for part, all_levels in coding.items()
                ]
                _check_size(len(self.names) + prod(map(len, labels)), len(table), term)
                names = [":".join(names) or "Intercept" for names in _iterate_column_major(labels)]
                self.terms[term] += names
                self.names += names
                self._codings.append(coding)

    def build_matrix(self, table: pd.DataFrame) -> Array:
        """Return the design matrix (rows, columns) of `table`, in column-major order."""
        _check_size(len(self.names), len(table), ())
        values = {part: self._evaluate_values(part, table) for part in self.expressions}
        result = np.empty((len(self.names), len(table)))
        rows = iter(result)
        for coding in self._codings:
            columns = [
                self._build_columns(part, all_levels, values[part])
                for part, all_levels in coding.items()
            ]
            for combination in _iterate_column_major(columns):
                row = next(rows)
                row[:] = combination[0] if combination else 1.0
                for other in combination[1:]:
                    row *= other
        return result.T

    def _select_codings(self, term: Product, spanned: set[frozenset[Expression]]) -> list[Coding]:
        """Return the codings that `term` adds to `spanned`, with no structurally aliased column.

        A term spans one contrast-coded subspace for each subset of its factors. New subspaces are
        kept. Two that differ by one factor are merged by giving that factor full indicator coding.
        """
        factors = [part for part in term if part in self.factors]
        codings: list[Coding] = []
        for size in range(len(factors) + 1):
            for subset in combinations(factors, size):
                coding = {part: False for part in term if part in subset or part not in factors}
                if frozenset(coding) in spanned:
                    continue
                spanned.add(frozenset(coding))
                while subcodings := [
                    c for c in codings if len(c) == len(coding) - 1 and c.items() < coding.items()
                ]:
                    codings.remove(subcodings[0])
                    coding |= dict.fromkeys(coding.keys() - subcodings[0].keys(), True)
                codings.append(coding)
        return codings

    def _format_labels(self, part: Expression, all_levels: bool) -> list[str]:
        if part in self._bases:
            return [f"{part.label}[{name}]" for name in self._bases[part]]
        if part not in self.factors:
            return [part.label]
        factor = self.factors[part]
        if len(factor.levels) == 1 and not all_levels:
            raise DataError(
                f"{part.label!r} has the one level {factor.levels[0]!r} in the rows used, so it "
                "has no effect to estimate. Remove it from the formula."
            )
        prefix = "" if all_levels else "S." if factor.contrasts == "sum" else "T."
        level_codes = _list_coded_levels(factor, all_levels)
        return [
            f"{part.label}[{prefix}{format_level(factor.levels[code])}]" for code in level_codes
        ]

    def _evaluate_values(self, part: Expression, table: pd.DataFrame) -> Array:
        if part not in self.factors and part not in self._bases:
            return part.evaluate_numeric(table, self.state)[None]
        values = part.evaluate(table, self.state)
        if part in self._bases:
            return require_numeric(values.values, part.label)
        factor, levels = as_factor(values), self.factors[part].levels
        codes = factor.recode(levels)
        if codes.min(initial=0) < 0:
            raise DataError(
                f"{part.label!r} has the level {factor.levels[factor.codes[codes.argmin()]]!r}, "
                f"which the fit did not see. It saw: {', '.join(map(format_level, levels[:20]))}."
            )
        return codes

    def _build_columns(self, part: Expression, all_levels: bool, values: Array) -> Any:
        if part not in self.factors:
            return values
        factor = self.factors[part]
        indicators = values == np.array(_list_coded_levels(factor, all_levels))[:, None]
        if factor.contrasts == "sum" and not all_levels:
            return indicators.astype(np.int8) - (values == len(factor.levels) - 1)
        return indicators


def encode_groups(factors: Product, table: pd.DataFrame) -> Factor:
    """Return the group of each row, among the observed combinations of `factors`."""
    return cross_factors([as_factor(part.evaluate(table)) for part in factors])


def _fit_factor(part: Expression, values: Any) -> Factor:
    factor = as_factor(values)
    if isinstance(values, pd.Series) and not isinstance(values.dtype, pd.CategoricalDtype):
        check_numbers_as_text(factor, part.label, f"If they are labels, write C({part.label}).")
    texts = [format_level(level) for level in factor.levels]
    reference = len(texts) - 1 if factor.contrasts == "sum" else 0
    if factor.reference is not None and factor.contrasts != "sum":
        reference = int(match_levels([factor.reference], factor.levels)[0])
        if reference < 0:
            name = format_level(factor.reference)
            raise ModelError(format_unknown_name(f"level of {part.columns[0]}", name, texts))
    return Factor(np.empty(0, int), factor.levels, factor.contrasts, reference)


def _list_coded_levels(factor: Factor, all_levels: bool) -> list[int]:
    return [code for code in range(len(factor.levels)) if all_levels or code != factor.reference]


def _iterate_column_major(choices: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    return (combination[::-1] for combination in product(*reversed(choices)))


def _check_size(column_count: int, row_count: int, term: Product) -> None:
    if column_count > MAX_DESIGN_COLUMNS or column_count * row_count > MAX_DESIGN_CELLS:
        cause = f" at the term {format_term_label(term)!r}" if term else ""
        raise TooLargeError(
            f"The design reaches {column_count:,} columns of {row_count:,} rows{cause}; the "
            f"limits are {MAX_DESIGN_COLUMNS:,} columns and {MAX_DESIGN_CELLS:,} cells. A factor "
            "with many levels can be a grouping term, as in (1 | factor)."
        )
