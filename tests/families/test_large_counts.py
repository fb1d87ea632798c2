"""Counts in the billions, values near the largest float, and binomial rows with no trials."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import likewise as lw
from likewise.distributions.families import large_counts
from likewise.distributions.families.family import Density, Family
from likewise.distributions.families.responses import Response

LARGE_FORMS = {
    "binomial": large_counts.LargeBinomial,
    "poisson": large_counts.LargePoisson,
    "negative_binomial": large_counts.LargeNegativeBinomial,
}
HERD_FORMULA = "cbind(incidence, size - incidence) ~ period"


@pytest.mark.parametrize("name", LARGE_FORMS)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    eta=st.floats(-8, 8),
    dispersion=st.sampled_from([0.0, 1e-9, 1e-3, 0.3, 20.0]),
    zeros=st.sampled_from([None, "inflated", "hurdle"]),
)
def test_saddle_point_form_equals_the_usual_one_on_small_counts(name, eta, dispersion, zeros):
    trials = np.array([3.0, 1, 7, 300]) if name == "binomial" else None
    response = Response("y", np.array([0.0, 1, 4, 250]), trials)
    family = Family.from_name(name, zeros=zeros)
    densities = (
        Density(family, response),
        Density(replace(family, kind=LARGE_FORMS[name]), response),
    )
    extras = {"s": np.array([dispersion]), "z": np.array([-1.0])}
    expected, actual = (density.at(np.full(4, eta), extras) for density in densities)
    np.testing.assert_allclose(
        actual[""] + densities[1].constants, expected[""] + densities[0].constants, 1e-9, 1e-9
    )
    for key in ("s", "ss") if name == "negative_binomial" else ():
        np.testing.assert_allclose(actual[key], expected[key], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("mean", [1e9, 1e12])
@pytest.mark.parametrize("terms", ["x", "x + (1 | g)"])
def test_negative_binomial_of_huge_counts_is_the_gamma_model(mean, terms):
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=200), np.arange(200) // 10
    eta = 0.3 * x + 0.5 * rng.normal(size=20)[g]
    data = {"y": rng.poisson(mean * rng.gamma(3, np.exp(eta) / 3)), "x": x, "g": g}
    fit = lw.fit(f"y ~ {terms}", data, family="negative_binomial")
    expected = lw.fit(f"y ~ {terms}", data, family="gamma", method=fit.method)
    assert fit.status == "ok"
    assert fit.loglik == pytest.approx(expected.loglik, abs=1e-4)
    np.testing.assert_allclose(fit.params, expected.params, rtol=1e-4)
    np.testing.assert_allclose(fit.se, expected.se, rtol=1e-3)


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_log_likelihood_of_huge_counts_is_the_normal_one(family):
    rng, trials = np.random.default_rng(0), 4e13
    y = rng.poisson(trials / 4, 50) if family == "poisson" else rng.binomial(int(trials), 0.25, 50)
    formula = "y ~ 1" if family == "poisson" else "cbind(y, n - y) ~ 1"
    fit = lw.fit(formula, {"y": y, "n": np.full(50, trials)}, family=family)
    variance = y.mean() * (1 if family == "poisson" else 1 - y.mean() / trials)
    expected = stats.norm.logpdf(y, y.mean(), np.sqrt(variance)).sum()
    assert (fit.status, fit.loglik) == ("ok", pytest.approx(expected, abs=1e-4))


@pytest.mark.parametrize(
    ("formula", "column"),
    [
        ("y ~ x", "x"),
        ("y ~ x", "y"),
        ("y ~ (x | g)", "x"),
        ("y ~ offset(x) + (1 | g)", "x"),
        ("y ~ x + field(u, v)", "y"),
        ("y ~ x + field(u, v)", "u"),
    ],
)
def test_a_value_near_the_largest_float_is_refused_by_name(formula, column):
    table = pd.DataFrame(np.random.default_rng(1).normal(size=(30, 4)), columns=list("xyuv"))
    table.loc[3, column] = 1e300
    with pytest.raises(lw.LikewiseError, match=rf"'{column}' holds 1e\+300"):
        lw.fit(formula, table.assign(g=np.arange(30) % 5))


def make_padded_herds():
    herds = lw.dataset("cbpp")
    empty = herds.assign(incidence=0, size=0, herd=herds["herd"].astype(str) + " (empty)")
    return herds, pd.concat([empty, herds.astype({"herd": str})], ignore_index=True)


@pytest.mark.parametrize("terms", ["", " + (1 | herd)"])
def test_rows_with_no_trials_are_dropped_and_counted(terms):
    herds, padded = make_padded_herds()
    expected, fit = (lw.fit(HERD_FORMULA + terms, t, family="binomial") for t in (herds, padded))
    assert (fit.nobs, fit.bic) == (56, pytest.approx(expected.bic))
    assert "Dropped 56 of 112 rows with no trials." in fit.notes
    assert list(fit.residuals().index) == list(range(56, 112))
    np.testing.assert_allclose(fit.residuals(), expected.residuals(), atol=1e-3)


@pytest.mark.parametrize("option", ["frequency_weights", "precision_weights"])
def test_rows_with_zero_weight_are_dropped_and_counted(option):
    table = lw.dataset("sleepstudy").assign(weight=lambda d: 1 * (d.Days > 0))
    fit = lw.fit("Reaction ~ Days + (1 | Subject)", table, **{option: "weight"})
    assert fit.nobs == len(fit.residuals()) == 162
    assert "Dropped 18 of 180 rows with zero weight." in fit.notes


def test_partitions_drop_rows_with_no_trials(monkeypatch):
    dask_frames = pytest.importorskip("dask.dataframe")
    monkeypatch.setattr("likewise.data.partitions.sources.MAX_COLLECTED_ROWS", 0)
    herds, padded = make_padded_herds()
    fit = lw.fit(HERD_FORMULA, dask_frames.from_pandas(padded, npartitions=3), family="binomial")
    assert fit.model.is_partitioned
    assert fit.bic == pytest.approx(lw.fit(HERD_FORMULA, herds, family="binomial").bic)
    assert "Dropped 56 of 112 rows with no trials." in fit.notes


def test_a_saved_recipe_without_the_option_keeps_rows_with_no_trials(tmp_path):
    fit = lw.fit(HERD_FORMULA, make_padded_herds()[1], family="binomial", keep_zero_trials=True)
    del fit.model.fixed.options["keep_zero_trials"]
    fit.save(tmp_path / "fit.lw")
    loaded = lw.load(tmp_path / "fit.lw")
    assert fit.nobs == loaded.nobs == 112
    pd.testing.assert_series_equal(loaded.predict(), fit.predict())
