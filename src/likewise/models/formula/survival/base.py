"""The parameters, strata, frailty groups and likelihood of a proportional hazards model."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from likewise.data.formula.factors import Factor
from likewise.data.formula.matrices import encode_groups
from likewise.data.formula.records import Product, format_term_label
from likewise.inference.model import Term
from likewise.likelihoods.survival.cox import CoxLikelihood
from likewise.likelihoods.survival.frailties import FRAILTIES
from likewise.likelihoods.survival.shared_frailty import FrailtyGroups, get_row_weights
from likewise.likelihoods.survival.weibull import WeibullFrailty
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.models.formula.model import FormulaModel
from likewise.models.formula.survival.late_entry import get_split_row_warnings
from likewise.models.formula.survival.reference import describe_reference
from likewise.numerics.arrays import Array
from likewise.numerics.parameters import Bounded, Parameters

if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class SurvivalOptions:
    """The options specific to survival models."""

    frailty: str | None = None
    truncated: bool | None = None
    ties: str | None = None
    timefix: bool | None = None
    reference: str | None = None
    alias_strata: bool | None = None


class SurvivalModelBase(FormulaModel):
    """The state of a survival model that predictions and diagnostics read."""

    def __init__(self, fixed: FixedEffectsModel, options: SurvivalOptions) -> None:
        super().__init__(fixed)
        self.options, self.is_cox = options, fixed.family.name == "cox"
        self.efron_counts = _count_subjects(fixed) if options.ties == "efron" else None
        self.grouping: Product = next((term.factors for term in fixed.formula.groups), ())
        self.groups, self.strata = (
            self._build_factor(self.grouping),
            self._build_factor(fixed.formula.strata),
        )
        self.frailty_groups, self.frailty_parameter, metadata = None, "", {}
        if options.ties:
            metadata["Ties"] = options.ties.capitalize()
        if options.reference and (fixed.size or fixed.formula.offsets):
            metadata["Reference"] = describe_reference(fixed, options.reference)
        if fixed.formula.strata:
            metadata["Strata"] = (
                f"{format_term_label(fixed.formula.strata)} ({len(self.strata.levels):,})"
            )
        if self.grouping:
            distribution, label = (
                FRAILTIES[options.frailty or "lognormal"],
                format_term_label(self.grouping),
            )
            self.frailty_groups = FrailtyGroups(
                fixed, self.groups.codes, distribution, bool(options.truncated)
            )
            self.frailty_parameter, self.methods = (
                distribution.get_parameter_name(label),
                (distribution.method,),
            )
            self.terms = {**self.terms, f"(1 | {label})": Term([self.frailty_parameter])}
            metadata["Frailty"] = (
                f"{distribution.name}, shared within {label} ({self.frailty_groups.group_count:,})"
            )
            if fixed.response.entry is not None:
                rule = (
                    "given that all survived to entry"
                    if options.truncated
                    else "at risk from entry"
                )
                metadata["Groups are"] = rule
                if options.truncated:
                    self.notes = [*self.notes, *get_split_row_warnings(fixed, self.groups.codes)]
        self.summary_metadata = {**self.summary_metadata, **metadata}
        self.parameters = Parameters(
            [*fixed.blocks, *[Bounded(self.frailty_parameter, 0)] * bool(self.frailty_parameter)]
        )

    def likelihood(
        self, method: str = "auto", seed: int | None = 0
    ) -> CoxLikelihood | WeibullFrailty:
        if self.is_cox:
            return CoxLikelihood(
                self.fixed,
                self.parameters,
                self.strata.codes,
                self.efron_counts,
                self.frailty_groups,
            )
        assert self.frailty_groups
        return WeibullFrailty(self.fixed, self.parameters, self.frailty_groups)

    @cached_property
    def cached_likelihood(self) -> CoxLikelihood | WeibullFrailty:
        return self.likelihood()

    @cached_property
    def last_times(self) -> Array:
        return pd.Series(self.fixed.response.y).groupby(self.strata.codes).max().to_numpy()

    @cached_property
    def distinct_times(self) -> Array:
        return np.unique(self.fixed.response.y)

    def _build_factor(self, parts: Product) -> Factor:
        table = self.fixed.table
        return (
            encode_groups(parts, table)
            if parts
            else Factor(np.zeros(len(table), np.intp), ("all",))
        )


def _count_subjects(fixed: FixedEffectsModel) -> Array:
    """Return each row's subject count: its frequency, or 1 if any frequency is fractional."""
    weights = get_row_weights(fixed)
    return weights if (weights == np.round(weights)).all() else np.ones(len(weights))
