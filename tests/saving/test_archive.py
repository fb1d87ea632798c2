import datetime as dt
import io
import json
import pickle
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import likewise as lw
from likewise.data.archive import ARCHIVE_VERSION, read_archive, write_archive

DTYPES = ["?", "i1", "u8", "f4", "f8", "c16", "U3", "M8[s]", "m8[ns]"]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
ARRAYS = hnp.arrays(st.sampled_from(DTYPES), hnp.array_shapes(min_dims=0, min_side=0))
CONTENT = st.recursive(
    SCALARS | ARRAYS | ARRAYS.map(np.transpose),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=10,
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("archive") / "saved.lw"


def round_trip(file, content):
    write_archive(file, "test", content)
    kind, read = read_archive(file)
    assert kind == "test"
    return read


def write_forged_archive(
    file, content, arrays=(), version=ARCHIVE_VERSION, compression=zipfile.ZIP_STORED
):
    manifest = {"format": "likewise", "version": version, "kind": "test", "content": "CONTENT"}
    with zipfile.ZipFile(file, "w", compression) as archive:
        archive.writestr("manifest.json", json.dumps(manifest).replace('"CONTENT"', content))
        for number, raw in enumerate(arrays):
            archive.writestr(f"{number}.npy", raw)
    return file


def make_npy_bytes(descr, shape, body=b""):
    stream = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue() + body


@given(CONTENT)
@settings(max_examples=60)
def test_plain_content_round_trips(file, content):
    with np.printoptions(floatmode="unique"):
        assert repr(round_trip(file, content)) == repr(content)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(3),
        pd.Index([5, 5, 1], name="row"),
        pd.Index(["a", 1, (2, 3)], tupleize_cols=False),
        pd.MultiIndex.from_arrays([list("aab"), [1, 2, 1]], names=["g", None]),
        pd.to_datetime(["2020-03-01", "2020-01-01", None]),
        pd.CategoricalIndex(list("bab")),
    ],
)
def test_frames_keep_their_types_and_index(file, index):
    days = pd.to_datetime(["2021-03-27", "2021-03-29", None])
    frame = pd.DataFrame(
        {
            "float": [np.nan, np.inf, -0.1],
            "small": np.array([1, 2, 3], "i2"),
            "text": ["é", None, "nan"],
            "string": pd.array(["a", None, ""], "string"),
            "object": pd.Series(["a", None, "b"], dtype=object),
            "mixed": [dt.date(2020, 1, 2), Decimal("1.10"), pd.Timestamp("2020", tz="UTC")],
            "ordered": pd.Categorical(["lo", None, "hi"], ["lo", "unused", "hi"], ordered=True),
            "bins": pd.cut([1, 5, 9], [0, 3, 10]),
            "nullable": pd.array([2**60 + 1, None, 3], "Int64"),
            "flag": pd.array([True, None, False], "boolean"),
            "arrow": pd.array([1.5, None, 2], "double[pyarrow]"),
            "day": days,
            "zoned": days.tz_localize("Europe/Oslo"),
            "month": days.to_period("M"),
            7: days - days[0],
        }
    ).set_axis(index)
    pd.testing.assert_frame_equal(round_trip(file, frame), frame, check_exact=True)
    pd.testing.assert_frame_equal(round_trip(file, frame[:0]), frame[:0])
    pd.testing.assert_series_equal(round_trip(file, frame["bins"]), frame["bins"])


@given(st.data())
@settings(max_examples=150)
def test_a_damaged_file_is_rejected_or_read_correctly(file, data):
    write_archive(file, "test", {"x": np.arange(4.0)})
    raw = bytearray(file.read_bytes())
    index = data.draw(st.integers(0, len(raw) - 1))
    file.write_bytes(raw[:index])
    with pytest.raises(lw.DataError):
        read_archive(file)
    raw[index] ^= data.draw(st.integers(1, 255))
    file.write_bytes(raw)
    try:
        _, content = read_archive(file)
    except lw.DataError:
        return
    assert content["x"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("forgery", "cause"),
    [
        ({"content": "1", "version": ARCHIVE_VERSION + 1}, "Upgrade"),
        ({"content": " " * 10**6 + "1", "compression": zipfile.ZIP_DEFLATED}, "compressed"),
        ({"content": "[" * 100 + "]" * 100}, "nested"),
        ({"content": "[" * 10**5 + "]" * 10**5}, "damaged"),
        ({"content": '{"eval": ["1"]}'}, "unknown type"),
        ({"content": '{"array": 0}', "arrays": [make_npy_bytes("<f8", (10**12,))]}, "size"),
        ({"content": '{"array": 0}', "arrays": [make_npy_bytes("<U0", (10**12,))]}, "damaged"),
        (
            {"content": '{"array": 0}', "arrays": [make_npy_bytes("|O", (1,), pickle.dumps([1]))]},
            "pickle",
        ),
        ({"content": "1", "arrays": [pickle.dumps([1])]}, "does not name"),
        (
            {
                "content": '[{"array": 0}, {"array": 0}]',
                "arrays": [make_npy_bytes("|i1", (), b"1")],
            },
            "lacks",
        ),
        (
            {
                "content": '{"objects": [{"array": 0}, [1]]}',
                "arrays": [make_npy_bytes("<f8", (10**12, 0))],
            },
            "several axes",
        ),
    ],
)
def test_forged_files_are_refused(file, forgery, cause):
    with pytest.raises(lw.DataError, match=cause):
        read_archive(write_forged_archive(file, **forgery))


def test_a_pickle_and_a_missing_file_are_refused(file):
    file.write_bytes(pickle.dumps({"a": 1}))
    with pytest.raises(lw.DataError, match="not saved by likewise"):
        read_archive(file)
    with pytest.raises(lw.DataError, match="Cannot read"):
        read_archive(file.with_name("absent"))


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    file = tmp_path / "saved.lw"
    write_archive(file, "test", "old")
    with pytest.raises(lw.DataError, match="not plain data"):
        write_archive(file, "test", [print])

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(lw.DataError, match="No space"):
        write_archive(file, "test", "new")
    assert read_archive(file) == ("test", "old")
    assert list(tmp_path.iterdir()) == [file]


def test_embedded_data_sets_load_by_name():
    assert len(lw.dataset("sleepstudy")) == 180
    with pytest.raises(lw.DataError, match="Did you mean 'toenail'"):
        lw.dataset("toenails")


def test_arrow_text_and_dates_keep_their_values(file):
    import pyarrow as pa

    columns = {"text": ["a", "b"], "day": [dt.date(2020, 1, 2), dt.date(2021, 3, 4)]}
    frame = pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype)
    assert round_trip(file, frame).to_dict("list") == columns
