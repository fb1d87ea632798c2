"""Gaussian responses with a linear mean, for which every expectation is a trace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from likewise.inference.higher_order.canonical import SKOVGAARD_EXACT_FORM, CanonicalParameter, Phi
from likewise.numerics.arrays import Array
from likewise.numerics.differences import approximate_jacobian
from likewise.numerics.parameters import Parameters


@dataclass(frozen=True)
class GaussianLinearModel:
    """Independent blocks of Gaussian responses, in batches of blocks of equal size."""

    #: The working coordinates of the fixed effects. The covariance depends on the others.
    columns: slice
    #: For each batch, (blocks, size, fixed effects). Empty if the blocks are too large to hold.
    designs: Sequence[Array]
    #: For each batch, (blocks, size, size), at a working point.
    covariances: Callable[[Array], Sequence[Array]]
    #: Builds the same model, with the same working coordinates, for a fit by REML.
    build_reml_model: Callable[[], object]
    #: For each batch, how many times each block occurs, if not once.
    counts: Sequence[Array] | None = None
    #: The information about the fixed effects at a working point, if there is a fast path.
    precision: Callable[[Array], Array] | None = None
    #: Whether the covariance is one unknown scale times known weights, so that t and F are exact.
    has_independent_rows: bool = False

    def get_variance_indices(self, size: int) -> Array:
        return np.delete(np.arange(size), self.columns)

    def compute_covariance_derivatives(self, x: Array, parameters: Parameters) -> list[Array]:
        """Return each batch's covariance derivatives, (variance parameters, blocks, size, size)."""
        variance_indices = self.get_variance_indices(len(x))

        def flatten_covariances(values: Array) -> Array:
            point = x.copy()
            point[variance_indices] = values
            return np.concatenate([part.ravel() for part in self.covariances(point)])

        bounds = parameters.lower[variance_indices], parameters.upper[variance_indices]
        shapes = [(*design.shape[:2], design.shape[1]) for design in self.designs]
        offsets = np.cumsum([np.prod(shape) for shape in shapes])[:-1]
        chunks = np.split(
            approximate_jacobian(flatten_covariances, x[variance_indices], 1e-5, *bounds).T,
            offsets,
            axis=1,
        )
        return [chunk.reshape(-1, *shape) for chunk, shape in zip(chunks, shapes, strict=True)]

    def whiten_blocks(self, x: Array, derivatives: Sequence[Array]) -> list[WhitenedBlocks]:
        counts = self.counts or [np.ones(len(design)) for design in self.designs]
        arguments = zip(self.designs, self.covariances(x), derivatives, counts, strict=True)
        return [WhitenedBlocks(*part) for part in arguments]


class WhitenedBlocks:
    """One batch of blocks, multiplied by the inverse Cholesky factor of its covariance."""

    def __init__(self, design: Array, covariance: Array, derivatives: Array, counts: Array) -> None:
        self.inverse_cholesky = np.linalg.inv(np.linalg.cholesky(covariance))
        self.counts = counts[:, None, None]
        self.design, self.covariance_derivatives = (
            self.inverse_cholesky @ design,
            self.whiten_symmetric(derivatives),
        )
        self.derivative_design_products = self.covariance_derivatives @ self.design

    def whiten_symmetric(self, matrices: Array) -> Array:
        return self.inverse_cholesky @ matrices @ self.inverse_cholesky.mT

    def compute_cross_product(self, left: Array, right: Array) -> Array:
        """Return `left.T @ right` summed over blocks, for shapes (..., blocks, size, columns)."""
        left, right = (
            a.reshape(*a.shape[:-3], -1, a.shape[-1]) for a in (self.counts * left, right)
        )
        return left.mT @ right

    def compute_traces(self, matrices: Array) -> Array:
        """Return the trace of each of these symmetric `matrices` times each derivative."""
        return np.tensordot(
            self.counts * matrices, self.covariance_derivatives, ([1, 2, 3], [1, 2, 3])
        )


class GaussianCanonicalParameter(CanonicalParameter):
    """Skovgaard's canonical parameter for a Gaussian model, in closed form."""

    form = SKOVGAARD_EXACT_FORM

    def __init__(
        self, gaussian_model: GaussianLinearModel, estimates: Array, parameters: Parameters
    ) -> None:
        self.gaussian_model, self.estimates, self.parameters = gaussian_model, estimates, parameters
        self.covariance_derivatives = [
            gaussian_model.compute_covariance_derivatives(x, parameters) for x in estimates
        ]

    def compute_phi(self, points: Array) -> Phi:
        gaussian_model, size = self.gaussian_model, points.shape[1]
        coefficient_indices, variance_indices = (
            np.arange(size)[gaussian_model.columns],
            gaussian_model.get_variance_indices(size),
        )
        value, derivatives = np.zeros(points.shape), np.zeros((*points.shape, size))
        for i, x in enumerate(points):
            difference = (self.estimates[i] - x)[coefficient_indices]
            parts = gaussian_model.whiten_blocks(
                x, gaussian_model.compute_covariance_derivatives(x, self.parameters)
            )
            for part, fitted_derivatives in zip(parts, self.covariance_derivatives[i], strict=True):
                precision, fitted_derivatives = (
                    part.compute_cross_product(part.design, part.design),
                    part.whiten_symmetric(fitted_derivatives),
                )
                value[i, coefficient_indices] -= precision @ difference
                value[i, variance_indices] -= (
                    np.einsum("kbii->k", part.counts * fitted_derivatives) / 2
                )
                derivatives[i][np.ix_(coefficient_indices, coefficient_indices)] += precision
                derivatives[i][np.ix_(coefficient_indices, variance_indices)] += (
                    part.compute_cross_product(part.design, part.derivative_design_products)
                    @ difference
                ).T
                derivatives[i][np.ix_(variance_indices, variance_indices)] += (
                    part.compute_traces(fitted_derivatives) / 2
                )
        return Phi(value, derivatives)
