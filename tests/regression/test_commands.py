"""`likewise fit`, `compare` and `predict`."""

import io
import json
import subprocess
import sys

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import likewise as lw
from likewise.cli.app import main


@pytest.fixture
def run(rows, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows.assign(x=rows.x.mask(rows.index == 0), id="=1+1").to_csv("rows.csv", index=False)

    def command(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["likewise", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert (exit_info.value.code or 0) == status, output.err
        return output

    return command


def test_fit_as_json_with_options(run, rows):
    options = "--family student_t --fixed df=4 --dispersion ~h --interval score --level 0.9 --json"
    tests = ["--test", "g", "--test", "x=1, g[T.b]=0", "--anova", "--means", "g"]
    content = json.loads(run("fit", "rows.csv", "heavy ~ x + g", *options.split(), *tests).out)
    fit = lw.fit("heavy ~ x + g", rows[1:], family="student_t", fixed={"df": 4}, dispersion="~h")
    assert (content["method"], content["status"]) == ("exact", "ok")
    assert_allclose(pd.Series(content["params"]), fit.params, rtol=1e-7)
    assert_allclose(content["loglik"], fit.loglik)
    assert_allclose(content["intervals"]["x"]["lower"], fit.confint("x", 0.9, "score").lower)
    expected = [fit.test(null, "score").pvalue for null in ("g", {"x": 1, "g[T.b]": 0})]
    assert_allclose([test["pvalue"] for test in content["tests"]], expected, rtol=1e-6)
    assert_allclose(content["anova"]["g"]["pvalue"], expected[0], rtol=1e-6)
    assert_allclose(content["means"]["b"]["estimate"], fit.means("g").table.estimate["b"])


def test_fit_save_plot_and_predict(run, rows, tmp_path):
    model = ["rows.csv", "count ~ bs(x, df=3) + g", "--family", "poisson", "--cluster", "times"]
    output = run("fit", *model, "--ci", "wald", "--save", "saved", "--plot", "plot.png")
    assert "Wald intervals" in output.out
    assert "Dropped 1 of 150 rows" in output.err
    assert "Dropped" not in output.out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    output = run("predict", "saved", "rows.csv", "--interval", "confidence", "--keep", "id")
    table = pd.read_csv(io.StringIO(output.out))
    assert set(table.id) == {"'=1+1"}
    assert table.estimate.isna().tolist() == [True] + [False] * 149
    fit = lw.fit(model[1], rows[1:], family="poisson").robust(rows.times)
    assert_allclose(table.iloc[1:, 1:], fit.predict(interval="confidence"), rtol=1e-6)
    content = json.loads(run("predict", "saved", "rows.csv", "--json").out)
    assert content["predictions"][0] == {"estimate": None}


def test_compare(run):
    models = ["rows.csv", "size ~ g", "size ~ g + x", "--family", "gamma"]
    assert "rows" in run("compare", *models, status=2).err
    assert json.loads(run("compare", *models, "--common-rows", "--json").out)["best"] == models[2]
    assert "Tests of nested fits" in run("compare", *models, "--common-rows").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "absent.csv", "y ~ x"], "Cannot open absent.csv"),
        (["fit", "rows.csv", "size ~ open('made', 'w')"], "Unknown function 'open'"),
        (["fit", "rows.csv", "size ~ x", "--fixed", "x"], "NAME=NUMBER"),
        (["fit", "rows.csv", "size ~ x", "--plot", "plot.doc"], ".png"),
        (["fit", "rows.csv", "size ~ x", "--neighbours", "3"], "neighbours"),
        (["predict", "rows.csv", "rows.csv"], "rows.csv"),
        (["compare", "rows.csv", "size ~ x"], "at least two"),
    ],
)
def test_invalid_input_prints_one_message(run, arguments, message):
    output = run(*arguments, status=2)
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert message in output.err


def test_small_fit_imports_no_slow_modules(rows):
    code = (
        "import sys\nfrom likewise.cli.app import main\ntry: main()\nfinally: print(*sys.modules)"
    )
    command = [sys.executable, "-c", code, "fit", "-", "hit ~ x + g", "--family", "binomial"]
    completed = subprocess.run(
        command, input=rows.to_csv(), capture_output=True, text=True, check=True
    )
    assert "r* intervals" in completed.stdout
    heavy = {"jax", "matplotlib", "scipy.stats", "scipy.optimize", "formulaic", "rich", "joblib"}
    assert not heavy & set(completed.stdout.split())
