"""Adjacency matrices, from site coordinates or from a `graph` argument."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from likewise.data.formula.factors import as_factor, format_level
from likewise.data.tables import as_frame
from likewise.errors import DataError
from likewise.likelihoods.composite.components import find_group_pairs
from likewise.numerics.arrays import Array
from likewise.numerics.neighbours import build_kd_tree


def estimate_spacing(points: Array) -> float:
    """Return about the median nearest-neighbour distance, which is a lattice's grid spacing."""
    points = np.unique(points, axis=0)
    if len(points) < 2:
        raise DataError("Every row is at the same site, so none has a neighbour.")
    distances = build_kd_tree(points).query(points[:: len(points) // 500 + 1], [2])[0]
    # The margin admits coordinates that were rounded, but not the diagonals.
    return 1.01 * float(np.median(distances))


def build_distance_graph(points: Array, groups: Array, cutoff: float) -> sparse.csr_array:
    """Return the adjacency matrix of the sites of one group within `cutoff` of each other."""
    first, second = edge_indices = find_group_pairs(groups, points, cutoff)
    if (is_duplicate := (points[first] == points[second]).all(axis=1)).any():
        raise DataError(
            f"Two rows are both at the site {points[first[is_duplicate][0]].tolist()}. If there "
            "are several lattices, name the column that tells them apart with replicate=."
        )
    return _build_symmetric_matrix(edge_indices, len(points))


def to_edge_table(graph: Any, sites: Any) -> pd.DataFrame:
    """Convert `graph` to two columns of labels. A matrix follows the order of `sites`."""
    if hasattr(graph, "edges"):
        graph = list(graph.edges())
    elif isinstance(graph, Mapping):
        graph = [(site, other) for site, others in graph.items() for other in others]
    elif sparse.issparse(graph) or (isinstance(graph, np.ndarray) and graph.shape[-1] != 2):
        labels = pd.unique(np.asarray(sites))
        if graph.shape != (len(labels),) * 2:
            raise DataError(f"The graph has shape {graph.shape} but there are {len(labels)} sites.")
        matrix = sparse.coo_array(graph)
        if not np.isin(matrix.data, (0, 1)).all():
            raise DataError("An adjacency matrix must hold only zeros and ones.")
        graph = labels[np.column_stack(matrix.nonzero())]
    edges = pd.DataFrame(graph) if isinstance(graph, list | tuple | np.ndarray) else as_frame(graph)
    if edges.shape[1] != 2 or edges.isna().any(axis=None):
        raise DataError("A graph as a table has two complete columns, the two ends of each edge.")
    return pd.DataFrame(
        {k: v.map(format_level) for k, (_, v) in zip("ab", edges.items(), strict=True)}
    )


def build_adjacency(
    edges: pd.DataFrame, sites: Any, groups: Array
) -> tuple[sparse.csr_array, Array]:
    """Return the adjacency of the rows, and which rows have a neighbour that is not a row."""
    factor = as_factor(sites)
    labels = np.array([format_level(level) for level in factor.levels], object)[factor.codes]
    rows = pd.DataFrame({"site": labels, "group": groups, "row": np.arange(len(labels))})
    if (is_duplicate := rows.duplicated(["site", "group"])).any():
        raise DataError(
            f"Two rows are both at the site {labels[is_duplicate][0]!r}. If there are several "
            "replicates, name the column that tells them apart with replicate=."
        )
    directed = pd.concat([edges, edges.rename(columns={"a": "b", "b": "a"})]).query("a != b")
    joined = rows.merge(directed, left_on="site", right_on="a").merge(
        rows, "left", left_on=["b", "group"], right_on=["site", "group"]
    )
    edge_indices = joined.dropna()[["row_x", "row_y"]].to_numpy(int).T
    return _build_symmetric_matrix(edge_indices, len(rows)), rows["row"].isin(
        joined["row_x"][joined["row_y"].isna()]
    ).values


def color_graph(adjacency: sparse.csr_array) -> list[Array]:
    """Partition the sites into independent sets by greedy colouring: 2 for a square lattice."""
    colour = np.full(adjacency.shape[0], -1).tolist()
    starts, others = adjacency.indptr.tolist(), adjacency.indices.tolist()
    for site in range(len(colour)):
        used_colours = {colour[other] for other in others[starts[site] : starts[site + 1]]}
        colour[site] = next(k for k in range(len(used_colours) + 1) if k not in used_colours)
    return [np.flatnonzero(np.equal(colour, k)) for k in range(max(colour, default=-1) + 1)]


def _build_symmetric_matrix(edge_indices: Array, size: int) -> sparse.csr_array:
    matrix = sparse.csr_array((np.ones(edge_indices.shape[1]), tuple(edge_indices)), (size, size))
    return ((matrix + matrix.T) > 0).astype(float)
