"""Named parameters, and the working coordinates in which they are estimated.

Users see natural values. Likelihoods see a working vector `x`, which lives in a box and is
scaled so that a change of 1 is moderate whatever the units of the data. A finite side of the
box is a boundary that an estimate may reach. A limit that it cannot reach is mapped to infinity.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from likewise.errors import ModelError, check_choice
from likewise.numerics.arrays import Array, make_slices
from likewise.numerics.differences import approximate_jacobian

Box = dict[int, tuple[float, float]]


class Block(ABC):
    """Natural parameters that depend on one run of working coordinates."""

    names: Sequence[str]
    lower: Array
    upper: Array
    #: The least and greatest natural value of each name, shape (names, 2).
    limits: Array
    #: Whether the natural values are affine in the working ones.
    linear = False

    @abstractmethod
    def to_natural(self, x: Array) -> Array: ...

    @abstractmethod
    def to_working(self, values: Array) -> Array: ...

    def jacobian(self, x: Array) -> Array:
        return approximate_jacobian(self.to_natural, x, 1e-6, self.lower, self.upper)

    def get_fixing_bounds(self, index: int, value: float) -> Box | None:
        """Bounds on coordinates that hold one parameter at `value`, or None if no box does."""
        return None


class Coefficients(Block):
    """Unbounded values `origin + basis @ x`. A basis that whitens a design makes units vanish."""

    linear = True

    def __init__(self, names: Sequence[str], basis: Array, origin: Array | float = 0.0) -> None:
        self.names, self.basis, self.origin = names, basis, origin
        self.upper = np.full(len(names), np.inf)
        self.lower = -self.upper
        self.limits = np.column_stack([self.lower, self.upper])

    def to_natural(self, x: Array) -> Array:
        return self.origin + self.basis @ x

    def to_working(self, values: Array) -> Array:
        return np.linalg.solve(self.basis, values - self.origin)

    def jacobian(self, x: Array) -> Array:
        return self.basis


class Scalar(Block):
    """One parameter that is a monotone function of one coordinate."""

    def __init__(self, name: str, lower: float, upper: float, scale: float) -> None:
        self.names, self.scale = [name], scale
        self.limits = np.array([[lower, upper]], float)
        with np.errstate(divide="ignore"):
            self.lower, self.upper = np.sort(self.to_working(self.limits.T), axis=0)

    def get_fixing_bounds(self, index: int, value: float) -> Box:
        with np.errstate(divide="ignore"):
            x = float(self.to_working(np.array([value]))[0])
        return {0: (x, x)}


class Bounded(Scalar):
    """`scale * x` between limits that it may reach, such as a standard deviation of zero."""

    linear = True

    def __init__(
        self, name: str, lower: float = -np.inf, upper: float = np.inf, scale: float = 1.0
    ) -> None:
        super().__init__(name, lower, upper, scale)

    def to_natural(self, x: Array) -> Array:
        return self.scale * x

    def to_working(self, values: Array) -> Array:
        return values / self.scale

    def jacobian(self, x: Array) -> Array:
        return np.array([[self.scale]])


class Power(Scalar):
    """`scale * x**power` for x >= 0. With power -1 it may reach infinity, as `theta` does."""

    def __init__(self, name: str, power: float, scale: float = 1.0) -> None:
        self.power = power
        super().__init__(name, 0.0, np.inf, scale)

    def to_natural(self, x: Array) -> Array:
        with np.errstate(divide="ignore"):
            return self.scale * x**self.power

    def to_working(self, values: Array) -> Array:
        with np.errstate(divide="ignore"):
            return (values / self.scale) ** (1 / self.power)

    def jacobian(self, x: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.diag(self.scale * self.power * x ** (self.power - 1))


class Positive(Scalar):
    """`scale * exp(x)`."""

    def __init__(
        self, name: str, scale: float = 1.0, lower: float = 0.0, upper: float = np.inf
    ) -> None:
        super().__init__(name, lower, upper, scale)

    def to_natural(self, x: Array) -> Array:
        return self.scale * np.exp(x)

    def to_working(self, values: Array) -> Array:
        return np.log(values / self.scale)

    def jacobian(self, x: Array) -> Array:
        return np.diag(self.to_natural(x))


class Parameters:
    """Blocks side by side: the whole map between working and natural values."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = list(blocks)
        self.names = [name for block in blocks for name in block.names]
        if len(set(self.names)) < len(self.names):
            duplicate = next(name for name in self.names if self.names.count(name) > 1)
            raise ModelError(f"Two parameters are both named {duplicate!r}. Rename the variable.")
        self.lower = _concatenate([block.lower for block in blocks])
        self.upper = _concatenate([block.upper for block in blocks])
        self.limits = _concatenate([block.limits.ravel() for block in blocks]).reshape(-1, 2)
        self.size = len(self.lower)
        #: For each block, its slice of the working coordinates and of the names.
        self.columns = make_slices([len(block.lower) for block in blocks])
        self.rows = make_slices([len(block.names) for block in blocks])

    def index(self, name: str) -> int:
        check_choice("parameter", name, self.names)
        return self.names.index(name)

    def to_natural(self, x: Array) -> Array:
        return _concatenate(
            [b.to_natural(x[c]) for b, c in zip(self.blocks, self.columns, strict=True)]
        )

    def to_working(self, values: Array) -> Array:
        return _concatenate(
            [b.to_working(values[r]) for b, r in zip(self.blocks, self.rows, strict=True)]
        )

    def jacobian(self, x: Array) -> Array:
        matrix = np.zeros((len(self.names), self.size))
        for block, rows, columns in zip(self.blocks, self.rows, self.columns, strict=True):
            matrix[rows, columns] = block.jacobian(x[columns])
        return matrix

    def get_block_index(self, index: int) -> int:
        return next(k for k, rows in enumerate(self.rows) if index < rows.stop)

    def get_fixing_bounds(self, index: int, value: float) -> Box | None:
        k = self.get_block_index(index)
        box = self.blocks[k].get_fixing_bounds(index - self.rows[k].start, value)
        return box and {self.columns[k].start + i: bounds for i, bounds in box.items()}

    def parse_values(self, values: Mapping[str, float], default: Array | None = None) -> Array:
        """The working vector for values by name. `default`, a working vector, fills gaps."""
        natural = np.full(len(self.names), np.nan) if default is None else self.to_natural(default)
        for name, value in values.items():
            index = self.index(name)
            natural[index] = validate_value(name, value, *self.limits[index])
        if default is None and (missing := [n for n in self.names if n not in values]):
            raise ModelError(f"No value was given for {', '.join(map(repr, missing))}.")
        with np.errstate(all="ignore"):
            x = self.to_working(natural)
        for rows, columns in zip(self.rows, self.columns, strict=True):
            if not np.isfinite(x[columns]).all():
                pairs = zip(self.names[rows], natural[rows], strict=True)
                listed = ", ".join(f"{name} = {value:g}" for name, value in pairs)
                raise ModelError(f"The model is not defined at {listed}.")
        return x


def validate_value(name: str, value: Any, lower: float, upper: float) -> float:
    """Return `value` as a float, or raise ModelError unless it is between `lower` and `upper`."""
    try:
        number = float(value)
    except TypeError, ValueError:
        raise ModelError(f"The value of {name!r} must be a number, not {value!r}.") from None
    if not lower <= number <= upper:
        raise ModelError(f"{name!r} must lie between {lower:g} and {upper:g}, not {value}.")
    return number


def _concatenate(parts: Sequence[Array]) -> Array:
    return np.concatenate([np.empty(0), *parts])
