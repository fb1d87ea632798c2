"""Log-likelihoods that are sums over the partitions of a table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.combinators.partition_totals import PartitionTotals
from likewise.likelihoods.independent.likelihood import count_boundary_rows, make_boundary_warnings
from likewise.likelihoods.independent.observations import ObservationModel
from likewise.likelihoods.independent.separation import (
    build_sign_constraints,
    solve_sign_constraints,
)
from likewise.likelihoods.latent_gaussian.linear_mixed import block_diagonalize_information
from likewise.likelihoods.marginal.laplace import ApproximationError, Laplace
from likewise.numerics.arrays import Array
from likewise.numerics.differences import approximate_jacobian
from likewise.numerics.optimize import Evaluation, maximize, vectorize_objective
from likewise.numerics.parameters import Parameters
from likewise.numerics.reference_distributions import LOG_2PI

#: The maximum number of rows that each chunk reports as violating a separating direction.
_MAX_VIOLATIONS = 20


@dataclass(frozen=True)
class Pilot:
    """The model of an in-memory subsample, which defines the coordinates and starting values."""

    parameters: Parameters
    #: The subsample's likelihood by the same method, without REML.
    likelihood: Likelihood
    #: Builds the subsample's default likelihood, with REML if the model has it.
    make_default_likelihood: Callable[[], Likelihood]
    observation_model: ObservationModel
    #: The indices of the coordinates of `observation_model` in the working vector.
    fixed_effect_indices: Array
    has_latents: bool
    #: Maps a linear predictor to the working coefficients that best reproduce it.
    project_predictor: Callable[[Array], Array]

    @property
    def coefficient_count(self) -> int:
        return len(self.observation_model.coefficient_basis)


class PartitionedLikelihood(Likelihood):
    """The sum of the log-likelihoods of all partitions."""

    is_expensive = True

    def __init__(self, pilot: Pilot, partition_totals: PartitionTotals, method: str) -> None:
        self.pilot, self.partition_totals, self.method = pilot, partition_totals, method
        self.parameters = pilot.parameters
        self.has_exact_curvature = self.pilot.likelihood.has_exact_curvature
        self.tolerance = 1e-3 if pilot.has_latents else 1e-5
        if (
            partition_totals.is_detached
        ):  # A loaded fit knows the totals only at its estimate, and stays there.
            self.tolerance = np.inf

    def sum_terms(
        self, name: str, x: Array, terms: Callable[[Any], Sequence[Any]]
    ) -> Sequence[Any]:
        method = self.method
        return self.partition_totals.sum_terms(
            f"{method} {name}", x, lambda m: terms(m.likelihood(method))
        )

    @cached_property
    def _starts(self) -> Array:
        """The pilot's maximum, which saves passes, unless on a bound or of zero likelihood."""
        starts, bounds = (
            self.pilot.likelihood.get_starts(),
            (self.parameters.lower, self.parameters.upper),
        )
        objective = vectorize_objective(self.pilot.likelihood.evaluate)
        pilot_maximum = maximize(
            objective, starts, *bounds, tolerance=0.5, max_iterations=10, max_step=2
        )
        is_interior = ((pilot_maximum.x > bounds[0]) & (pilot_maximum.x < bounds[1])).all(
            axis=1
        ) & pilot_maximum.converged
        intercept_only = starts.copy()
        eta = self.pilot.observation_model.mean.values(starts[0, self.pilot.fixed_effect_indices])
        intercept_only[:, : self.pilot.coefficient_count] = self.pilot.project_predictor(
            np.full_like(eta, eta.mean())
        )
        candidates = np.where(is_interior[:, None], pilot_maximum.x, starts), starts, intercept_only
        return next(
            (points for points in candidates if np.isfinite(self.compute_value(points[0]))), starts
        )

    def get_starts(self) -> Array:
        return self._starts

    def evaluate(self, x: Array) -> Evaluation:
        value, gradient, curvature = self.sum_terms(
            "value", x, lambda likelihood: likelihood.evaluate(x)
        )
        return Evaluation(float(value), gradient.copy(), curvature.copy())

    def compute_information(self, x: Array) -> Array:
        if self.has_exact_curvature:
            return super().compute_information(x)
        return self.sum_terms(
            "information", x, lambda likelihood: [likelihood.compute_information(x)]
        )[0].copy()

    def compute_scores(self, x: Array) -> Array:
        """Return 2p rows whose cross-product equals that of the scores of all units."""

        def compute_cross_product(likelihood: Likelihood) -> list[Array]:
            scores, counts = likelihood.compute_scores(x), likelihood.get_frequencies()
            return [scores.T @ (scores if counts is None else scores / counts[:, None])]

        eigenvalues, eigenvectors = np.linalg.eigh(
            self.sum_terms("scores", x, compute_cross_product)[0]
        )
        root = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0) / 2)).T
        return np.vstack([root, -root])

    def get_boundary_warnings(self, x: Array) -> list[str]:
        if self.pilot.observation_model.family.predictor_bounds is None or self.pilot.has_latents:
            return []
        (count,) = self.partition_totals.sum_terms(
            "edges", x, lambda model: [count_boundary_rows(model.fixed, x)]
        )
        return make_boundary_warnings(self.pilot.observation_model, count)

    def find_separation_direction(self, x: Array) -> Array | None:
        """Find a separating direction, adding violating rows to the pilot's constraints until none
        is left.
        """
        direction, indices = np.zeros(len(x)), self.pilot.fixed_effect_indices
        for k, (columns, inequalities, equalities) in enumerate(
            build_sign_constraints(self.pilot.observation_model)
        ):
            while (trial := solve_sign_constraints(inequalities, equalities)).any():
                violations = self.partition_totals.map_models(
                    lambda model, k=k, d=trial: _find_violating_rows(model.fixed, k, d)  # type: ignore[misc]
                )
                new_inequalities, new_equalities = map(np.vstack, zip(*violations, strict=True))
                if not len(new_inequalities) + len(new_equalities):
                    break
                inequalities, equalities = (
                    np.vstack([inequalities, new_inequalities]),
                    np.vstack([equalities, new_equalities]),
                )
            direction[indices[columns]] = trial
        return direction if direction.any() else None


def _find_violating_rows(fixed: ObservationModel, k: int, direction: Array) -> tuple[Array, Array]:
    def select_violations(rows: Array, violation: Array) -> Array:
        indices = np.argsort(-violation)[:_MAX_VIOLATIONS]
        return rows[indices[violation[indices] > 1e-6 * np.linalg.norm(rows[indices], axis=1)]]

    _, inequalities, equalities = build_sign_constraints(fixed)[k]
    return select_violations(inequalities, -(inequalities @ direction)), select_violations(
        equalities, np.abs(equalities @ direction)
    )


class PartitionedQuadrature(PartitionedLikelihood):
    """Also sums the quadrature errors and collects the notes of the chunks."""

    def _collect_errors_and_notes(self, x: Array) -> Sequence[Any]:
        return self.sum_terms(
            "accuracy",
            x,
            lambda likelihood: [likelihood.estimate_error(x), likelihood.get_notes(x)],
        )

    def estimate_error(self, x: Array) -> float:
        return self._collect_errors_and_notes(x)[0]

    def get_notes(self, x: Array) -> list[str]:
        return [
            f"In one partition of the data: {note}"
            for note in self._collect_errors_and_notes(x)[1][:1]
        ]


class PartitionedLaplace(PartitionedLikelihood, Laplace):
    """Also sums the error of the Laplace approximation over the chunks."""

    def measure_error(self, x: Array) -> ApproximationError | None:
        error = ApproximationError(
            *self.sum_terms(
                "gap",
                x,
                lambda likelihood: (
                    likelihood.get_approximation_error(x) or ApproximationError(np.nan, 0 * x)
                ),
            )
        )
        return None if np.isnan(error.value) else error


class PartitionedREML(PartitionedLikelihood):
    """REML is the likelihood with `-log det(X' inv(V) X) / 2` added, and that matrix is a sum."""

    kind = "restricted"

    @cached_property
    def _coordinate_indices(self) -> tuple[Array, Array]:
        count = self.pilot.coefficient_count
        return np.arange(count), np.arange(count, self.parameters.size)

    def _differentiate(self, function: Callable[[Array], Array], x: Array, step: float) -> Array:
        return _differentiate_in_variances(
            function, x, self._coordinate_indices[1], self.parameters, step
        )

    def _compute_reml_term(self, x: Array) -> Evaluation:
        (mean_indices, variance_indices), parameters = self._coordinate_indices, self.parameters

        def terms(likelihood: Any) -> list[Array]:
            def gram(point: Array) -> Array:
                return likelihood.approximate(point).compute_coefficient_curvature()[
                    np.ix_(mean_indices, mean_indices)
                ]

            return [
                gram(x),
                _differentiate_in_variances(gram, x, variance_indices, parameters, 1e-4),
            ]

        gram, gram_derivatives = self.sum_terms("restriction", x, terms)
        basis, gradient = self.pilot.observation_model.coefficient_basis, np.zeros(len(x))
        gradient[variance_indices] = (
            -np.einsum("ij,ijk->k", np.linalg.inv(gram), gram_derivatives) / 2
        )
        value = (len(mean_indices) * LOG_2PI - np.linalg.slogdet(gram).logabsdet) / 2
        return Evaluation(value + np.linalg.slogdet(basis).logabsdet, gradient)

    def evaluate(self, x: Array) -> Evaluation:
        value, gradient, curvature = super().evaluate(x)
        reml_term = self._compute_reml_term(x) if np.isfinite(value) else Evaluation(0.0, 0 * x)
        return Evaluation(value + reml_term.value, gradient + reml_term.gradient, curvature)

    def compute_information(self, x: Array) -> Array:
        information, (mean_indices, variance_indices) = (
            super().compute_information(x),
            self._coordinate_indices,
        )

        def compute_hessian() -> list[Array]:
            return [
                self._differentiate(
                    lambda point: self._compute_reml_term(point).gradient[variance_indices], x, 1e-3
                )
            ]

        (hessian,) = self.partition_totals.get_or_compute("bending", x, compute_hessian)
        information[np.ix_(variance_indices, variance_indices)] -= (hessian + hessian.T) / 2
        return (
            block_diagonalize_information(information, mean_indices, variance_indices)
            if len(mean_indices)
            else information
        )

    def compute_scores(self, x: Array) -> Array:
        return self.pilot.make_default_likelihood().compute_scores(x)


def _differentiate_in_variances(
    function: Callable[[Array], Array],
    x: Array,
    indices: Array,
    parameters: Parameters,
    step: float,
) -> Array:
    """Return the Jacobian of `function` in the trailing coordinates `indices`."""
    bounds = parameters.lower[indices], parameters.upper[indices]
    return approximate_jacobian(
        lambda v: function(np.append(x[: indices[0]], v)), x[indices], step, *bounds
    )


class PartitionedDesignLikelihood(PartitionedLikelihood):
    """Takes the variance of the score from a survey design."""

    kind, calibration_point, component_fingerprint = "weighted", "estimate", ("full", None)
    #: The variance of the totals of any values, as `Sampling.variance` gives it.
    variance: Callable[[Any, Any], Array]

    def compute_variability(self, x: Array) -> Array:
        models = self.partition_totals.make_chunk_models

        def scores(table: Any) -> Any:
            return ((model.table, model.likelihood().compute_scores(x)) for model in models(table))

        def compute() -> list[Array]:
            partitions = self.partition_totals.partitions
            return [self.variance(partitions, scores)]

        return self.partition_totals.get_or_compute("variability", x, compute)[0].copy()
