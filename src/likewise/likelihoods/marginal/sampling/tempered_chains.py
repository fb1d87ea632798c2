"""Parallel tempering of a batch of blocks: an adaptive warm-up, then bridge sampling."""

from collections.abc import Iterator

import numpy as np

from likewise.likelihoods.marginal.sampling.bridge import (
    BridgeAccumulator,
    BridgeEstimate,
    solve_bridge,
)
from likewise.likelihoods.marginal.sampling.density_adapters import CountingDensity
from likewise.numerics.arrays import Array
from likewise.numerics.samplers.conditional_scale import ConditionalScale
from likewise.numerics.samplers.mcmc_kernels import ChainState, uses_gradient
from likewise.numerics.samplers.reference import AlignedTarget, Reference
from likewise.numerics.samplers.tempering import TemperatureLadder, respace_temperatures
from likewise.numerics.samplers.transport_maps import FunnelMap

#: With less overlap than this, intermediate temperatures are used.
_MIN_OVERLAP = 0.25
#: With more than this, swaps with the reference do nearly all the mixing.
_HIGH_OVERLAP = 0.7
#: The distance between temperatures, in standard deviations of their log ratio.
_TEMPERATURE_SPACING = 1.4
_MAX_TEMPERATURES = 16
#: With an R-hat above this, chains are not yet mixing well.
_SLOW_MIXING_RHAT = 1.04
_MAX_REFITS = 6
_MAX_SCALE_MAP_FITS = 2
#: A smaller budget pays for neither a conditional scale map nor a long first run.
_MIN_THOROUGH_BUDGET = 50_000
_SCALE_MAP_POINTS = 96
_MIN_SWEEPS = 8
_VALUES_PER_CHUNK = 1 << 16


class TemperedChainBatch:
    """Chains for each block, started at `x` (count, chains, dim), and bridged to a reference.

    The reference, temperatures and step sizes are fitted in a warm-up, whose draws are discarded.
    `reshape` allows a reference of a different form from the initial one.
    """

    def __init__(
        self,
        density: CountingDensity,
        reference: Reference,
        x: Array,
        budget: float,
        reshape: bool,
        rng: np.random.Generator,
    ) -> None:
        self.density, self.budget, self.rng = density, budget, rng
        self.count, self.chains, self.dim = x.shape
        self.overlap = np.zeros(self.count)
        #: Double the warm-up length for batches of at most 8 blocks, to reach thin tails.
        self.warmup_multiplier = 1 if self.count > 8 else 2
        thorough = self.warmup_multiplier > 1 and budget >= _MIN_THOROUGH_BUDGET
        #: Components centred on modes are too narrow to guide moves between or beyond them.
        self.jumps_per_sweep = 2 if thorough and not reshape else 0
        self._set_reference(reference, x, np.full(self.count, 0.5), np.ones((self.count, 1)), None)
        centre, warmup_sweeps = self._warm_up(reshape)
        # After a refit, the chains under-represent the regions that the new reference lacks. A run
        # as long as the warm-up lets them return, which the estimate and its error both need.
        sweeps = self._limit_sweeps(
            max(24 * self.warmup_multiplier, warmup_sweeps if thorough else 0), 1 / 5
        )
        self.accumulator = self._accumulate_sweeps(np.arange(self.count), centre, sweeps)
        # A high R-hat shows that a chain reached a region that the reference underweights. Until
        # the other chains reach it too, the estimate and its error are both too low.
        while self.warmup_multiplier > 1:
            slow = np.flatnonzero(self.estimate().rhat > _SLOW_MIXING_RHAT)
            if not len(slow) or self._get_budget_fraction_used(slow) > 1 / 10:
                break
            self.extend(slow, np.full(len(slow), 2.0))

    def estimate(self) -> BridgeEstimate:
        return self.accumulator.estimate()

    def extend(self, index: Array, growth: Array) -> None:
        """Multiply the number of draws of the blocks at `index` by `growth`, within the budget."""
        remaining_fraction = 1 - self._get_budget_fraction_used(index)
        requested_sweeps = int(np.median((growth - 1) * self.accumulator.length[index])) + 1
        increment = self._accumulate_sweeps(
            index,
            self.accumulator.centre[index],
            self._limit_sweeps(requested_sweeps, remaining_fraction),
        )
        old, new = self.estimate(), increment.estimate()
        # Earlier draws that the later ones contradict were still part of the warm-up.
        has_drifted = np.abs(old.value[index] - new.value) > 3.5 * np.hypot(old.se[index], new.se)
        self.accumulator.clear(index[has_drifted & new.reliable])
        self.accumulator.add(increment, index)

    def sample_posterior(self, sweeps: int) -> Array:
        """Return further posterior draws, with shape (count, chains, sweeps, dim)."""
        target = AlignedTarget(self.density, self.reference)
        return self._to_original_coordinates(
            [self.ladder.x[:, -1] for _ in self._run_sweeps(target, self.ladder, sweeps)]
        )

    def _warm_up(self, reshape: bool) -> tuple[Array, int]:
        """Refit the reference until the overlap stops improving.

        Return the centres of the bridges and the number of sweeps.
        """
        sweep_count = 0
        sweeps = 2 + max(8, min(40 * self.dim, 2000) // self.chains)
        max_refits = 1 if self.budget < 10_000 else _MAX_REFITS
        for refit in range(max_refits + 1):
            target, posterior_states, log_ratios = (
                AlignedTarget(self.density, self.reference),
                [],
                [],
            )
            if refit or self.overlap.min() < _HIGH_OVERLAP:
                sweeps = max(12 * self.warmup_multiplier, int(1.3 * sweeps))
            for excess in self._run_sweeps(
                target, self.ladder, self._limit_sweeps(sweeps, 1 / 10), True
            ):
                posterior_states.append(self.ladder.x[:, -1])
                log_ratios.append(excess)
            sweep_count += len(posterior_states)
            kept = slice(len(posterior_states) // 4, None)
            bridge_ratios = self._compute_bridge_log_ratios(self.ladder, log_ratios[kept])
            centre, overlaps = solve_bridge(
                *(values.reshape(*values.shape[:2], -1) for values in bridge_ratios)
            )
            self.overlap = overlaps.prod(1)
            has_high_overlap = self.overlap.min() > _HIGH_OVERLAP
            # Among few blocks, what a better reference could save is less than its cost.
            if refit == max_refits or (
                has_high_overlap and not refit and (1 - self.overlap).sum() < 0.07 * self.count**0.5
            ):
                break
            draws = self._to_original_coordinates(posterior_states[kept])
            flat = draws.reshape(self.count, -1, self.dim)
            scale_map = self._fit_scale_map(flat) if refit < _MAX_SCALE_MAP_FITS else None
            refitted = self.reference.refit(flat, reshape, self.rng, scale_map)
            if (
                refitted is self.reference
                and (has_high_overlap or refit >= 2)
                and overlaps.min() > _MIN_OVERLAP
            ):
                break
            step = self.ladder.steps[:, -1]
            self._set_reference(refitted, draws[:, :, -1], step, self.ladder.betas, overlaps)
        return centre, sweep_count

    def _fit_scale_map(self, draws: Array) -> ConditionalScale | None:
        """Return a map that removes funnels, or None if there are none or it is too costly."""
        point_count = min(_SCALE_MAP_POINTS, draws.shape[1])
        too_costly = point_count * (2 * self.dim + 1) > self.budget / 30
        if (
            too_costly
            or self.warmup_multiplier == 1
            or self.dim == 1
            or self.budget < _MIN_THOROUGH_BUDGET
        ):
            return None
        index = np.linspace(0, draws.shape[1] - 1, point_count).astype(int)
        return ConditionalScale.fit(draws[:, index], self.density.log_density)

    def _set_reference(
        self, reference: Reference, x: Array, step: Array, betas: Array, overlaps: Array | None
    ) -> None:
        """Restart the chains with `reference`, and as many temperatures as the overlap needs."""
        self.reference = reference
        target, mixture = AlignedTarget(self.density, reference), reference.mixture
        posterior_state = ChainState.from_points(reference.to_aligned(x), target, mixture)
        reference_state = ChainState.from_points(
            mixture.draw(self.chains, self.rng), target, mixture
        )
        self.overlap = solve_bridge(reference_state.excess, posterior_state.excess)[1]
        new_betas = np.ones((self.count, 1))
        if np.quantile(self.overlap, 0.1) < _MIN_OVERLAP:
            if overlaps is None or betas.shape[1] == 1:
                # The reference has mass where the posterior is negligible: start with small betas.
                betas = np.linspace(0, 1, 9)[None, 1:].repeat(self.count, 0) ** 2
                distances = _convert_overlap_to_distance(self.overlap)[:, None].repeat(8, 1) / 8
            else:
                distances = _convert_overlap_to_distance(overlaps)
            required_count = np.ceil(np.quantile(distances.sum(1), 0.9) / _TEMPERATURE_SPACING)
            max_count = min(_MAX_TEMPERATURES, max(1, self.budget // (400 * self.chains)))
            new_betas = respace_temperatures(
                betas, distances, int(min(max(required_count, 2), max_count))
            )
        self.ladder = TemperatureLadder.start(posterior_state, new_betas, step)

    def _accumulate_sweeps(self, index: Array, centre: Array, sweeps: int) -> BridgeAccumulator:
        target = AlignedTarget(self.density.take(index), self.reference.take(index))
        ladder = self.ladder.take(index)
        accumulator, pending = None, []
        for sweep_count, excess in enumerate(self._run_sweeps(target, ladder, sweeps), 1):
            pending.append(excess)
            if sweep_count == sweeps or len(pending) * excess.size > _VALUES_PER_CHUNK:
                increment, pending = (
                    BridgeAccumulator.from_log_ratios(
                        centre, *self._compute_bridge_log_ratios(ladder, pending)
                    ),
                    [],
                )
                if accumulator is None:
                    accumulator = increment
                else:
                    accumulator.add(increment)
        self.ladder.x[index], self.ladder.excess[index] = ladder.x, ladder.excess
        assert accumulator is not None
        return accumulator

    def _run_sweeps(
        self, target: AlignedTarget, ladder: TemperatureLadder, sweeps: int, tune: bool = False
    ) -> Iterator[Array]:
        """Advance the chains, yielding the log ratio to the reference at every temperature."""
        mixture = target.reference.mixture
        batch_size = int(np.clip(_VALUES_PER_CHUNK // ladder.x[:, 0].size, 1, 8))
        stride = self._get_local_move_stride()
        for sweep in range(sweeps):
            if sweep % batch_size == 0:
                reference_draws = mixture.draw(
                    self.chains * min(batch_size, sweeps - sweep), self.rng
                )
                reference_state = ChainState.from_points(reference_draws, target, mixture)
            if sweep % stride == stride // 2:
                steps = ladder.step_within_temperatures(target, mixture, self.rng)
                ladder.steps = steps if tune else ladder.steps
            for _ in range(self.jumps_per_sweep):
                ladder.jump(target, mixture, self.rng)
            chunk = np.s_[
                :, sweep % batch_size * self.chains : (sweep % batch_size + 1) * self.chains
            ]
            yield ladder.swap(
                ChainState(reference_state.x[chunk], reference_state.excess[chunk]), self.rng
            )

    def _get_budget_fraction_used(self, index: Array) -> float:
        """Return the smallest fraction of the budget used by any block at `index`."""
        return self.density.evaluations[self.density.index[index]].min() / self.budget

    def _get_local_move_stride(self) -> int:
        """Return the number of sweeps for each local move."""
        if any(
            isinstance(transport_map, FunnelMap | ConditionalScale)
            for transport_map in self.reference.transport_maps
        ):
            return 2 if self.overlap.min() > _HIGH_OVERLAP else 1
        overlap = np.quantile(self.overlap, 0.02)
        if overlap > 0.93 or (self.count > 8 and overlap > _HIGH_OVERLAP):
            return 8
        return 2 if overlap > _HIGH_OVERLAP else 1

    def _limit_sweeps(self, sweeps: int, budget_fraction: float) -> int:
        """Return `sweeps`, capped at the number that `budget_fraction` pays for."""
        move_cost = 5 if uses_gradient(self.density, self.dim) else 1
        temperature_cost = move_cost / self._get_local_move_stride() + self.jumps_per_sweep
        cost = self.chains * (1 + self.ladder.betas.shape[1] * temperature_cost)
        return max(_MIN_SWEEPS, min(sweeps, int(budget_fraction * self.budget / cost)))

    def _to_original_coordinates(self, posterior_states: list[Array]) -> Array:
        z = np.stack(posterior_states, 2)
        return self.reference.to_original(z.reshape(self.count, -1, self.dim))[0].reshape(z.shape)

    @staticmethod
    def _compute_bridge_log_ratios(
        ladder: TemperatureLadder, log_ratios: list[Array]
    ) -> tuple[Array, Array]:
        """Return the log ratio of each bridge at the draws of its lower and its upper beta."""
        excess, beta_steps = np.stack(log_ratios, -1), ladder.gaps[..., None, None]
        return beta_steps * excess[:, :-1], beta_steps * excess[:, 1:]


def _convert_overlap_to_distance(overlap: Array) -> Array:
    """Approximate the distance, in standard deviations, between two normals with `overlap`."""
    return np.sqrt(-5.5 * np.log(overlap.clip(1e-12, 1)))
