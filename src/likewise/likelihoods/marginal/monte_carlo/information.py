"""The observed information of a sampled likelihood, with its Monte Carlo error.

Both estimators difference the score of Fisher's identity, which gives Louis's identity in frames
that follow the posterior. They have the same expectation. The one in linear frames omits a term of
mean zero that cancels noise where a narrow posterior moves along a curved path, as it does with
large counts. The one in exact frames keeps that term, at the cost of p**2 searches for the mode.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from likewise.likelihoods.marginal.monte_carlo.draws import ImportanceSums, LatentDraws
from likewise.likelihoods.marginal.monte_carlo.frames import AffineFrame, FrameJacobian
from likewise.likelihoods.marginal.protocol import LatentModel
from likewise.numerics.arrays import Array, zero_non_finite
from likewise.numerics.differences import make_inward_steps
from likewise.numerics.grouping import make_group_sum_matrix

#: The step in exact frames is the longer, since their derivatives are differences themselves.
_LINEAR_STEP, _EXACT_STEP = 1e-5, 1e-3
#: The deviations of the blocks are added into at most this many independent totals.
_MAX_BLOCK_GROUPS = 8

type Frames = Sequence[tuple[AffineFrame, FrameJacobian | None]]


class SampledInformation(NamedTuple):
    """An estimate (p, p), and independent terms (count, p, p) that are distributed as its error."""

    value: Array
    deviations: Array

    def compute_relative_error(self, covariance: Array) -> float:
        """Return the largest relative Monte Carlo error of any standard error.

        `covariance` is the inverse of the estimate over the free coordinates, and zero elsewhere.
        """
        changes = np.einsum("ij,rjk,ki->ri", covariance, self.deviations, covariance, optimize=True)
        with np.errstate(all="ignore"):
            errors = np.linalg.norm(changes, axis=0) / np.abs(2 * covariance.diagonal())
        return float(zero_non_finite(errors).max(initial=0))


def difference_in_linear_frames(
    model: LatentModel, draws: Sequence[LatentDraws], frames: Frames, x: Array, fraction: float
) -> SampledInformation:
    """Estimate from the first `fraction` of the draws, extrapolating the `frames` at `x`."""

    def compute_sums(shift: Array) -> list[ImportanceSums]:
        sums = []
        for part, (frame, jacobian) in zip(draws, frames, strict=True):
            shifted_frame = frame if jacobian is None else jacobian.extrapolate_frame(frame, shift)
            sums.append(
                part.compute_sums(
                    part.make_blocks(x + shift), shifted_frame, jacobian, True, fraction
                )
            )
        return sums

    return _difference_scores(model, x, _LINEAR_STEP, compute_sums)


def difference_in_exact_frames(
    model: LatentModel, draws: Sequence[LatentDraws], frames: Frames, x: Array, fraction: float
) -> SampledInformation:
    """Estimate from the first `fraction` of the draws, with a new frame at each shifted point."""

    def compute_sums(shift: Array) -> list[ImportanceSums]:
        sums = []
        for part, (frame, jacobian) in zip(draws, frames, strict=True):
            blocks, shifted_frame, shifted_jacobian = part.make_blocks(x + shift), frame, jacobian
            if jacobian is not None and shift.any():
                shifted_frame = AffineFrame.from_blocks(blocks, frame.mode)
                shifted_jacobian = part.compute_frame_jacobian(
                    x + shift, model.parameters.upper, shifted_frame
                )
            sums.append(part.compute_sums(blocks, shifted_frame, shifted_jacobian, True, fraction))
        return sums

    return _difference_scores(model, x, _EXACT_STEP, compute_sums)


@np.errstate(all="ignore")
def _difference_scores(
    model: LatentModel, x: Array, step: float, compute_sums: Callable[[Array], list[ImportanceSums]]
) -> SampledInformation:
    def stack_scores(shift: Array) -> Array:
        """Return the gradient, followed by its deviations, one a row."""
        sums = compute_sums(shift)
        gradient = model.evaluate_exact_terms(x + shift).gradient + sum(
            part.scores.sum(0) for part in sums
        )
        return np.vstack([gradient, *(_group_deviations(part.score_deviations) for part in sums)])

    steps, origin = make_inward_steps(x, step, model.parameters.upper), stack_scores(0 * x)
    changes = np.zeros((len(origin), len(x), len(x)))
    for index, shift in enumerate(np.diag(steps)):
        changes[:, index] = (origin - stack_scores(shift)) / steps[index]
    symmetric = (changes + changes.mT) / 2
    return SampledInformation(symmetric[0], symmetric[1:])


def _group_deviations(deviations: Array) -> Array:
    """Add deviations (replicates, blocks, p) over groups of blocks, to give (count, p)."""
    block_count = deviations.shape[1]
    group_count = min(block_count, _MAX_BLOCK_GROUPS)
    totals = make_group_sum_matrix(np.arange(block_count) % group_count, group_count)
    return np.vstack([totals @ replicate for replicate in deviations])
