"""The compiled filter against dense linear algebra, and its integrals against brute force."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

from likewise.models.applications.curves.curve_batch import CurveBatch
from likewise.models.applications.curves.integrands import CurveIntegrands
from likewise.models.applications.curves.model import CurveModel, evaluate_splines
from likewise.models.applications.curves.scoring import compare_classes

seeds = st.integers(0, 10_000)


def make_example(seed, width=1, templates=1):
    rng, points = np.random.default_rng(seed), 12
    values = rng.normal(size=(points, width))
    values[rng.integers(points, size=2), 0] = np.nan
    curve = CurveBatch(
        np.r_[0, np.sort(rng.random(points - 1))], values, np.array([points]), np.r_[0]
    )
    model = CurveModel(
        mean=rng.normal(size=(templates, width, 7)),
        log_scale=0.2 * rng.normal(size=(templates, width, 7)),
        process=np.tile([0.3, 0.5, 0.4, 0.2, 0.3, 1.0], (templates, width, 1)),
        correlation=np.tile(0.6 * np.eye(width) + 0.4, (templates, 1, 1)),
        dof=5.0,
        root=0.08 * np.eye(6),
    )
    return model, curve, rng.normal(size=(1, 6))


@given(seeds)
def test_the_gaussian_limit_is_a_multivariate_normal(seed):
    model, curve, w = make_example(seed)
    model = replace(model, dof=1e7, log_scale=0 * model.log_scale)
    effects, is_observed = model.compute_effects(w), curve.is_observed[:, 0]
    mean = (
        np.exp(effects[0, 0])
        * evaluate_splines(model.mean, model.warp_times(curve, effects), 0)[:, 0]
    )
    lag = np.abs(np.subtract.outer(curve.times[is_observed], curve.times[is_observed]))
    smooth, rough = (1 + lag / 0.2) * np.exp(-lag / 0.2), np.exp(-lag / 0.3)
    covariance = np.exp(2 * effects[0, 1]) * (0.3 * np.eye(len(lag)) + 0.5 * smooth + 0.4 * rough)
    expected = stats.multivariate_normal(mean[is_observed], covariance).logpdf(
        curve.values[is_observed, 0]
    )
    density = CurveIntegrands(model, curve, np.r_[0]).log_density(w[None])
    assert_allclose(density, expected + stats.norm.logpdf(w).sum(), atol=1e-3)


@given(seeds, st.integers(1, 3))
def test_the_gradient_matches_finite_differences(seed, width):
    model, curve, w = make_example(seed, width)
    pairs, steps = CurveIntegrands(model, curve, np.r_[0]), 1e-6 * np.eye(6)[:, None]
    expected = (pairs.log_density(w + steps) - pairs.log_density(w - steps)) / 2e-6
    assert_allclose(pairs.expand(w)[1], expected.T, atol=1e-5)


@given(seeds)
def test_warps_are_monotone(seed):
    model, curve, w = make_example(seed)
    assert np.diff(model.warp_times(curve, model.compute_effects(20 * w))).min() >= -1e-12


def test_log_ratios_match_sampling_from_the_prior():
    model, curve, _ = make_example(0, width=2, templates=3)
    pairs = CurveIntegrands(model, curve.take(np.zeros(3, int)), np.arange(3))
    draws = np.random.default_rng(1).normal(size=(100_000, 3, 6))
    logs = logsumexp(pairs.log_density(draws) - stats.norm.logpdf(draws).sum(2), axis=0)
    result = compare_classes(pairs, dict.fromkeys("abc", 1.0), 0.0, "auto", 0.03, seed=0)
    for name, expected in zip("bc", logs[1:] - logs[0], strict=True):
        ratio = result.log_ratio(name, "a")
        assert ratio.se < 0.1
        assert abs(ratio.value - expected) < 4 * np.hypot(ratio.se, 0.01)
