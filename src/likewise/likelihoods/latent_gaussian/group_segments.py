"""Rows sorted into contiguous segments, and their derivatives at many values of the latents."""

from functools import cached_property

import numpy as np
from scipy import sparse

from likewise.distributions.derivatives import Partials
from likewise.likelihoods.independent.observations import ObservationModel
from likewise.likelihoods.latent_gaussian.modes import LatentGaussianModel
from likewise.numerics.arrays import Array


def concatenate_ranges(bounds: Array, index: Array) -> tuple[Array, Array]:
    """Concatenate the ranges `bounds[i]:bounds[i + 1]` for `i` in `index`; also return offsets."""
    sizes = bounds[index + 1] - bounds[index]
    offsets = np.cumsum(sizes) - sizes
    return np.arange(sizes.sum()) + np.repeat(bounds[index] - offsets, sizes), offsets


class GroupSegments:
    """The rows of `fixed` at `x`, in segments that begin at `offsets`.

    Arrays are (nodes, rows). `predictor_jacobian` holds the derivatives of the linear predictor in
    the covariance coordinates, along an extra leading axis.
    """

    def __init__(
        self, rows: LatentGaussianModel, fixed: ObservationModel, x: Array, offsets: Array
    ) -> None:
        self.rows, self.fixed, self.offsets = rows, fixed, offsets
        self.fixed_predictor, self.auxiliary_predictors = (
            fixed.mean.values(x[rows.fixed_effect_indices]),
            fixed.compute_auxiliary_predictors(x[rows.fixed_effect_indices]),
        )
        self.sizes = np.diff(offsets, append=fixed.response.y.shape[-1])

    @cached_property
    def segment_ids(self) -> Array:
        return np.repeat(np.arange(len(self.offsets)), self.sizes)

    def compute_partials(self, latent: Array) -> Partials:
        """Return the derivatives with `latent` added to the predictor. Overwrites `latent`."""
        latent += self.fixed_predictor
        return self.fixed.density.at(latent, self.auxiliary_predictors)

    def sum_segments(self, values: Array) -> Array:
        return np.add.reduceat(values, self.offsets, axis=-1)

    def compute_scores(self, partials: Partials, predictor_jacobian: Array) -> Array:
        """Return the scores of each segment, shape (p, nodes, segments)."""
        scores = np.empty((self.rows.size, predictor_jacobian.shape[1], len(self.offsets)))
        for name, predictor in self.fixed.predictors.items():
            derivatives = np.broadcast_to(partials[name], predictor_jacobian.shape[1:])
            indices = self.rows.predictor_indices[name]
            if predictor.matrix is None:
                scores[indices] = self.sum_segments(derivatives)
            elif len(indices):
                sums = self._make_segment_sum_matrix(predictor.matrix) @ derivatives.T
                scores[indices] = sums.reshape(len(indices), len(self.offsets), -1).mT
        scores[self.rows.covariance_parameter_slice] = self.sum_segments(
            predictor_jacobian * partials["e"]
        )
        return scores

    def _make_segment_sum_matrix(self, matrix: Array) -> sparse.csr_array:
        """Return the operator that multiplies by each column of `matrix` and sums by segment."""
        n, p = matrix.shape
        pointers = np.append(self.offsets + n * np.arange(p)[:, None], n * p).astype(np.int32)
        entries = matrix.T.ravel(), np.tile(np.arange(n, dtype=np.int32), p), pointers
        return sparse.csr_array(entries, (p * len(self.offsets), n))

    def compute_information(
        self, partials: Partials, predictor_jacobian: Array, weights: Array
    ) -> Array:
        """Return the negative Hessian, summed with `weights` (nodes, segments)."""
        weights = np.repeat(weights, self.sizes, axis=1)
        indices, covariance_slice = (
            self.rows.predictor_indices,
            self.rows.covariance_parameter_slice,
        )
        hessian = np.empty((self.rows.size, self.rows.size))
        weighted = predictor_jacobian * weights
        predictors = list(self.fixed.predictors.items())
        for k, (a, first) in enumerate(predictors):
            block = first.apply_vjp(np.einsum("knr,nr->kr", weighted, partials["e" + a]))
            hessian[covariance_slice, indices[a]], hessian[indices[a], covariance_slice] = (
                block,
                block.T,
            )
            for b, second in predictors[k:]:
                block = second.apply_vjp(
                    first.compute_row_gradients(np.einsum("nr,nr->r", weights, partials[a + b])).T
                )
                hessian[np.ix_(indices[a], indices[b])] = block
                hessian[np.ix_(indices[b], indices[a])] = block.T
        weighted *= partials["ee"]
        hessian[covariance_slice, covariance_slice] = (
            weighted.reshape(len(predictor_jacobian), -1)
            @ predictor_jacobian.reshape(len(predictor_jacobian), -1).T
        )
        return -hessian
