"""The interface of a copula's correlation structure."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from likewise.likelihoods.composite import components
from likewise.numerics.arrays import Array

#: The bound that represents a correlation of 1, at which the density is singular.
MAX_CORRELATION = 1 - 1e-9


class Dependence(ABC):
    """The correlation of the normal scores of two rows, as a function of the pair's features."""

    #: The independent group of each row.
    groups: Array
    start: Array
    #: Names the classes of pair in a plot.
    label: str
    #: Whether the matrix is the identity plus a multiple of that of the last feature.
    has_fixed_eigenvectors = False

    @abstractmethod
    def compute_features(self, first: Array, second: Array) -> Array:
        """Return features (pairs, f) of row pairs within a group, including self-pairs."""

    @abstractmethod
    def compute_correlations(self, features: Array, x: Array) -> tuple[Array, Array]:
        """Return the correlations at `x`, and their Jacobian (coordinates, pairs)."""

    @abstractmethod
    def classify_pairs(self, members: Array) -> tuple[Array, Sequence[str]]:
        """Return the codes and names of the pair classes that a correlation plot shows."""

    def build_pairs(self) -> Array:
        return components.find_group_pairs(self.groups)


def bin_values(values: Array, max_bins: int = 12) -> tuple[Array, list[str]]:
    """Return codes and names of the distinct `values`, or of at most `max_bins` quantile bins."""
    levels, codes = np.unique(values.round(9), return_inverse=True)
    if len(levels) <= max_bins:
        return codes, [f"{level:.3g}" for level in levels]
    bin_starts = np.unique(
        np.quantile(codes, np.arange(max_bins) / max_bins, method="lower")
    ).astype(int)
    ranges = zip(levels[bin_starts], levels[np.append(bin_starts[1:] - 1, -1)], strict=True)
    return bin_starts.searchsorted(codes, "right") - 1, [f"{a:.3g} to {b:.3g}" for a, b in ranges]
