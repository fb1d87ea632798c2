"""What a fit gives for new rows, and the responses that it simulates."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import likewise as lw


def test_one_new_row_uses_the_training_transform_also_after_loading(rows, family, tmp_path):
    response, options = family
    terms = "bs(x, df=4) + poly(times, 2) + scale(sin(9 * x)):g + I(abs(x - mean(x)))"
    fit = lw.fit(f"{response} ~ {terms}", rows, **options)
    fit.save(tmp_path / "fit")
    one = fit.predict(rows[7:8], interval="confidence")
    assert_allclose(one, fit.predict(interval="confidence")[7:8], rtol=1e-8)
    assert_array_equal(lw.load(tmp_path / "fit").predict(rows[7:8], interval="confidence"), one)


def test_new_rows_use_their_offsets_and_keep_their_index(rows):
    fit = lw.fit("count ~ g + offset(log(times))", rows, family="poisson")
    totals = rows.groupby("g")[["count", "times"]].sum()
    rate = totals["count"] / totals.times
    new = pd.DataFrame({"g": ["b", None, "a"], "times": [10, 1, 0.5]}, index=[4, 4, 2])
    predicted = fit.predict(new)
    assert list(predicted.index) == [4, 4, 2]
    assert_allclose(predicted, [10 * rate["b"], np.nan, 0.5 * rate["a"]], rtol=1e-6)
    assert_allclose(fit.means("g").table.estimate, rate, rtol=1e-6)
    assert_allclose(fit.means("g", at={"times": 3}).table.estimate, 3 * rate, rtol=1e-6)
    with pytest.raises(lw.DataError, match="'g' has the level 'd'"):
        fit.predict({"g": "d", "times": 1})
    with pytest.raises(lw.ModelError, match="Did you mean 'interval'"):
        fit.predict(intreval="confidence")


def test_errors_of_predictions_are_those_of_the_delta_method(rows):
    fit = lw.fit("sparse ~ x", rows, family="poisson", zero_inflation="~ x")

    def mean(p):
        return np.exp(p["Intercept"] + p["x"]) * special.expit(-p["zi:Intercept"] - p["zi:x"])

    predicted = fit.predict({"x": 1}, interval="confidence")
    assert_allclose(predicted[["estimate", "se"]], fit.estimate(mean), rtol=1e-5)

    fit = lw.fit("Surv(time, event) ~ x", rows, family="weibull")
    expected = fit.estimate(lambda p: np.exp(-np.exp(p["Intercept"] + p["x"]) * 3 ** p["shape"]))
    predicted = fit.predict({"x": 1}, interval="confidence", above=3)
    assert_allclose(predicted[["estimate", "se"]], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("response", "name"), [("size", "gamma"), ("time", "weibull"), ("count", "poisson")]
)
def test_prediction_limits_are_quantiles_over_the_error_of_the_estimates(rows, response, name):
    fit, rng = lw.fit(f"{response} ~ x", rows[:40], family=name), np.random.default_rng(0)
    draws = rng.multivariate_normal(fit.params, fit.cov, 40_000).T
    mean, shape = np.exp(draws[0] + 3 * draws[1]), draws[-1]
    if name == "gamma":
        shape = fit.params["shape"] * np.exp(shape / fit.params["shape"] - 1)
    distribution = {
        "gamma": lambda: stats.gamma(shape, scale=mean / shape),
        "weibull": lambda: stats.weibull_min(shape, scale=mean ** (-1 / shape)),
        "poisson": lambda: stats.poisson(mean),
    }[name]()
    limits = fit.predict({"x": 3}, interval="prediction", level=0.9).iloc[0]
    for limit, p in [(limits.lower, 0.05), (limits.upper, 0.95)]:
        assert distribution.cdf(limit - (name == "poisson")).mean() < p + 0.003
        assert distribution.cdf(limit).mean() > p - 0.003


def test_a_new_binomial_count_needs_its_trials():
    fit = lw.fit("cbind(incidence, size - incidence) ~ 1", lw.dataset("cbpp"), family="binomial")
    new = {"size": [20]}
    with pytest.raises(lw.DataError, match="trials"):
        fit.predict(new, interval="prediction")
    predicted, p = (
        fit.predict(new, interval="prediction", level=0.9, trials="size").iloc[0],
        99 / 842,
    )
    assert_allclose(predicted.estimate, 20 * p, rtol=1e-6)
    assert [predicted.lower, predicted.upper] == list(stats.binom.interval(0.9, 20, p))


def test_contrasts_by_weights_and_within_levels(rows):
    fit = lw.fit("count ~ g * h", rows, family="poisson")
    means = fit.means("g", "h", scale="link")
    within = means.contrasts({"b - a": [-1, 1, 0]}, by="h").table
    expected = fit.estimate(["g[T.b]", lambda p: p["g[T.b]"] + p["g[T.b]:h[T.v]"]])
    assert_allclose(within[["estimate", "se"]], expected, rtol=1e-5)
    assert_allclose(within.pvalue.iloc[0], fit.test({"g[T.b]": 0}).pvalue, rtol=1e-6)
    assert "b u - a u" in str(means.contrasts("control"))


def test_batched_replicates_match_individual_likelihoods(rows, family):
    response, options = family
    fit = lw.fit(f"{response} ~ x + g", rows, **options)
    responses = fit.model.simulate(fit.x, 250, np.random.default_rng(5))
    selected = np.arange(1, 250, 2)
    points = fit.x + 1e-4 * selected[:, None]
    batch = fit.model.make_replicate_objective(responses, "auto", 0)(points, selected)
    for index in (0, 124):
        individual = fit.model.with_response(responses[selected[index]]).likelihood()
        for actual, expected in zip(batch, individual.evaluate(points[index]), strict=True):
            assert_allclose(actual[index], expected, rtol=1e-9, atol=1e-9)
    assert_allclose(
        individual.compute_scores(points[124]).sum(axis=0), batch.gradient[124], atol=1e-9
    )

    # The score has mean zero only if the responses are drawn from the likelihood.
    scores = fit.model.make_replicate_objective(responses, "auto", 0)(
        np.tile(fit.x, (250, 1)), np.arange(250)
    )[1]
    assert (np.abs(scores.mean(axis=0)) < 4 * scores.std(axis=0) / np.sqrt(250)).all()
    assert (
        stats.kstest(fit.model.with_response(responses[0]).fit().residuals(), "norm").pvalue > 0.01
    )


def test_chunked_evaluation_matches_unchunked(rows):
    copies = 120
    many = lw.fit("count ~ x + g", pd.concat([rows] * copies), family="negative_binomial")
    once = lw.fit("count ~ x + g", rows, family="negative_binomial")
    assert_allclose(many.loglik, copies * once.loglik)
    assert_allclose(many.se * np.sqrt(copies), once.se, rtol=1e-5)
