"""The reference answers for the Meuse, borehole and Rongelap data."""

import numpy as np
import pandas as pd
import pytest
from reference import case, table

import likewise as lw

MEUSE = "log_zinc ~ sqrt_dist + field(x, y{})"
INPUTS = [f"x{k}" for k in range(1, 9)]
GAMMAS = [f"gamma[{name}]" for name in INPUTS]


def assert_estimates(fit, estimates, errors, share):
    for name, value in estimates.items():
        assert fit.params[name] == pytest.approx(value, abs=share * errors[name])


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("meuse-exponential-ml", ""), ("meuse-matern32-ml", ", kernel='matern', smoothness=1.5")],
)
def test_exact_fit_kriging_and_reml(name, kernel):
    supplied = case("fields", name)
    reference, data = supplied["expect"], table("meuse.csv")
    fit = lw.fit(MEUSE.format(kernel), data)
    assert (fit.method, fit.status) == ("exact", "ok")
    assert fit.loglik == pytest.approx(reference["loglik"], abs=1e-4)
    assert_estimates(fit, reference["estimate"], reference["se_expected"], 0.01)
    assert fit.se.to_dict() == pytest.approx(reference["se_expected"], rel=0.01)
    slopes = fit.model.parameters.jacobian(fit.x)
    observed = np.diag(slopes @ np.linalg.inv(fit.maximum.information) @ slopes.T) ** 0.5
    assert observed == pytest.approx(list(reference["se_observed"].values()), rel=0.01)

    new, expected = pd.DataFrame(supplied["newdata"]), reference["prediction"]
    kriged = fit.predict(new, interval="confidence")
    assert kriged["estimate"].tolist() == pytest.approx(expected["mean"], abs=1e-3)
    assert kriged["se"].tolist() == pytest.approx(expected["sd_universal"], rel=0.005)
    limits = fit.predict(new, interval="prediction")
    widths = (limits["upper"] - limits["lower"]) / (2 * 1.959964)
    assert widths.tolist() == pytest.approx(expected["sd_new_observation"], rel=0.005)
    known = fit.holding(fit.params[:2].to_dict()).predict(new, interval="confidence")
    assert known["se"].tolist() == pytest.approx(expected["sd_known_coefficients"], rel=0.005)

    reml = lw.fit(MEUSE.format(kernel), data, reml=True)
    assert reml.loglik == pytest.approx(reference["reml_loglik"], abs=1e-4)
    assert_estimates(reml, reference["reml_estimate"], reference["se_expected"], 0.02)
    for parameter, profile_limits in reference.get("profile_interval_95", {}).items():
        assert fit.confint(parameter, method="profile").iloc[0, :2].tolist() == pytest.approx(
            profile_limits, rel=0.005
        )


def test_vecchia_log_likelihoods():
    reference, data = case("fields", "meuse-vecchia-loglik")["expect"], table("meuse.csv")
    params = {"Intercept": 7, "sqrt_dist": -2.5, "sd(field)": 0.4, "range": 200, "sigma": 0.2}
    for count, value in reference["loglik_by_neighbours"].items():
        model = lw.model(MEUSE.format(""), data, neighbours=int(count), ordering="given")
        assert model.loglik(params, "vecchia").value == pytest.approx(value, abs=1e-6)
    assert model.loglik(params, "exact").value == pytest.approx(reference["exact_loglik"], abs=1e-6)


@pytest.mark.parametrize(
    ("name", "options"), [("meuse-pairwise-all", {}), ("meuse-pairwise-cutoff", {"cutoff": 400.5})]
)
def test_pairwise(name, options):
    reference = case("fields", name)["expect"]
    fit = lw.fit(MEUSE.format(""), table("meuse.csv"), method="pairwise", **options)
    assert f"{reference['n_pairs']:,} pairs" in fit.notes[0]
    assert fit.loglik == pytest.approx(reference["composite_loglik"], abs=1e-3)
    assert_estimates(fit, reference["estimate"], reference["se_godambe"], 0.01)
    assert fit.se.to_dict() == pytest.approx(reference["se_godambe"], rel=0.02)
    assert fit.aic == pytest.approx(reference["clic"], rel=0.002)
    restored = np.linalg.inv(fit.model.parameters.jacobian(fit.x))
    for key, matrix in (("H", fit.maximum.sensitivity), ("J", fit.meat)):
        scale = np.sqrt(np.outer(*[np.diag(reference[key])] * 2))
        assert np.abs((restored.T @ matrix @ restored - reference[key]) / scale).max() < 0.03


def fit_borehole(alpha="", **options):
    formula = f"y ~ field({', '.join(INPUTS)}, kernel='power-exponential'{alpha})"
    fit, test = lw.fit(formula, table("borehole.csv"), nugget=False, **options), "borehole_test.csv"
    kriged = fit.predict(table(test), interval="confidence")
    return fit, kriged, kriged["estimate"] - table(test)["y"]


@pytest.mark.parametrize("name", ["borehole-fixed-correlation", "borehole-ml-alpha-1.9"])
def test_borehole_at_a_given_power(name):
    reference = case("fields", name)["expect"]
    gammas = reference.get("gamma", [0.5, 0.01, 0.01, 0.1, 0.01, 0.1, 0.1, 0.05])
    constraints = {} if "gamma" in reference else dict(zip(GAMMAS, gammas, strict=True))
    fit, kriged, errors = fit_borehole(", alpha=1.9", fixed=constraints)
    assert fit.loglik == pytest.approx(reference["loglik"], abs=1e-4)
    assert fit.params[:2].to_dict() == pytest.approx(reference["estimate"], rel=1e-4)
    assert fit.params[GAMMAS].tolist() == pytest.approx(gammas, rel=0.01, abs=1e-5)
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(reference["test_rmse"], rel=1e-3)
    first = reference["first_three_test_points"]
    assert kriged["estimate"][:3].tolist() == pytest.approx(first["mean"], rel=1e-3)
    assert kriged["se"][:3].tolist() == pytest.approx(first["sd_universal"], rel=1e-3)


def test_borehole_reaches_the_true_maximum():
    reference = case("fields", "borehole-ml-alpha-free")["expect"]
    fit, kriged, errors = fit_borehole()
    assert fit.loglik == pytest.approx(reference["loglik"], abs=0.01)
    assert fit.params["alpha"] == pytest.approx(reference["alpha"], abs=1e-3)
    assert fit.params[GAMMAS].tolist() == pytest.approx(reference["gamma"], rel=0.3, abs=1e-4)
    assert np.sqrt(np.mean(errors**2)) < 0.4
    assert np.mean(errors.abs() < 1.96 * kriged["se"]) == pytest.approx(
        reference["test_coverage_95"], abs=0.1
    )
    assert fit_borehole(", alpha=2")[0].loglik == pytest.approx(
        reference["alpha_fixed_at_2"]["loglik"], abs=0.05
    )


def test_rongelap():
    reference = case("latent", "rongelap_spatial_laplace")["expect"]
    formula = "count ~ offset(log(time)) + field(x, y)"
    model = lw.model(formula, table("rongelap.csv"), family="poisson")
    fit, exact = model.fit("laplace"), reference["exact_loglik_at_estimate"]
    assert fit.loglik == pytest.approx(reference["loglik"], abs=1e-3)
    assert_estimates(fit, reference["estimate"], reference["se"], 0.01)
    assert fit.se.to_dict() == pytest.approx(reference["se"], rel=0.01)
    assert fit.loglik_se == pytest.approx(exact - reference["loglik"], rel=0.2)
    for method in ("ep", "monte-carlo"):
        assert model.loglik(reference["estimate"], method).value == pytest.approx(exact, abs=0.01)
    assert model.fit().loglik == pytest.approx(exact, abs=0.01)
