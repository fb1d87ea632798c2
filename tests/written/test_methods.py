"""The methods of a NumPyro fit, checked against closed forms."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_kinds import FUNCTIONS, table
from numpyro import param, plate, sample
from scipy import optimize, stats
from written_models import EXAMPLES, declare_positive

import likewise as lw

RNG = np.random.default_rng(4)
LINE = pd.DataFrame({"x": RNG.normal(size=30)}).eval("y = 2 + 3 * x") + RNG.normal(size=(30, 2))
GROUPS = pd.DataFrame({"g": np.repeat(list("abcdefgh"), 4), "y": RNG.normal(5, 1, 32)})
GROUPS["y"] += np.repeat(RNG.normal(0, 2, 8), 4)


def linear_model(x, y=None):
    a, b = param("a", 0.0), param("b", 0.0)
    numpyro.deterministic("root", -a / b)
    sample("y", dist.Normal(a + b * x, declare_positive("sigma")), obs=y)


def one_way_model(g, y=None):
    with plate("groups", 8):
        u = sample("u", dist.Normal(param("mu", 0.0), declare_positive("tau")))
    sample("y", dist.Normal(u[g], declare_positive("sigma")), obs=y)


@cache
def fit_one_way():
    return lw.fit(one_way_model, GROUPS)


def test_a_line_agrees_with_its_formula():
    fit, formula = lw.fit(linear_model, LINE), lw.fit("y ~ x", LINE)
    assert not jax.config.jax_enable_x64
    assert fit.loglik == pytest.approx(formula.loglik)
    for expected, actual in [
        (formula.confint(method="profile"), fit.confint(method="profile")),
        (
            formula.confint("-Intercept / x", method="profile"),
            fit.confint("root", method="profile"),
        ),
    ]:
        np.testing.assert_allclose(actual[["lower", "upper"]], expected[["lower", "upper"]], 1e-4)
    at_zero = fit.predict({"x": 0.0}, interval="confidence")
    np.testing.assert_allclose(at_zero[["estimate", "se"]], fit.estimate("a"), 1e-6)
    np.testing.assert_allclose(fit.robust().se, formula.robust().se, 1e-6)
    np.testing.assert_allclose(fit.residuals(), formula.residuals(), atol=1e-6)
    slopes = fit.bootstrap("b", replicates=400).draws["b"]
    assert slopes.std() == pytest.approx(fit.se["b"], rel=4 / np.sqrt(800))


@given(st.integers(-6, 6), st.integers(-6, 6), st.sampled_from([0, 2000]), st.randoms())
def test_units_and_row_order_do_not_matter(across, up, shift, random):
    data = LINE.iloc[random.sample(range(30), 30)]
    data = data.assign(x=(data.x + shift) * 10.0**across, y=data.y * 10.0**up)
    fit, reference = lw.fit(linear_model, data), stats.linregress(LINE.x, LINE.y)
    assert fit.status == "ok"
    assert fit.params["b"] == pytest.approx(reference.slope * 10.0 ** (up - across), rel=1e-5)
    assert fit.test({"b": 0}, "lr").statistic == pytest.approx(
        -30 * np.log(1 - reference.rvalue**2)
    )


def test_missing_rows_are_dropped_and_counted():
    incomplete = LINE.assign(x=LINE.x.mask(LINE.index == 2), y=LINE.y.mask(LINE.index == 7))
    fit = lw.fit(linear_model, incomplete)
    assert fit.loglik == pytest.approx(lw.fit("y ~ x", incomplete.dropna()).loglik)
    assert fit.notes == ["Dropped 2 of 30 rows with missing values."]
    assert fit.residuals().index.equals(incomplete.dropna().index)


def test_latents_and_predictions_are_shrunken_means():
    fit = fit_one_way()
    mu, tau, sigma = fit.params[["mu", "tau", "sigma"]]
    shrinkage = tau**2 / (tau**2 + sigma**2 / 4)
    means = mu + shrinkage * (GROUPS.groupby("g").y.mean() - mu)
    latent = fit.latent()
    assert latent.index[0] == "u[a]"
    np.testing.assert_allclose(latent.estimate, means, atol=0.01)
    np.testing.assert_allclose(latent.se, tau * np.sqrt(1 - shrinkage), rtol=0.01)
    new = fit.predict(pd.DataFrame({"g": ["c", "unseen"]}))
    np.testing.assert_allclose(new, [means["c"], mu], atol=0.01)
    assert all(fit.plot(kind).axes for kind in fit.plots)


def test_simulation_draws_new_latents():
    fit = fit_one_way()
    covariance = np.cov(fit.simulate(4000, seed=1).iloc[[0, 1, 4]])[0]
    tau, sigma = fit.params[["tau", "sigma"]] ** 2
    np.testing.assert_allclose(covariance, [tau + sigma, tau, 0], atol=0.1 * (tau + sigma))


def test_saving_needs_the_same_function(tmp_path):
    fit, path = fit_one_way(), tmp_path / "fit.lw"
    fit.save(path)
    loaded = lw.load(path, one_way_model)
    pd.testing.assert_series_equal(loaded.predict(GROUPS[:5]), fit.predict(GROUPS[:5]))
    assert loaded.test({"tau": 0}).pvalue == pytest.approx(fit.test({"tau": 0}).pvalue, rel=1e-4)
    with pytest.raises(lw.LikewiseError, match="function"):
        lw.load(path)
    with pytest.raises(lw.LikewiseError, match="not the function"):
        lw.load(path, lambda g, y: one_way_model(g, 2 * y))


def test_a_standard_deviation_leaves_zero_when_it_should():
    """Its gradient at zero is always zero, so a profile or a refit could stall there."""

    def studies(y, se):
        sample("y", dist.Normal(param("mu", 0.0), jnp.hypot(declare_positive("tau"), se)), obs=y)

    y, se = np.array([0.1, -0.2, 0.3, 0.0, 0.2]), np.array([0.3, 0.4, 0.3, 0.5, 0.2])
    fit = lw.fit(studies, {"y": y, "se": se})
    assert (fit.status, fit.params["tau"]) == ("boundary", 0)
    constrained = optimize.minimize_scalar(
        lambda t: -stats.norm.logpdf(y, 2, np.hypot(t, se)).sum()
    )
    assert fit.test({"mu": 2}).statistic == pytest.approx(2 * (fit.loglik + constrained.fun))
    assert 0.1 < (fit.bootstrap("tau", replicates=200).draws["tau"] > 0.01).mean() < 0.5


def test_class_probabilities_follow_bayes_rule():
    example = EXAMPLES["occupancy"]()
    fit = lw.fit(example.function, example.data)
    psi, p = fit.params[["psi", "p"]]
    hidden = psi * (1 - p) ** 5
    expected = np.where(example.data["seen"], 1, hidden / (hidden + 1 - psi))
    np.testing.assert_allclose(fit.latent()["p(1)"], expected, atol=1e-3)


@pytest.mark.parametrize("wrap", [np.asarray, lambda y: {"data": y}])
def test_a_plain_log_likelihood(wrap):
    def loglik(params, data):
        y = data if hasattr(data, "shape") else data["data"]
        return jnp.log(params["rate"]) - params["rate"] * y

    y = np.array([3.0, 5, 7, 18, 43])
    fit = lw.fit(loglik, wrap(y), start={"rate": 1.0}, bounds={"rate": (0, None)})
    assert fit.params["rate"] == pytest.approx(1 / y.mean())
    assert fit.se["rate"] == pytest.approx(1 / y.mean() / np.sqrt(5))


@pytest.mark.parametrize("method", ["quadrature", "laplace"])
def test_a_stack_of_responses_gives_each_its_own_likelihood(method):
    model, formula = lw.model(FUNCTIONS["numpyro-latent"], table()), "count ~ x + (1 | g)"
    x = model.at({"a": 1, "b": 0.3, "tau": 0.8}).x
    responses = model.simulate(x, 3, np.random.default_rng(0))
    evaluate = model.make_replicate_evaluator(responses, method, 0)
    formula_params = {"Intercept": 1, "x": 0.3, "sd(Intercept|g)": 0.8}
    others = [lw.model(formula, table().assign(count=y), family="poisson") for y in responses]
    expected = [other.loglik(formula_params, method).value for other in others]
    np.testing.assert_allclose(evaluate(x).value, expected, atol=1e-3)
    step = 1e-3 * np.array([1, -2, 1])
    change = (evaluate(x + step).value - evaluate(x - step).value) / 2
    np.testing.assert_allclose(evaluate(x).gradient @ step, change, atol=5e-5)
