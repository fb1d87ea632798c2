"""The interface between a latent-variable model at fixed parameters and the integrators."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from likewise.errors import NotApplicableError
from likewise.numerics.arrays import Array


class Curvature(Protocol):
    """Factorised positive definite matrices, one for each block."""

    def solve(self, right: Array) -> Array:
        """Return the inverse times `right`, which has shape (count, dim)."""

    def log_determinant(self) -> Array: ...

    def apply_covariance_root(self, noise: Array) -> Array:
        """Map standard normals (n, count, dim) linearly to draws with the inverse as covariance."""

    def whiten(self, deviations: Array) -> Array:
        """Apply the inverse of `apply_covariance_root`."""


class IntegrandBatch(ABC):
    """`count` independent integrals, each over `dim` unconstrained real latents.

    Blocks may come from one model, or from many candidates or data sets run as one batch.
    """

    count: int
    dim: int
    #: Whether each block is known to have a single mode, so that none need be searched for.
    is_unimodal: bool = False
    is_differentiable: bool = True
    #: Whether the user wrote the latents, and so can act on advice to reparameterise them.
    is_user_parameterised: bool = False
    #: Mode search stops when the predicted increase in log density is below this.
    mode_tolerance: float = 1e-6

    @abstractmethod
    def log_density(self, w: Array) -> Array:
        """Return the joint log density (n, count) of the data and latents `w`, (n, count, dim).

        NaN values are returned unchanged, so that the integrators can count them.
        """

    @abstractmethod
    def take(self, index: Array) -> IntegrandBatch:
        """Return the blocks at `index`, which may contain duplicates."""

    def gradient(self, w: Array) -> tuple[Array, Array]:
        """Return the log density, and its gradient in the latents with the shape of `w`."""
        raise NotApplicableError("This needs the gradient of the log density.")

    def expand(self, w: Array) -> tuple[Array, Array, Array | Curvature | None]:
        """Return the value, gradient and negative Hessian at `w`, (count, dim).

        The Hessian may be an approximation or None.
        """
        value, gradient = self.gradient(w[None])
        return value[0], gradient[0], None

    def sample_starts(self, n: int, rng: np.random.Generator) -> Array:
        """Return points (n, count, dim) with the prior's scale. The first is its centre."""
        points = rng.standard_normal((n, self.count, self.dim))
        points[0] = 0
        return points

    def find_component_starts(self, w: Array) -> Array:
        """Return points (n, count, dim) that maximise the terms of a density that is a sum.

        Each term is maximised from `w`, (count, dim). n is 0 if no terms are known.
        """
        return np.empty((0, self.count, self.dim))


class ParameterDerivatives(NamedTuple):
    """Derivatives of the joint log density in the working parameters, at fixed latents."""

    #: (n, count, p).
    scores: Array
    #: The negative Hessian (p, p), as a weighted sum over points and blocks.
    information: Array | None = None


class DifferentiableIntegrand(IntegrandBatch):
    """Blocks whose density can be differentiated in the parameters."""

    @abstractmethod
    def compute_derivatives(self, w: Array, weights: Array | None = None) -> ParameterDerivatives:
        """Differentiate at `w`, (n, count, dim). `information` is needed only with `weights`."""

    @abstractmethod
    def take(self, index: Array) -> DifferentiableIntegrand: ...


class LatentSpace(Protocol):
    """All latents of a model on their declared scale, with none marginalised.

    Truncated ratios need this to evaluate one candidate's density at another's draws.
    """

    #: Equal for two candidates if their latents have the same names, shapes and kinds.
    key: Hashable
    #: The possible values of each discrete scalar.
    levels: Sequence[Array]

    def get_continuous_latents(self, n: int, parts: Sequence[Array]) -> Array:
        """Return the continuous latents (n, size) for points (n, count, dim) of each part."""

    def log_density(self, continuous: Array, discrete: Array) -> Array:
        """Return the full joint log density (n,): no Jacobian, and -inf outside the support."""


@dataclass(frozen=True)
class JointIntegrand:
    """A likelihood: `exp(constant)` times the integral of every block of every part."""

    parts: Sequence[IntegrandBatch]
    constant: float = 0.0
    #: None if the coordinates of the parts do not depend on the parameters.
    make_latent_space: Callable[[], LatentSpace] | None = None
