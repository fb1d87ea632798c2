"""One tiny fit of each kind of model, and of each state that a fit can be in."""

from functools import cache

import numpy as np
import pandas as pd

import likewise as lw


@cache
def table():
    """48 rows in 12 groups of 4, on a lattice, with a response for each family."""
    rng, n = np.random.default_rng(5), 48
    g, t = np.divmod(np.arange(n), 4)
    row, col = np.divmod(np.arange(n), 8)
    x, u = rng.normal(size=n).round(2), 1.2 * rng.normal(size=12)[g]
    eta, wave = 0.5 * x + u, 1.2 * np.sin(row / 1.2) + np.cos(col / 1.5)
    life, end = rng.exponential(np.exp(-eta)), rng.exponential(4, n)
    columns = {"x": x, "f": np.resize(["a", "b", "c"], n), "g": g, "t": t, "row": row, "col": col}
    columns |= {
        "y": eta + rng.normal(size=n),
        "z": 0.5 * x + 0.7 * wave + 0.7 * rng.normal(size=n),
        "hit": (eta + rng.logistic(size=n) > 0).astype(int),
        "count": rng.poisson(np.exp(1 + 0.7 * eta)),
        "cases": rng.poisson(np.exp(1.5 + 0.7 * wave)),
        "grade": np.digitize(eta + rng.logistic(size=n), [-1, 1]),
        "share": rng.beta(3 * np.exp(x / 3), 3),
        "time": np.minimum(life, end) + 0.01,
        "dead": (life < end).astype(int),
        "w": rng.integers(1, 4, n),
        "stratum": g // 4,
        "pair": np.arange(n) // 2,
        "zygosity": np.where(t < 2, "MZ", "DZ"),
        "peak": np.maximum(rng.gumbel(size=12)[g], rng.gumbel(size=n) - 0.5),
    }
    return pd.DataFrame(columns).round(3)


def design(**options):
    return lw.Design(table(), strata="stratum", psu="g", weights="w", **options)


def formula(text, **options):
    return lambda: lw.fit(text, table(), **options)


def survey(text, replicates=None, **options):
    return lambda: lw.fit(text, design(replicates=replicates), **options)


def built(builder, *arguments, **options):
    return lambda: getattr(lw.models, builder)(*arguments, data=table(), **options).fit()


def spot():
    y, x = np.indices((9, 9))
    mean = 50 + 300 * np.exp(-((x - 4.2) ** 2 + (y - 3.9) ** 2) / 3)
    return lw.models.spot_model(np.random.default_rng(0).normal(mean, np.sqrt(mean + 90)), 1).fit()


def recombination():
    rng = np.random.default_rng(1)
    founders = rng.random((3, 12)) < 0.5
    parents = np.repeat(rng.integers(3, size=(8, 3)), 4, axis=1)
    return lw.models.recombination(founders[parents, np.arange(12)] * 1, np.arange(12.0)).fit()


def line(x, y=None):
    import numpyro
    import numpyro.distributions as dist

    mean = numpyro.param("a", 0.0) + numpyro.param("b", 0.0) * x
    sigma = numpyro.param("sigma", 1.0, constraint=dist.constraints.positive)
    numpyro.sample("y", dist.Normal(mean, sigma), obs=y)


def grouped(x, g, count=None):
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    tau = numpyro.param("tau", 1.0, constraint=dist.constraints.positive)
    u = numpyro.sample("u", dist.Normal(numpyro.param("a", 0.0), tau).expand([12]))
    numpyro.sample("count", dist.Poisson(jnp.exp(u[g] + numpyro.param("b", 0.0) * x)), obs=count)


def squares(params, data):
    return -((data["y"] - params["a"] - params["b"] * data["x"]) ** 2) / 2


def moments(params, data):
    gap = data["y"] - params["a"] - params["b"] * data["x"]
    return gap, gap * data["x"], gap * data["t"]


def exchangeable(params, rows):
    import jax.numpy as jnp

    return params["b"] * rows["x"], params["common"] + jnp.eye(len(rows["y"]))


LINE, SURVIVAL, FIELD = {"a": 0.0, "b": 0.0}, "Surv(time, dead) ~ x", "z ~ x + field(row, col)"
COUNTS = "cases ~ x + field(row, col)"
PAIRS = {"replicate": "g", "components": "pairwise", "bounds": {"common": (0, None)}}
TWINS = {"pair": "pair", "zygosity": "zygosity"}

#: A saved file of each of these is kept, which every later version must read.
KINDS = {
    "regression": formula("y ~ x + f"),
    "zero-inflated": formula("count ~ x", family="poisson", zero_inflation="~ 1"),
    "ordinal": formula("grade ~ x", family="ordinal", frequency_weights="w"),
    "weibull": formula(SURVIVAL, family="weibull"),
    "robust": lambda: lw.fit("count ~ x", table(), family="poisson").robust(table().g),
    "reml": formula("y ~ x + (1 | g)", reml=True),
    "mixed": formula("count ~ x + (1 | g)", family="poisson"),
    "series": formula("y ~ x + ar1(t | g)", fixed={"sigma": 0.5}),
    "cox": formula(SURVIVAL, family="cox"),
    "frailty": formula(SURVIVAL + " + (1 | g)", family="cox", frailty="gamma"),
    "field": formula(FIELD),
    "pairwise-field": formula(FIELD, method="pairwise", cutoff=2),
    "spatial-glm": formula(COUNTS, family="poisson", method="laplace"),
    "auto-model": formula("z ~ x + neighbours(row, col)"),
    "survey": survey("hit ~ x", family="binomial"),
    "survey-mixed": survey("y ~ x + (1 | g)"),
    "empirical": formula("y ~ x", method="empirical"),
    "gev": built("gev", "peak ~ 1"),
    "max-stable": built("max_stable", value="peak", site=["t"], replicate="g", kind="logistic"),
    "marginal": built("marginal", "hit ~ x", cluster="g", family="binomial"),
    "twins": built("twins", "y ~ x", **TWINS),
    "spot": spot,
    "recombination": recombination,
    "numpyro": formula(line),
    "numpyro-latent": formula(grouped),
    "loglik": formula(squares, start=LINE),
    "equations": formula(moments, start=LINE, method="empirical"),
    "composite": built("composite", exchangeable, start={"b": 0.0, "common": 1.0}, **PAIRS),
}
FUNCTIONS = {
    "numpyro": line,
    "numpyro-latent": grouped,
    "loglik": squares,
    "equations": moments,
    "composite": exchangeable,
}
STATES = {
    "boundary": formula("share ~ x + (1 | t)"),
    "infinite": formula("share ~ x", family="student_t"),
    "no-parameters": formula("Surv(time, dead) ~ 1", family="cox"),
    "separation": formula("I(x > 0) ~ x", family="binomial"),
    "not-identified": formula("y ~ x + I(2 * x)"),
    "not-converged": formula("maximum(x, 1) ~ t", family="student_t", fixed={"df": 1}),
    "all-fixed": formula("y ~ 1", fixed={"Intercept": 0, "sigma": 1}),
}


@cache
def get_fit(kind):
    return (KINDS | STATES)[kind]()


def get_null_near_estimate(fit):
    """Return a value of one parameter that is a standard error from its estimate."""
    free = [name for name in fit.model.parameters.names if name not in fit.fixed] or ["none"]
    name = next((name for name in free if name in ("x", "b")), free[0])
    value = float(fit.params.get(name, 0)) + float(fit.se.get(name, 0))
    return {name: value if np.isfinite(value) else 0.1}
