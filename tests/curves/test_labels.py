"""How labels are matched with curves, and scikit-learn's conventions for the input."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import likewise as lw
from likewise.models.applications.curves.readers import TableLayout, read_curves, read_labels

LAYOUT = TableLayout("curve", "time", ["z"])
TIMES = np.linspace(0, 1, 15)
CLASSES = np.repeat([0, 1], 4)
WIDE = np.sin(3 * TIMES + CLASSES[:, None]) + np.random.default_rng(0).normal(0, 0.1, (8, 15))


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.permutations(range(24)), st.sampled_from([int, "c{}".format]))
def test_every_label_format_is_matched_by_curve_id(order, make_id):
    ids = [make_id(number) for number in range(12) for _ in range(2)]
    table = pd.DataFrame({"curve": ids, "time": [0, 1] * 12, "z": np.arange(24.0)}).iloc[order]
    table["label"] = [f"class of {name}" for name in table.curve]
    curves, _ = read_curves(table, LAYOUT)
    by_id = table.groupby("curve").label.first()
    forms = [
        "label",
        table.label,
        table.drop_duplicates("curve").label.tolist(),
        by_id,
        by_id.iloc[::-1],
        by_id.to_dict(),
    ]
    expected = [f"class of {name}" for name in curves.ids]
    for labels in forms:
        assert read_labels(table, labels, LAYOUT, curves.ids).tolist() == expected


def test_a_series_that_lacks_an_id_is_not_matched_by_position():
    ids = list("abcdefgh")
    table = pd.DataFrame({"curve": np.repeat(ids, 15), "time": [*TIMES] * 8, "z": WIDE.ravel()})
    with pytest.raises(lw.LikewiseError, match="'a' has no label"):
        lw.CurveClassifier().fit(table, pd.Series(CLASSES, [*ids[1:], "A"]))


def test_a_continuous_target_is_refused():
    with pytest.raises(ValueError, match="y is continuous"):
        lw.CurveClassifier().fit(WIDE, WIDE[:, 0])


@pytest.mark.filterwarnings("error")
def test_a_wide_table_is_read_as_its_array():
    table = pd.DataFrame(WIDE).add_prefix("t")
    from_table, from_array = (lw.CurveClassifier(anchors=0).fit(X, CLASSES) for X in (table, WIDE))
    assert from_table.n_features_in_ == from_array.n_features_in_ == 15
    assert_array_equal(from_table.predict_proba(table), from_array.predict_proba(WIDE))
    assert from_table.score(table, pd.Series(CLASSES)) == 1
