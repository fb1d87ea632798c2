"""Groups whose members share a frailty, and their contribution to a likelihood."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from likewise.distributions.families.responses import Response
from likewise.errors import DataError
from likewise.likelihoods.independent.observations import ObservationModel
from likewise.likelihoods.survival.frailties import Frailty, FrailtyMoments
from likewise.numerics.arrays import Array
from likewise.numerics.grouping import make_group_sum_matrix
from likewise.numerics.optimize import Evaluation


def get_event_indicators(response: Response) -> Array:
    """Return 1 for each row that ends in an event, and 0 for each censored row."""
    return np.ones(len(response.y)) if response.event is None else response.event


def get_row_weights(fixed: ObservationModel) -> Array:
    """Return the frequency weight of each row, which defaults to 1."""
    return np.ones(len(fixed.response.y)) if fixed.frequencies is None else fixed.frequencies


class FrailtyGroups:
    """The spells at risk of each frailty group.

    With `truncated`, a group is observed only if its members survive to their entry times. The
    likelihood is divided by that probability, which is represented as an additional group of the
    spells before entry, with sign -1.
    """

    def __init__(
        self, fixed: ObservationModel, codes: Array, distribution: Frailty, truncated: bool
    ) -> None:
        response, self.distribution, self.group_count = (
            fixed.response,
            distribution,
            int(codes.max()) + 1,
        )
        y, event = response.y, get_event_indicators(response)
        entry = np.zeros(len(y)) if response.entry is None else response.entry
        late_rows = np.flatnonzero((entry > 0) & truncated)
        parents, truncation_codes = np.unique(codes[late_rows], return_inverse=True)
        #: The row of data that each spell comes from, and its group.
        self.rows = np.append(np.arange(len(y)), late_rows)
        self.groups = np.append(codes, self.group_count + truncation_codes)
        self.spells = replace(
            response,
            y=np.append(y, entry[late_rows]),
            event=np.append(event, np.zeros(len(late_rows))),
            entry=None if truncated else response.entry,
        )
        self.signs = np.append(np.ones(self.group_count), -np.ones(len(parents)))
        self._parents = np.append(np.arange(self.group_count), parents)
        spell_count = len(self.rows)
        self._membership = sparse.csr_array(
            (np.ones(spell_count), (self.groups, np.arange(spell_count)))
        )
        self.events = self.sum_by_group(self.spells.event * get_row_weights(fixed)[self.rows])
        if self.group_count < 2:
            raise DataError(f"A frailty needs at least two groups; got {self.group_count}.")

    def sum_by_group(self, values: Array) -> Array:
        """Sum `values` over the spells of each group."""
        return self._membership @ values

    def compute_moments(self, hazards: Array, s: float) -> FrailtyMoments:
        """Return the groups' moments times their signs, from the spells' cumulative `hazards`."""
        *arrays, error = self.distribution.compute_moments(
            self.events, self.sum_by_group(hazards), s
        )
        return FrailtyMoments._make([*(self.signs * array for array in arrays), error])

    def add_frailty_derivatives(
        self, conditional: Evaluation, hazard_jacobian: Array, moments: FrailtyMoments
    ) -> Evaluation:
        """Return the marginal evaluation, with the frailty parameter as its last coordinate.

        `conditional` has the derivatives with each frailty at its posterior mean. `hazard_jacobian`
        has the gradients of the groups' cumulative hazards.
        """
        cross_curvature = moments.mean_derivative @ hazard_jacobian
        coefficient_curvature = (
            conditional.curvature - (hazard_jacobian.T * moments.variance) @ hazard_jacobian
        )
        curvature = np.block(
            [
                [coefficient_curvature, cross_curvature[:, None]],
                [cross_curvature, -moments.second_derivative.sum()],
            ]
        )
        return Evaluation(
            conditional.value, np.append(conditional.gradient, moments.score.sum()), curvature
        )

    def compute_scores(self, spell_scores: Array, moments: FrailtyMoments) -> Array:
        """Return each group's score, from `spell_scores` evaluated at the mean frailty."""
        scores = self.sum_by_group(spell_scores)
        scores[:, -1] += moments.score
        return make_group_sum_matrix(self._parents, self.group_count) @ scores
