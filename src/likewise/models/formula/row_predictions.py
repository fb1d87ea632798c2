"""Expectations of a fitted model at specified rows, with delta-method standard errors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from likewise.distributions.families.base import Distribution
from likewise.distributions.links import LINKS
from likewise.likelihoods.independent.predictor import Predictor
from likewise.models.formula.base import LinearPredictorModel
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.numerics.arrays import Array
from likewise.numerics.reference_distributions import compute_critical_value

if TYPE_CHECKING:
    from likewise.inference.fit import Fit


class LatentEffect(NamedTuple):
    """The contribution of latent variables to each row's linear predictor."""

    shift: Array | float = 0.0
    #: The standard deviation of a normal effect that predictions average over.
    sd: Array | float = 0.0
    #: The standard error of `shift` at known parameters. It widens every interval.
    error: Array | float = 0.0
    #: The gradients of `shift` and `sd` in the working coordinates, shape (rows, p).
    shift_jacobian: Array | None = None
    sd_jacobian: Array | None = None


class Pivot(NamedTuple):
    """`(centre - true value) / se` follows Student's t on `df` degrees of freedom."""

    centre: Array
    se: Array
    df: Array | float


@dataclass(frozen=True)
class LinkScaleEstimate:
    """Estimates on the link scale on which their distribution is closest to normal."""

    value: Array
    link: str
    #: In the working coordinates, shape (rows, p). None if errors were not requested.
    gradient: Array | None = None
    #: Variance that does not come from the parameters.
    latent_variance: Array | float = 0.0

    def to_response_scale(self) -> Array:
        with np.errstate(all="ignore"):
            return LINKS[self.link].inverse(self.value)[0]

    def compute_standard_errors(
        self, fit: Fit, model: LinearPredictorModel
    ) -> tuple[Array, Array | float]:
        """Return standard errors on the link scale, and their degrees of freedom."""
        assert self.gradient is not None
        factor, df = model.compute_small_sample_correction(fit, self.gradient)
        variance = factor * np.einsum(
            "ij,ij->i", self.gradient @ fit.working_covariance, self.gradient
        )
        se = np.sqrt(np.maximum(variance, 0) + self.latent_variance)
        return np.where(
            find_undetermined_rows(fit, self.gradient) | np.isnan(self.value), np.nan, se
        ), df

    def compute_pivot(self, fit: Fit, model: LinearPredictorModel) -> Pivot:
        """Return the Wald statistic that follows the reference distribution of `method="auto"`.

        Rows that include a predicted latent variable keep the errors of the fit itself.
        """
        assert self.gradient is not None
        se, df = self.compute_standard_errors(fit, model)
        is_conditional = np.broadcast_to(np.asarray(self.latent_variance) > 0, se.shape)
        if fit.correction not in ("adjusted", "cr2") or is_conditional.all():
            return Pivot(self.value, se, np.minimum(df, fit.residual_df))
        adjusted = fit.cr2_wald if fit.correction == "cr2" else fit.adjusted
        gradient = np.nan_to_num(self.gradient)
        variance = np.einsum("ij,ij->i", gradient @ adjusted.covariance, gradient)
        is_unadjusted = is_conditional | np.isnan(se)
        return Pivot(
            np.where(is_unadjusted, self.value, self.value + gradient @ (adjusted.fit.x - fit.x)),
            np.where(is_unadjusted, se, np.sqrt(np.maximum(variance, 0))),
            np.where(is_unadjusted, df, adjusted.compute_each_df(gradient)),
        )

    def tabulate_wald_intervals(
        self, se: Array, critical: Array | float, centre: Array | None = None
    ) -> pd.DataFrame:
        """Return estimates, errors and intervals around `centre`, on the response scale."""
        centre = self.value if centre is None else centre
        return self.tabulate(se, centre - critical * se, centre + critical * se)

    def tabulate(self, se: Array, low: Array, high: Array) -> pd.DataFrame:
        """Return estimates, errors and the intervals from `low` to `high` on the natural scale."""
        link = LINKS[self.link]
        if self.link in ("sqrt", "inverse"):
            # These links are monotone on each side of zero only.
            low = np.where(self.value > 0, np.maximum(low, 0.0), low)
            high = np.where(self.value < 0, np.minimum(high, -1e-300), high)
        with np.errstate(all="ignore"):
            estimate, derivative, *_ = link.inverse(self.value)
            lower, upper = np.sort([link.inverse(low)[0], link.inverse(high)[0]], axis=0)
        return pd.DataFrame(
            {"estimate": estimate, "se": se * np.abs(derivative), "lower": lower, "upper": upper}
        )


def compute_row_critical_values(level: float, df: Array | float) -> Array:
    """Return two-sided critical values at `level`, for `df` that may differ by row."""
    normal = compute_critical_value(level)
    return np.where(np.isinf(df), normal, special.stdtrit(df, (1 + level) / 2))


def find_undetermined_rows(fit: Fit, gradient: Array) -> Array:
    """Return a mask of the rows of `gradient` that involve an unidentified direction."""
    if fit.status in ("ok", "not-converged"):
        return np.full(len(gradient), fit.status != "ok")
    return fit.maximum.spectrum.is_unidentified(np.nan_to_num(gradient))


@dataclass(frozen=True)
class RowPredictor:
    """The predictors of a set of rows, evaluated at the estimates of a fit."""

    fit: Fit
    model: LinearPredictorModel
    predictors: Mapping[str, Predictor]
    #: False where a row needs a coefficient that is aliased.
    is_estimable: Array
    latent: LatentEffect = LatentEffect()  # noqa: RUF009

    @classmethod
    def build(
        cls,
        fit: Fit,
        model: LinearPredictorModel,
        table: pd.DataFrame,
        offsets: bool = True,
        combine: Callable[[Array], Array] = np.asarray,
    ) -> RowPredictor:
        """Build the predictors of `table`, with all precision weights equal to 1.

        `combine` is applied to each design matrix, for example to average its rows.
        """
        fixed, estimable = model.fixed, np.array(True)
        predictors = {
            predictor_name: replace(p, offset=fixed.scalar_offsets.get(predictor_name, 0.0))
            for predictor_name, p in fixed.predictors.items()
        }
        for predictor_name, design in fixed.designs.items():
            raw = combine(design.encoder.build_matrix(table))
            offset = (
                combine(design.compute_offsets(table)) if offsets or predictor_name != "e" else 0.0
            )
            matrix, offset, is_estimable = design.whiten_rows(raw, offset)
            predictors[predictor_name] = replace(
                predictors[predictor_name], matrix=matrix, offset=offset
            )
            estimable = estimable & is_estimable
        return cls(fit, model, predictors, estimable)

    @cached_property
    def values(self) -> dict[str, Array]:
        x = self.model.select_fixed_coordinates(self.fit.x)
        values = {
            predictor_name: predictor.values(x)
            for predictor_name, predictor in self.predictors.items()
        }
        return values | {"e": np.where(self.is_estimable, values["e"] + self.latent.shift, np.nan)}

    def compute_jacobian(self, predictor_name: str) -> Array:
        """Return the Jacobian of one predictor with respect to all working coordinates."""
        predictor, size = self.predictors[predictor_name], len(self.fit.x)
        gradient = np.zeros((len(self.is_estimable), size))
        columns = self.model.select_fixed_coordinates(np.arange(size))[predictor.columns]
        gradient[:, columns] = 1.0 if predictor.matrix is None else predictor.matrix
        if predictor_name == "e" and self.latent.shift_jacobian is not None:
            gradient += self.latent.shift_jacobian
        return gradient

    def build_distribution(
        self, values: Mapping[str, Array], data: Mapping[str, Array]
    ) -> Distribution:
        auxiliary = {
            predictor_name: value
            for predictor_name, value in values.items()
            if predictor_name != "e"
        }
        return self.model.fixed.family.at(values["e"], auxiliary, data)

    def predict_linear(self, errors: bool, link: str = "identity") -> LinkScaleEstimate:
        """Return the linear predictor, without the centring that ordinal thresholds compensate."""
        fixed, value = self.model.fixed, self.values["e"]
        columns = self.model.select_fixed_coordinates(np.arange(len(self.fit.x)))[
            fixed.mean.columns
        ]
        shift, gradient = fixed.designs["e"].shift, None
        value = value - shift @ self.fit.x[columns]
        if errors or self.fit.status == "separation":
            gradient = self.compute_jacobian("e")
            gradient[:, columns] -= shift
            if self.fit.status == "separation":
                is_divergent = find_undetermined_rows(self.fit, gradient) & (np.abs(value) > 10)
                value = np.where(is_divergent, np.copysign(np.inf, value), value)
        return LinkScaleEstimate(value, link, gradient, np.square(self.latent.error))

    def mean(self, errors: bool) -> LinkScaleEstimate:
        family = self.model.fixed.family
        is_linear = family.link == "identity" or not np.any(self.latent.sd)
        if is_linear and not family.zeros and family.name != "weibull":
            return self.predict_linear(errors, family.link)
        link = "log" if family.name == "weibull" or family.zeros else family.link
        link = "logit" if family.name in ("binomial", "beta") else link
        return self.compute_expectation(lambda distribution: distribution.mean(), link, errors)

    def compute_expectation(
        self,
        statistic: Callable[[Distribution], Array],
        link: str,
        errors: bool,
        data: Mapping[str, Array] | None = None,
    ) -> LinkScaleEstimate:
        """Return `statistic` of each row's distribution, averaged over the latent effect."""
        predictor_scale = self.model.fixed.designs["e"].unit
        nodes, weights = make_normal_grid(np.max(self.latent.sd, initial=0) / predictor_scale)

        def evaluate(values: Mapping[str, Array], sd: Array | float = self.latent.sd) -> Array:
            total = sum(
                weight
                * statistic(
                    self.build_distribution({**values, "e": values["e"] + node * sd}, data or {})
                )
                for node, weight in zip(nodes, weights, strict=True)
            )
            return LINKS[link](np.asarray(total))

        with np.errstate(all="ignore"):
            value = evaluate(self.values)
            if not errors:
                return LinkScaleEstimate(value, link)
            derivatives = {}
            for predictor_name, centre in self.values.items():
                step = 1e-5 * (predictor_scale if predictor_name == "e" else 1)
                forward, backward = (
                    evaluate(self.values | {predictor_name: centre + h}) for h in (step, -step)
                )
                derivatives[predictor_name] = (forward - backward) / (2 * step)
            gradient = np.sum(
                [s[:, None] * self.compute_jacobian(k) for k, s in derivatives.items()], axis=0
            )
            if self.latent.sd_jacobian is not None:
                forward, backward = (
                    evaluate(self.values, self.latent.sd + h * predictor_scale)
                    for h in (1e-5, -1e-5)
                )
                gradient += ((forward - backward) / (2e-5 * predictor_scale))[
                    :, None
                ] * self.latent.sd_jacobian
        return LinkScaleEstimate(
            value, link, gradient, np.square(derivatives["e"] * self.latent.error)
        )


def make_normal_grid(sd: float) -> tuple[Array, Array]:
    """Return equally spaced nodes and weights for an expectation over a normal effect.

    `sd` is in units of the integrand's length scale. Unlike Gauss-Hermite quadrature, this rule
    stays accurate for a steep integrand.
    """
    if not sd:
        return np.zeros(1), np.ones(1)
    half_width = 6.5 + min(sd, 6)
    nodes = np.linspace(
        -half_width, half_width, 2 * int(half_width / np.clip(0.4 / sd, 0.04, 0.8)) + 3
    )
    weights = np.exp(-(nodes**2) / 2)
    return nodes, weights / weights.sum()


def compute_marginal_cdf(
    fixed: FixedEffectsModel, x: Array, mean: Array, sd: Array, steepness: float
) -> tuple[Array, Array]:
    """Return P(Y < y) and P(Y <= y), averaged over a normal effect on each row.

    The effects have the given `mean` and `sd`, and `steepness` sets the spacing of the grid.
    """
    probabilities = np.zeros((2, len(mean)))
    for node, weight in zip(*make_normal_grid(steepness), strict=True):
        probabilities += weight * np.array(fixed.compute_cdf_bounds(x, mean + node * sd))
    return probabilities[0], probabilities[1]
