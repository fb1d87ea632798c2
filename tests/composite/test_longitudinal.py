"""Marginal models, against the Ohio wheeze cases and sums of SciPy's bivariate densities."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import likewise as lw
from likewise.numerics import bivariate
from likewise.numerics.differences import approximate_jacobian

OHIO = lw.dataset("ohio_wheeze")


def build_wheeze_model(data=OHIO, formula="resp ~ age * smoke", **options):
    defaults = {"cluster": "id", "time": "age", "family": "binomial", "link": "probit"}
    return lw.models.marginal(formula, data, **defaults | options)


def simulate_visits(count=45, rho=0.6):
    """Series at times 1 to 4 and 7, with a third of the visits missed, in no order."""
    rng, times = np.random.default_rng(0), np.array([1, 2, 3, 4, 7])
    z = rng.multivariate_normal(np.zeros(5), rho ** np.abs(times[:, None] - times), count)
    data = pd.DataFrame({"id": np.repeat(np.arange(count), 5), "t": np.tile(times, count)})
    data["x"] = rng.standard_normal(len(data))
    data["y"] = 2 + data.x + 2 * z.ravel()
    data["grade"] = np.digitize(data.y, [0.5, 2, 4])
    return data.sample(frac=2 / 3, random_state=0)


def build_series_model(formula="y ~ x", data=None, **options):
    defaults = {"cluster": "id", "time": "t", "correlation": "ar1"}
    return lw.models.marginal(
        formula, simulate_visits() if data is None else data, **defaults | options
    )


@pytest.mark.parametrize("correlation", ["exchangeable", "unstructured"])
def test_ohio(correlation):
    expected = reference.case("composite", f"ohio-probit-{correlation}")["expect"]
    fit = build_wheeze_model(correlation=correlation).fit()
    assert fit.params.to_dict() == pytest.approx(expected["estimate"], abs=1e-6)
    assert fit.loglik == pytest.approx(expected["composite_loglik"], abs=1e-5)
    assert fit.se.to_dict() == pytest.approx(expected["se_sandwich"], rel=1e-4)
    assert fit.aic == pytest.approx(expected["clic"], abs=1e-3)


def test_ohio_by_full_likelihood(tmp_path):
    expected = reference.case("composite", "ohio-probit-exchangeable")["expect"]["full_likelihood"]
    fit = build_wheeze_model().fit("exact")
    assert fit.params.to_dict() == pytest.approx(expected["estimate"], abs=2e-4)
    assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-3)
    assert fit.se.to_dict() == pytest.approx(expected["se_observed"], rel=2e-3)
    fit.save(tmp_path / "fit.lw")
    assert "mixture" in lw.load(tmp_path / "fit.lw").test("rho").reference


def test_negative_correlation_is_a_boundary_of_the_full_likelihood():
    data = OHIO[:120].assign(resp=[0, 1, 1, 0] * 29 + [1, 0, 0, 0])
    assert build_wheeze_model(data, "resp ~ 1").fit().params["rho"] < -0.3
    fit = build_wheeze_model(data, "resp ~ 1").fit("exact")
    assert (fit.status, fit.params["rho"]) == ("boundary", 0)


@given(st.floats(-7, 4), st.floats(-7, 4), st.floats(-0.9, 0.99))
def test_orthant_probabilities_are_accurate_in_the_tails(h, k, rho):
    def integrand(t):
        return np.exp(-t * t / 2) * special.ndtr((max(h, k) - rho * t) / np.sqrt(1 - rho**2))

    exact = integrate.quad(integrand, min(h, k) - 12, min(h, k), epsabs=0)[0] / np.sqrt(2 * np.pi)
    actual = bivariate.compute_orthant_probability(*np.array([[h], [k], [rho]]))
    assert actual.item() == pytest.approx(exact, rel=1e-7, abs=0)


def test_ordinal_pairs_equal_brute_force():
    data = simulate_visits(12)
    params = {"x": 0.7, "0|1": -1.0, "1|2": 0.2, "2|3": 1.5, "rho": -0.5}
    cuts = np.array([-30, -1.0, 0.2, 1.5, 30])
    bounds = [special.ndtri(special.expit(cuts[data.grade + k] - 0.7 * data.x)) for k in (0, 1)]
    total = 0.0
    for _, rows in data.assign(low=bounds[0], high=bounds[1]).groupby("id"):
        if len(rows) == 1:
            total += np.log(special.ndtr(rows.high) - special.ndtr(rows.low)).item()
        for a, b in combinations(rows.itertuples(), 2):
            r = (-0.5) ** abs(a.t - b.t)
            distribution = stats.multivariate_normal(
                cov=[[1, r], [r, 1]], abseps=1e-10, releps=1e-10
            )
            total += np.log(distribution.cdf([a.high, b.high], lower_limit=[a.low, b.low]))
    value = build_series_model("grade ~ x", data, family="ordinal").loglik(params).value
    assert value == pytest.approx(total, abs=1e-5)


@pytest.mark.parametrize("balanced", [False, True])
def test_gaussian_likelihoods_equal_brute_force(balanced):
    def density(rows):
        gaps = np.abs(np.subtract.outer(rows.t.values, rows.t.values))
        return stats.multivariate_normal.logpdf(rows.y - 1 - rows.x, cov=4 * 0.5**gaps)

    data = simulate_visits(15)
    data = pd.concat([data, data[:1].assign(id=99)])
    clusters = [rows for _, rows in data.groupby("id")]
    pairs = sum(
        density(rows.iloc[list(both)]) / (max(len(rows) - 1, 1) if balanced else 1)
        for rows in clusters
        for both in combinations(range(len(rows)), min(len(rows), 2))
    )
    model, params = (
        build_series_model(data=data, balanced=balanced),
        {"Intercept": 1, "x": 1, "sigma": 2},
    )
    assert model.loglik(params | {"rho": 0.5}, "pairwise").value == pytest.approx(pairs)
    full = model.loglik(params | {"rho": 0.5}, "exact").value
    assert full == pytest.approx(sum(map(density, clusters)))


@pytest.mark.parametrize("correlation", ["exchangeable", "ar1", "unstructured"])
@pytest.mark.parametrize(
    ("formula", "family", "method"),
    [
        ("y ~ x", "gaussian", "exact"),
        ("y ~ x", "gaussian", "pairwise"),
        ("grade ~ x + offset(t / 9)", "ordinal", "pairwise"),
        ("I(y > 2) ~ x", "binomial", "pairwise"),
    ],
)
def test_derivatives(formula, family, method, correlation):
    likelihood = build_series_model(formula, family=family, correlation=correlation).likelihood(
        method
    )
    x = likelihood.get_starts()[0] + 0.2
    _, gradient, curvature = likelihood.evaluate(x)
    assert gradient == pytest.approx(approximate_jacobian(likelihood.compute_value, x), abs=1e-5)
    assert likelihood.compute_scores(x).sum(axis=0) == pytest.approx(gradient)
    assert curvature == pytest.approx(
        -approximate_jacobian(lambda p: likelihood.evaluate(p)[1], x), abs=1e-4
    )


def test_exchangeable_gaussian_rows_are_a_random_intercept_model():
    fit, mixed = (
        build_series_model(correlation="exchangeable").fit("exact"),
        lw.fit("y ~ x + (1|id)", simulate_visits()),
    )
    assert fit.loglik == pytest.approx(mixed.loglik)
    assert fit.se["x"] == pytest.approx(mixed.se["x"], rel=0.02)


def test_the_unit_of_time_only_rescales_rho():
    data, fit = simulate_visits(), build_series_model().fit()
    dated = build_series_model(
        data=data.assign(t=pd.Timestamp("2020") + pd.to_timedelta(7 * data.t, "D"))
    ).fit()
    assert dated.loglik == pytest.approx(fit.loglik)
    weekly = dated.confint("rho").iloc[0, :2].to_numpy(float) ** 7
    assert weekly == pytest.approx(fit.confint("rho").iloc[0, :2].to_numpy(float), abs=1e-3)


def test_parameters_are_recovered_from_simulated_data():
    model = build_series_model("grade ~ x", simulate_visits(1500), family="ordinal")
    truth = {"x": 0.7, "0|1": -1.0, "1|2": 0.2, "2|3": 1.5, "rho": 0.7}
    y = model.simulate(model.at(truth).x, 1, np.random.default_rng(0))[0]
    fit = model.with_response(y).fit()
    assert (np.abs(fit.params - pd.Series(truth)) < 3 * fit.se).all()


def test_few_clusters_take_their_variability_from_simulation():
    fit = build_series_model(data=simulate_visits(20)).fit("pairwise")
    assert "simulated" in fit.notes[-1]
    assert fit.se["x"] == pytest.approx(
        build_series_model(data=simulate_visits(20)).fit("exact").se["x"], rel=0.3
    )


def test_the_methods_of_a_fit(tmp_path):
    fit = build_wheeze_model(OHIO[::-1][:1200], "resp ~ age + C(smoke)", link="logit").fit()
    fit.save(tmp_path / "fit.lw")
    loaded = lw.load(tmp_path / "fit.lw")
    assert loaded.test("age").pvalue == pytest.approx(fit.test("age").pvalue)
    probability = loaded.predict({"age": [0], "smoke": [0]}).item()
    assert probability == pytest.approx(special.expit(fit.params["Intercept"]))
    assert fit.residuals().std() == pytest.approx(1, abs=0.1)
    assert all(fit.plot(kind).axes for kind in ("correlation", "residuals"))
    free = build_wheeze_model(
        OHIO[::-1][:1200], "resp ~ age + C(smoke)", link="logit", correlation="unstructured"
    ).fit()
    assert free.model.correlations(free).eval("abs(estimate - fitted)").max() < 1e-3


def test_separation_is_detected():
    fit = build_wheeze_model(
        OHIO.assign(resp=OHIO.resp * (1 - OHIO.smoke))[::2], "resp ~ smoke"
    ).fit()
    assert (fit.status, fit.params["smoke"]) == ("separation", -np.inf)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"correlation": "ar(1)"}, "ar1"),
        ({"correlation": "ar1", "time": None}, "time="),
        ({"correlation": "ar1", "time": "smoke"}, "repeat the 'smoke'"),
        ({"correlation": "unstructured", "time": "id"}, "at most 20"),
        ({"family": "poisson", "link": None}, "robust"),
        ({"formula": "resp ~ (1 | id)"}, "fixed terms only"),
        ({"data": OHIO[::4]}, "one row"),
        ({"reml": True}, "REML use a mixed model"),
        ({"method": "full"}, "pairwise, exact"),
        ({"clusters": "id"}, "'cluster'"),
    ],
)
def test_invalid_input_raises_a_specific_error(options, message):
    with pytest.raises(lw.LikewiseError, match=message):
        build_wheeze_model(**options)


def simulate_dropout(cluster_count, seed=0):
    """Latent AR(1) series with mean 0. After a positive value, 60% of subjects leave."""
    rng, times = np.random.default_rng(seed), np.arange(4)
    z = rng.multivariate_normal(np.zeros(4), 0.7 ** np.abs(times[:, None] - times), cluster_count)
    stays = rng.random(z.shape) > 0.6 * (z > 0)
    is_observed = np.cumprod(stays, axis=1).astype(bool)[:, :-1]
    ids, t = np.indices(z.shape).reshape(2, -1)
    data = pd.DataFrame(
        {"id": ids, "t": t, "y": z.ravel(), "grade": np.digitize(z, [0, 1]).ravel()}
    )
    return data[np.insert(is_observed, 0, True, axis=1).ravel()]


@pytest.mark.parametrize(
    ("response", "family", "location"),
    [
        ("y", "gaussian", "Intercept"),
        ("I(y > 0)", "binomial", "Intercept"),
        ("grade", "ordinal", "0|1"),
    ],
)
def test_dropout_does_not_bias_the_default(response, family, location, tmp_path):
    model = build_series_model(f"{response} ~ t", simulate_dropout(500), family=family)
    fit, expected = model.fit(), {location: 0, "t": 0, "rho": 0.7}
    assert (fit.method, fit.status) == ("exact", "ok")
    assert fit.test(expected, "lr").pvalue > 0.01
    assert abs(model.fit("pairwise").params[location]) > 5 * fit.se[location]
    fit.save(tmp_path / "fit.lw")
    assert lw.load(tmp_path / "fit.lw").likelihood.compute_value(fit.x) == pytest.approx(fit.loglik)


def test_the_default_method():
    assert build_series_model().fit().method == "exact"
    for options in ({"balanced": True}, {"variability": "replicates"}, {"method": "pairwise"}):
        assert build_series_model(**options).fit().method == "pairwise"
    assert build_wheeze_model(OHIO.sample(frac=0.8, random_state=0)).default_method == "pairwise"
    options = {"family": "binomial", "link": "probit", "correlation": "exchangeable", "time": None}
    fit = build_series_model("I(y > 0) ~ t", simulate_dropout(100), **options).fit()
    assert (fit.method, fit.status) == ("exact", "ok")
    with pytest.raises(lw.NotApplicableError, match="reml=True"):
        build_series_model().fit("exact", reml=True)


@pytest.mark.parametrize("correlation", ["ar1", "unstructured"])
def test_the_full_ordinal_likelihood_equals_brute_force(correlation):
    data = simulate_visits(12)
    model = build_series_model("grade ~ x", data, family="ordinal", correlation=correlation)
    likelihood = model.likelihood("exact")
    x = likelihood.get_starts()[0] + 0.25
    slope, *cuts = model.parameters.to_natural(x)[:4]
    cuts = np.array([-30, *cuts, 30])
    low, high = (
        special.ndtri(special.expit(cuts[data.grade + k] - slope * data.x)) for k in (0, 1)
    )
    expected = 0.0
    for _, rows in data.assign(low=low, high=high).groupby("id"):
        gaps = np.abs(np.subtract.outer(rows.t.values, rows.t.values))
        matrix = x[-1] ** (gaps if correlation == "ar1" else gaps > 0)
        normal = stats.multivariate_normal(cov=matrix, seed=0, abseps=1e-7, maxpts=5000)
        expected += np.log(normal.cdf(rows.high, lower_limit=rows.low))
    assert likelihood.estimate_error(x) < 0.02
    assert likelihood.compute_value(x) == pytest.approx(expected, abs=0.02)
    assert likelihood.evaluate(x).gradient == pytest.approx(
        approximate_jacobian(likelihood.compute_value, x), abs=1e-5
    )


def test_dropout_from_clusters_too_large_for_the_full_likelihood_is_flagged():
    long_series = pd.DataFrame({"id": -1, "t": np.arange(21), "y": np.sin(np.arange(21))})
    model = build_series_model(
        "I(y > 0) ~ 1", pd.concat([simulate_dropout(200), long_series]), family="binomial"
    )
    assert (model.fit().status, model.fit("pairwise").status) == ("approximate", "ok")


def test_few_gaussian_clusters_get_the_t_test_of_their_means():
    rng, ids = np.random.default_rng(0), np.arange(32) // 4
    data = pd.DataFrame(
        {"id": ids, "x": ids % 2, "y": rng.normal(size=8)[ids] + rng.normal(size=32)}
    )
    means = data.groupby("id").y.mean()
    fit = build_series_model(data=data, correlation="exchangeable", time=None).fit()
    expected = stats.ttest_ind(means[1::2], means[::2])
    assert fit.test("x").pvalue == pytest.approx(expected.pvalue, rel=1e-3)
    interval = fit.confint("x").iloc[0]
    assert [interval.lower, interval.upper] == pytest.approx(
        expected.confidence_interval(), rel=1e-3
    )
