"""Root finding for an increasing function that is expensive to evaluate."""

from collections.abc import Callable
from typing import Literal

import numpy as np

EndpointStatus = Literal["found", "limit", "unbounded", "failed"]

#: In first steps: from where a function may be judged level, and where the search gives up.
_MIN_PLATEAU_DISTANCE, _MAX_DISTANCE = 50, 1e9


def find_root(
    function: Callable[[float], float],
    start: float,
    at_start: float,
    step: float,
    limit: float,
    tolerance: float = 1e-6,
) -> tuple[float, EndpointStatus]:
    """Walk from `start`, where `function` is negative, toward `limit`, trying `step` first.

    Gives a point at which the function was evaluated and found within `tolerance` of zero, or
    else says why there is none. A jump across zero, as at the edge of a domain, is a limit.
    NaN counts as a failure to evaluate.
    """
    max_distance = abs(limit - start) / abs(step)
    points = [(0.0, at_start)]
    inside, outside, outside_value = 0.0, np.inf, np.nan
    distance = min(1.0, max_distance)
    for _ in range(80):
        position = limit if distance == max_distance else start + distance * step
        value = function(position)
        if abs(value) <= tolerance:
            return position, "found"
        if value < 0:
            if distance == max_distance:
                return limit, "limit"
            if (
                np.isinf(outside)
                and np.isinf(max_distance)
                and _has_plateaued(points, distance, value)
            ):
                return limit, "unbounded"
            inside = distance
        else:
            outside, outside_value = distance, value
        stalled = abs(value) > 0.7 * abs(points[-1][1])
        if np.isfinite(value):
            points.append((distance, value))
        guess = _interpolate_root(points[-3:]) if np.isfinite(value) else np.nan
        if np.isinf(outside):
            ahead = guess if guess > inside else np.inf
            distance = min(max(ahead, 2 * inside * stalled), 8 * inside, max_distance)
        elif outside - inside < 1e-9 * max(outside, 1e-3):
            break
        else:
            usable = inside < guess < outside and not (stalled and len(points) > 2)
            distance = guess if usable else (inside + outside) / 2
    if np.isnan(outside_value):
        return np.nan, "failed"
    return start + inside * step, "limit" if np.isinf(outside_value) else "found"


def _has_plateaued(points: list[tuple[float, float]], distance: float, value: float) -> bool:
    """Return whether the increments over growing steps have decayed well below zero."""
    if distance < _MIN_PLATEAU_DISTANCE or len(points) < 3:
        return False
    earlier, latest = points[-1][1] - points[-2][1], value - points[-1][1]
    is_decaying = latest <= max(0.5 * earlier, 0) + 1e-7 and 20 * abs(latest) < -value
    return is_decaying or distance > _MAX_DISTANCE


def _interpolate_root(points: list[tuple[float, float]]) -> float:
    """The zero of the polynomial that gives position in terms of value."""
    if len({value for _, value in points}) < len(points):
        return np.nan
    return sum(
        position
        * float(np.prod([other / (other - value) for _, other in points if other != value]))
        for position, value in points
    )
