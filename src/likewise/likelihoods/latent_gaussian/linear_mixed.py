"""The linear mixed model, for which Laplace's method is exact."""

from functools import cached_property

import numpy as np

from likewise.errors import NotApplicableError
from likewise.likelihoods.latent_gaussian.effects import Traces
from likewise.likelihoods.latent_gaussian.laplace import LaplaceApproximation, RowLaplace
from likewise.numerics.arrays import Array
from likewise.numerics.reference_distributions import LOG_2PI


class LinearMixedLikelihood(RowLaplace):
    """The likelihood of a linear mixed model."""

    method = "exact"

    def estimate_error(self, x: Array) -> float:
        return self.estimate_numerical_error(x)

    def get_notes(self, x: Array) -> list[str]:
        if not self.estimate_numerical_error(x):
            return []
        return [
            "The random effects are too many to factor, so the log-determinant is estimated by "
            "sampling. Its error is in loglik_se."
        ]

    @np.errstate(all="ignore")
    def compute_information(self, x: Array) -> Array:
        """Return the information, or the average information if the model is very expensive."""
        approximation = self.approximate(x)
        if (
            approximation
            and self.is_expensive
            and self.rows.row_count > 20_000
            and (x > self.parameters.lower).all()
        ):
            return self._compute_average_information(approximation)
        return super().compute_information(x)

    def _approximate_curvature(self, approximation: LaplaceApproximation) -> Array:
        if not self.is_large:
            return super()._approximate_curvature(approximation)
        x, gradient, curvature = (
            approximation.expansion.x,
            approximation.gradient,
            self._compute_average_information(approximation),
        )
        # A variance is not linear in its coordinate, which matters as it falls toward zero.
        sds = np.flatnonzero((self.parameters.lower == 0) & (x > 0))
        curvature[sds, sds] += np.maximum(-gradient[sds] / x[sds], 0)
        curvature[-1, -1] += max(-2 * gradient[-1], 0)
        coefficients, others = self.rows.predictor_indices["e"], self._non_coefficient_indices
        curvature[np.ix_(coefficients, others)] = curvature[np.ix_(others, coefficients)] = 0
        return curvature

    def _compute_average_information(self, approximation: LaplaceApproximation) -> Array:
        """Return the observed information, but for the variances its mean with the expected
        information, which needs only solves (Gilmour, Thompson and Cullis 1995).
        """
        fixed, expansion, effects = (
            self.rows.fixed,
            approximation.expansion,
            approximation.expansion.effects,
        )
        covariance_columns = (
            effects.apply_design(
                effects.apply_covariance(approximation.effect_derivatives.latent_gradient)
            )
            + approximation.effect_derivatives.predictor
        )
        # After the design come the derivatives of V, each times inv(V) times the residuals.
        noise = fixed.predictors["s"].compute_row_gradients(2 * expansion["e"] / expansion.weights)
        columns = np.hstack([np.asarray(fixed.mean.matrix), covariance_columns, noise])
        weighted = expansion.weights[:, None] * columns
        projected = effects.apply_design_transpose(weighted)
        curvature = columns.T @ weighted - projected.T @ approximation.factor.solve(projected)
        curvature[np.ix_(self._non_coefficient_indices, self._non_coefficient_indices)] /= 2
        return curvature


class RemlApproximation(LaplaceApproximation):
    """Adds `-log det(X' inv(V) X) / 2`: the coefficients are latents with a flat prior."""

    @cached_property
    def _whitened_design(self) -> tuple[Array, Array, Array]:
        matrix, expansion = self.rows.fixed.mean.matrix, self.expansion
        assert matrix is not None
        explained = self.factor.solve(
            expansion.effects.apply_design_transpose(expansion.weights[:, None] * matrix)
        )
        return self.whiten_design(matrix - expansion.effects.apply_design(explained), explained)

    def whiten_design(self, residual_design: Array, explained: Array) -> tuple[Array, Array, Array]:
        """Whiten the residual design and the latents; also return the Gram log-determinant."""
        expansion = self.expansion
        gram = (
            residual_design.T * expansion.weights
        ) @ residual_design + explained.T @ expansion.effects.apply_precision(explained)
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        eigenvectors /= np.sqrt(eigenvalues)
        return residual_design @ eigenvectors, explained @ eigenvectors, np.log(eigenvalues).sum()

    @cached_property
    def traces(self) -> Traces:
        expansion, (residual_design, explained, _) = self.expansion, self._whitened_design
        leverages, derivatives = expansion.effects.compute_traces(self.factor, expansion.weights)
        for column, latents in zip(residual_design.T, explained.T, strict=True):
            effect_derivatives = expansion.effects.compute_derivatives(
                latents, expansion.weights * column
            )
            derivatives += (
                latents[:, None] * effect_derivatives.latent_gradient - effect_derivatives.prior
            )
        return Traces(
            leverages + np.einsum("rp,rp->r", residual_design, residual_design), derivatives
        )

    @property
    def reml_adjustment(self) -> Array:
        """The term that REML adds to the log-likelihood."""
        basis = self.rows.fixed.coefficient_basis
        return (len(basis) * LOG_2PI - self._whitened_design[2]) / 2 + np.linalg.slogdet(
            basis
        ).logabsdet

    @property
    def value(self) -> float:
        return super().value + float(self.reml_adjustment)


class RemlLikelihood(LinearMixedLikelihood):
    """REML. The coefficients stay in `x`: their maximum is the generalised least-squares fit."""

    kind = "restricted"
    approximation_type = RemlApproximation

    @np.errstate(all="ignore")
    def compute_information(self, x: Array) -> Array:
        """Return a block-diagonal information. The variances' block is that of the restricted
        likelihood, with the coefficients profiled out.
        """
        information = super().compute_information(x)
        coefficients = self.rows.predictor_indices["e"]
        others = self._non_coefficient_indices
        return (
            information
            if not len(coefficients)
            else block_diagonalize_information(information, coefficients, others)
        )

    def compute_scores(self, x: Array) -> Array:
        raise NotApplicableError("reml=True gives no score from each group. Refit with reml=False.")


def block_diagonalize_information(information: Array, coefficients: Array, others: Array) -> Array:
    """Replace the block of `others` by its Schur complement and zero the cross terms, in place."""
    cross = information[np.ix_(coefficients, others)]
    information[np.ix_(others, others)] -= cross.T @ np.linalg.solve(
        information[np.ix_(coefficients, coefficients)], cross
    )
    information[np.ix_(coefficients, others)] = information[np.ix_(others, coefficients)] = 0
    return information
