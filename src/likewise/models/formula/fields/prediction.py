"""Kriging, conditional simulation and leave-one-out prediction for field models."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, hstack

from likewise.data.formula.records import list_columns
from likewise.data.tables import as_frame, select_complete_rows
from likewise.distributions.kernels.space import find_distinct_points
from likewise.errors import (
    ModelError,
    NotApplicableError,
    TooLargeError,
    check_choice,
    check_integer,
    check_options,
)
from likewise.likelihoods.latent_terms import TermPosterior
from likewise.models.formula import prediction
from likewise.models.formula.fields.base import FieldModelBase
from likewise.models.formula.row_predictions import LatentEffect, RowPredictor
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng

if TYPE_CHECKING:
    from likewise.inference.fit import Fit

_OPTIONS = (*prediction.OPTIONS, "draws", "seed", "leave_out")
_MAX_CELLS = 2e8


def predict(model: FieldModelBase, fit: Fit, data: Any, **options: Any) -> pd.Series | pd.DataFrame:
    """Return predictions at `data`, conditional draws (`draws=`) or leave-one-out predictions."""
    check_options(options, _OPTIONS, "option of predict")
    draws, seed = options.pop("draws", None), options.pop("seed", None)
    leave_out = bool(options.pop("leave_out", False))
    if leave_out and (data is not None or draws is not None):
        raise ModelError("leave_out=True predicts the fitted rows, and takes no data or draws.")
    if not leave_out:
        data = model.table if data is None else as_frame(data)
    model = model.prepare_prediction(fit.x)
    if draws is not None:
        check_options(options, ["scale", "seed"], "option of predict with draws=")
        return _draw_surfaces(model, fit, data, draws, seed, **options)

    def predict_rows(averaged: bool) -> pd.Series | pd.DataFrame:
        latent = {"leave_out": leave_out, "averaged": averaged}
        return prediction.predict(model, fit, data, latent, **options)

    # Estimates average over the field's posterior; intervals cover its posterior error.
    is_linear = options.get("scale") == "link" or model.fixed.family.link == "identity"
    if options.get("interval") is None:
        return predict_rows(averaged=True)
    frame = predict_rows(averaged=False)
    if not is_linear or options.get("above") is not None or options.get("quantile"):
        estimates = [name for name in frame if name.endswith("estimate")]
        frame[estimates] = predict_rows(averaged=True)[estimates].to_numpy()
    return frame


def predict_field_effect(
    model: FieldModelBase, fit: Fit, table: pd.DataFrame, leave_out: bool, averaged: bool
) -> LatentEffect:
    """Return the latent effect for `table`, with NaN where coordinates or groups are missing."""
    coefficient_count, jacobian = model.covariance_slice.start, np.zeros((len(table), len(fit.x)))
    new_group_variance = np.zeros(len(table))
    if leave_out:
        shift, error = model.compute_leave_one_out(fit.x)
        # The coefficients are treated as fixed, so cancel their contribution to the error.
        jacobian[:, model.fixed.mean.columns] = -np.asarray(model.fixed.mean.matrix)
    else:
        shift, error = np.full(len(table), np.nan), np.zeros(len(table))
        sample = select_complete_rows(table, get_latent_columns(model))
        loadings, new_group_variance[sample.rows] = _compute_group_loadings(
            model, fit.x, sample.table
        )
        kriged = model.posterior(fit).predict(model.space.locate(sample.table), loadings)
        shift[sample.rows], error[sample.rows] = kriged.mean, np.sqrt(kriged.variance)
        jacobian[sample.rows, :coefficient_count] = kriged.jacobian
    if averaged:
        return LatentEffect(shift, np.sqrt(new_group_variance + error**2), 0.0, jacobian)
    return LatentEffect(shift, np.sqrt(new_group_variance), error, jacobian)


def get_latent_columns(model: FieldModelBase) -> list[str]:
    """Return the names of the coordinate and grouping columns."""
    formula = model.fixed.formula
    grouped = (part for g in formula.groups for term in (*g.terms, g.factors) for part in term)
    return list_columns([*model.space.columns, *grouped])


def _compute_group_loadings(
    model: FieldModelBase, x: Array, table: pd.DataFrame
) -> tuple[csr_array, Array]:
    """Return the loadings of the fitted groups, and the variance that new groups add."""
    groups = [
        (group.encode_rows(table), group_x)
        for group, group_x in model.covariance.split_by_group(x[model.covariance_slice])
    ]
    loadings = [
        csr_array((len(table), 0)),
        *(group.build_loadings(group_x) for group, group_x in groups),
    ]
    new_group_variance = np.zeros(len(table))
    for group, group_x in groups:
        new_group_variance += np.square(group.build_new_level_loadings(group_x)).sum(axis=1)
    return hstack(loadings, format="csr"), new_group_variance


def _draw_surfaces(
    model: FieldModelBase,
    fit: Fit,
    data: pd.DataFrame,
    count: int,
    seed: int | None,
    scale: str = "response",
) -> pd.DataFrame:
    """Return joint draws of the noise-free surface, including the error of the coefficients."""
    check_choice("scale", scale, ["response", "link"])
    check_integer("draws", count, 1)
    if count * max(len(data), model.support_covariance.size) > _MAX_CELLS:
        raise TooLargeError(f"draws={count:,} times the row count exceeds {_MAX_CELLS:.0g}.")
    if scale == "response" and model.fixed.family.name == "ordinal":
        raise NotApplicableError("An ordinal surface has no mean. Use scale='link'.")
    required_columns = model.fixed.columns
    sample, rng = (
        select_complete_rows(data, [*required_columns, *get_latent_columns(model)]),
        make_rng(seed),
    )
    table, covariance_x = sample.table, fit.x[model.covariance_slice]
    latent = predict_field_effect(model, fit, table, leave_out=False, averaged=False)
    row_predictor = replace(RowPredictor.build(fit, model, table), latent=latent)
    centre = row_predictor.predict_linear(errors=True)
    parameter_errors = rng.multivariate_normal(
        0 * fit.x, fit.working_covariance, count, check_valid="ignore"
    ).T
    loadings = _compute_group_loadings(model, fit.x, table)[0]
    draws = model.posterior(fit).draw_deviations(model.space.locate(table), loadings, count, rng)
    draws += np.asarray(centre.gradient) @ parameter_errors
    for group, coordinates in model.covariance.split_by_group(covariance_x):
        draws += group.draw_new_level_effects(coordinates, table, count, rng)
    if scale == "link":
        draws += centre.value[:, None]
    else:
        draws = (
            row_predictor.build_distribution(
                {**row_predictor.values, "e": row_predictor.values["e"] + draws.T}, {}
            )
            .mean()
            .T
        )
    return sample.align_to_input(pd.DataFrame(draws).add_prefix("sim_"), data)


def estimate_field(model: FieldModelBase, fit: Fit, points: Array) -> Array:
    """Return the field's estimate at `points`, and its se including the coefficients' error."""
    posterior, coefficient_count = model.posterior(fit), model.covariance_slice.start
    kriged = posterior.predict(points, csr_array((len(points), len(posterior.effects))))
    jacobian = kriged.jacobian
    variance = kriged.variance + np.einsum(
        "ij,ij->i",
        jacobian @ fit.working_covariance[:coefficient_count, :coefficient_count],
        jacobian,
    )
    return np.array([kriged.mean, np.sqrt(variance)])


def tabulate_latents(model: FieldModelBase, fit: Fit) -> pd.DataFrame:
    """Tabulate the field at each distinct site, followed by the effect of each group."""
    sites, site = find_distinct_points(model.space.points)
    first_indices = np.unique(site, return_index=True)[1]
    frame = model.fixed.table.iloc[first_indices][list_columns(model.space.columns)].reset_index(
        drop=True
    )
    frame["estimate"], frame["se"] = estimate_field(model, fit, sites)
    if not model.covariance.groups:
        return frame
    coefficient_count, effects = model.covariance_slice.start, model.posterior(fit).effects
    frames = [frame.assign(term="field")]
    for group, group_x in model.covariance.split_by_group(fit.x[model.covariance_slice]):
        table, effects = np.split(effects, [group.size])
        table = table.reshape(group.term.count, group.term.width, -1)
        jacobian, root = table[..., 1 : 1 + coefficient_count], table[..., 1 + coefficient_count :]
        covariance = (
            jacobian @ fit.working_covariance[:coefficient_count, :coefficient_count] @ jacobian.mT
            + root @ root.mT
        )
        estimates = group.term.tabulate_effects(group_x, TermPosterior(table[..., 0], covariance))
        frames.append(estimates.assign(term=group.term.label))
    return pd.concat(frames, ignore_index=True)
