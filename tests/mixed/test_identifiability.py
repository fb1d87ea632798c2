"""Ridges in the likelihood, and likelihoods with several maxima."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import likewise as lw


def make_table(seed=1, row_count=120):
    rng, row = np.random.default_rng(seed), np.arange(row_count)
    g, x = row // 4, rng.normal(size=row_count)
    y = x + rng.normal(size=row_count) + rng.normal(size=row_count)[g]
    return pd.DataFrame({"y": y, "x": x, "row": row, "g": g, "pair": row // 2}).assign(
        alias=g,
        arm=g % 2,
        side=row % 2,
        visit=(row % 4).astype(str),
        success=y > 0,
        grade=np.digitize(y, [-1, 0, 1]),
        events=rng.poisson(np.exp(y / 2)),
    )


TABLE = make_table()


@pytest.mark.parametrize(
    ("formula", "options", "identified_formula", "undetermined"),
    [
        ("y ~ x + (1 | row)", {}, "y ~ x", "sd|sigma"),
        ("y ~ x + (side | pair)", {}, None, "sd|cor|sigma"),
        ("y ~ x + (0 + visit | g)", {"reml": True}, None, "sd|cor|sigma"),
        ("y ~ x + ar1(side | pair)", {}, None, "sd|rho|sigma"),
        ("y ~ x + (arm | g)", {}, None, r"sd\(arm|cor"),
        ("events ~ x + (1 | g) + (1 | alias)", {"family": "poisson"}, "events ~ x + (1 | g)", "sd"),
        ("success ~ visit + (1 | row)", {"family": "binomial"}, "success ~ visit", "."),
        ("success ~ x + (1 | row) + (1 | g)", {"family": "binomial"}, None, "."),
        ("grade ~ x + (1 | row)", {"family": "ordinal"}, None, "."),
    ],
)
def test_a_ridge_is_named_and_not_counted(formula, options, identified_formula, undetermined):
    fit = lw.fit(formula, TABLE, **options)
    is_undetermined = fit.params.index.str.match(undetermined)
    assert (fit.status, fit.df) == ("not-identified", len(fit.params) - 1)
    assert list(fit.se.isna()) == list(is_undetermined)
    assert fit.params.index[is_undetermined][0] in fit.notes[0]
    if identified_formula:
        expected = lw.fit(identified_formula, TABLE, **options)
        assert fit.aic == pytest.approx(expected.aic, abs=2e-3)
        for name in fit.se.dropna().index:
            assert fit.se[name] == pytest.approx(expected.se[name], rel=1e-3)


@settings(max_examples=6, derandomize=True, deadline=None)
@given(seed=st.integers(0, 1000), scale=st.sampled_from([1e-6, 1.0, 1e6]))
def test_saturated_covariance_has_the_aic_of_the_multivariate_normal(seed, scale):
    table = make_table(seed, 80).assign(y=lambda d: scale * (d.y - d.x), g=lambda d: d.row % 40)
    table["side"] = table.row // 40
    table["y"] += scale * 2 * np.random.default_rng(seed).normal(size=40)[table.g]
    wide = table.y.to_numpy().reshape(2, 40).T
    loglik = stats.multivariate_normal(wide.mean(0), np.cov(wide.T, ddof=0)).logpdf(wide).sum()
    fit = lw.fit("y ~ side + (side | g)", table)
    assert (fit.status, fit.aic) == ("not-identified", pytest.approx(10 - 2 * loglik, abs=1e-4))


def test_reml_cannot_determine_a_variance_that_the_fixed_terms_absorb():
    fit = lw.fit("y ~ C(g) + (1 | g)", TABLE[:12], reml=True)
    assert (fit.status, fit.df) == ("not-identified", 4)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + (1 | row)", {"fixed": {"sigma": 0.5}}),
        ("success ~ x + (1 | row)", {"family": "binomial", "fixed": {"sd(Intercept|row)": 1}}),
        ("success ~ x + (1 | pair)", {"family": "binomial"}),
        ("events ~ x + (1 | row)", {"family": "poisson"}),
    ],
)
def test_similar_identified_models_are_not_flagged(formula, options):
    fit = lw.fit(formula, TABLE, **options)
    assert (fit.status, fit.df) == ("ok", len(fit.params) - len(fit.fixed))


def test_a_ridge_that_ends_on_a_bound_is_found_in_a_numpyro_model():
    import numpyro
    import numpyro.distributions as dist

    def model(data):
        intercept = numpyro.param("intercept", 0.5)
        sd = numpyro.param("sd", 1.0, constraint=dist.constraints.positive)
        with numpyro.plate("rows", 120):
            effect = numpyro.sample("effect", dist.Normal(0, sd))
            numpyro.sample("y", dist.Bernoulli(logits=intercept + effect), obs=data["y"])

    y = 1 * (np.arange(120) < 83)
    fit = lw.fit(model, {"y": y})
    assert (fit.status, fit.df) == ("not-identified", 1)
    assert fit.loglik == pytest.approx(stats.bernoulli(y.mean()).logpmf(y).sum(), abs=1e-4)
    assert fit.se.isna().all()


def make_slope_data(seed):
    rng = np.random.default_rng(seed)
    group_count = int(rng.integers(5, 14))
    g = np.repeat(range(group_count), rng.integers(2, 9, group_count))
    x = rng.gamma(0.6, 1, len(g)) * np.exp(rng.normal(0, 1, group_count))[g]
    intercepts, slopes = rng.normal(0, 0.7, group_count), rng.normal(0, 0.3, group_count)
    return {"y": intercepts[g] + slopes[g] * x + rng.standard_t(4, len(g)), "x": x, "g": g}


def search_dense_likelihood(data, is_correlated):
    """Return the highest log-likelihood among rank-one covariances, by a refined grid search."""
    design, y = np.column_stack([np.ones(len(data["x"])), data["x"]]), data["y"]
    same_group = np.equal.outer(data["g"], data["g"])

    def compute_deviance(point):
        factor = point**3  # The grid is then finer near zero.
        loading = design @ factor if is_correlated else design[:, 1] * factor[1]
        root = np.linalg.cholesky(np.eye(len(y)) + same_group * np.outer(loading, loading))
        whitened = np.linalg.solve(root, np.column_stack([design, y]))
        variance = np.linalg.lstsq(whitened[:, :2], whitened[:, 2])[1][0] / len(y)
        return len(y) * (np.log(2 * np.pi * variance) + 1) + 2 * np.log(root.diagonal()).sum()

    return -optimize.brute(compute_deviance, [(0, 2), (-2, 2)], Ns=33, full_output=True)[1] / 2


@pytest.mark.parametrize(("seed", "bar"), [(34, "|"), (25, "||")])
def test_random_slopes_on_few_rows_reach_the_highest_maximum(seed, bar):
    data = make_slope_data(seed)
    expected = search_dense_likelihood(data, is_correlated=bar == "|")
    loglik = lw.fit(f"y ~ x + (x {bar} g)", data).loglik
    assert loglik == pytest.approx(expected, abs=1e-3)


def test_a_well_determined_fit_gets_no_further_starts():
    fit = lw.fit("Reaction ~ Days + (Days | Subject)", lw.dataset("sleepstudy"))
    assert not fit.likelihood.propose_starts(fit.x, fit.working_covariance).size


def test_student_regression_reaches_the_highest_maximum():
    # Least squares and a level line both lie nearer the smaller of two crossing sets of points.
    x = np.r_[np.linspace(-1, 1, 17), -4, -3.5, -3, 3, 3.5, 4]
    y = np.where(np.arange(23) < 17, 2 * x, -0.3 * x) + np.random.default_rng(0).normal(0, 0.1, 23)
    fit = lw.fit("y ~ x", {"x": x, "y": y}, family="student_t", fixed={"df": 1})
    slopes, scales = np.linspace(-1, 3, 81)[:, None, None], np.geomspace(0.03, 3, 40)[:, None]
    assert fit.loglik >= stats.cauchy.logpdf(y, slopes * x, scales).sum(axis=-1).max()
    assert fit.params["x"] == pytest.approx(2, abs=0.2)
