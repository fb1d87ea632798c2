"""Arithmetic on log weights, which lie along the last axis."""

import numpy as np

from likewise.numerics.arrays import Array


def compute_log_sum(log_weights: Array, axis: int = -1) -> Array:
    """The log of the sum of the weights."""
    if log_weights.shape[axis] == 1:
        return log_weights.squeeze(axis)
    top = log_weights.max(axis, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    with np.errstate(divide="ignore"):
        return np.log(np.exp(log_weights - top).sum(axis)) + top.squeeze(axis)


def compute_log_mean(log_weights: Array, axis: int = -1) -> Array:
    """The log of the mean of the weights."""
    return compute_log_sum(log_weights, axis) - np.log(log_weights.shape[axis])


def normalize_weights(log_weights: Array, axis: int = -1) -> Array:
    """Weights that sum to one. They are equal if all were zero."""
    floored = np.maximum(log_weights, -1e300)
    weights = np.exp(floored - floored.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def compute_relative_ess(log_weights: Array) -> Array:
    """The effective sample size, as a share of the draws."""
    share = 1 / (normalize_weights(log_weights) ** 2).sum(-1) / log_weights.shape[-1]
    return np.where(np.isfinite(log_weights.max(-1)), share, 0)


def select_by_quantile(log_weights: Array, uniforms: Array) -> Array:
    """For weights (count, m), the index (count, n) at each quantile in `uniforms`."""
    count, size = log_weights.shape
    row = np.arange(count)[:, None]
    edges = np.minimum(normalize_weights(log_weights).cumsum(1), 1) + row
    index = np.searchsorted(edges.ravel(), uniforms + row, side="right") - row * size
    return index.clip(0, size - 1)


def resample(points: Array, log_weights: Array, n: int, rng: np.random.Generator) -> Array:
    """`n` equally weighted points of each density, by systematic resampling."""
    uniforms = (rng.random((len(points), 1)) + np.arange(n)) / n
    return np.take_along_axis(points, select_by_quantile(log_weights, uniforms)[..., None], 1)
