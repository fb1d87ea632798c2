"""Means, totals, ratios and quantiles of a population, from a survey of it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from likewise.data.formula.expressions import Expression
from likewise.data.formula.factors import (
    as_factor,
    check_numbers_as_text,
    format_level,
    is_text,
    require_numeric,
)
from likewise.data.formula.matrices import encode_groups
from likewise.data.formula.records import list_columns
from likewise.data.survey.replicates import MAX_REPLICATE_WEIGHTS
from likewise.data.survey.structure import Survey
from likewise.data.tables import select_complete_rows
from likewise.errors import DataError, ModelError, TooLargeError, check_choice
from likewise.models.wrappers.survey.results import QUANTILE_METHODS, CellEstimates, Description
from likewise.numerics.arrays import Array
from likewise.numerics.reference_distributions import compute_critical_value

#: Woodruff's interval needs this many effective rows beyond the quantile, and a centre that is
#: within this many standard errors of the probability. Otherwise "auto" takes the score interval.
_MIN_TAIL_ROWS, _MAX_CENTRE_SHIFT = 10, 0.5


class _Cell(NamedTuple):
    """One variable in one group."""

    survey: Survey
    rows: Array
    names: list[str]
    #: Shape (names, rows).
    values: Array
    divisor: Array


def estimate_means(
    survey: Survey, table: pd.DataFrame, variables: Any, by: Any, shares: bool = False
) -> Description:
    """Estimate means, or the share of each level. `shares` requests intervals within [0, 1]."""
    title = "Proportions" if shares else "Means"
    methods = ("logit", "beta", "wald") if shares else ("wald",)
    return _estimate_cells(
        title, _estimate_ratio, survey, table, variables, by, shares=shares, methods=methods
    )


def estimate_totals(survey: Survey, table: pd.DataFrame, variables: Any, by: Any) -> Description:
    """Estimate totals, or the count of each level."""
    return _estimate_cells("Totals", _estimate_total, survey, table, variables, by)


def estimate_ratios(
    survey: Survey, table: pd.DataFrame, variables: Any, denominator: str, by: Any
) -> Description:
    """Estimate the ratio of the total of each of `variables` to that of `denominator`."""
    return _estimate_cells("Ratios", _estimate_ratio, survey, table, variables, by, denominator)


def estimate_quantiles(
    survey: Survey, table: pd.DataFrame, variables: Any, probabilities: Any, by: Any, method: str
) -> Description:
    """Estimate quantiles. `method` is the default for intervals, which give the standard errors."""
    check_choice("method", method, QUANTILE_METHODS)
    quantile_levels = np.atleast_1d(probabilities)
    if quantile_levels.dtype.kind not in "iuf" or not (
        quantile_levels.size and ((quantile_levels >= 0) & (quantile_levels <= 1)).all()
    ):
        raise ModelError(f"A quantile needs probabilities from 0 to 1, not {probabilities!r}.")
    methods = list(dict.fromkeys([method, *QUANTILE_METHODS]))
    estimate = partial(_estimate_quantile, np.ravel(quantile_levels), method)
    return _estimate_cells(
        "Quantiles", estimate, survey, table, variables, by, allow_factors=False, methods=methods
    )


def _estimate_cells(
    title: str,
    estimate: Callable[[_Cell], CellEstimates],
    survey: Survey,
    table: pd.DataFrame,
    variables: Any,
    by: Any,
    denominator: str | None = None,
    shares: bool = False,
    allow_factors: bool = True,
    methods: Sequence[str] = ("wald",),
) -> Description:
    """Apply `estimate` to each variable and group, on all rows where the variable is present."""
    grouping = [] if by is None else _parse_expressions(table, by)
    divisors = [] if denominator is None else _parse_expressions(table, [denominator])
    domain, results, notes = survey.rows, [], list[str]()
    for variable in _parse_expressions(table, variables):
        required_columns = list_columns([variable, *divisors, *grouping])
        inside = (
            table.filter(required_columns).iloc[domain]
            if set(required_columns) <= set(table)
            else table
        )
        sample = select_complete_rows(inside, required_columns)
        names, values = _encode_variable(variable, sample.table, shares, allow_factors)
        divisor = (
            divisors[0].evaluate_numeric(sample.table) if divisors else np.ones(len(sample.rows))
        )
        names = [f"{name}/{divisors[0].label}" for name in names] if divisors else names
        for group, indices in _split_by_group(grouping, sample.table):
            cell = _Cell(
                survey, domain[sample.rows[indices]], names, values[:, indices], divisor[indices]
            )
            results.append(replace(estimate(cell), group=group))
        notes += sample.notes
    return Description(
        title, results, survey.df(domain), survey.get_summary_metadata(domain), notes, methods
    )


def _parse_expressions(table: pd.DataFrame, specification: Any) -> list[Expression]:
    texts = (
        list(specification)
        if isinstance(specification, list | tuple | pd.Index)
        else [specification]
    )
    if not texts or not all(isinstance(text, str) for text in texts):
        raise ModelError(
            f"Name a column, an expression or a list of them, not {specification!r:.60}."
        )
    results = [
        Expression.from_column(t) if t in table else Expression.parse(t, table.columns)
        for t in texts
    ]
    if not all(part.columns for part in results):
        raise ModelError(
            f"{specification!r} must read a column. To count people, add a column of ones."
        )
    return list(dict.fromkeys(results))


def _encode_variable(
    variable: Expression, table: pd.DataFrame, shares: bool, allow_factors: bool
) -> tuple[list[str], Array]:
    """Return the names and values of a numeric variable, or of an indicator for each level."""
    values, label = variable.evaluate(table), variable.label
    if not (allow_factors and is_text(values)):
        values = require_numeric(values, label)
        if not shares or np.isin(values, (0, 1)).all():
            return [label], values[None]
        if (values % 1).any():
            raise DataError(f"{label!r} is a measurement. Use mean, or a condition: '{label} > 0'.")
    factor = as_factor(values)
    if getattr(values, "dtype", "category") != "category" and is_text(values):
        check_numbers_as_text(factor, label, f"If they are labels, write C({label}).")
    if len(factor.levels) * len(table) > MAX_REPLICATE_WEIGHTS / 4:
        raise TooLargeError(f"{label!r} has {len(factor.levels):,} levels, which is too many.")
    indicators = factor.codes == np.arange(len(factor.levels))[:, None]
    return [f"{label}[{format_level(level)}]" for level in factor.levels], indicators.astype(float)


def _split_by_group(
    grouping: list[Expression], table: pd.DataFrame
) -> Iterator[tuple[str | None, Any]]:
    if not grouping:
        yield None, slice(None)
        return
    factor = encode_groups(tuple(grouping), table)
    order = np.argsort(factor.codes, kind="stable")
    members = np.split(order, np.cumsum(np.bincount(factor.codes))[:-1])
    yield from zip(map(format_level, factor.levels), members, strict=True)


def _estimate_total(cell: _Cell) -> CellEstimates:
    survey, rows, weights = cell.survey, cell.rows, cell.survey.weights[cell.rows]
    weighted = cell.values * weights
    compute_covariance_root = partial(survey.compute_deviations, weighted, rows)
    return _make_cell_estimates(cell, weighted.sum(axis=1), compute_covariance_root, cell.values)


def _estimate_ratio(cell: _Cell) -> CellEstimates:
    survey, rows, weights = cell.survey, cell.rows, cell.survey.weights[cell.rows]
    total = cell.divisor @ weights
    if not total:
        raise DataError(f"The denominator of {cell.names[0]} has an estimated total of zero.")
    # Both totals are summed alike, so that the share of a level that every row has is exactly 1.
    estimates = np.array([values @ weights for values in cell.values]) / total
    influence = (cell.values - np.outer(estimates, cell.divisor)) / total

    def compute_covariance_root() -> Array:
        if survey.replicates is None:
            return survey.compute_deviations(influence * weights, rows)
        sums = survey.replicates.compute_totals(np.vstack([cell.values, cell.divisor]), rows)
        with np.errstate(all="ignore"):
            return survey.replicates.compute_deviations(sums[:-1] / sums[-1], estimates)

    return _make_cell_estimates(cell, estimates, compute_covariance_root, influence)


def _make_cell_estimates(
    cell: _Cell, estimates: Array, compute_covariance_root: Callable[[], Array], influence: Array
) -> CellEstimates:
    weights, n = cell.survey.weights[cell.rows], len(cell.rows)
    total = weights.sum()
    centred = influence - (influence @ weights)[:, None] / total
    srs_variance = (
        total * (centred**2 @ weights) / (n - 1) if n > 1 else np.full(len(estimates), np.nan)
    )
    se = np.linalg.norm(compute_covariance_root(), axis=1)
    return CellEstimates(
        cell.names,
        estimates,
        se,
        compute_covariance_root,
        cell.survey.df(cell.rows),
        n,
        total,
        srs_variance,
    )


def _estimate_quantile(quantile_levels: Array, default_method: str, cell: _Cell) -> CellEstimates:
    """Estimate quantiles. Both interval methods invert an interval for the CDF at the quantile."""
    (y,), weights = cell.values, cell.survey.weights[cell.rows]
    order = np.argsort(y)
    # Linear calibration can make weights negative, and the CDF is then not monotone.
    cdf = np.maximum.accumulate(np.cumsum(weights[order]) / weights.sum())

    def inverse(p: Array) -> Array:
        quantile_values = y[order[np.minimum(np.searchsorted(cdf, p - 1e-12), len(y) - 1)]]
        return np.select([np.isnan(p), p < 0, p > 1], [np.nan, -np.inf, np.inf], quantile_values)

    estimates = inverse(quantile_levels)
    names = [f"{cell.names[0]}[{area:g}]" for area in quantile_levels]
    cdf_estimates = _estimate_ratio(
        cell._replace(names=names, values=1.0 * (y <= estimates[:, None]))
    )
    effective_rows = weights.sum() ** 2 / (weights @ weights)
    is_sparse = effective_rows * np.minimum(quantile_levels, 1 - quantile_levels) < _MIN_TAIL_ROWS
    # Woodruff's interval is centred on the top of the step that the estimate makes in `cdf`.
    is_off_centre = cdf_estimates.estimates - quantile_levels > _MAX_CENTRE_SHIFT * cdf_estimates.se
    is_upper = (quantile_levels > 0.5)[:, None]

    @cache
    def estimate_tail() -> CellEstimates:
        """Return the share of the nearer tail, including the rows at the estimate."""
        inside = np.where(is_upper, y >= estimates[:, None], y <= estimates[:, None])
        return _estimate_ratio(cell._replace(names=names, values=1.0 * inside))

    def select_score(method: str | None) -> Array:
        method = method or default_method
        return (
            is_sparse | is_off_centre
            if method == "auto"
            else np.full(len(quantile_levels), method == "score")
        )

    def interval(level: float, method: str | None = None) -> tuple[Array, Array]:
        centre, se, is_score = cdf_estimates.estimates, cdf_estimates.se, select_score(method)
        if is_score.any():
            score_se = _compute_null_se(quantile_levels, estimate_tail(), effective_rows)
            centre, se = (
                np.where(is_score, quantile_levels, centre),
                np.where(is_score, score_se, se),
            )
        half_width = compute_critical_value(level, cdf_estimates.df) * se
        lower, upper = inverse(centre - half_width), inverse(centre + half_width)
        lower[is_score & (quantile_levels == 0)], upper[is_score & (quantile_levels == 1)] = (
            -np.inf,
            np.inf,
        )
        return lower, upper

    lower, upper = interval(0.95)
    se = (upper - lower) / (2 * compute_critical_value(0.95, cdf_estimates.df))

    def compute_covariance_root() -> Array:
        deviations = cdf_estimates.compute_covariance_root()
        if (is_reflected := select_score(None)[:, None] & is_upper).any():
            deviations = np.where(
                is_reflected, -estimate_tail().compute_covariance_root(), deviations
            )
        norms = np.linalg.norm(deviations, axis=1)
        return np.divide(se, norms, out=np.zeros(len(se)), where=norms > 0)[:, None] * deviations

    srs_variance = np.full(len(se), np.nan)
    return replace(
        cdf_estimates,
        estimates=estimates,
        se=se,
        compute_covariance_root=compute_covariance_root,
        srs_variance=srs_variance,
        interval=interval,
    )


def _compute_null_se(quantile_levels: Array, tail: CellEstimates, effective_rows: float) -> Array:
    """Return the standard error of a share equal to `areas`, at the design effect of `tail`."""
    binomial = tail.estimates * (1 - tail.estimates)
    fallback = np.full(len(quantile_levels), 1 / effective_rows)
    inverse_size = np.divide(tail.se**2, binomial, out=fallback, where=binomial > 1e-12)
    return np.sqrt(quantile_levels * (1 - quantile_levels) * inverse_size)
