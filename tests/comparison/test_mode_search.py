"""Evidence where much of the mass lies in a narrow mode, a neck or one of many peaks."""

import evidence_cases
import jax.numpy as jnp
import known_evidence
import numpy as np
import numpyro
import pytest
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm
from known_integrals import NormalisedDensity, RepeatedIntegrand, make_normal
from scipy import special

import likewise as lw
from likewise.likelihoods.marginal.sampling.adaptive_allocation import integrate_candidates
from likewise.likelihoods.marginal.sampling.integrator import Integrator


def assert_within_error(result, expected, expected_se=0.0):
    value, se = result
    assert se < 0.05
    assert abs(value - expected) < 4 * np.hypot(se, expected_se)


def make_black_box(spike_mean, spike_sd):
    """An equal mixture of a standard normal and a narrow normal, with no traced computation."""
    dim = len(spike_mean)
    means, sds = np.array([np.zeros(dim), spike_mean]), np.array([1.0, spike_sd])

    def compute_terms(x):
        squares = ((x[:, None] - means) ** 2).sum(2) / sds**2
        return -squares / 2 - dim * np.log(sds * np.sqrt(2 * np.pi)) - np.log(2)

    def compute_gradient(x):
        weights = special.softmax(compute_terms(x), 1) / sds**2
        return weights @ means - weights.sum(1, keepdims=True) * x

    return NormalisedDensity(
        dim, lambda x: np.logaddexp.reduce(compute_terms(x), 1), None, compute_gradient
    )


@pytest.mark.parametrize("label", ["spike_and_slab_10", "eggbox", "pima"])
def test_reference_cases(label):
    model, *expected = evidence_cases.load_case(label)
    assert_within_error(model.loglik(), *expected)


@pytest.mark.parametrize(("dim", "layout"), [(20, "dense"), (3, "dense")])
def test_spike_and_slab_at_random_positions(dim, layout):
    model, expected = evidence_cases.draw_spike_and_slab(dim, layout, np.random.default_rng(dim))
    value, se = model.loglik()
    assert abs(value - expected) < 4 * se + 1e-6 < 0.2


@pytest.mark.parametrize(
    "combine",
    [
        lambda terms: logsumexp(terms.sum(1)),
        lambda terms: jnp.log(jnp.exp(terms[0]).prod() + jnp.exp(terms[1]).prod()),
        lambda terms: jnp.maximum(terms[0].sum(), terms[1].sum()),
    ],
    ids=["logsumexp", "sum_of_products", "maximum"],
)
def test_components_are_found_however_the_sum_is_written(combine):
    means = np.array([np.linspace(-2, 6, 12), np.full(12, 2.0)])

    def function():
        x = evidence_cases.sample_box(-4.0, 8.0, 12)
        numpyro.factor("likelihood", combine(norm.logpdf(x, means, np.array([[0.1], [1.0]]))))

    model = lw.model(function, {})
    (block,) = model.build_joint_density(model.at().x).parts
    points = -4 + 12 * special.expit(block.find_component_starts(np.zeros((1, 12)))[:, 0])
    assert np.abs(points - means[0]).max(1).min() < 0.05


@pytest.mark.parametrize(
    ("spike_mean", "spike_sd"),
    [
        (np.r_[np.zeros(8), -4, 3], 0.3),
        (np.r_[0, 5, np.zeros(18)], 0.1),
        (np.array([2, -3, 2, 2, -2]), 0.3),
        (np.zeros(10), 0.01),
    ],
    ids=["two_coordinates", "one_coordinate", "all_coordinates", "concentric"],
)
def test_black_box_spike_is_found(spike_mean, spike_sd):
    blocks = RepeatedIntegrand(make_black_box(spike_mean, spike_sd))
    integrals = integrate_candidates(blocks, np.zeros(1), tol=0.03, budget=2e6)
    assert_within_error((integrals.value[0], integrals.se[0]), 0)


def test_external_draws_that_miss_a_spike():
    rng, density = np.random.default_rng(0), make_black_box(np.r_[0, 4, 0, 0, -3, 0, 0, 0], 0.3)
    draws = rng.standard_normal((2000, 8))
    log_joints = {"a": density.log_density, "b": make_normal(8).log_density}
    result = lw.compare_draws(log_joints, {"a": draws, "b": draws})
    assert_within_error(result.log_ratio("a", "b"), 0)
    assert "miss 1 of the 2 modes" in " ".join(result.notes)


def test_search_takes_its_share_of_the_budget_on_an_easy_density():
    with np.errstate(all="ignore"):
        integrator = Integrator(RepeatedIntegrand(make_normal(10)), 1e6, np.random.default_rng(0))
    assert integrator.integrals.evaluations[0] >= 0.02 * 1e6


def test_bridge_below_the_importance_sample_is_unreliable():
    with np.errstate(all="ignore"):
        integrator = Integrator(RepeatedIntegrand(make_normal(3)), 1e5, np.random.default_rng(0))
        integrator.advance(np.array([2.0]))
        assert integrator.integrals.reliable[0]
        integrator.chain_batches[0].accumulator.centre -= np.log(
            2
        )  # As if half of the mass had been lost.
        integrator.advance(np.ones(1))
    assert not integrator.integrals.reliable[0]
    assert abs(integrator.integrals.value[0]) < 2 * integrator.integrals.se[0]


def test_horseshoe():
    model, expected = known_evidence.make_horseshoe(
        [0.3, -0.8, 0.1, 4.5, -0.4, 1, -3.8, 0.6, 0.2, -1.1]
    )
    assert_within_error(model.loglik(), expected)
