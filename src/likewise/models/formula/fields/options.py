"""The options of a field model, checked."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from likewise.data.formula.records import Field
from likewise.distributions.kernels.correlation import KERNELS, SPACE_TIME_KERNELS, Kernel
from likewise.distributions.kernels.space import Space
from likewise.errors import ModelError, check_choice
from likewise.introspection import get_parameters
from likewise.likelihoods.composite.base import VARIABILITY_METHODS
from likewise.likelihoods.gaussian_process.neighbourhood import ORDERINGS

_DISTANCES = ("euclidean", "great-circle")


@dataclass(frozen=True)
class FieldOptions:
    """The options as the user passed them. None selects the model's default."""

    #: By default there is one for a Gaussian response only.
    nugget: bool | None = None
    neighbours: int | None = None
    ordering: str | None = None
    cutoff: float | tuple[float, float] | None = None
    reml: bool | None = None
    variability: str | None = None
    window: float | None = None
    #: Where a pairwise spatial GLM takes its simulated H and J for a test. The default is "null".
    calibration: str | None = None

    def __post_init__(self) -> None:
        for name in ("nugget", "reml"):
            if not isinstance(value := getattr(self, name), bool | np.bool_ | None):
                raise ModelError(f"{name} must be True or False, not {value!r}.")
        count = self.neighbours
        if count is not None and not (isinstance(count, Integral) and _is_positive(count)):
            raise ModelError(f"neighbours must be a whole number of 1 or more, not {count!r}.")
        if self.ordering is not None:
            check_choice("ordering", self.ordering, ORDERINGS)
        if self.variability is not None:
            check_choice("variability", self.variability, ["auto", *VARIABILITY_METHODS])
        if self.calibration is not None:
            check_choice("calibration", self.calibration, ["null", "estimate"])
        if isinstance(self.cutoff, list):
            object.__setattr__(self, "cutoff", tuple(self.cutoff))
        is_pair = isinstance(self.cutoff, tuple) and len(self.cutoff) == 2
        limits: Any = self.cutoff if is_pair else [self.cutoff]
        if self.cutoff is not None and not all(map(_is_positive, limits)):
            raise ModelError(f"cutoff must be a distance above zero, not {self.cutoff!r}.")
        if self.cutoff is not None and self.neighbours is not None:
            raise ModelError(
                f"Give cutoff= or neighbours=, not both; got cutoff={self.cutoff!r} "
                f"and neighbours={self.neighbours!r}."
            )

    def get_specified(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def route(self) -> str:
        """The method of estimating the variance of a composite score."""
        return self.variability or ("windows" if self.window else "auto")

    def select_method(self, requested: str, is_small: bool, dense_method: str) -> str:
        """Return `requested`, or for "auto" the method that the options and size imply."""
        if requested != "auto":
            return requested
        if self.cutoff or self.variability or self.window:
            return "pairwise"
        return dense_method if is_small and not self.has_vecchia_options else "vecchia"

    @property
    def has_vecchia_options(self) -> bool:
        return self.neighbours is not None or self.ordering is not None


OPTIONS = tuple(field.name for field in fields(FieldOptions))


def read_field(field: Field, table: pd.DataFrame) -> tuple[Space, Kernel, str]:
    """Return the space and the kernel that `field(...)` describes, and the kernel's name."""
    options = dict(field.options)
    name = _pop_choice(options, "kernel", KERNELS)
    is_spherical = _pop_choice(options, "distance", _DISTANCES) == "great-circle"
    for option in options:
        known = ["kernel", "distance", *list(get_parameters(KERNELS[name]))[1:]]
        check_choice(f"option of a field with the {name} kernel:", option, known)
    space = Space(field.coordinates, table, is_spherical, name in SPACE_TIME_KERNELS)
    return space, KERNELS[name](space, **options), name


def _pop_choice(
    options: dict[str, Any], name: str, choices: Mapping[str, Any] | tuple[str, ...]
) -> str:
    """Remove and validate the option `name`, whose default is the first of `choices`."""
    value = str(options.pop(name, next(iter(choices)))).replace("_", "-")
    check_choice(name, value, choices)
    return value


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value) > 0
