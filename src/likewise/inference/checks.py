"""Goodness-of-fit tables."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from likewise.errors import NotApplicableError, TooLargeError
from likewise.inference.fitted import FitState
from likewise.inference.residuals import draw_representative_residuals
from likewise.report.summary import Reportable, Summary


@dataclass(frozen=True, repr=False)
class Checks(Reportable):
    """Goodness-of-fit tables by caption, with notes on the checks that did not apply."""

    description: str
    tables: dict[str, pd.DataFrame]
    notes: list[str]

    def summary(self) -> Summary:
        return Summary(f"Checks of {self.description}", tables=self.tables, notes=self.notes)


def run_checks(fit: FitState, seed: int | None) -> Checks:
    """Run every check that applies. If the model's checks raise, the message becomes a note."""
    tables, notes = {}, []
    with suppress(NotApplicableError, TooLargeError):
        residuals = pd.Series(draw_representative_residuals(fit, seed)[0]).dropna()
        observed = [residuals.mean(), residuals.std(), np.mean(residuals.abs() > 1.96)]
        rows = {"these data": np.round(observed, 3), "a right model": [0.0, 1.0, 0.05]}
        tables["Quantile residuals"] = pd.DataFrame.from_dict(
            rows, "index", columns=["mean", "sd", "share beyond 1.96"]
        )
    try:
        tables |= fit.model.compute_check_tables(fit, seed)
    except (NotApplicableError, TooLargeError) as error:
        notes.append(str(error))
    if not tables:
        fit.model.raise_unsupported("a distribution function")
    return Checks(fit.model.description, tables, notes)
