"""r* and related statistics against closed forms, exact distributions and R's cond and marg."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from reference import case, table

import likewise as lw


def declare_positive_param(name, start=1.0):
    return numpyro.param(name, start, constraint=constraints.positive)


def exponential_model(hours):
    numpyro.sample("hours", dist.Exponential(1 / declare_positive_param("psi")), obs=hours)


def cauchy_model(y):
    numpyro.sample("y", dist.Cauchy(numpyro.param("theta", 2.0), 1.0), obs=y)


def gamma_model(hours):
    numpyro.sample(
        "hours",
        dist.Gamma(declare_positive_param("shape"), declare_positive_param("rate", 0.01)),
        obs=hours,
    )


def declare_pair_parameters():
    rho = numpyro.param("rho", 0.0, constraint=constraints.interval(-1, 1))
    return rho, numpyro.param("mu", jnp.zeros(2)), declare_positive_param("sigma", jnp.ones(2))


def joint_pair_model(drug1, drug2):
    rho, mu, sigma = declare_pair_parameters()
    covariance = jnp.outer(sigma, sigma) * (rho + (1 - rho) * jnp.eye(2))
    numpyro.sample("y", dist.MultivariateNormal(mu, covariance), obs=jnp.stack([drug1, drug2], 1))


def sequential_pair_model(drug1, drug2):
    rho, mu, sigma = declare_pair_parameters()
    numpyro.sample("second", dist.Normal(mu[0], sigma[0]), obs=drug1)
    mean = mu[1] + rho * sigma[1] / sigma[0] * (drug1 - mu[0])
    numpyro.sample("first", dist.Normal(mean, sigma[1] * jnp.sqrt(1 - rho**2)), obs=drug2)


def fluorescence_model(x, y):
    mu = jnp.exp(numpyro.param("Intercept", 0.0) + numpyro.param("x", 0.0) * x)
    psi = numpyro.param("psi", 1.0, constraint=constraints.nonnegative)
    numpyro.sample("y", dist.Normal(mu, jnp.sqrt(mu + psi)), obs=y)


def logistic_model(gravity, ph, osmo, conduct, urea, calc, crystals):
    columns = dict(gravity=gravity, ph=ph, osmo=osmo, conduct=conduct, urea=urea, calc=calc)  # noqa: C408
    eta = numpyro.param("a", 0.0) + sum(numpyro.param(k, 0.0) * v for k, v in columns.items())
    numpyro.sample("y", dist.Bernoulli(logits=eta), obs=crystals)


NUCLEAR = "np.log(cost) ~ date + np.log(cap) + ne + ct + np.log(cum_n) + pt"
AFT = {"family": "weibull", "parameterisation": "aft"}
MODELS = [
    ("ho_normal_mean", "diff ~ 1", {}, {"mu": "Intercept"}),
    ("ho_cauchy_single", cauchy_model, {}, {}),
    ("ho_cauchy_sample", cauchy_model, {}, {}),
    ("ho_gamma_shape", gamma_model, {}, {}),
    ("ho_gamma_shape", "hours ~ 1", {"family": "gamma"}, {}),
    ("ho_bivariate_correlation", joint_pair_model, {}, {}),
    ("ho_bivariate_correlation", sequential_pair_model, {}, {}),
    ("ho_fluorescence", fluorescence_model, {}, {}),
    ("ho_logistic_urine", logistic_model, {}, {}),
    (
        "ho_logistic_urine",
        "crystals ~ gravity + ph + osmo + conduct + urea + calc",
        {"family": "binomial"},
        {},
    ),
    ("ho_student_regression_nuclear", NUCLEAR, {"family": "student_t", "fixed": {"df": 4}}, {}),
    ("ho_weibull_regression_leuk", "time ~ ag + np.log10(wbc)", AFT, {}),
]


def fit_reference_case(name, spec, **options):
    reference = case("higher_order", name)
    return lw.fit(spec, table(reference["data"]), **options), reference["expect"]


def assert_rstar_matches(fit, key, expected):
    for row in expected["tests"]:
        test = fit.test({key: row["null"]}, "rstar", "greater")
        actual = [test.r, test.q, test.signed_root]
        assert actual == pytest.approx([row["r"], row["q"], row["rstar"]], abs=1e-4)
        actual = [test.pvalue, test.lugannani_rice]
        assert actual == pytest.approx([row["p_rstar"], row["p_lugannani_rice"]], rel=1e-3)
    ends = fit.confint(key, method="rstar").iloc[0]
    assert [ends.lower, ends.upper] == pytest.approx(expected["ci95"]["rstar"], rel=1e-4)


@pytest.mark.parametrize(("name", "spec", "options", "renamed"), MODELS)
def test_statistics_and_intervals(name, spec, options, renamed):
    fit, expected = fit_reference_case(name, spec, **options)
    for label, interest in expected.items():
        if label.startswith("interest_"):
            key = label.removeprefix("interest_")
            assert_rstar_matches(fit, renamed.get(key, key), interest)


@pytest.mark.parametrize("n", [1, 2, 3, 4, 5])
def test_exponential_mean(n):
    expected = case("higher_order", "ho_exponential_mean")["expect"][f"n={n}"]
    data = table("aircondit.csv").head(n)
    fit = lw.fit(exponential_model, data)
    assert_rstar_matches(fit, "psi", expected)
    assert_conditional_matches(fit, "psi", expected)
    if n > 1:
        assert_rstar_matches(
            lw.fit("hours ~ 1", data, family="gamma", fixed={"shape": 1}),
            "exp(Intercept)",
            expected,
        )


def assert_conditional_matches(fit, key, expected):
    for row in expected["tests"]:
        test = fit.test({key: row["null"]}, "conditional", "greater")
        assert test.pvalue == pytest.approx(row["p_exact"], rel=1e-4)
    ends = fit.confint(key, method="conditional").iloc[0]
    assert [ends.lower, ends.upper] == pytest.approx(expected["ci95"]["exact"], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "spec", "key", "label"),
    [
        ("ho_normal_mean", "diff ~ 1", "Intercept", "interest_mu"),
        ("ho_cauchy_single", cauchy_model, "theta", "interest_theta"),
        ("ho_cauchy_sample", cauchy_model, "theta", "interest_theta"),
    ],
)
def test_exact_conditional_distribution(name, spec, key, label):
    fit, expected = fit_reference_case(name, spec)
    assert_conditional_matches(fit, key, expected[label])


@pytest.mark.parametrize(("name", "spec", "options", "renamed"), MODELS[-2:])
def test_conditional_distribution_in_regression(name, spec, options, renamed):
    fit, expected = fit_reference_case(name, spec, **options)
    for label, interest in expected.items():
        if label.startswith("interest_"):
            key, (row,) = label.removeprefix("interest_"), interest["tests"]
            test = fit.test({key: row["null"]}, "conditional", "greater")
            error = np.hypot(row["p_exact_monte_carlo_se"], test.pvalue_se)
            assert test.pvalue == pytest.approx(row["p_exact_monte_carlo"], abs=4 * error)
            assert test.pvalue_se < 1e-3
            ends = fit.confint(key, method="conditional").iloc[0]
            exact = pytest.approx(interest["ci95_exact_monte_carlo"], abs=0.02 * interest["se"])
            assert [ends.lower, ends.upper] == exact


def test_pstar_of_a_cauchy_sample():
    fit, expected = fit_reference_case("ho_cauchy_sample", cauchy_model)
    pstar, model = expected["pstar"], fit.tangent_model()
    assert model.pstar(pstar["t"], {"theta": 0}) == pytest.approx(pstar["density"], rel=1e-6)
    assert model.pstar(0, {"theta": 0}) * fit.se["theta"] == pytest.approx(
        pstar["constant"], rel=1e-6
    )


def test_skovgaards_form():
    fit, expected = fit_reference_case("ho_fluorescence", fluorescence_model)
    for key in ("x", "psi"):
        for row in expected[f"interest_{key}"]["tests"]:
            test = fit.test({key: row["null"]}, "rstar", form="skovgaard")
            assert test.form == "Skovgaard, exact"
            assert test.signed_root == pytest.approx(row["rstar_skovgaard"], abs=1e-4)


def test_a_maximum_on_the_boundary_raises():
    fit, _ = fit_reference_case("ho_fluorescence_boundary", fluorescence_model)
    with pytest.raises(lw.LikewiseError, match=r"boundary: psi = 0.*bootstrap"):
        fit.test({"x": 0.5}, "rstar")
    with pytest.raises(lw.LikewiseError, match=r"boundary.*bootstrap"):
        fit.confint("x", method="rstar")
