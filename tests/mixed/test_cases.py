"""Classic data sets, against answers found by other means."""

import numpy as np
import pandas as pd
import pytest
import reference

import likewise as lw

FAMILIES = {
    "sleepstudy_lmm": "gaussian",
    "dyestuff_boundary_lrt": "gaussian",
    "grouseticks_crossed_laplace": "poisson",
    **{
        f"{name}_{likelihood}": family
        for name, family in [
            ("cbpp", "binomial"),
            ("toenail", "binomial"),
            ("salamander_mating", "binomial"),
            ("epil_intercept", "poisson"),
            ("epil_slope", "poisson"),
            ("grouseticks_nested", "poisson"),
            ("salamander_counts_negbin", "negative_binomial"),
            ("salamander_counts_zip", "poisson"),
        ]
        for likelihood in ("laplace", "exact")
    },
}


@pytest.mark.parametrize("name", FAMILIES)
def test_reference_case(name):
    case = reference.case("latent", name)
    expected, tolerance = case["expect"], case["tolerance"]
    fit = lw.fit(
        case["model"].split(";")[0],
        reference.table(case["data"]),
        family=FAMILIES[name],
        zero_inflation="~ mined" if "zip" in name else None,
        method="laplace" if "laplace" in name else "auto",
    )
    se = pd.Series(expected["se"])
    assert fit.status == "ok"
    assert list(fit.params.index) == list(se.index)
    assert fit.loglik == pytest.approx(expected["loglik"], abs=tolerance["loglik_abs"])
    differences = (fit.params - pd.Series(expected["estimate"])) / se
    assert differences.abs().max() < tolerance["estimate_abs_in_se"]
    np.testing.assert_allclose(fit.se, se, rtol=tolerance["se_rel"])
    if "profile_ci_95" in expected:
        limits = pd.DataFrame(expected["profile_ci_95"], ["lower", "upper"]).T
        differences = (fit.confint(method="profile")[["lower", "upper"]] - limits).div(se, axis=0)
        assert differences.abs().to_numpy().max() < tolerance["profile_ci_abs_in_se"]
    if "lrt_p_value" in expected:
        baseline = lw.fit("Yield ~ 1", reference.table(case["data"]))
        test = fit.test({"sd(Intercept|Batch)": 0}, method="lr")
        assert test.statistic == pytest.approx(expected["lrt_statistic"], abs=2e-3)
        assert test.pvalue == pytest.approx(expected["lrt_p_value"], rel=0.01)
        assert fit.test("(1 | Batch)", method="lr").pvalue == pytest.approx(test.pvalue)
        assert baseline.loglik == pytest.approx(expected["loglik_null"])


@pytest.mark.parametrize(
    ("name", "terms"), [("kidney", "age + female + (1 | id)"), ("rats", "rx + (1 | litter)")]
)
def test_weibull_with_a_lognormal_frailty(name, terms):
    case = reference.case("latent", f"{name}_weibull_lognormal")
    expected, se = case["expect"], pd.Series(case["expect"]["se"])
    fit = lw.fit(f"Surv(time, status) ~ {terms}", reference.table(case["data"]), family="weibull")
    assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-3)
    assert ((fit.params - pd.Series(expected["estimate"])) / se).abs().max(skipna=False) < 0.01
    np.testing.assert_allclose(fit.se[se.index], se, rtol=0.01)
    assert fit.test({se.index[-1]: 0}, method="lr").pvalue == pytest.approx(
        expected["lrt_p_value"], rel=0.01
    )
