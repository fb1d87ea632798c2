"""A latent field as a model for Laplace's method and for sampling."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np

from likewise.distributions.derivatives import Partials
from likewise.likelihoods.base import ApproximationBias, Likelihood
from likewise.likelihoods.latent_gaussian.fields.effects import DenseEffects, FieldEffects
from likewise.likelihoods.latent_gaussian.group_segments import GroupSegments
from likewise.likelihoods.latent_gaussian.laplace import LaplaceApproximation, RowLaplace
from likewise.likelihoods.latent_gaussian.modes import LatentGaussianModel
from likewise.likelihoods.marginal.integrands import DifferentiableIntegrand, ParameterDerivatives
from likewise.likelihoods.marginal.laplace import ApproximationError, compute_bias
from likewise.likelihoods.marginal.protocol import LatentModel
from likewise.numerics.arrays import Array, cache_last_point
from likewise.numerics.differences import make_inward_steps
from likewise.numerics.parameters import Parameters
from likewise.numerics.reference_distributions import LOG_2PI

#: On many sites, a bias of this many standard errors is not worth the cost of removing.
NEGLIGIBLE_BIAS = 0.3
_STEP = 1e-3

#: Maps a maximum, its error and its covariance to a more accurate likelihood, if `auto` needs one.
type UpgradeSelector = Callable[[Array, ApproximationError, Array], Likelihood | None]


def describe_accuracy(method_name: str, error: ApproximationError, covariance: Array) -> str:
    """Return the note that states the `error` of the approximation `method_name`."""
    return (
        f"This is {method_name}. Its log-likelihood is off by roughly {abs(error.value):.2g}, "
        f"and its estimates by up to about {compute_bias(error, covariance):.2g} standard errors."
    )


def compute_average_information(approximation: LaplaceApproximation) -> Array:
    """Return an approximate curvature, from the working Gaussian model."""
    effects = approximation.expansion.effects
    columns = approximation.effect_derivatives.predictor + effects.apply_design(
        effects.apply_covariance(approximation.effect_derivatives.latent_gradient)
    )
    weighted = np.abs(approximation.expansion.weights)[:, None] * columns
    projected, covariance_slice = (
        effects.apply_design_transpose(weighted),
        approximation.rows.covariance_parameter_slice,
    )
    curvature = approximation.compute_coefficient_curvature()
    curvature[covariance_slice, covariance_slice] = (
        columns.T @ weighted - projected.T @ approximation.factor.solve(projected)
    ) / 2
    return curvature


class FieldLaplace(RowLaplace):
    """Laplace approximation whose error is estimated by the second-order term."""

    #: A description of any approximation to the prior of the field.
    prior_description = ""
    select_upgrade: UpgradeSelector | None = None
    #: How to get more accurate estimates. It is set only if `auto` chose this likelihood.
    remedy = ""
    _covariance: Array | None = None
    _prior_error = 0.0

    def _approximate_curvature(self, approximation: LaplaceApproximation) -> Array:
        return (
            compute_average_information(approximation)
            if self.is_large
            else super()._approximate_curvature(approximation)
        )

    @cache_last_point
    @np.errstate(all="ignore")
    def get_approximation_error(self, x: Array) -> ApproximationError:
        if (approximation := self.approximate(x)) is None:
            return ApproximationError(np.nan, x * np.nan)
        effects = cast(FieldEffects, approximation.expansion.effects)
        self._prior_error = effects.estimate_prior_error(
            float(approximation.expansion.weights @ approximation.traces.leverages)
        )
        if self.rows.normal:
            return ApproximationError(0.0, 0 * x)
        steps, term = (
            make_inward_steps(x, _STEP, self.parameters.upper),
            _compute_second_order_term(approximation),
        )
        perturbed_terms = [
            _compute_second_order_term(perturbed) if perturbed else np.nan
            for perturbed in map(self.approximate, x + np.diag(steps))
        ]
        return ApproximationError(term, (np.array(perturbed_terms) - term) / steps)

    def estimate_error(self, x: Array) -> float:
        return float(np.hypot(self.get_approximation_error(x).value, self._prior_error))

    def make_refined_likelihood(self, x: Array, covariance: Array) -> Likelihood | None:
        self._covariance = covariance
        return (
            self.select_upgrade(x, self.get_approximation_error(x), covariance)
            if self.select_upgrade
            else None
        )

    def estimate_bias(self, x: Array, covariance: Array) -> ApproximationBias | None:
        if not self.remedy:
            return None
        return ApproximationBias(
            compute_bias(self.get_approximation_error(x), covariance), self.remedy
        )

    def get_notes(self, x: Array) -> list[str]:
        error = self.estimate_error(x)
        if self.rows.normal or self._covariance is None:
            note = (
                f"The log-likelihood rests{self.prior_description[1:]}, and is off by about "
                f"{error:.2g}."
            )
            return [note] if self.prior_description else []
        total_error = ApproximationError(error, self.get_approximation_error(x).gradient)
        note = describe_accuracy(
            f"Laplace's approximation{self.prior_description}", total_error, self._covariance
        )
        if (
            compute_bias(total_error, self._covariance) > NEGLIGIBLE_BIAS
            and self.rows.fixed.family.is_concave
        ):
            note += " method='ep' is slower, and much closer."
        return [note]


def _compute_second_order_term(approximation: LaplaceApproximation) -> float:
    effects = cast(FieldEffects, approximation.expansion.effects)
    skewness = approximation.expansion["eee"] * approximation.traces.leverages**1.5
    return approximation.compute_second_order_term(
        effects.sum_correlation_powers(approximation.factor, skewness, 3)
    )


class DenseFieldModel(LatentModel):
    """One integral over all the latents, which are dense."""

    has_second_derivatives = False

    def __init__(
        self,
        rows: LatentGaussianModel,
        parameters: Parameters,
        starts: Callable[[], Array],
        size: int,
    ) -> None:
        self.rows, self.parameters, self._starts, self.size = rows, parameters, starts, size
        self.evaluation_cost = rows.row_count

    def get_starts(self) -> Array:
        return self._starts()

    def make_integrands(self, x: Array) -> Sequence[DifferentiableIntegrand]:
        return [
            _FieldIntegrand(
                self.rows, x, self.rows.make_effects(x[self.rows.covariance_parameter_slice])
            )
        ]

    @cached_property
    def block_dim(self) -> int:
        return self.size

    def find_separation_direction(self, x: Array) -> Array | None:
        return self.rows.find_separation_direction(x)

    def make_laplace(self) -> FieldLaplace:
        return FieldLaplace(self.rows, self.parameters, self.get_starts, float(self.size) ** 3 / 3)


class _FieldIntegrand(DifferentiableIntegrand):
    """`count` copies of the one block."""

    def __init__(self, rows: LatentGaussianModel, x: Array, effects: Any, count: int = 1) -> None:
        self.rows, self.x, self.count, self.dim = rows, x, count, effects.size
        self.effects: DenseEffects = effects
        self.is_unimodal = bool(rows.fixed.family.is_concave)
        self.segments = GroupSegments(rows, rows.fixed, x, np.zeros(1, int))

    def take(self, index: Array) -> _FieldIntegrand:
        return _FieldIntegrand(self.rows, self.x, self.effects, len(index))

    def _compute_partials(self, w: Array) -> Partials:
        return self.segments.compute_partials(
            self.effects.apply_design(w.reshape(-1, self.dim).T).T
        )

    def _compute_log_density(self, partials: Partials, w: Array) -> Array:
        data = partials[""].sum(axis=-1).reshape(w.shape[:-1]) + self.rows.fixed.density.constant
        return data - (np.square(w).sum(axis=-1) + self.dim * LOG_2PI) / 2

    def _compute_gradient(self, partials: Partials, w: Array) -> Array:
        return self.effects.apply_design_transpose(partials["e"].T).T.reshape(w.shape) - w

    def log_density(self, w: Array) -> Array:
        return self._compute_log_density(self._compute_partials(w), w)

    def gradient(self, w: Array) -> tuple[Array, Array]:
        partials = self._compute_partials(w)
        return self._compute_log_density(partials, w), self._compute_gradient(partials, w)

    def expand(self, w: Array) -> tuple[Array, Array, Array]:
        partials = self._compute_partials(w)
        weights = np.broadcast_to(-partials["ee"], partials["e"].shape)
        curvatures = np.array(
            [self.effects.compute_curvature(row_weights) for row_weights in weights]
        )
        return (
            self._compute_log_density(partials, w),
            self._compute_gradient(partials, w),
            curvatures,
        )

    def compute_derivatives(self, w: Array, weights: Array | None = None) -> ParameterDerivatives:
        predictor_jacobian = self.effects.compute_predictor_jacobian(w.reshape(-1, self.dim).T).mT
        scores = self.segments.compute_scores(self._compute_partials(w), predictor_jacobian)
        return ParameterDerivatives(scores[..., 0].T.reshape(*w.shape[:-1], -1))
