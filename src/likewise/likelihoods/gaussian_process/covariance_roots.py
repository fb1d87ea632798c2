"""A square root C of a covariance without groups: dense if that is cheap, and else Vecchia's.

Vectors run along the first axis, in the order of the data.
"""

from typing import NoReturn, Protocol

import numpy as np
from scipy.linalg import cho_solve
from scipy.sparse.linalg import spsolve_triangular

from likewise.errors import ModelError
from likewise.likelihoods.gaussian_process.covariance import Covariance
from likewise.likelihoods.gaussian_process.exact import compute_cholesky, invert_from_cholesky
from likewise.likelihoods.gaussian_process.neighbourhood import Neighbourhood
from likewise.numerics.arrays import Array


def raise_singular_covariance() -> NoReturn:
    """Raise `ModelError` for a covariance that has no Cholesky factor."""
    raise ModelError(
        "The covariance is singular at these parameters. Allow a nugget, or use a rougher kernel."
    )


class CovarianceRoot(Protocol):
    """The operations on a covariance that simulation and leave-one-out prediction need."""

    size: int

    def apply_covariance_root(self, noise: Array) -> Array:
        """Return `C @ noise`, which maps standard normals to draws."""

    def apply_root_transpose(self, rhs: Array) -> Array:
        """Return `C.T @ rhs`."""

    def solve(self, rhs: Array) -> Array:
        """Return the inverse covariance times `rhs`."""

    def compute_precision_diagonal(self) -> Array:
        """Return the diagonal of the inverse covariance."""


def draw_fields(
    root: CovarianceRoot,
    covariance: Covariance,
    x: Array,
    count: int,
    rng: np.random.Generator,
    source: Array | slice = slice(None),
) -> Array:
    """Draw (rows, count) fields plus group effects. `source` maps rows to the points of `root`."""
    groups = covariance.build_group_root(x)
    fields = root.apply_covariance_root(rng.standard_normal((root.size, count)))[source]
    return fields + groups @ rng.standard_normal((groups.shape[1], count))


class DenseRoot:
    """The Cholesky factor."""

    def __init__(self, covariance: Covariance, x: Array) -> None:
        (ungrouped, indices), self.size = covariance.drop_groups(), covariance.size
        try:
            self.lower = compute_cholesky(ungrouped.build_matrices(x[indices], 1)[0])
        except np.linalg.LinAlgError:
            raise_singular_covariance()

    def apply_covariance_root(self, noise: Array) -> Array:
        return self.lower @ noise

    def apply_root_transpose(self, rhs: Array) -> Array:
        return self.lower.T @ rhs

    def solve(self, rhs: Array) -> Array:
        return cho_solve((self.lower, True), rhs, check_finite=False)

    def compute_precision_diagonal(self) -> Array:
        return invert_from_cholesky(self.lower).diagonal()


class VecchiaRoot:
    """The inverse of Vecchia's sparse factor of the precision."""

    def __init__(self, neighbourhood: Neighbourhood, x: Array, count: int) -> None:
        with np.errstate(all="ignore"):
            self.inverse = neighbourhood.build_inverse_root(x, count).matrix
        if not np.isfinite(self.inverse.data).all():
            raise_singular_covariance()
        self.order, self.rank = neighbourhood.order, np.argsort(neighbourhood.order)
        self.size = len(self.order)

    def apply_covariance_root(self, noise: Array) -> Array:
        return spsolve_triangular(self.inverse, noise)[self.rank]

    def apply_root_transpose(self, rhs: Array) -> Array:
        return spsolve_triangular(self.inverse.T, rhs[self.order], lower=False)

    def solve(self, rhs: Array) -> Array:
        return (self.inverse.T @ (self.inverse @ rhs[self.order]))[self.rank]

    def compute_precision_diagonal(self) -> Array:
        return np.bincount(self.inverse.indices, self.inverse.data**2)[self.rank]
