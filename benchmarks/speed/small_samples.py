"""r* intervals, the calibration check, and the search for fluorescent spots."""

import sys

import numpy as np
import pandas as pd

import likewise as lw
from benchmarks.harness import Row, agree, data_file, process_seconds, run, seconds
from benchmarks.validation.microscopy import simulate_image

_FIRST_CALL = """
import time, jax, numpyro
import likewise as lw
from benchmarks.speed.small_samples import written_interval
leuk = lw.dataset("leuk")
began = time.perf_counter()
written_interval(leuk)
print(time.perf_counter() - began)
"""


def weibull(ag, wbc, time):
    import jax.numpy as jnp
    import numpyro
    from numpyro import distributions as dist

    eta = numpyro.param("a", 3.0) + numpyro.param("ag", 0.0) * ag
    eta += numpyro.param("b", 0.0) * jnp.log10(wbc)
    sigma = numpyro.param("sigma", 1.0, constraint=dist.constraints.positive)
    numpyro.sample("time", dist.Weibull(jnp.exp(eta), 1 / sigma), obs=time)


def written_interval(leuk):
    data = leuk.assign(ag=(leuk["ag"] == "present").astype(float))
    return lw.fit(weibull, data).confint("b", method="rstar").iloc[0, :2].to_numpy(float)


def formula_interval(formula, data, name, **options):
    ends = lw.fit(formula, data, **options).confint(name, method="rstar")
    return ends.iloc[0, :2].to_numpy(float)


def leuk():
    data, options = lw.dataset("leuk"), {"family": "weibull", "parameterisation": "aft"}
    formula = seconds(
        lambda: formula_interval("time ~ ag + log10(wbc)", data, "log10(wbc)", **options)
    )
    first = float(process_seconds([sys.executable, "-c", _FIRST_CALL], 1).answer)
    warm = seconds(lambda: written_interval(data), 4)
    agree(warm.answer, formula.answer, 1e-4)
    return [
        Row("Fit and r* interval, leuk, formula", formula.seconds, target=0.05),
        Row("The same as a NumPyro model, first call", first, target=2),
        Row("The same as a NumPyro model, warm", warm.seconds, target=0.1),
    ]


def urine():
    data = pd.read_csv(data_file("urine.csv"))
    formula = "crystals ~ gravity + ph + osmo + conduct + urea + calc"
    timed = seconds(lambda: formula_interval(formula, data, "urea", family="binomial"))
    agree(timed.answer, [-0.05874, 0.00047], 1e-4)
    return Row("Fit and r* interval, urine, formula", timed.seconds, target=0.05)


def simulated_tests():
    from benchmarks.validation.small_samples import fluorescence_rates

    timed = seconds(lambda: fluorescence_rates(10_000), 1)
    agree(timed.answer.table[["lower", "upper"]].iloc[-1], 0.026, 0.006)
    label = "10,000 simulated Wald, r and r* tests of N(mu, mu + psi), compilation included"
    return Row(label, timed.seconds, target=10)


def spots():
    rng = np.random.default_rng(0)
    truth = np.column_stack([rng.uniform(2, 510, (200, 2)), rng.uniform(100, 400, 200)])
    counts = simulate_image(truth, size=512)
    timed = seconds(lambda: lw.models.find_spots(counts), 1)
    agree(len(timed.answer.table), 200, 1)
    return Row("Find, count and fit 200 spots in a 512 x 512 image", timed.seconds)


if __name__ == "__main__":
    run(leuk, urine, simulated_tests, spots)
