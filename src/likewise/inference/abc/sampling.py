"""Rejection and sequential Monte Carlo.

Short generations move the proposal toward the posterior and adapt the distance. The last generation
uses the remaining budget, and its nearest simulations form the weighted sample.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from likewise.errors import DataError, ModelError, check_choice, check_integer
from likewise.inference.abc.base_prior import Prior
from likewise.inference.abc.metrics import (
    Metric,
    RegressionMetric,
    ScaledMetric,
    compute_robust_scales,
)
from likewise.inference.abc.proposals import KernelProposal, Proposal
from likewise.inference.abc.runner import Runner, Stage
from likewise.inference.abc.sources import SimulationSource
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng

MIN_BUDGET = 100
#: Sampling stops if `epsilon` has accepted none of this many simulations.
_MAX_SIMULATIONS_WITHOUT_ACCEPTANCE = 200_000
_MAX_SHRINKAGE_RATIO = 0.85


@dataclass(frozen=True)
class Settings:
    """The options of a run, checked and with their defaults filled in."""

    method: str
    budget: int
    draws: int
    epsilon: float | None
    adjust: bool

    @classmethod
    def from_options(
        cls,
        method: str,
        budget: int | None,
        draws: int | None,
        epsilon: float | None,
        adjust: bool | None,
    ) -> Settings:
        check_choice("method", method, ["smc", "rejection"])
        if epsilon is not None and not (
            isinstance(epsilon, int | float | np.number) and epsilon >= 0
        ):
            raise ModelError(f"epsilon must be a number, 0 or more, not {epsilon!r}.")
        if budget is None:
            budget = max(
                100_000 if epsilon is None else 3_000_000, 20 * parse_count("draws", draws or 1, 1)
            )
        budget = parse_count("budget", budget, MIN_BUDGET)
        draws = parse_count(
            "draws", int(np.clip(budget // 25, 20, 2000)) if draws is None else draws, 2
        )
        if 2 * draws > budget:
            raise ModelError(
                f"A budget of {budget:,} simulations is too small for {draws:,} draws."
            )
        return cls(method, budget, draws, epsilon, epsilon is None if adjust is None else adjust)

    def uses_raw_summaries(self, distance: Callable[..., float] | None) -> bool:
        """Return whether `epsilon` or `distance` rules out scaling or learning the summaries."""
        return self.epsilon is not None or distance is not None


def parse_count(name: str, value: float, minimum: int) -> int:
    """Return `value` as an integer of at least `minimum`. A float such as 1e6 is accepted."""
    is_integral = isinstance(value, float | np.floating) and value.is_integer()
    check_integer(name, int(value) if is_integral else value, minimum)
    return int(value)


@dataclass
class SamplingRun:
    """The output of a sampler, from which a posterior is built."""

    settings: Settings
    prior: Prior
    target: Array
    labels: list[str]
    proposal: Proposal
    metric: Metric
    #: Each generation. The last holds the accepted simulations, nearest first.
    stages: list[Stage]
    #: None for precomputed simulations.
    source: SimulationSource | None = None
    constant: Array | None = None


def run_sampler(
    source: SimulationSource,
    settings: Settings,
    distance: Callable[..., float] | None,
    runner: Runner,
) -> SamplingRun:
    """Simulate from one model until the tolerance is met or the budget is spent."""
    prior, epsilon = source.prior, settings.epsilon
    if not prior.names:
        raise ModelError("There is no parameter with a prior.")
    if settings.method == "smc" and not _has_density(prior):
        settings = replace(settings, method="rejection")
    runner.set_signature([source], settings)
    uses_raw_summaries = settings.uses_raw_summaries(distance)
    if uses_raw_summaries and source.summaries is None:
        source = replace(source, summaries=_identity)
    run = SamplingRun(
        settings, prior, source.target, source.labels, Proposal(prior), Metric(distance), [], source
    )
    generation_size = int(
        np.clip(
            settings.budget // 20, 30, 500 * (2 + len(prior.names)) if uses_raw_summaries else 5000
        )
    )
    while (
        settings.method == "smc" or not (uses_raw_summaries or run.stages)
    ) and runner.simulation_count + generation_size <= settings.budget / 2:
        if not _adapt_to_generation(
            run, runner.run_stage(source, run.proposal.draw, generation_size), uses_raw_summaries
        ):
            break

    def should_stop(stage: Stage) -> bool:
        if epsilon is None:
            return len(stage.distances) == settings.draws and not stage.distances[-1]
        return stage.within >= settings.draws or (
            not stage.within and stage.simulated >= _MAX_SIMULATIONS_WITHOUT_ACCEPTANCE
        )

    # With a tolerance, all that it accepts are kept: the nearest of them would meet a smaller one.
    max_kept, max_distance = (settings.draws, np.inf) if epsilon is None else (np.inf, epsilon)
    compute_distances = partial(compute_target_distances, run.metric, run.target)
    remaining_budget = settings.budget - runner.simulation_count
    run.stages.append(
        runner.run_stage(
            source,
            run.proposal.draw,
            remaining_budget,
            compute_distances,
            max_kept,
            max_distance,
            should_stop,
        )
    )
    return finalize_run(run)


def run_table_rejection(
    prior: Prior,
    points: Array,
    statistics: Array,
    target: Array,
    labels: list[str],
    settings: Settings,
    distance: Callable[..., float] | None,
) -> SamplingRun:
    """Run rejection sampling on precomputed simulations."""
    is_valid, epsilon = np.isfinite(statistics).all(axis=1), settings.epsilon
    if not is_valid.any():
        raise DataError("Every row of the table of simulations lacks a summary.")
    uses_raw_summaries = settings.uses_raw_summaries(distance)
    metric = (
        Metric(distance)
        if uses_raw_summaries
        else ScaledMetric(None, compute_robust_scales(statistics[is_valid]))
    )
    distances = compute_target_distances(metric, target, statistics)
    rows = np.argsort(distances)[: is_valid.sum()]
    # Ties are all kept, since the table may be in an order that favours some.
    cutoff = distances[rows[: settings.draws][-1]] if epsilon is None else epsilon
    rows = rows[distances[rows] <= cutoff]
    stage = Stage(points, statistics, distances, len(points), len(rows), distances.min())
    stage.failed = int((~is_valid).sum())
    stage.select(rows)
    run = SamplingRun(settings, prior, target, labels, Proposal(prior), metric, [stage])
    run.constant = _find_constant_summaries(statistics[is_valid])
    return finalize_run(run)


def compute_target_distances(metric: Metric, target: Array, statistics: Array) -> Array:
    """Return the distance of each row of `statistics` from the observed statistics `target`."""
    return metric.compute_distances(
        metric.compute_summaries(statistics), metric.compute_summaries(target[None])[0]
    )


def finalize_run(run: SamplingRun) -> SamplingRun:
    """Sort the accepted draws by distance. Raise `ModelError` if there are fewer than 2."""
    last = run.stages[-1]
    if len(last.points) < 2:
        detail = f"the nearest was at {last.nearest:.3g}" if last.nearest < np.inf else last.cause
        raise ModelError(
            f"The tolerance accepted {len(last.points)} of {last.simulated:,} simulations: "
            f"{detail}. Raise epsilon, or leave it out to have it chosen."
        )
    last.select(np.argsort(last.distances, kind="stable"))
    return run


def _adapt_to_generation(run: SamplingRun, stage: Stage, uses_raw_summaries: bool) -> bool:
    """Adapt the metric and proposal to `stage`. Return whether to run another generation."""
    prior, previous = run.prior, run.stages[-1] if run.stages else None
    run.stages.append(stage)
    if len(stage.points) < 10:
        return True
    if run.constant is None:
        run.constant = _find_constant_summaries(stage.statistics)
    if not uses_raw_summaries and run.source and run.source.summaries:
        run.metric = ScaledMetric(None, compute_robust_scales(stage.statistics))
    elif not uses_raw_summaries:
        run.metric = RegressionMetric(stage.statistics, prior.unconstrain(stage.points)[0])
    stage.distances = compute_target_distances(run.metric, run.target, stage.statistics)
    min_kept = max(stage.simulated // 8, 10, 3 * len(prior.names))
    cutoff = max(np.sort(stage.distances)[:min_kept][-1], run.settings.epsilon or 0)
    stage.select(np.flatnonzero(stage.distances <= cutoff)[: 4 * min_kept])
    if run.settings.method != "smc":
        return False
    run.proposal = KernelProposal(prior, stage.points, run.proposal.compute_weights(stage.points))
    if cutoff <= (run.settings.epsilon or 0):
        return False
    if previous is None or len(previous.points) < 10:
        return True
    distance_ratio = np.median(stage.distances) / np.median(
        compute_target_distances(run.metric, run.target, previous.statistics) + 1e-300
    )
    sd_ratio = np.min(
        np.std(prior.unconstrain(stage.points)[0], 0)
        / np.std(prior.unconstrain(previous.points)[0], 0)
    )
    return bool(min(distance_ratio, sd_ratio) < _MAX_SHRINKAGE_RATIO)


def _find_constant_summaries(statistics: Array) -> Array:
    """Return a mask of the constant summaries. Raise `DataError` if all are constant."""
    constant = np.ptp(statistics, axis=0) <= 1e-12 * np.abs(statistics).max(axis=0)
    if constant.all():
        raise DataError(
            "Every summary is constant over the simulations, so none says anything about the "
            "parameters. Check the simulator and the summaries."
        )
    return constant


def _has_density(prior: Prior) -> bool:
    """Return whether `prior` has a full-dimensional density, which perturbation requires."""
    points = prior.draw(50 + 5 * len(prior.names), make_rng(0))
    scaled = (points - points.mean(axis=0)) / (points.std(axis=0) + 1e-300)
    is_full_rank = np.linalg.matrix_rank(scaled, tol=1e-5) == len(prior.names)
    return bool(is_full_rank and not np.isnan(prior.log_density(points)).all())


def _identity(data: object) -> object:
    return data
