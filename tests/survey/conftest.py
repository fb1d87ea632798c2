from pathlib import Path

import pandas as pd
import pytest

import likewise as lw


@pytest.fixture
def data():
    return pd.read_csv(Path(__file__).with_name("sample.csv"))


@pytest.fixture
def design(data):
    return lw.Design(data, strata="stratum", psu="psu", weights="w")
