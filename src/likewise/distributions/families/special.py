"""Special functions that stay accurate as a dispersion tends to zero, with two derivatives."""

import numpy as np
from numpy.polynomial.polynomial import polyder, polyval
from scipy.special import digamma, gammaln, zeta

from likewise.numerics.arrays import Array
from likewise.numerics.reference_distributions import LOG_2PI

HALF_LOG_2PI = 0.5 * LOG_2PI

_LOG_RATIO = (-1.0) ** np.arange(12) / np.arange(1, 13)
_STIRLING = np.zeros(14)
_STIRLING[1::2] = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156
_LOG_RATIO_SERIES = [polyder(_LOG_RATIO, order) for order in range(3)]
_STIRLING_SERIES = [polyder(_STIRLING, order) for order in range(3)]


def softplus(t: Array) -> Array:
    """log(1 + exp(t)), several times faster than `np.logaddexp`."""
    return np.maximum(t, 0) + np.log1p(np.exp(-np.abs(t)))


def differentiate_log1p_ratio(u: Array, order: int) -> Array:
    """A derivative of log(1 + u) / u."""
    result = np.log1p(u) / u
    if order > 0:
        result = (1 / (1 + u) - result) / u
    if order > 1:
        result = (-1 / (1 + u) ** 2 - 2 * result) / u
    return _substitute_series(result, u, 0.02 if order else 1e-300, _LOG_RATIO_SERIES[order])


def differentiate_stirling_error(v: Array, order: int) -> Array:
    """A derivative in `v` of the error in Stirling's formula for log Gamma(1 / v)."""
    z = 1 / v
    if order == 0:
        result = gammaln(z) - (z - 0.5) * np.log(z) + z - HALF_LOG_2PI
    else:
        result = -z * z * (digamma(z) - np.log(z) + v / 2)
        if order == 2:
            result = z**4 * (zeta(2, z) - v - v * v / 2) - 2 * z * result
    return _substitute_series(result, v, 0.1, _STIRLING_SERIES[order])


def differentiate_log_rising(y: Array | float, v: Array, order: int) -> Array:
    """A derivative in `v` of log{Gamma(y + 1/v) v**y / Gamma(1/v)}, which is 0 at v = 0."""
    w = y * v
    r = 1 / (1 + w)
    if order == 0:
        outer = (
            (y - 0.5) * np.log1p(w)
            + y * (differentiate_log1p_ratio(w, 0) - 1)
            + differentiate_stirling_error(v * r, 0)
        )
    elif order == 1:
        outer = (
            (y - 0.5) * y * r
            + y * y * differentiate_log1p_ratio(w, 1)
            + differentiate_stirling_error(v * r, 1) * r * r
        )
    else:
        outer = (0.5 - y) * (y * r) ** 2 + y**3 * differentiate_log1p_ratio(w, 2)
        outer += (
            differentiate_stirling_error(v * r, 2) * r
            - 2 * y * differentiate_stirling_error(v * r, 1)
        ) * r**3
    return outer - differentiate_stirling_error(v, order)


def _substitute_series(direct: Array, at: Array, below: float, series: Array) -> Array:
    direct, at = np.asarray(direct), np.asarray(at)
    if (small := at < below).any():
        direct[small] = polyval(at[small], series)
    return direct
