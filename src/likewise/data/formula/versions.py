"""Versions of the formula language. A saved fit is read in the version that it was fitted in.

In version 1, `&` and `|` bind tighter than comparisons, a missing value in any column drops the
row, `pi` is a column, spline knots are used as given, an ordinal response needs no order and values
of any finite magnitude are accepted.
"""

from collections.abc import Mapping
from typing import Any, Self

from likewise.errors import DataError

FORMULA_VERSION = 2

#: Recipe keys whose string values are formulas, and keys that hold further recipe entries.
_FORMULA_KEYS = {"formula", "dispersion", "zero_inflation", "hurdle", "location", "scale", "shape"}
_NESTED_KEYS = {"plain", "options", "arguments"}


class LegacyFormula(str):
    """Formula text in version 1. The type travels with the text through refits and pickling."""

    def __str__(self) -> Self:
        return self


def read_formulas(recipe: Mapping[str, Any], version: int) -> Mapping[str, Any]:
    """Return `recipe` with each formula as a `LegacyFormula` if `version` is 1."""
    if version == FORMULA_VERSION:
        return recipe
    if version != 1:
        raise DataError(f"The saved fit has formula_version={version!r}. Upgrade likewise.")
    marked = dict(recipe)
    for key, value in recipe.items():
        if key in _FORMULA_KEYS and isinstance(value, str):
            marked[key] = LegacyFormula(value)
        elif key in _NESTED_KEYS and isinstance(value, Mapping):
            marked[key] = read_formulas(value, version)
    return marked


def get_formula_version(recipe: object) -> int:
    """Return the version of the formulas in `recipe`."""
    if isinstance(recipe, Mapping):
        return min(map(get_formula_version, recipe.values()), default=FORMULA_VERSION)
    return 1 if isinstance(recipe, LegacyFormula) else FORMULA_VERSION
