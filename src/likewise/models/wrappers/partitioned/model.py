"""A formula model of a table that is never in memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import pandas as pd

from likewise.data.formula.expressions import use_shared_state
from likewise.errors import NotApplicableError
from likewise.inference.description import ModelDescription
from likewise.inference.model import Model
from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.combinators import partitions as sums
from likewise.likelihoods.combinators.partition_totals import PartitionTotals
from likewise.models.formula.mixed.model import MixedModel
from likewise.models.formula.mixed.posterior import RandomEffectsPosterior
from likewise.models.formula.model import FormulaModel, Regression
from likewise.models.formula.row_predictions import LatentEffect
from likewise.models.wrappers.partitioned.chunk_models import (
    InMemoryModel,
    make_partition_totals,
    rebind_model,
    summarize_pilot,
)
from likewise.numerics.arrays import Array

if TYPE_CHECKING:
    from likewise.inference.fit import Fit

METHODS = ("exact", "laplace", "quadrature")


@dataclass(frozen=True)
class TableStatistics:
    """Statistics of the full table that its pilot sample cannot give, as plain data."""

    rows: int
    nobs: int
    facts: Mapping[str, str]
    #: A hash of the rows, responses and weights, for telling whether two fits have the same data.
    fingerprint: Array
    #: The mean of each numeric column, at which marginal means fix it.
    averages: Mapping[str, float]
    #: The fitted state of each transform.
    state: Mapping[str, Any]
    #: The method that `method="auto"` selects.
    method: str
    #: The degrees of freedom under a survey design, and otherwise None.
    residual_df: float | None = None


class PartitionedModel(FormulaModel):
    """`pilot`, the same model on a subsample that has every level, defines the coordinates."""

    is_partitioned = True

    def __init__(
        self,
        pilot: InMemoryModel,
        partition_totals: PartitionTotals,
        statistics: TableStatistics,
        variance: Any = None,
    ) -> None:
        super().__init__(pilot.fixed)
        self.pilot, self.partition_totals, self.table_statistics, self.variance = (
            pilot,
            partition_totals,
            statistics,
            variance,
        )
        self.parameters, self.terms = pilot.parameters, pilot.terms
        self.methods = [method for method in pilot.methods if method in METHODS]
        self.latent_options, self.summary_metadata = (
            pilot.latent_options,
            {**pilot.summary_metadata, **statistics.facts},
        )
        self.table, self.nobs = None, statistics.nobs
        pilot.nobs = statistics.nobs
        rows = np.broadcast_to(np.int8(0), statistics.rows)
        self.observations = replace(
            pilot.observations, values=statistics.fingerprint, rows=rows, weights=None
        )

    def fit(self, method: str | None = None, **options: Any) -> Fit:
        if isinstance(self.pilot, Regression) and method not in self.alternative_model_factories:
            self.pilot.check_residual_variance(
                self._merge_fit_defaults("fixed", options.get("fixed"))
            )
        return super().fit(method, **options)

    def likelihood(self, method: str = "auto", seed: int | None = 0) -> Likelihood:
        statistics = self.table_statistics
        is_exact = statistics.method == "exact" and method != "quadrature"
        selected_method = statistics.method if is_exact or method == "auto" else method
        arguments = (
            summarize_pilot(self.pilot, selected_method),
            self.partition_totals,
            selected_method,
        )
        if statistics.residual_df is not None:
            weighted = sums.PartitionedDesignLikelihood(*arguments)
            weighted.residual_df, weighted.variance = statistics.residual_df, self.variance
            return weighted
        if selected_method == "laplace":
            laplace = sums.PartitionedLaplace(*arguments)
            laplace.upgrade = (lambda *_: None) if method == "auto" else None
            return laplace
        if selected_method == "quadrature":
            return sums.PartitionedQuadrature(*arguments)
        is_reml = isinstance(self.pilot, MixedModel) and self.pilot.reml
        return (sums.PartitionedREML if is_reml else sums.PartitionedLikelihood)(*arguments)

    def select_fixed_coordinates(self, x: Array) -> Array:
        return self.pilot.select_fixed_coordinates(x)

    def compute_small_sample_correction(
        self, fit: Fit, gradient: Array
    ) -> tuple[float, Array | float]:
        return self.pilot.compute_small_sample_correction(fit, gradient)

    def get_warnings(self, x: Array) -> list[str]:
        return self.pilot.get_warnings(x)

    def without_reml(self) -> Model:
        pilot: Any = self.pilot.without_reml()
        return (
            self
            if pilot is self.pilot
            else PartitionedModel(pilot, self.partition_totals, self.table_statistics)
        )

    def get_fixed_design(self) -> Array | None:
        return self.pilot.get_fixed_design()

    def find_nesting_constraints(self, other: ModelDescription) -> Mapping[str, float] | None:
        table = self.fixed.table
        if not (isinstance(other, PartitionedModel) and set(other.fixed.table) <= set(table)):
            return None
        return self.pilot.find_nesting_constraints(rebind_model(other.pilot, table))

    def predict(self, fit: Fit, data: Any, **options: Any) -> pd.Series | pd.DataFrame:
        if data is None:
            raise NotApplicableError(
                "The rows of partitioned data are not in memory. Pass the rows to predict."
            )
        return super().predict(fit, data, **options)

    def compute_marginal_means(self, fit: Fit, factors: Sequence[str], **options: Any) -> Any:
        default_values = {
            name: value
            for name, value in self.table_statistics.averages.items()
            if name not in factors
        }
        return super().compute_marginal_means(
            fit, factors, **options | {"at": default_values | (options.get("at") or {})}
        )

    def predict_latent_effect(
        self, fit: Fit, table: pd.DataFrame, **options: Any
    ) -> tuple[Any, ...]:
        """Predict each group as new from the pilot, then overwrite from the chunk that has it."""
        effect = self.pilot.predict_latent_effect(fit, table, **options)
        x, errors = fit.x, options.get("errors", True)
        if not effect or options.get("effects", "fitted") != "fitted":
            return effect
        table = table[[name for name in table if name in self.fixed.table]]

        def predict_known_groups(model: MixedModel) -> tuple[Array, LatentEffect] | None:
            in_chunk = np.zeros(len(table), bool)
            for term in model.structure.terms:
                is_labelled = table[term.columns].notna().all(axis=1).to_numpy()
                in_chunk[is_labelled] |= term.encode_groups(table[is_labelled]) >= 0
            rows = np.flatnonzero(in_chunk)
            if not len(rows):
                return None
            return rows, RandomEffectsPosterior(model.marginal, x).predict_effect(
                table.iloc[rows], False, errors
            )

        for rows, chunk_effect in filter(
            None, self.partition_totals.map_models(predict_known_groups)
        ):
            for full_array, chunk_array in zip(effect, chunk_effect, strict=True):
                if isinstance(full_array, np.ndarray):
                    full_array[rows] = chunk_array
        return effect

    def predict_latent(self, fit: Fit) -> pd.DataFrame:
        if not isinstance(self.pilot, MixedModel):
            return self.pilot.predict_latent(fit)
        x = fit.x
        table = pd.concat(
            self.partition_totals.map_models(
                lambda model: RandomEffectsPosterior(model.marginal, x).table()
            )
        )
        labels = table.groupby(["group", "effect"], sort=False).ngroup()
        numbers = pd.to_numeric(table["level"], errors="coerce")
        return table.iloc[np.lexsort((table["level"], numbers, labels))].reset_index(drop=True)

    def get_plot_functions(self) -> Mapping[str, Any]:
        return {}

    def compute_check_tables(self, fit: Fit, seed: int | None) -> NoReturn:
        self.raise_unsupported("the residual of each row")

    def build_gaussian_model(self) -> NoReturn:
        self.raise_unsupported("the covariance of all the rows")

    def encode_row_labels(self, labels: Any) -> NoReturn:
        raise NotApplicableError(
            "For clustered errors on partitioned data, fit to Design(data, psu=COLUMN) (--psu)."
        )

    def get_saved_content(self, fit: Fit) -> dict[str, Any]:
        """Return the pilot's rows, and the totals at the estimate that Wald inference needs."""
        x, likelihood = fit.x, fit.likelihood
        (
            likelihood.evaluate(x),
            likelihood.compute_information(x),
            fit.calibration.compute_variability(x),
        )
        totals = {
            name: list(v)
            for (name, point), v in self.partition_totals.cache.items()
            if point == x.tobytes()
        }
        saved_state = {"census": asdict(self.table_statistics), "x": x, "totals": totals}
        recipe = self.pilot.make_recipe() | {"partitioned": saved_state}
        return {"recipe": recipe, "table": self.fixed.table, "rows": None}

    def raise_unsupported(self, capability: str) -> NoReturn:
        raise NotApplicableError(
            f"This needs {capability}, which a fit to partitioned data does not have. Fit a "
            "sample that is in memory."
        )


def restore_partitioned_model(
    build_pilot: Callable[[], Any], saved_state: Mapping[str, Any]
) -> Model:
    """Rebuild the model of a saved fit from its pilot and totals, without the data."""
    statistics = TableStatistics(**saved_state["census"])
    with use_shared_state(dict(statistics.state)):
        pilot = build_pilot()
    partition_totals = make_partition_totals(pilot, None)
    partition_totals.cache = {
        (name, saved_state["x"].tobytes()): totals for name, totals in saved_state["totals"].items()
    }
    return PartitionedModel(pilot, partition_totals, statistics)
