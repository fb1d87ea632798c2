"""Grouping terms: the latents of each row, and their design."""

from copy import copy

import numpy as np
import pandas as pd

from likewise.data.formula.factors import Factor
from likewise.data.formula.matrices import Encoder, encode_groups
from likewise.data.formula.records import Grouping, Product, format_term_label
from likewise.data.formula.whitening import compute_whitening
from likewise.errors import DataError, TooLargeError
from likewise.likelihoods.latent_terms import LatentTerm, TermPosterior
from likewise.models.formula.terms.covariance_transforms import CholeskyCovariance
from likewise.numerics.arrays import Array
from likewise.numerics.parameters import Bounded

_MAX_CORRELATED_EFFECTS = 12


class GroupingTerm(LatentTerm):
    """One effect, or several correlated ones, for each group."""

    def __init__(
        self,
        label: str,
        grouping: Product,
        factor: Factor,
        encoder: Encoder,
        raw: Array,
        unit: float,
    ) -> None:
        self.label, self.grouping, self.factor, self.encoder = label, grouping, factor, encoder
        self.effects = encoder.names
        self._assign_codes(raw)
        rms = np.sqrt(np.einsum("ij,ij->j", raw, raw) / len(raw))
        if not rms.all():
            raise DataError(f"In {label}, {self.effects[rms.argmin()]!r} is always zero.")
        self.basis = np.diag(unit / rms)
        self._build_parameters(raw, unit)
        self.design = (self.basis.T @ raw.T).T

    def with_table(self, table: pd.DataFrame) -> GroupingTerm:
        """Return the term in the same coordinates, for the groups of `table`."""
        clone = copy(self)
        vars(clone).pop("levels", None)
        clone.factor, clone.design = encode_groups(self.grouping, table), self.build_design(table)
        clone._assign_codes(clone.design)
        return clone

    def _assign_codes(self, design: Array) -> None:
        self.codes, self.count = self.factor.codes, len(self.factor.levels)

    def _build_parameters(self, raw: Array, unit: float) -> None:
        self.width, group = len(self.effects), format_term_label(self.grouping)
        self.root_indices = np.tril_indices(self.width)
        if self.width == 1:
            self.blocks = [Bounded(f"sd({self.effects[0]}|{group})", 0, scale=self.basis[0, 0])]
            return
        if self.width > _MAX_CORRELATED_EFFECTS:
            raise TooLargeError(
                f"{self.label} has {self.width} correlated effects; the limit is "
                f"{_MAX_CORRELATED_EFFECTS}. Use || for independent effects, or nest, as in (1 | "
                "g/f)."
            )
        whitening = compute_whitening(raw)
        if len(whitening.independent_columns) < self.width:
            name = self.effects[min(set(range(self.width)) - set(whitening.independent_columns))]
            raise DataError(f"In {self.label}, {name!r} repeats the other effects. Remove it.")
        # Rotated effects cannot be fixed singly, so rotate only an ill-conditioned design.
        if np.abs(np.linalg.solve(self.basis, unit * whitening.basis)).max() > 10:
            self.basis = unit * whitening.basis
        self.blocks = [CholeskyCovariance(self.effects, group, self.basis)]

    def build_design(self, table: pd.DataFrame) -> Array:
        return self.encoder.build_matrix(table) @ self.basis


class PerLevelTerm(GroupingTerm):
    """Independent effects of which each row has one, as for the levels of a factor under `||`.

    Each pair of group and level that occurs is then a group of its own, with a single latent.
    """

    def _assign_codes(self, design: Array) -> None:
        self.codes, self._pairs = pd.factorize(
            self._encode_pairs(self.factor.codes, design), sort=True
        )
        self.count = len(self._pairs)

    def _build_parameters(self, raw: Array, unit: float) -> None:
        size, group = len(self.effects), format_term_label(self.grouping)
        self.root_indices = np.arange(size), np.zeros(size, int)
        self.basis *= np.sqrt(np.mean(raw != 0, axis=0))
        self.blocks = [
            Bounded(f"sd({effect}|{group})", 0, scale=scale)
            for effect, scale in zip(self.effects, self.basis.diagonal(), strict=True)
        ]

    def _encode_pairs(self, codes: Array, raw: Array) -> Array:
        return codes * len(self.effects) + (raw != 0).argmax(axis=1)

    def locate(self, table: pd.DataFrame) -> Array:
        return pd.Index(self._pairs).get_indexer(
            self._encode_pairs(self.encode_groups(table), self.build_design(table))
        )

    def tabulate_effects(self, x: Array, posterior: TermPosterior) -> pd.DataFrame:
        is_observed = np.arange(len(self.effects))[:, None] == self._pairs % len(self.effects)
        return super().tabulate_effects(x, posterior)[is_observed.ravel()]


class _ColumnEncoder(Encoder):
    """One column of another encoder."""

    def __init__(self, parent: Encoder, index: int) -> None:
        self.parent, self.index, self.names = parent, index, [parent.names[index]]

    def build_matrix(self, table: pd.DataFrame) -> Array:
        return self.parent.build_matrix(table)[:, [self.index]]


def build_grouping_terms(
    grouping: Grouping, table: pd.DataFrame, unit: float, frequencies: Array | None = None
) -> list[LatentTerm]:
    """Build the terms of `grouping`. `unit` is a moderate change in the linear predictor."""
    factor = encode_groups(grouping.factors, table)
    effect_labels = [format_term_label(term) if term else "1" for term in grouping.terms]
    effect_labels = (
        effect_labels[1:]
        if effect_labels[0] == "1" and effect_labels[1:]
        else effect_labels
        if effect_labels[0] == "1"
        else ["0", *effect_labels]
    )
    label = (
        f"({' + '.join(effect_labels)} {'|' if grouping.is_correlated else '||'} {grouping.label})"
    )
    if len(factor.levels) < 2:
        raise DataError(
            f"{grouping.label!r} has one level in the rows used, so {label} has no variation "
            "between groups to estimate. Remove the term."
        )

    def build(kind: type[GroupingTerm], encoder: Encoder) -> GroupingTerm:
        return kind(label, grouping.factors, factor, encoder, encoder.build_matrix(table), unit)

    if grouping.is_correlated:
        return [build(GroupingTerm, Encoder(grouping.terms, table, frequencies))]
    encoders = {term: Encoder([term], table, frequencies, full=True) for term in grouping.terms}
    if any(term and len(encoder.factors) == len(term) for term, encoder in encoders.items()):
        encoders.pop((), None)  # A factor's levels replace the intercept.
    terms: list[LatentTerm] = []
    for encoder in encoders.values():
        if encoder.factors and np.count_nonzero(encoder.build_matrix(table), axis=1).max() == 1:
            terms.append(build(PerLevelTerm, encoder))
        else:
            terms += [
                build(GroupingTerm, _ColumnEncoder(encoder, k)) for k in range(len(encoder.names))
            ]
    return terms
