import numpy as np
import pytest
import reference
from scipy import stats

import likewise as lw

MODELS = {
    "poisson": lambda p, rng: rng.poisson(p["rate"][:, None], (len(p["rate"]), 20)),
    "geometric": lambda p, rng: rng.geometric(p["p"][:, None], (len(p["p"]), 20)) - 1,
}
PRIORS = {"poisson": {"rate": stats.expon()}, "geometric": {"p": stats.uniform()}}


def compute_sum(y):
    return y.sum(axis=-1)


@pytest.fixture
def case():
    counts = reference.table("abc_counts.csv").iloc[:, -1].to_numpy()
    return counts, reference.case("abc", "abc-poisson-vs-geometric")["expect"]


@pytest.mark.parametrize("epsilon", [0, None])
def test_insufficient_summary_matches_reference_and_reports_poor_separation(case, epsilon):
    counts, expected = case
    choice = lw.abc(MODELS, counts, PRIORS, summaries=compute_sum, epsilon=epsilon, vectorised=True)
    given_sum = expected["probability_poisson_given_sum"]
    assert choice.probabilities["poisson"] == pytest.approx(given_sum, abs=0.05)
    assert choice.status == "poor-separation"
    assert choice.error_rate > 0.35
    if epsilon == 0:
        assert dict(choice.table["acceptance"]) == pytest.approx(
            expected["probability_of_sum"], rel=0.15
        )


def test_learnt_summaries_agree_with_the_likelihood(case):
    counts, expected = case
    choice = lw.abc(MODELS, counts, PRIORS, vectorised=True)
    assert (choice.best, choice.status) == ("geometric", "ok")
    assert choice.probabilities["poisson"] == pytest.approx(
        expected["probability_poisson_full"], abs=0.05
    )
    assert choice.confusion.sum(axis=1).tolist() == pytest.approx([1, 1])
    assert choice.error_rate == pytest.approx(1 - np.trace(choice.confusion) / 2)
    assert choice.plot().axes


def test_data_from_neither_model_are_flagged():
    choice = lw.abc(MODELS, np.tile([0, 0, 0, 9], 5), PRIORS, vectorised=True, budget=8000)
    assert choice.status == "misfit"
    assert "none of these models" in str(choice)


def test_prior_weights_scale_probabilities():
    identical_models = {name: lambda params, rng: rng.integers(3) for name in "ab"}
    options = {"summaries": lambda k: k, "budget": 20_000, "prior_weights": {"a": 3, "b": 1}}
    choice = lw.abc(identical_models, 1, **options)
    assert choice.probabilities["a"] == pytest.approx(0.75, abs=3 * choice.table.loc["a", "se"])
    assert choice.bayes_factor("a", "b") == pytest.approx(1, abs=0.15)
