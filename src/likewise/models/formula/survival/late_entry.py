"""Detection of late entry that may select the groups that share a frailty."""

from collections.abc import Callable

import numpy as np

from likewise.data.formula.matrices import encode_groups
from likewise.data.formula.records import Formula
from likewise.distributions.families.responses import Response
from likewise.errors import ModelError, check_flag
from likewise.likelihoods.survival.shared_frailty import get_event_indicators
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.models.formula.model import FormulaModel
from likewise.models.formula.survival.times import merge_rounded_times
from likewise.numerics.arrays import Array


def build_weibull_mixed_model(
    build: Callable[..., FormulaModel], formula: Formula, data: object, **options: object
) -> FormulaModel:
    """Return `build(formula, data, **options)`, checking late entry unless `truncated` is set."""
    truncated = options.pop("truncated", None)
    check_flag("truncated", truncated or False)
    model = build(formula, data, **options)
    if truncated is None:
        check_late_entry(model.fixed)
    return model


def check_late_entry(fixed: FixedEffectsModel) -> None:
    """Raise ModelError unless the rows show that entry times did not select the groups."""
    formula = fixed.formula
    if fixed.response.entry is None or not formula.groups:
        return
    response = merge_rounded_times(fixed.response)
    for term in formula.groups:
        if _is_follow_up(response, encode_groups(term.factors, fixed.table).codes):
            return
    assert response.entry is not None
    raise ModelError(
        f"{np.count_nonzero(response.entry):,} rows of {response.name} enter late, so the "
        f"frailty of {formula.groups[0].label!r} needs truncated=. Use truncated=True "
        "(--truncated) if each row is one subject and a group is observed only if its members "
        "survive to entry; it needs a single term (1 | group). Use truncated=False "
        "(--no-truncated) if the frailty's distribution is that of the groups at entry."
    )


def get_split_row_warnings(fixed: FixedEffectsModel, codes: Array) -> list[str]:
    """Return a warning if, under `truncated=True`, rows appear to be intervals of one subject."""
    is_censored = get_event_indicators(fixed.response) == 0
    if not (row_count := find_continuations(fixed.response, codes, is_censored).sum()):
        return []
    return [
        f"{row_count:,} rows enter when a censored row of the same group exits. truncated=True "
        "takes each row as a separate subject, so join any rows that belong to one subject."
    ]


def find_continuations(response: Response, codes: Array, previous: Array) -> Array:
    """Flag each row that enters when a row of its group exits, among the rows `previous`."""
    assert response.entry is not None
    # A complex number holds a (group, time) pair.
    return np.isin(codes + 1j * response.entry, (codes + 1j * response.y)[previous])


def _is_follow_up(response: Response, codes: Array) -> bool:
    """Return whether the late rows are later intervals of subjects already under observation."""
    entry = response.entry
    assert entry is not None
    if find_continuations(response, codes, np.arange(len(codes)))[entry > 0].all():
        return True
    order = np.lexsort((entry, codes))
    is_first = np.append(True, np.diff(codes[order]) != 0)
    if ((entry[order][1:] < response.y[order][:-1]) & ~is_first[1:]).any():
        return False
    # No intervals overlap, so each group is one subject. A recurrent event does not select them.
    is_recurrent = find_continuations(response, codes, get_event_indicators(response) > 0).any()
    return bool(is_recurrent or not entry[order][is_first].any())
