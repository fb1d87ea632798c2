"""Truncated ratios of models that share their latents: by exact sums, or from their draws."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from likewise.errors import ModelError, NotApplicableError
from likewise.inference.comparison.candidates import compute_budget, compute_candidate_loglik
from likewise.inference.comparison.truncated import TruncatedTable, compute_table_from_draws
from likewise.inference.description import Candidate
from likewise.likelihoods.marginal.integrands import IntegrandBatch, JointIntegrand, LatentSpace
from likewise.likelihoods.marginal.sampling.integrator import Integrator
from likewise.likelihoods.marginal.sampling.mode_search import search_modes
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng
from likewise.numerics.samplers.weights import compute_log_sum
from likewise.report.progress import iterate_with_progress

DEFAULT_DRAW_COUNT = 4096
_MAX_STATES = 1 << 16
_MAX_GRID_POINTS = 1 << 18
#: Nodes on each axis, by the number of continuous latents.
_NODE_COUNTS = {0: 1, 1: 4001, 2: 301}
_GIBBS_SWEEPS = 10


def compute_truncated_table(
    candidates: Mapping[Any, Candidate], draws: int | None, seed: int | None
) -> TruncatedTable:
    """Use Algorithm 1 if the latents are enumerable and `draws` is None; otherwise Algorithm 2."""
    joints = [candidate.model.build_joint_density(candidate.x) for candidate in candidates.values()]
    if all(joint is None for joint in joints):
        values = np.array(
            [compute_candidate_loglik(c, "auto", seed).value for c in candidates.values()]
        )
        return TruncatedTable(np.fmin(0, values - values[:, None]), np.zeros((len(values),) * 2))
    spaces = [None if joint is None else _get_latent_space(joint) for joint in joints]
    (first, _), *_ = pairs = list(zip(candidates, spaces, strict=True))
    for name, space in pairs:
        if space is None or spaces[0] is None or space.key != spaces[0].key:
            raise NotApplicableError(
                f"Truncated ratios need the same latent variables in every candidate, and those of "
                f"{first!r} and {name!r} differ. The default method does not need that."
            )
    posteriors = [
        _CandidatePosterior(joint, space, make_rng(seed, k))
        for k, (joint, space) in enumerate(zip(joints, spaces, strict=True))
        if joint and space
    ]
    if draws is None and all(posterior.is_enumerable for posterior in posteriors):
        with np.errstate(all="ignore"):
            return _compute_table_by_quadrature(posteriors)
    samples = [
        p.sample_posterior(draws or DEFAULT_DRAW_COUNT)
        for p in iterate_with_progress(posteriors, "Sampling", len(posteriors))
    ]
    return compute_table_from_draws([p.log_joint for p in posteriors], samples, list(candidates))


class _FixedLatentSpace:
    """The latents of a model whose parts have the same coordinates at all parameters."""

    levels: Sequence[Array] = ()

    def __init__(self, joint: JointIntegrand) -> None:
        self.joint = joint
        self.key: Hashable = tuple((part.count, part.dim) for part in joint.parts)

    def get_continuous_latents(self, n: int, parts: Sequence[Array]) -> Array:
        return np.hstack([np.empty((n, 0)), *(points.reshape(n, -1) for points in parts)])

    def log_density(self, continuous: Array, discrete: Array) -> Array:
        return _compute_log_density(self.joint, _split_by_part(self.joint, continuous)) + np.zeros(
            len(continuous)
        )


class _CandidatePosterior:
    """One candidate's posterior. A point is a row of continuous, then discrete, latents."""

    def __init__(self, joint: JointIntegrand, space: LatentSpace, rng: np.random.Generator) -> None:
        self.joint, self.space, self.rng = joint, space, rng
        self.dim = sum(part.count * part.dim for part in joint.parts)
        states = math.prod(len(values) for values in space.levels)
        nodes = _NODE_COUNTS.get(self.dim, math.inf) ** self.dim
        self.is_enumerable = states <= _MAX_STATES and nodes * states <= _MAX_GRID_POINTS

    def log_joint(self, points: Array) -> Array:
        continuous_count = points.shape[1] - len(self.space.levels)
        chunks = np.split(points, range(4096, len(points), 4096))
        return np.concatenate(
            [
                self.space.log_density(p[:, :continuous_count], p[:, continuous_count:])
                for p in chunks
            ]
        )

    def make_grid(self) -> tuple[Array, Array, Array]:
        """Return points, their log joints, and log weights (2, points): fine and coarse."""
        axes = [axis for part in self.joint.parts for axis in self._make_axes(part)]
        index = np.array(list(product(*(range(len(axis)) for axis in axes))), int)
        nodes = np.reshape(
            [axis[i] for axis, i in zip(axes, index.T, strict=True)], (self.dim, len(index))
        ).T
        log_widths = np.zeros((2, len(index)))
        for axis, i in zip(axes, index.T, strict=True):
            coarse = np.where(i % 2, -np.inf, np.log(np.gradient(axis[::2]))[i // 2])
            log_widths += np.log(np.gradient(axis))[i], coarse
        parts = _split_by_part(self.joint, nodes)
        log_mass = log_widths + np.fmax(_compute_log_density(self.joint, parts), -np.inf)
        states = np.array(list(product(*self.space.levels)), float)
        continuous = self.space.get_continuous_latents(len(nodes), parts)
        points = np.hstack([continuous.repeat(len(states), 0), np.tile(states, (len(nodes), 1))])
        log_joints = np.fmax(self.log_joint(points), -np.inf).reshape(len(nodes), -1)
        weights = np.fmax(
            log_mass[..., None] + log_joints - compute_log_sum(log_joints)[:, None], -np.inf
        ).reshape(2, -1)
        kept = weights[0] > -np.inf
        if not kept.any():
            raise ModelError("The data are impossible under a candidate, so it has no posterior.")
        return points[kept], log_joints.ravel()[kept], weights[:, kept]

    def sample_posterior(self, n: int) -> Array:
        """Return `n` posterior draws in independent batches, padded with NaN."""
        chains = min(n, 32)
        sweeps = -(-n // chains)
        parts = []
        for part in self.joint.parts:
            with np.errstate(all="ignore"):
                integrator = Integrator(part, compute_budget(self.dim), self.rng)
                integrator.advance(np.full(part.count, 2))
                drawn = integrator.sample_posterior(2 * sweeps)[:chains, ::2]
            parts.append(drawn.reshape(-1, part.count, part.dim))
        points = self.space.get_continuous_latents(chains * sweeps, parts)
        if len(self.space.levels):
            points = self._sample_discrete(points)
        points = np.array(points).reshape(chains, sweeps, -1)
        points[n - chains * (sweeps - 1) :, -1] = np.nan
        return points

    def _make_axes(self, part: IntegrandBatch) -> list[Array]:
        """Return nodes for each latent, dense at every mode and extending far into the tails."""
        mixture = search_modes(part, None, 8, self.rng).mixture
        scales = np.linalg.norm(mixture.root, axis=-1) if mixture.dense else mixture.root
        axes = []
        for means, sds in zip(
            *(v.swapaxes(1, 2).reshape(-1, v.shape[1]) for v in (mixture.mean, scales)), strict=True
        ):
            offsets = 3 * np.sinh(np.linspace(-7, 7, 20_001))
            points = np.sort(means[:, None] + sds[:, None] * offsets, axis=None)
            axes.append(np.quantile(points, np.linspace(0, 1, _NODE_COUNTS[self.dim])))
        return axes

    def _sample_discrete(self, continuous: Array) -> Array:
        """Draw the discrete latents given `continuous`, by Gibbs sweeps from a random start."""
        n, levels = len(continuous), self.space.levels
        points = np.hstack([continuous, np.array([self.rng.choice(v, n) for v in levels], float).T])
        current = np.fmax(self.log_joint(points), -1e300)
        for _ in range(_GIBBS_SWEEPS):
            previous_mean = current.mean()
            for column, values in enumerate(levels, continuous.shape[1]):
                evaluate_level: Callable[[float], Array] = partial(
                    self._set_column_and_evaluate, points, column
                )
                log_joints = np.fmax([evaluate_level(value) for value in values], -1e300)
                chosen = (log_joints + self.rng.gumbel(size=log_joints.shape)).argmax(0)
                points[:, column], current = (
                    np.asarray(values)[chosen],
                    log_joints[chosen, np.arange(n)],
                )
            if current.mean() - previous_mean < current.std() / np.sqrt(n):
                break
        return points

    def _set_column_and_evaluate(self, points: Array, column: int, value: float) -> Array:
        points[:, column] = value
        return self.log_joint(points)


def _compute_table_by_quadrature(posteriors: Sequence[_CandidatePosterior]) -> TruncatedTable:
    """Return the table, taking each integral of min(p_j, p_k) from the more accurate grid."""
    size = len(posteriors)
    log_overlap = np.empty((2, size, size))
    for j, posterior in enumerate(posteriors):
        points, log_joints, weights = posterior.make_grid()
        for k, other in enumerate(posteriors):
            ratio = np.minimum(0, np.fmax(other.log_joint(points), -np.inf) - log_joints)
            log_overlap[:, j, k] = compute_log_sum(weights + ratio)
    value, error = (
        log_overlap[0],
        np.nan_to_num(np.abs(log_overlap[0] - log_overlap[1]), posinf=np.inf),
    )
    prefers_row = (error < error.T) | ((error == error.T) & (value >= value.T))
    value, error = np.where(prefers_row, value, value.T), np.minimum(error, error.T)
    log_d = np.minimum(value - np.diag(value)[:, None], 0)
    # The shared integral cancels from a ratio, and its error with it.
    return TruncatedTable(log_d, np.diag(error)[:, None] + np.zeros(size))


def _split_by_part(joint: JointIntegrand, points: Array) -> list[Array]:
    offsets = np.cumsum([0] + [part.count * part.dim for part in joint.parts])
    spans = zip(joint.parts, offsets[:-1], offsets[1:], strict=True)
    return [points[:, start:end].reshape(-1, part.count, part.dim) for part, start, end in spans]


def _compute_log_density(joint: JointIntegrand, parts: Sequence[Array]) -> Array | float:
    pairs = zip(joint.parts, parts, strict=True)
    return joint.constant + sum(part.log_density(points).sum(1) for part, points in pairs)


def _get_latent_space(joint: JointIntegrand) -> LatentSpace:
    return joint.make_latent_space() if joint.make_latent_space else _FixedLatentSpace(joint)
