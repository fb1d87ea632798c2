"""A Gaussian response with a field, whose latent variables are integrated in closed form."""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import solve_triangular

from likewise.distributions.kernels.space import Space
from likewise.errors import NotApplicableError
from likewise.inference.hypotheses.bootstrap import GridStatistic
from likewise.inference.quantities import Constraints
from likewise.inference.sample_structure import SampleStructure
from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.gaussian_process import pairs
from likewise.likelihoods.gaussian_process.covariance import Covariance
from likewise.likelihoods.gaussian_process.covariance_roots import CovarianceRoot, DenseRoot
from likewise.likelihoods.gaussian_process.exact import ExactLikelihood
from likewise.likelihoods.gaussian_process.grid_statistic import compute_grid_ratios
from likewise.likelihoods.gaussian_process.kriging import FieldPosterior
from likewise.likelihoods.gaussian_process.likelihood import GaussianData
from likewise.likelihoods.gaussian_process.pilot import fit_pilot
from likewise.likelihoods.gaussian_process.vecchia import VecchiaLikelihood
from likewise.likelihoods.independent.predictor import Predictor
from likewise.models.formula.fields import small_sample
from likewise.models.formula.fields.model import FieldModel
from likewise.models.formula.fields.options import FieldOptions
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.numerics.arrays import Array

if TYPE_CHECKING:
    from likewise.inference.fit import Fit
    from likewise.inference.higher_order.gaussian_model import GaussianLinearModel

#: Above the first count of pairs, each row is paired only with the second count of neighbours.
_MAX_COMPLETE_PAIRS, _PAIR_NEIGHBOUR_COUNT = 20_000, 20
#: Beyond this many rows, eigendecompositions for the test of no field take many seconds.
_MAX_GRID_ROWS = 1000


class GaussianField(FieldModel):
    """A field under a normal response with the identity link."""

    methods = ("exact", "vecchia", "tapered", "pairwise")

    def __init__(
        self, fixed: FixedEffectsModel, options: FieldOptions, space: Space, covariance: Covariance
    ) -> None:
        super().__init__(fixed, options, space, covariance, [])
        self.support_covariance, self.support_index = covariance, slice(None)

    @property
    def data(self) -> GaussianData:
        mean = self.fixed.mean
        assert mean.matrix is not None
        columns = np.vstack([mean.matrix.T, self.fixed.response.y - mean.offset])
        block = self.fixed.designs["e"].make_block()
        return GaussianData(block, columns, self.covariance, bool(self.options.reml))

    def likelihood(self, method: str = "auto", seed: int | None = 0) -> Likelihood:
        options, selected = (
            self.options,
            self.options.select_method(method, self.is_dense(), "exact"),
        )
        if selected == "exact":
            self.covariance.check_dense_memory(self.covariance.parameters.size + 4)
            return ExactLikelihood(self.data, self.get_starts)
        if selected == "vecchia":
            refine = method == "auto" and options.neighbours is None
            neighbourhood = self.get_neighbourhood(seed)
            return VecchiaLikelihood(
                self.data, self.get_starts, neighbourhood, self.neighbour_count, refine=refine
            )
        if options.reml:
            raise NotApplicableError(f"A {method} likelihood has no REML form. Drop reml=True.")
        from likewise.likelihoods.gaussian_process.composite import (
            PairwiseLikelihood,
            TaperedLikelihood,
        )

        stretch = self.covariance.kernel.compute_axis_scales(
            self.covariance.shape(self.get_metric_coordinates())
        )
        if selected == "tapered":
            neighbour_pairs = pairs.select_taper_pairs(self.space, stretch, options)
            return TaperedLikelihood(
                self.data,
                self.get_starts,
                neighbour_pairs,
                self.build_covariance_root,
                options,
                seed,
            )
        neighbour_pairs = pairs.select_likelihood_pairs(
            self.space, stretch, options, _MAX_COMPLETE_PAIRS, _PAIR_NEIGHBOUR_COUNT
        )
        return PairwiseLikelihood(
            self.data, self.get_starts, neighbour_pairs, self.build_covariance_root, options, seed
        )

    def find_starts(self) -> Array:
        return fit_pilot(self.data, None if self.is_dense() else self.build_neighbourhood)

    def describe_sample(self) -> SampleStructure:
        return SampleStructure(self.nobs, 1)

    def make_grid_statistic(self, held: Constraints) -> GridStatistic | None:
        """Return the statistic for sd(field) = 0, if the nugget is the only other variance."""
        is_no_field = [(target.name, value) for target, value in held] == [("sd(field)", 0)]
        has_only_nugget = self.covariance.nugget and not self.covariance.groups
        if not (is_no_field and has_only_nugget and self.covariance.size <= _MAX_GRID_ROWS):
            return None
        if len(self.observations.values) != self.covariance.size:  # Frequency weights repeat rows.
            return None
        return partial(compute_grid_ratios, self.data, self.fixed.mean.offset)

    def without_reml(self) -> Self:
        return self._with_reml(None)

    def _with_reml(self, reml: bool | None) -> Self:
        other = copy(self)
        other.options, other._cached_starts = replace(self.options, reml=reml), None
        return other

    def get_fixed_design(self) -> Array | None:
        return self.fixed.mean.matrix

    def build_gaussian_model(self) -> GaussianLinearModel:
        from likewise.inference.higher_order.gaussian_model import GaussianLinearModel

        return GaussianLinearModel(
            slice(self.covariance_slice.start),
            [np.asarray(self.fixed.mean.matrix)[None]] if self.is_dense() else [],
            lambda x: [self.covariance.build_matrices(x[self.covariance_slice], 1)],
            lambda: self._with_reml(True),
        )

    def select_fixed_coordinates(self, x: Array) -> Array:
        return x[..., : self.covariance_slice.start]

    def predict(self, fit: Fit, data: Any, **options: Any) -> pd.Series | pd.DataFrame:
        """Predict `data`. With few rows, intervals include the covariance's estimation error."""
        result = super().predict(fit, data, **options)
        is_automatic = (options.get("method") or fit.prediction_method) == "auto"
        is_normal = options.get("above") is None and options.get("quantile") is None
        if not (is_automatic and is_normal and options.get("interval")):
            return result
        if self.covariance.size > small_sample.MAX_ROWS or fit.status == "not-converged":
            return result
        restriction = fit.maximum.restriction
        if (
            restriction.nonlinear_constraints
            or not restriction.compute_tangent_basis(fit.x)[self.covariance_slice].any()
        ):
            return result

        def predict_at(draw: Fit) -> pd.DataFrame:
            return pd.DataFrame(self.predict(draw, data, **options | {"method": "wald"}))

        level = options.get("level", 0.95)
        limits = small_sample.compute_mixture_limits(fit, self.data, predict_at, level)
        result["lower"], result["upper"] = limits
        return result

    def prepare_prediction(self, x: Array) -> Self:
        """Return a copy whose residual variance is the nugget at `x`, which may be zero."""
        other, nugget = (
            copy(self),
            self.covariance.compute_nugget_variance(x[self.covariance_slice]),
        )
        other.fixed = fixed = copy(self.fixed)
        fixed.scalar_offsets = {"s": float(np.log(max(nugget, 1e-200))) / 2}
        fixed.predictors = {"e": fixed.mean, "s": Predictor(slice(0), np.empty((1, 0)))}
        return other

    def compute_posterior(self, x: Array, dense: bool) -> FieldPosterior:
        covariance_x, coefficient_count, columns = (
            x[self.covariance_slice],
            self.covariance_slice.start,
            self.data.columns,
        )
        values = np.column_stack(
            [np.r_[-x[:coefficient_count], 1] @ columns, -columns[:coefficient_count].T]
        )
        effects = np.empty((0, 1 + coefficient_count))
        if self.covariance.groups:
            root = (
                DenseRoot(self.covariance, covariance_x)
                if dense
                else self.build_covariance_root(covariance_x)
            )
            loadings, solved_loadings, posterior_root = self._compute_group_posterior(
                root, covariance_x
            )
            effects = np.hstack(
                [posterior_root @ (posterior_root.T @ (solved_loadings.T @ values)), posterior_root]
            )
            values = np.hstack([values, np.zeros_like(loadings)]) - loadings @ effects
        field_covariance, field_indices = self.covariance.drop_groups()
        return FieldPosterior(
            field_covariance,
            covariance_x[field_indices],
            values,
            effects,
            coefficient_count,
            max(self.neighbour_count, 60),
            dense,
        )

    def _compute_group_posterior(
        self, root: CovarianceRoot, covariance_x: Array
    ) -> tuple[Array, Array, Array]:
        """Return the group loadings A, V^-1 A, and a root of the effects' posterior covariance."""
        loadings = self.covariance.build_group_root(covariance_x).toarray()
        solved_loadings, identity = root.solve(loadings), np.eye(loadings.shape[1])
        lower = np.linalg.cholesky(identity + loadings.T @ solved_loadings)
        return loadings, solved_loadings, solve_triangular(lower, identity, lower=True).T

    def _compute_loo_residuals(self, x: Array) -> tuple[Array, Array]:
        """Return the leave-one-out residuals and their variances."""
        covariance_x, residuals = (
            x[self.covariance_slice],
            self.compute_working_residuals(self.fixed, x),
        )
        root = self.build_covariance_root(covariance_x)
        solved, precisions = root.solve(residuals), root.compute_precision_diagonal()
        if self.covariance.groups:
            _, solved_loadings, posterior_root = self._compute_group_posterior(root, covariance_x)
            explained = solved_loadings @ posterior_root
            solved = solved - explained @ (residuals @ explained)
            precisions = precisions - np.square(explained).sum(axis=1)
        return solved / precisions, 1 / precisions

    def compute_leave_one_out(self, x: Array) -> tuple[Array, Array]:
        loo_residuals, variances = self._compute_loo_residuals(x)
        noise = (
            self.covariance.compute_nugget_variance(x[self.covariance_slice])
            * self.covariance.noise
        )
        return self.compute_working_residuals(self.fixed, x) - loo_residuals, np.sqrt(
            np.fmax(variances - noise, 0)
        )

    def compute_cdf_bounds(self, x: Array) -> tuple[Array, Array]:
        """Return the CDF of each response, conditional on the other rows."""
        loo_residuals, variances = self._compute_loo_residuals(x)
        probabilities = special.ndtr(loo_residuals / np.sqrt(variances))
        return probabilities, probabilities

    def draw_responses(
        self, fixed: FixedEffectsModel, x: Array, fields: Array, rng: np.random.Generator
    ) -> Array:
        return fixed.mean.values(x) + fields

    def compute_working_residuals(self, fixed: FixedEffectsModel, x: Array) -> Array:
        return fixed.response.y - fixed.mean.values(x)
