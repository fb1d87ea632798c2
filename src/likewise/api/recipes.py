"""Recipes, the plain data from which a model is rebuilt: their kinds and default options."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from likewise.data.formula.parser import parse_formula
from likewise.errors import DataError, format_unknown_name

type Recipe = Mapping[str, Any]

_COX_OPTIONS = {"ties": "breslow", "timefix": False, "reference": "zero", "alias_strata": False}


class RecipeKind(StrEnum):
    """The kind of model in a recipe. All but the last two are values of its "kind" key."""

    REGRESSION = "regression"
    MIXED = "mixed"
    SURVIVAL = "survival"
    FIELD = "field"
    AUTO_MODEL = "auto-model"
    CUSTOM = "written"
    EQUATIONS = "equations"
    SURVEY = "survey"
    EMPIRICAL = "empirical"
    PARTITIONED = "partitioned"
    BUILDER = "builder"


def classify_recipe(recipe: Recipe) -> RecipeKind:
    """Return the kind of `recipe`.

    The file format marks two kinds by a key: a partitioned model adds "partitioned" to the recipe
    of its pilot model, and "builder" names a function of `likewise.models`.
    """
    for kind in (RecipeKind.PARTITIONED, RecipeKind.BUILDER):
        if kind in recipe:
            return kind
    if recipe["kind"] not in list(RecipeKind):
        raise DataError(format_unknown_name("kind of saved model", recipe["kind"], RecipeKind))
    return RecipeKind(recipe["kind"])


def get_builder_arguments(recipe: Recipe) -> dict[str, Any]:
    """Return the arguments of a builder, with each absent one at its default in version 0.1.0."""
    defaults = {"method": "pairwise"} if recipe["builder"] == "marginal" else {}
    return {**defaults, **recipe["arguments"]}


def get_formula_options(recipe: Recipe) -> dict[str, Any]:
    """Return the options of a formula, with each absent one at its default in version 0.1.0."""
    options = recipe["options"]
    family = options.get("family")
    defaults = dict(_COX_OPTIONS) if family == "cox" else {}
    if family in ("cox", "weibull") and parse_formula(str(recipe["formula"])).groups:
        defaults["truncated"] = False
    if family == "binomial" and "cbind" in str(recipe["formula"]):
        # Later versions drop rows with no trials before saving, so this changes nothing for them.
        defaults["keep_zero_trials"] = True
    if recipe["kind"] == RecipeKind.FIELD:
        defaults["calibration"] = "estimate"
    return {**defaults, **options}
