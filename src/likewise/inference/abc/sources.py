"""Simulators, and the conversion of simulated and observed data to rows of statistics."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from likewise.errors import DataError, LikewiseError, ModelError
from likewise.inference.abc.base_prior import Prior
from likewise.inference.abc.features import compute_features
from likewise.inference.abc.rowwise import apply_rowwise
from likewise.numerics.arrays import Array

#: Maps parameter arrays by name, a count and a generator to that many data sets.
BatchSimulator = Callable[[dict[str, Array], int, np.random.Generator], Any]


class SimulatedStatistics(NamedTuple):
    """The statistics of a batch of simulations, and the cause of the first failure."""

    #: A row for each point, which is NaN where the simulation failed.
    statistics: Array
    #: The first error that a simulation raised.
    cause: str


def vectorize_simulator(simulator: Callable[..., Any]) -> BatchSimulator:
    """Wrap a scalar `simulator` for batches. A raised exception replaces its data set."""

    def simulate_batch(params: dict[str, Array], count: int, rng: np.random.Generator) -> list[Any]:
        columns, results = [column.tolist() for column in params.values()], []
        for values in zip(*columns, strict=True) if columns else [()] * count:
            try:
                results.append(simulator(dict(zip(params, values, strict=True)), rng))
            except Exception as error:
                results.append(error)
        return results

    return simulate_batch


@dataclass(frozen=True)
class SimulationSource:
    """A prior, a simulator and the observed data."""

    prior: Prior
    simulate: BatchSimulator
    observed: Any
    #: If None, the statistics are general-purpose features.
    summaries: Callable[[Any], Any] | None
    #: The number of simulations that share a random stream.
    batch_size: int
    basis: Array | None = None
    #: Shaped like `observed`, and False at elements that general features must ignore.
    mask: Any = None

    @cached_property
    def target(self) -> Array:
        """The statistics of the observed data."""
        try:
            target = self._summarise_data_set(self.observed)
        except (TypeError, ValueError) as error:
            raise DataError(
                f"The observed data cannot be summarised as numbers: {error}"
            ) from error
        if not target.size or not np.isfinite(target).all():
            subject = "observed summaries" if self.summaries else "observed data"
            raise DataError(
                f"The {subject} must be finite numbers, with no NaN, but give {target[:8]}."
            )
        return target

    @property
    def labels(self) -> list[str]:
        summaries = self.summaries(self.observed) if self.summaries else None
        if isinstance(summaries, Mapping | pd.Series) and len(summaries) == len(self.target):
            return [str(name) for name in dict(summaries)]
        return [f"summary {k + 1}" for k in range(len(self.target))]

    def simulate_statistics(self, points: Array, rng: np.random.Generator) -> SimulatedStatistics:
        count, width = len(points), len(self.target)
        with np.errstate(all="ignore"):
            data = self.simulate(self.prior.to_named_columns(points), count, rng)
            if isinstance(data, list):
                statistics, cause = self._summarise_list(data)
            else:
                statistics, cause = self._summarise_stacked(data, count), ""
        if statistics.shape[1] != width:
            raise _make_length_error(statistics.shape[1], width)
        is_finite = np.isfinite(statistics).all(1, keepdims=True)
        return SimulatedStatistics(np.where(is_finite, statistics, np.nan), cause)

    def _summarise_data_set(self, data: Any) -> Array:
        if self.summaries:
            return _to_float_array(self.summaries(data)).ravel()
        return self._compute_features(np.atleast_1d(_to_float_array(data))[None])[0]

    def _compute_features(self, data_sets: Array) -> Array:
        """Drop masked rows, and fill other masked elements with their data set's mean."""
        if self.mask is not None:
            mask = np.atleast_1d(_to_float_array(self.mask)) > 0
            means = data_sets[:, mask].mean(axis=1).reshape(-1, *[1] * mask.ndim)
            rows = mask.reshape(len(mask), -1).any(axis=1)
            data_sets = np.where(mask, data_sets, means)[:, rows]
        return compute_features(data_sets, self.basis)

    def _summarise_stacked(self, data: Any, count: int) -> Array:
        columns = list(data.values()) if isinstance(data, Mapping) else [data]
        if any(np.shape(column)[:1] != (count,) for column in columns):
            raise ModelError(
                f"A vectorised simulator must return {count} data sets along its first axis, not "
                f"an array of shape {np.shape(columns[0])}."
            )
        summaries = self.summaries

        def get_data_set(i: int) -> Any:
            return {k: v[i] for k, v in data.items()} if isinstance(data, Mapping) else data[i]

        if summaries:
            try:
                return apply_rowwise(
                    lambda: _to_float_array(summaries(data)),
                    lambda i: self._summarise_data_set(get_data_set(i)),
                    count,
                )
            except Exception:  # Retry by row, to count each failure and record its cause.
                return self._summarise_list([get_data_set(i) for i in range(count)])[0]
        numbers = _to_float_array(data).reshape(count, -1)
        shape = np.atleast_1d(_to_float_array(self.observed)).shape
        if numbers.shape[1] != np.prod(shape):
            raise _make_length_error(numbers.shape[1], int(np.prod(shape)))
        return self._compute_features(numbers.reshape(count, *shape))

    def _summarise_list(self, results: list[Any]) -> SimulatedStatistics:
        width, cause = len(self.target), ""
        rows = np.full((len(results), width), np.nan)
        by_shape: dict[tuple[int, ...], dict[int, Array]] = {}
        for i, data in enumerate(results):
            try:
                if isinstance(data, Exception):
                    raise data
                if data is None:
                    continue
                if self.summaries is None:
                    numbers = np.atleast_1d(_to_float_array(data))
                    by_shape.setdefault(numbers.shape, {})[i] = numbers
                elif len(row := self._summarise_data_set(data)) == width:
                    rows[i] = row
                elif np.isfinite(row).all():
                    raise _make_length_error(len(row), width)
            except _SummaryLengthError:
                raise
            except Exception as error:
                cause = cause or f"{type(error).__name__}: {error}"
        for group in by_shape.values():
            stack = np.array(list(group.values()))
            if np.isfinite(stack).any():
                statistics = self._compute_features(stack)
                if statistics.shape[1] != width:
                    raise _make_length_error(statistics.shape[1], width)
                rows[list(group)] = statistics
        return SimulatedStatistics(rows, cause)


class _SummaryLengthError(DataError):
    pass


def _make_length_error(actual: int, expected: int) -> LikewiseError:
    return _SummaryLengthError(
        f"A simulated data set gave {actual} numbers where the observed one gives {expected}. "
        "Give summaries= that have the same length for every data set."
    )


def _to_float_array(value: Any) -> Array:
    """Convert `value` to a float array. The values of a mapping are stacked on a last axis."""
    if not isinstance(value, Mapping):
        return np.asarray(value, float)
    columns = [np.asarray(column, float) for column in value.values()]
    if len({column.shape for column in columns}) > 1:
        return np.concatenate([column.ravel() for column in columns])
    return np.stack(columns, axis=-1)
