"""Maxima at many sites, as a max-stable process fitted by pairwise likelihood."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from likewise.data.formula.expressions import Expression
from likewise.data.formula.factors import as_factor
from likewise.data.formula.parser import parse_terms
from likewise.data.tables import Sample, as_frame, select_complete_rows
from likewise.distributions.kernels.space import find_distinct_points
from likewise.errors import DataError, ModelError, check_choice
from likewise.keywords import check_keywords
from likewise.likelihoods.composite.base import rank_variability_methods
from likewise.likelihoods.composite.components import check_pair_count, find_group_pairs
from likewise.likelihoods.composite.pairwise import Pairs, Pairwise
from likewise.likelihoods.composite.variability import make_jackknife_estimator
from likewise.models.applications.extremes.bivariate_densities import evaluate_with_hessian
from likewise.models.applications.extremes.margins import (
    GEV_PARAMETERS,
    GevLikelihood,
    GevRegression,
)
from likewise.models.applications.extremes.maxima import MaximaModel
from likewise.models.applications.extremes.processes import PROCESSES
from likewise.models.applications.extremes.ranks import (
    RANK_OFFSETS,
    RankedPairwise,
    transform_ranks_to_frechet,
)
from likewise.numerics.arrays import Array, split_rows
from likewise.numerics.optimize import maximize, vectorize_objective
from likewise.numerics.parameters import Parameters

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from likewise.inference.fit import Fit

_MARGIN_DESCRIPTIONS = {
    "gringorten": "ranks within each site, as (rank - 0.44) / (n + 0.12)",
    "rank": "ranks within each site, as rank / (n + 1)",
    "frechet": "unit Frechet",
    "gev": "GEV",
}


@check_keywords
def max_stable(
    data: Any,
    *,
    value: str,
    site: str | Sequence[str],
    replicate: str,
    kind: Literal["brown-resnick", "schlather", "smith", "logistic"] = "brown-resnick",
    margins: Literal["gringorten", "rank", "frechet", "gev"] | None = None,
    location: str | None = None,
    scale: str | None = None,
    shape: str | None = None,
    cutoff: float | None = None,
    neighbours: int | None = None,
    variability: Literal["auto", "replicates", "simulation"] = "auto",
) -> MaxStable:
    """Build a max-stable process for maxima at several sites, fitted by pairwise likelihood.

    Parameters
    ----------
    data : table
        One row per site and replicate.
    value : str
        The column of maxima.
    site : str or sequence of str
        The columns of the site coordinates.
    replicate : str
        The column that identifies independent replicates, such as years.
    kind : {"brown-resnick", "schlather", "smith", "logistic"}
        The dependence model.
    margins : {"gringorten", "rank", "frechet", "gev"}, optional
        "gringorten" and "rank" are plotting positions of the within-site ranks, and "frechet" is
        for values already on the unit Frechet scale. The default is "gev" if `location`, `scale` or
        `shape` is given, and otherwise "gringorten".
    location, scale, shape : str, optional
        The terms of the GEV location, log scale and shape, as in `"~ x"`.
    cutoff : float, optional
        The maximum distance between the sites of a pair.
    neighbours : int, optional
        The number of nearest sites that each site is paired with.
    variability : {"auto", "replicates", "simulation"}
        The estimator of the score variance.

    Returns
    -------
    MaxStable
        A model with `fit()`, `madogram()` and `extremal_coefficient()`.

    Examples
    --------
    >>> rain = lw.dataset("swiss_rainfall").query("site <= 8")
    >>> fit = lw.models.max_stable(rain, value="rain", site=["x", "y"], replicate="year").fit()
    """
    options = {name: argument for name, argument in locals().items() if name != "data"}
    specified_parts = [part for part in GEV_PARAMETERS if options[part] is not None]
    options["margins"] = margins = margins or ("gev" if specified_parts else "gringorten")
    options["site"] = site = [site] if isinstance(site, str) else list(site)
    check_choice("kind", kind, PROCESSES)
    check_choice("margins", margins, _MARGIN_DESCRIPTIONS)
    if specified_parts and margins != "gev":
        raise ModelError(f"{specified_parts[0]}= needs margins='gev'.")
    if not site:
        raise ModelError("site= must name the columns of the coordinates.")
    table = as_frame(data)
    formulas = {part: parse_terms(part, options[part], list(table)) for part in GEV_PARAMETERS}
    covariates = [name for formula in formulas.values() for name in formula.columns]
    sample = select_complete_rows(table, [value, *site, replicate, *covariates])
    y = Expression.from_column(value).evaluate_numeric(sample.table)
    surfaces = GevRegression(formulas, sample.table, y) if margins == "gev" else None
    return MaxStable(y, sample, surfaces, options)


class MaxStable(MaximaModel):
    """Spatially dependent maxima, fitted by pairwise likelihood."""

    methods = ("pairwise",)

    def __init__(
        self, y: Array, sample: Sample, surfaces: GevRegression | None, options: dict[str, Any]
    ) -> None:
        table, self.options, kind = sample.table, options, options["kind"]
        uses_site_labels = kind == "logistic" and not (options["cutoff"] or options["neighbours"])
        axes = [
            as_factor(table[name]).codes
            if uses_site_labels
            else Expression.from_column(name).evaluate_numeric(table)
            for name in options["site"]
        ]
        self.points, self.site_codes = find_distinct_points(np.column_stack(axes))
        self.replicate_codes = as_factor(table[options["replicate"]]).codes
        self.pairs, self.lags = self._build_pairs()
        name, self.has_rank_margins = options["value"], options["margins"] in RANK_OFFSETS
        self.rank_offset = RANK_OFFSETS.get(options["margins"], 0.0)
        if self.has_rank_margins:
            if not pd.Series(y).groupby(self.site_codes).std().max() > 0:
                raise DataError(f"{name!r} is constant at every site, so it has no ranks.")
            name, y = (
                f"rank({name})",
                transform_ranks_to_frechet(y, self.site_codes, self.rank_offset),
            )
        super().__init__(name, y, sample, surfaces, {"builder": "max_stable", "arguments": options})
        if options["margins"] == "frechet":
            self._check_frechet(y)
        unit = float(np.median(np.linalg.norm(self.lags, axis=0)))
        self.process = PROCESSES[kind](len(axes), unit)
        self.margin_parameter_count = surfaces.size if surfaces else 0
        self.parameters = Parameters([*(surfaces.blocks if surfaces else []), *self.process.blocks])
        self.description = f"{kind.title()} max-stable model of {options['value']}"
        self.summary_metadata = {
            "Margins": _MARGIN_DESCRIPTIONS[options["margins"]],
            "Sites, replicates": f"{len(self.points):,}, {self.replicate_codes.max() + 1:,}",
            "Pairs": f"{len(self.pairs.kinds):,}",
        }

    def _build_pairs(self) -> tuple[Pairs, Array]:
        """Return the row pairs, whose kind is their site pair, and the lag of each site pair."""
        site_count, replicate_count, options = (
            len(self.points),
            self.replicate_codes.max() + 1,
            self.options,
        )
        cells = self.site_codes * replicate_count + self.replicate_codes
        if (is_duplicate := pd.Index(cells).duplicated()).any():
            raise DataError(
                f"{is_duplicate.sum():,} rows repeat the site and {options['replicate']!r} of "
                "another. Keep one maximum for each, and merge stations with the same coordinates."
            )
        if replicate_count < 2:
            raise DataError(f"{options['replicate']!r} has one value, and replicates are needed.")
        site_pairs = find_group_pairs(
            np.zeros(site_count, int), self.points, options["cutoff"], options["neighbours"]
        )
        check_pair_count(site_pairs.shape[1] * replicate_count)
        grid = np.full((site_count, replicate_count), -1)
        grid.flat[cells] = np.arange(len(cells))
        members = grid[site_pairs]
        is_observed = (members >= 0).all(axis=0)
        sizes = is_observed.sum(axis=1)
        if not sizes.any():
            raise DataError("No two sites are paired in any replicate. Check site= and cutoff=.")
        kinds = np.repeat(np.arange(np.count_nonzero(sizes)), sizes[sizes > 0])
        lags = np.subtract(*self.points[site_pairs[:, sizes > 0]]).T
        return Pairs(
            members.reshape(2, -1).compress(is_observed.ravel(), 1), kinds, self.replicate_codes
        ), lags

    def _check_frechet(self, y: Array) -> None:
        # Uniform values have mean 1/2. One value per replicate bounds the mean's standard error.
        error = np.sqrt(1 / 12 / (self.replicate_codes.max() + 1))
        if y.min() <= 0 or abs(np.exp(-1 / y).mean() - 0.5) > max(5 * error, 0.1):
            raise DataError(
                f"{self.options['value']!r} is not on the unit Frechet scale, which is positive "
                f"with median 1.44: its minimum is {y.min():g} and its median "
                f"{np.median(y):g}. Use margins='gringorten' or 'gev'."
            )

    def likelihood(self, method: str = "auto", seed: int | None = 0) -> Pairwise:
        density = partial(evaluate_with_hessian, self.process.bivariate_log_density)
        strength = partial(self.process.compute_dependence, lags=self.lags)
        arguments = (
            self.parameters,
            self._start,
            self.pairs,
            self.build_margins(),
            density,
            strength,
        )
        likelihood = (
            RankedPairwise(*arguments, sites=self.site_codes, offset=self.rank_offset)
            if self.has_rank_margins
            else Pairwise(*arguments)
        )
        likelihood.set_fingerprint(self.observations.values)
        estimators = likelihood.get_variability_factories(
            lambda x, rng: self.build_margins(self.simulate(x, 1, rng)[0]), seed
        )
        if self.options["margins"] != "frechet":
            # Use the jackknife: the most extreme replicates dominate estimated margins.
            uncorrected_scores = partial(Pairwise.compute_scores, likelihood)
            jackknife = (
                likelihood.compute_scores,
                uncorrected_scores,
                likelihood.replicate_count,
                self.parameters.upper,
            )
            estimators["replicates"] = partial(make_jackknife_estimator, *jackknife)
        # Max-stable models are often misspecified, so prefer empirical to simulated J.
        estimators = rank_variability_methods(
            estimators, likelihood.replicate_count, self.parameters.size, enough=10
        )
        likelihood.select_variability(self.options["variability"], estimators)
        if likelihood.residual_df < likelihood.replicate_count:
            # J / H grows quickly with the range, so neither the null nor the estimate suits.
            likelihood.calibration_point = "midway"
        return likelihood

    @cached_property
    def _start(self) -> Array:
        """Marginal estimates under independence, and the candidate closest to the madogram."""
        marginal_start = np.zeros(self.margin_parameter_count)
        if self.gev_regression:
            independence = GevLikelihood(
                self.build_margins(), Parameters(self.gev_regression.blocks)
            )
            marginal_start = maximize(
                vectorize_objective(independence.evaluate),
                marginal_start[None],
                tolerance=0.1,
                max_step=1,
            ).x[0]
        empirical, process, stride = (
            self.madogram(marginal_start),
            self.process,
            len(self.lags.T) // 1000 + 1,
        )
        residuals = [
            process.compute_extremal_coefficient(
                process.compute_dependence(x, self.lags[:, ::stride])[0]
            )
            - empirical[::stride]
            for x in process.start_candidates
        ]
        return np.append(
            marginal_start, process.start_candidates[np.abs(residuals).sum(axis=1).argmin()]
        )

    def madogram(self, x: Array) -> Array:
        """Return each site pair's F-madogram extremal coefficient (Cooley et al. 2006)."""
        cdf, pairs = self.compute_cdf_bounds(x)[0], self.pairs
        differences = np.abs(np.subtract(*cdf[pairs.members]))
        mean = np.bincount(pairs.kinds, differences) / np.bincount(pairs.kinds)
        return (1 + mean) / np.maximum(1 - mean, 0.1)

    def extremal_coefficient(self, fit: Fit, lags: Any) -> Array:
        """Return the fitted extremal coefficient at `lags`.

        `lags` holds coordinate differences (n, dim), or distances (n,) along the first axis.
        """
        lags, dim = np.atleast_1d(np.asarray(lags, float)), self.points.shape[1]
        lags = np.outer(lags, np.eye(dim)[0]) if lags.ndim == 1 else lags
        if lags.shape[1:] != (dim,):
            raise DataError(f"lags must have shape (n,) or (n, {dim}), not {lags.shape}.")
        with np.errstate(all="ignore"):
            return self.process.compute_extremal_coefficient(
                self.process.compute_dependence(fit.x[self.margin_parameter_count :], lags.T)[0]
            )

    def draw_gumbel(self, x: Array, n: int, rng: np.random.Generator) -> Array:
        replicate_count, draws = self.replicate_codes.max() + 1, np.empty((n, self.nobs))
        for chunk in split_rows(n, max(1, 200_000 // self.nobs)):
            count = len(draws[chunk])
            fields = self.process.draw(
                x[self.margin_parameter_count :], self.points, count * replicate_count, rng
            )
            draws[chunk] = fields.reshape(count, replicate_count, -1)[
                :, self.replicate_codes, self.site_codes
            ]
        return np.log(draws)

    def simulate(self, x: Array, n: int, rng: np.random.Generator) -> Array:
        draws = super().simulate(x, n, rng)
        return (
            transform_ranks_to_frechet(draws.T, self.site_codes, self.rank_offset).T
            if self.has_rank_margins
            else draws
        )

    def get_plot_functions(self) -> Mapping[str, Callable[[Fit], Figure]]:
        return {"extremal coefficient": _plot_extremal_coefficients, **super().get_plot_functions()}


def _plot_extremal_coefficients(fit: Fit) -> Figure:
    from likewise.report.plots.dependence import plot_extremal_coefficients

    model = fit.model
    assert isinstance(model, MaxStable)
    distances = np.linalg.norm(model.lags, axis=0)
    is_spatial = model.options["kind"] != "logistic"
    fitted = model.extremal_coefficient(fit, model.lags.T)
    abscissae = distances if is_spatial else np.arange(len(distances))
    label = "Distance" if is_spatial else "Pair of sites"
    return plot_extremal_coefficients(
        abscissae, model.madogram(fit.x), fitted, label, model.description
    )
