"""Quantile intervals and the jackknife of pairwise fits, against closed forms."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import likewise as lw


def test_the_score_interval_takes_order_statistics_around_the_probability():
    y = np.arange(1.0, 201)
    result = lw.Design({"y": y}).quantile("y", [0.03, 0.97, 1])
    half_width = stats.t.ppf(0.975, 199) * np.sqrt(0.03 * 0.97 / 199)
    expected = np.ceil(200 * (np.add.outer([0.03, 0.97], [-half_width, half_width])))
    assert result.confint().to_numpy().tolist() == [*expected.tolist(), [200, np.inf]]


@pytest.mark.parametrize(("probability", "rounded"), [(0.98, False), (0.5, True)])
def test_quantile_intervals_cover_in_a_tail_and_among_ties(probability, rounded):
    rng, covered = np.random.default_rng(0), []
    convert = (lambda z: np.floor(3 * z + 0.97)) if rounded else np.asarray
    truth = convert(stats.norm.ppf(probability))
    for _ in range(250):
        design = lw.Design({"y": convert(rng.normal(size=200))}, weights=rng.lognormal(0, 0.7, 200))
        result = design.quantile("y", probability)
        limits = [result.confint(method=method).iloc[0].tolist() for method in (None, "woodruff")]
        covered.append([lower <= truth <= upper for lower, upper in limits])
    default, woodruff = np.mean(covered, axis=0)
    assert default > 0.92 > woodruff


def test_woodruff_can_be_the_default_of_a_result(design):
    result = design.quantile("y", 0.9, method="woodruff")
    expected = design.quantile("y", 0.9).confint(method="woodruff")
    pd.testing.assert_frame_equal(result.confint(), expected)
    width = np.ptp(expected.to_numpy())
    assert result.se.iloc[0] == pytest.approx(width / 2 / stats.t.ppf(0.975, design.df))


@pytest.fixture
def clusters():
    rng, group = np.random.default_rng(0), np.arange(200) // 5
    table = pd.DataFrame({"g": group, "x": rng.normal(size=200) + rng.normal(size=40)[group]})
    table["y"] = table["x"] + rng.normal(size=40)[group] + rng.normal(size=200)
    return table.assign(w=np.where(group < 12, 2.0, 1.0))


def fit_pairs(table, replicates=None, **options):
    design = lw.Design(table, psu="g", weights="w", replicates=replicates)
    return lw.fit("y ~ x + (1 | g)", design, **options)


def compute_cluster_logliks(table, point):
    """Return each cluster's pairwise log-likelihood at (intercept, slope, sd, log sigma)."""
    residuals = (table["y"] - point[0] - point[1] * table["x"]).to_numpy().reshape(40, 5)
    pairs = residuals[:, np.transpose(np.triu_indices(5, 1))]
    covariance = point[2] ** 2 + np.exp(2 * point[3]) * np.eye(2)
    densities = stats.multivariate_normal.logpdf(pairs, cov=covariance)
    return densities.sum(axis=1) * table["w"].to_numpy()[::5]


def differentiate(function, point):
    steps = 1e-4 * np.eye(len(point))
    return np.stack([function(point + h) - function(point - h) for h in steps], axis=-1) / 2e-4


def test_pairwise_errors_are_those_of_the_one_step_jackknife(clusters):
    fit = fit_pairs(clusters)
    point = np.r_[fit.params.iloc[:3], np.log(fit.params["sigma"])]
    compute_scores = partial(differentiate, partial(compute_cluster_logliks, clusters))
    scores, hessians = compute_scores(point), differentiate(compute_scores, point)
    steps = np.linalg.solve(hessians.sum(axis=0) - hessians, scores[..., None])[..., 0]
    expected = np.sqrt(39 / 40 * (steps**2).sum(axis=0)) * [1, 1, 1, fit.params["sigma"]]
    assert fit.se.tolist() == pytest.approx(expected.tolist(), rel=2e-3)
    assert (fit_pairs(clusters, jackknife=False).se < fit.se).all()
    assert fit_pairs(clusters, "jackknife").se.tolist() == pytest.approx(fit.se.tolist(), rel=1e-3)


def test_heavy_clusters_lower_the_degrees_of_freedom(clusters, tmp_path):
    fit = fit_pairs(clusters)
    test = fit.test({"x": 0.8})
    assert 2 < test.details["residual_df"] < 20
    fit.save(tmp_path / "fit.lw")
    assert lw.load(tmp_path / "fit.lw").test({"x": 0.8}).pvalue == pytest.approx(test.pvalue, 1e-3)
    assert fit_pairs(clusters, jackknife=False).test("x").details["residual_df"] == 38
    assert fit_pairs(clusters, residual_df=25).test("x").details["residual_df"] == 25
    with pytest.raises(lw.ModelError, match="jackknife= applies only"):
        lw.fit("y ~ x", lw.Design(clusters), jackknife=False)


@pytest.mark.parametrize("main", ["wt", "wt0"])
@pytest.mark.parametrize("by_name", [True, False])
def test_a_prefix_never_selects_a_design_column(main, by_name):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(1, 2, (30, 5)), columns=[main, "wt1", "wt2", "wt3", "y"])
    table["wt_response"] = 1.0
    design = lw.Design(
        table,
        weights=main if by_name else table[main].to_numpy(),
        response_probabilities="wt_response",
        replicates="wt",
        replicate_type="bootstrap",
    )
    estimates = [np.average(table["y"], weights=table[f"wt{k}"]) for k in (1, 2, 3)]
    assert design.mean("y").se.iloc[0] == pytest.approx(np.std(estimates, ddof=1))
    with pytest.raises(lw.ModelError, match=f"lists '{main}'"):
        lw.Design(table, weights=main, replicates=[main, "wt1", "wt2"], replicate_type="brr")
