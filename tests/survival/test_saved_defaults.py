"""Fits saved by version 0.1.0, on data for which a default has since changed."""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import likewise as lw

FILES = Path(__file__).with_name("files")
EXPECTED = json.loads((FILES / "expected.json").read_text())


@pytest.mark.parametrize("kind", EXPECTED)
def test_a_saved_fit_keeps_its_likelihood_and_predictions(kind, tmp_path):
    lw.load(FILES / f"{kind}.lw").save(tmp_path / "copy.lw")
    for path in (FILES / f"{kind}.lw", tmp_path / "copy.lw"):
        fit = lw.load(path)
        assert fit.likelihood.compute_value(fit.x) == pytest.approx(
            EXPECTED[kind]["loglik"], abs=1e-4
        )
        assert_allclose(fit.predict()[:3], EXPECTED[kind]["predictions"], rtol=1e-4)
