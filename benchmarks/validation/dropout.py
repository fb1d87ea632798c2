"""Coverage of marginal models for a binary response when dropout depends on the last response.

Run with `python -m benchmarks.validation.dropout`. The weak dependence is a case that the test
behind `method="auto"` can miss.
"""

import numpy as np
import pandas as pd

import likewise as lw

CLUSTER_COUNT, TRIAL_COUNT = 200, 200
TRUTH = pd.Series({"Intercept": 0.0, "t": 0.0, "rho": 0.7})


def simulate_study(dependence, rng):
    """A subject leaves after a visit with probability 0.15 + `dependence` times the response."""
    times = np.arange(4)
    correlation = TRUTH["rho"] ** np.abs(times[:, None] - times)
    y = rng.multivariate_normal(np.zeros(4), correlation, CLUSTER_COUNT) > 0
    stays = np.cumprod(rng.random(y.shape) > 0.15 + dependence * y, axis=1).astype(bool)
    ids, t = np.indices(y.shape).reshape(2, -1)
    is_observed = np.insert(stays[:, :-1], 0, True, axis=1).ravel()
    return pd.DataFrame({"id": ids, "t": t, "y": y.ravel()})[is_observed]


def run_study(dependence):
    rng, rows = np.random.default_rng(0), []
    options = {"cluster": "id", "time": "t", "correlation": "ar1", "family": "binomial"}
    for _ in range(TRIAL_COUNT):
        model = lw.models.marginal("y ~ t", simulate_study(dependence, rng), **options)
        fits = {method: model.fit(method) for method in ("pairwise", "exact")}
        fits["auto"] = fits[model.default_method]
        rows.append(
            {method: (fit.params - TRUTH).abs() < 1.96 * fit.se for method, fit in fits.items()}
        )
    coverage = sum(pd.DataFrame(row).astype(float) for row in rows) / TRIAL_COUNT
    print(f"Dependence {dependence}: coverage of 95% Wald intervals\n{coverage}", flush=True)


if __name__ == "__main__":
    for dependence in (0.08, 0.3):
        run_study(dependence)
