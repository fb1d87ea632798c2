"""The composite likelihood of user-defined components, and its score variance estimators."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from likewise.errors import NotApplicableError, TooLargeError
from likewise.likelihoods.composite import traces
from likewise.likelihoods.composite.base import Composite, hash_components, rank_variability_methods
from likewise.likelihoods.composite.variability import (
    VariabilityEstimator,
    make_exact_estimator,
    make_replicate_estimator,
    make_simulation_estimator,
    make_window_estimator,
)
from likewise.models.custom.composite.base import ComponentModel
from likewise.models.custom.likelihood import LikelihoodSurface
from likewise.numerics.arrays import Array
from likewise.numerics.grouping import make_group_sum_matrix
from likewise.numerics.optimize import Evaluation
from likewise.numerics.parallel import make_rng

_MAX_SCORE_COUNT = 2000


class ComponentLikelihood(Composite):
    """The weighted sum of a user's function over the components."""

    method = "composite"

    def __init__(self, model: ComponentModel, seed: int | None) -> None:
        self.model, self.parameters, self.seed = model, model.parameters, seed
        self.replicate_count = count = int(model.groups.max()) + 1
        self.component_fingerprint = self._compute_fingerprint()
        estimators: dict[str, Callable[[], VariabilityEstimator]] = {}
        if count > 1:
            estimators["replicates"] = partial(make_replicate_estimator, self.compute_scores, count)
        if model.replicate_batches is not None:
            estimators["exact"] = partial(make_exact_estimator, self._compute_godambe_matrices)
        if model.replicate_batches is not None or model.simulator is not None:
            estimators["simulation"] = partial(
                make_simulation_estimator, self._simulate_scores, seed, count
            )
        if model.points is not None:
            width = model.options["window"]
            estimators["windows"] = partial(
                make_window_estimator, self.compute_term_scores, model.points, width
            )
        self.select_variability(
            model.options["variability"],
            rank_variability_methods(estimators, count, self.parameters.size),
        )

    @cached_property
    def _surface(self) -> LikelihoodSurface:
        return self.model.make_surface(self.model.start)

    def get_starts(self) -> Array:
        return self.model.start[None]

    def evaluate(self, x: Array) -> Evaluation:
        return self._surface.evaluate(x)

    def compute_term_scores(self, x: Array, response: Array | None = None) -> Array:
        """Return the gradient of each weighted component, shape (components, p)."""
        model, transform = self.model, self.model.transform
        site_values = model.response if response is None else model.response_layout.split(response)
        jacobian = model.program.density.run(
            _differentiate_terms, transform.move_off_bounds(transform.to_theta(x)), site_values
        )
        return jacobian.reshape(-1, len(x)) @ transform.compute_derivatives(x)[0]

    def compute_scores(self, x: Array) -> Array:
        if self.replicate_count < 2:
            self.raise_unsupported("independent replicates")
        return make_group_sum_matrix(self.model.groups) @ self.compute_term_scores(x)

    def get_unit_indices(self) -> Array:
        if self.model.layout is None:
            self.raise_unsupported("components made of the rows of a table")
        return self.model.layout.groups

    def compute_component_covariance(self, x: Array) -> Array:
        """Return the covariance (K, p, K, p) of the scores of the K component patterns.

        It is summed over replicates.
        """
        model, (codes, patterns) = self.model, self.model.patterns
        size = len(patterns) * len(x)
        entries = size * sum(b.size * len(b) for b in model.replicate_batches or [])
        if size > _MAX_SCORE_COUNT or entries > 2 * traces.MAX_ENTRIES:
            raise TooLargeError(
                f"{len(patterns):,} components with {len(x)} parameters are too many for "
                "optimal_weights(). Compare rules for the weights with efficiency()."
            )
        if model.replicate_batches is not None:
            total = sum(
                self._compute_exact_covariance(*batch_moments)
                for batch_moments in model.iter_moments(x)
            )
            return np.reshape(total, (len(patterns), len(x)) * 2)
        cells = model.groups * len(patterns) + codes
        # Optimal weights overfit a covariance matrix that is estimated from too few replicates.
        required_count, responses = 50 * size, [None]
        if model.simulator is not None:
            responses = list(
                model.simulate(
                    x, -(-max(required_count, 5000) // self.replicate_count), make_rng(self.seed)
                )
            )
        elif self.replicate_count < required_count:
            raise NotApplicableError(
                f"optimal_weights() requires simulate=, or {required_count:,} replicates; "
                f"got {self.replicate_count}."
            )
        total = np.zeros((size, size))
        for y in responses:
            scores = make_group_sum_matrix(
                cells, self.replicate_count * len(patterns)
            ) @ self.compute_term_scores(x, y)
            total += scores.reshape(-1, size).T @ scores.reshape(-1, size)
        return total.reshape((len(patterns), len(x)) * 2) / len(responses)

    def _compute_exact_covariance(self, batch: Array, moments: traces.GaussianMoments) -> Array:
        forms = []
        for members, codes in self._split_by_batch(self.model.patterns[0]):
            inside, vectors, indices = traces.locate_components(batch, members, self.model.nobs)
            for code in np.unique(codes):
                is_pattern = codes[inside] == code
                part = vectors[is_pattern], indices[:, is_pattern], np.ones(is_pattern.sum())
                forms.append(traces.build_score_forms(moments, [part]))
        return traces.compute_form_covariance(
            moments, traces.ScoreForms(*map(np.concatenate, zip(*forms, strict=True)))
        )

    def _compute_godambe_matrices(self, x: Array) -> tuple[Array, Array]:
        model = self.model
        return traces.compute_godambe_matrices(
            model.iter_moments(x), self._split_by_batch(model.weights), model.nobs
        )

    def _split_by_batch(self, values: Array) -> list[tuple[Array, Array]]:
        assert self.model.layout is not None
        members = self.model.layout.members
        ends = np.cumsum([batch.shape[1] for batch in members])
        return list(zip(members, np.split(values, ends[:-1]), strict=True))

    def _simulate_scores(
        self, x: Array, n: int, rng: np.random.Generator
    ) -> Iterator[tuple[Array, Array]]:
        model, size = self.model, max(1, 1_000_000 // self.model.nobs)
        for first in range(0, n, size):
            responses = model.simulate(x, min(size, n - first), rng)
            points = np.tile(x, (len(responses), 1))
            evaluation = self._surface.evaluate_replicates(
                points, model.response_layout.split(responses, 1)
            )
            for y, curvature in zip(responses, np.asarray(evaluation.curvature), strict=True):
                yield (
                    curvature,
                    make_group_sum_matrix(model.groups) @ self.compute_term_scores(x, y),
                )

    def _compute_fingerprint(self) -> object:
        model = self.model
        if model.layout is None:
            return model.shape, hash_components(np.empty((0, len(model.weights))), model.weights)
        rows = model.observations.rows
        return sorted(hash_components(rows[m], w) for m, w in self._split_by_batch(model.weights))


def _differentiate_terms(function: Callable[..., Any], theta: Any, response: Any) -> Any:
    return jax.jacfwd(lambda t: function(t, np.zeros(0), response).terms["loglik"])(theta)
