"""Passes over the partitions of a table, on a Dask cluster or on this machine's threads."""

import os
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd

from likewise.data.formula.interpreter import State, use_shared_state
from likewise.data.partitions.sources import translate_partition_errors
from likewise.errors import NotApplicableError
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import limit_blas_threads, run_single_threaded

#: Names of the added columns: each row's position in the table, and the hash of its group.
ROW_COLUMN, KEY_COLUMN = "(row)", "(key)"
_TASKS_PER_THREAD = 8


@dataclass(frozen=True)
class Partitions:
    """Delayed values, usually tables. Results keep their order under any scheduler."""

    tasks: Sequence[Any]
    #: The fitted transform state, which every function of a partition shares.
    state: State = field(default_factory=dict)
    #: The owner of persisted partitions: a Dask client or a temporary directory.
    storage: Any = None

    def map_lazily(self, function: Callable[[Any], Any]) -> Partitions:
        """Return the partitions with `function` applied lazily, once in each later pass."""
        step = dask.delayed(
            partial(_run_task, function, self.state), name=f"pass-{os.urandom(8).hex()}"
        )
        return replace(self, tasks=[step(part, pure=False) for part in self.tasks])

    def map[Result](self, function: Callable[[Any], Result]) -> Iterator[Result]:
        """Yield `function` of each partition, computed in batches to bound memory."""
        tasks, scheduler, threads = self.map_lazily(function).tasks, "threads", os.cpu_count() or 1
        if hasattr(self.storage, "scheduler"):
            if self.storage.status != "running":
                raise NotApplicableError("The cluster that held the data is closed. Fit again.")
            scheduler, threads = self.storage, max(sum(self.storage.nthreads().values()), 1)
        for start in range(0, len(tasks), batch_size := _TASKS_PER_THREAD * threads):
            # Limit BLAS here too, so that one task cannot reset the limit while another runs.
            with translate_partition_errors(), limit_blas_threads():
                results = dask.compute(
                    *tasks[start : start + batch_size], scheduler=scheduler, optimize_graph=False
                )
            yield from results

    @translate_partition_errors()
    def persist(self) -> Partitions:
        """Compute the partitions once, and store them on the cluster or on disk.

        Workers spill to disk when memory is full, and recompute the data of a lost worker.
        """
        client = getattr(dask.base.get_scheduler(), "__self__", None)
        if hasattr(client, "scheduler"):
            return Partitions(client.persist(list(self.tasks)), self.state, client)  # type: ignore[union-attr]
        directory = _TemporaryDirectory()
        paths = [directory.path / str(k) for k in range(len(self.tasks))]
        dask.compute(*map(dask.delayed(_write_partition), self.tasks, paths, strict=True))
        return Partitions(
            [dask.delayed(_read_partition)(path) for path in paths], self.state, directory
        )

    def select_partitions(self, mask: Sequence[Any]) -> Partitions:
        return replace(self, tasks=[p for p, keep in zip(self.tasks, mask, strict=True) if keep])

    def shuffle_by_key(self, template: pd.DataFrame, count: int) -> Partitions:
        """Shuffle into `count` partitions, possibly empty, so that no `KEY_COLUMN` is split."""
        with dask.config.set({"dataframe.convert-string": False}):
            frame = dd.from_delayed(list(self.tasks), template.iloc[:0], verify_meta=False)
            shuffled = frame.shuffle(KEY_COLUMN, ignore_index=True, npartitions=count)
            return replace(self, tasks=shuffled.to_delayed())


def hash_rows(columns: Sequence[Any], row_count: int) -> Array:
    """Return a hash of each row of `columns`, independent of a partition's dtypes."""
    keys = np.zeros(row_count, np.uint64)
    for values in map(pd.Series, columns):
        if values.dtype.kind == "f":
            floats = values.to_numpy(float)
            with np.errstate(invalid="ignore"):
                integers = floats.astype(np.int64)
            values = pd.Series(np.where(integers == floats, integers, floats.view(np.int64)))
        elif values.dtype.kind in "biu":
            values = values.astype(np.int64)
        keys = pd.util.hash_array(keys + pd.util.hash_pandas_object(values, index=False).to_numpy())
    return keys


def concatenate_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `tables` by rows, taking the union of their categories."""
    return dd.dispatch.concat(list(tables), uniform=True).reset_index(drop=True)


def cast_to_dtypes(table: pd.DataFrame, dtypes: pd.Series) -> pd.DataFrame:
    """Cast `table` to `dtypes`, including the order of their categories."""
    table = table.astype(dtypes.to_dict())
    for name, dtype in dtypes.items():
        if isinstance(dtype, pd.CategoricalDtype):
            table[name] = table[name].cat.set_categories(dtype.categories)
    return table


class _TemporaryDirectory:
    """A private temporary directory, removed once no partitions refer to it."""

    def __init__(self) -> None:
        parent = dask.config.get("temporary-directory", None)
        self.path = Path(tempfile.mkdtemp(prefix="likewise-", dir=parent))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def _run_task[Result](function: Callable[[Any], Result], state: State, partition: Any) -> Result:
    with use_shared_state(state), np.errstate(all="ignore"):
        return run_single_threaded(function, partition)


def _write_partition(partition: Any, path: Path) -> None:
    with path.open("wb") as file:
        pickle.dump(partition, file, pickle.HIGHEST_PROTOCOL)


def _read_partition(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)
