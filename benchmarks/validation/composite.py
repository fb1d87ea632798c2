"""Bias, coverage and level of composite, extreme-value, longitudinal and family models.

Run `python -m benchmarks.validation.composite [study ...]`. Each line gives, for a quantity, its
true value, the bias in standard deviations of the estimate, and the coverage of the default 95%
interval. That interval inverts the ratio test, so a trial tests the true value.
"""

import sys

import numpy as np
import pandas as pd

import likewise as lw
from likewise.inference.quantities import resolve_quantities


def study(label, model, truth, targets=None, trials=300, methods=("lr",), joint=None):
    rng, x = np.random.default_rng(1), model.at(truth).x
    targets = resolve_quantities(model, targets or list(truth), x)
    values, estimates, covered, failed = [t.value(x) for t in targets], [], [], 0
    for y in model.simulate(x, trials, rng):
        fit = model.with_response(y).fit()
        if fit.status == "not-converged":
            failed += 1
            continue
        estimates.append(fit.estimate(targets).estimate.to_numpy())
        tests = [fit.test({k: v}, m) for m in methods for k, v in zip(targets, values, strict=True)]
        tests += [fit.test(truth, adjustment=name) for name in joint or ()]
        covered.append([test.pvalue > 0.05 for test in tests])
    bias = (np.mean(estimates, axis=0) - values) / np.std(estimates, axis=0)
    rates = 100 * np.mean(covered, axis=0)
    print(f"{label} ({trials} trials, {failed} failed)")
    for k, target in enumerate(targets):
        own = rates[k : len(methods) * len(targets) : len(targets)]
        shown = ", ".join(f"{m} {rate:.1f}%" for m, rate in zip(methods, own, strict=True))
        print(f"  {target.name} = {values[k]:.3g}: bias {bias[k]:+.2f} sd, covered {shown}")
    for name, rate in zip(joint or (), rates[len(methods) * len(targets) :], strict=True):
        print(f"  all at once, {name}: level {100 - rate:.1f}%")
    sys.stdout.flush()


def adjustments():
    """The equicorrelated normal model, where exact traces are not on offer."""
    data = pd.DataFrame({"id": np.arange(500) // 5, "y": np.sin(np.arange(500))})
    model = lw.models.marginal("y ~ 1", data, cluster="id", method="pairwise")
    names = "exact", "moment", "satterthwaite", "chandler-bate", "pace-salvan-sartori"
    truth = {"Intercept": 0, "sigma": 1, "rho": 0.5}
    study("Equicorrelated, 100 clusters of 5", model, truth, trials=1000, joint=names)


def lattices():
    rng, (row, col) = np.random.default_rng(0), np.divmod(np.arange(900), 30)
    data = pd.DataFrame({"row": row, "col": col, "x": rng.standard_normal(900)})
    data = data.assign(y=rng.standard_normal(900), ill=rng.integers(0, 2, 900))
    model = lw.model("ill ~ x + neighbours(row, col)", data, family="binomial")
    study(
        "Autologistic, 30 x 30",
        model,
        {"Intercept": -1.5, "x": 0.5, "neighbours": 0.7},
        trials=1000,
    )
    model, truth = lw.model("y ~ x + neighbours(row, col)", data), {"Intercept": 0, "x": 1}
    study("Gaussian auto-model, 30 x 30", model, truth | {"sigma": 1, "neighbours": 0.2})


def extremes():
    rain = lw.dataset("swiss_rainfall").query("site <= 15").sample(frac=0.9, random_state=0)
    columns = {"value": "z", "site": ["x", "y"], "replicate": "year"}
    truths = {
        "brown-resnick": {"range": 35, "smooth": 0.8},
        "schlather": {"range": 40, "smooth": 1},
        "smith": {"cov11": 420, "cov12": 60, "cov22": 240},
        "logistic": {"dependence": 0.6},
    }
    for kind, truth in truths.items():
        model = lw.models.max_stable(rain, **columns, kind=kind, margins="frechet")
        study(f"{kind}, known margins", model, truth)
    study("brown-resnick, ranks", lw.models.max_stable(rain, **columns), truths["brown-resnick"])
    model = lw.models.max_stable(rain, **columns | {"value": "rain"}, margins="gev")
    truth = {"location": 27, "scale": 9, "shape": 0.15} | truths["brown-resnick"]
    study("brown-resnick, GEV", model, truth, [*truth, model.return_level(100)], 200)


def return_levels():
    model = lw.models.gev("rain ~ 1", lw.dataset("swiss_rainfall").query("site == 1"))
    truth, targets = {"location": 27, "scale": 9, "shape": 0.15}, ["shape", model.return_level(100)]
    study("GEV, 47 years", model, truth, targets, 400, methods=("lr", "rstar", "wald"))


def visits(count):
    """Up to five visits, of which a quarter are missed."""
    rng, (cluster, time) = np.random.default_rng(0), np.divmod(np.arange(5 * count), 5)
    data = pd.DataFrame({"id": cluster, "t": time, "treated": cluster % 2})
    data = data.assign(y=rng.standard_normal(len(data)), grade=rng.integers(0, 3, len(data)))
    return data[rng.random(len(data)) < 0.75]


def longitudinal():
    data, slopes = visits(200), {"t": 0.1, "treated": 0.5}
    columns = {"cluster": "id", "time": "t", "correlation": "ar1"}
    for label, response, family, own in [
        ("Continuous", "y", "gaussian", {"Intercept": 0, "sigma": 1}),
        ("Binary", "I(y > 0)", "binomial", {"Intercept": -1}),
        ("Ordinal", "grade", "ordinal", {"0|1": -0.5, "1|2": 1}),
    ]:
        model = lw.models.marginal(f"{response} ~ t + treated", data, family=family, **columns)
        study(
            f"{label}, AR(1), 200 clusters", model, own | slopes | {"rho": 0.6}, ["treated", "rho"]
        )


def families():
    rng, pair = np.random.default_rng(0), np.arange(1600) // 2
    data = pd.DataFrame({"pair": pair, "zygosity": np.where(pair % 2, "MZ", "DZ")})
    data["y"], columns = rng.standard_normal(1600), {"pair": "pair", "zygosity": "zygosity"}
    model = lw.models.twins("y ~ 1", data, **columns)
    for c in (0.2, 0):
        truth = {"Intercept": 0, "var_A": 0.5, "var_C": c, "var_E": 0.5 - c}
        study("Continuous, 800 pairs of twins", model, truth, ["heritability", "var_C"], 500)
    model = lw.models.twins("I(y > 0) ~ 1", data, family="binomial", **columns)
    truth = {"Intercept": -0.5, "a2": 0.5, "c2": 0.2}
    study("Binary, 800 pairs of twins", model, truth, ["a2", "c2"])
    model = lw.models.relatives("I(y > 0) ~ 1", pedigree(300), family="binomial", **PEDIGREE)
    study("Binary, 300 families of 5", model, truth, ["a2", "c2"], 200)


PEDIGREE = {"id": "id", "father": "father", "mother": "mother", "household": "home"}


def pedigree(count):
    """Two parents and three children in each home, with a trait that is only a placeholder."""
    home, place = np.divmod(np.arange(5 * count), 5)
    father, mother = (np.where(place < 2, 0, 5 * home + k) for k in (1, 2))
    people = {"id": 5 * home + place + 1, "father": father, "mother": mother, "home": home}
    return pd.DataFrame(people).assign(y=np.random.default_rng(0).standard_normal(5 * count))


if __name__ == "__main__":
    for each in (adjustments, lattices, extremes, return_levels, longitudinal, families):
        if each.__name__ in sys.argv[1:] or not sys.argv[1:]:
            each()
