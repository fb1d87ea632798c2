"""Progress of long runs, on standard error."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

_DISPLAY_DELAY_SECONDS = 2.0
_is_tracking = ContextVar("showing", default=False)


@contextmanager
def track_progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a callback that takes the amount completed, out of `total`.

    Only the outermost call displays progress, after a delay of `_DISPLAY_DELAY_SECONDS`.
    """
    if _is_tracking.get():
        yield lambda completed: None
        return
    start_time, update_display = time.monotonic(), None

    def report(completed: float) -> None:
        nonlocal update_display
        if update_display is None and time.monotonic() - start_time > _DISPLAY_DELAY_SECONDS:
            update_display = _start_display(stack, label, total)
        if update_display is not None:
            update_display(completed)

    with ExitStack() as stack:
        _is_tracking.set(True)
        stack.callback(_is_tracking.set, False)
        yield report


def iterate_with_progress[Item](items: Iterable[Item], label: str, total: int) -> Iterator[Item]:
    """Yield `items`, and display progress if the iteration is slow."""
    with track_progress(label, total) as report:
        for completed, item in enumerate(items, 1):
            report(completed)
            yield item


def _start_display(stack: ExitStack, label: str, total: float) -> Callable[[float], None]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        return _make_line_logger(label, total)
    bar = stack.enter_context(Progress(console=console, transient=True, redirect_stdout=False))
    task = bar.add_task(escape(label), total=total)
    return lambda completed: bar.update(task, completed=completed)


def _make_line_logger(label: str, total: float) -> Callable[[float], None]:
    """Return a callback that prints at most one line every ten seconds, for a log file."""
    next_time = 0.0

    def show(completed: float) -> None:
        nonlocal next_time
        if time.monotonic() >= next_time:
            next_time = time.monotonic() + 10
            print(f"{label}: {completed / total:.0%}", file=sys.stderr)

    return show
