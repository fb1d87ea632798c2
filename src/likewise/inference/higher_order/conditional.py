"""Fisher's (1934) exact inference in location and scale models, given the residuals.

Its tail areas are those of the likelihood, normalised against d(location) d(log scale).
"""

from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from scipy import special

from likewise.errors import NotApplicableError, TooLargeError
from likewise.inference.fitted import FitState
from likewise.inference.higher_order.canonical import (
    TANGENT_EXPONENTIAL_FORM,
    CanonicalParameter,
    compute_jackknife_se,
)
from likewise.inference.higher_order.forms import (
    Pivot,
    build_exact_canonical,
    get_observed_response,
    require_regular_fit,
    select_canonical,
)
from likewise.inference.hypotheses.profile_path import ProfilePath
from likewise.inference.hypotheses.test_result import Test
from likewise.inference.quantities import Constraints, Quantity, resolve_quantity
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng
from likewise.numerics.parameters import Scalar

_MAX_PARAMETERS = 20
_MAX_ROWS = 2000
#: The number of Sobol' sequences, the points in each, and the df of the Student t proposal.
_SCRAMBLE_COUNT, _DRAW_COUNT, _PROPOSAL_DF = 8, 256, 6
#: The grid extends until the log density has decreased by this much.
_LOG_DENSITY_RANGE = 32


def find_free_parameters(fit: FitState) -> tuple[Array, Array]:
    """Return the indices of the free parameters, and the Jacobian of `x` with respect to them."""
    parameters = fit.model.parameters
    if len(parameters.names) != parameters.size or not set(fit.fixed) <= set(parameters.names):
        raise NotApplicableError(
            "Conditional inference and tangent_model() require unconstrained parameters, and "
            f"fixed= may name only parameters; got fixed={fit.fixed}."
        )
    free = np.flatnonzero([name not in fit.fixed for name in parameters.names])
    with np.errstate(all="ignore"):
        jacobian_matrix = np.nan_to_num(parameters.jacobian(fit.x), posinf=1, neginf=-1)
    return free, np.linalg.inv(jacobian_matrix)[:, free]


class LocationScaleModel:
    """A fit whose free parameters are locations and at most one scale, in coordinates `g`.

    `g` holds the locations as they are and the log of the scale parameter.
    """

    def __init__(
        self, fit: FitState, canonical: CanonicalParameter | None, seed: int | None
    ) -> None:
        self.fit, self.seed, parameters = fit, seed, fit.model.parameters
        self.free_indices, jacobian_matrix = find_free_parameters(fit)
        limits = parameters.limits[self.free_indices]
        self.scale = np.asarray(np.isfinite(limits).any(axis=1))
        if canonical is None or canonical.form != TANGENT_EXPONENTIAL_FORM or self.scale.sum() > 1:
            _raise_not_location_scale()
        for index in self.free_indices[self.scale]:
            k = parameters.get_block_index(index)
            self.block, self.column = parameters.blocks[k], parameters.columns[k].start
            if not isinstance(self.block, Scalar) or parameters.limits[index, 0] != 0:
                _raise_not_location_scale()
        estimates = fit.estimates.values[self.free_indices]
        self.centre = self.to_group_coordinates(estimates)
        #: The derivative of `x` in `g` at the estimate.
        self.jacobian = jacobian_matrix * np.where(self.scale, estimates, 1)
        self.information = self.jacobian.T @ np.nan_to_num(fit.maximum.information) @ self.jacobian
        #: The scale of the data is this power of the scale parameter.
        self.power = self._verify_scale_power(canonical)

    def to_group_coordinates(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.where(self.scale, np.log(values), values)

    def to_working(self, g: Array) -> Array:
        x = self.fit.x + (g - self.centre)[..., ~self.scale] @ self.jacobian[:, ~self.scale].T
        if self.scale.any():
            x[..., self.column] = self.block.to_working(np.exp(g[..., self.scale]))[..., 0]
        return x

    def loglik(self, g: Array) -> Array:
        """Return the log-likelihood minus its maximum, for `g` with any leading axes."""
        with np.errstate(all="ignore"):
            x = self.to_working(g).reshape(-1, len(self.fit.x))
            values = self._objective(x, np.zeros(len(x), int)).value - self.fit.loglik
        return np.where(np.isfinite(values), values, -np.inf).reshape(g.shape[:-1])

    def compute_jacobian(self, g: Array) -> Array:
        jacobian_matrix = self.jacobian.copy()
        if self.scale.any():
            scale = np.exp(g[self.scale])
            jacobian_matrix[self.column, self.scale] = (
                scale / self.block.jacobian(self.block.to_working(scale))[0]
            )
        return jacobian_matrix

    @cached_property
    def log_volume(self) -> float:
        """The log of the integral of the relative likelihood."""
        return ConditionalMarginal(self, 0).log_volume

    def compute_log_density(self, estimates: Array, truth: Array) -> Array:
        """Return the log density of each row of `estimates` on the natural scale, under `truth`."""
        differences = self.to_group_coordinates(truth) - self.to_group_coordinates(estimates)
        log_scale = self.to_group_coordinates(estimates)[:, self.scale].sum(axis=1)
        log_shrinkage = self.power * (self.centre[self.scale].sum() - log_scale)
        g = self.centre + differences * np.where(self.scale, 1, np.exp(log_shrinkage)[:, None])
        jacobian = np.sum(~self.scale) * log_shrinkage - log_scale
        return np.nan_to_num(self.loglik(g) + jacobian, nan=-np.inf) - self.log_volume

    @cached_property
    def _objective(self) -> Any:
        fit = self.fit
        return fit.model.make_replicate_objective(
            get_observed_response(fit.model)[None], fit.method, fit.seed
        )

    def _verify_scale_power(self, canonical: CanonicalParameter) -> float:
        """Return the power of the scale parameter, or raise if the model is not equivariant."""
        root = np.linalg.cholesky(np.linalg.inv(self.information))
        points = self.centre + make_rng(0).standard_normal((4, len(root))) @ root.T / 2
        residuals, location_terms = np.zeros(points.shape), np.zeros(len(points))
        with np.errstate(all="ignore"):
            origin = canonical.compute_phi(self.fit.x[None]).value[0]
            for k, g in enumerate(points):
                x = self.to_working(g)
                score = np.nan_to_num(
                    self.fit.likelihood.evaluate(x).gradient
                ) @ self.compute_jacobian(g)
                residuals[k] = (
                    np.nan_to_num(canonical.compute_phi(x[None]).value[0] - origin) @ self.jacobian
                    + score
                )
                location_terms[k] = (g - self.centre)[~self.scale] @ score[~self.scale]
        power = (
            -location_terms
            @ residuals[:, self.scale].sum(axis=1)
            / max(location_terms @ location_terms, 1e-300)
        )
        if (
            not np.abs((residuals + power * np.outer(location_terms, self.scale)) @ root).max()
            < 1e-4
        ):
            _raise_not_location_scale()
        return float(power)


def _raise_not_location_scale() -> NoReturn:
    raise NotApplicableError(
        "method='conditional' needs continuous data whose free parameters are locations and "
        'at most one scale. Use method="rstar", which approximates it.'
    )


class ConditionalMarginal:
    """The likelihood of a location-scale model, integrated over all coordinates but one.

    That one runs over `centre + se * sinh(u)`, on which even Cauchy tails decay quickly.
    """

    def __init__(self, model: LocationScaleModel, index: int) -> None:
        from scipy.interpolate import CubicSpline, make_interp_spline

        fit, self.group, self.index = model.fit, model, index
        self.nuisance_indices = np.delete(np.arange(len(model.free_indices)), index)
        if len(model.free_indices) > _MAX_PARAMETERS or fit.nobs > _MAX_ROWS:
            raise TooLargeError(
                f"Exact conditional inference takes at most {_MAX_PARAMETERS} parameters and "
                f'{_MAX_ROWS} rows. Use method="rstar".'
            )
        self.se = np.sqrt(np.linalg.inv(model.information)[index, index])
        name = fit.model.parameters.names[model.free_indices[index]]
        self.path = ProfilePath(fit, resolve_quantity(fit.model, name, fit.x))
        self.offsets, self.log_weights = _make_integration_rule(
            len(self.nuisance_indices), model.seed
        )
        u, logs = self._tabulate_log_density()
        fine = np.linspace(u[0], u[-1], 16 * len(u))
        densities = np.exp(make_interp_spline(u, logs - logs[:, 0].max(), 5)(fine))
        self.spline, self.limits = CubicSpline(fine, densities), (u[0], u[-1])
        self.total = self.spline.integrate(*self.limits)
        self.log_volume = float(np.log(self.total[0] * self.se) + logs[:, 0].max())

    def compute_tail_areas(self, value: float) -> tuple[Array, Array]:
        """Return the areas below and above `value`: from all draws, then omitting each scramble."""
        with np.errstate(divide="ignore"):
            g = np.log(value) if self.group.scale[self.index] else value
        u = np.clip(np.arcsinh((g - self.group.centre[self.index]) / self.se), *self.limits)
        below, above = (
            self.spline.integrate(self.limits[0], u),
            self.spline.integrate(u, self.limits[1]),
        )
        return np.maximum(below, 0) / self.total, np.maximum(above, 0) / self.total

    def compute_quantile(self, probability: float) -> float:
        from scipy.optimize import brentq

        def compute_excess(u: float) -> float:
            return self.spline.integrate(self.limits[0], u)[0] / self.total[0] - probability

        return self._to_natural(brentq(compute_excess, *self.limits))

    def _to_natural(self, u: float) -> float:
        g = self.group.centre[self.index] + self.se * np.sinh(u)
        return float(np.exp(g) if self.group.scale[self.index] else g)

    def _tabulate_log_density(self) -> tuple[Array, Array]:
        """Return a grid and its log densities, halving the step until the integral converges."""
        step, log_densities = 0.125, {0.0: self._compute_log_density(0.0)}
        for side in (-step, step):
            u = 0.0
            while abs(u) < 1 or log_densities[u][0] > log_densities[0.0][0] - _LOG_DENSITY_RANGE:
                if abs(u) > 2 * _LOG_DENSITY_RANGE:
                    raise NotApplicableError("The likelihood has no finite integral.")
                log_density = self._compute_log_density(u + side)
                if (
                    not np.isfinite(log_density).all()
                    and log_densities[u][0] < log_densities[0.0][0] - _LOG_DENSITY_RANGE / 2
                ):
                    break
                u += side
                log_densities[u] = log_density
        while np.isfinite(list(log_densities.values())).all() and len(log_densities) < 20_000:
            grid = np.array(sorted(log_densities))
            logs = np.array([log_densities[u] for u in grid])
            densities = np.exp(logs[:, 0] - logs[:, 0].max())
            accuracy = 1e-7 if len(self.nuisance_indices) < 2 else 1e-3
            if abs(densities[::2].sum() - densities[1::2].sum()) < accuracy * densities.sum():
                return grid, np.maximum(logs, logs.max() - 10 * _LOG_DENSITY_RANGE)
            log_densities |= {u: self._compute_log_density(u) for u in (grid[1:] + grid[:-1]) / 2}
        raise NotApplicableError('The likelihood is too rough to integrate. Use method="rstar".')

    def _compute_log_density(self, u: float) -> Array:
        model, nuisance_indices = self.group, self.nuisance_indices
        g, log_size = model.centre.copy(), 0.0
        g[self.index] += self.se * np.sinh(u)
        points = np.tile(g, (*self.offsets.shape[:2], 1))
        if len(nuisance_indices):
            null = self.path.evaluate(self._to_natural(u)).null
            natural = model.fit.model.parameters.to_natural(null.point.x)[model.free_indices]
            g[nuisance_indices] = model.to_group_coordinates(natural)[nuisance_indices]
            jacobian_matrix = model.compute_jacobian(g)[:, nuisance_indices]
            try:
                factor = np.linalg.cholesky(
                    jacobian_matrix.T @ np.nan_to_num(null.information) @ jacobian_matrix
                )
            except np.linalg.LinAlgError:
                return np.full(1, np.nan).repeat(len(points) + (len(points) > 1))
            points[..., nuisance_indices] = g[nuisance_indices] + self.offsets @ np.linalg.inv(
                factor
            )
            log_size = -np.log(np.diag(factor)).sum()
        log_integrals = special.logsumexp(model.loglik(points) + self.log_weights, axis=1)
        if len(log_integrals) > 1:
            is_included = (
                np.arange(len(log_integrals)) != np.arange(-1, len(log_integrals))[:, None]
            )
            log_integrals = special.logsumexp(
                np.broadcast_to(log_integrals, is_included.shape),
                axis=1,
                b=is_included / is_included.sum(axis=1, keepdims=True),
            )
        return log_integrals + log_size + np.log(np.cosh(u))


def _make_integration_rule(size: int, seed: int | None) -> tuple[Array, Array]:
    """Return standardised points, shape (scrambles, draws, size), and their log weights."""
    if size == 0:
        return np.zeros((1, 1, 0)), np.zeros((1, 1))
    if size == 1:
        u = np.linspace(-9, 9, 601)[None]
        return np.sinh(u)[..., None], np.log(np.cosh(u) * (u[0, 1] - u[0, 0]))
    from scipy.stats import multivariate_t, qmc

    cube = np.array(
        [
            qmc.Sobol(size + 1, rng=make_rng(seed, k)).random(_DRAW_COUNT)
            for k in range(_SCRAMBLE_COUNT)
        ]
    )
    cube = np.clip(cube, 1e-12, 1 - 1e-12)
    radius = np.sqrt(_PROPOSAL_DF / special.chdtri(_PROPOSAL_DF, cube[..., :1]))
    points = special.ndtri(cube[..., 1:]) * radius
    return points, -multivariate_t(np.zeros(size), df=_PROPOSAL_DF).logpdf(points) - np.log(
        _DRAW_COUNT
    )


def _build_marginal(model: LocationScaleModel, target: Quantity) -> ConditionalMarginal:
    if target.index is None:
        raise NotApplicableError(
            f"method='conditional' requires a parameter; got {target.name!r}. Use method='rstar'."
        )
    return ConditionalMarginal(model, model.free_indices.tolist().index(target.index))


def _build_location_scale_model(
    fit: FitState, pivot: Pivot | None, seed: int | None
) -> LocationScaleModel:
    fit = require_regular_fit(fit)
    if pivot is None:
        return LocationScaleModel(fit, build_exact_canonical(fit.model, fit.x[None], None), seed)
    return LocationScaleModel(fit, select_canonical(fit, "auto", pivot, None, seed), seed)


def run_conditional_test(
    fit: FitState,
    constraints: Constraints,
    alternative: str,
    *,
    pivot: Pivot | None = None,
    seed: int | None = 0,
) -> Test:
    """Run the exact conditional test of one location or scale parameter."""
    if len(constraints) > 1:
        raise NotApplicableError(
            f"method='conditional' tests one parameter; got {len(constraints)}. Use method='rstar'."
        )
    ((target, value),) = constraints
    below, above = _build_marginal(
        _build_location_scale_model(fit, pivot, seed), target
    ).compute_tail_areas(value)
    pvalues = {"greater": below, "less": above}.get(alternative, 2 * np.minimum(below, above))
    root = float(np.sign(above[0] - below[0]) * -special.ndtri(min(below[0], above[0])))
    reference = "the exact distribution given the residuals"
    return Test(
        "Conditional", root**2, 1, float(pvalues[0]), reference, root, compute_jackknife_se(pvalues)
    )


def compute_conditional_intervals(
    fit: FitState,
    targets: list[Quantity],
    level: float,
    *,
    pivot: Pivot | None = None,
    seed: int | None = 0,
) -> pd.DataFrame:
    """Return exact conditional intervals with equal tails."""
    model = _build_location_scale_model(fit, pivot, seed)
    marginals = [_build_marginal(model, target) for target in targets]
    ends = [
        [marginal.compute_quantile((1 + side * level) / 2) for side in (-1, 1)]
        for marginal in marginals
    ]
    return pd.DataFrame(ends, columns=["lower", "upper"]).assign(
        lower_end="found", upper_end="found"
    )
