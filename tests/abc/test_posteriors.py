import tracemalloc

import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import likewise as lw

Y = np.random.default_rng(5).normal(1.2, 1, 25)
PRIOR = {"mu": stats.norm(0, 2)}
EXACT = stats.norm(Y.sum() / 25.25, 25.25**-0.5)


def simulate_normal(params, rng):
    return rng.normal(params["mu"], 1, 25)


def simulate_normal_batch(params, rng):
    return params["mu"][:, None] + rng.standard_normal((len(params["mu"]), 25))


def compute_means(y):
    return y.mean(axis=-1)


def assert_moments(posterior, name, mean, sd):
    assert posterior.mean[name] == pytest.approx(mean, abs=0.15 * sd)
    assert posterior.sd[name] == pytest.approx(sd, rel=0.1)


def test_the_default_on_the_reference_normal_sample():
    expected = reference.case("abc", "abc-normal-mean")["expect"]["posterior"]
    y = reference.table("abc_normal.csv").iloc[:, 0].to_numpy()
    posterior = lw.abc(simulate_normal, y, prior=PRIOR, summaries=np.mean)
    assert_moments(posterior, "mu", expected["mean"], expected["sd"])
    quantiles = posterior.quantile([0.025, 0.5, 0.975])["mu"]
    assert_allclose(quantiles, expected["quantiles"], atol=0.35 * expected["sd"])
    assert (posterior.status, posterior.simulations) == ("ok", 100_000)
    assert posterior.ess > 1000


@pytest.mark.parametrize("method", ["rejection", "smc"])
def test_epsilon_matches_the_reference_abc_target(method):
    y = reference.table("abc_normal.csv").iloc[:, 0].to_numpy()
    for target in reference.case("abc", "abc-normal-mean")["expect"]["abc_target"]:
        options = {"epsilon": target["epsilon"], "method": method, "vectorised": True}
        posterior = lw.abc(simulate_normal_batch, y, PRIOR, summaries=compute_means, **options)
        assert_moments(posterior, "mu", target["mean"], target["sd"])
        if method == "rejection":
            assert posterior.acceptance == pytest.approx(target["acceptance_probability"], rel=0.12)


def simulate_ma2(params, rng):
    u = rng.standard_normal((len(params["theta1"]), 102))
    return u[:, 2:] + params["theta1"][:, None] * u[:, 1:-1] + params["theta2"][:, None] * u[:, :-2]


def compute_autocovariances(y):
    return [(y[..., k:] * y[..., :-k]).sum(axis=-1) / 100 for k in (1, 2)]


TRIANGLE = {
    "prior": {"theta1": stats.uniform(-2, 4), "theta2": stats.uniform(-1, 2)},
    "where": lambda p: p["theta1"] + p["theta2"] > -1 and p["theta1"] - p["theta2"] < 1,
    "vectorised": True,
}


def test_the_reference_moving_average():
    expected = reference.case("abc", "abc-ma2")["expect"]
    y = reference.table("abc_ma2.csv").iloc[:, -1].to_numpy()
    for target in expected["abc_target"]:
        posterior = lw.abc(
            simulate_ma2,
            y,
            summaries=compute_autocovariances,
            epsilon=target["epsilon"],
            **TRIANGLE,
        )
        for name in ("theta1", "theta2"):
            assert_moments(posterior, name, target["mean"][name], target["sd"][name])
    learnt, exact = lw.abc(simulate_ma2, y, **TRIANGLE), expected["exact_posterior"]
    assert_allclose(learnt.mean, list(exact["mean"].values()), atol=0.06)
    assert_allclose(learnt.sd, list(exact["sd"].values()), rtol=0.25)


def test_learnt_summaries_find_a_mean_and_a_variance():
    def simulator(p, rng):
        return p["mu"][:, None] + p["v"][:, None] ** 0.5 * rng.standard_normal((len(p["v"]), 25))

    prior = {"mu": stats.uniform(-50, 100), "v": stats.loguniform(1e-2, 1e3)}
    posterior = lw.abc(simulator, Y, prior, vectorised=True)
    assert_moments(posterior, "mu", Y.mean(), stats.t(24, scale=Y.std(ddof=1) / 5).std())
    exact = stats.invgamma(12, scale=25 * Y.var() / 2)
    assert_allclose(posterior.quantile([0.1, 0.5, 0.9])["v"], exact.ppf([0.1, 0.5, 0.9]), rtol=0.08)


def test_adjustment_reduces_variance_and_respects_bounds():
    def binomial(params, rng):
        return rng.binomial(40, params["p"])

    options = {"method": "rejection", "budget": 10_000, "draws": 2000, "summaries": lambda k: k}
    posterior = lw.abc(binomial, 2, {"p": stats.uniform()}, **options)
    assert posterior.draws["p"].between(0, 1, "neither").all()
    exact = stats.beta(3, 39)
    assert posterior.mean["p"] == pytest.approx(exact.mean(), abs=0.3 * exact.std())
    assert posterior.unadjusted["p"].std() > 1.5 * exact.std() > posterior.sd["p"]


def test_both_modes_are_kept():
    def squared(params, rng):
        return rng.normal(params["a"] ** 2, 0.1)

    prior = stats.norm(0.3, 2)
    posterior = lw.abc(squared, 4.0, {"a": prior}, vectorised=True)
    positive = posterior.weights @ (posterior.draws["a"] > 0)
    assert positive == pytest.approx(prior.pdf(2) / prior.pdf([2, -2]).sum(), abs=0.04)
    assert np.abs(posterior.draws["a"]).std() == pytest.approx(0.025, rel=0.3)


def test_discrete_and_joint_priors():
    prior = {
        "n": stats.poisson(12),
        ("a", "b"): stats.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]]),
    }

    def simulator(p, rng):
        return np.column_stack([rng.binomial(p["n"], 0.5), rng.normal(p["a"], 1)])

    posterior = lw.abc(simulator, np.array([9, 2.0]), prior, summaries=lambda y: y, vectorised=True)
    assert posterior.draws["n"].dtype.kind == "i"
    assert_moments(posterior, "n", 15, 6**0.5)
    assert_moments(posterior, "b", 0.8, (1 - 0.32) ** 0.5)


def test_a_prior_on_a_simplex():
    def simulator(p, rng):
        return rng.multinomial(12, np.column_stack([p["a"], p["b"], p["c"]]))

    prior = {("a", "b", "c"): stats.dirichlet([1, 1, 1])}
    posterior = lw.abc(simulator, np.array([7, 3, 2]), prior, epsilon=0, vectorised=True)
    assert_moments(posterior, "a", 8 / 15, stats.beta(8, 7).std())


def test_jax_simulators_numpyro_priors_and_numpyro_models():
    import jax
    import numpyro
    import numpyro.distributions as dist

    def with_key(params, key):
        return params["mu"] + jax.random.normal(key, (25,))

    def hierarchical(y):
        mu = numpyro.sample("mu", dist.Normal(0, 2))
        with numpyro.plate("rows", 25):
            effect = numpyro.sample("own", dist.Normal(mu, 0.6))
            numpyro.sample("y", dist.Normal(effect, 0.8), obs=y)

    def fixed_effect_model(y):
        numpyro.sample("y", dist.Normal(numpyro.param("mu", 0.0), 1), obs=y)

    options = {"summaries": compute_means, "budget": 40_000}
    for posterior in (
        lw.abc(with_key, Y, {"mu": dist.Normal(0, 2)}, **options),
        lw.abc(hierarchical, {"y": Y}, **options),
        lw.abc(fixed_effect_model, pd.DataFrame({"y": Y}), PRIOR, **options),
    ):
        assert list(posterior.draws) == ["mu"]
        assert_moments(posterior, "mu", EXACT.mean(), EXACT.std())


def test_a_formula_with_priors():
    data = pd.DataFrame({"x": np.linspace(-1, 1, 25), "y": Y})
    prior = {"Intercept": stats.norm(0, 2), "x": stats.norm(0, 2)}
    posterior = lw.abc("y ~ x", data, prior, fixed={"sigma": 1}, budget=25_000)
    precision = data.x @ data.x + 0.25
    assert_moments(posterior, "Intercept", EXACT.mean(), EXACT.std())
    assert_moments(posterior, "x", data.x @ Y / precision, precision**-0.5)


def test_a_precomputed_table():
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"mu": np.sort(rng.normal(0, 2, 40_000))})
    table["mean"] = rng.normal(table.mu, 0.2)
    posterior = lw.abc(table, {"mean": Y.mean()})
    assert_moments(posterior, "mu", EXACT.mean(), EXACT.std())
    with pytest.raises(lw.NotApplicableError):
        posterior.coverage()


def test_diagnostics_pass_a_small_tolerance_and_detect_a_large_one():
    options = {"summaries": compute_means, "vectorised": True}
    posterior = lw.abc(simulate_normal_batch, Y, PRIOR, **options)
    covered = posterior.coverage().loc["mu"]
    assert covered["coverage"] == pytest.approx(0.95, abs=3 * covered["se"])
    assert covered["coverage_50"] == pytest.approx(0.5, abs=0.1)
    assert_allclose(posterior.sensitivity()["sd"], EXACT.std(), rtol=0.2)
    assert posterior.predictive(np.std)["pvalue"].iloc[0] > 0.05
    assert np.mean(posterior.to_arviz()["posterior"]["mu"]) == pytest.approx(EXACT.mean(), abs=0.03)
    assert posterior.plot().axes
    assert posterior.plot("sensitivity").axes
    loose = lw.abc(simulate_normal_batch, Y, PRIOR, epsilon=2, method="rejection", **options)
    assert loose.coverage().loc["mu", "coverage_50"] > 0.9
    assert loose.sensitivity()["sd"].iloc[-1] < loose.sd["mu"] / 3


def test_misspecified_model_is_flagged():
    def compute_moments(y):
        return {"mean": y.mean(axis=-1), "sd": y.std(axis=-1)}

    posterior = lw.abc(
        simulate_normal_batch,
        3 * Y,
        PRIOR,
        summaries=compute_moments,
        vectorised=True,
        budget=20_000,
    )
    assert (posterior.status, posterior.adjusted) == ("misfit", False)
    assert posterior.predictive().loc["sd", "pvalue"] < 0.01


def test_workers_do_not_change_the_result():
    def normal(params, rng):
        return rng.normal(params["mu"], 1, 25)

    for options in ({"budget": 4000}, {"epsilon": 0.2, "draws": 300}):
        serial, parallel = (
            lw.abc(normal, Y, PRIOR, summaries=np.mean, n_jobs=k, **options) for k in (1, 2)
        )
        assert_array_equal(serial.draws, parallel.draws)
        assert serial.simulations == parallel.simulations


@pytest.mark.parametrize("stop", [100, 900, 5000])
def test_an_interrupted_run_resumes(tmp_path, stop):
    calls = []

    def simulator(params, rng):
        calls.append(None)
        if len(calls) == stop:
            raise KeyboardInterrupt
        return simulate_normal(params, rng)

    options = {"summaries": np.mean, "budget": 8000, "checkpoint": tmp_path / "run"}
    with pytest.raises(KeyboardInterrupt):
        lw.abc(simulator, Y, PRIOR, **options)
    resumed = lw.abc(simulator, Y, PRIOR, **options)
    assert len(calls) <= 8000 + 250 + 4
    assert_array_equal(
        resumed.draws, lw.abc(simulate_normal, Y, PRIOR, summaries=np.mean, budget=8000).draws
    )
    with pytest.raises(lw.DataError, match="another run"):
        lw.abc(lambda params, rng: 2 * simulate_normal(params, rng), Y, PRIOR, **options)


def test_memory_does_not_grow_with_rejections():
    peaks = []
    for budget in (100_000, 100_000, 600_000):
        tracemalloc.start()
        lw.abc(
            simulate_normal_batch,
            Y,
            PRIOR,
            summaries=compute_means,
            vectorised=True,
            method="rejection",
            budget=budget,
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_failures_are_counted_within_the_budget():
    calls = []

    def failing_simulator(params, rng):
        calls.append(params["mu"])
        if params["mu"] < -1:
            raise OverflowError("too low")
        return simulate_normal(params, rng) * (np.nan if params["mu"] > 3 else 1)

    posterior = lw.abc(failing_simulator, Y, PRIOR, summaries=np.mean, budget=30_000)
    assert posterior.simulations == len(calls) == 30_000
    assert posterior.failed == sum(not -1 <= mu <= 3 for mu in calls)
    assert "OverflowError: too low" in " ".join(posterior.notes)
    assert_moments(posterior, "mu", EXACT.mean(), EXACT.std())


def test_a_constant_summary_is_named_and_harmless():
    posterior = lw.abc(
        simulate_normal, Y, PRIOR, summaries=lambda y: {"m": y.mean(), "n": len(y)}, budget=30_000
    )
    assert_moments(posterior, "mu", EXACT.mean(), EXACT.std())
    assert any("Constant" in note and ": n" in note for note in posterior.notes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observed": np.append(Y[1:], np.nan)}, "no NaN"),
        ({"summaries": lambda y: y[y > 0]}, "same length"),
        ({"summaries": len}, "Every summary is constant"),
        ({"epsilon": 1e-12, "budget": 3000}, "accepted 0"),
        ({"simulator": lambda params, rng: params["nu"]}, "KeyError: 'nu'"),
        ({"prior": {"mu": 3}}, "must be a distribution"),
        ({"prior": None}, "no parameter"),
        ({"where": lambda p: p["mu"] > 99, "budget": 100}, "where="),
        ({"budgt": 10}, "Did you mean 'budget'"),
        ({"epsilon": -1}, "0 or more"),
    ],
)
def test_invalid_arguments_raise(changes, message):
    arguments = {"simulator": simulate_normal, "observed": Y, "prior": PRIOR, "summaries": np.mean}
    with pytest.raises(lw.LikewiseError, match=message):
        lw.abc(**arguments | changes)
