import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from likewise.errors import TooLargeError
from likewise.numerics.linalg.elimination import encode_pair, plan_elimination, sort_unique
from likewise.numerics.linalg.iterative import IterativeLayout


def make_pattern(kind, rng, n=1500):
    """Return each variable's stage, and the variables that each row links."""
    if kind == "chain":
        return np.zeros(n + 1, int), np.stack([np.arange(n), np.arange(n) + 1])
    if kind == "nested":
        codes = [np.arange(n) // width for width in (3, 12, 60)]
    elif kind == "complete":
        codes = np.divmod(np.arange(n), 15)
    else:
        codes = [rng.integers(levels, size=n) for levels in (300, 120, 4)[: 2 + (kind == "three")]]
    counts = [code.max() + 1 for code in codes]
    index = np.array(codes) + (np.cumsum(counts) - counts)[:, None]
    return np.repeat(np.arange(len(counts)), counts), index


def make_matrices(stages, index, rng, build):
    size = len(stages)
    design = np.zeros((index.shape[1], size))
    np.put_along_axis(design, index.T, 1 + 0.3 * rng.normal(size=index.T.shape), axis=1)
    dense = np.eye(size) + design.T @ design
    i, j = np.nonzero(np.triu(dense))
    layout = build(stages, sort_unique(encode_pair(i[i < j], j[i < j], size)))
    entries = np.zeros(layout.length)
    entries[layout.get_entry_indices(i, j)] = dense[i, j]
    return dense, layout, entries, (i, j)


@pytest.mark.parametrize("kind", ["chain", "nested", "complete", "two", "three"])
def test_against_dense_algebra(kind):
    rng = np.random.default_rng(0)
    dense, layout, entries, nonzero = make_matrices(
        *make_pattern(kind, rng, 600), rng, plan_elimination
    )
    factor, inverse = layout.factor(entries), np.linalg.inv(dense)
    assert factor.log_determinant == pytest.approx(np.linalg.slogdet(dense).logabsdet)
    np.testing.assert_allclose(factor.solve(np.eye(len(dense))), inverse, atol=1e-12)
    np.testing.assert_allclose(
        factor.inverse()[layout.get_entry_indices(*nonzero)], inverse[nonzero], atol=1e-12
    )
    root = factor.apply_covariance_root(np.eye(len(dense)))
    np.testing.assert_allclose(root @ root.T, inverse, atol=1e-12)


@given(st.integers(2, 90), st.integers(1, 150), st.integers(1, 4), st.integers(0, 99))
def test_any_pattern(size, rows, stage_count, seed):
    rng = np.random.default_rng(seed)
    stages = np.sort(rng.integers(stage_count, size=size))
    dense, layout, entries, nonzero = make_matrices(
        stages, rng.integers(size, size=(3, rows)), rng, plan_elimination
    )
    actual = layout.factor(entries.copy()).inverse()[layout.get_entry_indices(*nonzero)]
    np.testing.assert_allclose(actual, np.linalg.inv(dense)[nonzero], atol=1e-10)
    entries[layout.get_entry_indices(*np.full((2, 1), size - 1))] = -1
    assert layout.factor(entries) is None


@pytest.mark.parametrize("kind", ["two", "three"])
def test_estimates_lie_within_their_error(kind):
    rng = np.random.default_rng(0)
    dense, layout, entries, _ = make_matrices(
        *make_pattern(kind, rng), rng, lambda *a: IterativeLayout(*a, rng)
    )
    factor, inverse = layout.factor(entries), np.linalg.inv(dense)
    difference = factor.log_determinant - np.linalg.slogdet(dense).logabsdet
    assert abs(difference) < 4 * factor.error < 10
    np.testing.assert_allclose(factor.solve(np.ones(len(dense))), inverse.sum(axis=1), atol=1e-6)
    diagonal = np.arange(len(dense))
    trace = factor.inverse()[layout.get_entry_indices(diagonal, diagonal)].sum()
    assert trace == pytest.approx(np.trace(inverse), rel=0.02)


def test_a_factor_that_would_fill_in_is_refused():
    rng = np.random.default_rng(0)
    i, j = rng.integers(10_000, size=200_000), 10_000 + rng.integers(5_000, size=200_000)
    with pytest.raises(TooLargeError):
        plan_elimination(np.repeat([0, 1], [10_000, 5_000]), sort_unique(encode_pair(i, j, 15_000)))
