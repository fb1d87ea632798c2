"""Choosing components, subsampling, and the distribution of the ratio statistic."""

from itertools import combinations

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

from likewise.errors import NotApplicableError, TooLargeError
from likewise.likelihoods.composite.base import hash_components
from likewise.likelihoods.composite.components import find_group_pairs, split_into_compact_blocks
from likewise.likelihoods.composite.variability import make_window_estimator
from likewise.numerics.reference_distributions import compute_weighted_chi_square_tail


def test_weighted_chi_square_tails():
    for row in reference.case("composite", "weighted-chisq-tails")["expect"]["tails"]:
        tails = [compute_weighted_chi_square_tail(x, row["weights"]) for x in row["x"]]
        assert tails == pytest.approx(row["upper_tail"], rel=1e-6, abs=0)


@given(st.integers(0, 1000), st.sampled_from([None, 0.3, 50.0]))
def test_pairs_equal_brute_force(seed, cutoff):
    rng = np.random.default_rng(seed)
    groups, points = rng.integers(0, 4, 25), rng.random((25, 2))
    expected = {
        (i, j)
        for i, j in combinations(range(25), 2)
        if groups[i] == groups[j] and np.linalg.norm(points[i] - points[j]) <= (cutoff or 9)
    }
    actual = find_group_pairs(groups, points, cutoff)
    assert sorted(map(tuple, actual.T.tolist())) == sorted(expected)
    near = find_group_pairs(groups, points, cutoff, neighbours=2)
    assert set(map(tuple, near.T.tolist())) <= expected


@given(st.integers(0, 1000), st.integers(1, 9))
def test_blocks_are_small_and_within_a_group(seed, size):
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, 3, 40)
    labels = split_into_compact_blocks(groups, rng.random((40, 2)), size)
    assert np.bincount(labels).max() <= size
    assert len(set(zip(labels, groups, strict=True))) == labels.max() + 1
    assert labels.max() + 1 == np.ceil(np.bincount(groups) / size).sum()


def test_too_many_pairs_are_refused_at_once():
    with pytest.raises(TooLargeError, match="cutoff"):
        find_group_pairs(np.zeros(100_000, int))


def test_a_fingerprint_ignores_order_only():
    members = np.array([[1.0, 2, 3], [4, 5, 6]])
    assert hash_components(members, 1.0) == hash_components(members[::-1, ::-1], 1.0)
    assert hash_components(members, 1.0) != hash_components(members, 2.0)
    assert hash_components(members, 1.0) != hash_components(np.array([[1.0, 2, 3], [5, 4, 6]]), 1.0)


def test_windows_recover_the_variance_of_a_total_over_a_correlated_field():
    rng, side, phi = np.random.default_rng(0), 60, 0.5
    points = np.argwhere(np.ones((side, side))).astype(float)
    noise = rng.standard_normal((150, side + 20, side + 20))
    fields = lfilter([1], [1, -phi], lfilter([1], [1, -phi], noise, 1), 2)[:, 20:, 20:]
    lags = np.abs(np.subtract.outer(np.arange(side), np.arange(side)))
    exact = ((phi**lags).sum() / (1 - phi**2)) ** 2
    route = make_window_estimator(lambda field: field.reshape(-1, 1), points)
    ratios = np.array([route.matrices(field)[1].item() for field in fields]) / exact
    assert ratios.mean() == pytest.approx(1, abs=3 * ratios.std() / np.sqrt(150))
    assert 2 / ratios.var() == pytest.approx(route.residual_df, rel=0.5)
    with pytest.raises(NotApplicableError, match="only"):
        make_window_estimator(lambda field: field, points, 50.0)
