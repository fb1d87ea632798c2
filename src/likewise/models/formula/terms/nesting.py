"""Whether one set of random terms is a special case of another, however each was written."""

from collections.abc import Sequence

import numpy as np

from likewise.likelihoods.latent_terms import LatentTerm
from likewise.models.formula.terms.autoregressive import AutoregressiveTerm
from likewise.models.formula.terms.grouping import PerLevelTerm
from likewise.numerics.arrays import Array


def find_boundary_constraints(
    large: Sequence[LatentTerm], small: Sequence[LatentTerm]
) -> dict[str, float] | None:
    """Return the boundary values that reduce `large` to `small`, or None if it is not nested."""
    used = [np.zeros(len(term.effects), bool) for term in large]
    constraints: dict[str, float] = {}
    for inner in small:
        candidates = [(k, _find_required_effects(outer, inner)) for k, outer in enumerate(large)]
        matches = [(k, required) for k, required in candidates if required is not None]
        if not matches:
            return None
        k, required = min(
            matches, key=lambda match: isinstance(large[match[0]], AutoregressiveTerm)
        )
        used[k] |= required
        if (
            isinstance(large[k], AutoregressiveTerm)
            and not isinstance(inner, AutoregressiveTerm)
            and inner.count < large[k].count
        ):
            constraints[large[k].blocks[1].names[0]] = 1.0
    for term, required in zip(large, used, strict=True):
        names = [name for block in term.blocks for name in block.names]
        constraints |= {names[j]: 0.0 for j in np.flatnonzero(~required)}
    return constraints


def _find_required_effects(outer: LatentTerm, inner: LatentTerm) -> Array | None:
    """Return a mask of the effects of `outer` that span `inner`, or None if none do."""
    if isinstance(inner, AutoregressiveTerm):
        is_equal = (
            isinstance(outer, AutoregressiveTerm)
            and _is_same_partition(outer.codes, inner.codes)
            and _is_same_partition(outer.factor.codes, inner.factor.codes)
            and np.array_equal(outer.gaps, inner.gaps)
        )
        return np.ones(1, bool) if is_equal else None
    group_codes = (
        outer.factor.codes if isinstance(outer, AutoregressiveTerm | PerLevelTerm) else outer.codes
    )
    has_same_groups = _is_same_partition(group_codes, inner.factor.codes)
    if not (has_same_groups or _is_same_partition(outer.codes, inner.codes)):
        return None
    weights = np.linalg.lstsq(outer.design, inner.design)[0]
    if np.abs(outer.design @ weights - inner.design).max() > 1e-6 * np.abs(inner.design).max():
        return None
    is_nonzero = np.abs(outer.basis @ weights / outer.basis.diagonal()[:, None]) > 1e-6
    # Independent levels cannot make one effect that several of them share.
    if (
        isinstance(outer, PerLevelTerm)
        and not _is_same_partition(outer.codes, inner.codes)
        and is_nonzero.sum() > 1
    ):
        return None
    return np.asarray(is_nonzero.any(axis=1))


def _is_same_partition(a: Array, b: Array) -> bool:
    """Return whether the codes `a` and `b` define the same partition of the rows."""
    if a.max() != b.max():
        return False
    image = np.empty(a.max() + 1, np.intp)
    image[a] = b
    return bool((image[a] == b).all())
