"""Grouping terms on an observation model, as a `LatentModel` for the marginal engines."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr

from likewise.errors import NotApplicableError
from likewise.likelihoods.independent.observations import ObservationModel
from likewise.likelihoods.latent_gaussian.blocks import (
    BlockMembership,
    GroupBlocks,
    build_memberships,
)
from likewise.likelihoods.latent_gaussian.hybrid_laplace import HybridLaplace
from likewise.likelihoods.latent_gaussian.identifiability import RidgeFinder
from likewise.likelihoods.latent_gaussian.laplace import LaplaceApproximation, RowLaplace
from likewise.likelihoods.latent_gaussian.modes import (
    COARSE_MODE_TOLERANCE,
    LatentGaussianModel,
    find_joint_mode,
)
from likewise.likelihoods.latent_gaussian.nested_quadrature import (
    MAX_GRID_CELLS,
    GroupTree,
    TreeQuadrature,
)
from likewise.likelihoods.latent_gaussian.restarts import propose_starts
from likewise.likelihoods.latent_gaussian.starts import compute_starting_points
from likewise.likelihoods.latent_gaussian.structure import LatentStructure
from likewise.likelihoods.marginal.integrands import ParameterDerivatives
from likewise.likelihoods.marginal.laplace import ApproximationError, Laplace
from likewise.likelihoods.marginal.protocol import LatentModel, QuadratureSums
from likewise.numerics.arrays import Array
from likewise.numerics.differences import make_inward_steps
from likewise.numerics.parallel import make_rng
from likewise.numerics.parameters import Parameters

#: The error of Laplace's approximation is measured on at least this many groups, and rows.
_SAMPLED_GROUPS, _SAMPLED_ROWS = 600, 6000
#: The work of a dense factor of about 1,000 effects.
_EXPENSIVE_WORK_THRESHOLD = 2e7
_GROUP_SEPARATION_WARNING = (
    "The groups and covariates all but determine the responses, so the standard deviations run "
    "toward infinity, and the coefficients with them. Analyse one row for each group instead."
)


class GroupedLatentModel(LatentModel):
    """The covariance coordinates come after the fixed part's first block, the coefficients."""

    def __init__(self, fixed: ObservationModel, structure: LatentStructure) -> None:
        self.fixed, self.structure = fixed, structure
        blocks = [block for term in structure.terms for block in term.blocks]
        self.parameters = Parameters([fixed.blocks[0], *blocks, *fixed.blocks[1:]])
        first = len(fixed.blocks[0].lower)
        self.rows = LatentGaussianModel(
            fixed, slice(first, first + structure.parameter_count), structure.make_effects
        )
        self.evaluation_cost, self.has_second_derivatives = (
            self.rows.row_count,
            not structure.series,
        )

    @cached_property
    def _starts(self) -> Array:
        points = compute_starting_points(self.rows, self.structure)
        return np.clip(points, self.parameters.lower, self.parameters.upper)

    def get_starts(self) -> Array:
        return self._starts

    @cached_property
    def _memberships(self) -> list[BlockMembership]:
        return build_memberships(self.structure, self.fixed)

    def make_integrands(self, x: Array) -> list[GroupBlocks]:
        effects = self.structure.make_effects(x[self.rows.covariance_parameter_slice])
        return [GroupBlocks(self.rows, x, effects, members) for members in self._memberships]

    @cached_property
    def _block_dimensions(self) -> Array:
        return np.bincount(self.structure.components)

    @cached_property
    def ranks(self) -> Array:
        """The index of each independent block among the blocks of all the parts."""
        return np.argsort(np.argsort(self._block_dimensions, kind="stable"))

    def get_unit_indices(self) -> Array:
        return self.ranks[self.structure.units]

    def find_separation_direction(self, x: Array) -> Array | None:
        return self.rows.find_separation_direction(x)

    @cached_property
    def has_extreme_counts(self) -> bool:
        """Whether Louis's identity would suffer catastrophic cancellation."""
        counts, discrete = self.fixed.response.y, self.fixed.family.kind.discrete
        return discrete and bool(np.bincount(self.structure.index[0], counts).max() > 1e7)

    @property
    def series_sd_coordinates(self) -> dict[str, int]:
        """The working coordinate of each series' standard deviation, by its name."""
        first, structure = self.rows.covariance_parameter_slice.start, self.structure
        return {
            term.blocks[0].names[0]: first + structure.coordinates[index].start
            for index, term in structure.series
        }

    def find_noiseless_series(self, x: Array) -> list[str]:
        """Return the standard deviations of series that are past half their upper bound at `x`."""
        coordinates, upper = self.series_sd_coordinates, self.parameters.upper
        return [name for name, index in coordinates.items() if x[index] > upper[index] / 2]

    def get_warnings(self, x: Array) -> list[str]:
        family = self.fixed.family
        if self.has_extreme_counts:
            return ["Some groups have counts too large for quadrature to keep its digits."]
        if not family.predictor_bounds and family.name not in ("binomial", "ordinal"):
            return []
        sd = np.linalg.norm(
            self.structure.make_effects(x[self.rows.covariance_parameter_slice]).values, axis=0
        )
        if not family.predictor_bounds:
            return [_GROUP_SEPARATION_WARNING] if np.median(sd) > 25 else []
        eta, (low, high) = (
            self.fixed.mean.values(x[self.rows.fixed_effect_indices]),
            family.predictor_bounds,
        )
        with np.errstate(all="ignore"):
            outside = np.nan_to_num(ndtr((low - eta) / sd) + ndtr((eta - high) / sd)).mean()
        note = (
            f"Under the {family.link} link, normal effects of this size take the mean out of its "
            f"range with probability {outside:.2g}, and there the model has no likelihood. "
            f"Use the {family.kind.links[0]} link."
        )
        return [note] if outside > 1e-4 else []

    def make_laplace(self, kind: type[RowLaplace] = RowLaplace) -> RowLaplace:
        work = self.structure.layout.work
        arguments = self.rows, self.parameters, self.get_starts, work, self.get_units
        is_expensive = (
            max(_EXPENSIVE_WORK_THRESHOLD, 100 * self.evaluation_cost) < work < np.inf
            and not self.structure.series
        )
        laplace: RowLaplace
        if is_expensive and kind is RowLaplace and self.fixed.family.is_concave:
            laplace = HybridLaplace(*arguments)
            laplace.surrogate = GroupedLatentModel(
                self.fixed, self.structure.with_iterative_layout(0)
            ).make_laplace()
        else:
            laplace = kind(*arguments)
        reml = kind.kind == "restricted"
        laplace.ridge_finder = self._make_ridge_finder(reml) if reml else self.ridge_finder
        laplace.propose_starts = self._propose_starts
        return laplace

    def _propose_starts(self, x: Array, covariance: Array) -> Array:
        return propose_starts(
            self.structure,
            self.rows.covariance_parameter_slice,
            self.get_starts()[0],
            x,
            covariance,
        )

    def find_ridge(self, x: Array, tangent: Array) -> Array:
        return self.ridge_finder.find_directions(x, tangent)

    @cached_property
    def ridge_finder(self) -> RidgeFinder:
        return self._make_ridge_finder(reml=False)

    def _make_ridge_finder(self, reml: bool) -> RidgeFinder:
        return RidgeFinder(self.rows, len(self.structure.index) + 2, reml)

    def get_units(self) -> tuple[Array, Array]:
        """Return the independent block of each row and of each latent."""
        if len(self._block_dimensions) == 1:
            raise NotApplicableError(
                "Scores by unit require independent groups, but the effects link all "
                f"{self.rows.row_count:,} rows."
            )
        return self.get_unit_indices(), self.ranks[self.structure.components]

    @cached_property
    def block_dim(self) -> int:
        return int(self._block_dimensions.max())

    @cached_property
    def tree(self) -> GroupTree | None:
        if not self.structure.is_nested:
            return None
        is_within_limit = (
            np.bincount(self.structure.units).max() * 7.0 ** len(self.structure.index)
            <= MAX_GRID_CELLS
        )
        return (
            GroupTree(self.rows, self.structure) if is_within_limit or self.block_dim == 1 else None
        )

    @property
    def grid_dim(self) -> int:
        return self.tree.depth if self.tree else self.block_dim

    def integrate(
        self, x: Array, target: float, max_nodes: float, previous: Sequence[Any]
    ) -> list[QuadratureSums]:
        if (tree := self.tree) is None:
            return super().integrate(x, target, max_nodes, previous)
        last = previous[0].sums if previous else None
        mode = find_joint_mode(
            tree.rows, x.copy(), last.mode if last else None, COARSE_MODE_TOLERANCE
        )
        if mode is None:
            return [_ReorderedIntegrals(None, self.ranks)]
        tolerance = target / max(30, len(tree.sizes))
        return [
            _ReorderedIntegrals(TreeQuadrature(tree, mode, tolerance, max_nodes, last), self.ranks)
        ]

    def estimate_laplace_error(self, x: Array, laplace: Laplace) -> ApproximationError | None:
        structure = self.structure
        if structure.series or max(term.width for term in structure.terms) > 3:
            return None
        assert isinstance(laplace, RowLaplace)
        with np.errstate(all="ignore"):
            if (approximation := laplace.approximate(x)) is None:
                return None
            if structure.is_nested and len(structure.index) <= 3:
                measured = self._estimate_error_by_groups(x, approximation.expansion.u)
                return measured and measured[0]
            return self._estimate_error_by_terms(x, approximation)

    @np.errstate(all="ignore")
    def approximate_laplace_error(self, x: Array) -> ApproximationError | None:
        """Estimate the error of Laplace's approximation by the next term of its expansion."""
        laplace, steps = self.make_laplace(), make_inward_steps(x, 1e-3, self.parameters.upper)
        approximations = map(laplace.approximate, [x, *(x + np.diag(steps))])
        terms = np.array(
            [
                approximation.compute_second_order_term() if approximation else np.nan
                for approximation in approximations
            ]
        )
        return (
            ApproximationError(terms[0], (terms[1:] - terms[0]) / steps)
            if np.isfinite(terms).all()
            else None
        )

    def _estimate_error_by_groups(
        self, x: Array, mode: Array
    ) -> tuple[ApproximationError, float] | None:
        """Estimate the Laplace error by quadrature, and by the second-order term.

        With many groups, it is extrapolated from a fixed sample of them.
        """
        model, count = self, len(self._block_dimensions)
        fraction = max(_SAMPLED_GROUPS / count, _SAMPLED_ROWS / self.evaluation_cost)
        if fraction < 0.5:
            is_sampled = make_rng(0).permutation(count) < fraction * count
            rows = np.flatnonzero(is_sampled[self.structure.units])
            terms = [
                t.take(rows, np.unique_inverse(t.codes[rows])[1]) for t in self.structure.terms
            ]
            model = GroupedLatentModel(self.fixed.take(rows), LatentStructure(terms))
            full_mode, mode = mode, np.empty(model.structure.size)
            mode[model.structure.index] = full_mode[self.structure.index[:, rows]]
        tree = model.tree
        expansion = tree and find_joint_mode(tree.rows, x, mode, 1e-3)
        if not (tree and expansion and expansion.factor):
            return None
        laplace = LaplaceApproximation(expansion, expansion.factor)
        exact = TreeQuadrature(
            tree, expansion, max(1e-2 / len(tree.sizes), 1e-4), 2e7 / model.evaluation_cost, None
        )
        scale, scores = count / len(tree.sizes), exact.compute_derivatives(False).scores
        error = ApproximationError(
            scale * float(exact.value.sum() - laplace.value),
            scale * (scores.sum(axis=0) - laplace.gradient),
        )
        return error, scale * laplace.compute_second_order_term()

    def _estimate_error_by_terms(
        self, x: Array, laplace: LaplaceApproximation
    ) -> ApproximationError | None:
        """Sum each term's Laplace error, with the others fixed at their mode, and the interaction.

        The interaction, often half of the total, is approximated to second order.
        """
        structure, covariance_slice, mode = (
            self.structure,
            self.rows.covariance_parameter_slice,
            laplace.expansion,
        )
        value, gradient, joint = 0.0, np.zeros(len(x)), laplace.compute_second_order_term()
        for term, term_slice, u in zip(
            structure.terms, structure.coordinates, structure.split_by_term(mode.u), strict=True
        ):
            effect = np.einsum(
                "rw,rw->r",
                term.design @ term.build_root(x[covariance_slice][term_slice]),
                u[term.codes],
            )
            fixed, mean = copy(self.fixed), self.fixed.mean
            fixed.predictors = fixed.predictors | {
                "e": replace(mean, offset=mean.offset + mode.latent - effect)
            }
            indices = np.sort(
                np.append(
                    self.rows.fixed_effect_indices, np.arange(len(x))[covariance_slice][term_slice]
                )
            )
            single_term_model = GroupedLatentModel(fixed, LatentStructure([term]))
            if (
                measured := single_term_model._estimate_error_by_groups(x[indices], u.T.ravel())
            ) is None:
                return None
            error, second_order = measured
            value, joint = value + error.value, joint - second_order
            gradient[indices] += error.gradient
        # The interaction's gradient is roughly proportional to that of the other terms.
        return ApproximationError(value + joint, gradient * np.clip(1 + joint / (value or 1), 1, 2))


class _ReorderedIntegrals:
    """A tree's log integrals in the order of `get_unit_indices`. If `sums` is None, `x` is
    infeasible.
    """

    invalid = np.zeros(1, int)

    def __init__(self, sums: TreeQuadrature | None, ranks: Array) -> None:
        self.sums, self.order = sums, np.argsort(ranks)
        self.value = sums.value[self.order] if sums else np.array([-np.inf])
        self.error = sums.error[self.order] if sums else np.array([np.inf])

    def compute_derivatives(self) -> ParameterDerivatives:
        assert self.sums is not None
        scores, information = self.sums.compute_derivatives()
        return ParameterDerivatives(scores[self.order], information)
