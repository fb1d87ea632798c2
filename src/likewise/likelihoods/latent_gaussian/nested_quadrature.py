"""Adaptive quadrature for nested groups, one column of latents at a time.

Given the latents above it, each group's integral is one-dimensional, so a grid needs only as many
dimensions as a row has latents, however many groups there are. Nodes are placed by the normal
approximation of each latent given those above it (Pinheiro and Chao 2006).
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from likewise.likelihoods.latent_gaussian.group_segments import GroupSegments, concatenate_ranges
from likewise.likelihoods.latent_gaussian.laplace import LaplaceApproximation
from likewise.likelihoods.latent_gaussian.modes import JointDensityExpansion, LatentGaussianModel
from likewise.likelihoods.latent_gaussian.structure import GroupEffects, LatentStructure
from likewise.likelihoods.marginal.integrands import ParameterDerivatives
from likewise.likelihoods.marginal.quadrature_rules import (
    NODE_COUNTS,
    find_max_level,
    get_rule,
    logsumexp_and_softmax,
    refine_until_converged,
)
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import map_chunks
from likewise.numerics.reference_distributions import LOG_2PI

#: Rows times nodes: in one chunk, and in the largest block, which cannot be split.
_CHUNK_SIZE, MAX_GRID_CELLS = 1 << 16, 1e7


class GroupTree:
    """The rows of a nested model in the order of its groups, outermost first."""

    def __init__(self, rows: LatentGaussianModel, structure: LatentStructure) -> None:
        self.order = order = np.lexsort(structure.index)
        self.structure = LatentStructure(structure.terms, order)
        self.rows = LatentGaussianModel(
            rows.fixed.take(order), rows.covariance_parameter_slice, self.structure.make_effects
        )
        self.depth = len(structure.index)
        #: Whether each row is the first of its group, in each column.
        self.is_group_start = np.diff(self.structure.index, prepend=-1) != 0
        self.bounds = np.append(np.flatnonzero(self.is_group_start[-1]), rows.row_count)
        self.sizes = np.diff(self.bounds)
        self.constants = np.add.reduceat(self.rows.fixed.density.constants, self.bounds[:-1])


class TreeQuadrature:
    """The log integral of each outermost group, around the joint `mode` of the tree's rows."""

    error: Array
    levels: Array

    def __init__(
        self,
        tree: GroupTree,
        mode: JointDensityExpansion,
        tolerance: float,
        max_nodes: float,
        previous: TreeQuadrature | None,
    ) -> None:
        self.tree, self.x, self.mode = tree, mode.x, mode.u
        factor, stages = mode.safe_factor, tree.structure.stages
        assert factor is not None
        #: The latents are `centre + node_transform @ z`, with an entry of `z` for each column.
        self.centre = mode.u
        self.node_transform = factor.apply_covariance_root(
            1.0 * (stages[:, None] == np.arange(tree.depth))
        )
        if tree.structure.counts[0] > tree.structure.counts[-1]:
            # Many skewed inner groups put an outer group's mass far from the joint mode.
            self.centre = mode.u + LaplaceApproximation(mode, factor).mode_adjoint
        assert isinstance(mode.effects, GroupEffects)
        self.values = mode.effects.values
        max_level = max(
            2, find_max_level(tree.depth, min(max_nodes, MAX_GRID_CELLS / tree.sizes.max()))
        )
        family = tree.rows.fixed.family
        self._max_shared_level = find_max_level(tree.depth, 2 * _CHUNK_SIZE / tree.rows.row_count)
        self._grid: _Grid | None = None
        # A density with heavy tails can have a second mode, which only a wide grid covers.
        min_level = max(3, 8 - tree.depth) if family.name == "student_t" else 1
        initial_levels = np.full(
            len(tree.sizes), max(min_level, min(self._max_shared_level - 3, 4))
        )
        if previous is not None:
            has_moved = np.abs(self.x - previous.x).max() > 0.05
            initial_levels = np.maximum(
                initial_levels, previous.levels - has_moved * (previous.error < tolerance / 3)
            )
        self.value, self.error, self.levels = refine_until_converged(
            self._apply_rule, self._merge_levels(initial_levels), max_level, tolerance, slack=30
        )
        self.value += tree.constants
        self.invalid = np.zeros(1, int)

    def compute_derivatives(self, with_information: bool = True) -> ParameterDerivatives:
        size = self.tree.rows.size
        scores, information = np.empty((len(self.value), size)), np.zeros((size, size))
        levels = self._merge_levels(self.levels)
        for level in np.unique(levels):
            index = np.flatnonzero(levels == level)
            chunks = self._map_grids(
                lambda grid: grid.compute_derivatives(with_information), index, level
            )
            scores[index] = np.concatenate([chunk.scores for chunk in chunks])
            information += sum(p.information for p in chunks if p.information is not None)
        return ParameterDerivatives(scores, information if with_information else None)

    def _merge_levels(self, levels: Array) -> Array:
        """Use the highest of `levels` for all groups if one shared grid costs less."""
        return (
            np.full_like(levels, levels.max()) if levels.max() <= self._max_shared_level else levels
        )

    def _apply_rule(self, index: Array, level: int) -> Array:
        return np.concatenate(self._map_grids(lambda grid: grid.value, index, level))

    def _map_grids[Result](
        self, function: Callable[[_Grid], Result], index: Array, level: int
    ) -> list[Result]:
        if len(index) == len(self.tree.sizes) and level <= self._max_shared_level:
            if self._grid is None or self._grid.node_count != NODE_COUNTS[level]:
                self._grid = _Grid(self, index, int(level))
            return [function(self._grid)]
        cells = np.cumsum(self.tree.sizes[index]) * (float(NODE_COUNTS[level]) ** self.tree.depth)
        chunks = np.split(index, np.flatnonzero(np.diff(cells // _CHUNK_SIZE)) + 1)
        return map_chunks(lambda chunk: function(_Grid(self, chunk, int(level))), chunks)


class _Grid:
    """A subset of the outermost groups on one grid, whose innermost column varies fastest."""

    def __init__(self, sums: TreeQuadrature, index: Array, level: int) -> None:
        tree, self.loadings, self.node_count = (
            sums.tree,
            sums.tree.structure.loadings,
            NODE_COUNTS[level],
        )
        self.rows: Array | slice = slice(tree.bounds[index[0]], tree.bounds[index[-1] + 1])
        if index[-1] - index[0] >= len(index):
            self.rows = concatenate_ranges(tree.bounds, index)[0]
        is_group_start, columns = (
            tree.is_group_start[:, self.rows],
            tree.structure.index[:, self.rows],
        )
        offsets = [np.flatnonzero(column) for column in is_group_start]
        self.segments = GroupSegments(
            tree.rows, tree.rows.fixed.take(self.rows), sums.x, offsets[0]
        )
        #: Where the groups of each column begin, among those of the column before.
        self.child_offsets = [
            np.flatnonzero(is_group_start[c][offsets[c - 1]]) for c in range(1, tree.depth)
        ]
        z = get_rule(level, tree.depth).nodes[:, ::-1]
        self.z = np.column_stack([z, np.ones(len(z))])
        #: By column: each row's latent is `z @ transform`.
        self.node_transforms = [
            np.vstack([sums.node_transform.take(c, axis=0).T, sums.centre[c]]) for c in columns
        ]
        values = sums.values[:, self.rows]
        self.predictor_transform: Any = sum(
            transform * value for transform, value in zip(self.node_transforms, values, strict=True)
        )
        self.partials = self.segments.compute_partials(self.z @ self.predictor_transform)
        total = self.segments.sum_segments(self.partials[""])
        #: By column: the posterior probability of each node, given the nodes above.
        self.node_probabilities = []
        for c, (transform, offset) in enumerate(zip(self.node_transforms, offsets, strict=True)):
            group_transform = transform[:, offset]
            total -= (self.z[:: self.node_count**c] @ group_transform) ** 2 / 2
            terms = self._split_node_axis(total) + get_rule(level).log_weights[:, None]
            total, probabilities = logsumexp_and_softmax(terms, axis=1)
            total = self._sum_children(total + (np.log(group_transform[c]) - LOG_2PI / 2), c)
            self.node_probabilities.append(probabilities)
        self.value = total[0]

    def _split_node_axis(self, values: Array) -> Array:
        return values.reshape(*values.shape[:-2], -1, self.node_count, values.shape[-1])

    def _sum_children(self, values: Array, column: int) -> Array:
        """Sum `values` within the groups of the next column."""
        if column == len(self.child_offsets) or len(self.child_offsets[column]) == values.shape[-1]:
            return values
        return np.add.reduceat(values, self.child_offsets[column], axis=-1)

    def compute_derivatives(self, with_information: bool) -> ParameterDerivatives:
        weights = [self.node_probabilities[-1]]
        for probabilities, child_offsets in zip(
            self.node_probabilities[-2::-1], self.child_offsets[::-1], strict=True
        ):
            parent_weights = weights[0].reshape(len(probabilities), 1, -1)
            weights.insert(
                0,
                probabilities
                * np.repeat(
                    parent_weights, np.diff(child_offsets, append=probabilities.shape[-1]), axis=2
                ),
            )
        leaf_weights, partials = weights[0].reshape(len(self.z), -1), self.partials
        may_overflow = not self.segments.fixed.family.is_concave and leaf_weights.min() < 1e-30
        if may_overflow or not partials[""].min() > -1e3:
            # Derivatives may overflow at nodes that carry no weight, even where the value does not.
            is_negligible = np.repeat(leaf_weights < 1e-30, self.segments.sizes, axis=1)
            partials = self.segments.compute_partials(
                np.where(
                    is_negligible, self.predictor_transform[-1], self.z @ self.predictor_transform
                )
            )
        predictor_jacobian = np.empty(
            (len(self.loadings), len(self.z), len(self.segments.fixed_predictor))
        )
        for coordinate, column, design in self.loadings:
            np.matmul(
                self.z,
                self.node_transforms[column] * design[self.rows],
                out=predictor_jacobian[coordinate],
            )
        information = (
            self.segments.compute_information(partials, predictor_jacobian, leaf_weights)
            if with_information
            else None
        )
        scores = self.segments.compute_scores(partials, predictor_jacobian)
        for c, (probabilities, weight) in enumerate(
            zip(self.node_probabilities, weights, strict=True)
        ):
            scores = self._split_node_axis(scores)
            means = np.einsum("pakg,akg->pag", scores, probabilities)
            if information is not None:
                scores -= means[:, :, None]
                scores *= np.sqrt(weight)
                deviations = scores.reshape(len(scores), -1)
                information -= deviations @ deviations.T
            scores = self._sum_children(means, c)
        return ParameterDerivatives(scores[:, 0].T, information)
