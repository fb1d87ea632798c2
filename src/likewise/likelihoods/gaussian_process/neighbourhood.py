"""Vecchia's approximation: an order for the points, and the earlier ones that each depends on."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from likewise.errors import TooLargeError
from likewise.likelihoods.gaussian_process.conditionals import Conditionals, map_conditionals
from likewise.likelihoods.gaussian_process.covariance import Covariance
from likewise.numerics.arrays import Array
from likewise.numerics.neighbours import compute_maxmin_order, find_earlier_neighbours
from likewise.numerics.parallel import make_rng

ORDERINGS = ("maxmin", "random", "coordinate", "given")

_MAX_LINKS, _MAX_WORK = 2.5e8, 2e12


class ConditionalSample(NamedTuple):
    """A subset of the conditional densities, with weights that make its sum estimate the total."""

    rows: Array
    neighbours: Array
    weights: Array


class InverseRoot(NamedTuple):
    """Sparse U with U'U the inverse covariance, and its derivatives, in Vecchia's order."""

    matrix: csr_array
    derivatives: list[csr_array]
    log_determinant: float
    #: The derivatives of the log of each conditional variance: (coordinates, rows).
    log_variance_derivatives: Array
    information: Array


class Neighbourhood:
    """Ordered points. Distances are measured after the kernel's axis scaling at `x`."""

    def __init__(self, covariance: Covariance, x: Array, ordering: str, seed: int | None) -> None:
        self.axis_scales = covariance.kernel.compute_axis_scales(covariance.shape(x))
        points = covariance.axes.T * self.axis_scales
        if ordering == "maxmin":
            self.order = compute_maxmin_order(points)
        elif ordering == "coordinate":
            self.order = np.lexsort(points.T)
        else:
            indices = np.arange(len(points))
            self.order = make_rng(seed).permutation(indices) if ordering == "random" else indices
        self.points = points[self.order]
        ungrouped, self.ungrouped_indices = covariance.drop_groups()
        #: In order, and without any groups.
        self.covariance = ungrouped.take(self.order)
        self._full_sample_cache: dict[int, ConditionalSample] = {}

    def sample(self, count: int, size: float = np.inf) -> ConditionalSample:
        """Select at most about `size` rows, with `count` neighbours each.

        The first rows carry most of the information on the mean and range, and are all kept.
        """
        row_count = len(self.order)
        count = min(count, row_count - 1)
        if size < row_count:
            head_count = int(size / (1 + np.log(row_count / size * 4)))
            steps = np.geomspace(head_count, row_count, int(size) - head_count + 1)
            edges = np.unique(np.r_[np.arange(head_count), steps.round().astype(int)])
            chosen = (edges[:-1] + edges[1:] - 1) // 2
            return ConditionalSample(
                chosen, find_earlier_neighbours(self.points, chosen, count), np.diff(edges)
            )
        if row_count * count > _MAX_LINKS or row_count * float(count) ** 3 > _MAX_WORK:
            raise TooLargeError(
                f"{count:,} neighbours for each of {row_count:,} points would need "
                f"{4e-9 * row_count * count:.1f} GB and "
                f"{row_count * float(count) ** 3 / 3:.0e} operations for one evaluation. "
                "Use fewer neighbours."
            )
        if count not in self._full_sample_cache:
            indices = np.arange(row_count)
            neighbours = find_earlier_neighbours(self.points, indices, count)
            self._full_sample_cache = {
                count: ConditionalSample(indices, neighbours, np.ones(row_count))
            }
        return self._full_sample_cache[count]

    def build_inverse_root(
        self, x: Array, count: int, with_derivatives: bool = False
    ) -> InverseRoot:
        """Build U at the full covariance coordinates `x`. Its columns are ordered too."""
        rows, neighbours, _ = self.sample(count)
        index = np.column_stack([neighbours, rows.astype(np.int32)])
        values = np.empty((1 + with_derivatives * len(self.ungrouped_indices), *index.shape))

        def fill(chunk: slice, conditionals: Conditionals) -> tuple[float, Array, Array]:
            derivatives = (
                conditionals.contrast_derivatives
                - conditionals.log_variance_derivatives[:, None] / 2 * conditionals.contrast
            )
            entries = np.concatenate([conditionals.contrast[None], derivatives]) / np.sqrt(
                conditionals.variance
            )
            values[:, chunk] = entries.transpose(0, 2, 1)
            return (
                np.log(conditionals.variance).sum(),
                conditionals.log_variance_derivatives,
                conditionals.information,
            )

        parts = map_conditionals(
            fill, self.covariance, x[self.ungrouped_indices], rows, neighbours, with_derivatives
        )
        logs, log_derivatives, informations = zip(*parts, strict=True)
        is_present = index >= 0
        layout = index[is_present], np.r_[0, is_present.sum(axis=1).cumsum()].astype(np.int32)
        matrices = [
            csr_array((entries[is_present], *layout), (len(rows),) * 2) for entries in values
        ]
        return InverseRoot(
            matrices[0],
            matrices[1:],
            sum(logs),
            np.hstack(log_derivatives),
            np.sum(informations, axis=0),
        )

    def estimate_divergence(self, x: Array, count: int) -> float:
        """Estimate the expected loss of log-likelihood from using only `count` neighbours."""
        if count >= len(self.order) - 1:
            return 0.0
        rows, neighbours, weights = self.sample(max(2 * count, count + 30), 400)

        def log_variances(neighbour_indices: Array) -> Array:
            logs = map_conditionals(
                lambda _, conditionals: np.log(conditionals.variance),
                self.covariance,
                x[self.ungrouped_indices],
                rows,
                neighbour_indices,
            )
            return np.concatenate(logs)

        losses = log_variances(neighbours[:, :count]) - log_variances(neighbours)
        return max(float(weights @ losses) / 2, 0.0)
