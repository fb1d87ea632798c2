"""Ordered categories, by cumulative links."""

from functools import cached_property

import numpy as np

from likewise.distributions.derivatives import LOG_DERIVATIVES, apply_chain_rule
from likewise.distributions.families.base import Arrays, Distribution
from likewise.distributions.families.responses import Response
from likewise.distributions.links import CDF_LINKS, CdfLink
from likewise.numerics.arrays import Array

#: Thresholds take letters from this code point on, clear of those of other predictors.
_FIRST_THRESHOLD_CODE_POINT = 0x100


def get_threshold_key(index: int) -> str:
    """The letter that names a threshold among the predictors."""
    return chr(_FIRST_THRESHOLD_CODE_POINT + index)


class Ordinal(Distribution):
    """P(Y <= k) = F(threshold k - t), for codes k = 0, 1, ... Each threshold is a predictor."""

    links = tuple(CDF_LINKS)
    scale = "identity"
    discrete = True

    def __init__(self, data: Arrays, t: Array, extras: Arrays, link: CdfLink) -> None:
        super().__init__(data, t, extras)
        self.link = link
        self.thresholds = [extras[get_threshold_key(k)] for k in range(len(extras))]

    @classmethod
    def prepare(cls, response: Response) -> dict[str, Array]:
        return {"y": response.y, "constant": np.zeros(())}

    def compute_margin(self, code: Array) -> Array:
        """The threshold above a category, less t. Infinite outside the thresholds."""
        cut = np.where(code < 0, -np.inf, np.inf)
        for k, value in enumerate(self.thresholds):
            cut = np.where(code == k, value, cut)
        return cut - self.t

    @cached_property
    def ends(self) -> tuple[Array, Array]:
        return self.compute_margin(self.data["y"]), self.compute_margin(self.data["y"] - 1)

    @cached_property
    def cdf_derivatives(self) -> list[list[Array]]:
        """At each end, the derivatives of F over the probability of the category."""
        return [
            [
                np.where(np.isinf(end), 0.0, slope)
                for slope in self.link.compute_cdf_derivatives(end, self[""])
            ]
            for end in self.ends
        ]

    def derivative(self, key: str) -> Array:
        if key:
            return apply_chain_rule(LOG_DERIVATIVES, self._compute_derivative_ratio, key)
        upper, lower = self.ends
        flip = lower > 0
        near = np.where(flip, self.link.log_survival(lower), self.link.log_cdf(upper))
        far = np.where(flip, self.link.log_survival(upper), self.link.log_cdf(lower))
        return near + np.log(np.maximum(-np.expm1(far - near), 0))

    def _compute_derivative_ratio(self, key: str) -> Array:
        upper, lower = (slopes[len(key) - 1] for slopes in self.cdf_derivatives)
        cuts = set(key) - {"e"}
        if len(cuts) > 1:
            return np.zeros(())
        if cuts:
            k = ord(cuts.pop()) - _FIRST_THRESHOLD_CODE_POINT
            upper, lower = upper * (self.data["y"] == k), lower * (self.data["y"] == k + 1)
        return lower - upper if key.count("e") % 2 else upper - lower

    def mean(self) -> Array:
        """The expected code."""
        return np.sum([1 - self.cdf(np.array(k)) for k in range(len(self.thresholds))], axis=0)

    def cdf(self, y: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.exp(self.link.log_cdf(self.compute_margin(y)))

    def quantile(self, p: Array) -> Array:
        latent = self.t + self.link(p)
        return np.sum([latent > cut for cut in self.thresholds], axis=0, dtype=float)
