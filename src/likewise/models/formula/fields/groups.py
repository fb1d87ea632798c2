"""The grouping terms of a formula with a field."""

from likewise.likelihoods.gaussian_process.groups import GroupDesign
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.models.formula.terms.grouping import build_grouping_terms


def build_group_designs(fixed: FixedEffectsModel, unit: float) -> list[GroupDesign]:
    """Return the formula's grouping terms. `unit` is a moderate change in the linear predictor."""
    terms = [
        term for g in fixed.formula.groups for term in build_grouping_terms(g, fixed.table, unit)
    ]
    return [GroupDesign(term, term.codes, term.design) for term in terms]
