"""Bias, coverage and the level of tests for fields, in simulation.

Run with `python -m benchmarks.validation.fields [study] [replicates]`.
"""

import sys
from collections import Counter

import numpy as np
import pandas as pd

import likewise as lw

FORMULA = "z ~ w + field(x, y)"
TRUTH = {"Intercept": 0.2, "w": 0.5, "sd(field)": 1.0, "range": 0.05}
TIMED = {"Intercept": 0.2, "w": 0.5, "sd(field)": 1.0, "range": 0.2, "time_range": 2.0}


def apart(points):
    return np.linalg.norm(points[:, None] - points, axis=-1)


def scattered(sites):
    """A region twenty ranges wide, and the correlation of its sites."""
    places = np.random.default_rng(0).uniform(size=(sites, 2))
    return pd.DataFrame(places, columns=["x", "y"]), np.exp(-apart(places) / TRUTH["range"])


def stations(in_time):
    """Twenty stations on 25 days, with this correlation at each lag."""
    places = np.random.default_rng(0).uniform(size=(20, 2)).repeat(25, axis=0)
    table = pd.DataFrame(places, columns=["x", "y"]).assign(t=np.tile(np.arange(25), 20))
    lags = apart(table[["t"]].to_numpy()) / TIMED["time_range"]
    return table, np.exp(-apart(places) / TIMED["range"]) * in_time(lags)


def data_sets(design, count, family="gaussian"):
    """The covariate has a trend, so that its error depends on the field."""
    (table, correlation), rng = design, np.random.default_rng(1)
    root = np.linalg.cholesky(correlation)
    table = table.assign(w=np.sin(6 * table["x"]) + 0.7 * rng.standard_normal(len(table)))
    for _ in range(count):
        eta = 0.2 + 0.5 * table["w"].to_numpy() + root @ rng.standard_normal(len(table))
        if family == "binomial":
            yield table.assign(z=eta + rng.logistic(size=len(eta)) > 0)
        else:
            z = rng.poisson(np.exp(eta)) if family == "poisson" else rng.normal(eta, 0.5)
            yield table.assign(z=z)


def study(label, design, count, formula=FORMULA, truth=TRUTH, **options):
    """A profile interval covers when its test accepts. The last test is of both coefficients."""
    nulls = {name: {name: value} for name, value in truth.items() if name != "sd(field)"}
    nulls["coefficients"] = {name: truth[name] for name in ("Intercept", "w")}
    estimates, accepted, statuses = [], [], Counter()
    for table in data_sets(design, count, options.get("family", "gaussian")):
        fit = lw.fit(formula, table, **options)
        statuses[fit.method, fit.status] += 1
        estimates.append(fit.params[list(truth)])
        accepted.append({name: fit.test(null).pvalue > 0.05 for name, null in nulls.items()})
    columns = {
        "truth": pd.Series(truth),
        "median": pd.DataFrame(estimates).median(),
        "coverage": pd.DataFrame(accepted).mean(),
    }
    print(label, dict(statuses), pd.DataFrame(columns).round(3).T.to_string(), sep="\n", flush=True)


def pairwise(count=500):
    study("Gaussian, pairwise, 250 sites", scattered(250), count, method="pairwise")


def tapered(count=80):
    study("Gaussian, tapered, 300 sites", scattered(300), count, method="tapered")


def vecchia(count=80):
    study("Gaussian, Vecchia, 1,000 sites", scattered(1000), count, neighbours=10)


def poisson(count=100):
    options = {"family": "poisson", "method": "pairwise"}
    study("Poisson, pairwise, 250 sites", scattered(250), count, **options)


def binary(count=40):
    study("Binary, default, 400 sites", scattered(400), count, family="binomial")


def space_time(count=50):
    design = stations(lambda lags: np.exp(-lags))
    formula = "z ~ w + field(x, y, t, kernel='separable')"
    study("Separable, Vecchia", design, count, formula, TIMED, neighbours=20)
    study("Separable, pairwise", design, count, formula, TIMED, method="pairwise")


def separability(count=40):
    formula = "z ~ w + field(x, y, t, kernel='gneiting')"
    for options in ({"neighbours": 20}, {"method": "pairwise"}):
        tables = data_sets(stations(lambda lags: 1 / (1 + lags)), count)
        fits = (lw.fit(formula, table, **options) for table in tables)
        pvalues = np.array([fit.test({"interaction": 0}).pvalue for fit in fits])
        print(f"{options}: {np.mean(~(pvalues > 0.05)):.1%} of {count} true nulls are rejected")


def kriging(count=70):
    """95% limits at 30 new sites, from 30 sites in a region five ranges wide."""
    coverages = []
    for seed in range(count):
        rng = np.random.default_rng(seed)
        table = pd.DataFrame(rng.uniform(size=(60, 2)), columns=["x", "y"])
        correlation = np.exp(-apart(table.to_numpy()) / 0.2)
        table["w"], table["g"] = rng.standard_normal(60), rng.integers(0, 6, 60)
        field = np.linalg.cholesky(correlation) @ rng.standard_normal(60)
        table["surface"] = 0.2 + 0.5 * table["w"] + field
        table["z"] = rng.normal(table["surface"], 0.4)
        fit, new, coverage = lw.fit(FORMULA, table[:30]), table[30:], {}
        for method in ("auto", "wald"):
            for interval, column in (("prediction", "z"), ("confidence", "surface")):
                limits = fit.predict(new, interval=interval, method=method)
                is_inside = new[column].between(limits["lower"], limits["upper"])
                coverage[f"{method}, {interval}"] = is_inside.mean()
        coverages.append(coverage)
    print(pd.DataFrame(coverages).agg(["mean", "sem"]).round(3).to_string())


def no_field(count=300):
    """The level of the test of a field against none, on noise at 60 sites."""
    rng, pvalues = np.random.default_rng(0), []
    for seed in range(count):
        data = {"x": rng.uniform(size=60), "y": rng.uniform(size=60), "z": rng.normal(size=60)}
        pvalues.append(lw.fit("z ~ field(x, y)", data).test("sd(field)", seed=seed).pvalue)
    for level in (0.05, 0.1):
        print(f"{np.mean(np.array(pvalues) <= level):.1%} of {count} are rejected at {level:.0%}")


if __name__ == "__main__":
    studies = [
        pairwise,
        tapered,
        vecchia,
        poisson,
        binary,
        space_time,
        separability,
        kriging,
        no_field,
    ]
    for each in studies:
        if sys.argv[1:2] in ([], [each.__name__]):
            each(*map(int, sys.argv[2:]))
