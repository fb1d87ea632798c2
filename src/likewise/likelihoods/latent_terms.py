"""The interface between the engines and a grouping or autoregressive term."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from likewise.data.formula.factors import Factor, format_level
from likewise.data.formula.matrices import encode_groups
from likewise.data.formula.records import Product, list_columns
from likewise.numerics.arrays import Array
from likewise.numerics.parameters import Block


class TermPosterior(NamedTuple):
    """The normal approximation for the standard latents of one term."""

    #: (count, width).
    mean: Array
    #: (count, width, width).
    covariance: Array


class LatentTerm:
    """`count` levels with `width` standard normal latents each.

    A row's linear predictor gains `design[row] @ root(x) @ u[codes[row]]`. Each of the first
    coordinates of `x` is one entry of the root, at the indices in `root_indices`.
    """

    #: The term as written in the formula.
    label: str
    grouping: Product
    factor: Factor
    codes: Array
    count: int
    #: The name of each column of the design, and the matrix that maps effects to natural units.
    effects: Sequence[str]
    basis: Array
    design: Array
    blocks: Sequence[Block]
    root_indices: tuple[Array, ...]
    width: int = 1

    @property
    def size(self) -> int:
        return sum(len(block.lower) for block in self.blocks)

    def build_root(self, x: Array) -> Array:
        root = np.zeros((len(self.effects), self.width))
        root[self.root_indices] = x[: len(self.root_indices[0])]
        return root

    def make_start(self, sds: Array) -> Array:
        """Return coordinates at which the design's columns have standard deviations `sds`."""
        row, column = self.root_indices
        return sds[row] * ((row == column) | (self.width == 1))

    def build_design(self, table: pd.DataFrame) -> Array:
        """Return the design matrix of the rows of `table`."""
        raise NotImplementedError

    def locate(self, table: pd.DataFrame) -> Any:
        """Locate the rows of `table` among the levels. By default, return each level, or -1."""
        return self.encode_groups(table)

    def compute_prediction_weights(self, x: Array, located: Any) -> tuple[Array, Array, Array]:
        """Return the levels (n, rows) whose latents predict those of the `located` rows, their
        weights, and the unexplained fraction of the variance.
        """
        return np.maximum(located, 0)[None], 1.0 * (located >= 0)[None], 1.0 * (located < 0)

    @property
    def columns(self) -> list[str]:
        """The table columns that `locate` reads."""
        return list_columns(self.grouping)

    def take(self, rows: Array, codes: Array | None = None) -> LatentTerm:
        """Select `rows`. They must cover every level, unless `codes` gives their new levels."""
        clone = copy(self)
        clone.codes = self.codes[rows] if codes is None else codes
        clone.count, clone.design = int(clone.codes.max()) + 1, self.design[rows]
        clone.factor = replace(self.factor, codes=self.factor.codes[rows])
        return clone

    def tabulate_effects(self, x: Array, posterior: TermPosterior) -> pd.DataFrame:
        """Return the effects in natural units, with one row for each effect of each level."""
        root = self.basis @ self.build_root(x)
        variance = np.einsum("qa,lab,qb->ql", root, posterior.covariance, root)
        return pd.DataFrame(
            {
                "effect": np.repeat(self.effects, self.count),
                "level": np.tile(self.levels, len(root)),
                "estimate": (root @ posterior.mean.T).ravel(),
                "se": np.sqrt(np.maximum(variance, 0)).ravel(),
            }
        )

    @cached_property
    def levels(self) -> Array:
        """The label of the group that each level belongs to."""
        group = np.empty(self.count, np.intp)
        group[self.codes] = self.factor.codes
        return np.array([format_level(level) for level in self.factor.levels], object)[group]

    def encode_groups(self, table: pd.DataFrame) -> Array:
        """Return the group code of each row of `table`, or -1 for an unseen group."""
        return encode_groups(self.grouping, table).recode(self.factor.levels)


class SeriesTerm(LatentTerm):
    """A term whose consecutive latents have a correlation set by its second coordinate."""

    #: The indices of the latents that have a predecessor in their group, and the time gaps to it.
    linked_indices: Array
    gaps: Array
    #: Whether the correlation may be negative.
    allows_negative_correlation: bool
    time_unit: str

    def compute_correlations(self, x: Array, gaps: Array) -> tuple[Array, Array]:
        """Return the correlations across `gaps`, and their derivatives in `x[1]`."""
        raise NotImplementedError
