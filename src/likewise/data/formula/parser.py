"""The grammar of a formula: Wilkinson and Rogers's term algebra, with lme4's grouping terms."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from likewise.data.formula.expressions import Expression
from likewise.data.formula.records import (
    Autoregression,
    Field,
    Formula,
    Grouping,
    Outcome,
    Product,
    list_columns,
)
from likewise.data.formula.syntax import COMPARISONS, NAME, NAMESPACE, OPERATOR, STRING
from likewise.data.formula.versions import LegacyFormula
from likewise.errors import ModelError, TooLargeError

MAX_CHARACTERS = 50_000
MAX_TERMS = 5_000
MAX_DEPTH = 30
MAX_DEGREE = 10

_TOKEN = re.compile(rf"\s*{NAMESPACE}({STRING}|{NAME}|\d+|{OPERATOR}|\S)")
#: Operators that have no meaning between terms, so that they mark an expression.
_EXPRESSION_OPERATORS = {*COMPARISONS, "&", "!", "%%", "%/%"}
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "%in%": 3, ":": 4, "^": 5, "**": 5}
_SPATIAL_TERM_FIELDS = {"field": "fields", "neighbours": "neighbourhoods"}
_RESPONSE_ARGUMENT_COUNTS = {"cbind": (2,), "Surv": (1, 2, 3)}

#: Products in the order written, each under the set of its parts, so that a:b is b:a.
Terms = dict[frozenset[Expression], Product]
_INTERCEPT: frozenset[Expression] = frozenset()


def parse_formula(text: str, columns: Sequence[str] = ()) -> Formula:
    """Parse `response ~ terms` or `~ terms`. A dot stands for the other `columns`."""
    if not isinstance(text, str):
        raise ModelError(f"A formula is text such as 'y ~ x', not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise TooLargeError(f"A formula may have at most {MAX_CHARACTERS:,} characters.")
    return _Parser(_keep_version(text, text.strip()), columns).parse()


def parse_terms(option: str, text: object, columns: Sequence[str] = ()) -> Formula:
    """Parse the fixed terms of `option`, with or without '~'. None means an intercept."""
    text = "1" if text is None else text
    if not isinstance(text, str):
        raise ModelError(f"{option}= takes a formula, such as '~ x', not {text!r}.")
    formula = parse_formula(text if "~" in text else _keep_version(text, f"~ {text}"), columns)
    if formula.response is not None or formula.has_latents:
        raise ModelError(f"{option}= takes fixed terms with no response, such as '~ x'.")
    return formula


def _keep_version(source: str, text: str) -> str:
    return LegacyFormula(text) if isinstance(source, LegacyFormula) else text


class _Parser:
    def __init__(self, text: str, columns: Sequence[str]) -> None:
        self.text, self.columns, self.legacy = text, columns, isinstance(text, LegacyFormula)
        #: The columns that a dot stands for.
        self.predictors = columns
        #: The parts that are calls of strata().
        self.strata_calls: set[Expression] = set()
        #: Their distinct arguments, in order.
        self.strata: dict[Expression, None] = {}
        self.tokens = list(_TOKEN.finditer(text))
        self.position = self.depth = self.operation_count = 0
        #: Terms that are not columns of the design, each with the `Formula` field that holds it.
        self.special_terms: list[tuple[str, Any]] = []

    def parse(self) -> Formula:
        tokens = [token[1] for token in self.tokens]
        if tokens.count("~") != 1:
            self.fail("it needs exactly one '~', as in 'y ~ x'")
        self.position = tokens.index("~") + 1
        left = self.text[: self.tokens[self.position - 1].start(1)].strip()
        response = self.parse_outcome(left) if left else None
        response_columns = list_columns(response.parts) if response else []
        self.predictors = [name for name in self.columns if name not in response_columns]
        terms = _sort_by_degree(self.sum(intercept=True))
        terms = tuple(term for term in terms if not term or set(term) - self.strata_calls)
        if self.peek() in ("|", "||"):
            self.fail("a grouping term needs its own parentheses, as in (1 | group)")
        self.expect("")
        kinds = {kind for kind, _ in self.special_terms}
        special = {
            kind: tuple(term for k, term in self.special_terms if k == kind) for kind in kinds
        }
        return Formula(self.text, response, terms, strata=tuple(self.strata), **special)

    def sum(self, intercept: bool) -> Terms:
        terms: Terms = {_INTERCEPT: ()} if intercept else {}
        sign = self.take() if self.peek() in ("+", "-") else "+"
        while True:
            if self.peek() == "-":
                sign = "+" if sign == self.take() else "-"
            special_count = len(self.special_terms)
            operand: Terms
            if self.peek() == "0":
                self.take()
                sign, operand = "-" if sign == "+" else "+", {_INTERCEPT: ()}
            else:
                operand = self.parse_product(2)
            if sign == "+":
                terms |= {key: term for key, term in operand.items() if key not in terms}
            else:
                self.check_no_special_terms(special_count)
                if any(key and key <= self.strata_calls for key in operand):
                    self.fail("strata can only be added")
                terms = {key: term for key, term in terms.items() if key not in operand}
            self.check_expansion_limit(len(operand), len(terms))
            if self.peek() not in ("+", "-"):
                return terms
            sign = self.take()

    def parse_product(self, min_precedence: int) -> Terms:
        special_count = len(self.special_terms)
        left = self.parse_atom()
        while _PRECEDENCE.get(self.peek(), 0) >= min_precedence:
            operator = self.take()
            if operator == "%in%" and self.peek() == "c" and self.peek(1) == "(":
                self.fail("between terms %in% means nesting; write I(g %in% c(...))")
            if operator in ("^", "**"):
                left = self.expand_power(left, self.take())
            else:
                left = self.combine_terms(
                    operator, left, self.parse_product(_PRECEDENCE[operator] + 1)
                )
            self.check_no_special_terms(special_count)
        return left

    def combine_terms(self, operator: str, left: Terms, right: Terms) -> Terms:
        self.check_expansion_limit(len(left) * len(right), len(left))
        if operator == "/":
            outer = tuple(part for term in left.values() for part in term)
            return left | _collect_terms(outer + term for term in right.values())
        crossed = [a + b for a in left.values() for b in right.values()]
        return _collect_terms(
            [*left.values(), *right.values(), *crossed] if operator == "*" else crossed
        )

    def expand_power(self, terms: Terms, exponent: str) -> Terms:
        if exponent not in map(str, range(1, MAX_DEGREE + 1)):
            self.fail(f"an exponent must be a whole number from 1 to {MAX_DEGREE}")
        if len(terms) == 1 and exponent != "1":
            self.fail(f"for a power of a variable write I(x**{exponent})")
        result = terms
        for _ in range(int(exponent) - 1):
            result = self.combine_terms("*", result, terms)
        return result

    def parse_atom(self) -> Terms:
        token = self.take()
        if token == "1":
            return {_INTERCEPT: ()}
        if token == ".":
            return _collect_terms(
                (Expression.from_column(name, self.legacy),) for name in self.predictors
            )
        if token == "!":
            return self.parse_negation()
        if token == "(":
            return self.parse_parenthesis()
        if not re.fullmatch(NAME, token):
            self.fail(f"unexpected {token!r}" if token else "it ends too soon")
        if self.peek() != "(":
            return _collect_terms([(Expression.from_column(token.strip("`"), self.legacy),)])
        start = self.tokens[self.position - 1].start(1)
        bar, end = self.find_closing_parenthesis(self.position + 1)
        text = self.text[start : self.tokens[end].end(1)]
        if token == "ar1":
            self.take()
            time = self.parse_expression(self.get_source_text(self.position, bar or end))
            self.position = bar + 1 if bar else end
            factors = _as_group_labels(self.parse_single_product()) if bar else ()
            self.special_terms.append(("autoregressions", Autoregression(text, time, factors)))
            self.expect(")")
            return {}
        self.position = end + 1
        if token in _SPATIAL_TERM_FIELDS:
            coordinates, options = Expression.parse_call_arguments(text, self.columns, self.legacy)
            if not coordinates:
                self.fail(f"{token}(...) needs at least one coordinate")
            self.special_terms.append(
                (_SPATIAL_TERM_FIELDS[token], Field(text, coordinates, options))
            )
        elif token == "strata":
            self.strata |= dict.fromkeys(_as_group_labels(self.parse_arguments(text, range(1, 5))))
            self.strata_calls.add(call := self.parse_expression(text))
            return _collect_terms([(call,)])
        elif token == "offset":
            self.special_terms.append(("offsets", self.parse_arguments(text, (1,))[0]))
        else:
            return _collect_terms([(self.parse_expression(text),)])
        return {}

    def parse_parenthesis(self) -> Terms:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise TooLargeError(f"A formula may nest parentheses at most {MAX_DEPTH} deep.")
        (bar, end), special_count = (
            self.find_closing_parenthesis(self.position),
            len(self.special_terms),
        )
        if not bar and self.is_expression(self.position, end):
            terms = _collect_terms(
                [(self.parse_expression(self.get_source_text(self.position, end)),)]
            )
            self.position = end
        else:
            terms = self.sum(intercept=bool(bar))
        if bar:
            if self.peek() not in ("|", "||"):
                self.expect("|")
            correlated = self.take() == "|"
            factors = list(self.sum(intercept=False).values())
            self.check_no_special_terms(special_count)
            if not terms or not factors or () in factors:
                self.fail("a grouping term needs effects and a group, as in (1 | group)")
            group = Grouping(_sort_by_degree(terms), (), correlated)
            if self.strata_calls & {part for term in (*terms.values(), *factors) for part in term}:
                self.fail("a grouping term cannot hold strata()")
            labels = map(_as_group_labels, factors)
            self.special_terms += [
                ("groups", replace(group, factors=label_factors)) for label_factors in labels
            ]
            terms = {}
        self.expect(")")
        self.depth -= 1
        return terms

    def is_expression(self, start: int, stop: int) -> bool:
        """Return whether these tokens hold a comparison or logic outside any inner parentheses."""
        tokens, depth = [token[1] for token in self.tokens[start : stop + 2]], 0
        for index, token in enumerate(tokens[: stop - start]):
            depth += (token == "(") - (token == ")")
            is_membership = tokens[index : index + 3] == ["%in%", "c", "("]
            if depth == 0 and (token in _EXPRESSION_OPERATORS or is_membership):
                return True
        return False

    def parse_negation(self) -> Terms:
        """Parse `!x` as the last term. In R it would also apply to any term that follows it."""
        start = self.tokens[self.position - 1].start(1)
        self.position += self.peek() != "("
        if self.peek() == "(":
            self.position = self.find_closing_parenthesis(self.position + 1)[1] + 1
        if self.peek() not in ("", "|", "||"):
            self.fail("'!' would apply to all that follows it; write I(!x)")
        end = self.tokens[min(self.position, len(self.tokens)) - 1].end(1)
        return _collect_terms([(self.parse_expression(self.text[start:end]),)])

    def parse_expression(self, text: str) -> Expression:
        return Expression.parse(text, self.columns, self.legacy)

    def parse_arguments(self, call: str, counts: Sequence[int]) -> tuple[Expression, ...]:
        parts, options = Expression.parse_call_arguments(call, self.columns, self.legacy)
        if options or len(parts) not in counts:
            raise ModelError(f"{call} must have {' or '.join(map(str, counts))} unnamed arguments.")
        return parts

    def parse_outcome(self, text: str) -> Outcome:
        kind: Any = self.tokens[0][1]
        if kind in _RESPONSE_ARGUMENT_COUNTS and self.tokens[1][1] == "(":
            return Outcome(text, kind, self.parse_arguments(text, _RESPONSE_ARGUMENT_COUNTS[kind]))
        expression = self.parse_expression(text)
        if not expression.columns:
            raise ModelError(f"The response {text!r} names no column.")
        return Outcome(expression.label, "plain", (expression,))

    def parse_single_product(self) -> Product:
        products = list(self.parse_product(2).values())
        if len(products) != 1 or not products[0]:
            self.fail("ar1 takes one grouping factor, as in ar1(time | a:b)")
        return products[0]

    def find_closing_parenthesis(self, start: int) -> tuple[int | None, int]:
        """Return the token indices of any top-level bar and of the closing parenthesis."""
        depth, bar = 0, None
        for index in range(start, len(self.tokens)):
            token = self.tokens[index][1]
            depth += (token == "(") - (token == ")")
            if depth < 0:
                break
            if depth == 0 and token in ("|", "||"):
                bar = bar or index
        else:
            self.fail("a parenthesis is not closed")
        return bar, index

    def get_source_text(self, start: int, stop: int) -> str:
        return self.text[self.tokens[start].start(1) : self.tokens[stop].start(1)]

    def check_no_special_terms(self, special_count: int) -> None:
        if len(self.special_terms) > special_count:
            self.fail("grouping terms, fields and offsets can only be added, each on its own")

    def check_expansion_limit(self, work: int, size: int) -> None:
        self.operation_count += work
        if size > MAX_TERMS or self.operation_count > 20 * MAX_TERMS:
            raise TooLargeError(f"The formula expands to more than {MAX_TERMS:,} terms.")

    def peek(self, offset: int = 0) -> str:
        return (
            self.tokens[self.position + offset][1]
            if self.position + offset < len(self.tokens)
            else ""
        )

    def take(self) -> str:
        token = self.peek()
        self.position += 1
        return token

    def expect(self, token: str) -> None:
        if self.peek() in _EXPRESSION_OPERATORS:
            self.fail(f"a term with {self.peek()!r} needs I(...), as in I(x > 0)")
        if (actual := self.take()) != token:
            self.fail(f"unexpected {actual!r}; put a column name with symbols in `backticks`")

    def fail(self, reason: str) -> NoReturn:
        excerpt = self.text if len(self.text) < 200 else self.text[:200] + "..."
        raise ModelError(f"Cannot read the formula {excerpt!r}: {reason}.")


def _collect_terms(products: Iterable[Product]) -> Terms:
    terms: Terms = {}
    for product in products:
        key = frozenset(product)
        if len(key) > MAX_DEGREE:
            raise TooLargeError(f"An interaction may have at most {MAX_DEGREE} variables.")
        terms.setdefault(key, tuple(dict.fromkeys(product)))
    return terms


def _sort_by_degree(terms: Terms) -> tuple[Product, ...]:
    return tuple(sorted(terms.values(), key=len))


def _as_group_labels(factors: Product) -> Product:
    return tuple(part.with_default_state() for part in factors)
