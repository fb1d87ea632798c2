"""Estimators of J, the variance of a composite score."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from likewise.errors import NotApplicableError, check_positive
from likewise.numerics.arrays import Array, zero_non_finite
from likewise.numerics.differences import make_inward_steps
from likewise.numerics.parallel import make_rng

#: The expected curvature H, or None where the observed one serves, and J.
type Matrices = tuple[Array | None, Array]
#: From the working vector to scores of shape (units, p).
type Scores = Callable[[Array], Array]

_DEFAULT_DRAWS = 1000
_MIN_WINDOWS = 6
#: The number of grids of windows whose estimates are averaged.
_SHIFT_COUNT = 16
_MAX_LEVERAGE = 0.75


@dataclass(frozen=True)
class VariabilityEstimator:
    """An estimator of H and J."""

    matrices: Callable[[Array], Matrices]
    #: Ends the sentence "The variance of the score is from ...".
    source: str
    residual_df: float = np.inf
    #: An observed H can vanish far from the maximum, so only exact ones are taken at the null.
    calibrated_at: Literal["null", "estimate"] = "estimate"


def make_replicate_estimator(
    scores: Scores, count: int, noun: str = "replicates"
) -> VariabilityEstimator:
    """Estimate J by the outer products of the scores of `count` independent replicates."""

    def matrices(x: Array) -> Matrices:
        unit_scores = scores(x)
        return None, unit_scores.T @ unit_scores

    return VariabilityEstimator(matrices, f"{count:,} independent {noun}", count - 1)


def make_jackknife_estimator(
    scores: Scores, compute_gradients: Scores, count: int, upper: Array
) -> VariabilityEstimator:
    """Estimate J by a one-step jackknife of `count` independent replicates.

    Where a few replicates carry much of the information, their scores are too small. The leverages
    come from `compute_gradients`, the gradient of each replicate's terms. They are computed once,
    at the first point evaluated, which is the estimate.
    """

    def compute_inflation(x: Array) -> Array:
        unit_scores, steps = compute_gradients(x), make_inward_steps(x, 1e-5, upper)
        hessians = (
            np.stack(
                [unit_scores - compute_gradients(x + step) for step in np.diag(steps)], axis=-1
            )
            / steps
        )
        hessians = zero_non_finite(hessians + hessians.mT) / 2
        eigenvalues, eigenvectors = np.linalg.eigh(hessians.sum(axis=0))
        roots = np.sqrt(np.maximum(np.abs(eigenvalues), 1e-8))
        leverages, rotations = np.linalg.eigh(
            (eigenvectors / roots).T @ hessians @ (eigenvectors / roots)
        )
        gains = 1 / (1 - np.clip(leverages, -1, _MAX_LEVERAGE))
        return (
            (eigenvectors * roots)
            @ (rotations * gains[:, None])
            @ rotations.mT
            @ (eigenvectors / roots).T
        )

    cache: list[Array] = []

    def matrices(x: Array) -> Matrices:
        unit_scores = scores(x)
        if not cache:
            cache.append(compute_inflation(x))
        unit_scores = np.matvec(cache[0], unit_scores)
        return None, unit_scores.T @ unit_scores * (1 - 1 / count)

    return VariabilityEstimator(
        matrices, f"a jackknife of {count:,} independent replicates", count - 1
    )


def make_exact_estimator(matrices: Callable[[Array], Matrices]) -> VariabilityEstimator:
    """Wrap the exact H and J of a Gaussian model."""
    return VariabilityEstimator(
        matrices, "exact traces, which assume the whole model", np.inf, "null"
    )


def make_simulation_estimator(
    draw: Callable[[Array, int, np.random.Generator], Iterable[tuple[Array | None, Array]]],
    seed: int | None,
    units: int = 1,
    draws: int = _DEFAULT_DRAWS,
) -> VariabilityEstimator:
    """Estimate H and J by simulation.

    `draw(x, n, rng)` yields, for each of `n` data sets simulated at `x`, its curvature or None and
    the scores (units, p) of its independent units.
    """
    count = max(draws // units, _DEFAULT_DRAWS // 10)

    def matrices(x: Array) -> Matrices:
        curvature: Any = None
        total = np.zeros((len(x), len(x)))
        for sample_curvature, scores in draw(x, count, make_rng(seed, 1)):
            curvature = sample_curvature if curvature is None else curvature + sample_curvature
            total += scores.T @ scores
        return None if curvature is None else curvature / count, total / count

    return VariabilityEstimator(
        matrices, f"{count:,} data sets simulated from the model", count * units
    )


def make_neighbour_estimator(scores: Scores, adjacency: Any) -> VariabilityEstimator:
    """Estimate J for full conditionals, whose scores are correlated only at adjacent sites."""

    def matrices(x: Array) -> Matrices:
        unit_scores = scores(x)
        return None, unit_scores.T @ (unit_scores + adjacency @ unit_scores)

    return VariabilityEstimator(matrices, "the products of the scores of neighbouring sites")


def make_window_estimator(
    scores: Scores, points: Array, width: float | None = None
) -> VariabilityEstimator:
    """Estimate J by subsampling: score totals at `points` (units, dim) over square windows.

    Windows omit the correlation across their edges, a bias of order 1 / width. It is removed by
    extrapolating from windows half as wide, in the directions where that adds variance.
    """
    points = points - points.min(axis=0)
    points = points[:, np.ptp(points, axis=0) > 0]
    if not points.size:
        raise NotApplicableError(
            "variability='windows' requires at least 2 distinct coordinates; got 1."
        )
    if width is None:
        width = _select_window_width(points, max(1.5 * len(points) ** (1 / 3), 2 * _MIN_WINDOWS))
    else:
        check_positive("window", width, "width")
    wide, narrow = _Tilings(points, width), _Tilings(points, width / 2)
    if wide.effective_count < _MIN_WINDOWS:
        raise NotApplicableError(
            f"The region holds only {wide.effective_count:.1f} windows of width {width:.3g}, and "
            f"subsampling needs {_MIN_WINDOWS}. Use narrower windows or another variability=."
        )

    def matrices(x: Array) -> Matrices:
        unit_scores = scores(x)
        unit_scores = unit_scores - unit_scores.mean(axis=0)
        wide_variance, narrow_variance = (
            wide.estimate_variance(unit_scores),
            narrow.estimate_variance(unit_scores),
        )
        eigenvalues, eigenvectors = np.linalg.eigh(wide_variance)
        is_positive = eigenvalues > 1e-14 * eigenvalues[-1]
        root, whitening = (
            eigenvectors[:, is_positive] * eigenvalues[is_positive] ** 0.5,
            eigenvectors[:, is_positive] / eigenvalues[is_positive] ** 0.5,
        )
        gains, directions = np.linalg.eigh(
            whitening.T @ (wide_variance - narrow_variance) @ whitening
        )
        basis = root @ directions
        return None, basis * (1 + np.maximum(gains, 0)) @ basis.T

    source = f"windows of width {width:.3g}, which must be several times the range of dependence"
    # The extrapolated lag window has a squared integral of about 1.3 windows.
    return VariabilityEstimator(matrices, source, round(wide.effective_count / 1.3))


class _Tilings:
    """The window of each point, under evenly spread shifts of one grid."""

    def __init__(self, points: Array, width: float, shifts: int = _SHIFT_COUNT) -> None:
        dim = points.shape[1]
        steps = (2 ** (1 / (dim + 1))) ** np.arange(1, dim + 1)
        multipliers = make_rng(0).integers(1, 2**62, dim)
        self.windows = [
            np.unique(
                (points / width + k * steps % 1).astype(int) @ multipliers, return_inverse=True
            )[1]
            for k in range(1, shifts + 1)
        ]
        shares = [np.square(np.bincount(w) / len(points)).sum() for w in self.windows]
        #: The number of equal windows that would lose as much to centring.
        self.effective_count = float(1 / np.mean(shares))

    def estimate_variance(self, scores: Array) -> Array:
        totals = np.hstack([[np.bincount(w, s) for s in scores.T] for w in self.windows])
        return totals @ totals.T / len(self.windows) / (1 - 1 / self.effective_count)


def _select_window_width(points: Array, min_count: float) -> float:
    """Return the largest width for which the region contains `min_count` effective windows."""
    subsample, width = points[:: len(points) // 5000 + 1], float(points.max())
    for _ in range(60):
        if _Tilings(subsample, width, 4).effective_count >= min_count:
            break
        width /= 1.12
    return width
