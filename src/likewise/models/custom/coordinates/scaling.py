"""Working coordinates around a pilot maximum that are invariant to the units of the data."""

from dataclasses import replace

import numpy as np

from likewise.inference.estimation.curvature import InformationEigendecomposition
from likewise.likelihoods.base import Likelihood
from likewise.models.custom.coordinates.parameter_transform import ParameterTransform
from likewise.models.custom.likelihood import LikelihoodSurface
from likewise.numerics.arrays import Array, zero_non_finite
from likewise.numerics.optimize import maximize, vectorize_objective

_POWERS_OF_TEN = 10.0 ** np.arange(-15, 16)


def evaluate_loglik(likelihood: Likelihood, x: Array) -> float:
    """Return the log-likelihood at `x`, or -inf if it is not finite."""
    value = likelihood.compute_value(x)
    return value if np.isfinite(value) else -np.inf


def is_nonsmooth_at(surface: LikelihoodSurface, x: Array) -> bool:
    """Return whether a nonzero gradient at `x` changes over a tiny step, against the Hessian."""
    _, gradient, curvature = surface.evaluate(x)
    box = surface.transform.parameters
    is_interior = (box.lower < x) & (x < box.upper)
    gradient = np.where(is_interior, gradient, 0)
    if not 1e-2 < (size := np.linalg.norm(gradient)) < np.inf:
        return False
    step = 1e-4 * gradient / size
    shifted = surface.evaluate(x + step)
    gradient_error = np.linalg.norm(
        (shifted.gradient - gradient + np.asarray(curvature) @ step)[is_interior]
    )
    return bool(
        shifted.value == -np.inf
        or (shifted.gradient @ gradient < size**2 and gradient_error > size / 2)
    )


def build_scaled_transform(
    surface: LikelihoodSurface, x: Array, fixed_mask: Array
) -> tuple[ParameterTransform, Array]:
    """Return a transform whose unit is a few standard errors, and a starting point in it.

    A limit is a closed bound if the likelihood exists there, whatever the declared constraint:
    `positive` is commonly used for a variance that may be zero.
    """
    transform, likelihood = surface.transform, surface.make_pilot_likelihood()
    local = _LocalLikelihood(surface, transform.to_theta(x))
    lower, upper = transform.limits.T
    is_bounded = np.isfinite(lower) | np.isfinite(upper)
    caps, units = np.zeros((2, len(x)))
    for i in np.flatnonzero(transform.open_mask & np.isinf(upper)).tolist():
        is_flat = (
            local.compute_relative_loglik(i, lower[i] + 10 * (local.theta[i] - lower[i])) > -1e-3
        )
        if (value_at_bound := local.compute_relative_loglik(i, lower[i])) == -np.inf or (
            is_flat and value_at_bound < -10
        ):
            caps[i], units[i] = local.find_plateau(i)
    if not surface.structure.parts:
        is_frozen = fixed_mask | (caps > 0)
        box = np.where(is_frozen, x, -np.inf), np.where(is_frozen, x, np.inf)
        x = maximize(
            vectorize_objective(likelihood.evaluate), x[None], *box, max_step=3, max_iterations=40
        ).x[0]
        theta = np.where(caps > 0, local.theta, transform.to_theta(x))
        local = _LocalLikelihood(surface, theta)
    derivatives = np.diag(transform.compute_derivatives(x)[0])
    information = zero_non_finite(likelihood.compute_information(x))
    unit_in_se = np.sqrt(np.clip(len(surface.structure.term_units), 1, 100))
    typical = np.maximum(np.abs(local.theta), np.abs(np.diag(transform.basis)))
    scale = np.minimum(
        unit_in_se * np.abs(derivatives) / np.sqrt(np.abs(np.diag(information))), typical
    )
    scale = np.where(caps > 0, units, np.where(scale > 0, scale, typical))
    open_mask = transform.open_mask.copy()
    for i in np.flatnonzero(is_bounded & (caps == 0)).tolist():
        open_mask[i], scale[i] = local.choose_bound_scale(i, scale[i], fixed_mask[i])
    basis = np.diag(scale)
    for segment, _ in transform.segments:
        if segment.stop - segment.start > 1:
            ratio = scale[segment] / derivatives[segment]
            scaled = information[segment, segment] * np.outer(ratio, ratio)
            basis[segment, segment] = local.whiten_basis(
                segment, basis[segment, segment], scaled, unit_in_se
            )
    scaled_transform = ParameterTransform(
        transform.sites, np.where(is_bounded, 0, local.theta), basis, open_mask, caps
    )
    start = scaled_transform.to_working(local.theta)

    # The fit distinguishes separation from a ridge by its path, so reset the flat directions.
    if not surface.structure.parts:
        information = (
            replace(surface, transform=scaled_transform)
            .make_pilot_likelihood()
            .compute_information(start)
        )
    else:
        jacobian = scaled_transform.compute_derivatives(start)[0] / derivatives[:, None]
        information = jacobian.T @ information @ jacobian
    is_interior = (
        ~fixed_mask
        & (caps == 0)
        & (scaled_transform.parameters.lower < start)
        & (start < scaled_transform.parameters.upper)
    )
    flat = InformationEigendecomposition.from_information(
        information, np.eye(len(x))[:, is_interior], likelihood.has_exact_curvature
    ).flat_directions
    reset_start = start + flat @ flat.T @ (
        scaled_transform.to_working(transform.to_theta(surface.start)) - start
    )
    reset_start = reset_start.clip(
        scaled_transform.parameters.lower, scaled_transform.parameters.upper
    )
    if (
        flat.size
        and evaluate_loglik(local.likelihood, scaled_transform.to_theta(reset_start))
        > evaluate_loglik(likelihood, surface.start) - 10
    ):
        return scaled_transform, reset_start
    return scaled_transform, start


class _LocalLikelihood:
    """The log-likelihood near a maximum, on the natural scale."""

    def __init__(self, surface: LikelihoodSurface, theta: Array) -> None:
        self.theta, self.limits = theta, surface.transform.limits
        self.likelihood = surface.with_transform(
            ParameterTransform.identity(surface.transform.sites), self.theta
        ).make_pilot_likelihood()
        self.max_loglik = evaluate_loglik(self.likelihood, self.theta)

    def compute_relative_loglik(self, i: int, value: float) -> float:
        """Return the log-likelihood minus its maximum at `theta[i] = value`; -inf if far lower."""
        theta = np.where(np.arange(len(self.theta)) == i, value, self.theta)
        decrease = self.max_loglik - evaluate_loglik(self.likelihood, theta)
        return -decrease if decrease < 200 * (1 + abs(self.max_loglik)) else -np.inf

    def find_plateau(self, i: int) -> tuple[float, float]:
        """Return the value at which the likelihood is flat in `theta[i]`, and a unit; or zeros."""
        bound = self.limits[i, 0]
        unit = self.theta[i] - bound
        for _ in range(20):
            if self.compute_relative_loglik(i, bound + unit / 10) < -0.5:
                break
            unit /= 10
        cap, previous, change = unit, self.compute_relative_loglik(i, bound + unit), np.inf
        while change > 1e-4 and cap < 1e10 * unit:
            current = self.compute_relative_loglik(i, bound + 10 * cap)
            if not abs(current - previous) < (np.inf if cap < 50 * unit else change / 2):
                break
            cap, previous, change = 10 * cap, current, abs(current - previous)
        if change > 5e-3 or cap < 50 * unit:
            return 0.0, 0.0
        if previous > -1e-3 and self.theta[i] > bound + 100 * unit:
            self.theta[i] = bound + cap
        return cap, unit

    def choose_bound_scale(self, i: int, scale: float, is_fixed: bool) -> tuple[bool, float]:
        """Return whether `theta[i]` needs an open scale, and its unit.

        Moves `theta[i]` to a bound at which the likelihood is as high.
        """
        lower, upper = self.limits[i]
        bounds = [(bound, side) for bound, side in ((lower, 1), (upper, -1)) if np.isfinite(bound)]
        bound_values = [self.compute_relative_loglik(i, bound) for bound, _ in bounds]
        distance = min(self.theta[i] - lower, upper - self.theta[i])
        if max(bound_values) == -np.inf:
            return True, distance
        if max(bound_values) < -0.01 or (is_fixed and distance > 0):
            return False, distance if is_fixed else min(scale, upper - lower)
        bound, side = bounds[int(np.argmax(bound_values))]
        steps = _POWERS_OF_TEN[
            (distance < _POWERS_OF_TEN)
            & (upper - lower > _POWERS_OF_TEN)
            & (distance > 0 or _POWERS_OF_TEN > 1e-9)
        ]
        significant_steps = (
            step for step in steps if self.compute_relative_loglik(i, bound + side * step) < -0.5
        )
        unit = next(significant_steps, min(upper - lower, max(distance, 1.0)))
        if max(bound_values) > -1e-9 and not is_fixed:
            self.theta[i] = bound
        return False, unit

    def whiten_basis(
        self, segment: slice, basis: Array, information: Array, unit_in_se: float
    ) -> Array:
        """Stretch the directions that are narrow only because columns are nearly collinear.

        A direction along which the log-likelihood is not quadratic is left alone, so that a ridge
        still looks flat.
        """
        eigenvalues, eigenvectors = np.linalg.eigh(information)
        stretch = np.ones(len(eigenvalues))
        for k in np.flatnonzero(
            (eigenvalues < 1e-4 * eigenvalues.max()) & (eigenvalues > 1e-15 * eigenvalues.max())
        ):
            step = np.zeros(len(self.theta))
            step[segment] = basis @ eigenvectors[:, k] / np.sqrt(eigenvalues[k])
            decrease = 2 * self.max_loglik - sum(
                evaluate_loglik(self.likelihood, self.theta + s * step) for s in (1, -1)
            )
            if 0.5 < decrease < 2:
                stretch[k] = unit_in_se / np.sqrt(eigenvalues[k])
        return basis @ (eigenvectors * stretch) @ eigenvectors.T if (stretch != 1).any() else basis
