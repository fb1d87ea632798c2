"""The conditional distribution of each point given its neighbours, in batches."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from likewise.likelihoods.gaussian_process.covariance import Covariance
from likewise.numerics.arrays import Array, split_rows
from likewise.numerics.parallel import map_chunks

_ENTRIES_PER_CHUNK = 170_000


class Conditionals(NamedTuple):
    """Points along the last axis. Derivatives run over the covariance's coordinates first."""

    #: The neighbours and then the point itself, (m + 1, points).
    members: Array
    #: The combination of those values that is the innovation. It ends in 1.
    contrast: Array
    variance: Array
    contrast_derivatives: Array
    log_variance_derivatives: Array
    #: Scores whose products, summed over the second axis, are the expected information.
    information_roots: Array

    @property
    def information(self) -> Array:
        return np.einsum("kib,lib->kl", self.information_roots, self.information_roots)


def map_conditionals[Result](
    function: Callable[[slice, Conditionals], Result],
    covariance: Covariance,
    x: Array,
    rows: Array,
    neighbours: Array,
    with_derivatives: bool = False,
) -> list[Result]:
    """Apply `function` to each chunk of `rows`, ignoring groups. A neighbour of -1 is absent."""

    def run(chunk: slice) -> Result:
        index = np.vstack([neighbours[chunk].T, rows[chunk]]).astype(np.intp, order="C")
        return function(chunk, _compute_conditionals(covariance, x, index, with_derivatives))

    chunk_size = 32 * max(1, _ENTRIES_PER_CHUNK // (neighbours.shape[1] + 1) ** 2 // 32)
    return map_chunks(run, split_rows(len(rows), chunk_size))


def _compute_conditionals(
    covariance: Covariance, x: Array, index: Array, with_derivatives: bool
) -> Conditionals:
    from likewise.numerics.linalg import batched_cholesky

    size, count = index.shape
    if count % batched_cholesky.SIMD_WIDTH:
        padded = np.pad(index, ((0, 0), (0, -count % batched_cholesky.SIMD_WIDTH)), "edge")
        result = _compute_conditionals(covariance, x, padded, with_derivatives)
        return Conditionals(*(array[..., :count] for array in result))
    is_present = index >= 0
    index = np.where(is_present, index, index[-1])
    delta = np.empty((len(covariance.axes), size * (size - 1) // 2, count))
    batched_cholesky.compute_differences(covariance.axes.take(index, 1), delta)
    lower_triangle, derivatives = covariance.kernel.correlation(delta, covariance.shape(x))
    kernel_derivatives = np.array(derivatives) if with_derivatives else delta[:0]
    if not is_present.all():
        is_linked = is_present[np.array(np.tril_indices(size, -1))].all(axis=0)
        lower_triangle, kernel_derivatives = (
            lower_triangle * is_linked,
            kernel_derivatives * is_linked,
        )

    # Everything is in units of the field's variance.
    nugget, (variance, variance_derivative) = (
        covariance.compute_nugget_variance(x),
        covariance.field.power(x[0]),
    )
    variance = max(variance, 1e-11 * nugget)
    noise = covariance.noise[index] / variance
    diagonal, contrast = 1 + covariance.jitter + nugget * noise, np.empty(index.shape)
    information_roots, contrast_derivatives = np.zeros((2, len(x) * with_derivatives, size, count))
    nugget_derivative = (
        covariance.nugget.power(x[-1])[1] if covariance.nugget and with_derivatives else 0.0
    )
    if nugget_derivative:
        information_roots[-1] = nugget_derivative * noise
    batched_cholesky.regress_last(
        lower_triangle,
        diagonal,
        kernel_derivatives,
        contrast,
        contrast_derivatives[1:],
        information_roots[1:],
    )
    residual_variance = diagonal[-1]
    # Scaling the field and the nugget together changes only the conditional variance.
    if nugget_derivative:
        ratio = -variance_derivative / variance * nugget / nugget_derivative
        information_roots[0], contrast_derivatives[0] = (
            ratio * information_roots[-1],
            ratio * contrast_derivatives[-1],
        )
    log_derivatives = information_roots[:, -1] / residual_variance
    log_derivatives[:1] += variance_derivative / variance
    information_roots /= np.sqrt(residual_variance)
    information_roots[:, -1] = log_derivatives * np.sqrt(0.5)
    return Conditionals(
        index,
        contrast,
        variance * residual_variance,
        contrast_derivatives,
        log_derivatives,
        information_roots,
    )
