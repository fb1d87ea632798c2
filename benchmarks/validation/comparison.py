"""How often the stated 95% intervals of sampled likelihoods cover answers that are known.

Run with `python -m benchmarks.validation.comparison [ratios | draws | fits] [seeds]`.
"""

import sys

import numpy as np

import likewise as lw
from benchmarks.harness import ROOT

sys.path.append(str(ROOT / "tests"))
import known_integrals
import known_models


def show(label, measured, truth):
    values, errors = np.moveaxis(np.array(measured), 1, 0)
    z = (values - truth) / errors
    print(
        f"{label}: {np.mean(np.abs(z) < 1.96):.1%} of {z.size} cover; typical error "
        f"{np.median(errors):.2g}; mean z {z.mean():.2f}; worst {np.abs(z).max():.1f}",
        flush=True,
    )


def ratios(seeds=100):
    for make in known_models.PAIR_FACTORIES:
        pair = make()
        runs = range(seeds // 3 if make is known_models.make_toenail else seeds)
        results = [lw.compare(pair.candidates, method="bridge", seed=s) for s in runs]
        show(make.__name__, [result.log_ratio("a", "b") for result in results], pair.log_ratio)


def draws(seeds=30):
    normal = known_integrals.make_normal(1)
    for name, known in known_integrals.DENSITIES.items():
        measured = []
        for seed in range(seeds):
            rng = np.random.default_rng(seed)
            samples = {"a": known.draw(4000, rng), "b": normal.draw(4000, rng)}
            functions = {"a": known.log_density, "b": normal.log_density}
            measured.append(lw.compare_draws(functions, samples, seed=seed).log_ratio("a", "b"))
        show(name, measured, 0)


def fits(seeds=40):
    model = known_models.make_toenail().model
    exact = model.fit("quadrature")
    sampled = [model.fit("monte-carlo", seed=seed) for seed in range(seeds)]
    show("toenail log-likelihood", [(fit.loglik, fit.loglik_se) for fit in sampled], exact.loglik)
    estimates = [(fit.params, fit.table()["monte_carlo_se"]) for fit in sampled]
    show("toenail estimates", estimates, exact.params.to_numpy())


if __name__ == "__main__":
    for study in (ratios, draws, fits):
        if sys.argv[1:2] in ([], [study.__name__]):
            study(*map(int, sys.argv[2:]))
