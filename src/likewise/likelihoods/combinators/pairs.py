"""Pairs of rows that share a group, each weighted by its inverse inclusion probability."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from likewise.data.survey.structure import Survey
from likewise.errors import DataError
from likewise.numerics.arrays import Array

#: The minimum number of pairs that start at each row of a large group, whatever the budget.
_MIN_PARTNERS = 4


@dataclass(frozen=True)
class WeightedPairs:
    """Pairs of rows, each with its design weight."""

    #: The two rows of each pair, among those used: shape (2, pairs).
    members: Array
    #: They sum to half the number of rows.
    weights: Array
    #: The PSU of each row.
    clusters: Array
    notes: list[str]

    def compute_row_influence(self, scores: Array) -> Array:
        """Return each row's influence on the sum of the pair `scores`, of shape (pairs, p).

        A pair leaves the sample with either row, so both get all of its score. In the total of a
        PSU that contains both, it counts once.
        """
        (first, second), clusters = self.members, self.clusters
        is_same_cluster, sizes = clusters[first] == clusters[second], np.bincount(clusters)
        result = np.empty((scores.shape[1], len(clusters)))
        for influence, score in zip(result, scores.T, strict=True):
            double_counted = np.bincount(
                clusters[first], score * is_same_cluster, len(sizes)
            ) / np.maximum(sizes, 1)
            influence[:] = sum(np.bincount(side, score, len(clusters)) for side in self.members)
            influence -= double_counted[clusters]
        return result.T


def build_weighted_pairs(
    groupings: Sequence[Array], survey: Survey, rows: Array, budget: int, rng: np.random.Generator
) -> WeightedPairs:
    """Return about `budget` pairs at most. `groupings` has each term's group codes for `rows`."""
    groupings = sorted(groupings, key=lambda codes: -codes.max())
    partner_count = max(budget // (len(rows) * len(groupings)), _MIN_PARTNERS)
    batches, notes = [], []
    for k, codes in enumerate(groupings):
        members, counts = _sample_within_groups(codes, partner_count, rng)
        is_new = np.ones(len(counts), bool)
        for finer in groupings[:k]:
            is_new &= finer[members[0]] != finer[members[1]]
        batches.append((members[:, is_new], counts[is_new]))
    members, counts = (np.concatenate(parts, axis=-1) for parts in zip(*batches, strict=True))
    if not len(counts):
        raise DataError("No two rows share a group, so there are no pairs to estimate from.")
    if (counts > 1).any():
        notes.append(
            f"In large groups each row is paired with {2 * partner_count} others, chosen at "
            "random. The standard errors allow for that."
        )
    if unpaired_count := len(rows) - len(np.unique(members)):
        notes.append(f"{unpaired_count:,} rows are alone in their groups, and so are in no pair.")

    row_weights = survey.weights[rows]
    if row_weights.min() < 0:
        raise DataError(
            f"A pairwise likelihood needs positive weights; got {row_weights.min():g}. "
            "Calibrate by raking, or with bounds."
        )
    # With replicate weights alone, the widest groups are all that is known of the clusters.
    clusters = survey.stages[0].units[rows] if survey.stages else groupings[-1]
    if not survey.stages and len(groupings) > 1:
        _check_nested(groupings)
    shared, is_imputed = _compute_shared_weights(survey, rows, members, groupings)
    if is_imputed:
        notes.append(
            "The weights vary within clusters, and the clusters' own are not given, so the mean "
            "weight in each stands in. Give weights= or probabilities= for each stage if known."
        )
    weights = counts * row_weights[members[0]] * row_weights[members[1]] / shared
    return WeightedPairs(members, weights * (len(rows) / 2 / weights.sum()), clusters, notes)


def _sample_within_groups(
    codes: Array, partner_count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return pairs within groups, and the number of pairs that each represents.

    The rows of a group are in random cyclic order, and each pairs with the next `partner_count`.
    """
    order = np.lexsort((rng.random(len(codes)), codes))
    sizes = np.bincount(codes)
    size, start = sizes[codes[order]], (np.cumsum(sizes) - sizes)[codes[order]]
    position = np.arange(len(codes)) - start
    # In a cycle of even length, opposite rows would otherwise be paired twice.
    pair_counts = np.minimum(
        (size - 1) // 2 + ((size % 2 == 0) & (2 * position < size)), partner_count
    )
    first = np.repeat(np.arange(len(codes)), pair_counts)
    offsets = (
        1 + np.arange(len(first)) - np.repeat(np.cumsum(pair_counts) - pair_counts, pair_counts)
    )
    second = start[first] + (position[first] + offsets) % size[first]
    return order[[first, second]], np.maximum((size[first] - 1) / (2 * partner_count), 1)


def _compute_shared_weights(
    survey: Survey, rows: Array, members: Array, groupings: Sequence[Array]
) -> tuple[Array, bool]:
    """Return the product of two rows' weights over the pair's weight, and whether any is imputed.

    That ratio is the weight of the smallest cluster that contains both rows. Where the design does
    not give it, the groups are treated as clusters, each with the mean weight of its rows.
    """
    row_weights, (first, second) = survey.weights[rows], members
    unit_codes = [stage.units[rows] for stage in survey.stages]
    if not unit_codes or len(survey.unit_weights) < len(unit_codes):
        unit_codes += reversed(groupings)
    shared, is_same_unit = np.ones(len(first)), np.ones(len(first), bool)
    is_imputed = np.zeros(len(first), bool)
    for k, units in enumerate(unit_codes):
        is_split = is_same_unit & (units[first] != units[second])
        is_same_unit &= ~is_split
        if k < len(survey.stages):
            # Two units drawn without replacement from one stratum are negatively dependent.
            stage = survey.stages[k]
            stratum = stage.strata[units[first]]
            is_split &= (stratum == stage.strata[units[second]]) & (stage.fractions[stratum] > 0)
            n, fraction = stage.sizes[stratum[is_split]], stage.fractions[stratum[is_split]]
            shared[is_split] *= (n - 1) / (n - fraction)
        if k < len(survey.unit_weights):
            cluster_weights = survey.unit_weights[k][rows]
        else:
            cluster_weights = (np.bincount(units, row_weights) / np.maximum(np.bincount(units), 1))[
                units
            ]
            is_imputed[is_same_unit] = ~np.isclose(cluster_weights, row_weights)[
                first[is_same_unit]
            ]
        shared[is_same_unit] = cluster_weights[first[is_same_unit]]
    return shared, bool(is_imputed.any())


def _check_nested(groupings: Sequence[Array]) -> None:
    for codes in groupings[:-1]:
        outer = np.empty(codes.max() + 1, np.intp)
        outer[codes] = groupings[-1]
        if (outer[codes] != groupings[-1]).any():
            raise DataError("Crossed groups need the design's strata and PSUs, not replicates.")
