"""`--jobs` and `--scheduler`: where a command's batches of work are run."""

import inspect
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Annotated, Any

from typer import Option

from likewise.errors import ModelError

Jobs = Annotated[int, Option(help="Worker processes, or -1 for one on each core.")]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Work on the Dask cluster with this scheduler.")
]

#: Timeouts in seconds: for connecting to the scheduler, and then for its first worker.
_CONNECT_TIMEOUT, _WORKER_TIMEOUT = 5, 20


def with_scheduler(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--scheduler` to a command that takes `jobs`."""

    @wraps(command)
    def run(scheduler: str | None, jobs: int, **arguments: Any) -> None:
        if not jobs:
            raise ModelError("--jobs must be a number of workers, or -1 for all, not 0.")
        if scheduler is None and jobs == 1:
            return command(jobs=jobs, **arguments)
        with (
            _exit_on_sigterm(),
            nullcontext() if scheduler is None else connect_to_cluster(scheduler),
        ):
            return command(jobs=jobs if scheduler is None else -1, **arguments)

    kind = inspect.Parameter.KEYWORD_ONLY
    scheduler_parameter = inspect.Parameter("scheduler", kind, default=None, annotation=Scheduler)
    parameters = [*inspect.signature(command).parameters.values(), scheduler_parameter]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into SystemExit, so that joblib stops its workers and removes their files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """Send partitions, and batches with `n_jobs=-1`, to a scheduler."""
    from joblib import parallel_config

    try:
        from distributed import Client
    except ImportError:
        raise ModelError("--scheduler needs Dask: pip install 'dask[complete]'.") from None
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT)
    except (OSError, ValueError, LookupError) as error:
        raise ModelError(
            f"No Dask scheduler answers at {address!r}. Check that it is running, and give the "
            f"address that it printed, such as tcp://HOST:8786. ({error})"
        ) from None
    with client:
        try:
            client.wait_for_workers(1, _WORKER_TIMEOUT)
        except TimeoutError:
            raise ModelError(
                f"The scheduler at {address} has no workers. Start some: dask worker {address}"
            ) from None
        with parallel_config(backend="dask"):
            yield
