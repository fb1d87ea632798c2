"""Inversion of an information matrix that may be singular or indefinite."""

from dataclasses import dataclass, replace

import numpy as np

from likewise.numerics.arrays import Array, zero_non_finite


@dataclass(frozen=True)
class InformationEigendecomposition:
    """An information matrix within a subspace, split into identified and flat directions."""

    #: The inverse on the identified directions, and zero elsewhere.
    inverse: Array
    #: Orthonormal columns that span the unidentified directions.
    flat_directions: Array
    #: A direction of clearly negative information, if there is one.
    ascent_direction: Array | None
    #: A positive definite approximation on the whole space, to initialise an optimiser.
    regularized_information: Array

    @classmethod
    def from_information(
        cls, information: Array, tangent: Array, exact: bool = True
    ) -> InformationEigendecomposition:
        """Decompose `information` on `tangent`. `exact` is False for finite differences."""
        finite = zero_non_finite(information)
        reduced = tangent.T @ finite @ tangent
        # Working coordinates are of order 1, so information under `floor` counts as zero.
        floor, relative = (1e-8, 1e-11) if exact else (1e-6, 1e-7)
        scale = np.sqrt(np.maximum(np.abs(np.diag(reduced)), floor))
        values, vectors = np.linalg.eigh(reduced / np.outer(scale, scale))
        vectors = tangent @ (vectors / scale[:, None])
        lengths = np.linalg.norm(vectors, axis=0)
        thresholds = np.maximum(relative, floor * lengths**2)
        is_identified = values > thresholds
        inverse = vectors[:, is_identified] / values[is_identified] @ vectors[:, is_identified].T
        is_saddle = len(values) and values[0] < -1e3 * thresholds[0]
        full_values, basis = np.linalg.eigh(finite)
        return cls(
            inverse,
            np.linalg.qr(vectors[:, ~is_identified] / lengths[~is_identified]).Q,
            vectors[:, 0] / lengths[0] if is_saddle else None,
            basis * np.maximum(np.abs(full_values), 1e-2) @ basis.T,
        )

    @classmethod
    def from_information_with_ridge(
        cls, information: Array, tangent: Array, exact: bool, ridge: Array
    ) -> InformationEigendecomposition:
        """As `from_information`, for a likelihood that is flat near each column of `ridge`.

        Each direction is corrected so that the other coordinates stay at their maximum along it.
        """
        basis = np.linalg.qr(tangent.T @ ridge, mode="complete").Q
        complement = cls.from_information(information, tangent @ basis[:, ridge.shape[1] :], exact)
        ridge = ridge - complement.inverse @ zero_non_finite(information) @ ridge
        return replace(
            complement,
            flat_directions=np.linalg.qr(np.hstack([complement.flat_directions, ridge])).Q,
        )

    def is_unidentified(self, gradients: Array) -> Array:
        """Return which functions (rows of `gradients`) vary along a flat direction."""
        return changes_along(gradients, self.flat_directions)


def changes_along(gradients: Array, directions: Array, tolerance: float = 1e-4) -> Array:
    """Return which functions (rows of `gradients`) vary along the orthonormal `directions`."""
    gradients = zero_non_finite(gradients)
    change = np.linalg.norm(gradients @ directions, axis=-1)
    return change > tolerance * np.linalg.norm(gradients, axis=-1)
