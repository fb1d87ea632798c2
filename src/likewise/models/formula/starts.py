"""Starting values: least squares on the link scale, kept inside the range of the mean."""

from dataclasses import replace

import numpy as np

from likewise.distributions.families.continuous import Gaussian
from likewise.distributions.families.family import Family
from likewise.distributions.families.ordinal import get_threshold_key
from likewise.distributions.families.responses import Response
from likewise.distributions.families.weibull import Weibull
from likewise.distributions.links import LINKS
from likewise.errors import DataError, ModelError
from likewise.models.formula.predictors import LinearDesign
from likewise.numerics.arrays import Array


def compute_starting_values(
    family: Family, response: Response, design: LinearDesign
) -> tuple[Array, dict[str, float]]:
    """Return starting values for the coefficients and for the auxiliary predictors.

    If the link has the units of the response, `design` is recentred and rescaled in place.
    """
    link = LINKS[family.link]
    if family.name == "cox":
        return np.zeros(len(design.names)), {}
    if family.name == "ordinal":
        cumulative_proportions = np.cumsum(np.bincount(response.y.astype(np.intp)))[:-1] / len(
            response.y
        )
        thresholds = link(cumulative_proportions) + np.mean(design.offset)
        return np.zeros(len(design.names)), {
            get_threshold_key(k): c for k, c in enumerate(thresholds)
        }
    zero_starts = {}
    if family.zeros:
        is_zero = response.y == 0
        if is_zero.all():
            raise DataError(f"{response.name!r} is always zero, so there is nothing to estimate.")
        zero_probability = max(is_zero.mean() / (1 if family.zeros == "hurdle" else 2), 0.02)
        zero_starts = {"z": float(np.log(zero_probability / (1 - zero_probability)))}
        response = replace(response, y=np.where(is_zero, response.y[~is_zero].mean(), response.y))
        if response.trials is not None:
            response = replace(response, y=np.minimum(response.y, response.trials))
    with np.errstate(all="ignore"):
        x, eta = _fit_link_scale(family, response, design)
        starts = (
            family.kind.estimate_initial_parameters(response, link.inverse(eta)[0])
            if family.parameters
            else {}
        )
        is_exact = is_exact_fit(family, response, design)
        starts = {k: v if np.isfinite(v) and not is_exact else 1.0 for k, v in starts.items()}
        if link.has_units:
            residual_sd = np.sqrt(
                np.mean((link(_compute_initial_mean(family, response)) - eta) ** 2)
            )
            design.recentre(x, float(residual_sd) if residual_sd and not is_exact else 1.0)
            x = np.zeros_like(x)
        if family.kind is Weibull:
            x = design.project(-starts["s"] * eta)
    return x, starts | zero_starts


def _compute_initial_mean(family: Family, response: Response) -> Array:
    mean = family.kind.compute_initial_mean(response)
    if issubclass(family.kind, Gaussian) and family.link != "identity":
        sign = -1 if family.link == "inverse" and mean.mean() < 0 else 1
        return sign * np.maximum(sign * mean, np.abs(mean).mean() / 10)
    return mean


def _fit_link_scale(
    family: Family, response: Response, design: LinearDesign
) -> tuple[Array, Array]:
    link, initial_mean = LINKS[family.link], _compute_initial_mean(family, response)
    target = link(initial_mean)
    # An offset of a hazard is not on the scale of the times that are regressed here.
    offset = design.offset if family.kind is Weibull else 0.0
    x, eta = _solve_least_squares(design, target + offset)
    eta = eta - offset
    if family.canonical or family.link not in ("identity", "log", "sqrt", "inverse"):
        return x, eta
    constant_fit = design.project(link(np.full(len(eta), initial_mean.mean())))
    for step_size in (1, 0.5, 0.1, 0):
        candidate = constant_fit + step_size * (x - constant_fit)
        eta = design.matrix @ candidate + design.offset
        if np.isfinite(link.compute_mean_on_scale(family.kind.scale, eta)[0]).all():
            return candidate, eta
    raise ModelError(
        f"No starting point keeps the mean in range under the {family.link} link. Add an "
        f"intercept, or use the {family.kind.links[0]} link."
    )


def _solve_least_squares(design: LinearDesign, target: Array) -> tuple[Array, Array]:
    x = design.project(target)
    return x, np.dot(design.matrix, x) + design.offset


def is_exact_fit(family: Family, response: Response, design: LinearDesign) -> bool:
    """Return whether `design` interpolates the response, so that no dispersion is estimable."""
    if family.kind.discrete or family.zeros:
        return False
    with np.errstate(all="ignore"):
        target = LINKS[family.link](response.y)
        residual = target - _solve_least_squares(design, target)[1]
        scale = np.abs(target).max()
        if residual.max() > 1e-4 * scale:
            return False
        residual -= design.matrix @ design.project(residual + design.offset)
        return bool(np.abs(residual).max() <= 1e-13 * scale)
