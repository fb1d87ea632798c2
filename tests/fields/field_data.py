"""Simulated fields and dense Gaussian algebra, written without the package."""

import numpy as np
import pandas as pd
from scipy import stats

FORMULA = "z ~ w + field(x, y)"
TRUTH = {"Intercept": 0.2, "w": 0.5, "sd(field)": 1.0, "range": 0.2, "sigma": 0.4}


def compute_distances(a, b=None, columns=("x", "y")):
    a, b = (table[list(columns)].to_numpy(float) for table in (a, a if b is None else b))
    return np.linalg.norm(a[:, None] - b, axis=-1)


def build_covariance(table, params=TRUTH, noise=True):
    matrix = params["sd(field)"] ** 2 * np.exp(-compute_distances(table) / params["range"])
    if "sd(Intercept|g)" in params:
        same = table["g"].to_numpy()[:, None] == table["g"].to_numpy()
        matrix += params["sd(Intercept|g)"] ** 2 * same
    return matrix + noise * params.get("sigma", 0) ** 2 * np.eye(len(table))


def compute_mean(table, params=TRUTH):
    return params["Intercept"] + params["w"] * table["w"].to_numpy()


def compute_dense_loglik(table, params=TRUTH):
    return stats.multivariate_normal(
        compute_mean(table, params), build_covariance(table, params)
    ).logpdf(table["z"])


def simulate_field(rows, seed=0, params=TRUTH):
    """Simulate one surface with Gaussian (z), count and binary responses."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.uniform(size=(rows, 2)), columns=["x", "y"])
    table["w"], table["g"] = rng.standard_normal(rows), rng.integers(0, 6, rows)
    root = np.linalg.cholesky(build_covariance(table, params, noise=False))
    surface = compute_mean(table, params) + root @ rng.standard_normal(rows)
    return table.assign(
        surface=surface,
        z=rng.normal(surface, params["sigma"]),
        count=rng.poisson(np.exp(surface)),
        yes=1 * (surface + rng.logistic(size=rows) > 0),
    )


def assert_gradient(likelihood, x, step=1e-5, tolerance=1e-5):
    steps = step * np.eye(len(x))
    slopes = [
        (likelihood.compute_value(x + h) - likelihood.compute_value(x - h)) / (2 * step)
        for h in steps
    ]
    np.testing.assert_allclose(likelihood.evaluate(x).gradient, slopes, tolerance, tolerance)
