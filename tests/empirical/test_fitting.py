"""Models fitted by empirical likelihood, and its corrections."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import optimize, stats

import likewise as lw


@pytest.fixture
def data():
    rng = np.random.default_rng(3)
    x = rng.normal(size=60)
    columns = {"x": x, "y": x + rng.exponential(size=60), "g": np.arange(60) % 3}
    return pd.DataFrame(columns | {"n": rng.negative_binomial(2, 2 / (2 + np.exp(1 + x / 2)))})


def fit_empirical(spec, data, **options):
    return lw.fit(spec, data, method="empirical", **options)


def get_interval(fit, name, **options):
    return fit.confint(name, **options).iloc[0, :2].tolist()


def compute_ratio_statistic(g):
    """Minus twice the log ratio for one equation, by bisection."""
    slope = optimize.brentq(lambda t: np.sum(g / (1 + t * g)), -0.999 / g.max(), -0.999 / g.min())
    return 2 * np.log1p(slope * g).sum()


def poisson(params, data):
    design = jnp.column_stack([jnp.ones_like(data["x"]), data["x"]])
    return design * (data["n"] - jnp.exp(design @ params["b"]))[:, None]


def counts(x, n=None):
    b = numpyro.param("b", jnp.zeros(2))
    numpyro.sample("n", dist.Poisson(jnp.exp(b[0] + b[1] * x)), obs=n)


def test_a_proportion_has_the_binomial_likelihood():
    data = {"y": np.arange(40) < 7}
    fit, binomial = (
        fit_empirical("y ~ 1", data, family="binomial"),
        lw.fit("y ~ 1", data, family="binomial"),
    )
    expected = binomial.confint(method="profile").iloc[0, :2].tolist()
    assert get_interval(fit, "Intercept") == pytest.approx(expected, rel=1e-5)
    assert fit.loglik == pytest.approx(-40 * np.log(40))


@pytest.mark.parametrize("function", [poisson, counts])
def test_functions_agree_with_the_formula(data, function, tmp_path):
    data.loc[4, "x"] = np.nan
    formula = fit_empirical("n ~ x", data, family="poisson")
    fit = fit_empirical(function, data, start={"b": np.zeros(2)})
    assert fit.params.tolist() == pytest.approx(formula.params.tolist(), rel=1e-6)
    assert fit.weights().index.equals(data.dropna().index)
    fit.save(tmp_path / "fit")
    for candidate in (fit, lw.load(tmp_path / "fit", function)):
        assert get_interval(candidate, "b[1]") == pytest.approx(
            get_interval(formula, "x"), rel=1e-5
        )


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ x", "gaussian"),
        ("n ~ x", "negative_binomial"),
        ("exp(y) ~ x", "gamma"),
        ("g ~ x", "ordinal"),
    ],
)
def test_errors_are_those_of_the_sandwich(data, formula, family):
    fit = lw.model(formula, data, family=family).fit(method="empirical")
    robust = lw.fit(formula, data, family=family).robust()
    assert fit.method == "empirical"
    assert fit.params.to_dict() == pytest.approx(
        robust.params[fit.params.index].to_dict(), rel=1e-5
    )
    assert fit.se.to_dict() == pytest.approx(robust.se[fit.params.index].to_dict(), rel=1e-4)
    constrained = fit.holding({"x": get_interval(fit, "x")[0]})
    assert -2 * np.log(60 * constrained.weights()).sum() == pytest.approx(
        stats.chi2.ppf(0.95, 1), rel=1e-4
    )


def test_frequency_weights_repeat_rows(data):
    fit = fit_empirical("y ~ x", data, frequency_weights="n")
    repeated = fit_empirical("y ~ x", data.loc[data.index.repeat(data["n"])])
    assert fit.loglik == pytest.approx(repeated.loglik)
    assert get_interval(fit, "x") == pytest.approx(get_interval(repeated, "x"))
    assert get_interval(fit, "x", method="wald") == pytest.approx(
        get_interval(repeated, "x", method="wald")
    )


def test_precision_weights_weight_the_equations(data):
    options = {"precision_weights": 1.0 + data["g"]}
    fit, normal = fit_empirical("y ~ x", data, **options), lw.fit("y ~ x", data, **options)
    assert fit.predict().tolist() == pytest.approx(normal.predict().tolist())


def test_start_chooses_among_roots(data):
    def square(params, data):
        return data["y"] - params["a"] ** 2

    model = lw.model(square, data, start={"a": 2}, method="empirical")
    roots = [model.fit(start=start).params["a"] for start in (None, {"a": -3})]
    assert roots == pytest.approx(np.sqrt(data["y"].mean()) * np.array([1, -1]))


def test_known_shares_poststratify(data):
    fit = fit_empirical("y ~ 1", data, known_means={"g": {0: 5, 1: 3, 2: 2}})
    assert fit.params["Intercept"] == pytest.approx(data.groupby("g")["y"].mean() @ [0.5, 0.3, 0.2])
    assert fit.weights().groupby(data["g"]).sum().tolist() == pytest.approx([0.5, 0.3, 0.2])
    expected = stats.power_divergence([20] * 3, [30, 18, 12], lambda_=0)
    assert fit.overidentification().pvalue == pytest.approx(expected.pvalue)


def test_a_known_mean_is_tested_under_the_design(data):
    design = lw.Design(data, psu=data.index // 3, weights=1 + data["n"])
    test = fit_empirical("y ~ 1", design, known_means={"x": 0.1}).overidentification()
    assert test.statistic == pytest.approx(
        fit_empirical("x ~ 1", design).test({"Intercept": 0.1}).statistic
    )


def test_shares_of_strata_that_vary_are_not_constrained(data):
    design = lw.Design(data, strata="g", psu=data.index // 6, weights=1 + data["n"])
    fit = fit_empirical("I(y + 10 * g) ~ 1", design)
    assert fit.se["Intercept"] == pytest.approx(design.mean("y + 10 * g").se.iloc[0])


def test_the_adjusted_likelihood_is_finite_everywhere(data):
    fit = fit_empirical("y ~ 1", data, adjusted=True)
    for null in (0.5, 100.0):
        g = data["y"].to_numpy() - null
        expected = compute_ratio_statistic(np.append(g, -np.log(60) / 2 * g.mean()))
        assert fit.test({"Intercept": null}).statistic == pytest.approx(expected)
    line, uncorrected = fit_empirical("y ~ x", data, adjusted=True), fit_empirical("y ~ x", data)
    assert (
        get_interval(line, "x")[0]
        < get_interval(uncorrected, "x")[0]
        < get_interval(uncorrected, "x")[1]
        < get_interval(line, "x")[1]
    )


def test_bartlett(data):
    fit, y = fit_empirical("y ~ 1", data), data["y"].to_numpy()
    factor = 1 + (stats.kurtosis(y, fisher=False) / 2 - stats.skew(y) ** 2 / 3) / 60
    assert fit.test({"Intercept": 0.7}, "bartlett").statistic == pytest.approx(
        compute_ratio_statistic(y - 0.7) / factor
    )
    for limit in get_interval(fit, "Intercept", method="bartlett"):
        assert compute_ratio_statistic(y - limit) / factor == pytest.approx(
            stats.chi2.ppf(0.95, 1), rel=1e-5
        )
    simulated = fit_empirical("y ~ x", data).test({"x": 1}, "bartlett", replicates=200)
    assert simulated.factor == pytest.approx(1.1, abs=4 * np.sqrt(2 / 200))


def test_the_bootstrap_resamples_rows():
    """Of a binary sample, the resampled statistic has a binomial distribution."""
    fit = fit_empirical("y ~ 1", {"y": 1.0 * (np.arange(12) < 6)})
    k, null = np.arange(13), 0.2
    statistics = 2 * (stats.binom.logpmf(k, 12, k / 12) - stats.binom.logpmf(k, 12, null))
    extreme = (statistics >= statistics[6] - 1e-9) | (k == 0)
    test = fit.test({"Intercept": null}, "bootstrap", replicates=400)
    assert test.failures == 0
    assert test.pvalue == pytest.approx(
        stats.binom.pmf(k, 12, null) @ extreme, abs=3 * test.pvalue_se
    )
    assert fit.test({"Intercept": 2}, "bootstrap").pvalue == 0


def test_regions_predictions_and_plots(data):
    fit = fit_empirical("y ~ x", data)
    region = fit.profile("Intercept", "x", points=5)
    (a, b), row = next(iter(region.table.iloc[6:].iterrows()))
    assert row["statistic"] == pytest.approx(fit.test({"Intercept": a, "x": b}).statistic)
    assert region.plot().axes
    assert fit.holding({"x": 0.8}).plot().axes
    at_zero = fit.predict({"x": [0.0]}, interval="confidence").iloc[0]
    assert [at_zero["lower"], at_zero["upper"]] == pytest.approx(
        get_interval(fit, "Intercept", method="wald")
    )
    assert fit.bootstrap(replicates=100).se.tolist() == pytest.approx(fit.se.tolist(), rel=0.3)
    for method in (fit.simulate, fit.residuals, fit.overidentification, fit.robust, fit.latent):
        with pytest.raises(lw.NotApplicableError):
            method()


@pytest.mark.parametrize("seed", range(6))
def test_small_samples_profile_to_the_highest_maximum(seed):
    rng = np.random.default_rng(seed)
    x = rng.lognormal(size=25)
    y = x + rng.standard_t(3, 25) * np.sqrt(x)
    fit = fit_empirical("y ~ x", {"x": x, "y": y})
    for slope in get_interval(fit, "x"):
        intercepts = np.quantile(y - slope * x, np.linspace(0.2, 0.8, 9))
        minimum = min(fit.test({"Intercept": a, "x": slope}).statistic for a in intercepts)
        assert minimum > stats.chi2.ppf(0.95, 1) - 1e-4


def test_a_slope_far_out_is_possible_until_the_hull():
    data = {"x": [0, 1, 2, 3, 4.0], "y": [0, 2, 1, 4, 3.0]}
    fit = fit_empirical("y ~ x", data)
    # Weighted least squares can give any slope strictly between the extremes of those of pairs.
    statistics = [fit.test({"x": slope}).statistic for slope in (-1.01, -0.9, 2.9, 3.01)]
    assert np.isinf(statistics).tolist() == [True, False, False, True]


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("I(0 * y + 2) ~ 1", {}, "is constant"),
        ("y ~ one", {}, "a level with one row"),
        ("y ~ 1", {"known_means": {"x": 9}}, "outside the convex hull"),
        ("y ~ 1", {"known_means": {"y": 1}}, "known mean of the response"),
        ("y ~ 1", {"fixed": {"Intercept": 99}}, "convex hull"),
        ("y ~ 1", {"residual_df": 5}, "Design"),
        ("y ~ 1 + (1 | g)", {}, "independent rows"),
        ("I(x > 0) ~ x", {"family": "binomial"}, "separation"),
        (lambda params, data: data["y"] - params["a"], {"start": {"a": 0, "b": 0}}, "1 equation"),
        (lambda params, data: (data["y"] < params["a"]) - 0.5, {"start": {"a": 0}}, "smooth"),
        (lambda params, data: data["y"] ** 2 + params["a"] ** 2, {"start": {"a": 1}}, "No values"),
        (lambda params, data: data["z"] - params["a"], {"start": {"a": 1}}, "Unknown column 'z'"),
        (lambda params, data: data["y"] - params["a"], {}, "start="),
    ],
)
def test_refusals(data, spec, options, message):
    with pytest.raises(lw.LikewiseError, match=message):
        fit_empirical(spec, data.assign(one=data.index == 7), **options)


@pytest.mark.parametrize("under_design", [False, True])
def test_few_rows_or_psus_get_an_f_reference_by_default(under_design):
    rng = np.random.default_rng(0)
    table = {"y": rng.exponential(size=60 if under_design else 12)}
    data = lw.Design(table, psu=np.arange(60) // 5) if under_design else table
    fit = lw.fit("y ~ 1", data, method="empirical")
    test, uncorrected = fit.test({"Intercept": 1.5}), fit.test({"Intercept": 1.5}, "lr")
    assert test.pvalue == pytest.approx(stats.f.sf(uncorrected.statistic, 1, 11))
    assert uncorrected.pvalue == pytest.approx(stats.chi2.sf(uncorrected.statistic, 1))
    for limit in fit.confint().iloc[0, :2]:
        assert fit.test({"Intercept": limit}).pvalue == pytest.approx(0.05, abs=1e-5)
