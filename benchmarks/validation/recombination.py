"""Bias and coverage of the recombination rate, on data from msprime."""

import msprime
import numpy as np
import pandas as pd

import likewise as lw


def sample(rho, theta, size, seed):
    common = {"discrete_genome": False, "random_seed": seed}
    rates = {"population_size": 1, "sequence_length": 1, "recombination_rate": rho / 2}
    trees = msprime.sim_ancestry(size, ploidy=1, **rates, **common)
    trees = msprime.sim_mutations(trees, theta / 2, model=msprime.BinaryMutationModel(), **common)
    return trees.genotype_matrix().T, trees.sites_position


def split_into_phase_sets(calls, positions, seed):
    """A table in which each diploid sample has 5 random breaks, with a random phase after each."""
    rng, columns = np.random.default_rng(seed), {"position": positions}
    for k in range(0, len(calls), 2):
        labels = np.searchsorted(np.sort(rng.random(5)), positions)
        pair = np.where(rng.integers(2, size=6)[labels], calls[k : k + 2][::-1], calls[k : k + 2])
        for index, alleles in enumerate(pair, k):
            columns |= {f"haplotype_{index}": alleles, f"phase_set_{index}": labels}
    return pd.DataFrame(columns)


def run_study(rho, theta, size, replicate_count=200, has_phase_sets=False):
    fits = []
    for seed in range(1, replicate_count + 1):
        data = sample(rho, theta, size, seed)
        arguments = [split_into_phase_sets(*data, seed)] if has_phase_sets else data
        fits.append(lw.models.recombination(*arguments).fit())
    covered = [fit.test({"rho": rho}).pvalue > 0.05 for fit in fits]
    ratio = np.median([fit.params["rho"] for fit in fits]) / rho
    sites = np.mean([fit.nobs for fit in fits])
    print(rho, size, round(sites), f"{ratio:.2f} {np.mean(covered):.3f}", flush=True)


if __name__ == "__main__":
    print("rho haplotypes sites median/true coverage")
    for setting in [(3, 25, 32), (30, 25, 64), (300, 100, 32), (1500, 300, 20)]:
        run_study(*setting)
    run_study(27, 15, 12, 40, has_phase_sets=True)
