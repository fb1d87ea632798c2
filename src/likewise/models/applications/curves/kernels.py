"""Compiled Kalman filter kernels, with a cost that is linear in the number of points.

The deviation of a coordinate from its mean has three states: a Matern 3/2 process, its derivative,
and an Ornstein-Uhlenbeck process. The filter's gains do not depend on the warp, so they are
tabulated once, and an evaluation of the density only runs the states forward.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from likewise.numerics.arrays import Array
from likewise.numerics.compilation import make_compiler

#: Splines cover warped times from -MARGIN to 1 + MARGIN, and are constant outside.
SPLINE_MARGIN = 0.125
#: The columns of a filter table: three of the transition, three gains, and one over the
#: standard deviation of the innovation, which is zero at a missing value.
SMOOTH_DECAY, SMOOTH_COUPLING, ROUGH_DECAY, GAIN, PRECISION = 0, 1, 2, 3, 6
#: The columns of the effects on one curve. The anchors of its warp fill the rest.
LOG_AMPLITUDE, LOG_SCALE, FIRST_ANCHOR = 0, 1, 2


class PointData(NamedTuple):
    """The inputs of the curve density that do not depend on the effects."""

    #: By point: values with zero for missing, the fractional position between two anchors, the
    #: filter table, and the index of its missing-value pattern under its template.
    values: Array
    fractions: Array
    table: Array
    patterns: Array
    #: By pattern: the inverse root of the correlation, the log constant and the number of values.
    whiteners: Array
    constants: Array
    counts: Array
    #: By template: spline coefficients of the mean and of one over the scale.
    means: Array
    inverse_scales: Array
    dof: float


# Excludes "nnan" and "ninf", because the kernels use NaN and infinity.
_FASTMATH_FLAGS = {"contract", "reassoc", "arcp", "nsz"}
_compile_kernel = make_compiler(_FASTMATH_FLAGS)


@_compile_kernel
def build_filter_table(
    steps: Array, is_observed: Array, processes: Array, process_index: Array
) -> Array:
    """Return the filter of each point and coordinate under `processes[process_index[point]]`."""
    table = np.zeros((is_observed.shape[0], is_observed.shape[1], PRECISION + 1))
    for c in range(is_observed.shape[1]):
        # The covariance of the states, less its stationary value.
        p00 = p01 = p02 = p11 = p12 = p22 = 0.0
        decay = coupling = rough_decay = noise = smooth = rough = smooth_range = rough_range = (
            initial_factor
        ) = 0.0
        for i in range(len(steps)):
            if steps[i] == np.inf:
                noise, smooth, rough, smooth_range, rough_range, initial_factor = processes[
                    process_index[i], c
                ]
                decay = coupling = rough_decay = 0.0
            elif steps[i] != steps[i - 1]:
                lag = steps[i] / smooth_range
                decay, rough_decay = math.exp(-lag), math.exp(-steps[i] / rough_range)
                coupling = lag * decay
            a, b = decay + coupling, decay - coupling
            u0, u1 = a * p00 + coupling * p01, a * p01 + coupling * p11
            v0, v1 = b * p01 - coupling * p00, b * p11 - coupling * p01
            p00, p01, p11 = a * u0 + coupling * u1, b * u1 - coupling * u0, b * v1 - coupling * v0
            p02, p12 = (
                rough_decay * (a * p02 + coupling * p12),
                rough_decay * (b * p12 - coupling * p02),
            )
            p22 *= rough_decay * rough_decay
            if steps[i] == np.inf:
                p00, p22 = (initial_factor - 1) * smooth, (initial_factor - 1) * rough
            table[i, c, SMOOTH_DECAY], table[i, c, SMOOTH_COUPLING], table[i, c, ROUGH_DECAY] = (
                decay,
                coupling,
                rough_decay,
            )
            if is_observed[i, c]:
                c0, c1, c2 = p00 + smooth + p02, p01 + p12, p02 + p22 + rough
                inverse = 1 / (c0 + c2 + noise)
                k0, k1, k2 = c0 * inverse, c1 * inverse, c2 * inverse
                p00, p01, p02 = p00 - k0 * c0, p01 - k0 * c1, p02 - k0 * c2
                p11, p12, p22 = p11 - k1 * c1, p12 - k1 * c2, p22 - k2 * c2
                table[i, c, GAIN], table[i, c, GAIN + 1], table[i, c, GAIN + 2] = k0, k1, k2
                table[i, c, PRECISION] = math.sqrt(inverse)
    return table


@njit(inline="always")
def _advance_filter(
    row: tuple[float, ...], value: float, s0: float, s1: float, s2: float
) -> tuple[float, float, float, float]:
    """Run one filter step. Return the standardised innovation and the new states."""
    decay, coupling, rough_decay, k0, k1, k2, precision = row
    s0, s1, s2 = (
        decay * s0 + coupling * (s0 + s1),
        decay * s1 - coupling * (s0 + s1),
        rough_decay * s2,
    )
    innovation = value - s0 - s2
    return innovation * precision, s0 + k0 * innovation, s1 + k1 * innovation, s2 + k2 * innovation


@njit(inline="always")
def _get_filter_row(t: Array, i: int, c: int) -> tuple[float, ...]:
    return t[i, c, 0], t[i, c, 1], t[i, c, 2], t[i, c, 3], t[i, c, 4], t[i, c, 5], t[i, c, 6]


@_compile_kernel
def compute_innovations(table: Array, columns: Array) -> Array:
    """Filter finite columns, shaped (points, coordinates, columns)."""
    points, coordinates, width = columns.shape
    result, s = np.empty(columns.shape), np.zeros((coordinates, 3, width))
    for i in range(points):
        for c in range(coordinates):
            row = _get_filter_row(table, i, c)
            for k in range(width):
                result[i, c, k], s[c, 0, k], s[c, 1, k], s[c, 2, k] = _advance_filter(
                    row, columns[i, c, k], s[c, 0, k], s[c, 1, k], s[c, 2, k]
                )
    return result


@njit(inline="always")
def _evaluate_spline(
    coefficients: Array, j: int, c: int, knot: int, x: float
) -> tuple[float, float]:
    """Return a uniform cubic B-spline and its derivative at the fraction `x` past `knot`."""
    # Unsigned indices avoid Numba's wraparound checks.
    t, k = np.uint64(j), np.uint64(knot)
    a, b = coefficients[t, c, k], coefficients[t, c, k + np.uint64(1)]
    d, e = coefficients[t, c, k + np.uint64(2)], coefficients[t, c, k + np.uint64(3)]
    linear, square, cube = (d - a) / 2, (a + d) / 2 - b, (e - a) / 6 + (b - d) / 2
    value = (a + 4 * b + d) / 6 + x * (linear + x * (square + x * cube))
    return value, linear + x * (2 * square + 3 * x * cube)


@njit(inline="always")
def _locate_knot(
    effects: Array, p: int, draw: int, left: int, fraction: float, knots: int
) -> tuple[int, float, float]:
    """Return the knot before a warped time, the fraction past it, and knots per unit time."""
    time = (1 - fraction) * effects[p, draw, left] + fraction * effects[p, draw, left + 1]
    rate = knots / (1 + 2 * SPLINE_MARGIN)
    position = (time + SPLINE_MARGIN) * rate
    if not 0 < position < knots:
        position, rate = (knots - 1e-9 if position > 0 else 0.0), 0.0
    return int(position), position - int(position), rate


@_compile_kernel
def compute_log_densities(
    points: PointData,
    templates: Array,
    cuts: Array,
    effects: Array,
    first: int,
    last: int,
    s: Array,
) -> Array:
    """Return log densities (pairs, n) of the points from anchor `first` to anchor `last`.

    `effects` has shape (pairs, n, dim). `cuts` holds each pair's first point after each anchor. The
    filter states `s` are updated in place, so that a later call can resume from `last`.
    """
    values, fractions, table, patterns, whiteners, constants, counts, means, inverse_scales, dof = (
        points
    )
    pairs, n, _ = effects.shape
    width, knots = values.shape[1], means.shape[2] - 3
    result, error = np.empty((pairs, n)), np.empty(width)
    for p in range(pairs):
        for draw in range(n):
            amplitude, inv_sd = (
                math.exp(effects[p, draw, LOG_AMPLITUDE]),
                math.exp(-effects[p, draw, LOG_SCALE]),
            )
            # Accumulate products and take a logarithm only near overflow, because it is slow.
            total, scale_product, kernel_product, count = 0.0, 1.0, 1.0, 0.0
            for segment in range(first, last):
                for i in range(np.uint64(cuts[p, segment]), np.uint64(cuts[p, segment + 1])):
                    knot, x, _ = _locate_knot(
                        effects, p, draw, FIRST_ANCHOR + segment, fractions[i], knots
                    )
                    pattern, distance = np.uint64(patterns[i]), 0.0
                    for c in range(width):
                        row = _get_filter_row(table, i, c)
                        residual = (
                            values[i, c]
                            - amplitude * _evaluate_spline(means, templates[p], c, knot, x)[0]
                        )
                        inv_scale = (
                            inv_sd * _evaluate_spline(inverse_scales, templates[p], c, knot, x)[0]
                        )
                        e, s[p, draw, c, 0], s[p, draw, c, 1], s[p, draw, c, 2] = _advance_filter(
                            row, residual, s[p, draw, c, 0], s[p, draw, c, 1], s[p, draw, c, 2]
                        )
                        error[c], white = e * inv_scale, 0.0
                        for d in range(c + 1):
                            white += whiteners[pattern, c, d] * error[d]
                        distance += white * white
                        if row[PRECISION] > 0:
                            scale_product *= row[PRECISION] * inv_scale
                        if not 1e-100 < scale_product < 1e100:
                            total, scale_product = total + math.log(scale_product), 1.0
                    if counts[pattern] != count or kernel_product > 1e100:
                        total -= (dof + count) / 2 * math.log(kernel_product)
                        kernel_product, count = 1.0, counts[pattern]
                    kernel_product *= 1 + distance / dof
                    total += constants[pattern]
            result[p, draw] = (
                total + math.log(scale_product) - (dof + count) / 2 * math.log(kernel_product)
            )
    return result


@_compile_kernel
def compute_derivatives(
    points: PointData, templates: Array, cuts: Array, effects: Array, slots: tuple[int, ...]
) -> tuple[Array, Array]:
    """Return the log density's gradient in `effects` (pairs, 1, dim) and Gauss-Newton Hessian.

    The Hessian is negated. `slots` has `dim` items: its length is a compile-time constant, which
    allows loop unrolling.
    """
    values, fractions, table, patterns, whiteners, _, counts, means, inverse_scales, dof = points
    pairs, dim = len(effects), len(slots)
    width, knots = values.shape[1], means.shape[2] - 3
    gradient, curvature = np.zeros((pairs, dim)), np.zeros((pairs, dim, dim))
    # The residual's derivatives are filtered with it; the residual is the last column.
    column, s = np.empty(dim + 1), np.zeros((width, 3, dim + 1))
    errors, white, d_log_scale = np.empty((width, dim + 1)), np.empty(dim + 1), np.empty(width)
    for p in range(pairs):
        amplitude, inv_sd = (
            math.exp(effects[p, 0, LOG_AMPLITUDE]),
            math.exp(-effects[p, 0, LOG_SCALE]),
        )
        for left in range(FIRST_ANCHOR, dim - 1):
            for i in range(cuts[p, left - FIRST_ANCHOR], cuts[p, left - FIRST_ANCHOR + 1]):
                fraction, pattern = fractions[i], patterns[i]
                knot, x, rate = _locate_knot(effects, p, 0, left, fraction, knots)
                distance = scale_gradient = d_log_sum = squares = 0.0
                for c in range(width):
                    row = _get_filter_row(table, i, c)
                    mean, slope = _evaluate_spline(means, templates[p], c, knot, x)
                    inv_scale, d_inv_scale = _evaluate_spline(
                        inverse_scales, templates[p], c, knot, x
                    )
                    for k in range(dim + 1):
                        column[k] = 0.0
                    column[LOG_AMPLITUDE], column[dim] = (
                        -amplitude * mean,
                        values[i, c] - amplitude * mean,
                    )
                    column[left] = -amplitude * slope * rate * (1 - fraction)
                    column[left + 1] = -amplitude * slope * rate * fraction
                    for k in range(dim + 1):
                        e, s[c, 0, k], s[c, 1, k], s[c, 2, k] = _advance_filter(
                            row, column[k], s[c, 0, k], s[c, 1, k], s[c, 2, k]
                        )
                        errors[c, k] = e * inv_scale * inv_sd
                    d_log_scale[c] = rate * d_inv_scale / inv_scale if row[PRECISION] > 0 else 0.0
                    d_log_sum, squares = d_log_sum + d_log_scale[c], squares + d_log_scale[c] ** 2
                    white_residual = 0.0
                    for d in range(c + 1):
                        white_residual += whiteners[pattern, c, d] * errors[d, dim]
                    distance += white_residual * white_residual
                count = counts[pattern]
                weight, damping = (dof + count) / (dof + distance), 1 - 2 / (dof + count + 2)
                for c in range(width):
                    d_white = 0.0
                    for k in range(dim + 1):
                        white[k] = 0.0
                    for d in range(c + 1):
                        factor = whiteners[pattern, c, d]
                        d_white += factor * errors[d, dim] * d_log_scale[d]
                        for k in range(dim + 1):
                            white[k] += factor * errors[d, k]
                    scale_gradient += d_log_scale[c] - weight * white[dim] * d_white
                    for k in range(left + 2):
                        gradient[p, k] -= weight * white[dim] * white[k]
                        for m in range(dim):
                            curvature[p, k, m] += damping * weight * white[k] * white[m]
                gradient[p, LOG_SCALE] += weight * distance - count
                # The scales add the expected information of a Student t.
                information = 2 * dof / (dof + count + 2)
                squares = 2 * damping * squares - (1 - damping) * d_log_sum**2
                curvature[p, LOG_SCALE, LOG_SCALE] += information * count
                for k, anchor_weight in ((left, 1 - fraction), (left + 1, fraction)):
                    gradient[p, k] += scale_gradient * anchor_weight
                    curvature[p, k, LOG_SCALE] -= information * d_log_sum * anchor_weight
                    curvature[p, LOG_SCALE, k] -= information * d_log_sum * anchor_weight
                    curvature[p, k, left] += squares * anchor_weight * (1 - fraction)
                    curvature[p, k, left + 1] += squares * anchor_weight * fraction
    return gradient, curvature
