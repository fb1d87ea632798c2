"""Binding of data to a user's function: numbers as arrays, text as codes, missing rows masked."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from likewise.data.tables import as_frame
from likewise.errors import DataError, format_unknown_name
from likewise.introspection import get_parameters
from likewise.models.custom.tracing.precision import check_precision
from likewise.numerics.arrays import Array


@dataclass(frozen=True)
class BoundData:
    """The data entries that a function reads, in the form in which it receives them."""

    entries: dict[str, Any]
    #: The values of each text column, in the order of their codes.
    levels: dict[str, list[Any]] = field(default_factory=dict)
    #: For each entry that has missing values, their mask.
    missing_masks: dict[str, Array] = field(default_factory=dict)

    @property
    def arrays(self) -> dict[str, Array]:
        return {k: v for k, v in self.entries.items() if isinstance(v, np.ndarray) and v.ndim}

    def drop_missing_rows(self) -> tuple[BoundData, Array]:
        """Drop incomplete rows from all arrays of that length; also return the row mask."""
        lengths = {len(missing) for missing in self.missing_masks.values()}
        if len(lengths) > 1:
            raise DataError(
                f"Values are missing from {', '.join(map(repr, self.missing_masks))}, which "
                "differ in "
                "length, so there is no one set of rows to drop. Remove or fill them first."
            )
        (rows,) = lengths
        kept = ~np.any(
            [missing.reshape(rows, -1).any(axis=1) for missing in self.missing_masks.values()],
            axis=0,
        )
        if not kept.any():
            raise DataError(
                f"Every row lacks a value in {', '.join(map(repr, self.missing_masks))}."
            )
        entries, levels = dict(self.entries), dict(self.levels)
        for name, array in self.arrays.items():
            if len(array) != rows:
                continue
            if array.shape == (rows, rows) and name not in self.missing_masks:
                array = array[:, kept]
            entries[name] = array = array[kept]
            if name in levels:
                present, codes = np.unique(array, return_inverse=True)
                entries[name], levels[name] = codes, [levels[name][code] for code in present]
            elif name in self.missing_masks and (array == array.round()).all():
                # NaN forced integers, such as group codes, into a float array.
                entries[name] = array.astype(int)
        return BoundData(entries, levels), kept

    def decode_entries(self) -> dict[str, Any]:
        """Return the entries with codes converted to text, as the inverse of `read_data`."""
        text = {
            name: pd.Categorical.from_codes(codes, levels)
            if (codes := self.entries[name]).ndim == 1
            else np.array(levels)[codes]
            for name, levels in self.levels.items()
        }
        return self.entries | text

    def compute_typical_values(self) -> Array:
        """Return candidate parameter values: data quantiles, standard deviations and their
        inverses.
        """
        candidates = [np.array([1.0, 0.1, -1.0])]
        for array in self.arrays.values():
            values = array[np.isfinite(array)].astype(float)
            if len(values):
                candidates.append(np.quantile(values, np.linspace(0.05, 0.95, 8)))
                sd = values.std() or 1.0
                candidates.append(np.array([sd, sd / 4, 1 / sd, -1 / sd]))
        return np.concatenate(candidates)

    def with_entries(self, entries: Mapping[str, Any]) -> BoundData:
        return replace(self, entries={**self.entries, **entries})


def get_named_entries(data: Any) -> Mapping[Any, Any]:
    """Convert a table, a mapping or None to a mapping of entries by name."""
    if data is None or isinstance(data, Mapping):
        return data or {}
    frame = as_frame(data)
    return {name: frame[name] for name in frame.columns}


def read_data(source: Mapping[Any, Any], names: list[Any]) -> BoundData:
    """Read the entries in `names` as arrays, with their levels and missing-value masks."""
    data = BoundData({})
    for name in names:
        value = source[name]
        if (
            value is None
            or isinstance(value, str | bool | int | float | Mapping)
            or callable(value)
        ):
            data.entries[name] = value
        elif isinstance(value, list | tuple) and len({np.shape(item) for item in value}) > 1:
            data.entries[name] = [np.asarray(item) for item in value]
        else:
            data.entries[name] = _convert_entry(name, value, data)
    return data


def _convert_entry(name: str, value: Any, data: BoundData) -> Array:
    if isinstance(value, jax.Array):
        check_precision(value, repr(name))
    array = np.asarray(value)
    missing = np.asarray(pd.isna(array))
    categorical = isinstance(getattr(value, "dtype", None), pd.CategoricalDtype)
    if array.dtype.kind in "mM":
        raise DataError(f"{name!r} holds dates or durations. Give it as a number, such as days.")
    if categorical or array.dtype.kind in "OUST":
        kind = pd.api.types.infer_dtype(array[~missing])
        if categorical or kind not in ("integer", "floating", "mixed-integer-float", "boolean"):
            factor = pd.Categorical(value if categorical else array.ravel())
            factor = factor.remove_unused_categories()
            _check_text(name, factor.categories, categorical)
            data.levels[name] = factor.categories.tolist()
            array = factor.codes.astype(int).reshape(array.shape)
        else:
            dtype = {"integer": int, "boolean": bool}.get(kind, float)
            array = np.where(missing, np.nan, array).astype(float if missing.any() else dtype)
    elif array.dtype.kind in "fiu":
        array = array.astype(float if array.dtype.kind == "f" else int)
    if missing.any():
        data.missing_masks[name] = np.atleast_1d(missing)
    return array.copy()


def _check_text(name: str, levels: pd.Index, categorical: bool) -> None:
    """Raise DataError for mostly numeric text, which would silently be encoded as labels."""
    non_numeric = levels[pd.isna(pd.to_numeric(levels, errors="coerce"))]
    if not categorical and 0 < len(non_numeric) <= len(levels) / 5:
        raise DataError(
            f"{name!r} holds numbers and also {non_numeric[0]!r}. Correct that entry, or make the "
            "column categorical if its values are labels."
        )


def get_argument_names(function: Callable[..., Any], source: Mapping[Any, Any]) -> list[str] | None:
    """Return the entries that the signature names, or None if it takes the data as one argument."""
    signature = get_parameters(function).values()
    named = [p for p in signature if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if named and named[0].kind is named[0].POSITIONAL_ONLY:
        return None
    absent = [p.name for p in named if p.name not in source and p.default is p.empty]
    if absent in (["data"], ["df"]) and absent[0] == named[0].name:
        return None
    if absent:
        raise DataError(
            format_unknown_name("column", absent[0], source) + " The function's signature names it."
        )
    if any(p.kind is p.VAR_KEYWORD for p in signature):
        return [name for name in source if isinstance(name, str)]
    return [p.name for p in named if p.name in source]


class _Column(np.ndarray):
    """An array that can be unwrapped as a pandas column is. Arithmetic gives plain arrays."""

    def to_numpy(self, dtype: Any = None) -> Array:
        return np.asarray(self, dtype)

    values = property(to_numpy)

    def __array_wrap__(self, array: Any, context: Any = None, scalar: bool = False, /) -> Any:
        return np.asarray(array)[()]


@jax.tree_util.register_pytree_node_class
class Columns(Mapping[Any, Any]):
    """The data as one mapping argument, whose entries are read lazily."""

    def __init__(self, source: Mapping[Any, Any], read: Callable[[Any], Any]) -> None:
        self._source, self._read = source, read

    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, list):
            return np.column_stack([self[column] for column in name])
        if name not in self._source:
            raise _MissingColumnError(format_unknown_name("column", name, self._source))
        value = self._read(name)
        return value.view(_Column) if type(value) is np.ndarray else value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._source:
            raise AttributeError(
                name if name[0] == "_" else format_unknown_name("column", name, self._source)
            )
        return self[name]

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[Any, ...], values: list[Any]) -> Columns:
        entries = dict(zip(names, values, strict=True))
        return cls(entries, entries.__getitem__)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._source)

    def __len__(self) -> int:
        return len(self._source)


class _MissingColumnError(DataError, KeyError):
    __str__ = Exception.__str__


@dataclass(frozen=True)
class BoundCall:
    """A function with its data, ready to run with no arguments."""

    function: Callable[..., Any]
    data: BoundData
    #: Whether the function takes the data as one argument.
    takes_mapping: bool = False
    #: Whether it needs JAX arrays, and its arithmetic on them done while it is traced.
    is_eager: bool = False
    #: With `is_eager`: pass JAX arrays, but trace the arithmetic on them, so that it can be
    #: checked.
    is_staged: bool = False

    def __call__(self) -> Any:
        if not self.is_eager:
            return self._run(self.data.entries)
        with nullcontext() if self.is_staged else jax.ensure_compile_time_eval():
            return self._run(self.data.entries | jax.tree.map(jax.numpy.asarray, self.data.arrays))

    def _run(self, entries: dict[str, Any]) -> Any:
        if self.takes_mapping:
            return self.function(Columns(entries, entries.__getitem__))
        return self.function(**entries)


def bind_data(
    function: Callable[..., Any], source: Mapping[Any, Any], attempt: Callable[[Any], Any]
) -> BoundCall:
    """Read the entries of `source` that `function` uses.

    `attempt` runs a function of no arguments, so that the entries that it accesses are recorded.
    """
    names = get_argument_names(function, source)
    if names is not None:
        return BoundCall(function, read_data(source, names))
    accessed: dict[Any, None] = {}

    def read(name: Any) -> Any:
        accessed[name] = None
        data = read_data(source, [name])
        value = data.entries[name]
        if name in data.missing_masks and name not in data.levels:
            value = np.nan_to_num(value, nan=np.nanmax(value))
            return value.astype(int) if (value == value.round()).all() else value
        return value

    def run_eagerly() -> Any:
        with jax.ensure_compile_time_eval():
            return function(Columns(source, lambda name: _to_device(read(name))))

    try:
        attempt(lambda: function(Columns(source, read)))
    except Exception:
        attempt(run_eagerly)
    return BoundCall(function, read_data(source, list(accessed)), takes_mapping=True)


def _to_device(value: Any) -> Any:
    return jax.numpy.asarray(value) if isinstance(value, np.ndarray) else value
