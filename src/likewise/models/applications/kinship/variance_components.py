"""Variance components of a trait, and the correlations that they imply between relatives."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from likewise.errors import DataError
from likewise.likelihoods.composite.components import check_pair_count
from likewise.models.applications.copula.dependence import MAX_CORRELATION, Dependence, bin_values
from likewise.numerics.arrays import Array
from likewise.numerics.parameters import Block, Box


class KinshipDependence(Dependence):
    """A correlation matrix that sums each variance proportion times its relationship matrix.

    The features are the identity, and then each matrix minus the identity. If `constrained`, the
    coordinates are stick-breaking fractions, so that each proportion is zero on a face of the box.
    Otherwise the coordinates are the proportions.
    """

    label = "Relatedness"
    #: Names for values of the relatedness.
    relatedness_labels: Mapping[str, str] = {}

    def __init__(
        self, matrices: Mapping[str, sparse.csr_array], components: str, constrained: bool
    ) -> None:
        self.components, self.constrained = components, constrained
        self.matrices, self.relatedness = [matrices[k] for k in components], matrices["A"]
        links = sum(abs(matrix) for matrix in matrices.values())
        self.groups = connected_components(links, directed=False)[1].astype(np.intp)
        self.related_pairs = sparse.triu(links, 1, "coo")
        if not self.related_pairs.nnz:
            raise DataError("No two of the rows used are related, so there is nothing to share.")
        shared = [sparse.triu(matrix, 1, "csr") for matrix in self.matrices]
        products = [[a.multiply(b).sum() for a in shared] for b in shared]
        if components and np.linalg.matrix_rank(products, rtol=1e-10) < len(components):
            raise DataError(
                f"These relatives cannot tell apart the components {', '.join(components)} and E. "
                "That needs several kinds of pair, such as MZ and DZ twins, or components='AE'."
            )
        self.start, self.has_fixed_eigenvectors = (
            np.full(len(components), 0.25),
            len(components) == 1,
        )

    def build_pairs(self) -> Array:
        check_pair_count(self.related_pairs.nnz)
        return np.array(self.related_pairs.coords, np.intp)

    def compute_features(self, first: Array, second: Array) -> Array:
        is_diagonal = (first == second).astype(float)
        return np.column_stack(
            [is_diagonal, *(m[first, second] - is_diagonal for m in self.matrices)]
        )

    def compute_proportions(self, x: Array) -> tuple[Array, Array]:
        """Return the variance proportions and their Jacobian (coordinates, proportions)."""
        if not self.constrained or len(x) < 2:
            return x, np.eye(len(x))
        return np.array([x[0] * (1 - x[1]), x[1]]), np.array([[1 - x[1], 0], [-x[0], 1]])

    def compute_correlations(self, features: Array, x: Array) -> tuple[Array, Array]:
        proportions, jacobian = self.compute_proportions(x)
        return features @ np.append(1, proportions), jacobian @ features[:, 1:].T

    def classify_pairs(self, members: Array) -> tuple[Array, Sequence[str]]:
        codes, names = bin_values(self.relatedness[members[0], members[1]])
        return codes, [self.relatedness_labels.get(name, name) for name in names]


class VarianceComponents(Block):
    """The variances, from log sigma and the proportions; or only the proportions of a liability."""

    def __init__(self, dependence: KinshipDependence, variance_scale: float | None) -> None:
        self.dependence, self.variance_scale, self.first_proportion_index = (
            dependence,
            variance_scale,
            int(variance_scale is not None),
        )
        components, is_constrained = dependence.components, dependence.constrained
        self.names = (
            [f"var_{k}" for k in components + "E"]
            if variance_scale
            else [f"{k.lower()}2" for k in components]
        )
        box = [[-np.inf, np.inf]] * self.first_proportion_index
        box += [[0, MAX_CORRELATION] if is_constrained else [-np.inf, np.inf]] * len(components)
        self.lower, self.upper = np.reshape(box, (-1, 2)).T
        limits = [0, np.inf if variance_scale else 1] if is_constrained else [-np.inf, np.inf]
        self.limits = np.tile(np.array(limits, float), (len(self.names), 1))
        if variance_scale:
            self.limits[-1, 0] = 0

    def compute_proportion(self, component: str, x: Array) -> float:
        """Return one component's proportion, from a vector `x` that ends with this block."""
        components = self.dependence.components
        proportions = self._compute_all_proportions(x[len(x) - len(components) :])
        return (
            float(proportions[(components + "E").index(component)])
            if component in components + "E"
            else 0.0
        )

    def to_natural(self, x: Array) -> Array:
        proportions = self._compute_all_proportions(x[self.first_proportion_index :])
        return (
            proportions * self.variance_scale * np.exp(2 * x[0])
            if self.variance_scale
            else proportions[:-1]
        )

    def to_working(self, values: Array) -> Array:
        proportions = values[:-1] / values.sum() if self.variance_scale else values.copy()
        if self.dependence.constrained:
            if proportions.sum() > 1 + 1e-12:
                return np.full(len(values), np.nan)
            if len(proportions) == 2:
                proportions[0] /= max(1 - proportions[1], 1e-300)
            proportions = np.minimum(proportions, MAX_CORRELATION)
        return (
            np.append(np.log(values.sum() / self.variance_scale) / 2, proportions)
            if self.variance_scale
            else proportions
        )

    def get_fixing_bounds(self, index: int, value: float) -> Box | None:
        count, is_constrained = len(self.dependence.components), self.dependence.constrained
        if index == count:
            return {1: (MAX_CORRELATION,) * 2} if value == 0 and is_constrained and count else None
        if value == 0 or (not self.variance_scale and (index == count - 1 or not is_constrained)):
            return {self.first_proportion_index + index: (min(value, self.upper[-1]),) * 2}
        return None

    def _compute_all_proportions(self, x: Array) -> Array:
        """Return all proportions, with that of E last."""
        x = np.where(x == MAX_CORRELATION, 1, x)
        proportions = self.dependence.compute_proportions(x)[0]
        return np.append(
            proportions, np.prod(1 - x) if self.dependence.constrained else 1 - proportions.sum()
        )
