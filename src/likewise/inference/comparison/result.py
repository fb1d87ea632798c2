"""The result of a comparison."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from likewise.errors import ModelError, NotApplicableError, check_choice
from likewise.likelihoods.base import ValueWithError
from likewise.numerics.arrays import Array
from likewise.numerics.samplers.weights import normalize_weights
from likewise.report.summary import Reportable, Summary

if TYPE_CHECKING:
    from collections.abc import Callable

    from matplotlib.figure import Figure

#: A difference of this many standard errors is decisive.
_DECISIVE_Z_SCORE = 4.0
#: A candidate cannot matter if its odds against the best are below this, allowing for its error.
_NEGLIGIBLE_ODDS = 1e-3


@dataclass(repr=False, eq=False)
class Comparison(Reportable):
    """Ranked candidates and the log ratios of their likelihoods.

    `likewise.compare` and `likewise.compare_draws` return this.

    Attributes
    ----------
    table : pandas.DataFrame
        One row per candidate, best first: `loglik`, the `log_ratio` to the best, its numerical
        `se`, and `probability`. Prior weights add `prior`, and fits add `df`, `aic` and `bic`.
        Truncated ratios give `wins` instead of `loglik`.
    log_ratios : pandas.DataFrame
        log L(row) - log L(column), with the candidates in input order.
    errors : pandas.DataFrame
        The numerical standard errors of `log_ratios`.
    method : str
        The methods that computed the likelihoods, separated by commas.
    resolved : bool
        False if the budget ended before the winner was decided or the tolerance was met, or if
        truncated ratios give no winner.
    notes : list of str
        Warnings and remarks on interpretation.
    diagnostics : pandas.DataFrame or None
        Overlap, mixing and evaluation counts of the candidates that were sampled.
    tests : pandas.DataFrame or None
        Tests between nested fits.
    ranked_by : str
        The ranking criterion.
    """

    table: pd.DataFrame
    log_ratios: pd.DataFrame
    errors: pd.DataFrame
    method: str
    resolved: bool
    notes: list[str]
    diagnostics: pd.DataFrame | None = None
    tests: pd.DataFrame | None = None
    ranked_by: str = "likelihood"
    #: Computes `truncated`, at a cost quadratic in the number of candidates.
    compute_truncated: Callable[[], pd.DataFrame] | None = None
    #: Further tables to show, by caption.
    extra_tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    #: The expression in the table's columns to which, with any prior, probability is proportional.
    weight_formula: str = "exp(log_ratio)"

    @classmethod
    def from_logliks(
        cls,
        names: Sequence[Any],
        loglik: ArrayLike,
        se: ArrayLike,
        *,
        prior: Mapping[Any, float] | None = None,
        criterion: tuple[str, Array] | None = None,
        diagnostics: pd.DataFrame | None = None,
        tests: pd.DataFrame | None = None,
        notes: Sequence[str] = (),
        method: str = "exact",
        tol: float = np.inf,
    ) -> Comparison:
        """Rank candidates by likelihood or by an information criterion.

        Parameters
        ----------
        names : sequence of hashable
            The candidates.
        loglik, se : array_like
            Their log-likelihoods and independent numerical standard errors.
        prior : mapping, optional
            Prior weights by name.
        criterion : tuple of (str, numpy.ndarray), optional
            The name and values of a criterion on the scale of AIC.
        diagnostics : pandas.DataFrame, optional
            Further columns of `table`, in the order of `names`.
        tests, notes, method
            The attributes of the same names.
        tol : float, default inf
            The largest error at which a tie counts as resolved.

        Returns
        -------
        Comparison
            The ranking.
        """
        loglik, se, index = (
            np.asarray(loglik, float),
            np.asarray(se, float),
            make_label_index(names),
        )
        if not (loglik > -np.inf).any():
            raise ModelError("The data are impossible under every candidate.")
        score = compute_log_prior(names, prior) + (
            loglik if criterion is None else -criterion[1] / 2
        )
        order = np.argsort(-score, kind="stable")
        best, others = order[0], order[1:]
        with np.errstate(invalid="ignore"):
            ratios, errors = loglik[:, None] - loglik, np.hypot(se[:, None], se)
        np.fill_diagonal(ratios, 0)
        np.fill_diagonal(errors, 0)
        columns = {"loglik": loglik, "log_ratio": ratios[:, best], "se": errors[:, best]}
        if criterion is not None:
            columns[criterion[0]] = criterion[1]
        columns |= make_prior_column(names, prior)
        table = pd.DataFrame({**columns, "probability": normalize_weights(score)}, index)
        if diagnostics is not None:
            table = pd.concat([table, diagnostics.set_axis(index)], axis=1)
        resolved, resolution_notes = assess_resolution(
            index[best], index[others], score[best] - score[others], errors[best, others], tol
        )
        return cls(
            table.iloc[order],
            pd.DataFrame(ratios, index, index),
            pd.DataFrame(errors, index, index),
            method,
            resolved,
            [*resolution_notes, *notes],
            tests=tests,
            ranked_by=("likelihood" if criterion is None else criterion[0].upper())
            + ("" if prior is None else " and prior weight"),
            weight_formula="exp(log_ratio)" if criterion is None else f"exp(-{criterion[0]} / 2)",
        )

    @property
    def order(self) -> list[Any]:
        """The names of the candidates, best first."""
        return self.table.index.tolist()

    @property
    def best(self) -> Any:
        """The first in `order`; or None, if truncated ratios find none that beats all others."""
        return self.order[0] if "wins" not in self.table or self._has_outright_winner() else None

    @property
    def probabilities(self) -> pd.Series:
        """The probability of each candidate, including any prior weights, best first."""
        return self.table["probability"]

    @property
    def truncated(self) -> pd.DataFrame:
        """Olsen's table: log d_jk, the posterior mean under row j of min(1, p_k / p_j)."""
        if self.compute_truncated is None:
            raise NotApplicableError(
                "Truncated ratios need models at given parameters. Compare model.at(fit.params)."
            )
        return self.compute_truncated()

    def find_contenders(self) -> list[Any]:
        """Return the candidates whose odds against the best may exceed 0.001.

        Returns
        -------
        list
            Their names, best first. The odds allow for 4 numerical standard errors.
        """
        table = self.table
        with np.errstate(divide="ignore", invalid="ignore"):
            log_odds = table["log_ratio"].to_numpy()
            if "prior" in table:
                log_odds = log_odds + np.log(table["prior"].to_numpy() / table["prior"].iloc[0])
            negligible = log_odds + _DECISIVE_Z_SCORE * table["se"].to_numpy() < np.log(
                _NEGLIGIBLE_ODDS
            )
        return table.index[~negligible].tolist()

    def log_ratio(self, first: Hashable, second: Hashable) -> ValueWithError:
        """Return log L(first) - log L(second), without prior weights.

        Parameters
        ----------
        first, second : hashable
            Candidate names.

        Returns
        -------
        ValueWithError
            A named tuple of the log ratio, `value`, and its numerical standard error, `se`.
        """
        for name in (first, second):
            check_choice("candidate", name, self.order)
        row, column = (self.log_ratios.index.tolist().index(name) for name in (first, second))
        return ValueWithError(
            float(self.log_ratios.iat[row, column]), float(self.errors.iat[row, column])
        )

    def plot(self) -> Figure:
        """Plot each candidate's log ratio to the best, its 95% interval, and its probability.

        Returns
        -------
        matplotlib.figure.Figure
            The new figure.
        """
        from likewise.report.plots.comparison import plot_comparison

        columns = (self.table[name].to_numpy() for name in ("log_ratio", "se", "probability"))
        return plot_comparison([str(name) for name in self.order], *columns)

    def summary(self) -> Summary:
        """Return the printable summary: ranking, tests, sampling diagnostics and notes."""
        prior_factor = "prior * " if "prior" in self.table else ""
        facts = {
            "Best": "none" if self.best is None else str(self.best),
            "Ranked by": self.ranked_by,
            "Probability": f"proportional to {prior_factor}{self.weight_formula}",
            "Method": self.method,
            "Resolved": "yes" if self.resolved else "no",
        }
        table = self.table.copy()
        for column in table.columns.intersection(["loglik", "log_ratio", "aic", "bic"]):
            table[column] = [f"{value:.3f}" for value in table[column]]
        table["probability"] = [f"{p:.4f}" for p in table["probability"]]
        table["se"] = [
            f"{se:.2g}" if se >= 1e-6 else "-" if np.isnan(se) else "0" for se in table["se"]
        ]
        tables = {"": table, **self.extra_tables}
        if self.tests is not None:
            tables["Tests of nested fits"] = self.tests
        if self.diagnostics is not None:
            contenders = self.find_contenders()
            displayed = self.diagnostics.loc[
                [name in contenders for name in self.diagnostics.index]
            ]
            if len(displayed):
                complete = len(displayed) == len(self.diagnostics)
                tables["Sampling" if complete else "Sampling, where it could matter"] = displayed
        return Summary(f"Comparison of {len(table)} candidates", facts, tables, self.notes)

    def to_dict(self) -> dict[str, Any]:
        """Return the ranking, tests, diagnostics and notes, keyed by attribute name."""
        fields = "best", "order", "resolved", "method", "table", "tests", "diagnostics", "notes"
        return {name: getattr(self, name) for name in fields}

    def _has_outright_winner(self) -> bool:
        wins = self.table["wins"]
        return bool(wins.iloc[0] == len(wins) > wins.iloc[1])


def assess_resolution(
    best: Any, others: pd.Index, differences: Array, errors: Array, tol: float
) -> tuple[bool, list[str]]:
    """Return whether the comparison is resolved, and a note on any tie or unresolved ranking."""
    is_close = ~(differences > _DECISIVE_Z_SCORE * errors)
    if not is_close.any():
        return True, []
    listed = ", ".join(repr(name) for name in others[is_close].tolist())
    if (errors[is_close] <= tol * 1.001).all():
        return True, [f"{best!r} is level with {listed}, to within the numerical error."]
    return False, [
        f"Unresolved: the error, up to {errors[is_close].max():.2g}, is over tol = {tol:g} and too "
        f"large to tell {best!r} from {listed}."
    ]


def make_label_index(names: Sequence[Any]) -> pd.Index:
    """Return an index of candidate `names`, in which a tuple remains one label."""
    return pd.Index(list(names), dtype=object, tupleize_cols=False)


def make_prior_column(names: Sequence[Any], prior: Mapping[Any, float] | None) -> dict[str, Array]:
    """Return the table's column of prior probabilities, or no column if `prior` is None."""
    return {} if prior is None else {"prior": normalize_weights(compute_log_prior(names, prior))}


def compute_log_prior(names: Sequence[Any], prior: Mapping[Any, float] | None) -> Array:
    """Return the logs of the `prior` weights, in the order of `names`."""
    if prior is None:
        return np.zeros(len(names))
    if not hasattr(prior, "items"):
        raise ModelError("Give prior weights by name, as in prior={'a': 3, 'b': 1}.")
    weights_by_name = dict(prior.items())
    for name in weights_by_name:
        check_choice("candidate", name, names)
    if missing := [name for name in names if name not in weights_by_name]:
        raise ModelError(f"prior gives no weight to {', '.join(map(repr, missing))}.")
    ordered = pd.Series([weights_by_name[name] for name in names])
    weights = pd.to_numeric(ordered, errors="coerce").to_numpy(float)
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0):
        raise ModelError(
            f"Prior weights must be finite, not negative and not all zero: {weights_by_name}."
        )
    with np.errstate(divide="ignore"):
        return np.log(weights)
