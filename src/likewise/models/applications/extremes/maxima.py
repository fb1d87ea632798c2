"""The base of block-maxima models: margins and return levels."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from likewise.data.tables import Sample, as_frame, select_complete_rows
from likewise.errors import DataError, ModelError, check_choice, check_options
from likewise.inference.methods import Method
from likewise.inference.model import Model, Observations
from likewise.inference.quantities import Quantity
from likewise.likelihoods.composite.margins import Margins
from likewise.models.applications.extremes.margins import GevRegression, from_gumbel
from likewise.numerics.arrays import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from likewise.inference.fit import Fit


class MaximaModel(Model):
    """Block maxima with GEV margins, or on the unit Frechet scale if there is no regression."""

    def __init__(
        self,
        name: str,
        y: Array,
        sample: Sample,
        regression: GevRegression | None,
        recipe: dict[str, Any],
    ) -> None:
        self.gev_regression, self._recipe = regression, recipe
        self.table, self.notes, self.nobs = sample.table, list(sample.notes), len(y)
        self.observations = Observations(name, y, sample.rows)
        if regression:
            self.terms, self.aliased = regression.terms, regression.aliased

    def build_margins(self, y: Array | None = None) -> Margins:
        y = self.observations.values if y is None else y
        if self.gev_regression:
            return self.gev_regression.build_margins(y)
        return Margins.from_fixed_values(np.array([np.log(y), -np.log(y)]))

    @abstractmethod
    def draw_gumbel(self, x: Array, n: int, rng: np.random.Generator) -> Array: ...

    def simulate(self, x: Array, n: int, rng: np.random.Generator) -> Array:
        gumbel = self.draw_gumbel(x, n, rng)
        return self.gev_regression.values(x, gumbel) if self.gev_regression else np.exp(gumbel)

    def with_response(self, response: Array) -> Self:
        other = copy(self)
        other.observations = replace(self.observations, values=response)
        return other

    def transform_to_gumbel(self, x: Array) -> Array:
        """Return the response on the standard Gumbel scale."""
        with np.errstate(all="ignore"):
            return self.build_margins().evaluate(x).values[0]

    def compute_cdf_bounds(self, x: Array) -> tuple[Array, Array]:
        cdf = np.exp(-np.exp(-self.transform_to_gumbel(x)))
        return cdf, cdf

    def get_warnings(self, x: Array) -> list[str]:
        return self.gev_regression.get_warnings(x) if self.gev_regression else []

    def return_level(self, period: float, at: Any = None) -> Quantity:
        """Return the level exceeded once in `period` blocks, for `confint`, `test` or `profile`.

        `at` gives the covariates of one row, if the margins have any.
        """
        levels = self._build_return_levels(period, as_frame({"row": 0} if at is None else at))
        if len(levels) != 1:
            raise DataError("at= must give the covariates of one row. For many, use predict.")
        return levels[0]

    def predict(self, fit: Fit, data: Any, **options: Any) -> pd.Series | pd.DataFrame:
        """Predict return levels. The default `period` of 2 gives the median."""
        check_options(options, ("period", "interval", "level", "method"), "option of predict")
        period, interval = options.pop("period", 2), options.pop("interval", None)
        table = self.table if data is None else as_frame(data)
        assert table is not None
        sample = select_complete_rows(table, self._get_gev_regression().columns)
        design, offset = self._get_gev_regression().build_design(sample.table)
        predictors = offset + fit.x[: design.shape[1]] @ design
        frame = pd.DataFrame(
            {"estimate": from_gumbel(_compute_reduced_variate(period), predictors)[0]}
        )
        if interval is not None or options:
            check_choice("interval", interval or "confidence", ["confidence"])
            estimable = np.flatnonzero(frame["estimate"].notna())
            row_hashes = pd.util.hash_pandas_object(
                sample.table.iloc[estimable].assign(row=0), index=False
            )
            _, first, codes = np.unique(row_hashes, return_index=True, return_inverse=True)
            levels = self._build_return_levels(period, sample.table.iloc[estimable[first]])
            bounds = fit.confint(levels, **options)[["lower", "upper"]]
            intervals = pd.concat([fit.estimate(levels)["se"], bounds], axis=1)
            frame = frame.join(intervals.iloc[codes].set_axis(estimable))
        frame = sample.align_to_input(frame, table)
        return frame["estimate"] if frame.shape[1] == 1 else frame

    def get_plot_functions(self) -> Mapping[str, Callable[[Fit], Figure]]:
        return {"return levels": _plot_return_levels} if self.gev_regression else {}

    def make_recipe(self) -> dict[str, Any]:
        return self._recipe

    def _get_gev_regression(self) -> GevRegression:
        return self.gev_regression or self.raise_unsupported("GEV margins (margins='gev')")

    def _build_return_levels(self, period: float, table: pd.DataFrame) -> list[Quantity]:
        reduced_variate, regression = _compute_reduced_variate(period), self._get_gev_regression()
        designs, offsets = regression.build_design(
            select_complete_rows(table, regression.columns).table
        )

        def level(design: Array, offset: Array) -> Quantity:
            design = np.pad(design, [(0, 0), (0, self.parameters.size - regression.size)])
            return Quantity(
                f"return level ({period:g})",
                lambda x: float(from_gumbel(reduced_variate, offset + design @ x)[0]),
                lambda x: from_gumbel(reduced_variate, offset + design @ x)[1] @ design,
            )

        return list(map(level, np.moveaxis(designs, -1, 0), offsets.T, strict=True))


def _compute_reduced_variate(period: Any) -> float:
    if not isinstance(period, int | float | np.number) or not 1 < period < np.inf:
        raise ModelError(f"period must be a number of blocks above 1, not {period!r}.")
    return float(-np.log(-np.log1p(-1 / period)))


def _plot_return_levels(fit: Fit, at: Any = None) -> Figure:
    """Plot return levels at the covariates `at`, by default those of the last row.

    The observations are transformed to the same covariates through the Gumbel scale.
    """
    from likewise.report.plots.dependence import plot_return_levels

    model = fit.model
    assert isinstance(model, MaximaModel)
    assert model.table is not None
    row = model.table.tail(1) if at is None else as_frame(at)
    periods = np.geomspace(1.2, max(1000, 2 * model.nobs), 9)
    levels = [model.return_level(period, row) for period in periods]
    method: Method = "wald" if fit.likelihood.is_expensive else "profile"
    curve = fit.confint(levels, method=method).assign(estimate=[t.value(fit.x) for t in levels])
    design, offset = model._get_gev_regression().build_design(row)
    observed = from_gumbel(
        model.transform_to_gumbel(fit.x), offset + fit.x[: design.shape[1]] @ design
    )[0]
    return plot_return_levels(curve.set_axis(periods), observed, model.observations.name, method)
