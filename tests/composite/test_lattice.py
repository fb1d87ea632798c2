"""Auto-models, against the endive case, direct maximisation and exact distributions."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import reference
from scipy import optimize, stats

import likewise as lw
from likewise.numerics.differences import approximate_jacobian


def simulate_grid(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(list(product(range(rows), range(columns))), columns=["row", "col"])
    adjacency = np.abs(data.values[:, None] - data.values).sum(axis=2) == 1
    x = rng.standard_normal(len(data))
    root = np.linalg.cholesky(np.linalg.inv(np.eye(len(data)) - 0.2 * adjacency))
    y = 1 + x + root @ rng.standard_normal(len(data))
    return data.assign(x=x, y=y, ill=(y > 1.3).astype(int), id=data.index + 100), adjacency.astype(
        float
    )


@pytest.mark.parametrize("interior", [False, True])
def test_endive(interior):
    expected = reference.case("composite", "endive-autologistic")["expect"]
    expected = expected["interior_only"] if interior else expected
    formula = f"disease ~ neighbours(row, col, interior={interior})"
    fit = lw.fit(formula, reference.table("endive.csv"), family="binomial")
    assert fit.model.lattice.free.sum() == expected["n_terms"]
    assert fit.params.to_dict() == pytest.approx(expected["estimate"], abs=1e-5)
    assert fit.loglik == pytest.approx(expected["composite_loglik"], abs=1e-5)
    assert fit.se.to_dict() == pytest.approx(expected["se_sandwich"], rel=1e-4)


def test_endive_bootstrap():
    expected = reference.case("composite", "endive-autologistic")["expect"]
    fit = lw.fit("disease ~ neighbours(row, col)", reference.table("endive.csv"), family="binomial")
    bootstrap_se = fit.bootstrap(replicates=400).se.to_dict()
    assert bootstrap_se == pytest.approx(expected["sd_parametric_bootstrap"], rel=0.1)


def test_the_gaussian_fit_equals_direct_maximisation():
    data, adjacency = simulate_grid(20, 21)
    fit = lw.fit("y ~ x + neighbours(row, col)", data)

    def loglik(p):
        mean = p[0] + p[1] * data.x.values
        return stats.norm.logpdf(data.y, mean + p[3] * adjacency @ (data.y - mean), p[2]).sum()

    best = optimize.minimize(lambda p: -loglik(p), [1, 1, 1, 0.1], method="Nelder-Mead", tol=1e-8)
    assert fit.params.to_numpy() == pytest.approx(best.x, abs=1e-5)
    assert fit.loglik == pytest.approx(-best.fun)
    x, evaluate = fit.x + 0.1, fit.likelihood.evaluate
    assert evaluate(x).curvature == pytest.approx(
        -approximate_jacobian(lambda p: evaluate(p)[1], x), abs=1e-5
    )
    assert fit.residuals().std() == pytest.approx(1, abs=0.01)
    assert ((data.y - fit.predict()) ** 2).mean() == pytest.approx(fit.params["sigma"] ** 2)


def test_gaussian_draws_have_the_conditional_moments():
    data, adjacency = simulate_grid(4, 4)
    model = lw.model("y ~ neighbours(row, col, interior=True)", data)
    x = model.at({"Intercept": 1.0, "sigma": 2.0, "neighbours": 0.3}).x
    free = adjacency.sum(axis=1) == 4
    draws = model.simulate(x, 40_000, np.random.default_rng(0))
    inverse = np.linalg.inv(np.eye(4) - 0.3 * adjacency[free][:, free])
    mean = 1 + 0.3 * inverse @ adjacency[free][:, ~free] @ (data.y[~free] - 1)
    assert draws[:, free].mean(axis=0) == pytest.approx(mean, abs=0.05)
    assert np.cov(draws[:, free].T) == pytest.approx(4 * inverse, abs=0.15)
    assert (draws[:, ~free] == data.y[~free].values).all()


def test_gibbs_draws_follow_the_enumerated_distribution():
    data, adjacency = simulate_grid(3, 3)
    model = lw.model("ill ~ neighbours(row, col)", data, family="binomial")
    states = np.array(list(product([0, 1], repeat=9)))
    weights = np.exp(-states.sum(axis=1) + 0.4 * (states @ adjacency * states).sum(axis=1))
    exact = np.bincount(states.sum(axis=1), weights) / weights.sum()
    x = model.at({"Intercept": -1.0, "neighbours": 0.8}).x
    counts = model.simulate(x, 5000, np.random.default_rng(0)).sum(axis=1).astype(int)
    assert stats.chisquare(np.bincount(counts, minlength=10), 5000 * exact).pvalue > 0.01


def test_every_form_of_graph_gives_the_lattice_fit(tmp_path):
    data, adjacency = simulate_grid(21, 22)
    data.loc[[30, 200], "ill"] = np.nan
    lattice = lw.fit("ill ~ x + neighbours(row, col)", data, family="binomial")
    assert lattice.model.lattice.free.sum() == len(data) - 10
    edges = np.argwhere(np.triu(adjacency)) + 100
    lists = {100 + i: 100 + np.flatnonzero(row) for i, row in enumerate(adjacency)}
    fits = [lattice]
    for graph, table in [(adjacency, data), (edges, data.dropna()[::-1]), (lists, data)]:
        fits.append(lw.fit("ill ~ x + neighbours(id)", table, family="binomial", graph=graph))
    for fit in fits:
        assert fit.se.to_numpy() == pytest.approx(lattice.se.to_numpy())
        fit.save(tmp_path / "fit.lw")
        statistic = lw.load(tmp_path / "fit.lw").test("neighbours").statistic
        assert statistic == pytest.approx(lattice.test("neighbours").statistic)


def test_small_lattices_simulate_and_duplicate_sites_are_rejected():
    data, _ = simulate_grid(10, 10)
    fit = lw.fit("y ~ x + neighbours(row, col)", data)
    assert "simulated" in fit.notes[-1]
    assert fit.plot("map").axes[0].get_title() == "Data"
    duplicated = pd.concat([data.assign(plot="a"), data.assign(plot="b")])
    with pytest.raises(lw.DataError, match="replicate="):
        lw.fit("y ~ x + neighbours(row, col)", duplicated)
    both = lw.fit(
        "y ~ x + neighbours(row, col)", duplicated, replicate="plot", variability="neighbours"
    )
    assert both.loglik == pytest.approx(2 * fit.loglik)
