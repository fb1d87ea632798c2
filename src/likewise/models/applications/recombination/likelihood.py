"""Hudson's composite likelihood, with its variability calibrated by coalescent simulation."""

from functools import lru_cache

import numpy as np

from likewise.errors import DataError
from likewise.likelihoods.base import Likelihood
from likewise.models.applications.recombination import coalescent
from likewise.models.applications.recombination.haplotypes import Haplotypes
from likewise.models.applications.recombination.pairs import BinnedPairs
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation
from likewise.numerics.parallel import make_rng
from likewise.numerics.parameters import Parameters, Scalar

#: The ratio statistic is simulated at rates across the region that are powers of this.
_RATE_GRID_RATIO = 3.0
_REPLICATES = 200
#: A longer region is simulated in part, and a denser one with its sites thinned.
_MAX_RHO, _MAX_SITES = 729.0, 1000
#: The working coordinate, from no recombination to free recombination between any two sites.
_START_GRID = np.linspace(0, 1, 41)
#: Offsets of that coordinate for the grid search of a simulated sample's maximum.
_SEARCH_OFFSETS = 0.1 * np.sinh(np.linspace(-4.4, 4.4, 33))


class RecombinationRate(Scalar):
    """The rate per unit of position. The working coordinate is log(1 + rate * `length`)."""

    def __init__(self, length: float) -> None:
        super().__init__("rho", 0.0, np.inf, 1 / length)

    def to_natural(self, x: Array) -> Array:
        return self.scale * np.expm1(x)

    def to_working(self, values: Array) -> Array:
        return np.log1p(values / self.scale)

    def jacobian(self, x: Array) -> Array:
        return np.diag(self.scale * np.exp(x))


class TwoLocusLikelihood(Likelihood):
    """The composite likelihood of pairs of sites."""

    method, kind, has_exact_curvature, tolerance = "pairwise", "composite", False, 1e-4
    impossible_null_message = (
        "Some pairs of sites have all four haplotypes, which takes recombination."
    )

    def __init__(
        self, data: Haplotypes, rate: RecombinationRate, neighbours: int, seed: int | None
    ) -> None:
        self.data, self.rate, self.neighbours, self.seed = data, rate, neighbours, seed
        self.parameters, self.component_fingerprint = Parameters([rate]), ("two-locus", neighbours)
        self.pairs = BinnedPairs(data, neighbours)
        if not self.pairs.counts.size:
            raise DataError(
                "No two sites at different positions both vary among 4 or more haplotypes that are "
                "called at both in one phase set."
            )
        grid = _START_GRID * np.log(1e3 / (rate.scale * self.pairs.distances.min()))
        self._start = grid[np.argmax(self.pairs.loglik(rate.to_natural(grid)))]

    def get_starts(self) -> Array:
        return np.array([[self._start]])

    def evaluate(self, x: Array) -> Evaluation:
        rate, d_rate = self.rate.to_natural(x), self.rate.jacobian(x)[0]
        value = float(self.pairs.loglik(rate)[0])
        return Evaluation(
            value, d_rate * self.pairs.compute_score(rate[0]), self.compute_sensitivity(x)
        )

    def compute_sensitivity(self, x: Array) -> Array:
        return self.rate.jacobian(x) ** 2 * self.pairs.compute_information(
            self.rate.to_natural(x)[0]
        )

    def compute_variability(self, x: Array) -> Array:
        total = float(np.clip(np.expm1(x[0]), 1, 1e8))
        grid_position = np.log(total) / np.log(_RATE_GRID_RATIO)
        weights = {
            k: 1 - abs(grid_position - k)
            for k in {int(np.floor(grid_position)), int(np.ceil(grid_position))}
        }
        # Regions with about as many sites share their simulations.
        sites = 1.25 ** round(np.log(len(self.data.positions)) / np.log(1.25))
        template = None if self.data.phase_sets is None else self.data
        setting = self.data.count, sites, self.neighbours, self.seed, template
        log_inflation = sum(
            weight * np.log(_simulate_inflation(_RATE_GRID_RATIO**k, *setting))
            for k, weight in weights.items()
        )
        inflation = np.exp(log_inflation) * _compute_log_rate_information(
            self.pairs, total * self.rate.scale
        )
        return self.compute_sensitivity(x) * inflation

    def get_notes(self, x: Array) -> list[str]:
        return ["Pairs of sites are dependent, so errors are calibrated by coalescent simulations."]


@lru_cache(1000)
def _simulate_inflation(
    rho: float,
    size: int,
    sites: float,
    neighbours: int,
    seed: int | None,
    template: Haplotypes | None,
) -> float:
    """Return the mean ratio statistic at the true `rho`, over the information about log rho.

    The simulated samples have the phase sets of `template`.
    """
    fraction = min(1, _MAX_RHO / rho)
    rho, sites = rho * fraction, max(sites * fraction, 5)
    neighbours = max(round(neighbours * min(1, _MAX_SITES / sites)), min(neighbours, 5))
    rates = np.append(rho, np.expm1(np.log1p(rho) + _SEARCH_OFFSETS).clip(0))
    totals = np.zeros(2)
    rng = make_rng(seed, *b"linkage")
    for sample in coalescent.simulate_haplotypes(
        size, rho, min(sites, _MAX_SITES), _REPLICATES, rng
    ):
        pairs = BinnedPairs(
            template.copy_phase_sets(sample, fraction) if template else sample, neighbours
        )
        values = pairs.loglik(rates)
        totals += 2 * (values.max() - values[0]), _compute_log_rate_information(pairs, rho)
    return float(fraction * totals[0] / totals[1])


def _compute_log_rate_information(pairs: BinnedPairs, rate: float) -> float:
    return rate**2 * pairs.compute_information(rate)
