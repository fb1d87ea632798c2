"""The level of default tests, and the coverage of default intervals, in small samples.

Run with `python -m benchmarks.validation.default_inference [cell prefix ...]`. Each replicate is
appended to a file, so a run resumes where the last one stopped.

A default interval holds the values that the default test accepts, so one test at the true value
gives both the rejection rate and the coverage. Every 40th replicate also computes the intervals,
and the report counts those that disagree with the test.
"""

import argparse
import json
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from scipy.special import expit

import likewise as lw

INTERVAL_PERIOD = 40
EFFECT = 0.5


class Cell(NamedTuple):
    """`simulate` returns a fit to new data, and `truth` holds the values to test."""

    simulate: Callable[[np.random.Generator], lw.Fit]
    truth: dict[str, float]
    replicates: int


def draw_rows(row_count, rng):
    """Return a binary and two normal covariates, and the linear predictor."""
    data = pd.DataFrame(rng.standard_normal((row_count, 2)), columns=["x", "z"])
    data["arm"] = np.arange(row_count) % 2
    return data, EFFECT * (data["x"] + data["arm"]).to_numpy()


def draw_groups(group_count, rng):
    """Return groups of 5 to 15 rows with two covariates, and the linear predictor."""
    group = np.repeat(np.arange(group_count), rng.integers(5, 16, group_count))
    data = pd.DataFrame({"g": group, "between": group % 2, "within": rng.normal(size=len(group))})
    return data, EFFECT * (data["between"] + data["within"]).to_numpy()


def draw_response(family, predictor, rng):
    match family:
        case "gaussian":
            return predictor + rng.standard_normal(len(predictor))
        case "binomial":
            return rng.binomial(1, expit(predictor))
        case "poisson":
            return rng.poisson(np.exp(predictor))
        case _:
            return rng.gamma(2, np.exp(predictor) / 2)


def draw_survival(data, hazard, rng):
    """Add exponential times, of which about a fifth are censored."""
    event, censoring = rng.exponential(1 / hazard), rng.exponential(4, len(hazard))
    return data.assign(time=np.minimum(event, censoring), status=1 * (event < censoring))


def simulate_regression(family, row_count, rng):
    data, predictor = draw_rows(row_count, rng)
    data["y"] = draw_response(family, predictor, rng)
    return lw.fit("y ~ arm + x + z" if family != "binomial" else "y ~ arm + x", data, family=family)


def simulate_cox(row_count, rng):
    data, predictor = draw_rows(row_count, rng)
    data = draw_survival(data, np.exp(predictor), rng)
    return lw.fit("Surv(time, status) ~ arm + x", data, family="cox")


def simulate_mixed(family, sd, group_count, rng):
    data, predictor = draw_groups(group_count, rng)
    data["y"] = draw_response(family, predictor + rng.normal(0, sd, group_count)[data["g"]], rng)
    return lw.fit("y ~ between + within + (1 | g)", data, family=family)


def simulate_clustered(group_count, rng):
    data, predictor = draw_groups(group_count, rng)
    data["y"] = draw_response(
        "gaussian", predictor + rng.normal(0, 0.7, group_count)[data["g"]], rng
    )
    return lw.fit("y ~ between + within", data).robust(data["g"])


def simulate_frailty(variance, group_count, rng):
    data, predictor = draw_groups(group_count, rng)
    frailty = rng.gamma(1 / variance, variance, group_count)[data["g"]]
    data = draw_survival(data, frailty * np.exp(predictor), rng)
    formula = "Surv(time, status) ~ between + within + (1 | g)"
    return lw.fit(formula, data, family="cox", frailty="gamma")


def simulate_field(row_count, rng):
    """An exponential field of sd 1 and range 0.15 on the unit square, with noise of sd 0.5."""
    sites = rng.uniform(size=(row_count, 2))
    data = pd.DataFrame({"east": sites[:, 0], "north": sites[:, 1]})
    data["between"], data["within"] = 1.0 * (data["east"] > 0.5), rng.normal(size=row_count)
    covariance = np.exp(-cdist(sites, sites) / 0.15) + 0.25 * np.eye(row_count)
    noise = np.linalg.cholesky(covariance) @ rng.standard_normal(row_count)
    data["y"] = EFFECT * (data["between"] + data["within"]) + noise
    return lw.fit("y ~ between + within + field(east, north)", data)


def build_cells():
    by_row, by_group = {"arm": EFFECT, "x": EFFECT}, {"between": EFFECT, "within": EFFECT}
    cells = {}
    for size in (12, 30, 200):
        for name, family, extra in [
            ("linear", "gaussian", {"sigma": 1.0}),
            ("gamma", "gamma", {"shape": 2.0}),
            ("logistic", "binomial", {}),
        ]:
            simulate = partial(simulate_regression, family, size)
            cells[f"{name}-{size}"] = Cell(simulate, by_row | extra, 1000)
        cells[f"cox-{size}"] = Cell(partial(simulate_cox, size), by_row, 1000)
        cells[f"field-{size}"] = Cell(
            partial(simulate_field, size), by_group | {"sd(field)": 1}, 400
        )
    for size in (5, 10, 40):
        for name, family, sd in [
            ("gaussian-mixed", "gaussian", 0.7),
            ("binary-mixed", "binomial", 1.0),
            ("count-mixed", "poisson", 0.5),
        ]:
            truth = by_group | {"sd(Intercept|g)": sd}
            cells[f"{name}-{size}"] = Cell(partial(simulate_mixed, family, sd, size), truth, 500)
        cells[f"sandwich-{size}"] = Cell(partial(simulate_clustered, size), by_group, 1000)
        truth = by_group | {"frailty_variance": 0.5}
        cells[f"frailty-{size}"] = Cell(partial(simulate_frailty, 0.5, size), truth, 400)
    return dict(sorted(cells.items(), key=lambda item: item[0].rpartition("-")[0]))


def run_replicate(name, cell, index):
    """Return a record for each parameter, or none if the data cannot be fitted."""
    try:
        fit = cell.simulate(np.random.default_rng([zlib.crc32(name.encode()), index]))
    except lw.DataError:
        return []
    records = []
    for parameter, value in cell.truth.items():
        test = fit.test({parameter: value})
        record = {"parameter": parameter, "pvalue": test.pvalue, "method": test.method}
        if index % INTERVAL_PERIOD == 0:
            lower, upper = fit.confint(parameter).iloc[0, :2]
            record["covered"] = bool(lower <= value <= upper)
        records.append(record | {"status": fit.status})
    return records


def run_cell(name, cell, replicates, output_directory):
    """Return the records of a cell, computing only the replicates that its file lacks."""
    path = output_directory / f"{name}.jsonl"
    path.touch()
    results = [json.loads(line) for line in path.read_text().splitlines()]
    with path.open("a", buffering=1) as file:
        for index in range(len(results), replicates):
            results.append(run_replicate(name, cell, index))
            file.write(json.dumps(results[-1]) + "\n")
    return pd.DataFrame([record for records in results for record in records])


def print_report(name, records):
    """A missing p-value counts as a rejection, and as an interval that does not cover."""
    for parameter, rows in records.groupby("parameter", sort=False):
        accepted, checked = rows["pvalue"] >= 0.05, rows["covered"].notna()
        coverage = accepted.mean()
        error = np.sqrt(coverage * (1 - coverage) / len(rows))
        mismatches = (rows["covered"] != accepted)[checked].sum()
        print(
            f"{name:18} {parameter:17} {len(rows):5} replicates  "
            f"rejects {100 * (1 - coverage):4.1f}%  covers {100 * coverage:4.1f}% "
            f"+- {100 * error:.1f}  no p-value {rows['pvalue'].isna().sum()}  "
            f"intervals that disagree {mismatches}/{checked.sum()}  {rows['method'].mode()[0]}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""])
    parser.add_argument("--replicates", type=int, help="for every cell, in place of its default")
    parser.add_argument(
        "--output-directory", type=Path, default=Path("benchmarks/results/default_inference")
    )
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for name, cell in build_cells().items():
        if name.startswith(tuple(arguments.prefixes)):
            replicates = arguments.replicates or cell.replicates
            print_report(name, run_cell(name, cell, replicates, arguments.output_directory))


if __name__ == "__main__":
    main()
