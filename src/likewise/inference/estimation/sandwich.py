"""Sandwich covariance H^-1 J H^-1, for a score whose variance J differs from the curvature H."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from likewise.errors import DataError, NotApplicableError
from likewise.likelihoods.base import EvaluationPoint, Likelihood
from likewise.numerics.arrays import Array, zero_non_finite


class Calibration(Protocol):
    """The source of J and of the residual df. By default it is the likelihood itself."""

    @property
    def residual_df(self) -> float: ...

    @property
    def calibration_point(self) -> EvaluationPoint: ...

    def compute_variability(self, x: Array) -> Array | None: ...


def compute_sandwich(bread: Array, meat: Array | None) -> Array:
    """Return H^-1 J H^-1 for `bread` = H^-1 and `meat` = J, or H^-1 if `meat` is None."""
    return bread if meat is None else bread @ zero_non_finite(meat) @ bread


@dataclass(frozen=True)
class EmpiricalCalibration:
    """J from the scores of independent units, or of independent clusters of them."""

    likelihood: Likelihood
    #: The cluster of each unit, coded from zero.
    clusters: Array | None = None
    calibration_point: EvaluationPoint = "estimate"

    @classmethod
    def from_row_clusters(cls, likelihood: Likelihood, codes: Array) -> EmpiricalCalibration:
        """Build the calibration from the cluster code of each row of data."""
        if codes.max() < 1:
            raise DataError("Clustered errors need at least two clusters.")
        units = likelihood.get_unit_indices()
        if units is None:
            return cls(likelihood, codes)
        clusters = np.zeros(units.max() + 1, int)
        clusters[units] = codes
        if (clusters[units] != codes).any():
            raise DataError("These clusters split rows that the model holds to be dependent.")
        return cls(likelihood, clusters)

    @property
    def residual_df(self) -> float:
        """The number of clusters or groups minus 1, or infinity for independent rows."""
        groups = self.clusters
        with suppress(NotApplicableError):
            groups = self.likelihood.get_unit_indices() if groups is None else groups
        return np.inf if groups is None else float(groups.max())

    @np.errstate(all="ignore")
    def compute_variability(self, x: Array) -> Array:
        return self.compute_total_covariance(self.likelihood.compute_scores(x))

    def compute_total_covariance(self, scores: Array) -> Array:
        """Return the covariance of the column totals of `scores`, which has a row per unit."""
        if len(scores) < 2:
            self.likelihood.raise_unsupported("more than one independent unit")
        if self.clusters is not None:
            totals = np.zeros((scores.shape[1], self.clusters.max() + 1))
            np.add.at(totals.T, self.clusters, scores)
            return totals @ totals.T * (1 + 1 / self.residual_df)
        counts = self.likelihood.get_frequencies()
        return scores.T @ (
            scores if counts is None else scores / np.maximum(counts, 1e-300)[:, None]
        )
