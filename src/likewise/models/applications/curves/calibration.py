"""Calibration of probabilities, durations and outlier p-values on held-out curves."""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln, log_softmax, softmax, stdtr

from likewise.numerics.arrays import Array

#: Degrees of freedom of the Student t distributions below.
_DOF = 8
#: The minimum standard deviation of a log statistic, so that a constant one has finite density.
_MIN_SD = 0.03
_TEMPERATURES = np.geomspace(1, 1000, 100)


@dataclass(frozen=True)
class ClassDistribution:
    """Student t predictive distributions (classes, statistics) of per-curve statistics.

    The field names are keys of saved files.
    """

    centre: Array
    spread: Array

    @classmethod
    def fit(cls, values: Array, labels: Array, class_count: int) -> ClassDistribution:
        """Fit a one-way random effects model to each column of `values`."""
        members = (labels == np.arange(class_count)[:, None]).astype(float)
        sizes = members.sum(1, keepdims=True)
        means, present = members @ values / np.maximum(sizes, 1), sizes[:, 0] > 0
        # Adding a small multiple of the total variance keeps this defined for singleton classes.
        squares = ((values - means[labels]) ** 2).sum(0) + values.var(0) / len(values)
        within = np.maximum(squares / (len(values) - present.sum() + 1 / len(values)), _MIN_SD**2)
        between = means[present].var(0) * class_count / (class_count - 1) - (
            within / sizes[present]
        ).mean(0)
        between, grand_mean = np.maximum(between, 0), means[present].mean(0)
        reliability = sizes * between / (sizes * between + within)
        return cls(
            grand_mean + reliability * (means - grand_mean),
            np.sqrt(within + (1 - reliability) * between),
        )

    def standardize(self, values: Array) -> Array:
        return (values - self.centre) / self.spread

    def log_density(self, values: Array) -> Array:
        constant = gammaln((_DOF + 1) / 2) - gammaln(_DOF / 2) - np.log(_DOF * np.pi) / 2
        tails = (_DOF + 1) / 2 * np.log1p(self.standardize(values) ** 2 / _DOF)
        return (constant - np.log(self.spread) - tails).sum(-1)


def compute_bonferroni_pvalues(two_sided: Array, one_sided: Array) -> Array:
    """Return Bonferroni p-values from standardised outlier statistics on the last axis."""
    tails = np.concatenate([2 * stdtr(_DOF, -np.abs(two_sided)), stdtr(_DOF, -one_sided)], -1)
    return np.minimum(tails.min(-1) * tails.shape[-1], 1)


def estimate_temperature(
    loglik: Array, log_prior: Array, labels: Array, value_count: float
) -> float:
    """Estimate the divisor of held-out log-likelihoods that best predicts `labels`.

    Under misspecification, likelihood ratios overstate the evidence, increasingly with the
    `value_count` of a curve. The prior on the temperature encodes this. It matters when no held-out
    curve is misclassified, because the likelihood alone then favours the lowest temperature.
    """
    logs = log_softmax(loglik / _TEMPERATURES[:, None, None] + log_prior, axis=2)
    held_out_loglik = logs[:, np.arange(len(labels)), labels].sum(1)
    log_hyperprior = -(np.log(_TEMPERATURES / np.sqrt(value_count / 4)) ** 2)
    return float(np.exp(softmax(held_out_loglik + log_hyperprior) @ np.log(_TEMPERATURES)))
