"""Olsen's table, theorem and algorithms."""

from functools import cache

import known_models
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st

import likewise as lw


def test_the_order_in_the_paper():
    result = lw.compare(reference.table("olsen_table1.csv"))
    assert list(map(int, result.order)) == [4, 7, 6, 3, 2, 10, 8, 5, 1, 9]
    assert result.table["wins"].tolist() == list(range(10, 0, -1))
    assert result.log_ratio("4", "7").value == pytest.approx(79.58 - 56.34)


def test_a_cycle_has_no_winner():
    result = lw.compare(-np.array([[0, 1, 2], [2, 0, 1], [1, 2, 0]]))
    assert result.best is None
    assert not result.resolved
    assert "No candidate beats all the others" in str(result)


@cache
def make_four_state_model():
    def function(y):
        prior, chance = numpyro.param("prior", np.ones(4)), numpyro.param("chance", np.ones(4) / 2)
        z = numpyro.sample("z", dist.Categorical(prior / prior.sum()))
        numpyro.sample("y", dist.Binomial(5, chance[z]), obs=y)

    return lw.model(function, {"y": np.array([2])})


@given(st.lists(st.floats(0.02, 0.98), min_size=24, max_size=24))
def test_theorem_1_on_discrete_models(numbers):
    priors, chances = np.reshape(numbers, (2, 3, 4))
    joint = priors / priors.sum(1, keepdims=True) * 10 * chances**2 * (1 - chances) ** 3
    candidates = {
        k: make_four_state_model().at({"prior": priors[k], "chance": chances[k]}) for k in range(3)
    }
    result = lw.compare(candidates, method="truncated")
    likelihood = joint.sum(1)
    d = np.minimum(joint[:, None], joint).sum(2) / likelihood[:, None]
    np.testing.assert_allclose(result.truncated, np.log(d), atol=1e-10)
    np.testing.assert_allclose(
        result.log_ratios, np.log(likelihood[:, None] / likelihood), atol=1e-10
    )
    assert likelihood[result.order[0]] == pytest.approx(likelihood.max())


def test_without_overlap_algorithm_1_is_exact_and_algorithm_2_reports_its_error():
    pair = known_models.make_gaussian()
    exact = lw.compare(pair.candidates, method="truncated")
    assert exact.log_ratio("a", "b").value == pytest.approx(256)
    np.testing.assert_allclose(lw.compare(pair.candidates).truncated, exact.truncated)
    value, se = lw.compare(pair.candidates, method="truncated", draws=500).log_ratio("a", "b")
    assert abs(value - 256) < 3 * se


def test_algorithm_2_with_discrete_and_continuous_latents():
    pair = known_models.make_discrete_mixture()
    value, se = lw.compare(pair.candidates, method="truncated", draws=2000).log_ratio("a", "b")
    assert abs(value - pair.log_ratio) < 3.5 * se < 1


def test_other_latents_are_refused():
    with pytest.raises(lw.LikewiseError, match="same latent variables"):
        lw.compare(known_models.make_eight_schools()[0], method="truncated")
