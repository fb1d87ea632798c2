"""The tangent exponential model, and the p* density of the estimate."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from likewise.errors import ModelError, NotApplicableError, check_choice
from likewise.inference.estimation.maximum import maximize_from_starts
from likewise.inference.higher_order.adjustment import compute_positive_log_determinant
from likewise.inference.higher_order.canonical import TiltedLikelihood
from likewise.inference.higher_order.conditional import LocationScaleModel, find_free_parameters
from likewise.inference.higher_order.rstar import RStarExpansion
from likewise.numerics.arrays import Array
from likewise.numerics.reference_distributions import LOG_2PI
from likewise.report.summary import Reportable, Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


Params = Mapping[str, float] | None


class TangentModel(Reportable):
    """The family exp{l(theta) + phi(theta) s} h(s), in which the data are at s = 0.

    phi is scaled so that it is zero at the estimate, with the observed information as its slope.
    The score variable s is then, to first order, the change in the estimates. Parameters that
    `params` does not name are at their estimates.
    """

    def __init__(self, expansion: RStarExpansion) -> None:
        self.fit, self.form, self.notes = expansion.fit, expansion.canonical.form, expansion.notes
        self._canonical, self._seed = expansion.canonical, expansion.seed
        self._free_indices, self._basis = find_free_parameters(self.fit)
        self.names = [self.fit.model.parameters.names[i] for i in self._free_indices]
        origin, jacobian = (np.nan_to_num(part[0]) for part in expansion.phi)
        basis, information = self._basis, expansion.full.information[0]
        self._origin = origin
        self._scaling = np.linalg.solve(
            (basis.T @ jacobian @ basis).T, basis.T @ information @ basis
        )

    def phi(self, params: Params = None) -> pd.Series:
        """Return the canonical parameter at `params`."""
        return pd.Series(self._evaluate_phi(self._read_point(params))[0], self.names, name="phi")

    def density(self, s: Any, params: Params = None) -> Any:
        """Return the density of the score variable `s`, at one value or at each row."""
        x, fit = self._read_point(params), self.fit
        rows, shape = self._read_rows(s)
        logs = np.full(len(rows), -np.inf)
        for k, row in enumerate(rows):
            tilted = self._tilt_likelihood(row)
            with np.errstate(all="ignore"):
                optimum = maximize_from_starts(
                    tilted,
                    fit.maximum.restriction,
                    fit.x[None],
                    fit.maximum.spectrum.regularized_information,
                )
                if optimum.converged:
                    log_jacobian = np.linalg.slogdet(self._evaluate_phi(optimum.x)[1]).logabsdet
                    logs[k] = self._compute_log_pstar(tilted, optimum.x, x)
                    logs[k] += log_jacobian - compute_positive_log_determinant(
                        self._compute_information(tilted, optimum.x)
                    )
        return np.nan_to_num(np.exp(logs + self._compute_log_normalizer(x))).reshape(shape)[()]

    def pstar(self, estimates: Any, params: Params = None) -> Any:
        """Return the p* density of `estimates`, given the ancillary statistics of these data."""
        x, parameters = self._read_point(params), self.fit.model.parameters
        rows, shape = self._read_rows(estimates)
        if self._location_scale_model is not None:
            logs = self._location_scale_model.compute_log_density(
                rows, parameters.to_natural(x)[self._free_indices]
            )
            return np.exp(logs).reshape(shape)[()]
        limits, logs = parameters.limits[self._free_indices], np.full(len(rows), -np.inf)
        for k in np.flatnonzero(((rows > limits[:, 0]) & (rows < limits[:, 1])).all(axis=1)):
            estimate_point = self._read_point(dict(zip(self.names, rows[k], strict=True)))
            log_jacobian = np.linalg.slogdet(
                parameters.jacobian(estimate_point)[self._free_indices] @ self._basis
            ).logabsdet
            logs[k] = (
                self._compute_log_pstar(self._tilt_to_estimate(estimate_point), estimate_point, x)
                - log_jacobian
            )
        return np.nan_to_num(np.exp(logs + self._compute_log_normalizer(x))).reshape(shape)[()]

    def plot(self, params: Params = None, truth: Callable[[Array], Array] | None = None) -> Figure:
        """Plot the density against the estimate plus s, with the true density `truth`.

        For a location model `truth` defaults to the exact density.
        """
        from likewise.report.plots import small_samples

        if len(self.names) > 1:
            raise NotApplicableError(
                f"plot() requires one free parameter; got {len(self.names)}. Use fixed=."
            )
        (name,) = self.names
        estimate, se = self.fit.params[name], self.fit.se[name]
        true_value = (params or {}).get(name, estimate)
        grid = np.linspace(
            min(true_value, estimate) - 6 * se, max(true_value, estimate) + 6 * se, 121
        )
        curves = {}
        if truth is not None:
            curves["True density"] = truth(grid)
        elif self._location_scale_model is not None and not self._location_scale_model.scale.any():
            curves["Exact density"] = self.pstar(grid, params)
        curves["Tangent exponential model"] = self.density(grid - estimate, params)
        frame = pd.DataFrame(curves, pd.Index(grid, name=f"Estimate of {name}, to first order"))
        return small_samples.plot_densities(frame, estimate, f"{name} = {true_value:g}")

    def summary(self) -> Summary:
        facts = {"Parameters": ", ".join(self.names), "Form": self.form}
        facts["p*"] = (
            "approximate"
            if self._location_scale_model is None
            else "exact, in a location-scale model"
        )
        return Summary(f"Tangent exponential model of {self.fit.model.description}", facts)

    @cached_property
    def _location_scale_model(self) -> LocationScaleModel | None:
        try:
            return LocationScaleModel(self.fit, self._canonical, self._seed)
        except NotApplicableError:
            return None

    def _read_point(self, params: Params) -> Array:
        values = self.fit.model.flatten_values({} if params is None else params)
        for name, value in values.items():
            if not np.isclose(self.fit.fixed.get(name, np.nan), value, 1e-12, 0):
                check_choice("parameter", name, self.names)
        return self.fit.model.parameters.parse_values(values, self.fit.x)

    def _read_rows(self, values: Any) -> tuple[Array, tuple[int, ...]]:
        size = len(self.names)
        try:
            if hasattr(values, "keys") and size > 1:
                values = np.stack(np.broadcast_arrays(*(values[n] for n in self.names)), axis=-1)
            array = np.asarray(values, float)
            shape = array.shape if size == 1 else array.shape[:-1]
            return array.reshape(np.prod(shape, dtype=int), size), shape
        except KeyError, TypeError, ValueError:
            raise ModelError(f"Give a number for each of {', '.join(self.names)}.") from None

    def _evaluate_phi(self, x: Array) -> tuple[Array, Array]:
        """Return phi at `x`, and its Jacobian along `_basis`."""
        with np.errstate(all="ignore"):
            value, jacobian = (
                np.nan_to_num(part[0]) for part in self._canonical.compute_phi(x[None])
            )
        mixing = (self._basis @ self._scaling).T
        return mixing @ (value - self._origin), mixing @ jacobian @ self._basis

    def _tilt_likelihood(self, s: Array) -> TiltedLikelihood:
        return TiltedLikelihood(
            self.fit.likelihood, self._canonical, self._basis @ self._scaling @ s
        )

    def _tilt_to_estimate(self, x: Array) -> TiltedLikelihood:
        """Return the tilted log-likelihood whose maximum is at `x`."""
        score = np.nan_to_num(self.fit.likelihood.evaluate(x).gradient) @ self._basis
        return self._tilt_likelihood(-np.linalg.lstsq(self._evaluate_phi(x)[1].T, score, 0)[0])

    def _compute_information(self, tilted: TiltedLikelihood, x: Array) -> Array:
        return self._basis.T @ np.nan_to_num(tilted.compute_information(x)) @ self._basis

    def _compute_log_pstar(self, tilted: TiltedLikelihood, estimate: Array, x: Array) -> float:
        """Return the unnormalised log p*, in the coordinates of `_basis`."""
        with np.errstate(all="ignore"):
            size = np.linalg.slogdet(self._compute_information(tilted, estimate))
            loglik_difference = tilted.compute_value(x) - tilted.compute_value(estimate)
        return (
            loglik_difference + size.logabsdet / 2
            if size.sign > 0 and loglik_difference < 1e-6
            else -np.inf
        )

    def _compute_log_normalizer(self, x: Array) -> float:
        """Return the log normalising constant of p*.

        It is exact in a location-scale model, numerical for one parameter, and otherwise Laplace's.
        """
        if (location_scale_model := self._location_scale_model) is not None:
            return (
                -location_scale_model.log_volume
                - np.linalg.slogdet(location_scale_model.information).logabsdet / 2
            )
        if len(self.names) > 1:
            return -len(self.names) / 2 * LOG_2PI
        se, restriction = self.fit.se[self.names[0]], self.fit.maximum.restriction
        u = np.linspace(-4, 4, 161)
        points = x + np.outer(se * np.sinh(u), self._basis)
        is_feasible = ((points >= restriction.lower) & (points <= restriction.upper)).all(axis=1)
        logs = [
            self._compute_log_pstar(self._tilt_to_estimate(point), point, x)
            for point in points[is_feasible]
        ]
        return -np.log(np.exp(logs) @ np.cosh(u[is_feasible]) * se * (u[1] - u[0]))
