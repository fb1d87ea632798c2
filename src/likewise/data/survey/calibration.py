"""Weights adjusted to meet known population totals (Deville and Sarndal 1992)."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from likewise.data.formula.factors import as_factor, format_level, require_numeric
from likewise.data.tables import get_column
from likewise.errors import DataError, ModelError
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, maximize, vectorize_objective


@dataclass(frozen=True)
class Margins:
    """Population totals, and the sparse matrix of the corresponding calibration variables."""

    names: list[str]
    totals: Array
    #: Each row has one entry for each margin. Their columns and values: (rows, margins).
    columns: Array
    values: Array

    @cached_property
    def matrix(self) -> Any:
        return _build_sparse_matrix(self.columns, self.values)


@dataclass(frozen=True)
class Calibration:
    """One calibration step: its variables, and the weights before and after it."""

    columns: Array
    values: Array
    before: Array
    after: Array

    @cached_property
    def _regression(self) -> tuple[Any, Array]:
        matrix = _build_sparse_matrix(self.columns, self.values)
        gram = _compute_gram_matrix(matrix, self.before)
        size = np.outer(*[np.sqrt(np.abs(gram.diagonal()))] * 2)
        return matrix, np.linalg.pinv(gram / size, 1e-12, hermitian=True) / size

    def compute_residuals(self, weighted: Array) -> Array:
        """Regress `weighted` (variables, rows) on the calibration variables; return residuals."""
        matrix, inverse = self._regression
        weight_ratios = np.divide(
            self.before, self.after, out=np.zeros(len(self.after)), where=self.after != 0
        )
        coefficients = inverse @ (matrix.T @ (weighted * weight_ratios).T)
        return weighted - (matrix @ coefficients).T * self.after


def read_margins(
    table: pd.DataFrame, rows: Array, totals: Any, population: float | None = None
) -> Margins:
    """Build the calibration variables on `rows`.

    `totals` maps a column to its total, or a column or tuple of columns to counts by level.
    """
    if not isinstance(totals, Mapping) or not (totals or population):
        raise ModelError("Give totals by column, as in {'income': 5e6, 'sex': {'f': 52, 'm': 48}}.")
    names: list[str] = []
    population_totals: list[float] = []
    count = len(totals) + (population is not None)
    columns, values = np.zeros((len(table), count), np.intp), np.zeros((len(table), count))
    sizes = (
        {} if population is None else {"population=": _to_finite_float("population", population)}
    )
    for k, (key, total) in enumerate(totals.items()):
        if hasattr(total, "items"):
            codes, counts = read_counts(table, rows, key, total)
            columns[rows, k], values[rows, k] = len(names) + codes, 1
            names += [f"{key!r} = {level}" for level in counts]
            population_totals += counts.values()
            sizes[repr(key)] = sum(counts.values())
        else:
            columns[rows, k], values[rows, k] = (
                len(names),
                read_calibration_column(table, rows, key),
            )
            names.append(repr(key))
            population_totals.append(_to_finite_float(key, total))
    if population is not None:
        columns[rows, -1], values[rows, -1] = len(names), 1
        names.append("the population")
        population_totals.append(population)
    if sizes and max(sizes.values()) - min(sizes.values()) > 1e-8 * max(sizes.values()):
        details = ", ".join(f"{name} gives {size:,.10g}" for name, size in sizes.items())
        raise DataError(f"The margins disagree on the size of the population: {details}.")
    return Margins(names, np.array(population_totals, float), columns, values)


def read_counts(
    table: pd.DataFrame, rows: Array, key: Any, counts: Any
) -> tuple[Array, dict[str, float]]:
    """Return the cell index of each row, and the population count of each cell."""
    parts = [
        _get_complete_column(table, rows, name) for name in ([key] if isinstance(key, str) else key)
    ]
    if len(parts) == 1:
        factor = as_factor(parts[0])
        codes, levels = factor.codes, factor.levels
    else:
        codes, levels = pd.MultiIndex.from_arrays(parts).factorize()
    labels = [_format_cell_label(level) for level in levels]
    counts_by_label = {
        _format_cell_label(level): _to_finite_float(key, count) for level, count in counts.items()
    }
    for label in labels:
        if not counts_by_label.get(label, 0) > 0:
            raise DataError(f"The sample has rows with {key!r} = {label}, but no count is given.")
    for label in counts_by_label.keys() - set(labels):
        if counts_by_label[label]:
            raise DataError(
                f"No sampled row has {key!r} = {label}, so its count cannot be met. Merge it with "
                "another level."
            )
    return codes, {label: counts_by_label[label] for label in labels}


def read_calibration_column(table: pd.DataFrame, rows: Array, name: str) -> Array:
    """Return the numeric calibration variable `name` on `rows`."""
    values = _get_complete_column(table, rows, name)
    numeric = values.to_numpy(float) if values.dtype.kind in "biuf" else values
    return require_numeric(numeric, name, "For a factor, give a count for each level.")


def calibrate_weights(
    weights: Array, margins: Margins, method: str, bounds: tuple[float, float]
) -> Array:
    """Return the weights nearest to `weights` that match `margins`.

    The dual problem is solved by Newton's method.
    """
    matrix, totals = margins.matrix, margins.totals
    total_weight, sizes = np.abs(weights).sum(), abs(matrix).T @ np.abs(weights)
    if not sizes.all():
        name = margins.names[sizes.argmin()]
        raise DataError(f"The total for {name} cannot be met, as no row with weight adds to it.")

    def evaluate_dual(coefficients: Array) -> Evaluation:
        integral, ratio, derivative = _evaluate_calibration_function(
            matrix @ coefficients, method, *bounds
        )
        value, residual = (
            coefficients @ totals - weights @ integral,
            totals - matrix.T @ (weights * ratio),
        )
        return Evaluation(
            value / total_weight,
            residual / total_weight,
            _compute_gram_matrix(matrix, weights * derivative) / total_weight,
        )

    start = np.zeros((1, len(totals)))
    optimum = maximize(
        vectorize_objective(evaluate_dual), start, tolerance=1e-10, max_iterations=60
    )
    with np.errstate(all="ignore"):
        result = weights * _evaluate_calibration_function(matrix @ optimum.x[0], method, *bounds)[1]
    relative_errors = np.abs(matrix.T @ result - totals) / np.maximum(sizes, np.abs(totals))
    if not relative_errors.max() < 1e-7:
        reasons = {"linear": "", "raking": " by positive weights", "logit": " within the bounds"}
        worst_index = np.nan_to_num(relative_errors, nan=np.inf).argmax()
        raise DataError(
            f"The total {totals[worst_index]:,.10g} for {margins.names[worst_index]} cannot be met"
            f"{reasons[method]} together with the others. Check the totals and their units."
        )
    return result


def _evaluate_calibration_function(
    u: Array, method: str, low: float, high: float
) -> tuple[Array, Array, Array]:
    """Return the integral, value and derivative at `u` of the ratio of new to old weight."""
    if method == "linear":
        return u + u * u / 2, 1 + u, np.ones_like(u)
    if method == "raking":
        ratio = np.exp(u)
        return ratio, ratio, ratio
    width = high - low
    rate = width / ((1 - low) * (high - 1))
    t = rate * u + np.log((1 - low) / (high - 1))
    softplus = np.logaddexp(0, t)
    sigmoid = np.exp(t - softplus)
    return (
        low * u + width * softplus / rate,
        low + width * sigmoid,
        width * rate * sigmoid * (1 - sigmoid),
    )


def _build_sparse_matrix(columns: Array, values: Array) -> Any:
    from scipy.sparse import csr_array

    pointers = np.arange(0, columns.size + 1, columns.shape[1])
    shape = len(columns), columns.max() + 1
    return csr_array((values.ravel(), columns.ravel(), pointers), shape, copy=True)


def _compute_gram_matrix(matrix: Any, weights: Array) -> Array:
    return (matrix.T @ (matrix * weights[:, None]).tocsr()).toarray()


def _get_complete_column(table: pd.DataFrame, rows: Array, name: str) -> pd.Series:
    values = get_column(table, name).iloc[rows]
    if missing := int(values.isna().sum()):
        raise DataError(f"{name!r} is missing in {missing:,} rows, so it cannot meet a total.")
    return values


def _format_cell_label(level: Any) -> str:
    return ":".join(map(format_level, level)) if isinstance(level, tuple) else format_level(level)


def _to_finite_float(key: Any, value: Any) -> float:
    if not isinstance(value, int | float | np.number) or not np.isfinite(value):
        raise ModelError(f"The known value for {key!r} must be a finite number, not {value!r}.")
    return float(value)
