"""The integral of a density from the draws of an external sampler.

The draws are bridged if they pass checks of mixing, agreement with the density, and mode coverage.
If they fail, or are too few for the tolerance, they initialise new chains.
"""

import numpy as np

from likewise.likelihoods.marginal.sampling.bridge import (
    BridgeAccumulator,
    BridgeEstimate,
    solve_bridge,
)
from likewise.likelihoods.marginal.sampling.density_adapters import CountingDensity
from likewise.likelihoods.marginal.sampling.integrator import SampledIntegrals
from likewise.likelihoods.marginal.sampling.ray_search import compute_search_size
from likewise.likelihoods.marginal.sampling.tempered_chains import TemperedChainBatch
from likewise.likelihoods.marginal.sampling.user_density import (
    LogJoint,
    UnconstrainedDensity,
    find_mode_mixture,
)
from likewise.numerics.arrays import Array
from likewise.numerics.samplers.mcmc_kernels import ChainState
from likewise.numerics.samplers.mixture import Mixture
from likewise.numerics.samplers.reference import AlignedTarget, Reference

_BATCH_COUNT = 25
_CHAIN_COUNT = 96
_MAX_TRAINING_DRAWS = 20_000
#: A false positive costs only time, so the checks are strict.
_MAX_RHAT = 1.05
_MAX_DISCREPANCY = 2.5


class ExternalDrawsIntegrator:
    """An integrator of `log_joint`, which is finite at all `draws`: (n, dim), ordered by chain."""

    def __init__(
        self, log_joint: LogJoint, draws: Array, budget: float, rng: np.random.Generator
    ) -> None:
        self.budget, self.rng = budget, rng
        self.notes: list[str] = []
        self.chain_batch: TemperedChainBatch | None = None
        self.external_estimate: BridgeEstimate | None = None
        block = UnconstrainedDensity(log_joint, draws)
        self.density, draws = CountingDensity(block), block.unconstrain(draws)
        self.density.invalid += block.invalid
        # Even segments fit the reference, and odd segments enter the estimate.
        segments = np.array_split(draws, 8)
        train, holdout = np.vstack(segments[::2]), np.vstack(segments[1::2])
        train = train[None, :: -(-len(train) // _MAX_TRAINING_DRAWS)]
        self.x = holdout[None, np.linspace(0, len(holdout) - 1, _CHAIN_COUNT).astype(int)]

        search_size = compute_search_size(block, budget)
        modes = find_mode_mixture(
            block, draws[:: -(-len(draws) // _MAX_TRAINING_DRAWS)], search_size, rng
        )
        self.is_unimodal = modes is None
        mode_counts = np.array([1 if modes is None else modes.mean.shape[1]])
        self.integrals = SampledIntegrals.make_empty(self.density, mode_counts, holdout[:1])
        if modes is None:
            start = Mixture.from_points(train, dense=block.dim <= 500).fit_em(train, 3)
            self.reference = Reference(start).refit(train, True, rng)
            self.external_estimate = self._bridge_holdout(holdout)
        else:
            self._use_mode_mixture(modes, draws)
        if self.external_estimate is None:
            self.advance(np.ones(1))
        else:
            self.integrals.record(np.arange(1), self.external_estimate)

    def advance(self, growth: Array) -> None:
        if self.chain_batch is None:
            self.chain_batch = TemperedChainBatch(
                self.density, self.reference, self.x, self.budget, self.is_unimodal, self.rng
            )
        else:
            self.chain_batch.extend(np.arange(1), growth)
        self.integrals.record(
            np.arange(1), _pool_estimates(self.external_estimate, self.chain_batch.estimate())
        )

    def _use_mode_mixture(self, modes: Mixture, draws: Array) -> None:
        """Use `modes` as the reference for new chains, since external ones often misweight them."""
        self.reference = Reference(modes)
        visits = np.bincount(
            modes.compute_component_log_densities(modes.whiten(draws[None]))[0].argmax(0),
            minlength=modes.mean.shape[1],
        )
        if (visits == 0).any():
            self.notes.append(
                f"the draws miss {(visits == 0).sum()} of the {len(visits)} modes that were found, "
                "so new chains were run. Check the sampler that made them."
            )

    def _bridge_holdout(self, holdout: Array) -> BridgeEstimate | None:
        length = len(holdout) // _BATCH_COUNT
        if length < 4:
            return None
        holdout = holdout[: length * _BATCH_COUNT]
        target, mixture = AlignedTarget(self.density, self.reference), self.reference.mixture
        log_ratios_p = ChainState.from_points(
            self.reference.to_aligned(holdout[None]), target, mixture
        ).excess
        reference_draws = mixture.draw(_BATCH_COUNT * max(2 * length, 160), self.rng)
        log_ratios_q = ChainState.from_points(reference_draws, target, mixture).excess
        centre = solve_bridge(log_ratios_q[:, None], log_ratios_p[:, None])[0] + np.log(
            log_ratios_p.size / log_ratios_q.size
        )
        log_ratios = [
            values.reshape(1, 1, _BATCH_COUNT, -1) for values in (log_ratios_q, log_ratios_p)
        ]
        estimate = BridgeAccumulator.from_log_ratios(centre, *log_ratios).estimate()
        batch_means = holdout.reshape(_BATCH_COUNT, length, -1).mean(1)
        is_autocorrelated = (batch_means.var(0) > (0.15 + 2 / length) * holdout.var(0)).any()
        if is_autocorrelated or estimate.rhat[0] > _MAX_RHAT or not estimate.reliable[0]:
            return None
        # The identity holds about any centre, but only for draws from the density itself.
        discrepancy = BridgeAccumulator.from_log_ratios(
            centre - 1.5, *log_ratios
        ).compute_discrepancy(BridgeAccumulator.from_log_ratios(centre + 2.5, *log_ratios))
        if discrepancy > 2.5 * _MAX_DISCREPANCY:
            self.notes.append(
                "the draws do not follow the log density, so new chains were run. Check for a "
                "missing Jacobian, an unstated bound, or draws of another model."
            )
        return estimate if discrepancy < _MAX_DISCREPANCY else None


def _pool_estimates(external: BridgeEstimate | None, internal: BridgeEstimate) -> BridgeEstimate:
    if external is None:
        return internal
    if not internal.reliable[0]:
        return external
    difference, difference_se = (
        internal.value - external.value,
        np.hypot(internal.se, external.se) + 1e-300,
    )
    weight = (external.se / difference_se) ** 2
    se = (
        external.se * internal.se / difference_se
        if abs(difference) < 3.5 * difference_se
        else np.abs(difference) / 2
    )
    return internal._replace(
        value=external.value + weight * difference, se=se, ess=external.ess + internal.ess
    )
