import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from likewise.numerics.optimize import Evaluation, maximize, vectorize_objective


def banana(x, curvature=True):
    hessian = optimize.rosen_hess(x) if curvature else None
    return Evaluation(-optimize.rosen(x), -optimize.rosen_der(x), hessian)


@pytest.mark.parametrize("curvature", [True, False])
def test_a_batch_of_starts_reaches_the_top_of_the_banana(curvature):
    starts = np.random.default_rng(0).uniform(-2, 2, (8, 2))
    optimum = maximize(vectorize_objective(lambda x: banana(x, curvature)), starts)
    assert optimum.converged.all()
    np.testing.assert_allclose(optimum.x, 1, atol=1e-4)


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_bounded_least_squares_matches_scipy(seed, size):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(12, size)) @ rng.normal(size=(size, size))
    target = 3 * rng.normal(size=12)

    def objective(x):
        residual = target - matrix @ x
        return Evaluation(-residual @ residual / 2, matrix.T @ residual, matrix.T @ matrix)

    optimum = maximize(vectorize_objective(objective), rng.random((1, size)), 0, 1)
    exact = optimize.lsq_linear(matrix, target, (0, 1), method="bvls")
    assert optimum.converged[0]
    assert optimum.value[0] == pytest.approx(-exact.cost, abs=1e-9)


def test_an_impossible_start_fails_alone():
    def objective(x, rows):
        return Evaluation((np.log(x) - x)[:, 0], 1 / x - 1, x[:, :, None] ** -2.0)

    optimum = maximize(objective, np.array([[-1.0], [30.0]]))
    assert optimum.converged.tolist() == [False, True]
    assert optimum.x[1, 0] == pytest.approx(1, abs=1e-6)


def test_an_unbounded_function_is_not_converged():
    line = vectorize_objective(lambda x: Evaluation(x[0], np.ones(1), np.zeros((1, 1))))
    assert not maximize(line, np.zeros((1, 1)), max_step=1).converged[0]
