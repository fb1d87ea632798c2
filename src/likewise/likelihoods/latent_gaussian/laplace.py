"""Laplace's approximation for normal effects on independent rows, with its exact gradient."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from likewise.likelihoods.independent.likelihood import sum_row_derivatives
from likewise.likelihoods.latent_gaussian.effects import EffectDerivatives, Factorization, Traces
from likewise.likelihoods.latent_gaussian.identifiability import RidgeFinder
from likewise.likelihoods.latent_gaussian.modes import (
    JointDensityExpansion,
    LatentGaussianModel,
    find_joint_mode,
)
from likewise.likelihoods.marginal.laplace import Laplace
from likewise.numerics.arrays import Array, zero_non_finite
from likewise.numerics.differences import approximate_jacobian, make_inward_steps
from likewise.numerics.grouping import make_group_sum_matrix
from likewise.numerics.optimize import Evaluation
from likewise.numerics.parameters import Parameters

_STEP = 1e-6


class LaplaceApproximation:
    """The value and gradient at one `x`, from an expansion at or very near the mode.

    Both are corrected to first order for the remaining distance to the mode. So a mode predicted
    from a nearby `x` suffices for finite differences of the gradient, without a search.
    """

    def __init__(self, expansion: JointDensityExpansion, factor: Factorization) -> None:
        self.expansion, self.factor, self.rows = expansion, factor, expansion.rows

    @cached_property
    def traces(self) -> Traces:
        return self.expansion.effects.compute_traces(self.factor, self.expansion.weights)

    @cached_property
    def effect_derivatives(self) -> EffectDerivatives:
        return self.expansion.effects.compute_derivatives(self.expansion.u, self.expansion["e"])

    @cached_property
    def _log_determinant_gradient(self) -> Array:
        """The gradient of `-log det H / 2` in the latents."""
        if self.rows.normal:
            return np.zeros(1)
        return (
            self.expansion.effects.apply_design_transpose(
                self.expansion["eee"] * self.traces.leverages
            )
            / 2
        )

    @cached_property
    def mode_adjoint(self) -> Array:
        """The adjoint of the mode, and approximately the posterior mean minus the mode."""
        return self.factor.solve(self._log_determinant_gradient + self.expansion.gradient)

    @property
    def correction(self) -> Array:
        """Each latent's contribution to the change in value over the remaining Newton step."""
        return (self.expansion.gradient / 2 + self._log_determinant_gradient) * self.expansion.step

    @property
    def value(self) -> float:
        expansion = self.expansion
        determinants = expansion.effects.log_determinant - self.factor.log_determinant
        constant = self.rows.fixed.density.constant
        return expansion.value + float(constant + determinants / 2 + self.correction.sum())

    def compute_second_order_term(self, cubes: float | None = None) -> float:
        """Return the second-order term of the expansion (Shun and McCullagh 1995).

        `cubes` is the sum, over all pairs of rows, of their third derivatives times the cube of
        their posterior covariance. By default each row is paired only with itself.
        """
        expansion, fixed, variances = self.expansion, self.rows.fixed, self.traces.leverages
        step = 1e-4 * fixed.predictor_scale
        fourth = (
            fixed.make_distribution(
                expansion.x[self.rows.fixed_effect_indices], expansion.latent + step
            )["eee"]
            - expansion["eee"]
        ) / step
        skew = expansion.effects.apply_design_transpose(expansion["eee"] * variances)
        cubes = expansion["eee"] ** 2 @ variances**3 if cubes is None else cubes
        return float((fourth @ variances**2 + skew @ self.factor.solve(skew)) / 8 + cubes / 12)

    def _compute_row_derivatives(self) -> dict[str, Array]:
        """Return the total derivative in each predictor of each row."""
        expansion, half_leverages = self.expansion, self.traces.leverages / 2
        predictor_shift = expansion.effects.apply_design(self.mode_adjoint)
        return {
            a: expansion[a]
            + expansion["ee" + a] * half_leverages
            + expansion["e" + a] * predictor_shift
            for a in self.rows.predictor_indices
        }

    @cached_property
    def gradient(self) -> Array:
        rows, by_row = self.rows, self._compute_row_derivatives()
        gradient = np.empty(rows.size)
        for name, predictor in rows.fixed.predictors.items():
            gradient[rows.predictor_indices[name]] = predictor.apply_vjp(by_row[name])
        gradient[rows.covariance_parameter_slice] = by_row[
            "e"
        ] @ self.effect_derivatives.predictor + self._compute_latent_derivatives().sum(axis=0)
        return gradient

    def _compute_latent_derivatives(self) -> Array:
        return (
            self.mode_adjoint[:, None] * self.effect_derivatives.latent_gradient
            + self.effect_derivatives.prior
            + self.traces.derivatives
        )

    def compute_scores(self, row_units: Array, latent_units: Array) -> Array:
        rows, by_row, count = self.rows, self._compute_row_derivatives(), latent_units.max() + 1
        sum_matrix = make_group_sum_matrix(row_units, count)
        scores = np.empty((count, rows.size))
        for name, predictor in rows.fixed.predictors.items():
            scores[:, rows.predictor_indices[name]] = sum_matrix @ predictor.compute_row_gradients(
                by_row[name]
            )
        scores[:, rows.covariance_parameter_slice] = sum_matrix @ (
            by_row["e"][:, None] * self.effect_derivatives.predictor
        )
        scores[:, rows.covariance_parameter_slice] += (
            make_group_sum_matrix(latent_units, count) @ self._compute_latent_derivatives()
        )
        return scores

    @cached_property
    def cross_hessian(self) -> Array:
        """The mixed second derivatives in the latents and the parameters: (size, p)."""
        rows, expansion = self.rows, self.expansion
        cross = np.empty((rows.size, expansion.effects.size))
        for name, predictor in rows.fixed.predictors.items():
            columns = [1.0] if predictor.matrix is None else predictor.matrix.T
            for index, column in zip(rows.predictor_indices[name], columns, strict=True):
                cross[index] = expansion.effects.apply_design_transpose(
                    expansion["e" + name] * column
                )
        through_predictor = expansion.effects.apply_design_transpose(
            expansion["ee"][:, None] * self.effect_derivatives.predictor
        )
        cross[rows.covariance_parameter_slice] = (
            through_predictor + self.effect_derivatives.latent_gradient
        ).T
        return cross.T

    @cached_property
    def mode_jacobian(self) -> Array:
        """The Jacobian of the mode in the parameters: (size, p)."""
        return self.factor.solve(self.cross_hessian)

    def compute_coefficient_curvature(self) -> Array:
        """Return the negative Hessian in the fixed coordinates, without the log-determinant."""
        fixed_indices = self.rows.fixed_effect_indices
        chunks = zip(self.rows.chunk_models, self.expansion.chunk_partials, strict=True)
        direct = sum(np.asarray(sum_row_derivatives(*chunk).curvature) for chunk in chunks)
        curvature = np.zeros((self.rows.size, self.rows.size))
        curvature[np.ix_(fixed_indices, fixed_indices)] = (
            direct - self.cross_hessian[:, fixed_indices].T @ self.mode_jacobian[:, fixed_indices]
        )
        return curvature


class RowLaplace(Laplace):
    """Laplace approximation with an approximate analytic curvature for the coefficients, and finite
    differences for the other coordinates.

    `work` is the cost of factoring, in sparse products, or infinite where the log-determinant is
    estimated. `blocks` gives the independent block of each row and of each latent.
    """

    has_exact_curvature = False
    approximation_type = LaplaceApproximation
    #: A description of any approximation to the prior of the effects.
    prior_description = ""
    ridge_finder: RidgeFinder | None = None
    #: Maps a maximum and its covariance to further starting points.
    propose_starts: Callable[[Array, Array], Array] | None = None

    def __init__(
        self,
        rows: LatentGaussianModel,
        parameters: Parameters,
        starts: Callable[[], Array],
        work: float = 0.0,
        blocks: Callable[[], tuple[Array, Array]] | None = None,
    ) -> None:
        self.rows, self.parameters, self._starts, self._blocks = rows, parameters, starts, blocks
        self.is_expensive = work > 2e6
        #: Whether evaluations are expensive enough to accept a less precise information.
        self.is_large = self.is_expensive or rows.row_count > 5000
        self.tolerance = 1e-5 if rows.row_count <= 20_000 else 5e-3 if self.is_expensive else 1e-3
        if np.isinf(work):  # An estimated gradient is not quite that of the estimated value.
            self.tolerance = 0.05
        self._last: LaplaceApproximation | None = None
        self._curvature_cache: tuple[Array, Array] | None = None

    def get_starts(self) -> Array:
        return self._starts()

    def find_alternative_starts(self, x: Array, covariance: Array) -> Array:
        """Return the distinct other maxima that rough searches from the proposed starts reach."""
        if self.propose_starts is None or not len(starts := self.propose_starts(x, covariance)):
            return np.empty((0, len(x)))
        optimum = self.find_approximate_maxima(
            0.05, np.vstack([x, starts]), max_step=3, max_iterations=40
        )
        gains = optimum.value - optimum.value[0]
        # An approximation may rank two maxima of similar height in the wrong order.
        is_candidate = (gains > (0 if self.rows.normal else -2)) & (np.abs(gains) > 0.005)
        return optimum.x[is_candidate][
            np.unique(gains[is_candidate].round(1), return_index=True)[1]
        ]

    def approximate(self, x: Array) -> LaplaceApproximation | None:
        if self._last is not None and np.array_equal(self._last.expansion.x, x):
            return self._last
        mode = find_joint_mode(
            self.rows, x.copy(), self._predict_mode(x), min(self.tolerance / 10, 1e-4)
        )
        if mode is None or mode.factor is None:
            return None
        self._last = self.approximation_type(mode, mode.factor)
        return self._last

    def _predict_mode(self, x: Array) -> Array | None:
        if (last := self._last) is None or self.rows.normal:
            return None
        displacement = x - last.expansion.x
        return (
            last.expansion.u + last.mode_jacobian @ displacement
            if np.abs(displacement).max() < 0.5
            else last.expansion.u
        )

    @np.errstate(all="ignore")
    def compute_value(self, x: Array) -> float:
        approximation = self.approximate(x)
        return (
            approximation.value if approximation and np.isfinite(approximation.value) else -np.inf
        )

    @np.errstate(all="ignore")
    def evaluate(self, x: Array) -> Evaluation:
        approximation = self.approximate(x)
        if approximation is None or not np.isfinite(
            approximation.value + approximation.gradient.sum()
        ):
            return Evaluation.make_infeasible(x)
        # Reuse the cached curvature within a standard error; secant updates correct it.
        origin, curvature = self._curvature_cache or (x + np.inf, np.eye(len(x)))
        if not (x - origin) @ curvature @ (x - origin) < 0.5 or np.abs(x - origin).max() > 0.2:
            # Secant updates require a positive definite curvature.
            eigenvalues, eigenvectors = np.linalg.eigh(
                zero_non_finite(self._approximate_curvature(approximation))
            )
            curvature = eigenvectors * np.maximum(np.abs(eigenvalues), 1e-6) @ eigenvectors.T
            self._curvature_cache = x.copy(), curvature
        return Evaluation(approximation.value, approximation.gradient, curvature)

    def _approximate_curvature(self, approximation: LaplaceApproximation) -> Array:
        return self._difference_gradient(
            approximation, self._non_coefficient_indices, central=False
        )

    @np.errstate(all="ignore")
    def compute_information(self, x: Array) -> Array:
        if (approximation := self.approximate(x)) is None:
            return np.full((len(x), len(x)), np.nan)
        indices = self._non_coefficient_indices if self.rows.normal else np.arange(len(x))
        return self._difference_gradient(approximation, indices, central=not self.is_large)

    @property
    def _non_coefficient_indices(self) -> Array:
        return np.delete(np.arange(self.rows.size), self.rows.predictor_indices["e"])

    def _difference_gradient(
        self, approximation: LaplaceApproximation, indices: Array, central: bool
    ) -> Array:
        """Return the curvature, with the rows and columns at `indices` by finite differences."""
        x, lower, upper = approximation.expansion.x, self.parameters.lower, self.parameters.upper

        def gradient(displacement: Array) -> Array:
            point = x.copy()
            point[indices] += displacement
            effects, covariance_slice = (
                approximation.expansion.effects,
                self.rows.covariance_parameter_slice,
            )
            if (point[covariance_slice] != x[covariance_slice]).any():
                effects = self.rows.make_effects(point[covariance_slice])
            perturbed = JointDensityExpansion(
                self.rows,
                point,
                effects,
                approximation.expansion.u + approximation.mode_jacobian @ (point - x),
            )
            return (
                self.approximation_type(perturbed, perturbed.factor).gradient
                if perturbed.factor
                else x * np.nan
            )

        if central:
            step_bounds = lower[indices] - x[indices], upper[indices] - x[indices]
            columns = approximate_jacobian(
                gradient, np.zeros(len(indices)), 10 * _STEP, *step_bounds
            )
        else:
            steps = make_inward_steps(x, _STEP, upper)[indices]
            columns = (
                np.array([gradient(s) for s in np.diag(steps)]) - approximation.gradient
            ).T / steps
        curvature = (
            approximation.compute_coefficient_curvature()
            if len(indices) < len(x)
            else np.empty((len(x),) * 2)
        )
        curvature[indices] = -columns.T
        curvature[:, indices] = -columns
        return (curvature + curvature.T) / 2

    def compute_scores(self, x: Array) -> Array:
        if self._blocks is None or (approximation := self.approximate(x)) is None:
            self.raise_unsupported("scores from independent units")
        return approximation.compute_scores(*self._blocks())

    def get_unit_indices(self) -> Array | None:
        return self._blocks()[0] if self._blocks else None

    def find_separation_direction(self, x: Array) -> Array | None:
        return self.rows.find_separation_direction(x)

    def find_ridge(self, x: Array, tangent: Array) -> Array:
        finder = self.ridge_finder
        return finder.find_directions(x, tangent) if finder else super().find_ridge(x, tangent)

    def estimate_numerical_error(self, x: Array) -> float:
        approximation = self.approximate(x)
        return approximation.factor.error / 2 if approximation else np.nan
