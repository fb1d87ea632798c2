import json

import numpy as np
import pandas as pd
import pytest

import likewise as lw
from likewise.data.archive import read_archive, write_archive
from likewise.inference.output.deserialization import restore_fit


@pytest.fixture
def fit():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.random(50), "g": np.resize(["a", "<b>", "c"], 50)})
    data = data.assign(y=rng.poisson(np.exp(1 + data.x)), school=np.arange(50) // 5)
    data.loc[4, "x"] = np.nan
    return lw.fit("y ~ poly(x, 2) + g", data, family="poisson").robust(data.school)


def test_a_loaded_fit_is_the_same_fit(fit, tmp_path):
    fit.save(tmp_path / "fit.lw")
    loaded, new = lw.load(tmp_path / "fit.lw"), {"x": [0.3], "g": ["c"]}
    assert str(loaded) == str(fit)
    assert loaded.to_json() == fit.to_json()
    expected = fit.predict(new, interval="confidence")
    pd.testing.assert_frame_equal(
        loaded.predict(new, interval="confidence"), expected, check_exact=True
    )


def test_a_file_survives_a_change_of_working_coordinates(fit, tmp_path):
    fit.save(tmp_path / "fit.lw")
    content = read_archive(tmp_path / "fit.lw")[1]
    content["estimates"]["x"] = 2 * fit.x
    content["estimates"]["covariance"] = 4 * fit.working_covariance
    content["jacobian"] = content["jacobian"] / 2
    loaded = restore_fit(fit.model, content)
    np.testing.assert_allclose(loaded.x, fit.x)
    np.testing.assert_allclose(loaded.working_covariance, fit.working_covariance, atol=1e-14)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content.pop("estimates"),
        lambda content: content["estimates"].update(x=np.zeros(1)),
        lambda content: content["recipe"].update(formula="y ~ __import__('os').getpid()"),
        lambda content: content["recipe"].update(formula="y ~ g"),
    ],
)
def test_loading_a_corrupt_fit_raises(fit, tmp_path, damage):
    fit.save(tmp_path / "fit.lw")
    kind, content = read_archive(tmp_path / "fit.lw")
    damage(content)
    write_archive(tmp_path / "fit.lw", kind, content)
    with pytest.raises(lw.LikewiseError):
        lw.load(tmp_path / "fit.lw")


def test_reports_escape_html(fit):
    assert "<b>" not in lw.fit("y ~ 0 + g", fit.model.table)._repr_html_()
    assert json.loads(fit.to_json())["params"] == pytest.approx(fit.params.to_dict())
