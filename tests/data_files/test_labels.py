"""Labels that look like numbers keep their identity in every reader, fit and saved file."""

import csv
import datetime as dt
import io
import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from dateutil import tz
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pyarrow import parquet

import likewise as lw
from likewise.data.files import read_table
from likewise.data.formula.factors import format_level

FORMULA = "y ~ x + (1 | g)"
LONG_IDS = [12345678901234567 + offset for offset in range(6)]
LABELS = {
    "padded": ["002", "02", "2", "010", "10", "0"],
    "decimal": ["1.1", "1.10", "1.100", "1.2", "1.20", "1e1"],
    "long": [str(number) for number in LONG_IDS],
}
RELEASE_DIRECTORY = Path(__file__).with_name("release_0_1_0")
RELEASE_CASES = json.loads((RELEASE_DIRECTORY / "predictions.json").read_text())
WRITERS = {
    ".csv": lambda table, path: table.to_csv(path, index=False),
    ".tsv": lambda table, path: table.to_csv(path, index=False, sep="\t", decimal=","),
    ".xlsx": lambda table, path: table.to_excel(path, index=False),
    ".dta": lambda table, path: table.to_stata(path, write_index=False),
    ".parquet": lambda table, path: table.to_parquet(path),
}


def relabel(table, labels):
    return table.assign(g=table.g.map(dict(zip("abcdef", labels, strict=True))))


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("kind", LABELS)
def test_files_give_the_fit_of_plain_labels(run_json, predict_file, grouped, kind, suffix):
    grouped.loc[7, "g"] = None
    expected, table = lw.fit(FORMULA, grouped), relabel(grouped, LABELS[kind])
    WRITERS[suffix](table, path := f"data{suffix}")
    assert_allclose(run_json("fit", path, FORMULA, "--save", "fit.lw")["loglik"], expected.loglik)
    for rows in ([2], [0, 1, 5]):
        WRITERS[suffix](table.iloc[rows], path)
        assert_allclose(predict_file("fit.lw", path), expected.predict(grouped.iloc[rows]), 1e-6)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ C(g)", []),
        ("y ~ I(g == '{}')", []),
        ("y ~ x", ["--cluster", "g"]),
        ("y ~ x", ["--psu", "g"]),
        ("y ~ x", ["--strata", "g"]),
        ("y ~ x", ["--domain", "g != '{}'"]),
        ("y ~ x", ["--dispersion", "~ C(g)"]),
        ("y ~ x + strata(g)", ["--family", "cox"]),
    ],
)
def test_each_use_as_a_label(run_json, grouped, formula, options):
    errors = []
    for labels in ("abcdef", LABELS["decimal"]):
        relabel(grouped, labels).to_csv("data.csv", index=False)
        arguments = [argument.format(labels[1]) for argument in (formula, *options)]
        errors.append(list(run_json("fit", "data.csv", *arguments)["se"].values()))
    assert_allclose(*errors, rtol=1e-5)


def test_numeric_labels_are_ordered_by_value_and_a_term_is_a_number(run_json, grouped):
    relabel(grouped, ["10.0", "2.0", "0.50"] * 2).to_csv("data.csv", index=False)
    names = list(run_json("fit", "data.csv", "y ~ C(g, ref=2)")["params"])
    assert [name.partition("[")[2] for name in names[1:3]] == ["T.0.50]", "T.10.0]"]
    for formula in ("y ~ g", "y ~ g + (1 | g)"):
        assert "g" in run_json("fit", "data.csv", formula)["params"]


INTEGER_PARTS = st.one_of(st.integers(-2, 2), st.integers(10**17, 10**17 + 2))
NUMERIC_CELLS = st.builds(
    "{:0{}}{}".format, INTEGER_PARTS, st.integers(1, 2), st.sampled_from(["", ".0", ".1", ".10"])
)


@given(st.lists(NUMERIC_CELLS, min_size=1))
def test_distinct_cells_are_distinct_labels(tmp_path_factory, cells):
    path = tmp_path_factory.mktemp("labels") / "data.csv"
    path.write_text("g,z\n" + "".join(f"{cell},a\n" for cell in [*cells, ""]))
    labels = [format_level(label) for label in read_table(path, default_role="label").g.dropna()]
    assert pd.factorize(np.array(labels))[0].tolist() == pd.factorize(np.array(cells))[0].tolist()


@pytest.mark.parametrize("formula", [FORMULA, "y ~ x + (1 | g:h)", "y ~ x + C(g)"])
def test_a_number_matches_the_label_that_it_was_read_from(grouped, formula):
    grouped["h"] = "z"
    expected = lw.fit(formula, grouped).predict(grouped[:6])
    spellings = [relabel(grouped, [f"00{k}" for k in range(6)]), relabel(grouped, range(6))]
    for training, new in (spellings, spellings[::-1]):
        assert_allclose(lw.fit(formula, training).predict(new[:6]), expected, 1e-6)


def test_new_groups_do_not_change_known_ones(run_command, predict_file, grouped):
    expected = lw.fit(FORMULA, grouped).predict({"g": ["c", "new", "new"], "x": [1, 1, 1]})
    for labels, new in ((range(6), "002 new 9"), ([f"1.{k}" for k in range(6)], "1.2 1.20 1.10")):
        relabel(grouped, labels).to_csv("data.csv", index=False)
        run_command("fit", "data.csv", FORMULA, "--save", "fit.lw", "--json")
        Path("new.csv").write_text("g,x\n" + "".join(f"{label},1\n" for label in new.split()))
        assert_allclose(predict_file("fit.lw", "new.csv"), expected, 1e-6)


def test_labels_that_were_already_rounded_are_refused(run_command, grouped):
    with pytest.raises(lw.DataError, match=r"may be the label '1\.1' or '1\.10'"):
        lw.fit(FORMULA, relabel(grouped, LABELS["decimal"])).predict({"g": [1.1], "x": [0]})
    with pytest.raises(lw.DataError, match=r"'g' holds labels.*float64"):
        lw.fit(FORMULA, relabel(grouped, map(float, LONG_IDS)))
    relabel(grouped, [f"1.2345{k}E+16" for k in range(6)]).to_csv("data.csv", index=False)
    assert "row 2 has '1.23450E+16'" in run_command("fit", "data.csv", FORMULA, status=2).err


def write_parquet(columns, path):
    parquet.write_table(pa.table(columns), path)
    return path


@pytest.mark.parametrize(
    "convert",
    [
        lambda columns, _: columns,
        lambda columns, _: pl.DataFrame(columns),
        lambda columns, _: pl.LazyFrame(columns),
        lambda columns, _: pa.table(columns),
        lambda columns, _: columns | {"g": pd.array(columns["g"])},
        lambda columns, _: columns | {"g": [g and Decimal(g) for g in columns["g"]]},
        lambda columns, _: columns | {"g": np.ma.masked_equal([g or 0 for g in columns["g"]], 0)},
        lambda columns, directory: read_table(write_parquet(columns, directory / "a.parquet")),
        lambda columns, directory: write_parquet(columns, directory / "a.parquet").parent,
    ],
)
def test_long_integers_with_a_gap(grouped, tmp_path, convert):
    columns = relabel(grouped, LONG_IDS).to_dict("list")
    columns["g"][7] = grouped.loc[7, "g"] = None
    expected, data = lw.fit(FORMULA, grouped), convert(columns, tmp_path)
    lw.fit(FORMULA, data).save(tmp_path / "fit.lw")
    assert_allclose(lw.load(tmp_path / "fit.lw").predict(data), expected.predict(grouped), 1e-6)


def test_partition_keys(grouped, tmp_path):
    table = relabel(grouped, LABELS["padded"]).assign(year=2019 + np.arange(36) // 12)
    table.set_index("x").to_parquet(tmp_path, partition_cols=["year", "g"])
    expected = lw.fit("y ~ x + year + (1 | g)", table).params
    pd.testing.assert_series_equal(lw.fit("y ~ x + year + (1 | g)", tmp_path).params, expected)


def test_a_partition_that_lacks_a_column_is_named(grouped, tmp_path):
    grouped.to_parquet(tmp_path / "0.parquet")
    grouped.rename(columns={"x": "X"}).to_parquet(tmp_path / "1.parquet")
    with pytest.raises(lw.DataError, match=r"1\.parquet lacks the column 'x'"):
        lw.fit("y ~ x", tmp_path)


def test_keep_copies_cells_as_written(run_command, run_json, grouped):
    lw.fit("y ~ x", grouped).save("fit.lw")
    rows = [["007", "1.50"], ["NA", "-2"], [str(LONG_IDS[0]), "3e0"], ["", "NA"]]
    Path("new.csv").write_text("id,x\n" + "".join(f"{a},{b}\n" for a, b in rows))
    arguments = ["predict", "fit.lw", "new.csv", "--keep", "id", "--keep", "x"]
    assert [row[:2] for row in csv.reader(io.StringIO(run_command(*arguments).out))][1:] == rows
    assert run_json(*arguments)["predictions"][0]["id"] == "007"

    book = openpyxl.Workbook()
    for row in (["id", "x"], [7, 1.5]):
        book.active.append(row)
    book.active["A2"].number_format = "000"
    book.save("new.xlsx")
    assert "\n007," in run_command("predict", "fit.lw", "new.xlsx", "--keep", "id").out


def test_totals_and_graphs_match_the_labels_of_the_data(run_json, grouped):
    def fit_with_labels(labels):
        table = relabel(grouped, labels)
        table.to_csv("data.csv", index=False)
        counts = "".join(f"g;{label};{k + 1}.200\n" for k, label in enumerate(labels))
        Path("totals.csv").write_text("variable;level;total\n" + counts)
        table[:6].to_csv("sites.csv", index=False)
        pd.DataFrame({"a": labels[1:], "b": labels[:-1]}).to_csv("graph.csv", index=False)
        table.to_excel("data.xlsx", index=False)
        survey = run_json("fit", "data.xlsx", "y ~ 1", "--totals", "totals.csv", "--decimal", ",")
        lattice = run_json("fit", "sites.csv", "y ~ neighbours(g)", "--graph", "graph.csv")
        return [survey["params"]["Intercept"], *lattice["params"].values()]

    expected = fit_with_labels(list("abcdef"))
    means = grouped.groupby("g").y.mean()
    assert_allclose(expected[0], np.average(means, weights=1200 + 1000 * np.arange(6)))
    assert_allclose(fit_with_labels(LABELS["padded"]), expected, 1e-6)


def test_curve_ids_and_classes(run_json):
    time, rng = np.linspace(0, 1, 12), np.random.default_rng(0)
    shapes = {"1.1": np.sin(6 * time), "1.10": time**2}
    curves = [
        {"curve": name, "kind": kind, "time": time, "z": shapes[kind] + rng.normal(0, 0.03, 12)}
        for name, kind in zip(LABELS["padded"], [*shapes] * 3, strict=True)
    ]
    pd.concat(map(pd.DataFrame, curves)).to_csv("train.csv", index=False)
    pd.DataFrame(curves[1]).to_csv("test.csv", index=False)
    result = run_json("classify", "train.csv", "test.csv", "--label", "kind")
    assert (result["curves"], result["predictions"], result["accuracy"]) == (["02"], ["1.10"], 1)


@pytest.mark.parametrize("name", RELEASE_CASES)
def test_files_of_release_0_1_0_predict_the_same(predict_file, name):
    Path("new.csv").write_text(RELEASE_CASES[name]["new_rows"])
    predictions = predict_file(RELEASE_DIRECTORY / f"{name}.lw", "new.csv")
    assert_allclose(predictions, RELEASE_CASES[name]["expected"], 1e-6)


@pytest.mark.parametrize(
    "zone",
    [
        tz.tzutc(),
        tz.tzoffset(None, -12600),
        tz.gettz("Europe/Berlin"),
        tz.tzlocal(),
        dt.timezone(dt.timedelta(hours=2), "Station time"),
        "America/New_York",
    ],
)
def test_time_zones_are_saved(grouped, tmp_path, zone):
    grouped["t"] = pd.date_range("2024-03-01", periods=36, tz=zone)
    lw.fit("y ~ t", grouped).save(tmp_path / "fit.lw")
    loaded = lw.load(tmp_path / "fit.lw").model.table.t
    assert [t.isoformat() for t in loaded] == [t.isoformat() for t in grouped.t]


def test_numbers_that_dask_turned_into_text_are_refused(grouped):
    dd = pytest.importorskip("dask.dataframe")
    table = grouped.assign(year=(2019 + np.arange(36) // 12).astype(object))
    frame = dd.from_pandas(table, 2)
    with pytest.raises(lw.DataError, match=r"as\.numeric\(year\)"):
        lw.fit("y ~ year", frame)
    assert_allclose(lw.fit("y ~ as.numeric(year)", frame).params, lw.fit("y ~ year", table).params)
    assert len(lw.fit("y ~ C(year)", frame).params) == 4
