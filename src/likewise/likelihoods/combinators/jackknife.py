"""A design variance that allows for influential clusters, and its degrees of freedom."""

from functools import cached_property

import numpy as np

from likewise.data.survey.structure import Survey
from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.combinators.design_weights import DesignWeightedLikelihood
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import maximize, vectorize_objective

#: A cluster's leverage is capped, so that one which alone determines a parameter stays finite.
_MAX_LEVERAGE = 0.75
#: With more cells than this in the clusters' information matrices, leverage is taken as zero.
_MAX_CELLS = 20_000_000
_DIFFERENCE_STEP = 1e-4


class JackknifedDesign(DesignWeightedLikelihood):
    """Each cluster's score is scaled to one Newton step of the fit that leaves that cluster out.

    The linearised variance is too small when a few clusters carry much of the weight, and it is
    then less stable than its nominal degrees of freedom say. With `estimate_df`, `residual_df`
    is at most Satterthwaite's, with one degree of freedom for each cluster's term in a variance,
    averaged over the parameters.
    """

    def __init__(
        self, inner: Likelihood, survey: Survey, rows: Array, residual_df: float, estimate_df: bool
    ) -> None:
        super().__init__(inner, survey, rows, residual_df)
        self.estimate_df = estimate_df
        #: The first point given to `compute_variability`, which is usually the maximum, and its
        #: terms.
        self._first_evaluation: tuple[Array, Array, Array] | None = None

    @property
    def residual_df(self) -> float:
        return min(self._design_df, self._effective_df) if self.estimate_df else self._design_df

    @residual_df.setter
    def residual_df(self, value: float) -> None:
        self._design_df = value

    def compute_variability(self, x: Array) -> Array:
        deviations = self._compute_deviations(x)[0]
        return deviations @ deviations.T

    @cached_property
    def _effective_df(self) -> float:
        """Satterthwaite's df at the unrestricted maximum, which all tests of one model share."""
        starts = (
            self.get_starts()[:1]
            if self._first_evaluation is None
            else self._first_evaluation[0][None]
        )
        bounds = self.parameters.lower, self.parameters.upper
        with np.errstate(all="ignore"):
            objective = vectorize_objective(self.evaluate)
            x = maximize(objective, starts, *bounds, tolerance=1e-3, secant=True).x[0]
            deviations, inverse = self._compute_deviations(x)
            squares = (self.parameters.jacobian(x) @ inverse @ deviations) ** 2
            df = squares.sum(axis=1) ** 2 / (squares**2).sum(axis=1)
        defined = df[np.isfinite(df)]
        return float(np.round(defined.mean(), 1)) if len(defined) else np.inf

    def _compute_deviations(self, x: Array) -> tuple[Array, Array]:
        """Return D, such that D @ D.T is J, and the pseudo-inverse of the information."""
        if self._first_evaluation is not None and np.array_equal(x, self._first_evaluation[0]):
            return self._first_evaluation[1:]
        deviations = self.survey.compute_deviations(self.inner.compute_scores(x).T, self.rows)
        scales = self._get_deletion_scales()
        is_affordable = len(scales) * len(x) ** 2 <= _MAX_CELLS
        gradient, gradient_derivatives, changes = self.inner.evaluate(x).gradient, [], []
        steps = np.where(x + _DIFFERENCE_STEP > self.parameters.upper, -1, 1) * _DIFFERENCE_STEP
        for step, shifted in zip(steps, x + np.diag(steps), strict=True):
            gradient_derivatives.append((gradient - self.inner.evaluate(shifted).gradient) / step)
            if is_affordable:
                shifted_deviations = self.survey.compute_deviations(
                    self.inner.compute_scores(shifted).T, self.rows
                )
                changes.append((deviations - shifted_deviations)[:, : len(scales)] * scales / step)
        information = np.nan_to_num(np.array(gradient_derivatives))
        values, vectors = np.linalg.eigh((information + information.T) / 2)
        is_positive = values > 1e-8 * np.abs(values).max()
        root, inverse_root = (
            vectors[:, is_positive] * values[is_positive] ** power for power in (0.5, -0.5)
        )
        if is_affordable and np.isfinite(changes).all():
            leverage = inverse_root.T @ np.transpose(changes, (2, 0, 1)) @ inverse_root
            leverages, eigenvectors = np.linalg.eigh((leverage + leverage.mT) / 2)
            whitened = np.vecmat(deviations[:, : len(scales)].T @ inverse_root, eigenvectors)
            inflation = 1 / (1 - np.minimum(leverages, _MAX_LEVERAGE)) - 1
            deviations[:, : len(scales)] += root @ np.matvec(eigenvectors, inflation * whitened).T
        result = deviations, inverse_root @ inverse_root.T
        self._first_evaluation = self._first_evaluation or (x.copy(), *result)
        return result

    def _get_deletion_scales(self) -> Array:
        """Return the factors that turn a deviation into what its PSU or replicate removes."""
        if (replicates := self.survey.replicates) is not None:
            return -1 / np.sqrt(np.where(replicates.scales > 0, replicates.scales, np.inf))
        stage = self.survey.stages[0]
        return np.sqrt(stage.sizes / np.maximum(stage.sizes - 1, 1))[stage.strata]
