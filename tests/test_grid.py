"""Inference on fits of particular kinds and statuses."""

import numpy as np
import pytest
from model_kinds import STATES, formula, get_fit, get_null_near_estimate, table

import likewise as lw
from likewise.inference.estimation.estimates import STATUSES

pytestmark = pytest.mark.filterwarnings("error", "ignore:No maximum was found")


@pytest.mark.parametrize("status", [kind for kind in STATES if kind in STATUSES])
def test_each_status_is_reported(status):
    assert get_fit(status).status == status


@pytest.mark.parametrize("kind", ["separation", "not-converged", "no-parameters"])
def test_a_report_and_a_saved_file_keep_the_status(kind, tmp_path):
    fit = get_fit(kind)
    fit.report(tmp_path / "page.html", "wald")
    fit.save(tmp_path / "fit")
    assert lw.load(tmp_path / "fit").summary("wald").to_text() == fit.summary("wald").to_text()
    assert fit.status in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("kind", ["robust", "survey", "survey-mixed"])
def test_nothing_is_simulated_from_a_model_that_the_fit_distrusts(kind):
    fit, null = get_fit(kind), get_null_near_estimate(get_fit(kind))
    for work in (fit.bootstrap, lambda: fit.test(null, "bootstrap"), lambda: fit.calibrate(null)):
        with pytest.raises(lw.NotApplicableError, match="simulated from the model"):
            work()


def test_a_steeply_separated_slope_has_a_finite_lower_end():
    fit = get_fit("separation")
    assert fit.test({"x": fit.confint("x").lower.item()}).pvalue == pytest.approx(0.05, abs=1e-4)


def test_reml_fits_that_hold_different_coefficients_are_compared_by_ml():
    fit, ml = get_fit("reml"), formula("y ~ x + (1 | g)")()
    tests = lw.compare({"free": fit, "held": fit.holding({"x": 0})}).tests
    assert tests.pvalue.item() == pytest.approx(ml.test("x").pvalue, rel=1e-4)


def test_a_wald_table_of_terms_leaves_out_the_grouping_terms():
    assert list(get_fit("mixed").anova("wald").index) == ["x"]


def test_sandwich_errors_from_few_groups_use_a_t_distribution():
    assert get_fit("mixed").robust().test("x", "wald").reference == "F(1, 11)"


def test_a_composite_estimate_on_its_boundary_has_a_pvalue_of_one_there():
    smooth = table().assign(z=lambda d: np.sin(d.row / 1.2) + np.cos(d.col / 1.5))
    fit = lw.fit("z ~ field(row, col)", smooth, method="pairwise", cutoff=2)
    assert fit.test({"sigma": 0}).pvalue == 1
