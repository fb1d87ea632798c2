"""Parallel tempering and annealing along `reference * (target / reference)**beta`, for beta from 0
to 1.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from likewise.numerics.arrays import Array
from likewise.numerics.samplers.mcmc_kernels import (
    ChainState,
    Target,
    compute_mixture_gradient,
    jump_along_axis,
    step_chains,
    uses_gradient,
)
from likewise.numerics.samplers.mixture import Mixture
from likewise.numerics.samplers.weights import compute_log_mean, compute_relative_ess, resample

_MAX_STAGES = 120


@dataclass
class TemperatureLadder:
    """Independent chains of parallel tempering, whose level at beta = 0 is drawn from the
    reference.

    With one further level, a swap is an independence Metropolis-Hastings step.
    """

    x: Array  # (count, temperatures, chains, dim)
    excess: Array
    betas: Array  # (count, temperatures), ending in 1
    steps: Array

    @classmethod
    def start(cls, top: ChainState, betas: Array, step: Array) -> TemperatureLadder:
        temperature_count = betas.shape[1]
        x, excess = (np.repeat(field[:, None], temperature_count, 1) for field in top)
        return cls(x, excess, betas, np.repeat(step[:, None], temperature_count, 1))

    @property
    def gaps(self) -> Array:
        return np.diff(self.betas, prepend=0)

    def take(self, index: Array) -> TemperatureLadder:
        return TemperatureLadder(
            self.x[index], self.excess[index], self.betas[index], self.steps[index]
        )

    def step_within_temperatures(
        self, target: Target, reference: Mixture, rng: np.random.Generator
    ) -> Array:
        """Take one step at every temperature. Return tuned step sizes, for warm-up only."""
        count, _, _, dim = self.x.shape
        flat = ChainState(self.x.reshape(count, -1, dim), self.excess.reshape(count, -1))
        moved, steps = step_chains(target, reference, flat, self.betas, self.steps, rng)
        self.x, self.excess = moved.x.reshape(self.x.shape), moved.excess.reshape(self.excess.shape)
        return steps

    def jump(self, target: Target, reference: Mixture, rng: np.random.Generator) -> None:
        """Propose a long move of one coordinate for every chain at every temperature."""
        count, _, chains, dim = self.x.shape
        flat = ChainState(self.x.reshape(count, -1, dim), self.excess.reshape(count, -1))
        moved = jump_along_axis(target, reference, flat, self.betas.repeat(chains, 1), rng)
        self.x, self.excess = moved.x.reshape(self.x.shape), moved.excess.reshape(self.excess.shape)

    def swap(self, fresh: ChainState, rng: np.random.Generator) -> Array:
        """Propose swaps between adjacent temperatures, even pairs and then odd, with `fresh` at
        beta = 0.

        Returns the excess at every temperature before the swaps, (count, temperatures + 1, chains).
        """
        x = np.concatenate([fresh.x[:, None], self.x], 1)
        before = np.concatenate([fresh.excess[:, None], self.excess], 1)
        excess, gaps = before.copy(), self.gaps[..., None]
        for parity in range(min(2, gaps.shape[1])):
            low, high = np.s_[:, parity:-1:2], np.s_[:, parity + 1 :: 2]
            gain = gaps[:, parity::2] * (excess[low] - excess[high])
            swapped = gain > -rng.standard_exponential(gain.shape)
            for field, mask in ((x, swapped[..., None]), (excess, swapped)):
                field[low], field[high] = (
                    np.where(mask, field[high], field[low]),
                    np.where(mask, field[low], field[high]),
                )
        self.x, self.excess = x[:, 1:], excess[:, 1:]
        return before


def respace_temperatures(betas: Array, distances: Array, temperature_count: int) -> Array:
    """Return evenly spaced inverse temperatures, given the `distances` between the current ones."""
    along = np.cumsum(distances + 1e-6, 1)
    marks = np.arange(1, temperature_count + 1) / temperature_count
    return np.array(
        [
            np.interp(marks, np.append(0, length / length[-1]), np.append(0, beta))
            for length, beta in zip(along, betas, strict=True)
        ]
    )


def anneal(target: Target, broad: Mixture, n: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Carry `n` particles from a broad density to the target, by sequential Monte Carlo.

    This finds mass that lies at no mode. Gives the particles and a rough log integral.
    """
    x = broad.draw(n, rng)
    count, _, dim = x.shape
    excess = ChainState.from_points(x, target, broad).excess
    beta, log_integral = np.zeros((count, 1)), np.zeros(count)
    frame, steps, ones = broad, np.full((count, 1), 0.5), np.ones((count, 1))
    moves = 2 if uses_gradient(target, dim) else 5 + min(dim // 2, 15)
    for stage in range(1, _MAX_STAGES + 1):
        increment = 1 - beta if stage == _MAX_STAGES else _find_beta_increment(excess, 1 - beta)
        log_weights = np.where(excess > -np.inf, increment * excess, -np.inf)
        log_integral += compute_log_mean(log_weights)
        beta = beta + increment
        x = resample(x, log_weights, n, rng)
        frame = frame.fit_em(x, 2)
        tempered = _TemperedTarget(target, broad, beta)
        state = ChainState.from_points(x, tempered, frame)
        for _ in range(moves):
            state, steps = step_chains(tempered, frame, state, ones, steps, rng)
        x = state.x
        if (beta > 1 - 1e-12).all():
            break
        excess = ChainState.from_points(x, target, broad).excess
    return x, log_integral


def _find_beta_increment(excess: Array, max_increment: Array) -> Array:
    """The step in beta that halves the effective number of the particles that are possible."""
    target_ess = 0.5 * (excess > -np.inf).mean(1)
    low, high = np.full(max_increment.shape, -60.0), np.full(max_increment.shape, 0.1)
    for _ in range(14):
        middle = (low + high) / 2
        enough = (compute_relative_ess(np.exp(middle) * excess) >= target_ess)[:, None]
        low, high = np.where(enough, middle, low), np.where(enough, high, middle)
    return np.minimum(np.exp(low), max_increment)


class _TemperedTarget(NamedTuple):
    target: Target
    broad: Mixture
    beta: Array

    @property
    def is_differentiable(self) -> bool:
        return self.target.is_differentiable

    def log_density(self, x: Array) -> Array:
        return self.beta * self.target.log_density(x) + (1 - self.beta) * self.broad.log_density(x)

    def gradient(self, x: Array) -> tuple[Array, Array]:
        (value, target_gradient), (base, base_gradient) = (
            self.target.gradient(x),
            compute_mixture_gradient(self.broad, x),
        )
        beta = self.beta[..., None]
        return self.beta * value + (1 - self.beta) * base, beta * target_gradient + (
            1 - beta
        ) * base_gradient
