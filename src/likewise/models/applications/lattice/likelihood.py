"""The pseudo-likelihood of an auto-model, and draws from the model."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from likewise.distributions.families.base import Distribution
from likewise.errors import NotApplicableError
from likewise.likelihoods.composite.base import Composite
from likewise.models.applications.lattice.graph import color_graph
from likewise.models.formula.fixed_effects import FixedEffectsModel
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation
from likewise.numerics.parameters import Parameters

#: Gibbs sweeps for each simulated lattice.
_GIBBS_SWEEPS = 200


@dataclass(frozen=True)
class Lattice:
    """Sites and their links. The last working coordinate is the interaction, in `unit`s."""

    fixed: FixedEffectsModel
    adjacency: sparse.csr_array
    #: The sites that have a term. The others are only conditioned on.
    free: Array
    unit: float

    @property
    def is_centered(self) -> bool:
        """Whether sites depend on their neighbours' residuals, so coefficients are means."""
        return self.fixed.family.name == "gaussian"

    def compute_neighbour_effect(self, x: Array) -> tuple[Array, Array]:
        """Return the neighbours' term in each linear predictor, and its Jacobian (rows, p)."""
        mean, y = self.fixed.mean, self.fixed.response.y
        jacobian = np.zeros((len(x), len(y)))
        jacobian[-1] = self.unit * (
            self.adjacency @ (y - mean.values(x) if self.is_centered else y)
        )
        if self.is_centered:
            jacobian[mean.columns] = -x[-1] * self.summed_design.T
        return x[-1] * jacobian[-1], jacobian.T

    @cached_property
    def summed_design(self) -> Array:
        return self.unit * (self.adjacency @ self.fixed.mean.matrix)

    def with_response(self, y: Array) -> Lattice:
        return replace(self, fixed=self.fixed.with_response(y))

    def draw(self, x: Array, n: int, rng: np.random.Generator) -> Array:
        """Draw `n` responses, conditional on the values at the sites that are not `free`."""
        y, mean = np.tile(self.fixed.response.y[:, None], n), self.fixed.mean.values(x)
        interaction = x[-1] * self.unit
        if self.is_centered:
            factor, sd = (
                self.factorize_precision(x),
                np.exp(self.fixed.compute_auxiliary_predictors(x)["s"]),
            )
            if factor is None:
                raise NotApplicableError(NO_JOINT_MESSAGE)
            boundary_term = (
                interaction * (self.adjacency @ ((y[:, 0] - mean) * ~self.free))[self.free]
            )
            noise = rng.standard_normal((n, len(boundary_term))) * sd * np.sqrt(factor.U.diagonal())
            rhs = boundary_term[:, None] + (factor.L @ noise.T)[factor.perm_r]
            y[self.free] = mean[self.free, None] + factor.solve(rhs)
            return y.T
        colour_classes = [sites[self.free[sites]] for sites in color_graph(self.adjacency)]
        y, weights = y.astype(np.float32), (-interaction * self.adjacency).astype(np.float32)
        steps = [(s, weights[s], mean[s, None].astype(np.float32)) for s in colour_classes]
        with np.errstate(over="ignore"):
            for sites, links, predictor in steps * _GIBBS_SWEEPS:
                odds_against = np.exp(links @ y - predictor)
                y[sites] = rng.random(odds_against.shape, np.float32) * (1 + odds_against) < 1
        return y.T.astype(float)

    def factorize_precision(self, x: Array) -> sparse.linalg.SuperLU | None:
        """Return L D L' of the scaled Gaussian precision, or None if not positive definite."""
        from scipy.sparse.linalg import splu

        links = self.adjacency[self.free][:, self.free]
        precision = (sparse.eye_array(links.shape[0]) - x[-1] * self.unit * links).tocsc()
        try:
            factor = splu(precision, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
        except RuntimeError:
            return None
        return factor if (factor.U.diagonal() > 0).all() else None


NO_JOINT_MESSAGE = (
    "At this value of neighbours no joint Gaussian distribution has these conditionals, so the "
    "model cannot be simulated. The data may have a trend that the formula lacks."
)


class PseudoLikelihood(Composite):
    """The sum of each site's log density given its neighbours."""

    method = "pseudo-likelihood"

    def __init__(self, lattice: Lattice, parameters: Parameters) -> None:
        self.lattice, self.parameters = lattice, parameters

    def get_starts(self) -> Array:
        return np.append(self.lattice.fixed.start, 0.0)[None]

    def evaluate(self, x: Array) -> Evaluation:
        lattice, fixed = self.lattice, self.lattice.fixed
        partials, jacobian = self._evaluate_conditionals(x)
        value = np.sum(partials[""] + fixed.density.constants, where=lattice.free)
        gradient = partials["e"] @ jacobian
        hessian = (jacobian.T * partials["ee"]) @ jacobian
        if lattice.is_centered:
            # The coordinates end with log sigma and the interaction.
            gradient[-2] = partials["s"] @ lattice.free
            cross = np.zeros_like(hessian)
            cross[-2] = partials["es"] @ jacobian
            cross[-2, -2] = partials["ss"] @ lattice.free / 2
            cross[-1, fixed.mean.columns] = -(partials["e"] * lattice.free) @ lattice.summed_design
            hessian += cross + cross.T
        return Evaluation(float(value) if np.isfinite(value) else -np.inf, gradient, -hessian)

    def compute_site_scores(self, x: Array) -> Array:
        partials, jacobian = self._evaluate_conditionals(x)
        scores = partials["e"][:, None] * jacobian
        if self.lattice.is_centered:
            scores[:, -2] = partials["s"] * self.lattice.free
        return scores

    def _evaluate_conditionals(self, x: Array) -> tuple[Distribution, Array]:
        """Return the conditional distributions and the free sites' predictor Jacobian."""
        fixed = self.lattice.fixed
        shift, jacobian = self.lattice.compute_neighbour_effect(x)
        jacobian[:, fixed.mean.columns] += fixed.mean.matrix
        jacobian *= self.lattice.free[:, None]
        return fixed.make_distribution(x, shift), jacobian
