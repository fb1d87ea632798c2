"""`method="auto"`: its choices, their agreement across interfaces, and their closed forms."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import likewise as lw


def make_groups(group_count=6, group_size=8, seed=3):
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(group_count), group_size)
    data = pd.DataFrame({"g": group, "arm": np.array(["a", "b"])[group % 2]})
    data["x"] = rng.normal(size=len(group))
    predictor = 0.5 * data["x"] + 0.5 * (group % 2) + rng.normal(size=group_count)[group]
    return data.assign(
        y=predictor + rng.normal(size=len(group)),
        count=rng.poisson(np.exp(predictor)),
        ill=rng.binomial(1, special.expit(predictor)),
        time=rng.exponential(np.exp(-predictor)),
        status=1 * (rng.random(len(group)) < 0.8),
        grade=np.digitize(predictor + rng.logistic(size=len(group)), [-0.5, 1]),
        east=rng.random(len(group)),
        north=rng.random(len(group)),
    )


DATA = make_groups()
GROUP_MEANS = DATA.groupby(["g", "arm"], as_index=False)["y"].mean()
SD = "sd(Intercept|g)"


@pytest.mark.parametrize(
    ("formula", "options", "expected_method"),
    [
        ("y ~ arm + x", {}, "exact"),
        ("y ~ arm + x + (1 | g)", {}, "satterthwaite"),
        ("y ~ arm + x + (1 | g)", {"reml": True}, "satterthwaite"),
        ("count ~ arm + x + (1 | g)", {"family": "poisson"}, "adjusted"),
        ("grade ~ arm + x + (1 | g)", {"family": "ordinal"}, "adjusted"),
        ("Surv(time, status) ~ arm + (1 | g)", {"family": "cox", "frailty": "gamma"}, "adjusted"),
        ("count ~ arm + x", {"family": "negative_binomial"}, "adjusted"),
        ("Surv(time, status) ~ arm + x", {"family": "cox"}, "rstar"),
        ("time ~ arm + x", {"family": "gamma"}, "rstar"),
        ("ill ~ arm + x", {"family": "binomial"}, "rstar"),
    ],
)
def test_every_interface_gives_the_same_answer(formula, options, expected_method):
    fit, name = lw.fit(formula, DATA, **options), "arm[T.b]"
    test, row = fit.test("arm"), fit.table().loc[name]
    interval, term = fit.confint(name).iloc[0], fit.anova().loc["arm"]
    assert test.method == row["method"] == interval["method"] == term["method"] == expected_method
    assert_allclose([row["pvalue"], term["pvalue"]], test.pvalue, rtol=1e-6)
    ends = interval[["lower", "upper"]].to_numpy(float)
    assert_allclose(row[["lower", "upper"]].to_numpy(float), ends, rtol=1e-6)
    assert_allclose([fit.test({name: end}).pvalue for end in ends], 0.05, atol=2e-4)
    contrast = fit.means("arm").contrasts("control").table
    assert contrast.attrs["method"] == expected_method
    assert contrast["pvalue"].item() == pytest.approx(test.pvalue, rel=2e-3)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(6, 30), st.integers(0, 1000))
def test_a_linear_model_matches_least_squares(row_count, seed):
    data = pd.DataFrame(np.random.default_rng(seed).normal(size=(row_count, 3)), columns=[*"aby"])
    fit, reference = lw.fit("y ~ a + b", data), smf.ols("y ~ a + b", data).fit()
    assert fit.test(["a", "b"]).pvalue == pytest.approx(reference.f_pvalue, rel=1e-5)
    quantiles = stats.chi2.ppf([0.975, 0.025], reference.df_resid)
    expected = np.vstack([reference.conf_int(), np.sqrt(reference.ssr / quantiles)])
    assert_allclose(fit.confint()[["lower", "upper"]], expected, rtol=1e-5, atol=1e-7)
    assert fit.test({"sigma": expected[-1, 0]}, alternative="greater").pvalue == pytest.approx(
        0.025, rel=1e-4
    )


def test_a_ratio_of_coefficients_gets_fiellers_interval():
    data = DATA.iloc[:12].assign(y=lambda rows: rows["y"] + 4 * rows["x"])
    reference = smf.ols("y ~ x", data).fit()
    for end in lw.fit("y ~ x", data).confint("Intercept / x").iloc[0, :2]:
        assert reference.t_test([1, -end]).pvalue == pytest.approx(0.05, rel=1e-3)


def test_a_difference_of_coefficients_is_exact():
    test = lw.fit("y ~ x + east", DATA).test({"x - east": 1})
    expected = smf.ols("y ~ x + east", DATA).fit().t_test("x - east = 1").pvalue
    assert (test.method, test.pvalue) == ("exact", pytest.approx(expected, rel=1e-5))


def test_a_fixed_coefficient_returns_its_degree_of_freedom():
    data = DATA.iloc[4:14]
    test = lw.fit("y ~ arm + x", data, fixed={"x": 0}).test("arm")
    assert test.pvalue == pytest.approx(smf.ols("y ~ arm", data).fit().pvalues.iloc[1], rel=1e-3)


def test_a_between_group_effect_matches_the_t_test_of_group_means():
    fit, reference = lw.fit("y ~ arm + (1 | g)", DATA), smf.ols("y ~ arm", GROUP_MEANS).fit()
    test = fit.test("arm")
    assert (test.pvalue, test.residual_df) == pytest.approx(
        (reference.pvalues.iloc[1], 4), rel=1e-3
    )
    ends = fit.confint(["arm[T.b]", "exp(arm[T.b])"])[["lower", "upper"]]
    assert_allclose(
        ends, [reference.conf_int().iloc[1], np.exp(reference.conf_int().iloc[1])], rtol=1e-3
    )
    new = pd.DataFrame({"arm": ["b"]})
    predicted = fit.predict(new, effects="zero", interval="confidence")[["lower", "upper"]]
    assert_allclose(predicted, reference.get_prediction(new).conf_int(), rtol=1e-3)
    assert "REML" in repr(fit)
    assert fit.params[SD] < fit.reml_fit.params[SD]


def test_a_standard_deviation_gets_the_reml_profile_interval():
    data = DATA.assign(y=DATA["y"] + DATA["g"])
    means = data.groupby(["g", "arm"], as_index=False)["y"].mean()
    between = 8 * smf.ols("y ~ arm", means).fit().ssr
    within = ((data["y"] - data.groupby("g")["y"].transform("mean")) ** 2).sum()

    def compute_deviance(sd):
        def compute_joint_deviance(noise):
            total = noise + 8 * sd**2
            return 4 * np.log(total) + between / total + 42 * np.log(noise) + within / noise

        return optimize.minimize_scalar(compute_joint_deviance, bounds=(0.1, 10)).fun

    minimum = 4 * np.log(between / 4) + 42 * np.log(within / 42) + 46
    ends = lw.fit("y ~ arm + (1 | g)", data).confint(SD).iloc[0, :2]
    assert_allclose([compute_deviance(end) - minimum for end in ends], 3.8415, atol=1e-3)


def test_large_counts_match_the_t_test_of_their_logarithms():
    """With almost no Poisson noise, each group's log mean is observed exactly."""
    data = GROUP_MEANS.assign(count=np.round(1e5 * np.exp(GROUP_MEANS["y"])))
    fit = lw.fit("count ~ arm + (1 | g)", data, family="poisson")
    reference = smf.ols("np.log(count) ~ arm", data).fit()
    assert_allclose(
        fit.confint("arm").iloc[0, :2].tolist(), reference.conf_int().iloc[1], rtol=2e-3
    )
    assert fit.test("arm", "adjusted-wald").pvalue == pytest.approx(
        reference.pvalues.iloc[1], rel=2e-3
    )


def test_a_cox_baseline_takes_a_degree_of_freedom():
    data = make_groups(6, 150)
    fit = lw.fit("Surv(time, status) ~ arm + x + (1 | g)", data, family="cox", frailty="lognormal")
    assert fit.test("arm").residual_df == pytest.approx(4, abs=0.25)


def test_groups_count_and_not_rows():
    data = make_groups(6, 2000)
    table = lw.fit("y ~ arm + (1 | g)", data).table()
    reference = smf.ols("y ~ arm", data.groupby(["g", "arm"], as_index=False)["y"].mean()).fit()
    assert_allclose(table.iloc[:2][["lower", "upper"]], reference.conf_int(), rtol=5e-3)
    assert table.loc[SD, "upper"] > 2.3 * np.sqrt(reference.scale)


def test_a_short_field_profiles_its_covariance():
    fit = lw.fit("y ~ x + field(east, north)", DATA.iloc[:20])
    test, (lower, upper) = fit.test("x"), fit.confint("x").iloc[0, :2]
    assert test.method == "adjusted"
    assert_allclose([fit.test({"x": end}).pvalue for end in (lower, upper)], 0.05, atol=1e-3)


def test_a_trend_leaves_the_range_unbounded_and_the_noise_bounded():
    data = DATA.iloc[:30].assign(y=lambda rows: 3 * rows["east"] + rows["x"] / 2)
    ends = lw.fit("y ~ field(east, north)", data).confint(["range", "sigma"])
    assert ends["upper_end"].tolist() == ["unbounded", "found"]
    assert ends.loc["sigma", "upper"] < data["y"].std()


@pytest.mark.parametrize(
    "build",
    [
        lambda: lw.fit("count ~ x", make_groups(100), family="poisson"),
        lambda: lw.fit("count ~ x + (1 | g)", make_groups(100, 4), family="poisson"),
        lambda: lw.fit("y ~ x", make_groups(60)).robust(make_groups(60)["g"]),
        lambda: lw.fit("y ~ x", lw.Design(DATA, psu="g")),
    ],
)
def test_large_and_sandwich_fits_keep_the_ratio_test(build):
    fit = build()
    test = fit.test("x")
    assert (test.method, test.pvalue) == ("lr", fit.test("x", "lr").pvalue)


def test_few_balanced_clusters_match_the_t_test_of_their_means():
    fit, reference = (
        lw.fit("y ~ arm", DATA).robust(DATA["g"]),
        smf.ols("y ~ arm", GROUP_MEANS).fit(),
    )
    test, contrast = fit.test("arm"), fit.means("arm").contrasts().table
    assert (test.method, test.residual_df) == ("cr2", pytest.approx(4))
    pvalues = [test.pvalue, contrast["pvalue"].item(), fit.table()["pvalue"].iloc[1]]
    assert_allclose(pvalues, reference.pvalues.iloc[1], rtol=1e-5)


def test_few_unclustered_rows_get_hc2_errors():
    data = DATA.iloc[:12]
    errors = lw.fit("y ~ x", data).robust().confint(["Intercept", "x"])["se"]
    assert_allclose(errors, smf.ols("y ~ x", data).fit(cov_type="HC2").bse, rtol=1e-5)


def test_no_successes_give_wilsons_limit():
    interval = lw.fit("y ~ 1", {"y": np.zeros(12)}, family="binomial").confint().iloc[0]
    expected = stats.binomtest(0, 12).proportion_ci(method="wilson").high
    assert (interval["lower"], interval["method"]) == (-np.inf, "lr-score")
    assert special.expit(interval["upper"]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
@pytest.mark.parametrize("method", ["auto", "profile"])
def test_an_all_zero_count_leaves_a_slope_unbounded(family, method):
    fit = lw.fit("zero ~ x", DATA.iloc[:20].assign(zero=0), family=family)
    interval = fit.confint("x", method=method).iloc[0, :4]
    assert interval.tolist() == [-np.inf, np.inf, "unbounded", "unbounded"]


@pytest.mark.parametrize("method", ["kenward-roger", "rstar", "auto"])
def test_constant_precision_weights_change_no_test(method):
    unweighted = lw.fit("y ~ x + (1 | g)", DATA, reml=True)
    weighted = lw.fit("y ~ x + (1 | g)", DATA.assign(w=3.0), reml=True, precision_weights="w")
    assert weighted.test("x", method).pvalue == pytest.approx(
        unweighted.test("x", method).pvalue, rel=1e-3
    )


def test_the_json_and_the_report_name_the_success(tmp_path):
    fit = lw.fit("y ~ x", DATA.assign(y=np.where(DATA["ill"], "ill", "well")), family="binomial")
    assert json.loads(fit.to_json())["facts"]["Success"] == "y = well"
    fit.report(tmp_path / "fit.html")
    assert "y = well" in (tmp_path / "fit.html").read_text()


def test_a_summary_does_not_profile_a_separated_mixed_model():
    fit = lw.fit("y ~ x + (1 | g)", DATA.assign(y=0), family="binomial")
    assert "profile" not in set(fit.table()["method"])
    assert "Call confint()" in repr(fit)


def test_a_fit_can_be_pickled_after_its_default_tests():
    fit = lw.fit("y ~ arm + (1 | g)", DATA)
    pvalue = fit.test("arm").pvalue
    assert pickle.loads(pickle.dumps(fit)).test("arm").pvalue == pytest.approx(pvalue)


@pytest.mark.parametrize("method", ["exact", "adjusted"])
def test_a_method_that_does_not_apply_names_its_requirement(method):
    with pytest.raises(lw.NotApplicableError, match=f"method='{method}' requires"):
        lw.fit("ill ~ x", DATA, family="binomial").test("x", method)
