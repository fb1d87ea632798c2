"""Gaussian fields, spatial GLMs and space-time fields, beside GPBoost where it has them."""

import json
import resource
import sys

import numpy as np
import pandas as pd
from scipy import fft

import likewise as lw
from benchmarks.harness import Row, agree, peer, process_seconds, run, seconds

FORMULA = "z ~ w + field(x, y)"


def torus_field(side, reach, rng):
    """An exponential field on a grid over the unit square, cut from a wider torus."""
    lags = fft.fftfreq(3 * side // 2, 2 / 3)
    spectrum = fft.rfft2(np.exp(-np.hypot(lags, lags[:, None]) / reach)).real
    noise = fft.rfft2(rng.standard_normal((len(lags), len(lags))))
    return fft.irfft2(noise * np.sqrt(np.maximum(spectrum, 0)))[:side, :side]


def simulated(sites, family="gaussian", seed=0):
    """Scattered sites, a field with sd 1 and range 0.05, and one covariate."""
    rng, side = np.random.default_rng(seed), 2048 if sites > 100_000 else 1024
    i, j = np.divmod(rng.choice(side**2, sites, replace=False), side)
    w = rng.standard_normal(sites)
    eta = 0.5 + 0.5 * w + torus_field(side, 0.05, rng)[i, j]
    z = rng.poisson(np.exp(eta)) if family == "poisson" else rng.normal(eta, 0.3)
    return pd.DataFrame({"x": i / side, "y": j / side, "w": w, "z": z})


def ours(table, formula=FORMULA, repeat=2, **options):
    def fit():
        result = lw.fit(formula, table, **options)
        assert result.status == "ok" and result.se.notna().all()  # noqa: PT018
        return result

    return seconds(fit, repeat)


def gpboost(table, settings=None, **options):
    """One run: its time, and its coefficients, sd(field) and range.

    It is spared the standard errors of the covariance's parameters.
    """
    gpb = peer("gpboost")
    design = np.column_stack([np.ones(len(table)), table["w"]])

    def fit():
        places = table[["x", "y"]].to_numpy()
        model = gpb.GPModel(gp_coords=places, cov_function="exponential", **options)
        model.fit(y=table["z"].to_numpy(float), X=design, params=settings)
        variance, reach = np.ravel(model.get_cov_pars())[-2:]
        return np.r_[np.asarray(model.get_coef(std_err=True))[0], np.sqrt(variance), reach]

    return seconds(fit, 1)


def beside(workload, timed, other, target, errors, name="gpboost", note=""):
    """The two sets of estimates must agree to within so many standard errors."""
    fit = timed.answer
    agree((fit.params[:4] - other.answer) / fit.se[:4], 0, errors)
    return Row(workload, timed.seconds, name, other.seconds, target, note=note)


def exact():
    table = simulated(2000)
    timed = ours(table, method="exact")
    return beside("Gaussian field, 2,000 sites, exact", timed, gpboost(table), 3, 0.05)


def vecchia():
    table = simulated(100_000)
    first, timed = (ours(table, repeat=k, neighbours=20) for k in (1, 2))
    settings = {"optimizer_cov": "fisher_scoring"}
    other = gpboost(table, settings, gp_approx="vecchia", num_neighbors=20)
    workload = "Gaussian field, 100,000 sites, Vecchia with 20 neighbours"
    note = f"first call {first.seconds:.1f} s"
    # The two orders of the sites differ, and so do the approximations.
    return beside(workload, timed, other, 10, 2, "gpboost with Fisher scoring", note)


def poisson():
    table = simulated(10_000, "poisson")
    timed = ours(table, repeat=1, family="poisson")
    other = gpboost(table, likelihood="poisson", gp_approx="vecchia", num_neighbors=20)
    return beside("Poisson field, 10,000 sites", timed, other, 5, 0.5)


def million():
    """In a process of its own, so that the peak memory is this workload's."""
    command = [sys.executable, "-c", "from benchmarks.speed.fields import *; print(at_scale())"]
    fitting, predicting, gigabytes = json.loads(process_seconds(command, 1).answer)
    assert gigabytes < 4
    note = f"{predicting:.0f} s of it to predict 1,000,000 new sites; peak {gigabytes:.1f} GB"
    return Row("Gaussian field, 1,000,000 sites, defaults", fitting + predicting, note=note)


def at_scale():
    table = simulated(2_000_000)
    fitting, fit = ours(table[::2], repeat=1)
    predicting, frame = seconds(lambda: fit.predict(table[1::2], interval="prediction"), 1)
    agree(table["z"][1::2].between(frame["lower"], frame["upper"]).mean(), 0.95, 0.003)
    unit = 1e9 if sys.platform == "darwin" else 1e6
    return [fitting, predicting, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit]


def stations(count, days, seed=0):
    """A separable field with ranges of 0.2 and 3 days, at every station on every day."""
    rng = np.random.default_rng(seed)
    places = rng.uniform(size=(count, 2))
    across = np.exp(-np.linalg.norm(places[:, None] - places, axis=-1) / 0.2)
    along = np.exp(-np.abs(np.arange(days)[:, None] - np.arange(days)) / 3)
    field = np.linalg.cholesky(across) @ rng.standard_normal((count, days))
    field = field @ np.linalg.cholesky(along).T
    table = pd.DataFrame(places.repeat(days, axis=0), columns=["x", "y"])
    dates = np.tile(pd.date_range("2020-01-01", periods=days), count)
    return table.assign(day=dates, z=rng.normal(field.ravel(), 0.3))


def space_time():
    rows, formula = [], "z ~ field(x, y, day, kernel='separable')"
    for count in (50, 500):
        table = stations(count, 365)
        for method in ("vecchia", "pairwise"):
            time, fit = ours(table, formula, 1, method=method)
            agree(((fit.params - [0, 1, 0.2, 3, 0.3]) / fit.se).to_numpy(), 0, 4)
            rows.append(Row(f"Space-time field, {count} stations for a year, {method}", time))
    return rows


if __name__ == "__main__":
    run(exact, vecchia, poisson, million, space_time)
