import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose
from scipy import integrate, stats

import likewise as lw
from likewise.numerics.differences import approximate_jacobian

LATE_ENTRY_FORMULA = "Surv(start, time, status) ~ x + (1 | g)"
KINDS = [
    (family, distribution)
    for family in ("cox", "weibull")
    for distribution in ("gamma", "lognormal")
]


@pytest.mark.parametrize("kind", ["cox_gamma", "weibull_gamma", "weibull_lognormal"])
@pytest.mark.parametrize(
    ("data", "terms"), [("kidney", "age + female + (1 | id)"), ("rats", "rx + (1 | litter)")]
)
def test_reference_cases(kind, data, terms):
    expected = reference.case("latent", f"{data}_{kind}")["expect"]
    family, frailty = kind.split("_")
    table = reference.table(f"{data}.csv")
    options = {"family": family} | ({"ties": "breslow"} if family == "cox" else {})
    fit = lw.fit(f"Surv(time, status) ~ {terms}", table, frailty=frailty, **options)
    se = pd.Series(expected["se"])
    assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-3)
    assert ((fit.params - pd.Series(expected["estimate"])).abs() < 0.01 * se).all()
    assert_allclose(fit.se[se.index], se, rtol=0.01)
    assert fit.test({se.index[-1]: 0}, "lr").pvalue == pytest.approx(
        expected["lrt_p_value"], rel=0.01
    )
    baseline = lw.fit(f"Surv(time, status) ~ {terms.rpartition('+')[0]}", table, **options)
    ratio = lw.compare({"plain": baseline, "frail": fit}).log_ratio("frail", "plain").value
    assert 2 * ratio == pytest.approx(expected["lrt_statistic"], abs=2e-3)


def make_frailty_distribution(frailty, dispersion):
    return (
        stats.gamma(1 / dispersion, scale=dispersion)
        if frailty == "gamma"
        else stats.lognorm(dispersion)
    )


def compute_expectation(function, distribution):
    u = np.linspace(-40, 6, 20_001)
    w = np.exp(u)
    return integrate.trapezoid(function(w) * distribution.pdf(w) * w, u)


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("frailty", ["gamma", "lognormal"])
def test_weibull_likelihood_against_direct_integration(clinics, frailty, truncated):
    model = lw.model(
        LATE_ENTRY_FORMULA, clinics, family="weibull", frailty=frailty, truncated=truncated
    )
    distribution, total = make_frailty_distribution(frailty, 0.7), 0.0
    for _, rows in clinics.groupby("g"):
        rate = np.exp(-3 + 0.5 * rows.x)
        before, until = (np.sum(rate * times**1.2) for times in (rows.start, rows.time))
        d, exposed = rows.status.sum(), until - before * (not truncated)
        total += np.sum(rows.status * np.log(1.2 * rate * rows.time**0.2))
        total += np.log(compute_expectation(lambda w: w**d * np.exp(-w * exposed), distribution))  # noqa: B023
        total -= truncated * np.log(
            compute_expectation(lambda w: np.exp(-w * before), distribution)  # noqa: B023
        )
    params = {"Intercept": -3, "x": 0.5, "shape": 1.2, model.parameters.names[-1]: 0.7}
    assert model.loglik(params).value == pytest.approx(total, abs=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"family": "cox", "frailty": "gamma", "ties": "efron"},
        {"family": "cox", "frailty": "lognormal"},
        {"family": "cox", "frailty": "gamma", "truncated": True},
        {"family": "weibull", "frailty": "gamma", "parameterisation": "aft"},
        {"family": "weibull", "frailty": "lognormal", "truncated": True, "dispersion": "~ f"},
    ],
    ids=str,
)
def test_derivatives(clinics, options):
    likelihood = lw.model(
        LATE_ENTRY_FORMULA, clinics, **{"truncated": False, **options}
    ).likelihood()
    x = likelihood.get_starts()[0] + 0.1
    _, gradient, curvature = likelihood.evaluate(x)
    bounds = -np.inf * np.ones(len(x)), np.inf * np.ones(len(x))
    slope = approximate_jacobian(
        lambda at: np.array([likelihood.compute_value(at)]), x, 1e-5, *bounds
    )[0]
    assert_allclose(gradient, slope, atol=1e-4)
    hessian = approximate_jacobian(lambda at: likelihood.evaluate(at).gradient, x, 1e-4, *bounds)
    assert_allclose(curvature, -hessian, atol=5e-3, rtol=1e-4)
    assert_allclose(likelihood.compute_scores(x).sum(axis=0), gradient, atol=1e-5)


@pytest.mark.parametrize(("family", "frailty"), KINDS)
def test_fit_is_invariant_to_splitting_spells(clinics, family, frailty):
    middle = (clinics.start + clinics.time) / 2
    split = pd.concat([clinics.assign(time=middle, status=0), clinics.assign(start=middle)])
    full, halves = (
        lw.fit(LATE_ENTRY_FORMULA, d, family=family, frailty=frailty, truncated=False)
        for d in (clinics, split)
    )
    assert full.loglik == pytest.approx(halves.loglik, abs=1e-7)
    assert_allclose(full.se, halves.se, rtol=1e-4)


@pytest.mark.parametrize(("family", "frailty"), KINDS)
def test_zero_frailty_variance_has_boundary_status(clinics, family, frailty):
    clinics["g"] = clinics.time.rank(method="first") % 20
    formula = "Surv(time, status) ~ x"
    fit = lw.fit(formula + " + (1 | g)", clinics, family=family, frailty=frailty)
    baseline = lw.fit(formula, clinics, family=family)
    assert (fit.status, fit.params.iloc[-1]) == ("boundary", 0)
    assert fit.loglik == pytest.approx(baseline.loglik, abs=1e-7)
    assert fit.se["x"] == pytest.approx(baseline.se["x"], rel=1e-4)


@pytest.mark.parametrize("frailty", ["gamma", "lognormal"])
def test_predictions_average_over_the_frailty_posterior(clinics, frailty):
    fit = lw.fit(LATE_ENTRY_FORMULA, clinics, family="weibull", frailty=frailty, truncated=False)
    a, b, shape, dispersion = fit.params
    distribution, rows = make_frailty_distribution(frailty, dispersion), clinics[clinics.g == 7]
    exposed = np.sum(np.exp(a + b * rows.x) * (rows.time**shape - rows.start**shape))

    def known(function):
        def weight(w):
            return w ** rows.status.sum() * np.exp(-w * exposed)

        return compute_expectation(
            lambda w: function(w) * weight(w), distribution
        ) / compute_expectation(weight, distribution)

    def survival(w):
        return np.exp(-w * np.exp(a + b) * 6**shape)

    new = pd.DataFrame({"x": 1.0, "g": [7, 999]})
    assert_allclose(
        fit.predict(new, above=6),
        [known(survival), compute_expectation(survival, distribution)],
        1e-6,
    )
    assert fit.predict(new, above=6, effects="zero")[0] == pytest.approx(survival(1))
    mean = known(lambda w: stats.weibull_min.mean(shape, scale=(w * np.exp(a + b)) ** (-1 / shape)))
    assert fit.predict(new)[0] == pytest.approx(mean, rel=1e-5)
    assert fit.latent().set_index("level").loc["7", "estimate"] == pytest.approx(
        known(np.log), abs=1e-5
    )


@pytest.mark.parametrize(("family", "frailty"), KINDS)
def test_frailty_fit_supports_all_fit_methods(clinics, family, frailty, tmp_path):
    clinics["time"] += np.random.default_rng(0).random(160)
    fit = lw.fit(LATE_ENTRY_FORMULA, clinics, family=family, frailty=frailty, truncated=False)
    interval = fit.confint("x", method="profile").iloc[0]
    assert 2 * (fit.loglik - fit.holding({"x": interval["upper"]}).loglik) == pytest.approx(
        3.8415, abs=0.01
    )
    assert stats.kstest(fit.residuals(), "norm").pvalue > 0.01
    assert fit.robust().se["x"] == pytest.approx(fit.se["x"], rel=0.35)
    assert fit.bootstrap("x", 60).se["x"] == pytest.approx(fit.se["x"], rel=0.35)
    assert list(fit.anova().index) == ["x", "(1 | g)"]
    for kind in fit.plots:
        assert fit.plot(kind).axes
    fit.save(tmp_path / "fit")
    options = {"above": [2, 8], "interval": "confidence"}
    assert_allclose(lw.load(tmp_path / "fit").predict(**options), fit.predict(**options), 1e-5)


def test_efron_ties_with_a_frailty_match_r():
    # coxph(Surv(time, status) ~ age + female + frailty(id, eps = 1e-9), kidney, ties = "efron")
    formula = "Surv(time, status) ~ age + female + (1 | id)"
    fit = lw.fit(formula, lw.dataset("kidney"), family="cox", frailty="gamma")
    assert fit.loglik == pytest.approx(-181.638627, abs=1e-4)
    assert fit.params["frailty_variance"] == pytest.approx(0.40776, abs=1e-3)
