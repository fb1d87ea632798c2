"""The options that the composite likelihoods of a field read."""

from typing import Protocol


class PairOptions(Protocol):
    """Which pairs of rows to use. None selects the default."""

    @property
    def cutoff(self) -> float | tuple[float, float] | None: ...

    @property
    def neighbours(self) -> int | None: ...


class VariabilityOptions(Protocol):
    """How to estimate the variance of the composite score. None selects the default."""

    @property
    def route(self) -> str: ...

    @property
    def window(self) -> float | None: ...

    @property
    def calibration(self) -> str | None: ...
