"""Formula models with grouping terms or autoregressive series."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from likewise.data.formula.records import Formula, format_term_label
from likewise.errors import DataError, ModelError, check_choice, check_flag, check_options
from likewise.inference.description import ModelDescription
from likewise.inference.model import Term
from likewise.inference.sample_structure import SampleStructure
from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.latent_gaussian.linear_mixed import LinearMixedLikelihood, RemlLikelihood
from likewise.likelihoods.latent_gaussian.marginal import GroupedLatentModel
from likewise.likelihoods.latent_gaussian.method_selection import (
    make_automatic_laplace,
    make_propagation,
)
from likewise.likelihoods.latent_gaussian.replicates import ReplicateObjective
from likewise.likelihoods.latent_gaussian.structure import LatentStructure
from likewise.likelihoods.latent_terms import LatentTerm
from likewise.likelihoods.marginal.integrands import JointIntegrand
from likewise.likelihoods.marginal.method_selection import (
    METHODS,
    is_quadrature_affordable,
    make_laplace_with_error,
    make_marginal_likelihood,
)
from likewise.likelihoods.marginal.quadrature_likelihood import Quadrature
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.models.formula.mixed.posterior import EFFECT_CHOICES, RandomEffectsPosterior
from likewise.models.formula.model import FormulaModel, Regression
from likewise.models.formula.nesting import find_nesting_constraints
from likewise.models.formula.row_predictions import LatentEffect
from likewise.models.formula.specification import OPTIONS
from likewise.models.formula.starts import is_exact_fit
from likewise.models.formula.terms.autoregressive import AutoregressiveTerm
from likewise.models.formula.terms.covariance_transforms import BoundaryAttainingTransform
from likewise.models.formula.terms.grouping import build_grouping_terms
from likewise.models.formula.terms.nesting import find_boundary_constraints
from likewise.models.formula.working_model import describe_latent_model
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Objective

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from likewise.inference.fit import Fit
    from likewise.inference.higher_order.gaussian_model import GaussianLinearModel

#: Above this row count, arithmetic dominates the overhead of fitting replicates separately.
_MAX_STACKED_ROWS = 1500
_MAX_EP_WORK = 20_000


def build_mixed_model(formula: str | Formula, data: Any, **options: Any) -> MixedModel:
    """Build the model for a `formula` with grouping or autoregressive terms."""
    check_options(options, [*OPTIONS, "reml"])
    reml = options.pop("reml", None) or False
    check_flag("reml", reml)
    fixed = FixedEffectsModel(formula, data, options)
    terms = build_random_terms(fixed)
    # With a latent for each row, as a series often has, the best fit may have no noise at all.
    is_saturated = any(term.count * term.width >= len(term.codes) for term in terms)
    if is_saturated and fixed.family.name == "gaussian" and not fixed.family.log_dispersion:
        noise = fixed.blocks[-1]
        fixed.blocks[-1] = BoundaryAttainingTransform(
            "sigma", (0, np.inf), (-9, np.inf), noise.to_natural, noise.to_working
        )
    return MixedModel(fixed, LatentStructure(terms), bool(reml))


def build_random_terms(fixed: FixedEffectsModel) -> list[LatentTerm]:
    """Return the formula's grouping terms, followed by its autoregressive terms."""
    formula, table, unit = fixed.formula, fixed.table, fixed.designs["e"].unit
    terms = [
        t for g in formula.groups for t in build_grouping_terms(g, table, unit, fixed.frequencies)
    ]
    # If a categorical response fits best without noise, an unbounded series sd diverges.
    max_sd = 20.0 if fixed.family.name in ("binomial", "ordinal") else np.inf
    terms += [AutoregressiveTerm(record, table, unit, max_sd) for record in formula.autoregressions]
    names = [name for term in terms for block in term.blocks for name in block.names]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ModelError(
            f"Two terms both have {repeated[0]}. For a slope with no intercept, write (0 + x | g)."
        )
    return terms


def _has_sparse_categories(fixed: FixedEffectsModel, structure: LatentStructure) -> bool:
    """Return whether each effect has too few binary or ordinal outcomes for Laplace's method."""
    family, trials = fixed.family, fixed.response.trials
    if (
        family.name not in ("binomial", "ordinal")
        or family.predictor_bounds
        or not family.is_concave
    ):
        return False
    outcomes = len(structure.index[0]) if trials is None else trials.sum()
    return fixed.frequencies is None and outcomes < 4 * structure.counts[0]


class MixedModel(FormulaModel):
    """A regression with normal random effects."""

    latent_options = ("effects",)

    def __init__(
        self, fixed: FixedEffectsModel, structure: LatentStructure, reml: bool = False
    ) -> None:
        super().__init__(fixed)
        self.structure, self.reml = structure, reml
        self.marginal = GroupedLatentModel(fixed, structure)
        self.parameters, is_gaussian = self.marginal.parameters, self.marginal.rows.normal
        if reml and not is_gaussian:
            raise ModelError("reml=True needs the gaussian family with its identity link.")
        self.methods = (
            ("exact", "laplace") if reml else ("exact", *METHODS) if is_gaussian else METHODS
        )
        self.methods += ("ep",) * bool(
            structure.series and _has_sparse_categories(fixed, structure)
        )
        self.methods += ("ep-corrected",) * (not is_gaussian and not fixed.family.predictor_bounds)
        sizes = {
            format_term_label(t.grouping): len(t.factor.levels)
            for t in structure.terms
            if t.grouping
        }
        groups = ", ".join(f"{name} ({count:,})" for name, count in sizes.items())
        metadata = {"Groups": groups} if groups else {}
        metadata |= {term.label: f"rho is per {term.time_unit}" for _, term in structure.series}
        self.summary_metadata = {**self.summary_metadata, **metadata}
        sd_names: dict[str, list[str]] = {}
        for term in structure.terms:
            names = [name for block in term.blocks for name in block.names]
            sd_names.setdefault(term.label, []).extend(n for n in names if n.startswith("sd("))
        self.terms = {**self.terms, **{label: Term(names) for label, names in sd_names.items()}}

    def fit(self, method: str | None = None, **options: Any) -> Fit:
        is_automatic = (method or self.fit_defaults.get("method") or "auto") == "auto"
        is_free = not self._merge_fit_defaults("fixed", options.get("fixed"))
        if is_automatic and is_free and self.marginal.ridge_finder.has_scale_ridge:
            # The exact likelihood varies along this ridge only with the shape of the link, and a
            # search would follow it to standard deviations at which integration is very slow.
            method = "laplace"
        fit = super().fit(method, **options)
        if self.marginal.rows.normal and "sigma" not in fit.fixed:
            fixed, sigma = self.fixed, fit.params.get("sigma", 0)
            is_sigma_zero = fit.status != "ok" and 0 < sigma < 1e-9 * np.abs(fixed.response.y).max()
            # Rounding errors alone can give a fit with status "ok".
            is_exact = not fit.fixed and is_exact_fit(
                fixed.family, fixed.response, fixed.designs["e"]
            )
            if is_sigma_zero or is_exact:
                raise DataError(
                    f"{self.fixed.response.name!r} is fitted exactly once its groups are known, so "
                    "the likelihood has no maximum. If it is measured once for each group, keep "
                    "one row of each."
                )
        return fit

    def select_fixed_coordinates(self, x: Array) -> Array:
        return x[..., self.marginal.rows.fixed_effect_indices]

    def likelihood(self, method: str = "auto", seed: int | None = 0) -> Likelihood:
        structure = self.structure.with_seed(seed)
        marginal = (
            self.marginal
            if structure is self.structure
            else GroupedLatentModel(self.fixed, structure)
        )
        if marginal.rows.normal and method in ("auto", "exact", "laplace"):
            return marginal.make_laplace(RemlLikelihood if self.reml else LinearMixedLikelihood)
        is_small_auto = method == "auto" and marginal.evaluation_cost <= _MAX_EP_WORK
        if "ep" in self.methods and (is_small_auto or method in ("ep", "ep-corrected")):
            from likewise.likelihoods.latent_gaussian.series_propagation import SeriesPropagation

            return SeriesPropagation(marginal, seed, method)
        if method == "ep-corrected":
            return make_propagation(marginal, seed, is_automatic=False)
        if method != "auto":
            return make_marginal_likelihood(marginal, method, seed)
        if not (self.fixed.family.predictor_bounds or marginal.has_extreme_counts):
            if is_quadrature_affordable(marginal):
                return make_marginal_likelihood(marginal, method, seed)
            return make_automatic_laplace(marginal, seed)
        # Quadrature's derivatives fail on an integrand that is truncated or dominated by rounding.
        laplace = make_laplace_with_error(marginal, seed)
        laplace.upgrade = lambda x, _: (
            None if marginal.get_warnings(x) else make_marginal_likelihood(marginal, method, seed)
        )
        family = self.fixed.family
        laplace.remedy = (
            f"Use link={family.kind.links[0]!r}, under which the likelihood can be integrated."
            if family.predictor_bounds
            else "Refit with method='ep-corrected', which is slower and much more accurate."
        )
        return laplace

    def get_warnings(self, x: Array) -> list[str]:
        return self.marginal.get_warnings(x)

    def describe_scale_limit(self, x: Array, held: Array) -> str | None:
        """Return a note if only the bound on a series' sd sets the scale of the coefficients."""
        for name in self.marginal.find_noiseless_series(x):
            if not held[self.parameters.index(name)]:
                return (
                    "The outcomes fit best as the series cut at a threshold, with no noise: "
                    f"{name} and the coefficients grow together, so they have no standard errors. "
                    "Their ratios and ratio tests still hold. To set their scale, hold "
                    f"{name} with fixed=."
                )
        return None

    def build_joint_density(self, x: Array) -> JointIntegrand | None:
        return None if self.reml else self.marginal.make_joint_integrand(x)

    def describe_sample(self) -> SampleStructure:
        group_count = min(len(term.factor.levels) for term in self.structure.terms)
        return describe_latent_model(self.marginal.rows, group_count)

    def without_reml(self) -> MixedModel:
        return MixedModel(self.fixed, self.structure) if self.reml else self

    def with_reml(self) -> MixedModel:
        return self if self.reml else MixedModel(self.fixed, self.structure, reml=True)

    def get_fixed_design(self) -> Array | None:
        design = self.fixed.designs["e"]
        return np.linalg.solve(design.basis.T, design.matrix.T).T

    def _expand_frequencies(self) -> tuple[FixedEffectsModel, LatentStructure]:
        if self.fixed.frequencies is None:
            return self.fixed, self.structure
        rows = self.fixed.get_repeat_indices()
        return self.fixed.expand_frequencies(), LatentStructure(
            [term.take(rows) for term in self.structure.terms]
        )

    def simulate(self, x: Array, n: int, rng: np.random.Generator) -> Array:
        fixed, structure = self._expand_frequencies()
        latent = structure.make_effects(x[self.marginal.rows.covariance_parameter_slice]).draw(
            n, rng
        )
        return fixed.draw(self.select_fixed_coordinates(x), n, rng, latent)

    def with_response(self, response: Array) -> MixedModel:
        fixed, structure = self._expand_frequencies()
        return MixedModel(fixed.with_response(response), structure, self.reml)

    def make_replicate_objective(
        self, responses: Array, method: str, seed: int | None
    ) -> Objective:
        build = partial(super().make_replicate_objective, responses, method, seed)
        cache: list[Objective] = []

        def get_unbatched_objective() -> (
            Objective
        ):  # Not functools.cache, which cannot be sent to a worker.
            if not cache:
                cache.append(build())
            return cache[0]

        marginal = (
            self.marginal
            if self.fixed.frequencies is None
            else GroupedLatentModel(*self._expand_frequencies())
        )
        cells = marginal.evaluation_cost * (
            7**marginal.grid_dim / 5 if method == "quadrature" else 1
        )
        if (
            method in ("monte-carlo", "ep-corrected")
            or cells > _MAX_STACKED_ROWS
            or marginal.tree is None
        ):
            return get_unbatched_objective()
        quadrature = Quadrature(marginal) if method == "quadrature" else None
        return ReplicateObjective(
            marginal.tree,
            responses,
            quadrature,
            self.reml,
            lambda *arguments: get_unbatched_objective()(*arguments),
        )

    def compute_cdf_bounds(self, x: Array) -> tuple[Array, Array]:
        return RandomEffectsPosterior(self.marginal, x).compute_leave_one_out_cdf()

    def build_gaussian_model(self) -> GaussianLinearModel | None:
        return self._gaussian_model if self.marginal.rows.normal else None

    @cached_property
    def _gaussian_model(self) -> GaussianLinearModel:
        from likewise.models.formula.mixed.gaussian_model import build_gaussian_model

        return build_gaussian_model(self.marginal, self._expand_frequencies, self.with_reml)

    def find_nesting_constraints(self, other: ModelDescription) -> Mapping[str, float] | None:
        if not isinstance(other, MixedModel | Regression):
            return None
        constraints = find_nesting_constraints(self.fixed, other.fixed)
        inner_terms = other.structure.terms if isinstance(other, MixedModel) else []
        variance_constraints = (
            None
            if constraints is None
            else find_boundary_constraints(self.structure.terms, inner_terms)
        )
        return (
            None
            if constraints is None or variance_constraints is None
            else constraints | variance_constraints
        )

    def predict_latent_effect(self, fit: Fit, table: pd.DataFrame, **options: Any) -> LatentEffect:
        effects = options.get("effects", "fitted")
        check_choice("choice of effects", effects, EFFECT_CHOICES)
        if effects == "zero":
            return LatentEffect()
        return RandomEffectsPosterior(self.marginal, fit.x).predict_effect(
            table, effects == "average", options.get("errors", True)
        )

    def predict_latent(self, fit: Fit) -> pd.DataFrame:
        return RandomEffectsPosterior(self.marginal, fit.x).table()

    def get_plot_functions(self) -> Mapping[str, Callable[..., Figure]]:
        return {"latent": _plot_random_effects, **super().get_plot_functions()}

    def make_recipe(self) -> dict[str, Any]:
        recipe = self.fixed.get_recipe()
        options = recipe["options"] | ({"reml": True} if self.reml else {})
        return {**recipe, "kind": "mixed", "options": options}


def _plot_random_effects(fit: Fit) -> Figure:
    from likewise.report.plots.caterpillar import plot_caterpillars

    table = fit.latent()
    if "time" in table:
        table["level"] += (" " + table["time"].astype(str)).where(table["time"].notna(), "")
    panels = table.set_index("level").groupby(["effect", "group"], sort=False)
    return plot_caterpillars({" | ".join(filter(None, key)): rows for key, rows in panels})
