"""Family-specific diagnostics: simulated count statistics and survival curves."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from likewise.data.formula.records import list_columns
from likewise.data.tables import as_frame
from likewise.models.formula.base import LinearPredictorModel
from likewise.numerics.parallel import make_rng

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from likewise.inference.fit import Fit

_SIMULATION_COUNT = 199


def simulate_count_statistics(
    model: LinearPredictorModel, fit: Fit, seed: int | None
) -> pd.DataFrame:
    """Tabulate statistics that detect a misspecified count family, with simulated quantiles."""
    simulated = model.simulate(fit.x, _SIMULATION_COUNT, make_rng(seed, *b"counts"))
    counts = np.vstack([model.fixed.expand_frequencies().response.y, simulated])
    statistics = {"zeros": (counts == 0).sum(1), "sd": counts.std(1), "largest": counts.max(1)}
    rows = {k: [v[0], *np.quantile(v[1:], [0.025, 0.5, 0.975])] for k, v in statistics.items()}
    return pd.DataFrame.from_dict(rows, "index", float, ["observed", "2.5%", "median", "97.5%"])


def plot_survival(model: LinearPredictorModel, fit: Fit, data: Any = None) -> Figure:
    """Plot population survival for the rows of `data`, or for representative fitted rows."""
    from likewise.report.plots.survival import plot_survival_curves

    fixed, formula = model.fixed, model.fixed.formula
    columns = fixed.columns
    columns = list(dict.fromkeys([*columns, *list_columns(formula.strata)]))
    if data is None:
        # With at most 8 distinct covariate rows, such as trial arms, plot a curve for each.
        data = fixed.table[columns].drop_duplicates() if columns else fixed.table.iloc[:1]
        if len(data) > 8:
            order = np.argsort(
                fixed.mean.values(model.select_fixed_coordinates(fit.x)), kind="stable"
            )
            representative_rows = order[(np.array([0.1, 0.5, 0.9]) * len(order)).astype(int)]
            data = fixed.table.iloc[representative_rows][columns].drop_duplicates()
        else:
            data = data.sort_values(columns)
    data, times = as_frame(data), np.linspace(0, fixed.response.y.max(), 201)[1:]
    options = {"effects": "average"} if formula.groups and not formula.fields else {}
    curves = fit.predict(data, above=times, **options).to_numpy()
    return plot_survival_curves(data[columns], times, curves, fixed.family.name == "cox")
