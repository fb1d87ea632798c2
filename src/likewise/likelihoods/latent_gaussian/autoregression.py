"""The tridiagonal precision matrix of a first-order autoregression."""

import numpy as np
from scipy.linalg import solve_banded

from likewise.numerics.arrays import Array


class AR1Precision:
    """Standard normals along the last axis, each with correlation `phi` to its predecessor.

    `phi` has one entry fewer than the axis, and is zero between unlinked latents. `phi_jacobian`
    holds its derivatives in the parameters, along an extra leading axis.
    """

    def __init__(self, phi: Array, phi_jacobian: Array) -> None:
        self.phi, self.phi_jacobian = phi, phi_jacobian
        self.innovation_variance = 1 - phi**2
        #: Each link adds the first to two diagonal entries, and minus the second between them.
        self.diagonal_increment, self.coupling = (
            phi**2 / self.innovation_variance,
            phi / self.innovation_variance,
        )
        self._entry_derivatives = (
            2 * phi / self.innovation_variance**2,
            (1 + phi**2) / self.innovation_variance**2,
        )

    def compute_log_determinant(self) -> Array:
        return -np.log(self.innovation_variance).sum(axis=-1)

    def apply_precision(self, u: Array) -> Array:
        return u + _multiply_tridiagonal(u, self.diagonal_increment, self.coupling)

    def differentiate_precision(self, u: Array) -> Array:
        """Return the derivatives of `Q @ u` in the parameters, for a single `u`."""
        return _multiply_tridiagonal(
            u,
            self.phi_jacobian * self._entry_derivatives[0],
            self.phi_jacobian * self._entry_derivatives[1],
        )

    def differentiate_quadratic_form(self, squares: Array, products: Array) -> Array:
        """Differentiate `-tr(Q S) / 2` in each `phi`, given the diagonal and subdiagonal of S."""
        endpoint_squares = squares[..., 1:] + squares[..., :-1]
        return (
            self._entry_derivatives[1] * products
            - self._entry_derivatives[0] * endpoint_squares / 2
        )

    def apply_covariance_root(self, noise: Array) -> Array:
        """Map independent standard normal `noise` (n, size) to draws of the process."""
        bands = np.stack([np.ones(len(self.phi) + 1), np.append(-self.phi, 0)])
        return solve_banded(
            (1, 0), bands, (noise * np.sqrt(np.append(1, self.innovation_variance))).T
        ).T

    def apply_covariance(self, rhs: Array) -> Array:
        """Return `inv(Q) @ rhs`, for `rhs` of shape (size, columns)."""
        diagonal = 1 + np.append(self.diagonal_increment, 0) + np.append(0, self.diagonal_increment)
        bands = np.stack([np.append(0, -self.coupling), diagonal, np.append(-self.coupling, 0)])
        return solve_banded((1, 1), bands, rhs)


def _multiply_tridiagonal(u: Array, diagonal_increment: Array, coupling: Array) -> Array:
    before, after = u[..., :-1], u[..., 1:]
    first = diagonal_increment * before - coupling * after
    total = np.zeros((*first.shape[:-1], u.shape[-1]))
    total[..., :-1] = first
    total[..., 1:] += diagonal_increment * after - coupling * before
    return total
