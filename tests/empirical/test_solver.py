"""The inner problem up to the convex hull and beyond, against closed forms and linear programs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

import likewise as lw
from likewise.likelihoods.empirical.dual import DualSolver


def solve(values, weights=None):
    weights = np.ones(values.shape[1]) if weights is None else weights
    return DualSolver(weights).solve(values, np.zeros(len(values)))


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(2, 60))
def test_finite_exactly_inside_the_hull(seed, size, spare):
    rng, n = np.random.default_rng(seed), size + spare
    values = rng.standard_t(2, (size, n)) + rng.normal(size=(size, 1))
    weights = rng.lognormal(0, 2 * (seed % 2), n)
    # The greatest mass that every row can have at once.
    rows = np.vstack([values, np.ones(n)])
    program = np.column_stack([rows, rows.sum(axis=1)])
    solution = linprog(-np.eye(n + 1)[n], A_eq=program, b_eq=np.eye(size + 1)[size])
    dual = solve(values * 10.0 ** rng.integers(-6, 6, (size, 1)), weights)
    assert (dual is not None) == (solution.status == 0 and solution.fun < 0)
    if dual is not None:
        masses = weights * dual.mass_ratios / weights.sum()
        assert masses.min() > 0
        assert rows @ masses == pytest.approx(np.eye(size + 1)[size], abs=1e-6)


@pytest.mark.parametrize("gap", [1e-2, 1e-5, 1e-8, 1e-11])
def test_beside_a_slanted_face(gap):
    """With rows at the corners of a simplex, the masses are the barycentric coordinates."""
    corners, counts = np.array([[0.0, 3, 1], [0, 1, 4]]), np.array([5, 7, 8])
    masses = np.array([0.3, 0.7 - gap, gap])
    values = np.repeat(corners - (corners @ masses)[:, None], counts, axis=1)
    expected = -counts @ np.log(masses * counts.sum() / counts)
    assert solve(values).value == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("point", [(1.5, 0.5), (3, 1), (0.75, 0.25), (1.5, 0.5 - 1e-10)])
def test_on_or_just_beyond_a_face(point):
    corners = np.array([[0.0, 3, 1, 1], [0, 1, 4, 2]])
    assert solve(corners - np.array(point)[:, None]) is None


@pytest.mark.parametrize(("shift", "unit"), [(0, 1), (1e6, 1), (0, 1e-9), (-3, 1e9)])
def test_the_extremes_of_a_sample_are_impossible_in_any_units(shift, unit):
    y = np.random.default_rng(0).lognormal(size=30)
    transformed = (y + shift) * unit
    fit, original_fit = (
        lw.fit("y ~ 1", {"y": sample}, method="empirical") for sample in (transformed, y)
    )
    for end in (transformed.min(), transformed.max()):
        assert fit.test({"Intercept": end}).statistic == np.inf
    near = y.max() - 1e-3
    expected = original_fit.test({"Intercept": near}).statistic
    assert fit.test({"Intercept": (near + shift) * unit}).statistic == pytest.approx(expected)
