"""r*, the densities and the size simulation, against exact distributions and invariances."""

import json
import sys

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import likewise as lw
from likewise.cli.app import main

LEUK = lw.dataset("leuk")
LEUK_SUBSET = LEUK.iloc[::3]
FORMULA = "time ~ ag + log10(wbc)"


@pytest.fixture(scope="module")
def normal():
    return lw.fit("log(time) ~ ag + log10(wbc)", LEUK_SUBSET)


def test_rstar_approximates_the_t_and_chi_square_tests(normal):
    n, df = normal.nobs, normal.nobs - 3
    estimate, se = normal.params["log10(wbc)"], normal.se["log10(wbc)"] * np.sqrt(n / df)
    test = normal.test({"log10(wbc)": estimate - 2.2 * se}, "rstar", "greater")
    exact = stats.t.sf(2.2, df)
    assert [test.pvalue, test.lugannani_rice] == pytest.approx([exact] * 2, rel=0.15)
    assert stats.norm.sf(test.r) < exact / 2
    assert test.r + test.nuisance_adjustment + test.information_adjustment == pytest.approx(
        test.signed_root
    )
    ends = normal.params["sigma"] * np.sqrt(n / stats.chi2.ppf([0.975, 0.025], df))
    assert list(normal.confint("sigma", method="rstar").iloc[0, :2]) == pytest.approx(
        ends, rel=0.03
    )


def test_skovgaards_statistic_is_near_the_f_test(normal):
    ratio = normal.test(["ag", "log10(wbc)"], method="lr")
    df = normal.nobs - 3
    exact = stats.f.sf(np.expm1(ratio.statistic / normal.nobs) * df / 2, 2, df)
    actual = normal.test(["ag", "log10(wbc)"], "rstar").pvalue
    assert abs(actual - exact) < abs(ratio.pvalue - exact) / 4


def test_the_modified_profile_of_sigma_peaks_at_the_unbiased_variance(normal):
    curve = normal.significance("sigma")
    unbiased = normal.params["sigma"] * np.sqrt(normal.nobs / (normal.nobs - 3))
    assert curve.modified_estimate == pytest.approx(unbiased, rel=1e-4)
    assert [line.get_label() for line in curve.plot().axes[0].lines[:3]] == ["Wald", "r", "r*"]


def test_rstar_is_smooth_through_the_estimate():
    fit = lw.fit(FORMULA, LEUK_SUBSET, family="gamma")
    steps = np.array([-0.3, -0.11, -0.09, -1e-5, 0, 1e-9, 1e-5, 0.09, 0.11, 0.3])
    values = fit.params["shape"] + steps * fit.se["shape"]
    rstar = fit.significance("shape", values).table["rstar"]
    assert list(rstar) == pytest.approx(np.polyval(np.polyfit(steps, rstar, 4), steps), abs=1e-4)


@given(st.floats(-6, 6), st.floats(0.5, 1.6))
def test_neither_units_nor_parameterisation_matter(power, shape):
    hazards = lw.fit(FORMULA, LEUK_SUBSET, family="weibull")
    scaled = LEUK_SUBSET.assign(time=LEUK_SUBSET["time"] * 10**power)
    times = lw.fit(FORMULA, scaled, family="weibull", parameterisation="aft")
    expected = hazards.test({"shape": shape}, "rstar").signed_root
    assert times.test({"1 / sigma": shape}, "rstar").signed_root == pytest.approx(
        expected, abs=1e-3
    )


def test_a_users_pivot_gives_the_automatic_answer(normal):
    design = np.column_stack(
        [np.ones(len(LEUK_SUBSET)), LEUK_SUBSET["ag"] == "present", np.log10(LEUK_SUBSET["wbc"])]
    )

    def pivot(params, y):
        return np.arcsinh((y - design @ list(params.values())[:3]) / params["sigma"])

    custom, automatic = (normal.test("ag", "rstar", **o) for o in ({"pivot": pivot}, {}))
    assert custom.signed_root == pytest.approx(automatic.signed_root, abs=1e-5)


def test_a_simulated_form_reports_its_monte_carlo_error():
    fit = lw.fit("Surv(time, seen) ~ ag", LEUK.assign(seen=LEUK["time"] < 60), family="weibull")
    tests = [fit.test({"shape": 1.2}, "rstar", replicates=400, seed=seed) for seed in range(30)]
    assert tests[0].form == "Skovgaard, simulated"
    empirical_sd = np.std([test.signed_root for test in tests], ddof=1)
    assert np.mean([test.signed_root_se for test in tests]) == pytest.approx(empirical_sd, rel=0.4)


def test_a_numpyro_beta_model_agrees_with_the_formula():
    def beta_model(x, y):
        mean = 1 / (1 + jnp.exp(-numpyro.param("a", 0.0) - numpyro.param("x", 0.0) * x))
        phi = numpyro.param("phi", 1.0, constraint=dist.constraints.positive)
        numpyro.sample("y", dist.Beta(mean * phi, (1 - mean) * phi), obs=y)

    data = {"x": np.log10(LEUK_SUBSET["wbc"].to_numpy()), "y": LEUK_SUBSET["time"].to_numpy() / 200}
    fits = lw.fit(beta_model, data), lw.fit("y ~ x", data, family="beta")
    custom, formula = (fit.test({"x": 0}, "rstar").signed_root for fit in fits)
    assert custom == pytest.approx(formula, abs=1e-5)


def test_separation_and_sandwich_errors_raise(normal):
    fit = lw.fit("y ~ x", {"x": np.arange(8.0), "y": np.arange(8) > 3}, family="binomial")
    with pytest.raises(lw.NotApplicableError, match=r"separated.*bootstrap"):
        fit.confint("x", method="rstar")
    with pytest.raises(lw.NotApplicableError, match="full likelihood"):
        normal.robust().calibrate("ag", 10, tests=["rstar"])


def test_pstar_of_an_exponential_mean_is_its_gamma_density():
    fit = lw.fit("time ~ 1", LEUK_SUBSET, family="gamma", fixed={"shape": 1})
    estimates = np.array([3.0, 3.5, 4.2])
    exact = stats.loggamma.pdf(estimates - 3.5 + np.log(fit.nobs), fit.nobs)
    assert fit.tangent_model().pstar(estimates, {"Intercept": 3.5}) == pytest.approx(
        exact, rel=1e-3
    )


def test_the_tangent_model_matches_the_cauchy_density():
    def cauchy(y):
        numpyro.sample("y", dist.Cauchy(numpyro.param("theta", 1.0), 1.0), obs=y)

    model = lw.fit(cauchy, {"y": np.array([1.32])}).tangent_model()
    difference = -1.32
    assert model.phi({"theta": 0})["theta"] == pytest.approx(
        2 * difference / (1 + difference**2), rel=1e-5
    )
    s = np.array([-0.01, 0, 0.01])
    assert model.density(s, {"theta": 0}) == pytest.approx(stats.cauchy.pdf(1.32 + s), rel=1e-3)


def test_the_rejection_rates_of_the_fluorescence_regression():
    def count_model(x, y=None):
        mu = jnp.exp(numpyro.param("b0", 2.0) + numpyro.param("b1", 0.0) * x)
        psi = numpyro.param("psi", 10.0, constraint=dist.constraints.nonnegative)
        numpyro.sample("y", dist.Normal(mu, jnp.sqrt(mu + psi)), obs=y)

    x = np.linspace(-1, 1, 10)
    fit = lw.fit(count_model, {"x": x, "y": np.exp(2 + x) + 5 * (-1.0) ** np.arange(10)})
    result = fit.calibrate("b1", 10_000, params={"b0": 2, "b1": 1, "psi": 20})
    published = np.array([[7.9, 2.0], [4.2, 3.8], [2.6, 2.6]]) / 100
    error = np.sqrt(published / 10_000)
    assert (np.abs(result.table[["lower", "upper"]] - published) < 3 * error).all(axis=None)
    assert result.failures == 0
    assert 300 < result.declined["b1 = 1"] < 600
    assert result.plot().axes[0].get_title() == "b1 = 1"


def test_the_command(tmp_path, monkeypatch, capsys):
    LEUK_SUBSET.to_csv(tmp_path / "few.csv", index=False)
    options = ["--family", "gamma", "--interval", "rstar", "--test", "ag", "--json"]
    monkeypatch.setattr(
        sys, "argv", ["likewise", "fit", str(tmp_path / "few.csv"), FORMULA, *options]
    )
    with pytest.raises(SystemExit):
        main()
    content, fit = json.loads(capsys.readouterr().out), lw.fit(FORMULA, LEUK_SUBSET, family="gamma")
    assert content["tests"][0]["pvalue"] == pytest.approx(fit.test("ag", "rstar").pvalue)
    lower = pd.DataFrame(content["intervals"]).loc["lower"]
    assert list(lower) == pytest.approx(list(fit.confint(method="rstar")["lower"]))
