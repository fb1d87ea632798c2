"""Mixed models beside lme4 and glmmTMB on their own data sets, and the coverage of intervals.

Run with `python -m benchmarks.validation.mixed [peers | coverage | approximations]`.
"""

import io
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import likewise as lw
from benchmarks.harness import process_seconds, rscript

OWLS = "SiblingNegotiation ~ FoodTreatment + offset(log(BroodSize)) + (1 | Nest)"
#: The data in R, our formula and options, and the peer's call with `f` for the same formula.
PEERS = [
    ("Penicillin", "diameter ~ (1 | plate) + (1 | sample)", {"reml": True}, "lmer(f, d)"),
    ("Pastes", "strength ~ (1 | batch/cask)", {"reml": True}, "lmer(f, d)"),
    ("Dyestuff2", "Yield ~ (1 | Batch)", {}, "lmer(f, d, REML = FALSE)"),
    ("cake", "angle ~ recipe * temp + (1 | recipe:replicate)", {"reml": True}, "lmer(f, d)"),
    ("nlme::Machines", "score ~ Machine + (Machine | Worker)", {"reml": True}, "lmer(f, d)"),
    ("nlme::Pixel", "pixel ~ day + (day || Dog) + (1 | Dog:Side)", {}, "lmer(f, d, REML = FALSE)"),
    (
        "ChickWeight",
        "weight ~ Time + (Time + I(Time^2) | Chick)",
        {},
        "lmer(f, d, REML = FALSE, control = lmerControl('bobyqa'))",
    ),
    (
        "VerbAgg",
        "r2 ~ Anger + btype + (1 | id) + (1 | item)",
        {"family": "binomial"},
        "glmmTMB(f, d, binomial)",
    ),
    (
        "Arabidopsis",
        "total.fruits ~ nutrient + amd + (1 | popu/gen)",
        {"family": "negative_binomial"},
        "glmmTMB(f, d, nbinom2)",
    ),
    (
        "Owls",
        OWLS,
        {"family": "negative_binomial", "zero_inflation": "~ 1", "dispersion": "~ FoodTreatment"},
        "glmmTMB(f, d, nbinom2, ~1, ~FoodTreatment)",
    ),
    (
        "Owls",
        OWLS,
        {"family": "poisson", "hurdle": "~ FoodTreatment"},
        "glmmTMB(f, d, truncated_poisson, ~FoodTreatment)",
    ),
    (
        "sleepstudy",
        "Reaction ~ Days + (Days | Subject)",
        {"family": "gamma"},
        "glmmTMB(f, d, Gamma('log'))",
    ),
    (
        "transform(nlme::Oats, yield = yield / 200)",
        "yield ~ nitro + (1 | Block/Variety)",
        {"family": "beta"},
        "glmmTMB(f, d, beta_family)",
    ),
    (
        "nlme::Orthodont",
        "distance ~ age + (1 | Subject)",
        {"family": "student_t"},
        "glmmTMB(f, d, t_family, start = list(beta = c(17, 0.6)))",
    ),
    (
        "sleepstudy",
        "Reaction ~ Days + ar1(Days | Subject)",
        {},
        "glmmTMB(Reaction ~ Days + ar1(factor(Days) + 0 | Subject), d)",
    ),
    (
        "MASS::epil",
        "y ~ trt + ar1(period | subject)",
        {"family": "poisson"},
        "glmmTMB(y ~ trt + ar1(factor(period) + 0 | subject), d, poisson)",
    ),
]


def peers():
    with tempfile.TemporaryDirectory() as folder:
        code = ["suppressMessages({library(lme4); library(glmmTMB)})"]
        for k, (data, formula, _, call) in enumerate(PEERS):
            code.append(
                f"d <- as.data.frame({data}); write.csv(d, '{folder}/{k}.csv'); f <- {formula}\n"
                f"cat(logLik({call}), '\\n')"
            )
        script = Path(folder, "peers.R")
        script.write_text("options(digits = 12)\n" + "\n".join(code))
        output = process_seconds([*rscript("glmmTMB"), f"source('{script}')"], 1).answer
        for k, loglik in enumerate(np.genfromtxt(io.StringIO(output))):
            data, formula, options, _ = PEERS[k]
            table = pd.read_csv(f"{folder}/{k}.csv")
            fit = lw.fit(formula, table, method="laplace", **options)
            print(f"{fit.loglik - loglik:+.1e} {fit.status:9} {data}: {formula}, {options}")


def coverage(replicates=500):
    """Sixty groups of five binary rows, with a standard deviation of 3."""
    truth = pd.Series({"Intercept": -2.0, "x": 1.0, "sd(Intercept|g)": 3.0})
    rng, g = np.random.default_rng(0), np.arange(300) // 5
    covered, estimates = {"auto": [], "laplace": []}, {"auto": [], "laplace": []}
    for _ in range(replicates):
        x = rng.normal(size=300)
        y = rng.random(300) < expit(x - 2 + 3 * rng.normal(size=60)[g])
        for method in covered:
            fit = lw.fit(
                "y ~ x + (1 | g)", {"y": y, "x": x, "g": g}, family="binomial", method=method
            )
            # The profile interval holds the truth just when the ratio test accepts it.
            covered[method].append([fit.test({k: v}, "lr").pvalue > 0.05 for k, v in truth.items()])
            estimates[method].append(fit.params)
    for method in covered:
        error = np.sqrt(np.mean((np.array(estimates[method]) - truth.to_numpy()) ** 2, axis=0))
        print(method, "coverage", np.mean(covered[method], axis=0), "RMS error", error.round(2))


def compare_approximations(group_count=1000):
    """Print the largest bias of each approximation, in standard errors, against quadrature."""
    rng, g = np.random.default_rng(0), np.arange(3 * group_count) // 3
    x, u, noise = (
        rng.normal(size=len(g)),
        rng.normal(size=group_count)[g],
        rng.logistic(size=len(g)),
    )
    counts = rng.poisson(np.exp(0.3 * x + u)) * (rng.random(len(g)) < 0.75)
    cases = {
        "binary, sd 2": (noise < x + 2 * u, {"family": "binomial"}),
        "binary, sd 4": (noise < x + 4 * u - 2, {"family": "binomial"}),
        "poisson": (rng.poisson(np.exp(0.3 * x + 1.3 * u - 1.5)), {"family": "poisson"}),
        "zero-inflated": (counts, {"family": "poisson", "zero_inflation": "~ 1"}),
        "student_t": (x + u + rng.standard_t(4, len(g)), {"family": "student_t"}),
    }
    for name, (y, options) in cases.items():
        model = lw.model("y ~ x + (1 | g)", {"y": y, "x": x, "g": g}, **options)
        exact = model.fit("quadrature")
        for method in ("laplace", "ep-corrected"):
            fit = model.fit(method)
            bias = ((fit.params - exact.params) / exact.se).abs().max()
            error = f"{fit.loglik - exact.loglik:+.2f} (stated {fit.loglik_se:.2f})"
            print(f"{name:14} {method:13} bias {bias:.2f}, log-likelihood {error}", flush=True)


if __name__ == "__main__":
    studies = {"peers": peers, "coverage": coverage, "approximations": compare_approximations}
    for name in sys.argv[1:] or studies:
        studies[name]()
