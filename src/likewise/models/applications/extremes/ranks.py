"""Rank-based margins, and the score correction for their estimation."""

from typing import Any

import numpy as np
import pandas as pd

from likewise.likelihoods.composite.pairwise import Pairwise
from likewise.numerics.arrays import Array, split_rows
from likewise.numerics.parallel import map_chunks

#: The constant a of the plotting position (rank - a) / (n + 1 - 2a), for each `margins` by ranks.
#: Gringorten's approximates the expected Gumbel order statistics. With a = 0 the Gumbel scores vary
#: too little, which a pairwise likelihood reads as stronger dependence.
RANK_OFFSETS = {"gringorten": 0.44, "rank": 0.0}


def transform_ranks_to_frechet(y: Array, sites: Array, offset: float) -> Array:
    """Map `y` (rows, ...) to -1 / log(plotting position) by site, averaging tied ranks."""
    ranks = pd.DataFrame(y).groupby(sites).rank().to_numpy()
    probabilities = (ranks - offset) / _compute_denominators(sites, offset)[:, None]
    return (-1 / np.log(probabilities)).reshape(y.shape)


def _compute_denominators(sites: Array, offset: float) -> Array:
    return np.bincount(sites)[sites] + 1 - 2 * offset


class RankedPairwise(Pairwise):
    """Scores include each replicate's effect on the ranks (Genest, Ghoudi and Rivest 1995)."""

    def __init__(self, *arguments: Any, sites: Array, offset: float) -> None:
        super().__init__(*arguments)
        self.sites, self.offset = sites, offset

    def compute_scores(self, x: Array) -> Array:
        pairs, sites, gumbel = self.pairs, self.sites, self.margins.evaluate(x).values[0]
        dependence, jacobian = self.dependence_function(x)

        def compute_cross_derivatives(chunk: slice) -> Array:
            first, second = gumbel[pairs.members[:, None, chunk]]
            return self.pair_density(first, second, dependence[pairs.kinds[chunk]], True)[2][-1, :2]

        cross = np.hstack(map_chunks(compute_cross_derivatives, split_rows(len(pairs.kinds), 8192)))
        rows = pairs.members.ravel()
        d_gumbel = [
            np.bincount(rows, (cross * s[pairs.kinds]).ravel(), len(sites)) for s in jacobian
        ]
        # The derivative of the total score with respect to each row's rank.
        d_rank = (
            d_gumbel * np.exp(gumbel + np.exp(-gumbel)) / _compute_denominators(sites, self.offset)
        )
        levels = pd.DataFrame(d_rank.T).groupby([sites, -gumbel])
        ties = levels.sum()
        above = (ties.groupby(level=0).cumsum() - ties / 2).iloc[levels.ngroup()]
        influence = (above - above.groupby(level=0).transform("mean")).to_numpy()
        totals = [np.bincount(pairs.groups, column) for column in influence.T]
        return super().compute_scores(x) + np.transpose(totals)
