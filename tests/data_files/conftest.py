import json
import sys

import numpy as np
import pandas as pd
import pytest

from likewise.cli.app import main


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["likewise", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert (exit_info.value.code or 0) == status, output.err
        return output

    return run


@pytest.fixture
def run_json(run_command):
    return lambda *arguments: json.loads(run_command(*arguments, "--json").out)


@pytest.fixture
def predict_file(run_json):
    def predict(saved, path, *options):
        rows = run_json("predict", saved, path, *options)["predictions"]
        return [np.nan if row["estimate"] is None else row["estimate"] for row in rows]

    return predict


@pytest.fixture
def grouped():
    """Six well-separated groups, labelled a to f."""
    rng, codes = np.random.default_rng(1), np.arange(36) % 6
    x = rng.uniform(1, 9, 36).round(2)
    y = (20 + x + 3 * rng.normal(size=6)[codes] + rng.normal(size=36)).round(2)
    return pd.DataFrame({"g": np.array(list("abcdef"))[codes], "x": x, "y": y})
