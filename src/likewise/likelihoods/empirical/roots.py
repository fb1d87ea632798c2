"""An initial solution of estimating equations, from which to maximise empirical likelihood."""

import numpy as np

from likewise.likelihoods.empirical.equations import Equations
from likewise.likelihoods.empirical.likelihood import compute_whitening_matrix
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, maximize, vectorize_objective


def estimate_by_moments(equations: Equations, weights: Array, start: Array) -> Array:
    """Return the iterated GMM estimate, which is the root of exactly identified equations."""
    bounds, x = (equations.parameters.lower, equations.parameters.upper), start
    for iteration in range(6):
        values = equations.evaluate(x).values
        gram = np.dot(values * weights, values.T)
        # Far from the root all the equations are large together, and their correlations mislead.
        root = compute_whitening_matrix(gram if iteration else np.diag(gram.diagonal()))

        def objective(point: Array, root: Array = root) -> Evaluation:
            moments = equations.evaluate(point)
            residuals, jacobian = (
                root @ (moments.values @ weights),
                root @ moments.compute_total_jacobian(weights),
            )
            return Evaluation(
                -residuals @ residuals / 2, -residuals @ jacobian, jacobian.T @ jacobian
            )

        maximum = maximize(vectorize_objective(objective), x[None], *bounds, tolerance=1e-8)
        step, x = maximum.x[0] - x, maximum.x[0]
        if iteration and step @ np.asarray(maximum.curvature)[0] @ step < 1e-4:
            break
    return x
