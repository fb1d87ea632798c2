"""Formula models for survival times with an unspecified baseline, or a shared frailty."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from likewise.data.formula.factors import format_level
from likewise.data.formula.records import Formula, format_term_label
from likewise.distributions.families.base import unwrap_distribution
from likewise.distributions.families.weibull import Weibull
from likewise.errors import ModelError, NotApplicableError, check_choice, check_flag, check_options
from likewise.inference.description import ModelDescription
from likewise.inference.sample_structure import SampleStructure
from likewise.likelihoods.survival.cox import CoxLikelihood
from likewise.likelihoods.survival.frailties import FRAILTIES
from likewise.likelihoods.survival.shared_frailty import get_event_indicators, get_row_weights
from likewise.models.formula import specification
from likewise.models.formula.censoring import simulate_censoring
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.models.formula.model import Regression
from likewise.models.formula.nesting import find_nesting_constraints
from likewise.models.formula.survival import prediction
from likewise.models.formula.survival.base import SurvivalModelBase, SurvivalOptions
from likewise.models.formula.survival.late_entry import check_late_entry
from likewise.models.formula.survival.proportionality import (
    ProportionalHazardsTest,
    plot_schoenfeld_residuals,
)
from likewise.models.formula.survival.reference import apply_reference
from likewise.models.formula.survival.times import merge_rounded_times
from likewise.models.formula.working_model import describe_frailty_model, describe_regression
from likewise.numerics.arrays import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from likewise.inference.fit import Fit


_OPTION_NAMES = [field.name for field in fields(SurvivalOptions)]
_COX_DEFAULTS = {"ties": "efron", "timefix": True, "reference": "auto", "alias_strata": True}


def build_survival_model(formula: Formula, data: Any, **options: Any) -> SurvivalModel:
    """Build the model for a `formula` with family='cox' or with a shared frailty."""
    check_options(options, [*specification.OPTIONS, *_OPTION_NAMES])
    supplied = {
        name: value for name in _OPTION_NAMES if (value := options.pop(name, None)) is not None
    }
    family = options.get("family", "gaussian")
    if family not in ("cox", "weibull"):
        raise ModelError(
            f"frailty=, ties= and truncated= need family='cox' or 'weibull', not {family!r}."
        )
    if family == "cox":
        supplied = _COX_DEFAULTS | supplied
    elif misplaced := [name for name in supplied if name in _COX_DEFAULTS]:
        raise ModelError(f"{misplaced[0]}= applies only to family='cox'.")
    check_choice("frailty", supplied.get("frailty", "gamma"), FRAILTIES)
    check_choice("rule for ties", supplied.get("ties", "efron"), ["breslow", "efron"])
    check_choice("reference", supplied.get("reference", "auto"), ["auto", "mean", "zero"])
    for name in ("truncated", "timefix", "alias_strata"):
        check_flag(name, supplied.get(name, False))
    survival_options = SurvivalOptions(**supplied)
    has_shared_frailty = [term.terms for term in formula.groups] == [((),)]
    if formula.has_latents and (not has_shared_frailty or replace(formula, groups=()).has_latents):
        raise ModelError(
            "A shared frailty is one term (1 | group). For slopes, several groupings, series or "
            "fields use family='weibull' with normal effects."
        )
    if not has_shared_frailty and (survival_options.frailty or survival_options.truncated):
        raise ModelError("A frailty needs a term such as (1 | group), for the rows that share it.")
    # The design aliases the columns that are constant within the strata of its formula.
    design_formula = formula if survival_options.alias_strata else replace(formula, strata=())
    fixed = FixedEffectsModel(
        design_formula if family == "cox" else formula, data, options, formula.columns
    )
    fixed.formula = formula
    if survival_options.timefix:
        fixed.response = merge_rounded_times(fixed.response)
    if survival_options.truncated is None:
        check_late_entry(fixed)
        survival_options = (
            replace(survival_options, truncated=False) if has_shared_frailty else survival_options
        )
    if survival_options.reference:
        survival_options = replace(
            survival_options, reference=apply_reference(fixed, survival_options.reference)
        )
    return SurvivalModel(fixed, survival_options)


class SurvivalModel(SurvivalModelBase):
    """A proportional hazards model with a nonparametric (Cox) or Weibull baseline."""

    def weighted(self, weights: Array) -> SurvivalModel:
        """Return a copy with survey design `weights` on the rows."""
        if self.frailty_groups:
            raise NotApplicableError(
                "A frailty cannot be fitted with design weights. Drop the term: the design's "
                "errors already allow for its clusters."
            )
        other = SurvivalModel(self.fixed.with_weights(None), self.options)
        other.fixed = self.fixed.with_weights(weights)
        return other

    def describe_sample(self) -> SampleStructure:
        if not self.frailty_groups:
            return describe_regression(self.fixed)
        power = 1 if self.frailty_groups.distribution.name == "gamma" else 2
        return describe_frailty_model(
            self.fixed, self.groups.codes, self.cached_likelihood.compute_hazards, power
        )

    def find_nesting_constraints(self, other: ModelDescription) -> Mapping[str, float] | None:
        if not isinstance(other, SurvivalModel | Regression):
            return None
        constraints = find_nesting_constraints(self.fixed, other.fixed)
        if constraints is None or not self.frailty_groups:
            return (
                None if isinstance(other, SurvivalModel) and other.frailty_groups else constraints
            )
        if not isinstance(other, SurvivalModel) or not other.frailty_groups:
            return {**constraints, self.frailty_parameter: 0.0}
        is_same_frailty = (
            other.frailty_parameter == self.frailty_parameter
            and other.options.truncated == self.options.truncated
        )
        return (
            constraints
            if is_same_frailty and np.array_equal(other.groups.codes, self.groups.codes)
            else None
        )

    def simulate(self, x: Array, n: int, rng: np.random.Generator) -> Array:
        if self.options.truncated and self.fixed.response.entry is not None:
            self.raise_unsupported("simulation under truncation")
        fixed, rows = self.fixed.expand_frequencies(), self.fixed.get_repeat_indices()
        hazard_increments = rng.exponential(size=(n, len(rows)))
        if self.frailty_groups:
            frailties = self.frailty_groups.distribution.draw(
                x[-1], (n, self.frailty_groups.group_count), rng
            )
            hazard_increments /= np.maximum(frailties[:, self.groups.codes[rows]], 1e-100)
        response = fixed.response
        if isinstance(self.cached_likelihood, CoxLikelihood):
            hazard_increments /= np.exp(fixed.mean.values(x))
            times = self._invert_cox_hazard(self.cached_likelihood, x, hazard_increments, rows)
            simulated = simulate_censoring(
                times, replace(response, event=get_event_indicators(response)), rng
            )
            is_after_follow_up = simulated[..., 0] == np.inf
            simulated[..., 0] = np.where(
                is_after_follow_up, self.last_times[self.strata.codes[rows]], simulated[..., 0]
            )
            simulated[..., 1] *= ~is_after_follow_up
            return simulated
        distribution = unwrap_distribution(fixed.make_distribution(x))
        assert isinstance(distribution, Weibull)
        times = np.exp(distribution.log_time(np.log(distribution.entry_hazard + hazard_increments)))
        return times if response.event is None else simulate_censoring(times, response, rng)

    def _invert_cox_hazard(
        self, cox: CoxLikelihood, x: Array, hazard_increments: Array, rows: Array
    ) -> Array:
        """Return the times at which the baseline hazard since entry reaches `hazard_increments`.

        The cumulative baseline is interpolated linearly. Times beyond its last jump are infinite.
        """
        entry, risk_sets = self.fixed.response.entry, cox.risk_sets
        cumulative_hazard, times = (
            risk_sets.accumulate(cox.estimate_baseline(x).jumps),
            np.empty(hazard_increments.shape),
        )
        is_last_tie = np.append(
            (np.diff(risk_sets.times) != 0) | (np.diff(risk_sets.strata) != 0), True
        )
        cumulative_hazard, knots, strata = (
            cumulative_hazard[is_last_tie],
            risk_sets.times[is_last_tie],
            risk_sets.strata[is_last_tie],
        )
        for stratum, indices in pd.Series(rows).groupby(self.strata.codes[rows]).indices.items():
            span = slice(*np.searchsorted(strata, [stratum, stratum + 1]))
            t, h = np.append(0, knots[span]), np.append(0, cumulative_hazard[span])
            start = 0.0 if entry is None else np.interp(entry[rows[indices]], t, h)
            times[:, indices] = np.interp(start + hazard_increments[:, indices], h, t, right=np.inf)
        return times

    def with_response(self, response: Array) -> SurvivalModel:
        fixed = self.fixed.expand_frequencies()
        if self.is_cox:
            fixed = fixed.take(slice(None))
            fixed.response = replace(fixed.response, event=get_event_indicators(fixed.response))
        return SurvivalModel(fixed.with_response(response), self.options)

    def compute_cdf_bounds(self, x: Array) -> tuple[Array, Array]:
        """Return P(T < t) and P(T <= t) for each row, conditional on the rest of its group."""
        likelihood, response = self.cached_likelihood, self.fixed.response
        n, event = len(response.y), get_event_indicators(response)
        hazards = likelihood.compute_hazards(x)
        hazard_at = hazards[:n] / get_row_weights(self.fixed)
        # Under truncation the spells before entry come last, and are known to have had no event.
        entry_hazard = np.zeros(n)
        if self.frailty_groups:
            entry_hazard[self.frailty_groups.rows[n:]] = (
                hazards[n:] / get_row_weights(self.fixed)[self.frailty_groups.rows[n:]]
            )
        hazard_at = hazard_before = np.maximum(hazard_at - entry_hazard, 0)
        if isinstance(likelihood, CoxLikelihood):
            baseline = likelihood.estimate_baseline(x)
            jump = (baseline.risks * likelihood.risk_sets.average_at_event(baseline.jumps))[
                :n
            ] / get_row_weights(self.fixed)
            hazard_before = np.maximum(hazard_at - jump, 0)
        log_survival = -np.array([hazard_before, hazard_at])
        if self.frailty_groups:
            codes, frailty = self.groups.codes, self.frailty_groups.distribution
            events = self.frailty_groups.events[codes] - event
            other_hazard = np.maximum(
                self.frailty_groups.sum_by_group(hazards)[codes] - hazard_at, 0
            )
            with np.errstate(all="ignore"):
                log_survival = np.array(
                    [
                        frailty.compute_log_moment(events, other_hazard + h, x[-1])
                        for h in (0, hazard_before, hazard_at)
                    ]
                )
            log_survival = log_survival[1:] - log_survival[0]
        return -np.expm1(log_survival[0]), np.where(event, -np.expm1(log_survival[1]), 1.0)

    def predict(self, fit: Fit, data: Any, **options: Any) -> pd.Series | pd.DataFrame:
        check_options(options, prediction.OPTIONS, "option of predict")
        result = prediction.predict(self, fit, data, **options)
        is_relative = options.get("above") is None and options.get("quantile") is None
        if is_relative and "Reference" in self.summary_metadata:
            result.attrs["reference"] = self.summary_metadata["Reference"]
        return result

    def predict_latent_effect(
        self, fit: Fit, table: pd.DataFrame, **options: Any
    ) -> tuple[Any, ...]:
        raise NotApplicableError("To average over a frailty, use predict(effects='average').")

    def predict_latent(self, fit: Fit) -> pd.DataFrame:
        """Tabulate the log frailty of each group."""
        if not (frailty_groups := self.frailty_groups):
            self.raise_unsupported("latent variables")
        hazard = frailty_groups.sum_by_group(self.cached_likelihood.compute_hazards(fit.x))[
            : frailty_groups.group_count
        ]
        summary = frailty_groups.distribution.summarize_log_frailty(
            frailty_groups.events[: frailty_groups.group_count], hazard, fit.x[-1]
        )
        levels = [format_level(level) for level in self.groups.levels]
        labels = {
            "group": format_term_label(self.grouping),
            "level": levels,
            "effect": "log frailty",
        }
        return pd.DataFrame(
            labels | dict(zip(("estimate", "se", "lower", "upper"), summary, strict=True))
        )

    def get_plot_functions(self) -> Mapping[str, Callable[..., Figure]]:
        plots = dict(super().get_plot_functions())
        if self.is_cox and self.fixed.size:
            plots["schoenfeld"] = partial(plot_schoenfeld_residuals, self)
        return plots | ({"latent": _plot_frailties} if self.frailty_groups else {})

    def predict_for_residual_plot(self, fit: Fit) -> pd.Series | pd.DataFrame:
        return fit.predict(effects="zero")

    def compute_check_tables(self, fit: Fit, seed: int | None) -> dict[str, pd.DataFrame]:
        return (
            {"Proportional hazards": ProportionalHazardsTest(self, fit).tabulate_tests()}
            if self.is_cox
            else {}
        )

    def make_recipe(self) -> dict[str, Any]:
        recipe = self.fixed.get_recipe()
        supplied = {
            name: value for name, value in asdict(self.options).items() if value is not None
        }
        return {**recipe, "kind": "survival", "options": recipe["options"] | supplied}


def _plot_frailties(fit: Fit) -> Figure:
    from likewise.report.plots.caterpillar import plot_caterpillars

    table = fit.latent()
    return plot_caterpillars({f"log frailty | {table['group'].iloc[0]}": table.set_index("level")})
