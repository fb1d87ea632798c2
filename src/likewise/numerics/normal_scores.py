"""The normal quantile of a distribution function, taken from whichever tail is nearer.

It is a pivot that keeps its precision at an outlier, where the function itself rounds to 1.
"""

import numpy as np
from scipy import special

from likewise.numerics.arrays import Array


def compute_student_score(z: Array, df: Array) -> Array:
    """With a scale of 1."""
    return -np.sign(z) * special.ndtri(special.stdtr(df, -np.abs(z)))


def compute_gamma_score(u: Array, shape: Array) -> Array:
    """With a rate of 1."""
    return _compute_score_from_tails(special.gammainc(shape, u), special.gammaincc(shape, u))


def compute_beta_score(y: Array, a: Array, b: Array) -> Array:
    """With shapes `a` and `b`."""
    return _compute_score_from_tails(special.betainc(a, b, y), special.betaincc(a, b, y))


def _compute_score_from_tails(lower: Array, upper: Array) -> Array:
    return np.sign(upper - lower) * special.ndtri(np.minimum(lower, upper))
