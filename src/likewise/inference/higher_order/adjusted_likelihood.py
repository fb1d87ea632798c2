"""The restricted likelihood of any model that has a working model (Cox and Reid 1987).

Maximum likelihood underestimates a variance, because the coefficients use up some of its degrees
of freedom. Subtracting half the log-determinant of the coefficients' information restores them.
For a Gaussian response this is REML.
"""

from collections.abc import Callable, Sequence

import numpy as np

from likewise.likelihoods.base import Likelihood
from likewise.numerics.arrays import Array
from likewise.numerics.differences import approximate_jacobian
from likewise.numerics.optimize import Evaluation

_STEP = 1e-4


class AdjustedLikelihood(Likelihood):
    """`inner` less half the log-determinant of `coefficient_information(x)`.

    That matrix depends only on the working coordinates in `indices`.
    """

    def __init__(
        self, inner: Likelihood, coefficient_information: Callable[[Array], Array], indices: Array
    ) -> None:
        self.inner, self.coefficient_information, self.indices = (
            inner,
            coefficient_information,
            indices,
        )
        self.parameters, self.method, self.kind = inner.parameters, inner.method, inner.kind
        self.is_expensive, self.impossible_null_message = (
            inner.is_expensive,
            inner.impossible_null_message,
        )
        # The differenced gradient of the penalty limits the attainable accuracy.
        self.tolerance = max(inner.tolerance, 1e-5)
        self.has_exact_curvature = inner.has_exact_curvature and len(indices) <= 1

    def get_starts(self) -> Array:
        return self.inner.get_starts()

    def get_constrained_starts(self) -> Array:
        return self.inner.get_constrained_starts()

    def compute_value(self, x: Array) -> float:
        penalty = self._compute_penalty(x)
        return self.inner.compute_value(x) + penalty if np.isfinite(penalty) else -np.inf

    def evaluate(self, x: Array) -> Evaluation:
        value, gradient, curvature = self.inner.evaluate(x)
        if not np.isfinite(value):
            return Evaluation(value, gradient, curvature)
        penalty, first, second = self._differentiate_penalty(x)
        if not np.isfinite(penalty + first.sum() + second.sum()):
            return Evaluation(-np.inf, gradient, curvature)
        if curvature is not None:
            curvature = curvature - np.diag(
                second if self.has_exact_curvature else second.clip(max=0)
            )
        return Evaluation(value + penalty, gradient + first, curvature)

    def compute_information(self, x: Array) -> Array:
        if self.has_exact_curvature:
            return super().compute_information(x)

        def compute_gradient(values: Array) -> Array:
            point = x.copy()
            point[self.indices] = values
            return self._differentiate_penalty(point)[1][self.indices]

        bounds = self.parameters.lower[self.indices], self.parameters.upper[self.indices]
        hessian = approximate_jacobian(compute_gradient, x[self.indices], 10 * _STEP, *bounds)
        information = np.array(self.inner.compute_information(x))
        information[np.ix_(self.indices, self.indices)] -= (hessian + hessian.T) / 2
        return information

    def estimate_difference_error(self, x: Array, other: Array) -> float:
        return self.inner.estimate_difference_error(x, other)

    def increase_sample_size(self, points: Sequence[Array]) -> Likelihood | None:
        inner = self.inner.increase_sample_size(points)
        return inner and AdjustedLikelihood(inner, self.coefficient_information, self.indices)

    @np.errstate(all="ignore")
    def _compute_penalty(self, x: Array) -> float:
        sign, log_determinant = np.linalg.slogdet(self.coefficient_information(x))
        return -float(log_determinant) / 2 if sign > 0 else np.nan

    def _differentiate_penalty(self, x: Array) -> tuple[float, Array, Array]:
        """Return the penalty, its gradient and the diagonal of its Hessian."""
        penalty, (first, second) = self._compute_penalty(x), np.zeros((2, len(x)))
        for index in self.indices:
            step = _STEP * (np.arange(len(x)) == index)
            # Beside a bound the three points of the stencil move inward.
            shift = int(x[index] - _STEP < self.parameters.lower[index])
            shift -= int(x[index] + _STEP > self.parameters.upper[index])
            below, middle, above = (
                self._compute_penalty(x + offset * step) if offset else penalty
                for offset in (shift - 1, shift, shift + 1)
            )
            second[index] = (above - 2 * middle + below) / _STEP**2
            first[index] = (above - below) / (2 * _STEP) - shift * _STEP * second[index]
        return penalty, first, second
