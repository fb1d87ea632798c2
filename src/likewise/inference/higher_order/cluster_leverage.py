"""Sandwich tests for few clusters: the CR2 variance, with Bell and McCaffrey's df.

The fit absorbs part of each cluster's score, so the plain sandwich is too small. Each score is
rescaled by the cluster's leverage, which makes the variance unbiased if the model is right. In a
linear model this is CR2, or HC2 where each row is a cluster.
"""

from typing import Any

import numpy as np
import pandas as pd

from likewise.errors import NotApplicableError
from likewise.inference.estimation.sandwich import EmpiricalCalibration, compute_sandwich
from likewise.inference.fitted import FitState
from likewise.inference.higher_order.denominator_df import FTest
from likewise.inference.hypotheses.test_result import Test
from likewise.inference.quantities import Constraints, Quantity
from likewise.numerics.arrays import Array, split_rows
from likewise.numerics.differences import approximate_jacobian
from likewise.numerics.grouping import make_group_sum_matrix
from likewise.numerics.parameters import Coefficients

#: The limits on the clusters, and on the rows times the square of the coefficients.
_MAX_CLUSTERS, _MAX_WORK = 50, 1e8


def supports_cr2(fit: FitState) -> bool:
    """Return whether `fit` is a regular sandwich fit of a formula to few enough clusters."""
    block = fit.model.parameters.blocks[0]
    if fit.clusters is False or fit.fixed or fit.estimates.kind not in ("full", "partial"):
        return False
    if not isinstance(block, Coefficients) or fit.status not in ("ok", "boundary", "approximate"):
        return False
    row_count = len(fit.model.observations.rows)
    if np.isinf(fit.residual_df):
        has_few_clusters = row_count == fit.nobs < _MAX_CLUSTERS
    else:
        has_few_clusters = fit.residual_df < _MAX_CLUSTERS - 1
    work = row_count * len(block.names) ** 2
    return has_few_clusters and 0 < work <= _MAX_WORK and not fit.likelihood.is_expensive


class BiasReducedWald(FTest):
    """The Wald test of coefficients with the CR2 variance."""

    name = "CR2 Wald"

    def __init__(self, fit: FitState) -> None:
        if not supports_cr2(fit):
            raise NotApplicableError(
                "method='cr2' requires a fit from robust() of a formula, with finite estimates, no "
                f"fixed parameter and under {_MAX_CLUSTERS} clusters or rows. Use method='lr'."
            )
        self.coefficient_count = count = len(fit.model.parameters.blocks[0].names)
        super().__init__(fit, np.arange(count, len(fit.x)))
        scores = self._compute_scores(fit.x[:count])
        information = -approximate_jacobian(
            lambda x: self._compute_scores(x)[:, :count], fit.x[:count]
        )
        information = (information + information.mT) / 2
        root = np.linalg.cholesky(information.sum(axis=0))
        self.whitening = np.linalg.inv(root)
        leverages, axes = np.linalg.eigh(self.whitening @ information @ self.whitening.T)
        leverages = leverages.clip(0, 1)
        # A direction that one cluster alone determines has no residual to rescale.
        factors = np.where(leverages < 1 - 1e-6, np.maximum(1 - leverages, 1e-6) ** -0.5, 0)
        self.leverages = axes * leverages[:, None] @ axes.mT
        self.inflations = axes * factors[:, None] @ axes.mT
        scores[:, :count] = np.matvec(root @ self.inflations @ self.whitening, scores[:, :count])
        scores[:, count:] *= np.sqrt(len(scores) / (len(scores) - 1))
        self.covariance = compute_sandwich(fit.maximum.spectrum.inverse, scores.T @ scores)

    def select_columns(self, gradient: Array) -> Array:
        return gradient

    def compute_each_df(self, gradients: Array) -> Array:
        """Return the Satterthwaite df of each variance, under the model's own covariance."""
        whitened = gradients[:, : self.coefficient_count] @ self.whitening.T
        identity, df = np.eye(len(self.leverages)), np.empty(len(gradients))
        for rows in split_rows(len(gradients), 1000):
            inflated = np.moveaxis(self.inflations @ whitened[rows].T, -1, 0)
            absorbed = np.matvec(self.leverages, inflated)
            gram = identity * np.vecdot(inflated, absorbed)[..., None] - absorbed @ absorbed.mT
            with np.errstate(invalid="ignore"):
                df[rows] = np.linalg.trace(gram) ** 2 / np.square(gram).sum(axis=(1, 2))
        return np.maximum(np.nan_to_num(df, nan=len(identity) - 1), 1)

    def compute_denominator_df(self, contrasts: Array) -> tuple[float, float]:
        """Several coefficients get Hotelling's T-squared, on the harmonic mean of their df."""
        count, whitened = len(contrasts), contrasts[:, : self.coefficient_count] @ self.whitening.T
        axes = np.linalg.eigh(whitened @ whitened.T).eigenvectors
        df = 1 / np.mean(1 / self.compute_each_df(axes.T @ contrasts))
        if df - count + 1 <= 0:
            raise NotApplicableError(
                f"method='cr2' cannot test {count} coefficients on {df:.3g} degrees of freedom."
            )
        return float(df - count + 1), float((df - count + 1) / df)

    def _compute_scores(self, coefficients: Array) -> Array:
        """Return the score of each cluster at these coefficients."""
        calibration = self.fit.calibration
        assert isinstance(calibration, EmpiricalCalibration)
        scores = self.fit.likelihood.compute_scores(
            np.append(coefficients, self.fit.x[self.coefficient_count :])
        )
        codes = calibration.clusters
        return (
            np.array(scores)
            if codes is None
            else make_group_sum_matrix(codes, codes.max() + 1) @ scores
        )


def run_cr2_test(
    fit: FitState, constraints: Constraints, alternative: str, *, given: Any = None
) -> Test:
    """Run the CR2 test of coefficients."""
    return fit.get_or_build(BiasReducedWald).test(constraints, alternative, given)


def compute_cr2_intervals(fit: FitState, targets: list[Quantity], level: float) -> pd.DataFrame:
    """Return CR2 t intervals of coefficients."""
    return fit.get_or_build(BiasReducedWald).compute_intervals(targets, level)
