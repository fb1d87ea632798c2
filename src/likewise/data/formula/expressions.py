"""A column, or a function of columns, as one part of a formula's term."""

import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from inspect import Parameter, signature

import numpy as np
import pandas as pd
from pandas.arrays import BooleanArray

from likewise.data.formula.categorical import CONTRASTS, LABEL_FUNCTIONS
from likewise.data.formula.factors import MAX_MAGNITUDE, require_numeric
from likewise.data.formula.functions import (
    ALTERNATIVES,
    CASTS,
    CONSTANTS,
    DEFAULT_CONSTANTS,
    FUNCTIONS,
    STATEFUL,
)
from likewise.data.formula.interpreter import (
    Interpreter,
    has_missing_rule,
    is_stateful,
    translate_evaluation_errors,
)
from likewise.data.formula.interpreter import State as State
from likewise.data.formula.interpreter import use_shared_state as use_shared_state
from likewise.data.formula.syntax import Call, Constant, Name, Node, make_operation, parse_tree
from likewise.data.formula.values import ISO_DATE, Value, is_missing, to_numbers
from likewise.data.missing import ConditionalColumn
from likewise.errors import DataError, ModelError, check_choice, check_options
from likewise.numerics.arrays import Array
from likewise.suggestions import suggest_name


@dataclass(frozen=True)
class Expression:
    """A column, or a function of columns."""

    label: str
    #: For `complete_rows`. The names carry the rule for missing values, where there is one.
    columns: tuple[str, ...]
    tree: Node = field(compare=False, repr=False)
    #: Whether it follows formula version 1.
    legacy: bool = field(default=False, compare=False, repr=False)
    #: If not None, the state for callers that keep none. The first evaluation fills it.
    default_state: State | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_column(cls, name: str, legacy: bool = False) -> Expression:
        return cls(name, (name,), Name(name, text=f"`{name}`"), legacy)

    @classmethod
    def parse(cls, text: str, columns: Collection[str] = (), legacy: bool = False) -> Expression:
        """Parse `text`. A name in `columns` shadows a constant such as `pi`."""
        return cls.from_tree(_resolve_names(parse_tree(text, legacy), columns, legacy), legacy)

    @classmethod
    def parse_call_arguments(
        cls, text: str, columns: Collection[str] = (), legacy: bool = False
    ) -> tuple[tuple[Expression, ...], dict[str, Value]]:
        """Parse a call into its positional arguments and its literal keyword arguments."""
        call = parse_tree(text, legacy)
        if not isinstance(call, Call) or not call.function[0].isalpha():
            raise ModelError(f"Cannot read {text!r}: nothing may follow the call.")

        def convert(node: Node) -> Expression:
            return cls.from_tree(_resolve_names(node, columns, legacy), legacy)

        options = {}
        for name, node in call.keywords.items():
            if (value := convert(node)).columns:
                raise ModelError(f"In {text}, {name} must be a number or quoted text.")
            options[name] = value.evaluate(pd.DataFrame())
        return tuple(map(convert, call.arguments)), options

    @classmethod
    def from_tree(cls, tree: Node, legacy: bool = False) -> Expression:
        if isinstance(tree, Name):
            return cls.from_column(tree.name, legacy)
        names = dict.fromkeys(node.name for node in tree.walk() if isinstance(node, Name))
        if legacy or not has_missing_rule(tree):
            return cls(tree.text, tuple(names), tree, legacy)
        rule = cls(tree.text, tuple(names), tree)
        return replace(rule, columns=tuple(ConditionalColumn(n, False, (rule,)) for n in names))

    @property
    def label_columns(self) -> tuple[str, ...]:
        """The columns that it uses as labels: as a factor, or in a test of equality with text."""
        return tuple(dict.fromkeys(_find_label_columns(self.tree)))

    def add(self, other: Expression) -> Expression:
        return Expression.from_tree(make_operation("+", self.tree, other.tree), self.legacy)

    def with_default_state(self) -> Expression:
        """Return a copy that keeps the state of its first evaluation, for use as a group label."""
        return (
            self if self.legacy or not self.list_transforms() else replace(self, default_state={})
        )

    def evaluate(self, table: pd.DataFrame, state: State | None = None) -> Value:
        """Return a numeric or boolean array, a Series of labels, a `Factor` or a `Basis`."""
        if state is None:
            state = {} if self.default_state is None else self.default_state
        with translate_evaluation_errors(self.label):
            value = Interpreter(table, state, self.legacy).evaluate(self.tree)
        if isinstance(self.tree, Call) and isinstance(value, pd.Series) and not self.legacy:
            if len(value) != len(table):
                raise DataError(f"{self.label} must give one value for each row.")
            if undefined_count := is_missing(value).sum():
                raise DataError(f"{self.label} is undefined in {undefined_count:,} rows.")
        return to_numbers(value) if isinstance(value, BooleanArray) else value

    def find_missing(self, table: pd.DataFrame) -> Array:
        """Return whether the value is NA in each row of `table`, by R's rules."""
        with translate_evaluation_errors(self.label):
            return Interpreter(table, {}).find_missing(self.tree)

    def list_transforms(self) -> list[Transform]:
        """Return the stateful calls, each after the calls nested in it."""
        calls = [node for node in self.tree.walk() if isinstance(node, Call) and is_stateful(node)]
        return [Transform(call) for call in reversed(calls)]

    def evaluate_numeric(
        self, table: pd.DataFrame, state: State | None = None, advice: str = ""
    ) -> Array:
        """Return one finite number for each row of `table`."""
        limit = sys.float_info.max if self.legacy else MAX_MAGNITUDE
        values = require_numeric(
            self.evaluate(table, state), self.label, advice, max_magnitude=limit
        )
        if values.shape not in ((), (len(table),)):
            raise DataError(f"{self.label} must give one number for each row.")
        return values if values.ndim else np.full(len(table), values)


class Transform:
    """One call of a stateful function, such as a spline."""

    def __init__(self, call: Call) -> None:
        self.call, self.name, self.text = call, call.function, call.text

    def evaluate_raw_argument(self, table: pd.DataFrame) -> Value:
        """Return its first argument, which may be labels."""
        return Interpreter(table, {}).evaluate(self.call.arguments[0])

    def evaluate_argument(self, table: pd.DataFrame) -> tuple[Array, Array]:
        """Return the non-missing numbers of its first argument, and the mask of their rows."""
        values, is_present = Interpreter(table, {}).evaluate_argument(self.call)
        return require_numeric(values, self.call.arguments[0].text), is_present

    def evaluate_options(self, table: pd.DataFrame) -> dict[str, Value]:
        """Return the arguments after the first by name, including defaults."""
        interpreter = Interpreter(table, {})
        unnamed = map(interpreter.evaluate, self.call.arguments[1:])
        named = interpreter.evaluate_keywords(self.call)
        bound = signature(STATEFUL[self.name]).bind(None, None, *unnamed, **named)
        bound.apply_defaults()
        options = dict(list(bound.arguments.items())[2:])
        return options.pop("options", {}) | options


def _resolve_names(node: Node, columns: Collection[str], legacy: bool) -> Node:
    """Replace the names of constants by their values, and check every call."""
    if isinstance(node, Name):
        constants = CONSTANTS if legacy or node.text in columns else CONSTANTS | DEFAULT_CONSTANTS
        return Constant(constants[node.text], text=node.text) if node.text in constants else node
    if not isinstance(node, Call):
        return node
    arguments = [_resolve_names(child, columns, legacy) for child in node.arguments]
    keywords = {k: _resolve_names(child, columns, legacy) for k, child in node.keywords.items()}
    if node.function in ("C", "factor") and len(arguments) > 1 and isinstance(arguments[1], Name):
        # A bare name, as in C(g, Sum), is a contrast and not a column.
        check_choice("contrast", contrast := arguments[1].text, CONTRASTS)
        arguments[1] = Call(contrast, (), text=contrast)
    if node.function[0].isalpha() or node.function[0] in "`_":
        _check_call(node)
    return replace(node, arguments=tuple(arguments), keywords=keywords)


def _check_call(call: Call) -> None:
    name = call.function
    if name in ALTERNATIVES:
        raise ModelError(f"An expression has no {name}(). {ALTERNATIVES[name]}")
    if name not in FUNCTIONS:
        suggestion = suggest_name(name, list(FUNCTIONS))
        advice = f"Did you mean {suggestion!r}?" if suggestion else "Compute it as a column."
        raise ModelError(f"Unknown function {name!r}. {advice}")
    function = FUNCTIONS[name]
    if isinstance(function, np.ufunc) or name in ("ifelse", "where", *CASTS):
        count = function.nin if isinstance(function, np.ufunc) else 1 if name in CASTS else 3
        if call.keywords or len(call.arguments) != count:
            raise ModelError(f"In {call.text}, {name} takes {count} unnamed argument(s).")
    elif not call.arguments and name not in ("c", "seq", *CONTRASTS):
        raise ModelError(f"In {call.text}, {name} needs a column as its first, unnamed argument.")
    elif call.keywords:
        skipped = bool(call.arguments) + (name in STATEFUL)
        parameters = list(signature(function).parameters.values())[skipped:]
        if all(parameter.kind is not Parameter.VAR_KEYWORD for parameter in parameters):
            option_names = [
                parameter.name.rstrip("_").replace("_", ".") for parameter in parameters
            ]
            check_options(
                (k.replace("_", ".") for k in call.keywords), option_names, f"option of {name}"
            )


def _find_label_columns(tree: Node) -> Iterator[str]:
    for call in (node for node in tree.walk() if isinstance(node, Call)):
        operands: tuple[Node, ...] = ()
        if call.function in LABEL_FUNCTIONS:
            is_variadic = call.function in ("interaction", "strata")
            operands = call.arguments if is_variadic else call.arguments[:1]
        elif call.function in ("==", "!=", "%in%"):
            constants = [n.value for n in call.walk() if isinstance(n, Constant)]
            has_label = any(isinstance(v, str) and not ISO_DATE.match(v) for v in constants)
            operands = call.arguments if has_label else ()
        yield from (node.name for node in operands if isinstance(node, Name))
