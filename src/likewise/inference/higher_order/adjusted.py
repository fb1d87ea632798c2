"""Tests and intervals from the restricted likelihood, with t and F reference distributions.

In a balanced Gaussian model the restricted likelihood ratio for q coefficients is
w = df log(1 + q F / df). Solving that for F, with Satterthwaite's df, gives a test that is exact
there and that tends to the likelihood ratio test as df grows.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import null_space

from likewise.errors import NotApplicableError
from likewise.inference.estimation.maximum import Maximum, find_maximum, maximize_from_starts
from likewise.inference.estimation.restriction import Restriction
from likewise.inference.fitted import FitState
from likewise.inference.higher_order.adjusted_likelihood import AdjustedLikelihood
from likewise.inference.higher_order.denominator_df import (
    FTest,
    Satterthwaite,
    SatterthwaiteDf,
    build_normal_working_model,
    has_free_coefficients,
)
from likewise.inference.hypotheses.intervals import Interval, invert_test
from likewise.inference.hypotheses.profile_path import ProfilePath, clone_fit
from likewise.inference.hypotheses.test_result import Test, compute_root_pvalue
from likewise.inference.hypotheses.testing import format_chi_square_name, run_ratio_test
from likewise.inference.quantities import Constraints, Quantity
from likewise.inference.sample_structure import WorkingModel
from likewise.numerics.arrays import Array, zero_non_finite
from likewise.numerics.parallel import parallel_map
from likewise.numerics.reference_distributions import (
    compute_chi_square_tail,
    compute_critical_value,
)
from likewise.report.progress import iterate_with_progress

_REML_NOTE = "Tests and intervals use a refit by REML; the estimates are by ML."
_RIDGE_NOTE = "The restricted likelihood has a ridge or several maxima, so p is approximate."
#: Above this, t and F differ from their limits by less than the accuracy of the df.
_MAX_DF = 1e6
#: In working coordinates: a factor of about 400 in a field's variance or range.
_CAP_DISTANCE = 6.0
#: Where the likelihood has levelled off, its gradient at a cap is far below this.
_BINDING_GRADIENT = 0.2
_ROWS_PER_FIELD_PARAMETER = 20


class AdjustedFit:
    """A model at the maximum of its restricted likelihood, with Satterthwaite's df there."""

    def __init__(self, fit: FitState) -> None:
        if fit.estimates.kind not in ("full", "restricted", "partial") or fit.meat is not None:
            raise NotApplicableError(
                "method='adjusted' requires a full or partial likelihood without sandwich errors; "
                f"this fit has a {fit.estimates.kind} likelihood"
                f"{' with sandwich errors' if fit.clusters is not False else ''}."
            )
        gaussian_model = fit.model.build_gaussian_model()
        #: Whether the response is Gaussian with correlated rows.
        self.is_gaussian = gaussian_model is not None and not gaussian_model.has_independent_rows
        #: Whether the restricted likelihood is that of the model fitted with `reml=True`.
        self.is_reml = (
            self.is_gaussian
            and has_free_coefficients(fit)
            and fit.reml_fit.status != "not-converged"
        )
        if self.is_reml:
            self.fit = fit.reml_fit
            self.working_model = build_normal_working_model(self.fit)
        else:
            fit = fit.ml_fit if fit.estimates.kind == "restricted" else fit
            self.working_model = _restrict(_build_working_model(fit, self.is_gaussian), fit)
            self.fit = _maximize_adjusted(fit, self.working_model)
        self.sample = sample = fit.model.describe_sample()
        #: Whether the data are one realisation of a field or a series. A misfitted mean can then
        #: pass for a long range, so a test must let every covariance parameter move.
        self.is_unreplicated = sample is not None and sample.group_count == 1
        is_short = self.is_unreplicated and fit.nobs < _ROWS_PER_FIELD_PARAMETER * fit.df
        #: Whether tests of coefficients keep the variances at their estimates, as t tests do.
        self.holds_variances = self.is_gaussian and not is_short
        self.notes = [_REML_NOTE] if self.is_reml and self.fit is not fit else []
        self.covariance, self._estimates = self.fit.working_covariance, fit.x

    @cached_property
    def wald(self) -> FTest:
        """The Wald test of coefficients, which is Satterthwaite's for a Gaussian response."""
        method = Satterthwaite(self.fit) if self.is_reml else _AdjustedWald(self)
        method.notes.extend(self.notes)
        return method

    @cached_property
    def _denominator(self) -> SatterthwaiteDf:
        if isinstance(self.wald, Satterthwaite):
            return self.wald.degrees_of_freedom
        return SatterthwaiteDf(self.fit, self.working_model)

    def compute_df(self, gradients: Array) -> float:
        """Return the denominator df for a joint test of the quantities with these gradients."""
        contrasts = zero_non_finite(gradients) @ self.working_model.projection
        contrasts = contrasts[np.abs(contrasts).max(axis=1, initial=0) > 1e-12]
        df = self._denominator.compute(contrasts) if len(contrasts) else np.inf
        # An information matrix that is nearly singular can put the approximation below 1.
        return max(df, 1.0) if 0 <= df < _MAX_DF else np.inf

    def compute_each_df(self, gradients: Array) -> Array:
        """Return the df of each quantity on its own."""
        contrasts = zero_non_finite(gradients) @ self.working_model.projection
        df = self._denominator.compute_each(contrasts)
        return np.where((df >= 0) & (df < _MAX_DF), np.maximum(df, 1.0), np.inf)

    def build_reference(self, targets: list[Quantity]) -> _RatioReference:
        """Return the fit to profile for these quantities, and the reference of its ratio."""
        x = self.fit.x
        gradients = np.array([target.gradient(x) for target in targets])
        df = self.compute_df(gradients)
        if zero_non_finite(gradients)[:, self.working_model.variance_indices].any() or any(
            np.isfinite(target.limits).any() for target in targets
        ):
            return _RatioReference(self._with_caps, df, True)
        if self.holds_variances:
            return _RatioReference(self._with_known_variances, df, False)
        fit = self._with_caps if self.is_unreplicated else self._with_known_boundary
        return _RatioReference(fit, df, True, self._compute_bartlett_factor(len(targets)))

    def _compute_bartlett_factor(self, constraint_count: int) -> float:
        """Return the mean of the ratio over its df, for the error that few binary outcomes cause.

        For p coefficients of a logistic regression on n rows with normal covariates and
        probabilities near a half, the mean ratio exceeds p by about p (p + 2) / (2 n).
        """
        if self.sample is None or not self.sample.is_categorical:
            return 1.0
        coefficient_count = self.working_model.projection.shape[1]
        excess = 2 * coefficient_count + 2 - constraint_count
        return 1 + excess / (2 * max(self.sample.informative_rows, excess, 1))

    @cached_property
    def _with_caps(self) -> FitState:
        """Bound the covariance of a field or series far above its unadjusted estimate.

        Its restricted likelihood levels off toward an infinite range, along a ridge on which no
        search converges. A fit that reaches a cap stands for that limit.
        """
        if not self.is_unreplicated:
            return self.fit
        fit, maximum = self.fit, self.fit.maximum
        upper, indices = maximum.restriction.upper.copy(), self.working_model.variance_indices
        caps = np.maximum(self._estimates[indices], 0) + _CAP_DISTANCE
        upper[indices] = np.where(np.isinf(upper[indices]), caps, upper[indices])
        restriction = replace(maximum.restriction, upper=upper)
        if (maximum.point.x < upper)[np.isinf(maximum.restriction.upper)].all():
            return _replace_restriction(fit, restriction)
        starts = np.array([np.minimum(fit.x, upper), self._estimates])
        maximum = Maximum(
            fit.likelihood, restriction, maximize_from_starts(fit.likelihood, restriction, starts)
        )
        return fit.from_maximum(fit.model, maximum, fit.fixed, fit.requested_method, fit.seed)

    @cached_property
    def _with_known_variances(self) -> FitState:
        """The fit with its variances fixed, whose ratio is Satterthwaite's t squared."""
        return _hold_coordinates(self.fit, self.working_model.variance_indices)

    @cached_property
    def _with_known_boundary(self) -> FitState:
        """The fit with boundary estimates fixed, as Satterthwaite's df assume."""
        maximum = self.fit.maximum
        indices = np.flatnonzero(maximum.restriction.find_active_bounds(maximum.point.x))
        return _hold_coordinates(self.fit, indices) if len(indices) else self.fit


class _RatioReference:
    """Converts between the ratio statistic of `fit` and q times F(q, `df`)."""

    def __init__(
        self, fit: FitState, df: float, is_scale_profiled: bool, factor: float = 1.0
    ) -> None:
        """`factor` is a Bartlett factor, which divides the ratio first."""
        self.fit, self.df, self.factor = fit, df, factor
        self._is_logarithmic = is_scale_profiled and np.isfinite(df)

    def to_scaled_f(self, ratio: float) -> float:
        ratio /= self.factor
        with np.errstate(over="ignore"):
            return float(self.df * np.expm1(ratio / self.df)) if self._is_logarithmic else ratio

    def compute_critical_root(self, level: float) -> float:
        square = compute_critical_value(level, self.df) ** 2
        ratio = self.df * np.log1p(square / self.df) if self._is_logarithmic else square
        return float(np.sqrt(self.factor * ratio))


class _AdjustedWald(FTest):
    name = "Adjusted Wald"

    def __init__(self, adjusted: AdjustedFit) -> None:
        super().__init__(adjusted.fit, adjusted.working_model.variance_indices)
        self.adjusted, self.covariance = adjusted, adjusted.fit.working_covariance

    def select_columns(self, gradient: Array) -> Array:
        return gradient

    def compute_denominator_df(self, contrasts: Array) -> tuple[float, float]:
        return self.adjusted.compute_df(contrasts), 1.0


def _build_working_model(fit: FitState, is_gaussian: bool) -> WorkingModel:
    if is_gaussian:
        return build_normal_working_model(fit)
    sample = fit.model.describe_sample()
    if sample is None or sample.build_working_model is None:
        raise NotApplicableError(
            "method='adjusted' requires a formula model with a dispersion parameter, grouping "
            "terms, a frailty or a field of at most 1,000 sites. Use method='rstar'."
        )
    if fit.status == "separation":
        raise NotApplicableError(
            "method='adjusted' requires finite estimates, but the status is 'separation'. "
            "Use method='lr'."
        )
    return sample.build_working_model(fit.x)


def _restrict(working_model: WorkingModel, fit: FitState) -> WorkingModel:
    """Drop the coefficients that `fit` holds fixed, which use up no degrees of freedom."""
    tangent, projection = (
        fit.maximum.restriction.compute_tangent_basis(fit.x),
        working_model.projection,
    )
    constraints = (np.eye(len(tangent)) - tangent @ tangent.T) @ projection
    if np.abs(constraints).max(initial=0) < 1e-9:
        return working_model
    basis = null_space(constraints, 1e-9)
    return replace(
        working_model,
        projection=projection @ basis,
        compute_information=lambda x: basis.T @ working_model.compute_information(x) @ basis,
    )


def _maximize_adjusted(fit: FitState, working_model: WorkingModel) -> FitState:
    """Return the fit itself if the restricted likelihood has no maximum.

    That happens when no more groups are informative than there are between-group coefficients.
    """
    restriction, indices = fit.maximum.restriction, working_model.variance_indices
    indices = indices[(restriction.lower < restriction.upper)[indices]]
    likelihood = AdjustedLikelihood(
        fit.likelihood.clone(), working_model.compute_information, indices
    )
    if not len(indices) or not np.isfinite(likelihood.compute_value(fit.x)):
        return fit
    maximum = find_maximum(likelihood, restriction, fit.x[None])
    is_at_upper_limit = ((maximum.point.x >= restriction.upper) & (fit.x < restriction.upper)).any()
    is_flat = maximum.spectrum.is_unidentified(working_model.projection.T).any()
    if is_at_upper_limit or is_flat or not maximum.point.converged:
        return fit
    return fit.from_maximum(fit.model, maximum, fit.fixed, fit.requested_method, fit.seed)


def _hold_coordinates(fit: FitState, indices: Array) -> FitState:
    maximum = fit.maximum
    lower, upper = maximum.restriction.lower.copy(), maximum.restriction.upper.copy()
    lower[indices] = upper[indices] = maximum.point.x[indices]
    return _replace_restriction(fit, replace(maximum.restriction, lower=lower, upper=upper))


def _replace_restriction(fit: FitState, restriction: Restriction) -> FitState:
    """Return a copy of `fit` under a narrower restriction that its maximum satisfies."""
    maximum, clone = fit.maximum, clone_fit(fit)
    clone.maximum = Maximum(clone.likelihood, restriction, maximum.point)
    vars(clone.maximum).update(information=maximum.curvature, sensitivity=None)
    return clone


def run_adjusted_test(
    fit: FitState,
    constraints: Constraints,
    alternative: str,
    *,
    alpha: float = 0.05,
    replicates: int | None = None,
    seed: int | None = 0,
    n_jobs: int = 1,
) -> Test:
    """Run the restricted likelihood ratio test, with an F reference for coefficients."""
    adjusted = fit.get_or_build(AdjustedFit)
    reference = adjusted.build_reference([target for target, _ in constraints])
    options: dict[str, Any] = {"replicates": replicates, "seed": seed, "n_jobs": n_jobs}
    test = run_ratio_test(reference.fit, constraints, alternative, alpha=alpha, **options)
    name = "REML likelihood ratio" if adjusted.is_reml else "Adjusted likelihood ratio"
    test = replace(test, name=name, notes=[*adjusted.notes, *test.notes])
    is_on_boundary = any(value in target.limits for target, value in constraints)
    if adjusted.is_unreplicated and np.isnan(test.pvalue) and not is_on_boundary:
        # A fit that follows a ridge toward an infinite range never converges, but its value does.
        pvalue = compute_chi_square_tail(test.statistic, test.df)
        if test.signed_root is not None:
            pvalue = compute_root_pvalue(test.signed_root, alternative, np.inf)
        test = replace(test, pvalue=pvalue, status="ok", notes=[*adjusted.notes, _RIDGE_NOTE])
    is_chi_square = np.isinf(reference.df) and reference.factor == 1
    if is_chi_square or is_on_boundary or np.isnan(test.pvalue):
        return test

    def build_test(ratio: float) -> Test:
        statistic, df = reference.to_scaled_f(ratio), reference.df
        pvalue, root = compute_chi_square_tail(statistic, test.df, df), None
        if test.signed_root is not None:
            root = float(np.sign(test.signed_root) * np.sqrt(statistic))
            pvalue = compute_root_pvalue(root, alternative, df)
        return replace(test, statistic=statistic, pvalue=pvalue, signed_root=root)

    result, error = build_test(test.statistic), test.details.get("statistic_se", 0.0)
    return replace(
        result,
        reference=format_chi_square_name(test.df, float(f"{reference.df:.4g}")),
        pvalue_se=abs(build_test(test.statistic + error).pvalue - result.pvalue) if error else 0.0,
        details={
            **test.details,
            "ratio": test.statistic,
            "residual_df": reference.df,
            "factor": reference.factor,
        },
    )


def compute_adjusted_intervals(
    fit: FitState, targets: list[Quantity], level: float, *, n_jobs: int = 1
) -> pd.DataFrame:
    """Return the intervals that invert `run_adjusted_test`."""

    def find_interval(task: tuple[FitState, Quantity, float]) -> Interval:
        local_fit, target, cutoff = task
        path = ProfilePath(local_fit, target)
        ends: list[Any] = list(
            invert_test(path, lambda statistics: statistics.root, (cutoff, cutoff))
        )
        for side, limit in enumerate(target.limits):
            if ends[2 + side] == "found" and _is_set_by_cap(path, ends[side]):
                ends[side], ends[2 + side] = limit, "limit" if np.isfinite(limit) else "unbounded"
        return Interval(*ends)

    adjusted = fit.get_or_build(AdjustedFit)
    references = [adjusted.build_reference([target]) for target in targets]
    tasks = (
        (clone_fit(reference.fit), target, reference.compute_critical_root(level))
        for target, reference in zip(targets, references, strict=True)
    )
    intervals = iterate_with_progress(
        parallel_map(find_interval, tasks, n_jobs), "Intervals", len(targets)
    )
    frame = pd.DataFrame(list(intervals), [target.name for target in targets], Interval._fields)
    frame["df"] = [
        reference.df if np.isfinite(reference.df) else np.nan for reference in references
    ]
    frame.attrs["notes"] = list(adjusted.notes)
    return frame


def _is_set_by_cap(path: ProfilePath, end: float) -> bool:
    """Return whether the restricted likelihood at `end` would rise clearly beyond a cap."""
    restriction, upper = path.fit.maximum.restriction, path.fit.model.parameters.upper
    is_cap = (restriction.lower < restriction.upper) & (restriction.upper < upper)
    if not is_cap.any():
        return False
    point = path.evaluate(end).null.point
    return bool(point.gradient[is_cap & (point.x >= restriction.upper)].sum() > _BINDING_GRADIENT)


def run_adjusted_wald_test(
    fit: FitState, constraints: Constraints, alternative: str, *, given: Any = None
) -> Test:
    """Run the F test of coefficients at the maximum of the restricted likelihood."""
    return fit.get_or_build(AdjustedFit).wald.test(constraints, alternative, given)


def compute_adjusted_wald_intervals(
    fit: FitState, targets: list[Quantity], level: float
) -> pd.DataFrame:
    """Return t intervals of coefficients at the maximum of the restricted likelihood."""
    return fit.get_or_build(AdjustedFit).wald.compute_intervals(targets, level)
