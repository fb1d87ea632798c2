"""An unknown name gets its real equivalent, a clear correction, or no guess."""

import pytest

import likewise as lw
from likewise.suggestions import suggest_name

DATA = {"y": [1, 3, 2, 5], "age": [1.0, 2, 3, 5]}


@pytest.mark.parametrize(
    ("name", "choices", "expected"),
    [
        ("nbinom2", ["binomial", "negative_binomial"], "negative_binomial"),
        ("normal", ["gaussian", "lognormal"], "gaussian"),
        ("Kenward_Roger", ["kenward-roger"], "kenward-roger"),
        ("poison", ["poisson", "gamma"], "poisson"),
        ("satterwaite", ["satterthwaite"], "satterthwaite"),
        ("weib", ["weibull", "gamma"], "weibull"),
        ("nbinom1", ["binomial", "negative_binomial"], None),
        ("multinomial", ["binomial"], None),
        ("quasipoisson", ["poisson"], None),
        ("loglog", ["cloglog", "logit"], None),
        ("aicc", ["aic", "bic"], None),
        ("ar2", ["ar1"], None),
        ("income2020", ["income2021"], None),
        ("z", ["x", "y"], None),
        ("cat", ["bat", "rat"], None),
    ],
)
def test_suggestions(name, choices, expected):
    assert suggest_name(name, choices) == expected


@pytest.mark.parametrize(
    ("formula", "options", "expected"),
    [
        ("y ~ age", {"family": "nbinom1"}, "Choose from: "),
        ("y ~ pspline(age, 3)", {}, "ns(x, df=4)"),
        ("y ~ lag(age)", {}, "Compute it as a column"),
        ("y ~ spline(age)", {}, "Compute it as a column"),
    ],
)
def test_errors_do_not_suggest_a_different_model(formula, options, expected):
    with pytest.raises(lw.ModelError) as raised:
        lw.model(formula, DATA, **options)
    assert expected in str(raised.value)
    assert "Did you mean" not in str(raised.value)
