"""The probability of a sample's four haplotype counts at two sites, given that both vary.

The counts in a Moran population are a Markov chain, in which recombination swaps the second sites
of two members. With rare mutation, a state's probability is the time spent in it between the second
mutation and the loss of an allele. A sample from the population follows the coalescent apart from
an error of order 1 / size, which Richardson extrapolation from two sizes removes.
"""

from contextlib import suppress
from functools import cache, cached_property
from itertools import permutations

import numpy as np
from numpy.polynomial import chebyshev
from platformdirs import user_cache_path
from scipy import sparse

from likewise.data.archive import read_archive, write_archive
from likewise.errors import LikewiseError
from likewise.numerics.arrays import Array
from likewise.report.progress import iterate_with_progress

#: The largest sample that has a table.
MAX_SAMPLE_SIZE = 32
_POPULATION_SIZES = (40, 60)
#: The length of the Chebyshev series that interpolates each log probability in the rate.
_TERM_COUNT = 16
#: Relabelling the alleles at either site, or exchanging the sites, changes no probability.
_SYMMETRIES = [p for p in permutations(range(4)) if p[0] + p[3] == 3]
_CACHE_FILENAME = "two-locus-1.lw"


class StateSpace:
    """The counts (n00, n01, n10, n11) in which both sites vary, up to symmetry."""

    def __init__(self, size: int) -> None:
        grid = np.indices((size + 1,) * 3).reshape(3, -1).T
        counts = np.column_stack([size - grid.sum(axis=1), grid])
        first, second = counts[:, 2] + counts[:, 3], counts[:, 1] + counts[:, 3]
        counts = counts[(counts[:, 0] >= 0) & (first % size > 0) & (second % size > 0)]
        self.size = size
        keys = np.min([self._encode_counts(counts[:, order]) for order in _SYMMETRIES], axis=0)
        _, representatives, state_index = np.unique(keys, return_index=True, return_inverse=True)
        self.counts, self.multiplicities = counts[representatives], np.bincount(state_index)
        self._state_indices = np.full((size + 1) ** 3, -1)
        self._state_indices[self._encode_counts(counts)] = state_index

    def find_indices(self, counts: Array) -> Array:
        """Return the state index of each row of `counts`, or -1 if a site does not vary."""
        return self._state_indices[self._encode_counts(counts)]

    def build_transitions(
        self, changes: Array, rates: Array, target: StateSpace | None = None
    ) -> sparse.csr_array:
        """Return the matrix (`target` states, these states) of the `changes` at their `rates`."""
        target = target or self
        change_index, origins = np.nonzero(rates)
        destinations = target.find_indices(self.counts[origins] + changes[change_index])
        kept = destinations >= 0
        entries = rates[change_index, origins][kept], (destinations[kept], origins[kept])
        return sparse.csr_array(entries, (len(target.counts), len(self.counts)))

    def _encode_counts(self, counts: Array) -> Array:
        return counts[:, 1:] @ (self.size + 1) ** np.arange(3)


class TwoLocusTable:
    """For one sample size, each state's log probability as a series in a function of rho.

    A row of `terms` has Chebyshev coefficients and then the power of rho with which the
    probability vanishes: 1 if all four haplotypes are present, and otherwise 0.
    """

    def __init__(self, states: StateSpace, probabilities: Array) -> None:
        self.states, has_four_gametes = states, 1.0 * states.counts.all(axis=1)
        logs = np.log(probabilities / probabilities.sum(axis=0) / states.multiplicities[:, None])
        smooth = logs - np.outer(has_four_gametes, evaluate_basis(_compute_node_rates())[:, -1])
        series = chebyshev.chebfit(chebyshev.chebpts1(_TERM_COUNT), smooth.T, _TERM_COUNT - 1)
        self.coefficients = np.column_stack([series.T, has_four_gametes])

    def compute_probabilities(self, rho: Array) -> Array:
        """Return the probability of each state (rows) at each `rho` (columns)."""
        return (
            np.exp(self.coefficients @ evaluate_basis(rho).T) * self.states.multiplicities[:, None]
        )

    def compute_information(self, rho: Array) -> Array:
        """Return the Fisher information about `rho` from one pair of sites."""
        return np.exp(np.interp(np.log(np.maximum(rho, 1e-300)), *self._log_information))

    @cached_property
    def _log_information(self) -> Array:
        grid = np.geomspace(1e-4, 1e6, 50)
        scores = self.coefficients @ differentiate_basis(grid).T
        return np.log([grid, (self.compute_probabilities(grid) * scores**2).sum(axis=0)])

    def compute_r_squared(self) -> Array:
        """Return the squared correlation between the sites in each state."""
        a, b, c, d = self.states.counts.T
        return (a * d - b * c) ** 2 / ((a + b) * (c + d) * (a + c) * (b + d))


def evaluate_basis(rho: Array) -> Array:
    """Return the Chebyshev basis and the log term at `rho`, on a new last axis."""
    rho = np.maximum(rho, 1e-300)
    smooth = chebyshev.chebvander(2 / np.cbrt(1 + rho) - 1, _TERM_COUNT - 1)
    return np.concatenate([smooth, np.log(rho / (rho + 10))[..., None]], axis=-1)


def differentiate_basis(rho: Array) -> Array:
    """Return the derivative of `evaluate_basis` with respect to `rho`."""
    rho = np.maximum(rho, 1e-100)
    u = 1 / np.cbrt(1 + rho)
    smooth = chebyshev.chebvander(2 * u - 1, _TERM_COUNT - 2) @ chebyshev.chebder(
        np.eye(_TERM_COUNT)
    )
    return np.column_stack([smooth * (-2 / 3 * u**4)[:, None], 10 / (rho * (rho + 10))])


@cache
def get_table(size: int) -> TwoLocusTable:
    """Return the two-locus table for a sample of `size` haplotypes."""
    return TwoLocusTable(*_get_sample_probabilities(size))


def _compute_node_rates() -> Array:
    return (2 / (1 + chebyshev.chebpts1(_TERM_COUNT))) ** 3 - 1


@cache
def _get_sample_probabilities(size: int) -> tuple[StateSpace, Array]:
    if size < MAX_SAMPLE_SIZE:
        return _drop_haplotype(*_get_sample_probabilities(size + 1))
    file = user_cache_path("likewise") / _CACHE_FILENAME
    with suppress(LikewiseError):
        return StateSpace(size), read_archive(file)[1]
    small, large = (np.log(_solve_moran_model(population)) for population in _POPULATION_SIZES)
    extrapolation = (_POPULATION_SIZES[0] - 1) / (_POPULATION_SIZES[1] - _POPULATION_SIZES[0])
    probabilities = np.exp(large + extrapolation * (large - small))
    with suppress(LikewiseError, OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_archive(file, "two-locus", probabilities)
    return StateSpace(size), probabilities


def _drop_haplotype(states: StateSpace, probabilities: Array) -> tuple[StateSpace, Array]:
    reduced = StateSpace(states.size - 1)
    return reduced, states.build_transitions(
        -np.eye(4, dtype=int), states.counts.T, reduced
    ) @ probabilities / states.size


def _solve_moran_model(size: int) -> Array:
    from scipy.sparse.linalg import splu

    states, unit = StateSpace(size), np.eye(4, dtype=int)
    n = states.counts.T

    def generator(changes: Array, rates: Array) -> sparse.csr_array:
        return sparse.diags_array(rates.sum(axis=0)) - states.build_transitions(changes, rates)

    birth, death = np.array(list(permutations(range(4), 2))).T
    drift = generator(unit[birth] - unit[death], n[birth] * n[death] / 2)
    swaps = np.array([[-1, 1, 1, -1], [1, -1, -1, 1]])
    recombination = generator(swaps, np.array([n[0] * n[3], n[1] * n[2]]) / (2 * (size - 1)))
    # A site spends time 1 / k with k derived copies, and the second mutation hits any member.
    k, zero = np.arange(1, size), np.zeros(size - 1, int)
    initial_states = states.find_indices(np.column_stack([size - k, zero, k - 1, zero + 1]))
    source = np.bincount(initial_states, k * (1 / k + 1 / (size - k)), len(n.T))
    times = [
        splu((drift + rho * recombination).tocsc(), "MMD_AT_PLUS_A", 0.0).solve(source)
        for rho in iterate_with_progress(
            _compute_node_rates(), "Tabulating two-locus probabilities", _TERM_COUNT
        )
    ]
    probabilities = np.column_stack(times)
    while states.size > MAX_SAMPLE_SIZE:
        states, probabilities = _drop_haplotype(states, probabilities)
    return probabilities / probabilities.sum(axis=0)
