from importlib.resources import files
from typing import get_args

import pytest

import likewise as lw
from likewise.data.embedded import DatasetName


def test_every_embedded_file_is_a_documented_choice():
    paths = (files("likewise.data") / "sets").iterdir()
    expected = {path.name.removesuffix(".csv") for path in paths if path.name.endswith(".csv")}
    assert set(get_args(DatasetName)) == expected
    assert all(f'"{name}"' in lw.dataset.__doc__ for name in expected)


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(lw.DataError, match="Did you mean 'sleepstudy'"):
        lw.dataset("sleepstudi")
