"""Intervals and tests of marginal means and their contrasts, by the methods of `Fit.confint`."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import special

from likewise.inference.higher_order.denominator_df import (
    compute_satterthwaite_df,
    supports_satterthwaite,
)
from likewise.inference.quantities import Quantity
from likewise.inference.selection import (
    compute_auto_intervals,
    is_quick_to_profile,
    run_auto_test,
    select_method,
)
from likewise.models.formula.base import LinearPredictorModel
from likewise.models.formula.row_predictions import LinkScaleEstimate, Pivot
from likewise.numerics.arrays import Array

if TYPE_CHECKING:
    from likewise.inference.fit import Fit


class LinearInference:
    """Inference on each row of `estimated`, as a linear function of the working coordinates.

    `method` is "auto" or "wald". `table_count` is the number of such tables in one result.
    """

    def __init__(
        self,
        fit: Fit,
        model: LinearPredictorModel,
        estimated: LinkScaleEstimate,
        method: str,
        table_count: int = 1,
    ) -> None:
        self.fit, self.estimated = fit, estimated
        #: The quantities whose likelihood is profiled, by row.
        self.profiled_quantities: dict[int, Quantity] = {}
        if method == "wald":
            self.pivot, self.method = _compute_wald_pivot(fit, model, estimated), method
            return
        self.pivot, self.method = estimated.compute_pivot(fit, model), _get_wald_method_name(fit)
        rows = np.flatnonzero(np.isfinite(estimated.value) & (self.pivot.se > 0))
        is_corrected = fit.correction in ("rstar", "adjusted")
        if is_corrected and len(rows) and is_quick_to_profile(fit, table_count * len(rows)):
            targets = {row: self._build_quantity(row) for row in rows.tolist()}
            selected = select_method(fit, list(targets.values()))
            # A linearised function of a variance could take that variance outside its limits.
            involves_variances = fit.correction == "adjusted" and any(
                target.gradient(fit.x)[fit.adjusted.working_model.variance_indices].any()
                for target in targets.values()
            )
            if selected in ("rstar", "adjusted") and not involves_variances:
                self.profiled_quantities, self.method = targets, selected

    def compute_statistics(self) -> Array:
        """Return the signed statistic of each row against zero, which follows t on `pivot.df`."""
        with np.errstate(invalid="ignore", divide="ignore"):
            statistics = self.pivot.centre / self.pivot.se
        for row, target in self.profiled_quantities.items():
            statistics[row] = run_auto_test(self.fit, [(target, 0.0)], "two-sided").signed_root
        return statistics

    def tabulate(self, critical: Array | float) -> pd.DataFrame:
        """Return the estimates, with the values at which each statistic is within `critical`."""
        centre, se, df = self.pivot
        lower, upper = centre - critical * se, centre + critical * se
        levels = np.broadcast_to(1 - 2 * special.stdtr(np.minimum(df, 1e15), -critical), se.shape)
        for row, target in self.profiled_quantities.items():
            interval = compute_auto_intervals(self.fit, [target], float(levels[row]))
            lower[row], upper[row] = interval.loc[0, "lower"], interval.loc[0, "upper"]
        return self.estimated.tabulate(se, lower, upper)

    def _build_quantity(self, row: int) -> Quantity:
        assert self.estimated.gradient is not None
        gradient = np.nan_to_num(self.estimated.gradient[row])
        offset = self.estimated.value[row] - gradient @ self.fit.x
        return Quantity(
            f"row {row}", lambda x: float(offset + gradient @ x), lambda x: gradient, is_linear=True
        )


def _get_wald_method_name(fit: Fit) -> str:
    if fit.correction == "adjusted":
        return "satterthwaite" if fit.adjusted.is_reml else "adjusted-wald"
    return fit.correction if fit.correction in ("exact", "cr2") else "wald"


def _compute_wald_pivot(
    fit: Fit, model: LinearPredictorModel, estimated: LinkScaleEstimate
) -> Pivot:
    """Return the uncorrected Wald pivot, with Satterthwaite's df for a Gaussian mixed model."""
    se, df = estimated.compute_standard_errors(fit, model)
    formula = model.fixed.formula
    if formula.has_latents and not formula.fields and supports_satterthwaite(fit):
        assert estimated.gradient is not None
        df = compute_satterthwaite_df(fit, estimated.gradient)
    return Pivot(estimated.value, se, df)
