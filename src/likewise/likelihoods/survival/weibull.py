"""The likelihood of Weibull times with a shared frailty."""

from dataclasses import replace

import numpy as np

from likewise.distributions.families.family import Density
from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.independent.likelihood import RowLikelihood, sum_row_derivatives
from likewise.likelihoods.independent.observations import ObservationModel
from likewise.likelihoods.independent.separation import find_separating_direction
from likewise.likelihoods.survival.shared_frailty import FrailtyGroups
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation
from likewise.numerics.parameters import Parameters


class WeibullFrailty(Likelihood):
    """The marginal likelihood of Weibull times with a shared frailty.

    The log density of a censored spell is minus its cumulative hazard. So the derivatives at a
    frailty w are those without frailty, plus w - 1 times those of the spells treated as censored.
    """

    def __init__(
        self, fixed: ObservationModel, parameters: Parameters, frailty_groups: FrailtyGroups
    ) -> None:
        self.fixed, self.parameters, self.frailty_groups = fixed, parameters, frailty_groups
        self.method = frailty_groups.distribution.method
        self.spells, self.censored_spells = (
            fixed.take(frailty_groups.rows),
            fixed.take(frailty_groups.rows),
        )
        censored = replace(frailty_groups.spells, event=np.zeros(len(frailty_groups.rows)))
        for observations, response in (
            (self.spells, frailty_groups.spells),
            (self.censored_spells, censored),
        ):
            observations.response = response
            observations.density = Density(fixed.family, response, observations.frequencies)

    def get_starts(self) -> Array:
        return np.append(self.fixed.start, 0.5)[None]

    def compute_hazards(self, x: Array) -> Array:
        """Return the weighted cumulative hazard of each spell, at a frailty of 1."""
        return -self.censored_spells.make_distribution(x)[""]

    def evaluate(self, x: Array) -> Evaluation:
        with np.errstate(all="ignore"):
            hazards = self.compute_hazards(x)
            if not np.isfinite(hazards.sum()):
                return Evaluation.make_infeasible(x)
            moments = self.frailty_groups.compute_moments(hazards, x[-1])
            without_frailty, excess = (
                sum_row_derivatives(self.spells, self.spells.make_distribution(x)),
                self._weight_by_excess_frailty(moments.mean),
            )
            _, gradient, curvature = sum_row_derivatives(excess, excess.make_distribution(x))
            value = (
                without_frailty.value
                + self.spells.density.constant
                + hazards.sum()
                + moments.value.sum()
            )
            conditional = Evaluation(
                float(value) if np.isfinite(value) else -np.inf,
                without_frailty.gradient + gradient,
                np.asarray(without_frailty.curvature) + curvature,
            )
            hazard_jacobian = -self.frailty_groups.sum_by_group(
                self._compute_row_scores(self.censored_spells, x)
            )
            return self.frailty_groups.add_frailty_derivatives(
                conditional, hazard_jacobian, moments
            )

    def compute_scores(self, x: Array) -> Array:
        moments = self.frailty_groups.compute_moments(self.compute_hazards(x), x[-1])
        spells = self._compute_row_scores(self.spells, x) + self._compute_row_scores(
            self._weight_by_excess_frailty(moments.mean), x
        )
        return self.frailty_groups.compute_scores(np.pad(spells, ((0, 0), (0, 1))), moments)

    def get_unit_indices(self) -> Array:
        return self.frailty_groups.groups[: len(self.fixed.response.y)]

    def estimate_error(self, x: Array) -> float:
        with np.errstate(all="ignore"):
            return self.frailty_groups.compute_moments(self.compute_hazards(x), x[-1]).error

    def find_separation_direction(self, x: Array) -> Array | None:
        direction = find_separating_direction(self.fixed)
        return None if direction is None else np.append(direction, 0)

    def _weight_by_excess_frailty(self, means: Array) -> ObservationModel:
        counts = (
            1.0 if self.censored_spells.frequencies is None else self.censored_spells.frequencies
        )
        return self.censored_spells.with_weights(counts * (means[self.frailty_groups.groups] - 1))

    def _compute_row_scores(self, observations: ObservationModel, x: Array) -> Array:
        return RowLikelihood(observations, self.parameters).compute_scores(x)
