"""Further starting points for mixed models whose likelihood may have several maxima.

With few groups, a few rows of high leverage can be explained either by the residual variance or by
the random effects, and each explanation has its own maximum.
"""

import numpy as np

from likewise.likelihoods.latent_gaussian.structure import LatentStructure
from likewise.numerics.arrays import Array

#: Rows times parameters, and groups, above which one start is used.
_MAX_WORK, _MAX_GROUPS = 5000, 50
#: A lone random intercept has several maxima only among a few groups of very unequal size.
_MAX_INTERCEPT_GROUPS, _MIN_SIZE_RATIO = 12, 3
#: A standard deviation at least this many standard errors from zero is well determined.
_MIN_Z = 3.0
#: For each start: the scale of the first effect of a term and of the others, in working units,
#: and the correlation between the first and the others.
_STARTS = ((4.0, 4.0, 0.9), (4.0, 4.0, -0.9), (0.1, 0.7, 0.0), (0.7, 0.1, 0.0))


def propose_starts(
    structure: LatentStructure, coordinates: slice, origin: Array, x: Array, covariance: Array
) -> Array:
    """Return starts (count, p) that differ from `origin` in the covariance `coordinates`.

    There are none if the model is large, or if the maximum `x` is well determined.
    """
    if structure.series or not _is_small(structure, len(x)):
        return np.empty((0, len(x)))
    is_scale = np.concatenate(
        [term.make_start(np.ones(len(term.effects))) for term in structure.terms]
    )
    errors = np.sqrt(np.abs(covariance.diagonal()[coordinates]))
    if (np.abs(x[coordinates]) > _MIN_Z * errors)[is_scale > 0].all():
        return np.empty((0, len(x)))
    starts = np.tile(origin, (len(_STARTS), 1))
    starts[:, coordinates] = [_make_coordinates(structure, *settings) for settings in _STARTS]
    return np.unique(starts, axis=0)


def _is_small(structure: LatentStructure, parameter_count: int) -> bool:
    row_count = structure.index.shape[1]
    group_count = min(len(term.factor.levels) for term in structure.terms)
    if row_count * parameter_count > _MAX_WORK or group_count > _MAX_GROUPS:
        return False
    if structure.parameter_count > 1:
        return True
    term = structure.terms[0]
    sizes = np.bincount(term.codes, term.design[:, 0] ** 2)
    is_unbalanced = bool(sizes.max() >= _MIN_SIZE_RATIO * sizes.min())
    return is_unbalanced and group_count <= _MAX_INTERCEPT_GROUPS


def _make_coordinates(
    structure: LatentStructure, first_scale: float, other_scale: float, correlation: float
) -> Array:
    """Return covariance coordinates. Only the first effect of the first term has `first_scale`."""
    values = []
    for index, term in enumerate(structure.terms):
        row, column = term.root_indices
        scales = np.where((row == 0) & (index == 0), first_scale, other_scale)
        if term.width > 1:
            off_diagonal = correlation * (column == 0)
            diagonal = np.where(row == 0, 1, np.sqrt(1 - correlation**2))
            scales = scales * np.where(row == column, diagonal, off_diagonal)
        values.append(scales)
    return np.concatenate(values)
