"""The parametric bootstrap: simulation from a fit, and batched refitting."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from likewise.errors import NotApplicableError, check_integer
from likewise.inference.description import ModelDescription
from likewise.inference.estimation.maximum import get_optimizer_options, maximize_from_starts
from likewise.inference.fitted import FitState
from likewise.inference.hypotheses.intervals import (
    FAILED_INTERVAL,
    Interval,
    compute_profile_intervals,
    invert_test,
)
from likewise.inference.hypotheses.profile_path import ProfilePath
from likewise.inference.hypotheses.regularity import assess_regularity
from likewise.inference.hypotheses.statistics import HypothesisStatistics
from likewise.inference.quantities import Constraints, Quantity
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Objective, Optimum
from likewise.numerics.parallel import make_rng, parallel_map
from likewise.numerics.reference_distributions import compute_critical_value
from likewise.report.progress import iterate_with_progress
from likewise.report.summary import Reportable, Summary

_ROWS_PER_BATCH = 50_000
_MAX_FAILURE_RATE = 0.1
#: In standard errors, the accuracy of a maximum that only a likelihood ratio is taken from.
_RATIO_TOLERANCE = 0.02

#: Maps responses (n, rows) to their likelihood ratio statistics (n,).
type GridStatistic = Callable[[Array], Array]


@runtime_checkable
class SupportsGridStatistic(Protocol):
    """A model that can maximise a likelihood ratio over a grid for many responses at once."""

    def make_grid_statistic(self, constraints: Constraints, /) -> GridStatistic | None:
        """Return the statistic for the null `constraints`, or None if it is unsupported."""


@dataclass
class ReplicateBatch:
    """Responses simulated at the working point `x`, with their log-likelihoods."""

    fit: FitState
    x: Array
    responses: Array

    @cached_property
    def objective(self) -> Objective:
        return self.fit.model.make_replicate_objective(
            self.responses, self.fit.method, self.fit.seed
        )

    def refit(self, constraints: Constraints | None = None) -> Optimum:
        """Maximise every replicate under the fit's restriction and any `constraints`."""
        maximum = self.fit.maximum
        restriction = maximum.restriction.with_constraints(constraints or [])
        options = {
            "guess": maximum.spectrum.regularized_information,
            **get_optimizer_options(maximum.likelihood),
        }
        # A standard deviation of 0 is a saddle point, which the optimiser would never leave.
        starts = np.tile(
            self.x + (0 if constraints else 0.1) * (self.x == 0), (len(self.responses), 1)
        )
        best = restriction.maximize(self.objective, starts, **options)
        default_starts = maximum.likelihood.get_starts()
        # A null that leaves a parameter unidentified is a saddle point too.
        is_away_from_estimate = not constraints and not np.allclose(self.x, maximum.point.x)
        fallback_starts = (
            [maximum.point.x]
            if is_away_from_estimate and maximum.likelihood.is_user_defined
            else []
        )
        for start in (
            [maximum.point.x, *default_starts] if len(default_starts) > 1 else fallback_starts
        ):
            other = restriction.maximize(self.objective, 0 * starts + start, **options)
            best.overwrite(other, other.converged & ((other.value > best.value) | ~best.converged))
        return best

    def compute_ratio_statistics(self, constraints: Constraints, full: Optimum) -> Array:
        """Return the signed root for one constraint, or else the ratio; NaN where a fit failed."""
        null = self.refit(constraints)
        ratio = np.where(full.converged & null.converged, 2 * (full.value - null.value), np.nan)
        ratio = np.where(ratio < 1e-8, 0.0, ratio)
        if len(constraints) > 1:
            return ratio
        ((target, value),) = constraints
        return np.where([target.value(x) > value for x in full.x], 1, -1) * np.sqrt(ratio)


def map_simulated_batches[Result](
    process_batch: Callable[[ReplicateBatch], Result],
    fit: FitState,
    x: Array,
    replicates: int,
    seed: int | None,
    n_jobs: int,
    max_batch_size: int = 125,
    start: int = 0,
) -> Iterator[Result]:
    """Apply `process_batch` to batches of the replicates from `start` up to `replicates`.

    Each batch has its own random stream, so the results do not depend on `n_jobs`.
    """
    check_integer("replicates", replicates, 2)
    if fit.clusters is not False:
        raise NotApplicableError(
            "Data simulated from the model would lack the misfit that sandwich errors allow for. "
            "Use the default method, or simulate from the fit before robust()."
        )
    model = fit.model
    size = int(np.clip(_ROWS_PER_BATCH // max(len(model.observations.rows), 1), 1, max_batch_size))

    def run_batch(start_index: int) -> Result:
        responses = model.simulate(
            x, min(size, replicates - start_index), make_rng(seed, start_index)
        )
        return process_batch(ReplicateBatch(fit, x, responses))

    start_indices = range(start, replicates, size)
    return iterate_with_progress(
        parallel_map(run_batch, start_indices, n_jobs), "Simulating", len(start_indices)
    )


def select_grid_statistic(fit: FitState, constraints: Constraints) -> GridStatistic | None:
    """Return the model's vectorised statistic, if it has one and `fit` fixes nothing."""
    if fit.fixed or not isinstance(fit.model, SupportsGridStatistic):
        return None
    return fit.model.make_grid_statistic(constraints)


def make_ratio_simulator(
    fit: FitState, statistics: HypothesisStatistics, alternative: str, seed: int | None, n_jobs: int
) -> Callable[[range], Array]:
    """Return a function that simulates the replicates with the given indices under the null.

    For each it gives 1 if the statistic is at least as extreme as the observed one, 0 if not,
    and NaN if a fit failed.
    """
    if not statistics.null.point.converged:
        raise NotApplicableError("No maximum was found under the null, so it cannot be simulated.")
    constraints, x = statistics.constraints, statistics.null.point.x
    is_singular = assess_regularity(fit, statistics).is_singular
    grid = select_grid_statistic(fit, constraints) if is_singular else None
    # A singular null has many local maxima. Unless the data and each replicate get the same
    # search, the data's ratio tends to be the larger, and the test rejects too often.
    needs_multistart = is_singular and not fit.likelihood.is_user_defined
    sign = float(np.sign(statistics.constraint_residuals[0]))

    def compute_statistics(batch: ReplicateBatch) -> Array:
        if grid:
            return sign * np.sqrt(grid(batch.responses))
        if needs_multistart:
            models = map(fit.model.with_response, batch.responses)
            return np.array(
                [_compute_multistart_statistic(fit, model, constraints, x) for model in models]
            )
        return batch.compute_ratio_statistics(constraints, batch.refit())

    if grid:
        observed = sign * np.sqrt(grid(fit.model.observations.values[None])[0])
    elif needs_multistart:
        observed = _compute_multistart_statistic(fit, fit.model, constraints, x)
    else:
        observed = statistics.root if len(constraints) == 1 else max(statistics.ratio, 0.0)
    if np.isnan(observed):
        raise NotApplicableError("The likelihood is not finite at the default starting values.")

    def simulate(indices: range) -> Array:
        if grid:
            batches = map_simulated_batches(_get_responses, fit, x, indices.stop, seed, 1, 1000)
            values = compute_statistics(ReplicateBatch(fit, x, np.concatenate(list(batches))))
        else:
            size = 5 if needs_multistart else 125
            arguments = indices.stop, seed, n_jobs, size, indices.start
            values = np.hstack(list(map_simulated_batches(compute_statistics, fit, x, *arguments)))
        if len(constraints) > 1:
            excess = np.abs(values) - abs(observed)
        elif alternative == "two-sided":
            excess = values**2 - observed**2
        else:
            excess = (values - observed) * (1 if alternative == "greater" else -1)
        return np.where(np.isnan(values), np.nan, excess >= -1e-7)

    return simulate


def _get_responses(batch: ReplicateBatch) -> Array:
    return batch.responses


def _compute_multistart_statistic(
    fit: FitState, model: ModelDescription, constraints: Constraints, null_start: Array
) -> float:
    """As `compute_ratio_statistics`, for `model` from its default starting values."""
    likelihood = model.likelihood(fit.requested_method, fit.seed)
    likelihood.tolerance = max(likelihood.tolerance, _RATIO_TOLERANCE)
    restriction = fit.maximum.restriction
    full = maximize_from_starts(likelihood, restriction, likelihood.get_starts())
    null = maximize_from_starts(
        likelihood, restriction.with_constraints(constraints), null_start[None]
    )
    # An optimiser that stalls on a flat ridge has reached the maximum value, so it is kept.
    ratio = 2 * (full.value - null.value)
    if not np.isfinite(ratio):
        return np.nan
    if len(constraints) > 1:
        return max(ratio, 0.0)
    ((target, value),) = constraints
    return float(np.sqrt(max(ratio, 0.0))) * (1 if target.value(full.x) > value else -1)


def compute_bootstrap_intervals(
    fit: FitState,
    targets: list[Quantity],
    level: float,
    *,
    replicates: int = 999,
    seed: int | None = 0,
    n_jobs: int = 1,
) -> list[Interval]:
    """Return profile intervals whose cut-offs are simulated quantiles of the signed root.

    A quantity that has a limit, or no finite estimate, is simulated at each end of its profile
    interval, since the distribution of its root depends on the true value.
    """
    normal_cutoff, probabilities = compute_critical_value(level), [(1 + level) / 2, (1 - level) / 2]
    fit = fit.refit_by_ml_if_needed(targets)
    x = fit.maximum.point.x
    unbounded_targets = [
        t
        for t in targets
        if np.isinf(t.limits).all() and np.isfinite(fit.compute_standard_error(t))
    ]
    nulls = [[(target, target.value(x))] for target in unbounded_targets]
    roots = (
        simulate_ratio_statistics(fit, x, nulls, replicates, seed, n_jobs)
        if unbounded_targets
        else np.empty(0)
    )
    intervals = []
    for target in targets:
        path = ProfilePath(fit, target)
        if target in unbounded_targets:
            cutoffs = np.nanquantile(roots[unbounded_targets.index(target)], probabilities)
        else:
            profile_interval = compute_profile_intervals(fit, [target], level)[0]
            cutoffs = np.array([normal_cutoff, -normal_cutoff])
            for side in (0, 1):
                if profile_interval[2 + side] == "found":
                    statistics = path.evaluate(float(profile_interval[side]))
                    simulated = simulate_ratio_statistics(
                        fit,
                        statistics.null.point.x,
                        [statistics.constraints],
                        replicates,
                        seed,
                        n_jobs,
                    )
                    cutoffs[side] = np.nanquantile(simulated, probabilities[side])
        is_finite = np.isfinite(cutoffs).all()
        intervals.append(
            invert_test(path, lambda s: s.root, (cutoffs[0], -cutoffs[1]))
            if is_finite
            else FAILED_INTERVAL
        )
    return intervals


@dataclass(frozen=True, repr=False)
class Bootstrap(Reportable):
    """Estimates from data simulated at a fit: one row of `draws` for each that converged."""

    draws: pd.DataFrame
    estimate: pd.Series
    failures: int
    status: str
    notes: list[str]

    @property
    def se(self) -> pd.Series:
        with np.errstate(invalid="ignore"):
            return self.draws.std().mask(np.isinf(self.draws).any(), np.inf)

    @property
    def bias(self) -> pd.Series:
        return self.draws.mean() - self.estimate

    def summary(self) -> Summary:
        table = pd.DataFrame({"estimate": self.estimate, "bias": self.bias, "se": self.se})
        facts = {"Replicates": len(self.draws), "Status": self.status}
        return Summary("Bootstrap", facts, {"": table}, self.notes)


def run_bootstrap(
    fit: FitState, targets: list[Quantity], replicates: int, **simulation_options: Any
) -> Bootstrap:
    """Return the estimates of `targets` in data sets simulated from `fit`."""

    def process_batch(batch: ReplicateBatch) -> Array:
        optimum = batch.refit()
        values = [[t.value(x) for t in targets] for x in optimum.x[optimum.converged]]
        return np.reshape(values, (-1, len(targets)))

    if not targets:
        raise NotApplicableError("This fit estimates nothing, so there is nothing to bootstrap.")
    names = [target.name for target in targets]
    draws = np.concatenate(
        list(map_simulated_batches(process_batch, fit, fit.x, replicates, **simulation_options))
    )
    failures = replicates - len(draws)
    notes = [*fit.status_messages, *describe_failures(failures, replicates)]
    estimate = pd.Series([fit.get_estimate(target) for target in targets], names)
    return Bootstrap(pd.DataFrame(draws, columns=names), estimate, failures, fit.status, notes)


def simulate_ratio_statistics(
    fit: FitState,
    x: Array,
    nulls: list[Constraints],
    replicates: int,
    seed: int | None,
    n_jobs: int,
) -> Array:
    """Return the ratio statistics, shape (nulls, replicates), of data simulated at `x`."""

    def process_batch(batch: ReplicateBatch) -> Array:
        full = batch.refit()
        return np.array(
            [batch.compute_ratio_statistics(constraints, full) for constraints in nulls]
        )

    ratios = np.hstack(list(map_simulated_batches(process_batch, fit, x, replicates, seed, n_jobs)))
    describe_failures(int(np.isnan(ratios).sum(axis=1).max()), replicates)
    return ratios


def describe_failures(count: int, replicates: int) -> list[str]:
    """Return a note on `count` failed replicates, or raise NotApplicableError above 10%."""
    note = f"{count} of {replicates} simulated data sets could not be fitted"
    if count > _MAX_FAILURE_RATE * replicates:
        raise NotApplicableError(f"{note}, which is too many for the bootstrap to be trusted.")
    return [f"{note}, and were left out."] if count else []
