from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose

import likewise as lw
from likewise.models.applications.recombination import coalescent, two_locus
from likewise.models.applications.recombination.haplotypes import Haplotypes
from likewise.models.applications.recombination.pairs import BinnedPairs

msprime = pytest.importorskip("msprime")


def simulate_trees(rho, theta, size, seed, length=100_000):
    rate = {"recombination_rate": rho / 2 / length, "sequence_length": length}
    trees = msprime.sim_ancestry(size // 2, population_size=0.5, random_seed=seed, **rate)
    return msprime.sim_mutations(trees, rate=theta / 2 / length, random_seed=seed)


def simulate_sample(rho, theta=25, size=24, seed=1):
    trees = simulate_trees(rho, theta, size, seed)
    calls = trees.genotype_matrix()
    is_biallelic = calls.max(axis=1) == 1
    return calls[is_biallelic].T, trees.sites_position[is_biallelic]


@pytest.mark.parametrize("size", [6, 32])
def test_the_table_gives_the_disequilibrium_of_ohta_and_kimura(size):
    table, rho = two_locus.get_table(size), np.array([1e-6, 0.1, 1, 5, 20, 100, 1000])
    probabilities, counts = table.compute_probabilities(rho), table.states.counts.T
    assert_allclose(probabilities.sum(axis=0), 1, atol=3e-4)

    def count_draws(*kinds):
        return np.prod([counts[k] - kinds[:i].count(k) for i, k in enumerate(kinds)], axis=0)

    squared = count_draws(0, 0, 3, 3) + count_draws(1, 1, 2, 2) - 2 * count_draws(0, 1, 2, 3)
    varied = sum(count_draws(*kinds) for kinds in product((0, 1), (2, 3), (0, 2), (1, 3)))
    assert_allclose(
        squared @ probabilities / (varied @ probabilities),
        (10 + rho) / (22 + 13 * rho + rho**2),
        0.01,
    )


def test_the_binned_sum_equals_the_sum_over_pairs():
    calls, positions = simulate_sample(20, theta=6)
    calls = np.where(np.random.default_rng(0).random(calls.shape) < 0.05, np.nan, calls)
    total = 0.0
    for i, j in zip(*np.triu_indices(len(positions), 1), strict=True):
        kinds = 2 * calls[:, i] + calls[:, j]
        counts = np.bincount(kinds[~np.isnan(kinds)].astype(int), minlength=4)
        table = two_locus.get_table(int(counts.sum()))
        if (state := table.states.find_indices(counts[None])[0]) >= 0:
            total += (
                table.coefficients[state]
                @ two_locus.evaluate_basis(2e-4 * np.diff(positions[[i, j]]))[0]
            )
    model = lw.models.recombination(calls, positions)
    assert model.loglik({"rho": 2e-4}).value == pytest.approx(total, abs=0.1)


def test_coalescent_simulations_agree_with_msprime():
    def statistics(data):
        pairs = BinnedPairs(data, 1000)
        return len(data.positions), pairs.counts @ pairs.r_squared, pairs.coefficients[:, -1].sum()

    actual = np.array(
        [
            statistics(s)
            for s in coalescent.simulate_haplotypes(
                12, 15, 10 * 3.0199, 400, np.random.default_rng(0)
            )
        ]
    )
    samples = (simulate_sample(15, 10, 12, seed) for seed in range(1, 401))
    expected = np.array(
        [statistics(Haplotypes.from_calls(at, calls.T * 1.0)) for calls, at in samples]
    )
    errors = np.hypot(actual.std(axis=0), expected.std(axis=0)) / 20
    assert (np.abs(actual.mean(axis=0) - expected.mean(axis=0)) < 3 * errors).all()


@pytest.mark.parametrize("rho", [5, 50])
def test_estimates_and_intervals_on_msprime_data(rho):
    fits = [
        lw.models.recombination(*simulate_sample(rho, seed=seed)).fit() for seed in range(1, 41)
    ]
    truth = rho / 100_000
    assert np.median([fit.params["rho"] for fit in fits]) == pytest.approx(truth, rel=0.3)
    intervals = np.array([fit.confint().iloc[0, :2] for fit in fits], float)
    assert np.sum((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])) >= 35


def test_no_recombination_is_a_boundary():
    two_kinds = np.repeat(np.arange(24)[:, None] < 10, 30, axis=1)
    fit = lw.models.recombination(two_kinds, np.arange(30) * 3000).fit()
    assert (fit.status, fit.params["rho"]) == ("boundary", 0)
    assert 0 < fit.confint().loc["rho", "upper"] < 1e-4
    assert lw.models.recombination(*simulate_sample(50)).fit().test({"rho": 0}).pvalue == 0


def test_labels_order_and_units_do_not_matter():
    calls, positions = simulate_sample(30)
    rng = np.random.default_rng(0)
    order = rng.permutation(len(positions))
    other = rng.permutation(calls ^ rng.integers(2, size=len(positions)))[:, order]
    a, b = (
        lw.models.recombination(*d).fit()
        for d in ((calls, positions), (other, positions[order] / 1e3 + 7))
    )
    assert b.params["rho"] == pytest.approx(1e3 * a.params["rho"], rel=1e-3)
    assert b.se["rho"] == pytest.approx(1e3 * a.se["rho"], rel=1e-3)


def test_a_vcf_file_saving_windows_and_plots(tmp_path):
    pytest.importorskip("cyvcf2", reason="cyvcf2 is absent; it has no wheel for Python 3.15")
    path, text = (
        tmp_path / "sample.vcf",
        simulate_trees(30, 25, 24, 1).as_vcf(allow_position_zero=True),
    )
    path.write_text(text)
    fit = lw.models.recombination(path).fit()
    assert fit.params["rho"] == pytest.approx(
        lw.models.recombination(*simulate_sample(30)).fit().params["rho"]
    )
    assert lw.models.recombination(path, region="1:0-50,000").nobs < fit.nobs
    fit.save(tmp_path / "fit")
    assert_allclose(
        lw.load(tmp_path / "fit").confint().iloc[:, :2], fit.confint().iloc[:, :2], 1e-3
    )
    windows = fit.model.windows(40_000)
    assert windows["sites"].sum() == fit.nobs
    assert ((windows["lower"] <= windows["rho"]) & (windows["rho"] < windows["upper"])).all()
    assert lw.models.recombination(fit.simulate(2, seed=0).loc["sim_1"]).fit().status == "ok"
    assert fit.bootstrap(replicates=50).se["rho"] == pytest.approx(fit.se["rho"], rel=0.5)
    assert fit.plot().axes
    path.write_text(text.replace("|", "/"))
    with pytest.raises(lw.DataError, match="not phased"):
        lw.models.recombination(path)


def test_large_samples_are_subsampled_and_genotypes_refused():
    calls, positions = simulate_sample(30, size=100)
    assert "A random 64 of the 100" in lw.models.recombination(calls, positions).notes[0]
    with pytest.raises(lw.DataError, match="phased first"):
        lw.models.recombination(calls[::2] + calls[1::2], positions)
    with pytest.raises(lw.DataError, match="a row each"):
        lw.models.recombination(calls.T, positions)
