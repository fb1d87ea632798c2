"""The algebra of r* and related statistics, vectorised over a batch of fits.

Every determinant is taken on the tangent space of a hypothesis, so the quantity of interest need
not be a coordinate and nothing depends on the parameterisation.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import exprel, ndtr

from likewise.inference.estimation.maximum import Maximum
from likewise.inference.estimation.restriction import Restriction
from likewise.inference.higher_order.canonical import Phi
from likewise.numerics.arrays import Array, zero_non_finite
from likewise.numerics.differences import approximate_jacobian


class ConstrainedMaxima(NamedTuple):
    """Maxima under one restriction, along the leading axis."""

    x: Array
    value: Array
    gradient: Array
    #: Of the Lagrangian, which is the information under nonlinear constraints.
    information: Array
    #: Orthonormal columns that span the feasible directions: (n, p, k), or (1, p, k) if shared.
    tangent: Array
    #: Along `tangent`. NaN marks a point that is not an ordinary maximum inside the space.
    log_determinant: Array

    @classmethod
    def from_maximum(cls, maximum: Maximum) -> ConstrainedMaxima:
        x, value, gradient = (np.array([part]) for part in maximum.point[:3])
        return cls.from_points(maximum.restriction, x, value, gradient, maximum.information[None])

    @classmethod
    def from_points(
        cls, restriction: Restriction, x: Array, value: Array, gradient: Array, information: Array
    ) -> ConstrainedMaxima:
        """Take one more Newton step, since r* divides the optimiser's error by r squared."""
        free = restriction.lower < restriction.upper
        gradient = np.where(free, gradient, zero_non_finite(gradient))
        information = np.where(np.outer(free, free), information, zero_non_finite(information))
        if restriction.nonlinear_constraints:
            pairs = zip(x, gradient, strict=True)
            information = information + np.array(
                [_compute_constraint_hessian(restriction, *pair) for pair in pairs]
            )
        tangent = compute_tangent_bases(restriction, x)
        reduced = tangent.mT @ information @ tangent
        log_determinant = compute_positive_log_determinant(reduced)
        log_determinant[restriction.find_active_bounds(x).any(axis=1)] = np.nan
        step = (tangent @ solve_or_nan(reduced, tangent.mT @ gradient[..., None]))[..., 0]
        step[np.isnan(log_determinant)] = 0
        x = np.clip(x + step, restriction.lower, restriction.upper)
        return cls(
            x, value + (gradient * step).sum(1) / 2, gradient, information, tangent, log_determinant
        )


def compute_tangent_bases(restriction: Restriction, x: Array) -> Array:
    """Return the tangent basis at each row of `x`, or NaN where the constraints lose rank."""
    bases = [
        restriction.compute_tangent_basis(point)
        for point in (x if restriction.nonlinear_constraints else x[:1])
    ]
    rank = min(tangent.shape[1] for tangent in bases)
    return np.array([t if t.shape[1] == rank else t[:, :rank] * np.nan for t in bases])


def _compute_constraint_hessian(restriction: Restriction, x: Array, gradient: Array) -> Array:
    """Return the sum of the constraints' Hessians, weighted by their Lagrange multipliers."""
    free, nonlinear = restriction.lower < restriction.upper, restriction.nonlinear_constraints
    gradients = np.nan_to_num(
        [target.gradient(x) for target, _ in nonlinear + restriction.linear_constraints]
    )
    multipliers = np.linalg.lstsq((gradients * free).T, np.nan_to_num(gradient) * free)[0]
    hessian = approximate_jacobian(
        lambda point: multipliers[: len(nonlinear)] @ [t.gradient(point) for t, _ in nonlinear],
        x,
        2e-4,
        np.where(free, restriction.lower, -np.inf),
        np.where(free, restriction.upper, np.inf),
    )
    return np.where(np.outer(free, free), hessian + hessian.T, 0) / 2


class RStarTerms:
    """The terms of r* that compare the constrained and full fits in the canonical parameter."""

    def __init__(
        self, full: ConstrainedMaxima, null: ConstrainedMaxima, at_full: Phi, at_null: Phi
    ) -> None:
        self.full, self.null = full, null
        basis = full.tangent
        used = np.asarray(basis.any(axis=(0, 2)))

        def project(columns: Array) -> Array:
            return basis.mT @ np.where(used[:, None], columns, 0)

        self.ratio = np.maximum(2 * (full.value - null.value), 0)
        self.phi_difference = project((at_full.value - at_null.value)[..., None])
        self.null_jacobian = project(np.where(used, at_null.jacobian, 0))
        self.full_jacobian = project(np.where(used, at_full.jacobian, 0)) @ basis

    def compute_q(self, gradient: Array) -> Array:
        """Return q, signed by the `gradient` of the quantity at the constrained fit."""
        basis, nuisance_basis = self.full.tangent, self.null.tangent
        sign, log_numerator = np.linalg.slogdet(
            _prepend_column(self.phi_difference, self.null_jacobian @ nuisance_basis)
        )
        other, log_denominator = np.linalg.slogdet(self.full_jacobian)
        sign = (
            sign
            * other
            * np.linalg.slogdet(
                basis.mT @ _prepend_column(gradient[..., None], nuisance_basis)
            ).sign
        )
        log_information_ratio = (self.full.log_determinant - self.null.log_determinant) / 2
        return sign * np.exp(log_numerator - log_denominator + log_information_ratio)

    def compute_nuisance_adjustment(self, nuisance_basis: Array) -> Array:
        """Return the term that the modified profile subtracts (Barndorff-Nielsen 1983).

        `nuisance_basis` spans the directions at the estimate that leave the quantity unchanged.
        """
        projected_information = nuisance_basis.mT @ self.full.information
        mixed = (
            projected_information
            @ self.full.tangent
            @ solve_or_nan(self.full_jacobian, self.null_jacobian @ self.null.tangent)
        )
        log_information_ratio = (
            compute_positive_log_determinant(projected_information @ nuisance_basis)
            + self.null.log_determinant
        )
        return np.linalg.slogdet(mixed).logabsdet - log_information_ratio / 2

    def compute_tilt(self, basis: Array) -> Array:
        """Return the coefficients of phi that make the tilted score vanish at the null."""
        score = basis.mT @ self.null.gradient[..., None]
        return -solve_or_nan((self.null_jacobian @ basis).mT, score)

    def compute_skovgaard_statistic(self, basis: Array, information: Array) -> Array:
        """Return Skovgaard's (2001) w*.

        `basis` spans the full model's feasible directions at the null. `information` is the
        observed information in that basis, for data whose estimate is the null fit.
        """
        nuisance_basis = basis.mT @ self.null.tangent
        df = nuisance_basis.shape[-2] - nuisance_basis.shape[-1]
        score = basis.mT @ self.null.gradient[..., None]
        squared = (score.mT @ solve_or_nan(information, score))[:, 0, 0]
        inner = -(self.compute_tilt(basis).mT @ self.phi_difference)[:, 0, 0]
        log_information_ratio = (
            compute_positive_log_determinant(information)
            - compute_positive_log_determinant(nuisance_basis.mT @ information @ nuisance_basis)
            + self.null.log_determinant
            - self.full.log_determinant
        )
        log_determinants = [
            np.linalg.slogdet(m).logabsdet for m in (self.full_jacobian, self.null_jacobian @ basis)
        ]
        log_gamma = (
            log_information_ratio / 2
            + log_determinants[0]
            - log_determinants[1]
            - np.log(inner / self.ratio)
        )
        log_gamma += df / 2 * np.log(squared / self.ratio)
        return self.ratio * (1 - log_gamma / self.ratio) ** 2


def compute_lugannani_rice_tail(r: Array, adjustment: Array) -> Array:
    """Return the upper tail area, computed from r* - r so that it is smooth at r = 0."""
    density = np.exp(-(r**2) / 2) / np.sqrt(2 * np.pi)
    return np.clip(ndtr(-r) - density * adjustment * exprel(-r * adjustment), 0, 1)


def compute_positive_log_determinant(matrices: Array) -> Array:
    """Return log-determinants, or NaN for a matrix that is not clearly positive definite."""
    diagonal = np.diagonal(matrices, axis1=-2, axis2=-1)
    correlation = matrices / np.sqrt(diagonal[..., None] * diagonal[..., None, :])
    values = np.linalg.eigvalsh(zero_non_finite(correlation))
    is_valid = (
        (values > 1e-12).all(-1)
        & (diagonal > 1e-9).all(-1)
        & np.isfinite(correlation).all((-2, -1))
    )
    return np.where(is_valid, np.log(values * diagonal).sum(-1), np.nan)


def solve_or_nan(matrices: Array, rhs: Array) -> Array:
    """Solve a batch of linear systems, with NaN for each singular matrix."""
    is_valid = np.isfinite(np.linalg.slogdet(matrices).logabsdet)[..., None, None]
    result = np.linalg.solve(np.where(is_valid, matrices, np.eye(matrices.shape[-1])), rhs)
    return np.where(is_valid, result, np.nan)


def _prepend_column(column: Array, others: Array) -> Array:
    count = max(len(column), len(others))
    return np.concatenate([np.broadcast_to(a, (count, *a.shape[1:])) for a in (column, others)], -1)
