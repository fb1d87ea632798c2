"""Masked observations, and constants in single precision."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from scipy import stats

import likewise as lw
from likewise.errors import DataError, ModelError, NotApplicableError

Y = np.random.default_rng(0).normal(5, 1, 30)
OBSERVED = np.arange(30) >= 10


def with_mask(y, observed):
    with handlers.mask(mask=observed):
        numpyro.sample("y", dist.Normal(numpyro.param("mu", 0.0)), obs=y)


def with_obs_mask(y, observed):
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(numpyro.param("mu", 0.0)), obs=y, obs_mask=observed)


@pytest.mark.parametrize("function", [with_mask, with_obs_mask])
def test_masked_rows_are_dropped_and_counted(function, tmp_path):
    table = pd.DataFrame({"y": Y, "observed": OBSERVED}, 100 + np.arange(30))
    fit = lw.fit(function, table)
    used = table.y[OBSERVED]
    assert fit.nobs == 20
    assert "Dropped 10 of 30 rows that are masked." in fit.notes
    assert fit.bic == pytest.approx(np.log(20) - 2 * stats.norm(used.mean()).logpdf(used).sum())
    pd.testing.assert_series_equal(
        fit.residuals(), used - used.mean(), check_names=False, atol=1e-5
    )
    fit.save(tmp_path / "fit.lw")
    assert lw.load(tmp_path / "fit.lw", function).nobs == 20


def test_fits_with_different_masks_are_not_compared():
    masks = {"late": OBSERVED, "early": ~OBSERVED}
    fits = {name: lw.fit(with_mask, {"y": Y, "observed": mask}) for name, mask in masks.items()}
    with pytest.raises(DataError, match="cannot be compared"):
        lw.compare(fits)


def test_a_row_that_a_factor_uses_is_counted():
    def censored(y, observed):
        normal = dist.Normal(numpyro.param("mu", 0.0))
        numpyro.sample("y", normal.mask(observed), obs=y)
        numpyro.factor("tail", jnp.where(observed, 0, jnp.log(normal.cdf(y))).sum())

    assert lw.model(censored, {"y": Y, "observed": OBSERVED}).nobs == 30


def test_a_mask_that_leaves_nothing_is_refused():
    with pytest.raises(DataError, match="All 30 rows are masked"):
        lw.model(with_mask, {"y": Y, "observed": np.zeros(30, bool)})


@pytest.mark.parametrize(
    "handler", [lambda: handlers.mask(mask=OBSERVED), lambda: handlers.scale(scale=np.ones(30))]
)
def test_a_wrong_shape_is_refused_under_a_mask_or_a_scale(handler):
    def function(y):
        with handler():
            numpyro.sample("y", dist.Normal(numpyro.param("b", 0.0) * y), obs=y[:, None])

    with pytest.raises(ModelError, match="counted many times"):
        lw.model(function, {"y": Y})


def test_a_mask_may_select_one_column_for_each_row():
    def function(y, observed):
        normal = dist.Normal(numpyro.param("means", np.zeros(2)))
        numpyro.sample("y", normal.mask(np.column_stack([observed, ~observed])), obs=y[:, None])

    fit = lw.fit(function, {"y": Y, "observed": OBSERVED})
    assert fit.nobs == 30
    assert fit.params.tolist() == pytest.approx([Y[OBSERVED].mean(), Y[~OBSERVED].mean()])


def make_line(times):
    def line(y):
        numpyro.sample("y", dist.Normal(numpyro.param("b", 0.0) * (times - times[0])), obs=y)

    return line


def test_a_constant_that_single_precision_has_rounded_is_refused():
    times = jnp.asarray(1.7e9 + 10 * np.arange(30.0))
    with pytest.raises(DataError, match=r"single precision.*multiples of 128"):
        lw.model(make_line(times), {"y": Y})
    with pytest.raises(DataError, match="'y' is in single precision"):
        lw.model(with_mask, {"y": times, "observed": OBSERVED})


@pytest.mark.parametrize("times", [np.repeat([20190.0, 20191.0], 15), np.linspace(0.1, 3, 30)])
def test_an_accurate_single_precision_constant_is_accepted(times):
    x = times - times[0]
    fit = lw.fit(make_line(jnp.asarray(times)), {"y": Y})
    assert fit.params["b"] == pytest.approx(x @ Y / (x @ x), rel=1e-5)


@pytest.mark.parametrize(
    ("function", "padding", "summaries"),
    [(with_mask, 0.0, np.mean), (with_mask, np.nan, None), (with_obs_mask, -999.0, None)],
)
def test_abc_ignores_masked_observations(function, padding, summaries):
    data = {"y": np.where(OBSERVED, Y, padding), "observed": OBSERVED}
    posterior = lw.abc(function, data, {"mu": stats.norm(0, 5)}, summaries=summaries, budget=8000)
    precision, row = 20 + 1 / 25, posterior.table().loc["mu"]
    assert row["mean"] == pytest.approx(Y[OBSERVED].sum() / precision, abs=0.06)
    assert row["sd"] == pytest.approx(precision**-0.5, rel=0.2)


def test_abc_refuses_a_scaled_density():
    def function(y):
        with handlers.scale(scale=2.0):
            numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal())), obs=y)

    with pytest.raises(NotApplicableError, match="is scaled"):
        lw.abc(function, {"y": Y})
