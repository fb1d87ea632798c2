"""Log densities and rectangle probabilities of the bivariate normal, with two derivatives."""

from functools import cache

import numpy as np
from scipy.special import log_ndtr, ndtr, owens_t

from likewise.numerics.arrays import Array
from likewise.numerics.reference_distributions import LOG_2PI

#: Stands for infinity: the normal density underflows before it.
INFINITE_BOUND = 40.0
_SIGNS = np.array([[-1.0], [1.0]])


def compute_orthant_probability(h: Array, k: Array, rho: Array) -> Array:
    """P(X < h, Y < k) by Owen's T, with its relative accuracy kept where that would cancel."""
    low, high = (np.where(z == 0, 1e-100, z) for z in (np.minimum(h, k), np.maximum(h, k)))
    conditional_sd = np.sqrt((1 - rho) * (1 + rho))
    halves = [
        ndtr(a) / 2 - owens_t(a, (b - rho * a) / (a * conditional_sd))
        for a, b in ((low, high), (high, low))
    ]
    probability = halves[0] + halves[1] - 0.5 * (low * high < 0)
    is_inaccurate = (probability < 1e-6 * ndtr(high)) & (low < 0)
    if is_inaccurate.any():
        probability[is_inaccurate] = _compute_tail_orthant(
            low[is_inaccurate],
            high[is_inaccurate],
            rho[is_inaccurate],
            conditional_sd[is_inaccurate],
        )
    return np.maximum(probability, 0)


def _compute_tail_orthant(low: Array, high: Array, rho: Array, conditional_sd: Array) -> Array:
    """Integrate over X by Gauss-Laguerre, as the integrand decays about exponentially."""

    def log_height(t: Array) -> Array:
        return log_ndtr((high - rho * t) / conditional_sd) - t * t / 2

    nodes, weights = _get_laguerre_rule()
    rate = np.maximum(
        (log_height(low) - log_height(low - 1e-4 * conditional_sd)) / (1e-4 * conditional_sd), 1
    )
    heights = np.exp(log_height(low - nodes[:, None] / rate) + nodes[:, None])
    return weights @ heights / (rate * np.sqrt(2 * np.pi))


@cache
def _get_laguerre_rule() -> tuple[Array, Array]:
    return np.polynomial.laguerre.laggauss(32)


def differentiate_log_rectangle(
    first: Array, second: Array, rho: Array, *_: object
) -> tuple[Array, Array, Array]:
    """Return the log probability between the limits (2, n) of two variables, which are clipped to
    `INFINITE_BOUND`.

    The gradient (5, n) and Hessian (5, 5, n) are in those four limits and then in `rho`.
    """
    probability, conditional_variance = (
        _compute_rectangle_probability(first, second, rho),
        (1 - rho) * (1 + rho),
    )
    conditional_sd, (h, k) = np.sqrt(conditional_variance), (first[:, None], second[None])
    past_first, past_second = (k - rho * h) / conditional_sd, (h - rho * k) / conditional_sd
    heights = [
        _SIGNS * np.exp(-z * z / 2) / (np.sqrt(2 * np.pi) * probability) for z in (first, second)
    ]
    corners = heights[0][:, None] * _SIGNS * np.exp(-past_first * past_first / 2)
    corners /= np.sqrt(2 * np.pi) * conditional_sd
    edges = (
        heights[0] * _compute_interval_probability(*past_first.swapaxes(0, 1)),
        heights[1] * _compute_interval_probability(*past_second),
    )
    gradient = np.vstack([*edges, corners.sum(axis=(0, 1))])
    hessian, ends = np.zeros((5, *gradient.shape)), np.arange(4)
    along = np.vstack([corners.sum(axis=1), corners.sum(axis=0)])
    hessian[ends, ends] = -np.vstack([first, second]) * gradient[:4] - rho * along
    hessian[:2, 2:4], hessian[2:4, :2] = corners, corners.swapaxes(0, 1)
    rho_derivatives = (corners * past_second).sum(axis=1), (corners * past_first).sum(axis=0)
    hessian[4, :4] = hessian[:4, 4] = -np.vstack(rho_derivatives) / conditional_sd
    hessian[4, 4] = (corners * (rho + past_first * past_second)).sum(
        axis=(0, 1)
    ) / conditional_variance
    return np.log(probability), gradient, hessian - gradient[:, None] * gradient


def _compute_rectangle_probability(first: Array, second: Array, rho: Array) -> Array:
    """Return the probability, reflecting each axis so that the subtracted orthants are small."""
    ends, nearest = [], [np.clip(0, *z) for z in (first, second)]
    for z, other in zip((first, second), nearest[::-1], strict=True):
        is_reflected = (z[1] >= INFINITE_BOUND) | (
            (z[0] > -INFINITE_BOUND) & (z[0] + z[1] > 2 * rho * other)
        )
        ends.append((np.where(is_reflected, -z[::-1], z), np.where(is_reflected, -1, 1)))
    (h, first_sign), (k, second_sign) = ends
    rho, probability = rho * first_sign * second_sign, np.zeros(len(rho))
    for i, j in np.ndindex(2, 2):
        indices = np.flatnonzero((h[i] > -INFINITE_BOUND) & (k[j] > -INFINITE_BOUND))
        probability[indices] += (-1) ** (i + j) * compute_orthant_probability(
            h[i, indices], k[j, indices], rho[indices]
        )
    return probability


def _compute_interval_probability(low: Array, high: Array) -> Array:
    sign = np.where(low > 0, -1, 1)
    return sign * (ndtr(sign * high) - ndtr(sign * low))


def differentiate_log_density(
    first: Array, second: Array, rho: Array, *_: object
) -> tuple[Array, Array, Array]:
    """The log density at values (1, n), and its derivatives in those and in rho."""
    (u,), (v,), precision = first, second, 1 / ((1 - rho) * (1 + rho))
    a, b = (u - rho * v) * precision, (v - rho * u) * precision
    value = (np.log(precision) - a * u - b * v) / 2 - LOG_2PI
    turn_a, turn_b = rho * a - b, rho * b - a
    twice = (1 + rho * rho) * precision + turn_a * b + turn_b * a
    hessian = [
        [-np.ones(len(u)), rho, -turn_a],
        [rho, -np.ones(len(u)), -turn_b],
        [-turn_a, -turn_b, twice],
    ]
    return value, np.array([-a, -b, rho * precision + a * b]), np.array(hessian) * precision
