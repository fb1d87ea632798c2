"""The defaults of summaries, marginal means and checks."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import likewise as lw


@pytest.fixture
def plots():
    """A balanced split-plot trial: `a` is set on 12 whole plots, and `x` within them."""
    rng = np.random.default_rng(1)
    plot, x = np.repeat(np.arange(12), 4), np.tile(np.arange(4.0), 12)
    y = x + 3 * rng.normal(size=12)[plot] + rng.normal(size=48)
    return pd.DataFrame({"y": y, "x": x, "plot": plot, "a": np.array(list("pqr"))[plot % 3]})


def test_a_linear_model_is_summarised_by_exact_t(plots):
    fit, reference = lw.fit("y ~ a + x + I(2 * x)", plots), smf.ols("y ~ a + x", plots).fit()
    table = fit.table().iloc[:4]
    assert_allclose(table[["lower", "upper"]], reference.conf_int(), rtol=1e-6)
    assert_allclose(
        table[["pvalue", "adjusted_se"]].T, [reference.pvalues, reference.bse], rtol=1e-5
    )
    assert fit.test("a", "satterthwaite").pvalue == pytest.approx(
        reference.f_test(np.eye(4)[1:3]).pvalue
    )


def test_whole_plot_effects_have_whole_plot_degrees_of_freedom(plots):
    fit = lw.fit("y ~ a + x + (1 | plot)", plots, reml=True)
    averages = plots.groupby(["a", "plot"], as_index=False).mean()
    table, reference = fit.table(), smf.ols("y ~ a", averages).fit()
    assert table.loc["a[T.q]", "pvalue"] == pytest.approx(reference.pvalues["a[T.q]"], rel=1e-4)
    assert table.loc["sigma", "upper"] == pytest.approx(fit.confint("sigma")["upper"].item())
    tukey = stats.tukey_hsd(*(part["y"] for _, part in averages.groupby("a")))
    first = fit.means("a").contrasts().table.iloc[0]
    assert first["pvalue"] == pytest.approx(tukey.pvalue[0, 1], rel=1e-4)
    assert first["upper"] == pytest.approx(tukey.confidence_interval().high[0, 1], rel=1e-4)


def test_a_large_summary_keeps_intervals_within_limits():
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(6), 2000), rng.normal(size=12_000)
    effects = rng.normal(size=(2, 6))
    y = effects[0, g] + (effects[0] + 0.5 * effects[1])[g] * x + rng.normal(size=12_000)
    fit = lw.fit("y ~ x + (x | g)", {"y": y, "x": x, "g": g})
    row = fit.reml_fit.table().loc["cor(Intercept,x|g)"]
    assert row["estimate"] + 1.96 * row["se"] > 1
    half_width = 1.959964 * row["se"] / (1 - row["estimate"] ** 2)
    assert row["upper"] == pytest.approx(np.tanh(np.arctanh(row["estimate"]) + half_width))


def test_overwhelming_evidence_on_a_boundary_needs_no_bootstrap():
    fit = lw.fit("Reaction ~ Days + (Days | Subject)", lw.dataset("sleepstudy"))
    test = fit.test("(Days | Subject)")
    assert test.pvalue == pytest.approx(stats.chi2.sf(test.statistic, [2, 3]).mean())
    assert "upper bound" in test.notes[0]


def test_a_term_can_be_exponentiated(plots):
    fit = lw.fit("y ~ a + x", plots)
    assert_allclose(fit.estimate("exp(a)")["estimate"], np.exp(fit.params.iloc[1:3]))


def test_checks_show_excess_zeros():
    rng = np.random.default_rng(0)
    data = {"y": rng.poisson(4, 300) * (rng.random(300) < 0.7)}
    fits = (lw.fit("y ~ 1", data, family="poisson", zero_inflation=z) for z in (None, "~ 1"))
    misspecified, correct = (
        f.check().tables["Counts, and those simulated"].loc["zeros"] for f in fits
    )
    assert misspecified["observed"] == np.sum(data["y"] == 0) > misspecified["97.5%"]
    assert correct["2.5%"] < correct["observed"] < correct["97.5%"]


def test_residuals_of_a_case_control_sample_represent_the_population():
    y = np.repeat([0, 1], 300)
    design = lw.Design({"y": y, "w": np.where(y, 1, 20)}, strata="y", weights="w")
    fit = lw.fit("y ~ 1", design, family="binomial")
    assert fit.residuals().mean() > 0.8
    assert abs(fit.check().tables["Quantile residuals"].loc["these data", "mean"]) < 0.15


def test_random_effects_draw_no_trend_in_the_residuals():
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(300), 2), rng.normal(size=600)
    y = 0.2 * x + rng.normal(size=300)[g] + rng.normal(size=600)
    points = lw.fit("y ~ x + (1 | g)", {"y": y, "x": x, "g": g}).plot().axes[1].lines[0]
    assert abs(np.corrcoef(*points.get_data())[0, 1]) < 0.1


def test_counts_in_classes_are_labels(plots):
    plots["children"] = ["0", "1", "2", "3+"] * 12
    assert "children[T.3+]" in lw.fit("y ~ children", plots).params


@pytest.mark.parametrize(
    ("formula", "family", "advice"),
    [("y ~ x + cluster(plot)", "gaussian", "robust"), ("y ~ x", "exponential", "weibull")],
)
def test_spellings_from_r_get_advice(plots, formula, family, advice):
    with pytest.raises(lw.ModelError, match=advice):
        lw.fit(formula, plots, family=family)


def test_a_narrow_joint_region_is_drawn_whole(plots):
    fit = lw.fit("y ~ I(x + 100)", plots)
    contours = fit.profile(*fit.params.index[:2]).plot(levels=(0.95,)).axes[0].collections[0]
    a, b = contours.get_paths()[0].vertices.T
    squares = np.sum((plots["y"].to_numpy() - a[:, None] - np.outer(b, plots["x"] + 100)) ** 2, 1)
    statistic = 48 * np.log(squares / (48 * fit.params["sigma"] ** 2))
    assert_allclose(statistic, stats.chi2.ppf(0.95, 2), rtol=0.1)


def test_a_trend_in_maxima_is_tested_by_compare():
    station = lw.dataset("swiss_rainfall").query("site == 1")
    flat, trend = (lw.models.gev(f"rain ~ {terms}", station).fit() for terms in ("1", "year"))
    pvalue = lw.compare({"flat": flat, "trend": trend}).tests.loc["trend", "pvalue"]
    assert pvalue == pytest.approx(trend.test("location:year").pvalue)
