"""Predictions for new rows, from any formula model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from likewise.data.formula.expressions import Expression
from likewise.data.formula.factors import format_level
from likewise.data.formula.records import list_columns
from likewise.data.tables import Sample, as_frame, select_complete_rows
from likewise.distributions.links import LINKS
from likewise.errors import DataError, ModelError, NotApplicableError, check_choice
from likewise.models.formula.base import LinearPredictorModel
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.models.formula.predictive import compute_prediction_limits
from likewise.models.formula.row_predictions import (
    LatentEffect,
    LinkScaleEstimate,
    RowPredictor,
    compute_row_critical_values,
)
from likewise.numerics.arrays import Array
from likewise.numerics.reference_distributions import compute_critical_value

if TYPE_CHECKING:
    from likewise.inference.fit import Fit

OPTIONS = ("interval", "level", "scale", "above", "quantile", "trials", "method")
_LARGE_GROUP_COUNT = 50


def predict(
    model: LinearPredictorModel,
    fit: Fit,
    data: Any,
    latent_options: Mapping[str, Any],
    interval: str | None = None,
    level: float = 0.95,
    scale: str = "response",
    above: Any = None,
    quantile: float | None = None,
    trials: int | str | None = None,
    method: str | None = None,
) -> pd.Series | pd.DataFrame:
    """Predict the rows of `data`, with NaN where a value is missing or a coefficient aliased."""
    fixed = model.fixed
    check_prediction_options(interval, level, scale, above, quantile)
    method = method or fit.prediction_method
    check_choice("method", method, ["auto", "wald"])
    if fixed.family.name == "ordinal" and (interval == "prediction" or above is not None):
        raise NotApplicableError("An ordinal prediction is the probability of each category.")
    input_table = fixed.table if data is None else as_frame(data)
    required_columns = fixed.columns
    requires_trials = fixed.family.name == "binomial" and (
        interval == "prediction" or above is not None
    )
    trial_expressions = _parse_trials(fixed, input_table, trials) if requires_trials else ()
    weight = fixed.options.get("precision_weights") if fixed.family.parameters else None
    required_columns += [
        *list_columns(trial_expressions),
        *([str(weight)] if weight in input_table else []),
    ]
    sample = select_complete_rows(input_table, required_columns)
    row_predictor = RowPredictor.build(fit, model, sample.table)
    if weight in input_table:
        row_predictor = _apply_precision_weights(
            row_predictor, Expression.from_column(str(weight)).evaluate_numeric(sample.table)
        )
    rows = input_table if len(sample.rows) == len(input_table) else input_table.iloc[sample.rows]
    effect = model.predict_latent_effect(fit, rows, **latent_options)
    row_predictor = replace(row_predictor, latent=LatentEffect(*effect))
    counts = (
        {"trials": np.sum([s.evaluate_numeric(sample.table) for s in trial_expressions], axis=0)}
        if requires_trials
        else {}
    )

    with_errors = interval is not None
    if quantile is not None:
        results = {"estimate": _predict_quantile(row_predictor, quantile, with_errors)}
    elif above is not None:
        results = {
            k: _predict_exceedance(row_predictor, y, counts, with_errors)
            for k, y in parse_thresholds(above).items()
        }
    else:
        results = _predict_response(row_predictor, scale, with_errors)
    frame = tabulate_predictions(
        row_predictor,
        results,
        level if interval else None,
        method if interval == "confidence" else "wald",
    )
    if interval == "prediction":
        frame[["estimate", "se"]] = frame[["estimate", "se"]].mul(counts.get("trials", 1), axis=0)
        limits = compute_prediction_limits(row_predictor, level, counts)
        frame["lower"], frame["upper"] = np.where(frame["lower"].isna(), np.nan, limits)
    return align_predictions(frame, row_predictor, sample, input_table)


def tabulate_predictions(
    row_predictor: RowPredictor,
    results: Mapping[str, LinkScaleEstimate],
    level: float | None,
    method: str = "wald",
) -> pd.DataFrame:
    """Return one column for each result, or estimate, se, lower and upper if `level` is set."""
    if level is None:
        return pd.DataFrame({name: result.to_response_scale() for name, result in results.items()})
    return _concatenate_columns(
        {
            name: _compute_intervals(row_predictor, result, level, method)
            for name, result in results.items()
        }
    )


def align_predictions(
    frame: pd.DataFrame, row_predictor: RowPredictor, sample: Sample, input_table: pd.DataFrame
) -> pd.Series | pd.DataFrame:
    """Reindex the predictions for the complete rows in `sample` to all rows of `input_table`."""
    frame = sample.align_to_input(frame, input_table)
    result = frame["estimate"] if list(frame) == ["estimate"] else frame
    result.attrs["notes"] = [note.replace("Dropped", "No prediction for") for note in sample.notes]
    if aliased_count := int((~row_predictor.is_estimable).sum()):
        note = (
            f"No prediction for {aliased_count:,} rows that need an aliased coefficient, "
            "as empty cells do."
        )
        result.attrs["notes"].append(note)
    return result


def parse_thresholds(above: Any) -> dict[str, float]:
    """Return the values of `above`, keyed by output column name."""
    values = np.ravel(above)
    if values.dtype.kind not in "iuf" or not len(values) or np.isnan(values).any():
        raise ModelError(f"above= must be a number, or a list of them, not {above!r}.")
    return {format_level(y) if np.ndim(above) else "estimate": y for y in values.tolist()}


def check_prediction_options(
    interval: Any, level: float, scale: str, above: Any, quantile: Any
) -> None:
    """Raise ModelError for invalid or mutually exclusive options of `predict`."""
    if interval is not None:
        check_choice("interval", interval, ["confidence", "prediction"])
    check_choice("scale", scale, ["response", "link"])
    compute_critical_value(level)
    if quantile is not None and not (
        isinstance(quantile, float | np.floating) and 0 < quantile < 1
    ):
        raise ModelError(f"quantile= must be a number between 0 and 1, not {quantile!r}.")
    if sum([interval == "prediction", scale == "link", above is not None, bool(quantile)]) > 1:
        raise ModelError("Choose one of interval='prediction', scale='link', above= and quantile=.")


def _predict_exceedance(
    row_predictor: RowPredictor, value: float, data: Mapping[str, Array], with_errors: bool
) -> LinkScaleEstimate:
    family = row_predictor.model.fixed.family
    if value < 0 and (family.kind.discrete or family.zeros):
        raise ModelError(f"above= must be 0 or more for family={family.name!r}; got {value:g}.")
    y = np.array(np.floor(value) if family.kind.discrete else value)
    return row_predictor.compute_expectation(
        lambda distribution: 1 - distribution.cdf(y), "logit", with_errors, data
    )


def _predict_quantile(
    row_predictor: RowPredictor, p: float, with_errors: bool
) -> LinkScaleEstimate:
    family = row_predictor.model.fixed.family
    if family.kind.discrete or family.zeros:
        raise NotApplicableError("quantile= is for a continuous response. Use above=.")
    link = {"weibull": "log", "gamma": "log", "beta": "logit"}.get(family.name, "identity")
    if not np.any(row_predictor.latent.sd):
        return row_predictor.compute_expectation(
            lambda distribution: distribution.quantile(np.array(p)), link, with_errors
        )

    def compute_probability(t: Array, with_errors: bool) -> LinkScaleEstimate:
        y = LINKS[link].inverse(t)[0]
        return row_predictor.compute_expectation(
            lambda distribution: distribution.cdf(y), "logit", with_errors
        )

    # The quantile of a mixture is bracketed by those of its components.
    shifted = (row_predictor.values["e"] + sign * 6 * row_predictor.latent.sd for sign in (-1, 1))
    bounds = [
        row_predictor.build_distribution(row_predictor.values | {"e": eta}, {}).quantile(
            np.array(p)
        )
        for eta in shifted
    ]
    low, high = np.sort(LINKS[link](np.array(bounds)), axis=0)
    return invert_probability(compute_probability, p, low, high, link, with_errors)


def invert_probability(
    compute_probability: Callable[[Array, bool], LinkScaleEstimate],
    p: float,
    low: Array,
    high: Array,
    link: str,
    with_errors: bool,
) -> LinkScaleEstimate:
    """Solve `compute_probability(t) = p` by bisection, for an increasing function.

    `low` and `high` bracket the root on the scale of `link`.
    """
    step = 1e-6 * (high - low + 1e-3 * np.abs(high))
    for _ in range(36):
        is_below = compute_probability(midpoint := (low + high) / 2, False).to_response_scale() < p
        low, high = np.where(is_below, midpoint, low), np.where(is_below, high, midpoint)
    result = compute_probability(midpoint, with_errors)
    midpoint = np.where(np.isnan(result.value), np.nan, midpoint)
    if result.gradient is None:
        return LinkScaleEstimate(midpoint, link)
    derivative = (
        compute_probability(midpoint + step, False).value
        - compute_probability(midpoint - step, False).value
    ) / (2 * step)
    return LinkScaleEstimate(
        midpoint,
        link,
        -result.gradient / derivative[:, None],
        result.latent_variance / derivative**2,
    )


def _predict_response(
    row_predictor: RowPredictor, scale: str, with_errors: bool
) -> dict[str, LinkScaleEstimate]:
    fixed = row_predictor.model.fixed
    if scale == "link":
        return {"estimate": row_predictor.predict_linear(with_errors)}
    if fixed.family.name != "ordinal":
        return {"estimate": row_predictor.mean(with_errors)}

    def compute_probability(code: Array) -> LinkScaleEstimate:
        return row_predictor.compute_expectation(
            lambda distribution: distribution.cdf(code) - distribution.compute_left_cdf(code),
            "logit",
            with_errors,
        )

    return {
        format_level(name): compute_probability(np.array(k))
        for k, name in enumerate(fixed.response.levels)
    }


def _compute_intervals(
    row_predictor: RowPredictor, result: LinkScaleEstimate, level: float, method: str
) -> pd.DataFrame:
    if method == "auto" and _has_few_groups(row_predictor.fit):
        centre, se, df = result.compute_pivot(row_predictor.fit, row_predictor.model)
        return result.tabulate_wald_intervals(se, compute_row_critical_values(level, df), centre)
    se, df = result.compute_standard_errors(row_predictor.fit, row_predictor.model)
    return result.tabulate_wald_intervals(se, compute_row_critical_values(level, df))


def _has_few_groups(fit: Fit) -> bool:
    """Return whether the groups' df are few enough that a t interval justifies a refit."""
    sample = fit.model.describe_sample()
    group_count = sample.group_count if sample else None
    return min(group_count or np.inf, fit.residual_df) < _LARGE_GROUP_COUNT


def _concatenate_columns(frames: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    if len(frames) == 1:
        return next(iter(frames.values()))
    return pd.concat([frame.add_prefix(f"{name}:") for name, frame in frames.items()], axis=1)


def _apply_precision_weights(row_predictor: RowPredictor, weights: Array) -> RowPredictor:
    if weights.min() <= 0:
        raise DataError(f"precision_weights of new rows must be positive; got {weights.min():g}.")
    power, dispersion = (
        row_predictor.model.fixed.family.parameters[0].precision,
        row_predictor.predictors["s"],
    )
    weighted = replace(dispersion, offset=dispersion.offset + power * np.log(weights))
    return replace(row_predictor, predictors={**row_predictor.predictors, "s": weighted})


def _parse_trials(
    fixed: FixedEffectsModel, table: pd.DataFrame, trials: Any
) -> tuple[Expression, ...]:
    """Return expressions whose sum is the number of trials in each row."""
    outcome, weight = fixed.formula.response, fixed.options.get("precision_weights")
    assert outcome is not None
    if isinstance(trials := weight if trials is None else trials, str):
        return (Expression.from_column(trials),)
    if trials is None and outcome.kind == "cbind":
        if not set(list_columns(outcome.parts)) <= set(table):
            raise DataError("Give the number of trials in the new rows: trials=10, or a column.")
        return outcome.parts
    if trials is not None and (not isinstance(trials, int | np.integer) or trials < 1):
        raise ModelError(
            f"trials= must be a column or a whole number of 1 or more, not {trials!r}."
        )
    return (Expression.parse(str(trials or 1)),)
