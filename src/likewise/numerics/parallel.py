"""Independent work on several cores, with results that do not depend on how many."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from itertools import batched
from pickle import PicklingError
from threading import Thread
from typing import Any

import numpy as np

from likewise.errors import ModelError, check_integer

#: Keeps our streams apart from `default_rng(seed)`, with which users may have made their data.
_SALT = 2024
#: Whether this thread is one of several that already fill the cores.
_IS_SINGLE_THREADED = ContextVar("alone", default=False)
#: The batch size for each worker of a back end that cannot return a generator.
_TASKS_PER_WORKER = 4
_PARENT_POLL_SECONDS = 0.5


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], n_jobs: int = 1
) -> Iterator[Result]:
    """Yield `function(item)` in order, from `n_jobs` joblib workers (-1 for all there are)."""
    if not isinstance(n_jobs, int | np.integer) or n_jobs == 0:
        raise ModelError(f"n_jobs must be a number of workers, or -1 for all, not {n_jobs!r}.")
    if n_jobs == 1 or (isinstance(items, Sized) and len(items) < 2):
        return map(function, items)
    return _map_on_workers(function, items, n_jobs)


def _map_on_workers[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], n_jobs: int
) -> Iterator[Result]:
    from joblib.parallel import (
        LokyBackend,
        MultiprocessingBackend,
        Parallel,
        delayed,
        get_active_backend,
    )

    backend = get_active_backend()[0]
    options: dict[str, object] = {}
    if isinstance(backend, MultiprocessingBackend):
        # It cannot send closures or yield results early; loky runs local processes that can.
        backend = options["backend"] = LokyBackend(nesting_level=backend.nesting_level)
    if isinstance(backend, LokyBackend) and "initializer" not in backend.backend_kwargs:
        options |= {"initializer": _watch_parent, "initargs": (os.getpid(),)}
    # joblib shares the cores out among its own processes, but not among Dask's workers.
    if not backend.supports_inner_max_num_threads:
        function = partial(run_single_threaded, function)
    tasks = map(delayed(function), items)
    try:
        if backend.supports_return_generator:
            yield from Parallel(n_jobs, return_as="generator", **options)(tasks)
            return
        # Batches let the caller stop early, and bound the memory that results take.
        batch_size = _TASKS_PER_WORKER * backend.effective_n_jobs(n_jobs)
        with Parallel(n_jobs) as parallel:
            for batch in batched(tasks, batch_size, strict=False):
                yield from parallel(batch)
    except PicklingError as error:
        raise ModelError(
            "The model or a function given with it cannot be sent to other processes, as when it "
            "holds an open file or a lock. Use n_jobs=1."
        ) from error


def _watch_parent(parent_pid: int) -> None:
    """Exit this worker once process `parent_pid` has ended, as after SIGTERM or SIGKILL."""

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    # A launcher between the two, as on Windows, would look like the end of the parent.
    if os.name == "posix":
        Thread(target=exit_with_parent, name="likewise-parent", daemon=True).start()


def run_single_threaded[Item, Result](function: Callable[[Item], Result], item: Item) -> Result:
    """Return `function(item)`, with chunk threads and BLAS threads disabled."""
    token = _IS_SINGLE_THREADED.set(True)
    try:
        with limit_blas_threads():
            return function(item)
    finally:
        _IS_SINGLE_THREADED.reset(token)


def limit_blas_threads() -> AbstractContextManager[Any]:
    """A context in which linear algebra runs on one thread."""
    return _get_thread_controller(len(sys.modules)).limit(limits=1)


@lru_cache(1)
def _get_thread_controller(modules: int) -> Any:
    """Finding the libraries is slow, so it is done again only after an import."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def map_chunks[Item, Result](
    function: Callable[[Item], Result], chunks: Sequence[Item]
) -> list[Result]:
    """Map array work that releases the GIL over the chunks of one evaluation, on threads."""
    if len(chunks) < 2 or _get_core_count() == 1 or _IS_SINGLE_THREADED.get():
        return [function(chunk) for chunk in chunks]
    floating_point = np.geterr()

    def run(chunk: Item) -> Result:
        with np.errstate(**floating_point):
            return function(chunk)

    return list(_get_thread_pool(os.getpid()).map(run, chunks))


def make_rng(seed: int | None, *key: int) -> np.random.Generator:
    """Return the random generator for `seed` and the task numbered by `key`."""
    if seed is not None:
        check_integer("seed", seed, 0)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_SALT, *key)))


def _get_core_count() -> int:
    # joblib sets this variable in its workers, so that they share the cores out.
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(limit) if limit.isdigit() and int(limit) else os.cpu_count() or 1


@cache
def _get_thread_pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process: threads do not survive a fork."""
    return ThreadPoolExecutor(_get_core_count(), "likewise-chunk", _IS_SINGLE_THREADED.set, (True,))
