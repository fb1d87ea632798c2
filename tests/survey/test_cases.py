"""Answers from R's survey 4.5."""

import numpy as np
import pytest
import reference

import likewise as lw

DESIGNS = {
    "apistrat.csv": {"strata": "stype", "weights": "pw", "fpc": "fpc"},
    "apiclus1.csv": {"psu": "dnum", "weights": "pw", "fpc": "fpc"},
    "apiclus2.csv": {"psu": ["dnum", "snum"], "weights": "pw", "fpc": ["fpc1", "fpc2"]},
    "nhanes_chol.csv": {"strata": "stratum", "psu": "psu", "weights": "weight"},
}


def load_case(name):
    record = reference.case("survey", name)
    return lw.Design(reference.table(record["data"]), **DESIGNS[record["data"]]), record["expect"]


def check_estimate(result, expected, name=None):
    name = name or result.params.index[0]
    assert result.params[name] == pytest.approx(expected["estimate"], rel=1e-8)
    for field in {"se", "deff", "deff_with_replacement"} & expected.keys():
        assert getattr(result, field)[name] == pytest.approx(expected[field], rel=1e-7)
    if "ci95_t" in expected:
        assert result.confint().loc[name].tolist() == pytest.approx(expected["ci95_t"], rel=1e-8)


def check_fit(fit, expected):
    names = list(expected["coef"])
    assert fit.params[names].to_dict() == pytest.approx(expected["coef"], rel=1e-6)
    assert fit.se[names].to_dict() == pytest.approx(expected["se"], rel=1e-5)
    assert fit.test(names[1]).residual_df == expected["df_residual"]
    assert fit.nobs == expected.get("n_used", fit.nobs)


def check_tests(fit, term, expected):
    test, wald = fit.test(term), fit.test(term, method="wald")
    assert test.statistic == pytest.approx(expected["lr_over_mean_eigenvalue"], rel=1e-5)
    assert test.ratio == pytest.approx(expected["lr_with_mean_one_weights"], rel=1e-5)
    assert test.eigenvalues == pytest.approx(
        expected["eigenvalues_with_mean_one_weights"], rel=1e-5
    )
    assert test.pvalue == pytest.approx(expected["p_f_mixture"], rel=1e-4)
    assert wald.statistic / wald.df == pytest.approx(expected["wald_F"], rel=1e-5)
    assert wald.pvalue == pytest.approx(expected["wald_p"], rel=1e-4)


@pytest.mark.parametrize("name", ["stratified", "cluster_one_stage", "cluster_two_stage"])
def test_means_totals_and_ratios(name):
    design, expected = load_case(f"svy_{name}")
    assert design.df == expected["design_df"]
    check_estimate(design.mean("api00"), expected["mean_api00"])
    check_estimate(design.total("api_stu"), expected["total_api_stu"])
    check_estimate(design.ratio("api00", "api99"), expected["ratio_api00_over_api99"])
    if "linear" in expected:
        check_fit(lw.fit("api00 ~ ell + meals + mobility", design), expected["linear"])


def test_quantiles():
    design, expected = load_case("svy_stratified")
    rows = expected["quantiles_api00"]
    result = design.quantile("api00", [row["p"] for row in rows])
    assert result.params.tolist() == [row["estimate"] for row in rows]
    assert result.confint().to_numpy().tolist() == [row["ci95"] for row in rows]


def test_regressions():
    design, expected = load_case("svy_glm_stratified")
    check_fit(lw.fit("api00 ~ ell + meals + mobility", design), expected["linear"])
    logistic = lw.fit("sch_wide ~ ell + meals + mobility", design, family="binomial")
    check_fit(logistic, expected["logistic"])


def test_domains():
    design, expected = load_case("svy_domain")
    for level, entry in expected["mean_api00_by_stype"].items():
        check_estimate(design.mean("api00", by="stype"), entry, level)
        check_estimate(design.subset(design.data["stype"] == level).mean("api00"), entry)
    check_estimate(design.subset("stype == 'H'").total("enroll"), expected["total_enroll_H"])


def test_calibration():
    design, expected = load_case("svy_calibration")
    counts = {"E": 4421, "H": 755, "M": 1018}
    designs = {
        "poststratified": design.poststratify("stype", counts),
        "linear": design.calibrate({"stype": counts, "api99": 3914069}),
        "raking": design.rake({"stype": counts, "api99": 3914069}),
    }
    for name, entry in designs.items():
        check_estimate(entry.mean("api00"), expected[name]["mean_api00"])
        check_estimate(entry.total("enroll"), expected[name]["total_enroll"])
        assert [entry.weights.min(), entry.weights.max()] == pytest.approx(
            expected[name]["weight_range"]
        )


@pytest.mark.parametrize("made", [False, True])
@pytest.mark.parametrize(
    ("centre", "key"), [("mean", "replicate_mean"), ("estimate", "full_sample")]
)
def test_jackknife(made, centre, key):
    expected = reference.case("survey", "svy_replicate_jackknife")["expect"]
    if made:
        data, options = reference.table("apiclus1.csv"), DESIGNS["apiclus1.csv"]
        design = lw.Design(data, **options, replicates="jackknife", centre=centre)
    else:
        data, scale = reference.table("apiclus1_jk.csv"), expected["scale"]
        design = lw.Design(data, weights="pw", replicates="rep", scale=scale, centre=centre)
    expected = expected[f"centred_at_{key}"]
    check_estimate(design.mean("api00"), expected["mean_api00"])
    check_estimate(design.ratio("api00", "api99"), expected["ratio_api00_over_api99"])
    check_fit(lw.fit("sch_wide ~ ell + meals", design, family="binomial"), expected["logistic"])


def test_rao_scott():
    design, expected = load_case("svy_rao_scott_lrt")
    fit = lw.fit("sch_wide ~ ell + meals + stype", design, family="binomial")
    check_fit(fit, expected)
    check_tests(fit, "stype", expected["test_stype"])
    check_tests(fit, "ell", expected["test_ell"])
    for end in fit.confint("ell").iloc[0, :2]:
        assert fit.test({"ell": end}).pvalue == pytest.approx(0.05, abs=1e-5)


def test_nhanes():
    design, expected = load_case("svy_nhanes")
    assert design.df == expected["design_df"]
    check_estimate(design.mean("hi_chol"), expected["mean_hi_chol"])
    for level, entry in expected["by_race"].items():
        check_estimate(design.proportion("hi_chol", by="race"), entry, level)
    fit = lw.fit("hi_chol ~ race + age + sex", design, family="binomial")
    check_fit(fit, expected["logistic"])
    check_tests(fit, "race", expected["test_race"])
    smaller = lw.fit("hi_chol ~ age + sex", design, family="binomial")
    tests = lw.compare({"race": fit, "none": smaller}).tests
    assert np.isclose(tests.loc["race", "pvalue"], expected["test_race"]["p_f_mixture"], rtol=1e-4)
