"""What a printed comparison shows."""

import numpy as np
import pytest
from known_integrals import RepeatedIntegrand, make_normal

import likewise as lw
from likewise.inference.comparison.candidates import LogLikelihoodEstimate, build_comparison
from likewise.inference.comparison.result import Comparison
from likewise.likelihoods.marginal.sampling.integrator import SampledIntegrals


def make_estimate(value, se, reliable, user_parameterised=False):
    part = RepeatedIntegrand(make_normal(1))
    part.is_user_parameterised = user_parameterised
    fields = value, se, 0.5, 1.0, 100, reliable, 1, 1000, 0, 0.0, 0.0
    estimate = LogLikelihoodEstimate(parts=[part])
    estimate.add_sampled_integrals(
        [(SampledIntegrals(*(np.array([field]) for field in fields)), np.array([True]))]
    )
    return estimate


def test_diagnostics_are_printed_only_for_candidates_that_could_matter():
    estimates = {
        "best": make_estimate(0, 0.02, True),
        "uncertain": make_estimate(-12, 3, False),
        "far": make_estimate(-40, 1, False),
    }
    result = build_comparison(estimates, None, 0.05)
    printed = result.summary().tables["Sampling, where it could matter"]
    assert printed.index.tolist() == ["best", "uncertain"]
    assert [note.split(":")[0] for note in result.notes if "did not mix" in note] == ["'uncertain'"]
    assert result.diagnostics.index.tolist() == list(estimates)
    weighted = build_comparison(estimates, {"best": 1, "uncertain": 1e-9, "far": 1e16}, 0.05)
    assert weighted.find_contenders() == ["best", "far"]


@pytest.mark.parametrize("user_parameterised", [False, True])
def test_reparameterisation_is_advised_only_for_latents_that_the_user_wrote(user_parameterised):
    estimates = {
        "a": make_estimate(0, 1, False, user_parameterised),
        "b": LogLikelihoodEstimate(-1.0),
    }
    notes = " ".join(build_comparison(estimates, None, 0.05).notes)
    assert "did not mix" in notes
    assert ("non-centred" in notes) == user_parameterised


@pytest.mark.parametrize("method", ["exact", "aic", "truncated"])
@pytest.mark.parametrize("prior", [None, {0: 1, 1: 30}])
def test_probabilities_follow_from_the_columns_by_the_printed_formula(method, prior):
    if method == "truncated":
        result = lw.compare(np.array([[0, -2.0], [-0.5, 0]]), prior=prior)
    else:
        criterion = ("aic", np.array([8.0, 9.0])) if method == "aic" else None
        result = Comparison.from_logliks([0, 1], [-1, -3], [0, 0], prior=prior, criterion=criterion)
    weights = result.table.eval(
        result.summary().facts["Probability"].removeprefix("proportional to ")
    )
    np.testing.assert_allclose(result.probabilities, weights / weights.sum())
