"""Cox's likelihood: the full likelihood, profiled over the jumps of the baseline hazard.

Up to a constant this is the partial likelihood, or its marginal form if there is a frailty.
"""

from functools import cached_property

import numpy as np
import pandas as pd

from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.independent.observations import ObservationModel
from likewise.likelihoods.survival.risk_sets import RiskSets
from likewise.likelihoods.survival.shared_frailty import (
    FrailtyGroups,
    get_event_indicators,
    get_row_weights,
)
from likewise.numerics.arrays import Array, cache_last_point
from likewise.numerics.optimize import Evaluation, maximize
from likewise.numerics.parameters import Parameters


class CoxLikelihood(Likelihood):
    """The profile likelihood of the coefficients, followed by any frailty parameter."""

    kind = "partial"

    def __init__(
        self,
        fixed: ObservationModel,
        parameters: Parameters,
        strata: Array,
        efron_counts: Array | None,
        frailty_groups: FrailtyGroups | None,
    ) -> None:
        """`efron_counts` is the number of subjects in each row, or None for Breslow's rule."""
        self.fixed, self.parameters, self.frailty_groups = fixed, parameters, frailty_groups
        # Number strata in order of appearance, so that the fingerprint ignores their labels.
        self.component_fingerprint = efron_counts is None, pd.factorize(strata)[0].tobytes()
        self.method = frailty_groups.distribution.method if frailty_groups else "exact"
        spells, rows = (
            (frailty_groups.spells, frailty_groups.rows)
            if frailty_groups
            else (fixed.response, slice(None))
        )
        self.predictor, self.weights = fixed.mean.take(rows), get_row_weights(fixed)[rows]
        self.events = get_event_indicators(spells) * self.weights
        counts = None if efron_counts is None else efron_counts[rows]
        self.risk_sets = RiskSets(spells.entry, spells.y, self.events, strata[rows], counts)
        self._frailties: Array | float = 1.0

    def get_starts(self) -> Array:
        return np.append(self.fixed.start, [0.5] if self.frailty_groups else [])[None]

    @cache_last_point
    @np.errstate(all="ignore")
    def estimate_baseline(self, x: Array) -> BaselineHazard:
        """Return the baseline hazard that maximises the likelihood at `x`."""
        eta = self.predictor.values(x)
        at_risk = self.risk_sets.sum_at_risk(self.weights * np.exp(eta) * self._frailties)
        baseline = BaselineHazard(self, x, eta, np.log(self.risk_sets.events / at_risk))
        if not self.frailty_groups:
            return baseline

        def objective(points: Array, rows: Array) -> Evaluation:
            nonlocal baseline
            baseline = BaselineHazard(self, x, eta, points[0])
            gradient = self.risk_sets.events - baseline.expected_events
            return Evaluation(np.array([baseline.value]), gradient[None], baseline)

        optimum = maximize(objective, baseline.log_jumps[None], tolerance=1e-7, max_step=3)
        if not np.array_equal(optimum.x[0], baseline.log_jumps):
            objective(optimum.x, np.zeros(1))
        if optimum.converged[0]:
            self._frailties = np.maximum(baseline.frailties, 0)
        else:
            baseline.value, self._frailties = -np.inf, 1.0
        return baseline

    def compute_value(self, x: Array) -> float:
        return self.estimate_baseline(x).value

    def evaluate(self, x: Array) -> Evaluation:
        baseline = self.estimate_baseline(x)
        if baseline.value == -np.inf:
            return Evaluation.make_infeasible(x)
        matrix, expected = baseline.matrix, baseline.frailties * baseline.hazards
        result = Evaluation(
            baseline.value, (self.events - expected) @ matrix, (matrix.T * expected) @ matrix
        )
        if self.frailty_groups:
            result = self.frailty_groups.add_frailty_derivatives(
                result, baseline.hazard_jacobian, baseline.moments
            )
        return result._replace(
            curvature=result.curvature + baseline.cross_curvature.T @ baseline.jump_jacobian
        )

    def compute_scores(self, x: Array) -> Array:
        baseline = self.estimate_baseline(x)
        at_risk = self.risk_sets.sum_over_jumps(baseline.jumps[:, None] * baseline.jump_jacobian)
        scores = self.events[:, None] * self.risk_sets.average_at_event(baseline.jump_jacobian)
        scores -= (baseline.frailties * baseline.risks)[:, None] * at_risk
        residuals = self.events - baseline.frailties * baseline.hazards
        scores[:, : self.fixed.size] += residuals[:, None] * baseline.matrix
        return (
            self.frailty_groups.compute_scores(scores, baseline.moments)
            if self.frailty_groups
            else scores
        )

    def get_unit_indices(self) -> Array | None:
        return (
            self.frailty_groups.groups[: len(self.fixed.response.y)]
            if self.frailty_groups
            else None
        )

    def get_frequencies(self) -> Array | None:
        return None if self.frailty_groups else self.fixed.frequencies

    def estimate_error(self, x: Array) -> float:
        return self.estimate_baseline(x).moments.error if self.frailty_groups else 0.0

    def compute_hazards(self, x: Array) -> Array:
        """Return the weighted cumulative hazard of each spell, at a frailty of 1."""
        return self.estimate_baseline(x).hazards


class BaselineHazard:
    """The full likelihood at given parameters and log jumps, and its curvature in the latter."""

    def __init__(self, likelihood: CoxLikelihood, x: Array, eta: Array, log_jumps: Array) -> None:
        self.risk_sets, self.frailty_groups = likelihood.risk_sets, likelihood.frailty_groups
        self.matrix = np.asarray(likelihood.predictor.matrix)
        self.log_jumps, self.jumps = log_jumps, np.exp(log_jumps)
        self.risks = likelihood.weights * np.exp(eta)
        self.hazards = self.risks * np.maximum(self.risk_sets.sum_over_jumps(self.jumps), 0)
        events = self.risk_sets.events
        value = events @ (log_jumps - np.log(events) + 1) + likelihood.events @ eta
        #: The mean of each spell's frailty, given the data.
        self.frailties: Array | float = 1.0
        if self.frailty_groups:
            self.moments = self.frailty_groups.compute_moments(self.hazards, x[-1])
            self.frailties = self.moments.mean[self.frailty_groups.groups]
        value += self.moments.value.sum() if self.frailty_groups else -self.hazards.sum()
        self.value = float(value) if np.isfinite(value) else -np.inf

    @cached_property
    def expected_events(self) -> Array:
        """The events expected at each jump."""
        return self.jumps * self.risk_sets.sum_at_risk(self.frailties * self.risks)

    @cached_property
    def hazard_jacobian(self) -> Array:
        """The Jacobian of the groups' cumulative hazards with respect to the coefficients."""
        assert self.frailty_groups
        return self.frailty_groups.sum_by_group(self.hazards[:, None] * self.matrix)

    @cached_property
    def cross_curvature(self) -> Array:
        """The curvature between the log jumps and the parameters."""
        rows = np.multiply(self.frailties * self.risks, self.matrix.T).T
        if self.frailty_groups:
            shared = -self.moments.variance[:, None] * self.hazard_jacobian
            groups = np.column_stack([shared, self.moments.mean_derivative])[
                self.frailty_groups.groups
            ]
            rows = np.pad(rows, ((0, 0), (0, 1))) + self.risks[:, None] * groups
        return self.jumps[:, None] * self.risk_sets.sum_at_risk(rows)

    @cached_property
    def jump_jacobian(self) -> Array:
        """The Jacobian of the maximising log jumps with respect to the parameters."""
        return -self.solve(self.cross_curvature.T).T

    def solve(self, rhs: Array) -> Array:
        """Apply the inverse curvature in the log jumps to each row of `rhs`."""
        frailty_groups = self.frailty_groups
        if frailty_groups is None or self.value == -np.inf:
            return rhs / self.expected_events
        from scipy.sparse.linalg import LinearOperator, cg

        root = np.sqrt(np.abs(self.expected_events))
        scaled = self.jumps / root

        def matvec(z: Array) -> Array:
            hazard_change = frailty_groups.sum_by_group(
                self.risks * self.risk_sets.sum_over_jumps(scaled * z)
            )
            row_weights = (
                self.risks * (self.moments.variance * hazard_change)[frailty_groups.groups]
            )
            return z - scaled * self.risk_sets.sum_at_risk(row_weights)

        operator = LinearOperator((len(root),) * 2, matvec, dtype=float)
        return np.array([cg(operator, row, rtol=1e-9, maxiter=500)[0] for row in rhs / root]) / root
