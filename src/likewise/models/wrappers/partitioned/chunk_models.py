"""In-memory models of the chunks and of the pilot sample of a partitioned table."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from likewise.likelihoods.combinators.partition_totals import PartitionTotals
from likewise.likelihoods.combinators.partitions import Pilot
from likewise.likelihoods.latent_gaussian.structure import LatentStructure
from likewise.models.formula.mixed.model import MixedModel
from likewise.models.formula.model import Regression
from likewise.numerics.arrays import Array

if TYPE_CHECKING:
    from likewise.data.partitions.executor import Partitions

InMemoryModel = Regression | MixedModel

#: The rows, and the rows times coordinates, of one model in a worker's memory.
_MAX_ROWS, _MAX_CELLS = 130_000, 4_000_000


def rebind_model(
    model: InMemoryModel, table: pd.DataFrame, weights: Array | None = None
) -> InMemoryModel:
    """Return `model`, with the same working coordinates, bound to the rows of `table`."""
    fixed = model.fixed.with_table(table)
    if isinstance(model, Regression):
        return Regression(fixed if weights is None else fixed.with_weights(weights))
    terms = [term.with_table(table) for term in model.structure.terms]  # type: ignore[attr-defined]
    return MixedModel(fixed, LatentStructure(terms))


def make_partition_totals(
    template: InMemoryModel, partitions: Partitions | None, mean_weight: float | None = None
) -> PartitionTotals:
    """Return the totals over copies of `template`, with survey weights divided by `mean_weight`."""
    return PartitionTotals(partial(_iterate_chunk_models, template, mean_weight), partitions)


def summarize_pilot(model: InMemoryModel, method: str) -> Pilot:
    """Return what a partitioned likelihood needs from the pilot `model`."""
    return Pilot(
        model.parameters,
        model.without_reml().likelihood(method),
        model.likelihood,
        model.fixed,
        model.select_fixed_coordinates(np.arange(model.parameters.size)),
        model.fixed.formula.has_latents,
        model.fixed.designs["e"].project,
    )


def _iterate_chunk_models(
    template: InMemoryModel, mean_weight: float | None, table: pd.DataFrame
) -> Iterator[InMemoryModel]:
    from likewise.data.partitions.executor import KEY_COLUMN
    from likewise.data.partitions.sampling import WEIGHT_COLUMN

    max_rows = min(_MAX_ROWS, _MAX_CELLS // max(template.parameters.size, 1))
    start_indices = np.linspace(0, len(table), -(-len(table) // max_rows), endpoint=False).astype(
        int
    )
    if KEY_COLUMN in table:
        keys = table[KEY_COLUMN].to_numpy()
        start_indices = np.unique(np.searchsorted(keys, keys[start_indices]))
    for start, stop in pairwise([*start_indices, len(table)]):
        chunk = table.iloc[start:stop]
        weights = None if mean_weight is None else chunk[WEIGHT_COLUMN].to_numpy() / mean_weight
        yield rebind_model(template, chunk, weights)
