"""The likelihood of a NumPyro model in its working coordinates, with exact derivatives."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.marginal.block_laplace import BlockLaplace
from likewise.likelihoods.marginal.integrands import DifferentiableIntegrand, ParameterDerivatives
from likewise.likelihoods.marginal.protocol import LatentModel
from likewise.models.custom.blocks.integrand import NumPyroIntegrand
from likewise.models.custom.blocks.structure import (
    BlockGroup,
    BlockStructure,
    KernelContext,
    ReductionPlan,
    compute_block_values,
)
from likewise.models.custom.coordinates.parameter_transform import ParameterTransform
from likewise.models.custom.tracing.program import Response
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation


def _differentiate_sum(
    function: Callable[..., Any], arguments: tuple[KernelContext, Any], w: Any, weights: Any
) -> tuple[Any, Any, Any]:
    """Return the blocks' weighted sum, its gradient in theta, and its Hessian times directions."""
    context, directions = arguments

    def weighted_sum(theta: Any) -> Any:
        values = compute_block_values(function, context._replace(theta=theta), w)
        return jax.numpy.where(weights != 0, weights * values, 0.0).sum()

    (value, gradient), jvp = jax.linearize(jax.value_and_grad(weighted_sum), context.theta)
    # One direction at a time is several times faster than all at once, and needs less memory.
    return value, gradient, jax.lax.map(lambda direction: jvp(direction)[1], directions.T).T


def _differentiate_replicate(
    function: Callable[..., Any],
    arguments: tuple[ReductionPlan, Any],
    theta: Any,
    response: Any,
    basis: Any,
) -> tuple[Any, Any, Any]:
    return _differentiate_sum(
        function, (KernelContext(arguments[0], theta, response), basis), arguments[1], np.ones(1)
    )


def _compute_block_scores(
    function: Callable[..., Any], arguments: tuple[KernelContext, Any], w: Any
) -> Any:
    context, directions = arguments

    def values(theta: Any) -> Any:
        return compute_block_values(function, context._replace(theta=theta), w)

    return jax.lax.map(jax.linearize(values, context.theta)[1], directions.T).T


def _apply_chain_rule(
    gradient: Array, hessian_product: Array, jacobian: Array, second_derivatives: Array
) -> tuple[Array, Array]:
    """Return the gradient and negative Hessian in `x`.

    `gradient` is in theta, and `hessian_product` is the Hessian in theta times `jacobian`.
    """
    hessian = jacobian.mT @ hessian_product + (gradient * second_derivatives)[..., None] * np.eye(
        second_derivatives.shape[-1]
    )
    return (gradient[..., None, :] @ jacobian)[..., 0, :], -(hessian + hessian.mT) / 2


@dataclass(frozen=True)
class LikelihoodSurface:
    """The log densities of a model's blocks as functions of the working vector."""

    structure: BlockStructure
    transform: ParameterTransform
    response: Response
    #: The starting point of optimisation.
    start: Array
    #: How many times a truncated sum may be doubled in length for one point.
    max_doublings: int = 4
    #: Whether to assume that each block has one mode, which suffices for a pilot fit.
    is_unimodal: bool = False

    def with_transform(self, transform: ParameterTransform, theta: Array) -> LikelihoodSurface:
        """Return this surface in the coordinates of `transform`, starting at `theta`."""
        return replace(self, transform=transform, start=transform.to_working(theta))

    def make_pilot_likelihood(self) -> Likelihood:
        """Return the least expensive likelihood, for a pilot fit."""
        return (
            NumPyroLatentModel(self).make_laplace()
            if self.structure.parts
            else ExactLikelihood(self)
        )

    def get_context(self, x: Array) -> tuple[BlockStructure, KernelContext]:
        theta = self.transform.to_theta(x)
        structure = self.structure.extend_truncation(theta, self.response, self.max_doublings)
        return structure, KernelContext(structure.plan, theta, self.response)

    def evaluate(self, x: Array, weights: Array | None = None) -> Evaluation:
        """Evaluate the weighted sum of blocks without continuous latents; by default, of all."""
        structure, context = self.get_context(x)
        if weights is None:
            context, weights = context._replace(plan=context.plan.merge_blocks()), np.ones(1)
        density, origin = structure.program.density, np.zeros(len(structure.program.support_sizes))
        with np.errstate(all="ignore"):
            jacobian, second_derivatives = self.transform.compute_derivatives(x)
            interior_context = context._replace(theta=self.transform.move_off_bounds(context.theta))
            value, gradient, hessian_product = density.run(
                _differentiate_sum, (interior_context, jacobian), origin, weights
            )
            if (interior_context.theta != context.theta).any():
                value = density.run(_differentiate_sum, (context, jacobian), origin, weights)[0]
            gradient, curvature = _apply_chain_rule(
                gradient, hessian_product, jacobian, second_derivatives
            )
        return Evaluation(-np.inf if np.isnan(value) else float(value), gradient, curvature)

    def compute_closed_form_scores(self, x: Array) -> Array:
        structure, context = self.get_context(x)
        arguments = (
            context._replace(theta=self.transform.move_off_bounds(context.theta)),
            self.transform.compute_derivatives(x)[0],
        )
        origin = np.zeros(len(structure.program.support_sizes))
        return structure.program.density.run(_compute_block_scores, arguments, origin)[
            structure.closed_form_blocks
        ]

    def evaluate_replicates(self, points: Array, responses: Response) -> Evaluation:
        """Apply `evaluate` to a batch of `points`, each with its entry of `responses`."""
        program = self.structure.program
        arguments = self.structure.plan.merge_blocks(), np.zeros(len(program.support_sizes))
        with np.errstate(all="ignore"):
            jacobian, second_derivatives = self.transform.compute_derivatives(points)
            rows = [
                self.transform.move_off_bounds(self.transform.to_theta(points)),
                responses,
                jacobian,
            ]
            cost = 4 * self.structure.cost
            value, gradient, hessian_product = program.density.map(
                _differentiate_replicate, arguments, rows, cost
            )
            gradient, curvature = _apply_chain_rule(
                gradient, hessian_product, jacobian, second_derivatives
            )
        return Evaluation(np.where(np.isnan(value), -np.inf, value), gradient, curvature)

    def get_row_units(self) -> Array | None:
        """Return the block index of each row, or None unless every row is in exactly one block.

        Blocks are numbered through `structure.parts` in order.
        """
        structure, rows = self.structure, self.structure.program.row_count
        order = np.concatenate(
            [*(part.blocks for part in structure.parts), structure.closed_form_blocks]
        )
        blocks = structure.plan.blocks[: len(structure.term_units)]
        observed = structure.program.observed_term_mask & (structure.term_units < rows)
        units = np.full(rows, -1)
        units[structure.term_units[observed]] = blocks[observed]
        if (units < 0).any() or (units[structure.term_units[observed]] != blocks[observed]).any():
            return None
        return np.argsort(order)[units]


class ExactLikelihood(Likelihood):
    """The exact likelihood of a model without continuous latents."""

    is_user_defined = True

    def __init__(self, surface: LikelihoodSurface) -> None:
        self.surface, self.parameters = surface, surface.transform.parameters

    def get_starts(self) -> Array:
        return self.surface.start[None]

    def evaluate(self, x: Array) -> Evaluation:
        return self.surface.evaluate(x)

    def compute_scores(self, x: Array) -> Array:
        if self.surface.structure.plan.block_count < 2:
            self.raise_unsupported(
                "a log-likelihood for each independent unit, in place of their sum"
            )
        return self.surface.compute_closed_form_scores(x)

    def get_unit_indices(self) -> Array | None:
        units = self.surface.get_row_units()
        if units is None:
            self.raise_unsupported("independent units that match the rows of the data")
        return (
            None
            if np.array_equal(units, np.arange(self.surface.structure.plan.block_count))
            else units
        )


class NumPyroLatentModel(LatentModel):
    """The adapter for the engines that integrate out continuous latents."""

    def __init__(self, surface: LikelihoodSurface) -> None:
        self.surface, self.parameters = surface, surface.transform.parameters
        # A term of a user's function costs about three times as much as a row of a formula model.
        self.evaluation_cost = 3 * len(surface.structure.term_units) * surface.structure.cost
        self.evaluation_cost *= len(surface.structure.parts)

    def get_starts(self) -> Array:
        return self.surface.start[None]

    def make_integrands(self, x: Array) -> list[DifferentiableNumPyroIntegrand]:
        structure, context = self.surface.get_context(x)
        transform = self.surface.transform
        # A variance under a square root has no derivatives at zero, and noisy ones very near it.
        context = context._replace(theta=transform.move_off_bounds(context.theta, 1e-8))
        with np.errstate(all="ignore"):
            derivatives = transform.compute_derivatives(x)
        unimodal = self.surface.is_unimodal
        return [
            DifferentiableNumPyroIntegrand(structure, context, p, derivatives, unimodal)
            for p in structure.parts
        ]

    def make_laplace(self) -> BlockLaplace:
        return BlockLaplace(self)

    def evaluate_exact_terms(self, x: Array) -> Evaluation:
        structure = self.surface.structure
        if not len(structure.closed_form_blocks):
            return super().evaluate_exact_terms(x)
        weights = np.bincount(
            structure.closed_form_blocks, minlength=structure.plan.block_count
        ).astype(float)
        return self.surface.evaluate(x, weights)

    def compute_exact_term_scores(self, x: Array) -> Array:
        closed = len(self.surface.structure.closed_form_blocks)
        return (
            self.surface.compute_closed_form_scores(x)
            if closed
            else super().compute_exact_term_scores(x)
        )

    def get_unit_indices(self) -> Array | None:
        return self.surface.get_row_units()


class GaussianLatentLikelihood(BlockLaplace):
    """The Laplace approximation, which is exact for conditionally Gaussian latents."""

    method = "exact"

    def estimate_error(self, x: Array) -> float:
        return 0.0

    def get_notes(self, x: Array) -> list[str]:
        return []


class DifferentiableNumPyroIntegrand(NumPyroIntegrand, DifferentiableIntegrand):
    """Blocks with derivatives in the working vector.

    `transform_derivatives` is the result of `ParameterTransform.compute_derivatives`.
    """

    def __init__(
        self,
        structure: BlockStructure,
        context: KernelContext,
        part: BlockGroup,
        transform_derivatives: tuple[Array, Array],
        unimodal: bool,
    ) -> None:
        super().__init__(structure, context, part)
        self.transform_derivatives = transform_derivatives
        self.is_unimodal |= unimodal

    def take(self, index: Array) -> DifferentiableNumPyroIntegrand:
        return DifferentiableNumPyroIntegrand(
            self.structure,
            self.context,
            self.part.take(index),
            self.transform_derivatives,
            self.is_unimodal,
        )

    def compute_derivatives(self, w: Array, weights: Array | None = None) -> ParameterDerivatives:
        jacobian, second_derivatives = self.transform_derivatives
        arguments, rows = (self.context, jacobian), self.scatter_points(w)
        scores = self.gather_blocks(self.map(_compute_block_scores, arguments, [rows], 2))
        if weights is None:
            return ParameterDerivatives(scores)
        scattered_weights = np.zeros((len(w), self.run_count, self.context.plan.block_count))
        scattered_weights[:, self.run_indices, self.part.blocks] = weights
        weighted = [rows, scattered_weights.reshape(len(rows), -1)]
        _, gradient, hessian_product = self.map(_differentiate_sum, arguments, weighted, 2)
        return ParameterDerivatives(
            scores,
            _apply_chain_rule(
                gradient.sum(0), hessian_product.sum(0), jacobian, second_derivatives
            )[1],
        )
