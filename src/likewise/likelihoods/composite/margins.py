"""Each row's response on a standard scale, as a function of its own linear predictors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from likewise.numerics.arrays import Array

#: From predictors (L, rows) to e standard values and then the log of the Jacobian that carries
#: their density to the response's, (e + 1, rows); and their derivatives, (e + 1, L, rows).
Transform = Callable[[Array], tuple[Array, Array]]


class StandardizedMargins(NamedTuple):
    """Margins at a point. The last of the e + 1 entries is the log Jacobian."""

    #: Shape (e + 1, rows).
    values: Array
    #: Shape (e + 1, p, rows).
    jacobian: Array


@dataclass(frozen=True)
class Margins:
    """Depend on the first p working coordinates, through the predictors `offset + x @ design`."""

    transform: Transform
    #: Shapes (L, p, rows) and (L, rows).
    design: Array
    offset: Array

    @classmethod
    def from_fixed_values(cls, values: Array) -> Margins:
        count, rows = values.shape
        jacobian = np.empty((count, 0, rows))
        return cls(lambda _: (values, jacobian), np.empty((0, 0, rows)), np.empty((0, rows)))

    @property
    def size(self) -> int:
        return self.design.shape[1]

    def compute_predictors(self, x: Array) -> Array:
        return self.offset + x[: self.size] @ self.design

    def evaluate(self, x: Array) -> StandardizedMargins:
        values, jacobian = self.transform(self.compute_predictors(x))
        return StandardizedMargins(values, np.einsum("elr,lpr->epr", jacobian, self.design))

    def compute_weighted_hessian(self, x: Array, weights: Array) -> Array:
        """Return the Hessian of the sum of the values times `weights`."""
        centre, total = self.compute_predictors(x), np.zeros((self.size, self.size))
        for unit, design in zip(np.eye(len(centre))[..., None], self.design, strict=True):
            if step := 1e-6 * np.abs(design).max():
                above, below = (self.transform(centre + s * unit)[1] for s in (step, -step))
                change = np.einsum("er,elr->lr", weights, above - below) / (2 * step)
                total += np.einsum("lr,lpr->pr", change, self.design) @ design.T
        return (total + total.T) / 2
