"""A user's NumPy log density, whose bounds and modes are found by evaluating it."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from scipy.special import expit

from likewise.errors import ModelError
from likewise.likelihoods.marginal.integrands import IntegrandBatch
from likewise.likelihoods.marginal.modes import find_modes
from likewise.likelihoods.marginal.sampling.density_adapters import compute_covariance_root
from likewise.likelihoods.marginal.sampling.ray_search import search_rays
from likewise.likelihoods.marginal.starts import select_search_starts
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, maximize
from likewise.numerics.samplers.mixture import Mixture

LogJoint = Callable[[Array], Array]

_ROWS_PER_CHUNK = 2048
_MAX_SEARCH_DIMENSION = 200
_MAX_MODES = 8
#: A mode this far below the dominant one in log mass is dropped.
_NEGLIGIBLE_LOG_RATIO = 9.0


class UnconstrainedDensity(IntegrandBatch):
    """The density in unconstrained coordinates: logs or logits where its support is a box."""

    count, is_differentiable = 1, False

    def __init__(self, log_joint: LogJoint, draws: Array) -> None:
        self.log_joint, self.dim = log_joint, draws.shape[1]
        #: The number of probe points just outside the draws with a NaN density.
        self.invalid = 0
        self.lower, self.upper = self._find_bounds(draws, -1), self._find_bounds(draws, 1)
        has_lower, has_upper = np.isfinite(self.lower), np.isfinite(self.upper)
        self.is_two_sided, self.is_one_sided = has_lower & has_upper, has_lower ^ has_upper
        self.one_sided_bounds = np.where(has_lower, self.lower, self.upper)[self.is_one_sided]
        self.interior_signs = np.where(has_lower, 1, -1)[self.is_one_sided]
        self.width = (self.upper - self.lower)[self.is_two_sided]

    def unconstrain(self, x: Array) -> Array:
        w = x.copy()
        w[:, self.is_one_sided] = np.log(
            self.interior_signs * (x[:, self.is_one_sided] - self.one_sided_bounds)
        )
        inside = x[:, self.is_two_sided]
        w[:, self.is_two_sided] = np.log(
            (inside - self.lower[self.is_two_sided]) / (self.upper[self.is_two_sided] - inside)
        )
        return w

    def log_density(self, w: Array) -> Array:
        x = w[:, 0].copy()
        logs, logits = x[:, self.is_one_sided], x[:, self.is_two_sided]
        x[:, self.is_one_sided] = self.one_sided_bounds + self.interior_signs * np.exp(logs)
        x[:, self.is_two_sided] = self.lower[self.is_two_sided] + self.width * expit(logits)
        log_derivatives = (
            np.log(self.width) - np.abs(logits) - 2 * np.log1p(np.exp(-np.abs(logits)))
        )
        inside = ((x > self.lower) & (x < self.upper)).all(1)
        value = np.full(len(x), -np.inf)
        value[inside] = (
            self._evaluate_log_joint(x[inside]) + (logs.sum(1) + log_derivatives.sum(1))[inside]
        )
        return value[:, None]

    def take(self, index: Array) -> IntegrandBatch:
        return self

    def _evaluate_log_joint(self, x: Array) -> Array:
        chunks = (x[start : start + _ROWS_PER_CHUNK] for start in range(0, len(x), _ROWS_PER_CHUNK))
        return np.concatenate([np.empty(0), *map(self.log_joint, chunks)])

    def _find_bounds(self, draws: Array, side: int) -> Array:
        """Return the support's bound on `side` (-1 or 1) of each axis, if 4 draws agree on it."""
        base_points = draws[np.linspace(0, len(draws) - 1, 4).astype(int)]

        def evaluate_on_axes(axes: Array, coordinates: Array) -> Array:
            x = base_points[:, None].repeat(len(axes), 1)
            x[:, np.arange(len(axes)), axes] = coordinates
            return self._evaluate_log_joint(x.reshape(-1, self.dim)).reshape(len(base_points), -1)

        bound = np.full(self.dim, side * np.inf)
        inner = side * (side * draws).max(0)
        outer = inner + side * np.ptp(draws, axis=0)
        outer_values = evaluate_on_axes(np.arange(self.dim), outer)
        self.invalid += int(np.isnan(outer_values).sum())
        axes = np.flatnonzero(~np.isfinite(outer_values).any(0))
        inner, outer = inner[axes], outer[axes]
        for _ in range(60 if len(axes) else 0):
            middle = (inner + outer) / 2
            is_supported = np.isfinite(evaluate_on_axes(axes, middle)).any(0)
            inner, outer = (
                np.where(is_supported, middle, inner),
                np.where(is_supported, outer, middle),
            )
        if len(axes):
            # Rounding must not cut off a density that is infinite at zero.
            outer[np.abs(outer) < 1e-15 * np.ptp(draws, axis=0)[axes]] = 0
            margin = side * 1e-6 * np.ptp(draws, axis=0)[axes]
            is_axis_aligned = np.isfinite(evaluate_on_axes(axes, inner - margin)).all(0)
            is_axis_aligned &= (side * (outer - draws[:, axes]) > 0).all(0)
            bound[axes[is_axis_aligned]] = outer[is_axis_aligned]
        return bound


def find_mode_mixture(
    block: IntegrandBatch, draws: Array, search_size: int, rng: np.random.Generator
) -> Mixture | None:
    """Return a mixture on the modes with non-negligible mass, or None if there is only one.

    The search includes modes that `draws` did not visit.
    """
    if block.dim > _MAX_SEARCH_DIMENSION:
        return None
    view = _StandardisedIntegrand(
        block, Mixture.from_points(draws[None], dense=True).fit_em(draws[None], 3)
    )
    # A function may fail far from any draw. That ends the search, but not the comparison.
    with suppress(ModelError):
        centre = np.median(draws, axis=0)
        mirrored = [-centre, centre[::-1], np.zeros(block.dim)]
        seed_points = np.vstack([draws[np.linspace(0, len(draws) - 1, 8).astype(int)], mirrored])
        starts = np.vstack(
            [view.frame.whiten(seed_points[None])[0, 0], select_search_starts(view, rng)[:, 0]]
        )
        rays = search_rays(view, Mixture.make_standard(1, block.dim), search_size, _MAX_MODES, rng)
        starts = np.vstack([starts, rays.starts[rays.is_valid]])
        if len(maxima := _find_distinct_modes(view, starts)) > 1:
            modes = find_modes(view.take(np.arange(len(maxima))), maxima, 1e-2, max_iterations=4)
            log_mass = np.where(
                modes.converged, np.fmax(modes.compute_laplace_values(), -np.inf), -np.inf
            )
            if (kept := log_mass > log_mass.max() - _NEGLIGIBLE_LOG_RATIO).sum() > 1:
                roots = compute_covariance_root(modes.curvature, len(maxima), block.dim)[kept]
                root = view.frame.root[0] @ roots if view.frame.dense else view.frame.root * roots
                means = view.unstandardise(modes.location[kept])
                return Mixture.from_parameters(
                    log_mass[None, kept], means[None], root[None], 10 + block.dim
                )
    return None


def _find_distinct_modes(view: _StandardisedIntegrand, starts: Array) -> Array:
    """Return the local maxima, highest first, that a saddle separates from all higher ones."""

    def objective(points: Array, rows: Array) -> Evaluation:
        return Evaluation(*view.expand(points)[:2])

    optimum = maximize(objective, starts, tolerance=3e-3, max_iterations=40 + view.dim // 2)
    order = [k for k in np.argsort(-optimum.value) if optimum.converged[k]]
    fractions = np.array([0.03, 0.1, 0.3, 0.5, 0.7, 0.9])[:, None, None]
    maxima: list[int] = []
    while order and len(maxima) < _MAX_MODES:
        maxima.append(order.pop(0))
        between = optimum.x[order] + fractions * (optimum.x[maxima[-1]] - optimum.x[order])
        is_separated = ~(view.log_density(between) > optimum.value[order] - 1).all(0)
        order = [order[k] for k in np.flatnonzero(is_separated)]
    return optimum.x[maxima]


class _StandardisedIntegrand(IntegrandBatch):
    """Copies of one block, standardised by its draws, with a finite-difference gradient."""

    def __init__(self, block: IntegrandBatch, frame: Mixture, count: int = 1) -> None:
        self.block, self.frame, self.count, self.dim = block, frame, count, block.dim

    def unstandardise(self, w: Array) -> Array:
        return self.frame.unwhiten(w[None], np.zeros((1, len(w)), int))[0]

    def log_density(self, w: Array) -> Array:
        x = self.unstandardise(w.reshape(-1, self.dim))
        return self.block.log_density(x[:, None]).reshape(w.shape[:-1])

    def gradient(self, w: Array) -> tuple[Array, Array]:
        steps = 1e-5 * np.eye(self.dim + 1, self.dim)
        values = np.array([self.log_density(points[:, None] + steps) for points in w])
        return values[..., -1], (values[..., :-1] - values[..., -1:]) / 1e-5

    def take(self, index: Array) -> IntegrandBatch:
        return _StandardisedIntegrand(self.block, self.frame, len(index))

    def sample_starts(self, n: int, rng: np.random.Generator) -> Array:
        return super().sample_starts(n, rng) * np.exp(rng.uniform(1, 3.5, (n, 1, 1)))
