"""The effective sample size and working model that the small-sample methods require."""

from collections.abc import Callable
from dataclasses import dataclass

from likewise.numerics.arrays import Array


@dataclass(frozen=True)
class WorkingModel:
    """A Gaussian approximation that gives the information on the regression coefficients.

    Its coefficients include any intercept that thresholds or a baseline hazard absorb.
    """

    #: Maps a gradient in the working coordinates to a contrast: (coordinates, coefficients).
    #: The rows of variance and dispersion coordinates are zero.
    projection: Array
    #: The indices of those coordinates.
    variance_indices: Array
    #: The information matrix at a working point. It depends only on the `variance_indices`.
    compute_information: Callable[[Array], Array]


@dataclass(frozen=True)
class SampleStructure:
    """The effective sample size of a model, and the corrections that it supports."""

    #: The number of rows; or of events, or twice the count of the rarer outcome, if that is less.
    informative_rows: float
    #: The fewest independent groups of any latent term, or None without such terms. A field has 1.
    group_count: int | None = None
    #: Builds the working model at the estimates.
    build_working_model: Callable[[Array], WorkingModel] | None = None
    #: Whether the log-likelihood has the form of an exponential family in the working coordinates.
    is_canonical: bool = False
    #: Whether each row gives only a category, or an event in a risk set.
    is_categorical: bool = False
