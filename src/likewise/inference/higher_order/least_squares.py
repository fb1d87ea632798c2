"""Exact inference in the normal linear model: t and F for coefficients, chi-square for sigma."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from likewise.errors import NotApplicableError
from likewise.inference.fitted import FitState
from likewise.inference.higher_order.denominator_df import LeastSquares
from likewise.inference.hypotheses.test_result import Test
from likewise.inference.quantities import Constraints, Quantity


def is_sigma(targets: Sequence[Quantity]) -> bool:
    """Return whether `targets` holds only the parameter sigma."""
    return len(targets) == 1 and targets[0].name == "sigma" and targets[0].index is not None


def run_exact_test(
    fit: FitState, constraints: Constraints, alternative: str, *, given: Any = None
) -> Test:
    """Run the F test of coefficients, or the equal-tailed chi-square test of sigma."""
    method = _build_least_squares(fit)
    if not is_sigma([target for target, _ in constraints]):
        return method.test(constraints, alternative, given)
    statistic = _compute_residual_sum(fit) / constraints[0][1] ** 2
    tails = {
        "greater": float(special.chdtrc(method.df, statistic)),
        "less": float(special.chdtr(method.df, statistic)),
    }
    root = float(np.sign(tails["greater"] - tails["less"]) * special.ndtri(min(tails.values())))
    pvalue = tails.get(alternative, 2 * min(tails.values()))
    return Test("Chi-square", statistic, method.df, pvalue, f"chi-square({method.df:g})", root)


def compute_exact_intervals(fit: FitState, targets: list[Quantity], level: float) -> pd.DataFrame:
    """Return the intervals that invert `run_exact_test`."""
    method = _build_least_squares(fit)
    frame = method.compute_intervals(targets, level)
    if any(is_sigma([target]) for target in targets):
        quantiles = special.chdtri(method.df, [(1 - level) / 2, (1 + level) / 2])
        lower, upper = np.sqrt(_compute_residual_sum(fit) / quantiles)
        frame.loc["sigma"] = [lower, upper, "found", "found", np.nan, method.df]
    if frame["df"].notna().all():
        frame.attrs["notes"] = []
    return frame


def _build_least_squares(fit: FitState) -> LeastSquares:
    gaussian_model = fit.model.build_gaussian_model()
    if gaussian_model is None or not gaussian_model.has_independent_rows or fit.meat is not None:
        raise NotApplicableError(
            "method='exact' requires a Gaussian linear model with independent rows and no "
            "sandwich errors. Use method='auto'."
        )
    return LeastSquares(fit)


def _compute_residual_sum(fit: FitState) -> float:
    return float(fit.nobs * fit.params["sigma"] ** 2)
