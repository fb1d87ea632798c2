"""Saturated pixels: the log-probability that N(f, f + psi) reaches the censoring level."""

from typing import NamedTuple

import numpy as np
from scipy.special import erfcx, log_ndtr

from likewise.numerics.arrays import Array


class CensoredTerms(NamedTuple):
    """The log-probability of each pixel, with its scores and information in f and psi."""

    value: Array
    by_f: Array
    by_psi: Array
    f_f: Array
    f_psi: Array
    psi_psi: Array


def compute_mills_ratio(z: Array) -> Array:
    """Return the standard normal density at `z` divided by its distribution function."""
    return np.sqrt(2 / np.pi) / erfcx(-z / np.sqrt(2))


def compute_censored_terms(
    level: float, mean: Array, variance: Array, gauss_newton: bool
) -> CensoredTerms:
    """Return the censored terms. `gauss_newton` keeps the positive semi-definite part."""
    sd = np.sqrt(variance)
    z = (mean - level) / sd
    ratio = compute_mills_ratio(z)
    weight = ratio * (z + ratio)
    z_psi = -z / (2 * variance)
    z_f = 1 / sd + z_psi
    f_f, f_psi, psi_psi = weight * z_f**2, weight * z_f * z_psi, weight * z_psi**2
    if not gauss_newton:
        variance_term, cross_term = ratio * 0.75 * z / variance**2, -ratio / (2 * variance * sd)
        f_f -= variance_term + 2 * cross_term
        f_psi -= variance_term + cross_term
        psi_psi -= variance_term
    return CensoredTerms(log_ndtr(z), ratio * z_f, ratio * z_psi, f_f, f_psi, psi_psi)
