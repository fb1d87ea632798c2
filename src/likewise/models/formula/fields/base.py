"""The covariance, neighbourhoods and posterior cache of a formula model with a field."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Self

import numpy as np

from likewise.distributions.kernels.space import Space
from likewise.inference.model import Term
from likewise.likelihoods.gaussian_process.covariance import Covariance
from likewise.likelihoods.gaussian_process.covariance_roots import (
    CovarianceRoot,
    DenseRoot,
    VecchiaRoot,
)
from likewise.likelihoods.gaussian_process.kriging import FieldPosterior
from likewise.likelihoods.gaussian_process.neighbourhood import Neighbourhood
from likewise.models.formula.fields.options import FieldOptions
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.models.formula.model import FormulaModel
from likewise.numerics.arrays import Array
from likewise.numerics.parameters import Block, Parameters

if TYPE_CHECKING:
    from likewise.inference.fit import Fit

#: The maximum number of points for which `auto` uses a dense covariance.
MAX_DENSE_POINTS = 2500
DEFAULT_NEIGHBOUR_COUNT = 30


class FieldModelBase(FormulaModel):
    """The state of a field model that predictions and plots read.

    The working coordinates are ordered: coefficients, covariance, auxiliary family parameters.
    """

    #: The covariance of the field's support points: either the rows or the distinct sites.
    support_covariance: Covariance
    #: The index of each row's support point.
    support_index: Array | slice

    def __init__(
        self,
        fixed: FixedEffectsModel,
        options: FieldOptions,
        space: Space,
        covariance: Covariance,
        auxiliary_blocks: list[Block],
    ) -> None:
        super().__init__(fixed)
        #: The fixed effects before frequency weights were expanded to repeated rows.
        self.original_fixed = fixed
        self.options, self.space, self.covariance = options, space, covariance
        self.parameters = Parameters([fixed.blocks[0], *covariance.blocks, *auxiliary_blocks])
        coefficient_count = len(fixed.blocks[0].lower)
        #: The covariance's slice of the working coordinates.
        self.covariance_slice = slice(
            coefficient_count, coefficient_count + covariance.parameters.size
        )
        self.neighbour_count = options.neighbours or DEFAULT_NEIGHBOUR_COUNT
        self._neighbourhoods: dict[int | None, Neighbourhood] = {}
        self._cached_starts: Array | None = None
        self._posteriors: dict[tuple[bytes, bool], FieldPosterior] = {}
        #: With no nugget the field is the only noise, so it is absent when it is uncorrelated.
        self.field_term = Term(["sd(field)"])
        if options.nugget is not None and not options.nugget and fixed.family.is_linear_model:
            names, value = covariance.kernel.get_white_noise_limit()
            self.field_term = Term(names, null=value)
        self.terms = {**self.terms, fixed.formula.fields[0].label: self.field_term}

    # Methods that depend on the response family

    @abstractmethod
    def find_starts(self) -> Array: ...

    @abstractmethod
    def compute_posterior(self, x: Array, dense: bool) -> FieldPosterior: ...

    @abstractmethod
    def compute_leave_one_out(self, x: Array) -> tuple[Array, Array]:
        """Return the mean and sd of each row's latent effect, conditional on the other rows."""

    @abstractmethod
    def draw_responses(
        self, fixed: FixedEffectsModel, x: Array, fields: Array, rng: np.random.Generator
    ) -> Array:
        """Return responses (n, rows) for `fixed`, from `fields` drawn with this covariance."""

    @abstractmethod
    def compute_working_residuals(self, fixed: FixedEffectsModel, x: Array) -> Array:
        """Return an estimate of the field at each row of `fixed`, from that row only."""

    def prepare_prediction(self, x: Array) -> Self:
        return self

    # Methods common to all families

    def get_starts(self) -> Array:
        if self._cached_starts is None:
            self._cached_starts = self.find_starts()
        return self._cached_starts

    def build_neighbourhood(
        self, x: Array, seed: int | None = 0, sources: Covariance | None = None
    ) -> Neighbourhood:
        """Order the support points, with distances evaluated at covariance coordinates `x`."""
        ordering, isotropic = self.options.ordering or "maxmin", self.covariance.kernel.isotropic
        if sources or not isotropic:
            return Neighbourhood(sources or self.support_covariance, x, ordering, seed)
        if seed not in self._neighbourhoods:
            self._neighbourhoods[seed] = Neighbourhood(self.support_covariance, x, ordering, seed)
        return self._neighbourhoods[seed]

    def get_neighbourhood(self, seed: int | None = 0) -> Neighbourhood:
        """Return the cached ordering for `seed`. With anisotropy it comes from a pilot fit."""
        if seed not in self._neighbourhoods:
            self._neighbourhoods[seed] = self.build_neighbourhood(
                self.get_metric_coordinates(), seed
            )
        return self._neighbourhoods[seed]

    def get_metric_coordinates(self) -> Array:
        """Return the covariance coordinates that define the distance for neighbour searches."""
        if self.covariance.kernel.isotropic:
            return np.zeros(self.covariance.parameters.size)
        return self.get_starts()[0, self.covariance_slice]

    def is_dense(self, method: str = "") -> bool:
        return self.support_covariance.size <= MAX_DENSE_POINTS or method == "exact"

    def build_covariance_root(self, x: Array) -> CovarianceRoot:
        """Return a root of the support covariance at coordinates `x`, excluding group effects."""
        if self.support_covariance.size <= MAX_DENSE_POINTS:
            return DenseRoot(self.support_covariance, x)
        return VecchiaRoot(
            self.get_neighbourhood(), x, max(self.neighbour_count, DEFAULT_NEIGHBOUR_COUNT)
        )

    def posterior(self, fit: Fit) -> FieldPosterior:
        key = fit.x.tobytes(), self.is_dense(fit.method)
        if key not in self._posteriors:
            self._posteriors.clear()
            self._posteriors[key] = self.compute_posterior(fit.x, key[1])
        return self._posteriors[key]
