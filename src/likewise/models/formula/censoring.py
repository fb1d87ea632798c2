"""Censoring for simulated times."""

import numpy as np

from likewise.distributions.families.responses import Response
from likewise.numerics.arrays import Array


def simulate_censoring(times: Array, response: Response, rng: np.random.Generator) -> Array:
    """Censor `times` (..., rows) like `response`, and return their status on a new last axis.

    A censored row keeps its censoring time. A row with an event draws one from the product-limit
    estimate of the censoring distribution, conditional on exceeding the observed time.
    """
    y, event = response.y, response.event
    assert event is not None
    censoring_times, counts = np.unique(y[event == 0], return_counts=True)
    at_risk = len(y) - np.searchsorted(np.sort(y), censoring_times)
    if response.entry is not None:
        at_risk -= len(y) - np.searchsorted(np.sort(response.entry), censoring_times)
    hazard = np.cumsum(-np.log(np.maximum(1 - counts / at_risk, 1e-300)))
    observed_hazard = np.append(0, hazard)[np.searchsorted(censoring_times, y)]
    indices = np.searchsorted(hazard, observed_hazard + rng.exponential(size=times.shape))
    row_censoring_times = np.where(event, np.append(censoring_times, np.inf)[indices], y)
    return np.stack([np.minimum(times, row_censoring_times), times <= row_censoring_times], axis=-1)
