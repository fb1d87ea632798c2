"""Tests and intervals from the modified signed root r* = r + log(q / r) / r."""

from collections.abc import Iterator
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from likewise.errors import NotApplicableError
from likewise.inference.fitted import FitState
from likewise.inference.higher_order.adjustment import (
    ConstrainedMaxima,
    RStarTerms,
    compute_lugannani_rice_tail,
    compute_tangent_bases,
    solve_or_nan,
)
from likewise.inference.higher_order.canonical import (
    SKOVGAARD_EXACT_FORM,
    SKOVGAARD_SIMULATED_FORM,
    CanonicalParameter,
    TiltedLikelihood,
    compute_jackknife_se,
)
from likewise.inference.higher_order.forms import (
    Form,
    Pivot,
    build_canonical,
    describe_form,
    raise_rstar_undefined,
    require_regular_fit,
    select_canonical,
)
from likewise.inference.hypotheses.intervals import Interval, invert_test
from likewise.inference.hypotheses.profile_path import ProfilePath, clone_fit
from likewise.inference.hypotheses.statistics import HypothesisStatistics
from likewise.inference.hypotheses.test_result import Test, compute_root_pvalue
from likewise.inference.hypotheses.testing import describe_higher_maximum
from likewise.inference.quantities import Constraints, Quantity, format_constraints
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import parallel_map
from likewise.numerics.reference_distributions import (
    compute_chi_square_tail,
    compute_critical_value,
)
from likewise.report.progress import iterate_with_progress

#: Within this many standard errors of the estimate the formula is nearly 0 / 0.
_INTERPOLATION_RADIUS = 0.1
_ML_REFIT_NOTE = "r* starts from a refit by ML. It makes its own allowance for the fixed effects."


class ModifiedRoot(NamedTuple):
    """The signed likelihood root r at one null value, and the adjustment r* - r."""

    r: float
    #: r* - r, and the part of it that is due to the nuisance parameters.
    adjustment: float
    nuisance: float
    #: The Monte Carlo error of the adjustment.
    error: float

    @property
    def rstar(self) -> float:
        return self.r + self.adjustment

    @property
    def q(self) -> float:
        return float(self.r * np.exp(self.r * self.adjustment))


class RStarExpansion:
    """A regular fit with its canonical parameter."""

    def __init__(
        self,
        fit: FitState,
        form: Form = "auto",
        pivot: Pivot | None = None,
        replicates: int | None = None,
        seed: int | None = 0,
    ) -> None:
        self.fit, self.replicates, self.seed = require_regular_fit(fit), replicates, seed
        self.canonical: CanonicalParameter = select_canonical(
            self.fit, form, pivot, replicates, seed
        )
        self.notes = [describe_form(self.canonical), *[_ML_REFIT_NOTE] * (self.fit is not fit)]
        with np.errstate(all="ignore"):
            self.full = ConstrainedMaxima.from_maximum(self.fit.maximum)
            self.phi = self.canonical.compute_phi(self.full.x)

    def compute_terms(self, statistics: HypothesisStatistics) -> RStarTerms:
        null, null_text = statistics.null, format_constraints(statistics.constraints)
        if statistics.ratio < -0.01:
            raise NotApplicableError(describe_higher_maximum(statistics))
        if not null.point.converged:
            raise_rstar_undefined(f"no maximum was found at {null_text}.")
        if null.restriction.find_active_bounds(null.point.x).any():
            raise_rstar_undefined(
                f"at {null_text} the estimate of another parameter is on a boundary."
            )
        null_maxima = ConstrainedMaxima.from_maximum(null)
        if self.full.tangent.shape[-1] - null_maxima.tangent.shape[-1] != len(
            statistics.constraints
        ):
            raise_rstar_undefined(f"the conditions {null_text} are not independent and smooth.")
        if np.isnan(null_maxima.log_determinant).any():
            raise_rstar_undefined(f"at {null_text} the data do not determine the other parameters.")
        return RStarTerms(
            self.full, null_maxima, self.phi, self.canonical.compute_phi(null_maxima.x)
        )


class RStarCurve:
    """r* as a function of the value of one quantity."""

    def __init__(self, expansion: RStarExpansion, target: Quantity) -> None:
        self.expansion, self.target = expansion, target
        self.path = ProfilePath(expansion.fit, target)
        maximum = expansion.fit.maximum
        restriction = maximum.restriction.with_constraints(
            [(target, target.value(maximum.point.x))]
        )
        self._nuisance_basis = compute_tangent_bases(restriction, expansion.full.x)
        self._root_cache: dict[tuple[float, float], ModifiedRoot] = {}

    def evaluate(self, value: float) -> ModifiedRoot:
        steps = (self.path.to_axis(value) - self.path.centre) / (
            _INTERPOLATION_RADIUS * self.path.step_scale
        )
        if abs(steps) >= 1:
            return self._evaluate_directly(value)
        interpolated = np.polynomial.polynomial.polyval(steps, self._polynomial)
        return ModifiedRoot(*map(float, np.asarray(interpolated)))

    def compute_interval(self, level: float) -> tuple[Interval, list[str]]:
        """Return the r* interval, and the error message for each endpoint that failed."""
        cutoff, reasons = compute_critical_value(level), {}

        def compute_root(statistics: HypothesisStatistics) -> float:
            ((_, value),) = statistics.constraints
            if np.isinf(statistics.ratio):
                return statistics.root
            try:
                return self.evaluate(self.move_off_limit(value)).rstar
            except NotApplicableError as error:
                reasons[statistics.constraint_residuals[0] > 0] = str(error)
                return np.nan

        # This only sets the first step of each search, so the nearest node will do.
        shift = next(self._generate_nodes(), (0, ModifiedRoot(0, 0, 0, 0)))[1].adjustment
        is_simulated = self.expansion.canonical.form == SKOVGAARD_SIMULATED_FORM
        options = {"tolerance": 1e-3} if is_simulated else {}
        interval = invert_test(self.path, compute_root, (cutoff, cutoff), shift, **options)
        ends = zip((True, False), interval[2:], strict=True)
        return interval, [reasons[k] for k, end in ends if end == "failed" and k in reasons]

    def compute_endpoint_error(self, value: float) -> float:
        """Return the Monte Carlo error of the interval endpoint `value`."""
        statistics = self.path.evaluate(value)
        gradient = self.target.gradient(statistics.null.point.x)
        score = (gradient @ statistics.null.point.gradient) / (gradient @ gradient)
        return self.evaluate(value).error * abs(statistics.root / score) if score else np.nan

    def move_off_limit(self, value: float) -> float:
        """Return `value`, moved inward if it is a limit, where parameters may be unidentified."""
        if value not in self.target.limits:
            return value
        t, centre = self.path.to_axis(value), self.path.centre
        return self.path.from_axis(
            t + 1e-2 * np.clip(centre - t, -self.path.step_scale, self.path.step_scale)
        )

    def _evaluate_directly(self, value: float) -> ModifiedRoot:
        statistics = self.path.evaluate(value)
        # A search may find a higher restricted maximum at a value that it has seen before.
        key = value, statistics.ratio
        if key not in self._root_cache:
            with np.errstate(all="ignore"):
                terms = self.expansion.compute_terms(statistics)
                r = float(np.sign(statistics.constraint_residuals[0]) * np.sqrt(terms.ratio[0]))
                q = terms.compute_q(self.target.gradient(terms.null.x[0])[None])
                adjustment, nuisance = (
                    np.log(q / r) / r,
                    terms.compute_nuisance_adjustment(self._nuisance_basis) / r,
                )
            if not np.isfinite(adjustment).all():
                raise_rstar_undefined(
                    f"its expansion breaks down at {format_constraints(statistics.constraints)}."
                )
            parts = float(adjustment[0]), float(nuisance[0]), compute_jackknife_se(adjustment)
            self._root_cache[key] = ModifiedRoot(r, *parts)
        return self._root_cache[key]

    def _generate_nodes(self) -> Iterator[tuple[int, ModifiedRoot]]:
        """Yield interpolation nodes, nearest first. Near a limit they lie on one side."""
        for steps in (1, -1, 2, -2, 3, -3, 4, -4):
            t = self.path.centre + steps * _INTERPOLATION_RADIUS * self.path.step_scale
            if self.path.axis_limits[0] < t < self.path.axis_limits[1]:
                try:
                    yield steps, self._evaluate_directly(self.path.from_axis(t))
                except NotApplicableError:
                    continue

    @cached_property
    def _polynomial(self) -> Array:
        """Coefficients that interpolate each field of `ModifiedRoot` near r = 0."""
        nodes = dict(node for _, node in zip(range(4), self._generate_nodes(), strict=False))
        if len(nodes) < 3:
            raise_rstar_undefined(f"the estimate of {self.target.name} is all but on a boundary.")
        steps, values = np.array(list(nodes)), np.array(list(nodes.values()))
        values[:, 0] /= steps
        coefficients = np.polynomial.polynomial.polyfit(steps, values, len(steps) - 1)
        coefficients = np.vstack([coefficients, np.zeros(4)])
        coefficients[:, 0] = np.roll(coefficients[:, 0], 1)
        return coefficients


def run_rstar_test(
    fit: FitState,
    constraints: Constraints,
    alternative: str,
    *,
    form: Form = "auto",
    pivot: Pivot | None = None,
    replicates: int | None = None,
    seed: int | None = 0,
) -> Test:
    """Run the r* test for one constraint, or Skovgaard's w* test for several."""
    if at_limit := [(target, value) for target, value in constraints if value in target.limits]:
        raise_rstar_undefined(f"{format_constraints(at_limit)} is on a boundary.")
    expansion = RStarExpansion(fit, form, pivot, replicates, seed)
    if len(constraints) > 1:
        test = _run_skovgaard_test(expansion, constraints)
        if np.isnan(test.statistic) and form == "auto" and pivot is None:
            test = _run_skovgaard_test(
                RStarExpansion(fit, "skovgaard", None, replicates, seed), constraints
            )
        if np.isnan(test.statistic):
            raise_rstar_undefined(
                f"its expansion breaks down at {format_constraints(constraints)}."
            )
        return test
    ((target, value),) = constraints
    curve = RStarCurve(expansion, target)
    curve.path.confirm_global_maximum(value)
    modified_root = curve.evaluate(value)
    r, rstar, error = modified_root.r, modified_root.rstar, modified_root.error
    above, below = compute_lugannani_rice_tail(
        np.array([r, -r]), modified_root.adjustment * np.array([1, -1])
    ).tolist()
    tails = {"greater": above, "less": below, "two-sided": min(1.0, 2 * min(above, below))}
    details = {
        "form": expansion.canonical.form,
        "r": r,
        "q": modified_root.q,
        "nuisance_adjustment": modified_root.nuisance,
        "information_adjustment": modified_root.adjustment - modified_root.nuisance,
        "lugannani_rice": tails[alternative],
        "signed_root_se": error,
    }
    density = np.exp(-(rstar**2) / 2) / np.sqrt(2 * np.pi) * (1 + (alternative == "two-sided"))
    decomposition = (
        f"It is r = {r:.3f}, with {modified_root.nuisance:+.3f} for the nuisance parameters and "
        f"{details['information_adjustment']:+.3f} for the shape of the information."
    )
    notes = [f"{expansion.notes[0]} {decomposition}", *expansion.notes[1:]]
    pvalue = compute_root_pvalue(rstar, alternative, np.inf)
    return Test("r*", rstar**2, 1, pvalue, "normal", rstar, float(density * error), details, notes)


def compute_rstar_intervals(
    fit: FitState,
    targets: list[Quantity],
    level: float,
    *,
    form: Form = "auto",
    pivot: Pivot | None = None,
    replicates: int | None = None,
    seed: int | None = 0,
    n_jobs: int = 1,
) -> pd.DataFrame:
    """Return the intervals that invert r*, with Monte Carlo errors if it is simulated."""
    expansion = RStarExpansion(fit, form, pivot, replicates, seed)

    def compute_row(target: Quantity) -> tuple[dict[str, Any], list[str]]:
        local_expansion = copy(expansion)
        local_expansion.fit = clone_fit(expansion.fit)
        curve = RStarCurve(local_expansion, target)
        interval, reasons = curve.compute_interval(level)
        columns = {**interval._asdict(), "form": expansion.canonical.form}
        if expansion.canonical.form == SKOVGAARD_SIMULATED_FORM:
            for end in ("lower", "upper"):
                is_found = columns[f"{end}_end"] == "found"
                columns[f"{end}_se"] = (
                    curve.compute_endpoint_error(columns[end]) if is_found else np.nan
                )
        return columns, reasons

    rows = list(
        iterate_with_progress(parallel_map(compute_row, targets, n_jobs), "Intervals", len(targets))
    )
    frame = pd.DataFrame([columns for columns, _ in rows], [target.name for target in targets])
    frame.attrs["notes"] = [*expansion.notes, *(note for _, notes in rows for note in notes)]
    return frame


def _run_skovgaard_test(expansion: RStarExpansion, constraints: Constraints) -> Test:
    fit, canonical = expansion.fit, expansion.canonical
    statistics = fit.get_statistics(constraints)
    ratio, values = max(statistics.ratio, 0.0), np.zeros(1)
    with np.errstate(all="ignore"):
        terms = expansion.compute_terms(statistics)
        basis = compute_tangent_bases(fit.maximum.restriction, terms.null.x)
        if ratio > 1e-8:
            information = _compute_null_information(expansion, terms, basis)
            values = terms.compute_skovgaard_statistic(basis, information)
    value, df = float(values[0]), len(constraints)
    details = {"form": canonical.form, "ratio": ratio, "statistic_se": compute_jackknife_se(values)}
    pvalues = np.array([compute_chi_square_tail(each, df) for each in values])
    notes = [note.replace("r*", "w*") for note in expansion.notes]
    reference = f"chi-square({df})"
    return Test(
        "Skovgaard's w*",
        value,
        df,
        pvalues[0],
        reference,
        None,
        compute_jackknife_se(pvalues),
        details,
        notes,
    )


def _compute_null_information(expansion: RStarExpansion, terms: RStarTerms, basis: Array) -> Array:
    """Return the observed information of data whose estimate is the constrained fit."""
    fit, full, x = expansion.fit, terms.full, terms.null.x
    if expansion.canonical.form not in (SKOVGAARD_EXACT_FORM, SKOVGAARD_SIMULATED_FORM):
        tilt = (full.tangent @ terms.compute_tilt(basis))[0, :, 0]
        information = TiltedLikelihood(
            fit.likelihood, expansion.canonical, tilt
        ).compute_information(x[0])
        return basis.mT @ np.nan_to_num(information) @ basis
    at_null = build_canonical(fit, x[0], True, expansion.replicates, expansion.seed)
    expected = basis.mT @ np.nan_to_num(at_null.compute_phi(x).jacobian) @ basis
    observed, mixed = full.tangent.mT @ full.information @ full.tangent, terms.null_jacobian @ basis
    product = expected @ solve_or_nan(mixed, observed @ solve_or_nan(terms.full_jacobian, mixed))
    return (product + product.mT) / 2
