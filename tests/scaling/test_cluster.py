"""The same answers from one process, from two, and from a real Dask cluster on loopback."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from typing import NamedTuple

import joblib
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import likewise as lw
from likewise.cli import workers
from likewise.cli.app import app
from likewise.numerics.parallel import parallel_map

distributed = pytest.importorskip("distributed")

DASK = [sys.executable, "-m", "dask"]
TIMEOUT = 180
MIXED = "y ~ x + (1 | g)"


class Cluster(NamedTuple):
    address: str
    client: distributed.Client


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    file = ["--scheduler-file", str(directory / "scheduler.json")]
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", *file]
    # BLAS is left free to take every core, as it is on a worker that has no nanny.
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}

    def start(*arguments):
        process = subprocess.Popen([*DASK, *arguments], stderr=log, env=environment, cwd=directory)
        stack.callback(process.wait)
        stack.callback(process.kill)

    with ExitStack() as stack:
        log = stack.enter_context((directory / "log").open("w"))
        start("scheduler", "--port", "0", *local)
        worker_arguments = ["--nthreads", "1", "--no-nanny", "--local-directory", str(directory)]
        for _ in range(2):
            start("worker", *worker_arguments, *local)
        deadline = time.monotonic() + TIMEOUT
        while not (directory / "scheduler.json").exists():
            assert time.monotonic() < deadline, (directory / "log").read_text()
            time.sleep(0.1)
        client = distributed.Client(scheduler_file=file[1], timeout=TIMEOUT, set_as_default=False)
        stack.enter_context(client)
        client.wait_for_workers(2, TIMEOUT)
        yield Cluster(client.scheduler.address, client)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Just too many rows to be collected, with every group in every file."""
    path, rng = tmp_path_factory.mktemp("parquet"), np.random.default_rng(0)
    effects = rng.normal(size=500)
    for k in range(6):
        x, g = rng.normal(size=17_000), rng.integers(500, size=17_000)
        table = pd.DataFrame({"x": x, "g": g, "y": x + effects[g] + rng.normal(size=len(x))})
        table.to_parquet(path / f"{k}.parquet")
    return path


def run_command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def run_batch_operations(n_jobs):
    """One of each kind, with likelihoods that keep warm starts."""
    herds, rng = lw.dataset("cbpp"), np.random.default_rng(0)
    model = lw.model(
        "cbind(incidence, size - incidence) ~ 1 + (1 | herd)", herds, family="binomial"
    )
    fit, names = model.fit("laplace"), model.parameters.names
    design = lw.Design(herds, psu="herd", replicates="bootstrap", n_replicates=50, n_jobs=n_jobs)
    candidates = {k: model.at(fit.params * k) for k in (1, 1.2)}
    sample = rng.normal(size=20)
    posterior = lw.abc(
        lambda params, rng: rng.normal(params["m"], size=20).mean(),
        sample.mean(),
        prior={"m": pytest.importorskip("scipy.stats").norm()},
        draws=100,
        epsilon=0.3,
        n_jobs=n_jobs,
    )
    return [
        fit.confint(n_jobs=n_jobs),
        fit.profile(names[0], points=5, n_jobs=n_jobs).table,
        fit.profile(*names, points=3, n_jobs=n_jobs).table,
        lw.fit("size ~ period", herds).bootstrap(replicates=260, n_jobs=n_jobs).draws,
        lw.fit("incidence ~ size", design, family="poisson").cov,
        lw.compare(candidates, method="bridge", tol=0.2, n_jobs=n_jobs).table,
        posterior.draws,
    ]


def test_one_worker_two_and_a_cluster_agree_exactly(cluster):
    serial, parallel = run_batch_operations(1), run_batch_operations(2)
    with cluster.client.as_current(), joblib.parallel_config(backend="dask"):
        clustered = run_batch_operations(-1)
    for one, *others in zip(serial, parallel, clustered, strict=True):
        for other in others:
            pd.testing.assert_frame_equal(one, other, check_exact=True)


def test_a_custom_model_runs_on_workers():
    import numpyro
    from numpyro import distributions

    def counts(x, y=None):
        b0, b1 = numpyro.param("b0", 0.0), numpyro.param("b1", 0.0)
        numpyro.sample("y", distributions.Normal(b0 + b1 * x, 1 + x**2), obs=y)

    x = np.linspace(0, 1, 30)
    fit = lw.fit(counts, {"x": x, "y": x + np.sin(40 * x)})
    pd.testing.assert_frame_equal(fit.confint(n_jobs=2), fit.confint(), check_exact=True)


def test_work_that_cannot_be_sent_is_refused():
    lock = threading.Lock()
    with pytest.raises(lw.ModelError, match="n_jobs=1"):
        list(parallel_map(lambda item: lock.locked(), [1, 2], 2))


def test_workers_keep_to_one_blas_thread(cluster):
    def threads(item):
        from threadpoolctl import threadpool_info

        return os.getpid(), max(pool["num_threads"] for pool in threadpool_info())

    with cluster.client.as_current(), joblib.parallel_config(backend="dask"):
        thread_counts = dict(parallel_map(threads, range(4), -1))
    assert os.getpid() not in thread_counts
    assert set(thread_counts.values()) == {1}


def test_commands_on_the_cluster(cluster, directory, tmp_path):
    on_cluster, saved = ("--scheduler", cluster.address), tmp_path / "a.fit"
    survey = ("fit", directory, "y ~ x", "--psu", "g", "--save", saved)
    result = run_command(*survey, *on_cluster)
    assert result == run_command(*survey)
    expected = lw.fit("y ~ x", lw.Design(pd.read_parquet(directory), psu="g"))
    assert result["se"] == pytest.approx(expected.se.to_dict(), 1e-6)
    (first, *_) = run_command("predict", saved, directory / "0.parquet")["predictions"]
    assert first["estimate"] == pytest.approx(expected.predict().iloc[0], 1e-6)
    compare_arguments = ("compare", directory / "0.parquet", "y ~ 1", "y ~ x")
    assert run_command(*compare_arguments, *on_cluster) == run_command(*compare_arguments)


def test_an_unreachable_scheduler_is_reported(monkeypatch, directory):
    monkeypatch.setattr(workers, "_CONNECT_TIMEOUT", 0.5)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(lw.ModelError, match="No Dask scheduler answers"):
            run_command("fit", directory, "y ~ x", "--scheduler", address)


def test_the_answer_is_unchanged_by_a_worker_failure(cluster, directory, monkeypatch):
    """This goes last: it leaves the cluster with one worker."""
    from likewise.data.partitions.executor import Partitions

    expected, passes, original_map = lw.fit(MIXED, directory), [], Partitions.map
    with cluster.client.as_current():
        model = lw.model(MIXED, directory)
    busiest_worker = max(cluster.client.has_what().items(), key=lambda item: len(item[1]))[0]
    pid = cluster.client.run(os.getpid, workers=[busiest_worker])[busiest_worker]

    def map_with_failure(partitions, function):
        def kill_and_apply(partition):
            if os.getpid() == pid:
                os.kill(pid, 9)
            return function(partition)

        passes.append(function)
        return original_map(partitions, kill_and_apply if len(passes) == 2 else function)

    monkeypatch.setattr(Partitions, "map", map_with_failure)
    fit = model.fit()
    assert len(cluster.client.nthreads()) == 1
    assert fit.to_dict() == expected.to_dict()
    assert fit.loglik == pytest.approx(lw.fit(MIXED, pd.read_parquet(directory)).loglik, abs=1e-5)
