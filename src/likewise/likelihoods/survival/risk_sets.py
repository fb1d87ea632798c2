"""Risk sets, as linear maps between rows and the jumps of a cumulative hazard."""

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dtbtrs

from likewise.errors import TooLargeError
from likewise.numerics.arrays import Array

_MAX_JUMPS = 10_000_000


class RiskSets:
    """The risk set of each jump of the hazard, ordered by stratum and time.

    Under Efron's rule d tied events are d jumps, and each of the rows that failed there is still
    at risk at jump j = 0, 1, ... with weight 1 - j / d.
    """

    def __init__(
        self,
        entry: Array | None,
        exit: Array,
        events: Array,
        strata: Array,
        efron_counts: Array | None = None,
    ) -> None:
        """`events` is the weight of each row's event, or zero.

        `efron_counts` is the number of subjects in each row, or None for Breslow's rule.
        """
        event_rows = np.flatnonzero(events > 0)
        self._times = np.unique(exit[event_rows])
        keys, tie_index = np.unique(
            self._encode_keys(exit[event_rows], strata[event_rows]), return_inverse=True
        )
        sizes = np.ones(len(keys), np.intp)
        if efron_counts is not None:
            if (event_count := efron_counts[event_rows].sum()) > max(_MAX_JUMPS, len(event_rows)):
                raise TooLargeError(
                    f"ties='efron' takes frequency_weights for at most {_MAX_JUMPS:,} events; got "
                    f"{event_count:,.0f}. Use ties='breslow'."
                )
            sizes = np.bincount(tie_index, efron_counts[event_rows]).astype(np.intp)
        jump_ties, jumps = np.repeat(np.arange(len(keys)), sizes), np.arange(sizes.sum())
        #: The weight of the events at each jump.
        self.events = (np.bincount(tie_index, events[event_rows]) / sizes)[jump_ties]
        self._jump_keys = keys[jump_ties]
        self.strata, time_indices = np.divmod(self._jump_keys, len(self._times) + 1)
        self.times = self._times[time_indices - 1]
        self._difference_band = np.asfortranarray([np.ones(len(jumps)), np.zeros(len(jumps))])
        self._difference_band[1, :-1] = -1.0 * (np.diff(self.strata) == 0)
        self._interval_selector = self.select_last_jumps(exit, strata)
        if entry is not None:
            self._interval_selector -= self.select_last_jumps(entry, strata)
        self._tie_indicator = sparse.csr_array(
            (np.ones(len(tie_index)), (event_rows, tie_index)), (len(exit), len(keys))
        )
        self._tie_average = sparse.csr_array((1 / sizes[jump_ties], (jump_ties, jumps)))
        fractions = (jumps - np.searchsorted(jump_ties, jump_ties)) / sizes[jump_ties]
        self._efron_fractions = (
            sparse.csr_array((fractions, (jump_ties, jumps))) if fractions.any() else None
        )

    def select_last_jumps(self, times: Array, strata: Array) -> sparse.csr_array:
        """Return a matrix that selects the last jump, if any, in `strata` at or before `times`."""
        last = np.searchsorted(self._jump_keys, self._encode_keys(times, strata), "right") - 1
        has_jump = (last >= 0) & (self.strata[last] == strata)
        pointers = np.append(0, np.cumsum(has_jump))
        shape = len(times), len(self.events)
        return sparse.csr_array((np.ones(pointers[-1]), last[has_jump], pointers), shape)

    def accumulate(self, jumps: Array, backward: bool = False) -> Array:
        """Return the cumulative sums of `jumps` within each stratum."""
        if not jumps.size:
            return jumps
        columns = jumps.reshape(len(jumps), -1)
        return dtbtrs(self._difference_band, columns, "L", "NT"[backward], "U")[0].reshape(
            jumps.shape
        )

    def sum_over_jumps(self, jumps: Array) -> Array:
        """Return, for each row, the sum of the `jumps` at which it is at risk."""
        total = self._interval_selector @ self.accumulate(jumps)
        return (
            total
            if self._efron_fractions is None
            else total - self._tie_indicator @ (self._efron_fractions @ jumps)
        )

    def sum_at_risk(self, rows: Array) -> Array:
        """Return, for each jump, the sum of the `rows` at risk: `sum_over_jumps` transposed."""
        total = self.accumulate(self._interval_selector.T @ rows, backward=True)
        return (
            total
            if self._efron_fractions is None
            else total - self._efron_fractions.T @ (self._tie_indicator.T @ rows)
        )

    def average_at_event(self, jumps: Array) -> Array:
        """Return, for each row, the mean of the `jumps` at its event time, or zero if censored."""
        return self._tie_indicator @ (self._tie_average @ jumps)

    def _encode_keys(self, times: Array, strata: Array) -> Array:
        return strata * (len(self._times) + 1) + np.searchsorted(self._times, times, "right")
