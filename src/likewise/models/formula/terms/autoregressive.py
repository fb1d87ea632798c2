"""`ar1(time | g)`: a stationary first-order autoregression within each group."""

from typing import Any

import numpy as np
import pandas as pd

from likewise.data.formula.factors import Factor
from likewise.data.formula.matrices import encode_groups
from likewise.data.formula.records import Autoregression, format_term_label, list_columns
from likewise.errors import DataError
from likewise.likelihoods.latent_terms import SeriesTerm, TermPosterior
from likewise.models.formula.terms.covariance_transforms import BoundaryAttainingTransform
from likewise.numerics.arrays import Array
from likewise.numerics.parameters import Bounded


class AutoregressiveTerm(SeriesTerm):
    """One latent for each time in each group, with correlation `rho ** gap` between two.

    Latents are numbered by group and then by time. With whole-number times `rho` may be negative.
    """

    def __init__(
        self, record: Autoregression, table: pd.DataFrame, unit: float, max_sd: float = np.inf
    ) -> None:
        self.label, self.grouping, self.time = record.label, record.factors, record.time
        single_group = Factor(np.zeros(len(table), np.intp), ("all",))
        self.factor = encode_groups(self.grouping, table) if self.grouping else single_group
        self._is_monthly = (
            _are_monthly(self.time.evaluate_numeric(table)) if self._has_dates(table) else False
        )
        self._step = 1.0
        times = self._read_times(table)
        order = np.lexsort((times, self.factor.codes))
        group, times = self.factor.codes[order], times[order]
        is_new = np.append(True, (np.diff(group) != 0) | (np.diff(times) != 0))
        self.codes = np.empty(len(table), np.intp)
        self.codes[order] = np.cumsum(is_new) - 1
        self._group, self._latent_times, self.count = (
            group[is_new],
            times[is_new],
            int(is_new.sum()),
        )
        self._labels = self._get_time_labels(table)[order[is_new]]
        self.linked_indices = np.flatnonzero(np.diff(self._group) == 0) + 1
        self.gaps = (
            self._latent_times[self.linked_indices] - self._latent_times[self.linked_indices - 1]
        )
        if not len(self.gaps):
            raise DataError(f"{self.label} needs at least two different times in some group.")
        self.time_unit = self._choose_step(self._has_dates(table))
        self.allows_negative_correlation = _are_integers(self.gaps) and round(self.gaps.min()) == 1
        self._median_gap = float(np.median(self.gaps))
        self.effects, self.basis = [f"ar1({self.time.label})"], np.array([[unit]])
        self.design, self.root_indices = np.full((len(table), 1), unit), (np.zeros(1, int),) * 2
        name = (
            f"{self.effects[0]}|{format_term_label(self.grouping)}"
            if self.grouping
            else self.effects[0]
        )
        self.blocks = [
            Bounded(f"sd({name})", 0, max_sd, unit),
            self._make_rho_transform(f"rho({name})"),
        ]

    def _has_dates(self, table: pd.DataFrame) -> bool:
        return self.time.label in table and table[self.time.label].dtype.kind in "MmO"

    def _get_time_labels(self, table: pd.DataFrame) -> Array:
        is_column = self.time.label in table
        return table[self.time.label].to_numpy() if is_column else self.time.evaluate_numeric(table)

    def _read_times(self, table: pd.DataFrame) -> Array:
        times = self.time.evaluate_numeric(table)
        if self._is_monthly:
            return _to_dates(times).astype("datetime64[M]").astype(float)
        return times / self._step

    def _choose_step(self, has_dates: bool) -> str:
        """Set the time step and return its name: a regular calendar's interval, or else a day."""
        if not has_dates:
            return f"unit of {self.time.label}"
        if self._is_monthly:
            return "month"
        if _are_integers(self.gaps / self.gaps.min()):
            self._step = float(self.gaps.min())
            self.gaps, self._latent_times = (
                np.round(self.gaps / self._step),
                self._latent_times / self._step,
            )
        return "day" if self._step == 1 else f"{self._step:.4g} days"

    def _make_rho_transform(self, name: str) -> BoundaryAttainingTransform:
        if self.allows_negative_correlation:
            return BoundaryAttainingTransform(name, (-1, 1), (-8, 8), np.tanh, np.arctanh)
        median_gap, log_min_gap = self._median_gap, np.log(self.gaps.min() / self._median_gap)
        return BoundaryAttainingTransform(
            name,
            (0, 1),
            (log_min_gap - 3, max(15 + log_min_gap, 5)),
            lambda x: np.exp(-np.exp(-x) / median_gap),
            lambda rho: -np.log(np.abs(np.log(rho)) * median_gap),
        )

    def make_start(self, sds: Array) -> Array:
        return np.array(
            [
                sds[0],
                np.arctanh(0.5 ** (1 / self._median_gap))
                if self.allows_negative_correlation
                else 0.4,
            ]
        )

    def compute_correlations(self, x: Array, gaps: Array) -> tuple[Array, Array]:
        if not self.allows_negative_correlation:
            decay = gaps * np.exp(-x[1]) / self._median_gap
            return np.exp(-decay), decay * np.exp(-decay)
        rho, steps = np.tanh(x[1]), np.round(gaps)
        sign = np.where(steps % 2, np.sign(rho), 1)
        return sign * abs(rho) ** gaps, steps * rho ** np.maximum(steps - 1, 0) * (1 - rho**2)

    def encode_groups(self, table: pd.DataFrame) -> Array:
        return super().encode_groups(table) if self.grouping else np.zeros(len(table), np.intp)

    def build_design(self, table: pd.DataFrame) -> Array:
        return np.full((len(table), 1), self.basis[0, 0])

    @property
    def columns(self) -> list[str]:
        return list_columns([*self.grouping, self.time])

    def locate(self, table: pd.DataFrame) -> tuple[Array, Array, Array]:
        """Return the nearest latents before and after each row, whether they are in its group, and
        the gaps to them. By the Markov property, no other latent affects the row.
        """
        group, times = self.encode_groups(table), self._read_times(table)
        after = np.searchsorted(
            self._group + 1j * self._latent_times, group + 1j * times, side="right"
        )
        adjacent = np.stack([after - 1, after])
        levels = np.clip(adjacent, 0, self.count - 1)
        is_in_group = (adjacent == levels) & (self._group[levels] == group)
        return levels, is_in_group, np.abs(times - self._latent_times[levels])

    def compute_prediction_weights(self, x: Array, located: Any) -> tuple[Array, Array, Array]:
        levels, is_in_group, gaps = located
        phi = is_in_group * self.compute_correlations(x, gaps)[0]
        innovation_variances, denominator = 1 - phi**2, 1 - phi.prod(axis=0) ** 2
        return (
            levels,
            phi * innovation_variances[::-1] / denominator,
            innovation_variances.prod(axis=0) / denominator,
        )

    def tabulate_effects(self, x: Array, posterior: TermPosterior) -> pd.DataFrame:
        return super().tabulate_effects(x, posterior).assign(time=self._labels)


def _are_integers(values: Array) -> bool:
    return bool(np.abs(values - np.round(values)).max() < 1e-5)


def _to_dates(times: Array) -> Array:
    return np.floor(times).astype(np.int64).astype("datetime64[D]")


def _are_monthly(times: Array) -> bool:
    """Return whether `times` all fall on one day of the month, or all on its last day."""
    days = [_to_dates(times + shift) for shift in (0, 1)]
    return _are_integers(times) and any(
        np.ptp((d - d.astype("datetime64[M]")).astype(int)) == 0 for d in days
    )
