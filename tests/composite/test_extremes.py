"""Max-stable and GEV models, against the Swiss rainfall cases, SciPy and their own definitions."""

import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from scipy.special import ndtr

import likewise as lw
from likewise.models.applications.extremes import bivariate_densities
from likewise.numerics.differences import approximate_jacobian

RAIN = lw.dataset("swiss_rainfall")
EIGHT_SITES = RAIN[RAIN.site <= 8]
TRUTH = {
    "brown-resnick": {"range": 30.0, "smooth": 1.0},
    "schlather": {"range": 60.0, "smooth": 1.2},
    "smith": {"cov11": 1500.0, "cov12": 400.0, "cov22": 700.0},
    "logistic": {"dependence": 0.6},
}


def build_model(data=EIGHT_SITES, **options):
    defaults = {"value": "rain", "site": ["x", "y"], "replicate": "year"}
    return lw.models.max_stable(data, **defaults | options)


@pytest.mark.parametrize("kind", ["smith", "schlather", "brown-resnick"])
def test_swiss_rainfall(kind):
    expected = reference.case("composite", f"swiss-rainfall-{kind}")["expect"]
    fit = build_model(RAIN, value="z", margins="frechet", kind=kind).fit()
    assert fit.model.summary_metadata["Pairs"] == f"{expected['n_terms']:,}"
    assert fit.params.to_dict() == pytest.approx(expected["estimate"], rel=1e-5)
    assert fit.loglik == pytest.approx(expected["composite_loglik"], abs=1e-3)
    assert fit.se.to_dict() == pytest.approx(expected["se_sandwich"], rel=1e-3)
    assert fit.se.to_dict() == pytest.approx(expected["se_jackknife"], rel=0.03)
    assert fit.aic == pytest.approx(expected["tic"], abs=0.5)
    natural_jacobian = fit.model.parameters.jacobian(fit.x)
    naive = np.sqrt(
        np.diag(natural_jacobian @ np.linalg.solve(fit.maximum.information, natural_jacobian.T))
    )
    assert naive == pytest.approx(list(expected["se_naive"].values()), rel=1e-3)


EXPONENTS = {
    bivariate_densities.evaluate_husler_reiss: lambda y, z, s: (
        ndtr(s / 2 + np.log(z / y) / s) / y + ndtr(s / 2 + np.log(y / z) / s) / z
    ),
    bivariate_densities.evaluate_schlather: lambda y, z, s: (
        (1 / y + 1 / z) / 2 * (1 + np.sqrt(1 - 2 * (2 - s) * y * z / (y + z) ** 2))
    ),
    bivariate_densities.evaluate_logistic: lambda y, z, s: (y ** (-1 / s) + z ** (-1 / s)) ** s,
}


@pytest.mark.parametrize("terms", EXPONENTS)
@given(u=st.floats(-1, 1), v=st.floats(-1, 1), s=st.floats(0.6, 0.95))
def test_a_density_is_the_mixed_derivative_of_its_cdf(terms, u, v, s):
    def cdf(point):
        return np.exp(-EXPONENTS[terms](*np.exp(point), s))

    mixed = approximate_jacobian(
        lambda p: approximate_jacobian(cdf, p, 1e-3), np.array([u, v]), 1e-3
    )[0, 1]
    strength = np.array([s if terms is bivariate_densities.evaluate_logistic else np.log(s)])
    value = bivariate_densities.evaluate_with_hessian(
        terms, np.array([[u]]), np.array([[v]]), strength, True
    )[0]
    assert np.exp(value) == pytest.approx(mixed, rel=1e-3)


@pytest.mark.parametrize("kind", TRUTH)
def test_derivatives_with_gev_margins_and_missing_years(kind):
    model = build_model(
        EIGHT_SITES.sample(frac=0.8, random_state=0), kind=kind, location="x", scale="y"
    )
    likelihood = model.likelihood()
    x = likelihood.start + 0.03
    _, gradient, curvature = likelihood.evaluate(x)
    assert gradient == pytest.approx(approximate_jacobian(likelihood.compute_value, x), abs=1e-4)
    assert likelihood.compute_scores(x).sum(axis=0) == pytest.approx(gradient)
    differenced = -approximate_jacobian(lambda p: likelihood.evaluate(p).gradient, x)
    assert curvature == pytest.approx(differenced, abs=1e-5 * np.abs(curvature).max())


def test_independent_sites_have_the_gev_likelihood():
    params = {"location": 25.0, "scale": 9.0, "shape": 0.1}
    value = build_model(kind="logistic", margins="gev").loglik(params | {"dependence": 1}).value
    assert value == pytest.approx(7 * stats.genextreme.logpdf(EIGHT_SITES.rain, -0.1, 25, 9).sum())


@pytest.mark.parametrize("kind", TRUTH)
def test_draws_have_frechet_margins_and_the_extremal_coefficient(kind):
    model = build_model(value="z", margins="frechet", kind=kind)
    x, n = model.at(TRUTH[kind]).x, 20_000
    z = model.process.draw(x, model.points, n, np.random.default_rng(1))
    assert (1 / z).mean(axis=0) == pytest.approx(1, abs=4 / np.sqrt(n))
    i, j = np.triu_indices(8, 1)
    fitted = model.process.compute_extremal_coefficient(
        model.process.compute_dependence(x, model.lags)[0]
    )
    assert 1 / (1 / np.maximum(z[:, i], z[:, j])).mean(axis=0) == pytest.approx(
        fitted, rel=4 / np.sqrt(n)
    )


def test_errors_with_rank_margins_agree_with_a_jackknife_that_ranks_again():
    rng, points = np.random.default_rng(0), EIGHT_SITES[["x", "y"]].to_numpy()[:4]
    z = build_model().process.draw(np.array([0.0, 1.0]), points, 300, rng)
    data = pd.DataFrame(np.tile(points, (300, 1)), columns=["x", "y"])
    data = data.assign(year=np.repeat(np.arange(300), 4), rain=z.ravel())
    fit = build_model(data, kind="logistic").fit()
    leave_one_out = [
        build_model(data[data.year != k], kind="logistic").likelihood() for k in range(300)
    ]
    steps = [
        likelihood.evaluate(fit.x).gradient[0] / fit.maximum.information.item()
        for likelihood in leave_one_out
    ]
    assert fit.se.item() == pytest.approx(np.sqrt(299) * np.std(steps), rel=0.1)


def test_errors_with_gev_margins_agree_with_refitting_without_each_year():
    data = EIGHT_SITES[EIGHT_SITES.site <= 4]
    fit = build_model(data, margins="gev", kind="logistic").fit()
    leave_one_out = [
        build_model(data[data.year != year], margins="gev", kind="logistic").fit().params
        for year in data.year.unique()
    ]
    assert fit.se.to_numpy() == pytest.approx(np.sqrt(46) * np.std(leave_one_out, axis=0), rel=0.1)


def test_order_units_and_saving_change_nothing(tmp_path):
    fit = build_model(location="x").fit()
    rescaled = EIGHT_SITES.assign(
        x=1e3 * EIGHT_SITES.x, y=1e3 * EIGHT_SITES.y, rain=EIGHT_SITES.rain / 1e3
    )[::-1]
    other = build_model(rescaled, location="x").fit()
    assert other.params["range"] == pytest.approx(1e3 * fit.params["range"], rel=1e-4)
    assert other.test("location:x").pvalue == pytest.approx(fit.test("location:x").pvalue, 1e-3)
    fit.save(tmp_path / "fit.lw")
    new, loaded = {"x": [700.0, np.nan]}, lw.load(tmp_path / "fit.lw")
    levels = loaded.predict(new, period=50, interval="confidence")
    pd.testing.assert_frame_equal(levels, fit.predict(new, period=50, interval="confidence"))
    assert levels.lower[0] < levels.estimate[0] < levels.upper[0]
    assert levels.loc[1].isna().all()
    assert fit.confint("range").upper.item() == np.inf
    assert fit.simulate(2, seed=0).shape == (len(EIGHT_SITES), 2)
    assert all(fit.plot(kind).axes for kind in fit.plots)


def test_kinds_are_compared_but_other_pairs_are_not():
    fits = {kind: build_model(kind=kind).fit() for kind in ("smith", "brown-resnick")}
    assert lw.compare(fits).best == "brown-resnick"
    with pytest.raises(lw.ModelError, match="different components"):
        lw.compare({"all": fits["smith"], "near": build_model(neighbours=2).fit()})


def test_one_distance_does_not_determine_range_and_smoothness():
    model = build_model(RAIN[RAIN.site <= 2])
    assert model.fit().status == "not-identified"
    assert model.fit(fixed={"smooth": 1}).status == "ok"


def test_gev_equals_scipy_and_its_return_level_is_profiled():
    y = RAIN.rain[RAIN.site == 1].to_numpy()
    fit = lw.models.gev("y ~ 1", {"y": y}).fit()
    c, location, scale = stats.genextreme.fit(y, -0.1, loc=24, scale=8)
    assert fit.params.to_numpy() == pytest.approx([location, scale, -c], rel=1e-3)
    level = fit.model.return_level(100)
    assert fit.estimate(level).estimate.item() == pytest.approx(
        stats.genextreme.isf(0.01, c, location, scale), rel=1e-3
    )

    def loss(p, end):
        centre = end - stats.genextreme.isf(0.01, -p[1], 0, p[0])
        return stats.genextreme.nnlf((-p[1], centre, p[0]), y)

    profile = fit.confint(level).iloc[0]
    for end, start in ((profile.lower, [8, 0.05]), (profile.upper, [9, 0.5])):
        minimum = optimize.minimize(loss, start, (end,), "Nelder-Mead", tol=1e-7).fun
        assert 2 * (fit.loglik + minimum) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-3)
    assert fit.confint(level, method="rstar").upper.item() == pytest.approx(profile.upper, rel=0.1)


def test_the_gumbel_case_is_smooth():
    y = RAIN.rain[RAIN.site == 2].to_numpy()
    fit = lw.models.gev("y ~ 1", {"y": y}).fit(fixed={"shape": 0})
    assert fit.params.to_numpy()[:2] == pytest.approx(stats.gumbel_r.fit(y), rel=1e-5)
    assert fit.predict(period=10)[0] == pytest.approx(stats.gumbel_r.isf(0.1, *fit.params[:2]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "brown"}, "brown-resnick"),
        ({"margins": "frechet"}, "not on the unit Frechet scale"),
        ({"margins": "rank", "location": "x"}, "margins='gev'"),
        ({"replicates": "year"}, "'replicate'"),
        ({"data": pd.concat([EIGHT_SITES, EIGHT_SITES])}, "repeat the site"),
        ({"data": EIGHT_SITES[EIGHT_SITES.year == 1962]}, "replicates are needed"),
        ({"data": EIGHT_SITES[EIGHT_SITES.site == 1]}, "No two sites"),
        ({"cutoff": 0.1}, "No two sites"),
        ({"value": "rian"}, "rain"),
        ({"data": EIGHT_SITES.assign(rain=1.0), "margins": "gev"}, "constant"),
        ({"data": EIGHT_SITES.assign(rain=1.0)}, "constant"),
    ],
)
def test_invalid_input_raises_a_specific_error(options, message):
    with pytest.raises(lw.LikewiseError, match=message):
        build_model(**options)


def test_the_default_margins_do_not_overstate_the_range():
    known = build_model(value="z", margins="frechet")
    draws = known.simulate(known.at(TRUTH["brown-resnick"]).x, 60, np.random.default_rng(0))
    ranges = np.array(
        [
            [
                build_model(EIGHT_SITES.assign(rain=z), **options).fit().params["range"]
                for z in draws
            ]
            for options in ({}, {"margins": "rank"})
        ]
    )
    bias, rank_bias = np.log(ranges / 30).mean(axis=1)
    assert abs(bias) < 0.07
    assert rank_bias > bias + 0.1
