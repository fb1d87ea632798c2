"""Predicted effects, predictions, residuals and simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import likewise as lw


@pytest.fixture(scope="module")
def sleep():
    return lw.fit("Reaction ~ Days + (Days | Subject)", lw.dataset("sleepstudy"))


@pytest.fixture(scope="module")
def toenail():
    return lw.fit("y ~ time + (1 | patient)", lw.dataset("toenail"), family="binomial")


def extract_subject(fit):
    """Return a subject's rows, design and residuals, and the effect and response covariances."""
    table, p = fit.model.table, fit.params.to_numpy()
    rows = table[table.Subject == table.Subject.iloc[0]]
    design = np.column_stack([np.ones(len(rows)), rows.Days])
    prior = np.outer(p[2:4], p[2:4]) * [[1, p[4]], [p[4], 1]]
    full = design @ prior @ design.T + p[5] ** 2 * np.eye(len(rows))
    return rows, design, rows.Reaction.to_numpy() - design @ p[:2], prior, full


def test_effects_are_the_best_linear_predictions(sleep):
    rows, design, residuals, prior, full = extract_subject(sleep)
    gain = prior @ design.T @ np.linalg.inv(full)
    table = sleep.latent()
    actual = table[table.level == str(rows.Subject.iloc[0])]
    assert list(actual.effect) == ["Intercept", "Days"]
    np.testing.assert_allclose(actual.estimate, gain @ residuals)
    np.testing.assert_allclose(actual.se**2, np.diag(prior - gain @ design @ prior))
    np.testing.assert_allclose(sleep.predict(rows), design @ (sleep.params[:2] + gain @ residuals))
    assert len(sleep.plot("latent").axes) == 2


def test_residuals_are_those_of_each_row_given_the_others(sleep):
    rows, _, residuals, _, full = extract_subject(sleep)
    precision = np.linalg.inv(full)
    expected = precision @ residuals / np.sqrt(precision.diagonal())
    np.testing.assert_allclose(sleep.residuals()[rows.index], expected, atol=1e-6)


def test_residuals_of_simulated_counts_are_standard_normal():
    rng, g = np.random.default_rng(0), np.arange(3000) // 3
    table = {"y": rng.poisson(np.exp(1 + rng.normal(size=1000)[g])), "g": g}
    residuals = lw.fit("y ~ (1 | g)", table, family="poisson").residuals()
    assert stats.kstest(residuals, "norm").pvalue > 0.01


def test_a_new_group_averages_over_its_effect(toenail):
    new = pd.DataFrame({"time": [0.0, 6.0], "patient": ["nobody", None]})
    a, b, sd = toenail.params
    expected = [
        integrate.quad(lambda z, t=t: special.expit(a + b * t + sd * z) * stats.norm.pdf(z), -9, 9)[
            0
        ]
        for t in new.time
    ]
    np.testing.assert_allclose(toenail.predict(new), expected, rtol=1e-6)
    np.testing.assert_allclose(toenail.predict(new[["time"]], effects="average"), expected, 1e-6)
    np.testing.assert_allclose(
        toenail.predict(new, effects="zero"), special.expit(a + b * new.time)
    )
    with pytest.raises(lw.LikewiseError, match="effects='average'"):
        toenail.predict(new[["time"]])


def test_errors_of_crossed_predictions_match_hendersons_equations():
    rng = np.random.default_rng(0)
    a, b = rng.integers(40, size=90), rng.integers(30, size=90)
    y = rng.normal(size=40)[a] + rng.normal(size=30)[b] + 0.5 * rng.normal(size=90)
    constraints = {"sd(Intercept|a)": 1, "sd(Intercept|b)": 1, "sigma": 0.5}
    fit = lw.fit("y ~ (1 | a) + (1 | b)", {"y": y, "a": a, "b": b}, fixed=constraints)

    def design(a, b):
        return np.column_stack([np.ones(len(a)), np.eye(40)[a], np.eye(30)[b]])

    inverse = np.linalg.inv(design(a, b).T @ design(a, b) / 0.25 + np.diag([0] + [1] * 70))
    new = {"a": a[:10], "b": np.append(b[:5], b[20:25])}
    actual, rows = fit.predict(new, interval="confidence"), design(**new)
    np.testing.assert_allclose(actual.estimate, rows @ inverse @ design(a, b).T @ y / 0.25, 1e-6)
    np.testing.assert_allclose(actual.se**2, np.diag(rows @ inverse @ rows.T), rtol=1e-5)


def test_a_series_is_interpolated_and_forecast():
    times, new = np.array([1, 2, 3, 7, 8, 12]), np.array([-1, 3, 5, 11, 15])
    y = np.array([0.3, -0.2, 1.0, 2.0, 1.2, -0.7])
    constraints = {"Intercept": 0, "sd(ar1(t))": 1, "rho(ar1(t))": -0.7, "sigma": 0.5}
    fit = lw.fit("y ~ ar1(t)", {"y": y, "t": times}, fixed=constraints)
    cross, inner = ((-0.7) ** np.abs(np.subtract.outer(t, times)) for t in (new, times))
    gain = cross @ np.linalg.inv(inner + 0.25 * np.eye(6))
    actual = fit.predict({"t": new}, interval="prediction")
    np.testing.assert_allclose(actual.estimate, gain @ y, atol=1e-8)
    half_width = stats.norm.ppf(0.975) * np.sqrt(1.25 - np.diag(gain @ cross.T))
    np.testing.assert_allclose(actual.upper - actual.estimate, half_width, rtol=1e-3)


def test_simulation_draws_new_effects(sleep):
    rows, _, _, _, full = extract_subject(sleep)
    draws = sleep.simulate(4000, seed=1).loc[rows.index]
    np.testing.assert_allclose(np.cov(draws), full, atol=0.08 * full.max())


def test_saved_fit_gives_the_same_predictions(tmp_path):
    table = lw.dataset("sleepstudy")
    fit = lw.fit("Reaction ~ Days + (scale(Days) || Subject)", table, reml=True)
    fit.save(tmp_path / "fit.lw")
    reloaded = lw.load(tmp_path / "fit.lw")
    np.testing.assert_allclose(reloaded.predict(table[3:4]), fit.predict()[3:4])
    assert reloaded.model.reml
