"""Degrees of freedom and reference distributions for NumPyro functions with redundant entries."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import likewise as lw


def test_ignored_parameters_add_no_df():
    def make_model(has_slopes):
        def model(x, y):
            mean = numpyro.param("a", jnp.zeros(2))
            if has_slopes:
                mean = mean + x @ jnp.tril(numpyro.param("B", jnp.zeros((2, 2))))
            with numpyro.plate("rows", len(x)):
                numpyro.sample("y", dist.Normal(mean, 1).to_event(1), obs=y)

        return model

    x, y = np.random.default_rng(0).normal(size=(2, 30, 2))
    large, small = (lw.fit(make_model(flag), {"x": x, "y": y}) for flag in (True, False))
    expected = stats.chi2.sf(2 * (large.loglik - small.loglik), 3)
    result, test = lw.compare({"large": large, "small": small}), large.test("B")
    assert result.table["df"].to_dict() == {"large": 5, "small": 2}
    assert (result.tests["df"].item(), test.df) == (3, 3)
    assert [result.tests["pvalue"].item(), test.pvalue] == pytest.approx([expected] * 2)


def test_zero_loadings_get_a_bootstrap_and_no_chi_square():
    def model(y):
        loadings = numpyro.param("L", jnp.full(3, 0.5))
        covariance = jnp.eye(3) + jnp.outer(loadings, loadings)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(3), covariance), obs=y)

    y = np.random.default_rng(2).normal(size=(40, 3))
    fit = lw.fit(model, {"y": y})
    test = fit.test("L")
    # The ratio is an increasing function of the largest eigenvalue of y'y.
    simulated = np.random.default_rng(0).normal(size=(4000, 40, 3))
    expected = np.mean(np.linalg.norm(simulated, 2, axis=(1, 2)) >= np.linalg.norm(y, 2))
    assert (test.method, test.df) == ("bootstrap", 3)
    assert test.pvalue == pytest.approx(expected, abs=3 * test.pvalue_se + 0.02)
    with pytest.raises(lw.NotApplicableError, match="no chi-square distribution"):
        fit.test("L", method="lr")
