"""Starting values: a regression, and the covariance of its residuals within groups."""

import numpy as np

from likewise.likelihoods.independent.likelihood import RowLikelihood
from likewise.likelihoods.latent_gaussian.modes import LatentGaussianModel
from likewise.likelihoods.latent_gaussian.structure import LatentStructure
from likewise.likelihoods.latent_terms import LatentTerm, SeriesTerm
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import maximize, vectorize_objective
from likewise.numerics.parameters import Parameters


@np.errstate(all="ignore")
def compute_starting_points(rows: LatentGaussianModel, structure: LatentStructure) -> Array:
    """Return starts (count, p): several only if the sign of a correlation is uncertain."""
    fixed, fixed_start = rows.fixed, rows.fixed.start.copy()
    if (not rows.normal or fixed.family.log_dispersion) and not fixed.family.predictor_bounds:
        parameters = Parameters(fixed.blocks)
        # Bound the auxiliary parameters, which would absorb the group variance or vanish.
        radius = np.where(
            np.arange(fixed.size) < rows.covariance_parameter_slice.start, np.inf, 1.0
        )
        bounds = (
            np.maximum(parameters.lower, fixed_start - radius),
            np.minimum(parameters.upper, fixed_start + radius),
        )
        objective = vectorize_objective(RowLikelihood(fixed, parameters).evaluate)
        optimum = maximize(
            objective, fixed_start[None], *bounds, tolerance=1, max_iterations=6, max_step=3
        )
        fixed_start = optimum.x[0]
    partials = fixed.make_distribution(fixed_start)
    variances = [
        _estimate_variances(term, partials["e"], np.abs(partials["ee"])) for term in structure.terms
    ]
    if fixed.family.predictor_bounds:
        # The mode search is unreliable on the boundary of the mean's range.
        variances = [variance / 100 for variance in variances]
    elif fixed.family.link == "log":
        variances = [np.log1p(variance) for variance in variances]
    elif rows.normal:
        # Partition the regression's residual variance, which is 1 in working units.
        contributions = [
            v @ (t.design**2).mean(axis=0) for v, t in zip(variances, structure.terms, strict=True)
        ]
        total = sum(contributions) / fixed.predictor_scale**2
        variances = [variance * min(1, 0.9 / total) for variance in variances]
        if not fixed.family.log_dispersion:
            fixed_start[-1] += np.log(max(1 - total, 0.1)) / 2
    elif fixed.family.link == "logit":
        # Averaging over the effects attenuates coefficients (Zeger, Liang and Albert 1988).
        attenuation = 1 + 0.35 * min(sum(variance.sum() for variance in variances), 4)
        fixed_start[: rows.covariance_parameter_slice.start] *= np.sqrt(attenuation)
        variances = [variance * attenuation for variance in variances]
    x = np.empty(rows.size)
    x[rows.fixed_effect_indices] = fixed_start
    x[rows.covariance_parameter_slice] = np.concatenate(
        [t.make_start(np.sqrt(v)) for t, v in zip(structure.terms, variances, strict=True)]
    )
    points = [x]
    for k, series in structure.series:
        if series.allows_negative_correlation:
            index = rows.covariance_parameter_slice.start + structure.coordinates[k].start + 1
            statistic = _compute_autocorrelation_statistic(series, partials["e"])
            x[index] *= -1 if statistic < -2 else 1
            if abs(statistic) < 4:
                points.append(np.where(np.arange(len(x)) == index, -x, x))
    return np.array(points)


def _compute_autocorrelation_statistic(series: SeriesTerm, scores: Array) -> float:
    """Return a z-statistic for the lag-1 minus the lag-2 autocovariance of `scores`.

    A group-level effect cancels from that difference. From the wrong sign, the optimiser would
    converge to a series with zero variance.
    """
    totals, linked = np.bincount(series.codes, scores), series.linked_indices
    third = linked[1:][np.diff(linked) == 1]
    excess = totals[third] * (totals[third - 1] - totals[third - 2])
    return float(excess.sum() / max(np.linalg.norm(excess), 1e-300))


def _estimate_variances(term: LatentTerm, scores: Array, weights: Array) -> Array:
    """Estimate each effect's variance from products of `scores` of distinct rows in a group."""
    if isinstance(
        term, SeriesTerm
    ):  # Its values cancel within a group, so a moderate size is taken.
        return np.array([0.4])
    estimates = []
    for design in term.design.T:
        score, information = design * scores, design**2 * weights
        sums = [
            np.bincount(term.factor.codes, values)
            for values in (score, score**2, information, information**2)
        ]
        damping = (1 + sums[2] / 4) ** -2
        estimates.append((sums[0] ** 2 - sums[1]) @ damping / ((sums[2] ** 2 - sums[3]) @ damping))
    return np.clip(np.nan_to_num(estimates, nan=0.3, posinf=0.3, neginf=0.3) / term.width, 0.03, 9)
