"""Max-stable models against SpatialExtremes, and the pairwise models at two sizes."""

import numpy as np
import pandas as pd

import likewise as lw
from benchmarks.harness import ROOT, Row, agree, r_seconds, run, seconds
from benchmarks.validation.composite import PEDIGREE, pedigree, visits

SITES = {"site": ["x", "y"], "replicate": "year"}


def swiss_rainfall():
    rain, rows = lw.dataset("swiss_rainfall"), []
    setup = f"""d <- read.csv("{ROOT}/src/likewise/data/sets/swiss_rainfall.csv")
        z <- matrix(d$z, ncol = 79, byrow = TRUE); at <- as.matrix(d[1:79, c("x", "y")])"""
    calls = {"smith": "'gauss'", "schlather": "'powexp', nugget = 0", "brown-resnick": "'brown'"}
    for kind, call in calls.items():
        timed = f"fit <- fitmaxstab(z, at, {call})"
        theirs = r_seconds("SpatialExtremes", setup, timed, "fit$logLik", 2)
        options = {"value": "z", "margins": "frechet", "kind": kind, **SITES}
        ours, fit = seconds(lambda o=options: lw.models.max_stable(rain, **o).fit())
        agree(fit.loglik, theirs.answer, 0.02)
        label = f"Swiss rainfall, {kind.title()}"
        rows.append(Row(label, ours, "SpatialExtremes", theirs.seconds, target=2))
    return rows


def simulated(label, build, data, column, truth):
    """The time to state and fit a model, with errors, to data drawn from it."""
    model = build(data)
    y = model.simulate(model.at(truth).x, 1, np.random.default_rng(0))[0]
    data = data.assign(**{column: y})
    ours, fit = seconds(lambda: build(data).fit(), 1)
    assert fit.status == "ok"
    assert (np.abs(fit.params - pd.Series(truth)) < 5 * fit.se).all()
    return Row(label, ours)


def extremes():
    truth = {"location:Intercept": 27, "location:x": 0.02, "scale": 9, "shape": 0.15}
    rows = []
    for count in (80, 800):
        rng, (year, site) = np.random.default_rng(0), np.divmod(np.arange(50 * count), count)
        x, y = rng.uniform(0, 10 * count**0.5, (2, count))[:, site]
        data = pd.DataFrame({"year": year, "x": x, "y": y, "rain": rng.gumbel(size=len(x))})
        rows.append(
            simulated(
                f"Brown-Resnick with GEV margins, {count} sites, 50 years, 20 neighbours",
                lambda d: lw.models.max_stable(
                    d, value="rain", location="x", neighbours=20, **SITES
                ),
                data,
                "rain",
                truth | {"range": 35, "smooth": 0.8},
            )
        )
    return rows


def longitudinal():
    truth = {"t": 0.1, "treated": 0.5, "0|1": -0.5, "1|2": 1, "rho": 0.6}
    options = {"cluster": "id", "time": "t", "correlation": "ar1", "family": "ordinal"}
    return [
        simulated(
            f"Ordinal marginal model, {count:,} clusters of up to 5",
            lambda data: lw.models.marginal("grade ~ t + treated", data, **options),
            visits(count),
            "grade",
            truth,
        )
        for count in (2000, 20_000)
    ]


def families():
    truths = {
        "gaussian": {"Intercept": 0, "var_A": 0.5, "var_C": 0.2, "var_E": 0.3},
        "binomial": {"Intercept": -0.5, "a2": 0.5, "c2": 0.2},
    }
    return [
        simulated(
            f"ACE model, {family} trait, {count:,} families of 5",
            lambda data, f=family: lw.models.relatives("y ~ 1", data, family=f, **PEDIGREE),
            pedigree(count).assign(y=lambda data: (data.y > 0).astype(int)),
            "y",
            truth,
        )
        for family, truth in truths.items()
        for count in (2000, 20_000)
    ]


def lattices():
    rows = []
    for side in (100, 316):
        row, col = np.divmod(np.arange(side**2), side)
        rows.append(
            simulated(
                f"Autologistic model, {side} x {side}",
                lambda data: lw.model("y ~ neighbours(row, col)", data, family="binomial"),
                pd.DataFrame({"row": row, "col": col, "y": row % 2}),
                "y",
                {"Intercept": -1.5, "neighbours": 0.7},
            )
        )
    return rows


if __name__ == "__main__":
    run(swiss_rainfall, extremes, longitudinal, families, lattices)
