"""Regression without latent variables: a million rows, and the start-up of the command."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import likewise as lw
from benchmarks.harness import ROOT, Row, agree, peer, process_seconds, run, seconds


def million_rows():
    sm = peer("statsmodels.api")
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1_000_000, 10))
    y = rng.random(len(x)) < 1 / (1 + np.exp(0.5 - x @ np.linspace(-0.8, 0.8, 10)))
    data = pd.DataFrame(x).add_prefix("x").assign(y=y.astype(int))
    formula = "y ~ " + " + ".join(data.columns[:-1])
    design = sm.add_constant(x)

    def theirs():
        fit = sm.Logit(y, design).fit(disp=False)
        return np.append(fit.params, fit.bse)

    def ours():
        fit = lw.fit(formula, data, family="binomial")
        return np.append(fit.params, fit.se)

    mine, peers = seconds(ours), seconds(theirs)
    agree(mine.answer, peers.answer, 1e-7)
    return Row(
        "Logistic regression, 1,000,000 rows, 10 covariates",
        mine.seconds,
        "statsmodels",
        peers.seconds,
        target=2,
        note="Ours starts from a formula; the peer is given its design matrix.",
    )


def start_up():
    peer("formulaic")
    command = [str(Path(sys.executable).with_name("likewise")), "fit"]
    command += [str(ROOT / "src/likewise/data/sets/cbpp.csv")]
    command += ["cbind(incidence, size - incidence) ~ period", "--family", "binomial"]
    imports = process_seconds([sys.executable, "-c", "import pandas, formulaic"], 4).seconds
    whole = process_seconds(command, 4).seconds
    agree(json.loads(process_seconds([*command, "--json"], 1).answer)["loglik"], -99.0292, 1e-4)
    return Row(
        "A small fit from the command line, beyond importing pandas and formulaic",
        max(whole - imports, 0),
        target=0.25,
        note=f"The whole process took {whole:.2f} s, and those imports {imports:.2f} s.",
    )


if __name__ == "__main__":
    run(million_rows, start_up)
