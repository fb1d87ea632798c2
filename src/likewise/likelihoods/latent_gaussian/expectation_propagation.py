"""Expectation propagation (Minka 2001), for rows too weakly informative for Laplace's method.

Each row's likelihood is replaced by the site function `exp(shift f - weight f^2 / 2)` of its latent
effect f, chosen so that restoring the true likelihood changes neither the mean nor the variance of
f.
"""

from contextlib import suppress
from functools import cached_property
from typing import cast

import numpy as np

from likewise.likelihoods.base import ApproximationBias, Likelihood
from likewise.likelihoods.independent.observations import is_noiseless
from likewise.likelihoods.latent_gaussian.effects import EffectDerivatives, Effects
from likewise.likelihoods.latent_gaussian.fields.effects import FieldEffects
from likewise.likelihoods.latent_gaussian.fields.marginal import (
    FieldLaplace,
    UpgradeSelector,
    compute_average_information,
    describe_accuracy,
)
from likewise.likelihoods.latent_gaussian.laplace import LaplaceApproximation
from likewise.likelihoods.latent_gaussian.modes import JointDensityExpansion, LatentGaussianModel
from likewise.likelihoods.marginal.laplace import ApproximationError, compute_bias
from likewise.numerics.arrays import Array, split_rows
from likewise.numerics.differences import make_inward_steps
from likewise.numerics.optimize import Evaluation
from likewise.numerics.parallel import map_chunks
from likewise.numerics.reference_distributions import LOG_2PI
from likewise.numerics.samplers.weights import compute_log_sum

_MAX_SWEEPS = 150
#: The half-width of the grid in standard deviations, and the nodes in one chunk.
_GRID_HALF_WIDTH, _NODES_PER_CHUNK = 9.0, 40_000
#: The finite-difference step, and the tolerance used after the optimiser fails to converge.
_STEP, _MAX_TOLERANCE = 3e-3, 0.1


class EPState:
    """The normal posterior that the sites give the latents, and each row's tilted distribution."""

    def __init__(
        self,
        rows: LatentGaussianModel,
        x: Array,
        effects: Effects,
        weights: Array,
        site_shifts: Array,
    ) -> None:
        self.rows, self.x, self.weights, self.site_shifts = rows, x, weights, site_shifts
        self.effects = cast(FieldEffects, effects)
        if (factor := effects.factorize(weights)) is None:
            raise np.linalg.LinAlgError("The curvature is not positive definite.")
        self.factor = factor
        self.traces = effects.compute_traces(self.factor, weights)
        self.u = self.factor.solve(effects.apply_design_transpose(site_shifts))
        self.means, self.variances = effects.apply_design(self.u), self.traces.leverages
        if not np.isfinite(self.means + self.variances).all():
            raise np.linalg.LinAlgError("The posterior moments of the latents are not finite.")

        max_sd = np.sqrt(self.variances.max()) / rows.fixed.predictor_scale
        self._step = float(np.clip(0.7 / max_sd, 0.03, 0.5))
        half = np.ceil(_GRID_HALF_WIDTH / self._step)
        self._nodes = self._step * np.arange(-half, half + 1)[:, None]
        chunks = split_rows(rows.row_count, _NODES_PER_CHUNK // len(self._nodes))
        tilted = np.hstack(map_chunks(self._compute_tilted_moments, chunks))
        (
            self.log_normalizers,
            self._tilted_gradient,
            self._tilted_curvature,
            self._skewness,
            self._kurtosis,
        ) = tilted[:5]
        self.predictor_scores = tilted[5:]

    def _compute_tilted_moments(self, chunk: slice) -> Array:
        """Integrate by the trapezoid rule, which unlike Gauss-Hermite tolerates a step."""
        fixed, z = self.rows.fixed.take(chunk), self._nodes
        f = self.means[chunk] + np.sqrt(self.variances[chunk]) * z
        partials = fixed.make_distribution(self.x[self.rows.fixed_effect_indices], f)
        weights = self.weights[chunk]
        site_shifts = self.site_shifts[chunk]
        terms = partials[""] - f * (site_shifts - weights * f / 2) - z * z / 2
        total = compute_log_sum(terms, 0)
        probabilities = np.exp(terms - total)

        def mean(values: Array) -> Array:
            return (probabilities * np.where(probabilities > 1e-30, values, 0)).sum(axis=0)

        # Stein's identity gives the change of the moments with no loss as the variance vanishes.
        log_ratio_gradient = partials["e"] - site_shifts + weights * f
        gradient, centred = mean(log_ratio_gradient), z - mean(z)
        curvature = gradient**2 - mean(partials["ee"] + weights + log_ratio_gradient**2)
        square = centred * centred
        shape = mean(square * centred), mean(square * square) - 3 * mean(square) ** 2
        scores = [mean(partials[name]) for name in fixed.predictors]
        return np.array(
            [total + np.log(self._step) - LOG_2PI / 2, gradient, curvature, *shape, *scores]
        )

    @property
    def mismatch(self) -> float:
        """The distance from the tilted moments to the normal ones, in standard errors."""
        variances = self.variances
        return float(
            np.sqrt(
                variances @ self._tilted_gradient**2 + variances**2 @ self._tilted_curvature**2 / 2
            )
        )

    def update_sites(self, damping: float) -> EPState:
        scale = damping / np.maximum(1 - self.variances * self._tilted_curvature, 1e-3)
        min_weight = 0 if self.rows.fixed.family.is_concave else -np.inf
        weights = np.maximum(self.weights + scale * self._tilted_curvature, min_weight)
        site_shifts = (
            self.site_shifts + scale * self._tilted_gradient + (weights - self.weights) * self.means
        )
        return EPState(self.rows, self.x, self.effects, weights, site_shifts)

    @property
    def value(self) -> float:
        normal = (
            self.effects.log_determinant
            - self.factor.log_determinant
            + self.site_shifts @ self.means
        )
        return float(self.log_normalizers.sum() + self.rows.fixed.density.constant + normal / 2)

    @cached_property
    def gradient(self) -> Array:
        """The gradient at fixed sites, since the value is stationary in them."""
        rows, gradient = self.rows, np.empty(len(self.x))
        for (name, predictor), scores in zip(
            rows.fixed.predictors.items(), self.predictor_scores, strict=True
        ):
            gradient[rows.predictor_indices[name]] = predictor.apply_vjp(scores)
        through_rows = self.residuals @ self.effect_derivatives.predictor
        gradient[rows.covariance_parameter_slice] = through_rows + (
            self.effect_derivatives.prior + self.traces.derivatives
        ).sum(axis=0)
        return gradient

    @property
    def residuals(self) -> Array:
        return self.site_shifts - self.weights * self.means

    @cached_property
    def effect_derivatives(self) -> EffectDerivatives:
        return self.effects.compute_derivatives(self.u, self.residuals)

    @property
    def correction(self) -> float:
        """The error of `value`, to second order (Opper, Paquet and Winther 2013)."""
        skew, kurt = (
            self.effects.sum_correlation_powers(self.factor, cumulants, power)
            - cumulants @ cumulants
            for power, cumulants in ((3, self._skewness), (4, self._kurtosis))
        )
        return float(skew / 12 + kurt / 48)

    def iterate_until_converged(self, tolerance: float) -> EPState:
        """Update all sites in parallel until the mismatch is below `tolerance`, with damping."""
        state, damping = self, 1.0
        for _ in range(_MAX_SWEEPS):
            if (last := state.mismatch) < tolerance:
                return state
            state = state.update_sites(damping)
            damping = max(0.8 * damping, 0.3) if state.mismatch > 0.6 * last else damping
        raise np.linalg.LinAlgError(f"The sites did not converge in {_MAX_SWEEPS} sweeps.")


class ExpectationPropagation(Likelihood):
    """Expectation propagation, with sites initialised from `laplace` of the same model."""

    method = "ep"
    has_exact_curvature = False
    is_expensive = True
    #: How to get more accurate estimates. It is set only if `auto` chose this likelihood.
    remedy: str | None = None

    def __init__(
        self, laplace: FieldLaplace, select_upgrade: UpgradeSelector | None = None
    ) -> None:
        self.select_upgrade = select_upgrade
        self.laplace, self.rows, self.parameters = laplace, laplace.rows, laplace.parameters
        self.tolerance = float(np.clip(2e-5 * self.rows.row_count, 1e-3, 0.03))
        self._last: EPState | None = None
        #: The gradient of the error, a by-product of `compute_information`.
        self._error_gradient = np.zeros(self.parameters.size)
        self._covariance = np.zeros((self.parameters.size,) * 2)

    def get_starts(self) -> Array:
        return self.laplace.get_starts()

    @np.errstate(all="ignore")
    def compute_state(self, x: Array, tolerance: float | None = None) -> EPState | None:
        for initialize in (self._initialize_from_last, self._initialize_from_mode):
            with suppress(np.linalg.LinAlgError):
                if state := initialize(x.copy()):
                    self._last = state.iterate_until_converged(tolerance or self.tolerance / 3)
                    return self._last
        return None

    def _initialize_from_last(self, x: Array) -> EPState | None:
        last, covariance_slice = self._last, self.rows.covariance_parameter_slice
        if last is None or np.array_equal(last.x, x):
            return last
        is_unchanged = np.array_equal(last.x[covariance_slice], x[covariance_slice])
        effects = last.effects if is_unchanged else self.rows.make_effects(x[covariance_slice])
        # The sites are functions of the whole predictor, so they shift with its fixed part.
        before, after = (
            self.rows.fixed.mean.values(point[self.rows.fixed_effect_indices])
            for point in (last.x, x)
        )
        site_shifts = last.site_shifts - last.weights * (after - before)
        return EPState(self.rows, x, effects, last.weights, site_shifts)

    def _initialize_from_mode(self, x: Array) -> EPState | None:
        if (approximation := self.laplace.approximate(x)) is None:
            return None
        expansion, weights = approximation.expansion, np.maximum(approximation.expansion.weights, 0)
        return EPState(
            self.rows, x, expansion.effects, weights, expansion["e"] + weights * expansion.latent
        )

    @np.errstate(all="ignore")
    def evaluate(self, x: Array) -> Evaluation:
        state = self.compute_state(x)
        if state is None or not np.isfinite(state.value + state.gradient.sum()):
            return Evaluation.make_infeasible(x)
        expansion = JointDensityExpansion(self.rows, x, state.effects, state.u)
        approximation = LaplaceApproximation(expansion, expansion.safe_factor or state.factor)
        return Evaluation(state.value, state.gradient, compute_average_information(approximation))

    @np.errstate(all="ignore")
    def compute_information(self, x: Array) -> Array:
        steps = make_inward_steps(x, _STEP, self.parameters.upper)
        results = []
        for point in (*(x + np.diag(steps)), x):
            if (
                state := self.compute_state(point, 1e-3 * _STEP * np.sqrt(self.rows.row_count))
            ) is None:
                return np.full((len(x), len(x)), np.nan)
            results.append(np.r_[state.gradient, state.correction])
        changes = (np.array(results[:-1]) - results[-1]) / steps[:, None]
        hessian, self._error_gradient = changes[:, :-1], changes[:, -1]
        return -(hessian + hessian.T) / 2

    def make_fallback_likelihood(self, x: Array) -> Likelihood | None:
        if self.tolerance >= _MAX_TOLERANCE:
            return None
        self.tolerance = _MAX_TOLERANCE
        return self

    def find_ridge(self, x: Array, tangent: Array) -> Array:
        return self.laplace.find_ridge(x, tangent)

    def estimate_bias(self, x: Array, covariance: Array) -> ApproximationBias | None:
        if self.remedy is None or self._is_noiseless(x):
            return None
        return ApproximationBias(
            compute_bias(ApproximationError(0.0, self._error_gradient), covariance), self.remedy
        )

    def _is_noiseless(self, x: Array) -> bool:
        return is_noiseless(
            self.rows.fixed,
            self.parameters.to_natural(x)[self.rows.covariance_parameter_slice.start],
        )

    def find_separation_direction(self, x: Array) -> Array | None:
        return self.rows.find_separation_direction(x)

    def estimate_error(self, x: Array) -> float:
        if (state := self.compute_state(x)) is None:
            return np.nan
        prior_error = state.effects.estimate_prior_error(float(state.weights @ state.variances))
        return float(np.hypot(state.correction, prior_error))

    def estimate_difference_error(self, x: Array, other: Array) -> float:
        """Return 0, since inference treats the approximation as the model."""
        return 0.0

    def make_refined_likelihood(self, x: Array, covariance: Array) -> Likelihood | None:
        self._covariance = covariance
        if self.select_upgrade is None or self._is_noiseless(x):
            return None
        return self.select_upgrade(
            x, ApproximationError(self.estimate_error(x), self._error_gradient), covariance
        )

    def get_notes(self, x: Array) -> list[str]:
        method_name = f"expectation propagation{self.laplace.prior_description}"
        return [
            describe_accuracy(
                method_name,
                ApproximationError(self.estimate_error(x), self._error_gradient),
                self._covariance,
            )
        ]
