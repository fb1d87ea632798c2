"""Kriging, conditional simulation, forecasts and plots."""

import numpy as np
import pandas as pd
import pytest
from fields.field_data import (
    FORMULA,
    TRUTH,
    build_covariance,
    compute_distances,
    compute_mean,
    simulate_field,
)
from scipy import stats

import likewise as lw
from likewise.likelihoods.gaussian_process import kriging
from likewise.models.formula.fields import base, plot_data, small_sample

GROUPED = TRUTH | {"sd(Intercept|g)": 0.6}
ALL_ROWS = simulate_field(206, params=GROUPED)
TRAINING_ROWS, NEW_ROWS = ALL_ROWS[:200], ALL_ROWS[200:]


@pytest.fixture(params=["dense", "neighbours"])
def tolerance(request, monkeypatch):
    if request.param == "neighbours":
        monkeypatch.setattr(base, "MAX_DENSE_POINTS", 0)
        monkeypatch.setattr(kriging, "_DENSE_DRAWS", 0)
    return 1e-8 if request.param == "dense" else 0.02


def fit_with_fixed_parameters(params):
    return lw.fit(
        FORMULA + " + (1 | g)" * ("sd(Intercept|g)" in params), TRAINING_ROWS, fixed=params
    )


def compute_conditional_moments(params):
    cross, prior_covariance = np.split(
        build_covariance(ALL_ROWS, params, noise=False)[200:], [200], axis=1
    )
    weights = cross @ np.linalg.inv(build_covariance(TRAINING_ROWS, params))
    return compute_mean(NEW_ROWS) + weights @ (
        TRAINING_ROWS["z"] - compute_mean(TRAINING_ROWS)
    ), prior_covariance - weights @ cross.T


@pytest.mark.parametrize("params", [TRUTH, GROUPED])
def test_kriging_and_conditional_draws(params, tolerance):
    fit, (centre, posterior_covariance) = (
        fit_with_fixed_parameters(params),
        compute_conditional_moments(params),
    )
    kriged = fit.predict(NEW_ROWS, interval="confidence")
    np.testing.assert_allclose(kriged["estimate"], centre, atol=tolerance)
    np.testing.assert_allclose(kriged["se"], np.diag(posterior_covariance) ** 0.5, atol=tolerance)
    draws = fit.predict(NEW_ROWS, draws=10_000, seed=1)
    np.testing.assert_allclose(draws.mean(axis=1), centre, atol=0.025 + tolerance)
    np.testing.assert_allclose(
        np.cov(draws), posterior_covariance, atol=0.06 * posterior_covariance.max()
    )


@pytest.mark.parametrize("params", [TRUTH, GROUPED])
def test_leave_one_out_and_simulation(params, tolerance):
    fit, matrix = fit_with_fixed_parameters(params), build_covariance(TRAINING_ROWS, params)
    weights = np.linalg.solve(matrix[1:, 1:], matrix[0, 1:])
    centre = (
        compute_mean(TRAINING_ROWS)[0]
        + weights @ (TRAINING_ROWS["z"] - compute_mean(TRAINING_ROWS))[1:]
    )
    assert fit.predict(leave_out=True).iloc[0] == pytest.approx(centre, abs=tolerance)
    standardised = (TRAINING_ROWS["z"][0] - centre) / np.sqrt(
        matrix[0, 0] - weights @ matrix[0, 1:]
    )
    assert fit.residuals().iloc[0] == pytest.approx(standardised, abs=3 * tolerance)
    np.testing.assert_allclose(np.cov(fit.simulate(5000, seed=0)[:20]), matrix[:20, :20], atol=0.12)


def test_new_group_adds_variance_and_missing_coordinate_gives_nan():
    far = pd.DataFrame({"x": [99, np.nan], "y": 0, "w": 0, "g": 77})
    kriged = fit_with_fixed_parameters(GROUPED).predict(far, interval="prediction")
    assert (kriged["upper"][0] - 0.2) / 1.959964 == pytest.approx(
        np.sqrt(1 + 0.36 + 0.16), rel=1e-3
    )
    assert kriged.loc[1].isna().all()


def test_kriging_without_a_nugget_interpolates():
    kriged = lw.fit(FORMULA, TRAINING_ROWS, nugget=False).predict(interval="confidence")
    np.testing.assert_allclose(kriged["estimate"], TRAINING_ROWS["z"], atol=1e-8)
    assert kriged["se"].max() < 1e-4


def simulate_stations(interaction, seed=0):
    """Simulate 12 stations for 30 days, under Gneiting's kernel."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.uniform(size=(12, 2)).repeat(30, axis=0), columns=["x", "y"])
    table["t"] = np.tile(np.arange(30), 12)
    psi = 1 + compute_distances(table, columns="t") ** 1.5
    matrix = np.exp(-compute_distances(table) / 0.4 / psi ** (interaction / 2)) / psi
    matrix += 0.01 * np.eye(len(table))
    table["z"] = np.linalg.cholesky(matrix) @ rng.standard_normal(len(table))
    return table.assign(day=pd.Timestamp("2024-02-20") + pd.to_timedelta(table["t"], "D"))


@pytest.mark.parametrize("options", [{}, {"neighbours": 20}, {"cutoff": (0.6, 2)}])
def test_dates_count_as_days_and_forecasts_widen(options, tmp_path):
    table, formula = simulate_stations(0), "z ~ field(x, y, {}, kernel='separable')"
    fit, by_number = (lw.fit(formula.format(time), table, **options) for time in ("day", "t"))
    np.testing.assert_allclose(fit.params, by_number.params, rtol=1e-3, atol=1e-5)
    assert abs(fit.params["range"] - 0.4) < 3 * fit.se["range"]
    fit.save(tmp_path / "saved.fit")
    future_rows = table.iloc[[0] * 3].assign(day=["2024-03-21", "2024-03-22", "2025-01-01"])
    forecast = lw.load(tmp_path / "saved.fit").predict(future_rows, interval="confidence")
    assert forecast["se"].is_monotonic_increasing
    assert forecast["estimate"].iloc[2] == pytest.approx(fit.params["Intercept"])


def test_the_test_of_separability_is_on_the_boundary():
    formula = "z ~ field(x, y, day, kernel='gneiting')"
    fit, separable = (
        lw.fit(formula, simulate_stations(1), fixed=constraints)
        for constraints in ({}, {"interaction": 0})
    )
    test = fit.test({"interaction": 0}, "lr")
    assert test.statistic == pytest.approx(2 * (fit.loglik - separable.loglik), abs=1e-3)
    assert test.pvalue == pytest.approx(stats.chi2.sf(test.statistic, 1) / 2)


def test_the_variogram_of_the_true_model_is_its_formula():
    table = plot_data.compute_variogram(fit_with_fixed_parameters(TRUTH))
    expected = 0.16 + 1 - np.exp(-table["distance"] / 0.2)
    np.testing.assert_allclose(table["model"], expected, rtol=0.1)


@pytest.mark.parametrize("kind", ["map", "variogram", "leave-one-out"])
def test_plots(kind):
    fits = (
        lw.fit("count ~ field(x, y)", TRAINING_ROWS[:60], family="poisson", method="laplace"),
        lw.fit("z ~ field(x)", TRAINING_ROWS[:60]),
        lw.fit("z ~ field(x, y, day, kernel='separable')", simulate_stations(0)[::3]),
    )
    assert all(fit.plot(kind).axes[0].has_data() for fit in fits)


def test_limits_with_an_unknown_scale_follow_students_t(monkeypatch):
    """With the correlation known, the exact interval is a t interval. The prior costs one df."""
    monkeypatch.setattr(small_sample, "_DRAW_COUNT", 200)
    table = simulate_field(14)
    fit = lw.fit(FORMULA, table[:10], nugget=False, reml=True, fixed={"range": 0.2})
    default, plug_in = (
        fit.predict(table[10:], interval="confidence", method=method) for method in ("auto", "wald")
    )
    assert default["se"].tolist() == plug_in["se"].tolist()
    expected = stats.t.ppf(0.975, 7) * np.sqrt(8 / 7) * plug_in["se"]
    np.testing.assert_allclose(default["upper"] - default["estimate"], expected, rtol=0.05)
