"""A regression whose rows have correlated normal scores: a Gaussian copula."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pandas as pd
from scipy.special import ndtr

from likewise.distributions.kernels.space import find_distinct_points
from likewise.distributions.links import CDF_LINKS
from likewise.errors import ModelError, NotApplicableError, check_choice
from likewise.inference.estimation.sandwich import compute_sandwich
from likewise.inference.sample_structure import SampleStructure, WorkingModel
from likewise.likelihoods.base import ApproximationBias, Likelihood
from likewise.likelihoods.composite.base import rank_variability_methods
from likewise.likelihoods.composite.margins import Margins
from likewise.likelihoods.composite.pairwise import DependenceFunction, Pairs, Pairwise
from likewise.models.applications.copula.dependence import Dependence
from likewise.models.applications.copula.margins import (
    build_normal_margins,
    find_separation_direction,
)
from likewise.models.applications.copula.normal import NormalLikelihood, build_batches, draw_scores
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.models.formula.model import FormulaModel
from likewise.numerics import bivariate
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import maximize, vectorize_objective
from likewise.numerics.parameters import Block, Bounded, Parameters

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from likewise.inference.fit import Fit

type FamilyName = Literal["gaussian", "binomial", "ordinal"]
type LinkName = Literal["identity", "probit", "logit", "cloglog", "cauchit"]


def build_marginal_regression(
    formula: str, data: Any, family: str, link: str | None, columns: Sequence[str]
) -> FixedEffectsModel:
    """Build the marginal regression of a copula model: normal, binary or ordinal."""
    if family not in ("gaussian", "binomial", "ordinal"):
        raise ModelError(
            f"family must be 'gaussian', 'binomial' or 'ordinal' here, not {family!r}. For others, "
            "use fit(...).robust(cluster) or a grouping term."
        )
    if link is not None:
        check_choice(f"{family} link", link, ["identity"] if family == "gaussian" else CDF_LINKS)
    fixed = FixedEffectsModel(formula, data, {"family": family, "link": link}, columns)
    if fixed.formula.has_latents:
        raise ModelError("The formula takes fixed terms only: the options state the correlation.")
    if fixed.response.trials is not None:
        raise ModelError("A binomial response must be 0 or 1 in each row here.")
    if fixed.describe_exact_fit():
        raise ModelError(f"{fixed.response.name!r} is fitted exactly, so it has no correlation.")
    return fixed


class CopulaModel(FormulaModel):
    """A Gaussian copula model. The dependence parameters follow the fixed effects."""

    methods: Sequence[str] = ("pairwise", "exact")
    #: The method that method="auto" selects.
    default_method: str
    #: Whether pairs are weighted so that each row counts about once.
    balanced = False
    #: Advice to report if the default method is a pairwise likelihood with known bias.
    bias_remedy = ""
    variability = "auto"

    def __init__(
        self,
        fixed: FixedEffectsModel,
        dependence: Dependence,
        blocks: Sequence[Block],
        recipe: dict[str, Any],
    ) -> None:
        super().__init__(fixed)
        self.dependence, self.parameters, self._recipe = dependence, Parameters(blocks), recipe
        self.is_continuous = fixed.family.name == "gaussian"
        self.group_sizes = np.bincount(dependence.groups)
        # Shared by the copies made for other responses.
        self._layout = _Layout(dependence)

    def likelihood(self, method: str = "auto", seed: int | None = 0) -> Likelihood:
        is_default = method == "auto"
        method = self.default_method if is_default else method
        if method == "exact" and self.is_continuous:
            return NormalLikelihood(
                self.fixed, self.dependence, self._layout.batches, self.parameters
            )
        # Where no row is in two pairs, the pairwise likelihood is the full one.
        is_full_likelihood = self.group_sizes.max() <= 2
        if method == "exact" and not is_full_likelihood:
            return self.build_full_likelihood(seed)
        pairs, features = self._layout.build_pairs(self.balanced)
        start = np.append(self.fixed.start, self.dependence.start)
        strength = partial(
            _pad_singleton_correlations,
            partial(self.dependence.compute_correlations, features),
            pairs,
        )
        likelihood = _CopulaPairwise(
            self.parameters,
            start,
            pairs,
            build_normal_margins(self.fixed),
            self._bivariate_density,
            strength,
        )
        likelihood.fixed = self.fixed
        if is_default and self.bias_remedy:
            likelihood.bias = ApproximationBias(np.nan, self.bias_remedy)
        if is_full_likelihood:
            likelihood.kind, likelihood.method = "full", "exact"
            return likelihood
        likelihood.set_fingerprint(self.fixed.response.y)
        estimators = likelihood.get_variability_factories(self._simulate_margins, seed)
        likelihood.select_variability(
            self.variability,
            rank_variability_methods(estimators, len(self.group_sizes), len(start)),
        )
        return likelihood

    def build_full_likelihood(self, seed: int | None) -> Likelihood:
        raise NotApplicableError(
            f"method='exact' takes a discrete response in groups of at most 2, but the largest "
            f"has {self.group_sizes.max():,} rows. Use method='pairwise'."
        )

    def describe_sample(self) -> SampleStructure | None:
        if not self.is_continuous:
            return None
        return SampleStructure(self.nobs, len(self.group_sizes), self._build_working_model)

    def _build_working_model(self, estimates: Array) -> WorkingModel:
        likelihood, size, count = self.likelihood("exact"), len(estimates), self.fixed.size - 1
        return WorkingModel(
            np.eye(size, count),
            np.arange(count, size),
            lambda x: np.asarray(likelihood.evaluate(x).curvature)[:count, :count],
        )

    @property
    def _bivariate_density(self) -> Callable[..., tuple[Array, Array, Array]]:
        return (
            bivariate.differentiate_log_density
            if self.is_continuous
            else bivariate.differentiate_log_rectangle
        )

    def _simulate_margins(self, x: Array, rng: np.random.Generator) -> Margins:
        return build_normal_margins(
            self.fixed.with_response(self.simulate(x, 1, rng, nearest=True)[0])
        )

    def simulate(self, x: Array, n: int, rng: np.random.Generator, nearest: bool = False) -> Array:
        dependence_parameters = x[self.fixed.size :]
        scores = draw_scores(
            self.dependence, self._layout.batches, dependence_parameters, n, rng, nearest
        )
        return self.fixed.make_distribution(self.select_fixed_coordinates(x)).quantile(
            np.clip(ndtr(scores), 1e-300, 1 - 1e-16)
        )

    def with_response(self, response: Array) -> Self:
        other = copy(self)
        other.fixed = self.fixed.with_response(response)
        other.observations = other.fixed.observations
        return other

    def compute_cdf_bounds(self, x: Array) -> tuple[Array, Array]:
        return self.fixed.compute_cdf_bounds(self.select_fixed_coordinates(x))

    def correlations(self, fit: Fit) -> pd.DataFrame:
        """Return the fitted and the unrestricted correlation of each pair class.

        The unrestricted estimates and their standard errors treat the fitted margins as known.
        """
        pairs, features = self._layout.build_pairs(self.balanced)
        is_true_pair = pairs.kinds < len(features)
        codes, names = self.dependence.classify_pairs(pairs.members[:, is_true_pair])
        counts, order = np.bincount(codes), np.argsort(codes, kind="stable")
        pair_correlations = self.dependence.compute_correlations(
            features, fit.x[self.fixed.size :]
        )[0][pairs.kinds[is_true_pair]]
        fitted = np.bincount(codes, pair_correlations) / counts
        margins = Margins.from_fixed_values(build_normal_margins(self.fixed).evaluate(fit.x).values)
        parameters = Parameters([Bounded(name, -0.999, 0.999) for name in names])
        grouped = Pairs(pairs.members[:, is_true_pair][:, order], codes[order], pairs.groups)
        unrestricted = Pairwise(
            parameters,
            fitted,
            grouped,
            margins,
            self._bivariate_density,
            lambda x: (x, np.eye(len(x))),
        )
        result = maximize(
            vectorize_objective(unrestricted.evaluate), fitted[None], -0.999, 0.999, tolerance=1e-3
        )
        scores, bread = (
            unrestricted.compute_scores(result.x[0]),
            np.linalg.pinv(np.asarray(result.curvature)[0]),
        )
        variances = np.diag(compute_sandwich(bread, scores.T @ scores))
        se = np.sqrt(variances) if len(self.group_sizes) >= 10 else np.nan
        table = {"pairs": counts, "fitted": fitted, "estimate": result.x[0], "se": se}
        return pd.DataFrame(table, pd.Index(names, name=self.dependence.label))

    def get_plot_functions(self) -> Mapping[str, Callable[[Fit], Figure]]:
        return {"correlation": self._plot_correlations}

    def _plot_correlations(self, fit: Fit) -> Figure:
        from likewise.report.plots.dependence import plot_correlations

        return plot_correlations(self.correlations(fit), self.description)

    def make_recipe(self) -> dict[str, Any]:
        return self._recipe


class _CopulaPairwise(Pairwise):
    fixed: FixedEffectsModel
    bias: ApproximationBias | None = None

    def estimate_bias(self, x: Array, covariance: Array) -> ApproximationBias | None:
        return self.bias

    def find_separation_direction(self, x: Array) -> Array | None:
        return find_separation_direction(self.fixed, len(x))


class _Layout:
    """Lazily built index structures that depend on the design and not on the response."""

    def __init__(self, dependence: Dependence) -> None:
        self.dependence = dependence

    @cached_property
    def batches(self) -> list[Any]:
        return build_batches(self.dependence)

    def build_pairs(self, balanced: bool) -> tuple[Pairs, Array]:
        """Return the pairs and the features of each pair kind.

        A row in no pair is paired with an independent copy of itself, at half weight.
        """
        pairs, features = self._unweighted_pairs
        row_weights = 1 / pairs.counts if balanced else np.ones(len(pairs.groups))
        weights = np.where(
            pairs.kinds < len(features), row_weights[pairs.members].mean(axis=0), 0.5
        )
        return replace(pairs, weights=None if (weights == 1).all() else weights), features

    @cached_property
    def _unweighted_pairs(self) -> tuple[Pairs, Array]:
        members, groups = self.dependence.build_pairs(), self.dependence.groups
        features, kinds = find_distinct_points(self.dependence.compute_features(*members))
        singletons = np.flatnonzero(np.bincount(members.ravel(), minlength=len(groups)) == 0)
        order = np.argsort(kinds, kind="stable")
        members = np.hstack([members[:, order], [singletons, singletons]])
        kinds = np.append(kinds[order], np.full(len(singletons), len(features)))
        return Pairs(members, kinds, groups), features


def _pad_singleton_correlations(
    strength: DependenceFunction, pairs: Pairs, x: Array
) -> tuple[Array, Array]:
    values, jacobian = strength(x)
    singleton_kind_count = pairs.kinds[-1] + 1 - len(values)
    return np.append(values, np.zeros(singleton_kind_count)), np.hstack(
        [jacobian, np.zeros((len(x), singleton_kind_count))]
    )
