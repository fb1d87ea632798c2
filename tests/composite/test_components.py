"""Users' components: the equicorrelated normal model of Cox and Reid (2004), and brute force."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from jax.scipy.stats import multivariate_normal, norm
from scipy import stats

import likewise as lw

START = {"Intercept": 0.0, "sd": 1.0, "rho": 0.2}
BOUNDS = {"sd": (0, None), "rho": (-0.25, 1)}


def compute_equicorrelated_moments(params, rows):
    size = len(rows["y"])
    correlation = params["rho"] + (1 - params["rho"]) * jnp.eye(size)
    return params["Intercept"], params["sd"] ** 2 * correlation


def compute_log_density(params, rows):
    mean, covariance = compute_equicorrelated_moments(params, rows)
    return multivariate_normal.logpdf(rows["y"], mean * jnp.ones(len(covariance)), covariance)


def simulate_clusters(count, size, seed=0):
    rng = np.random.default_rng(seed)
    y = (rng.standard_normal((count, 1)) + rng.standard_normal((count, size))) / np.sqrt(2)
    return pd.DataFrame({"cluster": np.repeat(np.arange(count), size), "y": y.ravel()})


def build_model(data, function=compute_equicorrelated_moments, **options):
    defaults = {"components": "pairwise", "replicate": "cluster", "start": START, "bounds": BOUNDS}
    return lw.models.composite(function, data, **defaults | options)


@pytest.fixture(scope="module")
def pairwise():
    return build_model(simulate_clusters(30, 5)).fit()


@pytest.mark.parametrize(
    ("name", "fixed"), [("three-parameters", {}), ("rho-only", {"Intercept": 0, "sd": 1})]
)
def test_the_reference_estimates_errors_and_tests(name, fixed):
    expected = reference.case("composite", f"equicorrelated-{name}")["expect"]
    fit, free = (
        build_model(reference.table("equicorrelated.csv")).fit(fixed=fixed),
        expected["order"],
    )
    assert fit.params[free].to_dict() == pytest.approx(expected["estimate"], abs=1e-6)
    assert fit.loglik == pytest.approx(expected["composite_loglik"], abs=1e-6)
    assert fit.se[free].to_dict() == pytest.approx(expected["se_godambe"], rel=1e-5)
    empirical = fit.model.using(variability="replicates").fit(fixed=fixed)
    assert empirical.se[free].to_dict() == pytest.approx(expected["se_sandwich"], rel=1e-5)
    assert fit.robust().se[free].to_dict() == pytest.approx(expected["se_sandwich"], rel=1e-5)
    choices = {
        "moment_matching": {"adjustment": "moment"},
        "satterthwaite": {"adjustment": "satterthwaite"},
        "chandler_bate": {"adjustment": "chandler-bate"},
        "pace_salvan_sartori": {"adjustment": "pace-salvan-sartori"},
        "wald": {"method": "wald"},
        "score": {"method": "score"},
    }
    for case in expected["tests"]:
        assert fit.test(case["null"]).pvalue == pytest.approx(case["p_weighted_chisq"], rel=1e-4)
        for label, options in choices.items():
            test = fit.test(case["null"], **options)
            actual = {"statistic": test.statistic, "df": test.df, "p": test.pvalue}
            assert actual == pytest.approx(case[label], rel=1e-4), label


@pytest.mark.parametrize("q", [3, 10])
def test_efficiency_has_its_closed_form(q):
    def standard(params, rows):
        return compute_equicorrelated_moments(
            {"Intercept": 0.0, "sd": 1.0, "rho": params["rho"]}, rows
        )

    model = build_model(simulate_clusters(1, q), standard, start={"rho": 0.1}, bounds={})
    choices = {"pairs": model, "full": model.using(components="full")}
    for r in (0.2, 0.5, 0.8):
        c = (1 - r) ** 2 * (3 * r**2 + 1 + (q * r) ** 2) + q * r * (2 - 3 * r + 8 * r**2 - 3 * r**3)
        pairs = 2 * (1 - r) ** 2 * c / (q * (q - 1) * (1 + r**2) ** 2)
        full = 2 * ((1 + (q - 1) * r) * (1 - r)) ** 2 / (q * (q - 1) * (1 + (q - 1) * r**2))
        table = lw.models.efficiency(choices, {"rho": r})
        assert table["se", "rho"].to_numpy() ** 2 == pytest.approx([pairs, full], rel=1e-8)
        assert table.loc["pairs", ("efficiency", "rho")] == pytest.approx(full / pairs, rel=1e-8)


def test_simulation_finds_the_exact_variability(pairwise):
    def simulate(params, rng):
        shared, noise = rng.standard_normal((30, 1)), rng.standard_normal((30, 5))
        z = params["rho"] ** 0.5 * shared + (1 - params["rho"]) ** 0.5 * noise
        return params["Intercept"] + params["sd"] * z.ravel()

    fit = build_model(simulate_clusters(30, 5), compute_log_density, simulate=simulate).fit()
    assert "simulated" in fit.notes[-1]
    assert fit.loglik == pytest.approx(pairwise.loglik, abs=1e-7)
    # 3,000 simulated clusters leave an error of 2 to 3% in a standard error.
    assert fit.se.to_numpy() == pytest.approx(pairwise.se.to_numpy(), rel=0.09)


def test_terms_written_in_full_equal_built_in_components(tmp_path):
    def independence(params, data):
        return norm.logpdf(data["y"], params["mu"]) * 1.0

    y = simulate_clusters(60, 4)["y"].to_numpy().reshape(60, 4)
    weights = np.array([1.0, 2, 3, 4])
    fit = lw.fit(independence, {"y": y}, start={"mu": 0.0}, replicate=True, weights=weights)
    means = y @ weights / 10
    assert fit.params["mu"] == pytest.approx(means.mean())
    assert fit.se["mu"] == pytest.approx(means.std() / np.sqrt(60))
    fit.save(tmp_path / "fit.lw")
    loaded = lw.load(tmp_path / "fit.lw", independence)
    assert loaded.test({"mu": 0.2}).pvalue == pytest.approx(fit.test({"mu": 0.2}).pvalue)
    with pytest.raises(lw.NotApplicableError, match="replicate="):
        lw.models.composite(independence, {"y": y}, start={"mu": 0.0}).fit()


def test_the_best_weights_for_a_mean_are_those_of_generalised_least_squares():
    covariance = np.array([[1.0, 1.8, 0.0], [1.8, 4.0, 0.0], [0.0, 0.0, 1.0]])

    def moments(params, rows):
        return params["mu"], jnp.asarray(covariance)[rows["k"][:, None], rows["k"]]

    data = {"k": np.arange(3), "y": np.array([0.1, 0.5, -0.2])}
    model = lw.models.composite(moments, data, components="independence", start={"mu": 0.0})
    best = model.optimal_weights({"mu": 0.0})
    exact = np.linalg.solve(covariance, np.ones(3)) * np.diag(covariance)
    assert best.to_numpy() == pytest.approx(exact / np.abs(exact).mean(), rel=1e-6)
    assert best.iloc[1] < 0
    choices = {"best": model.using(weights=best), "full": model.using(components="full")}
    table = lw.models.efficiency(choices, {"mu": 0.0})
    assert table["efficiency", "mu"].to_numpy() == pytest.approx(1.0)


def test_optimal_weights_for_one_parameter_are_a_local_minimum():
    from likewise.likelihoods.composite.weights import compute_optimal_weights

    rng = np.random.default_rng(1)
    root = rng.standard_normal((8, 12))
    covariance = (root @ root.T).reshape(4, 2, 4, 2)

    def variance(w):
        bread = np.linalg.inv(np.einsum("k,kakb->ab", w, covariance))
        return (bread @ np.einsum("k,l,kalb->ab", w, w, covariance) @ bread)[0, 0]

    best = compute_optimal_weights(covariance, np.array([[1.0, 0.0]]))
    assert variance(best) <= min(variance(best + d) for d in rng.normal(0, 0.05, (200, 4)))


def test_missing_rows_and_unequal_blocks(tmp_path):
    data = simulate_clusters(50, 5).assign(unused=np.nan)
    data.loc[[0, 1, 7], "y"] = np.nan
    fit = build_model(data, components="full").fit()
    mean, sd, rho = fit.params
    mixed = sum(
        stats.multivariate_normal.logpdf(g - mean, cov=sd**2 * (rho + (1 - rho) * np.eye(len(g))))
        for _, g in data.y.dropna().groupby(data.cluster)
    )
    assert fit.nobs == 247
    assert fit.loglik == pytest.approx(mixed, rel=1e-6)
    fit.save(tmp_path / "fit.lw")
    assert lw.load(tmp_path / "fit.lw", compute_equicorrelated_moments).model.nobs == 247


def test_likelihoods_with_different_components_are_not_compared(pairwise):
    constrained = pairwise.holding({"rho": 0.0})
    robust = pairwise.robust()
    errors = lw.models.efficiency({"robust": robust})["se"].iloc[0]
    assert errors.to_numpy() == pytest.approx(robust.se.to_numpy(), rel=1e-4)
    assert lw.compare({"free": pairwise, "held": constrained}).best == "free"
    other = pairwise.model.using(components=[(0, 1), (2, 3)]).fit()
    with pytest.raises(lw.ModelError, match="different components"):
        lw.compare({"all": pairwise, "two": other})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": "pairwize"}, "pairwise"),
        ({"cutof": 1}, "cutoff"),
        ({"cutoff": 1.0}, "place or time"),
        ({"components": [(0, 9)]}, "from 0 to 4"),
        ({"components": "blocks"}, "block="),
        ({"weights": [1, 2]}, "weights"),
        ({"replicate": "clustre"}, "cluster"),
        ({"variability": "windows"}, "coordinates"),
    ],
)
def test_invalid_input_raises_a_specific_error(options, message):
    with pytest.raises(lw.LikewiseError, match=message):
        build_model(simulate_clusters(30, 5), **options).likelihood()
