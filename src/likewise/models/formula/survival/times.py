"""Merging of survival times that differ only by floating-point rounding."""

from dataclasses import replace

import numpy as np

from likewise.distributions.families.responses import Response
from likewise.errors import DataError
from likewise.numerics.arrays import Array
from likewise.numerics.nearest import find_nearest

_TOLERANCE = np.sqrt(np.finfo(float).eps)
_MAX_RELATIVE_GAP = 1e-6


def merge_rounded_times(response: Response) -> Response:
    """Replace each run of nearly equal entry and exit times by the smallest of them."""
    entry, row_count = response.entry, len(response.y)
    times = response.y if entry is None else np.concatenate([response.y, entry, [0.0]])
    distinct = np.unique(times)
    is_tied = np.diff(distinct) <= _compute_tolerance(distinct, distinct[1:])
    if not is_tied.any():
        return response
    is_start = np.append(True, ~is_tied)
    merged = distinct[is_start][np.searchsorted(distinct[is_start], times, "right") - 1]
    if entry is None:
        return replace(response, y=merged)
    exits, entries = merged[:row_count], merged[row_count:-1]
    if (is_empty := entries == exits).any():
        index = is_empty.argmax()
        raise DataError(
            f"A row of {response.name} enters at {entry[index]:.17g} and exits at "
            f"{response.y[index]:.17g}, which differ only by rounding. Remove the row."
        )
    return replace(response, y=exits, entry=entries)


def snap_times(times: Array, distinct: Array) -> Array:
    """Move each of `times` to the nearest of the sorted `distinct`, if within rounding of it."""
    nearest = distinct[find_nearest(distinct, times)]
    is_tied = np.abs(times - nearest) <= _compute_tolerance(distinct, nearest)
    return np.where(is_tied, nearest, times)


def _compute_tolerance(distinct: Array, times: Array) -> Array:
    """Return the largest difference at `times` that counts as rounding, given `distinct` times.

    This is the tolerance of R's `aeqSurv`, with two limits that protect distinct times. It is at
    most a millionth of the time, for small units or a long tail, and 0.001, for timestamps.
    """
    tolerance = min(_TOLERANCE * max(1.0, distinct.mean()), 1e-3)
    near_zero = _MAX_RELATIVE_GAP * distinct[len(distinct) // 2]
    return np.minimum(tolerance, _MAX_RELATIVE_GAP * np.maximum(times, near_zero))
