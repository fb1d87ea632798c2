"""The base class of models that replace the likelihood of another model."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from likewise.inference.model import Model

if TYPE_CHECKING:
    from likewise.inference.fit import Fit


class ModelWrapper(Model):
    """A model with the data and predictions of `base_model`, and another likelihood."""

    def __init__(self, base_model: Model) -> None:
        self.base_model = base_model
        self.description, self.summary_metadata, self.notes = (
            base_model.description,
            base_model.summary_metadata,
            base_model.notes,
        )
        self.observations, self.nobs, self.table = (
            base_model.observations,
            base_model.nobs,
            base_model.table,
        )
        self.parameters, self.terms, self.derived = (
            base_model.parameters,
            base_model.terms,
            base_model.derived,
        )
        self.aliased, self.boundary_at_infinity_names = (
            base_model.aliased,
            base_model.boundary_at_infinity_names,
        )
        self.function = base_model.function

    @property
    def prediction_model(self) -> Model:
        return self.base_model

    def flatten_values(self, values: Mapping[str, Any]) -> dict[str, float]:
        return self.base_model.flatten_values(values)

    def predict(self, fit: Fit, data: Any, **options: Any) -> pd.Series | pd.DataFrame:
        return self.prediction_model.predict(fit, data, **options)

    def predict_for_residual_plot(self, fit: Fit) -> pd.Series | pd.DataFrame:
        return self.prediction_model.predict_for_residual_plot(fit)

    def compute_marginal_means(self, fit: Fit, factors: Sequence[str], **options: Any) -> Any:
        return self.prediction_model.compute_marginal_means(fit, factors, **options)
