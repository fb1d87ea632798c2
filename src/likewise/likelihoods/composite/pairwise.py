"""The pairwise likelihood of independent replicates, from margins and a bivariate density."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from likewise.likelihoods.composite.base import Composite, hash_components
from likewise.likelihoods.composite.margins import Margins, StandardizedMargins
from likewise.likelihoods.composite.variability import (
    VariabilityEstimator,
    make_replicate_estimator,
    make_simulation_estimator,
)
from likewise.numerics.arrays import Array, split_rows
from likewise.numerics.differences import approximate_jacobian
from likewise.numerics.optimize import Evaluation
from likewise.numerics.parallel import map_chunks
from likewise.numerics.parameters import Parameters

#: Takes the standardised values (e, pairs) of the first and second members, their dependence
#: parameter, and whether the margins are estimated. Returns the log density, and its gradient
#: (2e + 1, pairs) and Hessian in those arguments; with fixed margins, in the last argument only.
PairDensity = Callable[[Array, Array, Array, bool], tuple[Array, Array, Array]]
#: Maps m coordinates to the dependence parameter of K kinds of pair, and its Jacobian (m, K).
DependenceFunction = Callable[[Array], tuple[Array, Array]]

_CHUNK_SIZE = 8192


@dataclass(frozen=True)
class Pairs:
    """Row indices (2, pairs), sorted by their consecutive integer `kinds`."""

    members: Array
    kinds: Array
    #: The replicate of each row.
    groups: Array
    weights: Array | None = None

    @cached_property
    def counts(self) -> Array:
        """The total weight of the pairs that each row is in."""
        rows = len(self.groups)
        return np.sum([np.bincount(side, self.weights, rows) for side in self.members], axis=0)


class _PairwiseTerms(NamedTuple):
    evaluation: Evaluation
    #: The score from each row's margin (p, rows), and the derivative in each pair's dependence.
    margin_scores: Array
    dependence_gradients: Array


class Pairwise(Composite):
    """The working vector has the coordinates of the margins, followed by those of dependence."""

    method = "pairwise"
    # Newton's last step would be lost in the rounding of so many terms.
    tolerance = 1e-5

    def __init__(
        self,
        parameters: Parameters,
        start: Array,
        pairs: Pairs,
        margins: Margins,
        pair_density: PairDensity,
        dependence: DependenceFunction,
    ) -> None:
        self.parameters, self.start, self.pairs = parameters, start, pairs
        self.margins, self.pair_density, self.dependence_function = (
            margins,
            pair_density,
            dependence,
        )
        self.replicate_count = int(pairs.groups.max()) + 1
        self.is_expensive = len(pairs.kinds) * parameters.size > 50_000
        self._cached_terms: tuple[bytes, _PairwiseTerms] | None = None

    def set_fingerprint(self, response: Array) -> None:
        weights = self.pairs.weights
        self.component_fingerprint = hash_components(
            response[self.pairs.members], 1 if weights is None else weights
        )

    def get_variability_factories(
        self, draw: Callable[[Array, np.random.Generator], Margins], seed: int | None
    ) -> dict[str, Callable[[], VariabilityEstimator]]:
        """Return factories of estimators of J. `draw(x, rng)` gives simulated margins."""

        def simulate_scores(
            x: Array, n: int, rng: np.random.Generator
        ) -> Iterator[tuple[Array, Array]]:
            for _ in range(n):
                other = copy(self)
                other.margins, other._cached_terms = draw(x, rng), None
                yield np.asarray(other.evaluate(x).curvature), other.compute_scores(x)

        return {
            "replicates": partial(
                make_replicate_estimator, self.compute_scores, self.replicate_count
            ),
            "simulation": partial(
                make_simulation_estimator, simulate_scores, seed, self.replicate_count, 400
            ),
        }

    def get_starts(self) -> Array:
        return self.start[None]

    def evaluate(self, x: Array) -> Evaluation:
        return self._get_terms(x).evaluation

    def compute_scores(self, x: Array) -> Array:
        terms, pairs = self._get_terms(x), self.pairs
        dependence_jacobian = self.dependence_function(x[self.margins.size :])[1]
        indices = pairs.groups[pairs.members[0]], pairs.kinds
        gradients = sparse.coo_array(
            (terms.dependence_gradients, indices),
            (self.replicate_count, dependence_jacobian.shape[1]),
        )
        margin_scores = [np.bincount(pairs.groups, row) for row in terms.margin_scores]
        return np.column_stack([*margin_scores, gradients @ dependence_jacobian.T])

    def get_unit_indices(self) -> Array:
        return self.pairs.groups

    def _get_terms(self, x: Array) -> _PairwiseTerms:
        if self._cached_terms is None or self._cached_terms[0] != x.tobytes():
            with np.errstate(all="ignore"):
                self._cached_terms = x.tobytes(), self._compute_terms(x)
        return self._cached_terms[1]

    def _compute_terms(self, x: Array) -> _PairwiseTerms:
        pairs, p = self.pairs, self.margins.size
        standardized, (dependence, dependence_jacobian) = (
            self.margins.evaluate(x),
            self.dependence_function(x[p:]),
        )
        rows, value = len(pairs.groups), pairs.counts @ standardized.values[-1]
        if not np.isfinite(value) or np.isnan(dependence).any():
            impossible = Evaluation.make_infeasible(x)
            return _PairwiseTerms(impossible, np.zeros((p, rows)), np.zeros(len(pairs.kinds)))
        evaluate_chunk = partial(
            self._evaluate_chunk, standardized, dependence, dependence_jacobian
        )
        values, chunk_gradients, hessians = zip(
            *map_chunks(evaluate_chunk, split_rows(len(pairs.kinds), _CHUNK_SIZE)), strict=True
        )
        value, gradients, hessian = (
            value + sum(values),
            np.hstack(chunk_gradients),
            np.sum(hessians, axis=0),
        )
        margin_scores = np.empty((0, rows))
        if p:
            member_gradients = zip(*np.split(gradients[:-1], 2), strict=True)
            row_gradients = [
                np.bincount(pairs.members.ravel(), np.append(*e), rows) for e in member_gradients
            ]
            value_gradients = np.vstack([*row_gradients, pairs.counts])
            margin_scores = np.einsum("er,epr->pr", value_gradients, standardized.jacobian)
            hessian[:p, :p] += self.margins.compute_weighted_hessian(x, value_gradients)
        kind_gradients = np.bincount(pairs.kinds, gradients[-1])
        # With too few kinds the maximum is a ridge, where this term is rounding that would hide it.
        if len(kind_gradients) >= len(dependence_jacobian):
            hessian[p:, p:] += compute_dependence_hessian(
                self.dependence_function, kind_gradients, x, self.parameters, p
            )
        gradient = np.append(margin_scores.sum(axis=1), dependence_jacobian @ kind_gradients)
        is_finite = np.isfinite(value) and np.isfinite(hessian).all()
        evaluation = Evaluation(float(value) if is_finite else -np.inf, gradient, -hessian)
        return _PairwiseTerms(evaluation, margin_scores, gradients[-1])

    def _evaluate_chunk(
        self,
        standardized: StandardizedMargins,
        dependence: Array,
        dependence_jacobian: Array,
        chunk: slice,
    ) -> tuple[float, Array, Array]:
        """Return a chunk's value, its gradients in the density's arguments, and a Hessian.

        The Hessian treats those arguments as linear in the working vector.
        """
        pairs, p = self.pairs, self.margins.size
        members, kinds = pairs.members[:, chunk], pairs.kinds[chunk]
        first, second = (standardized.values[:-1].take(side, axis=1) for side in members)
        value, gradients, hessians = self.pair_density(first, second, dependence[kinds], p > 0)
        if not p:
            gradients, hessians = gradients[-1:], hessians[-1:, -1:]
        if pairs.weights is not None:
            value, gradients, hessians = (
                part * pairs.weights[chunk] for part in (value, gradients, hessians)
            )
        segment_starts = np.flatnonzero(np.diff(kinds, prepend=-1))
        dependence_jacobian = dependence_jacobian[:, kinds[0] : kinds[-1] + 1]
        hessian = np.zeros((p + len(dependence_jacobian),) * 2)
        hessian[p:, p:] = (
            dependence_jacobian
            * np.add.reduceat(hessians[-1, -1], segment_starts)
            @ dependence_jacobian.T
        )
        if p:
            margin_jacobian = np.vstack(
                [standardized.jacobian[:-1].take(side, axis=2) for side in members]
            )
            hessian_products = np.einsum("abn,bpn->apn", hessians[:, :-1], margin_jacobian)
            hessian[:p, :p] = (margin_jacobian @ hessian_products[:-1].mT).sum(axis=0)
            hessian[:p, p:] = (
                np.add.reduceat(hessian_products[-1], segment_starts, axis=1)
                @ dependence_jacobian.T
            )
            hessian[p:, :p] = hessian[:p, p:].T
        return value.sum(), gradients, hessian


def compute_dependence_hessian(
    dependence: DependenceFunction,
    gradients: Array,
    x: Array,
    parameters: Parameters,
    start_index: int,
) -> Array:
    """Return the Hessian of `gradients @ dependence` in the coordinates from `start_index` on."""
    bounds = parameters.lower[start_index:], parameters.upper[start_index:]
    hessian = approximate_jacobian(
        lambda coordinates: dependence(coordinates)[1] @ gradients, x[start_index:], 1e-5, *bounds
    )
    return (hessian + hessian.T) / 2
