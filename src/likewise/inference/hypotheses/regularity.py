"""Whether a null hypothesis satisfies the conditions of the chi-square approximation."""

from typing import NamedTuple

import numpy as np

from likewise.inference.estimation.curvature import InformationEigendecomposition
from likewise.inference.estimation.maximum import Maximum
from likewise.inference.fitted import FitState
from likewise.inference.hypotheses.statistics import HypothesisStatistics
from likewise.inference.quantities import Constraints, Quantity, compute_constraint_jacobian
from likewise.numerics.arrays import Array, zero_non_finite


class Regularity(NamedTuple):
    """How a null hypothesis departs from the regular case. The defaults are that case."""

    #: The number of quantities held at a limit.
    limit_count: int = 0
    #: The number of correlations and the like that vanish with them.
    vanished_count: int = 0
    #: The number of other parameters that the null leaves unidentified, as a range with no field.
    unidentified_count: int = 0
    #: Whether the information is singular at the null, so that no chi-square mixture holds.
    is_singular: bool = False


def requires_bootstrap(fit: FitState, constraints: Constraints) -> bool:
    """Return whether the null distribution of the likelihood ratio must be simulated."""
    return assess_regularity(fit, fit.get_statistics(constraints)).is_singular


def select_at_limits(constraints: Constraints) -> Constraints:
    """Return the constraints that fix a quantity at one of its limits."""
    return [(target, value) for target, value in constraints if value in target.limits]


def count_df(fit: FitState, constraints: Constraints) -> int:
    """Return the rank lost under `constraints`. Fixing a flat direction does not count."""
    if not _is_rank_deficient(fit):
        return len(constraints)
    with np.errstate(all="ignore"):
        jacobian = zero_non_finite(compute_constraint_jacobian(constraints, fit.x))
        jacobian = zero_non_finite(jacobian / np.linalg.norm(jacobian, axis=1, keepdims=True))
    singular_values = np.linalg.svd(
        jacobian @ fit.maximum.spectrum.flat_directions, compute_uv=False
    )
    # A ridge may be flat only near the estimate, so a null always costs at least one df.
    return max(len(constraints) - int(np.sum(singular_values > 1e-4)), 1)


def assess_regularity(fit: FitState, statistics: HypothesisStatistics) -> Regularity:
    """Classify the null of `statistics`. For a formula's coefficients this needs no refit."""
    constraints, is_free_form = statistics.constraints, fit.likelihood.is_user_defined
    at_limits = select_at_limits(constraints)
    if not (is_free_form or at_limits or any(target.scalar_block for target, _ in constraints)):
        return Regularity()
    if np.isinf(statistics.ratio):
        return Regularity()
    vanished_count = unidentified_count = 0
    if at_limits:
        vanished_count, unidentified_count = _count_lost_parameters(fit, statistics, at_limits)
    elif is_free_form or any(target.scalar_block and value == 0 for target, value in constraints):
        unidentified_count = _count_new_flat_directions(statistics)
    is_singular = unidentified_count > 0 or _removes_term_in_limit(fit, constraints)
    # With a ratio of 0 the null contains the maximum, where every score vanishes.
    is_singular = is_singular or (statistics.ratio > 1e-6 and _has_vanishing_score(fit, statistics))
    return Regularity(len(at_limits), vanished_count, unidentified_count, is_singular)


def _is_rank_deficient(fit: FitState) -> bool:
    return fit.df < fit.maximum.restriction.compute_tangent_basis(fit.x).shape[1]


def _removes_term_in_limit(fit: FitState, constraints: Constraints) -> bool:
    """Return whether `constraints` set a term's non-zero `null`, a proxy for a limit."""
    terms = [term for term in fit.model.terms.values() if term.null]
    return any(
        target.name in term.parameters and value == term.null
        for term in terms
        for target, value in constraints
    )


def _count_lost_parameters(
    fit: FitState, statistics: HypothesisStatistics, at_limits: Constraints
) -> tuple[int, int]:
    """Return `vanished_count` and `unidentified_count` for a null on the boundary."""
    parameters, null = fit.model.parameters, statistics.null
    fixed_indices = [
        index for target, value in at_limits for index in target.get_fixing_bounds(value) or {}
    ]
    in_fixed_block = np.zeros(len(parameters.names), bool)
    for rows, columns in zip(parameters.rows, parameters.columns, strict=True):
        in_fixed_block[rows] = any(columns.start <= index < columns.stop for index in fixed_indices)
    fixed_names = [*fit.fixed, *(target.name for target, _ in statistics.constraints)]
    is_free = ~np.isin(parameters.names, fixed_names)
    with np.errstate(all="ignore"):
        is_nan = np.isnan(parameters.to_natural(null.point.x))
        is_flat = null.spectrum.is_unidentified(parameters.jacobian(null.point.x))
        if fit.likelihood.is_user_defined and _is_rank_deficient(fit):
            is_flat &= ~fit.maximum.spectrum.is_unidentified(parameters.jacobian(fit.x))
    # A separated coefficient is flat under both hypotheses.
    is_flat &= ~np.isinf(fit.estimates.values) | ~np.isinf(parameters.limits).all(axis=1)
    return int(np.sum(in_fixed_block & is_nan & is_free)), int(np.sum(is_flat & ~is_nan & is_free))


def _count_new_flat_directions(statistics: HypothesisStatistics) -> int:
    """Return how many more directions are flat at an interior null than at the estimate."""
    full, null = statistics.full, statistics.null
    if not null.point.converged:
        return 0
    # The optimiser may drift along a flat direction to a bound, which is then not active.
    x, likelihood = null.point.x, null.likelihood
    active = null.restriction.find_active_bounds(x) & (np.abs(null.point.gradient) > 1e-6)
    is_exact = (
        likelihood.is_user_defined or likelihood.has_exact_curvature or null.sensitivity is not None
    )
    spectrum = InformationEigendecomposition.from_information(
        null.curvature, null.restriction.compute_tangent_basis(x, active), is_exact
    )
    return max(spectrum.flat_directions.shape[1] - full.spectrum.flat_directions.shape[1], 0)


def _has_vanishing_score(fit: FitState, statistics: HypothesisStatistics) -> bool:
    """Return whether a constrained parameter's score is 0 on the null, but not outside it.

    The loadings of an absent factor are an example: the likelihood is even in them.
    """
    null = statistics.null
    with np.errstate(all="ignore"):
        targets = [
            target
            for target, value in statistics.constraints
            if target.index is not None
            and value not in target.limits
            and np.isfinite(target.value(null.point.x))
        ]
    vanishing = _select_zero_scores(fit, targets, null.point.x, null.point.gradient)
    if vanishing:
        vanishing = _select_zero_scores(fit, vanishing, *_evaluate_nearby(null))
    if not vanishing:
        return False
    ignored = _select_zero_scores(fit, vanishing, *_evaluate_nearby(statistics.full))
    return len(ignored) < len(vanishing)


def _evaluate_nearby(maximum: Maximum) -> tuple[Array, Array]:
    """Return a point near `maximum` that satisfies its restriction, and the gradient there."""
    restriction, x = maximum.restriction, maximum.point.x
    tangent = restriction.compute_tangent_basis(x)
    step = tangent @ (0.05 + 0.03 * np.sin(np.arange(tangent.shape[1])))
    x = np.clip(x + step, restriction.lower, restriction.upper)
    with np.errstate(all="ignore"):
        return x, maximum.likelihood.evaluate(x).gradient


def _select_zero_scores(
    fit: FitState, targets: list[Quantity], x: Array, gradient: Array
) -> list[Quantity]:
    """Return the `targets` whose partial derivative in `gradient` is 0 to rounding."""
    parameters, selected = fit.model.parameters, []
    for target in targets:
        assert target.index is not None
        block = parameters.get_block_index(target.index)
        columns = parameters.columns[block]
        direction = np.ones(1)
        if target.scalar_block is None:
            with np.errstate(all="ignore"):
                jacobian = zero_non_finite(parameters.blocks[block].jacobian(x[columns]))
            direction = np.linalg.pinv(jacobian)[:, target.index - parameters.rows[block].start]
        if abs(gradient[columns] @ direction) < 1e-9 * np.linalg.norm(direction):
            selected.append(target)
    return selected
