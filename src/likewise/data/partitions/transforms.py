"""The state of splines, polynomials and scalings, fitted in passes over a partitioned table."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from likewise.data.formula.expressions import Expression, Transform
from likewise.data.formula.functions import CASTS, STATEFUL, TransformState
from likewise.data.formula.interpreter import translate_evaluation_errors, use_shared_state
from likewise.data.formula.splines import normalize_options, select_knots
from likewise.data.formula.values import is_label, to_labels
from likewise.data.partitions.executor import KEY_COLUMN, Partitions, concatenate_tables
from likewise.numerics.arrays import Array, split_rows

_SKETCH_SIZE = 256


def fit_transforms(
    partitions: Partitions, parts: Iterable[Expression], frequencies: str | None = None
) -> Partitions:
    """Return `partitions` with the transform state of `parts` fitted to the whole table."""
    for transform in (transform for part in parts for transform in part.list_transforms()):
        if transform.text not in partitions.state:
            with translate_evaluation_errors(transform.text):
                state = _fit_transform(transform, partitions, frequencies)
            partitions = replace(partitions, state={**partitions.state, transform.text: state})
    return partitions


class PartitionedColumn:
    """A partitioned numeric column."""

    def __init__(self, partitions: Partitions) -> None:
        self.partitions = partitions
        sizes, sketches = zip(*partitions.map(lambda x: (len(x), _make_sketch(x))), strict=True)
        self.size = sum(sizes)
        #: Evenly spaced order statistics of distinct values, including both extremes.
        self.sketch = _make_sketch(np.concatenate(sketches))

    def mean(self, function: Callable[[Array], Array] = np.asarray) -> Any:
        """Return the mean of `function`, whose last output axis indexes the values."""

        def sum_partition(x: Array) -> Any:
            return sum(np.sum(function(x[rows]), axis=-1) for rows in split_rows(len(x)))

        return sum(self.partitions.map(sum_partition)) / self.size

    def compute_sd(self, centre: float) -> float:
        return float(np.sqrt(self.mean(lambda x: (x - centre) ** 2) * self.size / (self.size - 1)))

    def compute_quantiles(self, probabilities: Array) -> Array:
        """Return exact quantiles in two passes.

        The first pass brackets each rank with regularly spaced order statistics of each partition.
        The second counts the values within the brackets.
        """
        partition_count, positions = (
            len(self.partitions.tasks),
            np.asarray(probabilities) * (self.size - 1),
        )
        stride, ranks = int(np.sqrt(self.size / partition_count)) + 1, positions.astype(np.int64)
        pivots = np.sort(
            np.concatenate([[np.inf], *self.partitions.map(lambda x: np.sort(x)[::stride])])
        )
        bounds = (
            pivots[ranks // stride],
            pivots[np.minimum(ranks // stride + partition_count + 2, len(pivots) - 1)],
        )

        def count_in_brackets(x: Array) -> list[tuple[Any, ...]]:
            return [
                (np.sum(x < low), *np.unique_counts(x[(x >= low) & (x <= high)]))
                for low, high in zip(*bounds, strict=True)
            ]

        quantiles = []
        for position, parts in zip(
            positions, zip(*self.partitions.map(count_in_brackets), strict=True), strict=True
        ):
            below, values, counts = map(np.hstack, zip(*parts, strict=True))
            order = np.argsort(values)
            cumulative_counts = below.sum() + np.cumsum(counts[order])
            pair = np.searchsorted(
                cumulative_counts, [np.floor(position), np.ceil(position)], "right"
            )
            quantiles.append(np.quantile(values[order][pair], position % 1))
        return np.array(quantiles)

    def select_range(self, low: float, high: float) -> PartitionedColumn:
        """Return the values from `low` to `high`."""
        if low <= self.sketch[0] and self.sketch[-1] <= high:
            return self
        return PartitionedColumn(self.partitions.map_lazily(lambda x: x[(x >= low) & (x <= high)]))

    def select_distinct(self, low: float, high: float) -> PartitionedColumn:
        """Return the distinct values from `low` to `high`."""
        tables = self.partitions.map_lazily(
            lambda x: pd.DataFrame({KEY_COLUMN: x[(x >= low) & (x <= high)] + 0.0})
        )
        tables = tables.map_lazily(pd.DataFrame.drop_duplicates)
        regrouped = tables.shuffle_by_key(pd.DataFrame({KEY_COLUMN: [0.0]}), len(tables.tasks))
        return PartitionedColumn(
            regrouped.map_lazily(lambda table: table[KEY_COLUMN].unique()).persist()
        )


def _make_sketch(x: Array) -> Array:
    values = np.unique(x)
    return values[
        np.linspace(0, len(values) - 1, min(len(values), _SKETCH_SIZE)).round().astype(int)
    ]


def _fit_transform(
    transform: Transform, partitions: Partitions, frequencies: str | None
) -> TransformState:
    def evaluate_values(table: pd.DataFrame) -> Array:
        x, is_present = transform.evaluate_argument(table)
        if frequencies is None:
            return x
        return np.repeat(x, np.ceil(table[frequencies].to_numpy()[is_present]).astype(int))

    if transform.name in CASTS:
        return _fit_levels(transform, partitions)
    column = PartitionedColumn(partitions.map_lazily(evaluate_values))
    options = next(replace(partitions, tasks=partitions.tasks[:1]).map(transform.evaluate_options))
    # A trial fit on the sketch validates the options and gives the knot count or the degree.
    state: TransformState = {}
    STATEFUL[transform.name](state, column.sketch, **options)
    match transform.name:
        case "scale" | "center":
            shift = column.mean() if options["center"] is True else state["shift"]
            sd = column.compute_sd(shift) if options["scale"] is True else state["spread"]
            return {"shift": shift, "spread": sd}
        case "mean":
            return {"value": column.mean()}
        case "sd":
            return {"value": column.compute_sd(column.mean())}
        case "var":
            return {"value": column.compute_sd(column.mean()) ** 2}
        case "median":
            return {"value": column.compute_quantiles(np.array([0.5]))[0]}
        case "IQR":
            return {"value": np.ptp(column.compute_quantiles(np.array([0.25, 0.75])))}
        case "quantile":
            quantiles = column.compute_quantiles(np.ravel(options["probs"]))
            return {"value": quantiles.reshape(np.shape(options["probs"])).tolist()}
        case "poly" if state:
            return _compute_polynomial_recurrence(column, options["degree"])
        case "bs" | "ns" | "cr" | "cc":
            return _fit_spline(transform.name, column, state, options)
    return state


def _fit_levels(transform: Transform, partitions: Partitions) -> TransformState:
    """Fit the levels of a cast's argument from one row per level in each partition."""

    def select_rows(table: pd.DataFrame) -> pd.DataFrame:
        values = transform.evaluate_raw_argument(table)
        return table[~to_labels(values).duplicated().to_numpy()] if is_label(values) else table[:1]

    state: TransformState = {}
    rows = concatenate_tables(list(partitions.map(select_rows)))
    with use_shared_state(partitions.state):
        CASTS[transform.name](state, transform.evaluate_raw_argument(rows))
    return state


def _compute_polynomial_recurrence(column: PartitionedColumn, degree: int) -> TransformState:
    """Compute the recurrence of the monic orthogonal polynomials by Stieltjes's procedure."""
    alpha: dict[int, float] = {}
    norms: dict[int, float] = {}

    def compute_moments(x: Array) -> Array:
        previous, current = 0 * x, np.ones_like(x)
        for k in alpha:
            previous, current = (
                current,
                (x - alpha[k]) * current - norms[k] / norms[max(k - 1, 0)] * previous,
            )
        return np.array([current**2, x * current**2])

    for k in range(degree + 1):
        square, weighted = column.mean(compute_moments)
        norms[k], alpha[k] = square * column.size, weighted / square
    return {"alpha": alpha, "norms2": norms}


def _fit_spline(
    name: str, column: PartitionedColumn, trial_state: TransformState, options: dict[str, Any]
) -> TransformState:
    knots, df = options.pop("knots"), options.pop("df")
    options = normalize_options(name, options.pop("degree"), options)
    if df is not None and knots is None:
        bounds = trial_state["lower_bound"], trial_state["upper_bound"]

        def compute_distinct_quantiles(probabilities: Array) -> Array:
            return column.select_distinct(*bounds).compute_quantiles(probabilities)

        if name in ("cr", "cc"):
            knots = compute_distinct_quantiles(np.linspace(0, 1, len(trial_state["knots"]))[1:-1])
        else:
            bounded_column = column.select_range(*bounds)
            sources = bounded_column.compute_quantiles, compute_distinct_quantiles
            knots = select_knots(name, df, options, bounds, *sources, bounded_column.sketch)
    is_centred = name != "bs" and options.get("constraints", "center") == "center"
    options |= {"constraints": None} if is_centred else {}
    state: TransformState = {}
    basis = partial(STATEFUL[name], state, knots=knots, **options)
    basis(column.sketch)
    if is_centred:
        return state | {"constraints": column.mean(lambda x: basis(x).values)[None]}
    return state
