"""The sampling design of a survey, and design-based variances of totals."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from likewise.data.survey.calibration import Calibration, Margins, calibrate_weights
from likewise.data.survey.replicates import Replicates
from likewise.data.survey.stages import Stage, sum_by_code
from likewise.errors import DataError
from likewise.numerics.arrays import Array


@dataclass(frozen=True)
class Survey:
    """A sampling design. Arrays have an entry for every sampled row, in the domain or not."""

    weights: Array
    stages: tuple[Stage, ...]
    #: The rows of the population under study. The others stay in the variance.
    domain: Array
    #: For the leading stages, where known: the inverse inclusion probability of each row's unit.
    unit_weights: tuple[Array, ...] = ()
    calibrations: tuple[Calibration, ...] = ()
    #: If there are replicates, they give the variance.
    replicates: Replicates | None = None
    #: User-specified degrees of freedom.
    stated_df: float | None = None

    @property
    def rows(self) -> Array:
        """The indices of the domain's rows of nonzero weight."""
        return np.flatnonzero(self.domain & (self.weights != 0))

    def compute_deviations(self, values: Array, rows: Array) -> Array:
        """Return D such that D @ D.T is the variance of the totals of `values`.

        `values` (variables, rows) are already weighted, and are zero outside `rows`.
        """
        if self.replicates is not None:
            totals = self.replicates.compute_totals(values / self.weights[rows], rows)
            return self.replicates.compute_deviations(totals, values.sum(axis=1))
        stages = [self.stages[0], *(stage for stage in self.stages[1:] if stage.reach.any())]
        if self.calibrations:
            padded_values = np.zeros((len(values), len(self.weights)))
            padded_values[:, rows] = values
            for calibration in reversed(self.calibrations):
                padded_values = calibration.compute_residuals(padded_values)
            values, rows = padded_values, np.arange(len(self.weights))
        parts = [
            stage.compute_deviations(
                sum_by_code(values, stage.units[rows], len(stage.strata)),
                stage.find_occupied(rows)[1] if stage.is_singleton.any() else None,
            )
            for stage in stages
        ]
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def compute_variance(self, values: Array, rows: Array) -> Array:
        deviations = self.compute_deviations(values, rows)
        return deviations @ deviations.T

    def df(self, rows: Array) -> float:
        """Return the count of PSUs minus strata that contain `rows`, or replicate rank minus 1."""
        if self.stated_df is not None:
            return self.stated_df
        if self.replicates is not None and not self.stages:
            return self.replicates.compute_rank(rows) - 1
        units, strata = self.stages[0].find_occupied(rows)
        df = int(units.sum() - strata.sum())
        if not df and len(self.stages) > 1 and (self.stages[0].fractions[strata] == 1).all():
            return replace(self, stages=self.stages[1:]).df(rows)
        return df if self.replicates is None else min(df, len(self.replicates.scales) - 1)

    def calibrate(self, margins: Margins, method: str, bounds: tuple[float, float]) -> Survey:
        """Return the design with its weights, and each replicate, calibrated to `margins`."""
        weights = calibrate_weights(self.weights, margins, method, bounds)
        replicates = self.replicates
        if replicates is not None:
            replicate_weights = np.empty_like(replicates.weights)
            for k, original_weights in enumerate(replicates.weights):
                try:
                    replicate_weights[k] = calibrate_weights(
                        original_weights, margins, method, bounds
                    )
                except DataError as error:
                    raise DataError(f"In replicate {k + 1}: {error}") from None
            replicates = replace(replicates, weights=replicate_weights)
        step = Calibration(margins.columns, margins.values, self.weights, weights)
        steps = (*self.calibrations, step)
        return replace(self, weights=weights, calibrations=steps, replicates=replicates)

    def get_summary_metadata(self, rows: Array) -> dict[str, str]:
        parts = []
        if self.stages:
            first_stage = self.stages[0]
            parts += [f"{len(first_stage.sizes):,} strata"] * (len(first_stage.sizes) > 1)
            parts += [f"{len(first_stage.strata):,} PSUs"]
            parts += [f"{len(self.stages)} stages"] * (len(self.stages) > 1)
            parts += ["without replacement"] * bool(first_stage.fractions.any())
        if self.replicates is not None:
            parts += [f"{len(self.replicates.scales):,} replicates"]
        parts += ["calibrated"] * bool(self.calibrations)
        facts = {"Design": ", ".join([*parts, f"{self.df(rows):,g} df"])}
        if not self.domain.all():
            facts["Domain"] = f"{self.domain.sum():,} of {len(self.domain):,} rows"
        return facts

    def to_recipe(self) -> dict[str, Any]:
        """Return the serialisable data from which `from_recipe` rebuilds the design."""
        return _get_saved_fields(self) | {
            "stages": [_get_saved_fields(stage) for stage in self.stages],
            "calibrations": [_get_saved_fields(step) for step in self.calibrations],
            "replicates": self.replicates and _get_saved_fields(self.replicates),
        }

    @classmethod
    def from_recipe(cls, recipe: Mapping[str, Any]) -> Survey:
        parts: dict[str, Any] = {
            "stages": tuple(Stage(**stage) for stage in recipe["stages"]),
            "calibrations": tuple(Calibration(**step) for step in recipe["calibrations"]),
            "replicates": recipe["replicates"] and Replicates(**recipe["replicates"]),
        }
        survey = cls(**{**recipe, **parts})
        codes = [array for stage in survey.stages for array in (stage.units, stage.strata)]
        if any(not 0 <= array.min() <= array.max() < len(survey.weights) for array in codes):
            raise ValueError("its design has clusters that its rows cannot have")
        if any(array.shape != survey.weights.shape for array in survey.unit_weights):
            raise ValueError("its design has weights for other rows")
        return survey


def _get_saved_fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record) if field.compare}
