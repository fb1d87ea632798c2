"""The interface between a latent-variable model and the marginal likelihoods."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from likewise.likelihoods.base import Likelihood
from likewise.likelihoods.marginal.integrands import (
    DifferentiableIntegrand,
    JointIntegrand,
    ParameterDerivatives,
)
from likewise.likelihoods.marginal.laplace import ApproximationError, Laplace
from likewise.likelihoods.marginal.quadrature import DifferentiableIntegrals
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation
from likewise.numerics.parameters import Parameters

#: The maximum block dimension for the Monte Carlo likelihood.
MAX_SAMPLED_DIMENSION = 2000


class QuadratureSums(Protocol):
    """Log integrals computed by quadrature. Each array has one entry for each block."""

    value: Array
    error: Array
    invalid: Array

    def compute_derivatives(self) -> ParameterDerivatives:
        """Return the derivatives of the log integrals. The scores have shape (count, p)."""


class LatentModel(ABC):
    """A log-likelihood: exact terms plus the log integral of every block of every part."""

    parameters: Parameters
    #: Whether the integrands provide the information. If not, scores are differenced.
    has_second_derivatives: bool = True
    #: The approximate number of data rows in one evaluation of all blocks, for budgets.
    evaluation_cost: int

    @abstractmethod
    def get_starts(self) -> Array:
        """Return starting values of the working parameters, with shape (count, p)."""

    @abstractmethod
    def make_integrands(self, x: Array) -> Sequence[DifferentiableIntegrand]:
        """Return the integrands at `x`. Their number and shapes do not depend on `x`."""

    def evaluate_exact_terms(self, x: Array) -> Evaluation:
        """Evaluate the terms that contain no latent variable."""
        return Evaluation(0.0, np.zeros(len(x)), np.zeros((len(x), len(x))))

    def compute_exact_term_scores(self, x: Array) -> Array:
        """Return the gradient of the exact terms by independent unit, with shape (units, p)."""
        return np.empty((0, len(x)))

    def make_joint_integrand(self, x: Array) -> JointIntegrand:
        return JointIntegrand(self.make_integrands(x), float(self.evaluate_exact_terms(x).value))

    def get_unit_indices(self) -> Array | None:
        """Return the block of each data row. Blocks are numbered consecutively across parts."""
        return None

    def find_separation_direction(self, x: Array) -> Array | None:
        """See `Likelihood.find_separation_direction`."""
        return None

    def find_ridge(self, x: Array, tangent: Array) -> Array:
        """See `Likelihood.find_ridge`."""
        return tangent[:, :0]

    def get_warnings(self, x: Array) -> list[str]:
        """Return warnings about conditions at `x` under which finer integration cannot help."""
        return []

    @abstractmethod
    def make_laplace(self) -> Laplace:
        """Return the Laplace approximation: `BlockLaplace`, or one that exploits structure."""

    def estimate_laplace_error(self, x: Array, laplace: Laplace) -> ApproximationError | None:
        """Return a cheap estimate of the error of `laplace` at `x`, or None if there is none."""
        return None

    @cached_property
    def block_dim(self) -> int:
        """The largest number of latents in a block."""
        return max((part.dim for part in self.make_integrands(self.get_starts()[0])), default=0)

    @property
    def grid_dim(self) -> int:
        """The dimension of the largest grid that `integrate` uses."""
        return self.block_dim

    def integrate(
        self, x: Array, target: float, max_nodes: float, previous: Sequence[Any]
    ) -> list[QuadratureSums]:
        """Integrate every part by quadrature, to a total error of `target`.

        `previous` is the result at a nearby point, used as a warm start, or is empty.
        """
        parts = self.make_integrands(x)
        tolerance = target / max(30, sum(part.count for part in parts))
        return [
            DifferentiableIntegrals(part, tolerance, max_nodes=max_nodes, previous=warm_start)
            for part, warm_start in zip(parts, previous or [None] * len(parts), strict=True)
        ]


class MarginalLikelihood(Likelihood):
    """Base class of the likelihoods that integrate out the latents of a `LatentModel`."""

    def __init__(self, model: LatentModel) -> None:
        self.model, self.parameters = model, model.parameters

    def get_unit_indices(self) -> Array | None:
        return self.model.get_unit_indices()

    def find_separation_direction(self, x: Array) -> Array | None:
        return self.model.find_separation_direction(x)

    def find_ridge(self, x: Array, tangent: Array) -> Array:
        return self.model.find_ridge(x, tangent)
