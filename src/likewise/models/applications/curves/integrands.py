"""Curves paired with class templates, as blocks for the integration engine."""

from copy import copy

import numpy as np
from scipy.special import gammaln

from likewise.likelihoods.marginal.integrands import IntegrandBatch
from likewise.likelihoods.marginal.modes import Modes, find_modes
from likewise.models.applications.curves.curve_batch import CurveBatch
from likewise.models.applications.curves.kernels import (
    FIRST_ANCHOR,
    PointData,
    build_filter_table,
    compute_derivatives,
    compute_log_densities,
)
from likewise.models.applications.curves.model import CurveModel, set_anchor_time
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import map_chunks
from likewise.numerics.reference_distributions import LOG_2PI

#: The partial warps that the beam search keeps at each anchor, and the extensions of each.
_BEAM_WIDTH, _BRANCHING_FACTOR = 12, 4
#: The beam search divides the log-likelihood by this, to keep the beam diverse.
_SEARCH_TEMPERATURE = 3.0
#: Values to evaluate on one thread, about two milliseconds' work.
_CHUNK_SIZE = 100_000


class CurveIntegrands(IntegrandBatch):
    """The joint density of each curve and its standard normal latents, under its template."""

    #: A gradient costs about 8 density evaluations, so only mode finding uses derivatives.
    is_differentiable = False
    #: Gauss-Newton converges slowly, and the samplers tolerate an inexact mode.
    mode_tolerance = 0.1

    def __init__(self, model: CurveModel, curves: CurveBatch, templates: Array) -> None:
        self.model, self.templates = model, np.ascontiguousarray(templates, np.int64)
        self.count, self.dim = len(curves), len(model.root)
        segment, fraction = model.locate_segments(curves)
        rank = curves.curve_index * model.segment_count + segment
        edges = np.arange(self.count)[:, None] * model.segment_count + np.arange(
            model.segment_count + 1
        )
        self.segment_bounds = np.searchsorted(rank, edges)
        point_templates = self.templates[curves.curve_index]
        table = build_filter_table(
            curves.time_steps, curves.is_observed, model.process, point_templates
        )
        noise = build_noise_patterns(model, curves.is_observed, point_templates)
        #: The best latents found so far, from which `starts` begins.
        self.initial_latents = np.zeros((self.count, self.dim))
        self._values_per_curve = curves.values.size / self.count
        self._points = PointData(
            np.nan_to_num(curves.values),
            fraction,
            table,
            *noise,
            model.mean,
            np.exp(-model.log_scale),
            model.dof,
        )

    def take(self, index: Array) -> CurveIntegrands:
        subset = copy(self)
        subset.templates, subset.segment_bounds = self.templates[index], self.segment_bounds[index]
        subset.count, subset.initial_latents = len(subset.templates), self.initial_latents[index]
        return subset

    def log_density(self, w: Array) -> Array:
        loglik = self._run_filter(self.model.compute_effects(w.transpose(1, 0, 2))).T
        # NaN comes only from overflow, at amplitudes and scales with negligible prior mass.
        return np.fmax(loglik, -np.inf) + self._compute_log_prior(w)

    def expand(self, w: Array) -> tuple[Array, Array, Array]:
        effects = self.model.compute_effects(w)
        value = self._run_filter(effects[:, None])[:, 0]
        parts = map_chunks(
            lambda chunk: compute_derivatives(
                self._points,
                self.templates[chunk],
                self.segment_bounds[chunk],
                effects[chunk].reshape(-1, 1, self.dim),
                (0,) * self.dim,
            ),
            self._split_chunks(8),
        )
        gradient, curvature = map(np.concatenate, zip(*parts, strict=True))
        jacobian = self.model.compute_effects_jacobian(w, effects)
        return (
            value + self._compute_log_prior(w),
            (gradient[:, None] @ jacobian)[:, 0] - w,
            jacobian.transpose(0, 2, 1) @ curvature @ jacobian + np.eye(self.dim),
        )

    def sample_starts(self, n: int, rng: np.random.Generator) -> Array:
        """Return the initial latents and `n - 1` beam search results; prior draws fit poorly."""
        return np.stack([self.initial_latents] + [self._run_beam_search(rng) for _ in range(n - 1)])

    def find_best_modes(self, starts: Array) -> tuple[Modes, Array]:
        """Return the dominant mode from short optimisations, and its log-mass gap to the next.

        A large gap means that the runs from `starts` disagree, so a better mode may exist.
        """
        index = np.arange(self.count)
        repeated = self.take(np.tile(index, len(starts)))
        modes = find_modes(repeated, starts.reshape(-1, self.dim), tolerance=0.3, max_iterations=7)
        mass = modes.compute_laplace_values().reshape(len(starts), -1)
        second, first = np.sort(mass, axis=0)[-2:]
        return modes.take(mass.argmax(0) * self.count + index), first - second

    def _run_beam_search(self, rng: np.random.Generator) -> Array:
        """Find a warp by stochastic beam search over the anchors, proposing from the prior."""
        size, rows = _BEAM_WIDTH * _BRANCHING_FACTOR, np.arange(self.count)[:, None]
        latents, effects = np.zeros((2, self.count, size, self.dim))
        states, loglik = self._allocate_states(size), np.zeros((self.count, size))
        for anchor in range(self.model.segment_count + 1):
            k = FIRST_ANCHOR + anchor
            latents[..., k] = 1.2 * rng.standard_normal(size)
            effects[..., k] = latents @ self.model.root[k]
            if anchor:
                set_anchor_time(effects, anchor)
                loglik += self._run_filter(effects, (anchor - 1, anchor), states)
            if 0 < anchor < self.model.segment_count:
                perturbed = loglik / _SEARCH_TEMPERATURE + rng.gumbel(size=size)
                kept = np.argpartition(-perturbed, _BEAM_WIDTH)[:, :_BEAM_WIDTH].repeat(
                    _BRANCHING_FACTOR, axis=1
                )
                latents, effects, states, loglik = (
                    a[rows, kept] for a in (latents, effects, states, loglik)
                )
        return latents[rows[:, 0], np.argmax(loglik + self._compute_log_prior(latents), axis=1)]

    def _run_filter(
        self, effects: Array, between: tuple[int, int] | None = None, states: Array | None = None
    ) -> Array:
        effects, n = np.ascontiguousarray(effects), effects.shape[1]
        first, last = between or (0, self.model.segment_count)
        filter_states = self._allocate_states(n) if states is None else states
        parts = map_chunks(
            lambda chunk: compute_log_densities(
                self._points,
                self.templates[chunk],
                self.segment_bounds[chunk],
                effects[chunk],
                first,
                last,
                filter_states[chunk],
            ),
            self._split_chunks(n * (last - first) / self.model.segment_count),
        )
        return np.concatenate(parts)

    def _split_chunks(self, passes: float) -> list[slice]:
        size = int(_CHUNK_SIZE / (passes * self._values_per_curve)) + 1
        return [slice(first, first + size) for first in range(0, self.count, size)]

    def _allocate_states(self, n: int) -> Array:
        return np.zeros((self.count, n, self.model.mean.shape[1], 3))

    def _compute_log_prior(self, w: Array) -> Array:
        return -(np.einsum("...i,...i", w, w) + self.dim * LOG_2PI) / 2


def build_noise_patterns(
    model: CurveModel, is_observed: Array, templates: Array
) -> tuple[Array, Array, Array, Array]:
    """Tabulate the Student t innovation density by template and missing-value pattern.

    Return each point's pattern, and each pattern's whitener, log constant and dimension.
    """
    key = templates
    for column in np.packbits(is_observed, axis=1).T:
        _, first_indices, key = np.unique(
            256 * key + column, return_index=True, return_inverse=True
        )
    mask, dof = is_observed[first_indices], model.dof
    pair_mask = mask[:, :, None] & mask[:, None, :]
    root = np.linalg.cholesky(
        np.where(
            pair_mask, model.correlation[templates[first_indices]], np.eye(is_observed.shape[1])
        )
    )
    counts = mask.sum(axis=1, dtype=float)
    constants = gammaln((dof + counts) / 2) - gammaln(dof / 2) - counts / 2 * np.log(dof * np.pi)
    constants -= np.log(np.einsum("pii->pi", root)).sum(axis=1)
    return key, np.linalg.inv(root), constants, counts
