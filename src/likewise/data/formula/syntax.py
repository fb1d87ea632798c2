"""A precedence-climbing parser for the expressions inside a formula, with R's operator table."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NoReturn

from likewise.errors import ModelError, TooLargeError

MAX_TOKENS = 400
MAX_DEPTH = 100

_WORD = r"[\w.\u0300-\u036f]"
#: A column or function: words with dots, accents and single spaces, or anything in backticks.
NAME = rf"`[^`]+`|[^\W\d]{_WORD}*(?: {_WORD}+)*"
STRING = r""""[^"\\]*"|'[^'\\]*'"""
#: A package prefix, as in `splines::ns`. It is ignored.
NAMESPACE = r"(?:(?:base|stats|splines|survival)::)?"
OPERATOR = r"\*\*|//|[<>=!]=|&&|\|\||%in%|%/?%"
_TOKEN = re.compile(
    rf"(?P<string>{STRING})|(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)L?"
    rf"|{NAMESPACE}(?P<name>{NAME})|(?P<symbol>{OPERATOR}|\S)"
)

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_NOT, _COMPARISON, _SIGN, _POWER, _ATOM = 3, 4, 11, 12, 13
_PRECEDENCE = {
    "|": 1,
    "&": 2,
    **dict.fromkeys(COMPARISONS, _COMPARISON),
    **dict.fromkeys(("+", "-"), 7),
    **dict.fromkeys(("*", "/", "//", "%"), 8),
    **dict.fromkeys(("%%", "%/%", "%in%"), 9),
    ":": 10,
    "**": _POWER,
}
_LEGACY_PRECEDENCE = _PRECEDENCE | {"|": 5, "&": 6}


@dataclass(frozen=True, kw_only=True)
class Node:
    """`text` is the canonical spelling. It names parameters and saved state, so it is stable."""

    text: str
    #: The precedence of the outermost operator in `text`.
    precedence: int = _ATOM
    #: Whether the source had parentheses around this node.
    parenthesized: bool = False

    def walk(self) -> Iterator[Node]:
        """Yield this node and its descendants, each parent before its children."""
        stack: list[Node] = [self]
        while stack:
            yield (node := stack.pop())
            if isinstance(node, Call):
                stack += reversed(node.children)


@dataclass(frozen=True)
class Constant(Node):
    """A number, string, boolean or None."""

    value: object


@dataclass(frozen=True)
class Name(Node):
    """A column. The parser also returns named constants as these."""

    name: str


@dataclass(frozen=True)
class Call(Node):
    """A function call or an operator, whose `function` is then its symbol."""

    function: str
    arguments: tuple[Node, ...]
    keywords: Mapping[str, Node] = field(default_factory=dict)

    @property
    def children(self) -> tuple[Node, ...]:
        return (*self.arguments, *self.keywords.values())


def parse_tree(text: str, legacy: bool = False) -> Node:
    """Parse one expression. `legacy` selects the precedence of formula version 1."""
    parser = _ExpressionParser(text, _LEGACY_PRECEDENCE if legacy else _PRECEDENCE)
    tree = parser.parse_expression(0)
    parser.expect("")
    return tree


def make_operation(operator: str, left: Node, right: Node, precedence: int | None = None) -> Call:
    """Return the node of a binary operator, with parentheses in its text where they are needed."""
    precedence = precedence or _PRECEDENCE[operator]
    texts = []
    for operand, associates in ((left, operator != "**"), (right, operator == "**")):
        minimum = precedence + (not associates or precedence == _COMPARISON)
        # The redundant parentheses of (a > 1) & b are part of existing parameter names.
        explicit = operand.parenthesized and operand.precedence == _COMPARISON
        texts.append(_format_operand(operand, _ATOM if explicit else minimum))
    text = (":" if operator == ":" else f" {operator} ").join(texts)
    return Call(operator, (left, right), text=text, precedence=precedence)


def _format_operand(node: Node, min_precedence: int) -> str:
    return node.text if node.precedence >= min_precedence else f"({node.text})"


class _ExpressionParser:
    def __init__(self, text: str, precedence: Mapping[str, int]) -> None:
        self.text, self.precedence = text, precedence
        kinds = ((str(match.lastgroup), match) for match in _TOKEN.finditer(text))
        self.tokens = [(kind, "**" if m[kind] == "^" else m[kind]) for kind, m in kinds]
        if len(self.tokens) > MAX_TOKENS:
            raise TooLargeError(f"An expression may have at most {MAX_TOKENS} symbols.")
        self.tokens += [("end", "")] * 2
        self.index = self.depth = 0

    def parse_expression(self, min_precedence: int) -> Node:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise TooLargeError(f"An expression may be nested at most {MAX_DEPTH} deep.")
        left = self.parse_operand()
        while (precedence := self.precedence.get(self.peek(), -1)) >= min_precedence:
            operator = self.take()[1]
            right = self.parse_expression(precedence + (operator != "**"))
            left = make_operation(operator, left, right, precedence)
            if operator in COMPARISONS and self.peek() in COMPARISONS:
                self.fail("comparisons cannot be chained; write a < x & x < b")
        self.depth -= 1
        return left

    def parse_operand(self) -> Node:
        kind, token = self.take()
        if kind == "string":
            return Constant(token[1:-1], text=repr(token[1:-1]))
        if kind == "number":
            number = int(token) if token.isdigit() and len(token) < 300 else float(token)
            return Constant(number, text=repr(number).replace("inf", "1e309"))
        if kind == "name":
            if self.accept("("):
                return self.parse_call(token)
            return Name(token.strip("`"), text=token)
        if token in ("-", "+", "!"):
            precedence = _NOT if token == "!" else _SIGN
            operand = self.parse_expression(precedence)
            text = token + _format_operand(operand, _SIGN)
            return Call(token, (operand,), text=text, precedence=precedence)
        if token == "[":
            items = self.parse_items("]")
            return Call("c", items, text=f"[{', '.join(item.text for item in items)}]")
        if token != "(":
            self.reject(token)
        items = self.parse_items(")")
        if len(items) == 1 and self.tokens[self.index - 2][1] != ",":
            return replace(items[0], parenthesized=True)
        text = ", ".join(item.text for item in items) + "," * (len(items) == 1)
        return Call("c", items, text=f"({text})")

    def parse_call(self, function: str) -> Call:
        keywords: dict[str, Node] = {}
        arguments = self.parse_items(")", keywords)
        texts = [node.text for node in arguments]
        texts += [f"{name}={node.text}" for name, node in keywords.items()]
        name = re.sub(r"^(np|numpy)\.", "", function)
        return Call(name, arguments, keywords, text=f"{function}({', '.join(texts)})")

    def parse_items(
        self, closing: str, keywords: dict[str, Node] | None = None
    ) -> tuple[Node, ...]:
        """Parse up to `closing`. Named items are stored in `keywords`, if that is given."""
        items = []
        while not self.accept(closing):
            kind, name = self.tokens[self.index]
            if keywords is not None and kind == "name" and self.tokens[self.index + 1][1] == "=":
                if name in keywords:
                    self.fail(f"the argument {name!r} is given twice")
                self.index += 2
                keywords[name] = self.parse_expression(0)
            else:
                items.append(self.parse_expression(0))
            if self.peek() != closing:
                self.expect(",")
        return tuple(items)

    def peek(self) -> str:
        return self.tokens[self.index][1]

    def take(self) -> tuple[str, str]:
        self.index += 1
        return self.tokens[self.index - 1]

    def accept(self, token: str) -> bool:
        is_match = self.peek() == token
        self.index += is_match
        return is_match

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.reject(self.peek())

    def reject(self, token: str) -> NoReturn:
        if replacement := {"&&": "&", "||": "|", "=": "==", "~": "!"}.get(token):
            self.fail(f"unexpected {token!r}; the operator is {replacement!r}")
        self.fail(f"unexpected {token!r}" if token else "it ends too soon")

    def fail(self, reason: str) -> NoReturn:
        raise ModelError(
            f"Cannot read {self.text.strip()[:200]!r}: {reason}. An expression may hold columns, "
            "numbers, operators and calls such as log(x). Put other column names in `backticks`."
        )
