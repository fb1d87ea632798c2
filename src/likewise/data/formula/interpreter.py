"""Evaluation of an expression tree on a table, with allow-listed functions and no `eval`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import pandas as pd

from likewise.data.formula import functions
from likewise.data.formula.factors import Basis
from likewise.data.formula.functions import CASTS, ELEMENTWISE, FUNCTIONS, STATEFUL, SUMMARIES
from likewise.data.formula.operators import COMPARATORS, NUMERIC_OPERATORS, compare
from likewise.data.formula.syntax import Call, Constant, Name, Node
from likewise.data.formula.values import (
    Value,
    is_label,
    is_missing,
    parse_dates,
    read_column,
    to_numbers,
)
from likewise.data.tables import get_column
from likewise.errors import DataError, LikewiseError, ModelError
from likewise.numerics.arrays import Array

#: The fitted state of each transform, such as a spline, keyed by the text of its call.
State = dict[str, functions.TransformState]

_SHARED_STATE: ContextVar[State | None] = ContextVar("agreed", default=None)
_EVALUATION_ERRORS = (
    TypeError,
    ValueError,
    ArithmeticError,
    LookupError,
    AttributeError,
    RuntimeError,
)
#: Functions whose result is never missing, and those whose result may be known without an argument.
_NEVER_MISSING = {"is.na", "is.finite", "%in%", "c", *SUMMARIES}
_CONDITIONAL = {"&", "|", "ifelse", "where", "pmin", "pmax"}
_WITH_MISSING_RULE = {*_NEVER_MISSING, *_CONDITIONAL, "cut"} - {"c"}


@contextmanager
def use_shared_state(state: State) -> Iterator[None]:
    """Initialise transforms from `state`, fitted to the whole table, within this context."""
    token = _SHARED_STATE.set(state)
    try:
        yield
    finally:
        _SHARED_STATE.reset(token)


@contextmanager
def translate_evaluation_errors(label: str) -> Iterator[None]:
    """Convert an error from NumPy or formulaic to a `ModelError` that names `label`."""
    try:
        with np.errstate(all="ignore"):
            yield
    except LikewiseError:
        raise
    except _EVALUATION_ERRORS as error:
        raise ModelError(f"Cannot compute {label}: {error}") from None


def is_stateful(node: Node) -> bool:
    """Return whether `node` is a call that can learn from the training rows."""
    if not isinstance(node, Call) or node.function not in STATEFUL:
        return False
    if node.function != "cut":
        return True
    breaks = node.keywords.get("breaks", node.arguments[:2][-1])
    return isinstance(breaks, Constant)


def has_missing_rule(tree: Node) -> bool:
    """Return whether `tree` can be missing in other rows than those in which its columns are."""
    return any(
        (isinstance(node, Call) and node.function in _WITH_MISSING_RULE) or _is_na(node)
        for node in tree.walk()
    )


def _is_na(node: Node) -> bool:
    return isinstance(node, Constant) and node.text == "NA"


@dataclass(frozen=True)
class Interpreter:
    """Evaluates nodes on `table`. Stateful calls read `state`, and fill it if it lacks them."""

    table: pd.DataFrame
    state: State
    #: Whether to follow formula version 1.
    legacy: bool = False

    def evaluate(self, node: Node) -> Value:
        if isinstance(node, Constant):
            return node.value
        if isinstance(node, Name):
            return read_column(get_column(self.table, node.name))
        assert isinstance(node, Call)
        if node.function in COMPARATORS:
            return self._compare(node)
        if node.function in STATEFUL:
            return self._apply_stateful(node)
        if function := NUMERIC_OPERATORS.get(node.function) or ELEMENTWISE.get(node.function):
            return self._apply_elementwise(node, function)
        arguments = list(map(self.evaluate, node.arguments))
        if node.function == "%in%":
            arguments[1] = self._convert_dates(arguments[1], node.arguments[0])
        elif (
            node.function == "as.Date" and (dates := self._get_dates(node.arguments[0])) is not None
        ):
            arguments[0] = read_column(dates.dt.tz_localize(None))
        elif node.function == "where" and self.legacy:
            return np.where(*map(to_numbers, arguments))
        elif node.function == "c" and self.legacy:
            return arguments
        return FUNCTIONS[node.function](*arguments, **self.evaluate_keywords(node))

    def evaluate_keywords(self, call: Call) -> dict[str, Value]:
        """Return the named arguments of `call`, with `na.rm` spelt `na_rm` and `from` `from_`."""
        names = ("from_" if name == "from" else name.replace(".", "_") for name in call.keywords)
        return dict(zip(names, map(self.evaluate, call.keywords.values()), strict=True))

    def find_missing(self, node: Node) -> Array:
        """Return the rows in which `node` is NA. An undefined value, such as log(-1), is not NA.

        The result does not depend on `state`, so that it is the same in fitting and prediction.
        """
        missing = np.zeros(len(self.table), bool)
        if isinstance(node, Name):
            return get_column(self.table, node.name).isna().to_numpy()
        if isinstance(node, Constant):
            return missing | _is_na(node)
        assert isinstance(node, Call)
        if node.function in _NEVER_MISSING:
            return missing
        masks = list(map(self.find_missing, node.children))
        missing = reduce(np.logical_or, masks, missing)
        if node.function == "cut" and not self._needs_state(node):
            return missing | is_missing(self.evaluate(node))
        if node.function not in _CONDITIONAL or not missing.any():
            return missing
        if node.function in ("pmin", "pmax"):
            skips = self.evaluate_keywords(node).get("na_rm")
            return reduce(np.logical_and, masks[: len(node.arguments)]) if skips else missing
        if node.function in ("&", "|"):
            for operand, mask in zip(node.arguments, masks, strict=True):
                if not self._needs_state(operand):
                    truth = to_numbers(self.evaluate(operand), operand.text) != 0
                    missing = missing & (mask | (truth == (node.function == "&")))
            return missing
        (test, *_), (test_mask, yes_mask, no_mask) = node.arguments, masks
        if self._needs_state(test):
            return missing
        return test_mask | np.where(to_numbers(self.evaluate(test), test.text), yes_mask, no_mask)

    def evaluate_argument(self, call: Call) -> tuple[Array, Array]:
        """Return the non-missing values of the first argument of `call`, and the mask of those."""
        argument = call.arguments[0]
        x = to_numbers(self.evaluate(argument), argument.text)
        if self.legacy or x.shape != (len(self.table),) or not np.isnan(x).any():
            return x, np.ones(x.shape, bool)
        is_present = ~self.find_missing(argument)
        return x[is_present], is_present

    def _needs_state(self, tree: Node) -> bool:
        calls = (node for node in tree.walk() if isinstance(node, Call) and is_stateful(node))
        return any(
            call.function not in CASTS or is_label(self.evaluate(call.arguments[0]))
            for call in calls
        )

    def _apply_elementwise(self, call: Call, function: Callable[..., Value]) -> Value:
        values = list(map(self.evaluate, call.arguments))
        operands = [to_numbers(v, n.text) for v, n in zip(values, call.arguments, strict=True)]
        if self.legacy and call.function in ("&", "|"):
            return (np.logical_and if call.function == "&" else np.logical_or)(*operands)
        keywords = self.evaluate_keywords(call)
        if not any(isinstance(value, list) for value in values):
            return function(*operands, **keywords)
        if any(isinstance(value, np.ndarray) and value.ndim for value in values):
            raise ModelError(f"{call.text} combines a column with a vector of constants.")
        return np.asarray(function(*operands, **keywords)).tolist()

    def _compare(self, call: Call) -> Value:
        left, right = map(self.evaluate, call.arguments)
        if self.legacy:
            return np.asarray(COMPARATORS[call.function](left, right), bool)
        left = self._convert_dates(left, call.arguments[1])
        return compare(call.function, left, self._convert_dates(right, call.arguments[0]))

    def _convert_dates(self, value: Value, other: Node) -> Value:
        """Convert text to days if `other` is a column of dates, in that column's time zone."""
        if isinstance(value, list):
            return [self._convert_dates(item, other) for item in value]
        if is_label(value) and (dates := self._get_dates(other)) is not None:
            return parse_dates(value, dates.dt.tz)
        return value

    def _get_dates(self, node: Node) -> pd.Series | None:
        values = get_column(self.table, node.name) if isinstance(node, Name) else None
        return values if values is not None and values.dtype.kind == "M" else None

    def _apply_stateful(self, call: Call) -> Value:
        name = call.function
        transform_state = self.state.setdefault(
            call.text, dict((_SHARED_STATE.get() or {}).get(call.text, {}))
        )
        function = functions.LEGACY_STATEFUL.get(name) if self.legacy else None
        function = partial(function or STATEFUL[name], transform_state)
        if name in CASTS:
            return function(*map(self.evaluate, call.arguments))
        options = [self.evaluate(node) for node in call.arguments[1:]]
        keywords = self.evaluate_keywords(call)
        if name == "cut":
            return self._apply_cut(call, function, options, keywords)
        x, is_present = self.evaluate_argument(call)
        if is_present.all() or name in SUMMARIES:
            return function(x, *options, **keywords)
        result = function(x, *options, **keywords)
        values = result.values if isinstance(result, Basis) else result
        filled = np.full((*values.shape[:-1], len(is_present)), np.nan)
        filled[..., is_present] = values
        return Basis(filled, result.names) if isinstance(result, Basis) else filled

    def _apply_cut(
        self,
        call: Call,
        cut: Callable[..., Value],
        options: list[Value],
        keywords: dict[str, Value],
    ) -> Value:
        argument = call.arguments[0]
        x = to_numbers(self.evaluate(argument), argument.text)
        result = cut(x, *options, **keywords)
        outside = is_missing(result) & ~self.find_missing(argument)
        # With learnt breaks, `find_missing` cannot have excluded these rows.
        if outside.any() and self._needs_state(call):
            raise DataError(
                f"{argument.text} has the value {x[outside][0]:g}, which is outside the intervals "
                f"of {call.text}. Add include.lowest=TRUE, or give breaks from -Inf to Inf."
            )
        return result
