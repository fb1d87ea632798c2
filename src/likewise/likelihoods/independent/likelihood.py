"""The likelihood of independent rows."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from likewise.distributions.derivatives import Partials
from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.independent.observations import ObservationModel
from likewise.likelihoods.independent.predictor import Predictor
from likewise.likelihoods.independent.separation import find_separating_direction
from likewise.numerics.arrays import Array, split_rows
from likewise.numerics.optimize import Evaluation, maximize
from likewise.numerics.parallel import make_rng, map_chunks
from likewise.numerics.parameters import Parameters

#: Rows times replicates in one chunk, chosen so that its arrays fit in the CPU cache.
_CHUNK_SIZE = 16_384
#: The number of extra starts for a non-concave likelihood, and the most rows per parameter for it.
_ALTERNATIVE_START_COUNT, _MAX_ROWS_PER_PARAMETER = 18, 20


class RowLikelihood(Likelihood):
    """The sum of the rows' log densities, with exact derivatives."""

    def __init__(self, fixed: ObservationModel, parameters: Parameters) -> None:
        self.fixed, self.parameters = fixed, parameters

    @cached_property
    def _chunks(self) -> list[ObservationModel]:
        chunks = split_rows(self.fixed.response.y.shape[-1], _CHUNK_SIZE)
        return [self.fixed] if len(chunks) == 1 else [self.fixed.take(rows) for rows in chunks]

    def get_starts(self) -> Array:
        fixed = self.fixed
        if fixed.family.name != "student_t" or not fixed.family.canonical:
            return fixed.start[None]
        # High-leverage outliers can lead least squares to a local maximum, so add a constant fit.
        constant_start, y = fixed.start.copy(), fixed.response.y
        matrix, target = fixed.mean.matrix, np.median(y) - fixed.mean.offset + np.zeros(len(y))
        assert matrix is not None
        constant_start[fixed.mean.columns] = np.linalg.solve(matrix.T @ matrix, target @ matrix)
        return np.array([fixed.start, constant_start])

    def find_alternative_starts(self, x: Array, covariance: Array) -> Array:
        """Search from random starts, as one batch, where few rows may allow several maxima."""
        fixed, family = self.fixed, self.fixed.family
        row_count = fixed.response.y.shape[-1]
        is_small = (
            row_count <= _MAX_ROWS_PER_PARAMETER * len(x) and row_count * len(x) <= _CHUNK_SIZE
        )
        if (family.is_concave and not family.log_dispersion) or not is_small:
            return np.empty((0, len(x)))
        lower, upper = self.parameters.lower, self.parameters.upper
        is_fixed = (covariance.diagonal() == 0) & (x > lower) & (x < upper)
        optimum = maximize(
            lambda points, _: sum_row_derivatives(fixed, fixed.make_distribution(points)),
            self._draw_starts(),
            np.where(is_fixed, x, lower),
            np.where(is_fixed, x, upper),
            tolerance=1e-3,
            max_iterations=30,
            max_step=2,
        )
        is_higher = optimum.converged & (
            optimum.value + fixed.density.constant > self.compute_value(x) + 1e-3
        )
        # A search that ends where the likelihood is flat has diverged.
        curvatures = np.linalg.eigvalsh(np.asarray(optimum.curvature)[is_higher])
        return optimum.x[is_higher][(np.abs(curvatures) > 1e-3).all(axis=1)]

    def _draw_starts(self) -> Array:
        """Return points scattered about the first start, or for Student's t, elemental fits."""
        fixed, rng, count = self.fixed, make_rng(0), _ALTERNATIVE_START_COUNT
        if fixed.family.name != "student_t" or not fixed.family.canonical:
            scales = np.resize([0.5, 1.0, 2.0], count)[:, None]
            return fixed.start + scales * rng.standard_normal((count, fixed.size))
        # A fit through as many rows as there are coefficients often misses every outlier.
        design, y = np.asarray(fixed.mean.matrix), fixed.response.y - fixed.mean.offset
        subsets = rng.random((count, len(y))).argsort(axis=1)[:, : design.shape[1]]
        starts = np.tile(fixed.start, (count, 1))
        starts[:, fixed.mean.columns] = np.matvec(np.linalg.pinv(design[subsets]), y[subsets])
        if not fixed.family.log_dispersion:
            starts[:, fixed.predictors["s"].columns] -= 1.5  # A small scale separates the maxima.
        return starts

    def get_boundary_warnings(self, x: Array) -> list[str]:
        return make_boundary_warnings(self.fixed, count_boundary_rows(self.fixed, x))

    def evaluate(self, x: Array) -> Evaluation:
        with np.errstate(all="ignore"):
            parts = map_chunks(
                lambda chunk: sum_row_derivatives(chunk, chunk.make_distribution(x)), self._chunks
            )
            value, gradient, curvature = _sum_evaluations(parts)
        return Evaluation(self._add_constant(value), gradient, curvature)

    def compute_value(self, x: Array) -> float:
        with np.errstate(all="ignore"):
            return self._add_constant(
                sum(map_chunks(lambda chunk: chunk.make_distribution(x)[""].sum(), self._chunks))
            )

    def _add_constant(self, value: Array | float) -> float:
        return float(value + self.fixed.density.constant) if np.isfinite(value) else -np.inf

    def evaluate_batch(self, points: Array, replicates: Array) -> Evaluation:
        """Evaluate each of `points` on its entry of `replicates`, for a batch of responses."""

        def evaluate(batch: slice) -> Evaluation:
            x, parts = points[batch], []
            for chunk in self._chunks:
                density = chunk.density.take_replicates(replicates[batch])
                parts.append(
                    sum_row_derivatives(
                        chunk,
                        density.at(chunk.mean.values(x), chunk.compute_auxiliary_predictors(x)),
                    )
                )
            return Evaluation(*_sum_evaluations(parts))

        size = max(1, _CHUNK_SIZE // self.fixed.response.y.shape[-1])
        with np.errstate(all="ignore"):
            results = map_chunks(evaluate, split_rows(len(points), size))
        value, gradient, curvature = (np.concatenate(terms) for terms in zip(*results, strict=True))
        return Evaluation(value + self.fixed.density.constant[replicates], gradient, curvature)

    def compute_scores(self, x: Array) -> Array:
        partials = self.fixed.make_distribution(x)
        gradients = [
            p.compute_row_gradients(partials[name]) for name, p in self.fixed.predictors.items()
        ]
        return gradients[0] if len(gradients) == 1 else np.concatenate(gradients, axis=-1)

    def find_separation_direction(self, x: Array) -> Array | None:
        return find_separating_direction(self.fixed)

    def get_frequencies(self) -> Array | None:
        return self.fixed.frequencies


def count_boundary_rows(fixed: ObservationModel, x: Array) -> int:
    """Count the rows whose mean at `x` is on the boundary of its range."""
    if fixed.family.predictor_bounds is None:
        return 0
    eta, (low, high) = fixed.mean.values(x), fixed.family.predictor_bounds
    return int(np.sum((eta < low + 1e-6) | (eta > high - 1e-6)))


def make_boundary_warnings(fixed: ObservationModel, count: int) -> list[str]:
    """Return the warning for `count` rows on the boundary, or nothing if `count` is 0."""
    note = (
        f"Under the {fixed.family.link} link the maximum puts the mean of {count:,} row(s) at the "
        "edge of its range. The estimates are valid, but their standard errors take that as "
        "known: use profile intervals."
    )
    return [note] if count else []


def sum_row_derivatives(fixed: ObservationModel, partials: Partials) -> Evaluation:
    """Return the value, gradient and curvature in the coordinates of `fixed`, summed over rows."""
    value = partials[""].sum(axis=-1)
    gradient = np.empty((*value.shape, fixed.size))
    curvature = np.empty((*value.shape, fixed.size, fixed.size))
    predictors = list(fixed.predictors.items())
    for index, (a, first) in enumerate(predictors):
        gradient[..., first.columns] = first.apply_vjp(partials[a])
        for b, second in predictors[index:]:
            block = -_compute_weighted_cross_product(first, second, partials[a + b])
            curvature[..., first.columns, second.columns] = block
            curvature[..., second.columns, first.columns] = np.swapaxes(block, -1, -2)
    return Evaluation(value, gradient, curvature)


def _sum_evaluations(parts: Sequence[Evaluation]) -> list[Any]:
    return [sum(terms[1:], terms[0]) for terms in zip(*parts, strict=True)]


def _compute_weighted_cross_product(first: Predictor, second: Predictor, weights: Array) -> Array:
    if second.matrix is None:
        return first.apply_vjp(weights)[..., None]
    if first.matrix is None:
        return second.apply_vjp(weights)[..., None, :]
    return (first.matrix.T * weights[..., None, :]) @ second.matrix
