"""The true size of each test, estimated from data simulated under its null hypothesis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from likewise.errors import LikewiseError, ModelError, NotApplicableError
from likewise.inference.estimation.maximum import find_maximum
from likewise.inference.fitted import FitState
from likewise.inference.higher_order.adjustment import ConstrainedMaxima, RStarTerms, solve_or_nan
from likewise.inference.higher_order.canonical import CanonicalParameter, Phi
from likewise.inference.higher_order.forms import build_exact_canonical, require_regular_fit
from likewise.inference.hypotheses.bootstrap import ReplicateBatch, map_simulated_batches
from likewise.inference.method_tables import bind_method
from likewise.inference.methods import TESTS
from likewise.inference.quantities import (
    Constraints,
    format_constraints,
    resolve_constraints,
    resolve_quantities,
)
from likewise.numerics.arrays import Array
from likewise.numerics.differences import approximate_jacobian
from likewise.numerics.optimize import Optimum
from likewise.numerics.reference_distributions import compute_critical_value
from likewise.report.summary import Reportable, Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


#: Below this |r|, rounding error dominates r* - r, and no test rejects.
_MIN_ROOT = 2e-3


@dataclass(frozen=True, repr=False)
class RejectionRates(Reportable):
    """Rejection rates. `statistics` has a row for each data set, nominally N(0, 1).

    It is NaN where the fit failed or the test is undefined, and the rates exclude those rows. If r*
    is undefined for a replicate, the signed likelihood root r is used, since such replicates often
    reject.
    """

    statistics: pd.DataFrame
    #: For each hypothesis, whether its tests have two tails.
    signed: Mapping[str, bool]
    level: float
    truth: pd.Series
    #: The number of data sets in which no maximum was found.
    failures: int
    #: For each hypothesis, the number of data sets in which r replaced an undefined r*.
    declined: Mapping[str, int]
    notes: list[str]

    @cached_property
    def table(self) -> pd.DataFrame:
        """The rejection rates in the `lower` and `upper` tails, their `total` and its `se`."""
        two_sided_cutoff, one_sided_cutoff = compute_critical_value(self.level), ndtri(self.level)
        rows = {}
        for key, column in self.statistics.items():
            z = column.dropna()
            lower, upper = (
                ((z < -two_sided_cutoff).mean(), (z > two_sided_cutoff).mean())
                if self.signed[key[0]]
                else [np.nan] * 2
            )
            total = lower + upper if self.signed[key[0]] else (z > one_sided_cutoff).mean()
            error = np.sqrt(total * (1 - total) / max(len(z), 1))
            rows[key] = lower, upper, total, error, len(column) - len(z)
        index = pd.MultiIndex.from_tuples(rows, names=["hypothesis", "test"])
        return pd.DataFrame(
            list(rows.values()), index, ["lower", "upper", "total", "se", "undefined"]
        )

    def summary(self) -> Summary:
        alpha = 1 - self.level
        facts = {
            "Data sets": len(self.statistics),
            "Failed fits": self.failures,
            "Nominal rate": f"{alpha:.4g}, or {alpha / 2:.4g} in each tail",
        }
        return Summary("Rejection rates of true hypotheses", facts, {"": self.table}, self.notes)

    def plot(self) -> Figure:
        """Draw a normal Q-Q plot of each statistic."""
        from likewise.report.plots import small_samples

        return small_samples.plot_statistic_quantiles(
            {name: self.statistics[name] for name in self.signed}
        )


def simulate_rejection_rates(
    fit: FitState,
    null: Any,
    replicates: int,
    params: Mapping[str, Any] | None,
    tests: Sequence[str] | None,
    level: float,
    seed: int | None,
    n_jobs: int,
) -> RejectionRates:
    """Implement `Fit.calibrate`: simulate under `null`, and apply `tests` to each data set."""
    compute_critical_value(level)
    x, nulls = _resolve_true_parameters(fit, null, params)
    notes, is_uncorrected = [], _is_uncorrected_ml(fit)
    if tests is None:
        tests = ["wald", "lr"]
        is_interior = all(
            value not in target.limits for constraints in nulls for target, value in constraints
        )
        if (
            is_uncorrected
            and is_interior
            and build_exact_canonical(fit.model, x[None], None) is not None
        ):
            tests.append("rstar")
        elif is_interior and (is_uncorrected or fit.estimates.kind == "restricted"):
            notes.append('r* is slow to repeat for this fit. Ask for it with tests=["rstar"].')
    tests = [tests] if isinstance(tests, str) else list(dict.fromkeys(tests))
    for name in tests:
        bind_method(name, TESTS, {})
    if "rstar" in tests and not is_uncorrected and fit.estimates.kind != "restricted":
        require_regular_fit(fit)
    required_tests = list(dict.fromkeys([*tests, *["lr"] * ("rstar" in tests)]))

    def process_batch(batch: ReplicateBatch) -> tuple[Array, Array]:
        with np.errstate(all="ignore"):
            replicate_fits = _ReplicateFits(batch)
            scores = [
                z
                for constraints in nulls
                for z in replicate_fits.compute_z_scores(constraints, required_tests)
            ]
        return np.column_stack(scores), replicate_fits.optimum.converged

    results = map_simulated_batches(
        process_batch, fit, x, replicates, seed, n_jobs, 1000 if is_uncorrected else 50
    )
    scores, converged = (np.concatenate(part) for part in zip(*results, strict=True))
    signed, declined = (
        {format_constraints(constraints): _is_signed(constraints) for constraints in nulls},
        {},
    )
    statistics = pd.DataFrame(scores, columns=pd.MultiIndex.from_product([signed, required_tests]))
    for name in signed if "rstar" in tests else ():
        rstar, r = statistics[name, "rstar"], statistics[name, "lr"]
        declined[name] = int((rstar.isna() & r.notna()).sum())
        statistics[name, "rstar"] = rstar.fillna(r)
    statistics = statistics[[(name, test) for name in signed for test in tests]]
    if max_undefined := max(declined.values(), default=0):
        count = f"up to {max_undefined}" if len(signed) > 1 else max_undefined
        notes.append(f"In {count} data sets r* is undefined, as on a boundary, so r is used.")
    if statistics.isna().any(axis=None):
        notes.append("Each rate is among the data sets in which its test is defined.")
    truth = pd.Series(fit.model.parameters.to_natural(x), fit.model.parameters.names)
    return RejectionRates(
        statistics, signed, level, truth, int((~converged).sum()), declined, notes
    )


def _resolve_true_parameters(
    fit: FitState, null: Any, params: Mapping[str, Any] | None
) -> tuple[Array, list[Constraints]]:
    """Return the working point to simulate at, and the hypotheses that are true there."""
    model, x = fit.model, fit.x
    constraints = resolve_constraints(model, null, x) if hasattr(null, "items") else []
    if constraints:
        x = fit.holding(null).x
    elif fit.status == "separation" and params is None:
        raise NotApplicableError("Some estimates are infinite. Give true values in params=.")
    if params is not None:
        x = model.parameters.parse_values(model.flatten_values(params), x)
    for target, value in constraints + (
        resolve_constraints(model, fit.fixed, x) if fit.fixed else []
    ):
        if not np.isclose(target.value(x), value, rtol=1e-6, atol=1e-6):
            raise ModelError(f"params= must leave {target.name} at {value:g}.")
    if constraints:
        return x, [constraints]
    free = [name for name in model.parameters.names if name not in fit.fixed]
    targets = {t.name: t for t in resolve_quantities(model, free if null is None else null, x)}
    if fixed_names := [name for name in targets if name in fit.fixed]:
        raise ModelError(f"{fixed_names[0]!r} is held fixed in this fit, not estimated.")
    return x, [[(t, t.value(x))] for t in targets.values() if np.isfinite(t.value(x))]


def _is_uncorrected_ml(fit: FitState) -> bool:
    return fit.estimates.kind in ("full", "partial") and not fit.get_statistics([]).is_corrected


def _is_signed(constraints: Constraints) -> bool:
    return len(constraints) == 1 and constraints[0][1] not in constraints[0][0].limits


class _ReplicateFits:
    """The fits to one batch of data sets. Wald, r and r* are vectorised over the batch."""

    def __init__(self, batch: ReplicateBatch) -> None:
        self.batch, self.fit, self.optimum = batch, batch.fit, batch.refit()

    def compute_z_scores(self, constraints: Constraints, tests: Sequence[str]) -> list[Array]:
        batched_scores = (
            self._compute_batched_scores(constraints, tests)
            if _is_uncorrected_ml(self.fit) and _is_signed(constraints)
            else {}
        )
        return [
            batched_scores[name]
            if name in batched_scores
            else self._compute_scores_sequentially(constraints, name)
            for name in tests
        ]

    def _compute_batched_scores(
        self, constraints: Constraints, tests: Sequence[str]
    ) -> dict[str, Array]:
        ((target, value),) = constraints
        optimum = self.batch.refit(constraints)
        points = np.where(optimum.converged[:, None], optimum.x, self.batch.x)
        differences = np.array([target.value(x) for x in self._points]) - value
        ratio = 2 * (self.optimum.value - optimum.value)
        ratio[~(self.optimum.converged & optimum.converged & (ratio > -0.01))] = np.nan
        scores = {"lr": np.sign(differences) * np.sqrt(np.maximum(ratio, 0))}
        if "wald" in tests:
            gradients = np.array([target.gradient(x) for x in self._points])
            scores["wald"] = differences / np.sqrt(self._compute_wald_variances(gradients))
        if "rstar" in tests and self._canonical is not None:
            restriction = self.fit.maximum.restriction.with_constraints(constraints)
            information = self._compute_information(optimum, points)
            null = ConstrainedMaxima.from_points(
                restriction, points, optimum.value, optimum.gradient, information
            )
            full, at_full = self._full_maxima
            terms = RStarTerms(full, null, at_full, self._canonical.compute_phi(null.x))
            r = np.where(np.isnan(ratio), np.nan, np.sign(differences) * np.sqrt(terms.ratio))
            adjustment = (
                np.log(terms.compute_q(np.array([target.gradient(x) for x in null.x])) / r) / r
            )
            is_near_zero = (np.abs(r) < _MIN_ROOT) & np.isfinite(full.log_determinant)
            valid_adjustments = adjustment[np.isfinite(adjustment) & ~is_near_zero]
            scores["rstar"] = r + np.where(
                is_near_zero,
                np.median(valid_adjustments) if len(valid_adjustments) else 0,
                adjustment,
            )
        return scores

    def _compute_wald_variances(self, gradients: Array) -> Array:
        """Return delta-method variances, treating parameters on a boundary as known."""
        restriction, variances = self.fit.maximum.restriction, np.full(len(gradients), np.nan)
        active = restriction.find_active_bounds(self._points)
        pattern = np.unique(active, axis=0, return_inverse=True)[1].ravel()
        pattern = np.arange(len(gradients)) if restriction.nonlinear_constraints else pattern
        for rows in (np.flatnonzero(pattern == k) for k in range(pattern.max() + 1)):
            tangent = restriction.compute_tangent_basis(self._points[rows[0]], active[rows[0]])
            reduced = tangent.T @ np.nan_to_num(self._observed_information[rows]) @ tangent
            projected = (gradients[rows] @ tangent)[..., None]
            variances[rows] = (projected.mT @ solve_or_nan(reduced, projected))[:, 0, 0]
        is_valid = (
            self.optimum.converged & (variances > 0) & (variances < 1e8 * (gradients**2).sum(1))
        )
        return np.where(is_valid, variances, np.nan)

    def _compute_scores_sequentially(self, constraints: Constraints, name: str) -> Array:
        run, signed = bind_method(name, TESTS, {}), _is_signed(constraints)
        scores = np.full(len(self._fits), np.nan)
        for k, fit in enumerate(self._fits):
            try:
                if fit is not None:
                    fit = (
                        fit.refit_by_ml_if_needed([t for t, _ in constraints])
                        if name in ("lr", "score")
                        else fit
                    )
                    pvalue = run(fit, constraints, "greater" if signed else "two-sided").pvalue
                    scores[k] = -ndtri(np.clip(pvalue, 1e-16, 1 - 1e-16))
            except LikewiseError:
                continue
        return scores

    @cached_property
    def _points(self) -> Array:
        return np.where(self.optimum.converged[:, None], self.optimum.x, self.batch.x)

    @cached_property
    def _observed_information(self) -> Array:
        return self._compute_information(self.optimum, self._points)

    @cached_property
    def _canonical(self) -> CanonicalParameter | None:
        return build_exact_canonical(self.fit.model, self._points, self.batch.responses)

    @cached_property
    def _full_maxima(self) -> tuple[ConstrainedMaxima, Phi]:
        assert self._canonical is not None
        restriction, optimum = self.fit.maximum.restriction, self.optimum
        full = ConstrainedMaxima.from_points(
            restriction, self._points, optimum.value, optimum.gradient, self._observed_information
        )
        return full, self._canonical.compute_phi(full.x)

    @cached_property
    def _fits(self) -> list[FitState | None]:
        fit, fits = self.fit, list[FitState | None]()
        for y, x, is_converged in zip(
            self.batch.responses, self._points, self.optimum.converged, strict=True
        ):
            if not is_converged:
                fits.append(None)
                continue
            model = fit.model.with_response(y)
            maximum = find_maximum(
                model.likelihood(fit.method, fit.seed), fit.maximum.restriction, x[None]
            )
            fits.append(
                fit.from_maximum(model, maximum, fit.fixed, fit.method, fit.seed, fit.clusters)
            )
        return fits

    def _compute_information(self, optimum: Optimum, points: Array) -> Array:
        if self.fit.likelihood.has_exact_curvature:
            return np.asarray(optimum.curvature)
        parameters, rows = self.fit.model.parameters, np.arange(len(points))
        interior_points = np.clip(points, parameters.lower + 1e-4, parameters.upper - 1e-4)
        hessian = approximate_jacobian(
            lambda shift: self.batch.objective(interior_points + shift, rows).gradient,
            0 * points[0],
            1e-4,
        )
        return -(hessian + hessian.mT) / 2
