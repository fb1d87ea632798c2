"""The keyword options of `fit` and `model`, declared once for type checkers and `help`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np
import pandas as pd

# These are not `type` statements, for which `help` would show the name instead of the choices.
Method = Literal[
    "auto",
    "exact",
    "laplace",
    "quadrature",
    "monte-carlo",
    "ep",
    "ep-corrected",
    "vecchia",
    "tapered",
    "pairwise",
    "composite",
    "pseudo-likelihood",
    "empirical",
]
FamilyName = Literal[
    "gaussian",
    "binomial",
    "poisson",
    "negative_binomial",
    "gamma",
    "beta",
    "student_t",
    "ordinal",
    "weibull",
    "cox",
]
LinkName = Literal["identity", "log", "logit", "probit", "cloglog", "cauchit", "sqrt", "inverse"]


class ModelOptions(TypedDict, total=False):
    """Every option of a formula or function model. Each model rejects those it does not take."""

    # Formulas
    family: FamilyName
    link: LinkName
    parameterisation: Literal["ph", "aft"]
    dispersion: str | bool
    zero_inflation: str | bool
    hurdle: str | bool
    frequency_weights: str | np.ndarray | pd.Series
    precision_weights: str | np.ndarray | pd.Series
    keep_zero_trials: bool
    reml: bool
    # Survival models
    ties: Literal["efron", "breslow"]
    timefix: bool
    reference: Literal["auto", "zero", "mean"]
    alias_strata: bool
    frailty: Literal["lognormal", "gamma"]
    truncated: bool
    # Fields and auto-models
    nugget: bool
    neighbours: int
    ordering: Literal["maxmin", "random", "coordinate", "given"]
    cutoff: float | tuple[float, float]
    calibration: Literal["null", "estimate"]
    graph: object
    interior: bool
    given: str
    # Functions
    bounds: Mapping[str, tuple[float | None, float | None]]
    response: str
    # Composite likelihoods
    components: Literal["independence", "pairwise", "blocks", "full"] | Sequence[Sequence[int]]
    weights: object
    replicate: str | bool
    site: str | Sequence[str]
    block: str | int
    simulate: Callable[..., Any]
    variability: Literal["auto", "replicates", "exact", "neighbours", "simulation", "windows"]
    window: float
    # Survey designs and empirical likelihood
    residual_df: float | None
    jackknife: bool
    equations: bool
    known_means: Mapping[str, float | Mapping[Any, float]]
    adjusted: bool
    stratum_shares: bool


class _ModelDefault:
    """Marks an option whose default depends on the kind of model."""

    def __repr__(self) -> str:
        return "..."


def expand_model_options[Function: Callable[..., Any]](function: Function) -> Function:
    """Show each of `ModelOptions` in place of `**options` in the signature of `function`."""
    signature = inspect.signature(function)
    *parameters, _ = signature.parameters.values()
    parameters += [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=_ModelDefault(), annotation=annotation
        )
        for name, annotation in ModelOptions.__annotations__.items()
    ]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function


def copy_parameter_docs(source: Callable[..., Any], target: Callable[..., Any]) -> None:
    """Insert the parameter sections of the docstring of `source` into that of `target`."""
    if source.__doc__ and target.__doc__:  # `python -OO` strips them.
        start, end = "\nParameters\n", "\nReturns\n"
        sections = source.__doc__.partition(start)[2].partition(end)[0]
        target.__doc__ = target.__doc__.replace(end, start + sections + end)
