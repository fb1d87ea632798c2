"""The interface through which inference reads a model. It does not depend on `Fit`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Never, NoReturn

import numpy as np
import pandas as pd

from likewise.errors import DataError, ModelError, NotApplicableError
from likewise.inference.sample_structure import SampleStructure
from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.marginal.integrands import JointIntegrand
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, Objective, vectorize_indexed_objective
from likewise.numerics.parameters import Parameters

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from likewise.inference.higher_order.canonical import CanonicalParameter
    from likewise.inference.higher_order.gaussian_model import GaussianLinearModel


@dataclass(frozen=True)
class Observations:
    """The data that a likelihood refers to. Fits are comparable only if these agree."""

    name: str
    values: Array
    #: The position of each row that was used, in the table that the user gave.
    rows: Array
    weights: Array | None = None
    #: Whether the likelihood is a probability mass, which is not comparable with a density.
    discrete: bool = False
    #: False at the elements of `values` that the likelihood ignores; None if it uses them all.
    mask: Array | None = None

    @property
    def unmasked_values(self) -> Array:
        return self.values if self.mask is None else self.values[self.mask]


@dataclass(frozen=True)
class Term:
    """The parameters that a formula term adds, and the variables that it uses."""

    parameters: Sequence[str]
    variables: frozenset[str] = frozenset()
    #: The value of each parameter when the term is absent.
    null: float = 0.0


@dataclass(frozen=True)
class Candidate:
    """A model at given parameters, for `compare`."""

    model: ModelDescription
    x: Array


class ModelDescription[FitT = Never](ABC):
    """A family of distributions, bound to its data.

    Beyond `likelihood`, each method is a capability: the default raises NotApplicableError.
    `FitT` is the type of fit that the post-fit methods, such as `predict`, receive.
    """

    #: One line that says what the model is, such as its formula.
    description: str
    parameters: Parameters
    observations: Observations
    nobs: int
    #: The values of `method=` that apply, besides "auto".
    methods: Sequence[str] = ("exact",)
    #: Labelled values for the header of a summary, such as the family or the number of groups.
    summary_metadata: Mapping[str, str] = {}
    #: Messages about the data, such as the rows dropped.
    notes: Sequence[str] = ()
    terms: Mapping[str, Term] = {}
    #: Coefficients dropped because their columns are linearly dependent. They are reported as NaN.
    aliased: Sequence[str] = ()
    #: Parameters whose divergence to infinity is a boundary, as when a probability tends to zero.
    boundary_at_infinity_names: Sequence[str] = ()
    #: Named functions of the working vector that users may test like parameters.
    derived: Mapping[str, Callable[[Array], float]] = {}
    #: The columns of the rows that were used, under the user's index.
    table: pd.DataFrame | None = None
    #: Whether the data are in partitions, so that each evaluation already uses all the workers.
    is_partitioned: bool = False
    #: The user's function, for a custom model. It is not saved to a file.
    function: Any = None
    #: Options of `fit` that were given when the model was built.
    fit_defaults: Mapping[str, Any] = {}

    def at(self, params: Mapping[str, Any] | None = None) -> Candidate:
        """Bind this model to parameter values, for `compare`.

        Parameters
        ----------
        params : mapping, optional
            Values by name, on the natural scale.

        Returns
        -------
        Candidate

        Examples
        --------
        >>> candidate = model.at({"Intercept": 250, "Days": 10, "sigma": 48})
        """
        values = self.flatten_values(self._merge_fit_defaults("fixed", params))
        return Candidate(self, self.parameters.parse_values(values))

    def flatten_values(self, values: Mapping[str, Any]) -> dict[str, float]:
        """Return `values` with one entry for each scalar parameter that is not aliased."""
        return {name: value for name, value in dict(values).items() if name not in self.aliased}

    @abstractmethod
    def likelihood(self, method: str = "auto", seed: int | None = 0) -> Likelihood:
        """Build the likelihood that `method` names. `seed` applies if it is sampled."""

    def get_warnings(self, x: Array) -> list[str]:
        """Return warnings about estimates at `x` that the data support poorly."""
        return []

    def build_joint_density(self, x: Array) -> JointIntegrand | None:
        """Return the integrands over the latent variables at `x`, or None if there are none."""
        return None

    def simulate(self, x: Array, n: int, rng: np.random.Generator) -> Array:
        """Return `n` responses along the leading axis, each with new latent variables."""
        self.raise_unsupported("simulation")

    def with_response(self, response: Array) -> ModelDescription[FitT]:
        """Return this model, with the same working coordinates, for one result of `simulate`."""
        self.raise_unsupported("simulation")

    def make_replicate_objective(
        self, responses: Array, method: str, seed: int | None
    ) -> Objective:
        """Return the log-likelihoods of simulated `responses` as one batched objective."""
        likelihoods = [self.with_response(y).likelihood(method, seed) for y in responses]
        return vectorize_indexed_objective(lambda x, k: likelihoods[k].evaluate(x))

    def make_replicate_evaluator(
        self, responses: Array, method: str, seed: int | None
    ) -> Callable[[Array], Evaluation]:
        """Return a function that evaluates every replicate's log-likelihood at one point."""
        objective, count = self.make_replicate_objective(responses, method, seed), len(responses)
        return lambda x: objective(np.tile(x, (count, 1)), np.arange(count))

    def compute_cdf_bounds(self, x: Array) -> tuple[Array, Array]:
        """Return P(Y < y) and P(Y <= y) for each observation, for quantile residuals."""
        self.raise_unsupported("a distribution function")

    def build_canonical_parameter(
        self, x: Array, responses: Array | None = None, mean: bool = False
    ) -> CanonicalParameter | None:
        """Return the local canonical parameter for r*, or None if it must be simulated.

        `x` has a row of estimates for each of `responses`, which default to the observed data.
        `mean` selects Skovgaard's form.
        """
        return None

    def build_gaussian_model(self) -> GaussianLinearModel | None:
        """Return the mean and covariance of a Gaussian response with a linear mean, or None."""
        return None

    def describe_sample(self) -> SampleStructure | None:
        """Return what `method="auto"` needs to correct tests for a small sample, if anything."""
        return None

    def without_reml(self) -> ModelDescription[FitT]:
        """Return this model, with the same working coordinates, for a fit by ML."""
        return self

    def get_fixed_design(self) -> Array | None:
        """Return the fixed-effect columns that a restricted likelihood integrates out."""
        return None

    def find_nesting_constraints(self, other: ModelDescription) -> Mapping[str, float] | None:
        """Return the constraints that reduce this model to `other`, or None if it is not nested.

        Only parameters that are fixed on a boundary need be listed.
        """
        return None

    def predict(self, fit: FitT, data: Any, **options: Any) -> pd.Series | pd.DataFrame:
        self.raise_unsupported("prediction")

    def compute_marginal_means(self, fit: FitT, factors: Sequence[str], **options: Any) -> Any:
        self.raise_unsupported("factors to average over")

    def predict_latent(self, fit: FitT) -> pd.DataFrame:
        self.raise_unsupported("latent variables")

    def get_plot_functions(self) -> Mapping[str, Callable[[FitT], Figure]]:
        """Return the model-specific plot functions, by the name that `Fit.plot` takes."""
        return {}

    def compute_check_tables(self, fit: FitT, seed: int | None) -> dict[str, pd.DataFrame]:
        """Return the model-specific tables for `Fit.check`, by caption."""
        return {}

    def predict_for_residual_plot(self, fit: FitT) -> pd.Series | pd.DataFrame:
        """Return the abscissae of a residual plot: predictions that ignore the row's response."""
        self.raise_unsupported("prediction")

    def make_recipe(self) -> dict[str, Any]:
        """Return plain data from which `load` rebuilds this model. `kind` names the builder."""
        self.raise_unsupported("a form that can be saved")

    def get_saved_content(self, fit: FitT) -> dict[str, Any]:
        """Return the entries of a saved fit that describe the model and its data."""
        return {"recipe": self.make_recipe(), "table": self.table, "rows": self.observations.rows}

    def get_row_labels(self, count: int) -> pd.Index:
        """Return the user's index for a result that has one entry for each row used."""
        table = self.table
        return table.index if table is not None and len(table) == count else pd.RangeIndex(count)

    def encode_row_labels(self, labels: Any) -> Array:
        """Return zero-based codes for a column name, or for labels of the used or of all rows."""
        if isinstance(labels, str):
            if self.table is None or labels not in self.table:
                raise DataError(f"The model holds no column {labels!r}. Pass data[{labels!r}].")
            labels = self.table[labels]
        rows, column = self.observations.rows, pd.Series(labels)
        row_index = self.get_row_labels(len(rows))
        if (
            isinstance(labels, pd.Series)
            and column.index.is_unique
            and column.index.nlevels == row_index.nlevels
            and row_index.isin(column.index).all()
        ):
            column = column.loc[row_index]
        elif len(column) > rows.max():
            column = column.iloc[rows]
        if len(column) != len(rows):
            raise DataError(f"There are {len(column)} labels for {len(rows)} rows.")
        if missing := int(column.isna().sum()):
            raise DataError(f"{missing} of the rows used have no cluster label.")
        return pd.factorize(column)[0]

    def build_response_table(self, responses: Array) -> pd.DataFrame:
        """Return the results of `simulate` as a table with a column for each."""
        columns = responses.reshape(len(responses), -1).T
        return pd.DataFrame(columns, self.get_row_labels(len(columns))).add_prefix("sim_")

    def _merge_fit_defaults(self, option: str, values: Any) -> dict[str, Any]:
        parts = [part for part in (self.fit_defaults.get(option), values) if part is not None]
        for part in parts:
            if not hasattr(part, "items"):
                raise ModelError(f"Give parameters by name, as in {{'x': 0}}, not as {part!r}.")
        return {name: value for part in parts for name, value in part.items()}

    def raise_unsupported(self, capability: str) -> NoReturn:
        raise NotApplicableError(
            f"This operation requires {capability}, which this model does not have."
        )
