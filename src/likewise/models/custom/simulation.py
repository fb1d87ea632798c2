"""Simulation from a NumPyro model, and the distribution function of its observations."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers

from likewise.errors import LikewiseError, NotApplicableError
from likewise.models.custom.tracing.binding import BoundCall
from likewise.models.custom.tracing.compiled import TracedFunction
from likewise.models.custom.tracing.densities import (
    append_axes,
    compute_log_density,
    unwrap_distribution,
)
from likewise.models.custom.tracing.program import Program, Response
from likewise.models.custom.tracing.sites import Trace, get_role
from likewise.numerics.arrays import Array


class ResponseLayout:
    """Packs the observed sites into one array: as columns if they are vectors of one length."""

    def __init__(self, program: Program) -> None:
        self.program, self.sites = program, program.sites.observed
        shapes = {site.values.shape for site in self.sites.values()}
        self.columns = len(self.sites) > 1 and len(shapes) == 1 and len(shapes.pop()) == 1

    def __reduce__(self) -> tuple[Any, ...]:
        return ResponseLayout, (self.program,)

    def join(self, response: Response, leading: int = 0) -> Array:
        arrays = [response[name] for name in self.sites]
        if self.columns or len(arrays) == 1:
            return np.stack(arrays, axis=-1) if self.columns else arrays[0]
        return np.concatenate([a.reshape(*a.shape[:leading], -1) for a in arrays], axis=-1)

    def get_mask(self) -> Array | None:
        """Return False at the masked or missing elements of the joined array; None if there are
        none.
        """
        mask = self.join(
            {
                name: expand_mask(site.mask, site.batch_shape, site.values.shape)
                for name, site in self.sites.items()
            }
        )
        return None if mask.all() else mask

    def split(self, joined: Array, leading: int = 0) -> Response:
        joined = np.asarray(joined)
        flat = (joined.swapaxes(-1, -2) if self.columns else joined).reshape(
            *joined.shape[:leading], -1
        )
        ends = np.cumsum([site.values.size for site in self.sites.values()])
        return {
            name: part.reshape(joined.shape[:leading] + site.values.shape).astype(site.values.dtype)
            for (name, site), part in zip(
                self.sites.items(), np.split(flat, ends, -1), strict=False
            )
        }

    def draw(self, theta: Array, n: int, rng: np.random.Generator) -> Array:
        if "_sampler" not in vars(self):
            self._check_generative(theta + 0.01 * (theta == 0))
        seeds = rng.integers(2**62, size=n)
        return self.join(self._sampler.map(_call_on_row, theta, [seeds], cost=8), 1)

    @cached_property
    def source_names(self) -> list[str]:
        """The names of the data entries from which the observed values are computed."""
        call = self.program.call

        def match_sites(values: Array) -> list[bool]:
            return [np.array_equal(values, s.values, equal_nan=True) for s in self.sites.values()]

        matches = [name for name, array in call.data.arrays.items() if any(match_sites(array))]
        if len(matches) == len(self.sites):
            return matches
        others = {name: _roll_entry(call, name) for name in call.data.arrays if name not in matches}
        return matches + [
            name
            for name, other in others.items()
            if other
            and not all(any(match_sites(site.values)) for site in other.sites.observed.values())
        ]

    @cached_property
    def cdf_function(self) -> TracedFunction:
        """P(Y < y) and P(Y <= y) at each observed site, given the latents."""
        program = self.program

        def compute_cdf_limits(theta: Any, w: Any, response: Response) -> dict[str, Any]:
            trace = program.trace(theta, w, response, program.standardised_latents)
            return {name: _compute_cdf_limits(trace[name]) for name in self.sites}

        try:
            return program.trace_function(compute_cdf_limits)
        except NotImplementedError:
            raise NotApplicableError(
                "Residuals need a distribution function, which this distribution lacks."
            ) from None

    def _check_generative(self, theta: Array) -> None:
        """Raise NotApplicableError unless resampling the observed sites simulates the model."""
        program, cause = self.program, None
        if program.sites.factors:
            cause = f"the factor {program.sites.factors[0]!r} has no distribution to draw from"
        elif len(program.response) < len(self.sites):
            cause = "it observes values that depend on its parameters or latents"
        for name in self.source_names if cause is None else ():
            other = _roll_entry(program.call, name)
            arguments = theta, program.response
            if other is None or not np.array_equal(
                other.compute_signature(*arguments), program.compute_signature(*arguments)
            ):
                cause = (
                    f"it uses {name!r} other than as obs=. Use the value that numpyro.sample "
                    "returns, so that later sites follow the simulated values"
                )
        if cause:
            raise NotApplicableError(f"This model cannot simulate data: {cause}.")

    @cached_property
    def _sampler(self) -> TracedFunction:
        program = self.program

        def sample(theta: Any, seed: Any) -> Response:
            values = {name: program.get_parameter(name, theta) for name in program.sites.params}
            trace = trace_simulation(program.call, values, jax.random.key(seed))
            return {name: trace[name]["value"] for name in self.sites}

        try:
            return TracedFunction(sample, np.zeros(program.size), np.array(0))
        except NotImplementedError:
            raise NotApplicableError("A distribution of this model cannot be sampled.") from None


def trace_simulation(call: BoundCall, values: Mapping[str, Any], key: Any) -> Trace:
    """Run `call` with the sites in `values` fixed, and new draws at all other sample sites."""

    def get_value(site: dict[str, Any]) -> Any:
        kind = get_role(site)
        if kind in ("observed", "latent") and unwrap_distribution(site).scale is not None:
            raise NotApplicableError(
                f"This model cannot simulate data: the density of {site['name']!r} is scaled."
            )
        return _draw_observed(site) if kind == "observed" else values.get(site["name"])

    # The seed handler supplies the keys, also inside any scan.
    model = handlers.substitute(call, substitute_fn=get_value)
    return handlers.trace(handlers.seed(model, key)).get_trace()


def expand_mask(mask: Array, batch_shape: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """Convert a mask of a site's terms to one of its values, which have `shape`.

    A value that has several terms is included if any of them is.
    """
    full = np.broadcast_to(mask, np.broadcast_shapes(np.shape(mask), batch_shape))
    padded_shape = (1,) * (full.ndim - len(batch_shape)) + batch_shape
    reduced = full.any(tuple(axis for axis, size in enumerate(padded_shape) if size == 1))
    event_rank = len(shape) - len(batch_shape)
    return np.broadcast_to(reduced.reshape(batch_shape + (1,) * event_rank), shape)


def _draw_observed(site: dict[str, Any]) -> Any:
    """Draw a new observed value. Elements that are masked or NaN keep their values."""
    parts, value = unwrap_distribution(site), site["value"]
    batch = jnp.shape(value)[: jnp.ndim(value) - parts.base.event_dim]
    full = np.broadcast_shapes(batch, parts.base.batch_shape)
    drawn = parts.base.expand(full).sample(numpyro.prng_key()).reshape(jnp.shape(value))
    if parts.mask is not None:
        drawn = jnp.where(append_axes(parts.mask, parts.base.event_dim), drawn, value)
    if jnp.issubdtype(jnp.result_type(value), jnp.floating):
        drawn = jnp.where(jnp.isnan(value), value, drawn)
    return drawn


def _roll_entry(call: BoundCall, name: str) -> Program | None:
    """Return the program with the entry `name` rolled by one index, or None if that fails."""
    array = call.data.arrays[name].copy()
    present = array == array
    array[present] = np.roll(array[present], 1)
    try:
        return Program(replace(call, data=call.data.with_entries({name: array})))
    except LikewiseError, ValueError, TypeError:
        return None


def _call_on_row(function: Callable[..., Any], shared: Any, row: Any) -> Any:
    return function(shared, row)


def _compute_cdf_limits(site: dict[str, Any]) -> Any:
    parts, value = unwrap_distribution(site), site["value"]
    base = parts.base
    if base.event_dim:
        raise NotImplementedError
    if not base.support.is_discrete:
        cdf_limits = jnp.stack([base.cdf(jnp.asarray(value, float))] * 2, -1)
    else:
        unweighted = parts._replace(mask=None, scale=None)

        def add(k: Any, total: Any) -> Any:
            mass = jnp.exp(compute_log_density(unweighted, jnp.full(total.shape[:-1], k)))
            return total + mass[..., None] * jnp.stack([k < value, k <= value], -1)

        minimum = jnp.min(getattr(base.support, "lower_bound", 0)).astype(int)
        maximum = jnp.nanmax(value).astype(int)
        cdf_limits = jax.lax.fori_loop(minimum, maximum + 1, add, jnp.zeros((*jnp.shape(value), 2)))
    present = ~jnp.isnan(value) & (True if parts.mask is None else parts.mask)
    return jnp.where(present[..., None], cdf_limits, np.nan)
