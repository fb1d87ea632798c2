import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import likewise as lw

FORMULA = "Surv(start, time, status) ~ x + f + strata(site)"
NEW_ROWS = {"x": [0.0, 1.0], "f": ["a", "b"], "site": [0, 1]}


def test_proportional_hazards_as_in_cox_zph():
    fit = lw.fit(
        "Surv(time, status) ~ age + female", lw.dataset("kidney"), family="cox", ties="efron"
    )
    table = fit.check().tables["Proportional hazards"]
    assert_allclose(table["statistic"], [0.1063234, 11.10015, 12.21834], rtol=1e-5)
    assert list(table["df"]) == [1, 1, 2]
    assert [axes.get_title() for axes in fit.plot("schoenfeld").axes] == ["age", "female"]


def test_clustered_checks_and_bands_ignore_copies_of_rows(clinics):
    options = {"family": "cox", "ties": "breslow"}  # Under Efron's rule, copies are more ties.
    once = lw.fit(FORMULA, clinics, **options).robust(np.arange(160))
    copies = pd.concat([clinics] * 3, ignore_index=True)
    tripled = lw.fit(FORMULA, copies, **options).robust(np.arange(480) % 160)
    design = lw.Design(copies, psu=np.arange(480) % 160)
    tests = once.check().tables["Proportional hazards"]["statistic"]
    band = once.predict(NEW_ROWS, above=9, interval="confidence")["se"]
    # A design centres the scores of its units before squaring them.
    expected = {tripled: tests, lw.fit(FORMULA, design, **options): tests / (1 - tests / 159)}
    for fit, expected_band in expected.items():
        assert_allclose(
            fit.check().tables["Proportional hazards"]["statistic"], expected_band, rtol=1e-5
        )
        assert_allclose(
            fit.predict(NEW_ROWS, above=9, interval="confidence")["se"], band, rtol=1e-5
        )


def test_a_sandwich_band_is_the_infinitesimal_jackknife(clinics):
    data, options = clinics.iloc[:48], {"family": "cox", "ties": "breslow"}

    def survival(group):
        weighted = data.assign(w=1 + 1e-3 * (data.g == group))
        return lw.fit(FORMULA, weighted, frequency_weights="w", **options).predict(
            NEW_ROWS, above=9
        )

    influence = 1e3 * (np.array([survival(g) for g in range(12)]) - survival(-1).to_numpy())
    band = (
        lw.fit(FORMULA, data, **options)
        .robust(data.g)
        .predict(NEW_ROWS, above=9, interval="confidence")
    )
    assert_allclose(band["se"], np.sqrt(12 / 11 * (influence**2).sum(0)), rtol=5e-3)


def test_a_cox_median_is_where_the_curve_and_its_band_cross_a_half(clinics):
    fit = lw.fit(FORMULA, clinics, family="cox")
    row = pd.DataFrame(NEW_ROWS).tail(1)
    for side, time in fit.predict(row, quantile=0.5, interval="confidence").iloc[0].items():
        before, after = (
            fit.predict(row, above=t, interval="confidence") for t in (time - 0.5, time)
        )
        assert before[side].item() > 0.5 >= after[side].item()
    assert fit.predict({**NEW_ROWS, "x": [-9, -9]}, quantile=0.9).isna().all()


def test_weibull_quantiles_average_over_the_frailty(clinics):
    formula, new = "Surv(time, status) ~ x + (1 | g)", {"x": [0.5], "g": [99]}
    mixed = lw.fit(formula, clinics, family="weibull")
    frailty_fit = lw.fit(formula, clinics, family="weibull", frailty="lognormal")
    options = {"quantile": 0.3, "interval": "confidence"}
    one, other = (fit.predict(new, method="wald", **options) for fit in (mixed, frailty_fit))
    corrected = frailty_fit.predict(new, **options)
    assert (corrected.upper / corrected.lower > other.upper / other.lower).all()
    assert_allclose(one, other, rtol=2e-3)
    assert mixed.predict(new, above=one["estimate"].item()).item() == pytest.approx(0.7)


def test_a_plain_weibull_has_quantiles_and_a_curve_for_each_arm(clinics):
    fit = lw.fit("Surv(time, status) ~ f", clinics, family="weibull")
    median = (np.log(2) / np.exp(fit.params["Intercept"])) ** (1 / fit.params["shape"])
    assert fit.predict({"f": ["a"]}, quantile=0.5).item() == pytest.approx(median)
    assert fit.predict({"f": ["a"]}, above=[1, median]).iloc[0, 1] == pytest.approx(0.5)
    assert [line.get_label() for line in fit.plot("survival").axes[0].lines] == [
        "f = a",
        "f = b",
        "f = c",
    ]


def test_cox_accepts_events_at_time_zero(clinics):
    formula, early = "Surv(time, status) ~ x", clinics.assign(time=clinics.time - 1)
    fit, later = (lw.fit(formula, data, family="cox") for data in (early, clinics))
    assert early.time.min() == 0
    assert_allclose(fit.predict(NEW_ROWS, above=4), later.predict(NEW_ROWS, above=5))
    assert fit.bootstrap(replicates=20).se["x"] == pytest.approx(later.se["x"], rel=0.5)
