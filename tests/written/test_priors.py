"""Priors without finite moments, and constrained arrays without free coordinates."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats
from scipy.integrate import trapezoid

import likewise as lw

Y = np.random.default_rng(0).normal(0, 2, 20)


@pytest.mark.parametrize(
    ("prior", "reference"),
    [
        (lambda: dist.InverseGamma(1, 2), stats.invgamma(1, scale=2)),
        (lambda: dist.InverseGamma(2.0, 1e4), stats.invgamma(2, scale=1e4)),
        (lambda: dist.InverseGamma(0.001, 0.001), stats.invgamma(0.001, scale=0.001)),
        (lambda: dist.Pareto(0.01, 1), stats.pareto(1, scale=0.01)),
        (lambda: dist.Levy(0.0, 3.0), stats.levy(0, 3)),
    ],
)
def test_evidence_under_a_prior_without_moments_matches_a_grid(prior, reference):
    def model(y):
        numpyro.sample("y", dist.Normal(0, jnp.sqrt(numpyro.sample("variance", prior()))), obs=y)

    log_variance = np.linspace(-4, 20, 20_001)
    variance = np.exp(log_variance)
    log_joint = stats.norm(0, np.sqrt(variance)).logpdf(Y[:, None]).sum(0)
    log_joint += reference.logpdf(variance) + log_variance
    expected = np.log(trapezoid(np.exp(log_joint), log_variance))
    result = lw.model(model, {"y": Y}).loglik()
    assert result.value == pytest.approx(expected, abs=4 * result.se + 1e-4)


def test_a_mixture_of_one_class_is_the_normal_model():
    def model(y):
        weights = numpyro.param("weights", jnp.ones(1), constraint=constraints.simplex)
        means = numpyro.param("means", jnp.zeros(1))
        sd = numpyro.param("sd", 1.0, constraint=constraints.positive)
        with numpyro.plate("rows", len(y)):
            z = numpyro.sample("z", dist.Categorical(weights))
            numpyro.sample("y", dist.Normal(means[z], sd), obs=y)

    fit = lw.fit(model, {"y": Y}, start={"weights": [1.0]})
    assert fit.status == "ok"
    assert fit.loglik == pytest.approx(stats.norm(Y.mean(), Y.std()).logpdf(Y).sum())
    assert fit.aic == pytest.approx(4 - 2 * fit.loglik)
    assert "means[0]" in str(fit)


def test_a_dirichlet_of_length_one_leaves_the_evidence_unchanged():
    def model(y):
        weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(1)))
        numpyro.sample("y", dist.Normal(weights[0], 2), obs=y)

    expected = stats.norm(1, 2).logpdf(Y).sum()
    assert lw.model(model, {"y": Y}).loglik().value == pytest.approx(expected)
