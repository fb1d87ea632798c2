"""Reading the posterior draws of each candidate as a matrix with labelled columns."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from likewise.errors import DataError, ModelError, check_choice
from likewise.numerics.arrays import Array

type VariableNames = str | Sequence[str]


class DrawMatrix(NamedTuple):
    """One candidate's draws."""

    #: (n, dim), ordered by chain.
    values: Array
    #: For each column: its variable and any index, or None if the draws have no names.
    column_names: list[str] | None

    def describe_column(self, index: int) -> str:
        """Return the label of column `index` for an error message."""
        if self.column_names is None:
            return f"column {index}"
        return f"variable {self.column_names[index]!r}"


def read_draws(
    draws: Mapping[Any, Any], var_names: VariableNames | Mapping[Any, VariableNames] | None
) -> dict[Any, DrawMatrix]:
    """Return the draws of every candidate, restricted to `var_names` and in that order."""
    named = [name for name, candidate_draws in draws.items() if _has_names(candidate_draws)]
    selections: Mapping[Any, VariableNames | None]
    if isinstance(var_names, Mapping):
        for name in var_names:
            check_choice("candidate in var_names", name, list(draws))
        selections = var_names
    else:
        selections = dict.fromkeys(named or draws, var_names)
    return {
        name: _read_matrix(name, candidate_draws, selections.get(name))
        for name, candidate_draws in draws.items()
    }


def _has_names(draws: Any) -> bool:
    is_dataset = hasattr(getattr(draws, "posterior", draws), "data_vars")
    return is_dataset or isinstance(draws, pd.DataFrame)


def _read_matrix(name: Hashable, draws: Any, var_names: VariableNames | None) -> DrawMatrix:
    column_names = None
    if isinstance(draws, pd.DataFrame):
        draws = draws[_select_variables(name, list(draws.columns), var_names)]
        column_names = list(map(str, draws.columns))
    elif _has_names(draws):
        draws, column_names = _flatten_dataset(name, getattr(draws, "posterior", draws), var_names)
    elif var_names is not None:
        raise ModelError(
            f"var_names={var_names!r} needs an ArviZ object or a data frame, but the draws of "
            f"{name!r} have no variable names. Index the array's columns instead."
        )
    try:
        values = np.array(draws, float)
    except TypeError, ValueError:
        values = np.empty(())
    if not 1 <= values.ndim <= 3 or not values.size:
        raise DataError(
            f"The draws of {name!r} must be numbers of shape (n, dim) or (chains, n, dim), "
            "or an ArviZ object."
        )
    if invalid_count := int((~np.isfinite(values)).sum()):
        raise DataError(
            f"The draws of {name!r} hold {invalid_count} values that are NaN or infinite."
        )
    return DrawMatrix(values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1), column_names)


def _flatten_dataset(
    name: Hashable, dataset: Any, var_names: VariableNames | None
) -> tuple[Array, list[str]]:
    """Return the selected variables of `dataset` as (chains, n, dim), and the column names."""
    arrays, column_names = [], []
    selected = _select_variables(name, list(dataset.data_vars), var_names)
    if not selected or not all({"chain", "draw"} <= set(dataset[key].dims) for key in selected):
        raise DataError(f"The draws of {name!r} have no posterior with chains and draws.")
    for key in selected:
        values = dataset[key].transpose("chain", "draw", ...).values
        arrays.append(values.reshape(*values.shape[:2], -1))
        column_names += [f"{key}{list(index) or ''}" for index in np.ndindex(values.shape[2:])]
    return np.concatenate(arrays, axis=2), column_names


def _select_variables(
    name: Hashable, available: list[str], var_names: VariableNames | None
) -> list[str]:
    if var_names is None:
        return available
    selected = np.array(var_names, object, ndmin=1).tolist()
    for variable in selected:
        check_choice(f"variable of {name!r} in var_names", variable, available)
    if not selected or len(set(selected)) < len(selected):
        raise ModelError(f"var_names must list one or more distinct variables; got {var_names!r}.")
    return selected
