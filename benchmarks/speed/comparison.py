"""Likelihoods by sampling: one integral, many candidates, and maximum likelihood by ratios."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import likewise as lw
from benchmarks.harness import ROOT, Row, agree, r_seconds, run, seconds

sys.path.append(str(ROOT / "tests"))
import known_models

#: Exact draws of each patient's effect, from a fine grid.
R_TOENAIL = """
    d <- read.csv("{file}"); sd <- {sd}; set.seed(1)
    terms <- function(eta) d$y * eta - log1p(exp(eta))
    grid <- seq(-6, 6, by = 0.005)
    heights <- rowsum(terms(outer(d$eta, sd * grid, "+")), d$patient)
    draws <- apply(heights, 1, function(h)
        sample(grid, 4000, TRUE, exp(h - max(h)) * dnorm(grid)) + runif(4000, -0.0025, 0.0025))
    top <- setNames(rep(Inf, ncol(draws)), colnames(draws))
    joint <- function(u, data) sum(terms(d$eta + sd * u[d$patient]), dnorm(u, log = TRUE))
"""


def toenail_by_sampling():
    pair, data = known_models.make_toenail(), lw.dataset("toenail")
    *slopes, sd = pair.first.values()
    treated, truth = data["treatment"] == "terbinafine", pair.loglik(pair.first)
    eta = slopes[0] + slopes[1] * treated + (slopes[2] + slopes[3] * treated) * data["time"]
    table = data[["y"]].assign(eta=eta, patient=pd.factorize(data["patient"])[0] + 1)
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(file := Path(folder, "toenail.csv"))
        theirs = r_seconds(
            "bridgesampling",
            R_TOENAIL.format(file=file.as_posix(), sd=sd),
            "b <- bridge_sampler(draws, joint, data = NULL, lb = -top, ub = top, silent = TRUE)",
            "c(b$logml, error_measures(b)$cv)",
            repeat=2,
        )
    ours = seconds(lambda: pair.model.loglik(pair.first, method="bridge"), 2)
    agree(ours.answer.value, truth, 4 * ours.answer.se)
    agree(theirs.answer[0], truth, 4 * theirs.answer[1])
    return Row(
        "Toenail log-likelihood by sampling: time x squared error",
        ours.seconds,
        "bridgesampling",
        theirs.seconds,
        target=50,
        ratio=theirs.seconds * theirs.answer[1] ** 2 / (ours.seconds * ours.answer.se**2),
        note=f"Errors {ours.answer.se:.3f} and {theirs.answer[1]:.2f}. The peer's draws are free.",
    )


def many_candidates():
    model = known_models.make_scale_mixture().model

    def compared(count):
        candidates = {df: model.at({"df": df}) for df in np.linspace(2, 2.3, count)}
        return seconds(lambda: lw.compare(candidates, method="bridge"), 2).seconds

    few, many = compared(8), compared(64)
    return Row(
        "64 candidates by sampling: time for each, against 8 candidates",
        many,
        "8 candidates",
        few,
        target=0.8,
        ratio=8 * few / many,
        note="Linear cost gives a ratio of 1, and quadratic cost 0.125.",
    )


def monte_carlo_em(data, start, close_enough, chains=50):
    """EM on Metropolis-within-Gibbs draws, which grow when a step is no longer than the last."""
    rng, y = np.random.default_rng(0), data["mate"].to_numpy()
    cross = pd.factorize(data["cross"], sort=True)[0]
    animals = [pd.factorize(data[sex])[0] for sex in ("female", "male")]
    members = [np.eye(codes.max() + 1)[codes] for codes in animals]
    effects = np.zeros((2, chains, members[0].shape[1]))
    x, sweeps, last_step, settled = start.copy(), 10, np.inf, 0

    def sweep():
        for own, other in ((0, 1), (1, 0)):
            rest = x[cross] + effects[other][:, animals[other]]
            pair = np.stack([effects[own], effects[own] + 1.7 * rng.normal(size=effects[0].shape)])
            eta = rest + pair[..., animals[own]]
            height = (y * eta - np.log1p(np.exp(eta))) @ members[own] - (pair / x[4 + own]) ** 2 / 2
            accepted = height[1] - height[0] > -rng.standard_exponential(height[0].shape)
            effects[own] = np.where(accepted, pair[1], pair[0])

    for _ in range(30):
        sweep()
    while settled < 3:
        fitted, weight, squares = np.zeros(len(y)), np.zeros(len(y)), np.zeros(2)
        for _ in range(sweeps):
            sweep()
            p = expit(x[cross] + effects[0][:, animals[0]] + effects[1][:, animals[1]])
            fitted += p.mean(0) / sweeps
            weight += (p * (1 - p)).mean(0) / sweeps
            squares += (effects**2).mean((1, 2)) / sweeps
        newton = np.bincount(cross, y - fitted) / np.bincount(cross, weight)
        new = np.append(x[:4] + newton, np.sqrt(squares))
        step, x = np.linalg.norm(new - x), new
        sweeps, last_step = int(sweeps * (4 / 3 if step > last_step else 1)), step
        settled = settled + 1 if close_enough(x) else 0
    return x


def salamander():
    data = lw.dataset("salamander_mating")
    formula = "mate ~ 0 + cross + (1 | female) + (1 | male)"
    ours, fit = seconds(lambda: lw.fit(formula, data, family="binomial"))
    start = fit.model.fit("laplace").params.to_numpy()
    agree(fit.table()["monte_carlo_se"] / fit.se, 0, 0.02)

    def close_enough(x):
        gaps = (x - fit.params.to_numpy()) / fit.se.to_numpy()
        return np.sqrt(np.mean(gaps**2)) < 0.02

    return Row(
        "Salamander mating, exact maximum likelihood",
        ours,
        "Monte Carlo EM",
        seconds(lambda: monte_carlo_em(data, start, close_enough), 1).seconds,
        target=10,
        note="The baseline starts at Laplace's fit, is told when it has stayed within 2% of a "
        "standard error for three steps, and gives no standard errors or log-likelihood.",
    )


if __name__ == "__main__":
    run(toenail_by_sampling, many_candidates, salamander)
