"""The full likelihood of correlated normal rows, a dense matrix for each independent group."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from likewise.distributions.kernels.space import find_distinct_points
from likewise.errors import TooLargeError
from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.composite.components import batch_groups_by_size
from likewise.likelihoods.composite.pairwise import compute_dependence_hessian
from likewise.likelihoods.composite.traces import compute_inner_products, factor_covariances
from likewise.models.applications.copula.dependence import Dependence
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.numerics.arrays import Array, split_rows
from likewise.numerics.optimize import Evaluation
from likewise.numerics.parallel import make_rng, map_chunks
from likewise.numerics.parameters import Parameters
from likewise.numerics.reference_distributions import LOG_2PI

MAX_DENSE_GROUP_SIZE, MAX_DENSE_ENTRIES = 5000, 5e7

_ENTRIES_PER_BATCH = 50_000
#: From this size of group, a correlation with one parameter is diagonalised once.
_MIN_DIAGONALIZED_SIZE = 12


@dataclass(frozen=True)
class GroupBatch:
    """A batch of groups of one size. Groups with the same matrix share a pattern."""

    #: Shape (groups, q).
    rows: Array
    #: The distinct features, which of them is in each cell (patterns, q, q), and the pattern of
    #: each group.
    features: Array
    feature_indices: Array
    pattern_indices: Array
    #: Eigenvectors (patterns, q, q), if the rows are rotated to independent groups of size 1.
    eigenvectors: Array | None = None

    def gather_rows(self, values: Array) -> Array:
        """Gather `values` (rows, k) into (groups, q, k), rotating them if diagonalised."""
        grouped = values[self.rows]
        return (
            grouped
            if self.eigenvectors is None
            else (self.eigenvectors.mT @ grouped).reshape(-1, 1, values.shape[1])
        )


def exceeds_dense_limits(sizes: Array) -> bool:
    """Whether groups of these sizes are too large for a dense matrix each."""
    return bool(sizes.max() > MAX_DENSE_GROUP_SIZE or sizes @ sizes > MAX_DENSE_ENTRIES)


def build_batches(dependence: Dependence) -> list[GroupBatch]:
    """Split the groups into batches of equal group size."""
    sizes = np.bincount(dependence.groups).astype(float)
    if exceeds_dense_limits(sizes):
        raise TooLargeError(
            f"The largest group of correlated rows has {sizes.max():,.0f}, and their matrices "
            f"{sizes @ sizes:.2g} entries in all. The limits are {MAX_DENSE_GROUP_SIZE:,} and "
            f"{MAX_DENSE_ENTRIES:.0g}."
        )
    return [
        _build_batch(dependence, batch.T[chunk])
        for batch in batch_groups_by_size(dependence.groups)
        for chunk in split_rows(batch.shape[1], max(1, _ENTRIES_PER_BATCH // len(batch) ** 2))
    ]


def _build_batch(dependence: Dependence, rows: Array) -> GroupBatch:
    size = rows.shape[1]
    features = dependence.compute_features(np.repeat(rows, size), np.tile(rows, size).ravel())
    if dependence.has_fixed_eigenvectors and size >= _MIN_DIAGONALIZED_SIZE:
        values, eigenvectors = np.linalg.eigh(features[:, -1].reshape(-1, size, size))
        indices, rotated_features = (
            np.arange(rows.size),
            np.column_stack([np.ones(rows.size), values.ravel()]),
        )
        return GroupBatch(rows, rotated_features, indices[:, None, None], indices, eigenvectors)
    features, cells = find_distinct_points(features)
    cells = cells.reshape(len(rows), -1)
    pattern_index, keys = pd.factorize(cells @ make_rng(0).integers(1, 2**62, size * size))
    patterns = np.empty((len(keys), size * size), np.intp)
    patterns[pattern_index] = cells
    return GroupBatch(rows, features, patterns.reshape(-1, size, size), pattern_index)


def draw_scores(
    dependence: Dependence,
    batches: list[GroupBatch],
    x: Array,
    n: int,
    rng: np.random.Generator,
    nearest: bool,
) -> Array:
    """Draw `n` vectors of correlated normal scores, shaped (n, rows)."""
    scores = np.empty((len(dependence.groups), n))
    for batch in batches:
        root = factor_covariances(
            dependence.compute_correlations(batch.features, x)[0][batch.feature_indices], nearest
        )[batch.pattern_indices]
        draws = (root @ rng.standard_normal((*root.shape[:2], n))).reshape(*batch.rows.shape, n)
        scores[batch.rows] = draws if batch.eigenvectors is None else batch.eigenvectors @ draws
    return scores.T


class NormalLikelihood(Likelihood):
    """The coordinates are the coefficients, log sigma, and those of the correlation."""

    def __init__(
        self,
        fixed: FixedEffectsModel,
        dependence: Dependence,
        batches: list[GroupBatch],
        parameters: Parameters,
    ) -> None:
        self.fixed, self.dependence, self.parameters = fixed, dependence, parameters
        columns = np.column_stack(
            [np.asarray(fixed.mean.matrix), fixed.response.y - fixed.mean.offset]
        )
        self.batches = [(batch, batch.gather_rows(columns)) for batch in batches]
        self.is_expensive = (
            sum(float(len(p.feature_indices)) * p.feature_indices.shape[1] ** 3 for p in batches)
            > 1e6
        )

    def get_starts(self) -> Array:
        return np.append(self.fixed.start, self.dependence.start)[None]

    def evaluate(self, x: Array) -> Evaluation:
        try:
            values, scores, curvatures = zip(*self._evaluate_batches(x), strict=True)
        except np.linalg.LinAlgError:
            return Evaluation.make_infeasible(x)
        return Evaluation(sum(values), np.vstack(scores).sum(axis=0), np.sum(curvatures, axis=0))

    def compute_scores(self, x: Array) -> Array:
        scores = np.zeros((self.get_unit_indices().max() + 1, len(x)))
        for (batch, _), (_, batch_scores, _) in zip(
            self.batches, self._evaluate_batches(x), strict=True
        ):
            groups = self.get_unit_indices()[batch.rows[:, 0]]
            scores[groups] = batch_scores.reshape(len(groups), -1, len(x)).sum(axis=1)
        return scores

    def get_unit_indices(self) -> Array:
        return self.dependence.groups

    def _evaluate_batches(self, x: Array) -> list[tuple[float, Array, Array]]:
        with np.errstate(all="ignore"):
            return map_chunks(lambda task: self._evaluate_batch(*task, x), self.batches)

    def _evaluate_batch(
        self, batch: GroupBatch, columns: Array, x: Array
    ) -> tuple[float, Array, Array]:
        """Return a batch's log-likelihood, per-group scores and observed information."""
        p, pattern_index, counts = (
            self.fixed.size - 1,
            batch.pattern_indices,
            np.bincount(batch.pattern_indices),
        )
        correlate = partial(self.dependence.compute_correlations, batch.features)
        matrix, jacobian = (array[..., batch.feature_indices] for array in correlate(x[p + 1 :]))
        log_sd = float(self.fixed.predictors["s"].values(x)[0])
        design = columns[..., :-1] * np.exp(-log_sd)
        z = columns[..., -1] * np.exp(-log_sd) - design @ x[:p]
        log_roots = np.log(np.linalg.cholesky(matrix).diagonal(0, 1, 2)).sum(axis=1)
        inverse = np.linalg.inv(matrix)
        precision = inverse[pattern_index]
        solved = np.matvec(precision, z)
        value = -counts @ log_roots - np.vdot(z, solved) / 2 - z.size * (log_sd + LOG_2PI / 2)

        # The covariance's derivative is 2 * matrix in log sigma, and `jacobian` in the others.
        d_covariance = np.stack(
            [2 * z, *(np.matvec(derivative[pattern_index], solved) for derivative in jacobian)],
            axis=-1,
        )
        identity = np.broadcast_to(2 * np.eye(z.shape[1]), matrix.shape)
        ratios = np.concatenate([identity[None], inverse @ jacobian])
        directions = np.concatenate([design, d_covariance], axis=-1)
        scores = np.vecmat(solved, directions)
        scores[:, p:] = (scores[:, p:] - np.trace(ratios, axis1=2, axis2=3).T[pattern_index]) / 2
        curvature = directions.reshape(z.size, -1).T @ (precision @ directions).reshape(z.size, -1)
        curvature[p:, p:] -= compute_inner_products(ratios * counts[:, None, None], ratios.mT) / 2
        total = 2 * scores[:, p:].sum(axis=0)
        curvature[p, p:] -= total
        curvature[p + 1 :, p] -= total[1:]
        d_matrix = (solved[:, :, None] * solved[:, None] - precision) / 2
        d_correlation = np.bincount(
            batch.feature_indices[pattern_index].ravel(), d_matrix.ravel(), len(batch.features)
        )
        curvature[p + 1 :, p + 1 :] -= compute_dependence_hessian(
            correlate, d_correlation, x, self.parameters, p + 1
        )
        return float(value), scores, curvature
