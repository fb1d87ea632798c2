"""Sequential ABC for a moving average of order 2, beside pyABC."""

import logging
import tempfile

import numpy as np
from scipy import stats

import likewise as lw
from benchmarks.harness import Row, agree, data_file, peer, run, seconds


def series(params, rng):
    u = rng.standard_normal(102)
    return u[2:] + params["theta1"] * u[1:-1] + params["theta2"] * u[:-2]


def summaries(y):
    return np.array([y[1:] @ y[:-1], y[2:] @ y[:-2]]) / 100


def many_series(params, rng):
    u = rng.standard_normal((len(params["theta1"]), 102))
    return u[:, 2:] + params["theta1"][:, None] * u[:, 1:-1] + params["theta2"][:, None] * u[:, :-2]


def many_summaries(y):
    return [np.einsum("...t,...t->...", y[..., k:], y[..., :-k]) / 100 for k in (1, 2)]


def inside(p):
    return (p["theta1"] + p["theta2"] > -1) & (p["theta1"] - p["theta2"] < 1)


def by_pyabc(pyabc, y):
    """The posterior mean and the effective sample size."""
    rng = np.random.default_rng(0)
    logging.getLogger("ABC").setLevel(logging.ERROR)

    class Triangle(pyabc.Distribution):
        def rvs(self):
            while not inside(point := super().rvs()):
                pass
            return point

        def pdf(self, point):
            return super().pdf(point) * inside(point)

    sampler = pyabc.ABCSMC(
        lambda params: {"s": summaries(series(params, rng))},
        Triangle(theta1=pyabc.RV("uniform", -2, 4), theta2=pyabc.RV("uniform", -1, 2)),
        lambda a, b: np.linalg.norm(a["s"] - b["s"]),
        population_size=1000,
        eps=pyabc.ListEpsilon([1.6, 0.8, 0.4, 0.2, 0.1]),
        sampler=pyabc.SingleCoreSampler(),
    )
    with tempfile.TemporaryDirectory() as folder:
        sampler.new(f"sqlite:///{folder}/run.db", {"s": summaries(y)})
        draws, weights = sampler.run(max_nr_populations=5).get_distribution()
    return weights @ draws[["theta1", "theta2"]].to_numpy(), 1 / (weights @ weights)


def moving_average():
    pyabc = peer("pyabc")
    y = np.loadtxt(data_file("abc_ma2.csv"), delimiter=",", skiprows=1, ndmin=2)[:, -1]
    theirs, (mean, ess) = seconds(lambda: by_pyabc(pyabc, y), 1)
    prior = {"theta1": stats.uniform(-2, 4), "theta2": stats.uniform(-1, 2)}
    # More draws than pyABC's 1,000, so as to be worth at least as many independent ones.
    options = {"prior": prior, "where": inside, "epsilon": 0.1, "draws": 1150}
    calls = {
        ("the same Python simulator", 5): lambda: lw.abc(series, y, summaries=summaries, **options),
        ("a vectorised simulator", 50): lambda: lw.abc(
            many_series, y, summaries=many_summaries, vectorised=True, **options
        ),
    }
    rows = []
    for (name, target), call in calls.items():
        ours, posterior = seconds(call)
        agree(posterior.mean, mean, 0.03)
        note = f"effective sample size {posterior.ess:.0f}, against {ess:.0f}"
        workload = f"ABC-SMC, MA(2), tolerance 0.1, {name}"
        rows.append(Row(workload, ours, "pyABC", theirs, target, note=note))
    return rows


if __name__ == "__main__":
    run(moving_average)
