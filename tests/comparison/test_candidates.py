"""Models at given parameters, against likelihoods that are known."""

import known_evidence
import known_models
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints

import likewise as lw
from likewise.inference.comparison import candidates


@pytest.mark.parametrize("make", known_models.PAIR_FACTORIES)
def test_log_ratios_by_quadrature_and_by_sampling(make):
    pair = make()
    exact = lw.compare(pair.candidates)
    assert exact.log_ratio("a", "b").value == pytest.approx(pair.log_ratio, abs=1e-5)
    sampled = lw.compare(pair.candidates, method="bridge", tol=0.1)
    value, se = sampled.log_ratio("a", "b")
    assert abs(value - pair.log_ratio) < 3.5 * se < 0.5
    assert sampled.resolved
    assert sampled.best == exact.best == ("a" if pair.log_ratio > 0 else "b")
    assert sampled.log_ratio("b", "a") == (-value, se)


def test_a_funnel_against_a_model_with_other_latents():
    models, expected = known_models.make_eight_schools()
    value, se = lw.compare(models).log_ratio("a", "b")
    assert abs(value - expected) < 3.5 * se < 0.18


@pytest.mark.parametrize(
    "make", [known_evidence.make_vague_regression, known_evidence.make_boundary_mode]
)
def test_evidence(make):
    model, expected = make()
    value, se = model.loglik(method="bridge")
    assert abs(value - expected) < 3.5 * se < 0.1


def test_nan_is_reported_and_given_no_mass():
    model, expected = known_evidence.make_nan_half_space()
    with pytest.warns(RuntimeWarning, match="NaN at"):
        value, se = model.loglik()
    assert abs(value - expected) < 3.5 * se < 0.1


def test_seed_determines_the_result_and_tol_bounds_the_error():
    model = known_models.make_gaussian().model
    close = {"a": model.at({"mu": 0.0}), "b": model.at({"mu": 0.05})}

    def ratio(**options):
        return lw.compare(close, method="bridge", **options).log_ratio("a", "b")

    assert ratio(seed=3) == ratio(seed=3) != ratio(seed=4)
    assert ratio(tol=0.002).se <= 0.002 < ratio().se


def test_an_exhausted_budget_is_unresolved(monkeypatch):
    monkeypatch.setattr(candidates, "compute_budget", lambda latent_count: 4e3)
    candidate = known_models.make_gaussian().candidates["a"]
    result = lw.compare({"a": candidate, "b": candidate}, method="bridge", tol=1e-5)
    assert not result.resolved
    assert "Unresolved" in str(result)


def test_prior_weights_move_probabilities_but_not_ratios():
    pair = known_models.make_bimodal()
    result = lw.compare(pair.candidates, prior={"a": 9, "b": 1})
    odds = 9 * np.exp(pair.log_ratio)
    assert result.order == ["a", "b"]
    assert result.probabilities["a"] == pytest.approx(odds / (1 + odds))
    assert result.log_ratio("a", "b").value == pytest.approx(pair.log_ratio)
    assert [label.get_text() for label in result.plot().axes[0].get_yticklabels()] == ["a", "b"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "brige"}, "bridge"),
        ({"toll": 1}, "tol"),
        ({"tol": 0}, "positive"),
        ({"seed": -1}, "seed"),
        ({"draws": 10}, "truncated"),
        ({"prior": {"a": 1}}, "no weight"),
        ({"prior": {"a": 1, "b": -1}}, "not negative"),
        ({"criterion": "aic"}, "apply to fits"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(lw.LikewiseError, match=message):
        lw.compare(known_models.make_gaussian().candidates, **options)


def test_bad_candidates():
    pair = known_models.make_gaussian()
    candidate = pair.candidates["a"]
    for other, message in [
        (pair.model, "free parameters"),
        (pair.model.fit(), "cannot be ranked"),
        (3.0, "not a float"),
        (known_models.make_bimodal().candidates["a"], "rows|response|data"),
    ]:
        with pytest.raises(lw.LikewiseError, match=message):
            lw.compare({"a": candidate, "b": other})
    with pytest.raises(lw.LikewiseError, match="at least two"):
        lw.compare({"a": candidate})


def test_an_improper_prior_has_no_evidence():
    def flat(y):
        mean = numpyro.sample("mean", dist.ImproperUniform(constraints.real, (), ()))
        numpyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    with pytest.raises(lw.LikewiseError, match="improper"):
        lw.model(flat, {"y": np.zeros(3)}).loglik()
