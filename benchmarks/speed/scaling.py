"""Parquet files on two Dask workers that may each hold 2 GB.

The regression has 50 million rows, and the others 4 million. Set ROWS in the environment to give
all of them another size. The files need about 40 bytes a row, and the workers as much again.
"""

import os
import resource
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

import likewise as lw
from benchmarks.harness import Row, peer, run, seconds

IN_FILE = 500_000
SLOPES = {"Intercept": -0.5, "x0": 0.5, "x1": -0.3, "x2": 0.2, "f[T.b]": 0.1, "f[T.c]": 0.2}
TERMS = "x0 + x1 + x2 + f"


def write_file(folder, number, rows):
    """Groups of about 100 rows, and PSUs of about 5,000, are scattered over all the files."""
    rng, effects = (
        np.random.default_rng([1, number]),
        np.random.default_rng(0).normal(size=rows // 100),
    )
    x, f = rng.normal(size=(3, IN_FILE)), rng.integers(3, size=IN_FILE)
    g, eta = rng.integers(len(effects), size=IN_FILE), -0.5 + [0.5, -0.3, 0.2] @ x + 0.1 * f
    columns = {f"x{k}": x[k] for k in range(3)} | {
        "f": pd.Categorical.from_codes(f, list("abc")),
        "ill": rng.logistic(size=IN_FILE) < eta,
        "y": eta + 0.7 * effects[g] + rng.normal(size=IN_FILE),
        "g": g,
        "psu": g // 50,
        "stratum": g // 5000,
        "w": rng.integers(1, 5, IN_FILE),
    }
    pd.DataFrame(columns).to_parquet(folder / f"{number}.parquet")


def peak_gigabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


@contextmanager
def cluster_with_data(rows):
    distributed = peer("distributed")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch) / "table").mkdir()
        own = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": scratch}
        sizes = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "2GB"}
        with distributed.LocalCluster(**sizes, **own) as cluster, cluster.get_client() as client:
            client.gather(
                [client.submit(write_file, folder, k, rows) for k in range(rows // IN_FILE)]
            )
            yield client, folder


def measured(name, fit_to, truth, rows=4e6):
    rows = int(float(os.environ.get("ROWS", rows)))
    with cluster_with_data(rows) as (client, folder):
        workers = client.run(os.getpid)
        taken, fit = seconds(lambda: fit_to(folder), repeat=1)
        assert client.run(os.getpid) == workers, "a worker ran out of memory and was restarted"
        peak = max(client.run(peak_gigabytes).values())
    assert (fit.status, fit.nobs) == ("ok", rows)
    assert all(abs(fit.params[k] - value) < 5 * fit.se[k] for k, value in truth.items())
    note = f"peak memory {peak:.2f} GB in a worker, {peak_gigabytes():.2f} GB in the client"
    return Row(f"{name}, {rows:,} rows, two workers of 2 GB", taken, note=note)


def regression():
    def fit(folder):
        return lw.fit(f"ill ~ {TERMS}", folder, family="binomial")

    return measured("Logistic regression", fit, SLOPES, 50e6)


def survey():
    def fit(folder):
        design = lw.Design(folder, strata="stratum", psu="psu", weights="w")
        return lw.fit(f"ill ~ {TERMS}", design, family="binomial")

    return measured("Survey logistic regression", fit, SLOPES)


def mixed():
    def fit(folder):
        return lw.fit(f"y ~ {TERMS} + (1 | g)", folder)

    return measured("Linear mixed model", fit, SLOPES | {"sd(Intercept|g)": 0.7, "sigma": 1})


if __name__ == "__main__":
    run(regression, survey, mixed)
