import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import case
from scipy import stats

from likewise.numerics.reference_distributions import compute_weighted_chi_square_tail
from likewise.numerics.roots import find_root


def test_weighted_tails_match_high_precision_values():
    for row in case("composite", "weighted-chisq-tails")["expect"]["tails"]:
        found = [compute_weighted_chi_square_tail(x, row["weights"]) for x in row["x"]]
        np.testing.assert_allclose(found, row["upper_tail"], rtol=1e-6)


@given(st.integers(1, 200), st.floats(-30, -1e-4), st.sampled_from([1, 3, 40, 5000, np.inf]))
def test_equal_weights_give_the_chi_square_and_f_laws(count, log_tail, residual_df):
    distribution = (
        stats.chi2(count) if np.isinf(residual_df) else stats.f(count, residual_df, scale=count)
    )
    x = distribution.isf(np.exp(log_tail))
    found = compute_weighted_chi_square_tail(2.5 * x, [2.5] * count, residual_df)
    assert found == pytest.approx(distribution.sf(x), rel=1e-7)


@pytest.mark.parametrize(
    ("function", "limit", "expected"),
    [
        (lambda t: t**3 - 50, np.inf, (50 ** (1 / 3), "found")),
        (lambda t: 1e4 * t - 1, np.inf, (1e-4, "found")),
        (lambda t: t - 5, 2.0, (2.0, "limit")),
        (lambda t: np.tanh(t) - 2, np.inf, (np.inf, "unbounded")),
        (lambda t: np.inf if t > 1.5 else t - 9, np.inf, (1.5, "limit")),
        (lambda t: np.nan if t > 1.5 else t - 9, np.inf, (np.nan, "failed")),
    ],
)
def test_a_crossing_is_labelled_by_how_the_search_ended(function, limit, expected):
    where, end = find_root(function, 0.0, function(0.0), 1.0, limit)
    assert end == expected[1]
    assert where == pytest.approx(expected[0], rel=1e-6, nan_ok=True)
