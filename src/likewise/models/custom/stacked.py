"""The marginal likelihoods of many responses at one point, as a single batch of blocks."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from likewise.likelihoods.marginal.block_laplace import compute_laplace_scores
from likewise.likelihoods.marginal.integrands import ParameterDerivatives
from likewise.likelihoods.marginal.modes import find_modes
from likewise.likelihoods.marginal.quadrature import DifferentiableIntegrals
from likewise.models.custom.blocks.structure import KernelContext
from likewise.models.custom.likelihood import DifferentiableNumPyroIntegrand, NumPyroLatentModel
from likewise.models.custom.tracing.program import Response
from likewise.numerics.arrays import Array
from likewise.numerics.grouping import rank_within_groups
from likewise.numerics.optimize import Evaluation

#: The error tolerance and the maximum node count of each block's integral.
_TOLERANCE, _MAX_NODES = 1e-4, 2000


def evaluate_stacked(
    marginal: NumPyroLatentModel, x: Array, responses: Response, quadrature: bool
) -> Evaluation:
    """Return a value and a gradient for each of `responses`, stacked on the leading axis."""
    count = len(jax.tree.leaves(responses)[0])
    value, gradient = np.zeros(count), np.zeros((count, len(x)))
    for part in marginal.make_integrands(x):
        response_indices, blocks = np.divmod(np.arange(count * part.count), part.count)
        stack = _StackedIntegrand(part.take(blocks), response_indices, responses)
        with np.errstate(all="ignore"):
            if quadrature:
                sums = DifferentiableIntegrals(stack, _TOLERANCE, _MAX_NODES)
                values, scores = sums.value, sums.compute_derivatives().scores
            else:
                modes = find_modes(stack, None, 1e-8)
                values, scores = (
                    modes.compute_laplace_values(),
                    compute_laplace_scores(stack, modes),
                )
        value += values.reshape(count, -1).sum(axis=1)
        gradient += scores.reshape(count, -1, len(x)).sum(axis=1)
    return Evaluation(np.where(np.isnan(value), -np.inf, value), gradient)


class _StackedIntegrand(DifferentiableNumPyroIntegrand):
    """Blocks of several responses. One run of the model evaluates one response.

    `response_indices` holds the index of each block's response.
    """

    def __init__(
        self, blocks: DifferentiableNumPyroIntegrand, response_indices: Array, responses: Response
    ) -> None:
        super().__init__(
            blocks.structure, blocks.context, blocks.part, blocks.transform_derivatives, True
        )
        self.response_indices, self.responses = response_indices, responses
        repeats = rank_within_groups(
            response_indices * self.context.plan.block_count + self.part.blocks
        )
        runs, self.run_indices = np.unique_inverse(
            repeats * (response_indices.max() + 1) + response_indices
        )
        self.run_count, self._run_response_indices = len(runs), runs % (response_indices.max() + 1)

    def take(self, index: Array) -> _StackedIntegrand:
        return _StackedIntegrand(super().take(index), self.response_indices[index], self.responses)

    def compute_derivatives(self, w: Array, weights: Array | None = None) -> ParameterDerivatives:
        return super().compute_derivatives(w)

    def map(
        self,
        kernel: Callable[..., Any],
        arguments: Any,
        rows: Sequence[Any],
        cost: int,
        max_batch_size: int = 0,
    ) -> Any:
        run_responses = jax.tree.map(
            itemgetter(np.resize(self._run_response_indices, len(rows[0]))), self.responses
        )
        return super().map(_bind_response(kernel), arguments, [run_responses, *rows], cost)


@lru_cache
def _bind_response(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(function: Callable[..., Any], arguments: Any, response: Response, *row: Any) -> Any:
        if isinstance(arguments, KernelContext):
            return kernel(function, arguments._replace(response=response), *row)
        return kernel(function, (arguments[0]._replace(response=response), *arguments[1:]), *row)

    return run
