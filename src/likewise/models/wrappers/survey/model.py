"""The base class of models under a survey design."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import pandas as pd

from likewise.data.survey.structure import Survey
from likewise.errors import DataError, NotApplicableError, check_positive
from likewise.inference.description import ModelDescription
from likewise.inference.model import Model
from likewise.likelihoods.combinators.design_weights import normalize_weights
from likewise.models.wrappers.survey.wrapper import ModelWrapper
from likewise.numerics.arrays import Array
from likewise.numerics.parameters import Coefficients

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from likewise.inference.fit import Fit


class SurveyModel(ModelWrapper):
    """`base_model` weighted by `survey`, in which its rows have the indices `rows`."""

    def __init__(
        self, base_model: Model, survey: Survey, rows: Array, residual_df: float | None = None
    ) -> None:
        super().__init__(base_model)
        self.survey, self.rows, self.requested_df = survey, rows, residual_df
        self.weights = normalize_weights(survey, rows)
        self.observations = replace(base_model.observations, rows=rows, weights=self.weights)
        self.summary_metadata = {**base_model.summary_metadata, **survey.get_summary_metadata(rows)}
        # Of a formula's parameters, only the coefficients use up degrees of freedom.
        blocks = [b for b in self.parameters.blocks if self.function or isinstance(b, Coefficients)]
        coefficient_count = sum(len(block.names) for block in blocks)
        self.residual_df, notes = compute_design_df(survey, rows, coefficient_count, residual_df)
        self.notes = [*base_model.notes, *notes]

    def simulate(self, x: Array, n: int, rng: np.random.Generator) -> Array:
        return self.base_model.simulate(x, n, rng)

    def build_response_table(self, responses: Array) -> pd.DataFrame:
        return self.base_model.build_response_table(responses)

    def with_response(self, response: Array) -> NoReturn:
        raise NotApplicableError(
            "Data simulated from the model would ignore the survey design. For bootstrap errors, "
            "give the design replicates='bootstrap'."
        )

    def compute_cdf_bounds(self, x: Array) -> tuple[Array, Array]:
        return self.base_model.compute_cdf_bounds(x)

    def predict_latent(self, fit: Fit) -> pd.DataFrame:
        return self.prediction_model.predict_latent(fit)

    def get_plot_functions(self) -> Mapping[str, Callable[[Fit], Figure]]:
        return self.prediction_model.get_plot_functions()

    def compute_check_tables(self, fit: Fit, seed: int | None) -> dict[str, pd.DataFrame]:
        return self.prediction_model.compute_check_tables(fit, seed)

    def find_nesting_constraints(self, other: ModelDescription) -> Mapping[str, float] | None:
        return (
            self.base_model.find_nesting_constraints(other.base_model)
            if isinstance(other, SurveyModel)
            else None
        )

    def make_recipe(self) -> dict[str, Any]:
        design = {"survey": self.survey.to_recipe(), "rows": self.rows}
        options = {"residual_df": self.requested_df}
        return {
            "kind": "survey",
            "plain": self.base_model.make_recipe(),
            "options": options,
            **design,
        }


def compute_design_df(
    survey: Survey, rows: Array, coefficient_count: int, requested_df: float | None
) -> tuple[float, list[str]]:
    """Return the degrees of freedom of t and F tests, and any notes.

    Unless `requested_df` is given, they are those of the design, plus 1, minus `coefficient_count`.
    """
    if requested_df is not None:
        check_positive("residual_df", requested_df)
        return float(requested_df), []
    if (design_df := survey.df(rows)) <= 0:
        raise DataError(
            "No stratum has two PSUs among the rows used, so they give no estimate of variance. "
            "Widen the domain, or state the degrees of freedom with Design(df=)."
        )
    if design_df >= coefficient_count:
        return float(design_df + 1 - max(coefficient_count, 1)), []
    note = (
        f"The design has {design_df:g} degrees of freedom for {coefficient_count} coefficients, "
        "so tests and intervals use only 1. If the covariates vary within PSUs, "
        f"residual_df={design_df:g} is usual."
    )
    return 1.0, [note]
