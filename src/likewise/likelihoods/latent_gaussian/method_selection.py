"""What `method="auto"` does after Laplace's approximation, for a formula with random effects.

Costs are estimated from the model's dimensions, in operations of about a nanosecond each, so the
choice does not depend on the machine.
"""

from typing import TYPE_CHECKING

import numpy as np

from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.latent_gaussian.marginal import GroupedLatentModel
from likewise.likelihoods.marginal.laplace import Laplace, compute_bias
from likewise.likelihoods.marginal.method_selection import (
    make_laplace_with_error,
    make_monte_carlo_if_affordable,
    suggest_exact_method,
)
from likewise.numerics.arrays import Array

if TYPE_CHECKING:
    from likewise.likelihoods.latent_gaussian.corrected_propagation import GroupPropagation

_MAX_SAMPLING_COST, _MAX_PROPAGATION_COST = 3e10, 1e11
#: In the units of `Layout.work`: a dense factor of 1,700 effects, and iterative solves.
_MAX_FACTOR_WORK, _ITERATIVE_WORK_PER_ROW = 1e8, 2500
#: Larger blocks are sampled only if importance sampling works without Markov chains.
_MAX_CHAIN_DIMENSION = 200
#: Where sampling is too expensive, Laplace's estimates are kept if their bias is under this many
#: standard errors.
_NEGLIGIBLE_BIAS = 0.2
#: The rows of a typical sampled fit are evaluated at this many draws.
_TYPICAL_DRAW_COUNT = 1500


def make_automatic_laplace(marginal: GroupedLatentModel, seed: int | None) -> Laplace:
    """Return Laplace's approximation, to be replaced by sampling or expectation propagation."""
    laplace = make_laplace_with_error(marginal, seed)
    measure = laplace.measure_error
    assert measure is not None

    def upgrade(x: Array, covariance: Array) -> Likelihood | None:
        if sampled := select_sampling(marginal, seed, x):
            return sampled
        if marginal.get_warnings(x) or _estimate_propagation_cost(marginal) > _MAX_PROPAGATION_COST:
            return None
        if make_monte_carlo_if_affordable(marginal, seed, x) is None:
            error = laplace.get_approximation_error(x)
            if error is not None and compute_bias(error, covariance) < _NEGLIGIBLE_BIAS:
                return None
        propagation = make_propagation(marginal, seed, is_automatic=True)
        # If it fails, the fit is Laplace's, and its status depends on the bias.
        laplace.upgrade, laplace.remedy = lambda *_: None, suggest_exact_method(marginal)
        propagation.fallback = laplace
        return None if propagation.compute_state(x) is None else propagation

    laplace.upgrade = upgrade
    laplace.measure_error = lambda x: measure(x) or marginal.approximate_laplace_error(x)
    laplace.remedy = "Refit with method='ep-corrected', which is slower and much more accurate."
    return laplace


def select_sampling(marginal: GroupedLatentModel, seed: int | None, x: Array) -> Likelihood | None:
    """Return the Monte Carlo likelihood near `x`, or None if its fit would cost too much."""
    sampled = make_monte_carlo_if_affordable(marginal, seed, x)
    if sampled is None or _estimate_sampling_cost(marginal) > _MAX_SAMPLING_COST:
        return None
    if marginal.block_dim <= _MAX_CHAIN_DIMENSION:
        return sampled
    from likewise.likelihoods.marginal.monte_carlo.draws import is_near_normal

    return (
        sampled if all(is_near_normal(part, seed) for part in marginal.make_integrands(x)) else None
    )


def _estimate_sampling_cost(marginal: GroupedLatentModel) -> float:
    """Each pass factors every block once for each parameter, and scores every row at each draw."""
    parameter_count = marginal.parameters.size
    dimensions = np.bincount(marginal.structure.components).astype(float)
    factoring = 0.7 * parameter_count * np.sum(dimensions**3)
    scoring = 12 * (4 + parameter_count) * marginal.evaluation_cost * _TYPICAL_DRAW_COUNT
    return float((10 + parameter_count) * (factoring + scoring))


def make_propagation(
    marginal: GroupedLatentModel, seed: int | None, is_automatic: bool
) -> GroupPropagation:
    """Return corrected expectation propagation, by iterative solves if a factor costs too much."""
    from likewise.likelihoods.latent_gaussian.corrected_propagation import GroupPropagation

    if np.isfinite(marginal.structure.layout.work) and _prefers_iterative_solves(marginal):
        marginal = GroupedLatentModel(
            marginal.fixed, marginal.structure.with_iterative_layout(seed)
        )
    return GroupPropagation(marginal, is_automatic)


def _prefers_iterative_solves(marginal: GroupedLatentModel) -> bool:
    factor_work = marginal.structure.layout.work
    is_too_slow = factor_work > max(
        _MAX_FACTOR_WORK, _ITERATIVE_WORK_PER_ROW * marginal.evaluation_cost
    )
    return bool(np.isinf(factor_work) or (is_too_slow and not marginal.structure.series))


def _estimate_propagation_cost(marginal: GroupedLatentModel) -> float:
    """Each sweep factors the curvature once, and integrates every row on a grid."""
    factor_work = marginal.structure.layout.work
    if _prefers_iterative_solves(marginal):
        factor_work = _ITERATIVE_WORK_PER_ROW * marginal.evaluation_cost
    sweep_count = 30 + 3 * marginal.parameters.size
    return sweep_count * (4 * factor_work + 5000 * marginal.evaluation_cost)
