"""The `Model` interface common to formula models, and regression with independent rows."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from likewise.data.formula.records import Formula
from likewise.errors import DataError, ModelError, check_options
from likewise.inference.description import ModelDescription
from likewise.inference.model import Model
from likewise.inference.quantities import Quantity
from likewise.inference.sample_structure import SampleStructure
from likewise.likelihoods.independent.likelihood import RowLikelihood
from likewise.models.formula import diagnostics, means, prediction
from likewise.models.formula.base import LinearPredictorModel
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.models.formula.nesting import compute_contrasts, find_nesting_constraints
from likewise.models.formula.working_model import describe_regression
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Objective
from likewise.numerics.parameters import Parameters

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from likewise.inference.fit import Fit
    from likewise.inference.higher_order.canonical import CanonicalParameter
    from likewise.inference.higher_order.gaussian_model import GaussianLinearModel


def build_regression_model(formula: str | Formula, data: Any, **options: Any) -> Regression:
    """Build the model for a `formula` without latent terms."""
    fixed = FixedEffectsModel(formula, data, options)
    if fixed.formula.has_latents:
        raise ModelError(f"formula={fixed.formula.text!r} must have no latent terms.")
    return Regression(fixed)


def _make_contrast(name: str, gradient: Array) -> Quantity:
    return Quantity(name, lambda x: float(gradient @ x), lambda x: gradient, is_linear=True)


class FormulaModel(LinearPredictorModel):
    """A formula model with predictions, marginal means and diagnostics."""

    def find_nesting_contrasts(self, other: Model) -> dict[Quantity, float]:
        """Return coefficient contrasts and their values under the nested model `other`."""
        if not isinstance(other, FormulaModel) or self.is_partitioned:
            return {}
        if len(self.fixed.response.y) != len(other.fixed.response.y):
            return {}
        matrix, values = compute_contrasts(self.fixed, other.fixed)
        indices = self.select_fixed_coordinates(np.arange(self.parameters.size))
        gradients = np.zeros((len(matrix), self.parameters.size))
        gradients[:, indices] = matrix[:, : len(indices)]
        return {
            _make_contrast(f"contrast[{index}]", gradient): float(value)
            for index, (gradient, value) in enumerate(zip(gradients, values, strict=True))
        }

    def predict(self, fit: Fit, data: Any, **options: Any) -> pd.Series | pd.DataFrame:
        check_options(options, [*prediction.OPTIONS, *self.latent_options], "option of predict")
        latent_options = {
            name: options.pop(name) for name in self.latent_options if name in options
        }
        return prediction.predict(self, fit, data, latent_options, **options)

    def compute_marginal_means(self, fit: Fit, factors: Sequence[str], **options: Any) -> Any:
        check_options(options, means.OPTIONS, "option of means")
        return means.compute_marginal_means(self, fit, factors, **options)

    def predict_for_residual_plot(self, fit: Fit) -> pd.Series | pd.DataFrame:
        options: dict[str, Any] = {"effects": "zero"} if "effects" in self.latent_options else {}
        options |= {"leave_out": True} if self.fixed.formula.fields else {}
        options |= {"scale": "link"} if self.fixed.family.name == "ordinal" else {}
        return fit.predict(**options)

    def get_plot_functions(self) -> Mapping[str, Callable[..., Figure]]:
        is_survival = self.fixed.family.name in ("weibull", "cox")
        return {"survival": partial(diagnostics.plot_survival, self)} if is_survival else {}

    def compute_check_tables(self, fit: Fit, seed: int | None) -> dict[str, pd.DataFrame]:
        is_count = self.fixed.family.name in ("poisson", "negative_binomial")
        if not is_count or self.nobs > (1000 if self.fixed.formula.fields else 20_000):
            return {}
        return {
            "Counts, and those simulated": diagnostics.simulate_count_statistics(self, fit, seed)
        }

    def build_response_table(self, responses: Array) -> pd.DataFrame:
        index, names = self.fixed.table.index, [f"sim_{k}" for k in range(len(responses))]
        if responses.shape[1] != len(index):
            index = index[self.fixed.get_repeat_indices()]
        if responses.ndim == 2:
            return pd.DataFrame(self.fixed.decode_labels(responses.T), index, names)
        columns = pd.MultiIndex.from_product([names, ["time", "status"]])
        return pd.DataFrame(responses.swapaxes(0, 1).reshape(len(index), -1), index, columns)


class Regression(FormulaModel):
    """A formula model of independent rows."""

    def __init__(self, fixed: FixedEffectsModel) -> None:
        super().__init__(fixed)
        self.parameters = Parameters(fixed.blocks)

    def fit(self, method: str | None = None, **options: Any) -> Fit:
        if method not in self.alternative_model_factories:
            self.check_residual_variance(self._merge_fit_defaults("fixed", options.get("fixed")))
        return super().fit(method, **options)

    def check_residual_variance(self, constraints: Mapping[str, Any]) -> None:
        fixed, design = self.fixed, self.fixed.designs["e"]
        if set(constraints) <= {"df"} and (cause := fixed.describe_exact_fit()):
            raise DataError(
                f"{cause} ({self.nobs:,} rows, {len(design.names)} "
                "coefficients), so its dispersion cannot be estimated."
            )

    def likelihood(self, method: str = "auto", seed: int | None = 0) -> RowLikelihood:
        return RowLikelihood(self.fixed, self.parameters)

    def weighted(self, weights: Array) -> Regression:
        """Return a copy with each row's log density multiplied by its entry in `weights`."""
        return Regression(self.fixed.with_weights(weights))

    def simulate(self, x: Array, n: int, rng: np.random.Generator) -> Array:
        return self.fixed.expand_frequencies().draw(x, n, rng)

    def with_response(self, response: Array) -> Regression:
        return Regression(self.fixed.expand_frequencies().with_response(response))

    def make_replicate_objective(
        self, responses: Array, method: str, seed: int | None
    ) -> Objective:
        return RowLikelihood(
            self.fixed.expand_frequencies().with_response(responses), self.parameters
        ).evaluate_batch

    def compute_cdf_bounds(self, x: Array) -> tuple[Array, Array]:
        return self.fixed.compute_cdf_bounds(x)

    def describe_sample(self) -> SampleStructure:
        return describe_regression(self.fixed)

    def build_canonical_parameter(
        self, x: Array, responses: Array | None = None, mean: bool = False
    ) -> CanonicalParameter | None:
        from likewise.models.formula.pivots import build_row_canonical

        return build_row_canonical(self.fixed, x, responses, mean)

    def find_nesting_constraints(self, other: ModelDescription) -> Mapping[str, float] | None:
        return (
            find_nesting_constraints(self.fixed, other.fixed)
            if isinstance(other, Regression)
            else None
        )

    def build_gaussian_model(self) -> GaussianLinearModel | None:
        from likewise.inference.higher_order.gaussian_model import GaussianLinearModel

        family, columns = self.fixed.family, self.fixed.mean.columns
        if family.name != "gaussian" or not family.canonical or family.log_dispersion:
            return None
        return GaussianLinearModel(
            columns, [], lambda x: [], lambda: self, has_independent_rows=True
        )

    def compute_small_sample_correction(
        self, fit: Fit, gradient: Array
    ) -> tuple[float, Array | float]:
        """Return the correction that gives exact t intervals in the normal linear model."""
        is_model_based = (
            fit.clusters is False and fit.estimates.kind == "full" and "sigma" not in fit.fixed
        )
        if not (is_model_based and self.build_gaussian_model()):
            return super().compute_small_sample_correction(fit, gradient)
        df = self.nobs - (fit.df - 1)
        return self.nobs / df, df

    def make_recipe(self) -> dict[str, Any]:
        return {"kind": "regression", **self.fixed.get_recipe()}
