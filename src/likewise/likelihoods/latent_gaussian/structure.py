"""All the random terms of a model as one sparse design, and its algebra."""

from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import combinations, combinations_with_replacement, pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from likewise.errors import TooLargeError
from likewise.likelihoods.latent_gaussian.autoregression import AR1Precision
from likewise.likelihoods.latent_gaussian.effects import EffectDerivatives, Traces
from likewise.likelihoods.latent_terms import LatentTerm, SeriesTerm, TermPosterior
from likewise.numerics.arrays import Array, make_slices
from likewise.numerics.linalg.elimination import (
    SparseFactorization,
    SparseLayout,
    encode_pair,
    plan_elimination,
    sort_unique,
)
from likewise.numerics.linalg.iterative import IterativeLayout
from likewise.numerics.parallel import make_rng

_MAX_CORRELATIONS = 1_000_000


class Loading(NamedTuple):
    """One summand, `x[coordinate] * design`, of the multiplier of a row's latent in `column`."""

    coordinate: int
    column: int
    design: Array


class LatentStructure:
    """The sparse design of `terms`, in which each row has one latent in each column.

    Columns with more levels come first, which is the best elimination order. Latents are numbered
    column by column.
    """

    def __init__(self, terms: Sequence[LatentTerm], rows: Array | slice = slice(None)) -> None:
        self.terms = list(terms)
        #: For each term: its covariance coordinates, its latents and its first column.
        self.coordinates = make_slices([term.size for term in terms])
        self.latents, self.first_columns = [slice(0)] * len(terms), [0] * len(terms)
        self.parameter_count, self.size = self.coordinates[-1].stop, 0
        self.loadings: list[Loading] = []
        self.counts: list[int] = []
        index: list[Array] = []
        for k in sorted(range(len(terms)), key=lambda k: -terms[k].count):
            term, self.first_columns[k] = terms[k], len(index)
            self.loadings += [
                Loading(
                    self.coordinates[k].start + coordinate,
                    len(index) + column,
                    term.design[rows, effect],
                )
                for coordinate, (effect, column) in enumerate(zip(*term.root_indices, strict=True))
            ]
            self.latents[k] = slice(self.size, self.size + term.width * term.count)
            for _ in range(term.width):
                index.append(term.codes[rows] + self.size)
                self.counts.append(term.count)
                self.size += term.count
        #: The latent of each column of each row: (columns, rows).
        self.index = np.array(index)
        self.series = [(k, t) for k, t in enumerate(terms) if isinstance(t, SeriesTerm)]
        links = [self.latents[k].start + term.linked_indices for k, term in self.series]
        #: The latents that are correlated with the one before them.
        self.linked_indices = np.concatenate([np.empty(0, np.intp), *links])

    def make_effects(self, x: Array) -> GroupEffects:
        """Return the effects at the covariance coordinates `x`."""
        return GroupEffects(self, x)

    def with_seed(self, seed: int | None) -> LatentStructure:
        """Return the structure with random probes from `seed`, if its layout uses any."""
        if seed == 0 or not isinstance(self.layout, IterativeLayout):
            return self
        return self.with_iterative_layout(seed)

    def with_iterative_layout(self, seed: int | None) -> LatentStructure:
        """Return a copy that uses iterative solves and random probes instead of a factor."""
        clone = LatentStructure(self.terms)
        clone.keys, clone.layout = (
            self.keys,
            IterativeLayout(self.stages, self.keys, make_rng(seed)),
        )
        return clone

    def build_ar1_precision(self, x: Array) -> AR1Precision | None:
        if not self.series:
            return None
        phi, phi_jacobian = np.zeros(self.size - 1), np.zeros((len(x), self.size - 1))
        for k, term in self.series:
            indices, coordinates = (
                self.latents[k].start + term.linked_indices - 1,
                self.coordinates[k],
            )
            phi[indices], phi_jacobian[coordinates.start + 1, indices] = term.compute_correlations(
                x[coordinates], term.gaps
            )
        return AR1Precision(phi, phi_jacobian)

    def split_by_term(self, u: Array) -> list[Array]:
        """Split `u` into the latents of each term, each of shape (count, width)."""
        return [
            u[term_slice].reshape(t.width, -1).T
            for t, term_slice in zip(self.terms, self.latents, strict=True)
        ]

    @property
    def stages(self) -> Array:
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def keys(self) -> Array:
        """The pairs of latents that have an entry in the curvature."""
        pairs = [*combinations(self.index, 2), (self.linked_indices - 1, self.linked_indices)]
        return sort_unique(np.concatenate([encode_pair(i, j, self.size) for i, j in pairs]))

    @cached_property
    def layout(self) -> SparseLayout:
        try:
            return plan_elimination(self.stages, self.keys)
        except TooLargeError:
            return IterativeLayout(self.stages, self.keys, make_rng(0))

    @cached_property
    def product_entries(self) -> dict[tuple[int, int], Array]:
        """For each pair of columns, the curvature entry to which each row contributes."""
        pairs = combinations_with_replacement(range(len(self.index)), 2)
        return {
            (a, b): self.layout.get_entry_indices(self.index[a], self.index[b]) for a, b in pairs
        }

    @cached_property
    def diagonal_entries(self) -> Array:
        return self.layout.get_entry_indices(np.arange(self.size), np.arange(self.size))

    @cached_property
    def link_entries(self) -> Array:
        return self.layout.get_entry_indices(self.linked_indices - 1, self.linked_indices)

    @cached_property
    def patterns(self) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        """Indices and row pointers of the design, and of the rows' products."""

        def pattern(indices: Array) -> tuple[Array, Array]:
            pointers = np.arange(0, indices.size + 1, len(indices), dtype=np.int32)
            return indices.T.astype(np.int32, order="C").ravel(), pointers

        return pattern(self.index), pattern(np.array(list(self.product_entries.values())))

    @cached_property
    def is_nested(self) -> bool:
        """Whether each column's groups lie within those of the next, with no series among them."""
        parent = np.empty(self.size, np.intp)
        for inner, outer in pairwise(self.index):
            parent[inner] = outer
            if (parent[inner] != outer).any():
                return False
        return not self.series

    @cached_property
    def components(self) -> Array:
        """The independent block of each latent."""
        if self.is_nested:
            block = np.empty(self.size, np.intp)
            block[self.index] = self.index[-1] - (self.size - self.counts[-1])
            return block
        from scipy.sparse.csgraph import connected_components

        pairs = np.divmod(self.keys, self.size)
        graph = sparse.csr_array((np.ones(len(self.keys)), pairs), (self.size, self.size))
        return connected_components(graph, directed=False)[1].astype(np.intp)

    @cached_property
    def units(self) -> Array:
        """The independent block of each row."""
        return self.components[self.index[0]]


class GroupEffects:
    """The `Effects` of grouping terms and series."""

    def __init__(self, structure: LatentStructure, x: Array) -> None:
        self.structure, self.size, self.ar1_precision = (
            structure,
            structure.size,
            structure.build_ar1_precision(x),
        )
        #: What multiplies the latent of each column of each row: (columns, rows).
        self.values: Array = np.zeros(structure.index.shape)
        for coordinate, column, design in structure.loadings:
            self.values[column] += x[coordinate] * design
        self.log_determinant = (
            float(self.ar1_precision.compute_log_determinant()) if self.ar1_precision else 0.0
        )

    @cached_property
    def design(self) -> sparse.csr_array:
        shape = self.values.shape[1], self.size
        return sparse.csr_array((self.values.T.ravel(), *self.structure.patterns[0]), shape)

    @cached_property
    def _design_transpose(self) -> sparse.csc_array:
        return self.design.T

    @cached_property
    def _products(self) -> sparse.csc_array:
        structure = self.structure
        products = np.empty((self.values.shape[1], len(structure.product_entries)))
        for (a, b), product in zip(structure.product_entries, products.T, strict=True):
            np.multiply(self.values[a], self.values[b], out=product)
        shape = structure.layout.length, len(products)
        return sparse.csc_array((products.ravel(), *structure.patterns[1]), shape)

    def apply_design(self, u: Array) -> Array:
        return self.design @ u

    def apply_design_transpose(self, r: Array) -> Array:
        return self._design_transpose @ r

    def apply_precision(self, u: Array) -> Array:
        return self.ar1_precision.apply_precision(u.T).T if self.ar1_precision else u

    def apply_covariance(self, rhs: Array) -> Array:
        return self.ar1_precision.apply_covariance(rhs) if self.ar1_precision else rhs

    def draw(self, n: int, rng: np.random.Generator) -> Array:
        """Return the linear predictor terms (n, rows) of `n` draws of the latents."""
        u = rng.standard_normal((n, self.size))
        return self.apply_design(
            (self.ar1_precision.apply_covariance_root(u) if self.ar1_precision else u).T
        ).T

    def factorize(self, weights: Array) -> SparseFactorization | None:
        structure, entries = self.structure, self._products @ weights
        entries[structure.diagonal_entries] += 1
        if self.ar1_precision:
            entries[structure.diagonal_entries[1:]] += self.ar1_precision.diagonal_increment
            entries[structure.diagonal_entries[:-1]] += self.ar1_precision.diagonal_increment
            entries[structure.link_entries] -= self.ar1_precision.coupling[
                structure.linked_indices - 1
            ]
        return structure.layout.factor(entries)

    def compute_derivatives(self, u: Array, r: Array) -> EffectDerivatives:
        structure, k = self.structure, self.structure.parameter_count
        predictor = np.zeros((k, len(r)))
        latent_gradient, prior = np.zeros((2, k, self.size))
        latent = u[structure.index]
        for coordinate, column, design in structure.loadings:
            np.multiply(design, latent[column], out=predictor[coordinate])
            latent_gradient[coordinate] = np.bincount(
                structure.index[column], design * r, self.size
            )
        if self.ar1_precision:
            latent_gradient -= self.ar1_precision.differentiate_precision(u)
            prior[:, 1:] = (
                self.ar1_precision.phi_jacobian
                * self.ar1_precision.differentiate_quadratic_form(u**2, u[1:] * u[:-1])
            )
        return EffectDerivatives(predictor.T, latent_gradient.T, prior.T)

    def compute_traces(self, factor: SparseFactorization, weights: Array) -> Traces:
        structure, inverse = self.structure, factor.inverse()
        covariances = np.zeros_like(self.values)
        for (a, b), slots in structure.product_entries.items():
            entry = inverse[slots]
            covariances[a] += entry * self.values[b]
            if a != b:
                covariances[b] += entry * self.values[a]
        leverages = np.einsum("cr,cr->r", covariances, self.values)
        covariances *= weights
        derivatives = np.zeros((structure.parameter_count, self.size))
        for coordinate, column, design in structure.loadings:
            derivatives[coordinate] = -np.bincount(
                structure.index[column], design * covariances[column], self.size
            )
        if self.ar1_precision:
            subdiagonal = np.zeros(self.size - 1)
            subdiagonal[structure.linked_indices - 1] = inverse[structure.link_entries]
            phi_gradient = self.ar1_precision.differentiate_quadratic_form(
                inverse[structure.diagonal_entries], subdiagonal
            )
            derivatives[:, 1:] += self.ar1_precision.phi_jacobian * (
                phi_gradient + self.ar1_precision.coupling
            )
        return Traces(leverages, derivatives.T)

    def sum_correlation_powers(
        self, factor: SparseFactorization, values: Array, power: int
    ) -> float:
        """Return the sum of v_i v_j r_ij^power over rows, for the posterior correlations r of their
        effects. With many rows, the sum over i is estimated from a fixed sample.
        """
        count = len(values)
        subset = make_rng(0).permutation(count)[: max(50, _MAX_CORRELATIONS // count)]
        scale = np.sqrt(self.compute_traces(factor, 0 * values).leverages + 1e-300)
        correlations = self.apply_design(factor.solve(self.design[subset].toarray().T))
        correlations /= np.outer(scale, scale[subset])
        correlations = reduce(np.multiply, [correlations] * power)  # Many times faster than `**`.
        correlations[subset, np.arange(len(subset))] = 0
        return float(values @ values + values @ correlations @ values[subset] * count / len(subset))

    def estimate_prior_error(self, resolved: float) -> float:
        """Return 0, since the prior of these effects is exact."""
        return 0.0

    def compute_posterior_variances(
        self, factor: SparseFactorization, indices: Array, weights: Array
    ) -> Array:
        """Return the posterior variance of `sum(weights * u[indices])` over the first axis.

        Latents that share no row have no entry in the sparse inverse, and need a solve.
        """
        structure, inverse = self.structure, factor.inverse()
        total, needs_solve = np.zeros(indices.shape[1]), np.zeros(indices.shape[1], bool)
        for a, b in combinations_with_replacement(range(len(indices)), 2):
            i, j, product = indices[a], indices[b], weights[a] * weights[b]
            is_stored = (i == j) | np.isin(encode_pair(i, j, self.size), structure.keys)
            total += (
                (2 - (a == b))
                * product
                * inverse[structure.layout.get_entry_indices(i, np.where(is_stored, j, i))]
            )
            needs_solve |= ~is_stored & (product != 0)
        rows = np.flatnonzero(needs_solve)
        for subset in np.array_split(rows, 1 + len(rows) * self.size // 2**22) if len(rows) else ():
            rhs = np.zeros((self.size, len(subset)))
            np.add.at(rhs, (indices[:, subset], np.arange(len(subset))), weights[:, subset])
            total[subset] = np.einsum("ir,ir->r", rhs, factor.solve(rhs))
        return np.maximum(total, 0)

    def compute_posteriors(self, u: Array, factor: SparseFactorization) -> list[TermPosterior]:
        structure, inverse = self.structure, factor.inverse()
        indices = structure.split_by_term(np.arange(self.size))
        return [
            TermPosterior(
                u[term_indices],
                inverse[
                    structure.layout.get_entry_indices(
                        *np.broadcast_arrays(term_indices[:, :, None], term_indices[:, None])
                    )
                ],
            )
            for term_indices in indices
        ]
