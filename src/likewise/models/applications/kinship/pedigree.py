"""Relationship matrices, from a pedigree or from a `kinship` argument."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from likewise.data.formula.factors import format_level
from likewise.errors import DataError, TooLargeError
from likewise.numerics.arrays import Array

_MAX_RELATED_PAIRS = 5e7


def format_labels(values: Any) -> Array:
    """Convert labels to text, so that 7, 7.0 and "7" are equal. A missing label is empty."""
    codes, levels = pd.factorize(pd.Series(values))
    return np.array([*map(format_level, levels.tolist()), ""], object)[codes]


def build_same_label_matrix(labels: Any) -> sparse.csr_array:
    """Return the matrix with 1 between rows that have the same label."""
    codes = pd.factorize(pd.Series(labels))[0]
    _check_pair_count(np.square(np.bincount(codes), dtype=float).sum())
    member = sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))
    return member @ member.T


def compute_relatedness(
    people: Array, parents: list[Array], twins: Array | None, used: Array
) -> sparse.csr_array:
    """Return twice the kinship among the rows `used`, as T D T' for the gene flow matrix T.

    A parent that is missing or 0 is unknown, and one with no row is a founder. People with the same
    label in `twins` are genetically identical.
    """
    known = [
        ~np.isin(parent, ["", "0"]) | ((parent == "0") & ("0" in people)) for parent in parents
    ]
    individuals = pd.Index(
        pd.unique(np.concatenate([people, *(p[k] for p, k in zip(parents, known, strict=True))]))
    )
    genome = np.arange(len(individuals))
    if twins is not None:
        twin_rows = np.flatnonzero(~np.isin(twins, ["", "0"]))
        family = pd.Series(twin_rows).groupby([column[twin_rows] for column in (twins, *parents)])
        genome[twin_rows] = family.transform("first")
    children = np.concatenate([np.flatnonzero(k) for k in known])
    sources = genome[
        np.concatenate([individuals.get_indexer(p[k]) for p, k in zip(parents, known, strict=True)])
    ]
    transmission = sparse.csr_array(
        (np.full(len(children), 0.5), (children, sources)), (len(individuals),) * 2
    )
    count, component_labels = connected_components(transmission, connection="strong")
    if count < len(individuals) or transmission.diagonal().any():
        is_cyclic = (np.bincount(component_labels)[component_labels] > 1) | (
            transmission.diagonal() > 0
        )
        raise DataError(f"The pedigree makes {individuals[is_cyclic][0]!r} their own ancestor.")
    gene_flow = power = sparse.eye_array(len(individuals), format="csr")
    depth = 0
    while (power := power @ transmission).nnz:
        gene_flow, depth = gene_flow + power, depth + 1
        _check_pair_count(gene_flow.nnz)
    # The Mendelian sampling variance depends on the parents' inbreeding, so iterate by generation.
    diagonal = np.ones(len(individuals))
    for _ in range(depth + 1):
        mendelian_variance = 1 - transmission @ diagonal / 2
        diagonal = gene_flow.power(2) @ mendelian_variance
    gene_flow = gene_flow[genome[used]]
    _check_pair_count(
        min(np.square(np.bincount(gene_flow.indices), dtype=float).sum(), len(used) ** 2)
    )
    return sparse.csr_array((gene_flow * mendelian_variance) @ gene_flow.T)


def read_kinship(kinship: Any, people: Array, used: Array) -> sparse.csr_array:
    """Read a square table labelled by person, a matrix in row order, or a table of pairs.

    Kinship coefficients, whose diagonal is near 1/2, are doubled.
    """
    if isinstance(kinship, pd.DataFrame):
        is_square = kinship.shape[0] == kinship.shape[1]
        if is_square and set(format_labels(kinship.index)) == set(
            labels := format_labels(kinship.columns)
        ):
            kinship = kinship.set_axis(format_labels(kinship.index)).set_axis(labels, axis=1)
            if missing := set(people[used]) - set(labels):
                raise DataError(f"kinship= has no row for {min(missing)!r}.")
            matrix = _to_sparse(kinship.loc[people[used], people[used]].to_numpy())
        else:
            matrix = _read_pair_table(kinship, pd.Index(people[used]))
    elif np.shape(kinship) == (len(people),) * 2:
        matrix = _to_sparse(kinship)[used][:, used]
    else:
        raise DataError(
            f"kinship= must be {len(people):,} by {len(people):,}, as the data's rows are, or a "
            "data frame labelled by person."
        )
    if not np.isfinite(matrix.data).all() or abs(matrix - matrix.T).max() > 1e-6:
        raise DataError("kinship= must be finite and symmetric.")
    diagonal = matrix.diagonal()
    if diagonal.min() <= 0:
        raise DataError("kinship= needs a positive entry for each person with themselves.")
    links = matrix.tocoo()
    if (links.data**2 > 1.0001 * diagonal[links.row] * diagonal[links.col]).any():
        raise DataError("kinship= relates two people more closely than each is to themselves.")
    return (matrix + matrix.T) / (1 if np.median(diagonal) < 0.75 else 2)


def to_pair_table(matrix: sparse.csr_array, people: Array) -> pd.DataFrame:
    """Convert `matrix` to the table of pairs that `read_kinship` reads."""
    links = sparse.triu(matrix, 0, "coo")
    first, second = (pd.Categorical.from_codes(side, people) for side in links.coords)
    return pd.DataFrame({"first": first, "second": second, "relatedness": links.data})


def _read_pair_table(table: pd.DataFrame, people: pd.Index) -> sparse.csr_array:
    if table.shape[1] != 3:
        raise DataError(
            "kinship= as a data frame has the same people down and across, or three columns: two "
            "people and their kinship."
        )
    indices = np.sort([people.get_indexer(format_labels(table.iloc[:, k])) for k in (0, 1)], axis=0)
    kept = (indices[0] >= 0) & ~pd.Index(indices[0] * len(people) + indices[1]).duplicated()
    values = _to_sparse(table.iloc[:, 2:].to_numpy()).toarray()[kept, 0]
    upper = sparse.csr_array((values, tuple(indices[:, kept])), (len(people),) * 2)
    return sparse.csr_array(upper + sparse.triu(upper, 1).T)


def _to_sparse(matrix: Any) -> sparse.csr_array:
    try:
        return sparse.csr_array(matrix if sparse.issparse(matrix) else np.asarray(matrix, float))
    except TypeError, ValueError:
        raise DataError("kinship= must hold numbers.") from None


def _check_pair_count(count: float) -> None:
    if count > _MAX_RELATED_PAIRS:
        raise TooLargeError(
            f"There would be about {count:.2g} links between people, and the limit is "
            f"{_MAX_RELATED_PAIRS:.0g}. Split the largest families or households."
        )
