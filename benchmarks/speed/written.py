"""Models written in NumPyro: the first call, which compiles, and later ones."""

import json
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

import likewise as lw
from benchmarks.harness import ROOT, Row, agree, run, seconds


def lifetimes(ag, wbc, time):
    b = numpyro.param("b", jnp.zeros(3))
    sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
    scale = jnp.exp(b[0] + b[1] * ag + b[2] * np.log10(wbc))
    numpyro.sample("time", dist.Weibull(scale, 1 / sigma), obs=time)


def infections(patient, treatment, time, y):
    b = numpyro.param("b", jnp.zeros(4))
    sd = numpyro.param("sd", 1.0, constraint=constraints.positive)
    with numpyro.plate("patients", patient.max() + 1):
        u = numpyro.sample("u", dist.Normal(0, sd))
    logits = b[0] + b[1] * treatment + (b[2] + b[3] * treatment) * time + u[patient]
    numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def interval(data):
    ends = lw.fit(lifetimes, data).confint("b[2]", method="rstar").iloc[0]
    return [ends.lower, ends.upper]


def loglik(data):
    return lw.fit(infections, data).loglik


def first_and_warm(function, dataset):
    """Timed in a new process, where nothing has been compiled. Imports are not counted."""
    code = f"""if True:
        import json, likewise.api.fitting, likewise.models.custom
        from benchmarks.speed.written import lw, seconds, {function}
        data = lw.dataset({dataset!r})
        print(json.dumps([seconds(lambda: {function}(data), n) for n in (1, 3)]))"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)
    (first, answer), (warm, _) = json.loads(output)
    return first, warm, answer


def rstar():
    first, warm, ends = first_and_warm("interval", "leuk")
    options = {"family": "weibull", "parameterisation": "aft"}
    formula = lw.fit("time ~ ag + np.log10(wbc)", lw.dataset("leuk"), **options)
    agree(ends, formula.confint("np.log10(wbc)", method="rstar").iloc[0, :2].tolist(), 1e-4)
    workload = "Fit and r* interval of a NumPyro model, leuk data"
    return [Row(f"{workload}, first", first, target=2), Row(f"{workload}, warm", warm, target=0.1)]


def toenail():
    first, warm, value = first_and_warm("loglik", "toenail")
    agree(value, -625.3975, 1e-3)
    workload = "Toenail as a NumPyro model, exact likelihood"
    return [Row(f"{workload}, first", first), Row(f"{workload}, warm", warm)]


def many_groups():
    rng, rows = np.random.default_rng(0), 100_000
    data = {"patient": np.arange(rows) // 10}
    data["treatment"], data["time"] = rng.normal(size=(2, rows))
    data["y"] = rng.logistic(size=rows) < data["time"] + rng.normal(size=rows // 10).repeat(10)
    ours = seconds(lambda: loglik(data), 1)
    formula = lw.fit("y ~ treatment * time + (1 | patient)", data, family="binomial")
    agree(ours.answer, formula.loglik, 0.02)
    return Row("NumPyro Bernoulli model, 100,000 rows, 10,000 groups, exact, first", ours.seconds)


if __name__ == "__main__":
    run(rstar, toenail, many_groups)
