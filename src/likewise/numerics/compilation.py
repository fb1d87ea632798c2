"""Numba compilation with a disk cache, where one can be written."""

from collections.abc import Callable
from contextlib import suppress
from typing import cast

from numba import njit


def make_compiler[F: Callable[..., object]](fastmath: set[str]) -> Callable[[F], F]:
    """Return a decorator that compiles a kernel with the given `fastmath` flags.

    Numba raises RuntimeError when it finds no writable cache directory. The kernel is then
    compiled in each process.
    """

    def compile_kernel(function: F) -> F:
        kernel = njit(nogil=True, error_model="numpy", fastmath=fastmath)(function)
        with suppress(RuntimeError):
            kernel.enable_caching()
        return cast(F, kernel)

    return compile_kernel
