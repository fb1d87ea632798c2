"""The whitened design matrix of a formula's fixed terms."""

from collections.abc import Sequence
from copy import copy

import numpy as np
import pandas as pd

from likewise.data.formula.expressions import Expression, State
from likewise.data.formula.matrices import Encoder, encode_groups
from likewise.data.formula.records import Formula, Product, format_term_label, list_columns
from likewise.data.formula.whitening import Whitening, compute_whitening
from likewise.inference.model import Term
from likewise.likelihoods.independent.predictor import Predictor
from likewise.numerics.arrays import Array
from likewise.numerics.parameters import Coefficients


class LinearDesign:
    """The fixed terms and offsets of one formula, whitened, with aliased columns left out.

    With `absorbed`, other parameters replace the intercept, such as thresholds or a baseline
    hazard. The columns are then centred: they add `shift @ x` to the natural predictor. Columns
    that are constant within the formula's strata are aliased. If terms interact with strata, the
    columns are centred within those strata, and there is no natural predictor: `shift` is zero.
    """

    def __init__(
        self,
        formula: Formula,
        table: pd.DataFrame,
        prefix: str = "",
        absorbed: bool = False,
        frequencies: Array | None = None,
    ) -> None:
        self.formula, self.prefix = formula, prefix
        #: The terms that have no coefficients. Their columns come first.
        self.absorbed_terms = _find_absorbed_terms(formula) if absorbed else []
        terms = (*self.absorbed_terms, *filter(None, formula.terms)) if absorbed else formula.terms
        self.encoder = Encoder(terms, table, frequencies)
        raw = self.encoder.build_matrix(table)
        self.whitening = compute_whitening(raw)
        absorbed_count = sum(len(self.encoder.terms[term]) for term in self.absorbed_terms)
        if absorbed and formula.strata:
            strata = encode_groups(formula.strata, table).codes
            self.whitening = _alias_within_strata(self.whitening, raw, strata, absorbed_count)
        self._absorbed_column_count = int(
            np.sum(self.whitening.independent_columns < absorbed_count)
        )
        names = [prefix + name for name in self.encoder.names]
        self.names = [
            names[index]
            for index in self.whitening.independent_columns[self._absorbed_column_count :]
        ]
        self.aliased = sorted({*names[absorbed_count:]} - {*self.names}, key=names.index)
        #: The natural coefficients are `origin + basis @ x`.
        self.basis = self.whitening.basis[
            self._absorbed_column_count :, self._absorbed_column_count :
        ]
        self.origin = np.zeros(len(self.names))
        self.shift = (
            self.whitening.basis[0, 1:] if absorbed_count == 1 else np.zeros(len(self.names))
        )
        self.unit, self._centre = 1.0, np.zeros(len(self.names))
        self._state: State = {}
        #: A constant subtracted from the offset of every row.
        self.offset_origin = 0.0
        self.matrix = self.whitening.apply(raw)[:, self._absorbed_column_count :]
        #: The sum of the formula's own offsets, and of anything that `recentre` moved there.
        self.offset = _sum_offsets(formula.offsets, table, self._state)

    def project(self, values: Array) -> Array:
        """Return the coordinates of the least-squares fit to `values`."""
        return (values - self.offset) @ self.matrix / (len(self.matrix) * self.unit**2)

    def recentre(self, x: Array, unit: float) -> None:
        """Make `x` the origin and `unit` the step, for a predictor in the response's units."""
        self.origin, self._centre, self.unit = self.basis @ x, x, unit
        self.offset = self.offset + self.matrix @ x
        self.basis = self.basis * unit
        self.matrix *= unit

    def make_block(self) -> Coefficients:
        return Coefficients(self.names, self.basis, self.origin)

    def make_predictor(self, start: int) -> Predictor:
        return Predictor(slice(start, start + len(self.names)), self.matrix, self.offset)

    def compute_offsets(self, table: pd.DataFrame) -> Array:
        return (
            np.zeros(len(table))
            + _sum_offsets(self.formula.offsets, table, self._state)
            - self.offset_origin
        )

    def encode_rows(self, table: pd.DataFrame) -> tuple[Array, Array, Array]:
        """Return the whitened matrix, offset and estimability of the complete rows of `table`."""
        return self.whiten_rows(self.encoder.build_matrix(table), self.compute_offsets(table))

    def with_table(self, table: pd.DataFrame) -> LinearDesign:
        """Return the design in the same coordinates, with the matrix and offset of `table`."""
        clone = copy(self)
        clone.matrix, clone.offset, _ = self.encode_rows(table)
        return clone

    def whiten_rows(self, raw: Array, offset: Array | float) -> tuple[Array, Array, Array]:
        """Return the same as `encode_rows` for the encoded rows `raw`, which are overwritten."""
        estimable = self.whitening.is_estimable(raw)
        matrix = self.whitening.apply(raw)[:, self._absorbed_column_count :]
        return matrix * self.unit, offset + matrix @ self._centre, estimable

    @property
    def terms(self) -> dict[str, Term]:
        """Each term but the intercept. Its parameters may be aliased."""
        return {
            self.prefix + format_term_label(product): Term(
                [self.prefix + name for name in names],
                frozenset(self.prefix + part.label for part in product),
            )
            for product, names in self.encoder.terms.items()
            if product and product not in self.absorbed_terms
        }

    @property
    def columns(self) -> list[str]:
        """The columns of the data that the terms read, offsets aside."""
        return list_columns(self.encoder.expressions)


def _find_absorbed_terms(formula: Formula) -> list[Product]:
    """Return the intercept, and each product of `strata(...)` factors in an interaction."""
    products = (
        tuple(part for part in term if part.label.startswith("strata(")) for term in formula.terms
    )
    return list(dict.fromkeys([(), *products]))


def _alias_within_strata(
    whitening: Whitening, raw: Array, strata: Array, absorbed_count: int
) -> Whitening:
    """Also leave out the columns of `raw` that repeat earlier ones up to a constant per stratum."""
    first_rows = np.unique(strata, return_index=True)[1]
    differences = raw[:, absorbed_count:] - raw[first_rows[strata], absorbed_count:]
    varying = np.append(
        np.arange(absorbed_count),
        absorbed_count + compute_whitening(differences).independent_columns,
    )
    constant = np.setdiff1d(whitening.independent_columns, varying)
    if not len(constant):
        return whitening
    remaining = np.setdiff1d(np.arange(raw.shape[1]), constant)
    reduced = compute_whitening(raw[:, remaining])
    null = np.zeros((raw.shape[1], reduced.null_space.shape[1]))
    null[remaining] = reduced.null_space
    return Whitening(remaining[reduced.independent_columns], reduced.basis, null)


def _sum_offsets(offsets: Sequence[Expression], table: pd.DataFrame, state: State) -> Array | float:
    return sum((offset.evaluate_numeric(table, state) for offset in offsets), 0.0)
