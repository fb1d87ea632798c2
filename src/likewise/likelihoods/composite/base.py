"""The base class of composite likelihoods, which selects an estimator of H and J."""

from collections.abc import Callable, Mapping
from hashlib import sha256

import numpy as np

from likewise.errors import NotApplicableError, check_choice
from likewise.likelihoods.base import Likelihood, LikelihoodKind
from likewise.likelihoods.composite.variability import Matrices, VariabilityEstimator
from likewise.numerics.arrays import Array, cache_last_point

VARIABILITY_METHODS = ("replicates", "exact", "neighbours", "simulation", "windows")

_REQUIREMENTS = {
    "replicates": "more independent replicates than parameters",
    "exact": "a Gaussian model",
    "neighbours": "the full conditionals of an auto-model",
    "simulation": "a model that simulates",
    "windows": "the coordinates of the sites",
}


class Composite(Likelihood):
    """A weighted sum of marginal or conditional log-likelihoods.

    Subclasses call `select_variability`.
    """

    kind: LikelihoodKind = "composite"
    variability_estimator: VariabilityEstimator | None = None

    def select_variability(
        self, requested: str, factories: Mapping[str, Callable[[], VariabilityEstimator]]
    ) -> None:
        """Use the `requested` estimator of H and J, or for "auto" the first in `factories`."""
        check_choice("variability", requested, ["auto", *VARIABILITY_METHODS])
        if not factories:
            raise NotApplicableError(
                "Standard errors of a composite likelihood need the variance of its score, and one "
                "realisation does not give it. Name independent replicates with replicate=, give "
                "simulate=, or give site= for subsampling."
            )
        name = next(iter(factories)) if requested == "auto" else requested
        if name not in factories:
            raise NotApplicableError(
                f"variability={name!r} needs {_REQUIREMENTS[name]}. Here use "
                f"{' or '.join(factories)}."
            )
        self.set_variability_estimator(factories[name]())

    def set_variability_estimator(self, estimator: VariabilityEstimator) -> None:
        """Take H, J and the reference distribution from `estimator`."""
        self.variability_estimator = estimator
        self.residual_df, self.calibration_point = estimator.residual_df, estimator.calibrated_at

    def compute_sensitivity(self, x: Array) -> Array | None:
        return self._compute_matrices(x)[0] if self.variability_estimator else None

    def compute_variability(self, x: Array) -> Array | None:
        return self._compute_matrices(x)[1] if self.variability_estimator else None

    def get_notes(self, x: Array) -> list[str]:
        if self.variability_estimator is None:
            return []
        return [
            "Errors, tests and intervals are corrected for the composite likelihood, with the "
            f"variance of the score from {self.variability_estimator.source}."
        ]

    @cache_last_point
    @np.errstate(all="ignore")
    def _compute_matrices(self, x: Array) -> Matrices:
        assert self.variability_estimator is not None
        return self.variability_estimator.matrices(x)


def rank_variability_methods(
    factories: Mapping[str, Callable[[], VariabilityEstimator]],
    replicates: int,
    parameter_count: int,
    enough: int = 40,
) -> dict[str, Callable[[], VariabilityEstimator]]:
    """Return the `factories` that are valid for these counts, in order of preference.

    Replicates assume least, but with fewer than `enough` J is noisy and biased downward.
    """
    order = list(VARIABILITY_METHODS)
    if replicates < max(enough, 2 * parameter_count):
        order.remove("replicates")
        if replicates > parameter_count + 1:
            order.insert(order.index("windows"), "replicates")
    return {name: factories[name] for name in order if name in factories}


def hash_components(members: Array, weights: Array | float) -> str:
    """Return a hash of components whose `members` (size, components) are response values.

    It is invariant to the order of the rows, and so of the components.
    """
    members = np.sort(np.asarray(members, float), axis=0)
    table = np.vstack([members, np.broadcast_to(weights, members.shape[1:])]) + 0.0
    multipliers = np.arange(1, 2 * len(table), 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = table.view(np.uint64)
    return sha256(np.sort(multipliers @ (bits ^ bits >> np.uint64(32))).tobytes()).hexdigest()
