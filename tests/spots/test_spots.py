"""Fluorescent spots: the likelihood, the count, the errors, the tracks and the command."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from spot_images import compute_mean_image, compute_position_bound, simulate_image

import likewise as lw
from likewise.cli.app import main
from likewise.models.applications.microscopy import intervals
from likewise.numerics.differences import approximate_jacobian

TWO_SPOTS = [(6.2, 7.1, 200), (16.4, 15.3, 300)]
find_spots = lw.models.find_spots


def compute_mean(params, size=24):
    spots = np.array(list(dict(params).values()))[3:].reshape(-1, 3)
    return compute_mean_image(spots, size, params["background"], params["width"]).ravel()


@pytest.fixture(scope="module")
def detection():
    return find_spots(simulate_image(TWO_SPOTS))


def test_the_likelihood_and_its_derivatives_across_tiles():
    counts = simulate_image([(38, 41, 200), (41, 40, 300), (5, 52, 100)], size=56)
    fit = lw.models.spot_model(counts, 3).fit()
    mean = compute_mean(fit.params, 56)
    exact = stats.norm.logpdf(counts.ravel(), mean, np.sqrt(mean + fit.params["psi"])).sum()
    assert fit.loglik == pytest.approx(exact, abs=1e-6)
    likelihood, x = fit.likelihood, fit.x + 0.1 * np.cos(np.arange(12))
    _, gradient, information = likelihood.evaluate(x)
    assert gradient == pytest.approx(
        approximate_jacobian(likelihood.compute_value, x), rel=1e-5, abs=1e-4
    )
    hessian = approximate_jacobian(lambda point: likelihood.evaluate(point).gradient, x)
    assert information == pytest.approx(-hessian, rel=1e-5, abs=1e-4)


def test_rstar_equals_that_from_an_explicit_pivot():
    (fit,) = find_spots(simulate_image([(4, 4.5, 60)], size=9), count=1).fits

    def pivot(params, y):
        mean = compute_mean(params, 9)
        return (y - mean) / np.sqrt(mean + params["psi"])

    for null in ({"brightness[0]": 45}, {"x[0]": 4.4}, {"psi": 10}):
        builtin, general = fit.test(null, "rstar"), fit.test(null, "rstar", pivot=pivot)
        assert builtin.signed_root == pytest.approx(general.signed_root, abs=1e-5)


def test_counts_and_position_errors_against_the_bound():
    tables = [find_spots(simulate_image(TWO_SPOTS, seed)).table for seed in range(60)]
    correct = [table for table in tables if len(table) == 2]
    assert len(correct) >= 57
    errors = np.array([table[["x", "y"]] for table in correct]) - np.array(TWO_SPOTS)[:, :2]
    ratio = np.sqrt(np.mean((errors / compute_position_bound(TWO_SPOTS)) ** 2))
    assert ratio == pytest.approx(1, abs=3 / np.sqrt(2 * errors.size))
    reported_se = np.mean([table[["x_se", "y_se"]] for table in correct], axis=0)
    assert reported_se == pytest.approx(compute_position_bound(TWO_SPOTS), rel=0.03)


def test_blank_images_give_false_spots_at_the_nominal_rate():
    fits = [
        find_spots(simulate_image([], seed, size=12), alpha=0.2, seed=seed) for seed in range(60)
    ]
    assert 2 <= sum(len(result.table) > 0 for result in fits) <= stats.binom.ppf(0.995, 60, 0.2)


@given(st.floats(0, np.pi), st.floats(1.0, 3.0), st.floats(0.4, 1.0), st.integers(0, 99))
def test_overlapping_spots_are_resolved(angle, widths, share, seed):
    dx, dy = 0.9 * widths * np.array([np.cos(angle), np.sin(angle)])
    truth = np.array([(10 + dx, 10 + dy, 2000), (10 - dx, 10 - dy, 2000 * share)])
    table = find_spots(simulate_image(truth, seed, size=20), criterion="bic").table
    assert len(table) == 2
    for x, y, _ in truth:
        assert np.hypot((table.x - x) / table.x_se, (table.y - y) / table.y_se).min() < 6


@pytest.mark.parametrize(
    "counts",
    [
        simulate_image([(6, 7, 60000), (16, 15, 100)]),
        simulate_image([(0, 0, 300), (24, 12, 300)]),
        simulate_image([(20, 20, 100), (40, 35, 100)], size=64, width=6),
        simulate_image(TWO_SPOTS, width=0.8),
        simulate_image(TWO_SPOTS) - 100,
        simulate_image(TWO_SPOTS) * 20,
        np.ma.masked_greater(simulate_image(TWO_SPOTS), 250),
        simulate_image(TWO_SPOTS) + 2000 * (np.arange(576).reshape(24, 24) == 92),
    ],
    ids=["unequal", "edges", "wide", "narrow", "negative", "gain", "saturated", "hot pixel"],
)
def test_edge_case_images(counts):
    assert list(find_spots(counts).frames.spots) == [2]


def test_gain_and_offset_are_applied_or_noted(detection):
    scaled = find_spots(2.5 * simulate_image(TWO_SPOTS) + 100, gain=2.5, offset=100)
    pd.testing.assert_frame_equal(scaled.table, detection.table, rtol=1e-5)
    assert not detection.notes
    assert "gain and offset" in find_spots(simulate_image(TWO_SPOTS) + 1000).notes[-1]
    assert "correlated" in find_spots(simulate_image(TWO_SPOTS), count=1).notes[-1]


def test_cropped_intervals_match_full_frame_intervals(monkeypatch):
    truth = [(10 + 22 * i, 8 + 20 * j + i, 200) for j in range(4) for i in range(3)]
    detection = find_spots(simulate_image([*truth, (13, 10, 250)], size=80))
    assert len(detection.table) == 13
    (fit,) = detection.fits
    cropped = intervals.compute_spot_intervals(fit, 0, 0.95, "rstar", 0)
    monkeypatch.setattr(intervals, "_MAX_WORK", np.inf)
    full_frame = intervals.compute_spot_intervals(fit, 0, 0.95, "rstar", 0)
    assert list(cropped.method) == list(full_frame.method) == ["rstar"] * 3
    for end in ("lower", "upper"):
        assert (
            np.abs(cropped[end] - full_frame[end]) < 0.02 * (full_frame.upper - full_frame.lower)
        ).all()


def test_rstar_fixes_psi_on_its_boundary():
    detection = find_spots(simulate_image(TWO_SPOTS, psi=-10))
    assert detection.fits[0].params["psi"] == 0
    bounds = detection.confint()
    assert set(bounds.method) == {"rstar"}
    assert ((bounds.lower < bounds.estimate) & (bounds.estimate < bounds.upper)).all()


def test_a_frame_fit_supports_the_fit_methods(tmp_path):
    (fit,) = find_spots(simulate_image(TWO_SPOTS), width=1.8).fits
    assert fit.df == 8
    assert fit.predict().unstack().to_numpy().ravel() == pytest.approx(compute_mean(fit.params))
    assert fit.residuals().std() == pytest.approx(1, abs=0.05)
    assert fit.bootstrap("x[0]", 200).se["x[0]"] == pytest.approx(fit.se["x[0]"], rel=0.2)
    fit.save(tmp_path / "frame.fit")
    pd.testing.assert_frame_equal(lw.load(tmp_path / "frame.fit").confint(), fit.confint())


def test_zero_brightness_has_no_ratio_test(detection):
    with pytest.raises(lw.LikewiseError, match="not defined"):
        detection.fits[0].test({"brightness[0]": 0})
    fits = {k: lw.models.spot_model(simulate_image(TWO_SPOTS), k).fit() for k in (1, 2, 3)}
    result = lw.compare(fits, criterion="bic")
    assert str(result.best) == "2"
    assert "ratio tests" not in str(result)


def simulate_movie():
    """One spot moves right and blinks in frame 2. The other moves up, past its row."""
    frames = [[(4 + 1.5 * t, 12, 300)] * (t != 2) + [(19, 17 - 2 * t, 200)] for t in range(5)]
    return (
        np.array([simulate_image(spots, t) for t, spots in enumerate(frames)])
        .round()
        .astype("uint16")
    )


def test_tracks_span_gaps_and_do_not_depend_on_n_jobs():
    detection = find_spots(simulate_movie())
    assert list(detection.frames.spots) == [2, 2, 1, 2, 2]
    assert list(detection.table.track) == list((detection.table.x > 15).astype(int))
    assert find_spots(simulate_movie(), gap=0).table.track.nunique() == 3
    assert find_spots(simulate_movie(), max_step=0.5).table.track.nunique() == 9
    pd.testing.assert_frame_equal(find_spots(simulate_movie(), n_jobs=2).table, detection.table)
    assert len(detection.plot("tracks").axes[0].lines) == 2


def test_the_command(tmp_path, monkeypatch, capsys):
    for frame in simulate_movie():
        tifffile.imwrite(tmp_path / "movie.tif", frame, append=True)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["likewise", "spots", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    code, out, _ = run("movie.tif", "--json", "--output", "spots.csv", "--plot", "tracks.png")
    rows = json.loads(out)["spots"]
    assert (code, len(rows)) == (0, 9)
    assert all(row["y_lower"] < row["y"] < row["y_upper"] for row in rows)
    assert list(pd.read_csv("spots.csv").x) == pytest.approx([row["x"] for row in rows])
    np.save("blank.npy", simulate_image([]))
    assert "Counts weighed" in run("blank.npy")[1]
    tifffile.imwrite("colour.tif", np.zeros((8, 8, 3), "uint8"))
    for name, cause in {"colour.tif": "colour", "spots.csv": "TIFF", "no.tif": "no file"}.items():
        code, _, error = run(name)
        assert code == 2
        assert cause in error


@pytest.mark.parametrize(
    ("counts", "options", "cause"),
    [
        (np.ones((9, 9)), {}, "not all equal"),
        (np.full((9, 9), np.nan), {}, "missing"),
        (np.full((9, 9), np.inf), {}, "infinite"),
        (np.arange(50.0), {}, "shape"),
        (np.zeros((9, 9, 3)), {}, "colour"),
        (np.zeros((3000, 3000), "uint8"), {}, "Crop"),
        (compute_mean_image(TWO_SPOTS, background=0).round(), {}, "no noise"),
        (simulate_image(TWO_SPOTS), {"widht": 2}, "'width'"),
        (simulate_image(TWO_SPOTS), {"width": 0}, "width"),
        (simulate_image(TWO_SPOTS), {"alpha": 5}, "alpha"),
        (simulate_image(TWO_SPOTS), {"count": 1.5}, "whole number"),
        (simulate_image(TWO_SPOTS), {"count": 500}, "at most"),
    ],
)
def test_bad_input(counts, options, cause):
    with pytest.raises(lw.LikewiseError, match=cause):
        find_spots(counts, **options)


def make_quadratic_background(size):
    v, u = 2 * np.indices((size, size)) / (size - 1) - 1
    return 120 + 40 * u - 25 * v - 30 * (u**2 + v**2 - 2 / 3)


@pytest.mark.parametrize(("spots", "size"), [([], 24), (TWO_SPOTS, 24), (TWO_SPOTS, 80)])
def test_an_uneven_background_gives_no_false_spots(spots, size, tmp_path):
    detection = find_spots(
        simulate_image(spots, size=size, background=make_quadratic_background(size))
    )
    fit, truth = detection.fits[0], [120, 40, -25, -30, 0, -30]
    assert detection.frames.spots.item() == len(spots)
    errors = (fit.params.filter(like="background") - truth) / fit.se.filter(like="background")
    assert errors.abs().max() < 3.5
    bounds = detection.confint(0.999)
    assert ((bounds.lower < np.ravel(spots)) & (np.ravel(spots) < bounds.upper)).all()
    fit.save(tmp_path / "fit")
    assert lw.load(tmp_path / "fit").predict().equals(fit.predict())


def test_a_broad_spot_keeps_a_constant_background():
    detection = find_spots(simulate_image([(11, 12, 25)], width=4.5))
    assert detection.frames.spots.item() == 1
    assert detection.fits[0].model.background == "even"
