"""Limits for a new observation, allowing for the error in the estimates."""

from collections.abc import Mapping

import numpy as np

from likewise.distributions.families.base import Distribution, compute_count_quantile
from likewise.models.formula.row_predictions import (
    RowPredictor,
    compute_row_critical_values,
    make_normal_grid,
)
from likewise.numerics.arrays import Array, split_rows


def compute_prediction_limits(
    row_predictor: RowPredictor, level: float, data: Mapping[str, Array]
) -> Array:
    """Return prediction limits of shape (2, rows). `data` holds any binomial trial counts."""
    fit, family, latent = row_predictor.fit, row_predictor.model.fixed.family, row_predictor.latent
    predictor_names, jacobians = (
        list(row_predictor.values),
        np.stack([row_predictor.compute_jacobian(k) for k in row_predictor.values], axis=1),
    )
    factor, df = row_predictor.model.compute_small_sample_correction(fit, jacobians[:, 0])
    covariance = jacobians @ fit.working_covariance @ jacobians.transpose(0, 2, 1)
    covariance[:, 0, 0] += np.square(latent.sd) + np.square(latent.error)
    if family.is_linear_model:
        sd = np.sqrt(factor * (covariance[:, 0, 0] + np.exp(2 * row_predictor.values["s"])))
        return (
            row_predictor.values["e"]
            + np.array([[-1], [1]]) * compute_row_critical_values(level, df) * sd
        )
    centres = np.stack(np.broadcast_arrays(*row_predictor.values.values()), axis=1)
    limits = np.full((2, len(centres)), np.nan)
    finite_rows = np.flatnonzero(
        np.isfinite(centres).all(axis=1) & np.isfinite(covariance).all((1, 2))
    )
    for chunk in split_rows(len(finite_rows), 256):
        rows = finite_rows[chunk]
        chunk_data = {name: values[rows] for name, values in data.items()}
        with np.errstate(all="ignore"):
            mixture = _PredictiveMixture(
                row_predictor, predictor_names, centres[rows], covariance[rows], chunk_data
            )
            limits[:, rows] = [mixture.quantile((1 + sign * level) / 2) for sign in (-1, 1)]
    return limits


class _PredictiveMixture:
    """The response distribution, averaged over normal errors in its predictors.

    The error in the linear predictor is integrated on a grid. The conditional errors of the other
    predictors are small, and are represented by sigma points with the same covariance.
    """

    def __init__(
        self,
        row_predictor: RowPredictor,
        predictor_names: list[str],
        centres: Array,
        covariance: Array,
        data: Mapping[str, Array],
    ) -> None:
        self.row_predictor, self.predictor_names, self.data = row_predictor, predictor_names, data
        loading = covariance[:, 0] / np.sqrt(np.maximum(covariance[:, 0, :1], 1e-300))
        sigma_points = np.zeros((1, *centres.shape))
        if count := len(predictor_names) - 1:
            eigenvalues, eigenvectors = np.linalg.eigh(
                covariance - loading[:, :, None] * loading[:, None]
            )
            roots = np.moveaxis(
                eigenvectors * np.sqrt(count * np.maximum(eigenvalues, 0))[:, None], 2, 0
            )[1:]
            sigma_points = np.concatenate([roots, -roots])
        # The shift of the distribution per standard error, in its standard deviations.
        low, midpoint, high = self._build_distribution(centres).quantile(
            np.array([[0.16], [0.5], [0.84]])
        )
        shifted_median = self._build_distribution(centres + loading).quantile(np.array(0.5))
        width = np.maximum(high - low, 2.0 * row_predictor.model.fixed.family.kind.discrete) / 2
        steepness = np.nanmax(
            np.abs(shifted_median - midpoint) / np.maximum(width, 1e-300), initial=0.1
        )
        nodes, weights = make_normal_grid(float(steepness))
        is_central = np.abs(nodes) < 4.5
        points = centres + nodes[is_central, None, None, None] * loading + sigma_points
        self.components = self._build_distribution(points.reshape(-1, *centres.shape))
        # A link such as the identity may take a mean out of its range.
        self.weights = np.repeat(weights[is_central], len(sigma_points))[:, None] * np.isfinite(
            self.components.mean()
        )
        self.weights /= self.weights.sum(axis=0)

    def _build_distribution(self, points: Array) -> Distribution:
        values = dict(zip(self.predictor_names, np.moveaxis(points, -1, 0), strict=True))
        family = self.row_predictor.model.fixed.family
        for parameter in family.parameters:
            if parameter.power and not (family.log_dispersion and parameter.predictor_name == "s"):
                values[parameter.predictor_name] = np.maximum(
                    values[parameter.predictor_name], 1e-9
                )
        return self.row_predictor.build_distribution(values, self.data)

    def cdf(self, y: Array) -> Array:
        return np.nansum(self.weights * self.components.cdf(y), axis=0)

    def quantile(self, p: float) -> Array:
        if self.components.discrete:
            return compute_count_quantile(self.cdf, np.array(p))
        # The quantile of a mixture is bracketed by those of its components.
        component_quantiles = np.where(
            self.weights > 0, self.components.quantile(np.array(p)), np.nan
        )
        low, high = np.fmin.reduce(component_quantiles), np.fmax.reduce(component_quantiles)
        is_positive = low > 0
        for _ in range(16):
            midpoint = np.where(is_positive, np.sqrt(low) * np.sqrt(high), (low + high) / 2)
            is_below = self.cdf(midpoint) < p
            low, high = np.where(is_below, midpoint, low), np.where(is_below, high, midpoint)
        below, above = self.cdf(low), self.cdf(high)
        return low + (high - low) * np.nan_to_num(np.clip((p - below) / (above - below), 0, 1))
