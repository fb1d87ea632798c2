"""What a NumPyro function declares: its parameters, latent variables and observations."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import biject_to, constraints

from likewise.errors import ModelError, NotApplicableError
from likewise.models.custom.tracing.compiled import TracedFunction
from likewise.models.custom.tracing.densities import (
    append_axes,
    get_inclusion_mask,
    get_limits,
    is_improper,
    unwrap_distribution,
)
from likewise.numerics.arrays import Array

#: The support size of a discrete latent that has no upper bound.
UNBOUNDED = -1

Trace = dict[str, dict[str, Any]]


@dataclass
class Site:
    """A named array, and the slice of a flat coordinate vector from which it is computed."""

    name: str
    shape: tuple[int, ...]
    #: The shape of the coordinates: a simplex has one fewer than it has elements.
    free_shape: tuple[int, ...]
    coordinate_slice: slice

    def read(self, vector: Any) -> Any:
        return vector[self.coordinate_slice].reshape(self.free_shape)


@dataclass
class ParamSite(Site):
    """A `numpyro.param` site."""

    initial: Array
    #: For each element, if its constraint is an interval. Its coordinate is then its value.
    limits: Array | None
    constraint: Any


@dataclass
class LatentSite(Site):
    """A sample site that is not observed."""

    #: How many values each element takes: 0 if it is continuous.
    support_sizes: Array
    #: The elements whose prior is masked away.
    masked_elements: Array
    is_in_scan: bool


@dataclass
class ObservedSite:
    """A sample site with data."""

    name: str
    values: Array
    is_discrete: bool
    #: False if the values depend on parameters or latents, as when a residual is observed.
    is_replaceable: bool
    #: The shape of `values` without the event dimensions.
    batch_shape: tuple[int, ...]
    #: Broadcasts with the site's terms. False where the mask is, the scale is 0 or the value NaN.
    mask: Array
    #: The number of elements of the user's mask and scale, broadcast together.
    weight_count: int


@dataclass
class Sites:
    """A function's sites, by their role."""

    params: dict[str, ParamSite] = field(default_factory=dict)
    latents: dict[str, LatentSite] = field(default_factory=dict)
    observed: dict[str, ObservedSite] = field(default_factory=dict)
    factors: list[str] = field(default_factory=list)
    #: As `Observed.mask`, for each factor.
    factor_masks: dict[str, Array] = field(default_factory=dict)
    has_mask: bool = False


def get_role(site: dict[str, Any]) -> str:
    """Return the role of a trace site, such as "param", "latent", "observed" or "factor"."""
    if site["type"] != "sample":
        return site["type"]
    base = unwrap_distribution(site).base
    if site["is_observed"]:
        return "factor" if isinstance(base, dist.Unit) else "observed"
    return "deterministic" if isinstance(base, dist.Delta) else "latent"


def get_scan_step(site: dict[str, Any]) -> Any:
    """Return the index of the enclosing NumPyro `scan` step, or None outside a scan."""
    return site.get("infer", {}).get("_scan_current_index")


def find_sites(call: Callable[[], Any]) -> Sites:
    """Find the sites of a function without running its arithmetic."""
    trace: Trace = {}
    constants: dict[str, Any] = {}

    def arrays(offset: Any) -> dict[str, Any]:
        trace.update(_trace_with_placeholders(call, offset))
        site_arrays = {
            f"{name} {key}": array
            for name, site in trace.items()
            for key, array in _get_site_arrays(site).items()
        }
        constants.update({k: np.asarray(a) for k, a in site_arrays.items() if not _is_traced(a)})
        return {key: array for key, array in site_arrays.items() if key not in constants}

    traced = TracedFunction(arrays, np.zeros(()))
    first, second = (
        constants | (traced(np.array(n)) if traced.shapes else {}) for n in (0.0, 1.37)
    )
    sites, variable = Sites(), traced.get_dependence(0)
    for name, site in trace.items():
        values = {key: first[f"{name} {key}"] for key in _ARRAY_KEYS if f"{name} {key}" in first}
        if variable.get(f"{name} included"):  # The mask depends on parameters or latents.
            values["included"] = np.ones_like(values["included"])
        varying_keys = {
            key
            for key, array in values.items()
            if not np.array_equal(array, second[f"{name} {key}"], equal_nan=True)
        }
        with jax.enable_x64(True):
            _register_site(sites, site, values, varying_keys)
    return sites


_ARRAY_KEYS = ("value", "lower", "upper", "mask", "steps", "width", "included")


def _is_traced(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer)


def _trace_with_placeholders(call: Callable[[], Any], offset: Any) -> Trace:
    """Run `call` with tracers that depend on `offset` at the parameters and latents."""

    def get_placeholder(site: dict[str, Any]) -> Any:
        kind = get_role(site)
        if kind == "param":
            site["initial"] = initial = _convert_initial_value(
                site["name"], site["fn"](*site["args"])
            )
            return initial + offset
        if get_scan_step(site) is not None:
            site["intermediates"] = [get_scan_step(site)]
        if kind != "latent":
            return None
        support = unwrap_distribution(site).base.support
        shape = site["fn"].shape(site["kwargs"].get("sample_shape", ()))
        if support.is_discrete:
            return jnp.full(shape, offset).astype(int)
        try:
            transform = biject_to(support)
        except NotImplementedError:
            raise NotApplicableError(
                f"The latent {site['name']!r} lies in {support}, which cannot be integrated over."
            ) from None
        return transform(jnp.full(transform.inverse_shape(shape), offset))

    model = handlers.seed(handlers.substitute(call, substitute_fn=get_placeholder), 0)
    return handlers.trace(model).get_trace()


def _convert_initial_value(name: str, initial: Any) -> Any:
    try:
        if initial is not None:
            traced = any(map(_is_traced, jax.tree.leaves(initial)))
            return (jnp if traced else np).asarray(initial, float)
    except TypeError, ValueError:
        pass
    raise ModelError(f"The parameter {name!r} needs a number or an array as its initial value.")


def _get_constraint(site: dict[str, Any]) -> Any:
    return site["kwargs"].get("constraint", constraints.real)


def _get_site_arrays(site: dict[str, Any]) -> dict[str, Any]:
    """Return the arrays that describe a site. Those that are tracers are evaluated later."""
    kind, arrays = get_role(site), dict[str, Any]()
    if kind in ("observed", "factor") and (included := get_inclusion_mask(site)) is not None:
        arrays["included"] = included
    if kind == "param":
        arrays["value"] = site["initial"]
        if bounds := get_limits(_get_constraint(site)):
            arrays["lower"], arrays["upper"] = bounds
    elif kind == "observed":
        arrays["value"] = site["value"]
        if site["intermediates"]:
            arrays["steps"] = site["intermediates"][0]
    elif kind == "latent":
        base, _, mask, _ = unwrap_distribution(site)
        if mask is not None:
            arrays["mask"] = mask
        if type(base) is dist.Uniform or "scale" in vars(base):
            arrays["width"] = base.scale if "scale" in vars(base) else base.high - base.low
        if isinstance(base.support, constraints.integer_interval):
            arrays["lower"], arrays["upper"] = base.support.lower_bound, base.support.upper_bound
    return arrays


def _register_site(
    sites: Sites, site: dict[str, Any], arrays: dict[str, Array], varying_keys: set[str]
) -> None:
    name, kind, included = site["name"], get_role(site), arrays.get("included", np.array(True))
    if kind == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise ModelError(f"The plate {name!r} subsamples. A likelihood needs all of the data.")
    if kind in ("observed", "latent", "factor"):
        sites.has_mask |= unwrap_distribution(site).mask is not None
    if kind == "param":
        sites.params[name] = _make_param_site(
            site, arrays, varying_keys, _get_next_offset(sites.params)
        )
    elif kind == "latent":
        sites.latents[name] = _make_latent_site(
            site, arrays, varying_keys, _get_next_offset(sites.latents)
        )
    elif kind == "factor":
        sites.factors.append(name)
        sites.factor_masks[name] = included
    elif kind == "observed":
        is_reversed = "steps" in arrays and arrays["steps"][0] != 0
        values, base = arrays["value"], unwrap_distribution(site).base
        event_axes = tuple(range(values.ndim - base.event_dim, values.ndim))
        present = ~np.isnan(values).all(event_axes) | ("value" in varying_keys)
        sites.observed[name] = ObservedSite(
            name,
            values,
            is_discrete=bool(base.support.is_discrete),
            is_replaceable="value" not in varying_keys and not is_reversed,
            batch_shape=present.shape,
            mask=included & present,
            weight_count=included.size,
        )


def _get_next_offset(sites: dict[str, Any]) -> int:
    return next(reversed(sites.values())).coordinate_slice.stop if sites else 0


def _make_param_site(
    site: dict[str, Any], arrays: dict[str, Array], varying_keys: set[str], offset: int
) -> ParamSite:
    name, initial, constraint = site["name"], arrays["value"], _get_constraint(site)
    if varying_keys & {"lower", "upper"}:
        raise ModelError(
            f"The limits of {name!r} depend on another parameter. Estimate the gap between "
            "them, and name the sum with numpyro.deterministic."
        )
    bounds, free_shape = None, initial.shape
    if "lower" in arrays:
        bounds = np.column_stack(
            [np.broadcast_to(arrays[end], initial.shape).ravel() for end in ("lower", "upper")]
        ).astype(float)
        constraint = None
    else:
        try:
            free_shape = biject_to(constraint).inverse_shape(initial.shape)
        except NotImplementedError:
            raise ModelError(f"{name!r} cannot be estimated under {constraint}.") from None
    coordinate_slice = slice(offset, offset + prod(free_shape))
    return ParamSite(name, initial.shape, free_shape, coordinate_slice, initial, bounds, constraint)


def _make_latent_site(
    site: dict[str, Any], arrays: dict[str, Array], varying_keys: set[str], offset: int
) -> LatentSite:
    name, base, shape = site["name"], unwrap_distribution(site).base, jnp.shape(site["value"])
    if is_improper(base) or (
        "width" not in varying_keys and np.isinf(arrays.get("width", 1)).any()
    ):
        raise ModelError(format_improper_prior_message(name))
    free_shape, counts = shape, np.array(0)
    if not base.support.is_discrete:
        free_shape = biject_to(base.support).inverse_shape(shape)
    elif base.event_dim:
        raise NotApplicableError(
            f"The latent {name!r} is a vector of counts, which cannot be summed out. "
            "Write it as binomial or categorical elements."
        )
    elif base.support is constraints.boolean:
        counts = np.array(2)
    elif "upper" in arrays and not varying_keys & {"lower", "upper"}:
        counts = arrays["upper"] - arrays["lower"] + 1
    else:
        counts = np.array(UNBOUNDED)
    mask = arrays.get("mask", np.array(True)) | ("mask" in varying_keys)
    mask = append_axes(mask, len(free_shape) - len(shape) + base.event_dim)
    return LatentSite(
        name,
        shape,
        free_shape,
        slice(offset, offset + prod(free_shape)),
        support_sizes=np.broadcast_to(counts, free_shape).ravel().astype(int),
        masked_elements=~np.broadcast_to(mask, free_shape).ravel(),
        is_in_scan=bool(site["intermediates"]),
    )


def format_improper_prior_message(name: str) -> str:
    """Return the error message for the improper prior of the site `name`."""
    return (
        f"The prior of {name!r} is improper, so the model has no evidence. Give it a proper "
        "prior, or estimate it with numpyro.param."
    )
