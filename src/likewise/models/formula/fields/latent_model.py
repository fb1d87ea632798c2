"""The spatial generalised linear model: any response family with a latent field."""

from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, cast

import numpy as np

from likewise.distributions.kernels.space import Space, find_distinct_points
from likewise.distributions.kernels.transforms import make_sd_transform
from likewise.inference.sample_structure import SampleStructure
from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.composite.latent_pairwise import LatentPairwise, find_row_modes
from likewise.likelihoods.gaussian_process import pairs
from likewise.likelihoods.gaussian_process.covariance import Covariance
from likewise.likelihoods.gaussian_process.covariance_roots import raise_singular_covariance
from likewise.likelihoods.gaussian_process.kriging import FieldPosterior
from likewise.likelihoods.gaussian_process.likelihood import GaussianData
from likewise.likelihoods.gaussian_process.pilot import fit_pilot
from likewise.likelihoods.independent.likelihood import RowLikelihood
from likewise.likelihoods.independent.observations import CATEGORICAL_FAMILIES
from likewise.likelihoods.latent_gaussian.effects import Factorization
from likewise.likelihoods.latent_gaussian.expectation_propagation import ExpectationPropagation
from likewise.likelihoods.latent_gaussian.fields.effects import DenseEffects, FieldEffects
from likewise.likelihoods.latent_gaussian.fields.marginal import (
    NEGLIGIBLE_BIAS,
    DenseFieldModel,
    FieldLaplace,
)
from likewise.likelihoods.latent_gaussian.fields.sparse_effects import SparseStructure
from likewise.likelihoods.latent_gaussian.identifiability import RidgeFinder
from likewise.likelihoods.latent_gaussian.modes import LatentGaussianModel
from likewise.likelihoods.marginal.integrands import JointIntegrand
from likewise.likelihoods.marginal.laplace import ApproximationError, compute_bias
from likewise.models.formula.fields.model import FieldModel
from likewise.models.formula.fields.options import FieldOptions
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.models.formula.row_predictions import compute_marginal_cdf
from likewise.models.formula.working_model import describe_latent_model
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng
from likewise.numerics.parameters import Coefficients, Parameters

#: The maximum number of latents for a dense covariance, unless the exact likelihood is requested.
_MAX_DENSE_LATENTS = 1000
#: The budgets within which `auto` improves on Laplace's method.
_MAX_SAMPLED_LATENTS, _MAX_SAMPLED_ROWS, _MAX_EP_LATENTS = 600, 20_000, 16_000
#: In standard errors, the error of expectation propagation above which `auto` samples.
_SAMPLING_THRESHOLD = 0.1
_MAX_MONTE_CARLO_LATENTS = 2000
_DEFAULT_NEIGHBOUR_COUNT = 20
#: Above the first count of pairs, each row is paired only with the second count of neighbours.
_MAX_COMPLETE_PAIRS, _PAIR_NEIGHBOUR_COUNT = 2000, 10
#: On many sites, prediction errors come from this many draws of the field.
_DRAW_COUNT = 500


class _GaussianPosterior(NamedTuple):
    """The latents' mean and precision factor, and each row's weight, mean score and variance."""

    effects: FieldEffects
    factor: Factorization
    mean: Array
    weights: Array
    residuals: Array
    variances: Array


class LatentField(FieldModel):
    """A field that must be integrated out, with a latent for each distinct site."""

    def __init__(
        self, fixed: FixedEffectsModel, options: FieldOptions, space: Space, covariance: Covariance
    ) -> None:
        super().__init__(fixed, options, space, covariance, fixed.blocks[1:])
        self.support_index = self.site_index = find_distinct_points(space.points)[1]
        first_indices = np.unique(self.site_index, return_index=True)[1]
        self.support_covariance = replace(covariance.take(first_indices), jitter=1e-9)
        self.latent_count = len(first_indices) + sum(group.size for group in covariance.groups)
        self.neighbour_count = options.neighbours or _DEFAULT_NEIGHBOUR_COUNT
        self._structures: dict[int | None, SparseStructure] = {}
        self.normal = self._build_latent_model(dense=True).normal
        self.methods = ("laplace", "vecchia", "monte-carlo", "pairwise")
        self.methods += ("exact",) if self.normal else ("ep",) * fixed.family.is_concave

    def select_fixed_coordinates(self, x: Array) -> Array:
        return np.delete(x, self.covariance_slice, axis=-1)

    def is_dense(self, method: str = "") -> bool:
        if method == "vecchia" or (
            method in ("laplace", "ep") and self.options.has_vecchia_options
        ):
            return False
        return self.latent_count <= _MAX_DENSE_LATENTS or method in ("exact", "monte-carlo")

    def _build_latent_model(self, dense: bool, seed: int | None = 0) -> LatentGaussianModel:
        if dense:
            effects = partial(
                DenseEffects, self.covariance, self.support_covariance, self.site_index
            )
            return LatentGaussianModel(self.fixed, self.covariance_slice, effects)
        if seed not in self._structures:
            neighbourhood = self.get_neighbourhood(seed)
            self._structures[seed] = SparseStructure(
                self.covariance, neighbourhood, self.neighbour_count, self.site_index
            )
        return LatentGaussianModel(
            self.fixed, self.covariance_slice, self._structures[seed].make_effects
        )

    def _build_integrand(self) -> DenseFieldModel:
        self.support_covariance.check_dense_memory(
            self.covariance.parameters.size + 8, self.latent_count
        )
        return DenseFieldModel(
            self._build_latent_model(dense=True),
            self.parameters,
            self.get_starts,
            self.latent_count,
        )

    def likelihood(self, method: str = "auto", seed: int | None = 0) -> Likelihood:
        selected = self.options.select_method(method, self.is_dense(), "auto")
        if selected == "pairwise":
            stretch = self.covariance.kernel.compute_axis_scales(
                self.covariance.shape(self.get_metric_coordinates())
            )
            neighbour_pairs = pairs.select_likelihood_pairs(
                self.space, stretch, self.options, _MAX_COMPLETE_PAIRS, _PAIR_NEIGHBOUR_COUNT
            )
            model = self._build_latent_model(dense=True), self.covariance, self.parameters
            return LatentPairwise(
                *model, neighbour_pairs, self.get_starts, self.simulate, self.options, seed
            )
        if selected == "monte-carlo":
            return self._build_monte_carlo(None, seed)
        laplace = self._build_laplace(self.is_dense(selected), seed)
        if self.normal:
            laplace.method = "vecchia" if laplace.prior_description else "exact"
            return laplace
        if method == "ep" or (method == "auto" and self._has_sparse_categories):
            return self._build_propagation(laplace, seed, method == "auto")
        if method == "auto":
            laplace.select_upgrade = partial(self._upgrade_laplace, laplace, seed)
            laplace.remedy = self._suggest_method(after_laplace=True)
        if selected == "vecchia":
            laplace.method = selected
        return laplace

    def _build_laplace(self, dense: bool, seed: int | None = 0) -> FieldLaplace:
        if dense:
            laplace = self._build_integrand().make_laplace()
            if groups := self.covariance.groups:
                effect_count = sum(group.term.width for group in groups)
                laplace.ridge_finder = RidgeFinder(laplace.rows, effect_count + 3)
            return laplace
        laplace = FieldLaplace(
            self._build_latent_model(False, seed), self.parameters, self.get_starts, work=1e9
        )
        laplace.prior_description = (
            f", on Vecchia's approximation with {self.neighbour_count} neighbours"
        )
        laplace.tolerance = float(np.clip(2e-6 * self.support_covariance.size, 1e-4, 0.02))
        return laplace

    def _build_propagation(
        self, laplace: FieldLaplace, seed: int | None, is_automatic: bool
    ) -> ExpectationPropagation:
        def upgrade(x: Array, error: ApproximationError, covariance: Array) -> Likelihood | None:
            return (
                self._build_monte_carlo(x, seed)
                if compute_bias(error, covariance) > _SAMPLING_THRESHOLD
                else None
            )

        propagation = ExpectationPropagation(
            laplace, upgrade if is_automatic and self._can_sample(laplace) else None
        )
        propagation.remedy = self._suggest_method(after_laplace=False) if is_automatic else None
        return propagation

    def _suggest_method(self, after_laplace: bool) -> str:
        """Return a note that names a more accurate method which applies to this model."""
        if after_laplace and "ep" in self.methods:
            return "Use method='ep', which is slower and much closer."
        exact = ", or method='monte-carlo', which is exact but slow"
        return (
            "Use method='pairwise', whose integrals are accurate but whose errors are larger"
            f"{exact * (self.latent_count <= _MAX_MONTE_CARLO_LATENTS)}."
        )

    def _build_monte_carlo(self, x: Array | None, seed: int | None) -> Likelihood:
        from likewise.likelihoods.marginal.monte_carlo.likelihood import MonteCarlo

        integral = self._build_integrand()
        if x is None and self._has_sparse_categories:
            x = (
                ExpectationPropagation(integral.make_laplace())
                .find_approximate_maxima(0.1, self.get_starts()[:1], max_step=2)
                .x[0]
            )
        return MonteCarlo(integral, x, seed)

    def _upgrade_laplace(
        self,
        laplace: FieldLaplace,
        seed: int | None,
        x: Array,
        error: ApproximationError,
        covariance: Array,
    ) -> Likelihood | None:
        """Return a more accurate likelihood than `laplace`, or None.

        Monte Carlo is exact, but slow unless the posterior is nearly Gaussian.
        """
        if self._can_sample(laplace) and (abs(error.value) < 0.1 or not self._can_propagate):
            return self._build_monte_carlo(x, seed)
        is_biased = compute_bias(error, covariance) > (
            NEGLIGIBLE_BIAS if laplace.prior_description else 0.02
        )
        return (
            self._build_propagation(laplace, seed, True)
            if is_biased and self._can_propagate
            else None
        )

    def _can_sample(self, laplace: FieldLaplace) -> bool:
        return (
            not laplace.prior_description
            and self.latent_count <= _MAX_SAMPLED_LATENTS
            and self.nobs <= _MAX_SAMPLED_ROWS
        )

    @property
    def _can_propagate(self) -> bool:
        """Whether expectation propagation applies and is within the budget."""
        return "ep" in self.methods and self.latent_count + self.nobs / 20 <= _MAX_EP_LATENTS

    @cached_property
    def _has_sparse_categories(self) -> bool:
        """Whether sites have so few categorical outcomes that Laplace has spurious maxima."""
        response = self.fixed.response
        trials = self.nobs if response.trials is None else response.trials.sum()
        is_categorical = self.fixed.family.name in CATEGORICAL_FAMILIES
        return bool(
            is_categorical and trials < 4 * self.support_covariance.size and self._can_propagate
        )

    def describe_sample(self) -> SampleStructure | None:
        return (
            describe_latent_model(self._build_latent_model(dense=True), 1)
            if self.is_dense()
            else None
        )

    def build_joint_density(self, x: Array) -> JointIntegrand | None:
        return self._build_integrand().make_joint_integrand(x) if self.is_dense() else None

    def find_starts(self) -> Array:
        """Return starting points from a Gaussian fit to the working residuals at each site."""
        fixed, spatial = self.fixed, self.covariance_slice
        fixed_x = RowLikelihood(fixed, Parameters(fixed.blocks)).find_approximate_maxima(0.1).x[0]
        x = np.insert(fixed_x, spatial.start, np.zeros(spatial.stop - spatial.start))
        counts, unit = np.bincount(self.site_index), fixed.designs["e"].unit
        site_residuals = (
            np.bincount(self.site_index, self.compute_working_residuals(fixed, x)) / counts
        )
        noisy = replace(
            self.support_covariance, nugget=make_sd_transform("noise", unit), noise=1 / counts
        )
        columns = np.array([np.full(len(counts), unit), site_residuals])
        data = GaussianData(Coefficients(["level"], np.eye(1)), columns, noisy)
        neighbourhood = (
            None if self.is_dense() else partial(self.build_neighbourhood, sources=noisy)
        )
        starts = []
        for level, *covariance_x, _ in fit_pilot(data, neighbourhood)[:2]:
            x[spatial] = covariance_x
            x[spatial.start] = max(covariance_x[0], 1.5)
            starts.append(x.copy())
            mean = np.asarray(fixed.mean.matrix).mean(axis=0)
            starts[-1][fixed.mean.columns] += np.clip(level, -3, 3) * mean / unit
        return np.array(starts)

    def _approximate_posterior(self, x: Array, dense: bool) -> _GaussianPosterior:
        """Return a Gaussian posterior of the latents, correcting a Laplace mode for skewness."""
        laplace = self._build_laplace(dense)
        if self._has_sparse_categories:
            state = ExpectationPropagation(laplace).compute_state(x) or raise_singular_covariance()
            residuals = state.site_shifts - state.weights * state.means
            return _GaussianPosterior(
                state.effects, state.factor, state.u, state.weights, residuals, state.variances
            )
        approximation = laplace.approximate(x) or raise_singular_covariance()
        expansion, variances = approximation.expansion, approximation.traces.leverages
        mean = expansion.u + approximation.mode_adjoint
        predictor_shift = expansion.effects.apply_design(approximation.mode_adjoint)
        residuals = (
            expansion["e"] - expansion.weights * predictor_shift + expansion["eee"] * variances / 2
        )
        return _GaussianPosterior(
            cast(FieldEffects, expansion.effects),
            approximation.factor,
            mean,
            expansion.weights,
            residuals,
            variances,
        )

    def compute_posterior(self, x: Array, dense: bool) -> FieldPosterior:
        effects, factor, mean, weights, _, _ = self._approximate_posterior(x, dense)
        coefficient_count, size, site_count = (
            self.covariance_slice.start,
            self.latent_count,
            self.support_covariance.size,
        )
        design = np.asarray(self.fixed.mean.matrix)
        # Increasing every ordinal threshold is equivalent to decreasing the predictor.
        thresholds = np.full(
            (len(design), coefficient_count - design.shape[1]),
            -1 / max(coefficient_count - design.shape[1], 1),
        )
        mode_jacobian = -factor.solve(
            effects.apply_design_transpose(weights[:, None] * np.hstack([design, thresholds]))
        )
        noise = (
            np.eye(size)
            if dense
            else make_rng(0).standard_normal((size, _DRAW_COUNT)) / _DRAW_COUNT**0.5
        )
        table = effects.values(
            np.column_stack([mean, mode_jacobian, factor.apply_covariance_root(noise)])
        )
        field_covariance, field_indices = self.support_covariance.drop_groups()
        field, field_x = (
            effects.loadings.ratio * table[:site_count],
            x[self.covariance_slice][field_indices],
        )
        return FieldPosterior(
            field_covariance,
            field_x,
            field,
            table[site_count:],
            coefficient_count,
            max(self.neighbour_count, 30),
            dense,
        )

    def compute_leave_one_out(self, x: Array) -> tuple[Array, Array]:
        """Return the cavity mean and sd of each row under the Gaussian posterior."""
        posterior = self._approximate_posterior(x, self.is_dense())
        variances = posterior.variances / np.maximum(
            1 - posterior.weights * posterior.variances, 1e-12
        )
        return posterior.effects.apply_design(
            posterior.mean
        ) - variances * posterior.residuals, np.sqrt(variances)

    def compute_cdf_bounds(self, x: Array) -> tuple[Array, Array]:
        """Return P(Y < y) and P(Y <= y) for each row, conditional on the other rows."""
        (mean, sd), fixed_x = self.compute_leave_one_out(x), self.select_fixed_coordinates(x)
        steepness = sd * np.sqrt(np.abs(self.fixed.make_distribution(fixed_x, mean)["ee"]))
        return compute_marginal_cdf(
            self.fixed, fixed_x, mean, sd, float(np.nanmax(steepness, initial=0.1))
        )

    def draw_responses(
        self, fixed: FixedEffectsModel, x: Array, fields: Array, rng: np.random.Generator
    ) -> Array:
        return fixed.draw(self.select_fixed_coordinates(x), len(fields), rng, fields)

    def compute_working_residuals(self, fixed: FixedEffectsModel, x: Array) -> Array:
        """Return working residuals, evaluated at shrunken modes so that they are bounded."""
        fixed_x, unit = self.select_fixed_coordinates(x), fixed.designs["e"].unit
        modes = find_row_modes(fixed, fixed_x, np.full(fixed.response.y.shape[-1], unit**2))
        partials = fixed.make_distribution(fixed_x, modes)
        return modes + partials["e"] / np.maximum(-partials["ee"], 0.1 / unit**2)
