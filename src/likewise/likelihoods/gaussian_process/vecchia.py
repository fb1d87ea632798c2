"""Vecchia's likelihood of a Gaussian response: each row given its nearest earlier rows."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import block_diag, csr_array, hstack

from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.gaussian_process.conditionals import Conditionals, map_conditionals
from likewise.likelihoods.gaussian_process.likelihood import (
    GaussianData,
    GaussianLikelihood,
    Moments,
)
from likewise.likelihoods.gaussian_process.neighbourhood import Neighbourhood
from likewise.numerics.arrays import Array, cache_last_point

#: `auto` doubles the neighbours until no more than this is lost from the log-likelihood,
#: or until rows times neighbours cubed would pass the budget.
_MAX_DIVERGENCE, _MAX_REFINEMENT_WORK = 0.05, 8e9


def compute_approximation_error(divergence: float) -> float:
    """Return the RMS log-likelihood error, whose mean is `divergence` and variance twice that."""
    return float(np.sqrt(divergence**2 + 2 * divergence))


class VecchiaLikelihood(GaussianLikelihood):
    """A proper density, so its own information applies. `size` thins it for a first fit."""

    method = "vecchia"

    def __init__(
        self,
        data: GaussianData,
        starts: Callable[[], Array],
        neighbourhood: Neighbourhood,
        count: int,
        *,
        refine: bool = False,
        size: float = np.inf,
    ) -> None:
        super().__init__(data, starts)
        self.neighbourhood, self.should_refine = neighbourhood, refine
        self.sample = neighbourhood.sample(count, size)
        self.neighbour_count = self.sample.neighbours.shape[1]
        self.columns = data.columns.take(neighbourhood.order, 1)

    def compute_moments(self, x: Array, with_derivatives: bool) -> Moments:
        if self.covariance.groups:
            return self._compute_grouped_moments(x)
        rows, neighbours, _ = self.sample

        def sum_chunk(chunk: slice, conditionals: Conditionals) -> Moments:
            values = self.columns.take(conditionals.members, 1)
            innovations = np.einsum("cib,ib->cb", values, conditionals.contrast)
            innovation_derivatives = np.einsum(
                "cib,kib->kcb", values, conditionals.contrast_derivatives
            )
            innovation_derivatives -= (
                conditionals.log_variance_derivatives[:, None] / 2 * innovations
            )
            scaled = (innovations / conditionals.variance).T
            half = innovation_derivatives @ scaled
            return Moments(
                len(scaled),
                np.log(conditionals.variance).sum(),
                innovations @ scaled,
                conditionals.log_variance_derivatives.sum(axis=1),
                half + half.transpose(0, 2, 1),
                conditionals.information,
            )

        parts = map_conditionals(
            sum_chunk, self.neighbourhood.covariance, x, rows, neighbours, with_derivatives
        )
        return Moments._make(np.sum(terms, axis=0) for terms in zip(*parts, strict=True))

    def _compute_grouped_moments(self, x: Array) -> Moments:
        """Only the field and the nugget are approximated. Woodbury's identity adds the groups."""
        root = self.neighbourhood.build_inverse_root(x, self.neighbour_count, with_derivatives=True)
        groups = self.covariance.split_by_group(x)
        design = hstack([group.build_incidence() for group, _ in groups], format="csr")
        design = design[self.neighbourhood.order]
        group_root = block_diag(
            [
                group.repeat_block_diagonal(group.term.build_root(group_x))
                for group, group_x in groups
            ],
            format="csr",
        )
        white_columns, white_design = root.matrix @ self.columns.T, root.matrix @ design
        gram = (white_design.T @ white_design).toarray()
        inner = np.eye(group_root.shape[1]) + group_root.T @ gram @ group_root
        posterior = group_root @ np.linalg.inv(inner) @ group_root.T
        effects = posterior @ (white_design.T @ white_columns)
        residuals, white_residuals = (
            self.columns.T - design @ effects,
            white_columns - white_design @ effects,
        )

        traces, grams = np.empty(len(x)), np.empty((len(x), *2 * white_columns.shape[1:]))
        field_indices = self.neighbourhood.ungrouped_indices
        for k, derivative, logs in zip(
            field_indices, root.derivatives, root.log_variance_derivatives, strict=True
        ):
            traces[k] = (
                logs.sum() + 2 * ((white_design.T @ (derivative @ design)) * posterior).sum()
            )
            half = white_residuals.T @ (derivative @ residuals)
            grams[k] = half + half.T
        precision, group_scores = gram - gram @ posterior @ gram, white_design.T @ white_residuals
        products = []
        group_indices = np.setdiff1d(np.arange(len(x)), field_indices)
        for k, derivative in zip(group_indices, self._compute_group_derivatives(x), strict=True):
            products.append(derivative @ precision)
            traces[k], grams[k] = (
                np.trace(products[-1]),
                -group_scores.T @ (derivative @ group_scores),
            )
        information = np.zeros((len(x), len(x)))
        information[np.ix_(field_indices, field_indices)] = root.information
        information[np.ix_(group_indices, group_indices)] = (
            np.einsum("kij,lji->kl", products, products) / 2
        )
        log_determinant = root.log_determinant + np.linalg.slogdet(inner)[1]
        return Moments(
            len(white_columns),
            log_determinant,
            white_columns.T @ white_residuals,
            traces,
            grams,
            information,
        )

    def _compute_group_derivatives(self, x: Array) -> list[csr_array]:
        """Return the derivatives of the covariance of all the group effects."""
        groups = self.covariance.split_by_group(x)
        empty = [
            group.repeat_block_diagonal(0 * group.compute_covariance(group_x)[0])
            for group, group_x in groups
        ]
        return [
            block_diag([*empty[:index], derivative, *empty[index + 1 :]], format="csr")
            for index, (group, group_x) in enumerate(groups)
            for derivative in map(
                group.repeat_block_diagonal, group.compute_covariance(group_x)[1:]
            )
        ]

    def compute_sensitivity(self, x: Array) -> Array | None:
        # With groups, the expected information above lacks its cross terms.
        return None if self.covariance.groups else super().compute_sensitivity(x)

    @cache_last_point
    def _estimate_divergence(self, x: Array) -> float:
        return self.neighbourhood.estimate_divergence(
            x[self.coefficient_count :], self.neighbour_count
        )

    def estimate_error(self, x: Array) -> float:
        return compute_approximation_error(self._estimate_divergence(x))

    def estimate_difference_error(self, x: Array, other: Array) -> float:
        """Return 0, since inference is exact within Vecchia's own model."""
        return 0.0

    def make_refined_likelihood(self, x: Array, covariance: Array) -> Likelihood | None:
        doubled_count = 2 * self.neighbour_count
        is_affordable = self.covariance.size * doubled_count**3 <= _MAX_REFINEMENT_WORK
        if self.should_refine and is_affordable and self._estimate_divergence(x) > _MAX_DIVERGENCE:
            return VecchiaLikelihood(
                self.data, self.get_starts, self.neighbourhood, doubled_count, refine=True
            )
        return None

    def get_notes(self, x: Array) -> list[str]:
        note = (
            f"Vecchia's approximation with {self.neighbour_count} neighbours is off the exact "
            "log-likelihood "
            f"by about {self.estimate_error(x):.2g}. Raise neighbours= to come closer."
        )
        return [note] if self.estimate_error(x) else []
