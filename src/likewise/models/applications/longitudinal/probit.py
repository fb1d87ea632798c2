"""The full likelihood of an exchangeable probit model, which is a mixed model on another scale."""

from dataclasses import replace

import numpy as np

from likewise.data.formula.expressions import Expression
from likewise.data.formula.records import Grouping
from likewise.likelihoods.base import Likelihood
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.models.formula.mixed.model import build_mixed_model
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation
from likewise.numerics.parameters import Parameters

#: The Jacobian of sd in rho is infinite at 0, so the gradient there is evaluated at this rho.
_MIN_RHO = 1e-10


def build_exchangeable_probit(
    fixed: FixedEffectsModel, cluster: str, parameters: Parameters, seed: int | None
) -> Likelihood:
    """Build the full likelihood from the equivalent random-intercept model."""
    formula = replace(fixed.formula, groups=(Grouping(((),), (Expression.from_column(cluster),)),))
    mixed = build_mixed_model(formula, fixed.table, **fixed.options).with_response(fixed.response.y)
    return _RescaledLikelihood(mixed.likelihood("quadrature", seed), parameters)


class _RescaledLikelihood(Likelihood):
    """The mixed model has coefficients beta / sqrt(1 - rho) and sd**2 = rho / (1 - rho)."""

    has_exact_curvature = False

    def __init__(self, mixed: Likelihood, parameters: Parameters) -> None:
        self.mixed, self.parameters = mixed, parameters
        self.tolerance, self.is_expensive = mixed.tolerance, mixed.is_expensive

    def get_starts(self) -> Array:
        *coefficients, sd = self.mixed.get_starts()[0]
        return np.array([[*coefficients / np.hypot(1, sd), sd**2 / (1 + sd**2)]])

    def evaluate(self, x: Array) -> Evaluation:
        point, jacobian = self._to_mixed_parameters(x)
        value, gradient, curvature = self.mixed.evaluate(point)
        curvature = None if curvature is None else jacobian.T @ np.asarray(curvature) @ jacobian
        return Evaluation(value if x[-1] >= 0 else -np.inf, gradient @ jacobian, curvature)

    def compute_scores(self, x: Array) -> Array:
        point, jacobian = self._to_mixed_parameters(x)
        return self.mixed.compute_scores(point) @ jacobian

    def get_unit_indices(self) -> Array | None:
        return self.mixed.get_unit_indices()

    def estimate_error(self, x: Array) -> float:
        return self.mixed.estimate_error(self._to_mixed_parameters(x)[0])

    def find_separation_direction(self, x: Array) -> Array | None:
        return self.mixed.find_separation_direction(self._to_mixed_parameters(x)[0])

    def make_refined_likelihood(self, x: Array, covariance: Array) -> Likelihood | None:
        point, jacobian = self._to_mixed_parameters(x)
        refined = self.mixed.make_refined_likelihood(point, jacobian @ covariance @ jacobian.T)
        return refined and _RescaledLikelihood(refined, self.parameters)

    def _to_mixed_parameters(self, x: Array) -> tuple[Array, Array]:
        rho = max(x[-1], _MIN_RHO)
        scale = (1 - rho) ** -0.5
        point = np.append(x[:-1], np.sqrt(rho)) * scale
        jacobian = np.eye(len(x)) * scale
        jacobian[:, -1] = np.append(x[:-1], rho**-0.5) * scale**3 / 2
        return point, jacobian
