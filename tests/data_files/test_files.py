import io
import sys

import numpy as np
import pandas as pd
import pytest

import likewise as lw
from likewise.data.files import read_table
from likewise.data.readers.cells import ReadOptions

CSV_TEXT = "id,site é,dose,income\n1,north,0.5,1200.5\n2,south,-1.25,15300\n3,north,,980\n"
TABLE = pd.DataFrame(
    {
        "id": [1, 2, 3],
        "site é": ["north", "south", "north"],
        "dose": [0.5, -1.25, np.nan],
        "income": [1200.5, 15300, 980],
    }
)
DECIMAL_COMMA_TEXT = CSV_TEXT.replace(",", ";").replace(".", ",")


def read_csv_text(tmp_path, text, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(path, ReadOptions(**options))


def assert_matches_expected_table(table):
    pd.testing.assert_frame_equal(table, TABLE, check_dtype=False, check_column_type=False)
    assert [table[name].dtype.kind in "if" for name in table] == [True, False, True, True]


VARIANTS = {
    "clean": CSV_TEXT,
    "windows": "\ufeff" + CSV_TEXT.replace("\n", "\r\n"),
    "tabs": CSV_TEXT.replace(",", "\t"),
    "decimal commas": DECIMAL_COMMA_TEXT,
    "tabs and decimal commas": DECIMAL_COMMA_TEXT.replace(";", "\t"),
    "semicolons and points": CSV_TEXT.replace(",", ";"),
    "declared separator": "sep=;\n" + DECIMAL_COMMA_TEXT,
    "title": "Trial of doses, 2024\n\n" + CSV_TEXT,
    "padded title": "Trial;;;\nSite:;north;;\n;;;\n" + DECIMAL_COMMA_TEXT,
    "blank rows": CSV_TEXT.replace("\n2", "\n\n,,,\n  \n2") + "\n\n",
    "padded cells": CSV_TEXT.replace(",", " , "),
    "trailing separator": CSV_TEXT.replace("\n", ",\n"),
    "row names": "".join(f"{k or ''},{line}\n" for k, line in enumerate(CSV_TEXT.splitlines())),
    "NA": CSV_TEXT.replace(",,", ",NA,"),
    "dot": DECIMAL_COMMA_TEXT.replace(";;", "; . ;"),
    "thousands": CSV_TEXT.replace("1200.5", '"1,200.5"').replace("15300", '"15,300"'),
    "thousands with points": DECIMAL_COMMA_TEXT.replace("1200", "1.200").replace("15300", "15.300"),
    "thousands with spaces": DECIMAL_COMMA_TEXT.replace("15300", "15\u00a0300"),
    "typeset minus": CSV_TEXT.replace("-", "\u2212"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_delimited_text_variants(tmp_path, name):
    assert_matches_expected_table(read_csv_text(tmp_path, VARIANTS[name]))


def test_other_formats(tmp_path, monkeypatch):
    TABLE.to_parquet(tmp_path / "t.parquet")
    assert_matches_expected_table(read_table(tmp_path / "t.parquet"))

    TABLE.rename(columns={"site é": "site"}).to_stata(tmp_path / "t.DTA", write_index=False)
    assert_matches_expected_table(read_table(tmp_path / "t.DTA").rename(columns={"site": "site é"}))

    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"Notes": ["none"]}).to_excel(book, sheet_name="About")
        TABLE.to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1, na_rep="NA")
        book.sheets["Data"]["A1"] = "Trial of doses"
    assert_matches_expected_table(read_table(tmp_path / "t.xlsx", ReadOptions(sheet="Data")))
    with pytest.raises(lw.DataError, match="Did you mean 'Data'"):
        read_table(tmp_path / "t.xlsx", ReadOptions(sheet="data"))

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(DECIMAL_COMMA_TEXT.encode())))
    assert_matches_expected_table(read_table("-"))


def test_dates_and_booleans(tmp_path):
    table = read_csv_text(tmp_path, "day;ill\n2024-02-28;TRUE\n2024-03-01;\n;false\n")
    assert (table.day[1] - table.day[0]).days == 2
    assert table.ill.dropna().tolist() == [True, False]


def test_options_resolve_ambiguous_formats(tmp_path):
    text = "a;b\n1;1.234\n2;12.500\n"
    with pytest.raises(lw.DataError, match=r"row 2 has '1\.234' in the column 'b', which may"):
        read_csv_text(tmp_path, text)
    assert read_csv_text(tmp_path, text, decimal=",").b.tolist() == [1234, 12500]
    assert read_csv_text(tmp_path, text, decimal=".").b.tolist() == [1.234, 12.5]
    with pytest.raises(lw.DataError, match="--encoding"):
        read_csv_text(tmp_path, CSV_TEXT.encode("cp1252"))
    assert_matches_expected_table(
        read_csv_text(tmp_path, CSV_TEXT.encode("cp1252"), encoding="cp1252")
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("income,dose\n", "no rows"),
        (CSV_TEXT.replace("0.5,", "0,5,", 1), "row 2 has more cells"),
        (CSV_TEXT + "Total,,-0.75,17480.5\n", "'Total', sums up"),
        (CSV_TEXT.replace(",,", ",lost,"), "'dose' holds numbers.*'lost'"),
        (DECIMAL_COMMA_TEXT.replace(";;", ";#DIV/0!;"), "'dose' holds numbers.*'#DIV/0!'"),
        (CSV_TEXT.replace("id", "dose"), "2 columns named 'dose'"),
    ],
)
def test_read_errors_name_the_cause(tmp_path, text, message):
    with pytest.raises(lw.DataError, match=message):
        lw.fit("income ~ dose", read_csv_text(tmp_path, text))


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.dta", "absent.csv"])
def test_a_damaged_or_missing_file(tmp_path, name):
    if "absent" not in name:
        (tmp_path / name).write_text(CSV_TEXT, encoding="utf-8")
    with pytest.raises(lw.DataError, match=name):
        read_table(tmp_path / name)


def test_a_no_break_space_is_a_space(tmp_path):
    (tmp_path / "sites.csv").write_text("site,y\nEast Bay,1\nEast\u00a0Bay,2\n", "utf-8")
    assert read_table(tmp_path / "sites.csv")["site"].tolist() == ["East Bay"] * 2
