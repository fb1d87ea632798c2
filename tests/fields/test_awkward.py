"""Edge cases, invalid options, size limits, and the command line."""

import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from fields.field_data import FORMULA, compute_dense_loglik, simulate_field

import likewise as lw
from likewise.errors import TooLargeError

TABLE = simulate_field(80)
METHODS = ["exact", "vecchia", "tapered", "pairwise"]


@pytest.mark.parametrize("method", METHODS)
def test_fit_is_invariant_to_units_origin_and_row_order(method):
    fit = lw.fit(FORMULA, TABLE, method=method, neighbours=10)
    transformed = TABLE.assign(x=1e6 * TABLE["x"] + 4e9, y=1e6 * TABLE["y"], z=1e-5 * TABLE["z"])[
        ::-1
    ]
    other = lw.fit(FORMULA, transformed, method=method, neighbours=10)
    assert ((other.params / [1e-5, 1e-5, 1e-5, 1e6, 1e-5] - fit.params).abs() < 0.01 * fit.se).all()


@pytest.mark.parametrize("gap", [0, 1e-12])
@pytest.mark.parametrize("method", METHODS)
def test_repeated_and_nearly_repeated_sites(method, gap):
    noise = np.random.default_rng(0).normal(0, 0.4, 30)
    table = pd.concat(
        [TABLE, TABLE[:30].assign(x=TABLE["x"] + gap, z=TABLE["surface"][:30] + noise)]
    )
    fit = lw.fit(FORMULA, table, method=method)
    assert fit.status == "ok"
    assert abs(fit.params["sigma"] - 0.4) < 3 * fit.se["sigma"]
    assert len(fit.latent()) == (110 if gap else 80)
    if method == "exact":
        assert fit.loglik == pytest.approx(compute_dense_loglik(table, fit.params))


@pytest.mark.parametrize("nugget", [True, False])
def test_duplicate_records_are_dropped(nugget):
    fit = lw.fit(FORMULA, pd.concat([TABLE, TABLE[:9]]), nugget=nugget)
    assert fit.loglik == pytest.approx(lw.fit(FORMULA, TABLE, nugget=nugget).loglik)
    assert "Dropped 9 rows that repeat" in fit.notes[0]


def test_a_range_beyond_the_data_is_flagged_and_has_no_upper_limit():
    noise = np.random.default_rng(0).normal(0, 0.02, len(TABLE))
    fit = lw.fit(FORMULA, TABLE.assign(z=TABLE["x"] + noise))
    assert any("cannot determine" in note for note in fit.notes)
    assert fit.confint("range")["upper"].item() > 20


@pytest.mark.parametrize("seed", range(8))
def test_pure_noise_gives_finite_estimates_of_the_mean_and_the_total_variance(seed):
    table = TABLE.assign(z=np.random.default_rng(seed).standard_normal(len(TABLE)))
    fit, baseline = lw.fit(FORMULA, table), lw.fit("z ~ w", table)
    assert fit.status != "not-converged"
    assert fit.loglik > baseline.loglik - 1e-6
    assert np.hypot(*fit.params[["sd(field)", "sigma"]]) == pytest.approx(
        baseline.params["sigma"], rel=0.05
    )
    assert fit.se["w"] == pytest.approx(baseline.se["w"], rel=0.1)


@pytest.mark.parametrize(
    "kernel", ["'matern', smoothness=2.5", "'squared-exponential'", "'matern'"]
)
def test_a_smooth_function_without_noise_converges_despite_rounding(kernel):
    table = simulate_field(200).eval("z = sin(4 * x) + cos(3 * y)")
    fit = lw.fit(f"z ~ field(x, y, kernel={kernel})", table[:150])
    assert fit.status in ("ok", "boundary")
    assert (fit.predict(table[150:]) - table["z"][150:]).abs().max() < 0.01


@pytest.mark.parametrize(
    ("field", "change", "options", "message"),
    [
        ("x, y", {"z": 1.0}, {}, "is constant"),
        ("x, y", {"x": 1, "y": 2}, {}, "same place"),
        ("x, y", {"x": np.inf}, {}, "not a finite number"),
        ("g", {}, {"nugget": False}, "same site but differ"),
        ("x, y, kernel='matren'", {}, {}, "Did you mean 'matern'"),
        ("x, y, kernel='matern', smoothness=-1", {}, {}, "smoothness must be"),
        ("x, y, smoothness=1.5", {}, {}, "exponential kernel"),
        ("x, y, distance='great-circle'", {"y": 95}, {}, "longitude and then latitude"),
        ("x, kernel='gneiting'", {}, {}, "and then the time"),
        ("x, y", {}, {"neighbours": 0}, "whole number"),
        ("x, y", {}, {"cutoff": 1e-6}, "Raise cutoff"),
        ("x, y", {}, {"cutoff": (1, 2)}, "space and time"),
        ("x, y", {}, {"method": "pairwise", "reml": True}, "no REML"),
        ("x, y", {"z": 2}, {"family": "poisson", "nugget": True}, "no nugget"),
    ],
)
def test_invalid_arguments_are_named_in_the_error(field, change, options, message):
    with pytest.raises(lw.LikewiseError, match=message):
        lw.fit(f"z ~ field({field})", TABLE.assign(**change), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "exact"},
        {"cutoff": 0.9},
        {"neighbours": 5000},
        {"family": "poisson", "method": "monte-carlo"},
    ],
)
def test_oversized_problem_raises_with_its_cost(options):
    table = pd.DataFrame(np.random.default_rng(0).uniform(size=(100_000, 2)), columns=["x", "y"])
    with pytest.raises(TooLargeError, match=r"GB|pairs"):
        lw.fit("z ~ field(x, y)", table.assign(z=table.index % 3), **options)


def test_compare_rejects_incompatible_likelihoods():
    fits = {cutoff: lw.fit(FORMULA, TABLE, cutoff=cutoff) for cutoff in (0.2, 0.3, None)}
    for other in (0.3, None):
        with pytest.raises(lw.LikewiseError):
            lw.compare({"a": fits[0.2], "b": fits[other]})
    without = lw.fit("z ~ field(x, y)", TABLE, cutoff=0.2)
    assert lw.compare({"with": fits[0.2], "without": without}).best == "with"


def test_the_command_line_fits_and_predicts(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-c", "from likewise.cli.app import main; main()", *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)

    TABLE.to_csv(tmp_path / "sites.csv", index=False)
    fit = lw.fit(FORMULA, TABLE, cutoff=0.3, nugget=False)
    flags = "--cutoff", "0.3", "--no-nugget", "--save", "a.fit", "--json"
    result = json.loads(run("fit", "sites.csv", FORMULA, *flags).stdout)
    assert result["method"] == "pairwise"
    assert result["se"] == pytest.approx(fit.se.to_dict(), rel=1e-4)
    kriged = pd.read_csv(io.StringIO(run("predict", "a.fit", "sites.csv").stdout))
    np.testing.assert_allclose(kriged["estimate"], TABLE["z"], atol=1e-6)


def test_smoothness_gradient_is_accurate_for_a_nearly_singular_covariance():
    table = simulate_field(150).eval("z = sin(4 * x) + cos(3 * y)")
    model = lw.model("z ~ field(x, y, kernel='matern')", table)
    params = {"Intercept": 1, "sd(field)": 1.6, "range": 0.95, "smoothness": 10, "sigma": 0}
    likelihood, x = model.likelihood(), model.parameters.parse_values(params)
    step = 0.03 * np.eye(len(x))[3]
    expected = (likelihood.compute_value(x + step) - likelihood.compute_value(x - step)) / 0.06
    assert likelihood.evaluate(x).gradient[3] == pytest.approx(expected, rel=0.02)
