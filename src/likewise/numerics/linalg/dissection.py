"""Nested dissection of a graph whose vertices have spatial coordinates."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import bmat, csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_bipartite_matching

from likewise.numerics.arrays import Array

#: A piece with no more vertices than this is not split.
_MAX_LEAF_SIZE = 160


class Separator(NamedTuple):
    """Vertices that are eliminated together, after the pieces that they separate."""

    vertices: Array
    children: tuple[int, ...]


def dissect(graph: csr_array, points: Array) -> list[Separator]:
    """The pieces of a symmetric graph, children before parents. `points` is (vertices, dim)."""
    separators: list[Separator] = []

    def split(vertices: Array, edges: csr_array) -> tuple[int, ...]:
        children: tuple[int, ...] = ()
        if len(vertices) > _MAX_LEAF_SIZE:
            side = _bisect_vertices(edges, points[vertices])
            halves = np.flatnonzero(side), np.flatnonzero(~side)
            covers = _find_vertex_cover(edges[halves[0]][:, halves[1]])
            for half, cover in zip(halves, covers, strict=True):
                children += split(vertices[half[~cover]], edges[half[~cover]][:, half[~cover]])
            vertices = vertices[np.r_[halves[0][covers[0]], halves[1][covers[1]]]]
        if not len(vertices):
            return children
        separators.append(Separator(vertices, children))
        return (len(separators) - 1,)

    split(np.arange(graph.shape[0]), graph)
    return separators


def _bisect_vertices(edges: csr_array, points: Array) -> Array:
    """Cut at the median of the coordinate for which the fewest edges cross."""
    sides = np.argsort(np.argsort(points, axis=0, kind="stable"), axis=0) < len(points) // 2
    crossing = ((edges @ sides.astype(np.float32)) * ~sides).sum(axis=0)
    return sides[:, crossing.argmin()]


def _find_vertex_cover(cut: csr_array) -> tuple[Array, Array]:
    """The fewest rows and columns that touch every entry, by Konig's theorem."""
    rows, columns = cut.shape
    partner = maximum_bipartite_matching(cut, perm_type="column")
    matched = np.flatnonzero(partner >= 0)
    back = csr_array((np.ones(len(matched)), (partner[matched], matched)), (columns, rows))
    source = csr_array((partner < 0)[None])
    paths = bmat([[None, cut, None], [back, None, None], [source, None, csr_array((1, 1))]])
    reached = np.zeros(rows + columns + 1, bool)
    reached[breadth_first_order(paths.tocsr(), rows + columns, return_predecessors=False)] = True
    return ~reached[:rows], reached[rows:-1]
