"""Exact H and J for Gaussian data, whose composite scores are linear plus quadratic forms."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from likewise.errors import NotApplicableError
from likewise.numerics.arrays import Array

#: The maximum size of the derivatives of the covariance matrices of all replicates: 400 MB.
MAX_ENTRIES = 5e7


class GaussianMoments(NamedTuple):
    """n independent Gaussian vectors of length q, and derivatives in the working coordinates."""

    #: Shape (n, q, q).
    covariance: Array
    #: Shape (p, n, q).
    mean_derivatives: Array
    #: Shape (m, n, q, q), for the last m coordinates. The others affect only the mean.
    covariance_derivatives: Array


class ScoreForms(NamedTuple):
    """Centred scores `linear @ r + r @ quadratic @ r / 2`, for residuals r.

    They have the shapes of the derivatives of the mean and of the covariance.
    """

    linear: Array
    quadratic: Array


def build_score_forms(
    moments: GaussianMoments, components: Iterable[tuple[Array, Array, Array]]
) -> ScoreForms:
    """Return the scores of batches of vector indices (c,), positions (size, c) and weights (c,)."""
    forms = ScoreForms(
        np.zeros(moments.mean_derivatives.shape), np.zeros(moments.covariance_derivatives.shape)
    )
    for vectors, positions, weights in components:
        vector_index = vectors[:, None], positions.T
        matrix_index = vectors[:, None, None], positions.T[:, :, None], positions.T[:, None, :]
        precision = np.linalg.inv(moments.covariance[matrix_index])
        weighted = weights[:, None, None] * precision
        for linear, derivative in zip(forms.linear, moments.mean_derivatives, strict=True):
            np.add.at(linear, vector_index, np.matvec(weighted, derivative[vector_index]))
        for quadratic, derivative in zip(
            forms.quadratic, moments.covariance_derivatives, strict=True
        ):
            np.add.at(quadratic, matrix_index, weighted @ derivative[matrix_index] @ precision)
    return forms


def compute_form_sensitivity(moments: GaussianMoments, forms: ScoreForms) -> Array:
    """Return H, the expected curvature of the composite log-likelihood."""
    traces = compute_inner_products(forms.quadratic, moments.covariance_derivatives) / 2
    return add_trailing_block(
        compute_inner_products(forms.linear, moments.mean_derivatives), traces
    )


def compute_form_covariance(moments: GaussianMoments, forms: ScoreForms) -> Array:
    """Return the covariance matrix of `forms`."""
    products = forms.quadratic @ moments.covariance
    linear = compute_inner_products(forms.linear, np.matvec(moments.covariance, forms.linear))
    return add_trailing_block(linear, compute_inner_products(products, products.mT) / 2)


def locate_components(batch: Array, members: Array, rows: int) -> tuple[Array, Array, Array]:
    """Return which components lie in `batch` (q, n), and their vector indices and positions."""
    flat_indices = np.full(rows, -1)
    flat_indices[batch.ravel()] = np.arange(batch.size)
    is_in_batch = flat_indices[members[0]] >= 0
    positions, vectors = np.divmod(flat_indices[members[:, is_in_batch]], batch.shape[1])
    return is_in_batch, vectors[0], positions


def compute_godambe_matrices(
    replicates: Iterable[tuple[Array, GaussianMoments]],
    components: list[tuple[Array, Array]],
    rows: int,
) -> tuple[Array, Array]:
    """Return H and J for `replicates` (batch, moments) and `components` (members, weights)."""
    totals = []
    for batch, moments in replicates:
        located = [(locate_components(batch, members, rows), w) for members, w in components]
        forms = build_score_forms(
            moments, [(v, p, w[is_in_batch]) for (is_in_batch, v, p), w in located]
        )
        totals.append(
            (compute_form_sensitivity(moments, forms), compute_form_covariance(moments, forms))
        )
    h, j = np.sum(totals, axis=0)
    return (h + h.T) / 2, j


def compute_inner_products(first: Array, second: Array) -> Array:
    """Return the inner product of each array in the stack `first` with each in `second`."""
    size = int(np.prod(first.shape[1:]))
    return first.reshape(-1, size) @ second.reshape(-1, size).T


def add_trailing_block(matrix: Array, block: Array) -> Array:
    """Return `matrix` with `block` added to its last rows and columns."""
    return matrix + np.pad(block, (len(matrix) - len(block), 0))


def factor_covariances(covariance: Array, nearest: bool = False) -> Array:
    """Return square roots of a stack of covariance matrices, which may be singular.

    With `nearest`, an indefinite matrix is replaced by the closest positive semi-definite one.
    """
    try:
        return np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    if not nearest and (eigenvalues[:, 0] < -1e-8 * eigenvalues[:, -1]).any():
        raise NotApplicableError(
            "These correlations are possible in pairs but not all together, so the model cannot "
            "be simulated."
        )
    return eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None]


def draw_normal_vectors(covariance: Array, n: int, rng: np.random.Generator) -> Array:
    """Return `n` draws of zero-mean vectors, of shape (n, vectors, q)."""
    root = factor_covariances(covariance)
    return np.moveaxis(root @ rng.standard_normal((*root.shape[:2], n)), -1, 0)
