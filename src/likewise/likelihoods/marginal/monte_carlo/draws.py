"""Fixed draws of a model's latents, and their importance sums at any parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from likewise.likelihoods.marginal.integrands import DifferentiableIntegrand
from likewise.likelihoods.marginal.modes import find_modes
from likewise.likelihoods.marginal.monte_carlo.frames import AffineFrame, FrameJacobian
from likewise.likelihoods.marginal.sampling.adaptive_allocation import (
    AllocationEntry,
    allocate_draws,
)
from likewise.likelihoods.marginal.sampling.integrator import Integrator
from likewise.likelihoods.marginal.sampling.mode_search import search_modes
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng
from likewise.numerics.samplers.mixture import draw_antithetic
from likewise.numerics.samplers.weights import (
    compute_log_mean,
    compute_log_sum,
    compute_relative_ess,
    normalize_weights,
)

#: The number of independent groups of draws. Their variance gives every Monte Carlo error.
REPLICATE_COUNT = 16
#: A block with a smaller ratio of effective to total draws is sampled by MCMC.
_MIN_EFFICIENCY = 0.08
_PILOT_SIZE = 256
_BRIDGE_TOL = 0.02

IntegrandFactory = Callable[[Array], DifferentiableIntegrand]


class ImportanceSums(NamedTuple):
    """Importance sums for each block. Deviations are by replicate, along the first axis."""

    value: Array
    deviations: Array
    #: The effective number of draws.
    ess: Array
    #: (anchors, count): the error in the value that comes from each anchor's bridge.
    bridge_errors: Array
    invalid: int
    scores: Array
    score_deviations: Array


@dataclass
class LatentDraws:
    """Standardised draws z, (replicates, n, count, dim), for a subset of the blocks of one part."""

    make_blocks: IntegrandFactory
    #: The indices of these blocks among all blocks.
    index: Array
    z: Array
    #: The log proposal density at `z`.
    log_density: Array
    #: The starting point of the mode search, or None for the identity frame.
    start: Array | None
    #: (anchors, count): the bridge errors, if the proposal is a mixture of posteriors.
    bridge_errors: Array

    def make_frame(self, blocks: DifferentiableIntegrand) -> AffineFrame:
        return (
            AffineFrame.make_identity(*self.z.shape[2:])
            if self.start is None
            else AffineFrame.from_blocks(blocks, self.start)
        )

    def compute_frame_jacobian(
        self, x: Array, upper: Array, frame: AffineFrame
    ) -> FrameJacobian | None:
        return (
            None
            if self.start is None
            else FrameJacobian.from_differences(self.make_blocks, x, upper, frame)
        )

    def compute_sums(
        self,
        blocks: DifferentiableIntegrand,
        frame: AffineFrame,
        jacobian: FrameJacobian | None,
        with_scores: bool,
        fraction: float = 1,
    ) -> ImportanceSums:
        """Return the importance sums over the first `fraction` of the replicates."""
        replicate_count = max(2, round(fraction * REPLICATE_COUNT))
        replicates = [
            self._evaluate_replicate(r, blocks, frame, jacobian, with_scores)
            for r in range(replicate_count)
        ]
        values, squared_weights, anchor_weights, invalid, scores = map(
            np.array, zip(*replicates, strict=True)
        )
        weights = normalize_weights(values, 0)
        mean = np.einsum("rb,rbp->bp", weights, scores)
        scale = np.sqrt(replicate_count / (replicate_count - 1))
        score_deviations = scale * weights[..., None] * (scores - mean)
        if jacobian is not None:
            mean = mean + jacobian.apply_vjp(0 * frame.mean, np.linalg.inv(frame.root).mT)
        return ImportanceSums(
            compute_log_mean(values, 0) + frame.log_jacobian,
            scale * (weights - 1 / replicate_count),
            1 / (weights**2 * squared_weights).sum(0),
            np.einsum("rb,rab->ab", weights, anchor_weights) * self.bridge_errors,
            int(invalid.sum()),
            mean,
            score_deviations,
        )

    def compute_log_score_variance(self, x: Array, upper: Array) -> float:
        """Return the log variance of the score, summed over the parameters."""
        blocks = self.make_blocks(x)
        frame = self.make_frame(blocks)
        deviations = self.compute_sums(
            blocks, frame, self.compute_frame_jacobian(x, upper, frame), True
        ).score_deviations
        return float(np.fmin(np.log((deviations**2).sum((0, 1)) + 1e-10), 100).sum())

    def _evaluate_replicate(
        self,
        replicate: int,
        blocks: DifferentiableIntegrand,
        frame: AffineFrame,
        jacobian: FrameJacobian | None,
        with_scores: bool,
    ) -> tuple[Array, Array, Array, int, Array]:
        z = self.z[replicate]
        w = frame.transform(z)
        value, gradient = blocks.gradient(w) if jacobian is not None else (blocks.log_density(w), z)
        log_weights = np.where(value < np.inf, value - self.log_density[replicate], -np.inf)
        weights = normalize_weights(log_weights, 0)
        scores = np.empty((blocks.count, 0))
        if with_scores:  # Fisher's identity: the score is the posterior mean of the joint's.
            # Tail draws have negligible weight, and derivatives at them may overflow.
            has_weight = (weights > 1e-20)[..., None]
            joint_scores = np.where(has_weight, blocks.compute_derivatives(w).scores, 0)
            scores = np.einsum("nb,nbp->bp", weights, joint_scores)
        if jacobian is not None:
            weighted_gradient = np.where(has_weight, gradient, 0) * weights[..., None]
            scores = scores + jacobian.apply_vjp(
                weighted_gradient.sum(0), weighted_gradient.transpose(1, 2, 0) @ z.swapaxes(0, 1)
            )
        anchor_weights = weights.reshape(len(self.bridge_errors), -1, blocks.count).sum(1)
        return (
            compute_log_mean(log_weights, 0),
            (weights**2).sum(0),
            anchor_weights,
            np.isnan(value).sum(),
            scores,
        )


def draw_latents(
    make_part: IntegrandFactory,
    anchors: Sequence[Array],
    upper: Array,
    n: int,
    budget: float,
    rng: np.random.Generator,
) -> list[LatentDraws]:
    """Return about `n` draws for every block, valid near each parameter vector in `anchors`.

    A nearly normal block is sampled directly. Any other is sampled by MCMC from its posterior at
    each anchor, which bridge sampling normalises with at most `budget` evaluations.
    """
    parts = [make_part(x) for x in anchors]
    count, dim = parts[0].count, parts[0].dim
    has_moving_frame, is_direct = np.full((2, count), parts[0].is_differentiable)
    is_unimodal = np.ones(count, bool)
    for part in parts[::-1]:
        if part.is_unimodal:
            modes = find_modes(part)
            start, converged = modes.location, modes.converged
        else:
            mode_search = search_modes(part, None, 2, rng)
            start, converged = mode_search.mode, find_modes(part, mode_search.mode).converged
            is_unimodal &= mode_search.is_complete & (
                (mode_search.mixture.log_weight > -np.inf).sum(1) == 1
            )
        has_moving_frame &= converged
        if has_moving_frame.any():
            is_direct &= _run_pilot(part, start, rng)

    groups = []
    length = 2 * max(1, n // (2 * REPLICATE_COUNT))
    is_direct &= has_moving_frame & is_unimodal
    for mask in (
        is_direct,
        has_moving_frame & is_unimodal & ~is_direct,
        has_moving_frame & ~is_unimodal,
        ~has_moving_frame,
    ):
        if not len(index := np.flatnonzero(mask)):
            continue
        make_blocks = make_part if mask.all() else _select_blocks(make_part, index)
        group_start = start[index] if has_moving_frame[index[0]] else None
        if is_direct[index[0]]:
            replicates = [
                draw_antithetic(length, len(index), dim, rng) for _ in range(REPLICATE_COUNT)
            ]
            z, log_density = map(np.array, zip(*replicates, strict=True))
            groups.append(
                LatentDraws(
                    make_blocks, index, z, log_density, group_start, np.zeros((1, len(index)))
                )
            )
        else:
            # For a multimodal block, try both the moving frame and the identity frame.
            frame_starts = (
                [group_start]
                if group_start is None or is_unimodal[index[0]]
                else [group_start, None]
            )
            alternatives = [
                _draw_by_mcmc(make_blocks, index, anchors, b, n, budget, rng) for b in frame_starts
            ]
            groups.append(
                min(alternatives, key=lambda d: d.compute_log_score_variance(anchors[0], upper))
                if alternatives[1:]
                else alternatives[0]
            )
    return groups


def is_near_normal(blocks: DifferentiableIntegrand, seed: int | None) -> bool:
    """Return whether every block can be drawn directly, with no Markov chain."""
    with np.errstate(all="ignore"):
        return bool(_run_pilot(blocks, find_modes(blocks).location, make_rng(seed)).all())


def _run_pilot(blocks: DifferentiableIntegrand, start: Array, rng: np.random.Generator) -> Array:
    """Return, for each block, whether importance sampling around its mode is efficient enough."""
    z, log_density = draw_antithetic(_PILOT_SIZE, blocks.count, blocks.dim, rng)
    log_weights = np.fmax(
        blocks.log_density(AffineFrame.from_blocks(blocks, start).transform(z)) - log_density,
        -np.inf,
    )
    return compute_relative_ess(log_weights.T) > _MIN_EFFICIENCY


def _select_blocks(make_part: IntegrandFactory, index: Array) -> IntegrandFactory:
    return lambda x: make_part(x).take(index)


def _draw_by_mcmc(
    make_blocks: IntegrandFactory,
    index: Array,
    anchors: Sequence[Array],
    start: Array | None,
    n: int,
    budget: float,
    rng: np.random.Generator,
) -> LatentDraws:
    posteriors, points, errors = [], [], []
    for blocks in map(make_blocks, anchors):
        frame = (
            AffineFrame.make_identity(blocks.count, blocks.dim)
            if start is None
            else AffineFrame.from_blocks(blocks, start)
        )
        integrator = Integrator(blocks, budget / len(anchors), rng)
        zeros = np.zeros(1)
        allocate_draws(
            [AllocationEntry(integrator, np.zeros(blocks.count, int))],
            zeros,
            zeros,
            zeros,
            _BRIDGE_TOL,
        )
        w = integrator.sample_posterior(max(2, n // (integrator.chains * len(anchors))))
        z = frame.standardise(w.reshape(-1, *w.shape[2:]))
        points.append(z.reshape(REPLICATE_COUNT, -1, *z.shape[1:]))
        posteriors.append((blocks, frame, frame.log_jacobian - integrator.integrals.value))
        errors.append(integrator.integrals.se)
    z = np.concatenate(points, 1)
    terms = [
        [b.log_density(frame.transform(replicate)) + shift for replicate in z]
        for b, frame, shift in posteriors
    ]
    log_density = compute_log_sum(np.fmax(terms, -np.inf), 0) - np.log(len(anchors))
    return LatentDraws(make_blocks, index, z, log_density, start, np.array(errors))
