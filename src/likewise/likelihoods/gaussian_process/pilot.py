"""Starting values, from a search over ranges on a cheap likelihood.

A field's likelihood is flat at short and long ranges and may have several maxima, so no single
guess is safe.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from likewise.likelihoods.gaussian_process.exact import ExactLikelihood
from likewise.likelihoods.gaussian_process.likelihood import GaussianData, GaussianLikelihood
from likewise.likelihoods.gaussian_process.neighbourhood import Neighbourhood
from likewise.likelihoods.gaussian_process.vecchia import VecchiaLikelihood
from likewise.numerics.arrays import Array
from likewise.numerics.neighbours import build_kd_tree, compute_maxmin_order, query_nearest
from likewise.numerics.optimize import Evaluation, maximize, vectorize_objective

_SUBSET_SIZE, _NEIGHBOUR_COUNT = 300, 20
_NUGGET_FRACTIONS = (0.05, 0.5)


def fit_pilot(data: GaussianData, neighbourhood: Callable[[Array], Neighbourhood] | None) -> Array:
    """Return distinct maxima, best first, as rows of `x`. Group coordinates keep their start.

    Many points are thinned along `neighbourhood(x)`, their order at the covariance's coordinates
    `x`. Without it a subset is used, so that a small fit does not load compiled code.
    """
    covariance, indices = data.covariance.drop_groups()
    ungrouped_data, shapes = (
        replace(data, covariance=covariance, reml=False),
        covariance.kernel.starts(),
    )
    full_start = np.r_[0, shapes[len(shapes) // 2], data.covariance.make_group_start()]
    full_start = np.r_[full_start, [0.0] * bool(covariance.nugget)]

    def embed(x: Array) -> Array:
        full = full_start.copy()
        full[indices] = x
        return full

    def make_approximation(x: Array, size: float) -> GaussianLikelihood:
        if neighbourhood is None:
            return ExactLikelihood(_select_subset(ungrouped_data, x[indices]), x.copy)
        return VecchiaLikelihood(
            ungrouped_data, x.copy, neighbourhood(x), _NEIGHBOUR_COUNT, size=size
        )

    likelihood = make_approximation(full_start, 800)
    maxima = _maximize_profile(likelihood, _search_grid(likelihood))
    if neighbourhood is not None:
        likelihood = make_approximation(embed(maxima[0]), 1500 + covariance.size / 20)
        maxima = _maximize_profile(likelihood, maxima[:1])
    return np.array([np.r_[_estimate_coefficients(likelihood, x), embed(x)] for x in maxima])


def _select_subset(data: GaussianData, x: Array) -> GaussianData:
    """Select space-filling points, plus nearest neighbours of some, to identify the nugget."""
    covariance = data.covariance
    if covariance.size <= _SUBSET_SIZE:
        return data
    points = covariance.axes.T * covariance.kernel.compute_axis_scales(covariance.shape(x))
    maxmin_indices = compute_maxmin_order(points)[: 2 * _SUBSET_SIZE // 3]
    rows = np.union1d(
        maxmin_indices,
        query_nearest(build_kd_tree(points), points[maxmin_indices[: _SUBSET_SIZE // 3]], 2),
    )
    return replace(data, columns=data.columns[:, rows], covariance=covariance.take(rows))


def _estimate_coefficients(likelihood: GaussianLikelihood, x: Array) -> Array:
    moments = likelihood.get_moments(x)
    return np.zeros(likelihood.coefficient_count) if moments is None else moments.least_squares


def _search_grid(likelihood: GaussianLikelihood) -> Array:
    """Return the best short, middle and long range on a grid, profiling coefficients and scale."""
    covariance, shapes = likelihood.covariance, likelihood.covariance.kernel.starts()
    field, nugget = covariance.field, covariance.nugget

    def make_point(shape: list[float], fraction: float, variance: float) -> Array:
        deviations = np.sqrt(
            variance * np.array([1 - fraction, fraction / covariance.noise.mean()])
        )
        noise = nugget.to_working(deviations[1:]) if nugget else np.empty(0)
        return np.r_[field.to_working(deviations[:1]), shape, noise]

    scored = []
    for index, shape in enumerate(shapes):
        for fraction in _NUGGET_FRACTIONS if nugget else (0.0,):
            moments = likelihood.get_moments(
                make_point(shape, fraction, field.scale**2), with_derivatives=False
            )
            if moments is not None:
                ratio = moments.gram[-1] @ np.r_[-moments.least_squares, 1] / moments.term_count
                if ratio > 0:
                    loss = moments.log_determinant + moments.term_count * np.log(ratio)
                    x = make_point(shape, fraction, ratio * field.scale**2)
                    scored.append((loss, 3 * index // len(shapes), x))
    if not scored:  # The fixed terms leave no residual.
        return make_point(shapes[0], 0.5, field.scale**2)[None]
    best: dict[int, Array] = {}
    for _, tercile, x in sorted(scored, key=lambda entry: entry[0]):
        best.setdefault(tercile, x)
    return np.array(list(best.values()))


def _maximize_profile(likelihood: GaussianLikelihood, starts: Array) -> Array:
    """Return the distinct maxima over the covariance within 4 of the best, which is first."""
    p, parameters = likelihood.coefficient_count, likelihood.covariance.parameters

    def profile(x: Array) -> Evaluation:
        value, gradient, curvature = likelihood.evaluate(
            np.r_[_estimate_coefficients(likelihood, x), x]
        )
        return Evaluation(value, gradient[p:], np.asarray(curvature)[p:, p:])

    bounds = parameters.lower, parameters.upper
    optimum = maximize(
        vectorize_objective(profile), starts, *bounds, tolerance=0.03, max_step=2, secant=True
    )
    order = np.argsort(-optimum.value)
    deficits = optimum.value[order[0]] - optimum.value[order]
    return optimum.x[order[(np.diff(deficits, prepend=-1) > 0.02) & (deficits < 4)]]
