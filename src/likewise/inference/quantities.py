"""Scalar quantities of interest (parameters and functions of them), and constraints on them."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from likewise.errors import ModelError, NotApplicableError, format_unknown_name
from likewise.inference.description import ModelDescription
from likewise.inference.expressions import parse_expression
from likewise.numerics.arrays import Array
from likewise.numerics.differences import approximate_jacobian
from likewise.numerics.parameters import Box, Parameters, Scalar, validate_value

#: A parameter's name, an arithmetic expression in such names, or a function of them by name.
type QuantityKey = str | Callable[[Any], Any]


@dataclass(frozen=True)
class Quantity:
    """A scalar function of the working vector."""

    name: str
    value: Callable[[Array], float]
    gradient: Callable[[Array], Array]
    limits: tuple[float, float] = (-np.inf, np.inf)
    #: Returns the coordinate bounds that fix the quantity at a value, or None if none do.
    get_fixing_bounds: Callable[[float], Box | None] = lambda value: None
    is_linear: bool = False
    #: The block, if the quantity is a monotone function of that block's one coordinate.
    scalar_block: Scalar | None = None
    #: Its index among the parameters, if it is one.
    index: int | None = None


#: One quantity, several, or a mapping from labels to quantities.
type QuantityKeys = (
    QuantityKey | Quantity | Iterable[QuantityKey | Quantity] | Mapping[str, QuantityKey | Quantity]
)
#: Null values by quantity; or terms and quantities, which are then absent or zero.
type Hypothesis = Mapping[Any, float] | QuantityKey | Iterable[QuantityKey]
#: Equality constraints, as pairs of a quantity and its value.
type Constraints = list[tuple[Quantity, float]]


def resolve_quantity(
    model: ModelDescription, key: QuantityKey | Quantity, x: Array, label: str | None = None
) -> Quantity:
    """Return the quantity that `key` names. A function's limits are probed near `x`."""
    parameters = model.parameters
    if isinstance(key, Quantity):
        return key
    if callable(key):
        name = label or getattr(key, "__name__", "function").replace("<lambda>", "function")
        return _make_function_quantity(name, _wrap_user_function(model, key), parameters, x)
    if key in parameters.names:
        return _make_parameter_quantity(parameters, parameters.index(key))
    if key in model.derived:
        return _make_function_quantity(key, model.derived[key], parameters, x)
    if key in model.aliased:
        raise NotApplicableError(f"{key!r} repeats other columns, so it has no estimate.")
    names = [*parameters.names, *model.derived]
    expression = parse_expression(key, names) if isinstance(key, str) else None
    if expression is None:
        raise ModelError(format_unknown_name("parameter", key, [*names, *model.terms]))
    return _make_function_quantity(
        label or key, _wrap_user_function(model, expression), parameters, x
    )


def resolve_quantities(model: ModelDescription, keys: Any, x: Array) -> list[Quantity]:
    """Resolve one key, several, or a mapping from labels. A term expands to its parameters."""
    if isinstance(keys, Mapping):
        return [resolve_quantity(model, key, x, label) for label, key in keys.items()]
    key_list = keys if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    return [
        resolve_quantity(model, part, x) for key in key_list for part in _expand_term(model, key)
    ]


def resolve_constraints(model: ModelDescription, null: Any, x: Array) -> Constraints:
    """Resolve `null`: values by key, or terms and keys, which are then absent or zero."""
    if hasattr(null, "items"):
        pairs = list(model.flatten_values(null).items()) or list(null.items())
    else:
        key_list = null if isinstance(null, Iterable) and not isinstance(null, str) else [null]
        pairs = [(key, model.terms[key].null if key in model.terms else 0.0) for key in key_list]
    constraints = []
    for key, value in pairs:
        for part in _expand_term(model, key):
            target = resolve_quantity(model, part, x)
            constraints.append((target, _validate_constraint_value(target, value)))
    if not constraints:
        raise ModelError("The hypothesis holds no parameter that was estimated.")
    return constraints


def compute_constraint_residuals(constraints: Constraints, x: Array) -> Array:
    """Return each quantity at `x` minus its constrained value."""
    return np.array(
        [0.0 if (current := t.value(x)) == value else current - value for t, value in constraints]
    )


def compute_constraint_jacobian(constraints: Constraints, x: Array) -> Array:
    """Return the gradients of the constrained quantities at `x`, one in each row."""
    return np.array([target.gradient(x) for target, _ in constraints]).reshape(
        len(constraints), len(x)
    )


def format_constraints(constraints: Constraints) -> str:
    """Return `constraints` as text, such as "a = 0, b = 1"."""
    return ", ".join(f"{target.name} = {value:g}" for target, value in constraints)


def _expand_term(model: ModelDescription, key: QuantityKey) -> list[QuantityKey]:
    if isinstance(key, str) and key in model.terms and key not in model.parameters.names:
        return [name for name in model.terms[key].parameters if name not in model.aliased]
    if isinstance(key, str) and key[:4] + key[-1:] == "exp()" and key[4:-1] in model.terms:
        return [f"exp({name})" for name in _expand_term(model, key[4:-1])]
    return [key]


def _validate_constraint_value(target: Quantity, value: Any) -> float:
    number = validate_value(target.name, value, *target.limits)
    box = target.get_fixing_bounds(number) or {0: (number, number)}
    if any(low == high and np.isinf(low) for low, high in box.values()):
        raise ModelError(f"The model is not defined at {target.name} = {number:g}.")
    return number


def _make_parameter_quantity(parameters: Parameters, index: int) -> Quantity:
    k = parameters.get_block_index(index)
    block = parameters.blocks[k]
    columns = parameters.columns[k]
    row = index - parameters.rows[k].start

    def gradient(x: Array) -> Array:
        full = np.zeros(parameters.size)
        full[columns] = block.jacobian(x[columns])[row]
        return full

    return Quantity(
        parameters.names[index],
        lambda x: float(block.to_natural(x[columns])[row]),
        gradient,
        tuple(parameters.limits[index]),
        lambda value: parameters.get_fixing_bounds(index, value),
        block.linear,
        block if isinstance(block, Scalar) else None,
        index,
    )


def _make_function_quantity(
    name: str, value: Callable[[Array], float], parameters: Parameters, x: Array
) -> Quantity:
    """Wrap `value` as a quantity, with a limit wherever one parameter bound fixes it.

    For example, sd = 0 fixes a variance ratio at 0.
    """
    lower, upper = parameters.lower, parameters.upper
    margin = np.minimum(0.1, (upper - lower) / 10)
    interior_point = np.clip(x, lower + margin, upper - margin)
    second_point = interior_point + margin * np.sin(np.arange(len(x)) + 1.0) / 2
    bounds_by_limit: dict[float, Box] = {}
    for bounds in (lower, upper):
        for i in np.flatnonzero(np.isfinite(bounds)):
            first_value, second_value = (
                value(np.where(np.arange(len(x)) == i, bounds, p))
                for p in (interior_point, second_point)
            )
            if first_value == second_value != value(interior_point):
                bounds_by_limit.setdefault(first_value, {int(i): (bounds[i], bounds[i])})
    centre = value(interior_point)
    limits = (
        max((limit for limit in bounds_by_limit if limit < centre), default=-np.inf),
        min((limit for limit in bounds_by_limit if limit > centre), default=np.inf),
    )
    return Quantity(
        name,
        value,
        lambda x: approximate_jacobian(value, x, 1e-6, lower, upper),
        limits,
        bounds_by_limit.get,
    )


class _NamedValues(dict[str, Any]):
    """Natural values by name, as a user's function receives them."""

    def __init__(self, model: ModelDescription, x: Array) -> None:
        super().__init__(zip(model.parameters.names, model.parameters.to_natural(x), strict=True))
        self._model, self._x = model, x

    def __missing__(self, name: str) -> Any:
        if name in self._model.derived:
            return self._model.derived[name](self._x)
        if keys := [key for key in self if key.startswith(f"{name}[")]:
            entries = np.array([self[key] for key in keys])
            shape = [int(last) + 1 for last in re.findall(r"\d+", keys[-1][len(name) :])]
            return entries.reshape(shape) if shape and np.prod(shape) == len(keys) else entries
        raise ModelError(format_unknown_name("parameter", name, self))

    __getattr__ = dict.__getitem__


def evaluate_user_function(
    model: ModelDescription, function: Callable[[Any], Any], x: Array
) -> Array:
    """Evaluate a user's function of the named parameters at the working point `x`."""
    # Differences of a function written with JAX would be noise in single precision.
    jax = sys.modules.get("jax")
    with np.errstate(all="ignore"), jax.enable_x64(True) if jax else nullcontext():
        return np.asarray(function(_NamedValues(model, x)), float)


def _wrap_user_function(
    model: ModelDescription, function: Callable[[Any], Any]
) -> Callable[[Array], float]:
    def value(x: Array) -> float:
        result = evaluate_user_function(model, function, x)
        if result.size != 1:
            raise ModelError(
                f"A function of the parameters must give one number, not {result.size}."
            )
        return float(result.item())

    return value
