"""Fit statuses for irregular likelihoods that implement the protocol directly."""

import numpy as np
import pytest
from scipy import stats

import likewise as lw
from likewise.inference.model import Model, Observations
from likewise.likelihoods.base import Likelihood
from likewise.numerics.differences import approximate_jacobian
from likewise.numerics.optimize import Evaluation
from likewise.numerics.parameters import Bounded, Parameters, Positive


class StubModel(Model):
    description, nobs = "toy", 1
    observations = Observations("y", np.zeros(1), np.arange(1))

    def __init__(self, function, *blocks, start):
        self.function, self.parameters = function, Parameters(blocks)
        self.start = np.atleast_2d(start).astype(float)

    def likelihood(self, method="auto", seed=0):
        return StubLikelihood(self)


class StubLikelihood(Likelihood):
    has_exact_curvature = False

    def __init__(self, model):
        self.function, self.parameters, self.start = model.function, model.parameters, model.start

    def get_starts(self):
        return self.start

    def evaluate(self, x):
        def value(point):
            return self.function(*self.parameters.to_natural(point))

        return Evaluation(value(x), approximate_jacobian(value, x))


def make_one_way_loglik(between, within=1.0, groups=8, size=5):
    """Return the log-likelihood of a balanced one-way layout from its two mean squares."""

    def loglik(sd, sigma):
        total = sigma**2 + size * sd**2
        residual = groups * (size - 1) * (np.log(sigma**2) + within / sigma**2)
        return -(groups * (np.log(total) + between / total) + residual) / 2

    return loglik


def test_the_optimiser_escapes_a_saddle_point_at_zero():
    fit = StubModel(
        make_one_way_loglik(3.0), Bounded("sd", 0), Positive("sigma"), start=[0, 0]
    ).fit()
    assert fit.status == "ok"
    assert fit.params.sd == pytest.approx(np.sqrt(2 / 5), 1e-5)


def test_a_standard_deviation_reaches_exactly_zero():
    fit = StubModel(
        make_one_way_loglik(0.9), Bounded("sd", 0), Positive("sigma"), start=[1, 0]
    ).fit()
    assert (fit.status, fit.params.sd) == ("boundary", 0)
    assert np.isnan(fit.se.sd)
    assert fit.se.sigma == pytest.approx(fit.params.sigma / np.sqrt(80), 1e-4)
    assert fit.test({"sd": 0}).pvalue == 1
    assert fit.confint("sd").lower_end.sd == "limit"


def test_a_function_inherits_the_boundary_of_its_parameter():
    fit = StubModel(
        make_one_way_loglik(1.8), Bounded("sd", 0), Positive("sigma"), start=[1, 0]
    ).fit()
    variance_ratio = "sd^2 / (sd^2 + sigma^2)"
    assert fit.test({variance_ratio: 0}).pvalue == pytest.approx(fit.test({"sd": 0}).pvalue)
    interval = fit.confint(variance_ratio).iloc[0]
    assert (interval.lower, interval.lower_end, interval.upper_end) == (0, "limit", "found")
    f = 1.8 / (1 + 5 * interval.upper / (1 - interval.upper))
    assert 40 * np.log((8 * f + 32) / 40) - 8 * np.log(f) == pytest.approx(3.841459, 1e-5)
    with pytest.raises(lw.NotApplicableError, match="boundary"):
        fit.test({"sd": 0}, "wald")


def test_a_score_test_on_a_boundary_is_one_sided():
    for centre in (-1.5, 1.5):
        fit = StubModel(lambda v, c=centre: -((v - c) ** 2) / 2, Bounded("v", 0), start=[1]).fit()
        for method in ("lr", "score", "wald") if centre > 0 else ("lr", "score"):
            expected = stats.norm.sf(centre) if centre > 0 else 1
            assert fit.test({"v": 0}, method).pvalue == pytest.approx(expected, 1e-4)


def test_a_ridge_leaves_the_sum_identified_but_not_its_terms():
    def loglik(a, b, c):
        return -((a + b - 1) ** 2 + c**2) / 2

    fit = StubModel(loglik, *map(Bounded, "abc"), start=[0, 0, 1]).fit()
    assert (fit.status, fit.df) == ("not-identified", 2)
    assert "a, b" in fit.notes[0]
    assert fit.se.isna().tolist() == [True, True, False]
    assert fit.estimate("a + b").iloc[0].tolist() == pytest.approx([1, 1], 1e-4)
    assert fit.confint("a").iloc[0].tolist()[:4] == [-np.inf, np.inf, "unbounded", "unbounded"]


def test_a_monotone_likelihood_has_status_separation():
    fit = StubModel(lambda b: -5 * np.logaddexp(0, -b), Bounded("b"), start=[0]).fit()
    assert (fit.status, fit.params.b) == ("separation", np.inf)


def test_nonconvergence_propagates_to_derived_results():
    fit = StubModel(lambda s: -np.log(s), Bounded("s", 0), start=[1]).fit()
    assert fit.status == "not-converged"
    assert "not-converged" in str(fit)
    assert fit.se.isna().all()
    assert np.isnan(fit.test({"s": 1}).pvalue)
    assert fit.confint().iloc[0][["lower_end", "status"]].tolist() == ["failed", "not-converged"]
    with pytest.raises(lw.NotApplicableError, match="not-converged"):
        fit.profile("s")


def test_a_local_maximum_is_exposed_by_a_test():
    def bimodal_loglik(a):
        return np.logaddexp(-(a**2) * 8, 3 - (a - 4) ** 2 * 8)

    test = StubModel(bimodal_loglik, Bounded("a"), start=[0.1]).fit().test({"a": 4})
    assert test.status == "not-converged"
    assert "local maximum" in test.notes[0]
    assert StubModel(
        bimodal_loglik, Bounded("a"), start=[[0.1], [3.5]]
    ).fit().params.a == pytest.approx(4, 1e-5)


def test_an_infeasible_start_raises():
    with pytest.raises(lw.ModelError, match="starting values"):
        StubModel(np.log, Bounded("a"), start=[-1]).fit()
