"""Replicate weights, either supplied or generated from strata and clusters."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from likewise.data.survey.stages import Stage
from likewise.errors import DataError, ModelError, TooLargeError, check_choice
from likewise.numerics.arrays import Array

GENERATED_REPLICATE_TYPES = ("jackknife", "brr", "fay", "bootstrap")
MAX_REPLICATE_WEIGHTS = 250_000_000


@dataclass(frozen=True)
class Replicates:
    """Replicate weights, whose estimates' dispersion gives the design variance."""

    #: Complete weights, shape (replicates, rows).
    weights: Array
    #: The multiplier of each replicate's squared deviation.
    scales: Array
    #: Deviations are from the "mean" of the replicates, or from the full-sample "estimate".
    centre: str = "mean"
    #: The number of workers that fit the replicates. It is not compared or saved.
    n_jobs: int = field(default=1, compare=False)

    def select_weights(self, rows: Array) -> Array:
        """Return the replicate weights of `rows`, which are in ascending order."""
        return self.weights if len(rows) == self.weights.shape[1] else self.weights[:, rows]

    def compute_totals(self, values: Array, rows: Array) -> Array:
        """Return totals (variables, replicates) of unweighted `values` (variables, rows)."""
        return values @ self.select_weights(rows).T

    def compute_deviations(self, estimates: Array, full_estimates: Array) -> Array:
        """Return D such that D @ D.T is the variance of `estimates` (variables, replicates).

        A replicate with no rows in a domain has no finite estimate, and is omitted.
        """
        usable = np.isfinite(estimates) & (self.scales > 0)
        if self.centre == "mean":
            full_estimates = np.where(usable, estimates, 0).sum(axis=1) / np.maximum(
                usable.sum(axis=1), 1
            )
        return np.where(usable, estimates - full_estimates[:, None], 0) * np.sqrt(self.scales)

    def compute_rank(self, rows: Array) -> int:
        replicate_count = len(self.weights)
        for subset in (rows[:: 1 + len(rows) // (20 * replicate_count)], rows):
            weights = self.select_weights(subset)
            eigenvalues = np.linalg.eigvalsh(weights @ weights.T)
            if (rank := int((eigenvalues > 1e-11 * eigenvalues[-1]).sum())) == replicate_count:
                break
        return rank


def get_replicate_scales(
    count: int, kind: str | None, scale: ArrayLike | None, fay: float | None
) -> Array:
    """Return the multiplier of each squared deviation, from either `kind` or `scale`."""
    if (kind is None) == (scale is None):
        raise ModelError(
            "Supplied replicate weights need one of replicate_type= (jackknife, brr, fay, "
            "bootstrap or sdr) and scale=, the factor on the squared deviations. The survey's "
            "documentation gives it."
        )
    if kind is not None:
        check_choice("replicate_type", kind, [*GENERATED_REPLICATE_TYPES, "sdr"])
        if kind == "fay" and fay is None:
            raise ModelError("Fay's replicates need fay=, the coefficient that made them.")
        scales_by_type = {
            "jackknife": (count - 1) / count,
            "bootstrap": 1 / (count - 1),
            "sdr": 4 / count,
        }
        scale = scales_by_type.get(kind, 1 / (count * (1 - (fay or 0)) ** 2))
    scales = np.asarray(scale)
    if scales.dtype.kind not in "iuf" or scales.shape not in ((), (count,)):
        raise ModelError(f"scale must be a number, or one for each of the {count} replicates.")
    if not (np.isfinite(scales).all() and scales.min() >= 0 and scales.any()):
        raise ModelError(f"scale must be positive, not {scales.min():g}.")
    return np.full(count, scales, float)


def generate_replicates(
    kind: str, stages: Sequence[Stage], count: int, fay: float, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return weight multipliers (replicates, rows) and the scale of each replicate.

    For a total they give the linearised variance: exactly, or in expectation for the bootstrap.
    """
    if stages[0].lonely == "adjust" and stages[0].is_singleton.any():
        raise ModelError("Replicates cannot be made with lonely_psu='adjust'. Use 'average'.")
    stages = [stage for stage in stages if stage.compute_variance_factors().any()]
    if not stages:
        raise DataError("Every unit was taken with certainty, so there is nothing to replicate.")
    if kind == "jackknife":
        return _generate_jackknife(stages)
    if kind == "bootstrap":
        return _generate_bootstrap(stages, count, rng), np.full(count, 1 / (count - 1))
    return _generate_half_samples(stages, fay)


def _generate_jackknife(stages: Sequence[Stage]) -> tuple[Array, Array]:
    """Delete each unit in turn, and rescale the other units of its stratum."""
    dropped = [np.flatnonzero(stage.compute_variance_factors()[stage.strata]) for stage in stages]
    _check_size(sum(map(len, dropped)), stages[0])
    multipliers, scales = [], []
    for stage, units in zip(stages, dropped, strict=True):
        strata = stage.strata[units]
        sizes = stage.sizes[strata]
        unit_multipliers = np.where(
            strata[:, None] == stage.strata, (sizes / (sizes - 1))[:, None], 1.0
        )
        unit_multipliers[np.arange(len(units)), units] = 0
        multipliers.append(unit_multipliers.take(stage.units, axis=1))
        scales.append(stage.compute_variance_factors()[strata] * (sizes - 1) / sizes)
    return np.concatenate(multipliers), np.concatenate(scales)


def _generate_bootstrap(stages: Sequence[Stage], count: int, rng: np.random.Generator) -> Array:
    """Generate the Rao-Wu rescaled bootstrap, with n - 1 draws from a stratum of n units."""
    _check_size(count, stages[0])
    multipliers = np.ones((count, len(stages[0].units)))
    parent_factors: Array | float = 1.0
    for stage in stages:
        variance_factors, sizes = (
            stage.compute_variance_factors()[stage.strata],
            stage.sizes[stage.strata],
        )
        order, stratum_starts = np.argsort(stage.strata), np.cumsum(stage.sizes) - stage.sizes
        draws = np.repeat(np.arange(len(stratum_starts)), stage.sizes - 1)
        draw_counts = [
            np.bincount(
                order[stratum_starts[draws] + rng.integers(stage.sizes[draws])], None, len(order)
            )
            for _ in range(count)
        ]
        factors = np.where(
            variance_factors > 0, draw_counts * (sizes / np.maximum(sizes - 1, 1)), 1.0
        )
        multipliers += parent_factors * (np.sqrt(variance_factors) * (factors - 1)).take(
            stage.units, axis=1
        )
        if stage is not stages[-1]:
            # A unit that was not drawn is not resampled within.
            parent_factors = parent_factors * np.sqrt(factors).take(stage.units, axis=1)
    return multipliers


def _generate_half_samples(stages: Sequence[Stage], fay: float) -> tuple[Array, Array]:
    """Generate balanced repeated replicates from the columns of a Hadamard matrix."""
    from scipy.linalg import hadamard

    stage, variance_factors = stages[0], stages[0].compute_variance_factors()
    if len(stages) > 1 or (stage.sizes[variance_factors > 0] != 2).any():
        raise DataError(
            "Balanced replicates need exactly two PSUs in each stratum, and no later stage in the "
            "variance. Use replicates='jackknife' or 'bootstrap'."
        )
    count = 2 ** len(variance_factors).bit_length()
    _check_size(count, stage)
    signs = np.full(len(stage.strata), -1.0)
    signs[np.unique(stage.strata, return_index=True)[1]] = 1
    perturbations = (1 - fay) * signs * np.sqrt(variance_factors)[stage.strata]
    multipliers = 1 + hadamard(count)[:, 1 + stage.strata] * perturbations
    return multipliers.take(stage.units, axis=1), np.full(count, 1 / (count * (1 - fay) ** 2))


def _check_size(count: int, stage: Stage) -> None:
    if count * len(stage.units) > MAX_REPLICATE_WEIGHTS:
        raise TooLargeError(
            f"{count:,} replicates of {len(stage.units):,} rows exceed the limit of "
            f"{MAX_REPLICATE_WEIGHTS:,} weights. Use fewer bootstrap replicates, or none."
        )
