"""The estimating equations of a model that has a likelihood: its scores."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from likewise.errors import DataError, NotApplicableError
from likewise.inference.estimation.maximum import maximize_from_starts
from likewise.inference.estimation.restriction import Restriction
from likewise.inference.model import Model
from likewise.likelihoods.empirical.equations import Equations, FiniteDifferenceEquations, Moments
from likewise.likelihoods.empirical.roots import estimate_by_moments
from likewise.likelihoods.independent.likelihood import RowLikelihood
from likewise.likelihoods.independent.separation import find_separating_direction
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.models.formula.model import Regression
from likewise.models.wrappers.model_types import is_custom_model
from likewise.numerics.arrays import Array
from likewise.numerics.parameters import Parameters


@dataclass
class MeanEquations:
    """Each design column times the derivative of the log density in the linear predictor.

    The dispersion of a Gaussian or gamma response only scales these, so it is not a parameter.
    """

    fixed: FixedEffectsModel

    def __post_init__(self) -> None:
        self.parameters = Parameters(self.fixed.blocks[:1])
        self.is_linear = self.fixed.family.normal

    @cached_property
    def _columns(self) -> Array:
        assert self.fixed.mean.matrix is not None
        return np.ascontiguousarray(self.fixed.mean.matrix.T)

    @cached_property
    def _derivatives_at_zero(self) -> tuple[Array, Array]:
        return self._compute_derivatives(np.zeros(self.parameters.size))

    def _compute_derivatives(self, x: Array) -> tuple[Array, Array]:
        partials = self.fixed.make_distribution(np.append(x, self.fixed.start[len(x) :]))
        return partials["e"], self._columns * partials["ee"]

    def evaluate(self, x: Array) -> Moments:
        columns = self._columns
        row_scores, score_derivatives = (
            self._derivatives_at_zero if self.is_linear else self._compute_derivatives(x)
        )
        if self.is_linear:
            change = np.dot(x, score_derivatives)
            row_scores = np.add(change, row_scores, out=change)
        return Moments(
            columns * row_scores,
            lambda weights: np.dot(columns * weights, score_derivatives.T),
            lambda multipliers: score_derivatives * np.dot(multipliers, columns),
        )


def build_score_equations(model: Model) -> Equations:
    """Return the scores of `model` as estimating equations."""
    if isinstance(model, Regression):
        fixed = model.fixed.with_weights(None)
        if cause := fixed.describe_exact_fit():
            raise DataError(f"{cause}, so it has no empirical likelihood.")
        if find_separating_direction(fixed) is not None:
            raise DataError(
                "Some outcomes are fitted perfectly (separation), so the estimating equations "
                "have no solution. Merge levels, or drop the term."
            )
        has_scale_only = fixed.family.name in ("gaussian", "gamma") and len(fixed.designs) == 1
        if has_scale_only or len(fixed.predictors) == 1:
            return MeanEquations(fixed)
        return FiniteDifferenceEquations(
            RowLikelihood(fixed, model.parameters).compute_scores, model.parameters
        )
    if (
        not is_custom_model(model)
        or (likelihood := model.likelihood()).get_unit_indices() is not None
    ):
        raise NotApplicableError(
            "Empirical likelihood needs independent rows, each with its own estimating equations. "
            "For clustered rows, drop the latent term and pass lw.Design(data, psu=...)."
        )
    return FiniteDifferenceEquations(likelihood.compute_scores, model.parameters)


def find_initial_solution(
    model: Model, equations: Equations, weights: Array, start: Array | None
) -> Array:
    """Return the root of the weighted equations, or their GMM estimate, searching from `start`."""
    if isinstance(equations, MeanEquations) and equations.is_linear:
        values, compute_total_jacobian, _ = equations.evaluate(np.zeros(equations.parameters.size))
        return np.linalg.solve(compute_total_jacobian(weights), -values @ weights)
    if isinstance(model, Regression):
        likelihood = RowLikelihood(model.fixed.with_weights(weights), model.parameters)
        bounds = Restriction(model.parameters.lower, model.parameters.upper)
        starts, size = likelihood.get_starts().copy(), equations.parameters.size
        if start is not None:
            starts[0, :size] = start
        return maximize_from_starts(likelihood, bounds, starts).x[:size]
    start = model.start if start is None else start  # type: ignore[attr-defined]
    return estimate_by_moments(equations, weights, start)
