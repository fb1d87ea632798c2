"""Working coordinates for the parameters that a function declares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import prod
from typing import Any

import jax
import numpy as np
from numpyro.distributions import biject_to, constraints
from scipy.special import expit, logit

from likewise.errors import ModelError
from likewise.models.custom.tracing.compiled import TracedFunction
from likewise.models.custom.tracing.densities import unwrap_constraint
from likewise.models.custom.tracing.sites import ParamSite
from likewise.numerics.arrays import Array
from likewise.numerics.parameters import Block, Bounded, Coefficients, Parameters, Scalar


def make_element_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """Return names such as `b[0,1]`, or `name` alone for a scalar."""
    return [f"{name}[{','.join(map(str, i))}]" for i in np.ndindex(shape)] if shape else [name]


def get_free_element_mask(site: ParamSite) -> Array:
    """Return the mask of reported elements: the lower triangle of a constrained matrix."""
    constraint = unwrap_constraint(site.constraint)
    if not prod(site.free_shape):  # A constant, such as a simplex of length 1.
        return np.zeros(site.shape, bool)
    if (
        constraint is None
        or constraint.event_dim < 2
        or isinstance(constraint, constraints.zero_sum)
    ):
        return np.ones(site.shape, bool)
    unit = constraint is constraints.corr_matrix or constraint is constraints.corr_cholesky
    return np.broadcast_to(np.tri(site.shape[-1], k=-unit, dtype=bool), site.shape)


def get_parameter_names(site: ParamSite) -> list[str]:
    """Return the names of the reported elements of `site`."""
    names = make_element_names(site.name, site.shape)
    return [
        name for name, free in zip(names, get_free_element_mask(site).ravel(), strict=True) if free
    ]


def flatten_by_element(sites: Mapping[str, ParamSite], values: Mapping[str, Any]) -> dict[str, Any]:
    """Expand the arrays in `values` to one entry for each element name."""
    flattened = {}
    for name, value in dict(values).items():
        site = sites.get(name)
        if site is None or not site.shape:
            flattened[name] = value
            continue
        try:
            array = np.broadcast_to(np.asarray(value, float), site.shape)
        except TypeError, ValueError:
            raise ModelError(f"{name!r} needs numbers in the shape {site.shape}.") from None
        with jax.enable_x64(True):
            if site.constraint is not None and not np.all(site.constraint(array)):
                raise ModelError(f"The value of {name!r} does not satisfy {site.constraint}.")
        flattened.update(
            zip(get_parameter_names(site), array[get_free_element_mask(site)].tolist(), strict=True)
        )
    return flattened


class OpenInterval(Scalar):
    """A parameter on the log or logit scale, which excludes its one or two bounds."""

    def __init__(self, name: str, lower: float, upper: float, scale: float) -> None:
        self.bound = lower if np.isfinite(lower) else upper
        self.width = upper - lower
        super().__init__(name, lower, upper, scale if np.isfinite(lower) else -scale)

    def to_natural(self, x: Array) -> Array:
        return self.evaluate_with_derivatives(x)[0]

    def to_working(self, values: Array) -> Array:
        if np.isfinite(self.width):
            return logit((values - self.bound) / self.width)
        return np.log((values - self.bound) / self.scale)

    def jacobian(self, x: Array) -> Array:
        return np.diag(self.evaluate_with_derivatives(x)[1])

    def evaluate_with_derivatives(self, x: Array) -> tuple[Array, Array, Array]:
        """Return the value and its first two derivatives at `x`."""
        if np.isfinite(self.width):
            rising, falling = self.width * expit(x), expit(-x)
            return self.bound + rising, rising * falling, rising * falling * (2 * falling - 1)
        with np.errstate(over="ignore"):
            distance = self.scale * np.exp(x)
        return self.bound + distance, distance, distance


class Reciprocal(Scalar):
    """A parameter that is infinite at `x` = 0, such as degrees of freedom.

    The function never receives more than `cap`, where the likelihood is flat: beyond it, densities
    such as Student's lose all precision.
    """

    def __init__(self, name: str, bound: float, scale: float, cap: float) -> None:
        self.bound, self.offset = bound, scale / cap
        super().__init__(name, bound, np.inf, scale)

    def to_natural(self, x: Array) -> Array:
        return np.where(x > 0, self.evaluate_with_derivatives(x)[0], np.inf)

    def to_working(self, values: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.maximum(self.scale / (values - self.bound) - self.offset, 0)

    def jacobian(self, x: Array) -> Array:
        return np.diag(self.evaluate_with_derivatives(x)[1])

    def evaluate_with_derivatives(self, x: Array) -> tuple[Array, Array, Array]:
        ratio = 1 / (x + self.offset)
        return self.bound + self.scale * ratio, -self.scale * ratio**2, 2 * self.scale * ratio**3


class ConstrainedArray(Block):
    """An array under a joint constraint, such as a simplex or a covariance matrix."""

    def __init__(self, site: ParamSite, basis: Array, origin: Array) -> None:
        self.site, self.basis, self.origin = site, basis, origin
        self.names, self.free_mask = get_parameter_names(site), get_free_element_mask(site)
        self.upper = np.full(len(origin), np.inf)
        self.lower = -self.upper
        self.kind = kind = unwrap_constraint(site.constraint)
        lower, upper = np.full(site.shape, -np.inf), np.full(site.shape, np.inf)
        if kind is constraints.corr_matrix or kind is constraints.corr_cholesky:
            lower[...], upper[...] = -1, 1
        elif kind is constraints.simplex:
            lower[...], upper[...] = 0, 1
        elif kind is constraints.positive_ordered_vector:
            lower[...] = 0
        elif not self.free_mask.all():
            lower[..., np.eye(site.shape[-1], dtype=bool)] = 0
        self.limits = np.column_stack([lower[self.free_mask], upper[self.free_mask]])

    def __reduce__(self) -> tuple[Any, ...]:
        return ConstrainedArray, (self.site, self.basis, self.origin)

    def to_natural(self, x: Array) -> Array:
        return self._forward(self.origin + self.basis @ x)[self.free_mask]

    def to_working(self, values: Array) -> Array:
        array = np.zeros(self.site.shape)
        array[self.free_mask] = values
        if self.kind is constraints.corr_cholesky:
            array += np.sqrt(1 - (array**2).sum(-1, keepdims=True)) * np.eye(array.shape[-1])
        elif self.kind is constraints.corr_matrix:
            array += array.swapaxes(-1, -2) + np.eye(array.shape[-1])
        elif self.kind in (constraints.positive_definite, constraints.positive_semidefinite):
            array += np.tril(array, -1).swapaxes(-1, -2)
        coordinates = unconstrain(self.site, array)
        if not np.allclose(
            self._forward(coordinates), array, rtol=1e-5, atol=1e-6 * abs(array).max()
        ):
            return np.full(len(coordinates), np.nan)
        return np.linalg.solve(self.basis, coordinates - self.origin)

    @cached_property
    def _forward(self) -> TracedFunction:
        transform, shape = biject_to(self.site.constraint), self.site.free_shape
        return TracedFunction(
            lambda coordinates: transform(coordinates.reshape(shape)), self.origin
        )


def unconstrain(site: ParamSite, array: Array) -> Array:
    """Return the flat unconstrained coordinates of a jointly constrained `array`."""
    return TracedFunction(lambda value: biject_to(site.constraint).inv(value).ravel(), array)(array)


def get_initial_theta(sites: Mapping[str, ParamSite]) -> Array:
    """Return the initial values that the function declares, as one vector."""
    parts = [np.empty(0)]
    for site in sites.values():
        if site.limits is None:
            coordinates = unconstrain(site, site.initial)
        else:
            coordinates = site.initial.ravel()
            coordinates = np.where(
                (site.limits[:, 0] <= coordinates) & (coordinates <= site.limits[:, 1]),
                coordinates,
                np.nan,
            )
        if not np.isfinite(coordinates).all():
            raise ModelError(f"The initial value of {site.name!r} is outside its constraint.")
        parts.append(coordinates)
    return np.concatenate(parts)


def get_theta_limits(sites: Mapping[str, ParamSite]) -> Array:
    """Return the lower and upper bounds of each element of `theta`, shape (size, 2)."""
    unbounded = np.array([[-np.inf, np.inf]])
    return np.vstack(
        [
            np.empty((0, 2)),
            *(
                unbounded.repeat(prod(site.free_shape), 0) if site.limits is None else site.limits
                for site in sites.values()
            ),
        ]
    )


@dataclass(frozen=True)
class ParameterTransform:
    """The map from the working vector `x` to a program's `theta`.

    Segments of unbounded coordinates are `origin + basis @ x`. A bounded coordinate is scaled by
    its diagonal element of `basis`, or, if marked in `open_mask`, is on the log or logit scale.
    """

    sites: Mapping[str, ParamSite]
    origin: Array
    basis: Array
    open_mask: Array
    #: Where positive, the finite value that the function receives for an infinite parameter.
    caps: Array

    @classmethod
    def identity(cls, sites: Mapping[str, ParamSite]) -> ParameterTransform:
        """Return the transform in which `x` equals `theta`."""
        size = len(get_theta_limits(sites))
        return cls(sites, np.zeros(size), np.eye(size), np.zeros(size, bool), np.zeros(size))

    @cached_property
    def limits(self) -> Array:
        return get_theta_limits(self.sites)

    @cached_property
    def segments(self) -> list[tuple[slice, Sequence[str] | ParamSite]]:
        """The coordinates of each block, and its names or its jointly constrained site."""
        bounded = np.asarray(np.isfinite(self.limits).any(axis=1))
        entries: list[tuple[Any, int, str]] = []
        for site in self.sites.values():
            indices = range(site.coordinate_slice.start, site.coordinate_slice.stop)
            if site.limits is None:
                entries += [(site.name, index, "") for index in indices]
            else:
                named = zip(indices, get_parameter_names(site), strict=True)
                entries += [(index if bounded[index] else None, index, n) for index, n in named]
        segments: list[tuple[slice, Sequence[str] | ParamSite]] = []
        for key, members in groupby(entries, lambda entry: entry[0]):
            _, coordinates, names = zip(*members, strict=True)
            segments.append(
                (slice(coordinates[0], coordinates[-1] + 1), self.sites.get(key, names))
            )
        return segments

    @cached_property
    def parameters(self) -> Parameters:
        blocks: list[Block] = []
        for segment, names in self.segments:
            basis, origin, bounds = (
                self.basis[segment, segment],
                self.origin[segment],
                self.limits[segment.start],
            )
            if isinstance(names, ParamSite):
                blocks.append(ConstrainedArray(names, basis, origin))
            elif cap := self.caps[segment.start]:
                blocks.append(Reciprocal(names[0], bounds[0], basis[0, 0], cap))
            elif np.isfinite(bounds).any():
                kind = OpenInterval if self.open_mask[segment.start] else Bounded
                blocks.append(kind(names[0], bounds[0], bounds[1], basis[0, 0]))
            else:
                blocks.append(Coefficients(names, basis, origin))
        return Parameters(blocks)

    @cached_property
    def theta_indices(self) -> dict[str, int]:
        """The index in `theta` of each parameter that is an element of it."""
        return {
            name: segment.start + k
            for segment, names in self.segments
            if not isinstance(names, ParamSite)
            for k, name in enumerate(names)
        }

    def to_theta(self, x: Array) -> Array:
        """Map one working vector or a batch to `theta`."""
        theta = self.origin + x @ self.basis.T
        for i, block in self._open_blocks:
            theta[..., i] = block.evaluate_with_derivatives(x[..., i])[0]
        return theta.clip(*self.limits.T)

    def to_working(self, theta: Array) -> Array:
        x = np.linalg.solve(self.basis, theta - self.origin)
        for i, block in self._open_blocks:
            x[i] = block.to_working(theta[i])
        return x

    def compute_derivatives(self, x: Array) -> tuple[Array, Array]:
        """Return the Jacobian of `theta`, and each second derivative of `theta[i]` in `x[i]`."""
        jacobian = np.broadcast_to(self.basis, (*x.shape, x.shape[-1])).copy()
        second_derivatives = np.zeros_like(x)
        for i, block in self._open_blocks:
            _, jacobian[..., i, i], second_derivatives[..., i] = block.evaluate_with_derivatives(
                x[..., i]
            )
        return jacobian, second_derivatives

    def move_off_bounds(self, theta: Array, units: float = 1e-13) -> Array:
        """Move `theta` just inside any closed bound, so that derivatives of 0 log 0 exist."""
        margin = np.where(self.open_mask, 0, units * np.abs(np.diag(self.basis)))
        lower, upper = self.limits.T
        return (
            theta
            + margin * (theta - lower < 1e-5 * margin)
            - margin * (upper - theta < 1e-5 * margin)
        )

    @cached_property
    def _open_blocks(self) -> list[tuple[int, OpenInterval | Reciprocal]]:
        pairs = zip(self.parameters.columns, self.parameters.blocks, strict=True)
        return [
            (segment.start, block)
            for segment, block in pairs
            if isinstance(block, OpenInterval | Reciprocal)
        ]
