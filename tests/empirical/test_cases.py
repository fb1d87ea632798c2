"""Answers from solving Owen's dual problem apart, which agree with statsmodels and R's emplik."""

import jax.numpy as jnp
import pytest
import reference

import likewise as lw


def load_case(name):
    result = reference.case("empirical", name)
    return reference.table(result["data"]), result["expect"]


def check_tests(fit, names, tests, interval=None):
    for entry in tests:
        values = entry["null"] if len(names) > 1 else [entry["null"]]
        test = fit.test(dict(zip(names, values, strict=True)), "lr")
        assert test.statistic == pytest.approx(float(entry["w"]), abs=1e-6)
        assert test.pvalue == pytest.approx(entry["p"], rel=1e-5, abs=0)
        assert ("convex hull" in " ".join(test.notes)) == (entry["w"] == "Infinity")
    if interval:
        assert fit.confint(names, method="profile").iloc[0, :2].tolist() == pytest.approx(
            interval, rel=1e-6
        )


def fit_joint_mean(data, first, second):
    def equations(params, data):
        return jnp.stack([data[first] - params["a"], data[second] - params["b"]], axis=1)

    return lw.fit(equations, data, start={"a": 0.0, "b": 0.0}, method="empirical")


def test_mean():
    data, expected = load_case("el_mean")
    fit = lw.fit("length ~ 1", data, method="empirical")
    assert fit.params.to_dict() == pytest.approx({"Intercept": expected["estimate"]})
    check_tests(fit, ["Intercept"], expected["tests"], expected["ci95"])
    weights = fit.holding({"Intercept": 700}).weights()
    assert {"min": weights.min(), "max": weights.max()} == pytest.approx(
        expected["weights_at_null_700"]
    )


def test_bivariate_mean():
    data, expected = load_case("el_mean_bivariate")
    fit = fit_joint_mean(data, "eruptions", "waiting")
    assert fit.params.tolist() == pytest.approx(expected["estimate"])
    check_tests(fit, ["a", "b"], expected["tests"])


def test_regression():
    data, expected = load_case("el_regression_profile")
    fit = lw.fit("dist ~ speed", data, method="empirical")
    assert fit.params.to_dict() == pytest.approx(expected["estimate"])
    check_tests(fit, ["speed"], expected["tests"], expected["ci95"])
    for entry in expected["tests"]:
        constrained = lw.fit(
            "dist ~ speed", data, method="empirical", fixed={"speed": entry["null"]}
        )
        assert constrained.params["Intercept"] == pytest.approx(
            entry["Intercept_at_null"], rel=1e-5
        )


@pytest.mark.parametrize("start", [0.1, 3.0, 40.0])
def test_overidentified(start):
    def poisson(params, data):
        residual = data["count"] - params["mu"]
        return residual, residual**2 - params["mu"]

    data, expected = load_case("el_overidentified")
    fit = lw.fit(poisson, data, start={"mu": start}, method="empirical")
    assert fit.params["mu"] == pytest.approx(expected["estimate"], rel=1e-6)
    test = fit.overidentification()
    result = {"statistic": test.statistic, "df": test.df, "p": test.pvalue}
    assert result == pytest.approx(expected["overidentification"])
    check_tests(fit, ["mu"], expected["tests"], expected["ci95"])


def test_the_hull():
    data, expected = load_case("el_outside_hull")
    fit = lw.fit("diff ~ 1", data, method="empirical")
    check_tests(fit, ["Intercept"], expected["diff"], expected["ci95_diff"])
    check_tests(fit_joint_mean(data, "drug1", "drug2"), ["a", "b"], expected["bivariate"])


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("pel_cluster", "without_auxiliary"),
        ("pel_cluster", "with_auxiliary"),
        ("pel_stratified", "without_auxiliary"),
        ("pel_stratified", "with_auxiliary"),
        ("pel_stratified", "strata_shares_free"),
    ],
)
def test_pseudo_empirical(name, variant):
    data, expected = load_case(name)
    expected = expected[variant]
    layout = {"psu": "dnum"} if name == "pel_cluster" else {"strata": "stype"}
    options = {
        "with_auxiliary": {"known_means": {"api99": 3914069 / 6194}},
        "strata_shares_free": {"stratum_shares": False},
    }
    design = lw.Design(data, weights="pw", fpc="fpc", **layout)
    fit = lw.fit("api00 ~ 1", design, method="empirical", **options.get(variant, {}))
    assert fit.params["Intercept"] == pytest.approx(expected["estimate"], rel=1e-8)
    assert fit.se["Intercept"] ** 2 == pytest.approx(expected["design_variance"], rel=1e-7)
    assert fit.test({"Intercept": 665}).eigenvalues == pytest.approx([expected["deff"]], rel=1e-7)
    check_tests(fit, ["Intercept"], expected["tests"], expected["ci95"])
