"""The normalised reference density of a posterior: a mixture composed with transport maps."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from likewise.numerics.arrays import Array
from likewise.numerics.samplers.conditional_scale import ConditionalScale
from likewise.numerics.samplers.mcmc_kernels import Target
from likewise.numerics.samplers.mixture import Mixture
from likewise.numerics.samplers.transport_maps import FunnelMap, SinhArcsinhMap

type TransportMap = SinhArcsinhMap | FunnelMap | ConditionalScale

#: The gain in held-out log density that a costlier form must bring.
_MIN_IMPROVEMENT = 0.002
_MAX_FUNNEL_DIMENSION = 2000
#: A mixture with this many components gets no more.
_MAX_COMPONENTS = 16


class Reference(NamedTuple):
    """A mixture in aligned coordinates, and the warps that lead back from them."""

    #: In the aligned coordinates `z`.
    mixture: Mixture
    #: Applied in this order to `z`, they give the original coordinates.
    transport_maps: tuple[TransportMap, ...] = ()

    def take(self, index: Array) -> Reference:
        warps = tuple(
            type(transport_map)(*(field[index] for field in transport_map))
            for transport_map in self.transport_maps
        )
        return Reference(self.mixture.take(index), warps)

    def to_original(self, z: Array) -> tuple[Array, Array | float]:
        """The original points, and the log Jacobian."""
        total: Array | float = 0.0
        for transport_map in self.transport_maps:
            z, log_jacobian = transport_map.forward(z)
            total = total + log_jacobian
        return z, total

    def to_aligned(self, x: Array) -> Array:
        for transport_map in reversed(self.transport_maps):
            x = transport_map.inverse(x)
        return x

    def log_density(self, x: Array) -> Array:
        z = self.to_aligned(x)
        return self.mixture.log_density(z) - self.to_original(z)[1]

    def refit(
        self,
        draws: Array,
        reshape: Array | bool,
        rng: np.random.Generator,
        scale_map: ConditionalScale | None = None,
    ) -> Reference:
        """Whichever of several fits to the draws best predicts their last quarter.

        Draws are listed chain by chain. Unless `reshape`, the components are only adjusted: they
        stand for modes, which a new form could lose. `scale_map` is a further warp to try.
        """
        cut = draws.shape[1] * 3 // 4
        train, test = draws[:, :cut], draws[:, cut:]

        def score(reference: Reference) -> float:
            mean = float(reference.log_density(test).mean())
            return mean if np.isfinite(mean) else -np.inf

        best, best_score = self, score(self)
        for candidate in self._generate_candidates(train, bool(np.all(reshape)), rng, scale_map):
            if (candidate_score := score(candidate)) > best_score + _MIN_IMPROVEMENT:
                best, best_score = candidate, candidate_score
        return best

    def _generate_candidates(
        self, x: Array, reshape: bool, rng: np.random.Generator, scale_map: ConditionalScale | None
    ) -> Iterator[Reference]:
        count, n, dim = x.shape
        dense = self.mixture.dense
        if reshape and dim == 1 and count > 8:
            yield Reference(Mixture.make_standard(count, 1), (SinhArcsinhMap.fit(x),))
            return
        yield self._replace(mixture=self.mixture.fit_em(self.to_aligned(x), 2))
        if count <= 8 and n >= 40 * dim and self.mixture.mean.shape[1] < _MAX_COMPONENTS:
            yield self._replace(
                mixture=self.mixture.add_outlier_components(self.to_aligned(x), rng)
            )

        def fit_transformed(points: Array, *warps: TransportMap) -> Reference:
            margins = SinhArcsinhMap.fit(points)
            z = margins.inverse(points)
            return Reference(
                Mixture.from_points(z, dense).fit_em(z, 3 if dense else 1), (margins, *warps)
            )

        if scale_map is not None:
            standardised = scale_map.inverse(x)
            yield (fitted := fit_transformed(standardised, scale_map))
            yield fitted._replace(
                mixture=fitted.mixture.add_outlier_components(fitted.to_aligned(x), rng)
            )
        if not reshape:
            return
        yield fit_transformed(x)
        single = Mixture.from_points(x, dense).fit_em(x, 3)
        yield Reference(single)
        if 1 < dim <= _MAX_FUNNEL_DIMENSION:
            for with_hub in (False, True)[: 1 + (dim > 2)]:
                funnel = FunnelMap.fit(x, with_hub)
                # Draws never reach the end of the neck, so it is extended beyond them.
                for transport_map in (funnel.round_location(), funnel):
                    fitted = fit_transformed(transport_map.inverse(x), transport_map)
                    yield fitted._replace(
                        mixture=fitted.mixture.add_wide_components(
                            transport_map.selector[..., 0] != 0
                        )
                    )
        if (components := min(6, n // (8 * dim * (dim + 3)))) > 1:
            yield Reference(single.split(x, components, rng).fit_em(x, 8))


class AlignedTarget(NamedTuple):
    """A target in the aligned coordinates of a reference. Its integral is unchanged."""

    target: Target
    reference: Reference

    @property
    def is_differentiable(self) -> bool:
        return self.target.is_differentiable

    def log_density(self, z: Array) -> Array:
        x, log_jacobian = self.reference.to_original(z)
        return self.target.log_density(x) + log_jacobian

    def gradient(self, z: Array) -> tuple[Array, Array]:
        stages, total = [], np.zeros(z.shape[:2])
        for transport_map in self.reference.transport_maps:
            stages.append((transport_map, z))
            z, log_jacobian = transport_map.forward(z)
            total += log_jacobian
        value, gradient = self.target.gradient(z)
        for transport_map, before in reversed(stages):
            gradient = transport_map.apply_vjp(before, gradient)
        return value + total, gradient
