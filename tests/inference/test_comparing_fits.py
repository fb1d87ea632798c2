import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import likewise as lw


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(80, 2)), columns=["x", "z"])
    return frame.assign(y=rng.negative_binomial(5, 5 / (5 + np.exp(1 + 0.5 * frame.x))))


def fit_poisson(formula, data, **options):
    return lw.fit(formula, data, family="poisson", **options)


def test_criteria_and_nested_tests_match_statsmodels(data):
    formulas = ["y ~ 1", "y ~ x", "y ~ z", "y ~ poly(x, 2) + z"]
    result = lw.compare({formula: fit_poisson(formula, data) for formula in formulas})
    references = [smf.poisson(f, data).fit(disp=0) for f in [*formulas[:3], "y ~ x + I(x**2) + z"]]
    np.testing.assert_allclose(result.table.loc[formulas, "aic"], [f.aic for f in references])
    np.testing.assert_allclose(result.table.loc[formulas, "bic"], [f.bic for f in references])
    assert result.best == formulas[np.argmin([f.aic for f in references])]
    assert result.tests.against.to_dict() == {
        "y ~ x": "y ~ 1",
        "y ~ z": "y ~ 1",
        formulas[3]: "y ~ z",
    }
    assert result.tests.pvalue["y ~ z"] == pytest.approx(references[2].llr_pvalue)


def test_a_family_on_the_boundary_of_another_gets_the_mixture(data):
    fits = {
        family: lw.fit("y ~ x", data, family=family) for family in ("poisson", "negative_binomial")
    }
    ratio = 2 * (fits["negative_binomial"].loglik - fits["poisson"].loglik)
    default, ratio_test = (
        fits["negative_binomial"].test({"theta": np.inf}, m) for m in ("auto", "lr")
    )
    assert ratio_test.pvalue == pytest.approx(stats.chi2.sf(ratio, 1) / 2, rel=1e-4)
    assert "mixture" in default.reference
    assert lw.compare(fits).tests.pvalue.item() == pytest.approx(default.pvalue)


def test_a_fit_with_a_fixed_parameter_is_nested(data):
    full, constrained = fit_poisson("y ~ x", data), fit_poisson("y ~ x", data, fixed={"x": 0.4})
    tests = lw.compare({"full": full, "held": constrained}).tests
    assert tests.pvalue["full"] == pytest.approx(full.test({"x": 0.4}).pvalue)


def test_equally_many_but_different_rows_raise_or_are_refitted(data):
    data.loc[[2, 5], "y"] = 3
    data.loc[2, "x"] = data.loc[5, "z"] = np.nan
    fits = {formula: fit_poisson(formula, data) for formula in ("y ~ x", "y ~ z")}
    with pytest.raises(lw.LikewiseError, match=r"different rows.*common_rows=True"):
        lw.compare(fits)
    expected = (
        fit_poisson("y ~ x", data.dropna()).loglik - fit_poisson("y ~ z", data.dropna()).loglik
    )
    assert lw.compare(fits, common_rows=True).log_ratio(*fits).value == pytest.approx(expected)


def test_the_same_rows_in_another_order_are_comparable(data):
    data.loc[2, "x"] = np.nan
    cleaned = data.dropna().sample(frac=1, random_state=0).reset_index(drop=True)
    result = lw.compare({"a": fit_poisson("y ~ x", data), "b": fit_poisson("y ~ x", cleaned)})
    assert result.log_ratio("a", "b").value == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda data: fit_poisson("I(y + 1) ~ x", data), "responses differ"),
        (
            lambda data: fit_poisson("y ~ x", data.assign(w=2), frequency_weights="w"),
            "weights differ",
        ),
        (lambda data: lw.fit("y ~ x", data), "densities"),
    ],
)
def test_incomparable_fits_raise(data, other, message):
    with pytest.raises(lw.LikewiseError, match=message):
        lw.compare({"a": fit_poisson("y ~ x", data), "b": other(data)})


@pytest.mark.parametrize("small", ["y ~ x", "y ~ I(x + z)", "y ~ offset(x)", "y ~ 1"])
def test_nested_linear_models_get_the_exact_f_test_in_any_coding(data, small):
    fits = {"large": lw.fit("y ~ poly(x, 2) + z", data[:12]), "small": lw.fit(small, data[:12])}
    row = lw.compare(fits).tests.loc["large"]
    sums = [12 * fit.params["sigma"] ** 2 for fit in fits.values()]
    df = fits["large"].df - fits["small"].df
    assert (row["method"], row["df"]) == ("exact", df)
    assert row["pvalue"] == pytest.approx(stats.f.sf((sums[1] / sums[0] - 1) * 8 / df, df, 8))


@pytest.mark.parametrize(
    ("large", "small", "family"),
    [("y ~ x + z", "y ~ x", "poisson"), ("y ~ z + (1 | g)", "y ~ (1 | g)", "gaussian")],
)
def test_compare_uses_the_default_test_of_the_larger_fit(data, large, small, family):
    data = data[:24].assign(g=np.arange(24) // 4)
    fit = lw.fit(large, data, family=family)
    row = lw.compare({"a": fit, "b": lw.fit(small, data, family=family)}).tests.loc["a"]
    expected = fit.test("z")
    assert expected.method != "lr"
    assert (row["method"], row["pvalue"]) == (expected.method, pytest.approx(expected.pvalue))
