"""A degenerate reference fit of one block falls back, and leaves the other blocks unchanged."""

import numpy as np
import pytest

from likewise.numerics.linalg.batched import apply_or_nan
from likewise.numerics.samplers.mixture import Mixture
from likewise.numerics.samplers.reference import Reference

DEGENERATE = {
    "constant": lambda x: np.ones_like(x),
    "collinear": lambda x: x[:, :1].repeat(x.shape[1], 1),
    "overflow": lambda x: x * 1e200,
    "underflow": lambda x: x * 1e-320,
    "infinite": lambda x: np.where(x > 0, np.inf, x),
    "nan": lambda x: x * np.nan,
}


def make_points(kind):
    points = np.random.default_rng(0).standard_normal((3, 400, 4))
    points[1] = DEGENERATE[kind](points[1])
    return points


def test_a_singular_matrix_gives_nan_only_in_its_own_slot():
    matrices = np.array([2 * np.eye(2), np.ones((2, 2))])
    inverse = apply_or_nan(np.linalg.inv, matrices)
    assert np.array_equal(inverse[0], np.eye(2) / 2)
    assert np.isnan(inverse[1]).all()


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("kind", DEGENERATE)
@np.errstate(all="ignore")
def test_mixture_fit_is_finite_and_other_blocks_are_unchanged(kind, dense):
    points = make_points(kind)
    batch = Mixture.from_points(points, dense).fit_em(points, 3)
    regular = Mixture.from_points(points[::2], dense).fit_em(points[::2], 3)
    assert all(np.isfinite(field).all() for field in batch)
    np.testing.assert_allclose(batch.root[::2], regular.root)


@pytest.mark.parametrize("kind", DEGENERATE)
@np.errstate(all="ignore")
def test_reference_selection_returns_a_usable_reference(kind):
    rng, points = np.random.default_rng(1), make_points(kind)
    root = np.broadcast_to(np.eye(4), (3, 1, 4, 4))
    initial = Reference(Mixture.from_parameters(np.zeros((3, 1)), np.zeros((3, 1, 4)), root, 10.0))
    selected = initial.refit(points, True, rng)
    assert np.isfinite(selected.log_density(points)[::2]).all()
    assert np.isfinite(selected.mixture.draw(10, rng)).all()
