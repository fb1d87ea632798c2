"""Incremental estimation of the log integrals of a batch of blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from likewise.likelihoods.marginal.integrands import IntegrandBatch
from likewise.likelihoods.marginal.sampling.bridge import BridgeEstimate
from likewise.likelihoods.marginal.sampling.density_adapters import (
    CountingDensity,
    WhitenedIntegrand,
)
from likewise.likelihoods.marginal.sampling.mode_search import search_modes
from likewise.likelihoods.marginal.sampling.ray_search import compute_search_size
from likewise.likelihoods.marginal.sampling.tempered_chains import TemperedChainBatch
from likewise.numerics.arrays import Array
from likewise.numerics.samplers.mcmc_kernels import ChainState
from likewise.numerics.samplers.mixture import Mixture
from likewise.numerics.samplers.reference import Reference
from likewise.numerics.samplers.tempering import anneal
from likewise.numerics.samplers.weights import compute_log_mean, compute_relative_ess, resample

#: With a smaller ratio of effective to total draws, the mode mixture fits the posterior poorly.
_MIN_EFFICIENCY = 0.15
_MIN_ANNEALING_BUDGET = 50_000
#: An unbiased estimate exceeds the truth by this much, in logs, under 1% of the time (Markov).
_MAX_LOG_OVERESTIMATE = 5.0
#: A log importance weight this far above the log integral shows mass that the modes do not explain.
_MAX_EXCESS = 6.0
_LATENTS_PER_CHAIN_BATCH = 1024


@dataclass
class SampledIntegrals:
    """The fields of `BridgeEstimate` for each block, with mode and evaluation counts."""

    value: Array
    se: Array
    overlap: Array
    rhat: Array
    ess: Array
    reliable: Array
    #: The number of modes found.
    modes: Array
    evaluations: Array
    #: The number of evaluations with a NaN or infinite density.
    invalid: Array
    #: (count, dim): the mode with the largest mass.
    mode: Array
    #: The estimated increase in `value` from undiscovered modes.
    log_missed_mass: Array

    @classmethod
    def make_empty(cls, density: CountingDensity, modes: Array, mode: Array) -> SampledIntegrals:
        value, se, overlap, rhat, ess = np.full((5, len(mode)), np.nan)
        estimate = value, se, overlap, rhat, ess, np.zeros(len(mode), bool)
        return cls(
            *estimate, modes, density.evaluations, density.invalid, mode, np.zeros(len(mode))
        )

    @classmethod
    def concatenate(cls, selections: Sequence[tuple[SampledIntegrals, Array]]) -> SampledIntegrals:
        """Join the blocks that each mask selects. `mode` is left empty, as dimensions may vary."""
        columns = {
            name: np.concatenate([vars(integrals)[name][mask] for integrals, mask in selections])
            for name in vars(selections[0][0]).keys() - {"mode"}
        }
        return cls(**columns, mode=np.empty((len(columns["value"]), 0)))

    def record(self, index: Array, estimate: BridgeEstimate) -> None:
        for name, values in estimate._asdict().items():
            getattr(self, name)[index] = values


class Integrator:
    """An incremental integrator, initialised by one importance sample around the modes.

    `budget` is the maximum number of evaluations of each block's density.
    """

    def __init__(
        self,
        blocks: IntegrandBatch,
        budget: float,
        rng: np.random.Generator,
        starts: int | None = None,
        chains: int | None = None,
    ) -> None:
        self.budget, self.rng, self.blocks = budget, rng, blocks
        self.chains = chains or (32 if budget < 20_000 or blocks.count * blocks.dim > 200 else 64)
        thorough = starts is None and budget >= _MIN_ANNEALING_BUDGET
        uses_rays = starts is None and not blocks.is_unimodal
        ray_evaluations = compute_search_size(blocks, budget) if uses_rays else 0
        max_modes = 4 if budget < 20_000 else 24
        self.mode_search = search_modes(blocks, starts, max_modes, rng, thorough, ray_evaluations)
        self.density = CountingDensity(self.mode_search.blocks)
        self.density.evaluations += ray_evaluations
        self.chain_batches: list[TemperedChainBatch] = []
        self.is_started = np.zeros(blocks.count, bool)
        mixture = self.mode_search.mixture
        mode_counts = (mixture.log_weight > -np.inf).sum(1)
        self.integrals = SampledIntegrals.make_empty(
            self.density, mode_counts, self.mode_search.mode
        )
        self.integrals.log_missed_mass = self.mode_search.log_missed_mass

        n = int(np.clip(min(budget / 16, 2**16 / (blocks.count * blocks.dim)), 128, 2048))
        self.pilot_log_integral, self.efficiency = np.empty((2, blocks.count))
        self.x = np.empty((blocks.count, self.chains, blocks.dim))
        for index in self._split_indices(np.arange(blocks.count)):
            chunk_mixture = mixture.take(index)
            pilot = ChainState.from_points(
                chunk_mixture.draw(n, rng), self.density.take(index), chunk_mixture
            )
            self.pilot_log_integral[index], self.efficiency[index] = (
                compute_log_mean(pilot.excess),
                compute_relative_ess(pilot.excess),
            )
            self.x[index] = resample(pilot.x, pilot.excess, self.chains, rng)
        relative_error = np.sqrt((1 / self.efficiency - 1).clip(0) / n)
        #: The importance sample's estimate minus 5 of its standard errors, or -inf.
        self.lower_bound = self.pilot_log_integral + np.log(np.fmax(1 - 5 * relative_error, 0))
        self.integrals.value[:] = self.pilot_log_integral
        self.integrals.se[:] = np.maximum(1, -np.log(np.maximum(self.efficiency, 1 / n)) / 1.5)

    def advance(self, growth: Array) -> None:
        """Bridge each block whose `growth` is over 1, or multiply its draws by that."""
        for batch in self.chain_batches:
            batch_growth = growth[batch.density.index]
            if len(index := np.flatnonzero(batch_growth > 1)):
                batch.extend(index, batch_growth[index])
        self._start_blocks((growth > 1) & ~self.is_started)
        for batch in self.chain_batches:
            self.integrals.record(batch.density.index, batch.estimate())
        deficit = self.pilot_log_integral - self.integrals.value
        # A bridge far below the searches' estimates has lost some of the mass that they found.
        is_unreliable = deficit > _MAX_LOG_OVERESTIMATE
        is_unreliable |= self.lower_bound > self.integrals.value + 4 * self.integrals.se
        self.integrals.se[is_unreliable] = np.maximum(self.integrals.se, deficit)[is_unreliable]
        self.integrals.reliable[is_unreliable] = False

    def raise_budget(self, budget: float) -> None:
        """Allow longer runs of the chains that have started, without a longer warm-up."""
        for batch in self.chain_batches:
            batch.budget = budget

    def sample_posterior(self, sweeps: int) -> Array:
        """Return posterior draws (chains, sweeps, count, dim). All blocks must be started."""
        x = np.full((self.blocks.count, self.chains, sweeps, self.blocks.dim), np.nan)
        for batch in self.chain_batches:
            x[batch.density.index] = batch.sample_posterior(sweeps)
        x = x.transpose(1, 2, 0, 3)
        if isinstance(view := self.mode_search.blocks, WhitenedIntegrand):
            return view.unwhiten(x.reshape(-1, *x.shape[2:])).reshape(x.shape)
        return x

    def _start_blocks(self, mask: Array) -> None:
        self.is_started |= mask
        is_difficult = (self.efficiency < _MIN_EFFICIENCY) | ~self.mode_search.is_complete
        # A broad component with no mode of its own shows only in the tails of the mixture.
        is_difficult |= self.mode_search.max_excess > self.pilot_log_integral + _MAX_EXCESS
        # A second mode that matters must keep a component of its own.
        is_unimodal = self.integrals.modes == 1
        categories = 2 * is_difficult + is_unimodal
        for category in np.unique(categories[mask]):
            members = np.flatnonzero(mask & (categories == category))
            run_separately = is_difficult[members[0]] and len(members) <= 4
            for index in members[:, None] if run_separately else self._split_indices(members):
                self._add_chain_batch(index, is_difficult[index[0]], is_unimodal[index[0]])

    def _add_chain_batch(self, index: Array, is_difficult: bool, is_unimodal: bool) -> None:
        density = self.density.take(index)
        mixture = self.mode_search.mixture.take(index)
        x = self.x[index]
        if is_difficult and not self.blocks.is_unimodal and self.budget >= _MIN_ANNEALING_BUDGET:
            mixture, x, is_unimodal = self._anneal_from_prior(index, density, mixture, is_unimodal)
        has_mass = self.pilot_log_integral[index] > -np.inf
        if not has_mass.all():
            self.integrals.se[index[~has_mass]] = 0
            self.integrals.reliable[index[~has_mass]] = self.density.invalid[index[~has_mass]] == 0
            kept = np.flatnonzero(has_mass)
            if not len(kept):
                return
            density, mixture, x = density.take(kept), mixture.take(kept), x[kept]
        self.chain_batches.append(
            TemperedChainBatch(density, Reference(mixture), x, self.budget, is_unimodal, self.rng)
        )

    def _anneal_from_prior(
        self, index: Array, density: CountingDensity, mixture: Mixture, is_unimodal: bool
    ) -> tuple[Mixture, Array, bool]:
        """Anneal from the prior, and weight this and the mode search by their estimated mass."""
        prior = density.blocks.sample_starts(256, self.rng).swapaxes(0, 1)
        broad = Mixture.from_points(prior, mixture.dense, df=4)
        particle_count = 512 if len(index) < 8 and self.blocks.dim <= 40 else 256
        particles, log_integral = anneal(density, broad, particle_count, self.rng)
        # Each search may have missed what the other found, so both start some of the chains.
        mode_weight = expit(self.pilot_log_integral[index] - log_integral)
        from_modes = np.arange(self.chains) + 0.5 < self.chains * mode_weight[:, None]
        # Kernels fitted to the particles bias their estimate upward, increasingly with dimension.
        self.pilot_log_integral[index] = np.fmax(
            self.pilot_log_integral[index], log_integral - self.blocks.dim / 4
        )
        thinned = particles[:, :: particles.shape[1] // self.chains]
        x = np.where(from_modes[..., None], self.x[index], thinned)
        if from_modes.all():
            return mixture, x, is_unimodal
        particle_mixture = Mixture.from_points(particles, mixture.dense).fit_em(particles, 3)
        return (
            particle_mixture.merge_components(mixture, np.nan_to_num(mode_weight).clip(1e-3, 0.9)),
            x,
            is_unimodal,
        )

    def _split_indices(self, index: Array) -> list[Array]:
        size = self.blocks.dim * self.mode_search.mixture.mean.shape[1]
        return np.array_split(
            index, min(len(index), -(-len(index) * size // _LATENTS_PER_CHAIN_BATCH))
        )
