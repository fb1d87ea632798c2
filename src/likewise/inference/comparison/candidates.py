"""Comparison of models at given parameters, each by its cheapest exact method."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from likewise.errors import ModelError, NotApplicableError, check_choice
from likewise.inference.comparison.result import Comparison, compute_log_prior, make_label_index
from likewise.inference.description import Candidate
from likewise.likelihoods.base import Likelihood, ValueWithError
from likewise.likelihoods.marginal.integrands import IntegrandBatch
from likewise.likelihoods.marginal.quadrature import QuadratureIntegrals as Quadrature
from likewise.likelihoods.marginal.sampling.adaptive_allocation import (
    AllocationEntry,
    allocate_draws,
)
from likewise.likelihoods.marginal.sampling.density_adapters import StackedIntegrands
from likewise.likelihoods.marginal.sampling.integrator import Integrator, SampledIntegrals
from likewise.likelihoods.marginal.sampling.mode_search import estimate_missed_mass
from likewise.likelihoods.marginal.sampling.ray_search import compute_search_size
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng, parallel_map

SAMPLING_METHODS = ("bridge", "monte-carlo")
#: The target error of a single log-likelihood.
_LOGLIK_TOL = 0.02
_MAX_QUADRATURE_DIMENSION = 3
#: A block with a larger quadrature error is sampled instead.
_MAX_QUADRATURE_ERROR = 1e-4
_MAX_STACKED_DIMENSION = 32
#: Extreme proposals overflow in any model, so a smaller fraction of NaN is counted without a note.
_MAX_UNREPORTED_NAN_FRACTION = 1e-4


@dataclass
class LogLikelihoodEstimate:
    """One candidate's log-likelihood: the terms computed so far, and the blocks left to sample."""

    value: float = 0.0
    se: float = 0.0
    methods: list[str] = field(default_factory=list)
    parts: list[IntegrandBatch] = field(default_factory=list)
    #: The number of evaluations that returned NaN.
    invalid: int = 0
    notes: list[str] = field(default_factory=list)
    #: Notes on the precision of the value, reported only if the candidate could matter.
    sampling_notes: list[str] = field(default_factory=list)
    #: Overlap, mixing and counts, set after sampling.
    sampling_diagnostics: dict[str, Any] = field(default_factory=dict)

    def add_sampled_integrals(self, sampled: Sequence[tuple[SampledIntegrals, Array]]) -> None:
        """Add the sampled integrals, each paired with a mask of this candidate's blocks."""

        blocks = SampledIntegrals.concatenate(sampled)
        self.value += blocks.value.sum()
        # Chains that have not mixed may all have missed a region with mass.
        errors = np.where(blocks.reliable, blocks.se, np.fmax(blocks.se, 5 * (blocks.rhat - 1)))
        missed = blocks.log_missed_mass.sum()
        self.se = float(np.linalg.norm([self.se, *errors, missed]))
        editable = any(part.is_user_parameterised for part in self.parts)
        if missed > _LOGLIK_TOL:
            self.sampling_notes.append(
                "the posterior has more modes than could be found, so the log-likelihood may be "
                f"low by about {missed:.2g}."
                + (" If labels can be switched, put them in order." if editable else "")
            )
        if not blocks.reliable.all():
            self.sampling_notes.append(
                "the chains did not mix, or did not overlap their reference, so the standard error "
                "was enlarged and is approximate."
                + (" If one latent scales others, try their non-centred form." if editable else "")
            )
        invalid = self.invalid + int(blocks.invalid.sum())
        if blocks.invalid.sum() > _MAX_UNREPORTED_NAN_FRACTION * blocks.evaluations.sum():
            self.invalid = invalid
        self.methods.append("bridge")
        self.sampling_diagnostics = {
            "blocks": len(blocks.value),
            "modes": blocks.modes.max(),
            "overlap": np.fmin.reduce(blocks.overlap),
            "rhat": np.fmax.reduce(blocks.rhat),
            "ess": int(np.nan_to_num(np.fmin.reduce(blocks.ess))),
            "evaluations": blocks.evaluations.max(),
            "invalid": invalid,
            "reliable": bool(blocks.reliable.all()),
        }


def compute_candidate_loglik(candidate: Candidate, method: str, seed: int | None) -> ValueWithError:
    """Return the log-likelihood of `candidate`, with its numerical error."""
    estimate = evaluate_exact_terms(candidate, method, seed)
    sample_remaining_blocks([estimate], np.zeros(1), _LOGLIK_TOL, seed)
    if estimate.invalid:
        import warnings

        warnings.warn(f"The {_describe_invalid(estimate)}", RuntimeWarning, stacklevel=3)
    return ValueWithError(float(estimate.value), estimate.se)


def compare_candidates(
    candidates: Mapping[Any, Candidate],
    method: str,
    tol: float,
    prior: Mapping[Any, float] | None,
    seed: int | None,
    n_jobs: int = 1,
) -> Comparison:
    """Rank models at given parameters, sampling until log ratios are within `tol`."""
    offsets = compute_log_prior(list(candidates), prior)
    evaluated = parallel_map(
        lambda c: evaluate_exact_terms(c, method, seed), candidates.values(), n_jobs
    )
    estimates = dict(zip(candidates, evaluated, strict=True))
    sample_remaining_blocks(list(estimates.values()), offsets, tol, seed, n_jobs)
    return build_comparison(estimates, prior, tol)


def evaluate_exact_terms(
    candidate: Candidate, method: str, seed: int | None
) -> LogLikelihoodEstimate:
    """Evaluate the terms of the log-likelihood that `method` computes without sampling."""
    model, x = candidate.model, candidate.x
    check_choice("method", method, dict.fromkeys(["auto", *SAMPLING_METHODS, *model.methods]))
    make_rng(seed)
    if method not in ("auto", *SAMPLING_METHODS):
        return _evaluate_likelihood(model.likelihood(method, seed), x)
    joint = model.build_joint_density(x)
    if joint is None:
        return _evaluate_likelihood(model.likelihood("auto", seed), x)
    if np.isnan(joint.constant):
        raise ModelError(f"The log density of {model.description} is NaN at these parameters.")
    if joint.constant == -np.inf or not joint.parts:
        return LogLikelihoodEstimate(joint.constant, methods=["exact"])
    if method in SAMPLING_METHODS:
        return LogLikelihoodEstimate(joint.constant, parts=list(joint.parts))
    if any(part.dim > 1 and part.is_unimodal for part in joint.parts):
        # The model may know a closed form, or a nesting that makes a large block small.
        likelihood = model.likelihood("auto", seed)
        if likelihood.method in ("exact", "quadrature") and likelihood.kind == "full":
            estimate = _evaluate_likelihood(likelihood, x)
            if estimate.se < 10 * _MAX_QUADRATURE_ERROR:
                return estimate
    estimate = LogLikelihoodEstimate(joint.constant)
    for part in joint.parts:
        _integrate_by_quadrature(part, estimate)
    return estimate


def sample_remaining_blocks(
    estimates: Sequence[LogLikelihoodEstimate],
    offsets: Array,
    tol: float,
    seed: int | None,
    n_jobs: int = 1,
) -> None:
    """Bridge the remaining blocks of `estimates`, batching compatible ones across candidates."""
    batches = defaultdict(list)
    for candidate_index, estimate in enumerate(estimates):
        for part_index, part in enumerate(estimate.parts):
            is_stackable = part.dim <= _MAX_STACKED_DIMENSION and part.count <= 64
            signature = part.dim, part.is_unimodal, part.is_differentiable
            key = signature if is_stackable else (candidate_index, part_index)
            batches[key].append((candidate_index, part))
    entries = []
    for batch_index, batch in enumerate(batches.values()):
        candidate_indices, parts = zip(*batch, strict=True)
        blocks = parts[0] if len(parts) == 1 else StackedIntegrands(parts)
        latent_count = max(
            sum(part.count * part.dim for part in estimates[candidate_index].parts)
            for candidate_index in candidate_indices
        )
        with np.errstate(all="ignore"):
            integrator = Integrator(
                blocks, compute_budget(latent_count), make_rng(seed, batch_index)
            )
        entries.append(
            AllocationEntry(
                integrator, np.repeat(candidate_indices, [part.count for part in parts])
            )
        )
    run_allocation(estimates, entries, offsets, tol, n_jobs)


def run_allocation(
    estimates: Sequence[LogLikelihoodEstimate],
    entries: Sequence[AllocationEntry],
    offsets: Array,
    tol: float,
    n_jobs: int = 1,
) -> None:
    """Allocate draws among `entries`, and add the sampled integrals to `estimates`."""
    exact_terms = np.array([[estimate.value, estimate.se] for estimate in estimates])
    allocate_draws(
        entries,
        exact_terms[:, 0] + offsets,
        exact_terms[:, 1],
        np.zeros(len(estimates)),
        tol,
        n_jobs=n_jobs,
    )
    for k, estimate in enumerate(estimates):
        if sampled := [
            (source.integrals, candidate_indices == k)
            for source, candidate_indices in entries
            if k in candidate_indices
        ]:
            estimate.add_sampled_integrals(sampled)


def compute_budget(latent_count: int) -> float:
    """Return the maximum number of joint density evaluations, which falls with `latent_count`."""
    return float(np.clip(2e8 / latent_count, 4e3, 2e6))


def build_comparison(
    estimates: Mapping[Any, LogLikelihoodEstimate], prior: Mapping[Any, float] | None, tol: float
) -> Comparison:
    """Return the comparison of `estimates`, with their notes and diagnostics."""
    result = Comparison.from_logliks(
        list(estimates),
        [estimate.value for estimate in estimates.values()],
        [estimate.se for estimate in estimates.values()],
        prior=prior,
        method=", ".join(dict.fromkeys(m for a in estimates.values() for m in a.methods)),
        tol=tol,
    )
    contenders = result.find_contenders()
    for name, estimate in estimates.items():
        result.notes += [f"{name!r}: {note}" for note in estimate.notes]
        if estimate.invalid:
            result.notes.append(f"{name!r}: the {_describe_invalid(estimate)}")
        if name in contenders:
            result.notes += [f"{name!r}: {note}" for note in estimate.sampling_notes]
    if sampled := [name for name in result.order if estimates[name].sampling_diagnostics]:
        rows = [estimates[name].sampling_diagnostics for name in sampled]
        result.diagnostics = pd.DataFrame(rows, make_label_index(sampled))
    if result.resolved and (largest := result.table["se"].max()) > 1.001 * tol:
        result.notes.append(
            f"The winner is clear, so work stopped with errors of up to {largest:.2g}."
        )
    return result


def _evaluate_likelihood(likelihood: Likelihood, x: Array) -> LogLikelihoodEstimate:
    if likelihood.kind == "empirical":
        raise NotApplicableError("An empirical likelihood is a ratio only. Use Fit.test.")
    value, error = likelihood.compute_value(x), likelihood.estimate_error(x)
    if np.isnan(value):
        raise ModelError("The log-likelihood is NaN at these parameters.")
    return LogLikelihoodEstimate(value, error, [likelihood.method])


def _integrate_by_quadrature(part: IntegrandBatch, estimate: LogLikelihoodEstimate) -> None:
    """Add the blocks on which quadrature converges to `estimate`. Queue the others for sampling."""
    converged = np.zeros(part.count, bool)
    if part.dim <= _MAX_QUADRATURE_DIMENSION:
        sums = Quadrature(
            part, 1e-9 if part.count * 30**part.dim < 1e5 else min(1e-6, 1e-4 / part.count)
        )
        converged = (sums.error < _MAX_QUADRATURE_ERROR) & np.isfinite(sums.value)
        if not part.is_unimodal and converged.any():
            search_size = compute_search_size(part, compute_budget(part.count * part.dim))
            with np.errstate(all="ignore"):
                missed = estimate_missed_mass(
                    part, sums.block_indices, sums.modes, search_size, make_rng(0)
                )
            # A block of which quadrature missed a mode is sampled.
            sums.error += np.nan_to_num(missed, nan=0)
            converged &= sums.error < _MAX_QUADRATURE_ERROR
        estimate.value += sums.value[converged].sum()
        estimate.se += sums.error[converged].sum()
        estimate.invalid += int(sums.invalid[converged].sum())
        estimate.methods += ["quadrature"] * bool(converged.any())
    if not converged.all():
        estimate.parts.append(part.take(np.flatnonzero(~converged)) if converged.any() else part)


def _describe_invalid(estimate: LogLikelihoodEstimate) -> str:
    return (
        f"log density was NaN at {estimate.invalid} of the points tried. They were given no mass, "
        "which is right only if they lie outside the model's support."
    )
