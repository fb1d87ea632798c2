"""Tests and intervals for a small sample whose outcomes are separated.

With an infinite estimate r* is undefined, and the likelihood ratio is far too large. The score
statistic needs only the restricted fit, and holds its level. The smaller of the two is used, so
the ratio still serves where the restricted fit is separated too and the score is undefined.
"""

from dataclasses import replace

import numpy as np

from likewise.inference.fitted import FitState
from likewise.inference.hypotheses.intervals import Interval, invert_tests
from likewise.inference.hypotheses.profile_path import compute_corrected_root
from likewise.inference.hypotheses.statistics import HypothesisStatistics
from likewise.inference.hypotheses.test_result import Test
from likewise.inference.hypotheses.testing import run_ratio_test, run_score_test
from likewise.inference.quantities import Constraints, Quantity


def run_ratio_score_test(fit: FitState, constraints: Constraints, alternative: str) -> Test:
    """Return the likelihood ratio test or the score test, whichever has the smaller statistic."""
    ratio, score = (
        run_ratio_test(fit, constraints, alternative),
        run_score_test(fit, constraints, alternative),
    )
    if not score.statistic < ratio.statistic:
        return ratio
    # The sign of a score step is unreliable where the information almost vanishes.
    is_consistent = ratio.signed_root is None or ratio.signed_root * (score.signed_root or 0) >= 0
    return (
        replace(score, notes=ratio.notes) if is_consistent or alternative == "two-sided" else ratio
    )


def compute_ratio_score_intervals(
    fit: FitState, targets: list[Quantity], level: float, *, n_jobs: int = 1
) -> list[Interval]:
    """Return the values that `run_ratio_score_test` accepts."""

    def compute_root(statistics: HypothesisStatistics) -> float:
        root = compute_corrected_root(statistics)
        if not statistics.null.point.converged:
            return root
        return float(np.copysign(np.fmin(abs(root), np.sqrt(statistics.score)), root))

    return invert_tests(fit, targets, level, compute_root, n_jobs)
