"""Each Gaussian likelihood and kernel, against dense algebra."""

import numpy as np
import pandas as pd
import pytest
from fields.field_data import (
    FORMULA,
    TRUTH,
    assert_gradient,
    build_covariance,
    compute_dense_loglik,
    compute_distances,
    compute_mean,
    simulate_field,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import likewise as lw
from likewise.distributions.kernels.matern import evaluate_matern
from likewise.likelihoods.gaussian_process import composite

GROUPED = TRUTH | {"sd(Intercept|g)": 0.6}
TABLE = simulate_field(70, params=GROUPED)


def compute_loglik(table, matrix):
    return stats.multivariate_normal(
        compute_mean(table), matrix + 0.16 * np.eye(len(table))
    ).logpdf(table.z)


def compute_matern(u, nu):
    z = np.sqrt(2 * nu) * np.maximum(u, 1e-12)
    return 2 ** (1 - nu) / special.gamma(nu) * z**nu * special.kv(nu, z)


@given(st.floats(0.1, 20) | st.sampled_from([0.5, 1.5, 2.5]))
def test_the_matern_is_the_bessel_function(nu):
    u = np.geomspace(1e-6, 30, 200)
    np.testing.assert_allclose(evaluate_matern(u, nu)[0], compute_matern(u, nu), atol=1e-10)


def generate_kernel_cases():
    d = compute_distances(TABLE)
    dx, dy, lag = (compute_distances(TABLE, columns=name) for name in "xyg")
    psi = 1 + (lag / 2) ** 1.3
    times = {"range": 0.2, "time_range": 2}
    return {
        "x, y, kernel='matern'": ({"range": 0.2, "smoothness": 1.2}, compute_matern(d / 0.2, 1.2)),
        "x, y, kernel='squared-exponential'": ({"range": 0.2}, np.exp(-(d**2) / 0.08)),
        "x, y, kernel='power-exponential'": (
            {"gamma[x]": 3, "gamma[y]": 9, "alpha": 1.4},
            np.exp(-3 * dx**1.4 - 9 * dy**1.4),
        ),
        "x": ({"range": 0.2}, np.exp(-dx / 0.2)),
        "x, y, g, kernel='separable'": (times, np.exp(-d / 0.2 - lag / 2)),
        "x, y, g, kernel='gneiting', smoothness=1.5": (
            times | {"time_power": 1.3, "interaction": 0.6},
            compute_matern(d / 0.2 / psi**0.3, 1.5) / psi,
        ),
    }


@pytest.mark.parametrize("field", generate_kernel_cases())
def test_kernels_by_the_exact_and_the_complete_vecchia_likelihood(field):
    shape, matrix = generate_kernel_cases()[field]
    params = {name: value for name, value in TRUTH.items() if name != "range"} | shape
    model = lw.model(f"z ~ w + field({field})", TABLE, neighbours=69)
    for method in ("exact", "vecchia"):
        assert model.loglik(params, method).value == pytest.approx(
            compute_loglik(TABLE, matrix), abs=1e-7
        )
        assert_gradient(model.likelihood(method), model.at(params).x)


def test_great_circle_distances_cross_the_date_line_and_the_pole():
    table = TABLE.assign(x=360 * TABLE["x"] - 180, y=90 * TABLE["y"])
    east, north = np.radians(table[["x", "y"]].to_numpy().T)
    haversine = np.sin((north[:, None] - north) / 2) ** 2
    haversine += np.outer(np.cos(north), np.cos(north)) * np.sin((east[:, None] - east) / 2) ** 2
    matrix = np.exp(-2 * 6371 * np.arcsin(np.sqrt(haversine)) / 2000)
    model = lw.model("z ~ w + field(x, y, distance='great-circle')", table)
    assert model.loglik(TRUTH | {"range": 2000}).value == pytest.approx(
        compute_loglik(table, matrix)
    )


@pytest.mark.parametrize("method", ["exact", "vecchia"])
def test_field_with_grouping_terms(method):
    model = lw.model(FORMULA + " + (1 | g)", TABLE, neighbours=69)
    assert model.loglik(GROUPED, method).value == pytest.approx(
        compute_dense_loglik(TABLE, GROUPED)
    )


@pytest.mark.parametrize("groups", ["", " + (w | g)"])
@pytest.mark.parametrize("method", ["exact", "vecchia", "tapered", "pairwise"])
def test_gradients(method, groups):
    reml = method in ("exact", "vecchia")
    likelihood = lw.model(FORMULA + groups, TABLE, neighbours=6, reml=reml).likelihood(method)
    assert_gradient(likelihood, likelihood.get_starts()[0] + 0.1)


def test_the_tapered_likelihood_has_two_tapers():
    ratio, residuals = (
        np.minimum(compute_distances(TABLE) / 0.4, 1),
        TABLE["z"] - compute_mean(TABLE),
    )
    taper = (1 - ratio) ** 4 * (1 + 4 * ratio)
    tapered = build_covariance(TABLE) * taper
    square = residuals @ (np.linalg.inv(tapered) * taper) @ residuals
    expected = -(np.linalg.slogdet(2 * np.pi * tapered)[1] + square) / 2
    assert lw.model(FORMULA, TABLE, cutoff=0.4).loglik(TRUTH, "tapered").value == pytest.approx(
        expected
    )


@pytest.mark.parametrize("method", ["pairwise", "tapered"])
def test_exact_and_simulated_score_variances_agree(method, monkeypatch):
    def errors(**options):
        return lw.fit(FORMULA + " + (1 | g)", TABLE, method=method, cutoff=0.3, **options).se

    exact = errors()
    np.testing.assert_allclose(errors(variability="simulation"), exact, rtol=0.12)
    monkeypatch.setattr(composite, "_EXACT_ROWS", 0)
    np.testing.assert_allclose(errors(), exact, rtol=0.1)


def test_vecchia_approximates_the_exact_fit_and_reports_its_error():
    table = simulate_field(600)
    exact, near = (lw.fit(FORMULA, table, method=method) for method in ("exact", "vecchia"))
    assert exact.loglik == pytest.approx(compute_dense_loglik(table, exact.params))
    assert ((near.params - exact.params).abs() < 0.1 * exact.se).all()
    np.testing.assert_allclose(near.se, exact.se, rtol=0.05)
    approximate = lw.model(FORMULA, table, neighbours=4).loglik(TRUTH)
    assert 0.1 < abs(approximate.value - compute_dense_loglik(table)) / approximate.se < 3


def test_many_rows_at_few_sites_keep_the_field_latent_and_exact():
    table, rng = simulate_field(40), np.random.default_rng(1)
    rows = pd.concat([table] * 70, ignore_index=True)
    rows["z"] = rng.normal(rows["surface"], 0.4)
    means = rows.groupby(rows.index % 40)["z"].transform("mean")
    within = stats.norm.logpdf(rows["z"], means, 0.4).sum()
    between = compute_dense_loglik(table.assign(z=means), TRUTH | {"sigma": 0.4 / 70**0.5})
    expected = within + between + 20 * np.log(2 * np.pi * 0.16 / 70)
    model = lw.model(FORMULA, rows)
    assert model.loglik(TRUTH).value == pytest.approx(expected)
    assert (model.fit().method, len(model.fit().latent())) == ("exact", 40)


def test_small_sample_tests_are_exact_when_the_correlation_is_known():
    table, constraints = TABLE[:15], {"range": 0.2}
    root = np.linalg.cholesky(np.exp(-compute_distances(table) / 0.2))
    design, z = (np.linalg.solve(root, a) for a in (np.c_[np.ones(15), table["w"]], table["z"]))
    slope, (squares,) = np.linalg.lstsq(design, z)[:2]
    t = (slope[1] - 0.2) / np.sqrt(squares / 13 * np.linalg.inv(design.T @ design)[1, 1])
    fit = lw.fit(FORMULA, table, nugget=False, fixed=constraints, reml=True)
    for method, tolerance in (("kenward-roger", 1e-4), ("satterthwaite", 1e-3), ("rstar", 0.05)):
        pvalue = fit.test({"w": 0.2}, method).pvalue
        assert pvalue == pytest.approx(2 * stats.t.sf(abs(t), 13), rel=tolerance)
