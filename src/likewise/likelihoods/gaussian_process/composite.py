"""Pairwise and tapered likelihoods of a Gaussian response.

Both replace the inverse covariance by a sparse B, with entries only at selected pairs. The score
is then a quadratic form in the data, so H and J are traces under the fitted model.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array

from likewise.likelihoods.composite.base import Composite
from likewise.likelihoods.composite.variability import (
    make_exact_estimator,
    make_simulation_estimator,
    make_window_estimator,
)
from likewise.likelihoods.gaussian_process.covariance_roots import CovarianceRoot, draw_fields
from likewise.likelihoods.gaussian_process.likelihood import (
    GaussianData,
    GaussianLikelihood,
    Moments,
)
from likewise.likelihoods.gaussian_process.options import VariabilityOptions
from likewise.likelihoods.gaussian_process.pairs import Pairs
from likewise.numerics.arrays import Array, split_rows
from likewise.numerics.linalg.sparse import Pattern, SparseCholesky
from likewise.numerics.parallel import make_rng, map_chunks

#: Up to this many rows J is exact. Beyond, its traces are averages over random fields.
_EXACT_ROWS = 1200
_CHUNK_SIZE = 30_000


class QuadraticForm(NamedTuple):
    """A composite log-likelihood as a quadratic form in the residuals, with its constants."""

    term_count: float
    log_determinant: float
    #: B and then its derivatives, at the diagonal and then at the pairs.
    entries: Array


class SparseLikelihood(Composite, GaussianLikelihood):
    """A composite likelihood that needs the covariances of some pairs alone."""

    def __init__(
        self,
        data: GaussianData,
        starts: Callable[[], Array],
        pairs: Pairs,
        root: Callable[[Array], CovarianceRoot],
        options: VariabilityOptions,
        seed: int | None,
    ) -> None:
        super().__init__(data, starts)
        self.pairs, self.make_root, self.seed = pairs, root, seed
        self.size = self.covariance.size
        indices = np.arange(self.size)
        self.rows, self.columns = np.r_[indices, pairs.first], np.r_[indices, pairs.second]
        self.component_fingerprint = (
            self.method,
            pairs.compute_fingerprint(self.covariance.axes, self.method == "tapered"),
        )
        points = self.covariance.axes.T
        estimators = {
            "exact": lambda: make_exact_estimator(
                lambda x: (self.compute_expected_information(x), self._compute_variability(x))
            ),
            "simulation": lambda: make_simulation_estimator(self._simulate_scores, seed),
            "windows": lambda: make_window_estimator(
                self._compute_row_scores, points, options.window
            ),
        }
        self.select_variability(options.route, estimators)

    @abstractmethod
    def build_quadratic_form(self, covariances: Array) -> QuadraticForm:
        """Build the form from `covariances` and any derivatives, at the diagonal then the pairs."""

    def _compute_covariances(self, x: Array) -> Array:
        entries = np.empty((1 + len(x), len(self.rows)))

        def fill(chunk: slice) -> None:
            entries[:, chunk] = self.covariance.compute_entries(
                x, self.rows[chunk], self.columns[chunk]
            )

        map_chunks(fill, split_rows(len(self.rows), _CHUNK_SIZE))
        return entries

    @cached_property
    def _layout(self) -> csr_array:
        """The symmetric sparsity pattern, whose values are the indices of its entries."""
        indices, off_diagonal = np.arange(len(self.rows)), slice(self.size, None)
        index = (
            np.r_[self.rows, self.columns[off_diagonal]],
            np.r_[self.columns, self.rows[off_diagonal]],
        )
        return coo_array((np.r_[indices, indices[off_diagonal]], index)).tocsr()

    def _build_matrix(self, entries: Array) -> csr_array:
        layout = self._layout
        return csr_array((entries[layout.data], layout.indices, layout.indptr))

    def compute_moments(self, x: Array, with_derivatives: bool) -> Moments:
        covariances = self._compute_covariances(x)[: None if with_derivatives else 1]
        term_count, log_determinant, entries = self.build_quadratic_form(covariances)
        columns = self.data.columns
        grams = np.array([columns @ (self._build_matrix(values) @ columns.T) for values in entries])
        covariances[:, self.size :] *= 2
        traces = entries @ covariances[1:].T
        information = -(traces[1:] + traces[1:].T) / 4
        return Moments(term_count, log_determinant, grams[0], traces[0], grams[1:], information)

    def _compute_row_scores(self, x: Array) -> Array:
        """Partition the score among the rows, so that each contribution has mean zero."""
        p, columns = self.coefficient_count, self.data.columns
        covariances, residuals = self._compute_covariances(x[p:]), np.r_[-x[:p], 1] @ columns
        precision, *derivatives = self.build_quadratic_form(covariances).entries
        discrepancy = covariances[0] - residuals[self.rows] * residuals[self.columns]
        contributions = [
            self._build_matrix(derivative_entries * discrepancy).sum(axis=1) / 2
            for derivative_entries in derivatives
        ]
        weighted = self._build_matrix(precision) @ columns[:p].T
        return np.column_stack([weighted * residuals[:, None], *contributions])

    def _simulate_scores(
        self, x: Array, count: int, rng: np.random.Generator
    ) -> Iterator[tuple[Array, Array]]:
        covariance_x, expected = x[self.coefficient_count :], self.compute_expected_information(x)
        covariances, root = self._compute_covariances(covariance_x), self.make_root(covariance_x)
        precision, *derivatives = map(
            self._build_matrix, self.build_quadratic_form(covariances).entries
        )
        means = np.array(
            [
                derivative_entries.multiply(self._build_matrix(covariances[0])).sum()
                for derivative_entries in derivatives
            ]
        )
        for batch in split_rows(count, 1 + 2_000_000 // self.size):
            for field in draw_fields(
                root, self.covariance, covariance_x, batch.stop - batch.start, rng
            ).T:
                covariance_scores = (
                    means
                    - [field @ (derivative_entries @ field) for derivative_entries in derivatives]
                ) / 2
                yield (
                    expected,
                    np.r_[self.data.columns[:-1] @ (precision @ field), covariance_scores][None],
                )

    def _compute_variability(self, x: Array) -> Array:
        p, covariance_x = self.coefficient_count, x[self.coefficient_count :]
        precision, *derivatives = map(
            self._build_matrix,
            self.build_quadratic_form(self._compute_covariances(covariance_x)).entries,
        )
        weighted = precision @ self.data.columns[:p].T
        variability = np.zeros((len(x), len(x)))
        if self.size <= _EXACT_ROWS:
            dense = self.covariance.build_matrices(covariance_x, 1)[0]
            products = np.array([derivative_entries @ dense for derivative_entries in derivatives])
            flat = products.reshape(len(derivatives), -1)
            variability[:p, :p] = weighted.T @ dense @ weighted
            variability[p:, p:] = np.array([flat @ product.T.ravel() for product in products]) / 2
            return variability
        root, groups, rng = (
            self.make_root(covariance_x),
            self.covariance.build_group_root(covariance_x),
            make_rng(self.seed),
        )

        def transposed(rhs: Array) -> Array:
            return np.vstack([root.apply_root_transpose(rhs), groups.T @ rhs])

        variability[:p, :p] = (projected := transposed(weighted)).T @ projected
        # For z from the model, E[(A z)' V (B z)] = tr(A V B V).
        count = int(np.clip(2e6 / self.size, 8, 400))
        fields = draw_fields(root, self.covariance, covariance_x, count, rng)
        projected = np.array(
            [transposed(derivative_entries @ fields).ravel() for derivative_entries in derivatives]
        )
        variability[p:, p:] = projected @ projected.T / (2 * count)
        return variability


class PairwiseLikelihood(SparseLikelihood):
    """The sum of the pairs' bivariate normal log densities."""

    method = "pairwise"

    def build_quadratic_form(self, covariances: Array) -> QuadraticForm:
        i, j, size = self.pairs.first, self.pairs.second, self.size
        a, b, c = covariances[0, i], covariances[0, j], covariances[0, size:]
        determinant = a * b - c * c
        entries = np.empty_like(covariances)
        for index, (entry, derivative_entries) in enumerate(zip(entries, covariances, strict=True)):
            first, second, cross = (
                derivative_entries[j],
                derivative_entries[i],
                -derivative_entries[size:],
            )
            if index:
                change = (a * first + b * second + 2 * c * cross) / determinant
                first, second, cross = first - b * change, second - a * change, cross + c * change
            entry[:size] = np.bincount(i, first / determinant, size)
            entry[:size] += np.bincount(j, second / determinant, size)
            entry[size:] = cross / determinant
        return QuadraticForm(2 * len(i), np.log(determinant).sum(), entries)

    def get_notes(self, x: Array) -> list[str]:
        return [*self.pairs.make_notes(self.size), *super().get_notes(x)]


class TaperedLikelihood(SparseLikelihood):
    """Both the covariance and the sample covariance are tapered, so the score is unbiased."""

    method = "tapered"

    @cached_property
    def _pattern(self) -> Pattern:
        return Pattern(self.rows, self.columns, self.covariance.axes.T)

    def build_quadratic_form(self, covariances: Array) -> QuadraticForm:
        taper = np.r_[np.ones(self.size), self.pairs.taper]
        matrix, *derivatives = covariances * taper
        factor = SparseCholesky(self._pattern, matrix)
        entries = [factor.compute_selected_inverse()]
        for derivative_entries in derivatives:
            step = 1e-5 / (entries[0][: self.size].max() * np.abs(derivative_entries).max() + 1e-30)
            above, below = (
                SparseCholesky(
                    self._pattern, matrix + offset * derivative_entries
                ).compute_selected_inverse()
                for offset in (step, -step)
            )
            entries.append((above - below) / (2 * step))
        return QuadraticForm(self.size, factor.log_determinant, np.array(entries) * taper)

    def get_notes(self, x: Array) -> list[str]:
        note = f"The taper keeps {len(self.pairs.first):,} pairs: {self.pairs.description}."
        return [note, *super().get_notes(x)]
