"""The approximate posterior and its diagnostics."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from likewise.errors import NotApplicableError, check_choice
from likewise.inference.abc.adjustment import adjust_by_regression, is_observed_outlying
from likewise.inference.abc.metrics import RegressionMetric
from likewise.inference.abc.runner import Runner, Sampler, Stage, compute_bounding_box
from likewise.inference.abc.sampling import SamplingRun, parse_count
from likewise.inference.abc.sources import SimulationSource
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng
from likewise.numerics.reference_distributions import compute_critical_value
from likewise.report.summary import Reportable, Summary, format_value

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_COVERAGE_SIMULATIONS = 50_000
#: Diagnostics number their random streams from this index, beyond those of the run.
_FIRST_CHECK_STAGE = 10**6


class Posterior(Reportable):
    """Weighted draws of the parameters, given that the summaries are within `epsilon`.

    `likewise.abc` returns this for a single model.

    Attributes
    ----------
    draws : pandas.DataFrame
        One row per draw, nearest first, and one column per parameter.
    weights : numpy.ndarray
        The importance weights of `draws`, which sum to 1.
    unadjusted : pandas.DataFrame
        The draws before regression adjustment.
    adjusted : bool
        Whether regression adjustment is enabled. It is disabled if `status` is "misfit".
    distances : numpy.ndarray
        The distance of each draw's summaries from the observed ones, ascending.
    epsilon : float
        The requested tolerance, or otherwise the largest accepted distance.
    ess : float
        The effective sample size, `1 / sum(weights**2)`.
    acceptance : float
        The acceptance rate of the last generation. Under rejection sampling it estimates P(distance
        <= epsilon).
    method : {"smc", "rejection"}
        The sampler that was used.
    simulations : int
        The total number of simulations.
    failed : int
        The number of simulations that raised an exception or had non-finite summaries.
    status : {"ok", "misfit", "few-draws"}
        "misfit" if the observed summaries are an outlier among the accepted ones; otherwise
        "few-draws" if `ess` is below 100.
    notes : list of str
        Warnings and remarks on interpretation.
    """

    def __init__(self, run: SamplingRun) -> None:
        self._run, last, settings = run, run.stages[-1], run.settings
        self.method, self.distances = settings.method, last.distances
        self.epsilon = float(last.distances[-1] if settings.epsilon is None else settings.epsilon)
        self.weights = run.proposal.compute_weights(last.points)
        self.ess = float(1 / (self.weights @ self.weights))
        self.simulations = sum(stage.simulated for stage in run.stages)
        self.failed = sum(stage.failed for stage in run.stages)
        self.acceptance = len(last.points) / last.simulated
        self._offsets = run.metric.compute_summaries(
            last.statistics
        ) - run.metric.compute_summaries(run.target[None])
        misfit = is_observed_outlying(self._offsets, self.weights)
        # Away from the simulations, adjustment would extrapolate (Frazier et al. 2020).
        self.adjusted = bool(settings.adjust and not misfit)
        self.unadjusted = self._make_frame(last.points)
        self.draws = self._make_frame(self._select_nearest(len(last.points), self.adjusted)[0])
        self.status = "misfit" if misfit else "few-draws" if self.ess < 100 else "ok"
        self.notes = self._make_notes()

    @property
    def mean(self) -> pd.Series:
        """The posterior mean of each parameter."""
        return self.table()["mean"]

    @property
    def sd(self) -> pd.Series:
        """The posterior standard deviation of each parameter."""
        return self.table()["sd"]

    def quantile(self, q: Sequence[float] | float) -> pd.DataFrame | pd.Series:
        """Return weighted posterior quantiles.

        Parameters
        ----------
        q : float or sequence of float
            Probabilities between 0 and 1.

        Returns
        -------
        pandas.Series or pandas.DataFrame
            A value per parameter for a scalar `q`; otherwise one row per probability.
        """
        quantiles = _compute_weighted_quantiles(
            self.draws.to_numpy(float), self.weights, np.atleast_1d(q)
        )
        frame = pd.DataFrame(quantiles, np.atleast_1d(q), self.draws.columns)
        return frame if np.ndim(q) else frame.iloc[0]

    def table(self, level: float = 0.95) -> pd.DataFrame:
        """Return posterior moments and equal-tailed credible intervals.

        Parameters
        ----------
        level : float, default 0.95
            The probability of each interval.

        Returns
        -------
        pandas.DataFrame
            One row per parameter: `mean`, `sd`, `median`, `lower`, `upper`, and the
            `monte_carlo_se` of the mean.
        """
        compute_critical_value(level)
        values, weights = self.draws.to_numpy(float), self.weights
        mean = weights @ values
        median, lower, upper = _compute_weighted_quantiles(
            values, weights, (1 + np.array([0, -level, level])) / 2
        )
        squares = (values - mean) ** 2
        columns = {"mean": mean, "sd": np.sqrt(weights @ squares), "median": median}
        columns |= {"lower": lower, "upper": upper, "monte_carlo_se": np.sqrt(weights**2 @ squares)}
        return pd.DataFrame(columns, self.draws.columns)

    def summary(self) -> Summary:
        """Return the printable summary, with 95% credible intervals."""
        run = self._run
        generations = f", {len(run.stages)} generations" * (self.method == "smc")
        learnt = isinstance(run.metric, RegressionMetric)
        facts = {
            "Method": self.method + generations + ", regression-adjusted" * self.adjusted,
            "Summaries": f"{self._offsets.shape[1]}, {'learnt' if learnt else 'given'}",
            "Tolerance": format_value(self.epsilon, 3),
            "Simulations": f"{self.simulations:,}",
            "Draws": f"{len(self.draws):,}, worth {self.ess:,.0f} independent ones",
            "Status": self.status,
        }
        table = self.table().rename(columns={"monte_carlo_se": "MC error"})
        return Summary(
            "Approximate posterior", facts, {"95% credible intervals": table}, self.notes
        )

    def sample(self, n: int = 1000, seed: int | None = 0) -> pd.DataFrame:
        """Return equally weighted draws, by systematic resampling.

        Parameters
        ----------
        n : int, default 1000
            The number of draws.
        seed : int or None, default 0
            The random seed.

        Returns
        -------
        pandas.DataFrame
            `n` rows in random order, with the columns of `draws`.
        """
        return self.draws.iloc[self._resample_indices(n, make_rng(seed))].reset_index(drop=True)

    def to_arviz(self, seed: int | None = 0) -> Any:
        """Convert to ArviZ, as one chain of `round(ess)` equally weighted draws.

        Parameters
        ----------
        seed : int or None, default 0
            The random seed for resampling.

        Returns
        -------
        xarray.DataTree or arviz.InferenceData
            The installed ArviZ version's container, with a `plot_posterior` group.
        """
        import arviz

        draws = self.sample(max(2, round(self.ess)), seed)
        chain = {name: values.to_numpy()[None] for name, values in draws.items()}
        # ArviZ 1 takes the groups in one dict, and earlier versions one argument for each.
        return arviz.from_dict(chain if arviz.__version__ < "1" else {"posterior": chain})

    def sensitivity(self) -> pd.DataFrame:
        """Return the posterior moments at smaller tolerances, to check their convergence.

        Returns
        -------
        pandas.DataFrame
            `epsilon`, `mean`, `sd` and `monte_carlo_se`, indexed by parameter and by the number of
            nearest draws kept.
        """
        rows, total = {}, len(self.draws)
        for kept in sorted({max(total // 2**k, min(total, 50)) for k in range(5)}, reverse=True):
            points, weights = self._select_nearest(kept, self.adjusted)
            values = self._run.prior.values(points)
            mean = weights @ values
            sd = np.sqrt(weights @ (values - mean) ** 2)
            for name, *moments in zip(self.draws.columns, mean, sd, strict=True):
                rows[name, kept] = (
                    self.distances[kept - 1],
                    *moments,
                    moments[1] * np.linalg.norm(weights),
                )
        columns = ["epsilon", "mean", "sd", "monte_carlo_se"]
        index = pd.MultiIndex.from_tuples(rows, names=["parameter", "draws"])
        return pd.DataFrame(list(rows.values()), index, columns).loc[list(self.draws.columns)]

    def predictive(
        self,
        summaries: Callable[[Any], Any] | None = None,
        n: int = 1000,
        seed: int | None = 0,
        n_jobs: int = 1,
    ) -> pd.DataFrame:
        """Compare the observed summaries with their posterior predictive distribution.

        Parameters
        ----------
        summaries : callable, optional
            Maps a data set to its summaries. The default is the function used for fitting; without
            one, the mean, sd, minimum, median and maximum. Summaries that were not used for fitting
            give a stronger check.
        n : int, default 1000
            The number of simulated data sets, at least 20.
        seed : int or None, default 0
            The random seed.
        n_jobs : int, default 1
            The number of workers.

        Returns
        -------
        pandas.DataFrame
            One row per summary: `observed`, the predictive `median`, the `lower` and `upper` ends
            of a 95% interval, and a two-sided `pvalue`.

        Raises
        ------
        NotApplicableError
            If the posterior is from a precomputed table of simulations.
        """
        source, values = self._get_source(), self.draws.to_numpy(float)
        source = replace(
            source, summaries=summaries or source.summaries or _compute_default_summaries
        )

        def draw(size: int, rng: np.random.Generator) -> Array:
            return values[rng.choice(len(values), size, p=self.weights)]

        statistics = self._simulate_stage(
            source, draw, parse_count("n", n, 20), seed, n_jobs
        ).statistics
        tail_counts = np.minimum(
            (statistics <= source.target).sum(0), (statistics >= source.target).sum(0)
        )
        lower, median, upper = np.quantile(statistics, [0.025, 0.5, 0.975], axis=0)
        columns = {"observed": source.target, "median": median, "lower": lower, "upper": upper}
        pvalues = np.minimum(2 * (tail_counts + 1) / (len(statistics) + 1), 1)
        return pd.DataFrame({**columns, "pvalue": pvalues}, source.labels)

    def coverage(
        self, level: float = 0.95, replicates: int = 300, seed: int | None = 0, n_jobs: int = 1
    ) -> pd.DataFrame:
        """Estimate the coverage of credible intervals for data sets near the observed one.

        Each selected new simulation is treated as the data, with the others as its reference table
        (Prangle et al. 2014). The ranks of the true values are uniform if the tolerance is small
        enough.

        Parameters
        ----------
        level : float, default 0.95
            The probability of each interval.
        replicates : int, default 300
            The number of simulations treated as data, at least 20.
        seed : int or None, default 0
            The random seed.
        n_jobs : int, default 1
            The number of workers.

        Returns
        -------
        pandas.DataFrame
            One row per parameter: `coverage` at `level`, its `se`, `coverage_50` for 50% intervals,
            and the `mean_rank` of the true value.

        Raises
        ------
        NotApplicableError
            If the posterior is from a precomputed table of simulations.
        """
        compute_critical_value(level)
        run, size = self._run, min(self._run.stages[-1].simulated, _MAX_COVERAGE_SIMULATIONS)
        table = self._simulate_stage(self._get_source(), run.proposal.draw, size, seed, n_jobs)
        summaries, points = run.metric.compute_summaries(table.statistics), table.points
        weights = run.proposal.compute_weights(points)
        nearest = np.argsort(
            run.metric.compute_distances(
                summaries, run.metric.compute_summaries(run.target[None])[0]
            )
        )
        chosen = nearest[
            : max(parse_count("replicates", replicates, 20), int(self.acceptance * size))
        ]
        chosen = make_rng(seed, _FIRST_CHECK_STAGE).permutation(chosen)[:replicates]
        ranks = np.empty((len(chosen), points.shape[1]))
        for rank, index in zip(ranks, chosen, strict=True):
            distances = run.metric.compute_distances(summaries, summaries[index])
            distances[index] = np.inf
            accepted = np.flatnonzero(
                distances <= max(self.epsilon, np.partition(distances, 10)[10])
            )
            draws, normalised_weights = (
                points[accepted],
                weights[accepted] / weights[accepted].sum(),
            )
            if self.adjusted:
                draws = adjust_by_regression(
                    run.prior,
                    draws,
                    summaries[accepted] - summaries[index],
                    distances[accepted],
                    normalised_weights,
                )
            rank[:] = normalised_weights @ (draws < points[index])
        normalised_weights = weights[chosen] / weights[chosen].sum()
        covered = normalised_weights @ (np.abs(ranks - 0.5) <= level / 2)
        se = np.sqrt(level * (1 - level) * (normalised_weights @ normalised_weights))
        covered_50 = normalised_weights @ (np.abs(ranks - 0.5) <= 0.25)
        columns = {
            "coverage": covered,
            "se": se,
            "coverage_50": covered_50,
            "mean_rank": normalised_weights @ ranks,
        }
        return pd.DataFrame(columns, self.draws.columns)

    def plot(self, kind: str = "posterior") -> Figure:
        """Plot the posterior.

        Parameters
        ----------
        kind : {"posterior", "sensitivity"}, default "posterior"
            The marginal and pairwise posteriors, or their sensitivity to the tolerance.

        Returns
        -------
        matplotlib.figure.Figure
            The new figure.
        """
        from likewise.report.plots import abc_plots

        check_choice("plot", kind, ["posterior", "sensitivity"])
        if kind == "sensitivity":
            return abc_plots.plot_tolerance_sensitivity(self.sensitivity())
        return abc_plots.plot_posterior(self.draws, self.weights, self.sample(1000))

    def _select_nearest(self, kept: int, adjust: bool) -> tuple[Array, Array]:
        points, weights = self._run.stages[-1].points[:kept], self.weights[:kept]
        weights = weights / weights.sum()
        if adjust:
            points = adjust_by_regression(
                self._run.prior, points, self._offsets[:kept], self.distances[:kept], weights
            )
        return points, weights

    def _make_frame(self, points: Array) -> pd.DataFrame:
        return pd.DataFrame(self._run.prior.to_named_columns(points))

    def _resample_indices(self, n: int, rng: np.random.Generator) -> Array:
        """Return `n` indices by systematic resampling, in random order."""
        positions = (rng.random() + np.arange(parse_count("n", n, 1))) / n
        return rng.permutation(np.searchsorted(np.cumsum(self.weights)[:-1], positions))

    def _get_source(self) -> SimulationSource:
        if self._run.source is None:
            raise NotApplicableError(
                "predictive() and coverage() require new simulations, which a posterior from a "
                "precomputed table cannot run."
            )
        return self._run.source

    def _simulate_stage(
        self, source: SimulationSource, draw: Sampler, size: int, seed: int | None, n_jobs: int
    ) -> Stage:
        runner = Runner(seed, n_jobs)
        runner.stage_count = _FIRST_CHECK_STAGE
        return runner.run_stage(source, draw, size)

    def _make_notes(self) -> list[str]:
        run, notes = self._run, []
        if self.status == "misfit":
            notes.append(
                "The observed summaries lie outside the nearest simulations: this model and prior "
                "may be unable to produce such data. Do not rely on these draws; see predictive()."
            )
        if self.ess < 100 or len(self.draws) < run.settings.draws:
            notes.append(
                f"The budget ended with {len(self.draws):,} draws, worth {self.ess:,.0f} "
                "independent ones. Raise budget= for more."
            )
        notes += describe_failed_simulations(run.stages, run.prior.names)
        if (
            run.constant is not None
            and run.constant.any()
            and not isinstance(run.metric, RegressionMetric)
        ):
            listed = ", ".join(np.array(run.labels)[run.constant])
            notes.append(f"Constant over the simulations, and so of no use: {listed}.")
        notes.append(
            "This is the posterior given the summaries. It is the posterior given the data only "
            "if they are sufficient."
        )
        return notes


def describe_failed_simulations(stages: Sequence[Stage], names: Sequence[str]) -> list[str]:
    """Return a note on the number of failed simulations and their parameter ranges, if any."""
    failed, total = sum(s.failed for s in stages), sum(s.simulated for s in stages)
    if not failed:
        return []
    limits = zip(names, compute_bounding_box([stage.failures for stage in stages]).T, strict=False)
    region = ", ".join(f"{name} from {low:.3g} to {high:.3g}" for name, (low, high) in limits)
    cause = next((f" The first error was {s.cause}." for s in stages if s.cause), "")
    return [
        f"{failed:,} of {total:,} simulations failed{region and ', with '}{region}. They count as "
        f"unlike the data, so parameters at which they fail lose weight.{cause}"
    ]


def _compute_weighted_quantiles(values: Array, weights: Array, levels: Array) -> Array:
    broadcast_weights = np.broadcast_to(weights[:, None], values.shape)
    return np.quantile(values, levels, axis=0, weights=broadcast_weights, method="inverted_cdf")


def _compute_default_summaries(data: Any) -> dict[str, float]:
    values = (
        np.hstack([np.ravel(v) for v in data.values()])
        if isinstance(data, dict)
        else np.ravel(data)
    )
    values = values.astype(float)
    lower, median, upper = np.quantile(values, [0, 0.5, 1])
    return {"mean": values.mean(), "sd": values.std(), "min": lower, "median": median, "max": upper}
