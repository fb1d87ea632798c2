"""Ties, rounded times, late entry, the reference for hazards, and interactions with strata."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import likewise as lw

FORMULA = "Surv(time, status) ~ x + f"
LATE_ENTRY_FORMULA = "Surv(start, time, status) ~ x + (1 | g)"
FRAILTY_OPTIONS = [
    {"family": "cox"},
    {"family": "cox", "frailty": "gamma"},
    {"family": "weibull"},
    {"family": "weibull", "frailty": "gamma"},
]


def fit_cox(formula, data, **options):
    return lw.fit(formula, data, family="cox", **options)


def test_heavy_ties_do_not_shrink_the_coefficient():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, 4000)
    years = np.ceil(rng.exponential(1 / (0.35 * np.exp(x))))
    fit = fit_cox("Surv(t, s) ~ x", {"t": np.minimum(years, 6), "s": years <= 6, "x": x})
    assert fit.model.summary_metadata["Ties"] == "Efron"
    assert fit.params["x"] == pytest.approx(1, abs=0.11)


@given(st.floats(1, 2030), st.sampled_from([1e-9, 1e-2, 1, 1e4]))
def test_times_that_differ_by_rounding_are_tied(origin, unit):
    rng = np.random.default_rng(0)
    start = rng.integers(0, 4, 80)
    exact = {"start": start, "time": start + rng.integers(1, 6, 80), "x": rng.normal(size=80)}
    exact["status"] = rng.random(80) < 0.8
    dates = origin + rng.random(80)
    rounded = {name: unit * (dates + exact[name] / 10 - dates) for name in ("start", "time")}
    formula = "Surv(start, time, status) ~ x"
    expected, fit = fit_cox(formula, exact), fit_cox(formula, exact | rounded)
    assert fit.loglik == pytest.approx(expected.loglik, abs=1e-9)
    times = np.arange(1, exact["time"].max() + 1)
    assert_allclose(fit.predict(above=unit * times / 10), expected.predict(above=times))


@pytest.mark.parametrize(
    "times", [1.7e9 + np.arange(40), np.geomspace(1e-9, 1e9, 40), 1e-12 * np.arange(1, 41)]
)
def test_distinct_times_are_not_tied(clinics, times):
    data = clinics[:40].assign(time=times)
    expected = fit_cox(FORMULA, data.assign(time=np.arange(40)))
    assert fit_cox(FORMULA, data).loglik == pytest.approx(expected.loglik)


def test_interval_of_zero_length_up_to_rounding_is_rejected(clinics):
    data = clinics.astype({"start": float})
    data.loc[0, ["start", "time"]] = 0.3, 0.1 + 0.2
    with pytest.raises(lw.DataError, match="differ only by rounding"):
        fit_cox("Surv(start, time, status) ~ x", data)


@pytest.mark.parametrize("options", FRAILTY_OPTIONS, ids=str)
def test_late_entry_with_a_frailty_requires_truncated(clinics, options):
    with pytest.raises(lw.ModelError, match=r"'g' needs truncated="):
        lw.model(LATE_ENTRY_FORMULA, clinics, **options)
    fits = [
        lw.fit(LATE_ENTRY_FORMULA, clinics, truncated=flag, **options) for flag in (False, True)
    ]
    assert [fit.status for fit in fits] == ["ok", "ok"]
    assert abs(fits[0].loglik - fits[1].loglik) > 0.01


@pytest.mark.parametrize("options", FRAILTY_OPTIONS, ids=str)
def test_split_rows_and_recurrent_events_are_not_late_entry(clinics, options):
    full = clinics.assign(start=0.0)
    middle = full.time / 3
    split = pd.concat([full.assign(time=middle, status=0), full.assign(start=middle + 1e-15)])
    expected = lw.fit(LATE_ENTRY_FORMULA, full, **options)
    assert lw.fit(LATE_ENTRY_FORMULA, split, **options).loglik == pytest.approx(
        expected.loglik, abs=1e-4
    )
    stop = clinics.groupby("g").time.cumsum()
    recurrent = clinics.assign(start=stop - clinics.time, time=stop)
    with_gaps = recurrent.assign(start=recurrent.start + 0.5 * (recurrent.start > 0))
    by_age = recurrent.assign(start=recurrent.start + recurrent.g, time=stop + recurrent.g)
    for data in (recurrent, with_gaps, by_age):
        assert lw.model(LATE_ENTRY_FORMULA, data, **options).nobs == 160
    with pytest.raises(lw.ModelError, match="truncated="):
        lw.model(
            LATE_ENTRY_FORMULA, split.assign(start=split.start + 1, time=split.time + 1), **options
        )


@pytest.mark.parametrize("terms", ["year + f", "year * f", "year + f + (1 | g)", "f + year:f"])
def test_a_covariate_far_from_zero_has_finite_predictions(clinics, terms, tmp_path):
    formula, data = f"Surv(time, status) ~ {terms}", clinics.assign(year=clinics.x + 2000)
    fit, near = fit_cox(formula, data), fit_cox(formula, data.assign(year=data.x))
    assert near.model.summary_metadata["Reference"] == "covariates of zero"
    predictions, expected = (item.predict(effects="zero") for item in (fit, near))
    assert (
        predictions.attrs["reference"]
        == fit.model.summary_metadata["Reference"]
        == "covariate means"
    )
    assert_allclose(predictions, expected / np.exp(np.log(expected).mean()), rtol=1e-4)
    assert np.isfinite(fit.predict(interval="confidence")).all(axis=None)
    assert np.isfinite(fit.means("f").table[["estimate", "se", "upper"]]).all(axis=None)
    assert_allclose(fit.predict(above=8), near.predict(above=8), rtol=1e-4)
    fit.save(tmp_path / "fit.lw")
    assert_allclose(lw.load(tmp_path / "fit.lw").predict(effects="zero"), predictions)


def test_an_offset_far_from_zero_has_finite_predictions(clinics):
    fit, near = (
        fit_cox(f"Surv(time, status) ~ f + offset(x + {origin})", clinics) for origin in (2000, 0)
    )
    assert fit.loglik == pytest.approx(near.loglik)
    assert_allclose(fit.predict(), near.predict() / np.exp(np.log(near.predict()).mean()))
    assert_allclose(fit.predict(above=8), near.predict(above=8))


@pytest.mark.parametrize("family", ["cox", "weibull"])
@pytest.mark.parametrize(
    ("levels", "event"), [((1, 2), "2"), ((0, 1), "1"), (("well", "dead"), "dead")]
)
def test_the_event_level_is_stated(clinics, family, levels, event):
    data = clinics.assign(outcome=np.array(levels)[clinics.status])
    fit = lw.fit("Surv(time, outcome) ~ x", data, family=family)
    assert fit.model.summary_metadata["Events"] == f"{clinics.status.sum()} (status {event})"
    assert fit.model.summary_metadata["Event"] == f"outcome is {event}"
    assert fit.to_json().count(f"outcome is {event}") == 1


@pytest.mark.parametrize("terms", ["", " + (1 | g)"])
def test_efron_ties_with_frequency_weights_and_clusters(clinics, terms):
    data = clinics.assign(count=1 + np.arange(160) % 3)
    repeated = data.loc[data.index.repeat(data["count"])].reset_index()
    fit = fit_cox(FORMULA + terms, data, frequency_weights="count")
    expected = fit_cox(FORMULA + terms, repeated)
    assert fit.loglik == pytest.approx(expected.loglik)
    assert_allclose(fit.robust(data.g).se, expected.robust(repeated.g).se, rtol=1e-4)
    options = {"above": 8, "interval": "confidence"}
    assert_allclose(fit.predict(**options), expected.predict(data, **options), rtol=1e-4)


def test_efron_ties_with_fractional_or_huge_weights(clinics):
    weights = 0.5 + np.arange(160) % 3
    expected = fit_cox(FORMULA, lw.Design(clinics.assign(w=weights), weights="w"))
    assert_allclose(fit_cox(FORMULA, clinics, frequency_weights=weights).params, expected.params)
    with pytest.raises(lw.LikewiseError, match="ties='breslow'"):
        fit_cox(FORMULA, clinics, frequency_weights=np.full(160, 10**9))


@pytest.mark.parametrize(
    ("terms", "separate_terms"),
    [
        ("x * strata(site)", "x"),
        ("x:strata(site)", "x"),
        ("(x + f) * strata(site)", "x + f"),
        ("I(x + 2000) * strata(site)", "x"),
    ],
)
def test_an_interaction_with_strata_equals_separate_fits(clinics, terms, separate_terms, tmp_path):
    fit = fit_cox(f"Surv(time, status) ~ {terms}", clinics)
    parts = [
        fit_cox(f"Surv(time, status) ~ {separate_terms}", rows, reference="mean")
        for _, rows in clinics.groupby("site")
    ]
    assert (fit.status, fit.df) == ("ok", sum(part.df for part in parts))
    assert fit.loglik == pytest.approx(sum(part.loglik for part in parts))
    assert fit.params.iloc[0] == pytest.approx(parts[0].params["x"], rel=1e-5)
    fit.save(tmp_path / "fit.lw")
    for options in ({}, {"above": 6, "interval": "confidence"}):
        expected = pd.concat([part.predict(**options) for part in parts]).sort_index()
        assert_allclose(lw.load(tmp_path / "fit.lw").predict(**options), expected, rtol=1e-4)
    assert "strata(site)" not in fit.anova("wald").index


OPTIONS = {
    "breslow": {"ties": "breslow"},
    "weights": {"frequency_weights": "count"},
    "fractional weights": {"frequency_weights": "fraction"},
    "gamma": {"frailty": "gamma", "terms": " + (1 | g)"},
    "truncated": {"truncated": True, "terms": " + (1 | g)", "entry": "start, "},
    "entry": {"entry": "start, "},
    "strata": {"strata": " + x:strata(site)"},
    "weibull": {"family": "weibull"},
    "mean": {"reference": "mean", "timefix": False},
    "fixed": {"fixed": {"x": 0.5}},
}


@pytest.mark.parametrize(("first", "second"), list(combinations(OPTIONS, 2)))
def test_option_pairs_fit_or_raise(clinics, first, second):
    data = clinics[:60].assign(count=1 + np.arange(60) % 2, fraction=0.5 + np.arange(60) % 2)
    options = {"family": "cox", **OPTIONS[first], **OPTIONS[second]}
    entry, terms, strata = (options.pop(name, "") for name in ("entry", "terms", "strata"))
    formula = f"Surv({entry}time, status) ~ x + f{terms}{strata}"
    refused = [{"weibull", name} for name in ("breslow", "strata", "mean")] + [{"gamma", "entry"}]
    if {first, second} in refused:
        with pytest.raises(lw.ModelError, match=r"ties|strata|reference|truncated"):
            lw.fit(formula, data, **options)
        return
    fit = lw.fit(formula, data, **options).robust(data.g)
    assert fit.status in ("ok", "boundary")
    assert fit.se["f[T.b]"] > 0
    assert np.isfinite(fit.predict(data[:2], above=5, interval="confidence")).all(axis=None)
    assert np.isfinite(fit.residuals()).all()
