"""Edge cases, boundaries, and the agreement of different ways to write one model."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import likewise as lw
from likewise.likelihoods.latent_gaussian import marginal
from likewise.likelihoods.latent_gaussian.hybrid_laplace import HybridLaplace
from likewise.numerics.linalg import elimination, iterative

SLEEP = "Reaction ~ Days + (Days | Subject)"


@pytest.fixture(scope="module")
def sleep():
    return lw.dataset("sleepstudy")


def simulate_panel(seed, groups=25, size=6, intercept=1.0, slope=0.0):
    rng = np.random.default_rng(seed)
    g, x = np.repeat(np.arange(groups), size), rng.normal(size=groups * size)
    eta = 0.5 * x + (intercept + slope * x) * rng.normal(size=groups)[g]
    table = {"g": g, "x": x, "t": np.tile(np.arange(size), groups), "eta": eta}
    return pd.DataFrame(table | {"y": eta + rng.normal(size=len(g))})


def assert_same_fit(fit, other):
    assert fit.loglik == pytest.approx(other.loglik, abs=1e-6)
    np.testing.assert_allclose(fit.params, other.params, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(fit.se, other.se, rtol=1e-3)


def test_reml_matches_lme4(sleep):
    # lmer(Reaction ~ Days + (Days | Subject), sleepstudy)
    fit = lw.fit(SLEEP, sleep, reml=True)
    assert -2 * fit.loglik == pytest.approx(1743.6283, abs=1e-3)
    np.testing.assert_allclose(fit.se[:2], [6.8246, 1.5458], rtol=1e-4)
    np.testing.assert_allclose(fit.params[2:], [24.7405, 5.9221, 0.06555, 25.5918], rtol=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_thirty_small_binary_groups_converge(seed):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(30), rng.integers(1, 5, 30))
    x = rng.normal(size=len(g))
    y = rng.random(len(g)) < special.expit(x + 1.5 * rng.normal(size=30)[g])
    fit = lw.fit("y ~ x + (1 | g)", {"y": y, "x": x, "g": g}, family="binomial")
    assert (fit.method, fit.status in ("ok", "boundary")) == ("quadrature", True)
    assert np.isfinite(fit.se[:2]).all()
    assert fit.loglik_se < 1e-3


@pytest.mark.parametrize("change", [lambda d: d * 1e6, lambda d: d + 2000], ids=["units", "year"])
def test_fit_is_invariant_to_random_slope_units(sleep, change):
    fit, baseline = lw.fit(SLEEP, sleep.assign(Days=change(sleep.Days))), lw.fit(SLEEP, sleep)
    assert (fit.status, fit.notes) == ("ok", [])
    assert fit.loglik == pytest.approx(baseline.loglik, abs=1e-6)
    for null in ("Days", "sd(Days|Subject)"):
        assert fit.test(null).pvalue == pytest.approx(baseline.test(null).pvalue, rel=1e-3)
    assert fit.model.loglik(fit.params).value == pytest.approx(fit.loglik, abs=1e-6)


@pytest.mark.parametrize("intercept", [0.0, 1.0])
@pytest.mark.parametrize("seed", range(6))
def test_a_slope_on_noise_reaches_the_best_optimum(seed, intercept):
    table = simulate_panel(seed, intercept=intercept)
    fit = lw.fit("y ~ x + (x | g)", table)
    cor = fit.params["cor(Intercept,x|g)"]
    assert fit.status == ("ok" if abs(cor) < 1 - 1e-9 else "boundary")
    assert np.isfinite(fit.se[["Intercept", "x", "sigma"]]).all()
    for other in (-0.9, 0.9):
        start = {"sd(Intercept|g)": 1, "sd(x|g)": 1, "cor(Intercept,x|g)": other}
        assert lw.fit("y ~ x + (x | g)", table, start=start).loglik < fit.loglik + 1e-6


def test_optimizer_moves_from_a_zero_start():
    table = simulate_panel(0)
    fit = lw.fit("y ~ x + (1 | g)", table, start={"sd(Intercept|g)": 0})
    assert_same_fit(fit, lw.fit("y ~ x + (1 | g)", table))


def test_gamma_data_with_no_group_effect():
    table = simulate_panel(1, groups=40, size=25)
    table["y"] = np.random.default_rng(3).gamma(2, np.exp(0.3 * table.x))
    fit = lw.fit("y ~ x + (1 | g)", table, family="gamma")
    assert fit.params["sd(Intercept|g)"] < 0.08
    assert fit.confint("sd(Intercept|g)")["lower"].item() == 0


def test_all_successes_in_one_level():
    table = simulate_panel(2).assign(
        y=lambda d: (d.y > 0) | (d.t == 0), first=lambda d: 1.0 * (d.t == 0)
    )
    fit = lw.fit("y ~ x + first + (1 | g)", table, family="binomial")
    assert (fit.status, fit.params["first"]) == ("separation", np.inf)
    assert np.isfinite(fit.confint("first")["lower"].item())


def test_row_level_effect_is_confounded_with_noise():
    assert (
        lw.fit("y ~ x + (1 | row)", simulate_panel(0).assign(row=range(150))).status
        == "not-identified"
    )


def test_missing_rows_and_a_shuffled_index():
    table = simulate_panel(3)
    incomplete = table.assign(x=table.x.where(table.g != 4), g=table.g.where(table.index != 0))
    incomplete = incomplete.set_axis([7] * len(table))
    fit = lw.fit("y ~ x + (1 | g)", incomplete)
    assert_same_fit(fit, lw.fit("y ~ x + (1 | g)", table[table.g != 4].iloc[1:]))
    assert "7 of 150" in " ".join(fit.notes)


def test_reused_inner_codes():
    table = simulate_panel(4).assign(inner=lambda d: d.t // 2, label=lambda d: d.g * 10 + d.t // 2)
    table["y"] += np.random.default_rng(0).normal(size=250)[table.label]
    text = table.assign(label="k" + table.label.astype(str))
    fit = lw.fit("y ~ x + (1 | g/inner)", table)
    assert_same_fit(fit, lw.fit("y ~ x + (1 | g) + (1 | label)", text))
    assert len(fit.latent()) == 25 + 75


@pytest.mark.parametrize("options", [{"family": "poisson"}, {"reml": True}], ids=str)
def test_frequency_weights_repeat_rows(options):
    table = simulate_panel(5).assign(y=lambda d: np.floor(np.exp(d.y / 2)), w=lambda d: d.t % 3)
    fit = lw.fit("y ~ x + (1 | g)", table, frequency_weights="w", **options)
    assert_same_fit(
        fit,
        lw.fit("y ~ x + (1 | g)", table.loc[table.index.repeat(table.w)], **options),
    )
    assert fit.simulate(2).shape == (table.w.sum(), 2)


def simulate_series(seed, noise, rho=0.6):
    rng, times = np.random.default_rng(seed), np.array([1, 2, 3, 4, 5, 6, 10])
    covariance = rho ** np.abs(np.subtract.outer(times, times)) + noise**2 * np.eye(7)
    y = rng.multivariate_normal(np.zeros(7), covariance, 60).ravel()
    return pd.DataFrame({"y": y, "t": np.tile(times, 60), "g": np.repeat(np.arange(60), 7)})


@pytest.mark.parametrize("step", [{"days": 1}, {"weeks": 1}, {"months": 1}, {"hours": 1}], ids=str)
def test_dates_work_as_times(step):
    table = simulate_series(0, 0.5, -0.6)
    dates = [pd.Timestamp("2020-01-15") + k * pd.DateOffset(**step) for k in table.t]
    fit = lw.fit("y ~ ar1(t | g)", table.assign(t=dates))
    assert_same_fit(fit, lw.fit("y ~ ar1(t | g)", table))
    assert fit.params["rho(ar1(t)|g)"] == pytest.approx(-0.6, abs=0.2)


@pytest.mark.parametrize("seed", range(4))
def test_a_series_with_no_noise(seed):
    table = simulate_series(seed, 0.0)
    fit = lw.fit("y ~ ar1(t | g)", table)
    pure = lw.fit("y ~ ar1(t | g)", table, fixed={"sigma": 0})
    assert fit.status == ("boundary" if fit.params["sigma"] == 0 else "ok")
    assert -1e-5 < fit.loglik - pure.loglik < 3
    assert pure.params["rho(ar1(t)|g)"] == pytest.approx(0.6, abs=0.15)


@pytest.mark.parametrize(
    ("large", "small", "held"),
    [
        ("(x | g)", "(1 | g)", {"sd(x|g)": 0}),
        ("(x | g)", "(x || g)", {}),
        ("(x || g)", "(x | g)", None),
        ("(1 | g) + (1 | t)", "(1 | t)", {"sd(Intercept|g)": 0}),
        ("(1 | g)", "1", {"sd(Intercept|g)": 0}),
        ("(1 | g)", "(1 | t)", None),
        ("(1 | g) + ar1(t | g)", "(1 | g)", {"sd(ar1(t)|g)": 0}),
        ("ar1(t | g)", "(1 | g)", {"rho(ar1(t)|g)": 1}),
        ("(1 | g)", "ar1(t | g)", None),
    ],
)
def test_nesting(large, small, held):
    outer, inner = (lw.model(f"y ~ x + {terms}", simulate_panel(0)) for terms in (large, small))
    assert outer.find_nesting_constraints(inner) == held


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_iterative_solver_agrees_within_its_error(family, monkeypatch):
    rng, n = np.random.default_rng(0), 6000
    a, b = rng.integers(600, size=n), rng.integers(200, size=n)
    y = rng.normal(size=600)[a] + 0.7 * rng.normal(size=200)[b] + rng.logistic(size=n)
    table = {"y": y if family == "gaussian" else y > 0, "a": a, "b": b}
    exact = lw.fit("y ~ (1 | a) + (1 | b)", table, family=family, method="laplace")
    for limit in ("_MAX_DENSE_SIZE", "_MAX_PAIRS"):
        monkeypatch.setattr(elimination, limit, 10)
    fit = lw.fit("y ~ (1 | a) + (1 | b)", table, family=family, method="laplace")
    noise = fit.likelihood.estimate_numerical_error(fit.x)
    assert fit.status == "ok"
    assert abs(fit.loglik - exact.loglik) < 4 * noise <= 4 * fit.loglik_se
    assert ((fit.params - exact.params).abs() < 0.1 * exact.se).all()
    np.testing.assert_allclose(fit.se, exact.se, rtol=0.03)


@pytest.mark.parametrize("steps", [1000, 2], ids=["solves", "fails"])
def test_hybrid_laplace_reaches_the_exact_maximum(steps, monkeypatch):
    rng, n = np.random.default_rng(0), 3000
    a, b = rng.integers(500, size=n), rng.integers(400, size=n)
    y = rng.normal(size=500)[a] + rng.normal(size=400)[b] + rng.logistic(size=n) > 0
    model = lw.model("y ~ (1 | a) + (1 | b)", {"y": y, "a": a, "b": b}, family="binomial")
    baseline = model.fit("laplace")
    monkeypatch.setattr(marginal, "_EXPENSIVE_WORK_THRESHOLD", 0)
    monkeypatch.setattr(iterative, "_MAX_ITERATIONS", steps)
    fit = model.fit("laplace")
    assert isinstance(fit.likelihood, HybridLaplace)
    assert (fit.likelihood.surrogate is None) == (steps == 2)
    assert_same_fit(fit, baseline)


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ("(1 | one)", {}, "one level"),
        ("(x + twice | g)", {}, "'twice' repeats"),
        ("(1 | g) + (x | g)", {}, "0 \\+ x"),
        ("(C(g) | t)", {}, "25 correlated"),
        ("ar1(one | g)", {}, "two different times"),
        ("(1 | g)", {"rmel": True}, "Did you mean 'reml'"),
        ("(1 | g)", {"reml": True, "family": "student_t"}, "gaussian"),
        ("(1 | g) + (1 | t)", {"method": "quadrature"}, "31 dimensions"),
    ],
)
def test_errors_name_the_cause(terms, options, message):
    with pytest.raises(lw.LikewiseError, match=message):
        lw.fit(
            f"y ~ x + {terms}", simulate_panel(0).assign(one=1, twice=lambda d: 2 * d.x), **options
        )


@pytest.mark.parametrize("seed", [3, 6, 8, 14])
def test_laplace_converges_from_where_the_curvature_is_indefinite(seed):
    table = simulate_panel(seed, groups=12).assign(half=lambda d: d.t // 3)
    table["y"] = np.random.default_rng(seed).poisson(20 * np.exp(table.eta / 4))
    fit = lw.fit("y ~ x + (1 | g/half)", table, family="poisson", method="laplace")
    assert fit.status in ("ok", "boundary")


def test_groups_that_never_vary_are_named_as_the_cause():
    table = simulate_panel(0).assign(y=lambda d: d.g % 2)
    fit = lw.fit("y ~ x + (1 | g)", table, family="binomial")
    assert fit.status != "ok"
    assert "toward infinity" in " ".join(fit.notes)


@pytest.mark.parametrize("delay", [0, 0.2])
def test_fit_is_invariant_to_splitting_spells(delay):
    table = lw.dataset("kidney").assign(start=lambda d: d.time * delay)
    halves = table.assign(time=table.time / 2, status=0), table.assign(start=table.time / 2)
    formula = "Surv(start, time, status) ~ female + (1 | id)"
    fits = [
        lw.fit(formula, rows, family="weibull", truncated=False)
        for rows in (table, pd.concat(halves))
    ]
    assert_same_fit(*fits)


@pytest.mark.parametrize("y", ["g", "2 * x", "0 * x + 1"])
def test_noiseless_response_is_rejected(y):
    with pytest.raises(lw.LikewiseError, match="fitted exactly"):
        lw.fit("y ~ x + (1 | g)", simulate_panel(0).assign(y=lambda d: d.eval(y)))


def test_large_counts_determine_the_effects():
    table = simulate_panel(0).assign(
        y=lambda d: np.random.default_rng(0).poisson(np.exp(18 + d.eta))
    )
    fit = lw.fit("y ~ x + (1 | g)", table, family="poisson")
    effects = (table.eta - 0.5 * table.x)[::6]
    assert fit.params["sd(Intercept|g)"] == pytest.approx(effects.std(ddof=0), rel=1e-3)
    assert fit.se["Intercept"] == pytest.approx(effects.std(ddof=0) / 5, rel=0.01)


@pytest.mark.parametrize(("risk", "method"), [(0.05, "quadrature"), (0.4, "laplace")])
def test_a_log_link_is_integrated_while_probabilities_stay_under_one(risk, method):
    table = simulate_panel(1, groups=60, size=30, intercept=0.5)
    probability = risk * np.exp(table.eta - 0.5 * table.x)
    table["y"] = np.random.default_rng(0).random(len(table)) < probability
    fit = lw.fit("y ~ (1 | g)", table, family="binomial", link="log")
    assert fit.method == method
    assert ("Use the logit link" in " ".join(fit.notes)) == (method == "laplace")


def test_a_binary_series_with_no_noise_stops_at_a_boundary():
    rng = np.random.default_rng(1)
    x = rng.normal(size=40)
    data = {"x": x, "t": np.arange(40), "y": x + rng.normal(size=40) + rng.logistic(size=40) > 0}
    fit = lw.fit("y ~ x + ar1(t)", data, family="binomial")
    assert (fit.status, fit.method) == ("boundary", "ep")
    assert "cut at a threshold" in " ".join(fit.notes)
    assert fit.se.isna().all()


def test_propagation_on_binary_series_reports_its_error():
    children = lw.dataset("ohio_wheeze").query("id % 6 == 0")
    model = lw.model("resp ~ ar1(age | id)", children, family="binomial")
    fit = model.fit("ep")
    exact = model.loglik(fit.params, "monte-carlo").value
    assert fit.loglik_se == pytest.approx(abs(fit.loglik - exact), rel=0.2)
