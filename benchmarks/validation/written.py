"""Fit every example of a written model, and compare it with its independent log-likelihood."""

import sys

import likewise as lw
from tests.written_models import EXAMPLES

if __name__ == "__main__":
    print(f"{'model':22}{'status':10}{'method':13}{'error':>10}{'stated':>10}{'slope':>10}")
    for name in sys.argv[1:] or EXAMPLES:
        example = EXAMPLES[name]()
        fit = lw.fit(example.function, example.data, **example.options)
        error, slope = example.compute_discrepancies(fit)
        figures = f"{error:10.1e}{fit.loglik_se:10.1e}{slope:10.1e}"
        print(f"{name:22}{fit.status:10}{fit.method:13}{figures}", flush=True)
