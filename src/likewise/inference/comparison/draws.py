"""Comparing log densities that come with posterior draws from any sampler."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from likewise.errors import DataError, ModelError, NotApplicableError, format_truncated_list
from likewise.inference.comparison.candidates import (
    LogLikelihoodEstimate,
    build_comparison,
    compute_budget,
    run_allocation,
)
from likewise.inference.comparison.read_draws import DrawMatrix, VariableNames, read_draws
from likewise.inference.comparison.result import Comparison, compute_log_prior
from likewise.inference.comparison.truncated import (
    build_truncated_comparison,
    compute_table_from_draws,
)
from likewise.likelihoods.marginal.sampling.adaptive_allocation import AllocationEntry
from likewise.likelihoods.marginal.sampling.external_draws import ExternalDrawsIntegrator
from likewise.likelihoods.marginal.sampling.user_density import LogJoint
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng

_MIN_DRAWS = 20
#: The number of draws at which dependence is tested, and the probe distance in ranges of the draws.
_PROBE_COUNT, _PROBE_DISTANCE = 8, 1000.0


def compare_external_draws(
    log_joints: Mapping[Any, Callable[[Array], Any]],
    draws: Mapping[Any, Any],
    var_names: VariableNames | Mapping[Any, VariableNames] | None,
    method: str,
    tol: float,
    prior: Mapping[Any, float] | None,
    seed: int | None,
) -> Comparison:
    """Rank log joint densities by their integrals, from the user's draws."""
    names = list(log_joints)
    offsets = compute_log_prior(names, prior)
    functions = [_wrap_log_joint(name, log_joints[name]) for name in names]
    matrices = read_draws(draws, var_names)
    samples = [matrices[name].values for name in names]
    with np.errstate(all="ignore"):
        usable = [
            _select_finite_draws(*arguments)
            for arguments in zip(names, functions, samples, strict=True)
        ]
        for name, function, kept in zip(names, functions, usable, strict=True):
            _check_dependence(name, function, matrices[name]._replace(values=kept))

    @cache
    def compare_truncated() -> Comparison:
        if len({sample.shape[1] for sample in samples}) > 1:
            raise NotApplicableError(
                "Truncated ratios need the same latent variables in every candidate, and these "
                "draws differ in dimension. The default method does not need that."
            )
        table = compute_table_from_draws(
            functions, [_split_into_batches(sample) for sample in samples], names
        )
        return build_truncated_comparison(names, table, prior, tol)

    if method == "truncated":
        return compare_truncated()
    estimates, entries = {}, []
    for k, (name, function, kept) in enumerate(zip(names, functions, usable, strict=True)):
        _check_rank(name, matrices[name]._replace(values=kept))
        with np.errstate(all="ignore"):
            source = ExternalDrawsIntegrator(
                function, kept, compute_budget(kept.shape[1]) / 2, make_rng(seed, k)
            )
        estimates[name] = LogLikelihoodEstimate(notes=source.notes)
        if dropped := len(samples[k]) - len(kept):
            source.notes.append(
                f"dropped {dropped} draws at which the log density is NaN or infinite."
            )
        entries.append(AllocationEntry(source, np.array([k])))
    run_allocation(list(estimates.values()), entries, offsets, tol)
    result = build_comparison(estimates, prior, tol)
    result.compute_truncated = lambda: compare_truncated().truncated
    return result


def _wrap_log_joint(name: Any, function: Callable[[Array], Any]) -> LogJoint:
    if not callable(function):
        raise ModelError(f"The log joint of {name!r} must be a function, not {function!r}.")

    def log_joint(x: Array) -> Array:
        try:
            values = np.asarray(function(x.copy()), float)
        except Exception as error:
            raise ModelError(
                f"The log joint of {name!r} failed on points of shape {x.shape}: {error!r}. It "
                "must map (n, dim) to (n,), and give -inf outside its support."
            ) from error
        if values.size != len(x):
            raise ModelError(
                f"The log joint of {name!r} must give one value for each row: from shape "
                f"{x.shape} it gave {values.shape}."
            )
        return values.ravel()

    return log_joint


def _select_finite_draws(name: Any, log_joint: LogJoint, draws: Array) -> Array:
    values = np.concatenate([log_joint(x) for x in np.split(draws, range(2048, len(draws), 2048))])
    finite = np.isfinite(values)
    if finite.mean() < 0.5:
        raise DataError(
            f"The log joint of {name!r} is NaN or infinite at {(~finite).sum()} of its "
            f"{len(draws)} draws, so they cannot be from its posterior."
        )
    return draws[finite]


def _check_dependence(name: Any, log_joint: LogJoint, matrix: DrawMatrix) -> None:
    """Reject a column on which `log_joint` is constant over a half-line: the integral diverges."""
    draws = matrix.values
    base_points = draws[np.linspace(0, len(draws) - 1, _PROBE_COUNT).astype(int)]
    expected, ignored = log_joint(base_points), []
    lowest, highest = draws.min(0), draws.max(0)
    probe_distance = _PROBE_DISTANCE * np.where(highest > lowest, highest - lowest, 1)

    def is_constant(column: int, values: Array) -> bool:
        moved = base_points.copy()
        moved[:, column] = values
        return np.allclose(log_joint(moved), expected, rtol=1e-13, atol=1e-13)

    for column in range(draws.shape[1]):
        # A uniform variable is also constant within its draws, but its density ends on both sides.
        ends = highest[column] + probe_distance[column], lowest[column] - probe_distance[column]
        shifted = np.roll(base_points[:, column], 1)
        if is_constant(column, shifted) and any(is_constant(column, end) for end in ends):
            ignored.append(matrix.describe_column(column))
    if ignored:
        remedy = (
            "Pass only the columns that it uses."
            if matrix.column_names is None
            else f"It was given {format_truncated_list(matrix.column_names, 12)}, in that order. "
            "Use "
            "var_names= to list the variables that it takes, without deterministic ones."
        )
        raise DataError(
            f"The log joint of {name!r} does not depend on {format_truncated_list(ignored, 8)} of "
            f"its draws, so its integral is infinite. {remedy}"
        )


def _check_rank(name: Any, matrix: DrawMatrix) -> None:
    draws = matrix.values
    distinct = np.unique(draws[:: -(-len(draws) // 20_000)], axis=0)
    if len(distinct) < _MIN_DRAWS:
        raise DataError(
            f"{name!r} has {len(distinct)} distinct draws, and needs at least {_MIN_DRAWS}."
        )
    if len(constant := np.flatnonzero(np.ptp(distinct, axis=0) == 0)):
        column = matrix.describe_column(constant[0])
        raise DataError(f"In the draws of {name!r}, {column} is constant. Leave it out.")
    standardised = (distinct - distinct.mean(0)) / distinct.std(0)
    has_enough_draws = len(distinct) > draws.shape[1] + 1
    if has_enough_draws and np.linalg.eigvalsh(standardised.T @ standardised)[0] < 1e-13 * len(
        distinct
    ):
        raise DataError(
            f"Some columns of the draws of {name!r} follow from the others, as on a simplex, so "
            "the density has no integral over all of them. Keep only free coordinates."
        )


def _split_into_batches(draws: Array) -> Array:
    """Split `draws` into at most 32 consecutive batches, padding the last with NaN."""
    length = -(-len(draws) // 32)
    padded = np.pad(draws, ((0, -len(draws) % length), (0, 0)), constant_values=np.nan)
    return padded.reshape(-1, length, draws.shape[1])
