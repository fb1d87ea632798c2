"""Monte Carlo maximum likelihood.

The draws are fixed, so the estimated log-likelihood is a smooth function of the parameters, and its
difference between two points is an estimated log ratio. The optimiser proposes Newton steps from
Fisher's identity and accepts them by that ratio. `make_refined_likelihood` adds draws until the
errors of every estimate and of its standard error are a small fraction of that standard error.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from likewise.errors import TooLargeError
from likewise.likelihoods.base import ApproximationBias, Likelihood
from likewise.likelihoods.marginal.integrands import DifferentiableIntegrand
from likewise.likelihoods.marginal.monte_carlo.draws import (
    REPLICATE_COUNT,
    ImportanceSums,
    LatentDraws,
    draw_latents,
)
from likewise.likelihoods.marginal.monte_carlo.frames import AffineFrame, FrameJacobian
from likewise.likelihoods.marginal.monte_carlo.information import (
    SampledInformation,
    difference_in_exact_frames,
    difference_in_linear_frames,
)
from likewise.likelihoods.marginal.protocol import (
    MAX_SAMPLED_DIMENSION,
    LatentModel,
    MarginalLikelihood,
)
from likewise.numerics.arrays import Array, cache_last_point, zero_non_finite
from likewise.numerics.optimize import Evaluation
from likewise.numerics.parallel import make_rng

#: The target Monte Carlo error of each estimate and standard error, relative to the latter.
_TARGET_RELATIVE_ERROR = 0.02
#: The target error of the log-likelihood, pursued with at most 1/8 of the budget.
_TARGET_LOGLIK_ERROR = 0.015
#: Rows times draws in one evaluation. A fit makes about ten at its final size.
_MAX_EVALUATION_COST = 5e7
_MAX_STORED_VALUES = 1.5e7
_MAX_DRAWS = 1 << 18
_MAX_STAGES = 12
#: With fewer effective draws in a block, the variance between replicates understates the error.
_MIN_EFFECTIVE_DRAWS = 16


class _SampledEvaluation(NamedTuple):
    value: float
    sums: list[ImportanceSums]
    frames: list[tuple[AffineFrame, FrameJacobian | None]]
    has_scores: bool


class MonteCarlo(MarginalLikelihood):
    """The importance-sampled likelihood, anchored at `start` or by default at the Laplace MLE."""

    method = "monte-carlo"
    has_exact_curvature = False
    tolerance = 2e-3
    is_expensive = True

    def __init__(self, model: LatentModel, start: Array | None, seed: int | None) -> None:
        if model.block_dim > MAX_SAMPLED_DIMENSION:
            raise TooLargeError(
                f"{model.block_dim:,} latent variables depend on each other, and monte-carlo "
                f"takes at most {MAX_SAMPLED_DIMENSION:,}. Use method='laplace'."
            )
        super().__init__(model)
        self.seed = seed
        self.anchors = [] if start is None else [start]
        self.size = int(np.clip(6e5 / model.evaluation_cost, 4 * REPLICATE_COUNT, 1536))
        self.stage, self._parameter_relative_error, self._se_relative_error = 0, 0.0, 0.0
        self._cache: dict[bytes, _SampledEvaluation] = {}

    def get_starts(self) -> Array:
        if not self.anchors:
            maxima = self.model.make_laplace().find_approximate_maxima(0.05, max_step=2)
            self.anchors = [maxima.x[np.argmax(np.fmax(maxima.value, -np.inf))]]
        return self.anchors[0][None]

    def compute_value(self, x: Array) -> float:
        return self._evaluate_cached(x, with_scores=False).value

    def evaluate(self, x: Array) -> Evaluation:
        evaluation = self._evaluate_cached(x, with_scores=True)
        if evaluation.value > -np.inf:
            gradient = self.model.evaluate_exact_terms(x).gradient + sum(
                s.scores.sum(0) for s in evaluation.sums
            )
            if np.isfinite(gradient).all():
                return Evaluation(evaluation.value, gradient)
        return Evaluation(-np.inf, np.zeros(len(x)))

    def compute_information(self, x: Array) -> Array:
        return self._estimate_information(x).value

    @cache_last_point
    def _estimate_information(self, x: Array) -> SampledInformation:
        """Use the cheaper of two estimators, unless its Monte Carlo error is too large."""
        evaluation = self._evaluate_cached(x, with_scores=True)
        arguments = self.model, self._draws, evaluation.frames, x
        block_count = sum(len(draws.index) for draws in self._draws)
        # The error is estimated from the replicates of all blocks, so a few blocks need more.
        fraction = min(1, max(0.25 if block_count > 3 else 0.5, 512 / self.size))
        estimate = difference_in_linear_frames(*arguments, fraction)
        is_free = (x > self.parameters.lower) & (x < self.parameters.upper)
        covariance = np.zeros_like(estimate.value)
        free = np.ix_(is_free, is_free)
        covariance[free] = np.linalg.pinv(zero_non_finite(estimate.value[free]), hermitian=True)
        if estimate.compute_relative_error(covariance) <= _TARGET_RELATIVE_ERROR:
            return estimate
        return difference_in_exact_frames(*arguments, fraction)

    def compute_scores(self, x: Array) -> Array:
        sums = self._evaluate_cached(x, with_scores=True).sums
        order = np.argsort(np.concatenate([np.empty(0, int), *(d.index for d in self._draws)]))
        blocks = np.vstack([np.empty((0, len(x))), *(s.scores for s in sums)])
        return np.vstack([blocks[order], self.model.compute_exact_term_scores(x)])

    def estimate_error(self, x: Array) -> float:
        sums = self._evaluate_cached(x, with_scores=False).sums
        return _combine_errors([s.deviations for s in sums] + [s.bridge_errors for s in sums], sums)

    def estimate_difference_error(self, x: Array, other: Array) -> float:
        sums, other_sums = (
            self._evaluate_cached(point, with_scores=False).sums for point in (x, other)
        )
        pairs = list(zip(sums, other_sums, strict=True))
        deviations = [a.deviations - b.deviations for a, b in pairs]
        return _combine_errors(
            deviations + [a.bridge_errors - b.bridge_errors for a, b in pairs], sums + other_sums
        )

    def estimate_gradient_covariance(self, x: Array) -> Array:
        covariance = np.zeros((len(x), len(x)))
        for sums in self._evaluate_cached(x, with_scores=True).sums:
            deviations = sums.score_deviations.reshape(sums.deviations.size, len(x))
            covariance += deviations.T @ deviations
        return covariance

    def make_refined_likelihood(self, x: Array, covariance: Array) -> Likelihood | None:
        self._parameter_relative_error = float(
            np.sqrt(
                np.linalg.eigvals(covariance @ self.estimate_gradient_covariance(x)).real.max(
                    initial=0
                )
            )
        )
        sums = self._evaluate_cached(x, with_scores=True).sums
        loglik_error = _combine_errors([s.deviations for s in sums], sums)
        estimate_size = min(
            self.size * (self._parameter_relative_error / _TARGET_RELATIVE_ERROR) ** 2,
            self._max_size,
        )
        loglik_size = min(
            self.size * (loglik_error / _TARGET_LOGLIK_ERROR) ** 2, self._max_size / 8
        )
        self._se_relative_error = self._estimate_information(x).compute_relative_error(covariance)
        se_size = min(
            self.size * (self._se_relative_error / _TARGET_RELATIVE_ERROR) ** 2, self._max_size
        )
        required_size = max(estimate_size, loglik_size, se_size)
        if required_size > self.size:
            return self._make_next_stage([x], min(1.4 * required_size, 16 * self.size))
        # Posterior draws are efficient only near their anchor, and `x` may have other modes.
        shift = x - self.anchors[0]
        is_far = shift @ np.linalg.pinv(covariance, hermitian=True) @ shift > 1
        uses_mcmc = any(draws.bridge_errors.any() for draws in self._draws)
        is_multimodal = not all(part.is_unimodal for part in self.model.make_integrands(x))
        return (
            self._make_next_stage([x], self.size)
            if is_far and (uses_mcmc or is_multimodal)
            else None
        )

    def estimate_bias(self, x: Array, covariance: Array) -> ApproximationBias | None:
        """Report the Monte Carlo error, which is large only if the budget ended first."""
        remedy = "Compare fits with other values of seed=, or simplify the random effects."
        return ApproximationBias(self._parameter_relative_error, remedy)

    def increase_sample_size(self, points: Sequence[Array]) -> Likelihood | None:
        if self.size >= self._max_size and len(points) <= len(self.anchors):
            return None
        return self._make_next_stage(points, 4 * self.size)

    def get_notes(self, x: Array) -> list[str]:
        notes = []
        if self._parameter_relative_error > 1.25 * _TARGET_RELATIVE_ERROR:
            notes.append(
                f"The sampling budget ended at {self.size:,} draws, with Monte Carlo errors of up "
                f"to {self._parameter_relative_error:.0%} of a standard error in the estimates."
            )
        if self._se_relative_error > 1.25 * _TARGET_RELATIVE_ERROR:
            notes.append(
                f"The sampling budget ended at {self.size:,} draws, with Monte Carlo errors of up "
                f"to {self._se_relative_error:.0%} in the standard errors."
            )
        if invalid := sum(
            sums.invalid for sums in self._evaluate_cached(x, with_scores=False).sums
        ):
            notes.append(
                f"The log density was NaN at {invalid} draws, which were given no mass. Check "
                "that it is defined for every value of the latent variables."
            )
        return notes

    @cached_property
    def _max_size(self) -> int:
        latent_count = sum(
            part.count * part.dim for part in self.model.make_integrands(self.get_starts()[0])
        )
        return int(
            min(
                _MAX_EVALUATION_COST / self.model.evaluation_cost,
                _MAX_STORED_VALUES / max(latent_count, 1),
                _MAX_DRAWS,
            )
        )

    @cached_property
    def _draws(self) -> list[LatentDraws]:
        groups, offset = [], 0
        budget = float(np.clip(2 * _MAX_EVALUATION_COST / self.model.evaluation_cost, 4e3, 1e6))
        for part_index, part in enumerate(self.model.make_integrands(self.get_starts()[0])):
            rng = make_rng(self.seed, self.stage, part_index)
            make_part, upper = partial(self._make_part, part_index), self.parameters.upper
            for draws in draw_latents(make_part, self.anchors, upper, self.size, budget, rng):
                draws.index = draws.index + offset
                groups.append(draws)
            offset += part.count
        return groups

    def _make_part(self, part_index: int, x: Array) -> DifferentiableIntegrand:
        return self.model.make_integrands(x)[part_index]

    def _make_next_stage(self, anchors: Sequence[Array], size: float) -> MonteCarlo | None:
        if self.stage == _MAX_STAGES:
            return None
        likelihood = MonteCarlo(self.model, None, self.seed)
        likelihood.anchors, likelihood.stage = list(anchors), self.stage + 1
        likelihood.size = max(self.size, min(int(size), self._max_size))
        return likelihood

    def _evaluate_cached(self, x: Array, with_scores: bool) -> _SampledEvaluation:
        cached = self._cache.get(x.tobytes())
        if cached is not None and (cached.has_scores or not with_scores):
            return cached
        sums, frames = [], []
        with np.errstate(all="ignore"):
            for draws in self._draws:
                blocks = draws.make_blocks(x)
                frame = draws.make_frame(blocks)
                jacobian = (
                    draws.compute_frame_jacobian(x, self.parameters.upper, frame)
                    if with_scores
                    else None
                )
                sums.append(draws.compute_sums(blocks, frame, jacobian, with_scores))
                frames.append((frame, jacobian))
            value = float(
                self.model.evaluate_exact_terms(x).value + sum(s.value.sum() for s in sums)
            )
        evaluation = _SampledEvaluation(
            value if np.isfinite(value) else -np.inf, sums, frames, with_scores
        )
        self._cache = dict([*self._cache.items(), (x.tobytes(), evaluation)][-2:])
        return evaluation


def _combine_errors(deviations: Sequence[Array], sums: Sequence[ImportanceSums]) -> float:
    """Return the error of a sum of logs: variance, bias and a penalty for a low effective size."""
    variance = sum(float((part**2).sum()) for part in deviations)
    variance += sum(float((np.log(_MIN_EFFECTIVE_DRAWS / s.ess).clip(0) ** 2).sum()) for s in sums)
    return float(np.hypot(np.sqrt(variance), variance / 2))
