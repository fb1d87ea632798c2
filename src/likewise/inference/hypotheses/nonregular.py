"""The likelihood ratio test of a null at which the information is singular."""

from dataclasses import replace

import numpy as np

from likewise.errors import NotApplicableError, check_integer
from likewise.inference.fitted import FitState
from likewise.inference.hypotheses.bootstrap import (
    describe_failures,
    make_ratio_simulator,
    select_grid_statistic,
)
from likewise.inference.hypotheses.regularity import assess_regularity, count_df
from likewise.inference.hypotheses.statistics import HypothesisStatistics
from likewise.inference.hypotheses.test_result import Test
from likewise.inference.quantities import Constraints
from likewise.numerics.reference_distributions import compute_chi_square_tail
from likewise.report.progress import track_progress

#: The default number of replicates where they are evaluated on a grid, and where each is refitted.
_GRID_REPLICATES, _REFIT_REPLICATES = 999, 199
_MIN_EXCEEDANCES, _FIRST_ROUND_SIZE = 10, 20
#: Stands for the constant in the tail of the supremum of a chi-square process. For one range it
#: is about a tenth of the log of the ratio of the longest to the shortest resolvable range.
_TAIL_FACTOR = 10.0
_SINGULAR_NULL_NOTE = "The null leaves parameters unidentified, so no chi-square distribution holds"


def run_nonregular_test(
    fit: FitState,
    constraints: Constraints,
    alternative: str,
    *,
    alpha: float = 0.05,
    replicates: int | None = None,
    seed: int | None = 0,
    n_jobs: int = 1,
) -> Test:
    """Run a parametric bootstrap that stops once the p-value is certain to exceed `alpha`.

    With the stopping rule of Besag and Clifford, the p-value is valid at every level.
    """
    if replicates is not None:
        check_integer("replicates", replicates, 2)
    statistics = fit.get_statistics(constraints)
    regularity = assess_regularity(fit, statistics)
    df = count_df(fit, constraints) + regularity.vanished_count
    df += regularity.unidentified_count if regularity.limit_count else 0
    ratio = statistics.ratio if statistics.ratio > 1e-7 else 0.0
    root = (
        float(np.sign(statistics.constraint_residuals[0]) * np.sqrt(ratio))
        if len(constraints) == 1
        else None
    )
    test = Test("Bootstrap likelihood ratio", ratio, df, 1.0, "bootstrap", root)
    if root is not None and alternative != "two-sided" and regularity.limit_count:
        if alternative == (
            "less" if constraints[0][1] == constraints[0][0].limits[0] else "greater"
        ):
            return test
        alternative = "two-sided"
    if not ratio and alternative == "two-sided":
        return replace(test, notes=["The null fits as well as the full model, so p is 1."])

    has_grid = select_grid_statistic(fit, constraints) is not None
    if replicates is None and not has_grid and not fit.likelihood.is_user_defined:
        bound = _bound_pvalue(fit, statistics, max(df, 2))
        if bound < 1 / (_GRID_REPLICATES + 1) and alternative == "two-sided":
            note = (
                f"{_SINGULAR_NULL_NOTE}. The p-value is a conservative tail bound, below any that "
                "the bootstrap would give. Set replicates= to simulate it."
            )
            reference = "upper bound on the bootstrap p-value"
            return replace(
                test, name="Likelihood ratio", pvalue=bound, reference=reference, notes=[note]
            )
    replicates = replicates or (_GRID_REPLICATES if has_grid else _REFIT_REPLICATES)
    # The grid evaluates all replicates at once, so stopping early would save nothing.
    stop_count = max(_MIN_EXCEEDANCES, int(alpha * (replicates + 1)))
    stop_count = replicates + 1 if has_grid else stop_count
    try:
        simulate = make_ratio_simulator(fit, statistics, alternative, seed, n_jobs)
        outcomes = np.empty(0)
        with track_progress("Simulating", replicates) as report:
            while len(outcomes) < replicates and np.nansum(outcomes) < stop_count:
                size = replicates if has_grid else max(_FIRST_ROUND_SIZE, len(outcomes) // 3)
                indices = range(len(outcomes), min(len(outcomes) + size, replicates))
                outcomes = np.append(outcomes, simulate(indices))
                report(len(outcomes))
        failure_count = int(np.isnan(outcomes).sum())
        pvalue, used_count = compute_sequential_pvalue(outcomes[~np.isnan(outcomes)], stop_count)
        notes = describe_failures(failure_count, len(outcomes))
    except NotApplicableError as error:
        raise NotApplicableError(
            f"{_SINGULAR_NULL_NOTE}, and the test needs a bootstrap. {error}"
        ) from None
    return replace(
        test,
        pvalue=pvalue,
        reference=f"bootstrap, {used_count} replicates",
        pvalue_se=float(np.sqrt(pvalue * (1 - pvalue) / used_count)),
        details={"failures": failure_count},
        notes=[f"{_SINGULAR_NULL_NOTE}, and the test is a bootstrap.", *notes],
    )


def compute_sequential_pvalue(exceedances: np.ndarray, stop_count: int) -> tuple[float, int]:
    """Return the p-value and the replicates used, stopping at `stop_count` exceedances."""
    indices = np.flatnonzero(exceedances)
    if len(indices) < stop_count:
        return (1 + len(indices)) / (1 + len(exceedances)), len(exceedances)
    used_count = int(indices[stop_count - 1]) + 1
    return stop_count / used_count, used_count


def _bound_pvalue(fit: FitState, statistics: HypothesisStatistics, df: int) -> float:
    """Return an upper bound on the p-value from a chi-square tail with `df` degrees of freedom.

    Maximising over k unidentified parameters gives a tail proportional to that of k more df. The
    ratio is first reduced by its numerical error, and for a composite likelihood by the largest
    eigenvalue of H^-1 J.
    """
    ratio = statistics.ratio - 4 * np.nan_to_num(fit.loglik_se)
    if fit.meat is not None:
        product = fit.maximum.spectrum.inverse @ fit.meat
        if not np.isfinite(product).all():
            return 1.0
        ratio /= max(np.linalg.eigvals(product).real.max(), 1.0)
    return _TAIL_FACTOR * compute_chi_square_tail(ratio, df, max(fit.nobs - fit.df, 1))
