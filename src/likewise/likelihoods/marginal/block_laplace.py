"""The Laplace approximation for any latent model, from first and second derivatives."""

import numpy as np

from likewise.likelihoods.marginal.integrands import DifferentiableIntegrand
from likewise.likelihoods.marginal.laplace import Laplace
from likewise.likelihoods.marginal.modes import Modes, find_distinct_modes, find_modes
from likewise.likelihoods.marginal.protocol import LatentModel, MarginalLikelihood
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation
from likewise.numerics.parallel import make_rng

_DIFFERENCE_STEP = 2e-3


class BlockLaplace(Laplace, MarginalLikelihood):
    """The Laplace approximation for any latent model, without third derivatives.

    In coordinates in which the curvature is the identity, the derivative of its log-determinant is
    the negative Laplacian of the score, which is computed by central differences.
    """

    has_exact_curvature = False
    tolerance = 1e-4

    def __init__(self, model: LatentModel) -> None:
        super().__init__(model)
        self._starts: dict[int, Array] = {}

    def get_starts(self) -> Array:
        return self.model.get_starts()

    def evaluate(self, x: Array) -> Evaluation:
        value, scores = self._evaluate_blocks(x)
        exact_terms = self.model.evaluate_exact_terms(x)
        gradient = scores.sum(axis=0) + exact_terms.gradient
        if not np.isfinite(value + exact_terms.value + gradient.sum()):
            return Evaluation(-np.inf, np.zeros(len(x)))
        return Evaluation(value + exact_terms.value, gradient)

    def compute_scores(self, x: Array) -> Array:
        return np.vstack([self._evaluate_blocks(x)[1], self.model.compute_exact_term_scores(x)])

    def _evaluate_blocks(self, x: Array) -> tuple[float, Array]:
        value, scores = 0.0, [np.empty((0, len(x)))]
        with np.errstate(all="ignore"):
            for part_index, part in enumerate(self.model.make_integrands(x)):
                modes = self._find_modes(part_index, part)
                value += modes.compute_laplace_values().sum()
                scores.append(compute_laplace_scores(part, modes))
        return value, np.vstack(scores)

    def _find_modes(self, part_index: int, part: DifferentiableIntegrand) -> Modes:
        warm_start = self._starts.get(part_index)
        if part.is_unimodal:
            modes = find_modes(part, warm_start, 1e-8)
            if warm_start is not None and not modes.converged.all():
                modes = find_modes(part, None, 1e-8)
        else:
            starts = part.sample_starts(4, make_rng(0))
            block_indices, modes = find_distinct_modes(
                part, starts if warm_start is None else np.vstack([[warm_start], starts])
            )
            dominant = np.searchsorted(block_indices, np.arange(part.count))
            modes = find_modes(part, modes.location[dominant], 1e-8)
        if modes.converged.all():
            self._starts[part_index] = modes.location
        return modes


def compute_laplace_scores(part: DifferentiableIntegrand, modes: Modes) -> Array:
    """Return the gradient of each block's Laplace approximation, with shape (count, p)."""
    dim = part.dim
    axes = modes.curvature.apply_covariance_root(
        np.broadcast_to(np.eye(dim)[:, None], (dim, part.count, dim))
    )
    points = modes.location + _DIFFERENCE_STEP * np.concatenate([axes, -axes, 0 * axes[:1]])
    scores, latent_gradients = part.compute_derivatives(points).scores, part.gradient(points)[1]

    def add_half_laplacian(values: Array) -> Array:
        return values[-1] + (values[:-1] - values[-1]).sum(axis=0) / (2 * _DIFFERENCE_STEP**2)

    # The log-determinant also changes because the mode moves with the parameters.
    mode_cotangent = np.einsum("kbi,bi->kb", axes, add_half_laplacian(latent_gradients))
    mode_jacobian = (scores[:dim] - scores[dim:-1]) / (2 * _DIFFERENCE_STEP)
    return add_half_laplacian(scores) + np.einsum("kb,kbp->bp", mode_cotangent, mode_jacobian)
