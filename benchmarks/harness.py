"""What the speed scripts share.

A script in `speed/` defines functions that return a `Row`, and ends with `run(f, g, ...)`:

    def toenail():
        lme4 = r_seconds("lme4", setup="...", timed="fit <- glmer(...)", answer="logLik(fit)")
        ours, fit = seconds(lambda: lw.fit(...))
        agree(fit.loglik, lme4.answer, 0.05)
        return Row("Toenail, exact likelihood", ours, "lme4", lme4.seconds, target=10)

Run one with `python -m benchmarks.speed.NAME [function ...]`, or all with `make bench`.
"""

import importlib
import json
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"


class Skip(Exception):
    """A peer or a data set is not installed."""


@dataclass
class Row:
    workload: str
    seconds: float
    peer: str = ""
    peer_seconds: float | None = None
    #: The least ratio of the peer's time to ours; or, with no peer, the most seconds allowed.
    target: float | None = None
    #: Replaces the ratio of times, where the target is about something else.
    ratio: float | None = None
    note: str = ""


class Timed(NamedTuple):
    seconds: float
    answer: object


def seconds(function, repeat=3):
    """The best of `repeat` wall times, and the last result."""
    times = []
    for _ in range(repeat):
        began = time.perf_counter()
        answer = function()
        times.append(time.perf_counter() - began)
    return Timed(min(times), answer)


def process_seconds(command, repeat=3):
    """The same for a whole process. The answer is its standard output."""
    run = subprocess.run
    return seconds(lambda: run(command, check=True, capture_output=True, text=True).stdout, repeat)


def peer(module):
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Skip(f"the Python package {module} is not installed") from None


def rscript(package):
    """The command that runs R code, if R has this package."""
    command = [shutil.which("Rscript"), "-e"]
    check = f'quit(status = !nzchar(system.file(package = "{package}")))'
    if not command[0] or subprocess.run([*command, check], check=False).returncode:
        raise Skip(f"R with the package {package} is not installed")
    return command


def r_seconds(package, setup, timed, answer, repeat=3):
    """The best time of the R statement `timed`, and the numeric vector `answer` after it."""
    code = f"""suppressMessages(library({package})); {setup}
        best <- Inf
        for (i in 1:{repeat}) best <- min(best, system.time({{ {timed} }})[["elapsed"]])
        cat("\\n", format(c(best, as.numeric({answer})), digits = 15))"""
    output = process_seconds([*rscript(package), code], 1).answer
    best, *numbers = map(float, output.splitlines()[-1].split())
    return Timed(best, np.array(numbers))


def data_file(name):
    """A reference data set, from the folder `shared/data` beside the checkout."""
    file = ROOT.parent / "shared" / "data" / name
    if not file.exists():
        raise Skip(f"the data set {name} is not beside this checkout")
    return file


def agree(ours, theirs, tolerance):
    """Times are compared only when the answers are the same."""
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


def run(*workloads):
    """Measure the workloads named on the command line, or all, and keep their rows."""
    RESULTS.mkdir(exist_ok=True)
    for workload in workloads:
        if sys.argv[1:] and workload.__name__ not in sys.argv[1:]:
            continue
        file = RESULTS / f"{Path(sys.argv[0]).stem}.{workload.__name__}.json"
        try:
            rows = workload()
        except Skip as reason:
            print(f"{workload.__name__}: skipped, as {reason}")
            file.write_text(json.dumps(str(reason)))
            continue
        rows = [asdict(row) for row in (rows if isinstance(rows, list) else [rows])]
        file.write_text(json.dumps(rows))
        print(*rows, sep="\n", flush=True)
