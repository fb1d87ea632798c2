"""How often first-order and higher-order tests reject a true hypothesis in small samples.

Run with `python -m benchmarks.validation.small_samples [name ...]`.
"""

import sys

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import likewise as lw


def counts(x, y=None):
    mu = jnp.exp(numpyro.param("b0", 2.0) + numpyro.param("b1", 0.0) * x)
    psi = numpyro.param("psi", 10.0, constraint=dist.constraints.nonnegative)
    numpyro.sample("y", dist.Normal(mu, jnp.sqrt(mu + psi)), obs=y)


def fluorescence_rates(replicates):
    x = np.linspace(-1, 1, 10)
    fit = lw.fit(counts, {"x": x, "y": np.exp(2 + x) + 5 * (-1.0) ** np.arange(10)})
    return fit.calibrate("b1", replicates, params={"b0": 2, "b1": 1, "psi": 20})


def fluorescence():
    print(fluorescence_rates(40_000))


def six_groups(replicates=400):
    """The intervals themselves, so that a data set in which r* declines counts against it."""
    rng, group = np.random.default_rng(0), np.repeat(np.arange(6), [3, 4, 5, 5, 6, 7])
    data, rows = pd.DataFrame({"g": group, "arm": group % 2}), []
    for _ in range(replicates):
        data["y"] = rng.standard_normal(6)[group] + rng.standard_normal(len(group))
        fit, row = lw.fit("y ~ arm + (1 | g)", data), {}
        for method in ("profile", "rstar", "kenward-roger"):
            try:
                lower, upper = fit.confint("arm", method=method).iloc[0, :2]
                row[method] = np.nan if np.isnan(lower + upper) else float(lower < 0 < upper)
            except lw.NotApplicableError:
                row[method] = np.nan
        rows.append(row)
    table = pd.DataFrame(rows)
    table["rstar, or profile where it declines"] = table["rstar"].fillna(table["profile"])
    print(table.agg(["mean", "count"]).T)
    print("Where r* is defined:", table.dropna().mean().round(3).to_dict())


def gamma_regression():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.standard_normal((12, 3)), columns=["a", "b", "c"])
    fit = lw.fit("y ~ a + b + c", data.assign(y=rng.gamma(2, size=12)), family="gamma")
    print(fit.calibrate(["a", "shape"], 10_000))


if __name__ == "__main__":
    for study in (fluorescence, six_groups, gamma_regression):
        if study.__name__ in sys.argv[1:] or not sys.argv[1:]:
            study()
