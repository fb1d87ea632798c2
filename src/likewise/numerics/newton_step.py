"""Ascent steps from batches of dense curvatures, which need not be positive definite."""

import numpy as np

from likewise.numerics.arrays import Array, zero_non_finite

#: On a unit diagonal, a pivot under this is rounding.
_MIN_PIVOT = 1e-13


def compute_newton_step(
    gradient: Array, curvature: Array, room: tuple[Array, Array] | None = None
) -> Array:
    """Return the step that maximises the quadratic model. `room` bounds it below and above."""
    if room is None:
        return _solve(curvature, gradient)
    below, above = room
    is_active = ((below >= 0) & (gradient <= 0)) | ((above <= 0) & (gradient >= 0))
    step = np.zeros_like(gradient)
    identity = np.eye(gradient.shape[1])
    # Active-set method: advance to the first bound, fix that coordinate, and solve for the rest.
    # Each segment increases the model, so the total is an ascent direction.
    rows = np.arange(len(gradient))
    model = None
    for _ in range(gradient.shape[1] + 1):
        free = ~is_active[rows]
        base = curvature[rows] if model is None else model[rows]
        reduced = np.where(free[:, :, None] & free[:, None, :], base, identity)
        model_gradient = gradient[rows] - np.einsum(
            "bij,bj->bi", reduced if model is None else base, step[rows]
        )
        segment = _solve(reduced, np.where(free, model_gradient, 0)) * free
        gap = np.where(segment < 0, below[rows], above[rows]) - step[rows]
        max_fraction = np.where(segment != 0, gap / segment, np.inf)
        fraction = np.clip(max_fraction.min(axis=1, initial=np.inf), 0, 1)
        step[rows] += fraction[:, None] * segment
        blocked = fraction < 1
        if not blocked.any():
            break
        if model is None:
            model = np.zeros_like(curvature)
            model[blocked] = make_positive_definite(reduced[blocked])
        is_active[rows] |= max_fraction <= fraction[:, None]
        rows = rows[blocked]
    return step


def apply_secant_update(curvature: Array, move: Array, change: Array) -> Array:
    """Powell's damped BFGS update: fit the curvature to the fall in gradient over a move."""
    product = np.einsum("bij,bj->bi", curvature, move)
    expected = np.einsum("bi,bi->b", move, product)[:, None]
    observed = np.einsum("bi,bi->b", move, change)[:, None]
    weight = np.where(observed >= 0.2 * expected, 1, 0.8 * expected / (expected - observed))
    change = weight * change + (1 - weight) * product
    added = change / np.sqrt(np.einsum("bi,bi->b", move, change))[:, None]
    removed = product / np.sqrt(expected)
    update = added[:, :, None] * added[:, None, :] - removed[:, :, None] * removed[:, None, :]
    usable = np.isfinite(update).all(axis=(1, 2))
    return np.where(usable[:, None, None], curvature + update, curvature)


def _solve(curvature: Array, gradient: Array) -> Array:
    if gradient.shape[1] == 1:
        return gradient / np.maximum(np.abs(curvature[:, 0]), 1e-100)
    try:
        root = np.linalg.cholesky(curvature)
        pivots = np.einsum("bii->bi", root) ** 2 / np.einsum("bii->bi", curvature)
        if pivots.min(initial=1) > _MIN_PIVOT:
            return np.linalg.solve(curvature, gradient[..., None])[..., 0]
    except np.linalg.LinAlgError:
        pass
    values, vectors, scale = _decompose_scaled(curvature)
    along = np.einsum("bij,bi->bj", vectors, gradient / scale) / values
    return np.einsum("bij,bj->bi", vectors, along) / scale


def make_positive_definite(curvature: Array) -> Array:
    """Return positive definite matrices with the same eigenvectors."""
    values, vectors, scale = _decompose_scaled(curvature)
    vectors = vectors * scale[:, :, None]
    return (vectors * values[:, None, :]) @ vectors.transpose(0, 2, 1)


def _decompose_scaled(curvature: Array) -> tuple[Array, Array, Array]:
    """Eigenvalues, made positive, and eigenvectors after scaling to a unit diagonal."""
    curvature = zero_non_finite(curvature)
    diagonal = np.abs(np.einsum("bii->bi", curvature))
    largest = np.abs(curvature).max(axis=2)
    scale = np.sqrt(np.where(diagonal > 1e-8 * largest, diagonal, largest))
    scale = np.where(scale > 1e-50, scale, 1.0)
    values, vectors = np.linalg.eigh(curvature / scale[:, :, None] / scale[:, None, :])
    return np.maximum(np.abs(values), 100 * _MIN_PIVOT), vectors, scale
