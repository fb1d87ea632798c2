"""Bartlett's correction, which rescales the likelihood ratio to the chi-square mean."""

from dataclasses import replace
from typing import Any

import numpy as np

from likewise.errors import NotApplicableError
from likewise.inference.fitted import FitState
from likewise.inference.hypotheses.bootstrap import simulate_ratio_statistics
from likewise.inference.hypotheses.intervals import Interval, invert_test
from likewise.inference.hypotheses.profile_path import ProfilePath
from likewise.inference.hypotheses.test_result import Test
from likewise.inference.hypotheses.testing import run_ratio_test
from likewise.inference.quantities import Constraints, Quantity
from likewise.likelihoods.empirical.likelihood import OUTSIDE_HULL_PENALTY, EmpiricalLikelihood
from likewise.numerics.reference_distributions import (
    compute_chi_square_tail,
    compute_critical_value,
)


def run_bartlett_test(
    fit: FitState,
    constraints: Constraints,
    alternative: str,
    *,
    replicates: int = 999,
    seed: int | None = 0,
    n_jobs: int = 1,
) -> Test:
    """Run the likelihood ratio test with the statistic divided by its mean per df."""
    if alternative != "two-sided":
        raise NotApplicableError(
            f"method='bartlett' requires a two-sided test; got alternative={alternative!r}. "
            "Use method='bootstrap'."
        )
    if any(value in target.limits for target, value in constraints):
        raise NotApplicableError("Bartlett's correction fails on a boundary. Use 'bootstrap'.")
    factor, error = _compute_bartlett_factor(fit, constraints, replicates, seed, n_jobs)
    test = run_ratio_test(fit, constraints, alternative)
    statistic = test.statistic / factor
    pvalue, shifted_pvalue = (
        compute_chi_square_tail(test.statistic / f, test.df) for f in (factor, factor + error)
    )
    return replace(
        test,
        name="Bartlett-corrected likelihood ratio",
        statistic=statistic,
        pvalue=np.nan if np.isnan(test.pvalue) else pvalue,
        pvalue_se=shifted_pvalue - pvalue,
        signed_root=test.signed_root and test.signed_root / factor**0.5,
        details={"factor": factor},
    )


def compute_bartlett_intervals(
    fit: FitState,
    targets: list[Quantity],
    level: float,
    *,
    replicates: int = 999,
    seed: int | None = 0,
    n_jobs: int = 1,
) -> list[Interval]:
    """Return profile intervals with the cut-off multiplied by the Bartlett factor."""
    fit, intervals = fit.refit_by_ml_if_needed(targets), []
    for target in targets:
        factor, _ = _compute_bartlett_factor(fit, [(target, 0.0)], replicates, seed, n_jobs)
        cutoff = compute_critical_value(level) * factor**0.5
        intervals.append(invert_test(ProfilePath(fit, target), lambda s: s.root, (cutoff, cutoff)))
    return intervals


def _compute_bartlett_factor(
    fit: FitState, constraints: Constraints, *simulation: Any
) -> tuple[float, float]:
    """Return the mean of the ratio per df at the fit, and its Monte Carlo error.

    For all the parameters of an exactly identified empirical likelihood it is a function of
    moments. Otherwise it is simulated.
    """
    likelihood, x = fit.likelihood, fit.maximum.point.x
    is_regular = fit.status in ("ok", "approximate")
    if fit.meat is not None or not is_regular or getattr(likelihood, "adjusted", False):
        raise NotApplicableError(
            "Bartlett's correction needs a regular fit of a likelihood, or of an unadjusted "
            "empirical one, with no design or sandwich."
        )
    if isinstance(likelihood, EmpiricalLikelihood):
        values, weights = likelihood.linearise(x)[0], likelihood.weights
        if len(values) == len(constraints):
            fourth = weights @ (values**2).sum(axis=0) ** 2
            third = sum(np.sum(((values * row * weights) @ values.T) ** 2) for row in values)
            return float(1 + (fourth / 2 - third / 3) / len(constraints)), 0.0
    true_constraints = [(target, target.value(x)) for target, _ in constraints]
    ratios = simulate_ratio_statistics(fit, x, [true_constraints], *simulation)[0]
    ratios = ratios**2 if len(constraints) == 1 else ratios
    # A resample whose convex hull excludes the estimate has an infinite statistic.
    ratios = ratios[ratios < OUTSIDE_HULL_PENALTY] / len(constraints)
    return float(ratios.mean()), float(ratios.std() / np.sqrt(len(ratios)))
