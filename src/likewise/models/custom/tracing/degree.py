"""Static analysis of the polynomial degree of a traced computation in its inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_LINEAR_PRIMITIVES = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "copy", "concatenate", "stack"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "split", "pad"),
}
#: Linear in these operands, if the others are constant.
_LINEAR_OPERANDS = {
    "div": slice(0, 1),
    "gather": slice(0, 1),
    "dynamic_slice": slice(0, 1),
    "dynamic_update_slice": slice(0, 2),
    "scatter": slice(0, 3, 2),
    "scatter-add": slice(0, 3, 2),
    "select_n": slice(1, None),
    "triangular_solve": slice(1, 2),
}


def compute_degrees(jaxpr: Any, inputs: Sequence[float]) -> list[float]:
    """Return an upper bound on the degree of each output: infinite if it may not be polynomial."""
    variable_degrees = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
    for equation in jaxpr.eqns:
        if any(input_degrees := [variable_degrees.get(id(var), 0) for var in equation.invars]):
            variable_degrees.update(
                zip(
                    map(id, equation.outvars),
                    _propagate_degrees(equation, input_degrees),
                    strict=True,
                )
            )
    return [variable_degrees.get(id(var), 0) for var in jaxpr.outvars]


def _propagate_degrees(equation: Any, input_degrees: list[float]) -> list[float]:
    name, params, degree = equation.primitive.name, equation.params, np.inf
    if name == "jit":
        return compute_degrees(params["jaxpr"].jaxpr, input_degrees)
    if name == "scan":
        return _propagate_scan_degrees(equation, input_degrees)
    if name in _LINEAR_PRIMITIVES or (
        name == "convert_element_type" and params["new_dtype"].kind == "f"
    ):
        degree = max(input_degrees)
    elif name in ("mul", "dot_general"):
        degree = sum(input_degrees)
    elif name == "square" or (name == "integer_pow" and params["y"] > 0):
        degree = params.get("y", 2) * input_degrees[0]
    elif name in _LINEAR_OPERANDS:
        others = input_degrees.copy()
        del others[_LINEAR_OPERANDS[name]]
        degree = np.inf if any(others) else max(input_degrees)
    return [degree] * len(equation.outvars)


def _propagate_scan_degrees(equation: Any, input_degrees: list[float]) -> list[float]:
    """Iterate the degrees of the carry of a `scan` to a fixed point; return the output degrees."""
    step = equation.params["jaxpr"].jaxpr
    if (len(step.invars), len(step.outvars)) != (len(input_degrees), len(equation.outvars)):
        return [np.inf] * len(equation.outvars)
    carry = get_carry_slice(equation)
    while True:
        outputs = compute_degrees(step, input_degrees)
        carry_degrees = [max(pair) for pair in zip(input_degrees[carry], outputs, strict=False)]
        if carry_degrees == input_degrees[carry]:
            return carry_degrees + outputs[len(carry_degrees) :]
        input_degrees[carry] = [degree if degree <= 2 else np.inf for degree in carry_degrees]


def get_carry_slice(equation: Any) -> slice:
    """Return the positions of the carry among the inputs of a `scan` equation."""
    step = equation.params["jaxpr"].jaxpr
    # The inputs are constants, then the carry, then arrays that lose an axis in a step.
    end, count = (
        _count_equal_shapes(step.invars, equation.invars),
        _count_equal_shapes(step.outvars, equation.outvars),
    )
    return slice(end - count, end)


def _count_equal_shapes(inner: Sequence[Any], outer: Sequence[Any]) -> int:
    return sum(a.aval.shape == b.aval.shape for a, b in zip(inner, outer, strict=True))
