"""The exact Gaussian likelihood, by a dense Cholesky factor."""

import numpy as np
from scipy.linalg import cho_solve, lapack

from likewise.likelihoods.gaussian_process.likelihood import GaussianLikelihood, Moments
from likewise.numerics.arrays import Array

#: Above this many rows the optimiser uses the average information, which is far cheaper.
_MAX_FISHER_ROWS = 300


def compute_cholesky(matrix: Array) -> Array:
    """Return the lower Cholesky factor of a symmetric `matrix`, which is overwritten."""
    root, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
    if failed:
        raise np.linalg.LinAlgError("The covariance is not positive definite.")
    return root


def invert_from_cholesky(root: Array) -> Array:
    """Return the inverse of a matrix, from its lower Cholesky factor `root`."""
    lower = lapack.dpotri(root, lower=True)[0]
    inverse = lower.T + lower
    np.fill_diagonal(inverse, lower.diagonal())
    return inverse


class ExactLikelihood(GaussianLikelihood):
    """The likelihood under the dense covariance of all rows."""

    def compute_moments(self, x: Array, with_derivatives: bool) -> Moments:
        matrices = self.covariance.build_matrices(x, None if with_derivatives else 1)
        columns, derivatives = self.data.columns.T, matrices[1:]
        root = compute_cholesky(matrices[0])
        solved = cho_solve((root, True), columns, check_finite=False)
        products, empty = derivatives @ solved, np.empty(0)
        log_determinant = 2 * np.log(root.diagonal()).sum()
        moments = Moments(
            len(root), log_determinant, columns.T @ solved, empty, -solved.T @ products, empty
        )
        if not with_derivatives:
            return moments
        inverse = invert_from_cholesky(root)
        traces = derivatives.reshape(len(x), -1) @ inverse.ravel()
        if len(root) <= _MAX_FISHER_ROWS:
            information = self._compute_fisher_information(inverse, derivatives)
        else:
            residual_products = products @ np.r_[-moments.least_squares, 1]
            information = residual_products @ inverse @ residual_products.T / 2
        return moments._replace(log_determinant_derivatives=traces, information=information)

    def compute_sensitivity(self, x: Array) -> Array:
        p, information = self.coefficient_count, self.compute_expected_information(x)
        if self.covariance.size > _MAX_FISHER_ROWS:
            matrices = self.covariance.build_matrices(x[p:])
            information[p:, p:] = self._compute_fisher_information(
                invert_from_cholesky(compute_cholesky(matrices[0])), matrices[1:]
            )
        return information

    def _compute_fisher_information(self, inverse: Array, derivatives: Array) -> Array:
        """Return tr(P dV P dV) / 2. `derivatives` is overwritten."""
        if self.data.reml:
            design = self.data.columns[:-1]
            solved = design @ inverse
            inverse = inverse - solved.T @ np.linalg.solve(solved @ design.T, solved)
        for derivative in derivatives:
            diagonal = derivative.diagonal()
            is_dense = np.count_nonzero(derivative) > np.count_nonzero(diagonal)
            derivative[:] = inverse @ derivative if is_dense else inverse * diagonal
        flat = derivatives.reshape(len(derivatives), -1)
        return np.array([flat @ product.T.ravel() for product in derivatives]) / 2
