"""Expressions against R (peer.R), and against a scalar evaluation of random trees."""

import ast
import json
import math
import operator
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import likewise as lw
from likewise.data.formula.expressions import Expression
from likewise.data.formula.factors import as_factor, format_level, is_text
from likewise.data.tables import select_complete_rows

R_REFERENCE = json.loads(Path(__file__).with_name("peer.json").read_text())
TABLE = pd.DataFrame(R_REFERENCE["table"]).astype({"day": "datetime64[s]"})


def evaluate_rows(text, table):
    """Return the rows that a model would keep, and the expression's value in them."""
    expression = Expression.parse(text, table.columns)
    sample = select_complete_rows(table, expression.columns)
    return sample.rows.tolist(), expression.evaluate(sample.table)


@pytest.mark.parametrize("nullable", [False, True])
@pytest.mark.parametrize("text", R_REFERENCE["expressions"])
def test_values_and_missing_rows_match_r(text, nullable):
    expected = R_REFERENCE["expressions"][text]
    rows, value = evaluate_rows(text, TABLE.convert_dtypes() if nullable else TABLE)
    assert rows == [row for row, each in enumerate(expected["values"]) if each is not None]
    expected_values = [expected["values"][row] for row in rows]
    assert is_text(value) == ("levels" in expected)
    if is_text(value):
        factor = as_factor(value)
        levels = list(map(format_level, factor.levels))
        assert levels == expected["levels"]
        assert [levels[code] for code in factor.codes] == expected_values
    else:
        np.testing.assert_allclose(np.asarray(value, float), expected_values, 1e-10, 1e-12)


# An independent evaluation: one row at a time, with None for NA, from R's ?Syntax and ?Logic.


def propagate_na(function):
    return lambda *operands: None if None in operands else float(function(*operands))


def apply_and(a, b):
    return 0.0 if 0 in (a, b) else None if None in (a, b) else 1.0


def apply_or(a, b):
    return 1.0 if a or b else None if None in (a, b) else 0.0


COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
BINARY = {
    "|": (1, apply_or),
    "&": (2, apply_and),
    **{symbol: (4, propagate_na(getattr(operator, name))) for symbol, name in COMPARISONS.items()},
    "+": (5, propagate_na(operator.add)),
    "-": (5, propagate_na(operator.sub)),
    "*": (6, propagate_na(operator.mul)),
}
#: Operators with a constant on the right, which keeps every value defined and exact.
POSTFIX = {
    "/ 4": (6, propagate_na(lambda a: a / 4)),
    "%% 3": (7, propagate_na(lambda a: a - 3 * math.floor(a / 3))),
    "%/% 2": (7, propagate_na(lambda a: math.floor(a / 2))),
    "%in% c(0, 1, 4)": (7, lambda a: float(a in (0, 1, 4))),
    "^ 2": (10, propagate_na(lambda a: a * a)),
}
PREFIX = {"!": (3, propagate_na(operator.not_)), "-": (9, propagate_na(operator.neg))}
CALLS = {
    "ifelse": (3, lambda test, yes, no: None if test is None else yes if test else no),
    "pmin": (2, propagate_na(min)),
    "pmax": (2, propagate_na(max)),
    "abs": (1, propagate_na(abs)),
    "is.na": (1, lambda a: float(a is None)),
}
GRID = [
    {"a": a, "b": b, "s": s} for a in (-2, 0, 3, None) for b in (1, 4, None) for s in (0, 1, None)
]
GRID_TABLE = pd.DataFrame(GRID, dtype=float).astype({"s": "boolean"})
LEAVES = {name: operator.itemgetter(name) for name in "abs"}
LEAVES |= {"2": lambda row: 2, "0": lambda row: 0, "TRUE": lambda row: 1, "NA": lambda row: None}


def enclose(tree, min_precedence):
    return tree[0] if tree[1] >= min_precedence else f"({tree[0]})"


def combine(text, precedence, function, operands):
    """A tree is its text with the fewest parentheses, its precedence and its value in a row."""
    return text, precedence, lambda row: function(*(tree[2](row) for tree in operands))


def make_binary(symbol, left, right):
    precedence, function = BINARY[symbol]
    texts = enclose(left, precedence + (symbol in COMPARISONS)), enclose(right, precedence + 1)
    return combine(f" {symbol} ".join(texts), precedence, function, [left, right])


def make_postfix(symbol, tree):
    precedence, function = POSTFIX[symbol]
    text = f"{enclose(tree, precedence + (symbol == '^ 2'))} {symbol}"
    return combine(text, precedence, function, [tree])


def make_prefix(symbol, tree):
    precedence, function = PREFIX[symbol]
    return combine(symbol + enclose(tree, precedence), precedence, function, [tree])


def make_call(name, *trees):
    count, function = CALLS[name]
    text = f"{name}({', '.join(tree[0] for tree in trees[:count])})"
    return combine(text, 11, function, trees[:count])


TREES = st.recursive(
    st.sampled_from([(text, 11, function) for text, function in LEAVES.items()]),
    lambda inner: st.one_of(
        st.builds(make_binary, st.sampled_from(list(BINARY)), inner, inner),
        st.builds(make_binary, st.sampled_from("&|<"), inner, inner),
        st.builds(make_postfix, st.sampled_from(list(POSTFIX)), inner),
        st.builds(make_prefix, st.sampled_from(list(PREFIX)), inner),
        st.builds(make_call, st.sampled_from(list(CALLS)), inner, inner, inner),
    ),
    max_leaves=10,
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(TREES)
def test_random_expressions_match_a_scalar_evaluation(tree):
    text, _, evaluate = tree
    expected = np.array([evaluate(row) for row in GRID], float)
    expression = Expression.parse(text)
    assert expression.find_missing(GRID_TABLE).tolist() == np.isnan(expected).tolist()
    values = np.asarray(expression.evaluate(GRID_TABLE), float)
    np.testing.assert_allclose(np.broadcast_to(values, expected.shape), expected)
    assert Expression.parse(expression.label).tree.text == expression.tree.text


PYTHON_TEXT = st.recursive(
    st.sampled_from(["x", "2", "1e3", ".50", "'a'", '"it\'s"', "True", "[1, 2,]", "(1,)"]),
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from([*"+-*/%&|<", "**", "//"]), inner).map("".join),
        st.builds(str.format, st.sampled_from(["({})", "-{}", "log({})", "bs({},df=4)"]), inner),
    ),
    max_leaves=8,
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(PYTHON_TEXT.filter(lambda text: text.count("<") < 2))
def test_labels_are_those_in_saved_files(text):
    """Formula version 1 named parameters by `ast.unparse`."""
    expected = ast.unparse(ast.parse(text, mode="eval"))
    assert Expression.parse(text, legacy=True).label == expected


def test_a_column_shadows_a_constant():
    table = pd.DataFrame({"pi": [1.0, 2.0], "T": [3.0, 4.0]})
    assert evaluate_rows("pi * T", table)[1].tolist() == [3, 8]


def test_text_is_a_date_in_the_time_zone_of_the_column():
    times = pd.to_datetime(["2020-01-31 23:30", "2020-02-01 00:30"]).tz_localize("Asia/Tokyo")
    table = pd.DataFrame({"time": times})
    for text in ("time >= '2020-02-01'", "as.Date(time) == '2020-02-01'"):
        assert evaluate_rows(text, table)[1].tolist() == [False, True]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("C(g, levels=c(1, 2)) + x", ("g",)),
        ("x > 0 & g %in% c('a', 'b') | h == 'c'", ("g", "h")),
        ("interaction(g, h)", ("g", "h")),
        ("factor(x > 0)", ()),
        ("day == '2024-01-31'", ()),
    ],
)
def test_label_columns(text, expected):
    assert Expression.parse(text).label_columns == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 < x < 2", "cannot be chained"),
        ("s && x > 0", "the operator is '&'"),
        ("k == c(1, 2)", "%in%"),
        ("k * c(1, 2)", "vector of constants"),
        ("day > '01/02/2020'", "'01/02/2020' is not a date"),
        ("g > 2", "must hold numbers"),
        ("as.numeric(g)", r"'a' is not a number.*as.numeric\(factor"),
        ("min(k, 2)", "pmin"),
        ("cut(k, quantile(k, c(0, 0.5, 1)))", "value 1.*include.lowest"),
        ("cut(k, c(1, 1, 2))", "distinct breaks"),
        ("cut(k, 3, rihgt=FALSE)", "Did you mean 'right'"),
        ("ordered(g)", "needs levels"),
        ("ifelse(log(x) > 0, 'a', 'b')", "undefined in 2 rows"),
        ("bs(k, knots=c(2, 30))", "knots 30.0 of bs.. are outside"),
        ("k %in% 1:1e9", "at most 10,000"),
    ],
)
def test_errors_name_the_cause(text, message):
    with pytest.raises(lw.LikewiseError, match=message):
        evaluate_rows(text, TABLE)


@pytest.mark.parametrize("term", R_REFERENCE["splines"])
def test_spline_predictions_match_r(term):
    fit = lw.fit(f"y ~ {term}", R_REFERENCE["curve"])
    assert fit.status == "ok"
    assert fit.predict(R_REFERENCE["grid"]).tolist() == pytest.approx(
        R_REFERENCE["splines"][term], abs=1e-6
    )


@pytest.mark.parametrize("term", ["ns(x, df=5)", "bs(x, df=6)", "ns(x, df=2)"])
def test_splines_of_mostly_zero_counts_have_full_rank(term):
    x = np.r_[np.zeros(80), np.arange(20) % 10 + 1]
    fit = lw.fit(f"y ~ {term}", {"x": x, "y": np.sqrt(x) + np.sin(np.arange(100))})
    assert fit.status == "ok"
    assert fit.df == int(term[-2]) + 2
