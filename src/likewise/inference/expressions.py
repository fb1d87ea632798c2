"""Arithmetic expressions in parameter names, parsed without `eval`."""

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

_MAX_EXPRESSION_LENGTH = 500
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS = {
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "expit": special.expit,
    "logit": special.logit,
}

Expression = Callable[[Mapping[str, Any]], Any]


def parse_expression(text: str, names: Sequence[str]) -> Expression | None:
    """Compile `text`, such as `-Intercept / dose`, to a function of named values, or None."""
    if len(text) > _MAX_EXPRESSION_LENGTH or not names:
        return None
    name_pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    encoded, count = re.subn(
        rf"(?<![\w.])`?({name_pattern})`?(?![\w.])",
        lambda match: f"_{list(names).index(match[1])}",
        text,
    )
    names_by_code = {f"_{i}": name for i, name in enumerate(names)}
    try:
        tree = ast.parse(encoded.replace("^", "**").strip(), mode="eval").body
        return _compile_node(tree, names_by_code) if count else None
    except SyntaxError, KeyError, ValueError, OverflowError, RecursionError, MemoryError:
        return None


def _compile_node(node: ast.expr, names: Mapping[str, str]) -> Expression:
    function: Callable[..., Any]
    match node:
        case ast.Constant(int() | float() as constant):
            number = np.float64(constant)
            return lambda values: number
        case ast.Name(code):
            name = names[code]
            return lambda values: values[name]
        case ast.BinOp(left, operator_node, right):
            function, arguments = _OPERATORS[type(operator_node)], [left, right]
        case ast.UnaryOp(operator_node, operand):
            function, arguments = _OPERATORS[type(operator_node)], [operand]
        case ast.Call(ast.Name(function_name), [argument], []):
            function, arguments = _FUNCTIONS[function_name], [argument]
        case _:
            raise ValueError
    operands = [_compile_node(argument, names) for argument in arguments]
    return lambda values: function(*(part(values) for part in operands))
