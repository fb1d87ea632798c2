"""Cox regression and shared frailty, beside R's survival package."""

import tempfile

import numpy as np
import pandas as pd

import likewise as lw
from benchmarks.harness import Row, agree, r_seconds, run, seconds


def patients(rows, groups, covariates):
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=(rows, covariates)), rng.integers(groups, size=rows)
    time = rng.weibull(1.3, rows) / (rng.gamma(2, 0.5, groups)[g] * np.exp(0.2 * x.sum(axis=1)))
    limit = rng.exponential(3, rows)
    table = pd.DataFrame(x).add_prefix("x")
    formula = f"Surv(time, status) ~ {' + '.join(table)}"
    days = np.ceil(1000 * np.minimum(time, limit))
    return table.assign(g=g, time=days, status=1 * (time < limit)), formula


def beside_coxph(workload, table, formula, theirs, answer, **options):
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(f"{folder}/data.csv", index=False)
        setup = f'd <- read.csv("{folder}/data.csv")'
        r = r_seconds("survival", setup, f'f <- coxph({theirs}, d, ties = "efron")', answer, 1)
    ours, fit = seconds(lambda: lw.fit(formula, table, family="cox", ties="efron", **options))
    # coxph ends its search for a frailty variance a little short of the maximum.
    assert fit.loglik > r.answer - 1e-4
    agree(fit.loglik, r.answer, 1)
    return Row(workload, ours, "R survival", r.seconds, 2)


def cox():
    table, formula = patients(200_000, 1000, 10)
    workload = "Cox regression, 200,000 rows, 10 covariates"
    return beside_coxph(workload, table, formula, formula, "f$loglik[2]")


def gamma_frailty():
    table, formula = patients(20_000, 2000, 5)
    workload = "Cox with gamma frailty, 20,000 rows, 2,000 groups"
    ours, theirs = formula + " + (1 | g)", formula + " + frailty(g)"
    return beside_coxph(workload, table, ours, theirs, "f$history[[1]]$c.loglik", frailty="gamma")


if __name__ == "__main__":
    run(cox, gamma_frailty)
