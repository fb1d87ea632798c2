"""Nesting of fixed-effects models, determined by column span and not by term names."""

import numpy as np

from likewise.likelihoods.independent.predictor import Predictor
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.numerics.arrays import Array

#: Maps (family, limiting family) to the parameter that is infinite in the limit.
_LIMITING_FAMILIES = {("negative_binomial", "poisson"): "theta", ("student_t", "gaussian"): "df"}


def find_nesting_constraints(
    large: FixedEffectsModel, small: FixedEffectsModel
) -> dict[str, float] | None:
    """Return the boundary constraints that reduce `large` to `small`, or None if not nested."""
    outer, inner = large.family, small.family
    row_count, constraints = len(large.response.y), {}
    if outer.link != inner.link or row_count != len(small.response.y):
        return None
    if outer.kind is not inner.kind:
        limit = _LIMITING_FAMILIES.get((outer.name, inner.name))
        if limit is None or (limit == "theta" and outer.log_dispersion):
            return None
        constraints[limit] = np.inf
    if outer.zeros != inner.zeros:
        if inner.zeros or outer.zeros == "hurdle" or large.designs["z"].names != ["zi:Intercept"]:
            return None
        constraints["zi:Intercept"] = -np.inf
    for predictor_name, predictor in small.predictors.items():
        if predictor_name not in large.predictors or not contains_span(
            large.predictors[predictor_name], predictor, row_count
        ):
            return None
    return constraints


def compute_contrasts(large: FixedEffectsModel, small: FixedEffectsModel) -> tuple[Array, Array]:
    """Return (C, c) such that C x = c restricts the coordinates x of `large` to `small`."""
    row_count = len(large.response.y)
    matrices, values = [np.empty((0, large.size))], [np.empty(0)]
    for name, inner in small.predictors.items():
        outer = large.predictors[name]
        basis, columns = _get_design_matrix(outer, row_count), _get_design_matrix(inner, row_count)
        if basis.shape[1] <= columns.shape[1]:
            continue
        offset = np.broadcast_to(inner.offset - outer.offset, row_count)
        embedding = np.linalg.solve(basis.T @ basis, basis.T @ np.column_stack([columns, offset]))
        complement = np.linalg.qr(embedding[:, :-1], "complete").Q[:, columns.shape[1] :].T
        matrices.append(np.zeros((len(complement), large.size)))
        matrices[-1][:, outer.columns] = complement
        values.append(complement @ embedding[:, -1])
    return np.vstack(matrices), np.concatenate(values)


def contains_span(large: Predictor, small: Predictor, row_count: int) -> bool:
    """Return whether `large` can take every value that `small` can."""
    basis, columns = _get_design_matrix(large, row_count), _get_design_matrix(small, row_count)
    offset_difference = np.broadcast_to(small.offset - large.offset, row_count)
    targets = np.column_stack([columns, offset_difference])
    residual = targets - basis @ np.linalg.solve(basis.T @ basis, basis.T @ targets)
    tolerance = 1e-6 * np.abs(targets).max(axis=0)
    tolerance[-1] += 1e-12 * np.abs(large.offset).max()
    return bool((np.abs(residual).max(axis=0) <= tolerance).all())


def _get_design_matrix(predictor: Predictor, row_count: int) -> Array:
    return np.ones((row_count, 1)) if predictor.matrix is None else predictor.matrix
