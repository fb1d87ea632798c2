"""The pairwise likelihood of a latent field: a bivariate integral for each pair of rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from likewise.distributions.derivatives import Partials
from likewise.distributions.kernels.space import find_distinct_points
from likewise.likelihoods.composite.base import Composite
from likewise.likelihoods.composite.interpolation import interpolate_variability
from likewise.likelihoods.composite.variability import (
    make_simulation_estimator,
    make_window_estimator,
)
from likewise.likelihoods.gaussian_process.covariance import Covariance
from likewise.likelihoods.gaussian_process.options import VariabilityOptions
from likewise.likelihoods.gaussian_process.pairs import Pairs
from likewise.likelihoods.independent.observations import ObservationModel
from likewise.likelihoods.latent_gaussian.modes import LatentGaussianModel
from likewise.likelihoods.marginal.quadrature_rules import (
    NODE_COUNTS,
    get_rule,
    logsumexp_and_softmax,
)
from likewise.numerics.arrays import Array, split_rows
from likewise.numerics.optimize import Evaluation, maximize
from likewise.numerics.parallel import map_chunks
from likewise.numerics.parameters import Parameters
from likewise.numerics.reference_distributions import LOG_2PI

_NODES_PER_CHUNK = 40_000
_MAX_LEVEL, _MIN_SIMULATION_LEVEL = 6, 1
#: Nodes are added until the estimates move by less than this many standard errors.
_REFINEMENT_TOLERANCE = 0.003
#: The score is simulated on about this many pairs in all, and on 100 to 1000 data sets.
_SIMULATED_PAIRS = 1e6


def find_row_modes(fixed: ObservationModel, fixed_x: Array, variances: Array) -> Array:
    """Return the mode of each row's effect given that row alone, under a prior of `variances`."""
    eta, scale = fixed.mean.values(fixed_x), np.sqrt(variances)
    auxiliary = {
        name: np.broadcast_to(v, eta.shape)
        for name, v in fixed.compute_auxiliary_predictors(fixed_x).items()
    }

    def objective(z: Array, rows: Array) -> Evaluation:
        sd, selected = scale[rows], {name: values[rows] for name, values in auxiliary.items()}
        partials = fixed.density.take(rows).at(eta[rows] + sd * z[:, 0], selected)
        curvature = 1 + sd**2 * np.maximum(-partials["ee"], 0)
        gradient = sd * partials["e"] - z[:, 0]
        return Evaluation(
            partials[""] - z[:, 0] ** 2 / 2, gradient[:, None], curvature[:, None, None]
        )

    return scale * maximize(objective, np.zeros((len(eta), 1)), tolerance=1e-3, max_step=3).x[:, 0]


class _PairMember(NamedTuple):
    """One row of each pair."""

    fixed: ObservationModel
    eta: Array
    auxiliary_predictors: dict[str, Array]

    def compute_partials(self, latent: Array) -> Partials:
        return self.fixed.density.at(self.eta + latent, self.auxiliary_predictors)


def _integrate_bivariate(
    members: list[_PairMember], covariance: Array, centres: Array, level: int
) -> tuple[Array, list[dict[str, Array]], Array]:
    """Return the log integrals, and the scores in each member's predictors and in `covariance`.

    `covariance` holds the two variances and the covariance; `centres` initialises the two effects.
    """
    first = np.sqrt(covariance[0])
    shared = covariance[2] / np.maximum(first, 1e-150)
    second = np.sqrt(np.maximum(covariance[1] - shared**2, 0))
    # The effects are (first z1, shared z1 + second z2), for independent standard normals z.
    for _ in range(3):
        member_partials = [
            member.compute_partials(centre) for member, centre in zip(members, centres, strict=True)
        ]
        weights = np.array([np.maximum(-partials["ee"], 0) for partials in member_partials])
        shifts = weights * centres + [partials["e"] for partials in member_partials]
        inner = 1 + second**2 * weights[1]
        regression = shared * second * weights[1] / inner
        outer = 1 + first**2 * weights[0] + shared**2 * weights[1] / inner
        z1 = (first * shifts[0] + shared * shifts[1] / inner) / outer
        z2 = second * shifts[1] / inner - regression * z1
        centres = np.array([first * z1, shared * z1 + second * z2])

    nodes, log_weights = get_rule(level)
    offsets = (nodes / np.sqrt(outer))[:, None]
    z1, z2 = z1 + offsets, z2 - regression * offsets + nodes / np.sqrt(inner)
    member_partials = [
        members[0].compute_partials(first * z1),
        members[1].compute_partials(shared * z1 + second * z2),
    ]
    terms = member_partials[1][""] - z2**2 / 2 + log_weights[:, None]
    terms += member_partials[0][""] - z1**2 / 2 + log_weights[:, None, None]
    value, probabilities = logsumexp_and_softmax(terms.reshape(-1, len(first)))
    probabilities = probabilities.reshape(terms.shape)
    margins = probabilities.sum(axis=1, keepdims=True), probabilities

    def mean(values: Array, weights: Array) -> Array:
        if level > 4:  # Derivatives overflow at the far nodes of the wide rules.
            values = np.where(weights > 1e-20, values, 0)
        return np.einsum("ijb,ijb->b", weights, np.broadcast_to(values, weights.shape))

    scores = [
        {name: mean(partials[name], margin) for name in member.fixed.predictors}
        for member, partials, margin in zip(members, member_partials, margins, strict=True)
    ]
    # Price's theorem gives these without the inverse of a covariance that may be singular.
    covariance_scores = [
        mean(partials["ee"] + partials["e"] ** 2, m) / 2
        for partials, m in zip(member_partials, margins, strict=True)
    ]
    covariance_scores.append(mean(member_partials[0]["e"] * member_partials[1]["e"], probabilities))
    return value - np.log(outer * inner) / 2 - LOG_2PI, scores, np.array(covariance_scores)


class LatentPairwise(Composite):
    """Every pair has the same product rule, centred and scaled at its own mode."""

    method = "pairwise"
    has_exact_curvature = False
    is_expensive = True
    tolerance = 3e-3
    _has_converged = False

    def __init__(
        self,
        rows: LatentGaussianModel,
        covariance: Covariance,
        parameters: Parameters,
        pairs: Pairs,
        starts: Callable[[], Array],
        simulate: Callable[[Array, int, np.random.Generator], Array],
        options: VariabilityOptions,
        seed: int | None,
    ) -> None:
        self.rows, self.covariance = rows, covariance
        self.parameters, self.pairs = parameters, pairs
        self._starts, self._simulate, self.level = starts, simulate, 2
        self.component_fingerprint = self.method, pairs.compute_fingerprint(covariance.axes)
        self._interpolates = options.route != "windows" and options.calibration != "estimate"
        # Interpolation simulates at several points, which is cheap only if outcomes repeat.
        is_costly = self._interpolates and not rows.fixed.family.kind.discrete
        budget = _SIMULATED_PAIRS / (3 if is_costly else 1)
        draws = int(np.clip(budget / len(pairs.first), 100, 1000))
        estimators = {
            "simulation": lambda: make_simulation_estimator(
                self._simulate_scores, seed, draws=draws
            ),
            "windows": lambda: make_window_estimator(
                self._compute_row_scores, covariance.axes.T, options.window
            ),
        }
        self.select_variability(options.route, estimators)

    def get_starts(self) -> Array:
        return self._starts()

    def find_separation_direction(self, x: Array) -> Array | None:
        return self.rows.find_separation_direction(x)

    def _evaluate_pairs(self, x: Array, level: int) -> tuple[float, Array]:
        """Return the value and the scores (pairs, p) of the observed data."""
        pairs = np.array([self.pairs.first, self.pairs.second])
        return self._integrate_pairs(
            x, level, self.rows.fixed, np.arange(self.rows.row_count), pairs
        )

    @np.errstate(all="ignore")
    def _integrate_pairs(
        self, x: Array, level: int, fixed: ObservationModel, row_indices: Array, pairs: Array
    ) -> tuple[float, Array]:
        """`pairs` (2, n) index the rows of `fixed`, which are at the data's `row_indices`."""
        fixed_x = x[self.rows.fixed_effect_indices]
        variances = self.covariance.compute_entries(
            x[self.rows.covariance_parameter_slice], row_indices, row_indices
        )
        covariances = self.covariance.compute_entries(
            x[self.rows.covariance_parameter_slice], *row_indices[pairs]
        )
        modes, scores = (
            find_row_modes(fixed, fixed_x, variances[0]),
            np.zeros((pairs.shape[1], len(x))),
        )

        def run(chunk: slice) -> float:
            endpoints = pairs[:, chunk]
            members = [
                _PairMember(f, f.mean.values(fixed_x), f.compute_auxiliary_predictors(fixed_x))
                for f in map(fixed.take, endpoints)
            ]
            entries = np.concatenate([variances[:, endpoints], covariances[:, None, chunk]], axis=1)
            values, member_scores, covariance_scores = _integrate_bivariate(
                members, entries[0], modes[endpoints], level
            )
            scores[chunk, self.rows.covariance_parameter_slice] = np.einsum(
                "kab,ab->bk", entries[1:], covariance_scores
            )
            for member, derivatives in zip(members, member_scores, strict=True):
                for name, predictor in member.fixed.predictors.items():
                    scores[chunk, self.rows.predictor_indices[name]] += (
                        predictor.compute_row_gradients(derivatives[name])
                    )
            return values.sum()

        chunks = split_rows(len(scores), _NODES_PER_CHUNK // NODE_COUNTS[level] ** 2)
        return sum(map_chunks(run, chunks)), scores

    def evaluate(self, x: Array) -> Evaluation:
        """Approximate the curvature by score outer products, since each pair is a likelihood."""
        fixed = self.rows.fixed
        value, scores = self._evaluate_pairs(x, self.level)
        if not np.isfinite(value + scores.sum()):
            return Evaluation.make_infeasible(x)
        constants = np.broadcast_to(fixed.density.constants, self.rows.row_count)
        value += constants[self.pairs.first].sum() + constants[self.pairs.second].sum()
        return Evaluation(value, scores.sum(axis=0), scores.T @ scores)

    def _simulate_scores(
        self, x: Array, count: int, rng: np.random.Generator
    ) -> list[tuple[Array, Array]]:
        level, size = max(self.level - 2, _MIN_SIMULATION_LEVEL), len(self.pairs.first)
        totals: list[Array] = []
        curvature = np.zeros((len(x), len(x)))
        for batch in split_rows(count, 1 + 2_000_000 // self.rows.row_count):
            responses = self._simulate(x, batch.stop - batch.start, rng)
            for chunk in split_rows(len(responses), 1 + max(4_000_000 // len(x), 100_000) // size):
                incidence, scores = self._score_distinct_pairs(x, level, responses[chunk])
                totals.extend(incidence @ scores)
                curvature += scores.T * incidence.sum(axis=0) @ scores / count
        # The coarser rule shifts the scores a little, and that must not count as variance.
        centred = (totals - np.mean(totals, axis=0)) * np.sqrt(count / (count - 1))
        return [(curvature, total[None]) for total in centred]

    def _score_distinct_pairs(
        self, x: Array, level: int, responses: Array
    ) -> tuple[csr_array, Array]:
        """Integrate each pair once for each of its outcomes among the simulated `responses`.

        Returns the incidence (data sets, distinct pairs) and the scores (distinct pairs, p).
        """
        count, row_indices = len(responses), np.tile(np.arange(self.rows.row_count), len(responses))
        outcomes, codes = find_distinct_points(
            np.column_stack([row_indices, np.concatenate(responses)])
        )
        codes = codes.reshape(count, -1)
        keys = codes[:, self.pairs.first] * len(outcomes) + codes[:, self.pairs.second]
        pair_codes, distinct_keys = pd.factorize(keys.ravel())
        row_indices = outcomes[:, 0].astype(np.intp)
        values = outcomes[:, 1:].reshape(-1, *responses.shape[2:])
        fixed = self.rows.fixed.take(row_indices).with_response(values)
        pairs = np.array(np.divmod(distinct_keys, len(outcomes)))
        layout = np.ones(keys.size), pair_codes, keys.shape[1] * np.arange(count + 1)
        return csr_array(layout), self._integrate_pairs(x, level, fixed, row_indices, pairs)[1]

    def _compute_row_scores(self, x: Array) -> Array:
        halves = self._evaluate_pairs(x, self.level)[1] / 2
        scores = np.zeros((self.rows.row_count, len(x)))
        for endpoints in (self.pairs.first, self.pairs.second):
            np.add.at(scores, endpoints, halves)
        return scores

    def _compute_refinement_change(self, x: Array) -> tuple[float, Array]:
        """Return the change in the value and the gradient at the next quadrature level."""
        (coarse_value, derivatives), (fine_value, fine_derivatives) = (
            self._evaluate_pairs(x, level) for level in (self.level, self.level + 1)
        )
        return fine_value - coarse_value, (fine_derivatives - derivatives).sum(axis=0)

    def estimate_error(self, x: Array) -> float:
        return abs(self._compute_refinement_change(x)[0])

    def make_refined_likelihood(self, x: Array, covariance: Array) -> LatentPairwise | None:
        if self._has_converged:
            return None
        # A row is in many pairs, so H^-1 understates the variance by at least that many times.
        change, repeats = (
            self._compute_refinement_change(x)[1],
            len(self.pairs.first) / self.rows.row_count,
        )
        if (
            self.level < _MAX_LEVEL
            and change @ covariance @ change > _REFINEMENT_TOLERANCE**2 * repeats
        ):
            self.level += 1
        else:
            self._has_converged = True
            if self._interpolates and self.variability_estimator:
                axes = (
                    self.rows.covariance_parameter_slice,
                    self.parameters.upper,
                    slice(self.rows.covariance_parameter_slice.start),
                )
                self.set_variability_estimator(
                    interpolate_variability(self.variability_estimator, x.copy(), *axes)
                )
        return self

    def compute_sensitivity(self, x: Array) -> Array | None:
        """Return H. It is simulated only after the quadrature level has converged."""
        return (
            super().compute_sensitivity(x)
            if self._has_converged
            else np.asarray(self.evaluate(x).curvature)
        )

    def get_notes(self, x: Array) -> list[str]:
        return [*self.pairs.make_notes(self.rows.row_count), *super().get_notes(x)]
