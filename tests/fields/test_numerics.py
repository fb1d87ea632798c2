"""Neighbour searches and sparse factors, against brute force."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from likewise.numerics import neighbours
from likewise.numerics.linalg.sparse import Pattern, SparseCholesky

point_sets = st.builds(
    lambda seed, size, dim: np.random.default_rng(seed).uniform(size=(size, dim)),
    st.integers(0, 999),
    st.integers(2, 400),
    st.integers(1, 4),
)


def compute_distances(points):
    return np.linalg.norm(points[:, None] - points, axis=-1)


@given(point_sets, st.integers(1, 12))
def test_earlier_neighbours_are_the_nearest_earlier_points(points, count):
    actual, differences = (
        neighbours.find_earlier_neighbours(points, np.arange(len(points)), count),
        compute_distances(points),
    )
    for row, near in enumerate(actual):
        assert near[near >= 0].tolist() == np.argsort(differences[row, :row])[:count].tolist()


@given(point_sets)
def test_maxmin_order_is_independent_of_input_order(points):
    order = neighbours.compute_maxmin_order(points)
    assert sorted(order) == list(range(len(points)))
    np.testing.assert_array_equal(
        points[order], points[::-1][neighbours.compute_maxmin_order(points[::-1])]
    )


def test_maxmin_prefix_covers_the_region():
    points = np.random.default_rng(0).uniform(size=(2000, 2))
    first = neighbours.compute_maxmin_order(points)[:100]
    assert compute_distances(points)[:, first].min(axis=1).max() < 0.13


@given(point_sets)
def test_pairs_within_a_radius(points):
    expected = np.nonzero(np.triu(compute_distances(points) <= 0.2, 1))
    np.testing.assert_array_equal(neighbours.find_pairs_within(points, 0.2), expected)


@given(point_sets, st.floats(0.02, 0.3))
def test_the_sparse_factor_matches_the_dense_one(points, radius):
    size, matrix = len(points), np.maximum(1 - compute_distances(points) / radius, 0) ** 3
    matrix += 0.1 * np.eye(size)
    rows, columns = np.nonzero(np.tril(matrix))
    factor = SparseCholesky(Pattern(rows, columns, points), matrix[rows, columns])
    inverse, root = np.linalg.inv(matrix), factor.apply_covariance_root(np.eye(size))
    assert factor.log_determinant == pytest.approx(np.linalg.slogdet(matrix)[1])
    np.testing.assert_allclose(factor.solve(points), inverse @ points, atol=1e-9)
    np.testing.assert_allclose(factor.compute_selected_inverse(), inverse[rows, columns], atol=1e-9)
    np.testing.assert_allclose(root @ root.T, inverse, atol=1e-9)
