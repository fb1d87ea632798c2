"""Counts that are N(f, f + psi): the log-likelihood, and the canonical parameter for r*."""

from collections.abc import Callable

import numpy as np

from likewise.inference.higher_order.canonical import (
    TANGENT_EXPONENTIAL_FORM,
    CanonicalParameter,
    Phi,
)
from likewise.likelihoods.base import Likelihood
from likewise.models.applications.microscopy.censoring import compute_censored_terms
from likewise.models.applications.microscopy.pixels import (
    PSI,
    TREND_NAMES,
    WIDTH,
    Pixels,
    TileIntensity,
)
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, Objective
from likewise.numerics.parameters import Bounded, Parameters, Positive

SPOT_PARAMETERS = ("x", "y", "brightness")


def evaluate_pixels(
    frame: Pixels, counts: Array, theta: Array, expected: bool = False
) -> Evaluation:
    """Evaluate the log-likelihood of each row of `counts` at the same row of `theta`.

    The curvature is the expected information if `expected`, and otherwise the observed.
    """
    value, gradient = np.zeros(len(theta)), np.zeros(theta.shape)
    information = np.zeros((*theta.shape, theta.shape[1]))
    saturated = counts >= frame.censoring_level
    for pixels, spots in frame.iterate_tiles(theta):
        tile = TileIntensity(frame, pixels, theta, spots)
        residual, precision = counts[:, pixels] - tile.mean, 1 / tile.variance
        weighted = residual * precision
        logs = -(np.log(2 * np.pi * tile.variance) + residual * weighted) / 2
        by_psi = (weighted**2 - precision) / 2
        by_f = weighted + by_psi
        if expected:
            psi_psi = precision**2 / 2
            f_psi, f_f = psi_psi.copy(), precision + psi_psi
        else:
            psi_psi = precision * (weighted**2 - precision / 2)
            f_psi = psi_psi + precision * weighted
            f_f = f_psi + precision * (1 + weighted)
        if saturated[:, pixels].any():
            mask = np.broadcast_to(saturated[:, pixels], logs.shape)
            terms = compute_censored_terms(
                frame.censoring_level, tile.mean[mask], tile.variance[mask], expected
            )
            for array, term in zip((logs, by_f, by_psi, f_f, f_psi, psi_psi), terms, strict=True):
                array[mask] = term
        value += logs.sum(axis=1)
        jacobian, columns = tile.jacobian, tile.columns
        score, cross = ((jacobian @ weights[..., None])[..., 0] for weights in (by_f, f_psi))
        block = (jacobian * f_f[:, None]) @ jacobian.mT
        if not expected:
            block -= tile.compute_weighted_hessian(by_f)
        score[:, PSI], cross[:, PSI] = by_psi.sum(axis=1), psi_psi.sum(axis=1)
        block[:, PSI] = block[:, :, PSI] = cross
        gradient[:, columns] += score
        information[:, columns[:, None], columns] += block
    return Evaluation(np.where(np.isnan(value), -np.inf, value), gradient, information)


class SpotParameters(Parameters):
    """`theta` divided by its scales. A model with no spots has no width.

    Brightness is on the log scale, which excludes zero, where standard asymptotics fail.
    """

    def __init__(self, frame: Pixels, count: int) -> None:
        names = ["background", "psi", "width", *TREND_NAMES[: len(frame.trend_basis)]]
        names += [f"{name}[{spot}]" for spot in range(count) for name in SPOT_PARAMETERS]
        #: The index of each parameter in `theta`.
        self.theta_indices = np.delete(np.arange(len(names)), [] if count else WIDTH)
        names, self.scales = (
            [names[k] for k in self.theta_indices],
            frame.compute_scales(count)[self.theta_indices],
        )
        self.is_log_scale = np.char.startswith(names, "brightness")
        limits = np.array(frame.compute_bounds(count))[:, self.theta_indices]
        columns = zip(self.is_log_scale, names, *limits, self.scales, strict=True)
        super().__init__(
            [
                Positive(name, scale) if log else Bounded(name, lower, upper, scale)
                for log, name, lower, upper, scale in columns
            ]
        )

    def to_theta(self, x: Array) -> Array:
        points = np.array(x, ndmin=2)
        points[:, self.is_log_scale] = np.exp(points[:, self.is_log_scale])
        points *= self.scales
        return points if self.is_log_scale.any() else np.insert(points, WIDTH, 1.0, axis=1)

    def from_theta(self, theta: Array) -> Array:
        x = theta[self.theta_indices] / self.scales
        x[self.is_log_scale] = np.log(np.maximum(x[self.is_log_scale], 1e-3))
        return x

    def transform_derivatives(
        self, vector: Array, matrix: Array, left: Array, right: Array
    ) -> tuple[Array, Array]:
        """Map derivatives in `theta` to the working scale: rows at `left`, columns at `right`."""
        indices = self.theta_indices if not self.is_log_scale.any() else slice(None)
        rows, columns = (
            np.where(self.is_log_scale, at[:, indices], self.scales) for at in (left, right)
        )
        return vector[:, indices] * rows, matrix[:, indices][..., indices] * rows[
            ..., None
        ] * columns[:, None]


def make_replicate_objective(
    frame: Pixels, coordinates: SpotParameters, responses: Array
) -> Objective:
    """Return the batched log-likelihood of the images `responses`, which share one pixel grid."""
    log_indices = np.flatnonzero(coordinates.is_log_scale)

    def objective(points: Array, rows: Array) -> Evaluation:
        with np.errstate(all="ignore"):
            theta = coordinates.to_theta(points)
            value, gradient, curvature = evaluate_pixels(frame, responses[rows], theta)
            gradient, curvature = coordinates.transform_derivatives(
                gradient, np.asarray(curvature), theta, theta
            )
            curvature[:, log_indices, log_indices] -= gradient[:, log_indices]
        return Evaluation(value, gradient, curvature)

    return objective


class SpotLikelihood(Likelihood):
    """The likelihood of one frame with a fixed number of spots."""

    parameters: SpotParameters

    def __init__(
        self, frame: Pixels, coordinates: SpotParameters, start: Callable[[], Array]
    ) -> None:
        """`start` gives a `theta`, and is called only if one is needed."""
        self.parameters, self._start = coordinates, start
        self._objective = make_replicate_objective(frame, coordinates, frame.counts[None])

    def get_starts(self) -> Array:
        return self.parameters.from_theta(self._start())[None]

    def evaluate(self, x: Array) -> Evaluation:
        return Evaluation(*(np.asarray(a)[0] for a in self._objective(x[None], np.zeros(1, int))))


class SpotCanonical(CanonicalParameter):
    """The canonical parameter from the pivots (count - f) / sqrt(f + psi).

    Saturated counts have a zero sample-space direction.
    """

    form = TANGENT_EXPONENTIAL_FORM

    def __init__(self, frame: Pixels, coordinates: SpotParameters, x: Array, counts: Array) -> None:
        self.frame, self.coordinates, self.counts = frame, coordinates, counts
        self.estimates = coordinates.to_theta(x)

    def compute_phi(self, points: Array) -> Phi:
        theta = self.coordinates.to_theta(points)
        value, jacobian = np.zeros(theta.shape), np.zeros((*theta.shape, theta.shape[1]))
        for pixels, spots in self.frame.iterate_tiles(np.vstack([theta, self.estimates])):
            fitted, tile = (
                TileIntensity(self.frame, pixels, at, spots) for at in (self.estimates, theta)
            )
            fitted_weighted, weighted = (
                (self.counts[:, pixels] - f.mean) / f.variance for f in (fitted, tile)
            )
            directions = fitted.jacobian * (1 + fitted_weighted / 2)[:, None]
            d_weighted = tile.jacobian * ((1 + weighted) / tile.variance)[:, None]
            directions[:, PSI], d_weighted[:, PSI] = fitted_weighted / 2, weighted / tile.variance
            directions *= self.counts[:, None, pixels] < self.frame.censoring_level
            value[:, tile.columns] -= (directions @ weighted[..., None])[..., 0]
            jacobian[:, tile.columns[:, None], tile.columns] += directions @ d_weighted.mT
        return Phi(*self.coordinates.transform_derivatives(value, jacobian, self.estimates, theta))
