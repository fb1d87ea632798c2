"""Grouping terms as components of a field's covariance."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, eye_array, kron

from likewise.data.formula.matrices import encode_groups
from likewise.likelihoods.latent_terms import LatentTerm
from likewise.numerics.arrays import Array


@dataclass(frozen=True)
class GroupDesign:
    """A term's design at given rows. Latents are ordered by level; code -1 is an unseen level."""

    term: LatentTerm
    codes: Array
    design: Array

    @property
    def size(self) -> int:
        """The number of standard normal latents."""
        return self.term.count * self.term.width

    def take(self, rows: Array) -> GroupDesign:
        return replace(self, codes=self.codes[rows], design=self.design[rows])

    def encode_rows(self, table: pd.DataFrame) -> GroupDesign:
        return replace(self, codes=self.term.locate(table), design=self.term.build_design(table))

    def compute_roots(self, x: Array) -> Array:
        """Return the map from one level's latents to its effects, then its derivatives."""
        return np.array([self.term.build_root(point) for point in (x, *np.eye(len(x)))])

    def compute_covariance(self, x: Array) -> Array:
        """Return the covariance of one level's effects, then its derivatives."""
        roots = self.compute_roots(x)
        products = roots @ roots[0].T
        products[1:] += products[1:].mT.copy()
        return products

    def compute_entries(self, x: Array, i: Array, j: Array) -> Array:
        """Return the term's covariance at broadcast `i` and `j`, then its derivatives."""
        left = np.einsum("...a,kab->k...b", self.design[i], self.compute_covariance(x))
        return np.einsum("k...b,...b->k...", left, self.design[j]) * (
            self.codes[i] == self.codes[j]
        )

    def build_incidence(self) -> csr_array:
        """Return Z, with a column for each effect of each level."""
        rows, width = self.design.shape
        columns = np.maximum(self.codes, 0)[:, None] * width + np.arange(width)
        values = self.design * (self.codes >= 0)[:, None]
        layout = values.ravel(), columns.ravel(), width * np.arange(rows + 1)
        return csr_array(layout, (rows, self.term.count * width))

    def repeat_block_diagonal(self, matrix: Array) -> csr_array:
        """Return the block-diagonal matrix with one copy of `matrix` for each level."""
        return kron(eye_array(self.term.count), matrix, format="csr")

    def build_loadings(self, x: Array) -> csr_array:
        """Return the loading of each row on each latent."""
        return self.build_incidence() @ self.repeat_block_diagonal(self.term.build_root(x))

    def build_new_level_loadings(self, x: Array) -> Array:
        """Return each row's loadings (rows, width) on its level if that is unseen, else 0."""
        return self.design @ self.term.build_root(x) * (self.codes < 0)[:, None]

    def draw_new_level_effects(
        self, x: Array, table: pd.DataFrame, count: int, rng: np.random.Generator
    ) -> Array:
        """Draw effects (rows, count) that the rows of each unseen group in `table` share."""
        new = encode_groups(self.term.grouping, table)
        latents = rng.standard_normal((len(new.levels), self.term.width, count))
        return np.einsum(
            "rw,rwn->rn", self.encode_rows(table).build_new_level_loadings(x), latents[new.codes]
        )
