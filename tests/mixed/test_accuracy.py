"""The default's estimates and standard errors where quadrature does not apply."""

import numpy as np
import pytest

import likewise as lw
from likewise.likelihoods.latent_gaussian import method_selection


def make_crossed_binary(row_count=1200, level_count=320):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, level_count, (2, row_count))
    eta = 2 * rng.normal(size=level_count)[a] + rng.normal(size=level_count)[b]
    data = {"y": rng.logistic(size=row_count) < eta, "a": a, "b": b}
    return lw.model("y ~ (1 | a) + (1 | b)", data, family="binomial")


@pytest.mark.parametrize("seed", range(3))
def test_sampled_standard_errors_hold_for_a_narrow_posterior(seed):
    rng, (a, b) = np.random.default_rng(1), np.divmod(np.arange(300), 20)
    y = rng.poisson(np.exp(3 + rng.normal(0, 0.3, 15)[a] + rng.normal(0, 3, 20)[b]))
    fit = lw.fit("y ~ (1 | a) + (1 | b)", {"y": y, "a": a, "b": b}, family="poisson", seed=seed)
    # With counts this large the effects are almost exactly determined.
    expected = np.sqrt(fit.params.iloc[1] ** 2 / 15 + fit.params.iloc[2] ** 2 / 20)
    assert (fit.status, fit.method) == ("ok", "monte-carlo")
    assert fit.se["Intercept"] == pytest.approx(expected, rel=0.02)
    np.testing.assert_allclose(fit.se, fit.model.fit("laplace").se, rtol=0.02)


@pytest.mark.parametrize("family", ["binomial", "student_t"])
def test_corrected_propagation_agrees_with_quadrature(family):
    rng, g = np.random.default_rng(0), np.arange(1500) // 3
    x, effect = rng.normal(size=1500), rng.normal(size=500)[g]
    is_binary = family == "binomial"
    y = (
        rng.logistic(size=1500) < x + 2 * effect
        if is_binary
        else x + effect + rng.standard_t(4, 1500)
    )
    model = lw.model("y ~ x + (1 | g)", {"y": y, "x": x, "g": g}, family=family)
    laplace, exact, fit = map(model.fit, ("laplace", "quadrature", "ep-corrected"))
    assert ((laplace.params - exact.params) / exact.se).abs().max() > 0.5
    assert ((fit.params - exact.params) / exact.se).abs().max() < 0.1
    assert abs(fit.loglik - exact.loglik) < fit.loglik_se < abs(laplace.loglik - exact.loglik) / 10
    assert model.loglik(fit.params, "ep-corrected").value == pytest.approx(fit.loglik, abs=0.02)
    np.testing.assert_allclose(fit.se, exact.se, rtol=0.05)
    np.testing.assert_allclose(fit.robust().se, exact.robust().se, rtol=0.07)


def test_corrected_propagation_agrees_with_sampling_on_crossed_effects():
    formula = "mate ~ 0 + cross + (1 | female) + (1 | male)"
    model = lw.model(formula, lw.dataset("salamander_mating"), family="binomial")
    exact, fit = model.fit("monte-carlo"), model.fit("ep-corrected")
    assert ((fit.params - exact.params) / exact.se).abs().max() < 0.06
    assert abs(fit.loglik - exact.loglik) < fit.loglik_se + 3 * exact.loglik_se


def test_default_corrects_laplace_or_warns(monkeypatch):
    model = make_crossed_binary()
    laplace, fit = model.fit("laplace"), model.fit()
    assert (laplace.status, fit.status, fit.method) == ("ok", "ok", "ep-corrected")
    bias = ((fit.params - laplace.params) / laplace.se).abs().max()
    assert bias > 1

    monkeypatch.setattr(method_selection, "_MAX_PROPAGATION_COST", 0)
    kept = model.fit()
    assert (kept.status, kept.method) == ("approximate", "laplace")
    assert "method='ep-corrected'" in kept.notes[0]
    assert kept.likelihood.estimate_bias(kept.x, kept.working_covariance).size == pytest.approx(
        bias, 0.3
    )
    np.testing.assert_allclose(model.fit("ep-corrected").params, fit.params, atol=0.005)


def test_an_accurate_laplace_fit_is_kept():
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 320, (2, 2000))
    y = rng.poisson(np.exp(4 + rng.normal(0, 0.3, 320)[a] + rng.normal(0, 0.3, 320)[b]))
    fit = lw.fit("y ~ (1 | a) + (1 | b)", {"y": y, "a": a, "b": b}, family="poisson")
    assert (fit.status, fit.method) == ("ok", "laplace")


def test_crossed_binary_slopes_are_too_costly_to_sample():
    rng, (subject, item) = np.random.default_rng(0), np.divmod(np.arange(1280), 32)
    a, b = rng.choice([-0.5, 0.5], (2, 1280))
    data = {"y": rng.random(1280) < 0.5, "a": a, "b": b, "subject": subject, "item": item}
    formula = "y ~ a * b + ({0} | subject) + ({0} | item)"
    for effects, is_sampled in (("1", True), ("a * b", False)):
        marginal = lw.model(formula.format(effects), data, family="binomial").marginal
        sampled = method_selection.select_sampling(marginal, 0, marginal.get_starts()[0])
        assert (sampled is not None) == is_sampled
