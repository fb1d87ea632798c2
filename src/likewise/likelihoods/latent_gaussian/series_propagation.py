"""A series under binary or ordinal rows, where Laplace's likelihood has false maxima."""

import numpy as np

from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.latent_gaussian.corrected_propagation import GroupPropagation
from likewise.likelihoods.latent_gaussian.marginal import GroupedLatentModel
from likewise.likelihoods.latent_gaussian.method_selection import select_sampling
from likewise.numerics.arrays import Array

#: With `auto`, a bias of at least this many standard errors is corrected.
_MIN_CORRECTED_BIAS = 0.1


class SeriesPropagation(GroupPropagation):
    """With `auto`, it is replaced by sampling if that is affordable and would converge."""

    def __init__(self, marginal: GroupedLatentModel, seed: int | None, method: str) -> None:
        min_bias = {"auto": _MIN_CORRECTED_BIAS, "ep": np.inf}.get(method, 0.0)
        super().__init__(marginal, method == "auto", min_bias)
        self.seed = seed

    def make_refined_likelihood(self, x: Array, covariance: Array) -> Likelihood | None:
        # On a flat ridge Monte Carlo noise dominates the search, and the error is small anyway.
        sd_coordinates = self.marginal.series_sd_coordinates.values()
        is_well_determined = all(x[k] > 2 * np.sqrt(abs(covariance[k, k])) for k in sd_coordinates)
        should_sample = self.is_automatic and is_well_determined and not self._is_noiseless(x)
        sampled = select_sampling(self.marginal, self.seed, x) if should_sample else None
        return sampled or super().make_refined_likelihood(x, covariance)
