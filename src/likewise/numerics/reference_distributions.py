"""Tail probabilities and quantiles of the reference distributions of test statistics."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from likewise.errors import ModelError

LOG_2PI = float(np.log(2 * np.pi))


def compute_chi_square_tail(x: float, df: float, residual_df: float = np.inf) -> float:
    """P(X > x) for a chi-square, or `df` times an F variable where the scale is estimated."""
    if df == 0:
        return float(x <= 0)
    if np.isinf(residual_df):
        return float(special.chdtrc(df, max(x, 0.0)))
    return float(special.fdtrc(df, residual_df, max(x, 0.0) / df))


def compute_t_tail(x: float, residual_df: float = np.inf) -> float:
    """P(T > x) for a normal or Student variable."""
    return float(special.ndtr(-x) if np.isinf(residual_df) else special.stdtr(residual_df, -x))


def compute_critical_value(level: float, residual_df: float = np.inf) -> float:
    """The half-width, in standard errors, of a two-sided interval."""
    if not isinstance(level, float | np.floating) or not 0 < level < 1:
        raise ModelError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    area = (1 + level) / 2
    return float(
        special.ndtri(area) if np.isinf(residual_df) else special.stdtrit(residual_df, area)
    )


def compute_weighted_chi_square_tail(
    x: float, weights: ArrayLike, residual_df: float = np.inf
) -> float:
    """P(sum of weights * chi-square(1) > x * S), to full relative accuracy in the far tail.

    S is 1, or an independent chi-square over its `residual_df`. The moment generating function
    is inverted along a contour through its saddle point, where nothing cancels.
    """
    weights = np.asarray(weights, float)
    if np.isnan(x) or np.isnan(weights).any() or not (weights > 0).any():
        return np.nan
    if x <= 0 or np.isinf(x):
        return float(x <= 0)
    x, weights = x / weights.max(), weights[weights > 0] / weights.max()
    counts = np.ones_like(weights)
    if np.isfinite(residual_df):
        weights, counts = np.append(weights, -x / residual_df), np.append(counts, residual_df)
        x = 0.0
    low, high = 0.0, 0.5
    for _ in range(45):
        saddle = (low + high) / 2
        slope = counts @ (weights / (1 - 2 * weights * saddle)) - x - 1 / saddle
        low, high = (saddle, high) if slope < 0 else (low, saddle)
    width = (2 * counts @ (weights / (1 - 2 * weights * saddle)) ** 2 + saddle**-2) ** -0.5
    # A hyperbola that leans right, where exp(-s x) dies away.
    step, lean = 0.05, 0.4 if x else 0.0
    u = np.arange(0, 40, step)
    s = saddle + width * (lean * (np.cosh(u) - 1) + 1j * np.sinh(u))
    cumulant = -0.5 * np.log(1 - 2 * np.outer(s, weights)) @ counts
    terms = (np.exp(cumulant - s * x) / s * width * (lean * np.sinh(u) + 1j * np.cosh(u))).imag
    return float(np.clip((terms.sum() - terms[0] / 2) * step / np.pi, 0, 1))
