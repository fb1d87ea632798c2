"""ACE models: additive genetic (A), common environment (C), dominance (D) and unique (E)."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import sparse

from likewise.data.formula.factors import as_factor
from likewise.data.tables import as_frame, get_column
from likewise.errors import DataError, ModelError, check_choice, check_flag
from likewise.keywords import check_keywords
from likewise.models.applications.copula.model import (
    CopulaModel,
    FamilyName,
    LinkName,
    build_marginal_regression,
)
from likewise.models.applications.kinship import pedigree
from likewise.models.applications.kinship.variance_components import (
    KinshipDependence,
    VarianceComponents,
)
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.numerics.arrays import Array

_ROW_ID_COLUMN = "(row)"
#: Whether each zygosity label, in lower case and with only its letters, means monozygotic.
_IS_MONOZYGOTIC = dict.fromkeys(
    ["mz", "mzf", "mzm", "mzff", "mzmm", "monozygotic", "identical"], True
)
_IS_MONOZYGOTIC |= dict.fromkeys(
    ["dz", "dzf", "dzm", "dzff", "dzmm", "dizygotic", "fraternal"], False
)
_IS_MONOZYGOTIC |= dict.fromkeys(["os", "dos", "dzo", "dzos", "dzfm", "dzmf"], False)


@check_keywords
def twins(
    formula: str,
    data: Any,
    *,
    pair: str,
    zygosity: str,
    family: FamilyName = "gaussian",
    link: LinkName | None = None,
    components: Literal["ACE", "ADE", "AE", "CE", "E"] = "ACE",
    constrained: bool = True,
) -> Relatives:
    """Build a variance-components model for a twin study.

    Parameters
    ----------
    formula : str
        The trait and its fixed effects, as in `"bmi ~ age"`.
    data : table
        One row per twin. A pair may have only one row.
    pair : str
        The column that identifies twin pairs.
    zygosity : str
        The column that holds "MZ" or "DZ".
    family : {"gaussian", "binomial", "ordinal"}
        A binomial or ordinal trait has a normal liability.
    link : {"identity", "probit", "logit", "cloglog", "cauchit"}, optional
        By default "probit" for a binomial or ordinal trait.
    components : {"ACE", "ADE", "AE", "CE", "E"}
        The variance components to estimate.
    constrained : bool
        If False, the shared components may be negative.

    Returns
    -------
    Relatives
        A model whose fit has the derived quantity "heritability".

    Examples
    --------
    >>> bmi = lw.dataset("twin_bmi_women")
    >>> fit = lw.models.twins("bmi ~ age", bmi, pair="pair", zygosity="zygosity").fit()
    >>> interval = fit.confint("heritability")
    """
    options = {name: argument for name, argument in locals().items() if name != "data"}
    check_choice("components", components, ["ACE", "ADE", "AE", "CE", "E"])
    fixed = _build_trait_model(formula, data, options, [pair, zygosity])
    codes, is_monozygotic = (
        as_factor(fixed.table[pair]).codes,
        _parse_zygosity(fixed.table[zygosity]),
    )
    sizes, counts = np.bincount(codes), np.bincount(codes, is_monozygotic)
    for is_invalid, problem in [
        (sizes > 2, "has more than two rows. For larger families use relatives()"),
        ((counts > 0) & (counts < sizes), "has twins of different zygosity"),
    ]:
        if is_invalid.any():
            label = fixed.table[pair].to_numpy()[is_invalid[codes]][0]
            raise DataError(f"{pair} {label} {problem}.")
    same_pair = pedigree.build_same_label_matrix(codes)
    same_genome = pedigree.build_same_label_matrix(
        np.where(is_monozygotic, codes, ~np.arange(len(codes)))
    )
    matrices = {
        "A": (same_pair + same_genome) / 2,
        "C": same_pair,
        "D": (same_pair + 3 * same_genome) / 4,
    }
    model = Relatives(fixed, matrices, {"builder": "twins", "arguments": options})
    model.dependence.label, model.dependence.relatedness_labels = (
        "Zygosity",
        {"0.5": "DZ", "1": "MZ"},
    )
    mz, dz = np.sum(counts == 2), np.sum((sizes == 2) & (counts == 0))
    model.summary_metadata = {
        **model.summary_metadata,
        "Twins": f"{mz:,} MZ pairs, {dz:,} DZ, {np.sum(sizes == 1):,} alone",
    }
    return model


@check_keywords
def relatives(
    formula: str,
    data: Any,
    *,
    id: str | None = None,
    father: str | None = None,
    mother: str | None = None,
    identical: str | None = None,
    kinship: Any = None,
    household: str | None = None,
    family: FamilyName = "gaussian",
    link: LinkName | None = None,
    components: Literal["ACE", "AE", "CE", "E"] | None = None,
    constrained: bool = True,
    variability: Literal["auto", "replicates", "simulation"] = "auto",
) -> Relatives:
    """Build a variance-components model from a pedigree or a kinship matrix.

    Parameters
    ----------
    formula : str
        The trait and its fixed effects, as in `"height ~ 1"`.
    data : table
        One row per person. Rows with a missing trait still link the pedigree.
    id, father, mother : str, optional
        The columns of the pedigree. A parent that is missing or 0 is unknown.
    identical : str, optional
        A column in which siblings with the same label are MZ twins.
    kinship : array, sparse matrix or DataFrame, optional
        Replaces the pedigree: a matrix in row order, a square table labelled by `id`, or a
        three-column table of two ids and their kinship.
    household : str, optional
        The column that identifies people who share the component C.
    family : {"gaussian", "binomial", "ordinal"}
        A binomial or ordinal trait has a normal liability.
    link : {"identity", "probit", "logit", "cloglog", "cauchit"}, optional
        By default "probit" for a binomial or ordinal trait.
    components : {"ACE", "AE", "CE", "E"}, optional
        By default "ACE" if `household` is given, and otherwise "AE".
    constrained : bool
        If False, the shared components may be negative.
    variability : {"auto", "replicates", "simulation"}
        The estimator of the score variance of a pairwise likelihood.

    Returns
    -------
    Relatives
        A model whose fit has the derived quantity "heritability".

    Examples
    --------
    >>> people = {"id": [1, 2, 3], "dad": [0, 0, 1], "mum": [0, 0, 2], "y": [1.8, 1.6, 1.75]}
    >>> model = lw.models.relatives("y ~ 1", people, id="id", father="dad", mother="mum")
    """
    options = {name: argument for name, argument in locals().items() if name != "data"}
    options["components"] = components = components or ("ACE" if household else "AE")
    check_choice("components", components, ["ACE", "AE", "CE", "E"])
    if "C" in components and not household:
        raise ModelError(f"components={components!r} requires household=, a column of labels.")
    has_pedigree = kinship is None and id and father and mother
    if not has_pedigree and (kinship is None or father or mother or identical):
        raise ModelError("Give a pedigree, as id=, father= and mother=, or else kinship=.")
    if not id and isinstance(kinship, pd.DataFrame):
        raise ModelError("kinship= as a data frame needs id=, the column of its labels.")
    table = as_frame(data)
    table, id = (
        (table, id)
        if id
        else (table.assign(**{_ROW_ID_COLUMN: np.arange(len(table))}), _ROW_ID_COLUMN)
    )
    people = pedigree.format_labels(get_column(table, id))
    if (is_invalid := pd.Index(people).duplicated() | (people == "")).any():
        problem = (
            f"{people[is_invalid][0]!r} is there twice"
            if people[is_invalid][0]
            else "one is missing"
        )
        raise DataError(f"{id!r} must name each person once over all families, but {problem}.")
    fixed = _build_trait_model(formula, table, options, [id, *filter(None, [household])])
    if has_pedigree:
        parents = [
            pedigree.format_labels(get_column(table, str(name))) for name in (father, mother)
        ]
        twin_labels = pedigree.format_labels(get_column(table, identical)) if identical else None
        relatedness = pedigree.compute_relatedness(people, parents, twin_labels, fixed.rows)
    else:
        relatedness = pedigree.read_kinship(kinship, people, fixed.rows)
    # A saved table omits rows with a missing trait, so the recipe stores the kinship matrix.
    options |= dict.fromkeys(["father", "mother", "identical"])
    options |= {"id": id, "kinship": pedigree.to_pair_table(relatedness, people[fixed.rows])}
    has_unit_diagonal = np.allclose(relatedness.diagonal(), 1)
    if family != "gaussian" and not has_unit_diagonal:
        scale = relatedness.diagonal() ** -0.5
        relatedness = sparse.csr_array(relatedness * scale * scale[:, None])
    matrices = {"A": relatedness} | (
        {"C": pedigree.build_same_label_matrix(fixed.table[household])} if household else {}
    )
    model = Relatives(fixed, matrices, {"builder": "relatives", "arguments": options})
    model.variability, sizes = variability, model.group_sizes
    if family == "gaussian" and not has_unit_diagonal:
        model.methods = ("exact",)
    model.summary_metadata = {
        **model.summary_metadata,
        "Families": f"{len(sizes):,}, the largest of {sizes.max():,}",
    }
    return model


class Relatives(CopulaModel):
    """A trait whose correlation matrix is a weighted sum of relationship matrices."""

    balanced = True
    dependence: KinshipDependence

    def __init__(
        self,
        fixed: FixedEffectsModel,
        matrices: Mapping[str, sparse.csr_array],
        recipe: dict[str, Any],
    ) -> None:
        components, constrained = (recipe["arguments"][k] for k in ("components", "constrained"))
        check_flag("constrained", constrained)
        dependence, is_continuous = (
            KinshipDependence(matrices, components[:-1], constrained),
            "s" in fixed.scalar_offsets,
        )
        block = VarianceComponents(
            dependence, np.exp(2 * fixed.scalar_offsets["s"]) if is_continuous else None
        )
        super().__init__(fixed, dependence, [fixed.blocks[0], block], recipe)
        self.default_method = "exact" if is_continuous else "pairwise"
        self.summary_metadata = {
            **self.summary_metadata,
            "Components": components + ("" if is_continuous else ", of the liability"),
        }
        names = {"heritability": "A", **{f"{k.lower()}2": k for k in components}}
        self.derived = {
            n: partial(block.compute_proportion, k)
            for n, k in names.items()
            if n not in block.names
        }


def _build_trait_model(
    formula: str, data: Any, options: Mapping[str, Any], columns: list[str]
) -> FixedEffectsModel:
    family = options["family"]
    link = options["link"] or (None if family == "gaussian" else "probit")
    return build_marginal_regression(formula, data, family, link, columns)


def _parse_zygosity(zygosity: pd.Series) -> Array:
    factor = as_factor(zygosity)
    labels = ["".join(filter(str.isalpha, str(level).lower())) for level in factor.levels]
    for level, label in zip(factor.levels, labels, strict=True):
        if label not in _IS_MONOZYGOTIC:
            raise DataError(f"{zygosity.name!r} must be 'MZ' or 'DZ' in each row, not {level!r}.")
    return np.array([_IS_MONOZYGOTIC[label] for label in labels])[factor.codes]
