"""A marginal likelihood with a weight on each independent block."""

import numpy as np

from likewise.likelihoods.marginal.protocol import LatentModel
from likewise.likelihoods.marginal.quadrature_likelihood import Quadrature
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation


class WeightedQuadrature(Quadrature):
    """`weights` has an entry for each row of `compute_scores`. `model` weights its non-
    integrated terms.
    """

    is_expensive = True

    def __init__(self, model: LatentModel, weights: Array) -> None:
        super().__init__(model, target=max(3e-4, 1e-7 * len(weights)))
        self.weights, self.has_exact_curvature, self.tolerance = weights, False, 1e-4

    def compute_value(self, x: Array) -> float:
        values = np.concatenate([sums.value for sums in self._integrate(x)])
        if not np.isfinite(values).all():
            return -np.inf
        return float(
            values @ self.weights[: len(values)] + self.model.evaluate_exact_terms(x).value
        )

    def evaluate(self, x: Array) -> Evaluation:
        """Evaluate at `x`, approximating the curvature from the unweighted blocks' information."""
        if (value := self.compute_value(x)) == -np.inf:
            return Evaluation(value, np.zeros(len(x)), np.eye(len(x)))
        scores, informations = zip(
            *(s.compute_derivatives() for s in self._integrate(x)), strict=True
        )
        stacked, rest = np.vstack(scores), self.model.evaluate_exact_terms(x)
        weights = self.weights[: len(stacked)]
        curvature = weights.mean() * np.sum(informations, axis=0) + np.asarray(rest.curvature)
        return Evaluation(value, weights @ stacked + rest.gradient, curvature)

    def compute_scores(self, x: Array) -> Array:
        return super().compute_scores(x) * self.weights[:, None]

    def estimate_error(self, x: Array) -> float:
        return super().estimate_error(x) * float(self.weights.mean())
