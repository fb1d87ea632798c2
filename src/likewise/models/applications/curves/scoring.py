"""The log-likelihood of curves under each class, by the comparison engine."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from likewise.inference.comparison.candidates import LogLikelihoodEstimate
from likewise.inference.comparison.result import Comparison, compute_log_prior, make_label_index
from likewise.inference.comparison.truncated import (
    build_truncated_comparison,
    compute_table_from_draws,
)
from likewise.likelihoods.marginal.modes import find_modes
from likewise.likelihoods.marginal.sampling.adaptive_allocation import (
    DECISIVE_Z_SCORE,
    integrate_candidates,
)
from likewise.likelihoods.marginal.sampling.integrator import Integrator, SampledIntegrals
from likewise.models.applications.curves.curve_batch import CurveBatch
from likewise.models.applications.curves.integrands import CurveIntegrands
from likewise.models.applications.curves.kernels import LOG_AMPLITUDE, LOG_SCALE
from likewise.models.applications.curves.model import CurveModel, evaluate_splines
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng
from likewise.report.progress import track_progress

_SCREENING_STARTS, _STARTS = 4, 8
#: A class whose calibrated log odds cannot come within this of the best is not sampled.
_SCREENING_MARGIN = 6.0
#: Evaluations for each class.
_EVALUATIONS_PER_CLASS = 2_000
_VALUES_PER_BATCH = 200_000
#: A warp's posterior has autocorrelation times of tens of sweeps, so for a fixed evaluation
#: budget a few long chains mix better than many short ones.
_CHAIN_COUNT = 16
#: Evaluations of each class's density in a full comparison: the first budget, and the limit.
_INITIAL_BUDGET, _MAX_EVALUATIONS = 30_000, 200_000
MAX_RHAT = 1.05
#: A class is bridged if its probability could reach this, or if it is among the first few.
MIN_PROBABILITY, _MIN_BRIDGED_COUNT = 0.01, 3
#: Posterior draws of each class for the truncated ratios.
_TRUNCATED_DRAW_COUNT = 8192


class ClassScores(NamedTuple):
    """Arrays by (curve, class)."""

    loglik: Array
    #: How much higher the log-likelihood may be, if a mode was missed.
    mode_gap: Array
    #: The most probable latents.
    latents: Array
    #: Three measures of outlyingness under the class: see `_compute_outlier_statistics`.
    outlier_statistics: Array


def split_batches(curves: CurveBatch, classes: int) -> list[Array]:
    """Split the curve indices into batches that bound the memory of pairing with all classes."""
    cost = np.cumsum(curves.lengths + 100) * curves.values.shape[1] * classes
    return np.split(np.arange(len(curves)), np.flatnonzero(np.diff(cost // _VALUES_PER_BATCH)) + 1)


def concatenate_scores(parts: list[ClassScores]) -> ClassScores:
    """Concatenate the scores of several batches."""
    return ClassScores(*map(np.concatenate, zip(*parts, strict=True)))


def screen_classes(
    model: CurveModel, curves: CurveBatch, templates: Array, seed: int | None
) -> ClassScores:
    """Return Laplace approximations at the dominant mode, under `templates` (curves, classes)."""
    paired = curves.take(np.arange(len(curves)).repeat(templates.shape[1]))
    pairs = CurveIntegrands(model, paired, templates.ravel())
    modes, mode_gap = pairs.find_best_modes(
        pairs.sample_starts(_SCREENING_STARTS, make_rng(seed, 1))
    )
    fields = (
        modes.compute_laplace_values(),
        mode_gap,
        modes.location,
        _compute_outlier_statistics(pairs, paired, modes.location),
    )
    return ClassScores(*(part.reshape(templates.shape + part.shape[1:]) for part in fields))


def score_classes(
    model: CurveModel, curves: CurveBatch, offsets: Array, temperature: float, seed: int | None
) -> ClassScores:
    """Screen every class, and refine by sampling those that could rank first.

    Classes rank by log-likelihood plus `offsets`. Each curve is integrated separately, so that its
    result does not depend on the other curves in the batch.
    """
    scores = screen_classes(model, curves, np.indices(offsets.shape)[1], seed)
    total = scores.loglik + offsets
    is_candidate = (
        total + scores.mode_gap > total.max(1, keepdims=True) - _SCREENING_MARGIN * temperature
    )
    for curve in np.flatnonzero(is_candidate.sum(1) > 1):
        candidates = np.flatnonzero(is_candidate[curve])
        paired = curves.take(np.full(len(candidates), curve))
        pairs = CurveIntegrands(model, paired, candidates)
        pairs.initial_latents = scores.latents[curve, candidates]
        integrals = integrate_candidates(
            pairs,
            np.zeros(len(candidates), int),
            offsets[curve, candidates],
            tol=0.1 * temperature,
            budget=_EVALUATIONS_PER_CLASS,
            starts=_STARTS,
            seed=seed,
        )
        scores.loglik[curve, candidates], scores.latents[curve, candidates] = (
            integrals.value,
            integrals.mode,
        )
        scores.outlier_statistics[curve, candidates] = _compute_outlier_statistics(
            pairs, paired, integrals.mode
        )
    return scores


def find_latent_modes(
    model: CurveModel, curves: CurveBatch, templates: Array, seed: int | None
) -> Array:
    """Return the posterior mode of each curve's latents under its template."""
    pairs = CurveIntegrands(model, curves, templates)
    modes, _ = pairs.find_best_modes(pairs.sample_starts(2 * _STARTS, make_rng(seed, 1)))
    return find_modes(pairs, modes.location, pairs.mode_tolerance).location


def compare_classes(
    pairs: CurveIntegrands,
    prior: Mapping[Any, float],
    constant: float,
    method: str,
    tol: float,
    seed: int | None,
    temperature: float = 1.0,
) -> Comparison:
    """Compare one curve's classes, named by the keys of `prior`.

    `constant` is added to every log-likelihood. The calibrated probability of a class is
    proportional to (prior x likelihood)^(1 / temperature).
    """
    names = list(prior)
    with np.errstate(all="ignore"):
        integrator = Integrator(
            pairs, _INITIAL_BUDGET, make_rng(seed), _STARTS, chains=_CHAIN_COUNT
        )

    def compute_log_joint(k: int, points: Array) -> Array:
        return pairs.take(np.array([k])).log_density(points[:, None])[:, 0]

    @cache
    def compare_truncated() -> Comparison:
        with np.errstate(all="ignore"):
            integrator.advance(np.where(integrator.is_started, 1, 2))
            draws = integrator.sample_posterior(_TRUNCATED_DRAW_COUNT // _CHAIN_COUNT).transpose(
                2, 0, 1, 3
            )
        table = compute_table_from_draws(
            [partial(compute_log_joint, k) for k in range(len(names))], list(draws), names
        )
        return build_truncated_comparison(names, table, prior, tol)

    if method == "truncated":
        return compare_truncated()
    _sample_until_mixed(integrator, compute_log_prior(names, prior) / temperature, temperature, tol)
    result = _summarize_integrals(integrator, constant, prior, tol)
    result.compute_truncated = lambda: compare_truncated().truncated
    return result


def _sample_until_mixed(
    integrator: Integrator, offsets: Array, temperature: float, tol: float
) -> None:
    """Extend the chains of each class that could matter until they mix and meet `tol`."""
    integrals, target_se = integrator.integrals, tol / np.sqrt(2)
    with track_progress("Sampling", 1.0) as report, np.errstate(all="ignore"):
        while True:
            relevant = integrator.is_started | _find_relevant(integrals, offsets, temperature)
            # The variance and the excess of R-hat over 1 both fall as 1 / draws.
            draw_ratio = np.fmax(
                (integrals.se / target_se) ** 2, (integrals.rhat - 1) / (MAX_RHAT - 1)
            )
            pending = relevant & ((draw_ratio > 1) | ~integrals.reliable)
            pending &= integrals.evaluations < _MAX_EVALUATIONS
            report(1 - pending.sum() / relevant.sum())
            evaluation_count = integrals.evaluations.sum()
            if pending.any():
                integrator.advance(np.where(pending, np.clip(1.2 * draw_ratio, 1.5, 4), 1))
                integrator.raise_budget(_MAX_EVALUATIONS)
            if integrals.evaluations.sum() == evaluation_count:
                return


def _find_relevant(integrals: SampledIntegrals, offsets: Array, temperature: float) -> Array:
    """Mark the classes that could be best or reach `MIN_PROBABILITY`, given their errors."""
    scores = integrals.value / temperature + offsets
    threshold = min(logsumexp(scores) + np.log(MIN_PROBABILITY), scores.max())
    relevant = scores + DECISIVE_Z_SCORE * integrals.se / temperature >= threshold
    relevant[np.argsort(-scores)[:_MIN_BRIDGED_COUNT]] = True
    return relevant


def _summarize_integrals(
    integrator: Integrator, constant: float, prior: Mapping[Any, float], tol: float
) -> Comparison:
    """Rank the classes by their integrals plus `constant`, with diagnostics of the bridged ones."""
    estimates, diagnostics, notes = (
        {name: LogLikelihoodEstimate(constant) for name in prior},
        {},
        [],
    )
    for k, (name, estimate) in enumerate(estimates.items()):
        estimate.add_sampled_integrals([(integrator.integrals, np.arange(len(prior)) == k)])
        if not integrator.is_started[k]:
            continue
        diagnostics[name] = row = estimate.sampling_diagnostics
        if row["rhat"] > MAX_RHAT or not row["reliable"]:
            notes.append(
                f"Class {name!r}: the chains had not converged after {row['evaluations']:,} "
                f"evaluations (rhat = {row['rhat']:.2f}), so its se is approximate."
            )
    values, errors = np.array([[estimate.value, estimate.se] for estimate in estimates.values()]).T
    result = Comparison.from_logliks(
        list(prior), values, errors, prior=prior, notes=notes, method="bridge", tol=tol
    )
    bridged = [name for name in result.order if name in diagnostics]
    result.diagnostics = pd.DataFrame(
        [diagnostics[name] for name in bridged], make_label_index(bridged)
    )
    return result


def _compute_outlier_statistics(
    pairs: CurveIntegrands, curves: CurveBatch, latents: Array
) -> Array:
    """Return the logs of each curve's scale effect, RMS residual and latent norm."""
    model, effects = pairs.model, pairs.model.compute_effects(latents)
    mean = evaluate_splines(
        model.mean, model.warp_times(curves, effects), pairs.templates[curves.curve_index]
    )
    residual = curves.values - np.exp(effects[curves.curve_index, LOG_AMPLITUDE, None]) * mean
    mean_square = curves.sum_by_curve(np.nansum(residual**2, axis=1)) / curves.sum_by_curve(
        curves.is_observed.sum(1)
    )
    sizes = np.log([mean_square + 1e-6, 1 + (latents**2).sum(1)]) / 2
    return np.column_stack([effects[:, LOG_SCALE], *sizes])
