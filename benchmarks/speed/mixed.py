"""Mixed models beside GPBoost and lme4."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import likewise as lw
from benchmarks.harness import (
    ROOT,
    Row,
    agree,
    data_file,
    peer,
    process_seconds,
    r_seconds,
    rscript,
    run,
    seconds,
)

SLOPES = np.array([0.5, -0.3, 0.2])


def simulated(codes, sds, family, seed=0):
    """Three covariates and a random intercept for each array of codes."""
    rng, n = np.random.default_rng(seed), len(codes[0])
    x = rng.standard_normal((n, 3))
    eta = x @ SLOPES - 0.5
    for code, sd in zip(codes, sds, strict=True):
        eta += sd * rng.standard_normal(code.max() + 1)[code]
    noise = rng.logistic(size=n) if family == "binomial" else rng.standard_normal(n)
    y = 1.0 * (eta + noise > 0) if family == "binomial" else eta + noise
    columns = {f"x{k}": x[:, k] for k in range(3)} | {f"g{k}": c for k, c in enumerate(codes)}
    formula = "y ~ x0 + x1 + x2" + "".join(f" + (1 | g{k})" for k in range(len(codes)))
    return formula, pd.DataFrame({"y": y, **columns})


def gpboost(table, covariates, groups, likelihood, **options):
    """Its time and log-likelihood. It is spared the standard errors of the variances."""
    gpb = peer("gpboost")
    design = np.column_stack([np.ones(len(table)), table[covariates]])

    def fit():
        model = gpb.GPModel(group_data=table[groups], likelihood=likelihood, **options)
        model.fit(y=table["y"].to_numpy(float), X=design)
        model.get_coef(std_err=True)
        return -model.get_current_neg_log_likelihood()

    return seconds(fit)


def ours(formula, table, repeat=3, **options):
    def fit():
        result = lw.fit(formula, table, **options)
        assert result.status == "ok" and result.se.notna().all()  # noqa: PT018
        return result

    return seconds(fit, repeat)


def toenail():
    lme4 = r_seconds(
        "lme4",
        f"d <- read.csv('{data_file('toenail.csv')}')",
        "fit <- glmer(y ~ treatment * time + (1 | patient), d, binomial, nAGQ = 25)",
        "logLik(fit)",
    )
    time, fit = ours(
        "y ~ treatment * time + (1 | patient)", lw.dataset("toenail"), family="binomial"
    )
    agree(fit.loglik, lme4.answer, 0.05)
    return Row("Toenail, exact likelihood", time, "lme4, 25 nodes", lme4.seconds, target=10)


def command_line():
    file = ROOT / "src/likewise/data/sets/cbpp.csv"
    formula = "cbind(incidence, size - incidence) ~ period + (1 | herd)"
    code = f"library(lme4); summary(glmer({formula}, read.csv('{file}'), binomial))"
    lme4 = process_seconds([*rscript("lme4"), code])
    command = Path(sys.executable).with_name("likewise")
    time, output = process_seconds([command, "fit", file, formula, "--family", "binomial"])
    # Its log-likelihood is Laplace's, and ours is exact.
    assert "-92.0" in lme4.answer and "-91.98" in output  # noqa: PT018
    name = "cbpp from the command line, whole process"
    return Row(name, time, "R with lme4", lme4.seconds, 1.5, note="ours has profile intervals too")


def bootstrap():
    formula = "Reaction ~ Days + (Days | Subject)"
    lme4 = r_seconds(
        "lme4",
        f"fit <- lmer({formula}, sleepstudy, REML = FALSE); set.seed(1)",
        "draws <- suppressMessages(bootMer(fit, fixef, 500))",
        "sd(draws$t[, 2])",
        1,
    )
    fit = lw.fit(formula, lw.dataset("sleepstudy"))
    time, draws = seconds(lambda: fit.bootstrap(replicates=500))
    agree(draws.se["Days"], lme4.answer, 0.25)
    return Row("Sleepstudy, 500 bootstrap refits", time, "lme4", lme4.seconds, target=2)


def bernoulli():
    formula, table = simulated([np.arange(100_000) // 10], [1.0], "binomial")
    theirs = gpboost(table, ["x0", "x1", "x2"], ["g0"], "bernoulli_logit")
    laplace = ours(formula, table, family="binomial", method="laplace")
    exact = ours(formula, table, family="binomial")
    agree(laplace.answer.loglik, theirs.answer, 0.05)
    name = "Bernoulli, 100,000 rows, 10,000 groups"
    return [
        Row(f"{name}, Laplace", laplace.seconds, "gpboost", theirs.seconds, target=2),
        Row(f"{name}, exact", exact.seconds, "gpboost, Laplace", theirs.seconds, target=0.5),
    ]


def insteval():
    code = "write.csv(lme4::InstEval, row.names = FALSE)"
    table = pd.read_csv(io.StringIO(process_seconds([*rscript("lme4"), code], 1).answer))
    time, fit = ours("y ~ service + (1 | s) + (1 | d)", table)
    rows = []
    for route in ("cholesky", "iterative"):
        theirs = gpboost(table, ["service"], ["s", "d"], "gaussian", matrix_inversion_method=route)
        agree(fit.loglik, theirs.answer, 0.05 if route == "cholesky" else 10)
        rows.append(Row("InstEval, crossed Gaussian", time, f"gpboost, {route}", theirs.seconds, 3))
    return min(rows, key=lambda row: row.peer_seconds)


def crossed():
    formula, table = simulated(np.divmod(np.arange(300 * 24), 24), [1.2, 0.8], "binomial")
    theirs = gpboost(
        table,
        ["x0", "x1", "x2"],
        ["g0", "g1"],
        "bernoulli_logit",
        matrix_inversion_method="cholesky",
    )
    time, fit = ours(formula, table, family="binomial", method="laplace")
    agree(fit.loglik, theirs.answer, 0.05)
    name = "Crossed Bernoulli, 300 x 24 levels, Laplace"
    return Row(name, time, "gpboost, Cholesky", theirs.seconds, target=2)


def _measured_alone(rows, levels, family):
    """Seconds and peak gigabytes of one fit, in a process of its own."""
    code = f"from benchmarks.speed.mixed import _large; _large({rows}, {levels}, {family!r})"
    return json.loads(process_seconds([sys.executable, "-c", code], 1).answer)


def _large(rows, levels, family):
    import resource

    rng = np.random.default_rng(1)
    formula, table = simulated(
        [rng.integers(n, size=rows) for n in levels], [0.8] * len(levels), family
    )
    time, fit = ours(formula, table, 1, family=family)
    agree(fit.params.filter(like="sd("), 0.8, 0.03)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps([time, f"{fit.method}, {peak:.2f} GB, loglik_se {fit.loglik_se:.2g}"]))


def scale():
    rows = []
    for n in (100_000, 1_000_000):
        time, note = _measured_alone(n, [n // 10], "binomial")
        rows.append(Row(f"Bernoulli, {n:,} rows in {n // 10:,} groups", time, note=note))
    return rows


def huge_crossed():
    time, note = _measured_alone(1_000_000, [50_000, 10_000], "gaussian")
    return Row("Gaussian, 1,000,000 rows, 50,000 x 10,000 crossed levels", time, note=note)


if __name__ == "__main__":
    run(command_line, toenail, bootstrap, bernoulli, insteval, crossed, scale, huge_crossed)
