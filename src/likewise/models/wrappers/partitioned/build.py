"""The passes that turn a formula and a partitioned table into a model."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from likewise.data.formula.expressions import Expression, use_shared_state
from likewise.data.formula.factors import is_text
from likewise.data.formula.matrices import MAX_REPEATED_ROWS
from likewise.data.formula.records import Formula, Product, format_term_label, list_columns
from likewise.data.missing import ConditionalColumn, merge_columns
from likewise.data.partitions.executor import (
    KEY_COLUMN,
    ROW_COLUMN,
    Partitions,
    cast_to_dtypes,
    concatenate_tables,
    hash_rows,
)
from likewise.data.partitions.rows import (
    hash_groups,
    sample_rows,
    select_model_rows,
    select_representative_rows,
)
from likewise.data.partitions.sampling import CELL_COLUMN, WEIGHT_COLUMN, PartitionedSurvey
from likewise.data.partitions.transforms import fit_transforms
from likewise.data.tables import select_columns, select_complete_rows
from likewise.errors import TooLargeError
from likewise.likelihoods.combinators.partition_totals import PartitionTotals
from likewise.likelihoods.marginal.method_selection import is_quadrature_affordable
from likewise.models.formula.mixed.model import MixedModel
from likewise.models.formula.specification import (
    WEIGHT_OPTIONS,
    get_trial_counts,
    parse_auxiliary_formulas,
)
from likewise.models.wrappers.partitioned.chunk_models import (
    InMemoryModel,
    make_partition_totals,
    rebind_model,
)
from likewise.models.wrappers.partitioned.model import PartitionedModel, TableStatistics
from likewise.models.wrappers.survey.model import compute_design_df
from likewise.numerics.parameters import Coefficients

PILOT_ROWS = 10_000
MAX_GROUP_ROWS = 2_000_000
#: The target number of rows in a partition after repartitioning by group.
_REGROUPED_ROWS = 500_000


def find_outermost_factors(formula: Formula) -> Product:
    """Return the factors that all grouping terms share, whose groups are independent."""
    first, *others = (group.factors for group in formula.groups)
    return tuple(part for part in first if all(part in factors for factors in others))


def build_partitioned_model(
    formula: Formula,
    frame: Any,
    options: Mapping[str, Any],
    build_model: Callable[[pd.DataFrame], Any],
    sampling: PartitionedSurvey | None = None,
    domain: Sequence[Expression] = (),
    residual_df: float | None = None,
) -> PartitionedModel:
    """Build the model of `frame`. `build_model` builds the same model for an in-memory table."""
    weights = [options[name] for name in WEIGHT_OPTIONS if options.get(name) is not None]
    formulas = [formula, *parse_auxiliary_formulas(options, list(frame.columns)).values()]
    names = merge_columns([*(name for f in formulas for name in f.columns), *weights])
    trial_counts = get_trial_counts(formula, options)
    if sampling is None:
        partitions, row_count, notes = select_model_rows(
            select_columns(frame, names), names, weights, None, trial_counts
        )
    else:
        required_columns = [
            *names,
            *(
                name
                for column_names in sampling.columns_by_option.values()
                for name in column_names
            ),
        ]
        frame, apply_weights = (
            select_columns(frame, [*required_columns, *list_columns(domain)]),
            sampling.make_weighting_function(domain),
        )
        partitions, row_count, notes = select_model_rows(
            frame, [*names, WEIGHT_COLUMN, CELL_COLUMN], weights, apply_weights, trial_counts
        )

    terms = [term for f in formulas for term in f.terms]
    terms += [term for group in formula.groups for term in group.terms]
    response_terms = _get_response_terms(formula, weights)
    others = [*response_terms, *((part,) for f in formulas for part in f.offsets)]
    partitions = _fit_transforms(
        partitions, formula, terms, others, options.get("frequency_weights")
    )
    if formula.groups:
        factors = find_outermost_factors(formula)
        partitions = partitions.map_lazily(
            lambda table: table.assign(**{KEY_COLUMN: hash_groups(table, factors)})
        )
    columns = [(Expression.from_column(name),) for f in formulas for name in f.fixed_columns]
    with use_shared_state(partitions.state):
        table = _select_pilot_rows(partitions, [*terms, *others, *columns])
        partitions = partitions.map_lazily(partial(cast_to_dtypes, dtypes=table.dtypes))
        pilot = _build_full_rank_pilot(
            lambda subset: build_model(subset[list(map(str, names))]), table, partitions
        )
        template = rebind_model(
            pilot, select_representative_rows(pilot.fixed.table, response_terms)
        )
    if formula.groups:
        partitions = _repartition_by_group(partitions, table, row_count, format_term_label(factors))

    mean_weight = (
        sum(partitions.map(lambda t: t[WEIGHT_COLUMN].sum())) / row_count if sampling else None
    )
    partition_totals = make_partition_totals(template, partitions, mean_weight)
    statistics, variance = (
        _compute_table_statistics(pilot, partition_totals, row_count, sampling is not None),
        None,
    )
    notes += pilot.notes
    if sampling is not None:
        sampling, rows = sampling.restrict_to_cells(
            sampling.find_occupied_cells(partitions), row_count
        )
        coefficient_count = sum(
            len(b.names) for b in pilot.parameters.blocks if isinstance(b, Coefficients)
        )
        df, df_notes = compute_design_df(sampling.survey, rows, coefficient_count, residual_df)
        facts = {**statistics.facts, **sampling.get_summary_metadata(rows)}
        facts |= {"Domain": " and ".join(part.label for part in domain)} if domain else {}
        statistics, notes = replace(statistics, facts=facts, residual_df=df), [*notes, *df_notes]
        variance = partial(sampling.compute_variance, rows=rows)
    model = PartitionedModel(pilot, partition_totals, statistics, variance)
    model.notes = notes
    return model


def _get_response_terms(formula: Formula, weights: Sequence[str]) -> list[Product]:
    """Return the terms that determine the encoding of the response."""
    assert formula.response is not None
    parts = [*formula.response.parts, *map(Expression.from_column, weights)]
    if formula.response.kind == "cbind":
        parts.append(parts[0].add(parts[1]))
    return [(part,) for part in parts]


def _fit_transforms(
    partitions: Partitions,
    formula: Formula,
    terms: list[Product],
    others: list[Product],
    counts: Any,
) -> Partitions:
    """Fit stateful transforms. As in memory, rows repeat by their frequencies up to a limit."""
    parts = [part for term in terms for part in term]
    if counts is not None and any(part.list_transforms() for part in parts):
        total = sum(
            partitions.map(
                lambda table: Expression.from_column(counts).evaluate_numeric(table).sum()
            )
        )
        partitions = fit_transforms(
            partitions, parts, counts if total <= MAX_REPEATED_ROWS else None
        )
    factors = [group.factors for group in formula.groups]
    return fit_transforms(partitions, [part for term in terms + others + factors for part in term])


def _select_pilot_rows(partitions: Partitions, terms: Sequence[Product]) -> pd.DataFrame:
    def select_rows(table: pd.DataFrame) -> pd.DataFrame:
        return concatenate_tables(
            [sample_rows(table, PILOT_ROWS), select_representative_rows(table, terms)]
        ).drop_duplicates(ROW_COLUMN)

    def merge_samples(tables: list[pd.DataFrame]) -> pd.DataFrame:
        table = concatenate_tables(tables)
        names = [ConditionalColumn(name, required=False) for name in table]
        return select_rows(select_complete_rows(table, names).table.sort_values(ROW_COLUMN))

    samples: list[pd.DataFrame] = []
    for table in partitions.map(select_rows):
        samples = [merge_samples(samples), table] if len(samples) > 20 else [*samples, table]
    return merge_samples(samples).sort_values(ROW_COLUMN, ignore_index=True)


def _build_full_rank_pilot(
    build_model: Any, table: pd.DataFrame, partitions: Partitions
) -> InMemoryModel:
    """Build the pilot, adding rows until only columns aliased in the full table are aliased."""
    while (pilot := build_model(table)).aliased:
        designs = [design.with_table(table.head(1)) for design in pilot.fixed.designs.values()]
        extra_rows = concatenate_tables(
            list(partitions.map(partial(_find_non_estimable_rows, designs=designs)))
        )
        extra_rows = extra_rows[~extra_rows[ROW_COLUMN].isin(table[ROW_COLUMN])]
        if not len(extra_rows):
            break
        table = concatenate_tables([table, extra_rows.head(PILOT_ROWS)])
    return pilot


def _find_non_estimable_rows(table: pd.DataFrame, designs: Sequence[Any]) -> pd.DataFrame:
    """Return up to 100 rows whose prediction depends on an aliased coefficient."""
    for start in range(0, len(table), PILOT_ROWS):
        subset = table.iloc[start : start + PILOT_ROWS]
        is_estimable = [
            design.whitening.is_estimable(design.encoder.build_matrix(subset)) for design in designs
        ]
        if not np.all(is_estimable):
            return subset[~np.all(is_estimable, axis=0)].head(100)
    return table.head(0)


def _repartition_by_group(
    partitions: Partitions, template: pd.DataFrame, row_count: int, label: str
) -> Partitions:
    """Repartition so that each group is contiguous in one partition, in its original order."""

    def count_large_groups(table: pd.DataFrame) -> Counter[int]:
        sizes = table[KEY_COLUMN].value_counts()
        return Counter(sizes[sizes * row_count > len(table) * MAX_GROUP_ROWS / 10].to_dict())

    sizes = (
        sum(partitions.map(count_large_groups), Counter[int]())
        if row_count > MAX_GROUP_ROWS
        else {}
    )
    if max(sizes.values(), default=0) > MAX_GROUP_ROWS:
        raise TooLargeError(
            f"A group of {label!r} has over {MAX_GROUP_ROWS:,} rows, too many for one "
            "partition. With so many rows in each, make it a fixed factor."
        )

    def sort_by_group(table: pd.DataFrame) -> pd.DataFrame:
        order = np.lexsort((table[ROW_COLUMN].to_numpy(), table[KEY_COLUMN].to_numpy()))
        return cast_to_dtypes(table.iloc[order].reset_index(drop=True), dtypes)

    dtypes = template.dtypes
    partitions = (
        partitions.shuffle_by_key(template, max(row_count // _REGROUPED_ROWS, 4))
        .map_lazily(sort_by_group)
        .persist()
    )
    return partitions.select_partitions(list(partitions.map(len)))


def _compute_table_statistics(
    pilot: InMemoryModel, partition_totals: PartitionTotals, row_count: int, has_design: bool
) -> TableStatistics:
    designs, table = pilot.fixed.designs.values(), pilot.fixed.table
    coded = list_columns(part for design in designs for part in design.encoder.factors)
    numeric = [name for d in designs for name in d.columns if name not in coded]
    numeric = [n for n in numeric if not is_text(table[n]) and table[n].dtype != bool]
    totals = partition_totals.sum_terms(
        "census", np.empty(0), partial(_compute_chunk_statistics, numeric=numeric)
    )
    weight, events, fingerprint, sums, sizes, sharp_chunk_count = totals
    facts, method = {}, "exact"
    if "Events" in pilot.summary_metadata:
        facts["Events"] = f"{events:,.0f} {pilot.summary_metadata['Events'].partition(' ')[2]}"
    if isinstance(pilot, MixedModel):
        groups = dict(
            zip((format_term_label(t.grouping) for t in pilot.structure.terms), sizes, strict=True)
        )
        facts["Groups"] = ", ".join(f"{name} ({size:,})" for name, size in groups.items())
        if not pilot.marginal.rows.normal:
            smooth = not (sharp_chunk_count or pilot.fixed.family.predictor_bounds)
            affordable = is_quadrature_affordable(pilot.marginal, row_count)
            method = "quadrature" if smooth and affordable else "laplace"
    averages = {
        name: _convert_to_column_type(table[name], mean)
        for name, mean in zip(numeric, sums[0] / sums[1], strict=True)
    }
    nobs = row_count if has_design else max(round(weight), 1)
    fingerprint_words = fingerprint.view(np.uint32).astype(float)
    return TableStatistics(
        row_count,
        nobs,
        facts,
        fingerprint_words,
        averages,
        partition_totals.partitions.state,
        method,
    )


def _compute_chunk_statistics(model: InMemoryModel, numeric: Sequence[str]) -> list[Any]:
    fixed, table = model.fixed, model.fixed.table
    weights = np.ones(len(table)) if fixed.frequencies is None else fixed.frequencies
    observed = np.column_stack([model.observations.values, weights]).T
    keys = hash_rows([table[ROW_COLUMN].to_numpy(), *observed], len(table))
    terms = model.structure.terms if isinstance(model, MixedModel) else []
    values = np.array([Expression.from_column(name).evaluate(table) for name in numeric], float)
    values = values.reshape(len(numeric), len(table))
    return [
        weights.sum(),
        0.0 if fixed.response.event is None else weights @ fixed.response.event,
        keys.sum(keepdims=True),
        np.array([np.nan_to_num(values) @ weights, ~np.isnan(values) @ weights]),
        np.array([len(term.factor.levels) for term in terms], int),
        int(isinstance(model, MixedModel) and model.marginal.has_extreme_counts),
    ]


def _convert_to_column_type(column: pd.Series, value: float) -> Any:
    """Convert a mean, which is in days for dates and durations, to the type of `column`."""
    if column.dtype.kind not in "Mm":
        return float(value)
    column = column.dropna()
    days = Expression.from_column(str(column.name)).evaluate_numeric(column.to_frame())[0]
    return column.iloc[0] + pd.Timedelta(days=value - days)
