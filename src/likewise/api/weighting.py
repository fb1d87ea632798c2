"""Building a model under a survey design, by empirical likelihood, or both."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from likewise.api.surveys import Design
from likewise.data.tables import as_frame
from likewise.errors import ModelError, NotApplicableError, check_choice
from likewise.inference.model import Model
from likewise.models.wrappers.empirical.auxiliary_constraints import build_known_mean_constraints
from likewise.models.wrappers.empirical.model import EmpiricalModel
from likewise.models.wrappers.model_types import is_custom_model, is_mixed_model
from likewise.models.wrappers.survey.build import build_survey_model

_DESIGN_OPTIONS = ("residual_df", "stratum_shares", "jackknife")
_EMPIRICAL_OPTIONS = ("known_means", "adjusted", "stratum_shares")


def build_weighted_model(
    build_base_model: Callable[..., Model],
    spec: Any,
    data: Any,
    method: str | None,
    presets: Mapping[str, Any],
    options: dict[str, Any],
) -> Model:
    """Wrap the model from `build_base_model(spec, data, start, options)`."""
    wrapper_options = {
        name: options.pop(name) for name in {*_DESIGN_OPTIONS, *_EMPIRICAL_OPTIONS} & options.keys()
    }
    survey, start = data.survey if isinstance(data, Design) else None, presets["start"]
    if survey is not None:
        if options.get("frequency_weights") is not None:
            raise ModelError("A design holds the weights, so frequency_weights do not apply.")
        domain = survey.rows
        data = data.data if len(domain) == len(data.data) else data.data.iloc[domain]
    is_equations = _is_estimating_function(spec, data, start, method, options, survey is not None)
    is_empirical = is_equations or method == "empirical"
    for name in wrapper_options:
        if name in _DESIGN_OPTIONS and survey is None:
            raise ModelError(f"{name}= applies only when the data are a Design.")
        if name in _EMPIRICAL_OPTIONS and not is_empirical:
            raise ModelError(f"{name}= applies only with method='empirical'.")

    if is_equations:
        from likewise.models.wrappers.empirical.function import EstimatingEquationsModel

        base_model: Any = EstimatingEquationsModel(spec, data, start=start, **options)
    else:
        base_model = build_base_model(spec, data, start, options)
        if is_empirical and is_custom_model(base_model):
            base_model = base_model.rescale_from_pilot(start or {}, {})
    if "jackknife" in wrapper_options and (is_empirical or not is_mixed_model(base_model)):
        raise ModelError(
            "jackknife= applies only to a model with grouping terms. For other models give the "
            "design replicates='jackknife'."
        )
    used_rows = rows = base_model.observations.rows
    if survey is not None:
        if base_model.table is None:
            raise NotApplicableError("Under a design, a function gives one term for each row.")
        rows = domain[used_rows]
    if not is_empirical:
        return (
            base_model
            if survey is None
            else build_survey_model(base_model, survey, rows, **wrapper_options)
        )
    if (means := wrapper_options.pop("known_means", None)) is not None:
        wrapper_options["known"] = build_known_mean_constraints(as_frame(data), used_rows, means)
    # Pseudo-empirical likelihood is referred to chi-square, and other survey fits to F.
    wrapper_options.setdefault("residual_df", np.inf if method == "empirical" else None)
    wrapper_options.setdefault("stratum_shares", method == "empirical")
    return EmpiricalModel(base_model, survey, rows, **wrapper_options)


def _is_estimating_function(
    spec: Any, data: Any, start: Any, method: str | None, options: dict[str, Any], has_design: bool
) -> bool:
    """Return whether `spec` gives estimating equations, and pop `equations` from `options`.

    By default it does with method="empirical", or under a design if its result has columns.
    """
    requested = options.pop("equations", None)
    check_choice("value of equations", requested, [None, False, True])
    if isinstance(spec, str):
        if requested:
            raise ModelError("equations=True is for a function of (params, data), not a formula.")
        return False
    if requested is not None:
        return requested
    from likewise.models.custom.build import takes_params
    from likewise.models.wrappers.empirical.function import BoundFunction

    names = getattr(data, "columns", data if isinstance(data, Mapping) else ())
    if not takes_params(spec, dict.fromkeys(names), start):
        return False
    return method == "empirical" or (has_design and BoundFunction(spec, data, start).has_columns)
