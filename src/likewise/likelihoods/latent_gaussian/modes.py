"""The joint mode of normal latents that act on independent rows through the linear predictor."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from likewise.likelihoods.independent.observations import ObservationModel
from likewise.likelihoods.independent.separation import find_separating_direction
from likewise.likelihoods.latent_gaussian.effects import Effects, Factorization
from likewise.numerics.arrays import Array, split_rows
from likewise.numerics.optimize import Evaluation, maximize
from likewise.numerics.parallel import map_chunks

#: With fewer rows per chunk, contention for the GIL outweighs the gain from threads.
_CHUNK_SIZE = 131_072
#: A mode tolerance that suffices for centring quadrature nodes.
COARSE_MODE_TOLERANCE = 0.03


class LatentGaussianModel:
    """An observation model with latent `effects` on its linear predictor.

    The covariance coordinates are `x[covariance_slice]`, and `fixed` has all the others, in order.
    """

    def __init__(
        self, fixed: ObservationModel, covariance_slice: slice, effects: Callable[[Array], Effects]
    ) -> None:
        self.fixed, self.covariance_parameter_slice, self.make_effects = (
            fixed,
            covariance_slice,
            effects,
        )
        self.row_count = fixed.response.y.shape[-1]
        self.size = fixed.size + covariance_slice.stop - covariance_slice.start
        self.fixed_effect_indices = np.delete(np.arange(self.size), covariance_slice)
        #: The indices in `x` of each predictor's coordinates.
        self.predictor_indices = {
            name: self.fixed_effect_indices[p.columns] for name, p in fixed.predictors.items()
        }
        #: Whether the log density is quadratic in the latents.
        self.normal = fixed.family.normal
        self.chunks = split_rows(self.row_count, _CHUNK_SIZE)
        self.chunk_models = (
            [fixed.take(rows) for rows in self.chunks] if self.chunks[1:] else [fixed]
        )
        self._predictor_cache: tuple[bytes | None, list[tuple[Array, dict[str, Array]]]] = None, []

    def compute_predictors(self, x: Array) -> list[tuple[Array, dict[str, Array]]]:
        """Return the linear and auxiliary predictors of each chunk, cached for the last `x`."""
        fixed_x, cache = x[self.fixed_effect_indices], self._predictor_cache
        if cache[0] != fixed_x.tobytes():
            values = map_chunks(
                lambda p: (p.mean.values(fixed_x), p.compute_auxiliary_predictors(fixed_x)),
                self.chunk_models,
            )
            self._predictor_cache = cache = fixed_x.tobytes(), values
        return cache[1]

    def find_separation_direction(self, x: Array) -> Array | None:
        """Return a direction in which the data are separated, or None."""
        if (
            fixed_direction := find_separating_direction(self.fixed, x[self.fixed_effect_indices])
        ) is None:
            return None
        direction = np.zeros(self.size)
        direction[self.fixed_effect_indices] = fixed_direction
        return direction


class JointDensityExpansion:
    """The joint log density at parameters `x` and latents `u`.

    Indexing gives the rows' derivatives by name, as for a family.
    """

    def __init__(self, rows: LatentGaussianModel, x: Array, effects: Effects, u: Array) -> None:
        self.rows, self.x, self.effects, self.u = rows, x, effects, u
        self.latent = effects.apply_design(u)
        self._concatenated: dict[str, Array] = {}
        predictors = rows.compute_predictors(x)

        def expand(k: int) -> tuple:
            mean, auxiliary = predictors[k]
            partials = rows.chunk_models[k].density.at(
                mean + self.latent[rows.chunks[k]], auxiliary
            )
            return partials, partials[""].sum(), partials["e"], partials["ee"]

        self.chunk_partials, values, _, _ = zip(
            *map_chunks(expand, range(len(rows.chunks))), strict=True
        )
        precision_product = effects.apply_precision(u)
        #: Excludes the normalising constants of the data and of the prior.
        self.value = float(sum(values) - u @ precision_product / 2)
        self.gradient = effects.apply_design_transpose(self["e"]) - precision_product
        self.weights = -self["ee"]

    def __getitem__(self, key: str) -> Array:
        if len(self.chunk_partials) == 1:
            return self.chunk_partials[0][key]
        if key not in self._concatenated:
            self._concatenated[key] = np.concatenate(
                map_chunks(lambda partials: partials[key], self.chunk_partials)
            )
        return self._concatenated[key]

    @cached_property
    def factor(self) -> Factorization | None:
        return self.effects.factorize(self.weights)

    @cached_property
    def safe_factor(self) -> Factorization | None:
        """Positive definite even where the log density is not concave."""
        return self.factor or self.effects.factorize(np.abs(self.weights))

    @cached_property
    def step(self) -> Array:
        assert self.safe_factor is not None
        return self.safe_factor.solve(self.gradient)

    def solve(self, rhs: Array) -> Array:
        """Return the Newton step, the only solve that the optimiser requests."""
        return self.step[None]


def find_joint_mode(
    rows: LatentGaussianModel, x: Array, start: Array | None, tolerance: float
) -> JointDensityExpansion | None:
    """Return the expansion at the mode, or None if searches from `start` and zero both fail."""
    effects = rows.make_effects(x[rows.covariance_parameter_slice])
    if rows.normal:
        origin = JointDensityExpansion(rows, x, effects, np.zeros(effects.size))
        if not np.isfinite(origin.value) or origin.factor is None:
            return None
        mode = JointDensityExpansion(rows, x, effects, origin.step)
        mode.factor = origin.factor
        return mode

    def objective(points: Array, _: Array) -> Evaluation:
        expansion = JointDensityExpansion(rows, x, effects, points[0].copy())
        if not np.isfinite(expansion.value) or expansion.safe_factor is None:
            expansion.value, expansion.step = -np.inf, np.zeros(effects.size)
        return Evaluation(np.array([expansion.value]), expansion.gradient[None], expansion)

    for u in ([] if start is None else [start]) + [np.zeros(effects.size)]:
        optimum = maximize(objective, u[None], tolerance=tolerance, max_iterations=100)
        if optimum.converged[0]:
            assert isinstance(optimum.curvature, JointDensityExpansion)
            return optimum.curvature
    return None
