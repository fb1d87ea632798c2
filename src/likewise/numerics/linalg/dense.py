"""A batch of small dense positive definite matrices."""

import numpy as np

from likewise.numerics.arrays import Array


class DenseCurvature:
    """Matrices `root @ root.T`, with `root` lower triangular and of shape (count, dim, dim).

    Every method takes vectors (count, dim), with any leading axes.
    """

    def __init__(self, root: Array, inverse_root: Array, positive: Array) -> None:
        self.root, self.inverse_root = root, inverse_root
        #: Which matrices were positive definite as given. The others were repaired.
        self.is_positive_definite = positive

    @classmethod
    def from_matrices(cls, matrices: Array) -> DenseCurvature:
        """Factor the matrices, making the eigenvalues of any indefinite one positive."""
        dim = matrices.shape[-1]
        positive: Array = np.asarray(np.isfinite(matrices).all(axis=(1, 2)))
        matrices = np.where(positive[:, None, None], matrices, np.eye(dim))
        try:
            root = np.linalg.cholesky(matrices)
        except np.linalg.LinAlgError:
            values, vectors = np.linalg.eigh(matrices)
            largest = np.abs(values).max(axis=1, keepdims=True)
            floor = np.where(largest > 0, 1e-13 * largest, 1.0)
            is_definite = np.asarray((values > floor).all(axis=1))
            repaired = (vectors * np.maximum(np.abs(values), floor)[:, None, :]) @ vectors.mT
            root = np.linalg.cholesky(np.where(is_definite[:, None, None], matrices, repaired))
            positive &= is_definite
        return cls(root, 1 / root if dim == 1 else np.linalg.inv(root), positive)

    def take(self, index: Array) -> DenseCurvature:
        return DenseCurvature(
            self.root[index], self.inverse_root[index], self.is_positive_definite[index]
        )

    def solve(self, right: Array) -> Array:
        return _multiply_vectors(self.inverse_root.mT, _multiply_vectors(self.inverse_root, right))

    def log_determinant(self) -> Array:
        return 2 * np.log(np.einsum("bii->bi", self.root)).sum(axis=1)

    def apply_covariance_root(self, noise: Array) -> Array:
        return _multiply_vectors(self.inverse_root.mT, noise)

    def whiten(self, deviations: Array) -> Array:
        return _multiply_vectors(self.root.mT, deviations)

    def inverse(self) -> Array:
        return self.inverse_root.mT @ self.inverse_root


def _multiply_vectors(matrices: Array, vectors: Array) -> Array:
    if matrices.shape[-1] == 1:
        return vectors * matrices[:, 0]
    stack = vectors.reshape(-1, *vectors.shape[-2:]).swapaxes(0, 1)
    product = (stack @ matrices.mT).swapaxes(0, 1)
    return product.reshape(*vectors.shape[:-2], *product.shape[-2:])
