"""Each example's fit is the maximum of a log-likelihood that was computed another way."""

import pytest
from written_models import EXAMPLES

import likewise as lw

# The validation script runs them all.
QUICK = [
    *("single_precision", "dose_response", "text_columns", "garch", "extremes", "occupancy"),
    *("three_classes", "hidden_markov", "local_level", "conjugate_regression"),
]


@pytest.mark.parametrize("name", QUICK)
def test_fit(name):
    example = EXAMPLES[name]()
    fit = lw.fit(example.function, example.data, **example.options)
    error, max_gradient = example.compute_discrepancies(fit)
    assert fit.status == "ok"
    assert abs(error) < 1e-6 + 4 * fit.loglik_se < 0.1
    assert max_gradient < 0.003
    if name == "local_level":
        assert fit.method == "exact"
