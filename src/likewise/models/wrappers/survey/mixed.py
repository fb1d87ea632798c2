"""A mixed model under a survey design, by design-weighted pairwise likelihood."""

from typing import Any

import numpy as np
import pandas as pd

from likewise.data.survey.structure import Survey
from likewise.errors import ModelError, NotApplicableError, check_flag
from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.combinators.design_weights import DesignWeightedLikelihood
from likewise.likelihoods.combinators.jackknife import JackknifedDesign
from likewise.likelihoods.combinators.pairs import WeightedPairs, build_weighted_pairs
from likewise.likelihoods.combinators.weighted_blocks import WeightedQuadrature
from likewise.likelihoods.latent_gaussian.marginal import GroupedLatentModel
from likewise.likelihoods.latent_gaussian.structure import LatentStructure
from likewise.models.formula.mixed.model import MixedModel
from likewise.models.wrappers.survey.model import SurveyModel
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation
from likewise.numerics.parallel import make_rng
from likewise.numerics.reference_distributions import LOG_2PI

#: All pairs are used up to about this many: in closed form, and by quadrature.
_MAX_NORMAL_PAIRS, _MAX_INTEGRATED_PAIRS = 1_000_000, 250_000


class MixedSurveyModel(SurveyModel):
    """Weights pairs of rows: a group-level weight cannot correct unequal sampling in the group."""

    base_model: MixedModel
    methods = ("pairwise",)

    def __init__(
        self,
        base_model: MixedModel,
        survey: Survey,
        rows: Array,
        residual_df: float | None = None,
        jackknife: bool = True,
    ) -> None:
        check_flag("jackknife", jackknife)
        self.jackknife = jackknife
        if base_model.reml:
            raise ModelError("reml=True does not apply under a design, which is fitted by pairs.")
        if base_model.structure.series:
            raise NotApplicableError("Under a design, use grouping terms in place of ar1().")
        super().__init__(base_model, survey, rows, residual_df)

    def likelihood(self, method: str = "auto", seed: int | None = 0) -> Likelihood:
        is_normal = self.base_model.marginal.rows.normal
        groupings = [term.factor.codes for term in self.base_model.structure.terms]
        budget = _MAX_NORMAL_PAIRS if is_normal else _MAX_INTEGRATED_PAIRS
        pairs = build_weighted_pairs(groupings, self.survey, self.rows, budget, make_rng(seed))
        inner = (_NormalPairs if is_normal else _IntegratedPairs)(self.base_model, pairs)
        # Pairwise likelihoods are on one scale only if they have the same pairs.
        low, high = np.sort(pairs.members, axis=0)
        inner.method, inner.component_fingerprint = "pairwise", (len(low), int(low @ high))
        design = self.survey, self.rows, self.residual_df
        if not self.jackknife:
            return DesignWeightedLikelihood(inner, *design)
        is_df_stated = self.requested_df is not None or self.survey.stated_df is not None
        return JackknifedDesign(inner, *design, estimate_df=not is_df_stated)

    def make_recipe(self) -> dict[str, Any]:
        recipe = super().make_recipe()
        return recipe | {"options": recipe["options"] | {"jackknife": self.jackknife}}


class _IntegratedPairs(WeightedQuadrature):
    """Quadrature that treats each pair as a separate two-row mixed model."""

    def __init__(self, model: MixedModel, pairs: WeightedPairs) -> None:
        rows = pairs.members.T.ravel()
        pair, terms = np.arange(len(rows)) // 2, []
        for full_term in model.structure.terms:
            terms.append(term := full_term.take(rows))
            term.codes, levels = pd.factorize(pair * full_term.count + term.codes)
            term.count = len(levels)
        marginal = GroupedLatentModel(model.fixed.take(rows), LatentStructure(terms))
        self.full_marginal, self.pairs, self.blocks = (
            model.marginal,
            pairs,
            marginal.get_unit_indices(),
        )
        weights = np.empty(self.blocks.max() + 1)
        weights[self.blocks] = pairs.weights[pair]
        super().__init__(marginal, weights)

    def get_starts(self) -> Array:
        return self.full_marginal.get_starts()

    def compute_scores(self, x: Array) -> Array:
        scores, (first, second) = super().compute_scores(x), self.blocks.reshape(-1, 2).T
        # Two rows of a group that have no effect in common are two blocks.
        return self.pairs.compute_row_influence(
            scores[first] + scores[second] * (first != second)[:, None]
        )

    def find_separation_direction(self, x: Array) -> Array | None:
        return self.full_marginal.find_separation_direction(x)

    def get_notes(self, x: Array) -> list[str]:
        return [*self.pairs.notes, *super().get_notes(x)]


class _NormalPairs(Likelihood):
    """Bivariate normal densities. The outer product of the scores approximates the curvature."""

    has_exact_curvature = False

    def __init__(self, model: MixedModel, pairs: WeightedPairs) -> None:
        self.model, self.pairs, self.parameters = model, pairs, model.parameters
        self.is_expensive = len(pairs.weights) > 20_000
        index, (first, second) = model.structure.index, pairs.members
        self.is_effect_shared = index[:, first] == index[:, second]

    def get_starts(self) -> Array:
        return self.model.marginal.get_starts()

    def evaluate(self, x: Array) -> Evaluation:
        with np.errstate(all="ignore"):
            value, scores = self._compute_pair_terms(x)
        if not np.isfinite(total := value @ self.pairs.weights):
            return Evaluation.make_infeasible(x)
        weighted = scores * self.pairs.weights
        return Evaluation(float(total), weighted.sum(axis=1), weighted @ scores.T)

    def compute_scores(self, x: Array) -> Array:
        return self.pairs.compute_row_influence(
            (self._compute_pair_terms(x)[1] * self.pairs.weights).T
        )

    def get_notes(self, x: Array) -> list[str]:
        return self.pairs.notes

    def _compute_pair_terms(self, x: Array) -> tuple[Array, Array]:
        """Return the log density of each pair, and its gradient of shape (p, pairs)."""
        fixed, structure, latent_model = (
            self.model.fixed,
            self.model.structure,
            self.model.marginal.rows,
        )
        members, fixed_coordinates = self.pairs.members, x[latent_model.fixed_effect_indices]
        loadings = structure.make_effects(x[latent_model.covariance_parameter_slice]).values
        noise = np.broadcast_to(
            np.exp(2 * fixed.compute_auxiliary_predictors(fixed_coordinates)["s"]),
            loadings.shape[1:],
        )
        residuals = (fixed.response.y - fixed.mean.values(fixed_coordinates))[members]
        variances = (noise + np.einsum("cr,cr->r", loadings, loadings))[members]
        loadings = loadings[:, members]
        covariances = np.einsum("cp,cp->p", loadings[:, 0] * self.is_effect_shared, loadings[:, 1])
        determinant = variances[0] * variances[1] - covariances * covariances
        mean_gradient = (variances[::-1] * residuals - covariances * residuals[::-1]) / determinant
        value = -0.5 * (np.log(determinant) + (mean_gradient * residuals).sum(axis=0)) - LOG_2PI
        # Twice the derivative in each variance, and the derivative in the covariance.
        variance_gradient, covariance_gradient = (
            mean_gradient**2 - variances[::-1] / determinant,
            mean_gradient.prod(0) + covariances / determinant,
        )

        scores = np.zeros((len(x), len(covariances)))
        for name, derivative in {
            "e": mean_gradient,
            "s": variance_gradient * noise[members],
        }.items():
            predictor = fixed.predictors[name]
            columns = [1.0] if predictor.matrix is None else predictor.matrix.T[:, members]
            for index, column in zip(
                latent_model.fixed_effect_indices[predictor.columns], columns, strict=True
            ):
                scores[index] = (derivative * column).sum(axis=0)
        for index, k, design in structure.loadings:
            derivative = (
                variance_gradient * loadings[k]
                + covariance_gradient * self.is_effect_shared[k] * loadings[k, ::-1]
            )
            scores[latent_model.covariance_parameter_slice.start + index] += (
                derivative * design[members]
            ).sum(axis=0)
        return value, scores
