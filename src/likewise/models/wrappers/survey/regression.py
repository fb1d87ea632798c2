"""Regressions, and Cox's model (Binder 1992), under a survey design."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from likewise.inference.model import Model
from likewise.likelihoods.combinators.design_weights import DesignWeightedLikelihood
from likewise.models.formula.model import Regression
from likewise.models.wrappers.survey.model import SurveyModel
from likewise.numerics.arrays import Array, split_rows
from likewise.numerics.optimize import Evaluation, Objective, vectorize_indexed_objective
from likewise.numerics.parallel import map_chunks

if TYPE_CHECKING:
    from likewise.inference.fit import Fit

#: The number of replicates times rows in one chunk.
_CHUNK_CELLS = 32_768


class RowWeightedModel(SurveyModel):
    """The wrapper for a model that has `weighted(weights)` and one score for each row."""

    base_model: Any

    @cached_property
    def prediction_model(self) -> Model:
        return self.base_model.weighted(self.weights)

    def likelihood(self, method: str = "auto", seed: int | None = 0) -> DesignWeightedLikelihood:
        inner = self.prediction_model.likelihood()
        return DesignWeightedLikelihood(
            inner, self.survey, self.rows, self.residual_df, self._make_replicate_objective
        )

    def compute_cdf_bounds(self, x: Array) -> tuple[Array, Array]:
        return self.prediction_model.compute_cdf_bounds(x)

    def _make_replicate_objective(self, weights: Array, curvature: Array) -> Objective:
        return vectorize_indexed_objective(
            lambda x, k: self.base_model.weighted(weights[k]).likelihood().evaluate(x)
        )


class SurveyRegression(RowWeightedModel):
    """A regression, whose replicates can all be fitted at once."""

    base_model: Regression

    def fit(self, method: str | None = None, **options: Any) -> Fit:
        self.base_model.check_residual_variance(
            self._merge_fit_defaults("fixed", options.get("fixed"))
        )
        return super().fit(method, **options)

    def _make_replicate_objective(self, weights: Array, curvature: Array) -> Objective:
        """Return the batched objective of all replicates, evaluated in chunks of rows.

        All replicates share the approximate `curvature`.
        """
        chunks = split_rows(weights.shape[1], max(_CHUNK_CELLS // len(weights), 64))
        chunk_models = [(rows, self.base_model.fixed.take(rows)) for rows in chunks]

        def objective(points: Array, indices: Array) -> Evaluation:
            selection = slice(None) if len(indices) == len(weights) else indices

            def sum_chunk(chunk: Any) -> Array:
                rows, fixed = chunk
                chunk_weights, partials = weights[selection, rows], fixed.make_distribution(points)
                gradients = [
                    p.apply_vjp(chunk_weights * partials[name])
                    for name, p in fixed.predictors.items()
                ]
                return np.column_stack([np.vecdot(chunk_weights, partials[""]), *gradients])

            total = np.sum(map_chunks(sum_chunk, chunk_models), axis=0)
            return Evaluation(total[:, 0], total[:, 1:], np.tile(curvature, (len(indices), 1, 1)))

        return objective
