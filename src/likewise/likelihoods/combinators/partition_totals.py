"""Map-reduce over the models of a table's partitions, with a cache of the totals."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, Any, Protocol

import pandas as pd

from likewise.errors import NotApplicableError
from likewise.likelihoods.base import Likelihood
from likewise.numerics.arrays import Array

if TYPE_CHECKING:
    from likewise.data.partitions.executor import Partitions

_CACHE_SIZE = 64


class ChunkModel(Protocol):
    """The model of one chunk of rows."""

    table: pd.DataFrame | None

    def likelihood(self, method: str = "auto") -> Likelihood: ...


class PartitionTotals:
    """Sums over the chunk models of a table. A loaded fit has only its saved totals.

    Each pass rebuilds its models, so no result depends on the earlier state of a worker.
    """

    def __init__(
        self, models: Callable[[pd.DataFrame], Iterator[ChunkModel]], partitions: Partitions | None
    ) -> None:
        self._partitions, self.is_detached = partitions, partitions is None
        self.make_chunk_models = models
        self.cache: dict[tuple[str, bytes], Sequence[Any]] = {}

    @property
    def partitions(self) -> Partitions:
        if self._partitions is None:
            raise NotApplicableError(
                "This needs the partitioned data, which a saved fit does not hold. It gives Wald "
                "tests and intervals, and predictions (for a mixed model, with effects='average' "
                "or 'zero'). For anything else, fit again."
            )
        return self._partitions

    def map_models[Result](self, function: Callable[[Any], Result]) -> Iterator[Result]:
        models = self.make_chunk_models
        for results in self.partitions.map(lambda table: list(map(function, models(table)))):
            yield from results

    def sum_terms(
        self, name: str, x: Array, compute_terms: Callable[[Any], Sequence[Any]]
    ) -> Sequence[Any]:
        """Return the sums of `compute_terms` over all chunk models, cached by `name` and `x`."""
        models = self.make_chunk_models

        def sum_partition(table: pd.DataFrame) -> Sequence[Any]:
            return _sum_elementwise(map(compute_terms, models(table)))

        return self.get_or_compute(
            name, x, lambda: _sum_elementwise(self.partitions.map(sum_partition))
        )

    def get_or_compute(
        self, name: str, x: Array, compute: Callable[[], Sequence[Any]]
    ) -> Sequence[Any]:
        key = name, x.tobytes()
        result = self.cache[key] = self.cache.pop(key, ()) or compute()
        if len(self.cache) > _CACHE_SIZE:
            del self.cache[next(iter(self.cache))]
        return result


def _sum_elementwise(rows: Iterable[Sequence[Any]]) -> Sequence[Any]:
    return list(reduce(lambda total, row: list(map(add, total, row, strict=True)), rows))
