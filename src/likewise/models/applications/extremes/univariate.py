"""Independent block maxima with a generalised extreme-value distribution."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from likewise.data.formula.parser import parse_formula, parse_terms
from likewise.data.tables import as_frame, select_complete_rows
from likewise.distributions.families.responses import read_response
from likewise.errors import ModelError
from likewise.inference.description import ModelDescription
from likewise.inference.higher_order.canonical import CanonicalParameter, DirectionalCanonical
from likewise.keywords import check_keywords
from likewise.models.applications.extremes.margins import GevLikelihood, GevRegression
from likewise.models.applications.extremes.maxima import MaximaModel
from likewise.models.formula.nesting import contains_span
from likewise.numerics.arrays import Array
from likewise.numerics.parameters import Parameters


@check_keywords
def gev(formula: str, data: Any, *, scale: str | None = None, shape: str | None = None) -> Gev:
    """Build a generalised extreme-value (GEV) regression for independent block maxima.

    Parameters
    ----------
    formula : str
        The response and the terms of its location, as in `"height ~ year"`.
    data : table
        One row per maximum.
    scale, shape : str, optional
        The terms of the log scale and of the shape, as in `"~ year"`. Constant by default.

    Returns
    -------
    Gev
        A model with `fit()` and `return_level()`.

    Examples
    --------
    >>> station = lw.dataset("swiss_rainfall").query("site == 1")
    >>> fit = lw.models.gev("rain ~ 1", station).fit()
    >>> interval = fit.confint(fit.model.return_level(100))
    """
    table = as_frame(data)
    parsed = parse_formula(formula, list(table))
    if parsed.response is None or parsed.has_latents:
        raise ModelError("gev takes a response and fixed terms, such as 'height ~ 1'.")
    formulas = {
        "location": replace(parsed, response=None),
        "scale": parse_terms("scale", scale, list(table)),
        "shape": parse_terms("shape", shape, list(table)),
    }
    sample = select_complete_rows(
        table, [c for f in (parsed, *formulas.values()) for c in f.columns]
    )
    response = read_response(parsed.response, sample.table, "gev")
    surfaces = GevRegression(formulas, sample.table, response.y)
    recipe = {"builder": "gev", "arguments": {"formula": formula, "scale": scale, "shape": shape}}
    model = Gev(response.name, response.y, sample, surfaces, recipe)
    model.description, model.parameters = parsed.text, Parameters(surfaces.blocks)
    model.summary_metadata = {"Family": "generalised extreme value"}
    return model


class Gev(MaximaModel):
    """Independent maxima from a generalised extreme-value distribution."""

    def likelihood(self, method: str = "auto", seed: int | None = 0) -> GevLikelihood:
        return GevLikelihood(self.build_margins(), self.parameters)

    def draw_gumbel(self, x: Array, n: int, rng: np.random.Generator) -> Array:
        return rng.gumbel(size=(n, self.nobs))

    def find_nesting_constraints(self, other: ModelDescription) -> Mapping[str, float] | None:
        if not (isinstance(other, Gev) and self.gev_regression and other.gev_regression):
            return None
        pairs = zip(self.gev_regression.designs, other.gev_regression.designs, strict=True)
        is_nested = (
            contains_span(large.make_predictor(0), small.make_predictor(0), self.nobs)
            for large, small in pairs
        )
        return {} if self.nobs == other.nobs and all(is_nested) else None

    def build_canonical_parameter(
        self, x: Array, responses: Array | None = None, mean: bool = False
    ) -> CanonicalParameter | None:
        """Return the canonical parameter, with the Gumbel-scale values as pivots."""
        if mean:
            return None
        responses = self.observations.values[None] if responses is None else responses
        transformed = [
            self.build_margins(y).evaluate(point) for point, y in zip(x, responses, strict=True)
        ]
        directions = np.array(
            [-jacobian[0] * np.exp(-values[1]) for values, jacobian in transformed]
        )
        steps = np.full(x.shape, 1e-5)
        return DirectionalCanonical(
            lambda perturbed: self.make_replicate_objective(perturbed, "exact", 0),
            responses,
            1e-5 * directions,
            steps,
        )
