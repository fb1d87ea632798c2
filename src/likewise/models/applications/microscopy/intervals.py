"""Intervals for every spot of a frame, at a cost that is linear in their number."""

from typing import cast

import numpy as np
import pandas as pd

from likewise.errors import NotApplicableError
from likewise.inference.fit import Fit
from likewise.inference.methods import Method
from likewise.models.applications.microscopy.likelihood import SPOT_PARAMETERS
from likewise.models.applications.microscopy.model import SpotModel
from likewise.models.applications.microscopy.pixels import (
    SUPPORT_RADIUS,
    WIDTH,
    count_shared_parameters,
    get_spots,
    replace_spots,
)
from likewise.models.applications.microscopy.search import SpotSearch

#: Up to this many pixels times spots, intervals come from the whole frame.
_MAX_WORK = 10_000
#: In widths: the half side of the crop around a spot, and the radius of its free neighbours.
_CROP_RADIUS, _FREE_RADIUS = 5.0, 3.5


def compute_spot_intervals(
    fit: Fit, spot: int, level: float, method: str, seed: int | None
) -> pd.DataFrame:
    """Return one spot's intervals. `method` in the result is "profile" where r* is undefined."""
    model = fit.model
    assert isinstance(model, SpotModel)
    names = local_names = _get_parameter_names(spot)
    local_fit = fit
    if method != "wald" and model.nobs * model.count > _MAX_WORK:
        local_fit, local_names = _fit_cropped(fit, model, spot)
    elif method == "rstar" and not fit.params["psi"] > fit.se["psi"]:
        # r* needs an interior maximum, and psi is nearly orthogonal to the spot parameters.
        local_fit = fit.holding({"psi": fit.params["psi"]})
    bounds = _compute_endpoints(local_fit, local_names, level, method, seed)
    if local_fit.model is not model:
        # Widen the intervals by the uncertainty of the parameters that were fixed.
        se_ratio = np.nan_to_num(
            fit.se[names].to_numpy() / local_fit.se[local_names].to_numpy(), nan=1.0
        )
        centre, limits = local_fit.params[local_names].to_numpy(), model.frame.compute_bounds(1)
        for side in ("lower", "upper"):
            widened = centre + (bounds[side].to_numpy() - centre) * se_ratio
            bounds[side] = np.clip(widened, limits[0][-3:], limits[1][-3:])
    return bounds.set_axis(pd.Index(SPOT_PARAMETERS))


def _compute_endpoints(
    fit: Fit, names: list[str], level: float, method: str, seed: int | None
) -> pd.DataFrame:
    try:
        bounds = fit.confint(names, level, cast(Method, method), seed=seed)[["lower", "upper"]]
    except NotApplicableError:
        if method != "rstar":
            raise
        bounds = pd.DataFrame(np.nan, names, ["lower", "upper"])
    bounds["method"] = method
    if method == "rstar" and (undefined := list(bounds.index[bounds.isna().any(axis=1)])):
        bounds.loc[undefined] = _compute_endpoints(fit, undefined, level, "profile", seed)
    return bounds


def _fit_cropped(fit: Fit, model: SpotModel, spot: int) -> tuple[Fit, list[str]]:
    """Fit the pixels near `spot`, with only it and its neighbours free. Also return its names."""
    theta = model.parameters.to_theta(fit.x)[0]
    spots, width = get_spots(theta), theta[WIDTH]
    distances = np.abs(spots[:, :2] - spots[spot, :2]).max(axis=1) / width
    kept = np.flatnonzero(distances < _CROP_RADIUS + SUPPORT_RADIUS)
    frame = model.frame.crop_around(spots[spot, :2], _CROP_RADIUS * width)
    start = replace_spots(theta, spots[kept])
    local = SpotModel(SpotSearch(frame, frame.counts[None], None), len(kept), start)
    is_fixed = np.append(
        np.ones(count_shared_parameters(len(theta)), bool),
        np.repeat(distances[kept] > _FREE_RADIUS, 3),
    )
    fixed = pd.Series(start, local.parameters.names)[is_fixed].to_dict()
    return local.fit(fixed=fixed), _get_parameter_names(int(np.searchsorted(kept, spot)))


def _get_parameter_names(spot: int) -> list[str]:
    return [f"{name}[{spot}]" for name in SPOT_PARAMETERS]
