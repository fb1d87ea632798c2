"""Out-of-range indices raise DataError wherever JAX would clamp or drop them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from numpyro.contrib.control_flow import scan

import likewise as lw
from likewise.errors import DataError
from likewise.models.custom.tracing.compiled import TracedFunction
from likewise.models.custom.tracing.indices import check_indices

CODES = np.array([0, 1, 2, 2, 1, 0])
Y = np.array([0.1, 1.2, 2.1, 1.9, 0.8, -0.1])
EXAMPLE_ARGUMENTS = np.arange(24.0).reshape(2, 3, 4), np.zeros(2, int)
MESSAGE = "index 3 in an array of 3"


def sum_in_while_loop(a, codes):
    def step(state):
        return state[0] + 1, state[1] + a[jnp.asarray(codes)[state[0]]]

    return lax.while_loop(lambda state: state[0] < len(codes), step, (0, 0.0))[1]


LOOKUPS = {
    "vmap": lambda a, codes: jax.vmap(lambda k: a[k])(codes),
    "jit": jax.jit(lambda a, codes: a[codes]),
    "scan": lambda a, codes: lax.scan(lambda carry, k: (carry, a[k]), 0.0, codes)[1],
    "cond": lambda a, codes: lax.cond(a[0] < 9, lambda: a[codes], lambda: jnp.zeros(6)),
    "while": sum_in_while_loop,
    "batched while": lambda a, codes: jax.vmap(lambda k: sum_in_while_loop(a, k[None]))(codes),
    "checkpoint": lambda a, codes: jax.checkpoint(lambda a: a[codes])(a),
    "scalar": lambda a, codes: a[int(codes.max())],
    "take": jnp.take,
    "comparison": lambda a, codes: 1.0 * (a[codes] > 5),
    "integer table": lambda a, codes: a[jnp.array([0, 0, 1])[codes]],
    "scatter": lambda a, codes: a.at[codes].add(1.0).sum(),
    "segment sum": lambda a, codes: jax.ops.segment_sum(a[0] + Y, codes, 3).sum(),
    "dynamic slice": lambda a, codes: lax.dynamic_slice(a, [codes.max() - 1], [2]).sum(),
    "batched update": lambda a, codes: jax.vmap(
        lambda k: lax.dynamic_update_slice(a, jnp.ones(1), [k]).sum()
    )(codes),
    "numpy": lambda a, codes: a[0] * np.arange(3.0)[codes],
}


def make_model(lookup, codes):
    def function(codes, y):
        numpyro.sample("y", dist.Normal(lookup(numpyro.param("a", np.zeros(3)), codes)), obs=y)

    return lw.model(function, {"codes": codes, "y": Y})


@pytest.mark.parametrize("name", LOOKUPS)
def test_codes_from_one_are_refused_and_codes_from_zero_are_accepted(name):
    assert make_model(LOOKUPS[name], CODES).nobs == 6
    with pytest.raises(DataError, match=MESSAGE):
        make_model(LOOKUPS[name], CODES + 1)


@pytest.mark.parametrize(
    "lookup",
    [
        lambda a, codes: a.at[codes].get(mode="clip"),
        lambda a, codes: a.at[codes].get(mode="fill", fill_value=0),
        lambda a, codes: jax.vmap(lambda k: jnp.where(k < 3, a[k], 0))(codes),
        lambda a, codes: lax.map(lambda k: lax.cond(k < 3, lambda: a[k], lambda: 0.0), codes),
        lambda a, codes: jnp.repeat(a, np.array([3, 3, 0])) + jnp.interp(codes, np.arange(3), a),
    ],
)
def test_a_guarded_index_is_accepted(lookup):
    assert make_model(lookup, CODES + 1).nobs == 6


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.integers(-5, 4), min_size=2, max_size=2))
def test_the_check_agrees_with_numpy(indices):
    traced = TracedFunction(
        lambda a, i: jax.vmap(lambda row: row[i[0], i[1]])(a), *EXAMPLE_ARGUMENTS
    )
    arguments = EXAMPLE_ARGUMENTS[0], np.array(indices)
    try:
        expected = arguments[0][:, *indices]
    except IndexError:
        with pytest.raises(DataError, match=f"index ({indices[0]}|{indices[1]}) in an array"):
            check_indices(traced, arguments)
    else:
        check_indices(traced, arguments)
        assert np.array_equal(traced(*arguments), expected)


def scan_model(codes, y):
    a = numpyro.param("a", np.zeros(3))

    def step(carry, row):
        numpyro.sample("y", dist.Normal(a[row[1]]), obs=row[0])
        return carry, None

    scan(step, 0.0, (y, codes))


def too_many_classes(codes, y):
    z = numpyro.sample("z", dist.Categorical(np.ones(4) / 4))
    numpyro.sample("y", dist.Normal(numpyro.param("a", np.zeros(3))[z]), obs=y)


def data_indexed_by_a_latent(codes, y):
    z = numpyro.sample("z", dist.Categorical(np.ones(2) / 2))
    numpyro.sample("y", dist.Normal(y[z] + y[:3][codes]), obs=y)


@pytest.mark.parametrize("function", [scan_model, too_many_classes, data_indexed_by_a_latent])
def test_numpyro_control_flow_and_discrete_latents_are_checked(function):
    with pytest.raises(DataError, match=MESSAGE):
        lw.model(function, {"codes": CODES + 1, "y": Y})


def test_prediction_simulation_and_estimating_equations_are_checked():
    def bayesian(codes, y):
        a = numpyro.sample("a", dist.Normal().expand([3]))
        numpyro.sample("y", dist.Normal(a[codes]), obs=y)

    def equations(params, data):
        return jnp.eye(3)[data["codes"]] * (data["y"] - params["a"][data["codes"]])[:, None]

    data = {"codes": CODES + 1, "y": Y}
    with pytest.raises(DataError, match=MESSAGE):
        make_model(LOOKUPS["vmap"], CODES).fit().predict({"codes": np.array([0, 3])})
    with pytest.raises(DataError, match=MESSAGE):
        lw.abc(bayesian, data)
    with pytest.raises(DataError, match=MESSAGE):
        lw.fit(equations, data, start={"a": np.zeros(3)}, method="empirical")
