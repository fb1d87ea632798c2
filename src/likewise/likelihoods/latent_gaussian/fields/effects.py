"""A latent field and any group effects, in the form that Laplace's method takes.

The latents are the field at each site and then the groups', all free of the standard deviations,
which enter through the loadings. So a standard deviation may reach zero.
"""

from functools import cached_property, reduce
from typing import Any, Protocol

import numpy as np
from scipy.linalg import cho_solve, solve_triangular
from scipy.sparse import csr_array

from likewise.likelihoods.gaussian_process.covariance import Covariance
from likewise.likelihoods.gaussian_process.exact import compute_cholesky, invert_from_cholesky
from likewise.likelihoods.latent_gaussian.effects import EffectDerivatives, Effects, Traces
from likewise.numerics.arrays import Array


class Loadings:
    """The loadings Z of each row on its site and its groups, at the covariance coordinates `x`.

    The latent field has the reference standard deviation `covariance.field.scale`.
    """

    def __init__(self, covariance: Covariance, site: Array, x: Array) -> None:
        variance, variance_derivative = covariance.field.power(x[0])
        ratio = max(np.sqrt(variance) / covariance.field.scale, 1e-6)
        self.site_count = self.size = int(site.max()) + 1
        width = 1 + sum(group.term.width for group in covariance.groups)
        #: The latent in each column of each row; and its loading, then its derivatives.
        self.index = np.empty((len(site), width), np.int32)
        self.values = np.zeros((1 + len(x), *self.index.shape))
        self.index[:, 0], self.values[0, :, 0] = site, ratio
        self.values[1, :, 0] = variance_derivative / (2 * ratio * covariance.field.scale**2)
        column, offset = 1, 2 + len(covariance.kernel.blocks)
        for group, group_x in covariance.split_by_group(x):
            count, columns = group.term.width, slice(column, column + group.term.width)
            self.index[:, columns] = self.size + group.codes[:, None] * count + np.arange(count)
            loadings = group.design @ group.compute_roots(group_x)
            self.values[0, :, columns] = loadings[0]
            self.values[offset : offset + len(group_x), :, columns] = loadings[1:]
            column, offset, self.size = (
                column + count,
                offset + len(group_x),
                self.size + group.size,
            )
        self.ratio, self.matrix = ratio, self._build_matrix(self.values[0])

    def _build_matrix(self, values: Array) -> csr_array:
        rows, width = self.index.shape
        layout = values.ravel(), self.index.ravel(), width * np.arange(rows + 1, dtype=np.int32)
        return csr_array(layout, (rows, self.size))

    @cached_property
    def derivatives(self) -> list[csr_array]:
        return [self._build_matrix(values) for values in self.values[1:]]

    @property
    def latent_pairs(self) -> tuple[Array, Array]:
        """The two indices of each pair of latents in each row, each (rows, width, width)."""
        first, second = np.broadcast_arrays(self.index[:, :, None], self.index[:, None])
        return first, second

    def compute_row_products(self, weights: Array) -> Array:
        """Return each row's contribution to Z'WZ at its `latent_pairs`."""
        return np.einsum("r,ra,rb->rab", weights, self.values[0], self.values[0])

    def compute_traces(self, inverse: Array, weights: Array) -> Traces:
        """Return the traces, from the posterior covariance `inverse` at `latent_pairs`."""
        sums = np.einsum(
            "kra,ra->kr", self.values, np.einsum("rab,rb->ra", inverse, self.values[0])
        )
        derivatives = np.zeros((self.size, len(sums) - 1))
        derivatives[0] = -sums[1:] @ weights
        return Traces(sums[0], derivatives)


class FieldEffects(Effects, Protocol):
    """The interface that dense and sparse field effects add to `Effects`."""

    loadings: Loadings

    def values(self, u: Array) -> Array: ...

    def sum_correlation_powers(self, factor: Any, values: Array, power: int) -> float: ...

    def estimate_prior_error(self, effective_count: float) -> float: ...


def to_reference_scale(covariance: Covariance, x: Array) -> Array:
    """Return `x` with the field's standard deviation at the reference value of `Loadings`."""
    return np.r_[covariance.field.to_working(np.array([covariance.field.scale])), x[1:]]


class DenseFactor:
    """The Cholesky factor of a dense curvature."""

    error = 0.0

    def __init__(self, matrix: Array) -> None:
        self.lower = compute_cholesky(matrix)
        self.log_determinant = 2 * float(np.log(self.lower.diagonal()).sum())

    def solve(self, rhs: Array) -> Array:
        return cho_solve((self.lower, True), rhs, check_finite=False)

    def apply_covariance_root(self, noise: Array) -> Array:
        return solve_triangular(self.lower, noise, lower=True, trans=1)


class DenseEffects:
    """Independent standard normal latents, which a Cholesky factor turns into the field."""

    log_determinant = 0.0

    def __init__(self, covariance: Covariance, sources: Covariance, site: Array, x: Array) -> None:
        self.loadings = Loadings(covariance, site, x)
        self.size, self.site_count = self.loadings.size, sources.size
        self._ungrouped, kept = sources.drop_groups()
        self._x = to_reference_scale(covariance, x)[kept]
        try:
            self.root = compute_cholesky(self._ungrouped.build_matrices(self._x, 1)[0])
        except np.linalg.LinAlgError:
            self.root = np.full((self.site_count,) * 2, np.nan)

    @cached_property
    def _root_derivatives(self) -> Array:
        """The derivatives of the factor in the kernel's coordinates."""
        derivatives = self._ungrouped.build_matrices(self._x)[2:]
        for derivative in derivatives:
            half = solve_triangular(self.root, derivative, lower=True, check_finite=False)
            inner = np.tril(solve_triangular(self.root, half.T, lower=True, check_finite=False))
            np.fill_diagonal(inner, inner.diagonal() / 2)
            derivative[:] = self.root @ inner
        return derivatives

    def values(self, u: Array) -> Array:
        """Return the field at the sites, at the reference scale, then the groups' latents."""
        return np.concatenate([self.root @ u[: self.site_count], u[self.site_count :]])

    def _apply_root_transpose(self, rhs: Array) -> Array:
        return np.concatenate([self.root.T @ rhs[: self.site_count], rhs[self.site_count :]])

    def apply_design(self, u: Array) -> Array:
        return self.loadings.matrix @ self.values(u)

    def apply_design_transpose(self, r: Array) -> Array:
        return self._apply_root_transpose(self.loadings.matrix.T @ r)

    def apply_precision(self, u: Array) -> Array:
        return u

    def apply_covariance(self, rhs: Array) -> Array:
        return rhs

    def _compute_gram(self, weights: Array) -> Any:
        return (self.loadings.matrix.T * weights) @ self.loadings.matrix

    def compute_curvature(self, weights: Array) -> Array:
        matrix = self._apply_root_transpose(self._compute_gram(weights) @ self._full_root)
        matrix[np.diag_indices(self.size)] += 1
        return matrix

    @cached_property
    def _full_root(self) -> Array:
        """The matrix of the linear map `compute_field_values`."""
        full_root = np.eye(self.size)
        full_root[: self.site_count, : self.site_count] = self.root
        return full_root

    def factorize(self, weights: Array) -> DenseFactor | None:
        try:
            return DenseFactor(self.compute_curvature(weights))
        except np.linalg.LinAlgError:
            return None

    def compute_predictor_jacobian(self, u: Array) -> Array:
        """Return the derivatives of `A @ u`, along a new first axis."""
        values = self.values(u)
        jacobian = np.array([derivative @ values for derivative in self.loadings.derivatives])
        on_sites = self.loadings.matrix[:, : self.site_count]
        for k, derivative in enumerate(self._root_derivatives, 1):
            jacobian[k] = on_sites @ (derivative @ u[: self.site_count])
        return jacobian

    def compute_derivatives(self, u: Array, r: Array) -> EffectDerivatives:
        latent_gradient = self._apply_root_transpose(
            np.array([derivative.T @ r for derivative in self.loadings.derivatives]).T
        )
        kernel_slice = slice(1, 1 + len(self._root_derivatives))
        latent_gradient[: self.site_count, kernel_slice] = (
            (self.loadings.matrix.T @ r)[: self.site_count] @ self._root_derivatives
        ).T
        return EffectDerivatives(
            self.compute_predictor_jacobian(u).T, latent_gradient, np.zeros_like(latent_gradient)
        )

    def sum_correlation_powers(self, factor: DenseFactor, values: Array, power: int) -> float:
        """Return the sum of v_i v_j r_ij^power over rows, for posterior correlations r."""
        half = solve_triangular(factor.lower, self._full_root[: self.site_count].T, lower=True)
        half /= np.linalg.norm(half, axis=0)
        totals = np.bincount(self.loadings.index[:, 0], values)
        return float(totals @ reduce(np.multiply, [half.T @ half] * power) @ totals)

    def estimate_prior_error(self, effective_count: float) -> float:
        """Return the log-likelihood error due to approximating the prior, here 0."""
        return 0.0

    def compute_traces(self, factor: DenseFactor, weights: Array) -> Traces:
        half = self.values(invert_from_cholesky(factor.lower))
        traces = self.loadings.compute_traces(
            self.values(half.T)[self.loadings.latent_pairs], weights
        )
        product = (self._compute_gram(weights) @ half)[: self.site_count, : self.site_count]
        traces.derivatives[0, 1 : 1 + len(self._root_derivatives)] = -np.tensordot(
            self._root_derivatives, product
        )
        return traces
