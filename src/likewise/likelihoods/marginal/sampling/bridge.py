"""Optimal bridge sampling, a smooth form of Olsen's identity (Bennett 1976; Meng and Wong 1996).

For unnormalised densities p and q and any centre c, with s the logistic function,

    integral of p / integral of q = exp(c) E_q[s(log p/q - c)] / E_p[s(c - log p/q)].

The variance is minimal when c is the log of that ratio. Each path is a sequence of such bridges,
from a normalised reference to a posterior. Arrays are (count, bridges, chains, ...).
"""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from likewise.numerics.arrays import Array

#: Only draws in the region where both densities have mass contribute to an estimate.
_MIN_DRAWS_IN_OVERLAP = 20
_MIN_CHAINS_IN_OVERLAP = 6
_MAX_RHAT = 1.15


class BridgeEstimate(NamedTuple):
    """Log integrals with their errors and diagnostics."""

    value: Array
    se: Array
    #: The minimum over the bridges: 1 for equal densities, 0 for disjoint ones.
    overlap: Array
    rhat: Array
    #: The effective number of posterior draws.
    ess: Array
    #: Where False, the error formula does not apply, and `se` is a conservative heuristic.
    reliable: Array


def solve_bridge(log_ratios_q: Array, log_ratios_p: Array) -> tuple[Array, Array]:
    """Return the optimal centres and the overlaps, from log p/q at draws of q and of p.

    The draws are on the last axis.
    """
    centre = np.nan_to_num(np.median(log_ratios_p, axis=-1), neginf=0)
    for _ in range(50):
        numerator = _logistic(log_ratios_q - centre[..., None]).mean(-1) + 1e-300
        denominator = _logistic(centre[..., None] - log_ratios_p).mean(-1) + 1e-300
        # Without overlap the plain iteration overshoots twofold, and does not converge.
        step = np.log(numerator / denominator) / np.maximum(2 - numerator - denominator, 1)
        centre = centre + step
        if np.abs(step).max() < 0.01:
            break
    return centre, np.minimum(2 * np.sqrt(numerator * denominator), 1)


@dataclass
class BridgeAccumulator:
    """Bridge sums for each independent chain, at fixed centres.

    Errors come from the variance between chains, so they allow for autocorrelation and for draws
    shared between bridges.
    """

    centre: Array
    numerator_sums: Array
    denominator_sums: Array
    denominator_square_sums: Array
    #: The number of draws in each chain, (count,).
    length: Array

    @classmethod
    def from_log_ratios(
        cls, centre: Array, log_ratios_q: Array, log_ratios_p: Array
    ) -> BridgeAccumulator:
        """Sum over draws of q and of p. The last axis holds log p/q at each chain's draws."""
        shift = centre[..., None, None]
        numerator, denominator = _logistic(log_ratios_q - shift), _logistic(shift - log_ratios_p)
        length = np.full(len(centre), denominator.shape[-1])
        sums = (
            numerator.mean(-1) * denominator.shape[-1],
            denominator.sum(-1),
            (denominator**2).sum(-1),
        )
        return cls(centre, *sums, length)

    def add(self, other: BridgeAccumulator, index: Array | slice = slice(None)) -> None:
        for field in fields(self)[1:]:
            getattr(self, field.name)[index] += getattr(other, field.name)

    def clear(self, index: Array) -> None:
        for field in fields(self)[1:]:
            getattr(self, field.name)[index] = 0

    def compute_discrepancy(self, other: BridgeAccumulator) -> float:
        """Return the absolute z score between two estimates of one bridge from the same draws."""
        difference = self.estimate().value - other.estimate().value
        influence, other_influence = (
            t.numerator_sums / t.numerator_sums.mean()
            - t.denominator_sums / t.denominator_sums.mean()
            for t in (self, other)
        )
        return float(
            abs(difference[0])
            / ((influence - other_influence).std(ddof=1) / np.sqrt(influence.size) + 1e-12)
        )

    def estimate(self) -> BridgeEstimate:
        chains, length = self.numerator_sums.shape[2], self.length[:, None]
        numerator, denominator = (
            sums / length[..., None] + 1e-150
            for sums in (self.numerator_sums, self.denominator_sums)
        )
        mean_numerator, mean_denominator = numerator.mean(2), denominator.mean(2)
        relative_numerator, relative_denominator = (
            numerator / mean_numerator[..., None],
            denominator / mean_denominator[..., None],
        )
        # The log of a mean is biased by half its relative variance, and many logs are summed.
        bias = (relative_denominator.var(2, ddof=1) - relative_numerator.var(2, ddof=1)) / (
            2 * chains
        )
        value = (self.centre + np.log(mean_numerator / mean_denominator) - bias).sum(1)
        # The last factor approximates Student's quantile, since the variance is itself estimated.
        se = (
            (relative_numerator - relative_denominator).sum(1).std(1, ddof=1)
            / np.sqrt(chains)
            * (1 + 1.25 / (chains - 1))
        )

        between = denominator.var(2, ddof=1)
        within = np.maximum(
            self.denominator_square_sums.mean(2) / length - (denominator**2).mean(2), 0
        )
        regulariser = 1e-10 * mean_denominator**2 + 1e-300
        rhat = np.sqrt(
            (within + between + regulariser) / (within * length / (length - 0.999) + regulariser)
        )
        ess = chains * np.minimum(
            (within + between + regulariser) / (between + regulariser / length), length
        )
        overlap = np.minimum(2 * np.sqrt(mean_numerator * mean_denominator), 1).min(1)

        moments = (relative_numerator**2).mean(2), (relative_denominator**2).mean(2)
        effective_chains = chains / np.maximum(*moments).max(1)
        has_overlap = overlap * chains * self.length >= _MIN_DRAWS_IN_OVERLAP
        has_overlap &= effective_chains >= _MIN_CHAINS_IN_OVERLAP
        has_mixed = rhat.max(1) <= _MAX_RHAT
        se = np.where(has_mixed, se, 2 * se)
        se = np.where(has_overlap, se, np.maximum(se, 1 - np.log(overlap)))
        return BridgeEstimate(
            value, se, overlap, np.maximum(rhat.max(1), 1), ess[:, -1], has_mixed & has_overlap
        )


def _logistic(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))
