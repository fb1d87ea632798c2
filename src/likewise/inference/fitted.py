"""The state of a fit, which the inference functions take as their argument."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import pandas as pd

from likewise.errors import ModelError, NotApplicableError
from likewise.inference.description import ModelDescription
from likewise.inference.estimation.estimates import Estimates, compute_estimates
from likewise.inference.estimation.maximum import Maximum, find_maximum
from likewise.inference.estimation.restriction import Restriction
from likewise.inference.estimation.sandwich import Calibration, EmpiricalCalibration
from likewise.inference.hypotheses.statistics import HypothesisStatistics
from likewise.inference.quantities import (
    Constraints,
    Hypothesis,
    Quantity,
    QuantityKeys,
    resolve_constraints,
    resolve_quantities,
)
from likewise.likelihoods.base import Likelihood
from likewise.numerics.arrays import Array

#: A larger fit is refitted from its own estimates, and not from all the starting points.
_MAX_RESTARTED_ROWS = 1000


class FitState:
    """A model at its maximum. `Fit` adds the public methods for inference and reporting."""

    #: The default `method` of confidence intervals from `predict`. A saved fit keeps its own.
    prediction_method = "auto"
    #: The cached result of `get_correction`. Unlike `_cache`, it survives copying.
    _correction: str | None = None
    _last_statistics: HypothesisStatistics | None = None
    model: ModelDescription[Any]

    def __init__(
        self,
        model: ModelDescription[Any],
        estimates: Estimates,
        fixed: Mapping[str, float],
        requested: str,
        seed: int | None,
        clusters: Array | bool = False,
    ) -> None:
        self.model, self.estimates, self.fixed = model, estimates, dict(fixed)
        self.requested_method, self.seed = requested, seed
        #: For sandwich errors: the cluster of each row, or True if the units are independent.
        self.clusters = clusters
        self.x, self.working_covariance = estimates.x, estimates.covariance
        self.loglik, self.loglik_se = estimates.loglik, estimates.loglik_se
        self.method, self.status, self.notes = estimates.method, estimates.status, estimates.notes
        self.nobs, self.df = model.nobs, estimates.df
        self._cache: dict[object, object] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Omit the caches, which hold closures that `pickle` cannot write."""
        return {**vars(self), "_last_statistics": None, "_cache": {}}

    @classmethod
    def from_model(
        cls,
        model: ModelDescription[Any],
        method: str,
        start: Mapping[str, Any],
        fixed: Mapping[str, Any],
        seed: int | None,
    ) -> Self:
        """Maximise the likelihood that `method` names, from `start` and its default starts."""
        likelihood = model.likelihood(method, seed)
        starts = likelihood.get_starts()
        fixed = model.flatten_values(fixed)
        if start:
            user_start = model.parameters.parse_values(model.flatten_values(start), starts[0])
            starts = np.vstack([user_start, starts]) if len(starts) > 1 else user_start[None]
        constraints = resolve_constraints(model, fixed, starts[0]) if fixed else []
        restriction = _make_bounds_restriction(model).with_constraints(constraints)
        maximum = find_maximum(likelihood, restriction, starts, multistart=not start)
        return cls.from_maximum(
            model, maximum, {target.name: value for target, value in constraints}, method, seed
        )

    @classmethod
    def from_maximum(
        cls,
        model: ModelDescription[Any],
        maximum: Maximum,
        fixed: Mapping[str, float],
        requested: str,
        seed: int | None,
        clusters: Array | bool = False,
    ) -> Self:
        """Build a fit from a maximum that is already computed."""
        maximum = maximum if clusters is False else replace(maximum, uses_observed_information=True)
        calibration = _make_calibration(maximum.likelihood, clusters)
        with np.errstate(all="ignore"):
            meat = calibration.compute_variability(maximum.point.x)
        estimates = compute_estimates(
            model, maximum, meat, np.isin(model.parameters.names, list(fixed))
        )
        fit = cls(model, estimates, fixed, requested, seed, clusters)
        fit.maximum, fit.meat = maximum, meat
        return fit

    # Estimates

    @cached_property
    def params(self) -> pd.Series:
        """The estimates by parameter name, on the natural scale."""
        return self._make_parameter_series(self.estimates.values, "estimate")

    @cached_property
    def se(self) -> pd.Series:
        """The standard errors by parameter name, on the natural scale."""
        return self._make_parameter_series(
            np.sqrt(np.abs(np.diag(self.estimates.natural_covariance))), "se"
        )

    @cached_property
    def monte_carlo_se(self) -> pd.Series:
        """The Monte Carlo standard error of each estimate."""
        return self._make_parameter_series(self.estimates.monte_carlo_se, "monte_carlo_se")

    @cached_property
    def cov(self) -> pd.DataFrame:
        """The covariance of the estimates, on the natural scale."""
        names, all_names = self.model.parameters.names, self.params.index
        frame = pd.DataFrame(self.estimates.natural_covariance, names, names)
        return frame.reindex(index=all_names, columns=all_names)

    @property
    def aic(self) -> float:
        """Akaike's criterion. For a composite or weighted likelihood the penalty is tr(H^-1 J)."""
        return -2 * self.loglik + 2 * self.estimates.effective_df

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, with the same parameter count as `aic`."""
        return -2 * self.loglik + float(np.log(self.nobs)) * self.estimates.effective_df

    def estimate(self, names: QuantityKeys | None = None) -> pd.DataFrame:
        """Estimate parameters or functions of them, with delta-method standard errors.

        Parameters
        ----------
        names : str, callable, list or mapping, optional
            The quantities; a mapping gives them labels. By default, every free parameter.

        Returns
        -------
        pandas.DataFrame
            A row for each quantity, with `estimate` and `se`.

        Examples
        --------
        >>> estimates = fit.estimate({"day 9": "Intercept + 9 * Days"})
        """
        targets = self._resolve_targets(names)
        rows = [
            (self.get_estimate(target), self.compute_standard_error(target)) for target in targets
        ]
        return self._attach_status(
            pd.DataFrame(rows, [t.name for t in targets], ["estimate", "se"])
        )

    def holding(self, fixed: Hypothesis) -> Self:
        """Refit the same likelihood with more quantities fixed.

        Parameters
        ----------
        fixed : mapping, str or list
            Values by name. A name without a value is fixed at 0, and a term is removed.

        Returns
        -------
        Fit
            A new fit under these constraints and any existing ones.

        Examples
        --------
        >>> loglik = fit.holding({"Days": 10}).loglik
        """
        constraints = resolve_constraints(self.model, fixed, self.x)
        self._check_free([target for target, _ in constraints])
        maximum = self.maximum.maximize_under(constraints)
        if np.isinf(maximum.point.value):
            raise NotApplicableError(maximum.likelihood.impossible_null_message)
        fixed = {**self.fixed, **{target.name: value for target, value in constraints}}
        return self.from_maximum(
            self.model, maximum, fixed, self.requested_method, self.seed, self.clusters
        )

    # State for the methods of inference

    def get_or_build[T](self, factory: Callable[[FitState], T]) -> T:
        """Return `factory(self)`, cached on this object. A copy starts with an empty cache."""
        if factory not in self._cache:
            self._cache[factory] = factory(self)
        return cast("T", self._cache[factory])

    @cached_property
    def maximum(self) -> Maximum:
        """The likelihood at its maximum. A loaded fit rebuilds it when it is first needed."""
        constraints = resolve_constraints(self.model, self.fixed, self.x) if self.fixed else []
        model, restriction = (
            self.model,
            _make_bounds_restriction(self.model).with_constraints(constraints),
        )
        maximum = find_maximum(
            model.likelihood(self.requested_method, self.seed), restriction, self.x[None]
        )
        if maximum.likelihood.method != self.method and self.method in model.methods:
            # `requested` may be "auto", whose choice differs between versions.
            likelihood = model.likelihood(self.method, self.seed)
            maximum = find_maximum(likelihood, restriction, self.x[None])
        return (
            maximum if self.clusters is False else replace(maximum, uses_observed_information=True)
        )

    @property
    def likelihood(self) -> Likelihood:
        return self.maximum.likelihood

    @cached_property
    def calibration(self) -> Calibration:
        return _make_calibration(self.likelihood, self.clusters)

    @property
    def residual_df(self) -> float:
        """The df of a variance that is estimated from clusters or a design, or else infinity."""
        is_model_based = self.estimates.kind in ("full", "restricted", "partial")
        return np.inf if is_model_based and self.clusters is False else self.calibration.residual_df

    @property
    def status_messages(self) -> list[str]:
        """The notes that explain a status other than "ok"."""
        return self.notes[: self.estimates.troubles]

    def get_statistics(self, constraints: Constraints) -> HypothesisStatistics:
        """Return the statistics for `constraints`, cached so that method selection and the test
        share one constrained fit.
        """
        last = self._last_statistics
        if last is None or last.constraints is not constraints or last.full is not self.maximum:
            last = self._last_statistics = HypothesisStatistics(
                self.maximum, self.calibration, self.meat, constraints
            )
        return last

    def get_estimate(self, target: Quantity) -> float:
        """Return the estimate, which unlike the last iterate is infinite under separation."""
        if target.index is not None:
            return float(self.params[target.name])
        return target.value(self.x)

    def compute_standard_error(self, target: Quantity) -> float:
        if target.index is not None:
            return float(self.se[target.name])
        gradient = target.gradient(self.x)
        if self.status != "ok":
            at_limit = target.value(self.x) in target.limits
            if (
                at_limit
                or self.status == "not-converged"
                or self.maximum.spectrum.is_unidentified(gradient)
            ):
                return np.nan
        return float(np.sqrt(gradient @ self.working_covariance @ gradient))

    def refit_by_ml_if_needed(self, targets: Sequence[Quantity]) -> Self:
        """Return the ML refit if this fit is by REML and `targets` involve fixed effects."""
        if self.estimates.kind != "restricted":
            return self
        parameters = self.model.parameters
        pairs = zip(parameters.blocks, parameters.columns, strict=True)
        effect_columns = [columns for block, columns in pairs if np.isinf(block.limits).all()]
        involves_effects = any(t.gradient(self.x)[c].any() for t in targets for c in effect_columns)
        return self.ml_fit if involves_effects else self

    @cached_property
    def ml_fit(self) -> Self:
        fit = self.from_model(
            self.model.without_reml(), self.requested_method, {}, self.fixed, self.seed
        )
        return self.from_maximum(
            fit.model, fit.maximum, fit.fixed, fit.requested_method, fit.seed, self.clusters
        )

    @cached_property
    def reml_fit(self) -> Self:
        """The fit by REML of a model with a Gaussian response."""
        if self.estimates.kind == "restricted":
            return self
        gaussian_model = self.model.build_gaussian_model()
        assert gaussian_model is not None
        model = gaussian_model.build_reml_model()
        assert isinstance(model, ModelDescription)
        if self.nobs <= _MAX_RESTARTED_ROWS and not self.likelihood.is_expensive:
            return self.from_model(model, self.requested_method, {}, self.fixed, self.seed)
        likelihood = model.likelihood(self.requested_method, self.seed)
        maximum = find_maximum(likelihood, self.maximum.restriction, self.x[None])
        return self.from_maximum(model, maximum, self.fixed, self.requested_method, self.seed)

    @cached_property
    def meat(self) -> Array | None:
        """J at the estimate, where errors and tests are corrected by it."""
        return self.calibration.compute_variability(self.maximum.point.x)

    def _resolve_targets(self, names: Any) -> list[Quantity]:
        if names is None:
            names = [name for name in self.model.parameters.names if name not in self.fixed]
        return resolve_quantities(self.model, names, self.x)

    def _check_free(self, targets: Sequence[Quantity]) -> None:
        for target in targets:
            if target.name in self.fixed:
                raise ModelError(f"{target.name!r} is held fixed in this fit, not estimated.")

    def _check_converged(self) -> None:
        if self.status == "not-converged":
            raise NotApplicableError(
                f"The status of this fit is not-converged. {self.status_messages[-1]}"
            )

    def _make_parameter_series(self, values: Array, name: str) -> pd.Series:
        aliased = self.model.aliased
        padded = np.append(values, np.full(len(aliased), np.nan))
        return pd.Series(padded, [*self.model.parameters.names, *aliased], name=name)

    def _attach_status[Labelled: pd.Series | pd.DataFrame](
        self, result: Labelled, warn: bool = False
    ) -> Labelled:
        """Set the status and notes in `result.attrs`. With `warn`, warn of non-convergence."""
        result.attrs.update(
            status=self.status, notes=[*self.status_messages, *result.attrs.get("notes", [])]
        )
        if warn and self.status == "not-converged":
            warnings.warn(self.status_messages[-1], RuntimeWarning, stacklevel=3)
        return result


def _make_bounds_restriction(model: ModelDescription) -> Restriction:
    return Restriction(model.parameters.lower, model.parameters.upper)


def _make_calibration(likelihood: Likelihood, clusters: Array | bool) -> Calibration:
    if isinstance(clusters, np.ndarray):
        return EmpiricalCalibration.from_row_clusters(likelihood, clusters)
    return EmpiricalCalibration(likelihood) if clusters else likelihood
