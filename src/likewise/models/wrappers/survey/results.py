"""Descriptive estimates from a survey, with their errors, intervals and contrasts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from likewise.data.survey.replicates import MAX_REPLICATE_WEIGHTS
from likewise.errors import ModelError, TooLargeError, check_choice, format_unknown_name
from likewise.inference.expressions import parse_expression
from likewise.inference.hypotheses.statistics import compute_quadratic_form
from likewise.inference.hypotheses.test_result import ALTERNATIVES, Test, compute_root_pvalue
from likewise.inference.hypotheses.testing import format_chi_square_name
from likewise.numerics.arrays import Array
from likewise.numerics.differences import approximate_jacobian
from likewise.numerics.reference_distributions import (
    compute_chi_square_tail,
    compute_critical_value,
)
from likewise.report.summary import Reportable, Summary, to_json

QUANTILE_METHODS = ("auto", "woodruff", "score")


@dataclass(frozen=True)
class CellEstimates:
    """The estimates for one variable in one group."""

    names: list[str]
    estimates: Array
    se: Array
    #: Returns D such that D @ D.T is their covariance. D is too large to store for every group.
    compute_covariance_root: Callable[[], Array]
    df: float
    #: The number of rows, and the sum of their weights.
    nobs: int
    weight_sum: float
    #: The variances under simple random sampling with replacement.
    srs_variance: Array
    group: str | None = None
    #: Maps (level, method) to the limits, if they do not follow from the standard error.
    interval: Callable[[float, str | None], tuple[Array, Array]] | None = None


class Description(Reportable):
    """Estimates, with `params`, `se`, `cov` and `deff` by variable, group or "group:variable"."""

    def __init__(
        self,
        title: str,
        cells: Sequence[CellEstimates],
        df: float,
        facts: Mapping[str, str],
        notes: Sequence[str],
        methods: Sequence[str] = ("wald",),
    ) -> None:
        """`methods` are those that `confint` takes, with the default first."""
        self.df, self.notes = df, list(dict.fromkeys(notes))
        self._title, self._cells, self._facts, self._methods = title, cells, facts, methods
        has_several_names = len({name for cell in cells for name in cell.names}) > 1
        self._index = pd.Index(
            name
            if cell.group is None
            else f"{cell.group}:{name}"
            if has_several_names
            else cell.group
            for cell in cells
            for name in cell.names
        )
        self.params, self.se = (
            self._gather_field("estimates").rename("estimate"),
            self._gather_field("se"),
        )
        self.nobs = self._gather_field("nobs").astype(int)
        if len(without_df := self._index[self._gather_field("df") <= 0]):
            self.notes.append(
                f"There is no interval for {', '.join(without_df[:8])}, with no two PSUs in a "
                "stratum. Its standard error leaves out the variation between PSUs."
            )

    @cached_property
    def cov(self) -> pd.DataFrame:
        if (
            self._cells[0].compute_covariance_root().shape[1] * len(self._index)
            > MAX_REPLICATE_WEIGHTS
        ):
            raise TooLargeError(f"The covariance of {len(self._index):,} estimates is too large.")
        root = np.vstack([cell.compute_covariance_root() for cell in self._cells])
        return pd.DataFrame(root @ root.T, self._index, self._index)

    @property
    def deff_with_replacement(self) -> pd.Series:
        return (self.se**2 / self._gather_field("srs_variance")).rename("deff")

    @property
    def deff(self) -> pd.Series:
        """The variance over that of a simple random sample of as many, without replacement.

        Weights that sum to no more than the sample do not tell the size of the population, which
        is then taken as infinite.
        """
        unsampled = 1 - self.nobs / self._gather_field("weight_sum")
        return (self.deff_with_replacement / unsampled.where(unsampled > 1e-6, 1)).rename("deff")

    def confint(
        self, names: Any = None, level: float = 0.95, method: str | None = None
    ) -> pd.DataFrame:
        """Return intervals based on Student's t.

        `method` is "logit" (the default), "beta" or "wald" for proportions, and "auto", "woodruff"
        or
        "score" for quantiles.
        """
        compute_critical_value(level)
        check_choice("method", method := method or self._methods[0], self._methods)
        custom_intervals = [cell.interval(level, method) for cell in self._cells if cell.interval]
        p, se, df = self.params.to_numpy(), self.se.to_numpy(), self._gather_field("df").to_numpy()
        half_width = special.stdtrit(df, (1 + level) / 2) * se * [[-1], [1]]
        limits = np.hstack(custom_intervals) if custom_intervals else p + half_width
        if method in ("logit", "beta"):
            with np.errstate(all="ignore"):
                limits = _compute_korn_graubard_interval(p, se, df, self.nobs.to_numpy(), level)
                logit = special.expit(special.logit(p) + half_width / (p * (1 - p)))
            limits = np.where((p > 0) & (p < 1), logit, limits) if method == "logit" else limits
        frame = pd.DataFrame(limits.T, self._index, ["lower", "upper"])
        frame.attrs.update(method=method, level=level)
        if names is None:
            return frame
        for name in (names := _to_list(names)):
            check_choice("estimate", name, self._index)
        return frame.loc[names]

    def estimate(self, names: Any, level: float = 0.95) -> pd.DataFrame:
        """Estimate functions of the estimates, such as "male - female", by the delta method."""
        values, covariance = self._apply_delta_method(names := _to_list(names))
        se = np.sqrt(np.maximum(covariance.diagonal(), 0))
        half_width = compute_critical_value(level, self.df) * se
        columns = {
            "estimate": values,
            "se": se,
            "lower": values - half_width,
            "upper": values + half_width,
        }
        return pd.DataFrame(columns, names)

    def test(self, null: Any, alternative: str = "two-sided") -> Test:
        """Return the Wald test of `null`: values of estimates or expressions, by default zero."""
        check_choice("alternative", alternative, ALTERNATIVES)
        null = dict(null) if hasattr(null, "items") else dict.fromkeys(_to_list(null), 0)
        if not null or not all(isinstance(v, int | float | np.number) for v in null.values()):
            raise ModelError("Give a number for each estimate, as in {'income': 50}.")
        if len(null) > 1 and alternative != "two-sided":
            raise ModelError(f"alternative={alternative!r} requires one estimate; got {len(null)}.")
        values, covariance = self._apply_delta_method(list(null))
        differences, df = values - list(null.values()), len(null)
        statistic = compute_quadratic_form(differences, covariance)
        root = float(np.sign(differences[0]) * np.sqrt(statistic)) if df == 1 else None
        pvalue = compute_chi_square_tail(statistic, df, self.df)
        if root is not None:
            pvalue = compute_root_pvalue(root, alternative, self.df)
        hypothesis = ", ".join(f"{name} = {value:g}" for name, value in null.items())
        notes = ["These estimates, or some combination of them, have no variance."]
        return Test(
            *("Wald", statistic, df, pvalue, format_chi_square_name(df, self.df), root),
            notes=notes if np.isnan(statistic) else [],
            null=hypothesis,
            method="wald",
            alternative=alternative,
        )

    def table(self, level: float = 0.95) -> pd.DataFrame:
        columns = [self.params, self.se, self.confint(None, level), self.deff, self.nobs]
        return pd.concat(columns, axis=1).assign(df=[round(df) for df in self._gather_field("df")])

    def summary(self, level: float = 0.95) -> Summary:
        table = self.table(level).dropna(axis=1, how="all")
        return Summary(self._title, self._facts, {f"{100 * level:g}% intervals": table}, self.notes)

    def to_dict(self) -> dict[str, Any]:
        columns = {"params": self.params, "se": self.se, "deff": self.deff}
        return {k: v.to_dict() for k, v in columns.items()} | {"df": self.df, "notes": self.notes}

    def to_json(self) -> str:
        return to_json(self.to_dict())

    def _gather_field(self, name: str) -> pd.Series:
        arrays = [np.broadcast_to(getattr(cell, name), len(cell.names)) for cell in self._cells]
        return pd.Series(np.concatenate(arrays), self._index, float, name)

    def _apply_delta_method(self, texts: Sequence[Any]) -> tuple[Array, Array]:
        names, functions = list(self._index), []
        for text in texts:
            if (function := parse_expression(str(text), names)) is None:
                raise ModelError(format_unknown_name("estimate", text, names))
            functions.append(function)

        def values(point: Array) -> Array:
            named = dict(zip(names, point, strict=True))
            return np.array([function(named) for function in functions])

        point = self.params.to_numpy()
        steps = 1e-4 * np.nan_to_num(self.se.to_numpy(), posinf=0) + 1e-7 * np.abs(point)
        with np.errstate(all="ignore"):
            gradients = approximate_jacobian(values, point, np.where(steps > 0, steps, 1e-7))
            used = gradients.any(axis=0)
            covariance = self.cov.to_numpy()[np.ix_(used, used)]
            return values(point), gradients[:, used] @ covariance @ gradients[:, used].T


def _compute_korn_graubard_interval(
    p: Array, se: Array, df: Array, nobs: Array, level: float
) -> Array:
    """Return the exact binomial interval at the effective sample size that `se` implies."""
    tail = (1 - level) / 2
    size = np.where((se > 0) & (p > 0) & (p < 1), p * (1 - p) / se**2, nobs)
    size = size * (special.stdtrit(nobs - 1, tail) / special.stdtrit(df, tail)) ** 2
    lower = special.betaincinv(size * p, size * (1 - p) + 1, tail)
    upper = special.betaincinv(size * p + 1, size * (1 - p), 1 - tail)
    return np.array([np.where(p > 0, lower, 0), np.where(p < 1, upper, 1)])


def _to_list(names: Any) -> list[Any]:
    return list(names) if isinstance(names, list | tuple | pd.Index) else [names]
