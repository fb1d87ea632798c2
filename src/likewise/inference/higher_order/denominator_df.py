"""Wald tests of fixed effects in Gaussian models, with estimated denominator degrees of freedom."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pandas as pd

from likewise.errors import NotApplicableError, TooLargeError
from likewise.inference.fitted import FitState
from likewise.inference.hypotheses.intervals import FAILED_INTERVAL, Interval
from likewise.inference.hypotheses.statistics import compute_quadratic_form
from likewise.inference.hypotheses.test_result import Test, compute_root_pvalue
from likewise.inference.quantities import Constraints, Quantity, resolve_constraints
from likewise.inference.sample_structure import WorkingModel
from likewise.numerics.arrays import Array
from likewise.numerics.differences import approximate_jacobian
from likewise.numerics.reference_distributions import (
    compute_chi_square_tail,
    compute_critical_value,
)


class FTest(ABC):
    """A Wald test of coefficients. `variance_indices` are the other working coordinates."""

    name: str
    #: Of the coefficients, in the coordinates that `select_columns` keeps.
    covariance: Array

    def __init__(self, fit: FitState, variance_indices: Array) -> None:
        self.fit, self.variance_indices, self.notes = fit, variance_indices, list[str]()

    @abstractmethod
    def compute_denominator_df(self, contrasts: Array) -> tuple[float, float]:
        """Return the denominator df, and the factor that scales the F statistic."""

    def select_columns(self, gradient: Array) -> Array:
        return np.delete(gradient, self.variance_indices, axis=-1)

    def compute_contrast(self, target: Quantity) -> Array | None:
        gradient = target.gradient(self.fit.x)
        return (
            None
            if gradient[self.variance_indices].any() or not gradient.any()
            else self.select_columns(gradient)
        )

    def test(self, constraints: Constraints, alternative: str, given: Any) -> Test:
        """Test `constraints` with `given` assumed true (type II), without refitting variances."""
        all_constraints = constraints + (
            resolve_constraints(self.fit.model, given, self.fit.x) if given else []
        )
        rows = [self.compute_contrast(target) for target, _ in all_constraints]
        for (target, _), row in zip(all_constraints, rows, strict=True):
            if row is None:
                raise NotApplicableError(
                    f"{self.name}'s test is of fixed effects, and {target.name!r} is not one. "
                    'Use method="lr" or method="rstar".'
                )
        contrasts, count = np.array(rows), len(constraints)
        differences = np.array(
            [target.value(self.fit.x) - value for target, value in all_constraints]
        )
        joint = contrasts @ self.covariance @ contrasts.T
        regression = np.linalg.lstsq(joint[count:, count:], joint[count:, :count])[0].T
        contrasts, differences = (
            part[:count] - regression @ part[count:] for part in (contrasts, differences)
        )
        wald = compute_quadratic_form(differences, contrasts @ self.covariance @ contrasts.T)
        if np.isnan(wald):
            raise NotApplicableError("The conditions of this hypothesis are not independent.")
        df, scale = self.compute_denominator_df(contrasts)
        root = float(np.sign(differences[0]) * np.sqrt(scale * wald)) if count == 1 else None
        pvalue = compute_chi_square_tail(scale * wald, count, df)
        pvalue = pvalue if root is None else compute_root_pvalue(root, alternative, df)
        reference, details = f"F({count}, {df:.4g})", {"residual_df": df, "scale": scale}
        statistic = scale * wald / count
        return Test(
            self.name, statistic, count, pvalue, reference, root, 0.0, details, [*self.notes]
        )

    def compute_intervals(self, targets: list[Quantity], level: float) -> pd.DataFrame:
        rows, notes = [], list(self.notes)
        for target in targets:
            contrast = self.compute_contrast(target)
            if contrast is None:
                rows.append((*FAILED_INTERVAL, np.nan, np.nan))
                continue
            df = self.compute_denominator_df(contrast[None])[0]
            se = np.sqrt(contrast @ self.covariance @ contrast)
            centre, half_width = target.value(self.fit.x), compute_critical_value(level, df) * se
            rows.append((centre - half_width, centre + half_width, "found", "found", se, df))
        frame = pd.DataFrame(rows, [t.name for t in targets], [*Interval._fields, "se", "df"])
        if frame["df"].isna().any():
            notes.append(f"{self.name}'s intervals are for fixed effects. Profile the others.")
        frame.attrs["notes"] = notes
        return frame


class _GaussianFTest(FTest):
    """An F test for a Gaussian response."""

    def __init__(self, fit: FitState) -> None:
        gaussian_model = fit.model.build_gaussian_model()
        if gaussian_model is None or fit.get_statistics([]).is_corrected:
            raise NotApplicableError(
                f"{self.name}'s test is for Gaussian models fitted by ML or REML, without "
                'sandwich errors. Use method="rstar" or method="bootstrap".'
            )
        super().__init__(fit, gaussian_model.get_variance_indices(len(fit.x)))
        self.gaussian_model = gaussian_model
        if not has_free_coefficients(fit):
            raise NotApplicableError(f"{self.name}'s test needs every fixed effect to be free.")


class LeastSquares(_GaussianFTest):
    """With independent rows, both approximations are the exact t and F tests."""

    name = "Least squares"

    def __init__(self, fit: FitState) -> None:
        super().__init__(fit)
        self.df = np.inf if fit.fixed else fit.nobs - (fit.df - 1)
        self.covariance = fit.working_covariance[
            self.gaussian_model.columns, self.gaussian_model.columns
        ]
        self.covariance = self.covariance * (1 + (fit.df - 1) / self.df)

    def compute_denominator_df(self, contrasts: Array) -> tuple[float, float]:
        return self.df, 1.0


class SatterthwaiteDf:
    """Giesbrecht and Burns (1985); for several effects, Fai and Cornelius (1996)."""

    def __init__(self, fit: FitState, working_model: WorkingModel) -> None:
        variance_indices, parameters = working_model.variance_indices, fit.model.parameters

        def compute_covariance(values: Array) -> Array:
            x = fit.x.copy()
            x[variance_indices] = values
            return np.linalg.inv(working_model.compute_information(x))

        maximum = fit.maximum
        bounds = parameters.lower[variance_indices], parameters.upper[variance_indices]
        self.covariance = compute_covariance(fit.x[variance_indices])
        self.covariance_derivatives = approximate_jacobian(
            compute_covariance, fit.x[variance_indices], 1e-4, *bounds
        )
        tangent = maximum.restriction.compute_tangent_basis(
            fit.x, maximum.restriction.find_active_bounds(fit.x)
        )
        reduced = tangent.T @ np.nan_to_num(maximum.information) @ tangent
        inverse = tangent @ np.linalg.pinv(reduced, 1e-12, hermitian=True) @ tangent.T
        self.variance_parameter_covariance = inverse[np.ix_(variance_indices, variance_indices)]

    def compute_each(self, contrasts: Array) -> Array:
        """Return the df of each row of `contrasts`, or NaN for a row of zeros."""
        variances = np.sum(contrasts @ self.covariance * contrasts, axis=1)
        gradients = np.zeros((len(contrasts), len(self.variance_parameter_covariance)))
        for index in range(len(self.variance_parameter_covariance)):
            gradients[:, index] = np.sum(
                contrasts @ self.covariance_derivatives[..., index] * contrasts, axis=1
            )
        with np.errstate(divide="ignore", invalid="ignore"):
            return (
                2
                * variances**2
                / np.sum(gradients @ self.variance_parameter_covariance * gradients, axis=1)
            )

    def compute(self, contrasts: Array) -> float:
        """Return the denominator df for a joint test of the rows of `contrasts`."""
        axes = np.linalg.eigh(contrasts @ self.covariance @ contrasts.T).eigenvectors
        row_df = self.compute_each(axes.T @ contrasts)
        with np.errstate(divide="ignore", invalid="ignore"):
            if len(row_df) == 1 or np.allclose(row_df, row_df[0]):
                return float(row_df.mean())
            return 2.0 if row_df.min() <= 2 else float(2 + 1 / np.mean(1 / (row_df - 2)))


class Satterthwaite(_GaussianFTest):
    """The F test with Satterthwaite's df, for the fit as it is."""

    name = "Satterthwaite"

    def __init__(self, fit: FitState) -> None:
        super().__init__(fit)
        self.degrees_of_freedom = SatterthwaiteDf(fit, build_normal_working_model(fit))
        self.covariance = self.degrees_of_freedom.covariance

    def compute_denominator_df(self, contrasts: Array) -> tuple[float, float]:
        return self.degrees_of_freedom.compute(contrasts), 1.0


class _KenwardRoger(_GaussianFTest):
    """Kenward and Roger (1997), for a covariance that is linear in its parameters."""

    name = "Kenward-Roger"

    def __init__(self, fit: FitState) -> None:
        super().__init__(fit)
        gaussian_model, parameters = self.gaussian_model, fit.model.parameters
        if not gaussian_model.designs:
            raise TooLargeError(
                "This model has too many crossed or correlated effects for Kenward and Roger's "
                'dense matrices. Use method="satterthwaite".'
            )
        if fit.estimates.kind != "restricted":
            self.fit = fit = fit.reml_fit
            self.notes.append("Kenward and Roger's method uses a refit by REML.")
        # Only the span of the derivatives matters, and on a boundary they lose part of it.
        restriction = fit.maximum.restriction
        interior_point = fit.x + 0.1 * restriction.find_active_bounds(fit.x) * np.where(
            fit.x < parameters.upper, 1, -1
        )
        free = restriction.compute_tangent_basis(interior_point)[self.variance_indices]
        derivatives = [
            np.tensordot(free.T[free.any(axis=0)], s, 1)
            for s in gaussian_model.compute_covariance_derivatives(interior_point, parameters)
        ]
        parts = gaussian_model.whiten_blocks(fit.x, derivatives)
        self.unadjusted_covariance = unadjusted = np.linalg.inv(
            sum(p.compute_cross_product(p.design, p.design) for p in parts)
        )
        first = np.sum(
            [p.compute_cross_product(p.design, p.derivative_design_products) for p in parts], axis=0
        )
        second = np.sum(
            [
                p.compute_cross_product(
                    p.derivative_design_products[:, None], p.derivative_design_products
                )
                for p in parts
            ],
            axis=0,
        )
        residual_products = second - first[:, None] @ unadjusted @ first
        information = sum(p.compute_traces(p.covariance_derivatives) for p in parts)
        information = (
            information - np.einsum("ijab,ba->ij", second + residual_products, unadjusted)
        ) / 2
        scale = np.outer(*[np.sqrt(np.maximum(np.diag(information), 1e-300))] * 2)
        self.variance_parameter_covariance = (
            np.linalg.pinv(information / scale, 1e-10, hermitian=True) / scale
        )
        self.covariance_derivatives = unadjusted @ first @ unadjusted
        self.covariance = (
            unadjusted
            + 2
            * unadjusted
            @ np.tensordot(self.variance_parameter_covariance, residual_products)
            @ unadjusted
        )

    def compute_denominator_df(self, contrasts: Array) -> tuple[float, float]:
        count = len(contrasts)
        variance = contrasts @ self.unadjusted_covariance @ contrasts.T
        changes = np.linalg.solve(variance, contrasts @ self.covariance_derivatives @ contrasts.T)
        traces = np.einsum("kii->k", changes)
        a1 = traces @ self.variance_parameter_covariance @ traces
        a2 = np.einsum("kl,kij,lji", self.variance_parameter_covariance, changes, changes)
        if np.isclose(a1, count * a2, rtol=1e-9):
            # The general formula gives this too, but as 0 / 0 at 2 or 4 degrees of freedom.
            return float(2 * count / a2) if a2 > 0 else np.inf, 1.0
        b = (a1 + 6 * a2) / (2 * count)
        g = ((count + 1) * a1 - (count + 4) * a2) / ((count + 2) * a2)
        c1, c2, c3 = np.array([g, count - g, count + 2 - g]) / (3 * count + 2 * (1 - g))
        rho = ((1 - a2 / count) / (1 - c2 * b)) ** 2 * (1 + c1 * b) / (1 - c3 * b)
        df = 4 + (count + 2) / (rho - 1)
        scale = df * (1 - a2 / count) / (df - 2)
        if not (df > 0 and scale > 0):
            raise NotApplicableError(
                "There are too few groups for Kenward and Roger's approximation to this test. "
                'Use method="bootstrap".'
            )
        return float(df), float(scale)


def _build_f_test(test_class: type[_GaussianFTest], fit: FitState) -> _GaussianFTest:
    gaussian_model = fit.model.build_gaussian_model()
    return (
        LeastSquares(fit)
        if gaussian_model and gaussian_model.has_independent_rows
        else test_class(fit)
    )


def has_free_coefficients(fit: FitState) -> bool:
    """Return whether a fit to a Gaussian response holds none of its coefficients fixed."""
    gaussian_model = fit.model.build_gaussian_model()
    assert gaussian_model is not None
    tangent = fit.maximum.restriction.compute_tangent_basis(fit.x)
    return bool(np.allclose(np.sum(tangent[gaussian_model.columns] ** 2, axis=1), 1))


def build_normal_working_model(fit: FitState) -> WorkingModel:
    """Return the working model of a Gaussian response, which is the model itself."""
    gaussian_model, size = fit.model.build_gaussian_model(), len(fit.x)
    assert gaussian_model is not None
    projection, likelihood = np.eye(size)[:, gaussian_model.columns], fit.likelihood

    def compute_information(x: Array) -> Array:
        # The gradient is linear in the coefficients, so unit differences are exact.
        gradients = [likelihood.evaluate(x + step).gradient for step in projection.T]
        return (likelihood.evaluate(x).gradient - np.reshape(gradients, (-1, size))) @ projection

    return WorkingModel(
        projection,
        gaussian_model.get_variance_indices(size),
        gaussian_model.precision or compute_information,
    )


def supports_satterthwaite(fit: FitState) -> bool:
    """Return whether Satterthwaite's df apply to `fit` and are inexpensive to compute."""
    only_aliased = fit.model.aliased and fit.se.count() == len(fit.model.parameters.names)
    is_regular = fit.status in ("ok", "boundary", "approximate") or bool(only_aliased)
    is_unconstrained = is_regular and fit.clusters is False and not fit.fixed
    is_full_likelihood = is_unconstrained and fit.estimates.kind in ("full", "restricted")
    return (
        is_full_likelihood
        and not fit.likelihood.is_expensive
        and fit.model.build_gaussian_model() is not None
    )


def compute_satterthwaite_df(fit: FitState, gradient: Array) -> Array:
    """Return the df of each row of `gradient`, using its fixed-effect coordinates."""
    method = _build_f_test(Satterthwaite, fit)
    rows = np.nan_to_num(gradient[:, method.gaussian_model.columns])
    return np.array(
        [method.compute_denominator_df(row[None])[0] if row.any() else np.inf for row in rows]
    )


def run_satterthwaite_test(
    fit: FitState, constraints: Constraints, alternative: str, *, given: Any = None
) -> Test:
    """Run the F test with Satterthwaite's degrees of freedom."""
    return _build_f_test(Satterthwaite, fit).test(constraints, alternative, given)


def compute_satterthwaite_intervals(
    fit: FitState, targets: list[Quantity], level: float
) -> pd.DataFrame:
    """Return t intervals with Satterthwaite's degrees of freedom."""
    return _build_f_test(Satterthwaite, fit).compute_intervals(targets, level)


def run_kenward_roger_test(
    fit: FitState, constraints: Constraints, alternative: str, *, given: Any = None
) -> Test:
    """Run the F test with Kenward and Roger's covariance, scale and degrees of freedom."""
    return _build_f_test(_KenwardRoger, fit).test(constraints, alternative, given)


def compute_kenward_roger_intervals(
    fit: FitState, targets: list[Quantity], level: float
) -> pd.DataFrame:
    """Return t intervals with Kenward and Roger's standard errors and degrees of freedom."""
    return _build_f_test(_KenwardRoger, fit).compute_intervals(targets, level)
