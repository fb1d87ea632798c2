"""The fixed part of a formula model: response, family, designs and their parameters."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import pandas as pd

from likewise.data.formula.expressions import Expression
from likewise.data.formula.factors import describe_similar_levels, format_level
from likewise.data.formula.records import Formula, list_columns
from likewise.distributions.families.family import Density
from likewise.distributions.families.ordinal import get_threshold_key
from likewise.distributions.families.responses import Response, read_response
from likewise.errors import NotApplicableError, TooLargeError
from likewise.inference.model import Observations, Term
from likewise.likelihoods.independent.observations import ObservationModel
from likewise.likelihoods.independent.predictor import Predictor
from likewise.models.formula.censoring import simulate_censoring
from likewise.models.formula.predictors import LinearDesign
from likewise.models.formula.specification import WEIGHT_OPTIONS, parse_specification
from likewise.models.formula.starts import compute_starting_values, is_exact_fit
from likewise.numerics.arrays import Array
from likewise.numerics.parameters import Block, Coefficients, Positive, Power

_PREFIXES = {"s": "disp:", "z": "zi:"}
_MAX_REPEATED_ROWS = 10_000_000


class FixedEffectsModel(ObservationModel):
    """The observation model that a formula defines: everything but its latent variables.

    It has the first `size` working coordinates. A model with latent variables adds its own.
    """

    def __init__(
        self,
        formula: str | Formula,
        data: Any,
        options: Mapping[str, Any],
        columns: Sequence[str] = (),
    ) -> None:
        spec = parse_specification(formula, data, options, columns)
        self.formula, self.options = spec.formula, spec.options
        self.table, self.rows = spec.sample.table, spec.sample.rows
        self.notes = list(spec.sample.notes)
        self.frequencies, self.precisions = spec.frequencies, spec.precisions
        self.family = spec.family
        self.response = self._read_response(self.table, self.precisions)
        self.density = Density(spec.family, self.response, self.frequencies)
        self.family = self.density.family
        ordinal = self.family.name == "ordinal"
        absorbed = ordinal or self.family.name == "cox"
        #: The design of each predictor that has a formula, by predictor name.
        self.designs = {"e": LinearDesign(self.formula, self.table, "", absorbed, self.frequencies)}
        for key, side_formula in spec.auxiliary_formulas.items():
            prefix = _PREFIXES[key]
            self.designs[key] = LinearDesign(
                side_formula, self.table, prefix, False, self.frequencies
            )
        for part, factor in self.designs["e"].encoder.factors.items():
            self.notes += describe_similar_levels(factor, part.label)
        coefficients, initial_values = compute_starting_values(
            self.family, self.response, self.designs["e"]
        )
        self.predictor_scale = self.designs["e"].unit
        self.coefficient_basis = self.designs["e"].basis
        self.blocks = [self.designs["e"].make_block()]
        self.predictors = {"e": self.designs["e"].make_predictor(0)}
        #: The offset of a scalar predictor in a row whose precision weight is 1.
        self.scalar_offsets: dict[str, float] = {}
        self.start = coefficients
        if ordinal:
            self._add_thresholds(initial_values)
        else:
            self._add_auxiliary_parameters(initial_values)
        self.size = len(self.start)

    def _read_response(self, table: pd.DataFrame, precisions: Array | None) -> Response:
        assert self.formula.response is not None
        name, zeros = self.family.name, bool(self.family.zeros)
        trials = precisions if name == "binomial" else None
        return read_response(self.formula.response, table, name, zeros, trials)

    def _add_auxiliary_parameters(self, initial_values: Mapping[str, float]) -> None:
        auxiliaries = {auxiliary.predictor_name: auxiliary for auxiliary in self.family.parameters}
        for key, initial in initial_values.items():
            index, auxiliary = len(self.start), auxiliaries.get(key)
            offset: Any = 0.0
            if auxiliary and auxiliary.precision and self.precisions is not None:
                offset = auxiliary.precision * np.log(self.precisions)
                initial -= offset.mean()
            if design := self.designs.get(key):
                initial = (
                    auxiliary.power * np.log(initial) if auxiliary and auxiliary.power else initial
                )
                block: Block = design.make_block()
                predictor = design.make_predictor(index)
                predictor = Predictor(predictor.columns, design.matrix, design.offset + offset)
                start = design.project(np.full(len(self.table), initial))
            elif auxiliary and auxiliary.power:
                block, start = Power(auxiliary.name, auxiliary.power), np.array([initial])
                predictor = Predictor(slice(index, index + 1))
            else:
                block, start = Positive(auxiliaries[key].name, np.exp(initial)), np.zeros(1)
                predictor = Predictor(slice(index, index + 1), None, offset + float(initial))
                self.scalar_offsets[key] = float(initial)
            self.blocks.append(block)
            self.predictors[key] = predictor
            self.start = np.append(self.start, start)

    def _add_thresholds(self, initial_values: Mapping[str, float]) -> None:
        """Add thresholds to the coefficients' block, since they undo the centring."""
        design, levels = self.designs["e"], [format_level(level) for level in self.response.levels]
        p, count = len(design.names), len(initial_values)
        basis = np.eye(p + count)
        basis[:p, :p], basis[p:, :p] = design.basis, -design.shift
        names = [f"{levels[k]}|{levels[k + 1]}" for k in range(count)]
        self.blocks = [Coefficients([*design.names, *names], basis)]
        for k in range(count):
            self.predictors[get_threshold_key(k)] = Predictor(slice(p + k, p + k + 1))
        self.start = np.append(self.start, list(initial_values.values()))

    @property
    def columns(self) -> list[str]:
        """The table columns that the fixed terms and offsets of every predictor read."""
        return [name for design in self.designs.values() for name in design.formula.fixed_columns]

    def describe_exact_fit(self) -> str | None:
        """Describe why the response has no residual variance, or return None if it has some."""
        if not is_exact_fit(self.family, self.response, self.designs["e"]):
            return None
        cause = "is fitted exactly" if np.ptp(self.response.y) else "is constant"
        return f"{self.response.name!r} {cause}"

    def with_table(self, table: pd.DataFrame) -> FixedEffectsModel:
        """Return the model for the complete rows of `table`, in the same coordinates.

        The current rows are parsed with them, so that the response keeps its levels and form.
        """
        assert self.formula.response is not None
        clone, row_count = copy(self), len(self.table)
        clone.table, clone.rows = table, np.arange(len(table))
        clone.frequencies, clone.precisions = (
            Expression.from_column(self.options[name]).evaluate_numeric(table)
            if name in self.options
            else None
            for name in WEIGHT_OPTIONS
        )
        names = list_columns(self.formula.response.parts)
        combined = pd.concat([self.table[names], table[names]], ignore_index=True)
        trials = None
        if self.precisions is not None and clone.precisions is not None:
            trials = np.append(self.precisions, clone.precisions)
        clone.response = self._read_response(combined, trials).take(slice(row_count, None))
        clone.density = Density(self.family, clone.response, clone.frequencies)
        clone.designs = {key: design.with_table(table) for key, design in self.designs.items()}
        clone.predictors = dict(self.predictors)
        powers = {
            auxiliary.predictor_name: auxiliary.precision for auxiliary in self.family.parameters
        }
        for key in (*self.designs, *self.scalar_offsets):
            design = clone.designs.get(key)
            matrix, offset = (
                (design.matrix, design.offset) if design else (None, self.scalar_offsets[key])
            )
            if powers.get(key) and clone.precisions is not None:
                offset = offset + powers[key] * np.log(clone.precisions)
            clone.predictors[key] = Predictor(self.predictors[key].columns, matrix, offset)
        return clone

    def get_repeat_indices(self) -> Array:
        """Return the indices that repeat each row as often as its frequency weight."""
        counts = np.ones(len(self.rows)) if self.frequencies is None else self.frequencies
        if (counts != np.round(counts)).any():
            raise NotApplicableError(
                "Simulation needs frequency weights that are whole numbers; "
                f"got {counts[counts != np.round(counts)][0]:g}."
            )
        if self.frequencies is not None and counts.sum() > _MAX_REPEATED_ROWS:
            raise TooLargeError(
                f"Simulation repeats rows, to at most {_MAX_REPEATED_ROWS:,}; "
                f"frequency_weights sum to {counts.sum():,.0f}."
            )
        return np.repeat(np.arange(len(counts)), counts.astype(np.intp))

    def expand_frequencies(self) -> FixedEffectsModel:
        """Return the model with repeated rows instead of frequency weights, for simulation."""
        if self.frequencies is None:
            return self
        rows = self.get_repeat_indices()
        clone = self.take(rows).with_weights(None)
        clone.table, clone.rows = self.table.iloc[rows], self.rows[rows]
        clone.precisions = None if self.precisions is None else self.precisions[rows]
        clone.options = {k: v for k, v in self.options.items() if k != "frequency_weights"}
        return clone

    def draw(
        self, x: Array, n: int, rng: np.random.Generator, latent: Array | None = None
    ) -> Array:
        """Draw `n` responses: (n, rows), or (n, rows, 2) for censored times and their status."""
        values = self.make_distribution(x, latent).draw(rng, (n, self.response.y.shape[-1]))
        return (
            values
            if self.response.event is None
            else simulate_censoring(values, self.response, rng)
        )

    def compute_cdf_bounds(self, x: Array, latent: Array | None = None) -> tuple[Array, Array]:
        """Return P(Y < y) and P(Y <= y). The upper bound is 1 for a censored time."""
        distribution, y, event = (
            self.make_distribution(x, latent),
            self.response.y,
            self.response.event,
        )
        return distribution.compute_left_cdf(y), distribution.cdf(y) if event is None else np.where(
            event, distribution.cdf(y), 1.0
        )

    @property
    def nobs(self) -> int:
        weights = self.frequencies
        return len(self.rows) if weights is None else max(round(weights.sum()), 1)

    @property
    def observations(self) -> Observations:
        response, discrete = self.response, self.family.kind.discrete
        values = response.values()
        if self.family.zeros and not discrete:
            # A mass at zero beside a density is on a scale of its own.
            values = np.column_stack([values, response.y == 0])
        return Observations(response.name, values, self.rows, self.frequencies, discrete)

    @property
    def terms(self) -> dict[str, Term]:
        return {k: term for design in self.designs.values() for k, term in design.terms.items()}

    @property
    def aliased(self) -> list[str]:
        return [name for design in self.designs.values() for name in design.aliased]

    @property
    def summary_metadata(self) -> dict[str, str]:
        family, response = self.family, self.response
        metadata = {"Family": f"{family.name}, {family.link} link"}
        levels = [format_level(level) for level in response.levels]
        if family.name in ("weibull", "cox"):
            accelerated = self.options.get("parameterisation") == "aft"
            form = "accelerated failure time" if accelerated else "proportional hazards"
            metadata["Family"] = f"{family.name}, {form}"
            if levels:
                assert self.formula.response is not None
                event = response.event
                event_rate = 1 if event is None else np.average(event, weights=self.frequencies)
                metadata["Events"] = f"{event_rate * self.nobs:,.0f} (status {levels[1]})"
                metadata["Event"] = f"{self.formula.response.parts[-1].label} is {levels[1]}"
        elif family.name == "ordinal":
            metadata["Order"] = " < ".join(levels)
        elif levels:
            metadata["Success"] = f"{response.name} = {levels[1]}"
        elif family.name == "binomial":
            assert self.formula.response is not None
            metadata["Success"] = f"counted by {self.formula.response.parts[0].label}"
        if "s" in self.designs:
            metadata["Dispersion"] = (
                f"log {family.parameters[0].name} {self.designs['s'].formula.text}"
            )
        if "z" in self.designs:
            label = "Hurdle" if family.zeros == "hurdle" else "Zero inflation"
            metadata[label] = f"logit P(zero) {self.designs['z'].formula.text}"
        for name in ("frequency_weights", "precision_weights"):
            if name in self.options:
                metadata[name.replace("_", " ").capitalize()] = self.options[name]
        return metadata

    def decode_labels(self, codes: Array) -> Array:
        """Map simulated `codes` to the original labels of a binary or ordinal response."""
        response = self.response
        if self.family.name == "weibull" or not response.levels:
            return codes.astype(np.int64) if self.family.kind.discrete else codes
        return np.array(response.levels)[codes.astype(np.intp)]

    def get_recipe(self) -> dict[str, Any]:
        """Return the formula and options that, with `table`, reconstruct this model."""
        return {"formula": self.formula.text, "options": dict(self.options)}
