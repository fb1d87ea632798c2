"""Laplace approximation with an exact Cholesky log-determinant and iterative solves."""

from collections.abc import Callable

import numpy as np

from likewise.errors import TooLargeError
from likewise.likelihoods.latent_gaussian.laplace import LaplaceApproximation, RowLaplace
from likewise.numerics.arrays import Array


class HybridLaplace(RowLaplace):
    """The value and gradient are exact. `surrogate`, the same likelihood by iterative solves, gives
    the start, the modes and the curvature, which would need most of the factorisations.
    """

    surrogate: RowLaplace | None = None

    def get_starts(self) -> Array:
        def maximize_surrogate(surrogate: RowLaplace) -> Array:
            return surrogate.find_approximate_maxima(
                surrogate.tolerance, secant=True, max_step=2, max_iterations=30
            ).x

        return self._call_with_fallback(maximize_surrogate, super().get_starts)

    def compute_information(self, x: Array) -> Array:
        exact = super().compute_information
        return self._call_with_fallback(
            lambda surrogate: surrogate.compute_information(x), lambda: exact(x)
        )

    def _approximate_curvature(self, approximation: LaplaceApproximation) -> Array:
        exact, x = super()._approximate_curvature, approximation.expansion.x
        return self._call_with_fallback(
            lambda g: np.asarray(g.evaluate(x).curvature), lambda: exact(approximation)
        )

    def _predict_mode(self, x: Array) -> Array | None:
        approximation = self._call_with_fallback(
            lambda surrogate: surrogate.approximate(x), lambda: None
        )
        return (
            approximation.expansion.u + approximation.expansion.step
            if approximation
            else super()._predict_mode(x)
        )

    def _call_with_fallback[Result](
        self, approximate: Callable[[RowLaplace], Result], exact: Callable[[], Result]
    ) -> Result:
        try:
            return approximate(self.surrogate) if self.surrogate else exact()
        except TooLargeError:  # The solves did not converge.
            self.surrogate = None
            return exact()
