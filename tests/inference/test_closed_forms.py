"""Tests and intervals in models that have closed forms."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import likewise as lw

CHI_SQUARE_CUTOFF = stats.chi2.isf(0.05, 1)


def make_linear_data(seed, n=24):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=n), "g": np.resize(list("abbc"), n)})
    data["school"] = rng.permutation(np.arange(n) % 6)
    return data.assign(y=2 + 3 * data.x + (data.g == "b") + rng.normal(size=n))


@given(st.integers(0, 10**6))
def test_linear_model_statistics_are_functions_of_t(seed):
    data = make_linear_data(seed)
    fit, ols = lw.fit("y ~ x + g", data), smf.ols("y ~ x + g", data).fit()
    n, t = len(data), (ols.params.x - 2.9) / ols.bse.x
    ratio, wald = fit.test({"x": 2.9}, method="lr"), fit.test({"x": 2.9}, "wald")
    assert ratio.statistic == pytest.approx(n * np.log1p(t**2 / ols.df_resid), abs=1e-7)
    assert ratio.signed_root == pytest.approx(np.sign(t) * np.sqrt(ratio.statistic))
    assert wald.statistic == pytest.approx(n * t**2 / ols.df_resid, rel=1e-5)
    half_width = ols.bse.x * np.sqrt(ols.df_resid * np.expm1(CHI_SQUARE_CUTOFF / n))
    interval = fit.confint("x", method="profile").loc["x"]
    assert [interval.lower, interval.upper] == pytest.approx(
        ols.params.x + np.array([-half_width, half_width])
    )


@given(st.integers(0, 10**6))
def test_the_interval_for_a_ratio_is_fiellers(seed):
    data = make_linear_data(seed)
    fit, ols = lw.fit("y ~ x", data), smf.ols("y ~ x", data).fit()
    (a, b), cov = ols.params, ols.cov_params().to_numpy()
    k = ols.df_resid * np.expm1(CHI_SQUARE_CUTOFF / len(data))
    ends = np.roots([b * b - k * cov[1, 1], 2 * (k * cov[0, 1] - a * b), a * a - k * cov[0, 0]])
    actual = fit.confint(
        {"ratio": lambda p: p["Intercept"] / p.x, "text": "Intercept / x"}, method="profile"
    )
    np.testing.assert_allclose(actual[["lower", "upper"]], [np.sort(ends)] * 2, rtol=1e-5)


def test_a_ratio_with_an_insignificant_denominator_is_unbounded():
    data = make_linear_data(1).assign(noise=np.random.default_rng(6).normal(size=24))
    fit = lw.fit("y ~ x + noise", data)
    assert fit.test("noise", method="lr").pvalue > 0.05
    ends = fit.confint("x / noise", method="profile").iloc[0]
    assert sorted([ends.lower_end, ends.upper_end]) == ["found", "unbounded"]


@pytest.mark.parametrize("null", [-300, -8, 0, 40, 1000])
def test_a_ratio_is_tested_on_either_side_of_its_pole(null):
    data = make_linear_data(1).assign(noise=np.random.default_rng(6).normal(size=24))
    full = lw.fit("y ~ x + noise", data)
    tied = lw.fit("y ~ both", data.assign(both=null * data.x + data.noise))
    statistic = full.test({"x / noise": null}, method="lr").statistic
    assert statistic == pytest.approx(2 * (full.loglik - tied.loglik), abs=1e-6)


def test_poisson_score_interval_solves_its_equation():
    y = np.array([3, 0, 2, 5, 1])
    fit = lw.fit("y ~ 1", {"y": y}, family="poisson")
    ends = np.exp(fit.confint(method="score")[["lower", "upper"]].to_numpy()[0])
    np.testing.assert_allclose(len(y) * (y.mean() - ends) ** 2 / ends, CHI_SQUARE_CUTOFF, rtol=1e-5)


def test_one_sided_pvalues_split_the_two_sided_one():
    fit = lw.fit("y ~ x", make_linear_data(0))
    null = {"x": fit.params.x - 0.2}
    two_sided = fit.test(null, method="lr").pvalue
    assert fit.test(null, alternative="greater", method="lr").pvalue == pytest.approx(two_sided / 2)
    assert fit.test(null, alternative="less", method="lr").pvalue == pytest.approx(
        1 - two_sided / 2
    )


def test_separation_gives_a_one_sided_interval():
    fit = lw.fit("y ~ 1", {"y": np.zeros(12)}, family="poisson")
    assert (fit.status, fit.params.Intercept) == ("separation", -np.inf)
    interval = fit.confint(method="profile").iloc[0]
    assert (interval.lower, interval.lower_end) == (-np.inf, "unbounded")
    assert interval.upper == pytest.approx(np.log(CHI_SQUARE_CUTOFF / 24), abs=1e-5)
    assert interval.status == fit.test("Intercept", method="lr").status == "separation"
    assert np.isnan(fit.test("Intercept", "wald").pvalue)


def test_a_null_on_the_boundary_gets_the_mixture():
    y = np.random.default_rng(3).negative_binomial(6, 0.6, 60)
    fit = lw.fit("y ~ 1", {"y": y}, family="negative_binomial")
    ratio = 2 * (fit.loglik - stats.poisson.logpmf(y, y.mean()).sum())
    test = fit.test({"theta": np.inf}, method="lr")
    assert test.pvalue == pytest.approx(stats.chi2.sf(ratio, 1) / 2, rel=1e-5)
    assert "mixture" in str(test)


def test_an_interval_from_a_boundary_estimate_is_checked_at_both_ends():
    y = np.array([2, 3, 2, 3, 3, 4, 3, 4, 4, 5])
    fit = lw.fit("y ~ 1", {"y": y}, family="negative_binomial")

    def compute_ratio(theta):
        return 2 * (fit.loglik - stats.nbinom.logpmf(y, theta, theta / (theta + y.mean())).sum())

    interval = fit.confint("theta", method="profile").iloc[0]
    assert (fit.status, interval.upper, interval.upper_end) == ("boundary", np.inf, "limit")
    assert interval.lower == pytest.approx(
        optimize.brentq(lambda t: compute_ratio(t) - CHI_SQUARE_CUTOFF, 0.1, 1e3), 1e-5
    )


def test_the_bootstrap_recovers_the_exact_t_and_f_answers():
    data = make_linear_data(2, n=9)
    fit, ols = lw.fit("y ~ x + g", data), smf.ols("y ~ x + g", data).fit()
    test = fit.test("g", "bootstrap", replicates=3000)
    exact = ols.wald_test_terms(scalar=True).table.pvalue["g"]
    assert abs(test.pvalue - exact) < 3 * test.pvalue_se
    actual = fit.confint(["x", "sigma"], method="bootstrap", replicates=3000)[["lower", "upper"]]
    np.testing.assert_allclose(actual.loc["x"], ols.conf_int().loc["x"], atol=0.3 * ols.bse.x)
    sigma = np.sqrt(ols.ssr / stats.chi2.isf([0.025, 0.975], ols.df_resid))
    np.testing.assert_allclose(actual.loc["sigma"], sigma, rtol=0.08)
    assert fit.bootstrap(replicates=3000).se.x == pytest.approx(fit.se.x, rel=0.04)


def test_the_bootstrap_does_not_depend_on_the_number_of_workers():
    fit = lw.fit("y ~ x", make_linear_data(0))
    serial, parallel = (fit.bootstrap(replicates=300, seed=4, n_jobs=jobs).draws for jobs in (1, 2))
    pd.testing.assert_frame_equal(serial, parallel, check_exact=True)


def test_sandwich_errors_match_statsmodels():
    data = make_linear_data(4, n=60)
    data.loc[[3, 17], "x"] = np.nan
    fit, used = lw.fit("y ~ x + g", data), data.dropna()
    ols = smf.ols("y ~ x + g", used)
    expected_se = ols.fit(cov_type="HC0").bse
    np.testing.assert_allclose(fit.robust().se[expected_se.index], expected_se, rtol=1e-6)
    grouped = ols.fit(cov_type="cluster", cov_kwds={"groups": used.school, "use_correction": False})
    for labels in (data.school, data.school.to_numpy(), used.school.to_numpy(), data.school[::-1]):
        clustered = fit.robust(labels)
        np.testing.assert_allclose(
            clustered.se[expected_se.index], grouped.bse * np.sqrt(6 / 5), 1e-6
        )
    upper = clustered.confint("x", method="profile").upper.x
    assert clustered.test({"x": upper}, method="lr").pvalue == pytest.approx(0.05, abs=1e-5)


def test_sandwich_errors_count_frequency_weights_as_rows():
    data = make_linear_data(0).assign(count=np.resize([1, 2, 4], 24))
    weighted = lw.fit("y ~ x", data, frequency_weights="count").robust()
    repeated = lw.fit("y ~ x", data.loc[data.index.repeat(data["count"])]).robust()
    np.testing.assert_allclose(weighted.se, repeated.se, rtol=1e-6)


def test_terms_are_tested_without_the_terms_that_contain_them():
    data = make_linear_data(6)
    table = lw.fit("y ~ x * g", data).anova(method="lr")
    loglik = {f: smf.ols(f"y ~ {f}", data).fit().llf for f in ("x", "g", "x + g", "x * g")}
    nested_pairs = [("x + g", "g"), ("x + g", "x"), ("x * g", "x + g")]
    np.testing.assert_allclose(
        table.statistic, [2 * (loglik[a] - loglik[b]) for a, b in nested_pairs], 1e-6
    )
    assert table.df.tolist() == [1, 2, 2]


def test_profiles_of_one_and_two_coefficients_are_sums_of_squares():
    data = make_linear_data(0)
    fit, ols = lw.fit("y ~ x", data), smf.ols("y ~ x", data).fit()
    region = fit.profile("Intercept", "x", points=5)
    for (a, b), statistic in region.table.statistic.items():
        expected = len(data) * np.log(((data.y - a - b * data.x) ** 2).sum() / ols.ssr)
        assert statistic == pytest.approx(expected, abs=1e-6)
    profile = fit.profile("sigma")
    variance_ratios = ols.ssr / len(data) / profile.table.index**2
    np.testing.assert_allclose(
        profile.table.statistic, 24 * (variance_ratios - 1 - np.log(variance_ratios)), atol=1e-6
    )
    assert profile.plot().axes[0].get_xlabel() == "sigma"
    assert region.plot().axes[0].get_ylabel() == "x"


def test_fixing_a_coefficient_equals_an_offset():
    data = make_linear_data(0)
    constrained, offset = (
        lw.fit("y ~ x + g", data, fixed={"x": 1}),
        lw.fit("y ~ g + offset(x)", data),
    )
    assert (constrained.loglik, constrained.aic) == pytest.approx((offset.loglik, offset.aic))
    np.testing.assert_allclose(constrained.se[offset.se.index], offset.se, rtol=1e-5)
    assert lw.model("y ~ x + g", data, fixed={"x": 1}).fit().loglik == constrained.loglik


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.test({"sigmma": 1}, method="lr"), "Did you mean 'sigma'"),
        (lambda fit: fit.test({"sigma": -1}, method="lr"), "must lie between"),
        (lambda fit: fit.test({"sigma": 0}, method="lr"), "not defined"),
        (lambda fit: fit.test("x", method="wold"), "Did you mean 'wald'"),
        (lambda fit: fit.test("x", "bootstrap", replicate=5), "Did you mean 'replicates'"),
        (lambda fit: fit.test("g", alternative="less", method="lr"), "one parameter"),
        (lambda fit: fit.confint(level=95, method="profile"), "such as 0.95"),
        (
            lambda fit: fit.confint("__import__('os').getcwd() + x", method="profile"),
            "Unknown parameter",
        ),
        (lambda fit: fit.confint(lambda p: p.z, method="profile"), "Unknown parameter 'z'"),
        (lambda fit: fit.holding({"x": 0}).test("x", method="lr"), "held fixed"),
        (lambda fit: fit.robust([1, 2]), "2 labels for 24 rows"),
    ],
)
def test_invalid_arguments_raise_specific_errors(call, message):
    with pytest.raises(lw.LikewiseError, match=message):
        call(lw.fit("y ~ x + g", make_linear_data(0)))
