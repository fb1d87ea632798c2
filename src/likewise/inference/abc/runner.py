"""Batches of simulations: their random streams, workers, budget and checkpoints."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np

from likewise.data.archive import read_archive, translate_corruption_errors, write_archive
from likewise.errors import DataError, ModelError
from likewise.inference.abc.sources import SimulationSource
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng, parallel_map

Sampler = Callable[[int, np.random.Generator], Array]
#: Distances from the observed data, of rows of statistics.
DistanceFunction = Callable[[Array], Array]

_ARCHIVE_KIND = "abc-checkpoint"


@dataclass
class Stage:
    """The accepted simulations from one proposal, sorted by distance if their number is capped."""

    points: Array
    statistics: Array
    distances: Array
    simulated: int = 0
    #: The number within the tolerance, and the minimum distance.
    within: int = 0
    nearest: float = np.inf
    failed: int = 0
    #: The bounding box of the parameters at which simulations failed, and the first error.
    failures: Array = field(default_factory=lambda: np.empty((0, 0)))
    cause: str = ""
    #: The number discarded whose distance equals that of the last one kept.
    ties: int = 0

    def add(self, other: Stage, keep: float) -> None:
        previous_cutoff = self.distances[-1:]
        for name in ("points", "statistics", "distances"):
            setattr(self, name, np.concatenate([getattr(self, name), getattr(other, name)]))
        self.simulated += other.simulated
        self.within += other.within
        self.failed += other.failed
        self.nearest, self.cause = min(self.nearest, other.nearest), self.cause or other.cause
        self.failures = compute_bounding_box([self.failures, other.failures])
        if keep < np.inf:
            self._keep_nearest(int(keep), previous_cutoff)

    def _keep_nearest(self, keep: int, previous_cutoff: Array) -> None:
        order = np.argsort(self.distances, kind="stable")
        dropped = self.distances[order[keep:]]
        self.select(order[:keep])
        if len(dropped):
            last = self.distances[-1]
            self.ties = self.ties * int(last in previous_cutoff) + int(np.sum(dropped == last))

    def select(self, rows: Array) -> None:
        self.points, self.statistics = self.points[rows], self.statistics[rows]
        self.distances = self.distances[rows]


def compute_bounding_box(point_sets: Sequence[Array]) -> Array:
    """Return the minimum and maximum of each coordinate, or no rows if there are no points."""
    nonempty = [points for points in point_sets if len(points)]
    if not nonempty:
        return np.empty((0, 0))
    return np.array([np.vstack(nonempty).min(axis=0), np.vstack(nonempty).max(axis=0)])


class Runner:
    """Runs numbered stages. A checkpoint has one file per stage, rewritten after each batch."""

    def __init__(
        self,
        seed: int | None,
        n_jobs: int = 1,
        checkpoint: str | PathLike[str] | None = None,
        report: Callable[[float], None] = lambda done: None,
    ) -> None:
        self.seed, self.n_jobs, self.report_progress = seed, n_jobs, report
        self.checkpoint_directory = None if checkpoint is None else Path(checkpoint)
        self.signature, self.stage_count, self.simulation_count = "", 0, 0

    def set_signature(self, sources: Sequence[SimulationSource], settings: object) -> None:
        """Hash the inputs of the run, so that the checkpoint of a different run is rejected."""
        if self.checkpoint_directory is None:
            return
        if self.seed is None:
            raise ModelError("A run with a checkpoint needs a seed; got seed=None.")
        digest = hashlib.sha256(repr((self.seed, settings)).encode())
        for source in sources:
            points = source.prior.draw(20, make_rng(0))
            first, second = (
                source.simulate_statistics(points[:1], make_rng(0)).statistics for _ in range(2)
            )
            is_deterministic = np.array_equal(first, second, equal_nan=True)
            for array in (
                source.target,
                points,
                np.array(source.batch_size),
                first * is_deterministic + 0.0,
            ):
                digest.update(np.array2string(array, precision=8, threshold=10**6).encode())
        self.signature = digest.hexdigest()
        try:
            self.checkpoint_directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DataError(
                f"Cannot use {self.checkpoint_directory} as a directory: {error.strerror}."
            ) from None

    def run_stage(
        self,
        source: SimulationSource,
        draw: Sampler,
        count: int,
        compute_distances: DistanceFunction | None = None,
        keep: float = np.inf,
        epsilon: float = np.inf,
        should_stop: Callable[[Stage], bool] = lambda stage: False,
    ) -> Stage:
        """Simulate up to `count` times, and keep the `keep` nearest of those within `epsilon`."""
        stage_index, self.stage_count = self.stage_count, self.stage_count + 1
        stage = self._load_checkpoint(stage_index) or Stage(
            np.empty((0, len(source.prior.names))), np.empty((0, len(source.target))), np.empty(0)
        )
        simulate_batch = partial(
            _simulate_batch, source, draw, compute_distances, epsilon, self.seed, stage_index, count
        )
        for batch in self._run_batches(
            simulate_batch,
            range(stage.simulated, count, source.batch_size),
            lambda: should_stop(stage),
        ):
            stage.add(batch, keep)
            if self.checkpoint_directory:
                content = {"signature": self.signature, "stage": vars(stage)}
                write_archive(self._get_checkpoint_path(stage_index), _ARCHIVE_KIND, content)
            self.report_progress(self.simulation_count + stage.simulated)
            if not stage_index and stage.failed == stage.simulated >= min(count, 1000):
                raise ModelError(
                    f"All of the first {stage.simulated:,} simulations failed. "
                    + (stage.cause or "Their summaries were not finite.")
                )
        self.simulation_count += stage.simulated
        return stage

    def _run_batches(
        self, simulate_batch: Callable[[int], Stage], offsets: range, is_done: Callable[[], bool]
    ) -> Iterator[Stage]:
        """Yield batches in order until `is_done()`. Workers complete rounds of growing size."""
        start, round_size = 0, 1 if self.n_jobs == 1 else 8
        while start < len(offsets) and not is_done():
            for batch in parallel_map(
                simulate_batch, offsets[start : start + round_size], self.n_jobs
            ):
                if not is_done():
                    yield batch
            start += round_size
            round_size = 1 if self.n_jobs == 1 else min(2 * round_size, 512)

    def _get_checkpoint_path(self, stage_index: int) -> Path:
        return Path(self.checkpoint_directory or "") / f"stage-{stage_index}.lw"

    def _load_checkpoint(self, stage_index: int) -> Stage | None:
        file = self._get_checkpoint_path(stage_index)
        if self.checkpoint_directory is None or not file.exists():
            return None
        kind, content = read_archive(file)
        with translate_corruption_errors(file):
            if kind != _ARCHIVE_KIND or content["signature"] != self.signature:
                raise DataError(
                    f"{self.checkpoint_directory} holds the checkpoint of another run: its data, "
                    "prior, "
                    "simulator, seed or options differ. Name another directory, or delete this one."
                )
            return Stage(**content["stage"])


def _simulate_batch(
    source: SimulationSource,
    draw: Sampler,
    compute_distances: DistanceFunction | None,
    epsilon: float,
    seed: int | None,
    stage_index: int,
    count: int,
    offset: int,
) -> Stage:
    rng = make_rng(seed, stage_index, offset)
    points = draw(min(source.batch_size, count - offset), rng)
    statistics, cause = source.simulate_statistics(points, rng)
    failed = np.isnan(statistics[:, 0])
    distances = compute_distances(statistics) if compute_distances else np.zeros(len(points))
    kept = ~failed & (distances <= epsilon) & (distances < np.inf)
    counts = len(points), int(kept.sum()), float(distances.min()), int(failed.sum())
    failures = compute_bounding_box([source.prior.values(points[failed])])
    return Stage(points[kept], statistics[kept], distances[kept], *counts, failures, cause)
