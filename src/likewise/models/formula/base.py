"""The interface through which predictions, means and diagnostics read a formula model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from likewise.inference.model import Model
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.numerics.arrays import Array

if TYPE_CHECKING:
    from likewise.inference.fit import Fit


class LinearPredictorModel(Model):
    """A model with fixed effects.

    A subclass with latent variables overrides `select_fixed_coordinates` and
    `predict_latent_effect`.
    """

    #: The options of `predict` that are forwarded to `predict_latent_effect`.
    latent_options: Sequence[str] = ()

    def __init__(self, fixed: FixedEffectsModel) -> None:
        self.fixed = fixed
        self.description, self.summary_metadata, self.notes = (
            fixed.formula.text,
            fixed.summary_metadata,
            fixed.notes,
        )
        self.observations, self.nobs, self.table = fixed.observations, fixed.nobs, fixed.table
        self.terms, self.aliased = fixed.terms, fixed.aliased
        self.boundary_at_infinity_names = (
            list(fixed.designs["s"].names) if "s" in fixed.designs else []
        )
        if fixed.family.zeros == "inflated" and fixed.designs["z"].names == ["zi:Intercept"]:
            self.boundary_at_infinity_names.append("zi:Intercept")

    def select_fixed_coordinates(self, x: Array) -> Array:
        """Return the entries of the working vector `x` that belong to `self.fixed`."""
        return x[..., : self.fixed.size]

    def predict_latent_effect(
        self, fit: Fit, table: pd.DataFrame, **options: Any
    ) -> tuple[Any, ...]:
        """Return the fields of a `LatentEffect` for `table`, which has all the user's columns.

        `options["errors"]` specifies whether the Jacobians are required.
        """
        return ()

    def compute_small_sample_correction(
        self, fit: Fit, gradient: Array
    ) -> tuple[float, Array | float]:
        """Return the variance multiplier and df for Wald intervals of the rows of `gradient`."""
        return 1.0, fit.likelihood.residual_df if fit.estimates.kind == "weighted" else np.inf
