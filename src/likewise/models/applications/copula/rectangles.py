"""The full likelihood of correlated binary or ordinal rows, by the GHK simulator.

Each group contributes the probability that its normal scores lie in a rectangle. That is a product
of conditional probabilities, averaged here over fixed quasi-random points.
"""

from functools import cache, partial

import numpy as np
from scipy.special import ndtr, ndtri

from likewise.distributions.families.special import HALF_LOG_2PI
from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.composite.margins import StandardizedMargins
from likewise.models.applications.copula.dependence import Dependence
from likewise.models.applications.copula.margins import (
    build_normal_margins,
    find_separation_direction,
)
from likewise.models.applications.copula.normal import GroupBatch
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.numerics.arrays import Array, cache_last_point, split_rows
from likewise.numerics.optimize import Evaluation
from likewise.numerics.parallel import make_rng, map_chunks
from likewise.numerics.parameters import Parameters

MAX_GROUP_SIZE = 20

_CHUNK_SIZE = 20_000
_MIN_PROBABILITY = 1e-300


class RectangleLikelihood(Likelihood):
    """The coordinates are those of the margins, and then those of the correlation."""

    has_exact_curvature, is_expensive, tolerance = False, True, 1e-4

    def __init__(
        self,
        fixed: FixedEffectsModel,
        dependence: Dependence,
        batches: list[GroupBatch],
        parameters: Parameters,
        seed: int | None,
    ) -> None:
        self.fixed, self.dependence, self.parameters = fixed, dependence, parameters
        self.margins, self.batches = build_normal_margins(fixed), batches
        #: For the coordinate that each row integrates, the shift of each copy of the lattice.
        self.shifts = make_rng(seed, *b"rectangles").random((len(dependence.groups), 2))

    def get_starts(self) -> Array:
        return np.append(self.fixed.start, self.dependence.start)[None]

    def evaluate(self, x: Array) -> Evaluation:
        values, _, scores = self._compute_groups(x)
        if not np.isfinite(values.sum() + scores.sum()):
            return Evaluation.make_infeasible(x)
        return Evaluation(float(values.sum()), scores.sum(axis=0), scores.T @ scores)

    def compute_scores(self, x: Array) -> Array:
        return self._compute_groups(x)[2]

    def get_unit_indices(self) -> Array:
        return self.dependence.groups

    def estimate_error(self, x: Array) -> float:
        return float(np.linalg.norm(self._compute_groups(x)[1]))

    def estimate_difference_error(self, x: Array, other: Array) -> float:
        return float(np.linalg.norm(self._compute_groups(x)[1] - self._compute_groups(other)[1]))

    def find_separation_direction(self, x: Array) -> Array | None:
        return find_separation_direction(self.fixed, len(x))

    @cache_last_point
    def _compute_groups(self, x: Array) -> tuple[Array, Array, Array]:
        """Return each group's log-probability, signed error estimate and score."""
        results = np.full((self.get_unit_indices().max() + 1, 2 + len(x)), np.nan)
        with np.errstate(all="ignore"):
            compute = partial(self._compute_batch, self.margins.evaluate(x), x[self.fixed.size :])
        for batch, result in zip(self.batches, map_chunks(compute, self.batches), strict=True):
            results[self.get_unit_indices()[batch.rows[:, 0]]] = result
        return results[:, 0], results[:, 1], results[:, 2:]

    @np.errstate(all="ignore")
    def _compute_batch(
        self, margins: StandardizedMargins, x: Array, batch: GroupBatch
    ) -> Array | float:
        matrix, jacobian = (
            array[..., batch.feature_indices]
            for array in self.dependence.compute_correlations(batch.features, x)
        )
        try:
            root = np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            return np.nan
        size, inverse = root.shape[-1], np.linalg.inv(root)
        root_jacobian = root @ (inverse @ jacobian @ inverse.mT * (np.tri(size) - np.eye(size) / 2))
        lattice = build_lattice(size - 1)
        point_count, results = lattice.shape[1], []
        for chunk in split_rows(len(batch.rows), max(_CHUNK_SIZE // (size * point_count), 1)):
            rows, patterns = batch.rows[chunk], batch.pattern_indices[chunk]
            points = (self.shifts[rows[:, :-1], :, None] + lattice[:, None]) % 1
            points = np.abs(2 * points - 1).reshape(len(rows), size - 1, 2 * point_count)
            value, error, by_limit, by_root = integrate_rectangles(
                margins.values[:2, rows], root[patterns], points
            )
            by_margin = np.einsum("egq,epgq->gp", by_limit, margins.jacobian[:2][..., rows])
            by_correlation = np.einsum("gij,kgij->gk", by_root, root_jacobian[:, patterns])
            results.append(np.column_stack([value, error, by_margin, by_correlation]))
        return np.vstack(results)


@cache
def build_lattice(dimension: int) -> Array:
    """Return the Korobov lattice (dimension, n) of minimum weighted worst-case error."""
    point_count = [1, 23, 47, 61, 89, 127, 127, 127, 251][min(dimension, 8)]
    generators = np.array(
        [[pow(base, k, point_count) for k in range(dimension)] for base in range(point_count)]
    )
    lattices = (generators[..., None] * np.arange(point_count) % point_count) / point_count
    kernel = 1 + 6 * (lattices * (lattices - 1) + 1 / 6) / np.arange(1, dimension + 1)[:, None]
    return lattices[kernel.prod(axis=1).sum(axis=1).argmin()]


def integrate_rectangles(
    limits: Array, root: Array, points: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the log-probability that `root @ z` lies within `limits`, for standard normal `z`.

    The shapes are (2, groups, q) for `limits`, (groups, q, q) for the lower triangular `root`, and
    (groups, q - 1, n) for the uniform `points`. Also returns half the relative difference between
    the two halves of the points, and the gradients in `limits` and `root`.
    """
    (group_count, size), point_count = limits.shape[1:], points.shape[-1]
    draws = np.zeros((group_count, size, point_count))
    log_product, steps = np.zeros((group_count, point_count)), []
    for k in range(size):
        mean = np.vecmat(root[:, k, :k], draws[:, :k]) if k else 0.0
        bounds = (limits[:, :, k, None] - mean) / root[:, k, k, None]
        # Reflect intervals in the upper tail, where the distribution function loses digits.
        sign = np.where(bounds[0] + bounds[1] > 0, -1.0, 1.0)
        start, stop = ndtr(sign * bounds)
        probability = np.maximum(sign * (stop - start), _MIN_PROBABILITY)
        log_product += np.log(probability)
        if k < size - 1:
            level = start + points[:, k] * (stop - start)
            draws[:, k] = sign * ndtri(np.clip(level, _MIN_PROBABILITY, 1 - 1e-16))
        steps.append((bounds, probability))
    peak = log_product.max(axis=1)
    weights = np.exp(log_product - peak[:, None])
    total = weights.sum(axis=1)
    weights /= total[:, None]

    # Reverse-mode differentiation of the loop above.
    by_draw, by_limit, by_root = np.zeros(draws.shape), np.zeros(limits.shape), np.zeros(root.shape)
    for k, (bounds, probability) in reversed(list(enumerate(steps))):
        factor = np.array([-1.0, 1.0])[:, None, None] * weights / probability
        if k < size - 1:
            by_level = by_draw[:, k] * np.exp(draws[:, k] ** 2 / 2 + HALF_LOG_2PI)
            factor += by_level * np.array([1 - points[:, k], points[:, k]])
        by_end = (
            factor * np.exp(-np.minimum(bounds**2 / 2, 700) - HALF_LOG_2PI) / root[:, k, k, None]
        )
        by_mean = -by_end.sum(axis=0)
        by_limit[:, :, k] = by_end.sum(axis=-1)
        by_root[:, k, k] = -np.sum(by_end * bounds, axis=(0, 2))
        by_root[:, k, :k] = np.matvec(draws[:, :k], by_mean)
        by_draw[:, :k] += root[:, k, :k, None] * by_mean[:, None]
    error = 2 * weights[:, : point_count // 2].sum(axis=1) - 1
    return peak + np.log(total / point_count), error, by_limit, by_root
