"""Selection and construction of the model class for a formula with `field(...)`."""

from typing import Any

import numpy as np

from likewise.data.formula.records import Formula
from likewise.distributions.kernels.space import find_distinct_points
from likewise.distributions.kernels.transforms import make_sd_transform
from likewise.errors import ModelError, check_options
from likewise.likelihoods.gaussian_process.covariance import Covariance
from likewise.likelihoods.independent.observations import CATEGORICAL_FAMILIES
from likewise.models.formula import specification
from likewise.models.formula.fields.base import MAX_DENSE_POINTS
from likewise.models.formula.fields.duplicate_rows import drop_duplicate_rows
from likewise.models.formula.fields.gaussian_model import GaussianField
from likewise.models.formula.fields.groups import build_group_designs
from likewise.models.formula.fields.model import FieldModel
from likewise.models.formula.fields.options import OPTIONS, FieldOptions, read_field
from likewise.models.formula.fixed_effects import FixedEffectsModel

#: The closed form stores a dense matrix of rows by group effects.
_MAX_GROUP_CELLS = 2e7
#: A categorical response may fit best without noise, in which case sd(field) diverges.
_MAX_FIELD_SD = 20.0


def build_field_model(formula: str | Formula, data: Any, **options: Any) -> FieldModel:
    """Build the model for a `formula` with a `field(...)` term."""
    check_options(options, [*specification.OPTIONS, *OPTIONS])
    field_options = FieldOptions(**{name: options.pop(name) for name in OPTIONS if name in options})
    return create_field_model(FixedEffectsModel(formula, data, options), field_options)


def create_field_model(original: FixedEffectsModel, field_options: FieldOptions) -> FieldModel:
    """Return a `GaussianField` if the closed form applies, and otherwise a `LatentField`."""
    _check_terms(original.formula)
    family, fixed = original.family, original.expand_frequencies()
    is_gaussian = family.is_linear_model
    is_noiseless = field_options.nugget is not None and not field_options.nugget
    space, kernel, name = read_field(fixed.formula.fields[0], fixed.table)
    if isinstance(field_options.cutoff, tuple) and not space.timed:
        raise ModelError("A cutoff of two numbers is for a kernel in space and time.")

    unit, row_count = fixed.designs["e"].unit, len(space.points)
    groups, site_count = (
        build_group_designs(fixed, unit),
        len(find_distinct_points(space.points)[0]),
    )
    # Nearest neighbours are uninformative if many rows share a site, so keep the field latent.
    cell_count = row_count * sum(group.size for group in groups)
    requires_latent_sites = row_count > MAX_DENSE_POINTS and (
        row_count > 3 * site_count or cell_count > _MAX_GROUP_CELLS
    )
    has_closed_form = is_gaussian and (is_noiseless or not requires_latent_sites)
    noise = (
        np.ones(row_count)
        if fixed.precisions is None or not has_closed_form
        else 1 / fixed.precisions
    )
    nugget = (
        make_sd_transform("sigma", unit / np.sqrt(noise.mean()))
        if has_closed_form and not is_noiseless
        else None
    )
    axes = np.ascontiguousarray(space.points.T)
    field = make_sd_transform(
        "sd(field)", unit, _MAX_FIELD_SD if family.name in CATEGORICAL_FAMILIES else np.inf
    )
    covariance = Covariance(kernel, axes, field, nugget, noise, groups)

    if (
        has_closed_form
        and is_noiseless
        and (deduplicated := drop_duplicate_rows(fixed, covariance, is_noiseless))
    ):
        return create_field_model(deduplicated, field_options)

    model: FieldModel
    if has_closed_form:
        model = GaussianField(fixed, field_options, space, covariance)
    else:
        from likewise.models.formula.fields.latent_model import LatentField

        _check_latent_options(family.name, field_options)
        model = LatentField(fixed, field_options, space, covariance)
    model.build_model = create_field_model
    model.original_fixed, model.observations, model.table = (
        original,
        original.observations,
        original.table,
    )
    description = f"{name}, {site_count:,} sites" + ", great-circle distances in km" * space.sphere
    counts = {group.term.label: f"{len(group.term.factor.levels):,} groups" for group in groups}
    model.summary_metadata = {**original.summary_metadata, "Field": description, **counts}
    return model


def _check_terms(formula: Formula) -> None:
    if len(formula.fields) != 1:
        raise ModelError(f"A formula takes one field(...), and this has {len(formula.fields)}.")
    if formula.autoregressions:
        raise ModelError(
            "ar1(...) cannot stand beside field(...). For dependence in time, end the field's "
            "coordinates with the time and use kernel='separable'."
        )


def _check_latent_options(family: str, options: FieldOptions) -> None:
    if family == "gaussian" and options.nugget is not None and not options.nugget:
        raise ModelError("nugget=False needs the identity link and no dispersion formula.")
    if family != "gaussian" and options.nugget:
        raise ModelError(
            f"A {family} response has its own noise, so there is no nugget. For more variation "
            "between sites add a grouping term, such as (1 | site)."
        )
    if options.reml:
        raise ModelError(
            "reml=True needs a Gaussian response with the identity link and no dispersion "
            f"formula; and beyond {MAX_DENSE_POINTS:,} rows, few rows at each site and few groups."
        )
