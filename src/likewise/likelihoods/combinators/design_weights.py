"""Any weighted likelihood, with the variance of its score taken from the survey design."""

from collections.abc import Callable

from likewise.data.survey.structure import Survey
from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.combinators.replicate_refits import compute_replicate_variability
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, Objective


def normalize_weights(survey: Survey, rows: Array) -> Array:
    """Return the weights of `rows`, scaled to a mean of 1."""
    weights = survey.weights[rows]
    return weights / weights.mean()


class DesignWeightedLikelihood(Likelihood):
    """`inner` has weights with mean 1, and its `scores` has one entry for each of `rows`.

    `refits` returns the objective for a batch of weights (replicates, rows) and an approximate
    curvature. If it is given, the model is refitted for each replicate; otherwise the replicate
    weights only total the scores.
    """

    calibration_point = "estimate"

    def __init__(
        self,
        inner: Likelihood,
        survey: Survey,
        rows: Array,
        residual_df: float,
        refits: Callable[[Array, Array], Objective] | None = None,
    ) -> None:
        self.inner, self.survey, self.rows, self.make_replicate_objective = (
            inner,
            survey,
            rows,
            refits,
        )
        self.parameters, self.residual_df = inner.parameters, residual_df
        self.kind = "empirical" if inner.kind == "empirical" else "weighted"
        self.method, self.component_fingerprint = (
            inner.method,
            (inner.kind, inner.component_fingerprint),
        )
        self.has_exact_curvature, self.tolerance = inner.has_exact_curvature, inner.tolerance
        self.is_expensive, self.impossible_null_message = (
            inner.is_expensive,
            inner.impossible_null_message,
        )
        self._failures: dict[bytes, int] = {}

    def compute_variability(self, x: Array) -> Array:
        scores, replicates = self.inner.compute_scores(x), self.survey.replicates
        if replicates is None or self.make_replicate_objective is None:
            return self.compute_total_covariance(scores)
        weights = self.survey.weights[self.rows]
        variability, self._failures[x.tobytes()] = compute_replicate_variability(
            self.inner,
            x,
            scores.T / weights,
            weights,
            replicates,
            self.rows,
            self.make_replicate_objective,
        )
        return variability

    def compute_total_covariance(self, scores: Array) -> Array:
        """Return the design covariance of the column totals of the already weighted `scores`."""
        return self.survey.compute_variance(scores.T, self.rows)

    def get_notes(self, x: Array) -> list[str]:
        notes = self.inner.get_notes(x)
        if failures := self._failures.get(x.tobytes()):
            note = (
                f"{failures} of the replicates have no finite estimate, as when a rare level drops "
                "out. One Newton step from the estimate stands in for each."
            )
            return [*notes, note]
        return notes

    def get_starts(self) -> Array:
        return self.inner.get_starts()

    def get_constrained_starts(self) -> Array:
        return self.inner.get_constrained_starts()

    def evaluate(self, x: Array) -> Evaluation:
        return self.inner.evaluate(x)

    def compute_value(self, x: Array) -> float:
        return self.inner.compute_value(x)

    def compute_information(self, x: Array) -> Array:
        return self.inner.compute_information(x)

    def compute_sensitivity(self, x: Array) -> Array | None:
        return self.inner.compute_sensitivity(x)

    def estimate_error(self, x: Array) -> float:
        return self.inner.estimate_error(x)

    def find_separation_direction(self, x: Array) -> Array | None:
        return self.inner.find_separation_direction(x)

    def get_boundary_warnings(self, x: Array) -> list[str]:
        return self.inner.get_boundary_warnings(x)
