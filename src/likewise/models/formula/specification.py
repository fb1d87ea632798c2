"""Parsing and validation of a formula, its data and its options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from likewise.data.formula.expressions import Expression
from likewise.data.formula.parser import parse_formula, parse_terms
from likewise.data.formula.records import Formula
from likewise.data.tables import Sample, as_frame, select_complete_rows
from likewise.distributions.families.family import Family
from likewise.errors import DataError, ModelError, check_flag, check_options
from likewise.numerics.arrays import Array

WEIGHT_OPTIONS = ("frequency_weights", "precision_weights")
OPTIONS = (
    "family",
    "link",
    "parameterisation",
    "dispersion",
    "zero_inflation",
    "hurdle",
    "keep_zero_trials",
    *WEIGHT_OPTIONS,
)


@dataclass(frozen=True)
class Specification:
    """The validated formula, family and options of a model, and the rows that it uses."""

    formula: Formula
    family: Family
    sample: Sample
    #: The formulas of the other predictors: "s" for the dispersion and "z" for the zeros.
    auxiliary_formulas: Mapping[str, Formula]
    frequencies: Array | None
    precisions: Array | None
    #: The options as plain data, with weights as the names of columns of the sample.
    options: Mapping[str, Any]


def parse_specification(
    formula: str | Formula, data: Any, options: Mapping[str, Any], columns: Sequence[str] = ()
) -> Specification:
    """Parse and validate the arguments of a formula model.

    `columns` names additional columns that must be non-missing for a row to be used.
    """
    check_options(options, OPTIONS)
    options = {k: v for k, v in options.items() if v is not None and v is not False}
    table = as_frame(data)
    formula = parse_formula(formula, list(table)) if isinstance(formula, str) else formula
    if formula.response is None:
        raise ModelError(f"The formula {formula.text!r} needs a response before the '~'.")
    if "hurdle" in options and "zero_inflation" in options:
        raise ModelError(
            "Give the formula for the zeros as hurdle= or as zero_inflation=, not both."
        )
    auxiliary_formulas = parse_auxiliary_formulas(options, list(table))
    zeros: Literal["inflated", "hurdle"] = "hurdle" if "hurdle" in options else "inflated"
    family = Family.from_name(
        options.get("family", "gaussian"),
        options.get("link"),
        options.get("parameterisation"),
        zeros if "z" in auxiliary_formulas else None,
        "s" in auxiliary_formulas,
    )
    if formula.strata and family.name != "cox":
        raise ModelError("strata(...) gives each stratum a baseline hazard, so needs family='cox'.")
    required_columns = [
        *formula.columns,
        *(name for auxiliary in auxiliary_formulas.values() for name in auxiliary.columns),
    ]
    trial_counts = get_trial_counts(formula, options)
    sample, weights = select_weighted_sample(
        table, [*required_columns, *columns], options, trial_counts
    )
    frequencies, precisions = (weights.get(name) for name in WEIGHT_OPTIONS)
    takes_precisions = family.name == "binomial" or any(p.precision for p in family.parameters)
    if precisions is not None and not takes_precisions:
        raise ModelError(
            f"precision_weights do not apply to the {family.name} family. For repeated rows use "
            "frequency_weights, and for exposure offset(log(exposure))."
        )
    return Specification(
        formula, family, sample, auxiliary_formulas, frequencies, precisions, options
    )


def get_trial_counts(formula: Formula, options: Mapping[str, Any]) -> Sequence[Expression]:
    """Return the successes and failures of a binomial response whose empty rows are dropped."""
    keep_zero_trials = options.get("keep_zero_trials") or False
    check_flag("keep_zero_trials", keep_zero_trials)
    response = formula.response
    if (
        keep_zero_trials
        or options.get("family") != "binomial"
        or response is None
        or response.kind != "cbind"
    ):
        return ()
    return response.parts


def select_weighted_sample(
    table: pd.DataFrame,
    columns: Sequence[str],
    options: dict[str, Any],
    trial_counts: Sequence[Expression] = (),
) -> tuple[Sample, dict[str, Array]]:
    """Return the complete rows with positive weight, and the weights that `options` names.

    Rows in which all `trial_counts` are zero are dropped too. Weights supplied as an array become a
    column, and `options` is modified to name it.
    """
    supplied_names = [name for name in WEIGHT_OPTIONS if options.get(name) is not None]
    for name in supplied_names:
        if not isinstance(values := options[name], str):
            if np.shape(values) != (len(table),):
                raise DataError(f"{name} must name a column, or give one number for each row.")
            options[name] = f"({name})"
            table = table.assign(**{options[name]: np.asarray(values)})
    sample = select_complete_rows(table, [*columns, *(options[name] for name in supplied_names)])
    weights = {name: Expression.from_column(options[name]) for name in supplied_names}
    for name, weight in weights.items():
        values = weight.evaluate_numeric(sample.table)
        if values.min() < 0:
            raise DataError(
                f"{name} cannot be negative, but {weight.label!r} has {values.min():g}."
            )
        sample = sample.drop_rows(values == 0, "zero weight")
    if trial_counts:
        is_zero = [count.evaluate_numeric(sample.table) == 0 for count in trial_counts]
        sample = sample.drop_rows(np.all(is_zero, axis=0), "no trials")
    return sample, {name: weight.evaluate_numeric(sample.table) for name, weight in weights.items()}


def parse_auxiliary_formulas(
    options: Mapping[str, Any], columns: Sequence[str] = ()
) -> dict[str, Formula]:
    """Return the dispersion and zero formulas in `options`, keyed by predictor name."""
    predictor_names = {"dispersion": "s", "zero_inflation": "z", "hurdle": "z"}
    supplied_names = [name for name in predictor_names if options.get(name) not in (None, False)]
    texts = {name: "~ 1" if options[name] is True else options[name] for name in supplied_names}
    return {predictor_names[name]: parse_terms(name, text, columns) for name, text in texts.items()}
