"""Relative hazards, survival probabilities and mean times, for known and new groups."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from likewise.data.formula.factors import format_level
from likewise.data.formula.matrices import encode_groups
from likewise.data.formula.records import format_term_label, list_columns
from likewise.data.tables import as_frame, select_complete_rows
from likewise.distributions.families.base import unwrap_distribution
from likewise.distributions.families.weibull import Weibull
from likewise.errors import DataError, ModelError, NotApplicableError, check_choice
from likewise.likelihoods.survival.cox import CoxLikelihood
from likewise.likelihoods.survival.shared_frailty import get_event_indicators
from likewise.models.formula.prediction import (
    align_predictions,
    check_prediction_options,
    invert_probability,
    parse_thresholds,
    tabulate_predictions,
)
from likewise.models.formula.row_predictions import LinkScaleEstimate, RowPredictor
from likewise.models.formula.survival.base import SurvivalModelBase
from likewise.models.formula.survival.times import snap_times
from likewise.numerics.arrays import Array
from likewise.numerics.differences import approximate_jacobian

if TYPE_CHECKING:
    from likewise.inference.fit import Fit

OPTIONS = ("interval", "level", "scale", "above", "quantile", "effects", "method")
_DIFFERENCE_STEP = 1e-4
#: The variance of the log baseline at known parameters, and any covariance with their estimates.
_BaselineError = tuple[Array | float, Array | None]


def predict(
    model: SurvivalModelBase,
    fit: Fit,
    data: Any,
    interval: str | None = None,
    level: float = 0.95,
    scale: str = "response",
    above: Any = None,
    quantile: float | None = None,
    effects: str = "fitted",
    method: str | None = None,
) -> pd.Series | pd.DataFrame:
    """Predict the relative hazard, the mean time, or survival beyond the times in `above`."""
    if interval == "prediction":
        raise NotApplicableError("For the chance of outliving a time t, use above=t.")
    check_prediction_options(interval, level, scale, above, quantile)
    check_choice("choice of effects", effects, ["fitted", "average", "zero"])
    method = method or fit.prediction_method
    check_choice("method", method, ["auto", "wald"])
    fixed = model.fixed
    input_table = fixed.table if data is None else as_frame(data)
    required_columns = fixed.columns
    sample = select_complete_rows(
        input_table,
        required_columns
        + list_columns(() if above is None and quantile is None else fixed.formula.strata),
    )
    rows = _SurvivalPredictor(
        model, RowPredictor.build(fit, model, sample.table), input_table.iloc[sample.rows], effects
    )
    with_errors = interval is not None
    with np.errstate(all="ignore"):
        if quantile is not None:
            frame = rows.predict_quantile(quantile, level if with_errors else None, method)
            return align_predictions(frame, rows.row_predictor, sample, input_table)
        if above is None:
            results = {
                "estimate": rows.predict_linear(with_errors)
                if scale == "link"
                else rows.mean(with_errors)
            }
        elif min((times := parse_thresholds(above)).values()) <= 0:
            raise ModelError(f"above= must be a positive time, or a list of them, not {above!r}.")
        else:
            results = {
                name: rows.predict_survival(time, with_errors) for name, time in times.items()
            }
    frame = tabulate_predictions(
        rows.row_predictor, results, level if with_errors else None, method
    )
    return align_predictions(frame, rows.row_predictor, sample, input_table)


def _compute_baseline_moments(fit: Fit, likelihood: CoxLikelihood, jump_weights: Array) -> Array:
    """Return the variance of a weighted mean of log jumps, then its covariance with `fit.x`.

    With a survey design or sandwich errors, both come from the rows' influence functions.
    """
    baseline, risk_sets = likelihood.estimate_baseline(fit.x), likelihood.risk_sets
    solved = baseline.solve(jump_weights[None])[0]
    if likelihood.frailty_groups:
        return np.append(solved @ jump_weights, np.zeros(len(fit.x)))
    influence = likelihood.events * risk_sets.average_at_event(
        solved
    ) - baseline.risks * risk_sets.sum_over_jumps(baseline.jumps * solved)
    tangent = fit.maximum.restriction.compute_tangent_basis(fit.x)
    bread = tangent @ np.linalg.pinv(tangent.T @ fit.maximum.information @ tangent) @ tangent.T
    calibration: Any = fit.calibration
    return calibration.compute_total_covariance(
        np.column_stack([influence, likelihood.compute_scores(fit.x) @ bread])
    )[0]


class _SurvivalPredictor:
    """Predictions as functions of the parameters and of a shift in the log hazard.

    Errors in the baseline and in a fitted group's frailty are propagated through that shift.
    """

    def __init__(
        self,
        model: SurvivalModelBase,
        row_predictor: RowPredictor,
        table: pd.DataFrame,
        effects: str,
    ):
        self.model, self.row_predictor, self.table, self.x = (
            model,
            row_predictor,
            table,
            row_predictor.fit.x,
        )
        self.likelihood = model.cached_likelihood
        self.frailty_groups = None if effects == "zero" else model.frailty_groups
        self.group_codes = np.full(len(table), -1)
        if (
            self.frailty_groups
            and effects == "fitted"
            and set(list_columns(model.grouping)) <= set(table)
        ):
            self.group_codes = encode_groups(model.grouping, table).recode(model.groups.levels)

    def predict_linear(self, errors: bool) -> LinkScaleEstimate:
        def evaluate(x: Array, shift: float) -> Array:
            frailty = self._compute_log_frailty(x)[0] if self.frailty_groups else 0.0
            return self._compute_linear_predictor(x) + (
                frailty + shift
            ) * self._get_log_hazard_scale(x)

        return self._apply_delta_method(evaluate, "identity", errors)

    def mean(self, errors: bool) -> LinkScaleEstimate:
        """Return the hazard relative to the model's reference, or the mean Weibull time."""

        def evaluate(x: Array, shift: float) -> Array:
            if isinstance(self.likelihood, CoxLikelihood):
                return (
                    self._compute_linear_predictor(x)
                    + shift
                    + self._compute_log_moment(x, 1.0, 0.0)
                )
            distribution = self._build_weibull(x)
            power = distribution.log_time(0.0) - distribution.log_time(1.0)
            return (
                np.log(distribution.mean())
                + power * shift
                + self._compute_log_moment(x, power, 0.0)
            )

        return self._apply_delta_method(evaluate, "log", errors)

    def predict_survival(self, time: Array | float, with_errors: bool) -> LinkScaleEstimate:
        baseline: _BaselineError = 0.0, None
        cumulative: Callable[[Array], Array] = partial(self._compute_weibull_hazard, time)
        if isinstance(self.likelihood, CoxLikelihood):
            cumulative, baseline = self._build_cox_hazard(self.likelihood, time, with_errors)

        def evaluate(x: Array, shift: float) -> Array:
            log_survival = self._compute_log_moment(x, 0.0, cumulative(x) * np.exp(shift))
            return np.minimum(log_survival - np.log(np.abs(np.expm1(log_survival))), 700)

        return self._apply_delta_method(evaluate, "logit", with_errors, baseline)

    def predict_quantile(self, p: float, level: float | None, method: str) -> pd.DataFrame:
        """Return the first times at which survival and its confidence limits reach 1 - `p`."""
        if not self.model.is_cox:
            # Survival rises with minus the log time, which is within 50 of the data's.
            centre = np.full(len(self.group_codes), -np.log(self.model.last_times[0]))
            result = invert_probability(
                lambda t, with_errors: self.predict_survival(np.exp(-t), with_errors),
                1 - p,
                centre - 50,
                centre + 50,
                "log",
                level is not None,
            )
            gradient = None if result.gradient is None else -result.gradient
            return tabulate_predictions(
                self.row_predictor,
                {"estimate": replace(result, value=-result.value, gradient=gradient)},
                level,
                method,
            )
        columns = ["estimate"] if level is None else ["estimate", "lower", "upper"]
        return pd.DataFrame(
            {name: self._find_crossing_time(1 - p, name, level) for name in columns}
        )

    def _find_crossing_time(self, probability: float, column: str, level: float | None) -> Array:
        """Bisect the event times for the first with `column` <= `probability`, or return NaN."""
        response = self.model.fixed.response
        times = np.unique(response.y[get_event_indicators(response) > 0])
        size = len(times)

        def get_time(index: Array) -> Array:
            return times[np.minimum(index, size - 1)]

        def compute_survival(index: Array) -> Array:
            band = None if column == "estimate" else level
            results = {column: self.predict_survival(get_time(index), band is not None)}
            frame = tabulate_predictions(self.row_predictor, results, band)
            # Before the first event survival is 1, and has no band.
            return frame[column].fillna(frame.iloc[:, 0]).to_numpy()

        low, high = np.full(len(self.group_codes), -1), np.full(len(self.group_codes), size)
        for _ in range(size.bit_length()):
            midpoint = (low + high + 1) // 2
            is_above = (compute_survival(midpoint) > probability) & (midpoint < high)
            low, high = np.where(is_above, midpoint, low), np.where(is_above, high, midpoint)
        return np.where(compute_survival(high) <= probability, get_time(high), np.nan)

    def _apply_delta_method(
        self,
        evaluate: Callable[[Array, float], Array],
        link: str,
        with_errors: bool,
        baseline: _BaselineError = (0.0, None),
    ) -> LinkScaleEstimate:
        variance, cross = baseline
        x, parameters = self.x, self.model.parameters
        centre = np.where(self.row_predictor.is_estimable, evaluate(x, 0.0), np.nan)
        if not with_errors:
            return LinkScaleEstimate(centre, link)
        if self.frailty_groups:
            variance = variance + (self.group_codes >= 0) * self._compute_log_frailty(x)[1] ** 2
        shift_derivative = (evaluate(x, _DIFFERENCE_STEP) - evaluate(x, -_DIFFERENCE_STEP)) / (
            2 * _DIFFERENCE_STEP
        )
        gradient = np.empty((len(centre), 0))
        if len(x):
            gradient = approximate_jacobian(
                lambda point: evaluate(point, 0.0),
                x,
                _DIFFERENCE_STEP,
                parameters.lower,
                parameters.upper,
            )
        covariance_term = (
            0.0 if cross is None else 2 * shift_derivative * np.vecdot(gradient, cross)
        )
        return LinkScaleEstimate(
            centre, link, gradient, shift_derivative**2 * variance + covariance_term
        )

    def _compute_linear_predictor(self, x: Array) -> Array:
        centring = self.model.fixed.designs["e"].shift @ x[self.model.fixed.mean.columns]
        return self.row_predictor.predictors["e"].values(x) - centring

    def _build_weibull(self, x: Array) -> Weibull:
        values = {
            predictor_name: p.values(x)
            for predictor_name, p in self.row_predictor.predictors.items()
        }
        distribution = unwrap_distribution(self.row_predictor.build_distribution(values, {}))
        assert isinstance(distribution, Weibull)
        return distribution

    def _get_log_hazard_scale(self, x: Array) -> Array | float:
        """Return the change in the linear predictor that adds 1 to the log hazard."""
        if self.model.fixed.options.get("parameterisation") != "aft":
            return 1.0
        return -np.exp(self._build_weibull(x).extras["s"])

    def _compute_weibull_hazard(self, time: Array | float, x: Array) -> Array:
        return np.exp(self._build_weibull(x).log_hazard(np.log(time)))

    def _build_cox_hazard(
        self, likelihood: CoxLikelihood, time: Array | float, with_errors: bool
    ) -> tuple[Callable[[Array], Array], _BaselineError]:
        """Return the cumulative hazard as a function of `x`, and the error of its baseline."""
        risk_sets, strata = likelihood.risk_sets, self._encode_strata()
        if self.model.options.timefix:
            time = snap_times(np.asarray(time), self.model.distinct_times)
        selector = risk_sets.select_last_jumps(np.full(len(strata), time), strata)
        # The baseline is not identified after the last observed time.
        support_mask = np.where(time <= self.model.last_times[strata], 1.0, np.nan)

        def compute_cumulative_hazard(x: Array) -> Array:
            baseline = selector @ risk_sets.accumulate(likelihood.estimate_baseline(x).jumps)
            return support_mask * baseline * np.exp(self.row_predictor.predictors["e"].values(x))

        if not with_errors:
            return compute_cumulative_hazard, (0.0, None)
        estimate, fit = likelihood.estimate_baseline(self.x), self.row_predictor.fit
        if not self.model.frailty_groups and fit.meat is None:
            variance = selector @ risk_sets.accumulate(estimate.jumps**2 / estimate.expected_events)
            return compute_cumulative_hazard, (
                np.nan_to_num(variance / (selector @ risk_sets.accumulate(estimate.jumps)) ** 2),
                None,
            )
        endpoints = np.column_stack([strata, np.broadcast_to(time, strata.shape)])
        endpoints, indices = np.unique(endpoints, axis=0, return_inverse=True)
        moments = np.zeros((len(endpoints), 1 + len(self.x)))
        for k, (stratum, end) in enumerate(endpoints):
            jump_weights = estimate.jumps * (risk_sets.strata == stratum) * (risk_sets.times <= end)
            if jump_weights.any():
                moments[k] = _compute_baseline_moments(
                    fit, likelihood, jump_weights / jump_weights.sum()
                )
        moments = moments[indices.ravel()]
        return compute_cumulative_hazard, (moments[:, 0], moments[:, 1:])

    def _encode_strata(self) -> Array:
        factors = self.model.fixed.formula.strata
        if not factors:
            return np.zeros(len(self.table), np.intp)
        factor = encode_groups(factors, self.table)
        if (codes := factor.recode(self.model.strata.levels)).min() < 0:
            level = format_level(factor.levels[factor.codes[codes.argmin()]])
            raise DataError(
                f"The stratum {format_term_label(factors)} = {level} is not in the fitted data."
            )
        return codes

    def _compute_group_totals(self, x: Array) -> tuple[Array, Array]:
        """Return each group's event count and cumulative hazard, then zeros for a new group."""
        assert self.frailty_groups
        hazards = self.frailty_groups.sum_by_group(self.likelihood.compute_hazards(x))
        return np.append(self.frailty_groups.events, 0), np.append(hazards, 0)

    def _compute_log_frailty(self, x: Array) -> Array:
        """Return the posterior mean and standard deviation of each row's log frailty."""
        assert self.frailty_groups
        return np.array(
            self.frailty_groups.distribution.summarize_log_frailty(
                *self._compute_group_totals(x), x[-1]
            )[:2]
        )[:, self.group_codes]

    def _compute_log_moment(
        self, x: Array, power: Array | float, extra_hazard: Array | float
    ) -> Array:
        """Return log E[w^power exp(-w extra_hazard)], conditional on each row's group data."""
        if not self.frailty_groups:
            return np.zeros(len(self.group_codes)) - extra_hazard
        (events, hazard), frailty, codes = (
            self._compute_group_totals(x),
            self.frailty_groups.distribution,
            self.group_codes,
        )
        log_denominator = frailty.compute_log_moment(events, hazard, x[-1])[codes]
        if np.ndim(extra_hazard) == 0 and np.allclose(power, first := np.ravel(power)[0], 1e-12):
            return (
                frailty.compute_log_moment(events + first, hazard + extra_hazard, x[-1])[codes]
                - log_denominator
            )
        log_numerator = frailty.compute_log_moment(
            events[codes] + np.nan_to_num(power), hazard[codes] + np.nan_to_num(extra_hazard), x[-1]
        )
        return np.where(np.isnan(extra_hazard), np.nan, log_numerator - log_denominator)
