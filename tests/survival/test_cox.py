import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import likewise as lw

FORMULA = "Surv(time, status) ~ x + f"


def fit_cox(formula, data, **options):
    return lw.fit(formula, data, family="cox", **options)


@pytest.mark.parametrize("ties", ["breslow", "efron"])
@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("stratified", [False, True])
def test_against_statsmodels(clinics, ties, late, stratified):
    formula = f"Surv({'start, ' * late}time, status) ~ x + f{' + strata(site)' * stratified}"
    fit = fit_cox(formula, clinics, ties=ties)
    matrix = np.column_stack([clinics.x, clinics.f == "b", clinics.f == "c"])
    # statsmodels counts a row as at risk at its entry time itself.
    entry, strata = clinics.start + 0.5 if late else None, clinics.site if stratified else None
    module = pytest.importorskip("statsmodels.duration.hazard_regression")
    peer = module.PHReg(clinics.time, matrix, clinics.status, entry, strata, ties=ties).fit()
    assert list(fit.params.index) == ["x", "f[T.b]", "f[T.c]"]
    assert_allclose(fit.params, peer.params, atol=1e-6)
    assert_allclose(fit.se, peer.bse, rtol=1e-5)
    assert fit.loglik == pytest.approx(peer.llf, abs=1e-8)


@pytest.mark.parametrize("ties", ["breslow", "efron"])
def test_frequency_weights_repeat_rows(clinics, ties):
    clinics["n"] = 1 + np.arange(160) % 3
    weighted = fit_cox(FORMULA, clinics, ties=ties, frequency_weights="n")
    repeated = fit_cox(FORMULA, clinics.loc[clinics.index.repeat(clinics.n)], ties=ties)
    assert weighted.loglik == pytest.approx(repeated.loglik)
    assert_allclose(weighted.robust().se, repeated.robust().se, rtol=1e-6)


@pytest.mark.parametrize("ties", ["breslow", "efron"])
def test_scores_match_weight_derivatives(clinics, ties):
    model = lw.model("Surv(start, time, status) ~ x + f", clinics, family="cox", ties=ties)
    x = np.array([0.3, 0.1, -0.2])
    scores = model.likelihood().compute_scores(x)
    assert_allclose(scores.sum(axis=0), model.likelihood().evaluate(x).gradient, atol=1e-10)
    for row in np.flatnonzero((clinics.status == 0) | (ties == "breslow"))[:8]:
        perturbation = 1e-5 * (np.arange(160) == row)
        up, down = (
            model.weighted(1 + h).likelihood().evaluate(x).gradient
            for h in (perturbation, -perturbation)
        )
        assert_allclose(scores[row], (up - down) / 2e-5, atol=1e-6)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 10**6))
def test_fit_is_invariant_to_monotone_time_transforms(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=30), "time": rng.integers(1, 15, 30)})
    data["status"] = rng.random(30) < 0.8
    other = data.assign(time=np.exp(data.time), x=1e6 * data.x + 1e7).sample(frac=1, random_state=1)
    fits = [fit_cox("Surv(time, status) ~ x", table) for table in (data, other)]
    assert fits[0].loglik == pytest.approx(fits[1].loglik)
    assert fits[0].params["x"] == pytest.approx(1e6 * fits[1].params["x"], abs=1e-6)


def test_without_covariates_survival_is_nelson_aalen(clinics):
    fit = fit_cox("Surv(time, status) ~ 1", clinics, ties="breslow")
    times, deaths = np.unique(
        clinics.time[(clinics.status == 1) & (clinics.time <= 9)], return_counts=True
    )
    at_risk = np.array([(clinics.time >= t).sum() for t in times])
    actual = fit.predict(clinics.head(1), above=9, interval="confidence").iloc[0]
    survival = np.exp(-np.sum(deaths / at_risk))
    assert actual["estimate"] == pytest.approx(survival)
    assert actual["se"] == pytest.approx(survival * np.sqrt(np.sum(deaths / at_risk**2)))
    assert "cox" in str(fit)


def test_survival_of_a_new_patient_matches_r():
    # survfit(coxph(Surv(time, status) ~ age + female, kidney, ties = "breslow"), new), at 100
    fit = fit_cox("Surv(time, status) ~ age + female", lw.dataset("kidney"), ties="breslow")
    new = pd.DataFrame({"age": [40, 60], "female": [1, 0]})
    actual = fit.predict(new, above=100, interval="confidence")
    assert_allclose(actual["estimate"], [0.53526452, 0.22677215], rtol=1e-5)
    assert_allclose(actual["se"], [0.06664813, 0.1015377], rtol=1e-4)
    assert_allclose(fit.predict(new), np.exp(new @ fit.params))
    assert fit.predict(new, above=[1, 10_000]).iloc[0].tolist() == pytest.approx(
        [1, np.nan], nan_ok=True
    )


def test_a_level_with_no_events_is_separation(clinics):
    clinics.loc[clinics.f == "c", "status"] = 0
    fit = fit_cox(FORMULA, clinics)
    assert (fit.status, fit.params["f[T.c]"]) == ("separation", -np.inf)
    assert fit.loglik == pytest.approx(fit_cox(FORMULA, clinics[clinics.f != "c"]).loglik, abs=1e-5)
    interval = fit.confint("f[T.c]").iloc[0]
    assert interval["lower"] == -np.inf
    assert -5 < interval["upper"] < 0


def test_a_covariate_constant_within_strata_is_aliased(clinics):
    fit = fit_cox("Surv(time, status) ~ site + x + I(x + site**2) + strata(site)", clinics)
    expected = fit_cox("Surv(time, status) ~ x + strata(site)", clinics)
    assert (fit.df, fit.model.aliased) == (1, ["site", "I(x + site ** 2)"])
    assert fit.params["x"] == pytest.approx(expected.params["x"])
    assert_allclose(fit.predict(above=5), expected.predict(above=5))


def test_refits_of_simulated_data_recover_the_estimates(clinics):
    clinics["time"] += np.random.default_rng(0).random(160)
    fit = fit_cox("Surv(start, time, status) ~ x + strata(site)", clinics)
    draws = fit.model.simulate(fit.x, 200, np.random.default_rng(1))
    estimates = [fit.model.with_response(draw).fit().params["x"] for draw in draws]
    assert np.mean(estimates) == pytest.approx(fit.params["x"], abs=0.35 * fit.se["x"])
    assert np.std(estimates) == pytest.approx(fit.se["x"], rel=0.2)
    assert stats.kstest(fit.residuals(), "norm").pvalue > 0.05


def test_incompatible_partial_likelihoods_are_not_compared(clinics):
    baseline = fit_cox(FORMULA, clinics)
    weibull = lw.fit(FORMULA, clinics, family="weibull")
    for other in (
        fit_cox(FORMULA + " + strata(site)", clinics),
        fit_cox(FORMULA, clinics, ties="breslow"),
        weibull,
    ):
        with pytest.raises(lw.LikewiseError):
            lw.compare({"a": baseline, "b": other})


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        (FORMULA + " + (x | g)", {}, "one term"),
        (FORMULA, {"frailty": "gamma"}, "needs a term"),
        (FORMULA + " + (1 | g)", {"frailty": "gama"}, "Did you mean 'gamma'"),
        (FORMULA, {"ties": "exact"}, "breslow, efron"),
        (FORMULA + " + strata(site)", {"family": "weibull"}, "needs family='cox'"),
        ("time ~ x + (1 | g)", {"family": "gamma", "frailty": "gamma"}, "'cox' or 'weibull'"),
    ],
)
def test_invalid_arguments_raise(clinics, formula, options, message):
    with pytest.raises(lw.ModelError, match=message):
        lw.fit(formula, clinics, **{"family": "cox", **options})
