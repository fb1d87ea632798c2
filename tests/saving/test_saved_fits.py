"""Saved fits: old files stay readable, and forged ones do no harm.

Run as a script, with `tests` on PYTHONPATH, this adds a file for each kind that has none.
"""

import copy
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from model_kinds import FUNCTIONS, KINDS

import likewise as lw
from likewise.data.archive import read_archive, write_archive

FILES = Path(__file__).with_name("files")
SENTINEL_NAME = "sentinel-for-a-forged-file"
opened_paths = []


def record_opened_paths(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and SENTINEL_NAME in str(arguments[0]):
        opened_paths.append(arguments[0])


sys.addaudithook(record_opened_paths)


def collect_results(fit):
    """What a user would get from a fit, as one column of numbers."""
    results = {"params": fit.params, "se": fit.se, "loglik": pd.Series([fit.loglik])}
    results["interval"] = fit.confint(fit.params.index[0], method="profile").iloc[0][
        ["lower", "upper"]
    ]
    with suppress(lw.NotApplicableError):
        results["predictions"] = pd.Series(fit.predict().to_numpy().ravel()[:4])
    return {
        f"{label} {k}": float(v) for label, values in results.items() for k, v in values.items()
    }


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_of_each_kind_loads_with_the_same_results(kind):
    expected = pd.read_csv(FILES / "answers.csv", index_col=["kind", "what"]).value[kind]
    loaded = lw.load(FILES / f"{kind}.lw", FUNCTIONS.get(kind))
    # The interval of a simulated calibration may move with its random numbers.
    rel = 0.1 if kind in ("recombination", "auto-model", "marginal") else 1e-3
    assert collect_results(loaded) == pytest.approx(
        expected.to_dict(), rel=rel, abs=1e-5, nan_ok=True
    )


@cache
def read_content(kind):
    return read_archive(FILES / f"{kind}.lw")[1]


def iterate_paths(tree, path=()):
    """The path to each value in the content."""
    items = enumerate(tree) if isinstance(tree, list) else ()
    for key, value in tree.items() if isinstance(tree, dict) else items:
        yield (*path, key)
        yield from iterate_paths(value, (*path, key))


def write_forged_file(kind, key_path, value, path):
    content = parent = copy.deepcopy(read_content(kind))
    for key in key_path[:-1]:
        parent = parent[key]
    parent[key_path[-1]] = value(parent[key_path[-1]]) if callable(value) else value
    write_archive(path, "fit", content)
    return path


def scale_up(old):
    return old * 10**9 if isinstance(old, np.ndarray) and old.dtype.kind in "if" else 10**12


def make_invalid_values(sentinel_directory):
    code = f"y ~ open({str(sentinel_directory / 'image.npy')!r})"
    literals = [
        None,
        -1,
        np.nan,
        [],
        {},
        True,
        np.zeros(3),
        "y ~ poly(x, 10**9)",
        "(" * 10**5,
        code,
    ]
    return [
        *literals,
        scale_up,
        str(sentinel_directory),
        str(sentinel_directory / "image.npy"),
        pd.DataFrame({"y": [1.0]}),
    ]


@pytest.fixture(scope="module")
def sentinel_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp(SENTINEL_NAME)
    np.save(directory / "image.npy", read_content("spot")["table"].counts.to_numpy().reshape(9, 9))
    read_content("regression")["table"].to_parquet(directory / "part.parquet")
    return directory


def load_and_show(path, kind):
    opened_paths.clear()
    with suppress(lw.LikewiseError):
        fit = lw.load(path, FUNCTIONS.get(kind))
        assert fit.to_json()
        assert fit.cov.shape == (len(fit.params),) * 2
    assert not opened_paths


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_a_forged_field_is_refused_or_harmless(kind, sentinel_directory, tmp_path):
    rng, key_paths = np.random.default_rng(0), list(iterate_paths(read_content(kind)))
    values = make_invalid_values(sentinel_directory)
    for _ in range(6 if kind in FUNCTIONS else 25):
        key_path, value = key_paths[rng.integers(len(key_paths))], values[rng.integers(len(values))]
        load_and_show(write_forged_file(kind, key_path, value, tmp_path / "forged"), kind)


@pytest.mark.parametrize(
    ("kind", "key_path", "name"),
    [
        ("spot", ("table",), "image.npy"),
        ("recombination", ("table",), "image.npy"),
        ("regression", ("table",), ""),
        ("numpyro", ("recipe", "data"), ""),
        ("composite", ("recipe", "arguments", "saved_arrays"), ""),
    ],
)
def test_a_path_in_place_of_data_is_not_read(kind, key_path, name, sentinel_directory, tmp_path):
    with pytest.raises(lw.DataError, match="its data are not"):
        lw.load(
            write_forged_file(kind, key_path, str(sentinel_directory / name), tmp_path / "forged"),
            FUNCTIONS.get(kind),
        )


@pytest.mark.parametrize(
    ("kind", "key_path", "value"),
    [
        ("robust", ("clusters",), scale_up),
        ("survey-mixed", ("recipe", "survey", "unit_weights"), 1),
        ("empirical", ("recipe", "rows"), np.arange(3)),
        ("regression", ("seed",), "1"),
        ("regression", ("requested",), "eval"),
        ("regression", ("estimates", "notes"), [1]),
        ("spot", ("recipe", "builder"), "find_spots"),
        ("spot", ("recipe", "arguments", "count"), 10**9),
    ],
)
def test_a_field_that_would_fail_later_is_refused_at_once(kind, key_path, value, tmp_path):
    with pytest.raises(lw.LikewiseError):
        lw.load(write_forged_file(kind, key_path, value, tmp_path / "forged"))


if __name__ == "__main__":
    for kind in [kind for kind in KINDS if not (FILES / f"{kind}.lw").exists()]:
        fit, record = KINDS[kind](), FILES / "answers.csv"
        rows = pd.Series(collect_results(fit), name="value").rename_axis("what").reset_index()
        rows.insert(0, "kind", kind)
        rows.to_csv(record, mode="a", header=not record.exists(), index=False, float_format="%.7g")
        fit.save(FILES / f"{kind}.lw")
