"""The empirical likelihood ratio referred to an F distribution, for small samples."""

from copy import copy
from dataclasses import replace
from typing import Protocol, runtime_checkable

import numpy as np

from likewise.errors import NotApplicableError
from likewise.inference.fitted import FitState
from likewise.inference.hypotheses.intervals import Interval, compute_profile_intervals
from likewise.inference.hypotheses.test_result import Test
from likewise.inference.hypotheses.testing import Adjustment, run_ratio_test
from likewise.inference.quantities import Constraints, Quantity

#: From this many degrees of freedom, F and chi-square give coverage within a point of each other.
_MAX_SMALL_SAMPLE_DF = 30


@runtime_checkable
class SupportsFCalibration(Protocol):
    """A model whose likelihood ratio allows for an estimated variance, as a t statistic does."""

    adjusted: bool

    @property
    def small_sample_df(self) -> float: ...


def needs_f_calibration(fit: FitState) -> bool:
    """Return whether `auto` selects "lr-f": for few rows or PSUs, and no other correction."""
    if not isinstance(model := fit.model, SupportsFCalibration) or model.adjusted:
        return False
    return model.small_sample_df < _MAX_SMALL_SAMPLE_DF and np.isinf(fit.calibration.residual_df)


def run_f_ratio_test(
    fit: FitState, constraints: Constraints, alternative: str, *, adjustment: Adjustment = "exact"
) -> Test:
    """Run the likelihood ratio test with the reference df * F(df, `small_sample_df`)."""
    return run_ratio_test(_recalibrate(fit), constraints, alternative, adjustment=adjustment)


def compute_f_profile_intervals(
    fit: FitState, targets: list[Quantity], level: float, *, n_jobs: int = 1
) -> list[Interval]:
    """Return the intervals that invert `run_f_ratio_test`."""
    return compute_profile_intervals(_recalibrate(fit), targets, level, n_jobs=n_jobs)


def _recalibrate(fit: FitState) -> FitState:
    if not isinstance(fit.model, SupportsFCalibration):
        raise NotApplicableError("method='lr-f' needs a fit made with method='empirical'.")
    likelihood, recalibrated = copy(fit.likelihood), copy(fit)
    likelihood.residual_df = fit.model.small_sample_df
    recalibrated.maximum, recalibrated.calibration = (
        replace(fit.maximum, likelihood=likelihood),
        likelihood,
    )
    return recalibrated
