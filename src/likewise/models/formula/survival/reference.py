"""The covariate values at which a Cox model's relative hazard is 1."""

from dataclasses import replace

import numpy as np

from likewise.data.formula.factors import Basis
from likewise.data.formula.records import format_term_label
from likewise.errors import ModelError
from likewise.models.formula.fixed_effects import FixedEffectsModel

#: Under reference="auto", zero is within this many standard deviations of every covariate's mean.
_MAX_DISTANCE = 20
#: An offset whose mean is larger than this in size is centred, unless reference="zero".
_MAX_OFFSET = 20


def apply_reference(fixed: FixedEffectsModel, requested: str) -> str:
    """Resolve the option `reference` to "zero" or "mean", and move the origin of `fixed` there."""
    reference, design = _select_reference(fixed, requested), fixed.designs["e"]
    if reference == "mean":
        design.shift = np.zeros(fixed.size)
        if abs(origin := float(np.mean(design.offset))) > _MAX_OFFSET:
            design.offset_origin, design.offset = origin, design.offset - origin
            fixed.predictors["e"] = replace(fixed.mean, offset=design.offset)
    return reference


def _select_reference(fixed: FixedEffectsModel, requested: str) -> str:
    design = fixed.designs["e"]
    if len(design.absorbed_terms) > 1:
        if requested == "zero":
            raise ModelError(
                f"reference='zero' does not apply to {fixed.formula.text!r}: with an interaction "
                "with strata, hazards are relative to the covariate means of each stratum."
            )
        return "mean"
    if requested != "auto":
        return requested
    if abs(np.mean(design.offset)) > _MAX_OFFSET:
        return "mean"
    for part in design.encoder.expressions:
        if part not in design.encoder.factors:
            values = part.evaluate(fixed.table, design.encoder.state)
            columns = np.atleast_2d(values.values if isinstance(values, Basis) else values)
            distance, sd = np.abs(columns.mean(axis=1)), columns.std(axis=1)
            if ((distance > _MAX_DISTANCE * sd) & (np.ptp(columns * 1.0, axis=1) > 0)).any():
                return "mean"
    return "zero"


def describe_reference(fixed: FixedEffectsModel, reference: str) -> str:
    """Return the description of `reference` for the summary."""
    if reference == "zero":
        return "covariates of zero"
    design = fixed.designs["e"]
    strata = ", ".join(map(format_term_label, design.absorbed_terms[1:]))
    description = f"covariate means within {strata}" if strata else "covariate means"
    return description + (", and the mean offset" if design.offset_origin else "")
