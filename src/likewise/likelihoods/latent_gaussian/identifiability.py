"""Directions in which the design of a mixed model leaves its likelihood constant.

The likelihood depends on the covariance parameters only through V, the covariance of the rows'
random effects plus any normal noise. So it has a ridge wherever the derivatives of V are linearly
dependent, which is checked on their products with random vectors, in time linear in the rows.
The information matrix alone misses a ridge that is curved, or that ends on a boundary.
"""

from functools import cached_property

import numpy as np

from likewise.likelihoods.base import make_generic_point
from likewise.likelihoods.latent_gaussian.modes import LatentGaussianModel
from likewise.numerics.arrays import Array
from likewise.numerics.parallel import make_rng

#: A singular value under this, among columns of unit length, is zero up to rounding.
_RANK_TOLERANCE = 1e-7


class RidgeFinder:
    """Finds the ridges of one model.

    `probe_count` random vectors must be enough to distinguish the derivatives of V, which holds if
    they outnumber the effects of any term. `reml` restricts V to the residuals of the fixed terms.
    """

    def __init__(self, rows: LatentGaussianModel, probe_count: int, reml: bool = False) -> None:
        self.rows, self.probe_count, self.reml = rows, probe_count, reml
        fixed, family = rows.fixed, rows.fixed.family
        # Rows that a frequency weight repeats are replicates, which identify the noise.
        is_unreplicated = fixed.frequencies is None or fixed.frequencies.max() <= 1
        self.has_normal_noise = rows.normal and is_unreplicated
        #: A category is a continuous response cut at thresholds, so its scale is fixed only by the
        #: variance of the link's noise, or by an offset.
        self.has_arbitrary_scale = (
            is_unreplicated
            and family.name in ("binomial", "ordinal")
            and fixed.response.trials is None
            and family.predictor_bounds is None
            and not np.ptp(fixed.mean.offset)
        )

    def find_directions(self, x: Array, tangent: Array) -> Array:
        """Return columns that span the ridge at `x`, within the span of `tangent`."""
        if self._is_identified:
            return tangent[:, :0]
        return self._find_null_space(x, tangent, self.probe_count)

    @property
    def has_scale_ridge(self) -> bool:
        """Whether the effects can replace the link's noise, which rescales the coefficients."""
        if not self.has_arbitrary_scale:
            return False
        size = self.rows.size
        directions = self.find_directions(make_generic_point(size), np.eye(size))
        return bool((abs(directions[self.rows.fixed_effect_indices]) > 1e-6).any())

    @cached_property
    def _is_identified(self) -> bool:
        """Whether there is no ridge at a generic point. One probe usually shows it."""
        x, tangent = make_generic_point(self.rows.size), np.eye(self.rows.size)
        counts = 1, self.probe_count
        return any(not self._find_null_space(x, tangent, count).size for count in counts)

    def _find_null_space(self, x: Array, tangent: Array, probe_count: int) -> Array:
        rows, size = self.rows, self.rows.size
        in_covariance = np.arange(size)[rows.covariance_parameter_slice]
        if self.has_normal_noise:
            in_covariance = np.append(in_covariance, rows.predictor_indices["s"])
        # Each row of `jacobian` is the change of one identified quantity. The last column is
        # that of a change of scale, which divides the other coordinates and V.
        others = np.delete(np.column_stack([np.eye(size), -x]), in_covariance, axis=0)
        columns = np.append(in_covariance, np.full(int(self.has_arbitrary_scale), size))
        products = self._multiply_derivatives(x, probe_count)
        jacobian = np.zeros((len(others) + len(columns), size + 1))
        jacobian[: len(others)] = others
        residuals = self._remove_fixed_effects(products).reshape(-1, len(columns))
        triangle = np.linalg.qr(residuals, mode="r")
        jacobian[len(others) : len(others) + len(triangle), columns] = triangle
        lengths = np.linalg.norm(jacobian, axis=0)
        lengths[columns] = np.hypot(lengths[columns], np.linalg.norm(products[0], axis=0))

        basis = np.pad(tangent, ((0, 1), (0, int(self.has_arbitrary_scale))))
        if self.has_arbitrary_scale:
            basis[-1, -1] = 1
        scale = np.linalg.norm(lengths[:, None] * basis, axis=0)
        basis = basis / np.where(scale > 0, scale, 1)
        _, singular_values, right_vectors = np.linalg.svd(jacobian @ basis)
        rank = np.count_nonzero(singular_values > _RANK_TOLERANCE)
        return (basis @ right_vectors[rank:].T)[:-1]

    def _multiply_derivatives(self, x: Array, probe_count: int) -> Array:
        """Return each derivative of V times each probe: (probes, rows, derivatives)."""
        rows, fixed = self.rows, self.rows.fixed
        effects = rows.make_effects(x[rows.covariance_parameter_slice])
        probes = self._remove_fixed_effects(
            make_rng(1).standard_normal((probe_count, rows.row_count, 1))
        )
        products = []
        for probe in probes[..., 0]:
            latents = effects.apply_covariance(effects.apply_design_transpose(probe))
            derivatives = effects.compute_derivatives(latents, probe)
            columns = [
                derivatives.predictor
                + effects.apply_design(effects.apply_covariance(derivatives.latent_gradient))
            ]
            if self.has_normal_noise:
                noise = fixed.predictors["s"]
                columns.append(
                    noise.compute_row_gradients(
                        2 * np.exp(2 * noise.values(x[rows.fixed_effect_indices])) * probe
                    )
                )
            if self.has_arbitrary_scale:
                columns.append(-2 * (effects.apply_design(latents) + probe)[:, None])
            products.append(np.hstack(columns))
        return np.array(products) / fixed.predictor_scale**2 / np.sqrt(rows.row_count)

    def _remove_fixed_effects(self, values: Array) -> Array:
        design = self.rows.fixed.mean.matrix
        if not self.reml or design is None:
            return values
        return values - design @ np.linalg.solve(design.T @ design, design.T @ values)
