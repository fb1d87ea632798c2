"""The covariance of a linear mixed model's response, a dense matrix for each independent block."""

from collections import UserList
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from likewise.inference.higher_order.gaussian_model import GaussianLinearModel
from likewise.inference.model import Model
from likewise.likelihoods.latent_gaussian.laplace import RowLaplace
from likewise.likelihoods.latent_gaussian.linear_mixed import LinearMixedLikelihood
from likewise.likelihoods.latent_gaussian.marginal import GroupedLatentModel
from likewise.likelihoods.latent_gaussian.structure import LatentStructure
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.numerics.arrays import Array
from likewise.numerics.grouping import rank_within_groups

_MAX_CELLS = 50_000_000
_MAX_WORK = 4e9
#: Returns the model's components with rows repeated in place of frequency weights.
type _Expander = Callable[[], tuple[FixedEffectsModel, LatentStructure]]


class _LazyArrays(UserList[Array]):
    """Arrays that are built on first access. Satterthwaite's method needs none of them."""

    def __init__(self, build: Callable[[], list[Array]]) -> None:
        self._build = build

    @cached_property
    def data(self) -> list[Array]:  # type: ignore[override]
        return self._build()


def build_gaussian_model(
    marginal: GroupedLatentModel, expand_frequencies: _Expander, with_reml: Callable[[], Model]
) -> GaussianLinearModel:
    """Return the distribution of a Gaussian mixed model's response."""
    blocks, columns = _DenseBlocks(marginal, expand_frequencies), marginal.fixed.mean.columns
    precision = partial(_compute_precision, marginal.make_laplace(LinearMixedLikelihood), columns)
    designs, counts = _LazyArrays(blocks.get_designs), _LazyArrays(blocks.get_counts)
    return GaussianLinearModel(
        columns, designs, blocks.get_covariances, with_reml, counts, precision
    )


def _compute_precision(linear: RowLaplace, columns: slice, x: Array) -> Array:
    approximation = linear.approximate(x)
    assert approximation is not None
    return approximation.compute_coefficient_curvature()[columns, columns]


class _DenseBlocks:
    """The independent blocks of the response, with rows repeated in place of frequencies."""

    def __init__(self, marginal: GroupedLatentModel, expand_frequencies: _Expander) -> None:
        self.marginal, self._expand_frequencies = marginal, expand_frequencies

    @cached_property
    def _expanded(self) -> tuple[FixedEffectsModel, LatentStructure]:
        return self._expand_frequencies()

    @cached_property
    def batches(self) -> list[_BlockBatch]:
        fixed, structure = self._expanded
        return _build_block_batches(fixed, structure, fixed.predictors["s"].matrix is None)

    @cached_property
    def residual_count(self) -> int:
        """The number of dimensions dropped by projecting blocks onto their design's span."""
        return sum(len(p.rows) * (p.rows.shape[1] - p.design.shape[1]) for p in self.batches)

    def get_designs(self) -> list[Array]:
        designs = [batch.design for batch in self.batches]
        return [*designs, 0 * designs[0][:1, :1]] if self.residual_count else designs

    def get_counts(self) -> list[Array]:
        counts = [np.ones(len(batch.rows)) for batch in self.batches]
        return [*counts, np.full(1, float(self.residual_count))] if self.residual_count else counts

    def get_covariances(self, x: Array) -> list[Array]:
        (fixed, structure), rows = self._expanded, self.marginal.rows
        covariance_x, series_covariance = x[rows.covariance_parameter_slice], None
        noise = np.exp(
            2 * replace(fixed.predictors["s"], offset=0.0).values(x[rows.fixed_effect_indices])
        ).ravel()
        if structure.series:
            ranks = rank_within_groups(structure.components)
            series_covariance = structure.make_effects(covariance_x).apply_covariance(
                np.eye(ranks.max() + 1)[ranks]
            )
        covariances = [
            batch.compute_covariance(covariance_x, series_covariance, noise)
            for batch in self.batches
        ]
        return [*covariances, noise[:1, None, None]] if self.residual_count else covariances


class _BlockBatch:
    """Blocks with the same numbers of rows and of latents, scaled by any known noise."""

    def __init__(
        self,
        fixed: FixedEffectsModel,
        structure: LatentStructure,
        rows: Array,
        latents: Array,
        reduce: bool,
    ) -> None:
        self.rows, self.latents = rows, latents
        block_indices, row_count = rank_within_groups(structure.components), len(structure.units)
        scale = np.broadcast_to(np.exp(-fixed.predictors["s"].offset), row_count)[rows]
        self.design = np.asarray(fixed.mean.matrix)[rows] * scale[..., None]
        #: The design of the latents is linear in the covariance coordinates: a slice for each.
        self.loadings = np.zeros((structure.parameter_count, *rows.shape, latents.shape[1]))
        for coordinate, column, design in structure.loadings:
            cells = *np.indices(rows.shape), block_indices[structure.index[column][rows]]
            self.loadings[coordinate][cells] += design[rows] * scale
        spanning_columns = np.concatenate([self.loadings.sum(axis=0), self.design], axis=-1)
        if reduce and spanning_columns.shape[1] > spanning_columns.shape[2]:
            basis = np.linalg.qr(spanning_columns).Q.mT
            self.design, self.loadings = basis @ self.design, basis @ self.loadings

    def compute_covariance(
        self, covariance_x: Array, series_covariance: Array | None, noise: Array
    ) -> Array:
        loading = np.tensordot(covariance_x, self.loadings, 1)
        left = (
            loading
            if series_covariance is None
            else loading @ series_covariance[self.latents, : loading.shape[-1]]
        )
        diagonal = noise if noise.size == 1 else noise[self.rows][..., None]
        return left @ loading.mT + diagonal * np.eye(loading.shape[1])


def _build_block_batches(
    fixed: FixedEffectsModel, structure: LatentStructure, reduce: bool
) -> list[_BlockBatch]:
    """Group the independent blocks by shape. Return an empty list if they are too large."""
    labels = structure.units, structure.components
    sizes = np.array([np.bincount(codes, minlength=labels[1].max() + 1) for codes in labels])
    rows, latents = sizes.astype(float)
    reduced_sizes = np.minimum(rows, latents + fixed.mean.columns.stop) if reduce else rows
    cells = (
        structure.parameter_count * rows @ latents
        + (structure.parameter_count + 1) * reduced_sizes @ reduced_sizes
    )
    if cells > _MAX_CELLS or (reduced_sizes**3).sum() > _MAX_WORK:
        return []
    orders, starts = [np.argsort(codes, kind="stable") for codes in labels], sizes.cumsum(1) - sizes
    batches = []
    for shape in np.unique(sizes[:, sizes[0] > 0], axis=1).T:
        blocks = (shape == sizes.T).all(axis=1)
        indices = [orders[k][starts[k, blocks, None] + np.arange(shape[k])] for k in (0, 1)]
        batches.append(_BlockBatch(fixed, structure, indices[0], indices[1], reduce))
    return batches
