"""The full comparison of one curve's classes, with calibrated probabilities."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from likewise.inference.comparison.result import Comparison
from likewise.models.applications.curves.curve_batch import CurveBatch
from likewise.models.applications.curves.integrands import CurveIntegrands
from likewise.models.applications.curves.scoring import (
    MAX_RHAT,
    MIN_PROBABILITY,
    compare_classes,
    screen_classes,
)
from likewise.models.applications.curves.training import TrainedState
from likewise.report.summary import Summary

_COLUMN_FORMATS = {
    "wins": "d",
    "prior": "#.3g",
    "log_ratio": ".2f",
    "se": ".2f",
    "unwarped": ".3f",
    "tempered": ".3f",
    "probability": ".4f",
    "rhat": ".2f",
    "ess": ".0f",
}


@dataclass(repr=False, eq=False, kw_only=True)
class CurveComparison(Comparison):
    """A comparison in which `probability` is proportional to `prior * exp(tempered)`."""

    #: The divisor that is applied to the column `log_ratio` in the column `tempered`.
    temperature: float
    uses_duration: bool

    def find_contenders(self) -> list[Any]:
        """Return the classes that were bridged, which include all that could matter."""
        return self.order if self.diagnostics is None else self.diagnostics.index.tolist()

    def summary(self) -> Summary:
        table = self.table.copy()
        metadata = {
            "Best": "none" if self.best is None else str(self.best),
            "prior": "from the class sizes" + " and the curve's duration" * self.uses_duration,
            "log_ratio": "log likelihood ratio to the best class; se is its Monte Carlo error",
        }
        formula = f"log_ratio / {self.temperature:.3g}"
        if "unwarped" in table:
            metadata["unwarped"] = "calibrated log odds from discriminant analysis with no warp"
            formula += " + unwarped"
        metadata["tempered"] = f"{formula}, as raw ratios overstate the evidence"
        metadata[""] = "(the divisor is fitted to held-out training curves)"
        metadata["probability"] = "prior x exp(tempered), scaled to sum to 1"
        if self.diagnostics is not None:
            for name in ("rhat", "ess"):
                table[name] = self.diagnostics[name].reindex(table.index)
            metadata["rhat, ess"] = f"mixing of the chains (aim: rhat <= {MAX_RHAT})"
            if table["rhat"].isna().any():
                metadata["rhat, ess"] += f"; - if probability < {MIN_PROBABILITY}"
        columns = {
            name: ["-" if pd.isna(value) else format(value, spec) for value in table[name]]
            for name, spec in _COLUMN_FORMATS.items()
            if name in table
        }
        tables = {"": pd.DataFrame(columns, table.index.rename("class")), **self.extra_tables}
        return Summary(f"Comparison of {len(table)} classes", metadata, tables, self.notes)


def compare_curve(
    trained: TrainedState,
    curve: CurveBatch,
    names: list[Any],
    method: str,
    tol: float,
    seed: int | None,
) -> CurveComparison:
    """Compare the classes `names` for one `curve`, which is in standardised units."""
    classes, temperature = np.arange(len(names)), trained.temperature
    pairs = CurveIntegrands(trained.model, curve.take(np.zeros_like(classes)), classes)
    pairs.initial_latents = screen_classes(trained.model, curve, classes[None], seed).latents[0]
    log_prior, offsets = trained.compute_log_prior(curve)[0], trained.compute_offsets(curve)[0]
    # Ranking by likelihood with these weights is ranking by calibrated probability.
    weights = np.exp(np.maximum(temperature * (offsets - offsets.max()), -700))
    prior = dict(zip(names, weights, strict=True))
    constant = -float(curve.is_observed.sum(0) @ np.log(trained.units.scale))
    result = compare_classes(pairs, prior, constant, method, tol, seed, temperature)
    rows = [names.index(name) for name in result.order]
    table = result.table.drop(columns=["prior", "probability"], errors="ignore")
    table["prior"] = np.exp(log_prior[rows])
    if trained.unwarped:
        scores = (offsets - log_prior)[rows]
        table["unwarped"] = scores - scores[0]
    table["tempered"] = table["log_ratio"] / temperature + table.get("unwarped", 0)
    table["probability"] = softmax(log_prior[rows] + table["tempered"].to_numpy())
    return CurveComparison(
        **vars(result) | {"table": table},
        temperature=temperature,
        uses_duration=trained.durations is not None,
    )
