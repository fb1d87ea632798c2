"""An untidy file gives the result of the clean one, or a message that names the cause."""

from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import likewise as lw
from likewise.data.files import read_table

SUFFIXES = [".csv", ".xlsx"]


def write_rows(rows, suffix):
    table, path = pd.DataFrame(rows, dtype=object), f"data{suffix}"
    (table.to_csv if suffix == ".csv" else table.to_excel)(path, index=False, header=False)
    return path


def list_rows(table):
    return [list(table), *table.to_numpy().tolist()]


def assert_same_fit(result, table, formula="y ~ x"):
    assert_allclose(result["loglik"], lw.fit(formula, table).loglik)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "footer",
    [
        [("Total", "sum")],
        [("Gesamt", "sum")],
        [(None, "sum")],
        [("Mean", "mean")],
        [("Sum", "sum"), ("SD", "std")],
    ],
)
def test_summary_rows_below(run_command, run_json, grouped, suffix, footer):
    extra = [[label, *grouped[["x", "y"]].agg(statistic).round(2)] for label, statistic in footer]
    for step in (1, -1):
        path = write_rows([row[::step] for row in list_rows(grouped) + extra], suffix)
        error = run_command("fit", path, "y ~ x", status=2).err
        assert "row 38" in error
        assert "--data-rows :37" in error
        assert_same_fit(run_json("fit", path, "y ~ x", "--data-rows", ":37"), grouped)


@pytest.mark.parametrize(("index", "summed"), [(1, slice(None)), (13, slice(12))])
def test_totals_above_and_subtotals(run_command, run_json, grouped, index, summed):
    rows = list_rows(grouped)
    rows.insert(index, ["North Total", *grouped[["x", "y"]][summed].sum()])
    path = write_rows(rows, ".csv")
    assert f"row {index + 1}, labelled" in run_command("fit", path, "y ~ x", status=2).err
    assert run_json("fit", path, "y ~ x", "--data-rows", ":")["nobs"] == 37


def test_data_that_resemble_summaries_are_read(run_json, grouped):
    grouped["g"] = ["Partial"] * 30 + ["Total"] * 5 + ["Average"]
    grouped["x"] = 2.0 ** np.arange(36)
    assert run_json("fit", write_rows(list_rows(grouped), ".csv"), "y ~ log(x) + g")["nobs"] == 36


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("units", [[None, "mg", "kg"], [None, None, "kg"], ["code", "-", "kg"]])
def test_a_row_of_units(run_command, run_json, grouped, suffix, units):
    rows = list_rows(grouped)
    path = write_rows([rows[0], units, *rows[1:]], suffix)
    assert "--data-rows 3:" in run_command("fit", path, "y ~ g + x", status=2).err
    assert_same_fit(run_json("fit", path, "y ~ x", "--data-rows", "3:"), grouped)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "cells",
    [
        ["5%", "10%"],
        ["$5", "$7.50"],
        ["\uff12", "3"],
        ["(5.1)", "3.2"],
        ["15/01/2024", "16/01/2024"],
        ["Jan 5, 2024", "Feb 5, 2024"],
        ["2024-02-30", "2024-02-28"],
        ["2024-01-01T10:00Z", "2024-01-01T10:00"],
        ["n.d.", "1", "2", "3"],
    ],
)
def test_formatted_measurements_are_refused_unless_labels(
    run_command, run_json, grouped, suffix, cells
):
    grouped["x"] = np.resize(cells, 36)
    path = write_rows(list_rows(grouped), suffix)
    error = run_command("fit", path, "y ~ x", status=2).err
    assert f"row 2 has {cells[0]!r} in the column 'x'" in error
    assert_same_fit(run_json("fit", path, "y ~ C(x)"), grouped, "y ~ C(x)")


def test_a_stray_word_in_a_dropped_row_makes_no_factor(run_command, run_json, grouped):
    rows = list_rows(grouped.assign(x=grouped.x.round()))
    path = write_rows([*rows, ["a", "lost", None]], ".csv")
    assert "row 38 has 'lost'" in run_command("fit", path, "y ~ x", status=2).err
    assert "x" in run_json("fit", path, "y ~ x", "--missing", "lost")["params"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_markers_of_missing_values_can_be_changed(run_json, grouped, suffix):
    grouped["g"] = grouped.g.replace("a", "NA")
    grouped.loc[1, "y"] = -99
    path = write_rows(list_rows(grouped), suffix)
    assert run_json("fit", path, "y ~ g")["nobs"] == 30
    options = ["--missing", "-99", "--not-missing", "NA"]
    assert_same_fit(run_json("fit", path, "y ~ g", *options), grouped.drop(1), "y ~ g")


def test_serial_numbers_are_not_taken_for_the_fitted_dates(run_command, grouped):
    lw.fit("y ~ t", grouped.assign(t=pd.date_range("2024-01-01", periods=36))).save("fit.lw")
    path = write_rows([["t"], [45292]], ".csv")
    assert "45292, but the fit used dates" in run_command("predict", "fit.lw", path, status=2).err


def test_times_with_utc_offsets(tmp_path):
    cells = ["2024-01-01T10:00:00Z", "2024-01-01 11:00+01:00", "2024-01-01 10:00:00 UTC"]
    (tmp_path / "data.csv").write_text("\n".join(["t", *cells]))
    assert (
        read_table(tmp_path / "data.csv", default_role="term").t.tolist()
        == [pd.Timestamp(cells[0])] * 3
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('a,"ok,1\nb,fine,2\nb,5" pipe,4\na,x,5\n', "row 2 opens a quote that joins 3 lines"),
        ('a,x,1\na,"ok,1\nb,5",4\n', "row 3 opens a quote that joins 2 lines"),
        ('a,x,1\na,"ok,1\nb,x,4\n', "row 3 opens a quote that is never closed"),
        ("a,x,1\n" * 300 + "a,x,1,5\n", "row 302 has more cells"),
        ("a,x\0,1\n", "line 2 has a NUL"),
    ],
)
def test_malformed_text(tmp_path, body, message):
    (tmp_path / "data.csv").write_text("g,note,y\n" + body)
    with pytest.raises(lw.DataError, match=message):
        read_table(tmp_path / "data.csv")


def test_quoted_line_breaks_and_inner_quotes_are_read(tmp_path):
    (tmp_path / "data.csv").write_text('g,note,y\na,"one,\n""two""",1\nb,5" pipe,2\n')
    assert read_table(tmp_path / "data.csv").note.tolist() == ['one,\n"two"', '5" pipe']


@pytest.mark.parametrize("delimiter", "\t;|")
def test_an_ambiguous_number_matters_only_in_a_numeric_column(run_command, run_json, delimiter):
    text = "n,g,y\n1.234,1.10,1\n987,1.1,2\n12.500,1.10,4\n3,1.1,3\n"
    Path("data.txt").write_text(text.replace(",", delimiter))
    assert "--decimal" in run_command("fit", "data.txt", "y ~ n + C(g)", status=2).err
    assert run_json("fit", "data.txt", "y ~ C(g)")["nobs"] == 4


def test_numbers_and_errors_in_a_sheet(tmp_path):
    book = openpyxl.Workbook()
    for row in (["x", "z"], [1.125, "1,5"], ["3", "2,5"], ["#DIV/0!", "4,25"], [4.625, "#N/A"]):
        book.active.append(row)
    book.save(tmp_path / "data.xlsx")
    expected = [[1.125, 1.5], [3, 2.5], [np.nan, 4.25], [4.625, np.nan]]
    assert_allclose(read_table(tmp_path / "data.xlsx"), expected)


@pytest.mark.parametrize("notes", [["About"], ["About", "Exported in March"]])
def test_data_on_a_later_sheet(run_command, run_json, grouped, notes):
    book = openpyxl.Workbook()
    for note in notes:
        book.active.append([note])
    sheet = book.create_sheet("Trial")
    for row in list_rows(grouped):
        sheet.append(row)
    book.save("data.xlsx")
    error = run_command("fit", "data.xlsx", "y ~ x", status=2).err
    assert "--sheet selects another of 'Trial'" in error
    assert_same_fit(run_json("fit", "data.xlsx", "y ~ x", "--sheet", "Trial"), grouped)


def test_an_undetected_header_or_delimiter_can_be_stated(run_command, run_json, grouped):
    Path("data.txt").write_text("From the trial\n" + grouped.to_string(index=False))
    error = run_command("fit", "data.txt", "y ~ x", status=2).err
    assert "(--header-row)" in error
    assert "(--delimiter)" in error
    options = ["--delimiter", "space", "--header-row", "2"]
    assert_same_fit(run_json("fit", "data.txt", "y ~ x", *options), grouped)


def test_stata_labels_and_missing_text(run_json, predict_file, grouped):
    table = grouped.assign(age=np.arange(54, 90), q=np.arange(36) % 3, g=grouped.g.replace("a", ""))
    labels = {"age": {89: "89 or older"}, "q": {0: "yes", 1: "other", 2: "other"}}
    table.to_stata("data.dta", write_index=False, value_labels=labels)
    result = run_json("fit", "data.dta", "y ~ age + q + g", "--save", "fit.lw")
    assert list(result["params"])[1:4] == ["age", "q[T.other (1)]", "q[T.other (2)]"]
    expected = lw.fit("y ~ age + C(q) + g", table[table.g != ""])
    assert_allclose(result["loglik"], expected.loglik)
    assert_allclose(predict_file("fit.lw", "data.dta")[-2:], expected.predict(table[-2:]))


def test_a_stored_index_is_a_column(tmp_path, grouped):
    grouped.set_index("g").to_parquet(tmp_path / "data.parquet")
    pd.testing.assert_frame_equal(read_table(tmp_path / "data.parquet"), grouped)
