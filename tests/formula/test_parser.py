import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import likewise as lw
from likewise.data.formula.matrices import Encoder, encode_groups
from likewise.data.formula.parser import parse_formula
from likewise.data.formula.records import format_term_label

TABLE = pd.DataFrame(
    {
        "y": np.sin(np.arange(24.0)),
        "x": np.arange(1.0, 25) ** 0.5,
        "a": list("pqr") * 8,
        "b": list("uv") * 12,
        "c": list("sstt") * 6,
    }
)


def list_term_labels(terms):
    return " ".join(map(format_term_label, terms))


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ("a*b", "Intercept a b a:b"),
        ("0 + a:b + b:a", "a:b"),
        ("a*b - 1 - a", "b a:b"),
        ("a + -1", "a"),
        ("(a + b + c)^2 - b:c", "Intercept a b c a:b a:c"),
        ("a/b/c", "Intercept a a:b a:b:c"),
        ("a + b %in% a", "Intercept a b:a"),
        ("x + I(x^2) + np.log( x )", "Intercept x I(x ** 2) np.log(x)"),
        (". - c", "Intercept x a b"),
        ("(1 | a) - 1 + x", "x"),
        ("body mass + `a-b (%)`:âge.2 + class", "Intercept body mass class a-b (%):âge.2"),
    ],
)
def test_term_algebra(right, expected):
    assert list_term_labels(parse_formula(f"y ~ {right}", list(TABLE)).terms) == expected


def test_special_terms_are_separated_from_fixed_terms():
    formula = parse_formula(
        "Surv(t0, t1, d) ~ x + (0 + z || a/b) + (1 | a:c) + offset(log(n)) + ar1(day | a:b)"
        " + field(u, v / 1000, kernel='matern', smoothness=1.5) + neighbours(i, j, interior=True)"
    )
    assert list_term_labels(formula.terms) == "Intercept x"
    assert [(list_term_labels(g.terms), g.label, g.is_correlated) for g in formula.groups] == [
        ("z", "a", False),
        ("z", "a:b", False),
        ("Intercept", "a:c", True),
    ]
    assert formula.fields[0].options == {"kernel": "matern", "smoothness": 1.5}
    assert formula.neighbourhoods[0].options == {"interior": True}
    assert format_term_label(formula.autoregressions[0].factors) == "a:b"
    assert set(formula.columns) == {*"dxzabcnuvij", "t0", "t1", "day"}


@pytest.mark.parametrize(
    "right",
    [
        "a*b*c",
        "0 + a + b",
        "a:b",
        "0 + a:b:c",
        "a:x + b",
        "a/b + x:a:c",
        "a + a:b + a:b:c",
        "C(a, Sum)*b + C(c, Treatment('t'))",
        "poly(x, 3):b + scale(y)",
        "poly(x, 2, raw=True)",
        "bs(x, df=5) + cr(y, df=3, constraints='center')",
    ],
)
def test_matrices_match_formulaic(right):
    formulaic = pytest.importorskip("formulaic")
    expected = formulaic.model_matrix(right, TABLE)
    encoder = Encoder(parse_formula(f"~ {right}").terms, TABLE)
    assert encoder.names == list(expected)
    np.testing.assert_allclose(encoder.build_matrix(TABLE), expected, atol=1e-12)
    np.testing.assert_allclose(encoder.build_matrix(TABLE[5:6]), expected[5:6], atol=1e-12)


def test_only_the_groups_that_occur_are_built():
    factors = parse_formula("y ~ (1 | a:b)").groups[0].factors
    observed_groups = encode_groups(factors, TABLE[:4])
    assert observed_groups.levels == ("p:u", "p:v", "q:v", "r:u")
    assert encode_groups(factors, TABLE[3:5]).recode(observed_groups.levels).tolist() == [1, -1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y + x", "exactly one '~'"),
        ("y ~ x +", "ends too soon"),
        ("y ~ (x", "not closed"),
        ("y ~ x | a", "own parentheses"),
        ("y ~ x:(1 | a)", "only be added"),
        ("y ~ x - offset(x)", "only be added"),
        ("y ~ x^2", r"I\(x\*\*2\)"),
        ("y ~ lgo(x)", "Did you mean 'log'"),
        ("y ~ sqrt(x, x)", "takes 1"),
        ("y ~ log(a)", "must hold numbers"),
        ("y ~ log(x - 2)", "finite number in 4 of 24 rows"),
        ("y ~ C(a, ref='z')", "Unknown level"),
        ("y ~ bs(x, df=1000000000)", "from 1 to 200"),
        ("y ~ poly(y > 0, 2)", "distinct values"),
        ("cbind(y) ~ x", "2 unnamed arguments"),
        ("y ~ field(x, kernel=matern)", "quoted text"),
    ],
)
def test_errors_name_the_cause(text, message):
    with pytest.raises(lw.LikewiseError, match=message):
        lw.model(text, TABLE)


@pytest.mark.parametrize(
    "call",
    [
        "open('{}', 'w')",
        "np.save('{}', x)",
        "x.to_csv('{}')",
        "I(x).tofile('{}')",
        "I([open('{}', 'w') for i in x])",
        "I((lambda: open('{}', 'w'))())",
        "C(a, open)",
        "log(x, out=x)",
        "__import__('pathlib').Path('{}').touch()",
        'I(f\'{{open("{}", "w")}}\')',
        "{{open('{}', 'w')}}",
    ],
)
def test_a_formula_cannot_run_code(call, tmp_path):
    with pytest.raises(lw.LikewiseError):
        lw.model("y ~ " + call.format(tmp_path / "made"), TABLE)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "right",
    [
        "*".join(f"v{k}" for k in range(40)),
        "(" + "+".join(f"v{k}" for k in range(60)) + ")^9",
        "(" * 500 + "x" + ")" * 500,
        "I(" + "-" * 3000 + "x)",
        "x+" * 30_000 + "x",
        "bs(x, df=200):bs(y, df=200)",
    ],
    ids=range(6),
)
def test_formulas_over_the_size_limits_are_rejected(right):
    with pytest.raises(lw.TooLargeError):
        lw.model(f"y ~ {right}", TABLE)


ATOMS = st.sampled_from(
    ["x", "a", "y", "0", "2", "9e999", "'p'", "None", "[1, 2]", "`a`", "Sum", "."]
)
FUNCTIONS = [*"ICc", "log", "poly", "bs", "ns", "cc", "scale", "mean", "where", "offset", "Surv"]
FAMILIES = ["gaussian", "gaussian", "binomial", "ordinal", "weibull"]
SEPARATORS = [*"+-*/:^|,=<&% \n", "==", "**", ", df=", ", levels=", "||", ").", "'", "`", "#"]
FORMULA_FRAGMENTS = st.recursive(
    ATOMS,
    lambda inner: (
        st.tuples(inner, st.sampled_from(SEPARATORS), inner).map("".join)
        | st.tuples(st.sampled_from(["", *FUNCTIONS]), inner).map(
            lambda call: "{}({})".format(*call)
        )
    ),
    max_leaves=6,
)


@settings(max_examples=400)
@given(
    st.just("y") | FORMULA_FRAGMENTS,
    FORMULA_FRAGMENTS | st.text(max_size=12),
    st.sampled_from(FAMILIES),
)
def test_any_text_gives_a_model_or_a_named_error(left, right, family):
    try:
        model = lw.model(f"{left} ~ {right}", TABLE, family=family)
    except lw.LikewiseError:
        return
    assert np.isfinite(model.likelihood().get_starts()).all()
