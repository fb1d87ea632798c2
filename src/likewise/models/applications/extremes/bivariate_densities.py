"""Bivariate extreme-value densities on the Gumbel scale, where u = log z for unit Frechet z.

Each function takes u <= v and a dependence parameter. It returns the log density and its derivative
in that parameter, preceded by those in u and v if `with_margins` is true.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import erfcx

from likewise.distributions.families.special import HALF_LOG_2PI
from likewise.numerics.arrays import Array

BivariateLogDensity = Callable[[Array, Array, Array, bool], tuple[Array, list[Array]]]

#: Beyond this a Husler-Reiss pair is independent to rounding.
_MAX_LOG_A = np.log(50.0)
#: A backward difference, so that the logistic parameter does not exceed 1.
_DIFFERENCE_STEP = -3e-7


def evaluate_husler_reiss(
    u: Array, v: Array, log_a: Array, with_margins: bool
) -> tuple[Array, list[Array]]:
    """Evaluate a Smith or Brown-Resnick pair, factoring out a density that may underflow."""
    a = np.exp(np.minimum(log_a, _MAX_LOG_A))
    inverse = 1 / a
    high = a / 2 + (v - u) * inverse
    low = a - high
    log_common = -0.5 * high * high - u - HALF_LOG_2PI
    common = np.exp(log_common)
    mills, upper_mills = np.sqrt(np.pi / 2) * erfcx(np.sqrt(0.5) * np.array([-low, high]))
    first, second = np.exp(-u) - common * upper_mills, common * mills
    product = first * mills
    total = product + inverse
    value = log_common + np.log(total) - first - second
    d_dependence = (low * second + high * first - (high * low + 1) * inverse) / total - a * common
    if not with_margins:
        return value, [d_dependence]
    gap = (first - second) * inverse
    d_u = first + (gap - product - low * inverse**2) / total
    d_v = second - (gap + product + high * inverse**2) / total
    return value, [d_u, d_v, d_dependence]


def evaluate_schlather(
    u: Array, v: Array, log_gap: Array, with_margins: bool
) -> tuple[Array, list[Array]]:
    """Evaluate a Schlather pair, where `log_gap` is log(1 - correlation)."""
    gap, first, second = np.exp(log_gap), np.exp(-u), np.exp(-v)
    difference, product = first - second, first * second
    root = np.sqrt(difference * difference + 2 * gap * product)
    inverse = 1 / root
    p, q = (difference + gap * second) * inverse, (gap * first - difference) * inverse
    scaled_product = product * inverse
    joint = gap * (1 - gap / 2) * scaled_product * inverse * inverse
    p1, q1 = (1 + p) / 2, (1 + q) / 2
    total = p1 * q1 + joint
    value = np.log(total) - u - v - (first + second + root) / 2
    d_total = (q1 * (second - p * scaled_product) + p1 * (first - q * scaled_product)) * inverse / 2
    d_total += joint * ((2 - 2 * gap) / (gap * (2 - gap)) - 3 * scaled_product * inverse)
    d_dependence = gap * (d_total / total - scaled_product / 2)
    if not with_margins:
        return value, [d_dependence]

    def differentiate_margin(inverse_z: Array, p: Array, p1: Array, q1: Array) -> Array:
        d_total = (q1 * (1 - p * p) + p1 * cross) / 2 - 3 * joint * p
        return inverse_z * p1 - 1 - (inverse_z * d_total * inverse + joint) / total

    cross = gap - 1 - p * q
    return value, [
        differentiate_margin(first, p, p1, q1),
        differentiate_margin(second, q, q1, p1),
        d_dependence,
    ]


def evaluate_logistic(
    u: Array, v: Array, alpha: Array, with_margins: bool
) -> tuple[Array, list[Array]]:
    """Evaluate a symmetric logistic pair, where `alpha` = 1 is independence."""
    odds = (v - u) / alpha
    log_weight = -np.log1p(np.exp(-odds))
    weight, log_exponent = np.exp(log_weight), -u - alpha * log_weight
    exponent = np.exp(log_exponent)
    total = exponent + (1 / alpha - 1)
    value = 2 * log_weight - odds + log_exponent + np.log(total) - exponent
    d_log_exponent, d_odds = 1 - exponent + exponent / total, (2 * weight - 1) / alpha
    d_dependence = (
        d_log_exponent * ((1 - weight) * odds - log_weight)
        + d_odds * odds
        - 1 / (alpha * alpha * total)
    )
    return value, [
        d_odds - d_log_exponent * weight,
        -d_odds - d_log_exponent * (1 - weight),
        d_dependence,
    ][0 if with_margins else 2 :]


def evaluate_with_hessian(
    log_density: BivariateLogDensity,
    first: Array,
    second: Array,
    dependence: Array,
    with_margins: bool,
) -> tuple[Array, Array, Array]:
    """Evaluate `log_density` for pairs in either order, with a finite-difference Hessian."""
    point = [np.minimum(first[0], second[0]), np.maximum(first[0], second[0]), dependence]
    value, derivatives = log_density(point[0], point[1], dependence, with_margins)
    gradient = np.array(derivatives)
    hessian = np.empty((len(gradient), *gradient.shape))
    for k in range(-len(gradient), 0):
        perturbed = list(point)
        perturbed[k] = point[k] + _DIFFERENCE_STEP
        hessian[k] = (
            log_density(perturbed[0], perturbed[1], perturbed[2], with_margins)[1] - gradient
        ) / _DIFFERENCE_STEP
    if not with_margins:
        return value, gradient, hessian
    hessian, is_swapped, permutation = (
        (hessian + hessian.swapaxes(0, 1)) / 2,
        first[0] > second[0],
        [1, 0, 2],
    )
    return (
        value,
        np.where(is_swapped, gradient[permutation], gradient),
        np.where(is_swapped, hessian[permutation][:, permutation], hessian),
    )
