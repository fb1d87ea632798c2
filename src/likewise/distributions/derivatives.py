"""Partial derivatives by name, each computed when it is first asked for.

A key has one letter for each differentiation: "e" for the linear predictor and the family's own
letters for its other predictors. So `d[""]` is the value, and `d["ees"]` a third derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from likewise.numerics.arrays import Array


class Partials(dict[str, Array]):
    """Derivatives up to the third. They share memory, so none may be changed in place."""

    def __missing__(self, key: str) -> Array:
        if len(key) > 3:
            raise NotImplementedError(f"The derivative {key!r} is above the third order.")
        with np.errstate(all="ignore"):
            result = self[key] = self.derivative("".join(sorted(key)))
        return result

    def derivative(self, key: str) -> Array:
        if (method := getattr(self, f"d_{key}", None)) is None:
            raise NotImplementedError(f"{type(self).__name__} has no derivative {key!r}.")
        return method()


def apply_chain_rule(
    outer_derivatives: Sequence[Any], inner: Callable[[str], Array], key: str
) -> Array:
    """Return a partial derivative of f(g), from the derivatives of f and the partials of g."""
    total = outer_derivatives[0] * inner(key)
    if len(key) == 2:
        total = total + outer_derivatives[1] * inner(key[0]) * inner(key[1])
    elif len(key) == 3:
        a, b, c = list(key)
        pairs = inner(a + b) * inner(c) + inner(a + c) * inner(b) + inner(b + c) * inner(a)
        total = (
            total
            + outer_derivatives[1] * pairs
            + outer_derivatives[2] * inner(a) * inner(b) * inner(c)
        )
    return total


#: The derivatives of the logarithm at 1. With them `apply_chain_rule` turns ratios P'/P into those
#: of log P.
LOG_DERIVATIVES = (1.0, -1.0, 2.0)
