"""The test of a field against none, and the fit to data with no signal."""

import numpy as np
import pandas as pd
import pytest
from fields.field_data import FORMULA, simulate_field
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import likewise as lw
from likewise.inference.hypotheses.nonregular import compute_sequential_pvalue
from likewise.inference.quantities import resolve_constraints


def make_noise(seed, row_count=40):
    return simulate_field(row_count).assign(z=np.random.default_rng(seed).normal(size=row_count))


def test_compare_test_and_anova_give_one_bootstrap_pvalue():
    table = simulate_field(40, seed=3)
    fit = lw.fit(FORMULA, table)
    row = lw.compare({"field": fit, "none": lw.fit("z ~ w", table)}).tests.loc["field"]
    assert (row["method"], row["df"]) == ("bootstrap", 2)
    assert row["pvalue"] == fit.test("sd(field)").pvalue == fit.anova().loc["field(x, y)", "pvalue"]


@pytest.mark.parametrize("reml", [False, True])
def test_grid_statistic_is_close_below_the_maximised_ratio(reml):
    for seed in range(3):
        fit = lw.fit(FORMULA, simulate_field(40, seed), reml=reml)
        constraints = resolve_constraints(fit.model, "sd(field)", fit.x)
        (statistic,) = fit.model.make_grid_statistic(constraints)(
            fit.model.observations.values[None]
        )
        ratio = fit.get_statistics(constraints).ratio
        assert ratio - 0.2 < statistic < ratio + 1e-4


def test_pvalue_matches_the_tail_of_independently_simulated_statistics():
    table = simulate_field(40, seed=3).assign(z=lambda rows: rows["z"] + make_noise(0)["z"])
    fit = lw.fit(FORMULA, table)
    compute_statistics = fit.model.make_grid_statistic(
        resolve_constraints(fit.model, "sd(field)", fit.x)
    )
    null_statistics = compute_statistics(np.random.default_rng(1).normal(size=(4000, 40)))
    expected = np.mean(null_statistics >= compute_statistics(table["z"].to_numpy()[None]))
    test = fit.test("sd(field)")
    assert 0.002 < expected < 0.5
    assert test.pvalue == pytest.approx(expected, abs=3.5 * test.pvalue_se)


@pytest.mark.parametrize("criterion", ["aic", "loglik"])
def test_a_field_that_duplicates_the_noise_is_estimated_as_absent(criterion):
    rng = np.random.default_rng(0)
    for _ in range(65):  # The optimiser ends on the ridge at range = 0 for the last data set.
        data = {"x": rng.uniform(size=60), "y": rng.uniform(size=60), "z": rng.normal(size=60)}
    fit, baseline = lw.fit("z ~ field(x, y)", data), lw.fit("z ~ 1", data)
    assert (fit.status, fit.params["sd(field)"]) == ("boundary", 0)
    assert fit.params["sigma"] == pytest.approx(np.std(data["z"]), rel=1e-4)
    result = lw.compare({"field": fit, "none": baseline}, criterion=criterion)
    assert (result.best, result.tests.loc["field", "pvalue"]) == ("none", 1)


def test_a_field_without_a_nugget_is_tested_against_white_noise():
    table = simulate_field(30, seed=1).eval("z = surface")
    fit, baseline = lw.fit(FORMULA, table, nugget=False), lw.fit("z ~ w", table)
    test = fit.test("field(x, y)", replicates=19)
    assert test.statistic == pytest.approx(2 * (fit.loglik - baseline.loglik), abs=1e-4)
    assert (test.method, test.reference) == ("bootstrap", "bootstrap, 19 replicates")


def test_a_strong_latent_field_gets_a_bound_above_the_chi_square_tail():
    table = simulate_field(60, seed=3)
    fits = {
        "field": lw.fit("count ~ w + field(x, y)", table, family="poisson", method="laplace"),
        "none": lw.fit("count ~ w", table, family="poisson"),
    }
    row = lw.compare(fits).tests.loc["field"]
    assert "upper bound" in row["reference"]
    assert 10 * stats.chi2.sf(row["statistic"], 2) < row["pvalue"] < 0.001


def test_a_series_with_no_correlation_is_bootstrapped():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"t": np.arange(40) % 10, "g": np.arange(40) // 10})
    fit = lw.fit("z ~ ar1(t | g)", table.assign(z=rng.normal(size=40)))
    for name in ("sd(ar1(t)|g)", "rho(ar1(t)|g)"):
        assert fit.test({name: 0}, replicates=2).method == "bootstrap"


@given(st.integers(5, 60), st.integers(1, 10))
def test_sequential_pvalue_is_valid_at_every_level(replicates, stop_count):
    """Under the null the data's rank among the replicates is uniform."""
    draws = np.random.default_rng(replicates).uniform(size=(400, 1 + replicates))
    pvalues = [compute_sequential_pvalue(row[1:] >= row[0], stop_count)[0] for row in draws]
    for level in (0.05, 0.2, 0.5):
        assert np.sum(np.array(pvalues) <= level) <= stats.binom.ppf(1 - 1e-5, 400, level)
