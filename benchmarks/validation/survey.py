"""Coverage and bias over repeated samples: `python -m benchmarks.validation.survey [study ...]`."""

import sys

import numpy as np
import pandas as pd
from scipy import special

import likewise as lw

STRATA, CLUSTERS, SAMPLED, TAKEN = 10, 120, 10, 8
UNWEIGHTED_SAMPLES = 40


def covers(fit, name, truth, **options):
    """A profile interval covers exactly when the ratio test accepts."""
    return fit.test({name: truth}, **options).pvalue > 0.05


def report(title, results):
    table = pd.DataFrame(results)
    print(f"\n{title}, {len(table)} samples")
    print(table.agg(["mean", "sem"]).T.round(3).to_string())


def population(rng):
    """Clusters of 20 to 60 people, whose skewed response depends on the cluster and its size."""
    sizes = rng.integers(20, 61, STRATA * CLUSTERS)
    psu = np.repeat(np.arange(len(sizes)), sizes)
    effect, x = rng.normal(0, 0.3, len(sizes))[psu], rng.normal(size=len(psu))
    centre = psu // CLUSTERS / 20 + sizes[psu] / 100 + effect + x / 2
    columns = {"stratum": psu // CLUSTERS, "psu": psu, "N1": CLUSTERS, "N2": sizes[psu], "x": x}
    ill = rng.logistic(-1.5 + 0.7 * x + 2 * effect) > 0
    return pd.DataFrame(columns).assign(y=rng.lognormal(centre, 0.5), ill=ill), sizes


def clusters(samples=1500):
    rng = np.random.default_rng(0)
    people, sizes = population(rng)
    mean, firsts = people["y"].mean(), np.cumsum(sizes) - sizes
    census = lw.fit("ill ~ x", people, family="binomial").params
    results = []
    for _ in range(samples):
        chosen = [h * CLUSTERS + rng.choice(CLUSTERS, SAMPLED, False) for h in range(STRATA)]
        rows = [firsts[c] + rng.choice(sizes[c], TAKEN, False) for c in np.concatenate(chosen)]
        sample = people.iloc[np.concatenate(rows)]
        design = lw.Design(sample, strata="stratum", psu="psu", fpc=["N1", "N2"])
        pseudo = lw.fit("y ~ 1", design, method="empirical")
        helped = lw.fit("y ~ 1", design, method="empirical", known_means={"x": people["x"].mean()})
        logistic = lw.fit("ill ~ x", design, family="binomial")
        naive = lw.fit("y ~ 1", sample, method="empirical")
        results.append(
            {
                "mean, pseudo-empirical": covers(pseudo, "Intercept", mean),
                "mean, pseudo-empirical with a known mean": covers(helped, "Intercept", mean),
                "mean, ignoring the design": covers(naive, "Intercept", mean),
                "logistic slope, profile": covers(logistic, "x", census["x"]),
                "logistic slope, Wald": covers(logistic, "x", census["x"], method="wald"),
                "logistic intercept, profile": covers(logistic, "Intercept", census["Intercept"]),
            }
        )
    report(f"Coverage of 95% intervals; skewness {people['y'].skew():.1f}", results)


def sample_informatively(rng, family, population_groups):
    """Groups and people with positive effects are three times as likely to be sampled."""
    effects, x = rng.normal(size=(population_groups, 1)), rng.normal(size=(population_groups, 16))
    noise = (rng.normal if family == "gaussian" else rng.logistic)(size=x.shape)
    p1, p2 = np.where(effects > 0, 0.6, 0.2) + 0 * x, np.where(noise > 0, 0.6, 0.2)
    taken = (rng.random(effects.shape) < p1) & (rng.random(x.shape) < p2)
    y = x + effects + noise
    columns = {"y": y if family == "gaussian" else y > 0, "x": x, "p1": p1, "p2": p2}
    return {name: v[taken] for name, v in columns.items()} | {"g": taken.nonzero()[0]}


def informative(family="gaussian", samples=500, population_groups=400):
    rng, results = np.random.default_rng(4), []
    for index in range(samples):
        data = sample_informatively(rng, family, population_groups)
        design = lw.Design(data, psu="g", probabilities=["p1", "p2"])
        fit = lw.fit("y ~ x + (1 | g)", design, family=family)
        truth = pd.Series(1.0, fit.params.index).mask(fit.params.index == "Intercept", 0)
        covered = pd.Series({name: covers(fit, name, value) for name, value in truth.items()})
        parts = {"pairwise bias": fit.params - truth, "pairwise coverage": 1.0 * covered}
        if index < UNWEIGHTED_SAMPLES:
            parts["unweighted bias"] = lw.fit("y ~ x + (1 | g)", data, family=family).params - truth
        results.append(pd.concat(parts))
    report(f"Informative sampling, {family}, from {population_groups} groups", results)


def informative_few():
    informative("gaussian", 500, 100)


def informative_binary():
    informative("binomial", 110)


def quantiles(samples=1000):
    """Normal responses, and the same rounded to whole numbers, under log-normal weights."""
    probabilities = np.array([0.02, 0.05, 0.1, 0.5, 0.9, 0.95, 0.98])
    # PSUs, rows in each, intraclass correlation, sd of the log weights, whether rounded.
    settings = [(200, 1, 0, 0.7, False), (30, 10, 0.2, 0.5, False), (15, 12, 0.2, 0.3, False)]
    for psu_count, size, correlation, log_sd, rounded in [*settings, (200, 1, 0, 0.7, True)]:
        rng, results = np.random.default_rng(3), []
        psu = np.repeat(np.arange(psu_count), size)
        convert = (lambda z: np.floor(3 * z + 0.97)) if rounded else np.asarray
        truth = convert(special.ndtri(probabilities))
        for _ in range(samples):
            effects, noise = rng.normal(size=psu_count)[psu], rng.normal(size=len(psu))
            y = convert(np.sqrt(correlation) * effects + np.sqrt(1 - correlation) * noise)
            weights = rng.lognormal(0, log_sd, len(psu))
            result = lw.Design({"y": y}, psu=psu, weights=weights).quantile("y", probabilities)
            ends = [result.confint(method=method).to_numpy() for method in ("auto", "woodruff")]
            results.append([(each[:, 0] <= truth) & (truth <= each[:, 1]) for each in ends])
        print(f"\nQuantiles: {psu_count} PSUs of {size}, {rounded=}, {samples} samples")
        print(pd.DataFrame(np.mean(results, axis=0), ["auto", "woodruff"], probabilities))


def small_samples(samples=2000):
    rng, results = np.random.default_rng(2), []
    for _ in range(samples):
        data = {"y": rng.exponential(size=20)}
        fit, adjusted = (lw.fit("y ~ 1", data, method="empirical", adjusted=a) for a in (0, 1))
        results.append(
            {
                "Wald": covers(fit, "Intercept", 1, method="wald"),
                "default": covers(fit, "Intercept", 1),
                "chi-square": covers(fit, "Intercept", 1, method="lr"),
                "Bartlett": covers(fit, "Intercept", 1, method="bartlett"),
                "adjusted": covers(adjusted, "Intercept", 1),
            }
        )
    report("Coverage of 95% intervals for an exponential mean, n = 20", results)


def resampled(samples=100):
    rng, results = np.random.default_rng(2), []
    for _ in range(samples):
        fit = lw.fit("y ~ 1", {"y": rng.exponential(size=20)}, method="empirical")
        lower, upper = fit.confint(method="bootstrap", replicates=199).iloc[0, :2]
        results.append(
            {"bootstrap": lower < 1 < upper, "chi-square": covers(fit, "Intercept", 1, method="lr")}
        )
    report("Coverage of 95% intervals for an exponential mean, n = 20", results)


if __name__ == "__main__":
    pairwise = informative, informative_few, informative_binary
    for study in (clusters, *pairwise, quantiles, small_samples, resampled):
        if study.__name__ in (sys.argv[1:] or [study.__name__]):
            study()
