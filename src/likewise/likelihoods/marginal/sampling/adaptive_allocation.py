"""Allocation of draws to the candidates whose ranking they can change."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from likewise.likelihoods.marginal.integrands import IntegrandBatch
from likewise.likelihoods.marginal.sampling.integrator import Integrator, SampledIntegrals
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng, parallel_map
from likewise.report.progress import track_progress

#: A difference of this many standard errors is decisive, even under repeated testing.
DECISIVE_Z_SCORE = 4.0
#: A candidate with a larger log margin has negligible probability.
_NEGLIGIBLE_MARGIN = 4.0
#: The fraction of the budget for a candidate whose rank is already decided.
_DECIDED_BUDGET_FRACTION = 0.25


class IncrementalIntegrator(Protocol):
    """Integrals that become more precise when they are advanced."""

    integrals: SampledIntegrals
    budget: float

    def advance(self, growth: Array) -> None: ...


class AllocationEntry(NamedTuple):
    """An integrator, and the candidate to which each of its blocks belongs."""

    source: IncrementalIntegrator
    #: The candidate that each block belongs to.
    candidate_indices: Array


def integrate_candidates(
    blocks: IntegrandBatch,
    groups: Array,
    offsets: Array | float = 0.0,
    *,
    tol: float = 0.1,
    budget: float = 2000,
    starts: int | None = None,
    seed: int | None = 0,
) -> SampledIntegrals:
    """Return the log integral of each block. Blocks with the same label in `groups` compete.

    Candidates are ranked by their log integral plus their offset. Those with negligible
    probability, and decisive winners, keep a rough estimate.
    """
    with np.errstate(all="ignore"):
        integrator = Integrator(blocks, budget, make_rng(seed), starts)
    exact_terms = np.zeros(blocks.count) + offsets, np.zeros(blocks.count)
    allocate_draws(
        [AllocationEntry(integrator, np.arange(blocks.count))],
        *exact_terms,
        groups,
        tol,
        measure_all=False,
    )
    return integrator.integrals


def allocate_draws(
    entries: Sequence[AllocationEntry],
    offsets: Array,
    offset_errors: Array,
    groups: Array,
    tol: float,
    measure_all: bool = True,
    n_jobs: int = 1,
) -> None:
    """Sample until ratios have errors of `tol`, the winners are decided, or the budget ends.

    A candidate's log score is its offset plus the log integrals of its blocks.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    is_singleton = np.bincount(groups)[groups] == 1
    target_se = np.where(is_singleton, tol, tol / np.sqrt(2))
    with track_progress("Sampling", 1.0) as report_progress, np.errstate(all="ignore"):
        while True:
            value, se, is_unreliable = (
                offsets.copy(),
                np.zeros(len(groups)),
                np.zeros(len(groups), bool),
            )
            for source, candidate_indices in entries:
                np.add.at(value, candidate_indices, source.integrals.value)
                np.hypot.at(se, candidate_indices, source.integrals.se)
                np.logical_or.at(is_unreliable, candidate_indices, ~source.integrals.reliable)
            margin = compute_margins(value, np.hypot(se, offset_errors), groups)
            decided_fraction = np.where(
                measure_all | (margin < _NEGLIGIBLE_MARGIN), _DECIDED_BUDGET_FRACTION, 0
            )
            budget_fraction = np.where(
                (margin < 0) | is_singleton | (is_unreliable & measure_all), 1, decided_fraction
            )
            growth = np.where(se > target_se, np.clip(1.15 * (se / target_se) ** 2, 1.3, 4), 1)
            report_progress(
                float(np.where(budget_fraction > 0, np.minimum(target_se / se, 1) ** 2, 1).mean())
            )
            if not _advance_sources(entries, growth, budget_fraction, n_jobs):
                return


def compute_margins(value: Array, se: Array, groups: Array) -> Array:
    """Return each candidate's deficit to the best in its group, less 4 standard errors.

    The best candidate gets the smallest margin of the others. A negative margin is undecided.
    """
    order = np.lexsort((-value, groups))
    leaders = order[np.searchsorted(groups[order], np.arange(groups.max() + 1))]
    leader = leaders[groups]
    with np.errstate(invalid="ignore"):
        margin = value[leader] - value - DECISIVE_Z_SCORE * np.hypot(se, se[leader])
    margin[leaders] = np.inf
    np.minimum.at(margin, leader, np.nan_to_num(margin, nan=0, posinf=np.inf, neginf=-np.inf))
    return margin


def _advance_sources(
    entries: Sequence[AllocationEntry], growth: Array, budget_fraction: Array, n_jobs: int
) -> bool:
    """Advance the sources that need draws and have budget. Return whether any work was done."""
    tasks, previous_counts = [], []
    for source, candidate_indices in entries:
        integrals = source.integrals
        block_growth = np.where(
            integrals.reliable, growth[candidate_indices], np.maximum(growth[candidate_indices], 2)
        )
        block_growth[
            integrals.evaluations >= budget_fraction[candidate_indices] * source.budget
        ] = 1
        if (block_growth > 1).any():
            tasks.append((source, block_growth))
            previous_counts.append(integrals.evaluations.sum())
    for (source, _), advanced in zip(
        tasks, parallel_map(_advance_source, tasks, n_jobs), strict=True
    ):
        vars(source).update(vars(advanced))  # A worker has advanced a copy.
    return previous_counts != [source.integrals.evaluations.sum() for source, _ in tasks]


@np.errstate(all="ignore")
def _advance_source(task: tuple[Any, Array]) -> Any:
    source, block_growth = task
    source.advance(block_growth)
    return source
