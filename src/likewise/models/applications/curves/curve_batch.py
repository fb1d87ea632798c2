"""A ragged batch of curves."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from likewise.numerics.arrays import Array


@dataclass(frozen=True)
class CurveBatch:
    """Curves of unequal lengths, with their points concatenated."""

    #: Times since the start of each curve, ascending.
    times: Array
    #: Shaped (points, coordinates), with NaN where a value is missing.
    values: Array
    lengths: Array
    ids: Array

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def start_indices(self) -> Array:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def curve_index(self) -> Array:
        """The curve that each point belongs to."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def durations(self) -> Array:
        return self.times[self.start_indices + self.lengths - 1]

    @cached_property
    def relative_times(self) -> Array:
        """Each point's time as a fraction of its curve's duration."""
        return self.times / self.durations[self.curve_index]

    @cached_property
    def time_steps(self) -> Array:
        """The time since the previous point, or infinity at the start of a curve."""
        steps = np.diff(self.times, prepend=0.0)
        steps[self.start_indices] = np.inf
        return steps

    @cached_property
    def is_observed(self) -> Array:
        return ~np.isnan(self.values)

    def sum_by_curve(self, by_point: Array) -> Array:
        """Sum `by_point` over the points of each curve."""
        return np.add.reduceat(by_point, self.start_indices)

    def take(self, index: Array) -> CurveBatch:
        lengths = self.lengths[index]
        offsets = self.start_indices[index] - (np.cumsum(lengths) - lengths)
        points = np.arange(lengths.sum()) + np.repeat(offsets, lengths)
        return CurveBatch(self.times[points], self.values[points], lengths, self.ids[index])
