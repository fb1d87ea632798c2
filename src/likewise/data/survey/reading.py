"""Construction and validation of a survey design from the columns that describe it."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd

from likewise.data.formula.expressions import Expression
from likewise.data.formula.factors import format_level, require_numeric
from likewise.data.formula.roles import check_label_precision
from likewise.data.survey.stages import LONELY_PSU_RULES, Stage
from likewise.data.tables import get_column, select_complete_rows
from likewise.errors import DataError, ModelError, check_choice
from likewise.numerics.arrays import Array


def read_stages(
    table: pd.DataFrame, strata: Any, psu: Any, fpc: Any, lonely_psu: str
) -> tuple[Stage, ...]:
    """Return the sampling stages.

    Labels are nested: the same label in two strata, or in two clusters, denotes two units.
    """
    check_choice("lonely_psu", lonely_psu, LONELY_PSU_RULES)
    options = {"strata": strata, "psu": psu, "fpc": fpc}
    stratum_columns, cluster_columns, fpc_columns = (
        resolve_columns(table, *item) for item in options.items()
    )
    if max(len(stratum_columns), len(fpc_columns)) > len(cluster_columns) + 1:
        raise ModelError(
            "strata= and fpc= take one column for each stage, but psu= names too few stages. For "
            "strata that are combinations of columns, join them in one column."
        )
    stages: list[Stage] = []
    parents, parent_fractions = np.zeros(len(table), np.intp), np.ones(1)
    for level in range(max(len(stratum_columns), len(cluster_columns), len(fpc_columns), 1)):
        cells = (
            _encode_nested_labels(parents, stratum_columns[level])
            if level < len(stratum_columns)
            else parents
        )
        units = (
            _encode_nested_labels(cells, cluster_columns[level])
            if level < len(cluster_columns)
            else np.arange(len(table))
        )
        unit_strata = _get_value_by_code(cells, units)
        fractions = np.zeros(unit_strata.max() + 1)
        labels = [*stratum_columns[: level + 1], *cluster_columns[:level]]
        if level < len(fpc_columns):
            fractions = _compute_sampling_fractions(
                fpc_columns[level], cells, np.bincount(unit_strata), labels
            )
        parent_fractions = parent_fractions[_get_value_by_code(parents, cells)]
        rule = "certainty" if level else lonely_psu
        stage = Stage(units, unit_strata, fractions, parent_fractions, rule)
        if stage.is_singleton.any() and (
            lonely_psu == "fail" or (not level and stage.is_singleton.all())
        ):
            _check_lonely_psu(stage, level, cells, labels, lonely_psu)
        stages.append(stage)
        parents, parent_fractions = units, (parent_fractions * fractions)[unit_strata]
    return tuple(stages)


def read_weights(
    table: pd.DataFrame, stages: Sequence[Stage], weights: Any, probabilities: Any, response: Any
) -> tuple[Array, tuple[Array, ...]]:
    """Return each row's final weight, and its unit's weight at each stage where known."""
    if weights is not None and probabilities is not None:
        raise ModelError("Give weights= or probabilities=, not both.")
    factors = [_read_weight_column(values) for values in resolve_columns(table, "weights", weights)]
    factors += [
        1 / _read_probabilities(values)
        for values in resolve_columns(table, "probabilities", probabilities)
    ]
    fpc_weights = []
    for stage in stages:
        if not stage.fractions.all():
            break
        fpc_weights.append(1 / stage.fractions[stage.strata[stage.units]])
    if not factors and len(fpc_weights) < len(stages) and any(s.fractions.any() for s in stages):
        raise ModelError("Give weights=, or a finite fpc= for every stage to compute them from.")
    products = list(accumulate(factors or fpc_weights, np.multiply))
    final_weights = products[-1] if products else np.ones(len(table))
    by_stage = products
    if len(factors) == 1:
        # Use the stage weights implied by fpc only if their product matches the final weights.
        by_stage = list(accumulate(fpc_weights, np.multiply))
        by_stage = by_stage if by_stage and np.allclose(by_stage[-1], final_weights, 1e-3) else []
    for stage, product in zip(stages[: len(factors) - 1], products, strict=False):
        if not np.allclose(_get_value_by_code(product, stage.units)[stage.units], product, 1e-6, 0):
            raise DataError(
                "With a weight or probability for each stage, that of a cluster must be the same "
                "in all of its rows."
            )
    for values in resolve_columns(table, "response_probabilities", response):
        final_weights = final_weights / _read_probabilities(values)
    if not final_weights.any():
        raise DataError("Every weight is zero.")
    return final_weights, tuple(by_stage[: len(stages)])


def read_domain(table: pd.DataFrame, mask: Any) -> Array:
    """Return the domain mask from booleans or a condition. A missing value is false."""
    if isinstance(mask, Expression):
        if mask.find_missing(table).all():
            return np.zeros(len(table), bool)
        sample = select_complete_rows(table, mask.columns)
        mask = pd.Series(mask.evaluate(sample.table), sample.rows)
        mask = mask.reindex(range(len(table)), fill_value=False).to_numpy()
    if np.shape(mask) != (len(table),):
        raise DataError(f"A domain needs true or false for each of the {len(table)} rows.")
    indicators = pd.Series(align_to_table(table, mask))
    if pd.api.types.infer_dtype(indicators) != "boolean":
        raise DataError(f"A domain needs true or false for each row, not {indicators.iloc[0]!r}.")
    return indicators.astype("boolean").to_numpy(bool, na_value=False)


def read_replicates(
    table: pd.DataFrame, source: Any, weights: Array, reserved: Sequence[Any] = ()
) -> Array:
    """Return replicate weights of shape (replicates, rows).

    `source` is a list of columns, a prefix or pattern of their names, or a matrix. `reserved` holds
    the design's other options; no column that they name is a replicate.
    """
    reserved_names = {
        values.name
        for option in reserved
        if _is_column_names(option)
        for values in resolve_columns(table, "weights", option)
    }
    if isinstance(source, str):
        try:
            names = [
                name for name in table if re.match(source, name) and name not in reserved_names
            ]
        except re.error as error:
            raise ModelError(f"replicates={source!r} is not a valid pattern: {error}.") from None
        # The main weight may also have been given as values, or be stored twice.
        names = [
            name for name in names if not _equals_weights(get_column(table, name), weights, names)
        ]
        if len(names) < 2:
            raise DataError(
                f"replicates={source!r} matches {len(names)} columns. Give the start of their "
                "names, or one of jackknife, brr, fay and bootstrap to make them."
            )
        source = names
    elif _is_column_names(source) and (
        repeated := [name for name in source if name in reserved_names]
    ):
        raise ModelError(f"replicates= lists {repeated[0]!r}, which is the design's main weight.")
    columns = resolve_columns(table, "replicates", source)
    if len(columns) < 2:
        raise ModelError(f"replicates= needs at least two replicate weights; got {len(columns)}.")
    matrix = np.empty((len(columns), len(table)))
    for row, values in zip(matrix, columns, strict=True):
        row[:] = _read_numbers(values)
    ratio = np.median(matrix.sum(axis=1)) / weights.sum()
    if not 0.5 < ratio < 2:
        raise DataError(
            f"The replicate weights sum to about {ratio:.3g} times the weights. They must be "
            "complete weights: if they are multipliers, multiply them by the weights."
        )
    return matrix


def resolve_columns(table: pd.DataFrame, option: str, source: Any) -> list[pd.Series]:
    """Return the columns for `option`, from a name, several names, or per-row values."""
    if source is None:
        return []
    if isinstance(source, str):
        columns = [get_column(table, source)]
    elif _is_column_names(source):
        columns = [get_column(table, name) for name in source]
    elif np.ndim(source) == 0 and option == "fpc":
        columns = [pd.Series(np.full(len(table), source), name=option)]
    elif np.ndim(source) in (1, 2) and len(source) == len(table):
        frame = pd.DataFrame(align_to_table(table, source))
        columns = [values.rename(option) for _, values in frame.items()]
    else:
        raise DataError(f"{option}= must name columns, or give a value for each row.")
    for values in columns:
        if values.hasnans:
            raise DataError(
                f"{values.name!r} ({option}) is missing in {values.isna().sum():,} rows. Every "
                "sampled row needs it; give weight 0 to a row that should not count."
            )
    return columns


def align_to_table(table: pd.DataFrame, values: Any) -> Any:
    """Reorder `values` to match `table`, if its index has the same labels in another order."""
    if not isinstance(values, pd.Series | pd.DataFrame):
        return np.asarray(values)
    index = values.index
    is_permuted = (
        not index.equals(table.index) and index.is_unique and table.index.isin(index).all()
    )
    return values.loc[table.index] if is_permuted else values


def _is_column_names(source: Any) -> bool:
    is_list = isinstance(source, list | tuple | pd.Index)
    return isinstance(source, str) or (is_list and all(isinstance(name, str) for name in source))


def _equals_weights(values: pd.Series, weights: Array, names: Sequence[str]) -> bool:
    """Return whether a column that a pattern matched is the main weight under another name.

    A replicate can equal the weights too, as in a domain, so one that is numbered from 1 in the
    same way as another of `names` is kept.
    """
    stem, number = _split_number(str(values.name))
    if number and sum(_split_number(name)[0] == stem for name in names) > 1:
        return False
    return values.dtype.kind in "iuf" and np.allclose(values.to_numpy(float), weights, 1e-9, 0)


def _split_number(name: str) -> tuple[str, int]:
    stem = name.rstrip("0123456789")
    return stem, int(name[len(stem) :] or 0)


def _encode_nested_labels(outer: Array, labels: pd.Series) -> Array:
    check_label_precision(labels)
    codes, levels = pd.factorize(labels)
    return pd.factorize(outer * len(levels) + codes)[0] if outer.any() else codes


def _get_value_by_code(values: Array, codes: Array) -> Array:
    """Return the value for each code, assuming that `values` is constant within a code."""
    result = np.empty(codes.max() + 1, values.dtype)
    result[codes] = values
    return result


def _read_numbers(values: pd.Series, finite: bool = True) -> Array:
    values = values.infer_objects() if values.dtype == object else values
    numeric = values.to_numpy(float) if values.dtype.kind in "biuf" else values
    return require_numeric(numeric, str(values.name), finite=finite)


def _read_weight_column(values: pd.Series) -> Array:
    weights = _read_numbers(values).copy()
    if weights.min() < 0:
        raise DataError(f"Weights cannot be negative, but {values.name!r} has {weights.min():g}.")
    return weights


def _read_probabilities(values: pd.Series) -> Array:
    probabilities = _read_numbers(values)
    if (is_invalid := (probabilities <= 0) | (probabilities > 1 + 1e-9)).any():
        raise DataError(
            f"A probability must be above 0 and at most 1, but {values.name!r} has "
            f"{probabilities[is_invalid][0]:g}."
        )
    return probabilities


def _compute_sampling_fractions(
    values: pd.Series, cells: Array, sampled: Array, labels: list[pd.Series]
) -> Array:
    """Return sampling fractions. `values` are population sizes, or fractions if all are <= 1."""
    row_values = _read_numbers(values, finite=False)
    stratum_values = _get_value_by_code(row_values, cells)
    if (varying := ~np.isclose(stratum_values[cells], row_values, 1e-6, 0)).any():
        raise DataError(
            f"{values.name!r} (fpc) must be constant within a stratum, but it varies in "
            f"{_describe_stratum(labels, varying.argmax())}."
        )
    if stratum_values.min() >= 0 and stratum_values.max() <= 1:
        return stratum_values
    if (is_too_small := stratum_values < sampled * (1 - 1e-9)).any():
        cell = is_too_small.argmax()
        raise DataError(
            f"{values.name!r} (fpc) gives a population of {stratum_values[cell]:g} units in "
            f"{_describe_stratum(labels, (cells == cell).argmax())}, fewer than the "
            f"{sampled[cell]} sampled."
        )
    return np.minimum(sampled / stratum_values, 1)


def _describe_stratum(labels: list[pd.Series], row: int | np.intp) -> str:
    parts = [f"{values.name} = {format_level(values.iloc[row])}" for values in labels]
    return ", ".join(parts) or "the sample"


def _check_lonely_psu(
    stage: Stage, stage_index: int, cells: Array, labels: list[pd.Series], rule: str
) -> None:
    singleton_strata = np.flatnonzero(stage.is_singleton)
    descriptions = "; ".join(
        _describe_stratum(labels, (cells == cell).argmax()) for cell in singleton_strata[:5]
    )
    suffix = f" and {len(singleton_strata) - 5:,} more" if len(singleton_strata) > 5 else ""
    advice = "Merge strata, or set lonely_psu= to 'certainty', 'adjust' or 'average'."
    if not stage_index and stage.is_singleton.all():
        if rule == "adjust" and len(singleton_strata) > 1:
            return
        advice = "No stratum has two: check strata= and psu=."
    unit = f"unit at stage {stage_index + 1}" if stage_index else "PSU"
    raise DataError(
        f"There is only one {unit} in {descriptions}{suffix}, so no variance there. {advice}"
    )
