"""Survey regressions, and empirical likelihood intervals."""

import numpy as np
import pandas as pd

import likewise as lw
from benchmarks.harness import Row, agree, peer, run, seconds

COVARIATES = [f"x{k}" for k in range(10)]
FORMULA = "y ~ " + " + ".join(COVARIATES)


def sample(rows, strata, psus):
    rng = np.random.default_rng(0)
    psu = rng.integers(strata * psus, size=rows)
    x = rng.standard_normal((rows, 10))
    eta = -0.5 + x @ np.linspace(-0.6, 0.6, 10) + rng.normal(0, 0.3, strata * psus)[psu]
    columns = {"stratum": psu // psus, "psu": psu, "w": rng.lognormal(3, 0.5, rows)}
    return pd.DataFrame(x, columns=COVARIATES).assign(y=1 * (rng.logistic(eta) > 0), **columns)


def against_svy(workload, data, ours, theirs, target, tolerance, **options):
    """Both sides state the design, fit, and give standard errors."""
    svy, table = peer("svy"), peer("polars").from_pandas(data)

    def by_svy():
        model = svy.Sample(table, theirs(svy)).glm
        fit = model.fit("y", x=COVARIATES, family="binomial", **options)
        return np.array([(each.est, each.se) for each in fit.coefs]).T

    def by_likewise():
        fit = lw.fit(FORMULA, lw.Design(data, weights="w", **ours), family="binomial")
        return np.array([fit.params, fit.se])

    mine, peers = seconds(by_likewise), seconds(by_svy)
    agree(mine.answer / peers.answer[1], peers.answer / peers.answer[1], tolerance)
    return Row(workload, mine.seconds, "svy", peers.seconds, target=target)


def million_rows():
    return against_svy(
        "Survey logistic regression, 1,000,000 rows, 10 covariates",
        sample(1_000_000, 100, 20),
        {"strata": "stratum", "psu": "psu"},
        lambda svy: svy.Design(stratum="stratum", psu="psu", wgt="w"),
        target=2,
        tolerance=1e-4,
    )


def replicate_weights():
    data = sample(100_000, 100, 20)
    made = lw.Design(
        data, strata="stratum", psu="psu", weights="w", replicates="bootstrap", n_replicates=80
    )
    columns = made.replicate_weights.set_axis([f"rep{k + 1}" for k in range(80)], axis=1)
    return against_svy(
        "Survey logistic regression, 80 replicate weights, 100,000 rows",
        data.join(columns),
        {"replicates": "rep", "scale": 1 / 80},
        lambda svy: svy.Design(
            wgt="w", rep_wgts=svy.RepWeights(method="bootstrap", prefix="rep", n_reps=80)
        ),
        target=3,
        tolerance=1e-4,
        method="replication",
    )


def interval(formula, data, name):
    return lw.fit(formula, data, method="empirical").confint(name).iloc[0, :2].to_numpy(float)


def empirical_mean():
    emplike = peer("statsmodels.emplike.api")
    y = np.random.default_rng(0).lognormal(size=100_000)
    mine = seconds(lambda: interval("y ~ 1", {"y": y}, "Intercept"), 9)
    peers = seconds(lambda: emplike.DescStat(y).ci_mean(), 9)
    agree(mine.answer, peers.answer, 1e-6)
    workload = "Empirical likelihood interval: a mean, n = 100,000"
    return Row(workload, mine.seconds, "statsmodels", peers.seconds, target=2)


def empirical_coefficient():
    sm, rng = peer("statsmodels.api"), np.random.default_rng(0)
    x = rng.standard_normal((1000, 4))
    y = 1 + x @ [0.5, -0.5, 1, 0] + rng.exponential(size=1000)
    data = pd.DataFrame(x).add_prefix("x").assign(y=y)
    mine = seconds(lambda: interval("y ~ x0 + x1 + x2 + x3", data, "x0"), 9)
    peers = seconds(lambda: sm.OLS(y, sm.add_constant(x)).fit().conf_int_el(1), 2)
    agree(mine.answer, peers.answer, 1e-4)
    workload = "Empirical likelihood interval: a coefficient, n = 1,000, p = 5"
    return Row(workload, mine.seconds, "statsmodels", peers.seconds, target=20)


if __name__ == "__main__":
    run(million_rows, replicate_weights, empirical_mean, empirical_coefficient)
