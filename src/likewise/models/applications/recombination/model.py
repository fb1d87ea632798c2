"""The population recombination rate of a region, and of windows along it."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from likewise.errors import DataError, ModelError, TooLargeError, check_integer
from likewise.inference.model import Model, Observations
from likewise.models.applications.recombination import coalescent
from likewise.models.applications.recombination.haplotypes import (
    MAX_HAPLOTYPES,
    PHASE_SET_PREFIX,
    Haplotypes,
    read_haplotypes,
)
from likewise.models.applications.recombination.likelihood import (
    RecombinationRate,
    TwoLocusLikelihood,
)
from likewise.models.applications.recombination.pairs import MIN_CALLED, BinnedPairs
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng, parallel_map
from likewise.numerics.parameters import Parameters
from likewise.report.progress import iterate_with_progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from likewise.inference.fit import Fit

_MIN_SITES, _MAX_WINDOWS, _MAX_RHO = 5, 100_000, 1e5


def recombination(
    data: Any,
    positions: Any = None,
    *,
    region: str | None = None,
    neighbours: int = 50,
    seed: int | None = 0,
) -> Recombination:
    """Build a model of the population recombination rate from phased haplotypes.

    The parameter is rho = 4 N r per unit of position, in a population of constant size.

    Parameters
    ----------
    data : path, array or table
        A VCF file; an array of 0 and 1 with a row per haplotype and a column per site, and -1 or
        NaN for missing calls; or a table with a row per site and a "position" column.
    positions : array, optional
        The position of each site, required if `data` is an array.
    region : str, optional
        The part of a VCF file to read, such as "chr2" or "chr2:10000-50000".
    neighbours : int
        The number of following sites that each site is paired with.
    seed : int or None
        The seed for subsampling haplotypes and for the calibrating simulations.

    Returns
    -------
    Recombination
        A model with `fit()` and `windows()`.

    Examples
    --------
    >>> haplotypes = np.random.default_rng(0).integers(2, size=(12, 30))
    >>> model = lw.models.recombination(haplotypes, positions=1000 * np.arange(30))
    """
    check_integer("neighbours", neighbours, 1, 1000)
    positions, calls, phase_sets, notes = read_haplotypes(data, positions, region)
    if (count := calls.shape[1]) < MIN_CALLED:
        raise DataError(f"At least {MIN_CALLED} haplotypes are needed, but there are {count}.")
    if count > MAX_HAPLOTYPES:
        columns = make_rng(seed).choice(count, MAX_HAPLOTYPES, replace=False)
        calls = calls[:, columns]
        phase_sets = None if phase_sets is None else phase_sets[:, columns]
        notes.append(f"A random {MAX_HAPLOTYPES} of the {count:,} haplotypes are used.")
    rows = np.argsort(positions, kind="stable")
    rows = rows[((calls == 0).any(axis=1) & (calls == 1).any(axis=1))[rows]]
    if len(np.unique(positions[rows])) < _MIN_SITES:
        raise DataError(f"At least {_MIN_SITES} sites must vary, but only {len(rows)} do.")
    if len(rows) < len(positions):
        notes.append(f"Dropped {len(positions) - len(rows):,} sites that do not vary.")
    phase_sets = None if phase_sets is None else phase_sets[rows]
    haplotypes = Haplotypes.from_calls(positions[rows], calls[rows], phase_sets)
    if haplotypes.phase_sets is not None:
        notes.append("A pair of sites uses only the samples that have both in one phase set (PS).")
    model = Recombination(haplotypes, int(neighbours))
    model.notes, model.fit_defaults = notes, {"seed": seed}
    return model


class Recombination(Model):
    """A constant recombination rate over a region."""

    description = "Recombination rate, from pairs of sites"
    methods = ("pairwise",)

    def __init__(self, data: Haplotypes, neighbours: int) -> None:
        self.data, self.neighbours = data, neighbours
        self.nobs, self.length = len(data.positions), float(np.ptp(data.positions))
        self.rate = RecombinationRate(self.length)
        self.parameters = Parameters([self.rate])
        self.observations = Observations(
            "haplotypes", data.alleles, np.arange(self.nobs), None, True
        )
        self.derived = {"rho_region": lambda x: float(np.expm1(x[0]))}
        self.summary_metadata = {
            "Haplotypes": str(data.count),
            "Region": f"{self.length:,.10g} long",
        }

    @property
    def table(self) -> pd.DataFrame:  # type: ignore[override]
        return _to_table(self.data)

    def likelihood(self, method: str = "auto", seed: int | None = 0) -> TwoLocusLikelihood:
        return TwoLocusLikelihood(self.data, self.rate, self.neighbours, seed)

    def windows(
        self, width: float, step: float | None = None, level: float = 0.95, n_jobs: int = 1
    ) -> pd.DataFrame:
        """Return the rate and its interval in each window, or NaN if it has too few sites."""
        positions, step = self.data.positions, width if step is None else step
        if not (width > 0 and step > 0):
            raise ModelError(f"width and step must be positive; got {width!r} and {step!r}.")
        if self.length / step > _MAX_WINDOWS:
            raise TooLargeError(f"step={step:g} gives more than {_MAX_WINDOWS:,} windows.")
        starts = positions[0] + step * np.arange(max(np.floor((self.length - width) / step) + 2, 1))

        def fit_window(start: float) -> tuple[Any, ...]:
            window = self.data.take(slice(*np.searchsorted(positions, [start, start + width])))
            window_columns = start, start + width, len(window.positions)
            if len(np.unique(window.positions)) < _MIN_SITES:
                return *window_columns, np.nan, np.nan, np.nan, "too few sites"
            fit = Recombination(window, self.neighbours).fit(seed=self.fit_defaults.get("seed"))
            return (
                *window_columns,
                fit.params["rho"],
                *fit.confint(level=level).iloc[0, :2],
                fit.status,
            )

        rows = iterate_with_progress(
            parallel_map(fit_window, starts, n_jobs), "Fitting windows", len(starts)
        )
        return pd.DataFrame(
            rows, columns=["start", "stop", "sites", "rho", "lower", "upper", "status"]
        )

    def simulate(self, x: Array, n: int, rng: np.random.Generator) -> Array:
        if (rho := float(np.expm1(x[0]))) > _MAX_RHO:
            raise TooLargeError(
                f"Simulation requires rho_region <= {_MAX_RHO:,.0f}; got {rho:,.0f}."
            )
        samples = np.empty(n, object)
        samples[:] = [
            replace(
                self.data.copy_phase_sets(s),
                positions=self.data.positions[0] + self.length * s.positions,
            )
            for s in coalescent.simulate_haplotypes(self.data.count, rho, self.nobs, n, rng)
        ]
        return samples

    def with_response(self, response: Any) -> Recombination:
        other = copy(self)
        other.data = response
        return other

    def build_response_table(self, responses: Array) -> pd.DataFrame:
        """Stack the samples, whose sites differ. `.loc["sim_0"]` selects the first."""
        return pd.concat({f"sim_{k}": _to_table(sample) for k, sample in enumerate(responses)})

    def get_plot_functions(self) -> Mapping[str, Callable[..., Figure]]:
        return {"decay": self._plot_decay, "windows": self._plot_windows}

    def make_recipe(self) -> dict[str, Any]:
        arguments = {"neighbours": self.neighbours}
        return {"builder": "recombination", "arguments": arguments}

    def _plot_decay(self, fit: Fit) -> Figure:
        from likewise.report.plots.linkage import plot_linkage_decay

        pairs = BinnedPairs(self.data, self.neighbours)
        rates = np.minimum(fit.params["rho"] * pairs.distances, 1e9)
        expected = pairs.table.compute_r_squared() @ pairs.table.compute_probabilities(rates)
        return plot_linkage_decay(pairs.distances, pairs.counts, pairs.r_squared, expected)

    def _plot_windows(self, fit: Fit, width: float | None = None, **options: Any) -> Figure:
        from likewise.report.plots.linkage import plot_rate_map

        return plot_rate_map(
            self.windows(width or self.length / 7.99, **options), fit.params["rho"]
        )


def _to_table(data: Haplotypes) -> pd.DataFrame:
    calls = pd.DataFrame(np.nan_to_num(data.unpack_calls(), nan=-1).astype(np.int8)).add_prefix(
        "haplotype_"
    )
    columns = [pd.Series(data.positions, name="position"), calls]
    if data.phase_sets is not None:
        columns.append(pd.DataFrame(data.phase_sets).add_prefix(PHASE_SET_PREFIX))
    return pd.concat(columns, axis=1)
