"""The parallel map on other joblib back ends, and its workers when their parent is ended."""

import os
import signal
import subprocess
import sys

import joblib
import pytest
from joblib.parallel import ThreadingBackend

from likewise.numerics.parallel import parallel_map

SCRIPT = """
import time
from likewise.cli.workers import with_scheduler
from likewise.numerics.parallel import parallel_map

def run(jobs):
    for _ in parallel_map(time.sleep, [0, 600, 600], jobs):
        print("started", flush=True)

with_scheduler(run)(scheduler=None, jobs=2)
"""


class BackendWithoutGenerators(ThreadingBackend):
    supports_return_generator = supports_retrieve_callback = False


@pytest.mark.parametrize("backend", ["multiprocessing", "threading", BackendWithoutGenerators()])
def test_other_back_ends_map_closures_in_order(backend):
    offset = 3
    with joblib.parallel_config(backend):
        assert list(parallel_map(lambda item: item + offset, range(20), 2)) == list(range(3, 23))


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "exit_status"), [("SIGTERM", 143), ("SIGKILL", -9)])
def test_workers_end_with_their_parent(name, exit_status):
    command = [sys.executable, "-c", SCRIPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as parent:
        try:
            assert parent.stdout.readline() == b"started\n"
            parent.send_signal(getattr(signal, name))
            # The workers inherit the pipe, so it closes only when all of them have ended.
            parent.communicate(timeout=60)
        except BaseException:
            os.killpg(parent.pid, signal.SIGKILL)
            raise
    assert parent.returncode == exit_status
