"""The array type, and small operations on arrays that are used throughout."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[Any]


def zero_non_finite(values: ArrayLike) -> Array:
    """Replace NaN and infinity, which derivatives may be on a boundary, by zero."""
    return np.nan_to_num(np.asarray(values), posinf=0, neginf=0)


def split_rows(count: int, size: int = 16_384) -> list[slice]:
    """Consecutive slices that cover `count` rows. By default each one's arrays stay in cache."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def make_slices(sizes: Sequence[int]) -> list[slice]:
    """Return consecutive slices with the given `sizes`."""
    ends = np.cumsum(sizes, dtype=int).tolist()
    return [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]


def cache_last_point[Method: Callable[[Any, Array], Any]](method: Method) -> Method:
    """Cache a method's result for the most recent point `x`."""
    cache_key = f"_last {method.__qualname__}"

    @wraps(method)
    def cached_method(self: object, x: Array) -> Any:
        last = vars(self).get(cache_key)
        if last is None or last[0] != x.tobytes():
            last = vars(self)[cache_key] = x.tobytes(), method(self, x)
        return last[1]

    return cast(Method, cached_method)
