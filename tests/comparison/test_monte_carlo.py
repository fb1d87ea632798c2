"""Maximum likelihood by ratios, against quadrature and closed forms."""

from functools import cache

import known_models
import numpy as np
import pytest
import reference

import likewise as lw

HERDS = "cbind(incidence, size - incidence) ~ period + (1 | herd)"


@cache
def fit_herds(method):
    return lw.fit(HERDS, lw.dataset("cbpp"), family="binomial", method=method)


@pytest.mark.parametrize(
    "make", [known_models.make_toenail, known_models.make_gamma_poisson, known_models.make_bimodal]
)
def test_agrees_with_quadrature_within_its_error(make):
    model = make().model
    exact, fit = model.fit("quadrature"), model.fit("monte-carlo")
    errors = fit.table()["monte_carlo_se"]
    assert (fit.status, fit.method) == ("ok", "monte-carlo")
    assert abs(fit.loglik - exact.loglik) < 3.5 * fit.loglik_se < 0.15
    assert (abs(fit.params - exact.params) < 3.5 * errors + 0.003 * exact.se).all()
    assert (errors < 0.021 * fit.se).all()
    np.testing.assert_allclose(fit.se, exact.se, rtol=0.05)


def test_auto_samples_crossed_effects():
    expected = reference.case("latent", "salamander_mating_exact")["expect"]
    formula = "mate ~ 0 + cross + (1 | female) + (1 | male)"
    fit = lw.fit(formula, lw.dataset("salamander_mating"), family="binomial")
    assert fit.method == "monte-carlo"
    assert abs(fit.loglik - expected["loglik"]) < 3 * fit.loglik_se < 0.06
    for name, row in fit.table().iterrows():
        assert abs(row["estimate"] - expected["estimate"][name]) < 3 * row["monte_carlo_se"] + 2e-4
        assert row["se"] == pytest.approx(expected["se"][name], rel=0.03)


def test_seed_determines_the_fit():
    fit = fit_herds("monte-carlo")
    assert fit.model.fit("monte-carlo").loglik == fit.loglik
    assert fit.model.fit("monte-carlo", seed=1).loglik != fit.loglik


def test_a_ratio_test_adds_draws_when_the_pvalue_is_near_alpha():
    fit, exact = fit_herds("monte-carlo"), fit_herds("quadrature")
    name = "sd(Intercept|herd)"
    null = {name: exact.confint(name, level=0.949).loc[name, "lower"]}
    near, far = fit.test(null), fit.test(null, alpha=0.5)
    assert abs(near.pvalue - 0.051) < 3.5 * near.pvalue_se
    assert near.pvalue_se <= far.pvalue_se
    assert abs(near.pvalue - 0.05) > 3 * near.pvalue_se


def test_profile_intervals_and_a_variance_of_zero():
    fit, exact, name = fit_herds("monte-carlo"), fit_herds("quadrature"), "sd(Intercept|herd)"
    ends = ["lower", "upper"]
    np.testing.assert_allclose(fit.confint(name)[ends], exact.confint(name)[ends], atol=0.01)
    assert fit.test({name: 0}).pvalue == pytest.approx(exact.test({name: 0}).pvalue, rel=0.1)
