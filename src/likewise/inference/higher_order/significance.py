"""The significance function: the one-sided p-value at every value of a quantity."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

from likewise.errors import ModelError, NotApplicableError, check_choice
from likewise.inference.fitted import FitState
from likewise.inference.higher_order.adjustment import compute_lugannani_rice_tail
from likewise.inference.higher_order.forms import Form, Pivot
from likewise.inference.higher_order.rstar import ModifiedRoot, RStarCurve, RStarExpansion
from likewise.inference.hypotheses.intervals import find_interval_end
from likewise.inference.quantities import Quantity
from likewise.numerics.arrays import Array
from likewise.report.summary import Reportable, Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_GRID_SIZE = 41
#: The grid runs this far on the scale of r, which is past the 99% limits.
_GRID_MAX_ROOT = 2.9


@dataclass(frozen=True, repr=False)
class Significance(Reportable):
    """A significance function, with a row of `table` for each null value.

    Its p-values are small where the estimate is far above the null value.
    """

    name: str
    table: pd.DataFrame
    estimate: float
    #: The maximum of the modified profile likelihood; NaN if it is not among the values.
    modified_estimate: float
    form: str
    notes: list[str]

    def summary(self) -> Summary:
        facts = {"Estimate": self.estimate, "Modified profile estimate": self.modified_estimate}
        display_table = self.table[["wald", "r", "rstar", "p_rstar", "modified_profile"]]
        return Summary(
            f"Significance function of {self.name}", facts, {"": display_table}, self.notes
        )

    def plot(self, kind: str = "significance", level: float = 0.95) -> Figure:
        """Plot Wald, r and r*, or with `kind="profile"` the profile and modified profile."""
        from likewise.report.plots import small_samples

        check_choice("plot", kind, ("significance", "profile"))
        if kind == "profile":
            labels = {"profile": "Profile", "modified_profile": "Modified profile"}
            return small_samples.plot_profiles(
                self.table[list(labels)].rename(columns=labels), level
            )
        labels = {"wald": "Wald", "r": "r", "rstar": "r*"}
        return small_samples.plot_significance(
            self.table[list(labels)].rename(columns=labels), level
        )


def compute_significance_function(
    fit: FitState,
    targets: list[Quantity],
    values: Any,
    form: Form,
    pivot: Pivot | None,
    replicates: int | None,
    seed: int | None,
) -> Significance:
    """Tabulate one quantity at `values`, or on a grid that covers its intervals."""
    if len(targets) != 1 or targets[0].name in fit.fixed:
        raise ModelError(
            f"significance() requires one free quantity; got {[t.name for t in targets]}."
        )
    (target,) = targets
    expansion = RStarExpansion(fit, form, pivot, replicates, seed)
    fit, curve = expansion.fit, RStarCurve(expansion, target)
    estimate, se = fit.get_estimate(target), fit.compute_standard_error(target)
    try:
        grid = np.unique(np.asarray(_make_grid(curve) if values is None else values, float))
    except TypeError, ValueError:
        grid = np.full(1, np.nan)
    lower, upper = target.limits
    if values is not None and not (np.isfinite(grid) & (grid >= lower) & (grid <= upper)).all():
        raise ModelError(f"values must be finite numbers between {lower:g} and {upper:g}.")
    grid = grid[np.isfinite(grid)]
    rows, reasons = np.full((len(grid), len(ModifiedRoot._fields)), np.nan), []
    for k in np.argsort(np.abs(grid - estimate)):
        try:
            rows[k] = curve.evaluate(curve.move_off_limit(grid[k]))
        except NotApplicableError as error:
            rows[k, 0] = curve.path.evaluate(grid[k]).root
            reasons.append(str(error))
    r, adjustment, nuisance, _ = rows.T
    modified = -(r**2) / 2 - r * nuisance
    modified_estimate, max_value = _interpolate_maximum(grid, modified)
    columns = {"wald": (estimate - grid) / se, "r": r, "rstar": r + adjustment}
    columns |= {f"p_{name}": ndtr(-column) for name, column in columns.items()}
    columns |= {
        "p_lugannani_rice": compute_lugannani_rice_tail(r, adjustment),
        "q": r * np.exp(r * adjustment),
        "nuisance_adjustment": nuisance,
        "information_adjustment": adjustment - nuisance,
        "profile": -(r**2) / 2,
        "modified_profile": modified - max_value,
    }
    table = pd.DataFrame(columns, pd.Index(grid, name=target.name))
    notes = [*expansion.notes, *reasons[:1]]
    return Significance(
        target.name, table, estimate, modified_estimate, expansion.canonical.form, notes
    )


def _make_grid(curve: RStarCurve) -> list[float]:
    """Return values that extend past the 99% limits of both r and r*, where those exist."""
    path, ends = curve.path, []
    shift = curve.evaluate(path.from_axis(path.centre)).adjustment
    for side in (-1, 1):
        cutoff = _GRID_MAX_ROOT + max(side * shift, 0) + 0.3
        end = find_interval_end(
            path, lambda statistics: statistics.root, side, cutoff, tolerance=0.05
        )[0]
        ends.append(path.to_axis(end))
    fallback_ends = (
        path.centre + np.sign(np.nan_to_num(np.subtract(ends, path.centre))) * 8 * path.step_scale
    )
    ends = np.where(np.isfinite(ends), ends, fallback_ends).tolist()
    return [path.from_axis(t) for t in np.linspace(ends[0], ends[1], _GRID_SIZE)]


def _interpolate_maximum(grid: Array, values_on_grid: Array) -> tuple[float, float]:
    from scipy.interpolate import CubicSpline

    is_finite = np.isfinite(values_on_grid)
    if is_finite.sum() < 4:
        return np.nan, 0.0
    spline = CubicSpline(grid[is_finite], values_on_grid[is_finite])
    stationary_points = spline.derivative().roots(extrapolate=False)
    if (
        not len(stationary_points)
        or spline(stationary_points).max() < values_on_grid[is_finite].max() - 1e-9
    ):
        return np.nan, float(values_on_grid[is_finite].max())
    return float(stationary_points[spline(stationary_points).argmax()]), float(
        spline(stationary_points).max()
    )
