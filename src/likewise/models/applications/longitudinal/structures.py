"""Correlation between the visits of one cluster."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from likewise.data.formula.expressions import Expression
from likewise.data.formula.factors import as_factor, format_level, is_text
from likewise.errors import DataError, ModelError, TooLargeError
from likewise.models.applications.copula.dependence import MAX_CORRELATION, Dependence, bin_values
from likewise.models.formula.terms.covariance_transforms import BoundaryAttainingTransform
from likewise.numerics.arrays import Array
from likewise.numerics.parameters import Block

MAX_OCCASIONS = 20


class VisitDependence(Dependence):
    """The correlation between the visits of one subject."""

    blocks: list[Block]
    #: Appended to the "Correlation" line of the summary.
    summary_suffix = ""

    def __init__(self, groups: Array, table: pd.DataFrame, time: str | None, lower: int) -> None:
        self.groups, self.time = groups, time
        self.start, self.blocks = np.zeros(1), [_build_correlation_block("rho", lower)]
        self.times, self.label = np.zeros(len(groups)), "Pairs"

    def read_times(self, table: pd.DataFrame, time: str) -> None:
        self.times, self.label = (
            Expression.from_column(time).evaluate_numeric(table),
            f"Gap in {time}",
        )

    def classify_pairs(self, members: Array) -> tuple[Array, Sequence[str]]:
        codes, names = bin_values(np.abs(np.subtract(*self.times[members])))
        return codes, names if self.times.any() else ["all"]

    def check_visits(self, times: Array) -> None:
        if duplicate_count := int(
            pd.DataFrame({"group": self.groups, "time": times}).duplicated().sum()
        ):
            raise DataError(
                f"{duplicate_count:,} rows repeat the {self.time!r} of another row in their "
                "cluster. Correct them, or use correlation='exchangeable'."
            )


class Exchangeable(VisitDependence):
    """The feature is 0 for a row with itself, and otherwise 1."""

    def __init__(self, groups: Array, table: pd.DataFrame, time: str | None, lower: int) -> None:
        super().__init__(groups, table, time, lower)
        if time is not None and not is_text(table[time]):
            self.read_times(table, time)

    def compute_features(self, first: Array, second: Array) -> Array:
        return (first != second).astype(float)[:, None]

    def compute_correlations(self, features: Array, x: Array) -> tuple[Array, Array]:
        return 1 + features[:, 0] * (x[0] - 1), features.T


class Autoregressive(VisitDependence):
    """`rho ** gap`. If the gaps are whole numbers and one of them is 1, rho may be negative."""

    def __init__(self, groups: Array, table: pd.DataFrame, time: str | None, lower: int) -> None:
        super().__init__(groups, table, time, lower)
        if time is None:
            raise ModelError("correlation='ar1' needs time=, the column of the times of visits.")
        self.read_times(table, time)
        self.check_visits(self.times)
        order = np.lexsort((self.times, groups))
        gaps = np.diff(self.times[order])[np.diff(groups[order]) == 0]
        self.allows_negative = np.allclose(gaps, gaps.round(), 0, 1e-9) and round(gaps.min()) == 1
        self.median_gap = median_gap = float(np.median(gaps))
        self.summary_suffix = ", per " + (
            "day" if table[time].dtype.kind in "Mm" else f"unit of {time}"
        )
        self.start = np.full(1, 0.3)
        if not self.allows_negative:
            # The coordinate is the log of the time in which the correlation falls by e.
            bounds = np.log(gaps.min() / median_gap / 25), 20.0
            self.blocks = [
                BoundaryAttainingTransform(
                    "rho",
                    (0, 1),
                    bounds,
                    lambda x: np.exp(-np.exp(-x) / median_gap),
                    lambda rho: -np.log(np.abs(np.log(rho)) * median_gap),
                )
            ]

    def compute_features(self, first: Array, second: Array) -> Array:
        gaps = np.abs(self.times[first] - self.times[second])[:, None]
        return gaps.round() if self.allows_negative else gaps

    def compute_correlations(self, features: Array, x: Array) -> tuple[Array, Array]:
        gaps = features[:, 0]
        if self.allows_negative:
            return x[0] ** gaps, (gaps * x[0] ** np.maximum(gaps - 1, 0))[None]
        decay = gaps / self.median_gap * np.exp(-x[0])
        return np.exp(-decay), (decay * np.exp(-decay))[None]


class Unstructured(VisitDependence):
    """One correlation per observed pair of occasions. The feature is its index, or -1."""

    def __init__(self, groups: Array, table: pd.DataFrame, time: str | None, lower: int) -> None:
        super().__init__(groups, table, time, lower)
        if time is None:
            raise ModelError("correlation='unstructured' needs time=, the column of occasions.")
        factor = as_factor(table[time])
        self.codes, count = factor.codes, len(factor.levels)
        if count > MAX_OCCASIONS:
            raise TooLargeError(
                f"{time!r} has {count:,} different values, and an unstructured correlation takes "
                f"at most {MAX_OCCASIONS}. Number the visits, or use correlation='ar1'."
            )
        self.check_visits(self.codes)
        present = np.zeros((groups.max() + 1, count))
        present[groups, self.codes] = 1
        i, j = np.nonzero(np.triu(present.T @ present, 1))
        self.parameter_indices = np.full((count, count), -1)
        self.parameter_indices[i, j] = self.parameter_indices[j, i] = np.arange(len(i))
        separator, levels = "_" * (count > 9), [format_level(level) for level in factor.levels]
        self.blocks = [
            _build_correlation_block(f"rho{a + 1}{separator}{b + 1}", lower)
            for a, b in zip(i, j, strict=True)
        ]
        self.names = [f"{levels[a]}, {levels[b]}" for a, b in zip(i, j, strict=True)]
        self.start, self.label = np.zeros(len(i)), f"Values of {time}"
        self.summary_suffix = f", occasions 1 to {count} being {time} = {', '.join(levels)}"

    def compute_features(self, first: Array, second: Array) -> Array:
        return self.parameter_indices[self.codes[first], self.codes[second]].astype(float)[:, None]

    def compute_correlations(self, features: Array, x: Array) -> tuple[Array, Array]:
        indices = features[:, 0].astype(int)
        return np.append(x, 1)[indices], (indices == np.arange(len(x))[:, None]).astype(float)

    def classify_pairs(self, members: Array) -> tuple[Array, Sequence[str]]:
        return self.compute_features(*members)[:, 0].astype(int), self.names


def _build_correlation_block(name: str, lower: int) -> Block:
    return BoundaryAttainingTransform(
        name, (lower, 1), (lower * MAX_CORRELATION, MAX_CORRELATION), np.asarray, np.asarray
    )


STRUCTURES: dict[str, type[VisitDependence]] = {
    "exchangeable": Exchangeable,
    "ar1": Autoregressive,
    "unstructured": Unstructured,
}
