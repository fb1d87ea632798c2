"""Many simulated responses of a small nested model, fitted as one model with many more groups.

Each copy has its own parameters, which enter as offsets and as loadings that vary by row. That
amortises NumPy's call overhead, which dominates a small fit, over a whole batch.
"""

from copy import copy
from dataclasses import replace

import numpy as np

from likewise.likelihoods.latent_gaussian.laplace import LaplaceApproximation
from likewise.likelihoods.latent_gaussian.linear_mixed import RemlApproximation
from likewise.likelihoods.latent_gaussian.modes import (
    COARSE_MODE_TOLERANCE,
    JointDensityExpansion,
    LatentGaussianModel,
    find_joint_mode,
)
from likewise.likelihoods.latent_gaussian.nested_quadrature import GroupTree, TreeQuadrature
from likewise.likelihoods.latent_gaussian.structure import LatentStructure
from likewise.likelihoods.marginal.quadrature_likelihood import Quadrature
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, Objective


class ReplicateObjective:
    """An `Objective`, by `quadrature` if that is given and otherwise by Laplace's method.

    `fallback` evaluates the replicates separately whenever any point is infeasible.
    """

    def __init__(
        self,
        tree: GroupTree,
        responses: Array,
        quadrature: Quadrature | None,
        reml: bool,
        fallback: Objective,
    ) -> None:
        self.tree, self.responses = tree, responses[:, tree.order]
        self.quadrature, self.reml, self.fallback = quadrature, reml, fallback
        self.members = np.empty(0, np.intp)

    @np.errstate(all="ignore")
    def __call__(self, points: Array, members: Array) -> Evaluation:
        # Keeping a few converged replicates is cheaper than building a smaller stack.
        if 1.5 * len(members) < len(self.members) or not np.isin(members, self.members).all():
            self.stack, self.members = _StackedModel(self.tree, self.responses[members]), members
            self.points = points.copy()
        indices = np.searchsorted(self.members, members)
        trial = self.points.copy()
        trial[indices] = points
        if mode := self.stack.find_mode(trial, COARSE_MODE_TOLERANCE if self.quadrature else 1e-5):
            if self.quadrature:
                values, gradients = self.stack.evaluate_quadrature(mode, self.quadrature)
            else:
                values, gradients = self.stack.evaluate_laplace(mode, self.reml)
            if np.isfinite(values.sum() + gradients.sum()):
                self.points = trial
                return Evaluation(values[indices], gradients[indices])
        return self.fallback(points, members)._replace(curvature=None)


class _StackedModel:
    """The stacked model. Rows, groups and each column's latents are ordered by replicate."""

    def __init__(self, single: GroupTree, responses: Array) -> None:
        self.single, self.count = single.rows, len(responses)
        copies, rows = np.divmod(
            np.arange(self.count * single.rows.row_count), single.rows.row_count
        )
        fixed = single.rows.fixed.take(rows).with_response(np.concatenate(list(responses)))
        original = single.order[rows]
        structure = LatentStructure(
            [t.take(original, t.codes[original] + copies * t.count) for t in single.structure.terms]
        )
        self.tree = GroupTree(
            LatentGaussianModel(
                fixed, single.rows.covariance_parameter_slice, structure.make_effects
            ),
            structure,
        )
        self.row_replicates = copies
        self.latent_replicates = np.concatenate(
            [np.repeat(np.arange(self.count), levels) for levels in single.structure.counts]
        )
        self.sums: TreeQuadrature | None = None
        self.u: Array | None = None

    def find_mode(self, points: Array, tolerance: float) -> JointDensityExpansion | None:
        """Find the joint mode at `points`, which enter as offsets, so the stack's `x` is zero."""
        single, fixed = self.single, copy(self.tree.rows.fixed)
        shape = self.count, single.row_count
        fixed.predictors = {
            name: replace(
                fixed.predictors[name],
                offset=np.broadcast_to(
                    p.values(points[:, single.fixed_effect_indices]), shape
                ).ravel(),
            )
            for name, p in single.fixed.predictors.items()
        }
        effects = self.tree.structure.make_effects(
            np.repeat(points[:, single.covariance_parameter_slice].T, single.row_count, 1)
        )
        self.tree.rows = LatentGaussianModel(
            fixed, single.covariance_parameter_slice, lambda _: effects
        )
        mode = find_joint_mode(self.tree.rows, np.zeros(single.size), self.u, tolerance)
        self.u = mode.u if mode else None
        return mode if mode and mode.factor else None

    def evaluate_quadrature(
        self, mode: JointDensityExpansion, quadrature: Quadrature
    ) -> tuple[Array, Array]:
        tolerance = quadrature.target_error / max(30, len(self.tree.sizes) / self.count)
        self.sums = TreeQuadrature(self.tree, mode, tolerance, quadrature.max_nodes, self.sums)
        return self.sum_by_replicate(self.sums.value), self.sum_by_replicate(
            self.sums.compute_derivatives(False).scores
        )

    def evaluate_laplace(self, mode: JointDensityExpansion, reml: bool) -> tuple[Array, Array]:
        assert mode.factor is not None
        approximation = (
            _StackedReml(mode, self) if reml else LaplaceApproximation(mode, mode.factor)
        )
        by_latent = approximation.correction - (mode.u**2 + mode.factor.log_pivots()) / 2  # type: ignore[attr-defined]
        values = self.sum_by_replicate(mode[""] + mode.rows.fixed.density.constants)
        values += np.bincount(self.latent_replicates, by_latent)
        if isinstance(approximation, RemlApproximation):
            values += approximation.reml_adjustment
        return values, approximation.compute_scores(self.row_replicates, self.latent_replicates)

    def sum_by_replicate(self, values: Array) -> Array:
        return values.reshape(self.count, -1, *values.shape[1:]).sum(axis=1)


class _StackedReml(RemlApproximation):
    def __init__(self, expansion: JointDensityExpansion, stack: _StackedModel) -> None:
        assert expansion.factor is not None
        super().__init__(expansion, expansion.factor)
        self.stack = stack

    def whiten_design(self, residual_design: Array, explained: Array) -> tuple[Array, Array, Array]:
        count, p = self.stack.count, residual_design.shape[1]
        order = np.argsort(self.stack.latent_replicates, kind="stable")
        rows, latents = (
            a.reshape(count, len(a) // count, p) for a in (residual_design, explained[order])
        )
        gram = (
            rows.mT * self.expansion.weights.reshape(count, 1, -1)
        ) @ rows + latents.mT @ latents
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        eigenvectors /= np.sqrt(eigenvalues)[:, None]
        explained[order] = (latents @ eigenvectors).reshape(explained.shape)
        return (
            (rows @ eigenvectors).reshape(residual_design.shape),
            explained,
            np.log(eigenvalues).sum(axis=1),
        )
