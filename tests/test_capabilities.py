"""Each kind of fit against each method and command, as `capabilities.txt` lists them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from model_kinds import KINDS, STATES, get_fit, get_null_near_estimate, table

import likewise as lw
from likewise.cli.app import main
from likewise.inference.methods import TESTS

pytestmark = pytest.mark.filterwarnings("error", "ignore:No maximum was found")

REPLICATES = {"bootstrap": 3, "bartlett": 3, "rstar": 100}


def read_capabilities():
    """Return {(kind, operation): is_supported}."""
    capabilities = {}
    text = Path(__file__).with_name("capabilities.txt").read_text("utf-8")
    for block in text.split("\n\n")[1:]:
        (_, *operations), *rows = (line.split() for line in block.splitlines())
        for kind, *cells in rows:
            for operation, cell in zip(operations, cells, strict=True):
                capabilities[kind, operation] = {"yes": True, "-": False}[cell]
    return capabilities


CAPABILITIES = read_capabilities()


def get_options(method):
    return {"replicates": REPLICATES[method]} if method in REPLICATES else {}


def check_test(fit, method):
    test = fit.test(get_null_near_estimate(fit), method, **get_options(method))
    assert test.status == fit.status
    if fit.status == "not-converged":
        assert np.isnan(test.pvalue)
    elif fit.status == "separation" or method in ("bootstrap", "bartlett"):
        assert method == "wald" or 0 <= test.pvalue <= 1
    else:
        assert 0.15 < test.pvalue < 0.7


def check_interval(fit, method):
    (name,) = get_null_near_estimate(fit)
    interval = fit.confint(name, method=method)
    assert interval.attrs["status"] == fit.status
    if fit.status not in ("separation", "not-converged"):
        assert interval.lower.item() < fit.params[name] < interval.upper.item()


def check_table(fit, result, row_count=None):
    assert result.attrs["status"] == fit.status
    assert len(result) == row_count if row_count else len(result) > 0


def check_prediction(fit, **options):
    check_table(fit, fit.predict(table().head(3), **options), row_count=3)


def check_sandwich(fit, cluster=None):
    pd.testing.assert_series_equal(fit.robust(cluster).params, fit.params, rtol=1e-4)


def check_means(fit):
    assert len(fit.means("x", at={"x": [-1, 1]}).table) >= 2


def check_comparison(fit):
    result = lw.compare({"free": fit, "constrained": fit.holding(get_null_near_estimate(fit))})
    assert set(result.table.index) == {"free", "constrained"}
    assert "constrained" in str(result)


def check_profile(fit):
    assert len(fit.profile(*get_null_near_estimate(fit), points=3).table) >= 3


def check_calibration(fit):
    (name,) = get_null_near_estimate(fit)
    assert "wald" in str(fit.calibrate(name, replicates=3, tests=["wald", "lr"]))


def check_overidentification(fit):
    assert 0 < fit.overidentification().pvalue <= 1


OPERATIONS = {
    **{method: lambda fit, method=method: check_test(fit, method) for method in TESTS},
    "ci:default": lambda fit: check_interval(fit, "auto"),
    "ci:wald": lambda fit: check_interval(fit, "wald"),
    "ci:profile": lambda fit: check_interval(fit, "profile"),
    "ci:satterthwaite": lambda fit: check_interval(fit, "satterthwaite"),
    "anova": lambda fit: check_table(fit, fit.anova("wald")),
    "profile": check_profile,
    "calibrate": check_calibration,
    "compare": check_comparison,
    "robust": check_sandwich,
    "cluster": lambda fit: check_sandwich(fit, table().stratum),
    "overid": check_overidentification,
    "fitted": lambda fit: check_table(fit, fit.predict()),
    "predict": check_prediction,
    "confidence": lambda fit: check_prediction(fit, interval="confidence"),
    "prediction": lambda fit: check_prediction(fit, interval="prediction"),
    "quantile": lambda fit: check_prediction(fit, quantile=0.9),
    "means": check_means,
    "simulate": lambda fit: check_table(fit, fit.simulate(2, seed=0)),
    "residuals": lambda fit: check_table(fit, fit.residuals()),
    "latent": lambda fit: check_table(fit, fit.latent()),
    "weights": lambda fit: check_table(fit, fit.weights()),
}
CELLS = [cell for cell in CAPABILITIES if cell[1] != "command"]


def test_the_table_lists_every_kind_and_operation():
    expected = {(kind, operation) for kind in KINDS | STATES for operation in OPERATIONS}
    assert set(CELLS) == expected


@pytest.mark.parametrize(("kind", "operation"), CELLS)
def test_operation_is_supported_or_refused_as_listed(kind, operation):
    fit = get_fit(kind)
    if CAPABILITIES[kind, operation]:
        OPERATIONS[operation](fit)
    else:
        with pytest.raises(lw.LikewiseError, match=r"[.?]$"):
            OPERATIONS[operation](fit)


@pytest.mark.parametrize("kind", KINDS | STATES)
def test_every_fit_has_estimates_a_summary_and_json(kind):
    fit = get_fit(kind)
    assert fit.estimate().attrs["status"] == fit.status
    assert fit.status in fit.summary("wald").to_html()
    assert json.loads(fit.to_json())["status"] == fit.status
    with pytest.raises(lw.ModelError, match="nonsense"):
        fit.plot(nonsense=1)
    with pytest.raises(lw.LikewiseError):
        fit.predict(table()[:0])


@pytest.fixture
def run_command(tmp_path, capsys, monkeypatch):
    """Run a command with --json beside `data.csv`, and return its exit code and output."""
    monkeypatch.chdir(tmp_path)
    table().to_csv("data.csv", index=False)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["likewise", *arguments, "--json"])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr()

    return run


@pytest.mark.parametrize("kind", KINDS | STATES)
def test_predict_command_is_supported_or_refused_as_listed(kind, run_command):
    get_fit(kind).save("saved.fit")
    table().head(3).to_csv("new.csv", index=False)
    exit_code, output = run_command("predict", "saved.fit", "new.csv")
    if CAPABILITIES[kind, "command"]:
        assert exit_code == 0
        assert json.loads(output.out)
    else:
        assert exit_code == 2
        assert output.err


COUNTS = {"family": "poisson"}
#: Formula, options, and the values of `method=` that apply besides "auto".
FORMULA_MODELS = {
    "regression": ("y ~ x", {}, "exact empirical"),
    "glm": ("count ~ x", COUNTS, "exact empirical"),
    "gaussian-mixed": ("y ~ x + (1 | g)", {}, "exact laplace quadrature monte-carlo"),
    "count-mixed": ("count ~ x + (1 | g)", COUNTS, "laplace quadrature monte-carlo"),
    "cox": ("Surv(time, dead) ~ x", {"family": "cox"}, "exact"),
    "field": ("z ~ x + field(row, col)", {}, "exact vecchia tapered pairwise"),
    "spatial-glm": (
        "cases ~ x + field(row, col)",
        COUNTS,
        "laplace vecchia monte-carlo pairwise ep",
    ),
    "auto-model": ("z ~ x + neighbours(row, col)", {}, "pseudo-likelihood"),
}
LIKELIHOOD_METHODS = sorted({m for *_, names in FORMULA_MODELS.values() for m in names.split()})


@pytest.mark.parametrize("method", LIKELIHOOD_METHODS)
@pytest.mark.parametrize("kind", FORMULA_MODELS)
def test_fit_command_supports_the_listed_likelihood_methods(kind, method, run_command):
    formula, options, supported = FORMULA_MODELS[kind]
    flags = [f"--{name}={value}" for name, value in options.items()]
    if method in ("tapered", "pairwise") and "field" in formula:
        flags.append("--cutoff=3")
    exit_code, output = run_command("fit", "data.csv", formula, f"--method={method}", *flags)
    if method in supported.split():
        assert exit_code == 0
        assert np.isfinite(json.loads(output.out)["loglik"])
    else:
        assert exit_code == 2
        assert method in output.err.lower()


@pytest.mark.parametrize("kind", FORMULA_MODELS)
def test_compare_command_supports_every_formula_model(kind, run_command):
    formula, options, _ = FORMULA_MODELS[kind]
    flags = [f"--{name}={value}" for name, value in options.items()]
    exit_code, output = run_command("compare", "data.csv", formula, formula + " + f", *flags)
    assert exit_code == 0
    (test,) = json.loads(output.out)["tests"].values()
    assert test["df"] == 2
