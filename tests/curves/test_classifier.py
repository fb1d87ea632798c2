from copy import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.model_selection import cross_val_score

import likewise as lw
from likewise.models.applications.curves.readers import TableLayout, read_curves
from likewise.models.applications.curves.unwarped import UnwarpedModel

GRID = np.linspace(0, 1, 20)
PEAK, DIP = np.sin(np.pi * GRID), -np.sin(np.pi * GRID)


def add_noise(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [shape + rng.normal(0, 0.1, shape.shape) for shape in shapes]


def test_distinct_shapes_are_classified_correctly(classifier, new_curves):
    assert classifier.score(new_curves, "kind") == 1
    assert_allclose(classifier.predict_proba(new_curves).sum(1), 1)


def test_row_order_and_the_form_of_the_input_do_not_matter(classifier, new_curves):
    expected = classifier.predict_proba(new_curves)
    assert_array_equal(
        classifier.predict_proba(new_curves.sample(frac=1, random_state=0)), expected
    )
    pairs = [(rows.time.to_numpy(), rows.z.to_numpy()) for _, rows in new_curves.groupby("curve")]
    assert_array_equal(classifier.predict_proba(pairs), expected)
    assert_allclose(classifier.predict_proba(pairs[4:5]), expected[4:5], rtol=1e-6)


def test_two_workers_give_the_same_result(classifier, new_curves, monkeypatch):
    monkeypatch.setattr("likewise.models.applications.curves.scoring._VALUES_PER_BATCH", 2000)
    parallel = copy(classifier).set_params(n_jobs=2)
    assert_array_equal(parallel.predict_proba(new_curves), classifier.predict_proba(new_curves))


def test_alignment_recovers_the_warps(classifier, truth, train):
    aligned = classifier.align(train, "kind").assign(true=truth.true_time)
    aligned["share"] = aligned.time / aligned.groupby("curve").time.transform("max")
    inner = aligned[aligned.true.between(0.25, 0.75)]

    def compute_warp_error(column):
        """Return the within-class sd of the error; a class's mean warp is unidentified."""
        return (inner[column] - inner.true).groupby(inner["class"]).std().mean()

    assert compute_warp_error("warped_time") < compute_warp_error("share") / 3
    assert len(classifier.plot(train, "kind").axes) == 9


def test_an_outlier_fits_no_class(classifier, new_curves, many_curves):
    # At the 1% level, more than 4 false alarms in 90 have a chance of 0.002.
    assert classifier.classify(many_curves).fits_no_class.sum() <= 4
    assert classifier.classify(new_curves.assign(z=np.sin(3 * new_curves.time))).fits_no_class.all()


def test_the_comparison_of_one_curve(classifier, new_curves):
    result = classifier.compare(new_curves, 4)
    assert (result.best, result.resolved) == ("twin", True)
    probabilities = result.table["probability"][classifier.classes_]
    assert_allclose(probabilities, classifier.predict_proba(new_curves)[4], atol=0.01)
    assert classifier.compare(new_curves, 4, method="truncated").truncated.shape == (3, 3)


def test_power_demand_is_classified_as_aligned_curves(tmp_path):
    train, test = (reference.table(f"power_{part}.csv") for part in ("train", "test"))
    fitted = lw.CurveClassifier().fit(train, "label")
    assert fitted.summary().facts["Inner anchors"] == 0
    subset = test[test.curve % 8 == 0]
    # The whole test set is at least 95% correct. This bound is two standard errors of the subset.
    assert fitted.score(subset, "label") > 0.95 - 2 * np.sqrt(0.95 * 0.05 / subset.curve.nunique())

    fitted.save(tmp_path / "power.lw")
    first_curve = subset[subset.curve == subset.curve.iloc[0]]
    probabilities = lw.load(tmp_path / "power.lw").predict_proba(first_curve)
    assert_array_equal(probabilities, fitted.predict_proba(first_curve))
    table = fitted.compare(first_curve).table
    assert_allclose(table.probability[fitted.classes_], probabilities[0], atol=0.02)


def test_the_unwarped_model_integrates_out_a_gap():
    values = np.array(add_noise([PEAK] * 15 + [DIP] * 15))
    model = UnwarpedModel.fit(values, np.repeat([0, 1], 15), 2)
    observed = (GRID < 0.3) | (GRID > 0.6)
    curves, _ = read_curves(
        [np.where(observed, values[0], np.nan)], TableLayout("curve", "time", None)
    )
    shape = model.covariance[np.ix_(observed, observed)]
    expected = [
        stats.multivariate_t(mean[observed], shape, df=8).logpdf(values[0, observed])
        for mean in model.means
    ]
    assert_allclose(np.diff(model.compute_scores(curves)[0]), np.diff(expected))


def test_large_warps_keep_their_inner_anchors(classifier):
    assert classifier.summary().facts["Inner anchors"] == 7


def test_duration_is_evidence_unless_turned_off():
    curves = add_noise(np.sin(np.linspace(0, 3, n)) for n in (19, 20, 21, 20, 38, 40, 42, 40))
    labels = np.repeat(["quick", "slow"], 4)
    used, unused = (lw.CurveClassifier(use_duration=use).fit(curves, labels) for use in (1, 0))
    assert used.compare(curves[5]).table["prior"]["slow"] > 0.99
    assert_allclose(unused.compare(curves[5]).table["prior"], 0.5)


def test_cross_validation_with_two_coordinates_and_gaps():
    curves = add_noise([np.c_[PEAK, PEAK]] * 4 + [np.c_[PEAK, DIP]] * 4)
    for k, curve in enumerate(curves):
        curve[k : k + 3, k % 2] = np.nan
    scores = cross_val_score(lw.CurveClassifier(), curves, [0] * 4 + [1] * 4, cv=2)
    assert_array_equal(scores, 1)


@pytest.mark.parametrize(
    ("curves", "labels"),
    [
        ([np.zeros(20)] * 2 + [np.ones(20)] * 2, "aabb"),
        (add_noise([PEAK, PEAK, PEAK, DIP]), "aaab"),
        (add_noise([PEAK, DIP]), "ab"),
        (add_noise([np.r_[0, 3]] * 3 + [np.r_[3, 0]] * 3), "aaabbb"),
        ([1e12 + 1e9 * c for c in add_noise([PEAK, PEAK, DIP, DIP])], "aabb"),
        ([np.c_[c, 0 * c, c] for c in add_noise([PEAK, PEAK, DIP, DIP])], "aabb"),
    ],
    ids=["flat", "a class of one", "all of one", "two points", "huge", "idle coordinates"],
)
def test_degenerate_training_curves(curves, labels):
    fitted = lw.CurveClassifier().fit(curves, list(labels))
    probabilities = fitted.predict_proba(curves)
    assert np.isfinite(probabilities).all()
    assert "".join(fitted.classes_[probabilities.argmax(1)]) == labels


def test_very_many_classes():
    shapes = np.random.default_rng(3).normal(size=(45, 4)) @ np.sin(np.outer([3, 6, 9, 12], GRID))
    fitted = lw.CurveClassifier().fit(add_noise(shapes.repeat(3, axis=0)), np.arange(45).repeat(3))
    results = fitted.classify(add_noise(shapes[:6], seed=1))
    assert results["prediction"].tolist() == list(range(6))
    assert not results["fits_no_class"].any()


def test_degenerate_new_curves_get_finite_probabilities(classifier):
    curves = [np.zeros(10), np.r_[0.0, 1], 1e200 * PEAK, np.r_[np.nan, PEAK, np.nan]]
    assert_allclose(classifier.predict_proba(curves).sum(1), 1)


@pytest.mark.parametrize(
    ("third", "message"),
    [
        (np.ones(1), "Curve 2 has fewer than two points"),
        (np.full(5, np.nan), "Curve 2 has fewer than two points"),
        (np.r_[1, np.inf, 2], "Curve 2 has an infinite value"),
        (np.ones((5, 2)), "Curve 2 has 2 coordinates"),
        (([0, 1, 1], [1, 2, 3]), "Curve 2 has two points at one time"),
        (["a", "b"], "Curve 2 is not an array of numbers"),
    ],
)
def test_an_invalid_curve_is_identified_in_the_error(third, message):
    with pytest.raises(lw.DataError, match=message):
        lw.CurveClassifier().fit([PEAK, DIP, third], [0, 1, 1])


def test_invalid_input_raises_a_specific_error(train):
    with pytest.raises(lw.LikewiseError, match="anchors"):
        lw.CurveClassifier(anchor=3)
    with pytest.raises(lw.LikewiseError, match="not fitted"):
        lw.CurveClassifier().predict(train)
    with pytest.raises(lw.DataError, match="'kind'"):
        lw.CurveClassifier().fit(train, "knd")
    with pytest.raises(lw.DataError, match="one class"):
        lw.CurveClassifier().fit([PEAK, DIP], [1, 1])
    with pytest.raises(lw.DataError, match="oops"):
        lw.CurveClassifier().fit(train.assign(z=[*train.z[1:], "oops"]), "kind")
    with pytest.raises(lw.TooLargeError, match="transposed"):
        lw.CurveClassifier().fit([np.ones((3, 500))] * 2, [0, 1])


def test_saving_keeps_every_probability(classifier, new_curves, tmp_path):
    classifier.save(tmp_path / "saved")
    assert lw.load(tmp_path / "saved").classify(new_curves).equals(classifier.classify(new_curves))


def test_a_file_of_format_version_1_stays_readable(new_curves):
    saved = Path(__file__).parents[1] / "saving" / "files" / "curve-classifier.lw"
    assert lw.load(saved).score(new_curves, "kind") == 1


def test_a_file_with_inconsistent_shapes_is_rejected(classifier, tmp_path):
    classifier.save(tmp_path / "saved")
    damaged = lw.load(tmp_path / "saved")
    model = damaged.trained_.model
    damaged.trained_ = replace(damaged.trained_, model=replace(model, process=model.process[:1]))
    damaged.save(tmp_path / "saved")
    with pytest.raises(lw.DataError, match="damaged"):
        lw.load(tmp_path / "saved")
