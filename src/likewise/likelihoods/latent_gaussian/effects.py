"""Normal latents `u`, with precision Q, that add `A @ u` to the linear predictor of each row."""

from typing import Any, NamedTuple, Protocol

from likewise.numerics.arrays import Array


class Factorization(Protocol):
    """A factorisation of H = Q + A' W A, for a diagonal W."""

    @property
    def log_determinant(self) -> float: ...

    @property
    def error(self) -> float:
        """The standard error of `log_determinant`, if it is estimated."""

    def solve(self, rhs: Array) -> Array:
        """Return `inv(H) @ rhs`, for `rhs` of shape (size,) or (size, columns)."""

    def apply_covariance_root(self, noise: Array) -> Array:
        """Map standard normals to draws whose covariance is the inverse of H."""


class EffectDerivatives(NamedTuple):
    """Derivatives in the k covariance parameters, at fixed `u` and row scores `r`."""

    #: Of `A @ u`: (rows, k).
    predictor: Array
    #: Of `A.T @ r - Q @ u`: (size, k).
    latent_gradient: Array
    #: Of `-u @ Q @ u / 2`, split among the latents: (size, k).
    prior: Array


class Traces(NamedTuple):
    """The functions of inv(H) in the gradient of the log-determinant."""

    #: The diagonal of `A @ inv(H) @ A.T`: (rows,).
    leverages: Array
    #: The derivative of `(log det Q - log det H) / 2` in the covariance parameters, at fixed
    #: W, split among the latents: (size, k). Only totals over independent blocks matter.
    derivatives: Array


class Effects(Protocol):
    """A and Q at one value of the covariance parameters."""

    size: int
    #: The log-determinant of Q.
    log_determinant: float

    def apply_design(self, u: Array) -> Array:
        """Return `A @ u`, for `u` of shape (size,) or (size, columns)."""

    def apply_design_transpose(self, r: Array) -> Array:
        """Return `A.T @ r`, for `r` of shape (rows,) or (rows, columns)."""

    def apply_precision(self, u: Array) -> Array:
        """Return `Q @ u`, for `u` of shape (size,) or (size, columns)."""

    def apply_covariance(self, rhs: Array) -> Array:
        """Return `inv(Q) @ rhs`."""

    def factorize(self, weights: Array) -> Factorization | None:
        """Factorise H, or return None if negative `weights` make it indefinite."""

    def compute_derivatives(self, u: Array, r: Array) -> EffectDerivatives: ...

    def compute_traces(self, factor: Any, weights: Array) -> Traces:
        """Return the traces from a `factor` that these effects produced at `weights`."""
