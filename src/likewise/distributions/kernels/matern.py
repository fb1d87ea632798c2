"""The Matern correlation as a function of distance over range."""

from functools import cache, lru_cache
from math import sqrt

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial import Polynomial

from likewise.numerics.arrays import Array

#: The largest smoothness whose mixing distribution the quadrature resolves.
MAX_SMOOTHNESS = 25.0

#: The table: its first log distance, its spacing, its length and the degree of its series.
_FIRST, _STEP, _NODES, _DEGREE = -24.0, 0.008, 3704, 4
#: Trapezoid nodes in the log of the squared length scale. One step of these shifts the
#: squared-exponential kernel by `_STRIDE` nodes of the table.
_STRIDE = 8
_SCALE_STEP = 2 * _STRIDE * _STEP
_LOG_SCALES = -56 + _SCALE_STEP * np.arange(496)


def evaluate_matern(u: Array, smoothness: float) -> tuple[Array, Array]:
    """The correlation, and its derivative in the log of the range."""
    if smoothness == 0.5:
        value = np.exp(-u)
        return value, u * value
    if smoothness == np.inf:
        square = u * u
        value = np.exp(-0.5 * square)
        return value, square * value
    if smoothness in (1.5, 2.5):
        u = sqrt(2 * smoothness) * u
        decay = np.exp(-u)
        value = (1 + u) * decay
        if smoothness == 1.5:
            return value, u * u * decay
        third = u * u / 3
        return value + third * decay, third * value
    node, offset = _locate_in_table(u)
    table = _build_tables(smoothness)[0]
    value, slope = table[-1].take(node), np.zeros(u.shape)
    for coefficients in table[-2::-1]:
        slope *= offset
        slope -= value
        value *= offset
        value += coefficients.take(node)
    return value, slope


def differentiate_smoothness(u: Array, smoothness: float) -> Array:
    """The derivative of the correlation in the log of the smoothness."""
    table = _build_tables(smoothness)[1]
    node, offset = _locate_in_table(u)
    slope = table[-1].take(node)
    for coefficients in table[-2::-1]:
        slope *= offset
        slope += coefficients.take(node)
    return slope


def _locate_in_table(u: Array) -> tuple[Array, Array]:
    place = np.clip((np.log(np.fmax(u, 1e-300)) - _FIRST) / _STEP, 0, _NODES - 1)
    node = np.rint(place)
    return node.astype(np.intp), (place - node) * _STEP


@lru_cache(maxsize=8)
def _build_tables(smoothness: float) -> Array:
    """Taylor coefficients in log u of the correlation and of its derivative in log smoothness.

    The correlation is E exp(-u^2 / 2S) for S ~ Gamma(smoothness, rate=smoothness), so only the
    quadrature weights depend on `smoothness`, and the derivative is analytic. A finite difference
    would not do: a nearly singular covariance multiplies its rounding error by up to 1e12.
    """
    log_weights = smoothness * (_LOG_SCALES - np.expm1(_LOG_SCALES))
    weights, scores = np.exp(log_weights), log_weights.copy()
    # The first node carries the geometric tail below it, where the kernel is 0 for every u.
    decay = smoothness * _SCALE_STEP
    weights[0] /= -np.expm1(-decay)
    scores[0] -= decay / np.expm1(decay)
    weights /= weights.sum()
    both = np.array([weights, weights * (scores - weights @ scores)])

    # The sum over scales is a convolution in log u, taken as a product with a Toeplitz matrix.
    padding = _NODES // _STRIDE - 1
    padded = np.pad(both[:, ::-1], ((0, 0), (padding, padding)))
    toeplitz = sliding_window_view(padded, len(weights) + padding, axis=1)[:, ::-1].copy()
    sums = (toeplitz @ _build_kernel_series()).reshape(2, _NODES, -1).mT
    complement, tables = sums[:, 0], sums[:, 1:].copy()
    # Near 1, the complement keeps the correlation correct to the last bit.
    tables[:, 0] = np.where(tables[0, 0] > 0.5, complement + np.eye(2, 1), tables[:, 0])
    tables[..., [0, -1]] = 0
    tables[0, 0, 0] = 1
    return tables


@cache
def _build_kernel_series() -> Array:
    """exp(-u^2 / 2) - 1, then the Taylor coefficients of exp(-u^2 / 2) in log u, on a grid.

    Each row holds `_STRIDE` consecutive grid points.
    """
    count = _NODES + _STRIDE * (len(_LOG_SCALES) - 1)
    exponent = np.exp(2 * (_FIRST + _STEP * np.arange(count)) - _LOG_SCALES[-1]) / 2
    columns, factor = [np.expm1(-exponent)], Polynomial([1.0])
    for order in range(1, _DEGREE + 2):
        columns.append(factor(exponent) * np.exp(-exponent))
        factor = Polynomial([0, 2 / order]) * (factor.deriv() - factor)
    return np.column_stack(columns).reshape(count // _STRIDE, -1)
