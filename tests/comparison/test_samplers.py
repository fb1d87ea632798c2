"""The samplers against known moments. Tolerances are multiples of the Monte Carlo error.

Chains are independent, so that error is the scatter of their means and needs no autocorrelation.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from known_integrals import (
    RepeatedIntegrand,
    make_banana,
    make_funnel,
    make_log_gamma,
    make_normal,
    make_normal_mixture,
)
from scipy import special, stats

from likewise.likelihoods.marginal.sampling.density_adapters import CountingDensity
from likewise.likelihoods.marginal.sampling.integrator import Integrator
from likewise.numerics.samplers.conditional_scale import ConditionalScale
from likewise.numerics.samplers.mcmc_kernels import ChainState, jump_along_axis, step_chains
from likewise.numerics.samplers.mixture import Mixture, draw_antithetic
from likewise.numerics.samplers.reference import AlignedTarget, Reference
from likewise.numerics.samplers.tempering import TemperatureLadder, anneal
from likewise.numerics.samplers.transport_maps import FunnelMap, SinhArcsinhMap
from likewise.numerics.samplers.weights import normalize_weights, resample

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

#: By name: a density, and the mean and second moment of each coordinate.
TARGETS = {
    "correlated": (make_normal(4, 1.0, 2.0, 0.7), 1.0, 5.0),
    "skewed": (
        make_log_gamma(3, 2.0),
        special.digamma(2),
        special.polygamma(1, 2) + special.digamma(2) ** 2,
    ),
    "banana": (make_banana(2, 0.5), [0, 0.5], [1, 0.91]),
    "bimodal": (make_normal_mixture(2, [0.3, 0.7], [-2, 2], [1, 0.5]), 0.8, 0.3 * 5 + 0.7 * 4.25),
}


def assert_mean(replicates, expected):
    """The mean over the first axis is within the two-sided 1e-4 quantile of its error."""
    count = len(replicates)
    z = (replicates.mean(0) - expected) / (replicates.std(0, ddof=1) / np.sqrt(count))
    assert np.abs(z).max() < stats.t.isf(5e-5, count - 1), z


def assert_moments(draws, mean, second_moment):
    """`draws` is (independent chains, draws of each, dim)."""
    assert_mean(draws.mean(1), mean)
    assert_mean((draws**2).mean(1), second_moment)


def make_mixture(means, sd, df=8.0, count=1):
    means = np.tile(np.array(means, float), (count, 1, 1))
    root = np.broadcast_to(sd * np.eye(means.shape[2]), (*means.shape, means.shape[2]))
    return Mixture.from_parameters(np.zeros(means.shape[:2]), means, root, df)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("hamiltonian", [False, True])
@pytest.mark.parametrize("name", TARGETS)
def test_kernels_preserve_the_target_and_move(name, hamiltonian, rng):
    density, *moments = TARGETS[name]
    target = CountingDensity(RepeatedIntegrand(density))
    target.is_differentiable = hamiltonian
    frame = make_mixture([[-1] * density.dim, [1.5] * density.dim], 1.5)
    start = density.draw(1000, rng)[None]
    state, draws = ChainState.from_points(start, target, frame), []
    for _ in range(30):
        state, _ = step_chains(target, frame, state, np.ones((1, 1)), np.full((1, 1), 0.5), rng)
        draws.append(state.x[0])
    assert (state.x != start).mean() > 0.95
    assert_moments(np.stack(draws[15:], 1), *moments)


@pytest.mark.parametrize("hamiltonian", [False, True])
def test_kernels_converge_to_the_tempered_density(hamiltonian, rng):
    density, beta, frame = make_normal(2, 2.0, 0.5), 0.3, make_mixture([[0, 0]], 1.0)
    target = CountingDensity(RepeatedIntegrand(density))
    target.is_differentiable = hamiltonian
    grid = np.stack(np.meshgrid(*[np.linspace(-5, 8, 131)] * 2), 2).reshape(-1, 2)
    weights = normalize_weights(
        beta * density.log_density(grid) + (1 - beta) * frame.log_density(grid[None])[0]
    )
    state, draws = ChainState.from_points(frame.draw(500, rng), target, frame), []
    for _ in range(60):
        state, _ = step_chains(
            target, frame, state, np.full((1, 1), beta), np.full((1, 1), 0.5), rng
        )
        draws.append(state.x[0])
    assert_moments(np.stack(draws[40:], 1), weights @ grid, weights @ grid**2)


def test_axis_jumps_cross_a_target_far_wider_than_the_frame(rng):
    target, frame = (
        CountingDensity(RepeatedIntegrand(make_normal(2, 10.0, 20.0))),
        make_mixture([[0, 0]], 1.0),
    )
    state = ChainState.from_points(frame.draw(500, rng), target, frame)
    for _ in range(100):
        state = jump_along_axis(target, frame, state, np.ones((1, 500)), rng)
    assert_moments(state.x[0, :, None], 10.0, 500.0)


def test_parallel_tempering_weighs_separated_modes(rng):
    target = CountingDensity(
        RepeatedIntegrand(make_normal_mixture(2, [0.2, 0.8], [-5, 5], [0.5, 0.5]))
    )
    frame = make_mixture([[0, 0]], 5.0)
    start = ChainState.from_points(np.full((1, 64, 2), -5.0), target, frame)
    ladder, draws = (
        TemperatureLadder.start(start, np.array([[0.02, 0.08, 0.3, 1]]), np.array([0.15])),
        [],
    )
    for _ in range(120):
        ladder.step_within_temperatures(target, frame, rng)
        ladder.swap(ChainState.from_points(frame.draw(64, rng), target, frame), rng)
        draws.append(ladder.x[0, -1])
    assert_moments(np.stack(draws[80:], 1), 3.0, 25.25)


@pytest.mark.parametrize("name", ["correlated", "skewed"])
def test_annealing_gives_the_moments_and_the_integral(name, rng):
    density, *moments = TARGETS[name]
    broad = make_mixture([[0] * density.dim], 5.0, count=16)
    particles, log_integrals = anneal(
        CountingDensity(RepeatedIntegrand(density, 16)), broad, 512, rng
    )
    assert_moments(particles, *moments)
    assert_mean(np.exp(log_integrals), 1.0)


@pytest.mark.parametrize("name", TARGETS)
def test_adaptive_sampler_draws_have_the_moments(name, rng):
    density, *moments = TARGETS[name]
    integrator = Integrator(RepeatedIntegrand(density), 2e5, rng)
    integrator.advance(np.array([2.0]))
    assert_moments(integrator.sample_posterior(100)[:, :, 0], *moments)


def test_mixture_draws_follow_its_density(rng):
    density, mean, _ = TARGETS["correlated"]
    mixture = make_mixture([[0] * 4, [2] * 4], 2.0)
    x = mixture.draw(100_000, rng)
    weights = np.exp(density.log_density(x[0]) - mixture.log_density(x)[0])
    assert_mean(weights, 1.0)
    assert_mean(weights[:, None] * x[0], mean)


def test_balanced_draws_follow_their_density(rng):
    z, log_density = draw_antithetic(64, 400, 3, rng)
    weights = np.exp(stats.norm.logpdf(z).sum(2) - log_density)
    assert_mean(weights.mean(0), 1.0)
    assert_mean((weights[..., None] * z**2).mean(0), 1.0)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.floats(-30, 30), min_size=1, max_size=12), st.integers(1, 200))
def test_systematic_resampling_counts_are_within_one_of_their_expectation(log_weights, n):
    log_weights, points = np.array([log_weights]), np.arange(len(log_weights))[None, :, None]
    counts = np.bincount(
        resample(points, log_weights, n, np.random.default_rng(0)).ravel(), minlength=points.size
    )
    assert np.abs(counts - n * normalize_weights(log_weights)[0]).max() <= 1 + 1e-9


def fit_transport_map(kind, density, rng):
    points = density.draw(1000, rng)[None]
    if kind is ConditionalScale:
        return kind.fit(points[:, :96], CountingDensity(RepeatedIntegrand(density)).log_density)
    return (
        SinhArcsinhMap.fit(points)
        if kind is SinhArcsinhMap
        else FunnelMap.fit(points, with_hub=True)
    )


@pytest.mark.parametrize("kind", [SinhArcsinhMap, FunnelMap, ConditionalScale])
def test_transport_map_inverse_jacobian_and_gradient_match_finite_differences(kind, rng):
    density = make_funnel(4)
    transport_map = fit_transport_map(kind, density, rng)
    if kind is ConditionalScale:  # Give every term of the mean a coefficient.
        transport_map = transport_map._replace(
            mean_coefficients=rng.standard_normal((1, 3, 4)) * transport_map.is_child,
            location_slopes=0.3 * transport_map.slopes,
            intercept=0 * transport_map.intercept,
            log_scale=0 * transport_map.log_scale,
        )
    z, steps = rng.standard_normal((1, 1, 4)), 1e-6 * np.eye(4)
    x, log_jacobian = transport_map.forward(z)
    np.testing.assert_allclose(transport_map.inverse(x), z)
    jacobian = (transport_map.forward(z + steps)[0] - transport_map.forward(z - steps)[0])[0] / 2e-6
    assert log_jacobian[0, 0] == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-6)
    aligned = AlignedTarget(
        CountingDensity(RepeatedIntegrand(density)),
        Reference(Mixture.make_standard(1, 4), (transport_map,)),
    )
    expected = (aligned.log_density(z + steps) - aligned.log_density(z - steps)) / 2e-6
    np.testing.assert_allclose(aligned.gradient(z)[1][0], expected, rtol=1e-5, atol=1e-6)


def test_conditional_scale_standardises_a_funnel_beyond_its_draws(rng):
    transport_map = fit_transport_map(ConditionalScale, make_funnel(4), rng)
    standard = np.array([[[1.0, -0.5, 2.0, -20.0]]])
    deep = np.append(standard[0, 0, :3] * np.exp(-10), -20.0)
    np.testing.assert_allclose(transport_map.inverse(deep[None, None]), standard, rtol=0.02)


def test_conditional_scale_finds_no_funnel_in_a_normal_density(rng):
    assert fit_transport_map(ConditionalScale, make_normal(4, correlation=0.8), rng) is None
