"""A latent field with Vecchia's sparse precision, for Laplace's method on many sites."""

from functools import cached_property, reduce

import numpy as np
from scipy.sparse import csr_array, tril
from scipy.sparse.linalg import LinearOperator, cg, spsolve_triangular

from likewise.likelihoods.gaussian_process.covariance import Covariance
from likewise.likelihoods.gaussian_process.neighbourhood import Neighbourhood
from likewise.likelihoods.gaussian_process.vecchia import compute_approximation_error
from likewise.likelihoods.latent_gaussian.effects import EffectDerivatives, Traces
from likewise.likelihoods.latent_gaussian.fields.effects import Loadings, to_reference_scale
from likewise.numerics.arrays import Array
from likewise.numerics.linalg.sparse import Pattern, SparseCholesky

#: More conjugate gradient iterations than this cost more than a new factorisation.
_MAX_CG_ITERATIONS = 15


class SparseStructure:
    """The sparsity pattern of the latents' curvature. Sites are numbered in Vecchia's order."""

    def __init__(
        self,
        covariance: Covariance,
        neighbourhood: Neighbourhood,
        neighbour_count: int,
        site: Array,
    ) -> None:
        self.covariance, self.neighbourhood, self.neighbour_count = (
            covariance,
            neighbourhood,
            neighbour_count,
        )
        self.site = np.argsort(neighbourhood.order)[site]
        #: The last factor, which is a good preconditioner for the next curvature.
        self.last_factor: SparseCholesky | None = None
        loadings = Loadings(covariance, self.site, np.ones(covariance.parameters.size))
        self.size, latent_pairs = loadings.size, loadings.latent_pairs
        rows, neighbours, _ = neighbourhood.sample(neighbour_count)
        index = np.column_stack([np.where(neighbours < 0, rows[:, None], neighbours), rows])
        links = _build_incidence(index, len(rows))
        self.prior_coordinates = tril(links.T @ links, format="coo").coords
        keys = (
            self._encode_pairs(*self.prior_coordinates),
            self._encode_pairs(*latent_pairs),
            self._encode_pairs(*np.diag_indices(self.size)),
        )
        unique, slots = np.unique(np.concatenate([k.ravel() for k in keys]), return_inverse=True)
        self.prior_slots, row_slots, diagonal = np.split(
            slots, np.cumsum([k.size for k in keys[:2]])
        )
        self.row_slots, self.group_slots = (
            row_slots.reshape(latent_pairs[0].shape),
            diagonal[len(rows) :],
        )
        self.rows, self.columns = np.divmod(unique, self.size)
        # A group lies at the centre of its rows.
        members = _build_incidence(loadings.index, self.size).T
        locations = members @ neighbourhood.points[self.site] / members.sum(axis=1)[:, None]
        self.pattern = Pattern(self.rows, self.columns, locations)

    def _encode_pairs(self, i: Array, j: Array) -> Array:
        return np.maximum(i, j).astype(np.int64) * self.size + np.minimum(i, j)

    def make_effects(self, x: Array) -> SparseEffects:
        return SparseEffects(self, x)


def _build_incidence(index: Array, size: int) -> csr_array:
    pointers = index.shape[1] * np.arange(len(index) + 1)
    return csr_array((np.ones(index.size, np.float32), index.ravel(), pointers), (len(index), size))


class SparseEffects:
    """The `Effects` of a sparse field at one value of its parameters."""

    def __init__(self, structure: SparseStructure, x: Array) -> None:
        self.structure, self.size = structure, structure.size
        self.loadings = Loadings(structure.covariance, structure.site, x)
        self.site_count, self._reference_x = (
            self.loadings.site_count,
            to_reference_scale(structure.covariance, x),
        )
        self.root = structure.neighbourhood.build_inverse_root(
            self._reference_x, structure.neighbour_count, with_derivatives=True
        )
        self.log_determinant = -self.root.log_determinant

    def values(self, u: Array) -> Array:
        """Return `u` with the sites restored to their original order."""
        values = u.copy()
        values[self.structure.neighbourhood.order] = u[: self.site_count]
        return values

    def apply_design(self, u: Array) -> Array:
        return self.loadings.matrix @ u

    def apply_design_transpose(self, r: Array) -> Array:
        return self.loadings.matrix.T @ r

    def apply_precision(self, u: Array) -> Array:
        root = self.root.matrix
        return np.concatenate([root.T @ (root @ u[: self.site_count]), u[self.site_count :]])

    def apply_covariance(self, rhs: Array) -> Array:
        root = self.root.matrix
        half = spsolve_triangular(root.T, rhs[: self.site_count], lower=False)
        return np.concatenate([spsolve_triangular(root, half), rhs[self.site_count :]])

    @cached_property
    def _prior_entries(self) -> Array:
        structure, root = self.structure, self.root.matrix
        entries = np.zeros(structure.pattern.count)
        entries[structure.prior_slots] = _get_entries(root.T @ root, *structure.prior_coordinates)
        entries[structure.group_slots] = 1
        return entries

    def compute_cholesky(self, weights: Array) -> SparseCholesky:
        structure, products = self.structure, self.loadings.compute_row_products(weights)
        added = np.bincount(structure.row_slots.ravel(), products.ravel(), structure.pattern.count)
        added[structure.rows != structure.columns] /= 2
        structure.last_factor = SparseCholesky(structure.pattern, self._prior_entries + added)
        return structure.last_factor

    def factorize(self, weights: Array) -> LazyFactor | None:
        if not np.isfinite(self.log_determinant + weights.sum()):
            return None
        factor = LazyFactor(self, weights)
        try:
            return factor if weights.min() >= 0 or factor.exact else None
        except np.linalg.LinAlgError:
            return None

    def compute_derivatives(self, u: Array, r: Array) -> EffectDerivatives:
        predictor = np.array([derivative @ u for derivative in self.loadings.derivatives])
        latent_gradient = np.array([derivative.T @ r for derivative in self.loadings.derivatives])
        prior, root, field = np.zeros_like(latent_gradient), self.root.matrix, u[: self.site_count]
        whitened = root @ field
        for k, derivative in enumerate(self.root.derivatives[1:], 1):
            whitened_derivative = derivative @ field
            latent_gradient[k, : self.site_count] = -(
                derivative.T @ whitened + root.T @ whitened_derivative
            )
            prior[k, : self.site_count] = -whitened * whitened_derivative
        return EffectDerivatives(predictor.T, latent_gradient.T, prior.T)

    def compute_traces(self, factor: LazyFactor, weights: Array) -> Traces:
        structure, inverse = self.structure, factor.inverse_entries
        traces = self.loadings.compute_traces(inverse[structure.row_slots], weights)
        i, j = structure.prior_coordinates
        lower = csr_array(
            (inverse[structure.prior_slots] / (1 + (i == j)), (i, j)), (self.site_count,) * 2
        )
        posterior = lower + lower.T
        for k, derivative in enumerate(self._half_precision_derivatives, 1):
            product = derivative.multiply(posterior.T)
            traces.derivatives[0, k] = (
                -self.root.log_variance_derivatives[k].sum() / 2 - product.sum()
            )
        return traces

    def sum_correlation_powers(self, factor: LazyFactor, values: Array, power: int) -> float:
        """Return the sum as for dense effects, neglecting correlations outside the pattern."""
        structure, (i, j) = self.structure, self.structure.prior_coordinates
        covariances, variances = (
            factor.inverse_entries[structure.prior_slots],
            np.empty(self.site_count),
        )
        variances[i[i == j]] = covariances[i == j]
        totals = np.bincount(structure.site, values) / variances ** (power / 2)
        return float(
            (totals[i] * totals[j] * (2 - (i == j))) @ reduce(np.multiply, [covariances] * power)
        )

    def estimate_prior_error(self, effective_count: float) -> float:
        """Return Vecchia's error, scaled by the fraction of latents that the data determine."""
        return compute_approximation_error(
            self._divergence * np.clip(effective_count / self.site_count, 0, 1)
        )

    @cached_property
    def _divergence(self) -> float:
        return self.structure.neighbourhood.estimate_divergence(
            self._reference_x, self.structure.neighbour_count
        )

    @cached_property
    def _half_precision_derivatives(self) -> list[csr_array]:
        """Half of each derivative in the kernel's coordinates. The other is its transpose."""
        return [self.root.matrix.T @ derivative for derivative in self.root.derivatives[1:]]


def _get_entries(symmetric: csr_array, i: Array, j: Array) -> Array:
    symmetric.sum_duplicates()  # Sorted rows are searched by bisection.
    return symmetric[i, j]


class LazyFactor:
    """The curvature, factorised only if its determinant is needed or iteration is too slow."""

    error = 0.0

    def __init__(self, effects: SparseEffects, weights: Array) -> None:
        self.effects, self.weights = effects, weights

    @cached_property
    def exact(self) -> SparseCholesky:
        return self.effects.compute_cholesky(self.weights)

    @cached_property
    def inverse_entries(self) -> Array:
        return self.exact.compute_selected_inverse()

    @property
    def log_determinant(self) -> float:
        return self.exact.log_determinant

    def apply_covariance_root(self, noise: Array) -> Array:
        return self.exact.apply_covariance_root(noise)

    def solve(self, rhs: Array) -> Array:
        effects, last_factor = self.effects, self.effects.structure.last_factor
        if last_factor is None or rhs.ndim > 1 or "exact" in vars(self):
            return self.exact.solve(rhs)

        def matvec(u: Array) -> Array:
            return effects.apply_precision(u) + effects.apply_design_transpose(
                self.weights * effects.apply_design(u)
            )

        curvature, preconditioner = (
            LinearOperator((effects.size,) * 2, function, dtype=float)
            for function in (matvec, last_factor.solve)
        )
        solution, failed = cg(
            curvature, rhs, rtol=1e-3, maxiter=_MAX_CG_ITERATIONS, M=preconditioner
        )
        return self.exact.solve(rhs) if failed else solution
