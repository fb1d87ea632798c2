"""Separation: a direction in which no row's likelihood decreases and some increase monotonically.

Each row constrains the direction to increase, decrease or preserve its predictor. Feasibility
depends on the data alone (Albert and Anderson 1984), so the result also applies to models with
latent variables.
"""

import numpy as np

from likewise.distributions.families.weibull import AcceleratedWeibull
from likewise.likelihoods.independent.observations import ObservationModel
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, maximize, vectorize_objective

#: A row whose final margin exceeds this is a candidate for separation, which is then verified.
_SEPARATION_MARGIN = 12.0


def find_separating_direction(fixed: ObservationModel, x: Array | None = None) -> Array | None:
    """Return the direction in the coordinates of `fixed` that separates the most rows, or None."""
    n = len(fixed.response.y)
    stride = n // (1000 + 20 * fixed.size)
    # If a full-rank subset of the rows has no separating direction, neither do all the rows.
    if stride > 3 and not any(
        _may_be_separated(*p) for _, *p in build_sign_constraints(fixed.take(slice(0, n, stride)))
    ):
        return None
    direction = np.zeros(fixed.size)
    for columns, inequalities, equalities in build_sign_constraints(fixed):
        direction[columns] = solve_sign_constraints(inequalities, equalities)
    return direction if direction.any() else None


def solve_sign_constraints(inequalities: Array, equalities: Array) -> Array:
    """Solve `equalities @ d == 0` and `inequalities @ d >= 0`, strictly in as many rows as
    possible.

    Minimising sum(exp(-margin)) drives the unbounded margins to infinity. The result is then
    projected so that every other margin is exactly zero. Returns zeros if there is no such `d`.
    """
    free = _compute_null_space(equalities)
    inequalities = inequalities @ free if len(equalities) else inequalities
    if not inequalities.size:
        return np.zeros(len(free))

    def surrogate(d: Array) -> Evaluation:
        weights = np.exp(-(inequalities @ d))
        return Evaluation(
            -weights.sum(), weights @ inequalities, (inequalities.T * weights) @ inequalities
        )

    d = maximize(vectorize_objective(surrogate), np.zeros((1, free.shape[1])), tolerance=1e-5).x[0]
    is_separated = inequalities @ d > _SEPARATION_MARGIN
    while is_separated.any():
        null_basis = _compute_null_space(inequalities[~is_separated])
        direction = null_basis @ (null_basis.T @ d)
        is_positive = inequalities[is_separated] @ direction > 1e-7 * np.linalg.norm(d)
        if is_positive.all():
            return free @ direction / np.linalg.norm(direction)
        is_separated[is_separated] = is_positive
    return np.zeros(len(free))


def _may_be_separated(inequalities: Array, equalities: Array) -> bool:
    return bool(
        _compute_null_space(np.vstack([inequalities, equalities])).size
        or solve_sign_constraints(inequalities, equalities).any()
    )


def _compute_null_space(matrix: Array) -> Array:
    """Return a null-space basis of whitened design rows, whose nonzero entries are of order 1."""
    eigenvalues, vectors = np.linalg.eigh(matrix.T @ matrix)
    small = vectors[:, eigenvalues <= 1e-8 * eigenvalues.max(initial=1)]
    if not small.size or not len(matrix):
        return small
    # Cross-products keep half the digits, so recheck the candidates with an SVD.
    _, singular_values, rotation = np.linalg.svd(np.linalg.qr(matrix @ small, mode="r"))
    return small @ rotation[np.sum(singular_values > 1e-9 * np.sqrt(len(matrix))) :].T


def build_sign_constraints(fixed: ObservationModel) -> list[tuple[slice, Array, Array]]:
    """Return, for each slice of coordinates, its inequality and equality constraint matrices."""
    y, weights = fixed.response.y, fixed.frequencies
    is_used = np.ones(len(y), bool) if weights is None else weights > 0
    if fixed.family.name == "ordinal":
        thresholds = np.eye(fixed.size - fixed.mean.columns.stop)
        assert fixed.mean.matrix is not None
        matrix, codes = fixed.mean.matrix[is_used], y[is_used].astype(np.intp)
        low, high = codes < len(thresholds), codes > 0
        inequalities = np.block(
            [[-matrix[low], thresholds[codes[low]]], [matrix[high], -thresholds[codes[high] - 1]]]
        )
        return [(slice(None), inequalities, inequalities[:0])]
    signs = {
        "e": _compute_signs(fixed),
        "z": np.where(y == 0, 1.0, -1.0) if fixed.family.zeros else None,
    }
    constraints = []
    for name, sign in signs.items():
        if sign is not None:
            predictor, is_signed = fixed.predictors[name], is_used & (np.abs(sign) == 1)
            assert predictor.matrix is not None
            inequalities = predictor.matrix[is_signed] * sign[is_signed, None]
            constraints.append(
                (predictor.columns, inequalities, predictor.matrix[is_used & (sign == 0)])
            )
    return constraints


def _compute_signs(fixed: ObservationModel) -> Array | None:
    """Return the sign in which each linear predictor may diverge: 0 for neither, NaN for both."""
    family, response = fixed.family, fixed.response
    y = response.y
    if response.event is not None:
        return (1 - response.event) * (1 if family.kind is AcceleratedWeibull else -1)
    if not family.kind.discrete or family.link in ("identity", "sqrt"):
        return None
    min_count = int(family.zeros == "hurdle")
    signs = np.where(y == min_count, -1.0, 0.0)
    if family.name == "binomial":
        trials = 1 if response.trials is None else response.trials
        if family.link != "log":
            signs[y == trials] = 1
        signs[np.broadcast_to(trials <= min_count, y.shape)] = np.nan
    return np.where(y < min_count, np.nan, signs)
