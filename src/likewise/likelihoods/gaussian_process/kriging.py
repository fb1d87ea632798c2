"""The field, and any group effects, at new rows given the data."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.sparse import csr_array, sparray, vstack
from scipy.sparse.linalg import spsolve_triangular

from likewise.distributions.kernels.space import find_distinct_points
from likewise.likelihoods.gaussian_process.conditionals import Conditionals, map_conditionals
from likewise.likelihoods.gaussian_process.covariance import Covariance
from likewise.likelihoods.gaussian_process.covariance_roots import DenseRoot
from likewise.numerics.arrays import Array, split_rows
from likewise.numerics.neighbours import (
    build_kd_tree,
    compute_maxmin_order,
    find_earlier_neighbours,
    query_nearest,
)

#: The most new sites that are simulated with a dense covariance.
_DENSE_DRAWS = 2000
_CHUNK_SIZE = 4_000_000


class KrigingPrediction(NamedTuple):
    """The predicted field at some points."""

    mean: Array
    #: The gradient of the mean in the working coefficients, (rows, coefficients).
    jacobian: Array
    #: The variance conditional on the coefficients.
    variance: Array


@dataclass
class FieldPosterior:
    """The posterior at a set of source points, from which the field elsewhere is predicted.

    The sources are the noisy residuals of a Gaussian response, or else the latent field itself.
    The columns of `values` and `effects` are the mean, its derivative in each
    coefficient, and then a joint square root of the covariance.
    """

    #: The covariance of the sources, without groups, and its coordinates.
    covariance: Covariance
    x: Array
    values: Array
    #: The standardised group effects.
    effects: Array
    coefficient_count: int
    #: Each new point is conditioned on this many sources, or on all of them if `is_dense`.
    neighbours: int
    is_dense: bool

    def predict(self, points: Array, loadings: sparray) -> KrigingPrediction:
        """Predict at `points`. `loadings` (rows, effects) maps the group effects to the rows."""
        p, width = self.coefficient_count, self.values.shape[1]
        prediction = KrigingPrediction(
            np.empty(len(points)), np.empty((len(points), p)), np.empty(len(points))
        )
        for rows in split_rows(len(points), _CHUNK_SIZE // max(width, self._source_count)):
            table, variance = self._apply_kriging_weights(points[rows], self.values)
            table += loadings[rows] @ self.effects
            prediction.mean[rows], prediction.jacobian[rows] = table[:, 0], table[:, 1 : 1 + p]
            prediction.variance[rows] = variance + np.square(table[:, 1 + p :]).sum(axis=1)
        return prediction

    def draw_deviations(
        self, points: Array, loadings: sparray, count: int, rng: np.random.Generator
    ) -> Array:
        """Draw joint deviations (rows, count) from the mean, given the coefficients."""
        roots = slice(1 + self.coefficient_count, None)
        mixing = rng.standard_normal((self.values[:, roots].shape[1], count))
        sites, site = find_distinct_points(points)
        field = self._draw_innovations(sites, rng.standard_normal((len(sites), count)))
        if len(mixing):
            sources = self.values[:, roots] @ mixing
            for rows in split_rows(len(sites), _CHUNK_SIZE // self._source_count):
                field[rows] += self._apply_kriging_weights(sites[rows], sources)[0]
        return field[site] + loadings @ (self.effects[:, roots] @ mixing)

    @property
    def _source_count(self) -> int:
        return self.covariance.size if self.is_dense else self.neighbours

    @cached_property
    def _lower(self) -> Array:
        return DenseRoot(self.covariance, self.x).lower

    @cached_property
    def _axis_scales(self) -> Array | float:
        return self.covariance.kernel.compute_axis_scales(self.covariance.shape(self.x))

    @cached_property
    def _tree(self) -> object:
        return build_kd_tree(self.covariance.axes.T * self._axis_scales)

    def _append_points(self, points: Array, jitter: float = 0.0) -> Covariance:
        """Return the covariance of the sources and then `points`, which have no noise."""
        sources = self.covariance
        return replace(
            sources,
            axes=np.hstack([sources.axes, points.T]),
            noise=np.r_[sources.noise, np.zeros(len(points))],
            jitter=max(sources.jitter, jitter),
        )

    def _whiten_cross_covariance(self, points: Array) -> Array:
        """Return the covariances of the sources with `points`, whitened on the sources' side."""
        sources, kernel = self.covariance, self.covariance.kernel
        cross = np.empty((len(points), sources.size))
        for rows in split_rows(len(points), 1 + 40_000 // sources.size):
            delta = points.T[:, rows, None] - sources.axes[:, None]
            cross[rows] = kernel.correlation(delta, sources.shape(self.x))[0]
        return solve_triangular(self._lower, cross.T * self._variance, lower=True)

    @property
    def _variance(self) -> float:
        return self.covariance.field.power(self.x[0])[0]

    def _apply_kriging_weights(self, points: Array, values: Array) -> tuple[Array, Array]:
        """Apply the kriging weights to `values`; also return the conditional variance."""
        if self._variance == 0:
            return np.zeros((len(points), values.shape[1])), np.zeros(len(points))
        if self.is_dense:
            cross = self._whiten_cross_covariance(points)
            projected = cross.T @ solve_triangular(self._lower, values, lower=True)
            return projected, np.maximum(self._variance - np.square(cross).sum(axis=0), 0)
        neighbours = query_nearest(self._tree, points * self._axis_scales, self.neighbours)
        weights, variance = self._compute_contrasts(self._append_points(points), neighbours)
        return -weights[:, : len(values)] @ values, variance

    def _compute_contrasts(
        self, extended: Covariance, neighbours: Array
    ) -> tuple[csr_array, Array]:
        """Return the innovation contrast and variance of each new point."""

        def to_sparse(chunk: slice, conditionals: Conditionals) -> tuple[csr_array, Array]:
            size, count = conditionals.members.shape
            layout = (
                conditionals.contrast.T.ravel(),
                conditionals.members.T.ravel(),
                size * np.arange(count + 1),
            )
            return csr_array(layout, (count, extended.size)), conditionals.variance

        rows = np.arange(self.covariance.size, extended.size)
        with np.errstate(invalid="ignore"):
            parts = map_conditionals(to_sparse, extended, self.x, rows, neighbours)
        matrices, variances = zip(*parts, strict=True)
        return vstack(matrices, format="csr"), np.fmax(np.concatenate(variances), 0)

    def _draw_innovations(self, sites: Array, noise: Array) -> Array:
        """Draw the part of the field at `sites` that the sources do not explain."""
        size = self.covariance.size
        if self._variance == 0:
            return 0 * noise
        if self.is_dense and len(sites) <= _DENSE_DRAWS:
            prior_covariance = (
                self._append_points(sites)
                .take(size + np.arange(len(sites)))
                .build_matrices(self.x, 1)[0]
            )
            cross = self._whiten_cross_covariance(sites)
            variances, eigenvectors = np.linalg.eigh(prior_covariance - cross.T @ cross)
            return eigenvectors * np.sqrt(np.maximum(variances, 0)) @ noise
        order = compute_maxmin_order(sites * self._axis_scales)
        extended = self._append_points(sites[order], jitter=1e-10)
        rows = np.arange(size, extended.size)
        neighbours = find_earlier_neighbours(
            extended.axes.T * self._axis_scales, rows, self.neighbours
        )
        contrasts, variance = self._compute_contrasts(extended, neighbours)
        noise[order] = spsolve_triangular(contrasts[:, size:], np.sqrt(variance)[:, None] * noise)
        return noise
