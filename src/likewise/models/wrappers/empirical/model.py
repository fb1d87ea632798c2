"""A model fitted by empirical likelihood, or under a design by pseudo-empirical likelihood."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import pandas as pd

from likewise.data.survey.structure import Survey
from likewise.errors import DataError, NotApplicableError, check_flag
from likewise.inference.estimation.maximum import maximize_from_starts
from likewise.inference.estimation.restriction import Restriction
from likewise.inference.model import Model
from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.combinators.design_weights import (
    DesignWeightedLikelihood,
    normalize_weights,
)
from likewise.likelihoods.empirical.dual import DualSolver
from likewise.likelihoods.empirical.equations import Equations
from likewise.likelihoods.empirical.likelihood import EmpiricalLikelihood, compute_whitening_matrix
from likewise.models.formula.model import Regression
from likewise.models.wrappers.empirical.auxiliary_constraints import build_stratum_constraints
from likewise.models.wrappers.empirical.scores import build_score_equations, find_initial_solution
from likewise.models.wrappers.survey.model import compute_design_df
from likewise.models.wrappers.survey.wrapper import ModelWrapper
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Objective, stack_evaluations

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from likewise.inference.fit import Fit


class EmpiricalModel(ModelWrapper):
    """Uses the estimating equations of `base_model` if it has them, and otherwise its scores.

    `known` maps names to each row's variables minus their known means. Under a design, `rows` are
    the survey indices of the rows used.
    """

    methods = ("empirical",)

    def __init__(
        self,
        base_model: Model,
        survey: Survey | None = None,
        rows: Array | None = None,
        known: Mapping[str, Array] | None = None,
        adjusted: bool = False,
        stratum_shares: bool = True,
        residual_df: float | None = np.inf,
    ) -> None:
        super().__init__(base_model)
        for name, value in {"adjusted": adjusted, "stratum_shares": stratum_shares}.items():
            check_flag(name, value)
        self.options = {"adjusted": adjusted, "stratum_shares": stratum_shares}
        self.survey, self.known_mean_constraints, self.adjusted = (
            survey,
            dict(known or {}),
            adjusted,
        )
        self.rows = base_model.observations.rows if rows is None else rows
        self.equations: Equations = getattr(base_model, "equations", None) or build_score_equations(
            base_model
        )
        self.parameters, weights = self.equations.parameters, base_model.observations.weights
        self.weights = np.ones(len(self.rows)) if weights is None else weights
        self.summary_metadata = {
            k: v for k, v in base_model.summary_metadata.items() if v != "gaussian, identity link"
        }
        if self.known_mean_constraints:
            self.summary_metadata["Known means"] = ", ".join(self.known_mean_constraints)
        if adjusted:
            self.summary_metadata["Adjusted"] = "by one balancing row"
        self.constraints, self.residual_df = list(self.known_mean_constraints.values()), np.inf
        if survey is not None:
            self.weights = normalize_weights(survey, self.rows)
            if self.weights.min() < 0:
                raise DataError(
                    "Empirical likelihood needs positive weights. Calibrate by raking, or give the "
                    "totals to this fit as known_means=."
                )
            self.observations = replace(
                base_model.observations, rows=self.rows, weights=self.weights
            )
            self.summary_metadata |= survey.get_summary_metadata(self.rows)
            self.constraints += (
                build_stratum_constraints(survey, self.rows) if stratum_shares else []
            )
            size = self.parameters.size
            self.residual_df, notes = compute_design_df(survey, self.rows, size, residual_df)
            self.notes = [*self.notes, *notes]

    @property
    def small_sample_df(self) -> float:
        """The denominator degrees of freedom for "lr-f": of the design, or rows less parameters."""
        if self.survey is not None:
            return compute_design_df(self.survey, self.rows, self.parameters.size, None)[0]
        return max(self.nobs - self.parameters.size, 1)

    def fit(self, method: str | None = None, **options: Any) -> Fit:
        """Fit without constraints, then apply `fixed`, since most points are outside the hull."""
        fixed_values = self.flatten_values(
            self._merge_fit_defaults("fixed", options.pop("fixed", None))
        )
        start = self.flatten_values(self._merge_fit_defaults("start", options.pop("start", None)))
        unconstrained = copy(self)
        unconstrained.fit_defaults = {"seed": self.fit_defaults.get("seed")}
        unconstrained._start = (
            self._solve_equations(self.parameters.parse_values(start, self._start))
            if start
            else self._start
        )
        fit = Model.fit(unconstrained, method, **options)
        return fit.holding(fixed_values) if fixed_values else fit

    @cached_property
    def prediction_model(self) -> Model:
        if not isinstance(self.base_model, Regression):
            return self.base_model
        model = self.base_model.weighted(self.weights)
        if model.fixed.family.parameters:
            # These weights scale a dispersion, which is neither estimated nor predicted.
            options = model.fixed.options.items()
            model.fixed.options = {k: v for k, v in options if k != "precision_weights"}
        return model

    def likelihood(self, method: str = "auto", seed: int | None = 0) -> Likelihood:
        inner = self._make_likelihood(self.weights, self._start)
        if self.survey is None:
            return inner
        return DesignWeightedLikelihood(inner, self.survey, self.rows, self.residual_df)

    def _make_likelihood(self, weights: Array, start: Array) -> EmpiricalLikelihood:
        return EmpiricalLikelihood(
            self.equations,
            weights,
            start,
            self._independent_constraints,
            self.adjusted,
            self.survey is None,
        )

    @cached_property
    def _independent_constraints(self) -> Array | None:
        """A linearly independent basis of the constraints."""
        if not self.constraints:
            return None
        known = np.vstack(self.constraints)
        return compute_whitening_matrix((known * self.weights) @ known.T) @ known

    @cached_property
    def _start(self) -> Array:
        return self._solve_equations(None)

    def _solve_equations(self, start: Array | None) -> Array:
        """Solve the equations under the masses that satisfy only the known means."""
        masses, known = self.weights, self._independent_constraints
        if known is not None:
            if (dual := DualSolver(masses).solve(known, np.zeros(len(known)))) is None:
                raise DataError(
                    f"No positive weights on these rows give the known means of "
                    f"{', '.join(self.known_mean_constraints)}: they lie outside the convex hull "
                    "of the sample."
                )
            masses = masses * dual.mass_ratios
        x = find_initial_solution(self.base_model, self.equations, masses, start)
        likelihood = self._make_likelihood(self.weights, x)
        self._check_equation_rank(likelihood.compute_moments(x).values[:, : len(masses)])
        if np.isinf(likelihood.compute_value(x)):
            # The adjusted likelihood is finite everywhere, so its maximum may be in the hull.
            likelihood = EmpiricalLikelihood(self.equations, self.weights, x, known, True)
            bounds = Restriction(self.parameters.lower, self.parameters.upper)
            x = maximize_from_starts(likelihood, bounds, x[None]).x
            if np.isinf(self._make_likelihood(self.weights, x).compute_value(x)):
                raise DataError(
                    "No values of the parameters were found at which positive weights on the rows "
                    "satisfy all the estimating equations. Check them, or try another start=."
                )
        return x

    def _check_equation_rank(self, values: Array) -> None:
        gram = np.dot(values * self.weights, values.T)
        if not np.isfinite(gram).all():
            raise DataError("The estimating equations are not finite in every row.")
        if len(compute_whitening_matrix(gram)) < len(gram):
            raise DataError(
                "Some combination of the estimating equations is zero in every row, so they have "
                "no empirical likelihood. A constant sample, a level with one row, a repeated "
                "equation, or a known mean of the response itself does this."
            )

    def simulate(self, x: Array, n: int, rng: np.random.Generator) -> Array:
        """Return resampling counts of the rows, drawn with the masses fitted at `x`."""
        if self.survey is not None or self.adjusted:
            raise NotApplicableError(
                "Rows are resampled only for an unadjusted empirical likelihood with no design."
            )
        masses = self._make_likelihood(self.weights, x).compute_masses(x)
        assert masses is not None
        return rng.multinomial(self.nobs, masses, n).astype(float)

    def make_replicate_objective(
        self, responses: Array, method: str, seed: int | None
    ) -> Objective:
        likelihoods = [self._make_likelihood(counts, self._start) for counts in responses]
        return lambda points, indices: stack_evaluations(
            [likelihoods[k].evaluate_extended(x) for x, k in zip(points, indices, strict=True)]
        )

    def build_response_table(self, responses: Array) -> NoReturn:
        self.raise_unsupported("a distribution to simulate from")

    def predict(self, fit: Fit, data: Any, **options: Any) -> pd.Series | pd.DataFrame:
        needs_distribution = any(options.get(name) is not None for name in ("above", "quantile"))
        if needs_distribution or options.get("interval") == "prediction":
            self.raise_unsupported("a distribution for a new observation")
        return super().predict(fit, data, **options)

    def get_plot_functions(self) -> Mapping[str, Any]:
        return {"weights": _plot_weights}

    def make_recipe(self) -> dict[str, Any]:
        options = {**self.options, "residual_df": self.residual_df}
        survey = self.survey and self.survey.to_recipe()
        parts = {
            "survey": survey,
            "rows": self.rows,
            "known": self.known_mean_constraints,
            "options": options,
        }
        return {"kind": "empirical", "plain": self.base_model.make_recipe(), **parts}


def _plot_weights(fit: Fit) -> Figure:
    from likewise.report.plots.empirical_weights import plot_empirical_weights

    assert isinstance(fit.model, EmpiricalModel)
    initial_masses = fit.model.weights / fit.model.weights.sum()
    fixed_text = ", ".join(f"{name} = {value:g}" for name, value in fit.fixed.items())
    return plot_empirical_weights(
        fit.weights().to_numpy() / initial_masses,
        fit.model.description + (fixed_text and f" at {fixed_text}"),
    )
