"""The variance of an estimate from fitting again under each replicate weight."""

from collections.abc import Callable

import numpy as np

from likewise.data.survey.replicates import Replicates
from likewise.likelihoods.base import Likelihood
from likewise.numerics.arrays import Array
from likewise.numerics.newton_step import compute_newton_step
from likewise.numerics.optimize import Evaluation, Objective, maximize
from likewise.numerics.parallel import parallel_map

#: The most replicates that are fitted together.
_BATCH_SIZE = 40


def compute_replicate_variability(
    likelihood: Likelihood,
    x: Array,
    influence: Array,
    weights: Array,
    replicates: Replicates,
    rows: Array,
    make_objective: Callable[[Array, Array], Objective],
) -> tuple[Array, int]:
    """Return the J whose sandwich equals the replicate variance, and the number of failed refits.

    `influence @ weights` is the gradient. Away from a regular maximum there is no estimate to
    replicate, and J is the replicate variance of the gradient itself.
    """
    gradient, replicate_gradients = influence @ weights, replicates.compute_totals(influence, rows)
    linear_deviations = replicates.compute_deviations(replicate_gradients, gradient)
    information = likelihood.compute_information(x)
    inverse = np.linalg.pinv(information, 1e-12, hermitian=True)
    is_stationary = abs(gradient @ inverse @ gradient) < max(100 * likelihood.tolerance**2, 1e-8)
    if not (is_stationary and np.linalg.eigvalsh(information)[0] > 1e-6):
        return linear_deviations @ linear_deviations.T, 0
    bounds = likelihood.parameters.lower, likelihood.parameters.upper
    steps, scale = (inverse @ replicate_gradients).T, weights.mean()
    # With more rows the objective is closer to quadratic, so the final Newton step allows a
    # looser tolerance.
    typical_step = np.sqrt(np.abs(np.mean(steps.T * replicate_gradients)))
    tolerance = max(typical_step * np.clip(1e-12 * len(rows) ** 2, 1e-7, 1e-2), 1e-9)

    def refit(batch: tuple[Array, Array]) -> tuple[Array, Array]:
        objective = make_objective(batch[0], scale * information)

        def scaled(points: Array, indices: Array) -> Evaluation:
            value, batch_gradient, curvature = objective(points, indices)
            return Evaluation(value / scale, batch_gradient / scale, np.asarray(curvature) / scale)

        maximum = maximize(
            scaled, x + batch[1], *bounds, tolerance=tolerance, secant=True, max_step=3
        )
        with np.errstate(all="ignore"):
            last_step = compute_newton_step(maximum.gradient, np.asarray(maximum.curvature))
        return np.clip(maximum.x + last_step, *bounds) - x, maximum.converged

    batch_count = -(-len(steps) // _BATCH_SIZE)
    batches = [
        *zip(
            *(np.array_split(a, batch_count) for a in (replicates.select_weights(rows), steps)),
            strict=True,
        )
    ]
    results = parallel_map(refit, batches, replicates.n_jobs)
    displacements, converged = map(np.concatenate, zip(*results, strict=True))

    jacobian = likelihood.parameters.jacobian(x)
    errors = np.linalg.norm(jacobian @ inverse @ linear_deviations, axis=1)
    errors = np.maximum(errors, np.sqrt(np.abs(np.diag(jacobian @ inverse @ jacobian.T))))
    is_plausible = np.abs(displacements @ jacobian.T) <= 5 * np.abs(steps @ jacobian.T) + 4 * errors
    is_fitted = converged & is_plausible.all(axis=1)
    displacements = np.where(is_fitted[:, None], displacements, steps)
    deviations = information @ replicates.compute_deviations(displacements.T, np.zeros(len(x)))
    return deviations @ deviations.T, int((~is_fitted).sum())
