"""The posterior of the random effects: estimates, predictions and residuals."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd

from likewise.data.formula.records import format_term_label
from likewise.errors import DataError, NotApplicableError
from likewise.likelihoods.latent_gaussian.laplace import LaplaceApproximation
from likewise.likelihoods.latent_gaussian.marginal import GroupedLatentModel
from likewise.likelihoods.latent_terms import LatentTerm
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.models.formula.row_predictions import LatentEffect, compute_marginal_cdf
from likewise.numerics.arrays import Array
from likewise.numerics.differences import approximate_jacobian
from likewise.numerics.reference_distributions import compute_critical_value

if TYPE_CHECKING:
    from likewise.likelihoods.latent_gaussian.structure import GroupEffects
    from likewise.numerics.linalg.elimination import SparseFactorization

EFFECT_CHOICES = ("fitted", "average", "zero")


class RandomEffectsPosterior:
    """The Gaussian approximation to the random effects' posterior at `x`, centred on its mode."""

    def __init__(self, model: GroupedLatentModel, x: Array) -> None:
        self.model, self.structure, self.x = model, model.structure, x
        with np.errstate(all="ignore"):
            approximation = model.make_laplace().approximate(x)
        if approximation is None:
            raise NotApplicableError("The random effects have no mode at these parameters.")
        self.approximation: LaplaceApproximation = approximation
        self.effects = cast("GroupEffects", approximation.expansion.effects)
        self.factor = cast("SparseFactorization", approximation.factor)

    def table(self) -> pd.DataFrame:
        structure, frames = self.structure, []
        posteriors = self.effects.compute_posteriors(self.approximation.expansion.u, self.factor)
        for term, term_slice, posterior in zip(
            structure.terms, structure.coordinates, posteriors, strict=True
        ):
            frame = term.tabulate_effects(
                self.x[self.model.rows.covariance_parameter_slice][term_slice], posterior
            )
            frames.append(
                frame.assign(group=format_term_label(term.grouping) if term.grouping else "")
            )
        table = pd.concat(frames)
        half_width = compute_critical_value(0.95) * table["se"]
        table = table.assign(
            lower=table["estimate"] - half_width, upper=table["estimate"] + half_width
        )
        keys = [key for key in ("group", "level", "effect", "time") if key in table]
        return table[[*keys, "estimate", "se", "lower", "upper"]].reset_index(drop=True)

    def predict_effect(self, table: pd.DataFrame, averaged: bool, errors: bool) -> LatentEffect:
        """Predict with posterior modes for fitted groups and the prior for new groups.

        If `averaged`, every group is treated as new.
        """
        structure, covariance_slice, u = (
            self.structure,
            self.model.rows.covariance_parameter_slice,
            self.approximation.expansion.u,
        )
        terms = [_TermPredictor(term, table, averaged) for term in structure.terms]

        def compute_shift_and_sd(x: Array) -> Array:
            latents = structure.split_by_term(
                u + self.approximation.mode_jacobian @ (x - self.x) if errors else u
            )
            parts = zip(terms, structure.coordinates, latents, strict=True)
            shift, variance = np.sum(
                [
                    term.compute_moments(x[covariance_slice][term_slice], term_latents)
                    for term, term_slice, term_latents in parts
                ],
                0,
            )
            return np.stack([shift, np.sqrt(variance)])

        shift, sd = compute_shift_and_sd(self.x)
        if not errors:
            return LatentEffect(shift, sd)
        bounds = self.model.parameters.lower, self.model.parameters.upper
        return LatentEffect(
            shift,
            sd,
            self._compute_shift_sd(terms),
            *approximate_jacobian(compute_shift_and_sd, self.x, 1e-5, *bounds),
        )

    def _compute_shift_sd(self, terms: Sequence[_TermPredictor]) -> Array:
        """Return the posterior standard deviation of each row's shift."""
        structure, x = self.structure, self.x[self.model.rows.covariance_parameter_slice]
        indices, weights = [], []
        for term, term_slice, latent_indices in zip(
            terms,
            structure.coordinates,
            structure.split_by_term(np.arange(structure.size)),
            strict=True,
        ):
            levels, level_weights, _ = term.find_neighbours(x[term_slice])
            loadings = term.design @ term.term.build_root(x[term_slice])
            indices += [*latent_indices[levels].transpose(0, 2, 1).reshape(-1, len(loadings))]
            weights += [*(level_weights[:, None] * loadings.T).reshape(-1, len(loadings))]
        return np.sqrt(
            self.effects.compute_posterior_variances(
                self.factor, np.array(indices), np.array(weights)
            )
        )

    @np.errstate(all="ignore")
    def compute_leave_one_out_cdf(self) -> tuple[Array, Array]:
        """Return each row's CDF conditional on the other rows. It is exact in a linear model."""
        approximation, expansion, fixed = (
            self.approximation,
            self.approximation.expansion,
            self.model.fixed,
        )
        frequencies = 1 if fixed.frequencies is None else np.maximum(fixed.frequencies, 1)
        leverages = np.maximum(approximation.traces.leverages, 0)
        variance = leverages / np.maximum(1 - expansion.weights * leverages / frequencies, 1e-12)
        skew = expansion.effects.apply_design(approximation.mode_adjoint)
        row_score = (
            expansion["e"] - expansion.weights * skew + expansion["eee"] * leverages / 2
        ) / frequencies
        centre = expansion.latent + skew - variance * row_score
        x = self.x[self.model.rows.fixed_effect_indices]
        if self.model.rows.normal:
            auxiliary = {
                "s": np.log(variance + np.exp(2 * fixed.compute_auxiliary_predictors(x)["s"])) / 2
            }
            probabilities = fixed.density.at(fixed.mean.values(x) + centre, auxiliary).cdf(
                fixed.response.y
            )
            return probabilities, probabilities
        sd = np.sqrt(variance)
        sensitivities = np.sqrt(np.abs(expansion.weights) / frequencies * variance)
        steepness = float(np.quantile(np.maximum(sensitivities, 0.1), 0.99))
        return compute_marginal_cdf(cast(FixedEffectsModel, fixed), x, centre, sd, steepness)


class _TermPredictor:
    """One random term evaluated on `table`. A row with a missing group is treated as new."""

    def __init__(self, term: LatentTerm, table: pd.DataFrame, averaged: bool) -> None:
        self.term, self.size = term, len(table)
        self.design = term.build_design(table)
        self.rows = np.empty(0, np.intp)
        if averaged:
            return
        if missing := [name for name in term.columns if name not in table]:
            raise DataError(
                f"The new rows have no column {missing[0]!r}, which {term.label} needs. Add it, or "
                "pass effects='average' to predict for new groups."
            )
        self.rows = np.flatnonzero(table[term.columns].notna().all(axis=1))
        self.locations = term.locate(table.iloc[self.rows]) if len(self.rows) else None

    def find_neighbours(self, x: Array) -> tuple[Array, Array, Array]:
        """Return the levels, weights and prior variance fraction of every row."""
        if not len(self.rows):
            return np.zeros((1, self.size), np.intp), np.zeros((1, self.size)), np.ones(self.size)
        located = self.term.compute_prediction_weights(x, self.locations)
        levels = np.zeros((len(located[0]), self.size), np.intp)
        level_weights = np.zeros((len(located[0]), self.size))
        prior_fraction = np.ones(self.size)
        levels[:, self.rows], level_weights[:, self.rows], prior_fraction[self.rows] = located
        return levels, level_weights, prior_fraction

    def compute_moments(self, x: Array, u: Array) -> Array:
        """Return the mean and variance that the term adds to each row."""
        levels, level_weights, prior_fraction = self.find_neighbours(x)
        loadings = self.design @ self.term.build_root(x)
        mean = np.einsum("nr,nrw,rw->r", level_weights, u[levels], loadings)
        return np.stack([mean, prior_fraction * np.einsum("rw,rw->r", loadings, loadings)])
