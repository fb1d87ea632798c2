"""The parameters of the warped-curve model, and its warps and splines."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit

from likewise.models.applications.curves.curve_batch import CurveBatch
from likewise.models.applications.curves.kernels import FIRST_ANCHOR, SPLINE_MARGIN
from likewise.numerics.arrays import Array

#: The width of the softplus that keeps anchors in order, as a fraction of their spacing.
_SOFTPLUS_WIDTH = 0.1


@dataclass(frozen=True)
class CurveModel:
    """One template per class, in standardised units. The field names are keys of saved files."""

    #: Spline coefficients (templates, coordinates, size) over warped time.
    mean: Array
    log_scale: Array
    #: (templates, coordinates, 6): the variances of the noise, the smooth process and the rough
    #: process, the ranges of those two, and the factor on their variances at a curve's start.
    process: Array
    correlation: Array
    #: Degrees of freedom of the innovations.
    dof: float
    #: Lower Cholesky factor of the covariance of log amplitude, log scale and anchor displacements.
    root: Array

    @property
    def segment_count(self) -> int:
        return len(self.root) - FIRST_ANCHOR - 1

    @property
    def warp_sd(self) -> float:
        """The mean standard deviation of anchor displacements, as a fraction of the duration."""
        return float(np.linalg.norm(self.root[FIRST_ANCHOR:], axis=1).mean())

    def take(self, templates: Array) -> CurveModel:
        arrays = self.mean, self.log_scale, self.process, self.correlation
        mean, log_scale, process, correlation = (array[templates] for array in arrays)
        return CurveModel(mean, log_scale, process, correlation, self.dof, self.root)

    def compute_effects(self, latents: Array) -> Array:
        """Map standard normal `latents` to log amplitude, log scale and warped anchor times."""
        effects = latents @ self.root.T
        for anchor in range(1, self.segment_count + 1):
            set_anchor_time(effects, anchor)
        return effects

    def compute_effects_jacobian(self, latents: Array, effects: Array) -> Array:
        """Return the Jacobian (n, dim, dim) of `effects` with respect to `latents`."""
        jacobian = np.tile(self.root, (len(latents), 1, 1))
        displaced = latents @ self.root.T
        for anchor in range(1, self.segment_count + 1):
            k = FIRST_ANCHOR + anchor
            gap = anchor / self.segment_count + displaced[:, k] - effects[:, k - 1]
            softplus_slope = expit(gap * self.segment_count / _SOFTPLUS_WIDTH)[:, None]
            jacobian[:, k] = (
                softplus_slope * self.root[k] + (1 - softplus_slope) * jacobian[:, k - 1]
            )
        return jacobian

    def locate_segments(self, curves: CurveBatch) -> tuple[Array, Array]:
        """Return each point's segment index and its fractional position in that segment."""
        position = curves.relative_times * self.segment_count
        segment = np.minimum(position.astype(int), self.segment_count - 1)
        return segment, position - segment

    def warp_times(self, curves: CurveBatch, effects: Array) -> Array:
        """Return the warped time of every point, given the `effects` of each curve."""
        segment, fraction = self.locate_segments(curves)
        left, right = (effects[curves.curve_index, FIRST_ANCHOR + segment + k] for k in (0, 1))
        return left + fraction * (right - left)


def set_anchor_time(effects: Array, anchor: int) -> None:
    """Convert an anchor's displacement to its time in place, keeping the times increasing."""
    segments, k = effects.shape[-1] - FIRST_ANCHOR - 1, FIRST_ANCHOR + anchor
    softplus_width = _SOFTPLUS_WIDTH / segments
    gap = (anchor / segments + effects[..., k] - effects[..., k - 1]) / softplus_width
    softplus = np.maximum(gap, 0) + np.log1p(np.exp(-np.abs(gap)))
    effects[..., k] = effects[..., k - 1] + softplus_width * softplus


def build_spline_basis(
    times: Array, size: int, templates: Array | int = 0, count: int = 1
) -> csr_array:
    """Return uniform cubic B-splines at `times`, in the columns of each point's template."""
    position = np.clip(
        (times + SPLINE_MARGIN) / (1 + 2 * SPLINE_MARGIN) * (size - 3), 0, size - 3 - 1e-9
    )
    knot = position.astype(int)
    x = position - knot
    y = 1 - x
    weights = np.stack([y * y * y, 4 - 3 * x * x * (1 + y), 4 - 3 * y * y * (1 + x), x * x * x], 1)
    columns = (templates * size + knot)[:, None] + np.arange(4)
    layout = weights.ravel() / 6, columns.ravel(), 4 * np.arange(len(times) + 1)
    return csr_array(layout, shape=(len(times), count * size))


def evaluate_splines(coefficients: Array, times: Array, templates: Array | int) -> Array:
    """Return the values (points, coordinates) of the splines of each point's template."""
    count, coordinates, size = coefficients.shape
    stacked = coefficients.transpose(0, 2, 1).reshape(-1, coordinates)
    return build_spline_basis(times, size, templates, count) @ stacked
