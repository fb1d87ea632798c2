"""The ratio, Wald and score statistics for a hypothesis, corrected by the calibration."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from likewise.inference.estimation.maximum import Maximum
from likewise.inference.estimation.sandwich import Calibration, compute_sandwich
from likewise.inference.quantities import (
    Constraints,
    compute_constraint_jacobian,
    compute_constraint_residuals,
)
from likewise.numerics.arrays import Array, zero_non_finite
from likewise.numerics.differences import approximate_jacobian


class Variances(NamedTuple):
    """The covariance of the tested quantities: from H^-1 (naive), and from the sandwich."""

    naive: Array
    robust: Array

    @property
    def eigenvalues(self) -> Array:
        """The weights of the chi-squares whose sum the ratio statistic follows."""
        scale = np.sqrt(np.abs(np.outer(np.diag(self.naive), np.diag(self.naive))))
        ratio = _solve_or_nan(self.naive / scale, self.robust / scale)
        if not np.isfinite(ratio).all():
            return np.full(len(ratio), np.nan)
        return np.sort(np.linalg.eigvals(ratio).real)[::-1]


@dataclass(frozen=True)
class HypothesisStatistics:
    """The test statistics of a fit under `constraints`.

    `precomputed_null` is the constrained maximum, if it is already known.
    """

    full: Maximum
    calibration: Calibration
    #: J at the estimate, if it is not H.
    meat: Array | None
    constraints: Constraints
    precomputed_null: Maximum | None = None

    @cached_property
    def null(self) -> Maximum:
        return self.precomputed_null or self.full.maximize_under(self.constraints)

    @property
    def is_corrected(self) -> bool:
        return self.meat is not None

    @cached_property
    def constraint_residuals(self) -> Array:
        """The estimates minus their null values."""
        return compute_constraint_residuals(self.constraints, self.full.point.x)

    @property
    def ratio(self) -> float:
        """Twice the decrease in log-likelihood. It is negative only at a local maximum."""
        return 2 * (self.full.point.value - self.null.point.value)

    @property
    def root(self) -> float:
        """The signed root of `ratio`, before any correction."""
        return float(np.sign(self.constraint_residuals[0]) * np.sqrt(max(self.ratio, 0.0)))

    @cached_property
    def estimate_variances(self) -> Variances:
        jacobian_matrix = self._compute_jacobian(self.full.point.x)
        bread, meat = self.full.spectrum.inverse, self.meat
        return Variances(
            jacobian_matrix @ bread @ jacobian_matrix.T,
            jacobian_matrix @ compute_sandwich(bread, meat) @ jacobian_matrix.T,
        )

    @cached_property
    def null_variances(self) -> Variances:
        return self._compute_null_step(self.null.curvature)[1]

    @cached_property
    def eigenvalues(self) -> Array:
        """The chi-square weights at `calibrated_at`, or at the other fit if undefined there."""
        if not self.is_corrected or np.isinf(self.ratio):
            return np.ones(len(self.constraints))
        variance_getters = [lambda: self.null_variances, lambda: self.estimate_variances]
        with np.errstate(all="ignore"):
            for get_variances in (
                variance_getters
                if self.calibration.calibration_point == "null"
                else variance_getters[::-1]
            ):
                variances = get_variances()
                if (np.diag(variances.naive) > 0).all() and variances.eigenvalues[0] > 0:
                    is_midway = self.calibration.calibration_point == "midway"
                    return (
                        self._compute_midpoint_eigenvalues(variances)
                        if is_midway
                        else variances.eigenvalues
                    )
        return np.full(len(self.constraints), np.nan)

    @property
    def wald(self) -> float:
        if self.full.spectrum.is_unidentified(self._compute_jacobian(self.full.point.x)).any():
            return np.nan
        return compute_quadratic_form(self.constraint_residuals, self.estimate_variances.robust)

    @cached_property
    def score_step(self) -> tuple[Array, Variances]:
        """The change in each quantity in a Newton step from the null fit, and its covariance.

        Away from a maximum the observed information depends on the parameterisation, so it is
        computed on the scale of the quantities.
        """
        point, curvature, bounds = self.null.point, self.null.curvature, self.full.restriction
        if self.null.sensitivity is None and not all(
            target.is_linear for target, _ in self.constraints
        ):
            gradient = zero_non_finite(point.gradient)
            multipliers = np.linalg.lstsq(self._compute_jacobian(point.x).T, gradient)[0]
            constraint_hessian = approximate_jacobian(
                lambda x: multipliers @ self._compute_jacobian(x),
                point.x,
                1e-4,
                bounds.lower,
                bounds.upper,
            )
            curvature = curvature + (constraint_hessian + constraint_hessian.T) / 2
        return self._compute_null_step(curvature)

    @property
    def score(self) -> float:
        """Rao's statistic, with the information at the null; NaN unless that is positive."""
        if (
            np.isinf(self.ratio)
            or not compute_quadratic_form(self.constraint_residuals, self.score_step[1].naive) >= 0
        ):
            return np.nan
        return compute_quadratic_form(self.score_step[0], self.score_step[1].robust)

    @cached_property
    def _null_meat(self) -> Array | None:
        return (
            self.calibration.compute_variability(self.null.point.x) if self.is_corrected else None
        )

    def _compute_midpoint_eigenvalues(self, at_estimate: Variances) -> Array:
        """Return the eigenvalues halfway to the null, at most one standard error away.

        They are clipped to within a factor of 2 of those at the estimate.
        """
        estimate_eigenvalues, x = at_estimate.eigenvalues, self.full.point.x
        fraction = 1 / max(2.0, np.sqrt(max(self.ratio, 0.0) / estimate_eigenvalues.sum()))
        x = x + fraction * (self.null.point.x - x)
        tangent = self.full.restriction.compute_tangent_basis(
            x, self.full.restriction.find_active_bounds(x)
        )
        reduced = tangent.T @ self.full.likelihood.compute_information(x) @ tangent
        bread = tangent @ _solve_or_nan(reduced, tangent.T)
        jacobian_matrix, meat = self._compute_jacobian(x), self.calibration.compute_variability(x)
        variances = Variances(
            jacobian_matrix @ bread @ jacobian_matrix.T,
            jacobian_matrix @ compute_sandwich(bread, meat) @ jacobian_matrix.T,
        )
        return (
            np.clip(variances.eigenvalues, estimate_eigenvalues / 2, 2 * estimate_eigenvalues)
            if variances.eigenvalues[-1] > 0
            else estimate_eigenvalues
        )

    def _compute_null_step(self, curvature: Array) -> tuple[Array, Variances]:
        x, jacobian_matrix = self.null.point.x, self._compute_jacobian(self.null.point.x)
        tangent = self.full.restriction.compute_tangent_basis(
            x, self.null.restriction.find_active_bounds(x)
        )
        reduced = tangent.T @ zero_non_finite(curvature) @ tangent
        bread = tangent @ np.linalg.pinv(reduced, 1e-13, hermitian=True) @ tangent.T
        step = jacobian_matrix @ bread @ zero_non_finite(self.null.point.gradient)
        robust = jacobian_matrix @ compute_sandwich(bread, self._null_meat) @ jacobian_matrix.T
        return step, Variances(jacobian_matrix @ bread @ jacobian_matrix.T, robust)

    def _compute_jacobian(self, x: Array) -> Array:
        with np.errstate(all="ignore"):
            jacobian_matrix = compute_constraint_jacobian(self.constraints, x)
        return zero_non_finite(jacobian_matrix)


def compute_quadratic_form(vector: Array, variance: Array) -> float:
    """Return v' V^-1 v, or NaN unless V is positive definite."""
    with np.errstate(all="ignore"):
        scale = np.sqrt(np.diag(variance))
        correlation = variance / np.outer(scale, scale)
    if not np.isfinite(correlation).all() or np.linalg.eigvalsh(correlation)[0] < 1e-13:
        return np.nan
    return float(vector / scale @ _solve_or_nan(correlation, vector / scale))


def _solve_or_nan(matrix: Array, rhs: Array) -> Array:
    try:
        return np.linalg.solve(matrix, rhs)
    except np.linalg.LinAlgError:
        return np.full_like(rhs, np.nan)
