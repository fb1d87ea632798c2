"""The errors of sampled evidence against known values, in stated standard errors.

Run with `python -m benchmarks.validation.evidence STUDY [--seeds N] [--results FILE] [--only ...]`.
Each run is appended to the results file, and a run that is already there is not repeated.
"""

import argparse
import csv
import sys
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import ROOT

sys.path.append(str(ROOT / "tests"))
import evidence_cases
import known_evidence

COLUMNS = ["study", "model", "seed", "error", "se", "reference_se"]
HORSESHOE_DATA = [0.3, -0.8, 0.1, 4.5, -0.4, 1.0, -3.8, 0.6, 0.2, -1.1]


def measure_case(label, seed):
    model, expected, reference_se = build_once(evidence_cases.load_case, label)
    value, se = model.loglik(seed=seed)
    return value - expected, se, reference_se


def measure_known(make_model, seed):
    model, expected = build_once(make_model)
    value, se = model.loglik(method="bridge", seed=seed)
    return value - expected, se, 0.0


def measure_spike(dim, layout, seed):
    """Every seed has new positions and a new width of the spike."""
    rng = np.random.default_rng([dim, seed, *layout.encode()])
    model, expected = evidence_cases.draw_spike_and_slab(dim, layout, rng)
    value, se = model.loglik(seed=seed)
    return value - expected, se, 0.0


@cache
def build_once(function, *arguments):
    return function(*arguments)


STUDIES = {
    "cases": {label: partial(measure_case, label) for label in evidence_cases.CASES},
    "spikes": {
        f"{layout}_{dim}": partial(measure_spike, dim, layout)
        for dim in (5, 10, 20)
        for layout in ("sparse", "dense", "nested")
    },
    "awkward": {
        make.__name__: partial(measure_known, make) for make in known_evidence.MODEL_FACTORIES
    },
    "horseshoe": {
        form: partial(
            measure_known, partial(known_evidence.make_horseshoe, HORSESHOE_DATA, centred)
        )
        for form, centred in (("centred", True), ("noncentred", False))
    },
}


def summarise_runs(runs):
    z = runs["error"] / np.hypot(runs["se"], runs["reference_se"])
    return {
        "runs": len(runs),
        "covered": int((z.abs() < 1.96).sum()),
        "median_se": runs["se"].median(),
        "mean_z": z.mean(),
        "max_abs_z": z.abs().max(),
    }


def run_study(study, labels, seed_count, results_path):
    if not results_path.exists():
        results_path.write_text(",".join(COLUMNS) + "\n")
    completed = set(pd.read_csv(results_path)[COLUMNS[:3]].itertuples(index=False, name=None))
    for seed in range(seed_count):
        for label in labels:
            if (study, label, seed) not in completed:
                row = [study, label, seed, *STUDIES[study][label](seed)]
                with results_path.open("a", newline="") as file:
                    csv.writer(file).writerow(row)
    runs = pd.read_csv(results_path).query("study == @study")
    rows = {label: summarise_runs(some) for label, some in runs.groupby("model", sort=False)}
    print(pd.DataFrame.from_dict(rows | {"all": summarise_runs(runs)}, orient="index").round(3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--results", type=Path, default=Path("evidence_results.csv"))
    parser.add_argument("--only", nargs="+", help="the names of the models to run")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The log density was NaN")
    run_study(options.study, options.only or STUDIES[options.study], options.seeds, options.results)
