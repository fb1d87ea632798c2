"""Marginal means (Searle, Speed and Milliken 1980), and contrasts among them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, pairwise
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from likewise.data.formula.factors import as_factor, format_level, is_text
from likewise.data.formula.records import list_columns
from likewise.errors import ModelError, TooLargeError, check_choice
from likewise.inference.output.tabulation import get_interval_label
from likewise.models.formula.base import LinearPredictorModel
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.models.formula.linear_inference import LinearInference
from likewise.models.formula.row_predictions import (
    LatentEffect,
    LinkScaleEstimate,
    RowPredictor,
    compute_row_critical_values,
)
from likewise.numerics.arrays import Array
from likewise.report.summary import Reportable, Summary, format_value

if TYPE_CHECKING:
    from likewise.inference.fit import Fit

OPTIONS = ("at", "scale", "level", "effects", "method")
_MAX_CELLS, _MAX_CONTRASTS, _MAX_NUMERIC_LEVELS = 200_000, 2_000, 12
_RATIO_LABELS = {"log": "ratio", "logit": "odds ratio"}


def compute_marginal_means(
    model: LinearPredictorModel,
    fit: Fit,
    factors: Sequence[str],
    at: Mapping[str, Any] | None = None,
    scale: str = "response",
    level: float = 0.95,
    effects: str = "zero",
    method: str = "auto",
) -> Means:
    """Average the predictors over the other factors equally, with covariates at their means."""
    check_choice("method", method, ["auto", "wald"])
    check_choice("scale", scale, ["response", "link"])
    check_choice("choice of effects", effects, ["zero", "average"])
    fixed, factors, at = model.fixed, list(dict.fromkeys(factors)), dict(at or {})
    exposures = list_columns(fixed.formula.offsets)
    axes = _build_grid_axes(fixed, factors, at)
    if (size := prod(map(len, axes.values()))) > _MAX_CELLS:
        raise TooLargeError(f"The factors have {size:,} combinations. Restrict them with at=.")
    grid = pd.MultiIndex.from_product([[0], *axes.values()], names=[None, *axes]).to_frame()
    other_columns = [name for name in axes if name not in factors]
    cells_per_mean = prod(len(axes[name]) for name in other_columns)

    def combine(values: Array) -> Array:
        return values.reshape(size // cells_per_mean, cells_per_mean, *values.shape[1:]).mean(
            axis=1
        )

    offsets = bool(set(exposures) & set(at))
    row_predictor = RowPredictor.build(fit, model, grid, offsets, combine)
    if effects == "average":
        row_predictor = replace(
            row_predictor, latent=_compute_population_effect(model, fit, grid, combine)
        )
    is_link_scale = scale == "link" or fixed.family.name == "ordinal"
    estimated = (
        row_predictor.predict_linear(errors=True)
        if is_link_scale
        else row_predictor.mean(errors=True)
    )
    labels = grid[factors].iloc[::cells_per_mean]
    index = labels.set_index(factors).index if factors else pd.Index(["overall"])

    metadata = {"Scale": "linear predictor" if is_link_scale else "response"}
    if "Reference" in model.summary_metadata:
        metadata["Reference"] = model.summary_metadata["Reference"]
    if averaged := [name for name in other_columns if len(axes[name]) > 1]:
        metadata["Averaged over"] = ", ".join(averaged)
    constant_columns = [
        n
        for n in other_columns
        if n not in averaged and (offsets or n in fixed.designs["e"].columns)
    ]
    if constant_columns:
        metadata["At"] = ", ".join(
            f"{name} = {format_value(axes[name][0])}" for name in constant_columns
        )
    notes = list(fit.status_messages)
    if exposures and not offsets:
        notes.append("The offset is zero, so these are per unit of exposure. Set it with at=.")
    if fixed.formula.has_latents and not (is_link_scale or fixed.family.link == "identity"):
        metadata["Random effects"] = "averaged over" if effects == "average" else "set to zero"
    if not row_predictor.is_estimable.all():
        notes.append("A mean that needs an empty cell or an aliased coefficient is not given.")
    return Means(fit, model, estimated, index, level, metadata, notes, method)


def _compute_population_effect(
    model: LinearPredictorModel, fit: Fit, grid: pd.DataFrame, combine: Callable[[Array], Array]
) -> LatentEffect:
    """Return the sd of the random effects in each mean, which is the same for every group."""
    if "effects" not in model.latent_options:
        raise ModelError("effects='average' applies to models with grouping terms.")
    formula, table = model.fixed.formula, model.fixed.table
    slope_columns = list_columns(part for g in formula.groups for term in g.terms for part in term)
    if missing := [name for name in slope_columns if name not in grid]:
        raise ModelError(f"To average over its random slope, make {missing[0]!r} a fixed term too.")
    rows = grid.assign(**{name: table[name].iloc[0] for name in table if name not in grid})
    effect = LatentEffect(*model.predict_latent_effect(fit, rows, effects="average", errors=True))
    assert effect.sd_jacobian is not None
    sd = np.asarray(effect.sd)
    pooled = np.sqrt(combine(sd**2))
    sd_jacobian = combine(sd[:, None] * effect.sd_jacobian) / np.maximum(pooled, 1e-300)[:, None]
    return LatentEffect(sd=pooled, sd_jacobian=sd_jacobian)


def _build_grid_axes(
    fixed: FixedEffectsModel, factors: Sequence[str], at: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the values of each column in the reference grid, with `factors` first."""
    designs = fixed.designs.values()
    names = fixed.columns
    factor_columns = list_columns(part for design in designs for part in design.encoder.factors)
    for name in (*factors, *at):
        check_choice("variable of the fixed terms", name, names)
    axes: dict[str, Any] = {}
    for name in dict.fromkeys([*factors, *names]):
        values = fixed.table[name]
        if name in at:
            axes[name] = [at[name]] if np.ndim(at[name]) == 0 else list(at[name])
            if not axes[name]:
                raise ModelError(f"at= gives no value for {name!r}.")
        elif name in factors or name in factor_columns or is_text(values) or values.dtype == bool:
            axes[name] = as_factor(values.dropna()).levels
            if name not in factor_columns and len(axes[name]) > _MAX_NUMERIC_LEVELS:
                raise ModelError(
                    f"{name!r} has many values ({len(axes[name]):,}). "
                    f"Select them with at={{{name!r}: [...]}}."
                )
        elif values.dtype.kind in "Mm":
            axes[name] = [values.mean()]
        else:
            is_observed = values.notna().to_numpy()
            weights = None if fixed.frequencies is None else fixed.frequencies[is_observed]
            axes[name] = [np.average(values[is_observed], weights=weights)]
    return axes


@dataclass(frozen=True, repr=False)
class Means(Reportable):
    """Marginal means, with their intervals in `table`."""

    fit: Fit
    model: LinearPredictorModel
    estimated: LinkScaleEstimate
    index: pd.Index
    level: float
    facts: Mapping[str, str]
    notes: Sequence[str]
    method: str = "auto"

    @cached_property
    def table(self) -> pd.DataFrame:
        inference = LinearInference(self.fit, self.model, self.estimated, self.method)
        df = inference.pivot.df
        table = inference.tabulate(compute_row_critical_values(self.level, df)).set_axis(self.index)
        table = table.assign(df=df) if np.isfinite(df).any() else table
        table.attrs.update(status=self.fit.status, notes=list(self.notes), method=inference.method)
        return table

    def summary(self) -> Summary:
        caption = (
            f"{100 * self.level:g}% {get_interval_label(self.table.attrs['method'])} intervals"
        )
        tables = {caption: self.table.rename(index=format_level)}
        return Summary(
            f"Marginal means of {self.model.description}", self.facts, tables, self.notes
        )

    def contrasts(
        self,
        which: str | Mapping[str, Sequence[float]] = "pairwise",
        by: str | None = None,
        adjust: str | None = None,
    ) -> Contrasts:
        """Compare the means on the link scale, within each level of `by`.

        `which` is "pairwise", "control" (each with the first), "consecutive", or weights by name.
        `adjust` is "tukey" (the default for pairs), "sidak" (for the rest) or "none".
        """
        adjust = adjust or ("tukey" if which == "pairwise" else "sidak")
        check_choice("adjustment", adjust, ["sidak", "none", *["tukey"] * (which == "pairwise")])
        cells = self.index.to_frame(index=False).map(format_level)
        if by is not None:
            check_choice("factor of these means", by, cells.columns)
        parts = list(cells.groupby(by, sort=False)) if by else [("", cells)]
        tables = {}
        for key, part in parts:
            labels = [" ".join(row) for row in part.drop(columns=by or []).to_numpy()]
            weights = _build_contrast_weights(
                which, labels, " / " if self.estimated.link in _RATIO_LABELS else " - "
            )
            tables[key] = self._tabulate_contrasts(
                weights, part.index.to_numpy(), adjust, len(parts)
            )
            method = tables[key].attrs["method"]
        table = pd.concat(tables, names=[by]) if by else tables[""]
        table.attrs.update(status=self.fit.status, notes=list(self.notes), method=method)
        link = self.estimated.link
        scale = _RATIO_LABELS.get(
            link, "difference" + ("" if link == "identity" else f", {link} scale")
        )
        metadata = {**self.facts, "Estimate": scale, "Adjustment": adjust}
        caption = f"{100 * self.level:g}% {get_interval_label(method)} intervals and tests"
        title = f"Contrasts in {self.model.description}"
        return Contrasts(table, Summary(title, metadata, {caption: table}, self.notes))

    def _tabulate_contrasts(
        self, weights: pd.DataFrame, rows: Array, adjust: str, family_count: int
    ) -> pd.DataFrame:
        matrix, means = weights.to_numpy(), self.estimated
        assert means.gradient is not None
        with np.errstate(invalid="ignore"):
            value = np.where(matrix != 0, matrix * means.value[rows], 0).sum(axis=1)
        gradient = matrix @ np.nan_to_num(means.gradient[rows])
        contrast = LinkScaleEstimate(
            value, "log" if means.link in _RATIO_LABELS else "identity", gradient
        )
        inference = LinearInference(self.fit, self.model, contrast, self.method, family_count)
        statistic, df = inference.compute_statistics(), inference.pivot.df
        count = max(1, int(np.isfinite(value).sum())) if adjust != "none" else 1
        if adjust == "tukey" and count > 1:
            critical, pvalue = _compute_tukey_adjustment(
                statistic, int((~np.isnan(means.value[rows])).sum()), df, self.level
            )
        else:
            critical = compute_row_critical_values(self.level ** (1 / count), df)
            unadjusted = 2 * special.stdtr(np.minimum(df, 1e15), -np.abs(statistic))
            pvalue = -np.expm1(special.xlog1py(count, -unadjusted))
        table = inference.tabulate(critical).assign(statistic=statistic, pvalue=pvalue)
        table.attrs["method"] = inference.method
        return (table.assign(df=df) if np.isfinite(df).any() else table).set_axis(weights.index)


@dataclass(frozen=True, repr=False)
class Contrasts(Reportable):
    """Comparisons of marginal means, with their intervals and tests in `table`."""

    table: pd.DataFrame
    _summary: Summary

    def summary(self) -> Summary:
        return self._summary


def _build_contrast_weights(which: Any, labels: Sequence[str], operator: str) -> pd.DataFrame:
    count = len(labels)
    if isinstance(which, Mapping):
        if not which or any(np.shape(row) != (count,) for row in which.values()):
            raise ModelError(f"Each contrast needs {count} weights, for: {', '.join(labels)}.")
        return pd.DataFrame(np.array(list(which.values()), float), pd.Index(which, name="contrast"))
    pairs = {
        "pairwise": combinations(range(count), 2),
        "control": ((k, 0) for k in range(1, count)),
        "consecutive": (pair[::-1] for pair in pairwise(range(count))),
    }
    check_choice("set of contrasts", which, pairs)
    if count < 2:
        raise ModelError(f"which={which!r} has nothing to compare: there is only one mean.")
    if (count * (count - 1) // 2 if which == "pairwise" else count) > _MAX_CONTRASTS:
        raise TooLargeError(
            f"which={which!r} gives more than {_MAX_CONTRASTS:,} contrasts. Use by= or 'control'."
        )
    first, second = np.array(list(pairs[which])).T
    names = [labels[i] + operator + labels[j] for i, j in zip(first, second, strict=True)]
    identity = np.eye(count)
    return pd.DataFrame(identity[first] - identity[second], pd.Index(names, name="contrast"))


def _compute_tukey_adjustment(
    statistic: Array, mean_count: int, df: Array | float, level: float
) -> tuple[Array, Array]:
    from scipy.stats import studentized_range

    # Each quantile takes about 0.1 s, so interpolate its logarithm, nearly linear in 1 / df.
    with np.errstate(divide="ignore"):
        nodes = np.unique(1 / np.round(df, 2))
        nodes = nodes if len(nodes) <= 8 else np.linspace(nodes[0], nodes[-1], 8)
        log_quantiles = np.log(studentized_range.ppf(level, mean_count, 1 / nodes) / np.sqrt(2))
    critical = np.exp(np.interp(1 / df, nodes, log_quantiles))
    tail = studentized_range.sf(np.sqrt(2) * np.abs(statistic), mean_count, df)
    # The integral has an absolute error, so the Bonferroni bound is more accurate below 1e-9.
    bound = mean_count * (mean_count - 1) * special.stdtr(np.minimum(df, 1e15), -np.abs(statistic))
    return critical, np.where(bound < 1e-9, bound, tail)
