"""Working coordinates for the standard deviations and correlations of random effects."""

from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np

from likewise.numerics.arrays import Array
from likewise.numerics.parameters import Block, Box, Scalar

#: A row of the factor with a smaller norm is zero to the optimiser's tolerance.
_MIN_ROW_NORM = 1e-6


class CholeskyCovariance(Block):
    """Standard deviations and correlations of `basis @ L @ u`, for standard normal `u`.

    The coordinates are the lower triangle of L, by rows. Only the last has a bound, and every
    singular covariance can be had with it at zero. Bounding the other diagonal entries would
    create false maxima, where one is zero and the entries under it have the wrong sign.
    """

    def __init__(self, effects: Sequence[str], group: str, basis: Array) -> None:
        self.basis, self.size = basis, len(effects)
        self.factor_indices = np.tril_indices(self.size)
        self.pairs = np.triu_indices(self.size, 1)
        self.names = [f"sd({effect}|{group})" for effect in effects] + [
            f"cor({first},{second}|{group})" for first, second in combinations(effects, 2)
        ]
        self.upper = np.full(len(self.names), np.inf)
        self.lower = np.append(-self.upper[1:], 0.0)
        self.limits = np.array([[0, np.inf]] * self.size + [[-1, 1]] * len(self.pairs[0]))

    def build_root(self, x: Array) -> Array:
        factor = np.zeros((self.size, self.size))
        factor[self.factor_indices] = x
        factor[np.linalg.norm(factor, axis=1) < _MIN_ROW_NORM] = 0
        return self.basis @ factor

    def to_natural(self, x: Array) -> Array:
        root = self.build_root(x)
        sd = np.linalg.norm(root, axis=1)
        with np.errstate(invalid="ignore"):
            unit = root / sd[:, None]
        return np.append(sd, np.clip((unit @ unit.T)[self.pairs], -1, 1))

    def to_working(self, values: Array) -> Array:
        correlation = np.eye(self.size)
        correlation[self.pairs] = np.nan_to_num(values[self.size :])
        eigenvalues, eigenvectors = np.linalg.eigh(correlation, "U")
        if eigenvalues[0] < -1e-8:
            return np.full(len(values), np.nan)
        root = (
            values[: self.size, None]
            * eigenvectors
            * np.sqrt(np.where(eigenvalues > 1e-15, eigenvalues, 0))
        )
        factor = np.linalg.qr(np.linalg.solve(self.basis, root)[:, ::-1].T).R.T
        return (factor * np.where(factor.diagonal() < 0, -1, 1))[self.factor_indices]

    def jacobian(self, x: Array) -> Array:
        root, (i, j) = self.build_root(x), self.pairs
        values = self.to_natural(x)
        sd = values[: self.size]
        half = np.einsum(
            "ik,jk->kij", self.basis[:, self.factor_indices[0]], root[:, self.factor_indices[1]]
        )
        with np.errstate(invalid="ignore", divide="ignore"):
            relative = (half + half.mT) / np.outer(sd, sd)
        log_sd_derivatives = np.einsum("kii->ki", relative) / 2
        correlation_derivatives = relative[:, i, j] - values[self.size :] * (
            log_sd_derivatives[:, i] + log_sd_derivatives[:, j]
        )
        return np.hstack([log_sd_derivatives * sd, correlation_derivatives]).T

    def get_fixing_bounds(self, index: int, value: float) -> Box | None:
        row, column = self.factor_indices
        is_unrotated = np.count_nonzero(self.basis, axis=1) == 1
        if index < self.size:
            if is_unrotated[index] and value == 0:
                return _fix_at_zero((row == index) | (column == index))
            return {0: (value / self.basis[0, 0],) * 2} if is_unrotated[0] and index == 0 else None
        i, j = (side[index - self.size] for side in self.pairs)
        if i > 0 or not is_unrotated[0] or value not in (-1, 0, 1):
            return None
        first = (row == j) & (column == 0)
        if value == 0:
            return _fix_at_zero(first)
        signs = {
            0: (0.0, np.inf),
            int(first.argmax()): (0.0, np.inf) if value > 0 else (-np.inf, 0.0),
        }
        return _fix_at_zero((row == j) & (column > 0)) | signs


class BoundaryAttainingTransform(Scalar):
    """An increasing function of one coordinate that maps `working_bounds` exactly to `limits`.

    The likelihood has a limit there, such as with no residual noise or a correlation of 1, but its
    matrices are singular. The bounds are close enough that the difference is negligible.
    """

    def __init__(
        self,
        name: str,
        limits: tuple[float, float],
        working_bounds: tuple[float, float],
        forward: Callable[[Array], Array],
        inverse: Callable[[Array], Array],
    ) -> None:
        self.working_bounds, self.forward, self.inverse = working_bounds, forward, inverse
        super().__init__(name, *limits, 1.0)

    def to_natural(self, x: Array) -> Array:
        return np.select(
            [x <= self.working_bounds[0], x >= self.working_bounds[1]],
            list(self.limits[0]),
            self.forward(x),
        )

    def to_working(self, values: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.clip(self.inverse(values), *self.working_bounds)

    def jacobian(self, x: Array) -> Array:
        return np.diag(self.forward(x + 1e-6) - self.forward(x - 1e-6)) / 2e-6


def _fix_at_zero(mask: Array) -> Box:
    return dict.fromkeys(np.flatnonzero(mask).tolist(), (0.0, 0.0))
