"""Mixed models by design-weighted pairs, against sums written out in full."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import likewise as lw
from likewise.likelihoods.combinators.pairs import _sample_within_groups


def iterate_pairs(data):
    """Rows in one PSU, with one over the chance that both were sampled."""
    for _, rows in data.groupby(["stratum", "psu"]):
        for a, b in combinations(rows.itertuples(), 2):
            yield a, b, a.N1 * a.w * b.w


def sum_weighted_pairs(data, density):
    terms = np.array([(weight, density(a, b)) for a, b, weight in iterate_pairs(data)])
    return terms[:, 0] @ terms[:, 1] / terms[:, 0].sum() * len(data) / 2


@pytest.fixture
def staged(data):
    return lw.Design(data, strata="stratum", psu="psu", weights=["N1", "w"])


def test_normal_pairs(data, staged):
    model = lw.model("y ~ x + (x | stratum:psu) + (1 | stratum:psu:house)", staged)
    values = [13, 1, 2, 0.5, 0.3, 0.7, 1.2]
    covariance = np.array([[4, 0.3], [0.3, 0.25]])

    def density(a, b):
        z = np.array([[1, a.x], [1, b.x]])
        house = 0.49 * np.where(np.eye(2), 1, a.house == b.house)
        pair_covariance = z @ covariance @ z.T + house + 1.44 * np.eye(2)
        return stats.multivariate_normal.logpdf([a.y, b.y], z @ [13, 1], pair_covariance)

    params = dict(zip(model.parameters.names, values, strict=True))
    assert model.loglik(params).value == pytest.approx(sum_weighted_pairs(data, density))
    likelihood, x = model.likelihood(), model.parameters.parse_values(params)
    differences = [
        likelihood.compute_value(x + h) - likelihood.compute_value(x - h)
        for h in 1e-5 * np.eye(len(x))
    ]
    assert likelihood.evaluate(x).gradient == pytest.approx(np.array(differences) / 2e-5, rel=1e-5)


@pytest.mark.parametrize("inner", [0, 0.8])
def test_binary_pairs(data, staged, inner):
    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    weights = weights / weights.sum()

    def density(a, b):
        eta = -1 + 1.3 * nodes[:, None] + inner * nodes
        first, second = (special.expit((2 * r.ill - 1) * (eta + r.x)) for r in (a, b))
        independent = (first @ weights) * (second @ weights)
        return np.log(weights @ ((first * second) @ weights if a.house == b.house else independent))

    formula = "ill ~ x + (1 | stratum:psu)" + " + (1 | stratum:psu:house)" * bool(inner)
    model = lw.model(formula, staged, family="binomial")
    params = dict(zip(model.parameters.names, [-1, 1, 1.3, inner], strict=False))
    assert model.loglik(params).value == pytest.approx(sum_weighted_pairs(data, density), abs=3e-4)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_groups_of_two_give_the_full_likelihood_with_robust_errors(family):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(400) // 2, "x": rng.normal(size=400)})
    eta = data["x"] / 2 + rng.normal(size=200)[data["g"]]
    draws = {"gaussian": rng.normal(eta), "poisson": rng.poisson(np.exp(eta))}
    data["y"] = draws.get(family, rng.logistic(eta) > 0)
    fit = lw.fit("y ~ x + (1 | g)", lw.Design(data, psu="g"), family=family, jackknife=False)
    full = lw.fit("y ~ x + (1 | g)", data, family=family).robust(data["g"])
    assert fit.method == "pairwise"
    assert fit.loglik == pytest.approx(full.loglik, abs=1e-3)
    assert fit.params.tolist() == pytest.approx(full.params.tolist(), abs=1e-3)
    assert fit.se.tolist() == pytest.approx(full.se.tolist(), rel=2e-3)


def test_informative_sampling_leaves_no_bias():
    rng = np.random.default_rng(1)
    effects, noise = rng.normal(size=(3000, 1)), rng.normal(size=(3000, 16))
    p1, p2 = np.where(effects > 0, 0.6, 0.2) + 0 * noise, np.where(noise > 0, 0.6, 0.2)
    is_sampled = (rng.random((3000, 1)) < p1) & (rng.random(noise.shape) < p2)
    data = {
        "y": (effects + noise)[is_sampled],
        "g": is_sampled.nonzero()[0],
        "p1": p1[is_sampled],
        "p2": p2[is_sampled],
    }
    fit = lw.fit("y ~ 1 + (1 | g)", lw.Design(data, psu="g", probabilities=["p1", "p2"]))
    assert (abs(fit.params - [0, 1, 1]) < 3 * fit.se).all()
    assert lw.fit("y ~ 1 + (1 | g)", data).params["Intercept"] > 10 * fit.se["Intercept"]


def test_final_weights_suffice_where_whole_groups_are_sampled(data):
    data["w"] = data["N2"] * data["house"]
    layouts = [
        {"psu": ["psu", "house"], "weights": ["N2", "house"]},
        {"psu": "psu", "weights": "w"},
        {"psu": "psu", "weights": "w", "fpc": "N1"},
    ]
    formula = "y ~ x + (1 | stratum:psu:house)"
    staged, *others = (lw.fit(formula, lw.Design(data, strata="stratum", **k)) for k in layouts)
    for fit in others:
        assert fit.params.tolist() == pytest.approx(staged.params.tolist())
        assert not fit.notes


@pytest.mark.parametrize("partners", [2, 50])
def test_subsampled_pairs_represent_all_pairs(partners):
    sizes = np.array([1, 2, 3, 4, 5, 6, 11])
    codes = np.repeat(np.arange(len(sizes)), sizes)
    members, counts = _sample_within_groups(codes, partners, np.random.default_rng(0))
    assert (codes[members[0]] == codes[members[1]]).all()
    assert len({frozenset(pair) for pair in members.T.tolist() if len(set(pair)) == 2}) == len(
        counts
    )
    assert np.bincount(members.ravel(), np.tile(counts, 2)) == pytest.approx(sizes[codes] - 1)
