"""The elementwise log density and the support of one NumPyro site."""

from copy import copy
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from numpyro.distributions import constraints

from likewise.numerics.reference_distributions import LOG_2PI

_LOCATION_SCALE = (
    dist.Normal,
    dist.LogNormal,
    dist.StudentT,
    dist.Cauchy,
    dist.Laplace,
    dist.Logistic,
    dist.Gumbel,
)
_ZERO_VALUED_ARGUMENTS = {
    dist.Poisson: "rate",
    dist.BernoulliProbs: "probs",
    dist.BinomialProbs: "probs",
    dist.CategoricalProbs: "probs",
    dist.MultinomialProbs: "probs",
}
#: Added to a rate or a probability, to keep it off zero.
_ZERO_OFFSET = 1e-100


class UnwrappedDistribution(NamedTuple):
    """A distribution without its wrappers, so that independent elements have separate terms."""

    base: Any
    #: The shape of its independent elements, with which `mask` and `scale` broadcast.
    shape: tuple[int, ...]
    mask: Any
    scale: Any


def unwrap_distribution(site: dict[str, Any]) -> UnwrappedDistribution:
    """Remove the mask, expansion and `Independent` wrappers from a site's distribution."""
    base, mask, scale = site["fn"], None, site.get("scale")
    shape = tuple(base.batch_shape)
    while True:
        if isinstance(base, dist.MaskedDistribution):
            if base._mask is not True:
                mask = base._mask if mask is None else mask & base._mask
        elif isinstance(base, dist.Independent):
            added = tuple(base.event_shape[: base.reinterpreted_batch_ndims])
            shape += added
            mask, scale = (None if a is None else append_axes(a, len(added)) for a in (mask, scale))
        elif not isinstance(base, dist.ExpandedDistribution):
            return UnwrappedDistribution(base, shape, mask, scale)
        base = base.base_dist


def get_inclusion_mask(site: dict[str, Any]) -> Any | None:
    """Return where a site's mask is True and its scale is not 0, or None if it has neither."""
    _, _, mask, scale = unwrap_distribution(site)
    if scale is None:
        return mask
    return (scale != 0) if mask is None else (scale != 0) & mask


def append_axes(array: Any, count: int) -> Any:
    """Append `count` axes of length 1 to `array`, unless it is a scalar."""
    return array[(..., *[None] * count)] if np.ndim(array) else array


def unwrap_constraint(constraint: Any) -> Any:
    """Remove the `independent` wrappers from `constraint`."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def get_limits(constraint: Any) -> tuple[Any, Any] | None:
    """Return the lower and upper bounds of an elementwise interval constraint, or None."""
    constraint = unwrap_constraint(constraint)
    kinds = (constraints.greater_than, constraints.less_than, constraints.interval)
    if constraint is constraints.real or isinstance(constraint, kinds):
        lower = getattr(constraint, "lower_bound", -np.inf)
        return lower, getattr(constraint, "upper_bound", np.inf)
    return None


def is_improper(base: Any) -> bool:
    """Return whether `base` is an `ImproperUniform`, under any wrappers."""
    inner = getattr(base, "base_dist", None)
    return isinstance(base, dist.ImproperUniform) or (inner is not None and is_improper(inner))


def compute_log_density(
    site: UnwrappedDistribution, value: Any, *, in_support: bool = False
) -> Any:
    """Return the log density: -inf outside the support, and NaN for an invalid argument.

    NumPyro returns a finite number for many of those, such as a probability above one.
    `in_support` skips the support check of `value`.
    """
    base = copy(site.base)
    if isinstance(base, dist.Unit):
        return apply_scale_and_mask(site, base.log_factor)
    base._validate_args = False
    if site.mask is not None:
        placeholder = base.support.feasible_like(value)
        value = jnp.where(append_axes(site.mask, base.event_dim), value, placeholder)
    terms = _log_prob(base, value)
    if not base.event_dim:
        for name, constraint in base.arg_constraints.items():
            if name in vars(base) and not constraints.is_dependent(constraint):
                argument = vars(base)[name]
                if constraint.event_dim == 0:
                    terms = _fill_outside(terms, argument, constraint, np.nan)
                elif constraint is constraints.simplex:
                    terms = jnp.where(abs(argument.sum(-1) - 1) > 1e-6, np.nan, terms)
    if not in_support and base.support.is_discrete:
        terms = jnp.where(base.support(value), terms, -np.inf)
    elif not in_support and not base.event_dim:
        terms = _fill_outside(terms, value, base.support, -np.inf)
    return apply_scale_and_mask(site, terms)


def _log_prob(base: Any, value: Any) -> Any:
    """Evaluate `log_prob` with a rate or probability offset from 0, where derivatives are 0 / 0."""
    categorical = isinstance(base, dist.CategoricalProbs | dist.CategoricalLogits)
    value = jnp.asarray(value).astype(int if categorical else float)
    if (name := _ZERO_VALUED_ARGUMENTS.get(type(base))) is None:
        return base.log_prob(value)
    shifted, argument = copy(base), getattr(base, name)
    setattr(shifted, name, argument + _ZERO_OFFSET)
    terms = shifted.log_prob(value)
    impossible = terms < np.log(2 * _ZERO_OFFSET) if categorical else (argument == 0) & (value > 0)
    return jnp.where(impossible.any(-1) if base.event_dim else impossible, -np.inf, terms)


def apply_scale_and_mask(site: UnwrappedDistribution, terms: Any) -> Any:
    """Broadcast `terms` to the site's shape, and apply its scale and mask."""
    terms = jnp.broadcast_to(terms, np.broadcast_shapes(jnp.shape(terms), site.shape))
    if site.scale is not None:
        terms = jnp.where(site.scale == 0, 0.0, site.scale * terms)
    return terms if site.mask is None else jnp.where(site.mask, terms, 0.0)


def _fill_outside(terms: Any, value: Any, constraint: Any, fill: float) -> Any:
    lower, upper = get_limits(constraint) or (-np.inf, np.inf)
    if not (isinstance(lower, float) and lower == -np.inf):
        terms = jnp.where(value < lower, fill, terms)
    if not (isinstance(upper, float) and upper == np.inf):
        terms = jnp.where(value > upper, fill, terms)
    return terms


def compute_standard_log_density(base: Any, z: Any) -> Any | None:
    """Return the log density of `z` in `destandardise`, or None if no form is valid at scale 0."""
    if type(base) is dist.MultivariateNormal:
        return dist.Normal(validate_args=False).log_prob(z).sum(-1)
    if type(base) is dist.Gamma:
        return _compute_standard_gamma_log_density(1 / base.concentration, z)
    if type(base) not in _LOCATION_SCALE:
        return None
    shape = [base.df] if type(base) is dist.StudentT else []
    family: Any = dist.Normal if type(base) is dist.LogNormal else type(base)
    standard = family(*shape, 0.0, 1.0, validate_args=False)
    return jnp.where(base.scale < 0, np.nan, standard.log_prob(z))


def _compute_standard_gamma_log_density(v: Any, z: Any) -> Any:
    """Return the log density of `z` for shape `1 / v`. Series avoid cancellation as `v` nears 0."""
    small = v < 0.01
    small_v, shape = jnp.where(small, v, 0.0), 1 / jnp.where(small, 1.0, v)
    stirling = jnp.where(
        small,
        _evaluate_polynomial(small_v, [LOG_2PI / 2, 1 / 12, 0, -1 / 360]),
        gammaln(shape) + shape - (shape - 0.5) * jnp.log(shape),
    )
    ratio = _evaluate_polynomial(small_v, [(-1) ** k / (k + 1) for k in range(6)])
    ratio = jnp.where(small, ratio, jnp.log1p(1 / shape) * shape)
    scale = jnp.sqrt(ratio * v)
    s = scale * (z - scale / 2)
    close = abs(s) < 0.003
    safe_s = jnp.where(close, 1.0, s)
    remainder = _evaluate_polynomial(s, [1 / 2, 1 / 6, 1 / 24, 1 / 120])
    remainder = jnp.where(close, remainder, (jnp.expm1(safe_s) - safe_s) / (safe_s * safe_s))
    return jnp.log(ratio) / 2 - stirling - ratio * (z - scale / 2) ** 2 * remainder


def _evaluate_polynomial(x: Any, coefficients: list[float]) -> Any:
    return reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def destandardise(base: Any, z: Any) -> tuple[Any, Any]:
    """Map standardised `z` to the unconstrained scale of `base`; return values and scale."""
    if type(base) is dist.MultivariateNormal:
        return base.loc + (base.scale_tril @ z[..., None])[..., 0], base.scale_tril
    if type(base) is dist.Gamma:
        log_variance = jnp.log1p(1 / base.concentration)
        scale = jnp.sqrt(log_variance)
        return jnp.log(base.mean) - log_variance / 2 + scale * z, scale
    centre, scale = (
        (base.loc, base.scale) if type(base) in _LOCATION_SCALE else _approximate_moments(base)
    )
    return centre + scale * z, scale


def with_array_arguments(base: Any) -> Any:
    """Copy a distribution with its arguments as JAX arrays.

    An undefined moment is then inf or NaN. With Python numbers it raises ZeroDivisionError.
    """
    return jax.tree.map(jnp.asarray, base)


def _approximate_moments(base: Any) -> tuple[Any, Any]:
    """Return an approximate location and scale of `base` on the unconstrained scale."""
    bounds = get_limits(base.support)
    if bounds is None:
        return 0.0, 1.0
    try:
        arrays = with_array_arguments(base)
        mean, variance = arrays.mean, arrays.variance
    except NotImplementedError:
        mean = variance = np.nan
    lower, upper = bounds
    support = unwrap_constraint(base.support)
    usable = jnp.isfinite(mean) & jnp.isfinite(variance) & (variance > 0)
    variance = jnp.where(usable, variance, 1.0)
    if support is constraints.real:
        return jnp.where(usable, mean, 0.0), jnp.sqrt(variance)
    if isinstance(support, constraints.interval):
        mean = jnp.where(usable, mean, (lower + upper) / 2)
        scale = jnp.sqrt(variance) * (1 / (mean - lower) + 1 / (upper - mean))
        return jnp.log((mean - lower) / (upper - mean)), jnp.where(usable, scale.clip(0, 4), 1.0)
    distance = mean - lower if isinstance(support, constraints.greater_than) else upper - mean
    distance = jnp.where(usable, distance, base.scale if isinstance(base, dist.HalfCauchy) else 1.0)
    log_variance = jnp.where(usable, jnp.log1p(variance / distance**2), 2.0)
    return jnp.log(distance) - log_variance / 2, jnp.sqrt(log_variance)
