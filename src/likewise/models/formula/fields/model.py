"""Fitting, prediction, simulation and nesting for formula models with a field."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from likewise.errors import DataError
from likewise.inference.description import ModelDescription
from likewise.inference.quantities import resolve_constraints
from likewise.likelihoods.gaussian_process.covariance_roots import (
    draw_fields,
)
from likewise.likelihoods.independent.observations import is_noiseless
from likewise.models.formula.fields import prediction
from likewise.models.formula.fields.base import FieldModelBase
from likewise.models.formula.fields.duplicate_rows import drop_duplicate_rows
from likewise.models.formula.fields.options import FieldOptions
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.models.formula.model import Regression
from likewise.models.formula.nesting import find_nesting_constraints
from likewise.models.formula.row_predictions import LatentEffect
from likewise.numerics.arrays import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from likewise.inference.fit import Fit

#: On a ridge, a field must raise the log-likelihood by this much to be preferred to none.
_TIE_TOLERANCE = 4e-3


class FieldModel(FieldModelBase):
    """The `Model` interface of a formula with a field, for any response family."""

    #: Builds the model for other rows, for which another subclass may be appropriate.
    build_model: Callable[[FixedEffectsModel, FieldOptions], FieldModel]

    def fit(self, method: str | None = None, **options: Any) -> Fit:
        fixed, constraints = self.fixed, self._merge_fit_defaults("fixed", options.get("fixed"))
        design = fixed.designs["e"]
        estimates_nugget = "sigma" in self.parameters.names and not constraints.get("sigma")
        if estimates_nugget and (deduplicated := drop_duplicate_rows(fixed, self.covariance)):
            model = self.build_model(deduplicated, self.options)
            model.fit_defaults = self.fit_defaults
            return model.fit(method, **options)
        if "sd(field)" not in constraints and (cause := self.original_fixed.describe_exact_fit()):
            raise DataError(
                f"{cause} ({self.nobs:,} rows, {len(design.names)} "
                "coefficients), so there is no field left to estimate."
            )
        return self._resolve_tie(super().fit(method, **options))

    def _resolve_tie(self, fit: Fit) -> Fit:
        """Return the fit at sd(field) = 0 if that is as likely as `fit`.

        A field whose range tends to 0 duplicates the noise, so the optimiser ends at an arbitrary
        point of a ridge.
        """
        if fit.status == "ok" and not self.get_warnings(fit.x):
            return fit
        if "sd(field)" in fit.fixed or not fit.params["sd(field)"] > 0 or self.field_term.null:
            return fit
        maximum = fit.maximum
        null = maximum.maximize_under(
            resolve_constraints(self, "sd(field)", fit.x), thorough=False
        ).point
        if not (null.converged and null.value > fit.loglik - _TIE_TOLERANCE):
            return fit
        maximum = replace(maximum, point=null)
        return type(fit).from_maximum(self, maximum, fit.fixed, fit.requested_method, fit.seed)

    def predict(self, fit: Fit, data: Any, **options: Any) -> pd.Series | pd.DataFrame:
        return prediction.predict(self, fit, data, **options)

    def predict_latent_effect(self, fit: Fit, table: pd.DataFrame, **options: Any) -> LatentEffect:
        return prediction.predict_field_effect(self, fit, table, **options)

    def predict_latent(self, fit: Fit) -> pd.DataFrame:
        return prediction.tabulate_latents(self, fit)

    def simulate(self, x: Array, n: int, rng: np.random.Generator) -> Array:
        covariance_x = x[self.covariance_slice]
        fields = draw_fields(
            self.build_covariance_root(covariance_x),
            self.covariance,
            covariance_x,
            n,
            rng,
            self.support_index,
        )
        return self.draw_responses(self.fixed, x, fields.T, rng)

    def with_response(self, response: Array) -> Self:
        other = copy(self)
        other.fixed = self.fixed.with_response(response)
        other.observations, other._cached_starts, other._posteriors = (
            other.fixed.observations,
            None,
            {},
        )
        return other

    def find_nesting_constraints(self, other: ModelDescription) -> Mapping[str, float] | None:
        """Return constraints if `other` only omits fixed terms, groups, the nugget or the field."""
        if not isinstance(other, FieldModel):
            return self._find_null_without_field(other)
        field, other_field = (model.fixed.formula.fields[0] for model in (self, other))
        constraints = find_nesting_constraints(self.fixed, other.fixed)
        same_sites = np.array_equal(self.space.points, other.space.points)
        if constraints is None or not same_sites or field.options != other_field.options:
            return None
        names, other_names = self.covariance.parameters.names, other.covariance.parameters.names
        if not set(other_names) <= set(names):
            return None
        absent = [name for name in names if name not in other_names and not name.startswith("cor(")]
        return constraints | dict.fromkeys(absent, 0.0)

    def _find_null_without_field(self, other: ModelDescription) -> Mapping[str, float] | None:
        from likewise.models.formula.mixed.model import MixedModel
        from likewise.models.formula.terms.nesting import find_boundary_constraints

        if not isinstance(other, Regression | MixedModel):
            return None
        terms = other.structure.terms if isinstance(other, MixedModel) else []
        families = find_nesting_constraints(self.original_fixed, other.fixed)
        groups = find_boundary_constraints([group.term for group in self.covariance.groups], terms)
        if families is None or groups is None:
            return None
        return families | groups | dict.fromkeys(self.field_term.parameters, self.field_term.null)

    def describe_scale_limit(self, x: Array, held: Array) -> str | None:
        """Return a note if only the bound on sd(field) sets the scale of the coefficients."""
        index = self.parameters.index("sd(field)")
        if held[index] or not is_noiseless(self.fixed, self.parameters.to_natural(x)[index]):
            return None
        return (
            "The outcomes fit best as the field cut at a threshold, with no noise: sd(field) and "
            "the coefficients grow together, so they have no standard errors. Their ratios, "
            "predictions, profile intervals and ratio tests still hold. To set their scale, hold "
            "sd(field) with fixed=."
        )

    def get_warnings(self, x: Array) -> list[str]:
        values = dict(zip(self.parameters.names, self.parameters.to_natural(x), strict=True))
        notes = []
        for name, (spacing, diameter) in self.covariance.kernel.extents.items():
            if values["sd(field)"] > 0 and values[name] > diameter:
                notes.append(
                    f"The {name} is longer than the {diameter:.3g} that the data span, so they "
                    "cannot determine it apart from sd(field). Predictions near the data are "
                    "little affected. Use its profile interval, or add a trend."
                )
            elif values["sd(field)"] > 0 and values[name] < spacing / 4:
                notes.append(
                    f"The {name} is far below the usual {spacing:.3g} between neighbours, so the "
                    "data can hardly tell the field from noise. Use its profile interval."
                )
        return notes

    def get_plot_functions(self) -> Mapping[str, Callable[..., Figure]]:
        from likewise.models.formula.fields import plot_data

        return {
            "map": plot_data.plot_map,
            "variogram": plot_data.plot_variogram,
            "leave-one-out": plot_data.plot_leave_one_out,
            **super().get_plot_functions(),
        }

    def make_recipe(self) -> dict[str, Any]:
        recipe = self.original_fixed.get_recipe()
        options = {"calibration": "null", **recipe["options"], **self.options.get_specified()}
        return {"kind": "field", **recipe, "options": options}
