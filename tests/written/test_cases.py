"""Classic mixed models written in NumPyro, fitted from uninformed initial values."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import param, plate, sample
from reference import case, table
from written_models import declare_positive

import likewise as lw


def sample_effects(name, codes):
    with plate(f"{name} levels", codes.max() + 1):
        return sample(name, dist.Normal(0, declare_positive(f"sd({name})")))[codes]


def orange_model(Tree, age, circumference):
    top = param("Asym", 1.0) + sample_effects("Asym|Tree", Tree)
    mean = top / (1 + jnp.exp((param("xmid", 1.0) - age) / param("scal", 1.0)))
    sample("y", dist.Normal(mean, declare_positive("sigma")), obs=circumference)


def theoph_model(Subject, Dose, Time, conc):
    ke = jnp.exp(param("lKe", -1.0))
    ka = jnp.exp(param("lKa", 0.0) + sample_effects("lKa|Subject", Subject))
    clearance = jnp.exp(param("lCl", 0.0) + sample_effects("lCl|Subject", Subject))
    mean = Dose * ke * ka * (jnp.exp(-ke * Time) - jnp.exp(-ka * Time)) / (clearance * (ka - ke))
    sample("y", dist.Normal(mean, declare_positive("sigma")), obs=conc)


def cbpp_model(herd, period, incidence, size):
    shifts = jnp.stack([0.0, *(param(f"period[T.p{k}]", 0.0) for k in (2, 3, 4))])
    logits = param("Intercept", 0.0) + shifts[period] + sample_effects("Intercept|herd", herd)
    sample("y", dist.Binomial(size, logits=logits), obs=incidence)


def rats_model(litter, rx, time, status):
    shape, variance = declare_positive("shape"), declare_positive("frailty_variance")
    frailty = sample("frailty", dist.Gamma(1 / variance, 1 / variance).expand([litter.max() + 1]))
    log_risk = jnp.log(frailty)[litter] + param("Intercept", 0.0) + param("rx", 0.0) * rx
    log_hazard = log_risk + jnp.log(shape) + (shape - 1) * np.log(time)
    numpyro.factor("survival", status * log_hazard - jnp.exp(log_risk) * time**shape)


def salamander_model(female, male, cross, mate):
    means = jnp.stack([param(f"cross[{kind}]", 0.0) for kind in ("RR", "RW", "WR", "WW")])
    logits = (
        means[cross]
        + sample_effects("Intercept|female", female)
        + sample_effects("Intercept|male", male)
    )
    sample("y", dist.Bernoulli(logits=logits), obs=mate)


@pytest.mark.parametrize(
    ("name", "function", "method"),
    [
        ("orange_nlmm", orange_model, "auto"),
        ("theoph_nlmm_exact", theoph_model, "auto"),
        ("cbpp_laplace", cbpp_model, "laplace"),
        ("cbpp_exact", cbpp_model, "auto"),
        ("rats_weibull_gamma", rats_model, "auto"),
        ("salamander_mating_exact", salamander_model, "auto"),
    ],
)
def test_reference_fits(name, function, method):
    reference = case("latent", name)
    expected, tolerance = reference["expect"], reference["tolerance"]
    fit = lw.fit(function, table(reference["data"]), method=method)
    assert fit.status == "ok"
    assert fit.loglik == pytest.approx(expected["loglik"], abs=tolerance["loglik_abs"])
    for key, se in expected["se"].items():
        max_error = tolerance["estimate_abs_in_se"] * se
        assert fit.params[key] == pytest.approx(expected["estimate"][key], abs=max_error)
        assert fit.se[key] == pytest.approx(se, rel=tolerance["se_rel"])
    for key, limits in list(expected.get("profile_ci_95", {}).items())[-1:]:
        interval = fit.confint(key).iloc[0]
        assert [interval.lower, interval.upper] == pytest.approx(
            limits, abs=0.01 * expected["se"][key]
        )
    if "lrt_statistic" in expected:
        test = fit.test({"frailty_variance": 0})
        assert test.statistic == pytest.approx(expected["lrt_statistic"], abs=0.002)
        assert test.pvalue == pytest.approx(expected["lrt_p_value"], rel=0.01)
