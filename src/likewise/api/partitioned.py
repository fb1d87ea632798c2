"""Models for a Dask data frame or a directory of Parquet files."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from likewise.api.surveys import (
    PARTITIONED_SCOPE,
    Design,
    PartitionedDesign,
    find_mentioned_columns,
)
from likewise.data.formula.parser import parse_formula
from likewise.data.formula.records import Formula
from likewise.data.formula.roles import check_numeric_text
from likewise.data.partitions import sources
from likewise.data.tables import select_columns
from likewise.inference.model import Model
from likewise.models.formula import specification
from likewise.models.wrappers.partitioned.build import (
    build_partitioned_model,
    find_outermost_factors,
)
from likewise.models.wrappers.partitioned.model import METHODS

_METHODS = (None, "auto", *METHODS)


def build_model_from_partitions(
    build_model: Callable[..., Model], spec: Any, data: Any, method: Any, options: Mapping[str, Any]
) -> Model:
    """Return a partitioned model, or an in-memory one if the table is small or not separable.

    build_model(data, **options)` builds the in-memory model.
    """
    design = data if isinstance(data, PartitionedDesign) else None
    frame = design.frame if design else sources.open_partitioned_table(data)
    formula = parse_formula(spec, list(frame.columns)) if isinstance(spec, str) else None
    if formula and frame is data:
        check_numeric_text(formula, frame)
    is_small = design is None and not sources.is_large(frame)
    if formula and not is_small and method in _METHODS and _is_separable(formula, options, design):
        model_options = {k: v for k, v in options.items() if not (design and k == "residual_df")}
        survey = (design.sampling, design.domain, options.get("residual_df")) if design else ()
        return build_partitioned_model(
            formula, frame, model_options, partial(build_model, **model_options), *survey
        )
    names = (
        list(frame.columns)
        if is_small or not formula
        else [*formula.columns, *find_mentioned_columns(frame, options)]
    )
    if design:
        model = build_model(design.collect_columns(names, PARTITIONED_SCOPE), **options)
    else:
        table = sources.collect_table(select_columns(frame, names), PARTITIONED_SCOPE)
        model = build_model(table if frame is data else table.reset_index(drop=True), **options)
    if not is_small:
        model.notes = [*model.notes, f"The data were collected in memory. {PARTITIONED_SCOPE}"]
    return model


def _is_separable(formula: Formula, options: Mapping[str, Any], design: Design | None) -> bool:
    specified = {name for name, value in options.items() if value is not None}
    extra_option = "residual_df" if design else "reml" if formula.groups else ""
    if specified - {*specification.OPTIONS, extra_option} or options.get("family") == "cox":
        return False
    if not all(
        isinstance(options[name], str) for name in specified & {*specification.WEIGHT_OPTIONS}
    ):
        return False
    if design and (formula.has_latents or "frequency_weights" in specified):
        return False
    if formula.fields or formula.autoregressions or formula.neighbourhoods or not formula.response:
        return False
    return not formula.groups or bool(find_outermost_factors(formula))
