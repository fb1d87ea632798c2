"""R's expressions in whole models: fitting, prediction, partitions and saved fits."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import likewise as lw
from likewise.data.formula.parser import parse_formula
from likewise.data.formula.records import format_term_label

FILES = Path(__file__).with_name("files")
EXPECTED_RESULTS = json.loads((FILES / "answers.json").read_text())


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=120), "z": rng.uniform(1, 5, 120)})
    table["s"], table["g"] = rng.random(120) < 0.5, rng.choice(list("abc"), 120)
    table["y"] = table["x"] + table["z"] + rng.normal(size=120)
    return table.assign(gappy=table["x"].mask(np.arange(120) % 5 == 0))


def fit_least_squares(y, *columns):
    return np.linalg.lstsq(np.column_stack([np.ones(len(y)), *columns]), y)[0]


@pytest.mark.parametrize("term", ["I(z > 3 & s)", "(z > 3 & s)", "!(z <= 3 | !s)"])
def test_comparisons_bind_tighter_than_logic(data, term):
    expected = fit_least_squares(data["y"], (data["z"] > 3) & data["s"])
    assert lw.fit(f"y ~ {term}", data).params.iloc[:-1].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("condition", ["z > 3 & s", "gappy > 0 | s", "is.na(gappy) & z > pi"])
def test_a_domain_holds_the_rows_where_its_condition_is_true(data, condition):
    x, z, s = data["gappy"], data["z"], data["s"]
    inside = {"z": (z > 3) & s, "g": (x > 0) | s, "i": x.isna() & (z > np.pi)}[condition[0]]
    estimate = lw.Design(data).subset(condition).mean("y").params.iloc[0]
    assert estimate == pytest.approx(data["y"][inside].mean())


def test_missing_values_that_a_term_handles_keep_their_rows(data, tmp_path):
    fit = lw.fit("y ~ is.na(gappy) + ifelse(is.na(gappy), mean(gappy, na.rm=TRUE), gappy)", data)
    x = data["gappy"]
    expected = fit_least_squares(data["y"], x.isna(), x.fillna(x.mean()))
    assert fit.nobs == 120
    assert fit.params.iloc[:-1].tolist() == pytest.approx(expected)
    fit.save(tmp_path / "fit.lw")
    prediction = lw.load(tmp_path / "fit.lw").predict({"gappy": [None]}).iloc[0]
    assert prediction == pytest.approx(expected @ [1, 1, x.mean()])
    assert lw.fit("y ~ I(is.na(gappy) & s | z > 3) + gappy", data).nobs == 96


def test_rows_outside_the_breaks_are_dropped_and_counted(data):
    fit = lw.fit("y ~ cut(z, c(2, 3, 5))", data)
    assert fit.nobs == (data["z"] > 2).sum()
    assert f"cut(z, c(2, 3, 5)): {(data['z'] <= 2).sum()}" in fit.notes[0]
    expected = [np.nan, data["y"][data["z"] > 3].mean()]
    assert fit.predict({"z": [1.5, 4]}).tolist() == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    "terms",
    [
        "cut(z, 3) + as.numeric(factor(g))",
        "relevel(factor(g), ref='b') + I(x > quantile(x, 0.3))",
        "cut(z, quantile(z), include.lowest=TRUE) + interaction(g, s)",
        "ns(pmax(x, 0), df=4) + ifelse(is.na(gappy), 0, scale(gappy))",
        "x + (1 | cut(z, 6))",
    ],
)
def test_training_state_is_kept_through_prediction_and_saving(data, terms, tmp_path):
    fit = lw.fit(f"y ~ {terms}", data)
    fit.save(tmp_path / "fit.lw")
    rows = data[data["g"] == "c"].head(2)
    expected = fit.predict()[rows.index].tolist()
    for each in (fit, lw.load(tmp_path / "fit.lw")):
        assert each.predict(rows).tolist() == pytest.approx(expected)


def test_partitions_learn_the_state_of_the_whole_table(data, monkeypatch):
    dask_frame = pytest.importorskip("dask.dataframe")
    monkeypatch.setattr("likewise.data.partitions.sources.is_large", lambda frame: True)
    formula = (
        "y ~ as.numeric(factor(g)) + cut(z, 3) + I(z > quantile(z, 0.3)) + ns(pmax(x, 0), df=4)"
        " + ifelse(is.na(gappy), mean(gappy), gappy):s + cut(x, c(-2, 1, 9))"
    )
    data = data.sort_values("g", ignore_index=True)
    fit, expected = lw.fit(formula, dask_frame.from_pandas(data, 3)), lw.fit(formula, data)
    assert fit.model.is_partitioned
    assert fit.notes == expected.notes
    assert fit.params.to_dict() == pytest.approx(expected.params.to_dict(), abs=1e-6)


@pytest.mark.parametrize("name", ["precedence", "knots", "unordered", "pairwise"])
def test_fits_saved_in_formula_version_1_keep_their_meaning(name, tmp_path):
    expected, loaded = EXPECTED_RESULTS[name], lw.load(FILES / f"{name}.lw")
    loaded.save(tmp_path / "again.lw")
    for fit in (loaded, lw.load(tmp_path / "again.lw")):
        np.testing.assert_allclose(
            fit.predict(EXPECTED_RESULTS["new"]), expected["predictions"], 1e-9
        )
        assert fit.model.fit().loglik == pytest.approx(expected["loglik"])
    interval = loaded.confint(loaded.params.index[1], method="profile").iloc[0, :2].tolist()
    assert interval == pytest.approx(expected["interval"], abs=1e-4)


def test_strata_may_be_in_interactions():
    formula = parse_formula("survival::Surv(t, d) ~ (a + b) * strata(g, h) + strata(g)")
    expected = ["Intercept", "a", "b", "a:strata(g, h)", "b:strata(g, h)"]
    assert list(map(format_term_label, formula.terms)) == expected
    assert format_term_label(formula.strata) == "g:h"


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("x + z > 3", r"needs I\("),
        ("!s + x", r"write I\(!x\)"),
        ("g %in% c('a')", r"write I\(g %in%"),
        ("x - strata(g)", "only be added"),
    ],
)
def test_terms_that_r_reads_surprisingly_are_refused(data, terms, message):
    with pytest.raises(lw.ModelError, match=message):
        lw.model(f"y ~ {terms}", data)


def add_grades(data):
    codes = np.digitize(data["y"], [2, 4])
    return data.assign(code=codes, grade=np.array(["low", "mid", "high"])[codes])


@pytest.mark.parametrize("response", ["grade", "unordered", "C(grade)", "factor(unordered)"])
def test_an_ordinal_response_with_no_order_is_refused(data, response):
    data = add_grades(data)
    data["unordered"] = data["grade"].astype("category")
    with pytest.raises(lw.DataError, match=r"order of the levels .*'high', 'low', 'mid'"):
        lw.model(f"{response} ~ x", data, family="ordinal")


@pytest.mark.parametrize(
    "response",
    ["ranked", "factor(code)", "factor(grade, c('low', 'mid', 'high'))", "cut(y, c(-9, 2, 4, 99))"],
)
def test_an_ordinal_response_keeps_its_declared_order(data, response):
    data = add_grades(data)
    data["ranked"] = pd.Categorical(data["grade"], ["low", "mid", "high"], ordered=True)
    expected = lw.fit("code ~ x", data, family="ordinal").params["x"]
    assert lw.fit(f"{response} ~ x", data, family="ordinal").params["x"] == pytest.approx(expected)


def test_only_an_enum_has_an_order_in_polars(data):
    polars = pytest.importorskip("polars")
    data = add_grades(data)
    table = polars.DataFrame({"x": data["x"].tolist(), "grade": data["grade"].tolist()})
    ranked = table.cast({"grade": polars.Enum(["low", "mid", "high"])})
    assert (
        lw.model("grade ~ x", ranked, family="ordinal").summary_metadata["Order"]
        == "low < mid < high"
    )
    with pytest.raises(lw.DataError, match="order of the levels"):
        lw.model("grade ~ x", table.cast({"grade": polars.Categorical}), family="ordinal")


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("outcome", "outcome = survived"),
        ("relevel(outcome, 'survived')", "= dead"),
        ("cbind(s, !s)", "counted by s"),
    ],
)
def test_the_success_is_stated(data, response, expected):
    data["outcome"] = np.where(data["s"], "dead", "survived")
    fit = lw.fit(f"{response} ~ x", data, family="binomial")
    assert fit.model.summary_metadata["Success"].endswith(expected)
    assert expected in fit.to_json()


def test_a_saved_fit_with_values_past_the_magnitude_limit_loads():
    fit = lw.load(Path(__file__).with_name("files") / "huge-covariate.lw")
    assert fit.predict().iloc[0] == pytest.approx(-0.1347238025)
