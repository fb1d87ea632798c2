"""Spatial GLMs, against brute-force integrals and dense algebra."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from fields.field_data import TRUTH, assert_gradient, build_covariance, compute_mean, simulate_field
from scipy import special, stats

import likewise as lw
from likewise.models.formula.fields import latent_model as latent_model

PARAMS = {name: value for name, value in TRUTH.items() if name != "sigma"}
TABLE = simulate_field(50)
RESPONSES = {"poisson": "count", "binomial": "yes"}


def build_model(family, table=TABLE, extra_terms="", **options):
    return lw.model(
        f"{RESPONSES[family]} ~ w + field(x, y){extra_terms}", table, family=family, **options
    )


def compute_log_densities(family, table, eta):
    if family == "poisson":
        return stats.poisson.logpmf(table["count"].to_numpy(), np.exp(eta))
    return special.log_expit((2 * table["yes"].to_numpy() - 1) * eta)


def sample_prior(family, table, params, rows=slice(None)):
    """Return quasi-random predictors from the prior, and the likelihood of `rows` at each."""
    matrix = build_covariance(table, params)
    eta = stats.qmc.MultivariateNormalQMC(compute_mean(table, params), matrix, seed=0).random(2**16)
    return eta, np.exp(compute_log_densities(family, table, eta)[:, rows].sum(axis=1))


@pytest.mark.parametrize("family", RESPONSES)
def test_the_methods_against_a_brute_force_integral(family):
    table, params = TABLE[:7], PARAMS | {"sd(field)": 1.5, "range": 0.5}
    exact = np.log(sample_prior(family, table, params)[1].mean())
    laplace, ep, sampled = (
        build_model(family, table).loglik(params, method)
        for method in ("laplace", "ep", "monte-carlo")
    )
    assert sampled.value == pytest.approx(exact, abs=0.02 + 3 * sampled.se)
    assert ep.value == pytest.approx(exact, abs=0.02)
    assert laplace.se == pytest.approx(abs(laplace.value - exact), rel=0.5, abs=0.01)


def test_expectation_propagation_reports_its_error():
    table, params = TABLE[:6], PARAMS | {"sd(field)": 4, "range": 1}
    exact = np.log(sample_prior("binomial", table, params)[1].mean())
    value, error = build_model("binomial", table).loglik(params, "ep")
    assert error == pytest.approx(abs(value - exact), rel=0.5)


@pytest.mark.parametrize("groups", ["", " + (1 | g)"])
@pytest.mark.parametrize("method", ["laplace", "ep"])
def test_complete_neighbourhoods_give_the_dense_likelihood(method, groups):
    params = PARAMS | ({"sd(Intercept|g)": 0.5} if groups else {})
    dense = build_model("poisson", extra_terms=groups).loglik(params, method)
    sparse = build_model("poisson", extra_terms=groups, neighbours=49).loglik(params, method)
    assert sparse == pytest.approx(dense, abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"neighbours": 5}])
@pytest.mark.parametrize("method", ["laplace", "ep", "pairwise"])
@pytest.mark.parametrize("family", ["poisson", "ordinal"])
def test_gradients(family, method, options):
    table = TABLE[:30].assign(count=np.minimum(TABLE["count"], 2))
    formula = "count ~ w + field(x, y, kernel='matern') + (1 | g)"
    likelihood = lw.model(formula, table, family=family, **options).likelihood(method)
    likelihood.tolerance, likelihood.level = 1e-6, 5
    x = likelihood.get_starts()[0].copy()
    x[likelihood.parameters.index("smoothness")] = 0
    assert_gradient(likelihood, x, step=1e-3, tolerance=3e-3)


@pytest.mark.parametrize("family", RESPONSES)
def test_the_pairwise_likelihood_sums_bivariate_integrals(family):
    table = TABLE[:5]
    pairs = [list(pair) for pair in combinations(range(5), 2)]
    expected = sum(np.log(sample_prior(family, table.iloc[p], PARAMS)[1].mean()) for p in pairs)
    value, error = build_model(family, table).loglik(PARAMS, "pairwise")
    assert error < 5e-3
    assert value == pytest.approx(expected, abs=5e-4 + 1.5 * error)


@pytest.mark.parametrize("family", RESPONSES)
def test_predictions_are_posterior_moments(family):
    table = TABLE[:8]
    params = PARAMS | {"range": 0.5}
    eta, weights = sample_prior(family, table, params, slice(7))
    fit = build_model(family, table[:7], method="laplace", fixed=params).fit()
    centre = np.average(eta[:, 7], weights=weights)
    link = fit.predict(table[7:], scale="link", interval="confidence").iloc[0]
    assert link["estimate"] == pytest.approx(centre, abs=0.02)
    assert link["se"] ** 2 == pytest.approx(
        np.average((eta[:, 7] - centre) ** 2, weights=weights), 0.05
    )
    means = (np.exp if family == "poisson" else special.expit)(eta[:, 7])
    assert fit.predict(table[7:]).iloc[0] == pytest.approx(
        np.average(means, weights=weights), rel=0.03
    )
    full = build_model(family, table, method="laplace", fixed=params).fit()
    assert full.predict(leave_out=True, scale="link").iloc[7] == pytest.approx(centre, abs=0.05)


def test_auto_avoids_spurious_laplace_maximum_on_binary_data():
    meuse, rng = lw.dataset("meuse"), np.random.default_rng(0)
    meuse["high"] = meuse["log_zinc"] + 0.3 * rng.standard_normal(len(meuse)) > 5.8
    binary = lw.model("high ~ sqrt_dist + field(x, y)", meuse, family="binomial")
    fit = binary.fit()
    assert (fit.method, fit.status) == ("ep", "ok")
    assert fit.params["sd(field)"] < 5 < 15 < binary.fit("laplace").params["sd(field)"]
    assert fit.loglik_se < 0.1


def test_laplace_reports_the_bias_of_its_estimates():
    table = simulate_field(250, params=TRUTH | {"Intercept": -1.5, "sd(field)": 1.5, "range": 0.1})
    approximate, fit = (build_model("poisson", table).fit(method) for method in ("laplace", "auto"))
    displacement = approximate.x - fit.x
    reported = float(approximate.notes[0].split("up to about ")[1].split()[0])
    assert reported == pytest.approx(
        np.max(np.abs(displacement) / np.diag(fit.working_covariance) ** 0.5), rel=0.4
    )
    assert fit.method == "ep"


def test_rows_at_one_site_share_one_value_of_the_field():
    halves = pd.concat([TABLE, TABLE.assign(count=TABLE["count"][::-1].to_numpy())])
    totals = TABLE.assign(count=halves.groupby(level=0)["count"].sum(), time=2)
    separate = build_model("poisson", halves).fit("laplace")
    combined = build_model("poisson", totals, " + offset(log(time))").fit("laplace")
    np.testing.assert_allclose(separate.params, combined.params, rtol=1e-3)
    assert len(separate.latent()) == len(TABLE)


def test_a_pairwise_fit_is_near_the_full_one_and_less_precise():
    table = simulate_field(150, params=TRUTH | {"range": 0.05})
    full = build_model("poisson", table).fit("laplace")
    pairwise = build_model("poisson", table, neighbours=3).fit("pairwise")
    assert ((pairwise.params - full.params).abs() < 1.5 * pairwise.se).all()
    assert (pairwise.se / full.se).between(0.7, 2).all()


def test_noiseless_thresholded_field_has_boundary_status():
    table = TABLE.assign(yes=TABLE["surface"] > 0.2)
    fit = build_model("binomial", table).fit()
    assert fit.status == "boundary"
    assert "cut at a threshold" in " ".join(fit.notes)
    assert ((fit.predict() > 0.5) == table["yes"]).all()


def test_a_field_at_the_limit_of_its_sd_gives_no_wald_intervals():
    table = TABLE[:40].assign(yes=TABLE["surface"] > 0.2)
    fit = build_model("binomial", table).fit()
    assert fit.params["sd(field)"] > 10
    assert fit.se.isna().all()
    assert fit.correction == "lr"
    assert fit.table()[["lower", "upper"]].isna().all(axis=None)
    assert np.isfinite(fit.holding({"sd(field)": 15}).se["w"])


def test_auto_reports_a_biased_approximation_and_its_remedy_works(monkeypatch):
    table = simulate_field(80, params=TRUTH | {"Intercept": -2, "sd(field)": 2, "range": 0.03})
    monkeypatch.setattr(latent_model, "_MAX_SAMPLED_LATENTS", 0)
    monkeypatch.setattr(latent_model, "_MAX_EP_LATENTS", 0)
    counts = build_model("poisson", table)
    automatic, remedy = counts.fit(), counts.fit("ep")
    assert (automatic.method, automatic.status) == ("laplace", "approximate")
    assert "method='ep'" in automatic.status_messages[0]
    assert remedy.status == counts.fit("laplace").status == "ok"


def test_a_term_for_each_binary_row_is_not_identified():
    table = TABLE[:30].assign(row=np.arange(30))
    fit = lw.fit("yes ~ w + field(x, y) + (1 | row)", table, family="binomial", method="ep")
    assert fit.status == "not-identified"


def test_frequency_weights_equal_repeated_rows():
    table = TABLE[:20].assign(share=lambda rows: 1 / (1 + np.exp(-rows["z"])), n=[1, 2] * 10)
    options = {"family": "beta", "method": "laplace", "fixed": {"range": 0.2, "phi": 20}}
    weighted = lw.fit("share ~ field(x, y)", table, frequency_weights="n", **options)
    repeated = lw.fit("share ~ field(x, y)", table.loc[table.index.repeat(table["n"])], **options)
    assert weighted.loglik == pytest.approx(repeated.loglik)


def test_interpolated_variability_matches_simulation_away_from_the_estimate():
    table = simulate_field(80, params=TRUTH | {"range": 0.08})
    fit = build_model("poisson", table, neighbours=3).fit("pairwise")
    direct = build_model("poisson", table, neighbours=3, calibration="estimate").likelihood(
        "pairwise"
    )
    x = fit.x + 0.5 * np.eye(4)[3]
    expected = direct.compute_variability(x).diagonal()
    assert fit.likelihood.compute_variability(x).diagonal() == pytest.approx(expected, rel=0.2)
    assert (fit.likelihood.calibration_point, direct.calibration_point) == ("null", "estimate")
    assert 10 <= fit.likelihood.residual_df < 100 < direct.residual_df
