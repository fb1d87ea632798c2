"""The data for a field's map, variogram and leave-one-out plots."""

from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from likewise.data.tables import as_frame, select_complete_rows
from likewise.distributions.kernels.space import find_distinct_points
from likewise.errors import ModelError, NotApplicableError
from likewise.models.formula.fields.base import FieldModelBase
from likewise.models.formula.fields.prediction import estimate_field, get_latent_columns
from likewise.numerics.arrays import Array
from likewise.numerics.neighbours import build_kd_tree, query_nearest
from likewise.numerics.parallel import make_rng
from likewise.report.plots import field_plots

if TYPE_CHECKING:
    from likewise.inference.fit import Fit

_MAX_VARIOGRAM_ROWS, _BIN_COUNT, _SIMULATION_COUNT, _GRID_CELL_COUNT = 1000, 14, 99, 6400


def plot_map(fit: Fit, data: Any = None, time: Any = None, **options: Any) -> Figure:
    """Map predictions and errors at the rows of `data`, or the field over the whole region."""
    model = cast(FieldModelBase, fit.model)
    space = model.space
    dim = len(space.names) - space.timed
    if dim > 2:
        raise NotApplicableError(f"A map has one or two dimensions, and this field has {dim}.")
    if time is not None and not (space.timed and data is None):
        raise ModelError("time= is for a field in space and time, mapped without data=.")
    sites = np.array(space.coordinates(model.fixed.table))
    if data is not None:
        table = as_frame(data)
        table = table.iloc[select_complete_rows(table, get_latent_columns(model)).rows]
        if model.fixed.family.name == "ordinal":
            options = {"scale": "link"} | options
        frame = fit.predict(table, interval="confidence", **options)
        locations, values = (
            np.array(space.coordinates(table)),
            frame[["estimate", "se"]].to_numpy().T,
        )
        label = f"Predicted {model.observations.name}"
    elif options:
        raise ModelError(f"{next(iter(options))}= applies to a map of predictions. Give data=.")
    else:
        locations, label = _make_grid(find_distinct_points(sites[:dim].T)[0].T), "Field"
        if space.timed:
            time_row = model.fixed.table.iloc[[sites[-1].argmax()]]
            if time is not None:
                time_row = time_row.assign(**dict.fromkeys(space.columns[-1].columns, time))
            locations = np.vstack(
                [locations, np.repeat(space.coordinates(time_row)[-1], locations.shape[1])]
            )
            time_label = str(time_row[space.columns[-1].columns[0]].iloc[0]).removesuffix(
                " 00:00:00"
            )
            label += f" at {space.names[-1]} = {time_label}"
        values = estimate_field(model, fit, space.embed(list(locations)))
    aspect = 1 / np.cos(np.radians(sites[1].mean())) if space.sphere else 1.0
    plot_aspect = aspect if model.covariance.kernel.isotropic or space.timed else "auto"
    return field_plots.plot_surface(
        locations[:dim], values, sites[:dim], space.names, label, plot_aspect
    )


def _make_grid(sites: Array) -> Array:
    """Return grid points (dim, n) that cover `sites`, omitting those far from every site."""
    spans = np.ptp(sites, axis=1) + 1e-9 * np.ptp(sites)
    side_count = 400 if len(sites) == 1 else int(_GRID_CELL_COUNT**0.5)
    axes = [np.linspace(-0.03, 1.03, side_count)] * len(sites)
    unit_grid = np.array(np.meshgrid(*axes)).reshape(len(sites), -1).T
    scaled = (sites.T - sites.min(axis=1)) / spans
    distances = np.linalg.norm(
        scaled[query_nearest(build_kd_tree(scaled), unit_grid, 1)[:, 0]] - unit_grid, axis=1
    )
    is_near = distances < (np.inf if len(sites) == 1 else max(0.1, 1.5 * len(scaled) ** -0.5))
    return (unit_grid[is_near] * spans + sites.min(axis=1)).T


def plot_variogram(fit: Fit, seed: int | None = 0) -> Figure:
    """Plot the semivariance of the residuals and that of data simulated from the fit."""
    table = compute_variogram(fit, seed)
    unit = " (km)" * cast(FieldModelBase, fit.model).space.sphere
    return field_plots.plot_variogram(table, f"Distance{unit}", fit.model.description)


def compute_variogram(fit: Fit, seed: int | None = 0) -> pd.DataFrame:
    """Tabulate observed and simulated residual semivariances by distance and lag."""
    model, rng = cast(FieldModelBase, fit.model), make_rng(seed)
    space, covariance_x = model.space, fit.x[model.covariance_slice]
    rows = rng.permutation(len(space.points))
    if space.timed:  # Short lags need rows that are close in time.
        time_distance = np.abs(space.points[rows, -1] - np.median(space.points[:, -1]))
        time_threshold = np.unique(time_distance)[:3].max()
        rows = rows[np.argsort(np.maximum(time_distance, time_threshold), kind="stable")]
    rows = rows[:_MAX_VARIOGRAM_ROWS]
    first, second = np.triu_indices(len(rows), 1)
    delta = (space.points[rows[first]] - space.points[rows[second]]).T
    distance, lag = space.distance(delta), np.zeros(len(first))
    if space.timed:
        step = model.covariance.kernel.extents["time_range"].spacing
        step *= max(1, delta[-1].max() / 20 // step)
        lag = step * np.round(np.abs(delta[-1]) / step)
    is_used = (distance <= distance.max() / 2) & np.isin(lag, np.unique(lag)[:3])
    first, second = first[is_used], second[is_used]
    # Use narrower bins at short distances, which determine the variogram's shape.
    band = np.ceil(_BIN_COUNT * (2 * distance[is_used] / distance.max()) ** 0.75)
    pairs = pd.DataFrame({"lag": lag[is_used], "band": band, "distance": distance[is_used]})
    grouped = pairs.groupby(["lag", "band"])
    codes = grouped.ngroup().to_numpy()
    table = grouped["distance"].agg(distance="mean", pairs="size")

    fixed = model.fixed.take(rows)

    def compute_semivariance(response: Any) -> Array:
        residuals = model.compute_working_residuals(response, fit.x)
        squares = (residuals[first] - residuals[second]) ** 2
        return np.bincount(codes, squares) / (2 * table["pairs"].to_numpy())

    eigenvalues, eigenvectors = np.linalg.eigh(
        model.covariance.take(rows).build_matrices(covariance_x, 1)[0]
    )
    fields = (
        rng.standard_normal((_SIMULATION_COUNT, len(rows)))
        @ (eigenvectors * np.sqrt(np.fmax(eigenvalues, 0))).T
    )
    responses = model.draw_responses(fixed, fit.x, fields, rng)
    simulated = np.array([compute_semivariance(fixed.with_response(y)) for y in responses])
    table["observed"], table["model"] = compute_semivariance(fixed), simulated.mean(axis=0)
    table["lower"], table["upper"] = np.quantile(simulated, [0.025, 0.975], axis=0)
    return table[table["pairs"] >= min(5, table["pairs"].max())].reset_index().drop(columns="band")


def plot_leave_one_out(fit: Fit, seed: int | None = 0) -> Figure:
    """Plot responses against their leave-one-out predictions, and the standardised errors."""
    model = cast(FieldModelBase, fit.model)
    is_ordinal = model.fixed.family.name == "ordinal"
    predicted = fit.predict(leave_out=True, scale="link" if is_ordinal else "response").to_numpy()
    response = model.fixed.response
    observed = response.y if response.trials is None else response.y / response.trials
    residuals = fit.residuals(seed).to_numpy()
    return field_plots.plot_leave_one_out(
        predicted, observed, residuals, response.name, not is_ordinal
    )
