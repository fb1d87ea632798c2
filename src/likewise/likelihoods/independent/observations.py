"""The observation model: responses that are independent given their predictors."""

from copy import copy
from typing import Any, Self

import numpy as np

from likewise.distributions.families.base import Distribution
from likewise.distributions.families.family import Density, Family
from likewise.distributions.families.responses import Response
from likewise.errors import DataError
from likewise.likelihoods.independent.predictor import Predictor
from likewise.numerics.arrays import Array
from likewise.numerics.parameters import Block

CATEGORICAL_FAMILIES = ("binomial", "ordinal")
#: Above this standard deviation of a latent field, the noise of a categorical link is negligible.
_NOISELESS_SD = 10.0


class ObservationModel:
    """The response, family and predictors of the rows, without any latent variables.

    It has `size` working coordinates, those of `blocks`: the coefficients, and then the family's
    auxiliary parameters. A subclass sets the attributes.
    """

    family: Family
    response: Response
    density: Density
    frequencies: Array | None
    #: Every predictor by name: "e" for the linear predictor, then the family's others.
    predictors: dict[str, Predictor]
    blocks: list[Block]
    #: A safe starting point.
    start: Array
    size: int
    #: A moderate change in the linear predictor.
    predictor_scale: float
    #: The Jacobian of the natural coefficients of the linear predictor in its working coordinates.
    coefficient_basis: Array

    @property
    def mean(self) -> Predictor:
        return self.predictors["e"]

    def compute_auxiliary_predictors(self, x: Array) -> dict[str, Array]:
        """Return the values at `x` of every predictor but the linear one, by name."""
        return {name: p.values(x) for name, p in self.predictors.items() if name != "e"}

    def make_distribution(self, x: Array, latent: Array | None = None) -> Distribution:
        """Return each row's distribution at `x`, with `latent` added to the linear predictor."""
        eta = self.mean.values(x)
        return self.density.at(
            eta if latent is None else eta + latent, self.compute_auxiliary_predictors(x)
        )

    def take(self, rows: Any) -> Self:
        """Select or reorder `rows` in the same coordinates. Only the arrays are indexed."""
        clone = copy(self)
        clone.response, clone.density = self.response.take(rows), self.density.take(rows)
        clone.frequencies = clone.density.weights
        clone.predictors = {name: p.take(rows) for name, p in self.predictors.items()}
        return clone

    def with_weights(self, weights: Array | None) -> Self:
        """Return a copy whose log densities have `weights` instead of frequency weights."""
        clone = copy(self)
        clone.density = self.density.take(slice(None))
        clone.frequencies = clone.density.weights = weights
        return clone

    def with_response(self, values: Array) -> Self:
        """Return a copy with one simulated response, or a batch along the leading axis."""
        expected = self.response.y.shape[-1:] + (() if self.response.event is None else (2,))
        if np.shape(values)[-len(expected) :] != expected:
            raise DataError(f"A response must have shape {expected}, not {np.shape(values)}.")
        clone = copy(self)
        clone.response = self.response.replace_values(values)
        clone.density = Density(self.family, clone.response, self.frequencies)
        return clone


def is_noiseless(fixed: ObservationModel, field_sd: float) -> bool:
    """Return whether a categorical response is in effect the thresholded latent field."""
    return fixed.family.name in CATEGORICAL_FAMILIES and field_sd > _NOISELESS_SD
