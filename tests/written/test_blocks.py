"""Independent blocks are found, and no link between latents is missed."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import sample
from scipy import stats
from scipy.sparse.csgraph import connected_components

import likewise as lw


def get_block_sizes(function, **data):
    model = lw.model(function, data)
    return sorted(
        part.dim for part in model.build_joint_density(model.start).parts for _ in range(part.count)
    )


@given(st.integers(0, 10**6))
def test_blocks_are_the_components_of_a_random_graph(seed):
    def pairs(i, j, y):
        u = sample("u", dist.Normal().expand([30]))
        sample("y", dist.Normal(u[i] + u[j], 1), obs=y)

    rng = np.random.default_rng(seed)
    (i, j), y, edges = rng.integers(30, size=(2, 14)), rng.normal(size=14), np.zeros((30, 30))
    edges[i, j] = 1
    assert get_block_sizes(pairs, i=i, j=j, y=y) == sorted(
        np.bincount(connected_components(edges)[1])
    )


@pytest.mark.parametrize(
    ("mean", "expected"),
    [
        (lambda u: u - u.mean(), [6]),
        (lambda u: u.at[0].add(jnp.where(u[1] > 4, 1.0, 0.0)), [1, 1, 1, 1, 2]),
        (lambda u: u.at[0].add(1e-7 * u[5]), [1, 1, 1, 1, 2]),
    ],
)
def test_weak_dependence_is_detected(mean, expected):
    def model(y):
        sample("y", dist.Normal(mean(sample("u", dist.Normal().expand([6]))), 1), obs=y)

    assert get_block_sizes(model, y=np.arange(6.0)) == expected


@pytest.mark.parametrize(
    ("make_distribution", "gaussian"),
    [
        (lambda u: dist.Normal(jnp.cumsum(u) / 2, 1), True),
        (lambda u: dist.Normal(u * u[0], 1), False),
        (lambda u: dist.Normal(jnp.where(u > 9, 0, u), 1), False),
        (lambda u: dist.Normal(u.astype(int), 1), False),
        (lambda u: dist.Normal(0, 1 / u), False),
        (lambda u: dist.StudentT(5, u, 1), False),
    ],
)
def test_only_linear_normal_models_are_exact(make_distribution, gaussian):
    def function(y):
        sample("y", make_distribution(sample("u", dist.Normal().expand([8]))), obs=y)

    y, steps = np.arange(8.0), np.arange(1, 9)
    model = lw.model(function, {"y": y})
    assert ("exact" in model.methods) == gaussian
    if gaussian:
        reference = stats.multivariate_normal(cov=np.minimum.outer(steps, steps) / 4 + np.eye(8))
        assert model.loglik() == pytest.approx((reference.logpdf(y), 0))
