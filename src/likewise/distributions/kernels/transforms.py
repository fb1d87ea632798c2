"""A working scale for the parameters of a field that may be zero."""

import numpy as np

from likewise.numerics.arrays import Array
from likewise.numerics.parameters import Scalar


class Expm1Transform(Scalar):
    """A parameter whose power `1 / root` is `knee * expm1(x)`, in units of `scale`.

    Above the knee the transform is logarithmic, which straightens the ridges of a field's
    likelihood. Below it the transform is linear, so the gradient at zero shows whether the maximum
    is on that boundary.
    """

    def __init__(
        self, name: str, scale: float, knee: float = 0.01, root: float = 1.0, upper: float = np.inf
    ) -> None:
        self.unit, self.root = knee * scale ** (1 / root), root
        super().__init__(name, 0.0, upper, scale)

    def power(self, x: float) -> tuple[float, float]:
        """The power, such as the variance for a standard deviation, and its derivative."""
        return self.unit * np.expm1(x), self.unit * np.exp(x)

    def to_natural(self, x: Array) -> Array:
        return (self.unit * np.expm1(x)) ** self.root

    def to_working(self, values: Array) -> Array:
        return np.log1p(values ** (1 / self.root) / self.unit)

    def jacobian(self, x: Array) -> Array:
        power, derivative = self.power(x[0])
        with np.errstate(divide="ignore"):
            return np.array([[self.root * power ** (self.root - 1) * derivative]])


def make_sd_transform(name: str, scale: float, upper: float = np.inf) -> Expm1Transform:
    """Return the transform of a standard deviation that may be zero."""
    return Expm1Transform(name, scale, root=0.5, upper=upper)
