"""Small-sample tests in Gaussian mixed models."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import likewise as lw

# From R's lmerTest and pbkrtest, on the data below:
#   m <- lmer(y ~ t + arm + GROUPS, d); anova(m); anova(m, ddf = "Kenward-Roger")
# Each row has the F statistics of t and arm, and then their denominator degrees of freedom.
FROM_R = [
    ("(1 | s)", "satterthwaite", [28.83524, 1.827117, 62.16972, 5.954984]),
    ("(1 | s)", "kenward-roger", [28.79980, 1.826810, 62.20939, 5.995669]),
    ("(t | s)", "satterthwaite", [9.869818, 1.345868, 7.446026, 5.914869]),
    ("(t | s)", "kenward-roger", [9.814710, 1.001541, 7.937851, 5.989881]),
    ("(t || s)", "satterthwaite", [10.59067, 1.189112, 8.944431, 5.869797]),
    ("(t || s)", "kenward-roger", [10.55346, 1.134953, 9.116518, 5.986900]),
    ("(1 | s) + (1 | day)", "satterthwaite", [28.83524, 1.827117, 62.16972, 5.954983]),
    ("(1 | s) + (1 | day)", "kenward-roger", [28.64328, 1.823616, 7.792496, 5.995656]),
]


@pytest.fixture(scope="module")
def unbalanced():
    data, row = lw.dataset("sleepstudy").set_axis(["y", "t", "s"], axis=1), np.arange(180)
    data = data.assign(arm=np.array(list("abc"))[row // 10 % 3], day=data["t"])
    return data[(row < 90) & ((row**2 + row // 7) % 5 != 1)]


@pytest.fixture(scope="module")
def six_groups():
    rng, group = np.random.default_rng(1), np.repeat(np.arange(6), 4)
    y = 2 * rng.standard_normal(6)[group] + rng.standard_normal(24)
    return pd.DataFrame({"y": y, "g": group, "arm": group % 2, "t": np.tile(np.arange(4), 6)})


@pytest.mark.parametrize(("groups", "method", "expected"), FROM_R)
def test_against_lmertest_and_pbkrtest(unbalanced, groups, method, expected):
    fit = lw.fit(f"y ~ t + arm + {groups}", unbalanced, reml=True)
    t, arm = fit.test("t", method), fit.test("arm", method)
    actual = [t.statistic, arm.statistic, t.residual_df, arm.residual_df]
    assert actual == pytest.approx(expected, rel=2e-5)


@pytest.mark.parametrize("method", ["satterthwaite", "kenward-roger"])
def test_a_balanced_design_gives_the_t_test_of_group_means(six_groups, method):
    means = six_groups.groupby("g")["y"].mean()
    exact = stats.ttest_ind(means[1::2], means[::2])
    fit = lw.fit("y ~ arm + (1 | g)", six_groups, reml=True)
    ends = fit.confint("arm", method=method).iloc[0, :2]
    assert list(ends) == pytest.approx(list(exact.confidence_interval()), rel=1e-4)
    table = lw.fit("y ~ arm * t + (1 | g)", six_groups, reml=True).anova(method)
    assert table.loc["arm", "pvalue"] == pytest.approx(exact.pvalue, rel=1e-4)


def test_rstar_covers_better_than_the_profile_with_six_groups(six_groups):
    fit = lw.fit("y ~ arm + (1 | g)", six_groups)
    truth = {"sd(Intercept|g)": 1, "sigma": 1}
    rejection_rates = fit.calibrate("arm", 600, params=truth).table["total"].droplevel(0)
    assert rejection_rates["lr"] > 0.1
    assert rejection_rates["rstar"] == pytest.approx(0.05, abs=3 * np.sqrt(0.05 * 0.95 / 600))


def test_other_models_and_parameters_raise(six_groups):
    with pytest.raises(lw.NotApplicableError, match="fixed effects"):
        lw.fit("y ~ arm + (1 | g)", six_groups).test({"sigma": 1}, "kenward-roger")
    with pytest.raises(lw.NotApplicableError, match="Gaussian models"):
        lw.fit("t ~ arm", six_groups, family="poisson").test("arm", "satterthwaite")
