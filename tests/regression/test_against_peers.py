"""Estimates, errors and log-likelihoods against statsmodels, SciPy, R and the reference cases."""

import numpy as np
import pandas as pd
import pytest
import reference
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.discrete.truncated_model import TruncatedLFPoisson
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.othermod.betareg import BetaModel
from statsmodels.tools.numdiff import approx_fprime, approx_hess3

import likewise as lw

pytestmark = pytest.mark.filterwarnings("ignore:.*does not respect the domain")
LINKS = {
    "identity": sm.families.links.Identity,
    "log": sm.families.links.Log,
    "sqrt": sm.families.links.Sqrt,
    "inverse": sm.families.links.InversePower,
    "logit": sm.families.links.Logit,
    "probit": sm.families.links.Probit,
    "cloglog": sm.families.links.CLogLog,
    "cauchit": sm.families.links.Cauchy,
}
TOLERANCES = ["logit", "probit", "cloglog", "cauchit"]


def build_design(rows):
    return np.column_stack([np.ones(len(rows)), rows.x, rows.g == "b", rows.g == "c"])


def assert_maximum_of(loglik, fit):
    """Assert that `fit` maximises `loglik`, and matches its value and curvature."""
    assert fit.status == "ok"
    at, se = fit.params.to_numpy(), fit.se.to_numpy()

    def scaled(z):
        return loglik(at + se * z)

    origin = np.zeros(len(at))
    assert_allclose(fit.loglik, loglik(at), rtol=1e-10)
    assert_allclose(approx_fprime(origin, scaled, 1e-4, centered=True), 0, atol=1e-4)
    covariance = np.linalg.inv(-approx_hess3(origin, scaled, 1e-3))
    assert_allclose(covariance, fit.cov / np.outer(se, se), atol=1e-4)


@pytest.mark.parametrize(
    ("response", "name", "link"),
    [
        *(("hit", "Binomial", link) for link in [*TOLERANCES, "log", "identity"]),
        *(("count", "Poisson", link) for link in ["log", "identity", "sqrt"]),
        *(("size", "Gaussian", link) for link in ["identity", "log", "inverse"]),
        *(("size", "Gamma", link) for link in ["log", "inverse", "identity"]),
        *(("count", "NegativeBinomial", link) for link in ["log", "identity", "sqrt"]),
    ],
)
def test_generalised_linear_models(rows, response, name, link):
    family = name.lower().replace("eb", "e_b")
    fit = lw.fit(f"{response} ~ x + g", rows, family=family, link=link)

    def glm(extra):
        options = {"alpha": 1 / extra[0]} if name == "NegativeBinomial" else {}
        kind = getattr(sm.families, name)(LINKS[link](), check_link=False, **options)
        return sm.GLM(rows[response].to_numpy(), build_design(rows), kind)

    def loglik(p):
        scale = {"Gaussian": p[-1] ** 2, "Gamma": 1 / p[-1]}.get(name, 1.0)
        return glm(p[4:]).loglike(p[:4], scale)

    assert_allclose(fit.params[:4], glm(fit.params.to_numpy()[4:]).fit(tol=1e-13).params, atol=1e-5)
    assert_maximum_of(loglik, fit)


@pytest.mark.parametrize("link", TOLERANCES)
def test_beta(rows, link):
    model = BetaModel(rows.share.to_numpy(), build_design(rows), link=LINKS[link]())
    fit = lw.fit("share ~ x + g", rows, family="beta", link=link)
    assert_maximum_of(lambda p: model.loglike(np.append(p[:4], np.log(p[4]))), fit)


@pytest.mark.parametrize("link", TOLERANCES)
def test_ordinal(rows, link):
    distribution = {"cloglog": stats.gumbel_l, "cauchit": stats.cauchy}.get(link, link)
    model = OrderedModel(
        rows.grade.to_numpy(), build_design(rows)[:, 1:] + [5, 0, 0], distr=distribution
    )
    fit = lw.fit("grade ~ I(x + 5) + g", rows, family="ordinal", link=link)
    assert list(fit.params.index[3:]) == ["0|1", "1|2", "2|3"]
    assert_maximum_of(lambda p: model.loglike(np.append(p[:4], np.log(np.diff(p[3:])))), fit)
    p = fit.params.to_numpy()
    expected = model.predict(np.append(p[:4], np.log(np.diff(p[3:]))))
    assert_allclose(fit.predict(), expected, atol=1e-12)
    assert_allclose(fit.predict(scale="link"), model.exog @ p[:3], atol=1e-12)


@pytest.mark.parametrize("link", ["identity", "log", "inverse"])
def test_student_t(rows, link):
    def loglik(p):
        return stats.t.logpdf(
            rows.heavy, p[5], LINKS[link]().inverse(build_design(rows) @ p[:4]), p[4]
        ).sum()

    assert_maximum_of(loglik, lw.fit("heavy ~ x + g", rows, family="student_t", link=link))


def test_zero_inflation_and_hurdle(rows):
    y, x = rows["sparse"].to_numpy(), build_design(rows)
    poisson = sm.ZeroInflatedPoisson(y, x, x[:, :2])
    fit = lw.fit("sparse ~ x + g", rows, family="poisson", zero_inflation="~ x")
    assert_maximum_of(lambda p: poisson.loglike(np.roll(p, 2)), fit)
    assert_allclose(fit.predict(), poisson.predict(np.roll(fit.params, 2)))

    negative = sm.ZeroInflatedNegativeBinomialP(y, x, x[:, :1])
    fit = lw.fit("sparse ~ x + g", rows, family="negative_binomial", zero_inflation="~ 1")
    assert_maximum_of(lambda p: negative.loglike(np.array([p[5], *p[:4], 1 / p[4]])), fit)

    zeros, rest = sm.Logit(y == 0, x[:, :2]), TruncatedLFPoisson(y, x)
    fit = lw.fit("sparse ~ x + g", rows, family="poisson", hurdle="~ x")
    assert_maximum_of(lambda p: rest.loglike(p[:4]) + zeros.loglike(p[4:]), fit)


def test_weibull_with_censoring_and_delayed_entry(rows):
    def loglik(shape, log_scale):
        distribution = stats.weibull_min(shape, scale=np.exp(log_scale))
        observed = np.where(
            rows.event, distribution.logpdf(rows.time), distribution.logsf(rows.time)
        )
        return (observed - distribution.logsf(rows.entry)).sum()

    formula, x = "Surv(entry, time, event) ~ x + g", build_design(rows)
    fit = lw.fit(formula, rows, family="weibull")
    assert_maximum_of(lambda p: loglik(p[4], -x @ p[:4] / p[4]), fit)
    fit = lw.fit(formula, rows, family="weibull", parameterisation="aft")
    assert_maximum_of(lambda p: loglik(1 / p[4], x @ p[:4]), fit)


def test_precision_weights(rows):
    fit = lw.fit("size ~ x + g", rows, precision_weights="times")
    reference_fit = sm.WLS(rows["size"], build_design(rows), rows.times).fit()
    assert_allclose([*fit.params[:4], fit.loglik], [*reference_fit.params, reference_fit.llf])
    expected = reference_fit.get_prediction(build_design(rows), weights=rows.times).conf_int(
        obs=True
    )
    assert_allclose(fit.predict(interval="prediction")[["lower", "upper"]], expected)

    def loglik(p):
        shape = p[4] * rows.times
        return stats.gamma.logpdf(
            rows["size"], shape, 0, np.exp(build_design(rows) @ p[:4]) / shape
        ).sum()

    assert_maximum_of(
        loglik, lw.fit("size ~ x + g", rows, family="gamma", precision_weights="times")
    )


def test_binomial_proportions_take_their_trials_from_the_weights():
    herds = lw.dataset("cbpp")
    fit = lw.fit("incidence / size ~ period", herds, family="binomial", precision_weights="size")
    assert_allclose(fit.loglik, -99.02919949)  # R: glm(cbind(incidence, size - incidence) ~ period)


#: The log-likelihood and coefficients from R 4.4, after the command that gave them.
R_RESULTS = {
    "survreg(Surv(time, status) ~ age + female, kidney)": (
        ("kidney", "Surv(time, status) ~ age + female"),
        {"family": "weibull", "parameterisation": "aft"},
        [-336.5541565, 4.283051522, -0.004034198646, 0.9654836371, 1.103319445],
    ),
    "glmmTMB(Reaction ~ Days, sleepstudy, dispformula = ~Days)": (
        ("sleepstudy", "Reaction ~ Days"),
        {"dispersion": "~ Days"},
        [-938.71636566, 252.9435965, 10.05802551, 3.389150667, 0.09044487],
    ),
    "glmmTMB(time ~ age, kidney, nbinom2, dispformula = ~female)": (
        ("kidney", "time ~ age"),
        {"family": "negative_binomial", "dispersion": "~ female"},
        [-423.23405378, 5.151012987, -0.01128450067, -0.6433079576, 0.5515964726],
    ),
    "glmmTMB(time ~ age, kidney, Gamma('log'), dispformula = ~female)": (
        ("kidney", "time ~ age"),
        {"family": "gamma", "dispersion": "~ female"},
        [-422.68620898, 5.149324907, -0.01125996846, -0.6402566329, 0.5394229761],
    ),
    "glmmTMB(cbind(incidence, size - incidence) ~ period, cbpp, binomial, ziformula = ~1)": (
        ("cbpp", "cbind(incidence, size - incidence) ~ period"),
        {"family": "binomial", "zero_inflation": "~ 1"},
        [-94.889397219, -1.147417563, -1.131559129, -1.047454181, -1.779791088, -1.802505535],
    ),
    "glmmTMB(incidence ~ period, cbpp, truncated_nbinom2, ziformula = ~size)": (
        ("cbpp", "incidence ~ period"),
        {"family": "negative_binomial", "hurdle": "~ size"},
        [-92.69526138, 1.2459, -1.31197, -0.911048, -2.103831, 1.146395, 1.00031, -0.0990791],
    ),
}


@pytest.mark.parametrize("command", R_RESULTS)
def test_fits_match_r(command):
    (name, formula), options, (loglik, *estimates) = R_RESULTS[command]
    fit = lw.fit(formula, lw.dataset(name), **options)
    assert_allclose(fit.loglik, loglik, atol=1e-6)
    assert_allclose((fit.params - estimates) / fit.se, 0, atol=1e-3)


def test_a_natural_spline_predicts_as_in_r():
    # predict(lm(Reaction ~ ns(Days, df = 3), sleepstudy), list(Days = 12), interval = "prediction")
    fit = lw.fit("Reaction ~ ns(Days, df=3)", lw.dataset("sleepstudy"))
    result = fit.predict({"Days": 12}, interval="prediction").drop(columns="se")
    assert_allclose(result, [[385.4984487, 276.4373702, 494.5595271]])


def test_means_match_emmeans():
    # e <- emmeans(lm(log(time) ~ band * factor(female) + status), ~band, cov.keep = character(0))
    data = lw.dataset("kidney").assign(band=lambda d: pd.cut(d.age, [0, 35, 50, 99]))
    means = lw.fit("log(time) ~ band * C(female) + status", data).means("band")
    assert_allclose(means.table.estimate, [3.512236278, 4.078927177, 3.326442086])
    assert_allclose(means.table.lower, [2.939634320, 3.423961031, 2.878867321])
    pairs = means.contrasts().table  # summary(pairs(e), infer = TRUE)
    assert_allclose(pairs.pvalue, [0.4021341891, 0.8651146530, 0.1491473458], rtol=1e-6)
    assert_allclose(pairs.lower, [-1.6138949891, -0.6811594351, -0.2010150178], rtol=1e-5)

    # e <- emmeans(glm(cbind(incidence, size - incidence) ~ period, binomial), ~period, type = "r")
    formula = "cbind(incidence, size - incidence) ~ period"
    means = lw.fit(formula, lw.dataset("cbpp"), family="binomial").means("period")
    assert_allclose(means.table.lower, [0.1746446, 0.0504294, 0.0425368, 0.0216807], rtol=1e-4)
    odds = means.contrasts("control").table  # contrast(e, "trt.vs.ctrl", adjust = "sidak")
    assert_allclose(odds.estimate, [0.3101303069, 0.2721490639, 0.1682543199], rtol=1e-5)
    assert_allclose(odds.upper, [0.6220007095, 0.5744586809, 0.4511262176], rtol=1e-4)
    assert_allclose(odds.pvalue, [1.769839e-04, 9.571245e-05, 4.791156e-05], rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "formula", "options"),
    [
        (
            "ho_logistic_urine",
            "crystals ~ gravity + ph + osmo + conduct + urea + calc",
            {"family": "binomial"},
        ),
        (
            "ho_student_regression_nuclear",
            "np.log(cost) ~ date + np.log(cap) + ne + ct + np.log(cum_n) + pt",
            {"family": "student_t", "fixed": {"df": 4}},
        ),
        (
            "ho_weibull_regression_leuk",
            "time ~ ag + np.log10(wbc)",
            {"family": "weibull", "parameterisation": "aft"},
        ),
    ],
)
def test_reference_cases(name, formula, options):
    case = reference.case("higher_order", name)
    expected, fit = case["expect"], lw.fit(formula, reference.table(case["data"]), **options)
    names = list(expected["mle"])
    assert_allclose(fit.params[names], list(expected["mle"].values()), rtol=1e-5)
    assert_allclose(fit.se[names], [expected["se"][name] for name in names], rtol=1e-5)
    assert_allclose(fit.loglik, expected["loglik"], atol=1e-7, rtol=0)
    for key in (key for key in expected if key.startswith("interest_")):
        for test in expected[key]["tests"]:
            null = {key.removeprefix("interest_"): test["null"]}
            for method, entry in [("wald", "wald"), ("score", "score_null_info"), ("lr", "r")]:
                if test[entry] is not None:
                    assert_allclose(fit.test(null, method).signed_root, test[entry], atol=1e-4)
