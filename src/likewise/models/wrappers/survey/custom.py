"""A NumPyro or JAX model under a survey design."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from likewise.errors import NotApplicableError
from likewise.inference.model import Model
from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.combinators.design_weights import DesignWeightedLikelihood
from likewise.likelihoods.combinators.weighted_blocks import WeightedQuadrature
from likewise.models.custom.likelihood import ExactLikelihood, LikelihoodSurface, NumPyroLatentModel
from likewise.models.custom.model import NumPyroModel
from likewise.models.wrappers.survey.model import SurveyModel
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, Objective, vectorize_indexed_objective

if TYPE_CHECKING:
    from likewise.inference.fit import Fit


class CustomSurveyModel(SurveyModel):
    """Rows that share a latent variable are one block, which has their common weight."""

    base_model: NumPyroModel

    @property
    def methods(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("quadrature",) if self._surface.structure.parts else ("exact",)

    def fit(self, method: str | None = None, **options: Any) -> Fit:
        start: Mapping[str, Any] = self._merge_fit_defaults("start", options.pop("start", None))
        base_model = self.base_model.rescale_from_pilot(
            start, self._merge_fit_defaults("fixed", options.get("fixed"))
        )
        model = CustomSurveyModel(base_model, self.survey, self.rows, self.requested_df)
        model.fit_defaults = {**self.fit_defaults, "start": None}
        return Model.fit(model, method, **options)

    def likelihood(self, method: str = "auto", seed: int | None = 0) -> Likelihood:
        surface, units = self._surface, self._row_blocks
        weights = self._map_rows_to_blocks(self.weights)
        if not np.allclose(weights[units], self.weights):
            raise NotApplicableError(
                "Rows that share a latent variable have different weights, so their joint "
                "likelihood has none. Write the groups in a formula, which is fitted by pairs."
            )
        if self.survey.stages and (
            np.ptp(
                self._map_rows_to_blocks(psu := self.survey.stages[0].units[self.rows])[units] - psu
            )
        ):
            raise NotApplicableError("Rows that share a latent variable must lie in one PSU.")
        if surface.structure.parts:
            inner: Likelihood = _RowScoreQuadrature(_WeightedMarginal(surface, weights), weights)
            return DesignWeightedLikelihood(inner, self.survey, self.rows, self.residual_df)
        inner = _WeightedExact(surface, weights)
        return DesignWeightedLikelihood(
            inner, self.survey, self.rows, self.residual_df, self._make_replicate_objective
        )

    def _make_replicate_objective(self, weights: Array, curvature: Array) -> Objective:
        return vectorize_indexed_objective(
            lambda x, k: _WeightedExact(
                self._surface, self._map_rows_to_blocks(weights[k])
            ).evaluate(x)
        )

    @cached_property
    def _surface(self) -> LikelihoodSurface:
        return self.base_model.make_surface(self.base_model.start)

    @cached_property
    def _row_blocks(self) -> Array:
        units = self._surface.get_row_units()
        if units is None or not units.any():
            raise NotApplicableError(
                "A design weights each row's own term of the log-likelihood, and this function "
                "has none. Return one term for each row, in place of their sum."
            )
        return units

    def _map_rows_to_blocks(self, values: Array) -> Array:
        """Return the row value of each block, or the mean for a block with no rows."""
        result = np.full(self._surface.structure.plan.block_count, values.mean())
        result[self._row_blocks] = values
        return result


class _WeightedExact(ExactLikelihood):
    def __init__(self, surface: LikelihoodSurface, weights: Array) -> None:
        super().__init__(surface)
        self.weights = weights

    def evaluate(self, x: Array) -> Evaluation:
        return _evaluate_closed_form_blocks(self.surface, x, self.weights)

    def compute_scores(self, x: Array) -> Array:
        return _split_scores_by_row(
            super().compute_scores(x) * self.weights[:, None], self.surface.get_row_units()
        )


class _WeightedMarginal(NumPyroLatentModel):
    def __init__(self, surface: LikelihoodSurface, weights: Array) -> None:
        super().__init__(surface)
        self.weights = weights

    def evaluate_exact_terms(self, x: Array) -> Evaluation:
        if not len(self.surface.structure.closed_form_blocks):
            return super().evaluate_exact_terms(x)
        return _evaluate_closed_form_blocks(self.surface, x, self.weights)


class _RowScoreQuadrature(WeightedQuadrature):
    def compute_scores(self, x: Array) -> Array:
        return _split_scores_by_row(super().compute_scores(x), self.model.get_unit_indices())


def _evaluate_closed_form_blocks(
    surface: LikelihoodSurface, x: Array, weights: Array
) -> Evaluation:
    """Evaluate the blocks with no continuous latents, whose entries come last in `weights`."""
    structure = surface.structure
    block_weights = weights[len(weights) - len(structure.closed_form_blocks) :]
    return surface.evaluate(
        x, np.bincount(structure.closed_form_blocks, block_weights, structure.plan.block_count)
    )


def _split_scores_by_row(scores: Array, units: Any) -> Array:
    """Divide the score of each block equally among its rows."""
    return scores[units] / np.bincount(units)[units, None]
