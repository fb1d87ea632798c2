"""Other designs and models, against the answers that peer.R gets from R's survey 4.5."""

import json
from pathlib import Path

import pytest

import likewise as lw

PEER = json.loads(Path(__file__).with_name("peer.json").read_text())
MARGINS = {"g": {"a": 1400, "b": 1400, "c": 1200}, "sex": {"f": 1900, "m": 2100}}
DESIGN_OPTIONS = {"strata": "stratum", "psu": "psu", "weights": "w"}


def assert_matches_r(name, result, rel=1e-6):
    estimate_count = len(PEER[name]) // 2
    assert [*result.params[:estimate_count], *result.se[:estimate_count]] == pytest.approx(
        PEER[name], rel=rel
    )


def test_three_stages_with_a_certainty_stratum(data):
    stages = {"psu": ["psu", "house", "person"], "fpc": ["N1", "N2", "N3"]}
    design = lw.Design(data, strata="stratum", **stages)
    assert_matches_r("three stages", design.total("y"))
    assert_matches_r("three stages, domain", design.subset("x > 0.8").mean("y"))
    assert_matches_r("poisson", lw.fit("count ~ x + g", design, family="poisson"))


def test_descriptive(design):
    assert_matches_r("factor", design.mean("g"))
    assert_matches_r("ratio by", design.ratio("y", "time", by="sex"))
    assert_matches_r("quantile", design.subset("sex == 'f'").quantile("y", [0.3, 0.6]))
    by_sex = design.mean("y", by="sex")
    difference, se = PEER["contrast"]
    assert by_sex.estimate("m - f").iloc[0, :2].tolist() == pytest.approx(
        [difference, se], rel=1e-6
    )
    assert by_sex.test("m - f").signed_root == pytest.approx(difference / se, rel=1e-6)
    for method in ("logit", "beta"):
        limits = design.proportion("ill").confint(method=method)
        assert limits.loc["ill"].tolist() == pytest.approx(PEER[method], rel=1e-6)


@pytest.mark.parametrize("rule", ["certainty", "adjust", "average"])
def test_lonely_psus(data, rule):
    design = lw.Design(data, strata="lonely", psu="psu", weights="w", lonely_psu=rule)
    assert_matches_r(rule, design.total("y"))
    assert_matches_r(f"{rule} domain", design.subset("(stratum > 2) & (lonely != 8)").total("y"))


def test_calibration(design):
    raked = design.rake(MARGINS)
    assert_matches_r("raked", raked.mean("y"))
    assert_matches_r("raked domain", raked.subset("x > 0").total("y"))
    assert_matches_r("raked model", lw.fit("y ~ x", raked))
    assert_matches_r("bounded", design.calibrate(MARGINS, bounds=(0.6, 2)).mean("y"))


def test_replicates(data):
    design = lw.Design(data, **DESIGN_OPTIONS, replicates="jackknife")
    assert_matches_r("jackknife", design.mean("y"))
    assert_matches_r("jackknife raked", design.rake(MARGINS).mean("y"))
    assert_matches_r("jackknife poisson", lw.fit("count ~ x + g", design, family="poisson"))
    cox = lw.fit("Surv(time, status) ~ x + sex", design, family="cox", ties="breslow")
    assert_matches_r("jackknife cox", cox, 1e-5)
    assert_matches_r(
        "fay",
        lw.Design(data, **DESIGN_OPTIONS | {"psu": "half"}, replicates="fay", fay=0.3).total("y"),
    )


def test_other_families(design):
    assert_matches_r("gamma", lw.fit("y ~ x", design, family="gamma", link="inverse"))
    assert_matches_r("ordinal", lw.fit("grade ~ x", design, family="ordinal"), 1e-4)
    for ties in ("breslow", "efron"):
        assert_matches_r(
            ties, lw.fit("Surv(time, status) ~ x + sex", design, family="cox", ties=ties), 1e-5
        )
