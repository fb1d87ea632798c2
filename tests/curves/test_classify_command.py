import json
import re
import sys
from io import StringIO

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from likewise.cli.app import main


@pytest.fixture
def run(train, new_curves, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train.to_csv("train.csv", sep=";", decimal=",", encoding="utf-8-sig", index=False)
    new_curves.to_csv("new.csv", index=False)

    def command(line, status=0):
        monkeypatch.setattr(sys, "argv", ["likewise", *line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert (exit_info.value.code or 0) == status, output.err
        return output

    return command


def test_train_save_and_classify_again(run, new_curves, tmp_path):
    line = "classify train.csv new.csv --id curve --time time --label kind --save saved --json"
    content = json.loads(run(line).out)
    assert content["predictions"] == new_curves.groupby("curve").kind.first().tolist()
    assert content["accuracy"] == 1

    new_curves.drop(columns="kind").to_csv("unlabelled.csv", index=False)
    reloaded = json.loads(run("classify saved unlabelled.csv --json --compare 0").out)
    assert reloaded["probabilities"] == content["probabilities"]
    assert reloaded["comparison"]["best"] == "bump"
    assert "accuracy" not in reloaded

    assert "9 of 9" in run("classify saved new.csv --plot plot.png").out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train.csv new.csv", "--label"),
        ("train.csv new.csv --label knd", "'kind'"),
        ("train.csv absent.csv --label kind", "absent.csv"),
        ("train.csv new.csv --label kind --compare 99", "99"),
    ],
)
def test_invalid_arguments_give_one_error_message(run, line, message):
    assert message in run(f"classify {line}", status=2).err


def test_the_demo_output_is_short_and_consistent(run):
    output = run("demo")
    lines = output.out.splitlines()
    assert len(lines) <= 35
    assert max(map(len, lines)) <= 80
    assert lines[0].endswith("?")
    # Dynamic time warping is right for 0.70 of these curves.
    assert float(re.search(r"Accuracy +([\d.]+)", output.out)[1]) > 0.70
    assert all(line.endswith("%") for line in output.err.splitlines())  # Progress, and no notes.

    table = pd.read_csv(StringIO("\n".join(lines[-11:])), sep=r"\s+", na_values="-")
    temperature = float(re.search(r"log_ratio / ([\d.]+)", output.out)[1])
    assert_allclose(table.tempered, table.log_ratio / temperature, rtol=0.002, atol=0.002)
    weights = table.prior * np.exp(table.tempered)
    assert_allclose(table.probability, weights / weights.sum(), atol=0.002)
    relevant = table[table.probability >= 0.01]
    assert len(relevant) > 1
    assert ((relevant.rhat <= 1.05) & (relevant.ess > 100) & (relevant.se <= 0.25)).all()
