"""The canonical parameter for r* when rows are independent.

Each form is a weighted sum of every row's log density at a few response values: a finite difference
at the observed value, or an expectation over the support.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from likewise.distributions.families.base import Arrays, Distribution, unwrap_distribution
from likewise.distributions.families.continuous import Beta, Gamma, Gaussian, StudentT
from likewise.distributions.families.family import Density
from likewise.distributions.families.weibull import Weibull
from likewise.inference.higher_order.canonical import (
    EXPECTED_SCORES_FORM,
    SKOVGAARD_EXACT_FORM,
    TANGENT_EXPONENTIAL_FORM,
    CanonicalParameter,
    Phi,
)
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.numerics import normal_scores
from likewise.numerics.arrays import Array

_MAX_CELLS = 5_000_000
_NODE_COUNT = 16


def build_row_canonical(
    fixed: FixedEffectsModel, x: Array, responses: Array | None, mean: bool
) -> CanonicalParameter | None:
    """Return the canonical parameter at `x`.

    Return None for censored or partly discrete responses, and for counts with too large a support.
    """
    family = fixed.family
    if fixed.response.event is not None or (family.zeros and not family.kind.discrete):
        return None
    if responses is not None:
        fixed = fixed.expand_frequencies().with_response(responses)
    rows = _RowDistributions(fixed, x)
    if family.name in ("binomial", "poisson") and not family.zeros:
        return _WeightedSumCanonical(
            fixed, SKOVGAARD_EXACT_FORM if mean else EXPECTED_SCORES_FORM, *rows.build_linear_rule()
        )
    if family.kind.discrete:
        count = int(rows.build_distribution().quantile(np.array(1 - 1e-10)).max()) + 1
        if count * rows.y.size > _MAX_CELLS:
            return None
        return _WeightedSumCanonical(fixed, SKOVGAARD_EXACT_FORM, *rows.build_support_rule(count))
    if mean:
        return _WeightedSumCanonical(fixed, SKOVGAARD_EXACT_FORM, *rows.build_quantile_rule())
    return _WeightedSumCanonical(fixed, TANGENT_EXPONENTIAL_FORM, *rows.build_pivot_rule())


class _WeightedSumCanonical(CanonicalParameter):
    def __init__(self, fixed: FixedEffectsModel, form: str, nodes: Array, weights: Arrays) -> None:
        """`nodes`, and the `weights` for each predictor, are (nodes, estimates, rows)."""
        self.fixed, self.form, self.weights = fixed, form, weights
        self.density = Density(fixed.family, replace(fixed.response, y=nodes), fixed.frequencies)

    def compute_phi(self, points: Array) -> Phi:
        fixed, size = self.fixed, points.shape[1]
        partials = self.density.at(
            fixed.mean.values(points), fixed.compute_auxiliary_predictors(points)
        )
        value, jacobian = np.empty(points.shape), np.empty((*points.shape, size))
        for a, first in fixed.predictors.items():
            weights = self.weights[a]
            sums = {
                key: np.sum(weights * partials[key], axis=0, where=weights != 0)
                for key in ("", *fixed.predictors)
            }
            value[:, first.columns] = first.apply_vjp(sums[""])
            for b, second in fixed.predictors.items():
                jacobian[:, first.columns, second.columns] = second.apply_vjp(
                    first.compute_row_gradients(sums[b]).mT
                )
        return Phi(value, jacobian)


class _RowDistributions:
    """The fitted distributions of the rows, from which (nodes, weights) rules are built."""

    def __init__(self, fixed: FixedEffectsModel, x: Array) -> None:
        self.fixed, self.values = (
            fixed,
            {"e": fixed.mean.values(x), **fixed.compute_auxiliary_predictors(x)},
        )
        self.y = np.broadcast_to(fixed.response.y, (len(x), fixed.response.y.shape[-1]))

    def build_distribution(
        self, predictor_name: str = "e", shift: float = 0.0, data: Arrays | None = None
    ) -> Distribution:
        auxiliary = {**self.values, predictor_name: self.values[predictor_name] + shift}
        return self.fixed.family.at(auxiliary.pop("e"), auxiliary, data or self.fixed.density.data)

    def get_step_size(self, predictor_name: str) -> float:
        """Return a finite-difference step for a predictor, which may have the response's units."""
        return 1e-5 * (
            self.fixed.designs[predictor_name].unit if predictor_name in self.fixed.designs else 1
        )

    def build_pivot_rule(self) -> tuple[Array, Arrays]:
        """Return the rule in which each response varies so that its CDF value is constant."""
        y, distribution = self.y, self.build_distribution()
        scale = distribution.quantile(np.array(0.75)) - distribution.quantile(np.array(0.25))
        if not issubclass(self.fixed.family.kind, Gaussian):
            scale = np.minimum(scale, np.minimum(y, 1 - y) if self.fixed.family.kind is Beta else y)
        nodes = np.stack([y + 1e-4 * scale, y - 1e-4 * scale])
        pivot_difference, weights = (
            _compute_pivot(distribution, nodes[0]) - _compute_pivot(distribution, nodes[1]),
            {},
        )
        for predictor_name in self.values:
            step = self.get_step_size(predictor_name)
            pivot_change = _compute_pivot(
                self.build_distribution(predictor_name, -step), y
            ) - _compute_pivot(self.build_distribution(predictor_name, step), y)
            weights[predictor_name] = np.multiply.outer(
                [1, -1], pivot_change / (2 * step * pivot_difference)
            )
        return nodes, weights

    def build_linear_rule(self) -> tuple[Array, Arrays]:
        """Return the rule for a log density linear in the count, from the mean's derivative."""
        step, trials = self.get_step_size("e"), self.fixed.response.trials
        derivative = (
            self.build_distribution("e", step).mean() - self.build_distribution("e", -step).mean()
        ) / (2 * step)
        derivative = np.broadcast_to(derivative * (1 if trials is None else trials), self.y.shape)
        return self._broadcast_to_rows([1.0, 0.0]), {"e": np.multiply.outer([1, -1], derivative)}

    def build_support_rule(self, count: int) -> tuple[Array, Arrays]:
        return self._build_expectation_rule(
            self._broadcast_to_rows(np.arange(count, dtype=float)), None
        )

    def build_quantile_rule(self) -> tuple[Array, Arrays]:
        z, weights = np.polynomial.hermite_e.hermegauss(_NODE_COUNT)
        nodes = self.build_distribution().quantile(self._broadcast_to_rows(ndtr(z)))
        return self._build_expectation_rule(nodes, weights[:, None, None] / weights.sum())

    def _build_expectation_rule(
        self, nodes: Array, probabilities: Array | None
    ) -> tuple[Array, Arrays]:
        density = Density(self.fixed.family, replace(self.fixed.response, y=nodes))
        distribution = self.build_distribution(data=density.data)
        probabilities = (
            np.exp(distribution[""] + density.constants) if probabilities is None else probabilities
        )
        return nodes, {
            a: np.where(probabilities > 0, probabilities * distribution[a], 0) for a in self.values
        }

    def _broadcast_to_rows(self, values: Array | list[float]) -> Array:
        return np.multiply.outer(values, np.ones((1, self.y.shape[1])))


def _compute_pivot(distribution: Distribution, y: Array) -> Array:
    """Return an increasing transform of the CDF at `y` that is accurate in both tails."""
    distribution = unwrap_distribution(distribution)
    if isinstance(distribution, Gaussian):
        z = (y - distribution.t) * distribution.precision
        return (
            normal_scores.compute_student_score(z, distribution.df)
            if isinstance(distribution, StudentT)
            else z
        )
    if isinstance(distribution, Gamma):
        return normal_scores.compute_gamma_score(
            distribution.shape * y / distribution.mean(), distribution.shape
        )
    if isinstance(distribution, Beta):
        return normal_scores.compute_beta_score(y, *distribution.shapes)
    assert isinstance(distribution, Weibull)
    return np.log(np.exp(distribution.log_hazard(np.log(y))) - distribution.entry_hazard)
