"""Batched Metropolis-Hastings and Hamiltonian transitions.

A transition is preconditioned by a mixture, `frame`. With `excess` the log ratio of the target to
the mixture, it preserves the density `frame * exp(beta * excess)`, which is the target at `beta =
1`. Each chain draws a component, and moves in that component's standard coordinates.
"""

from typing import NamedTuple, Protocol

import numpy as np

from likewise.numerics.arrays import Array
from likewise.numerics.samplers.mixture import (
    Mixture,
    compute_squared_norm,
    compute_standard_log_density,
    compute_t_log_density,
    select_component,
)
from likewise.numerics.samplers.weights import compute_log_sum, normalize_weights

#: Below this many dimensions a gradient does not repay its cost.
_MIN_HAMILTONIAN_DIMENSION = 2
_MAX_LEAPFROG_STEPS = 12
#: The largest scale of a jump along an axis, in standard deviations of the frame's components.
_MAX_JUMP = 50.0


class Target(Protocol):
    """Unnormalised log densities, from points (count, n, dim) to (count, n)."""

    @property
    def is_differentiable(self) -> bool: ...

    def log_density(self, x: Array, /) -> Array: ...

    def gradient(self, x: Array, /) -> tuple[Array, Array]: ...


class ChainState(NamedTuple):
    """Points, and the log of the target over the frame at each."""

    x: Array
    excess: Array

    @classmethod
    def from_points(cls, x: Array, target: Target, frame: Mixture) -> ChainState:
        excess = target.log_density(x) - frame.log_density(x)
        return cls(x, np.where(excess < np.inf, excess, -np.inf))

    def update(self, proposal: ChainState, accepted: Array) -> ChainState:
        """The proposal where it was `accepted`, and the current state elsewhere."""
        x = np.where(accepted[..., None], proposal.x, self.x)
        return ChainState(x, np.where(accepted, proposal.excess, self.excess))


def uses_gradient(target: Target, dim: int) -> bool:
    """Whether moves are Hamiltonian."""
    return target.is_differentiable and dim >= _MIN_HAMILTONIAN_DIMENSION


def step_chains(
    target: Target,
    frame: Mixture,
    state: ChainState,
    betas: Array,
    steps: Array,
    rng: np.random.Generator,
) -> tuple[ChainState, Array]:
    """Return the state after one transition of every chain, and step sizes tuned to the acceptance
    rate.

    The chains of each density form equal groups, one for each column of `betas` and `steps`.
    """
    count, n, dim = state.x.shape
    beta, step = (np.repeat(value, n // betas.shape[1], 1) for value in (betas, steps))
    # Some steps are much shorter than the rest, for walkers in narrow parts of the target.
    step = step * np.exp(0.5 - 0.7 * rng.standard_exponential((count, n)))
    white = frame.whiten(state.x)
    labels = np.zeros((count, n), int)
    if white.shape[1] > 1:
        labels = (
            frame.compute_component_log_densities(white) + rng.gumbel(size=white.shape[:3])
        ).argmax(1)
    white = select_component(white, labels)
    if uses_gradient(target, dim):
        leapfrog_count = int(np.clip(np.ceil(1.5 / np.median(steps)), 2, _MAX_LEAPFROG_STEPS))
        proposal, correction = _propose_hamiltonian(
            target, frame, white, labels, beta, step, leapfrog_count, rng
        )
        target_rate = 0.7
    else:
        proposed, correction = _propose_metropolis(white, frame.df[:, None], step, rng)
        proposal, target_rate = (
            ChainState.from_points(frame.unwhiten(proposed, labels), target, frame),
            0.35,
        )
    log_ratio = beta * (proposal.excess - state.excess) + correction
    accepted = log_ratio > -rng.standard_exponential((count, n))
    rate = accepted.reshape(count, betas.shape[1], -1).mean(2)
    moved = state.update(proposal, accepted)
    return moved, np.minimum(steps * np.exp(1.2 * (rate - target_rate)), 1.0)


def jump_along_axis(
    target: Target, frame: Mixture, state: ChainState, beta: Array, rng: np.random.Generator
) -> ChainState:
    """A random-walk Metropolis move of one coordinate of each walker, up to far beyond the frame.

    It crosses regions where one coordinate is barely constrained, as is the mean of an empty
    mixture class. `beta` is (count, n).
    """
    count, n, dim = state.x.shape
    sd = np.linalg.norm(frame.root, axis=3) if frame.dense else frame.root
    scale = (np.exp(frame.log_weight)[..., None] * sd).sum(1, keepdims=True)
    length = _MAX_JUMP ** rng.random((count, n, 1)) * rng.standard_normal((count, n, 1))
    axis = rng.integers(dim, size=(count, n, 1)) == np.arange(dim)
    x = state.x + axis * length * scale
    log_frame = frame.log_density(x)
    excess = target.log_density(x) - log_frame
    log_ratio = beta * (excess - state.excess) + log_frame - frame.log_density(state.x)
    return state.update(ChainState(x, excess), log_ratio > -rng.standard_exponential((count, n)))


def _propose_metropolis(
    white: Array, df: Array, step: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """A proposal, and the part of its log acceptance ratio beyond the excess.

    Half are Crank-Nicolson steps, which are reversible for a Student-t and so work near one in
    any dimension. Half are a random walk, which can leave the frame behind.
    """
    dim, before = white.shape[2], compute_squared_norm(white)
    is_random_walk, step = rng.random(before.shape) < 0.5, np.minimum(step, 1)
    radial_scale = np.sqrt((df + before) / rng.chisquare(df + dim, before.shape))
    length = step * np.where(is_random_walk, min(2.4 / np.sqrt(dim), 1.5), radial_scale)
    kept = np.where(is_random_walk, 1, np.sqrt(1 - step**2))
    proposed = kept[..., None] * white + length[..., None] * rng.standard_normal(white.shape)
    radii = np.stack([before, compute_squared_norm(proposed)])
    start, end = compute_standard_log_density(
        radii, df, dim
    ) - ~is_random_walk * compute_t_log_density(radii, df, dim)
    return proposed, end - start


def _propose_hamiltonian(
    target: Target,
    frame: Mixture,
    start: Array,
    labels: Array,
    beta: Array,
    step: Array,
    leapfrog_count: int,
    rng: np.random.Generator,
) -> tuple[ChainState, Array]:
    """The end of a leapfrog path, and the part of its log acceptance ratio beyond the excess."""
    df, dim = frame.df[:, None], start.shape[2]
    beta, step = beta[..., None], step[..., None]

    def force(white: Array) -> tuple[Array, Array, Array]:
        x = frame.unwhiten(white, labels)
        value, gradient = target.gradient(x)
        restoring = -white * ((df + dim) / (df + compute_squared_norm(white)))[..., None]
        return x, value, beta * frame.whiten_gradient(gradient, labels) + (1 - beta) * restoring

    def energy(white: Array, momentum: Array) -> Array:
        return compute_squared_norm(momentum) / 2 - compute_standard_log_density(
            compute_squared_norm(white), df, dim
        )

    white, momentum = start, rng.standard_normal(start.shape)
    before = energy(white, momentum)
    x, value, push = force(white)
    for _ in range(leapfrog_count):
        momentum = momentum + step / 2 * push
        white = white + step * momentum
        x, value, push = force(white)
        momentum = momentum + step / 2 * push
    return ChainState(x, value - frame.log_density(x)), before - energy(white, momentum)


def compute_mixture_gradient(frame: Mixture, x: Array) -> tuple[Array, Array]:
    """The log density of a mixture, and a gradient that is close enough to guide a move."""
    white = frame.whiten(x)
    terms, df = frame.compute_component_log_densities(white), frame.df[:, None, None]
    component_gradients = (
        -white
        * (normalize_weights(terms, 1) * (df + x.shape[2]) / (df + compute_squared_norm(white)))[
            ..., None
        ]
    )
    gradients = (
        component_gradients @ frame.inverse
        if frame.dense
        else component_gradients * frame.inverse[:, :, None]
    )
    return compute_log_sum(terms, 1), gradients.sum(1)
