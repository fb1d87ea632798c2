"""Reference answers and their data.

Data that may not be redistributed are read from `shared` beside the checkout. A test that needs
them is skipped where that directory is absent.
"""

import json
from functools import cache
from importlib.resources import files
from pathlib import Path

import pandas as pd
import pytest

CASES = Path(__file__).resolve().parent / "cases"
SHARED = CASES.parents[2] / "shared"


def find_data_file(name):
    for directory in (CASES / "data", files("likewise.data") / "sets", SHARED / "data"):
        if (directory / name).exists():
            return directory / name
    pytest.skip(f"{name} may not be redistributed, and is not beside this checkout")


def table(name):
    return pd.read_csv(find_data_file(name))


@cache
def _read_cases(file):
    cases = json.loads(file.read_text("utf-8")) if file.exists() else []
    return {case["id"]: case for case in cases}


def case(group, name):
    for directory in (CASES, SHARED / "cases"):
        if name in (cases := _read_cases(directory / f"{group}.json")):
            return cases[name]
    if SHARED.exists():
        raise KeyError(f"{group}.json has no case {name!r}")
    pytest.skip(f"the data of {name} may not be redistributed, and are not beside this checkout")
