"""Olsen's (2024) truncated likelihood ratios, as published but for the misprints.

d_jk is the posterior mean under candidate j of min(1, p_k / p_j). Both d_jk L_j and d_kj L_k are
the integral of min(p_j, p_k), so L_j / L_k = d_kj / d_jk: j beats k when d_kj > d_jk.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from likewise.errors import DataError
from likewise.inference.comparison.result import (
    Comparison,
    assess_resolution,
    compute_log_prior,
    make_label_index,
    make_prior_column,
)
from likewise.numerics.arrays import Array
from likewise.numerics.samplers.weights import compute_log_mean, normalize_weights

#: The error formula of a mean is unreliable with fewer effective draws than this.
_MIN_EFFECTIVE_DRAWS = 20


class TruncatedTable(NamedTuple):
    """The square table of log d_jk, and its standard errors."""

    log_d: Array
    se: Array
    notes: Sequence[str] = ()


def compute_table_from_draws(
    log_joints: Sequence[Callable[[Array], Array]], draws: Sequence[Array], names: Sequence[Any]
) -> TruncatedTable:
    """Run Algorithm 2 on each candidate's `draws`, with shape (independent batches, n, dim).

    A batch may end in rows of NaN, as padding.
    """
    size = len(log_joints)
    log_d, se, invalid = np.zeros((size, size)), np.zeros((size, size)), np.zeros(size, int)
    for j, batches in enumerate(draws):
        is_draw = ~np.isnan(batches).any(2)
        with np.errstate(all="ignore"):
            values = np.array([log_joint(batches[is_draw]) for log_joint in log_joints])
        invalid += np.isnan(values).sum(1)
        is_finite = np.isfinite(values[j])
        batch = np.nonzero(is_draw)[0][is_finite]
        for k, other in enumerate(values[:, is_finite]):
            terms = np.minimum(0, np.fmax(other, -np.inf) - values[j, is_finite])
            log_d[j, k], se[j, k] = _estimate_log_mean(terms, batch)
    notes = [
        f"{name!r}: the log density was NaN at {count} draws, which were given no mass."
        for name, count in zip(names, invalid, strict=True)
        if count
    ]
    return TruncatedTable(log_d, se, notes)


def _estimate_log_mean(terms: Array, batch: Array) -> tuple[float, float]:
    """Return the log of the mean of exp(terms), and its error from the variance between batches."""
    value = float(compute_log_mean(terms))
    weights = normalize_weights(terms)
    if value == -np.inf or 1 / (weights @ weights) < min(_MIN_EFFECTIVE_DRAWS, len(terms) / 2):
        # A few draws dominate the mean. The true value may lie anywhere up to the bound d = 1.
        return value, max(1.0, -value / 2)
    deviations = np.bincount(batch, weights - 1 / len(terms))
    return value, float(
        np.sqrt(deviations @ deviations * len(deviations) / max(len(deviations) - 1, 1))
    )


def read_table(table: Any) -> tuple[list[Any], TruncatedTable]:
    """Validate a square `table` of log d_jk. Return its names and values, with NaN errors."""
    frame = pd.DataFrame(table)
    values = frame.apply(pd.to_numeric, errors="coerce").to_numpy(float)
    if len(values) < 2 or values.shape[0] != values.shape[1]:
        raise DataError(
            f"A table of log d_jk must be square, with 2 or more rows, not {values.shape}."
        )
    if not (values <= 1e-9).all() or np.abs(np.diag(values)).max() > 1e-9:
        raise DataError("A table of log d_jk holds numbers of at most 0, and 0 on its diagonal.")
    names = frame.columns.tolist()
    if set(map(str, frame.index)) == set(map(str, names)):
        values = values[pd.Index(map(str, frame.index)).get_indexer(list(map(str, names)))]
    return names, TruncatedTable(values, np.full(values.shape, np.nan))


def build_truncated_comparison(
    names: Sequence[Any], table: TruncatedTable, prior: Mapping[Any, float] | None, tol: float
) -> Comparison:
    """Rank by the paper's count of wins, with the ratios of its Corollary 2."""
    index, size, log_weights = make_label_index(names), len(names), compute_log_prior(names, prior)
    with np.errstate(invalid="ignore"):
        ratios = table.log_d.T - table.log_d
        log_odds = ratios + log_weights[:, None] - log_weights
    errors = np.hypot(table.se, table.se.T)
    np.fill_diagonal(errors, 0)
    np.fill_diagonal(log_odds, 0)
    wins = (log_odds >= 0).sum(1)
    order = np.lexsort((-np.nan_to_num(log_odds).clip(-1e9, 1e9).sum(1), -wins))
    best, others = order[0], order[1:]
    columns = {"wins": wins, "log_ratio": ratios[:, best], "se": errors[:, best]}
    columns |= make_prior_column(names, prior)
    probability = normalize_weights(np.nan_to_num(log_odds[:, best], nan=-np.inf))
    log_d = pd.DataFrame(table.log_d, index, index)
    display_table = pd.DataFrame(
        [*([f"{v:.2f}" for v in row] for row in table.log_d), wins],
        make_label_index([*names, "#"]),
        index,
    )

    if (log_odds[best, others] > 0).all():
        best_errors = np.nan_to_num(errors[best, others], posinf=np.inf)
        resolved, notes = assess_resolution(
            index[best], index[others], log_odds[best, others], best_errors, tol
        )
    else:
        resolved, notes = False, ["No candidate beats all the others, so there is no winner."]
    if (errors >= 1).any():
        notes.append(
            "Some posteriors barely overlap, so their ratios rest on a few draws and may be far "
            "off. The default method does not need overlap."
        )
    if size > 2 and (residual := _compute_max_cycle_residual(ratios)) > 1:
        notes.append(
            f"Log ratios should sum to zero round any three candidates, but miss by up to "
            f"{residual:.0f}."
        )
    return Comparison(
        pd.DataFrame({**columns, "probability": probability}, index).iloc[order],
        pd.DataFrame(ratios, index, index),
        pd.DataFrame(errors, index, index),
        "truncated",
        resolved,
        [*notes, *table.notes],
        ranked_by="wins by truncated ratios",
        compute_truncated=lambda: log_d,
        extra_tables={
            "log d, with the posterior of the row; # counts each column's wins": display_table
        },
    )


def _compute_max_cycle_residual(ratios: Array) -> float:
    with np.errstate(invalid="ignore"):
        residuals = (np.abs(row[:, None] + ratios - row) for row in ratios)
        return max(residual[np.isfinite(residual)].max(initial=0) for residual in residuals)
