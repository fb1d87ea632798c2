"""Affine coordinates that track a posterior as the parameters change.

Draws are stored as standardised points z and transformed to `mean + root @ z`. Their efficiency is
then nearly independent of the parameters, and the error of the score tends to zero as the posterior
approaches a normal distribution.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from likewise.likelihoods.marginal.integrands import IntegrandBatch
from likewise.likelihoods.marginal.modes import find_modes
from likewise.likelihoods.marginal.sampling.density_adapters import compute_covariance_root
from likewise.numerics.arrays import Array, zero_non_finite
from likewise.numerics.differences import make_inward_steps
from likewise.numerics.parallel import make_rng

_DIFFERENCE_STEP = 1e-5
_MAX_PROBE_AXES = 24
_MAX_MEAN_SHIFT = 0.7


class AffineFrame(NamedTuple):
    """The affine map from standardised points to each block's posterior."""

    mode: Array
    mean: Array  # (count, dim)
    root: Array  # (count, dim, dim)

    @classmethod
    def from_blocks(cls, blocks: IntegrandBatch, start: Array) -> AffineFrame:
        """Return the Laplace frame, shifted toward the mean by the average nearby gradient."""
        modes = find_modes(blocks, start, 1e-8, 50)
        root = compute_covariance_root(modes.curvature, blocks.count, blocks.dim)
        frame = cls(modes.location, modes.location, root)
        gradient = blocks.gradient(frame.transform(_make_probe_points(blocks.dim)[:, None]))[
            1
        ].mean(0)
        shift = zero_non_finite(np.einsum("bij,bi->bj", root, gradient))
        return frame._replace(
            mean=frame.transform(_MAX_MEAN_SHIFT * np.tanh(shift[None] / _MAX_MEAN_SHIFT))[0]
        )

    @classmethod
    def make_identity(cls, count: int, dim: int) -> AffineFrame:
        mode, mean = np.zeros((2, count, dim))
        return cls(mode, mean, np.broadcast_to(np.eye(dim), (count, dim, dim)))

    @property
    def log_jacobian(self) -> Array:
        return np.linalg.slogdet(self.root)[1]

    def transform(self, z: Array) -> Array:
        """Map standardised points `z`, (n, count, dim), to latents."""
        if self.mean.shape[1] == 1:
            return self.mean + self.root[:, 0] * z
        return self.mean + (z.swapaxes(0, 1) @ self.root.mT).swapaxes(0, 1)

    def standardise(self, w: Array) -> Array:
        return np.linalg.solve(self.root, (w - self.mean).transpose(1, 2, 0)).transpose(2, 0, 1)


class FrameJacobian(NamedTuple):
    """The derivatives of a frame in each parameter."""

    mean: Array  # (count, p, dim)
    root: Array  # (count, p, dim, dim)

    @classmethod
    def from_differences(
        cls,
        make_blocks: Callable[[Array], IntegrandBatch],
        x: Array,
        upper: Array,
        frame: AffineFrame,
    ) -> FrameJacobian:
        steps = make_inward_steps(x, _DIFFERENCE_STEP, upper)
        count, dim = frame.mean.shape
        jacobian = cls(np.empty((count, len(x), dim)), np.empty((count, len(x), dim, dim)))
        for j, shift in enumerate(np.diag(steps)):
            shifted = AffineFrame.from_blocks(make_blocks(x + shift), frame.mode)
            jacobian.mean[:, j] = (shifted.mean - frame.mean) / steps[j]
            jacobian.root[:, j] = (shifted.root - frame.root) / steps[j]
        return jacobian

    def extrapolate_frame(self, frame: AffineFrame, shift: Array) -> AffineFrame:
        root = frame.root + np.einsum("bpij,p->bij", self.root, shift)
        return AffineFrame(frame.mode, frame.mean + shift @ self.mean, root)

    def apply_vjp(self, mean_cotangent: Array, root_cotangent: Array) -> Array:
        """Return a function's gradient (count, p) from its gradients in the mean and the root."""
        count, size = self.mean.shape[:2]
        root_term = self.root.reshape(count, size, -1) @ root_cotangent.reshape(count, -1, 1)
        return (self.mean @ mean_cotangent[..., None] + root_term)[..., 0]


@cache
def _make_probe_points(dim: int) -> Array:
    """Return antithetic points with approximately the second moments of a standard normal."""
    axes = np.linalg.qr(make_rng(0).standard_normal((dim, min(dim, _MAX_PROBE_AXES))))[0].T
    return np.sqrt(dim) * np.concatenate([axes, -axes])
