"""Rebuilding a model from its recipe, to load a saved fit or to refit on other rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from likewise import models
from likewise.api.fitting import model
from likewise.api.recipes import (
    Recipe,
    RecipeKind,
    classify_recipe,
    get_builder_arguments,
    get_formula_options,
)
from likewise.data.archive import read_archive, translate_corruption_errors
from likewise.data.formula.versions import read_formulas
from likewise.data.survey.structure import Survey
from likewise.errors import DataError, ModelError, format_unknown_name
from likewise.inference.fit import Fit
from likewise.inference.model import Model
from likewise.inference.output.deserialization import restore_fit
from likewise.numerics.arrays import Array

#: The others in `models` do the work of fitting.
_BUILDERS = sorted({*models.__all__} - {"efficiency", "find_spots"})


def load(path: str | PathLike[str], function: Callable[..., Any] | None = None) -> Any:
    """Read a saved fit or curve classifier.

    Parameters
    ----------
    path : str or path
        A file written by `Fit.save` or `CurveClassifier.save`.
    function : callable, optional
        The model function, if the fit is of one. A file contains only data, never code.

    Returns
    -------
    Fit or CurveClassifier
        The saved object.

    Examples
    --------
    >>> import likewise as lw
    >>> lw.fit("Reaction ~ Days", lw.dataset("sleepstudy")).save("sleep.lw")
    >>> lw.load("sleep.lw").nobs
    180
    """
    kind, content = read_archive(path)
    with translate_corruption_errors(path):
        if kind == "curve-classifier":
            from likewise.models.applications.curves.classifier import CurveClassifier

            return CurveClassifier.restore(content)
        if kind != "fit":
            raise DataError(f"{path} holds a {kind!r}, not a fit or a curve classifier.")
        if not isinstance(content["table"], pd.DataFrame | None):
            raise TypeError("its data are not a table")
        recipe = read_formulas(content["recipe"], content.get("formula_version", 1))
        return restore_fit(
            _rebuild_model(recipe, _ModelInputs(content["table"], function)), content
        )


def refit_on_common_rows(fits: Mapping[str, Fit]) -> dict[str, Fit]:
    """Refit each model on the rows that all of `fits` use."""
    if any(fit.model.is_partitioned for fit in fits.values()):
        raise DataError("Fits to partitions are not refitted. Drop the incomplete rows first.")
    common_rows = reduce(np.intersect1d, (fit.model.observations.rows for fit in fits.values()))
    if not len(common_rows):
        raise DataError("These fits have no rows in common.")
    refits = {}
    for name, fit in fits.items():
        original, row_mask = fit.model, np.isin(fit.model.observations.rows, common_rows)
        if row_mask.all():
            refits[name] = fit
            continue
        if original.table is None:
            raise DataError(f"{name!r} was not fitted to a table, so it has no rows to drop.")
        rebuilt = _rebuild_model(
            original.make_recipe(),
            _ModelInputs(original.table[row_mask], original.function, row_mask),
        )
        rebuilt.observations = replace(rebuilt.observations, rows=common_rows)
        refits[name] = rebuilt.fit(fit.requested_method, fixed=fit.fixed, seed=fit.seed)
    return refits


@dataclass(frozen=True)
class _ModelInputs:
    """The inputs of a model that its recipe does not contain."""

    table: pd.DataFrame | None
    function: Callable[..., Any] | None
    #: Selects the rows of `table` among those that the recipe's model used.
    row_selection: Array | slice = slice(None)

    def require_function(self) -> Callable[..., Any]:
        if self.function is None:
            raise ModelError(
                "This fit is of a model written as a function, which a file cannot hold. "
                "Load it with likewise.load(path, function)."
            )
        return self.function


def _rebuild_model(recipe: Recipe, inputs: _ModelInputs) -> Model:
    # A string in place of data would be read as a file path.
    for data in (recipe.get("data"), recipe.get("arguments", {}).get("saved_arrays")):
        if not isinstance(data, dict | None) or (recipe.get("bare") and _has_text(data)):
            raise TypeError("its data are not arrays")
    return _LOADERS[classify_recipe(recipe)](recipe, inputs)


def _has_text(data: Any) -> bool:
    return any(isinstance(entry, str) for entry in data.values())


def _load_formula(recipe: Recipe, inputs: _ModelInputs) -> Model:
    return model(str(recipe["formula"]), inputs.table, **get_formula_options(recipe))


def _load_partitioned(recipe: Recipe, inputs: _ModelInputs) -> Model:
    from likewise.models.wrappers.partitioned.model import restore_partitioned_model

    return restore_partitioned_model(partial(_load_formula, recipe, inputs), recipe["partitioned"])


def _load_custom(recipe: Recipe, inputs: _ModelInputs) -> Model:
    from likewise.models.custom import restore_custom_model

    return restore_custom_model(inputs.require_function(), recipe, inputs.table)


def _load_equations(recipe: Recipe, inputs: _ModelInputs) -> Model:
    from likewise.models.wrappers.empirical.function import restore_equations_model

    return restore_equations_model(inputs.require_function(), recipe, inputs.table)


def _load_with_builder(recipe: Recipe, inputs: _ModelInputs) -> Model:
    if recipe["builder"] not in _BUILDERS:
        raise DataError(format_unknown_name("kind of saved model", recipe["builder"], _BUILDERS))
    positional = [inputs.require_function()] if recipe.get("function") else []
    build = getattr(models, recipe["builder"])
    return build(*positional, data=inputs.table, **get_builder_arguments(recipe))


def _load_survey(recipe: Recipe, inputs: _ModelInputs) -> Model:
    from likewise.models.wrappers.survey.build import build_survey_model

    base_model, rows = _load_base_model(recipe, inputs)
    options = {"jackknife": False, **recipe["options"]}
    return build_survey_model(base_model, Survey.from_recipe(recipe["survey"]), rows, **options)


def _load_empirical(recipe: Recipe, inputs: _ModelInputs) -> Model:
    from likewise.models.wrappers.empirical.model import EmpiricalModel

    base_model, rows = _load_base_model(recipe, inputs)
    survey = recipe["survey"] and Survey.from_recipe(recipe["survey"])
    known = {name: values[:, inputs.row_selection] for name, values in recipe["known"].items()}
    return EmpiricalModel(base_model, survey, rows, known, **recipe["options"])


def _load_base_model(recipe: Recipe, inputs: _ModelInputs) -> tuple[Model, Array]:
    """Return the model that a wrapper's recipe wraps, and the indices of its rows."""
    base_model = _rebuild_model(recipe["plain"], inputs)
    rows = recipe["rows"][inputs.row_selection]
    if rows.shape != base_model.observations.rows.shape:
        raise ValueError("its design is of other rows than its model")
    return base_model, rows


_LOADERS: dict[RecipeKind, Callable[[Recipe, _ModelInputs], Model]] = {
    RecipeKind.REGRESSION: _load_formula,
    RecipeKind.MIXED: _load_formula,
    RecipeKind.SURVIVAL: _load_formula,
    RecipeKind.FIELD: _load_formula,
    RecipeKind.AUTO_MODEL: _load_formula,
    RecipeKind.CUSTOM: _load_custom,
    RecipeKind.EQUATIONS: _load_equations,
    RecipeKind.SURVEY: _load_survey,
    RecipeKind.EMPIRICAL: _load_empirical,
    RecipeKind.PARTITIONED: _load_partitioned,
    RecipeKind.BUILDER: _load_with_builder,
}
