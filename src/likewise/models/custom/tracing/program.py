"""A NumPyro function as a pure function from flat vectors to the terms of its log density."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to

from likewise.models.custom.tracing import densities
from likewise.models.custom.tracing.binding import BoundCall
from likewise.models.custom.tracing.compiled import TracedFunction
from likewise.models.custom.tracing.sites import (
    UNBOUNDED,
    Sites,
    Trace,
    find_sites,
    get_role,
    get_scan_step,
)
from likewise.numerics.arrays import Array, zero_non_finite

Response = dict[str, Array]


class DensityOutputs(NamedTuple):
    """By site: the terms of the log density, and the values."""

    #: The log density of each element of each site. Their sum is the joint log density.
    terms: dict[str, Any]
    #: Latent and deterministic sites, as the function sees them.
    values: dict[str, Any]


class _LatentIntermediates(NamedTuple):
    """The intermediate values of the map from a continuous latent's coordinates to its value."""

    coordinates: Any
    unconstrained: Any
    scale: Any
    log_jacobian: Any


class Program:
    """A function bound to its data.

    Its traces take `(theta, w, response)`. `theta` holds the coordinates of the parameters, and
    `w` those of the latents: unconstrained reals, and for a discrete latent the rank of its value.
    `response` holds the observed values, so that simulated ones need no new compilation.
    """

    def __init__(self, call: BoundCall, sites: Sites | None = None) -> None:
        self.call, self.sites = call, sites or find_sites(call)
        latents = self.sites.latents.values()
        self.support_sizes = np.concatenate(
            [np.empty(0, int), *(site.support_sizes for site in latents)]
        )
        self.continuous_latents = [site.name for site in latents if not site.support_sizes.any()]
        self.has_unbounded_latents = bool((self.support_sizes == UNBOUNDED).any())
        self.masked_elements = np.concatenate(
            [np.empty(0, bool), *(site.masked_elements for site in latents)]
        )
        self.size = sum(
            site.coordinate_slice.stop - site.coordinate_slice.start
            for site in self.sites.params.values()
        )
        self.response: Response = {
            name: site.values for name, site in self.sites.observed.items() if site.is_replaceable
        }

    @cached_property
    def row_count(self) -> int:
        """The number of data rows: the length that the observations share with an entry."""
        lengths = [len(array) for array in self.call.data.arrays.values()]
        observed = [site.values for site in self.sites.observed.values()]
        matching = [len(values) for values in observed if values.ndim and len(values) in lengths]
        return max(matching or lengths or [sum(values.size for values in observed) or 1])

    @cached_property
    def used_rows(self) -> Array:
        """For each row, False if every term of the data's density that it has is masked."""
        sites, shapes = self.sites, self.density.shapes.terms
        masks = {name: site.mask for name, site in sites.observed.items()} | sites.factor_masks
        by_row = [name for name in masks if shapes[name].shape[:1] == (self.row_count,)]
        # A factor that is a sum may include any row.
        if not by_row or not set(sites.factors) <= set(by_row):
            return np.ones(self.row_count, bool)
        expanded = [np.broadcast_to(masks[name], shapes[name].shape) for name in by_row]
        return np.hstack([mask.reshape(self.row_count, -1) for mask in expanded]).any(axis=1)

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.call, self.sites)

    @cached_property
    def density(self) -> TracedFunction:
        """The joint density of the data and the coordinates of the latents."""
        return self.trace_function(
            lambda theta, w, y: self._collect_outputs(
                self.trace(theta, w, y, self.standardised_latents)
            )
        )

    @cached_property
    def prior(self) -> TracedFunction:
        """A map from standard normals to coordinates with about the prior's location and scale."""

        def coordinates(theta: Any, noise: Any, response: Response) -> Any:
            trace = self.trace(theta, noise, response, self.sites.latents)
            return jnp.concatenate(
                [
                    trace[name]["intermediates"].unconstrained.ravel()
                    if trace[name]["intermediates"] and name not in self.standardised_latents
                    else noise[site.coordinate_slice]
                    for name, site in self.sites.latents.items()
                ]
            )

        return self.trace_function(coordinates)

    @cached_property
    def standardised_latents(self) -> list[str]:
        """The latents whose coordinates are standardised by their prior.

        The likelihood is then smooth down to a scale of zero, and free of the latent's units.
        It would make a funnel if another latent set the scale, and extra modes if a discrete
        one set the centre.
        """
        latents = self.sites.latents
        if not self.size or self.support_sizes.all():
            return []

        def get_intermediates(theta: Any, w: Any, ranks: Any) -> dict[str, Any]:
            intermediates = {}
            for name, site in self.trace(theta, w, {}, latents, ranks).items():
                if name in latents and site["intermediates"] and not latents[name].is_in_scan:
                    parts = densities.unwrap_distribution(site)
                    if parts.mask is None and parts.scale is None:
                        intermediates[name] = site["intermediates"]
            return intermediates

        w = np.zeros(len(self.support_sizes))
        traced = TracedFunction(get_intermediates, np.zeros(self.size), w, w)
        on_continuous, on_discrete = traced.get_dependence(1), traced.get_dependence(2)
        return [
            n for n in on_continuous if not (on_continuous[n].scale or on_discrete[n].unconstrained)
        ]

    @cached_property
    def is_gaussian(self) -> bool:
        """Whether the latents are certain to be normal given the data, whatever the parameters."""
        return not self.support_sizes.any() and max(self.density.get_degrees(1).terms.values()) <= 2

    @cached_property
    def term_ranges(self) -> dict[str, range]:
        """The index range of each site's terms in the flat vector of terms."""
        sizes = {name: terms.size for name, terms in self.density.shapes.terms.items()}
        ends = np.cumsum(list(sizes.values()))
        return {name: range(end - sizes[name], end) for name, end in zip(sizes, ends, strict=True)}

    def get_term_mask(self, names: Collection[str]) -> Array:
        ranges = self.term_ranges
        return np.repeat([name in names for name in ranges], [*map(len, ranges.values())])

    @cached_property
    def observed_term_mask(self) -> Array:
        return ~self.get_term_mask(self.sites.latents)

    def compute_signature(self, theta: Array, response: Response) -> Array:
        """Return the terms at a fixed arbitrary point, to distinguish two programs."""
        w = 0.3 * np.cos(np.arange(len(self.support_sizes))) * (self.support_sizes == 0)
        terms = self.density(theta, w, response).terms
        return zero_non_finite(
            np.concatenate([site_terms.ravel() for site_terms in terms.values()])
        )

    def trace_function(self, function: Callable[..., Any]) -> TracedFunction:
        return TracedFunction(
            function, np.zeros(self.size), np.zeros(len(self.support_sizes)), self.response
        )

    def trace(
        self,
        theta: Any,
        w: Any,
        response: Mapping[str, Any],
        standard: Collection[str] = (),
        ranks: Any = None,
    ) -> Trace:
        """Run the function. `ranks`, if given, replaces `w` at the discrete latents."""

        def value(site: dict[str, Any]) -> Any:
            name, kind, step = site["name"], get_role(site), get_scan_step(site)
            if kind == "param":
                return self.get_parameter(name, theta)
            if kind == "observed" and name in response:
                return response[name] if step is None else jnp.asarray(response[name])[step]
            if kind != "latent":
                return None
            base = densities.unwrap_distribution(site).base
            discrete = base.support.is_discrete
            coordinates = self.sites.latents[name].read(
                ranks if discrete and ranks is not None else w
            )
            coordinates = coordinates if step is None else coordinates[step]
            if discrete:
                return coordinates.astype(int) + getattr(base.support, "lower_bound", 0)
            unconstrained, scale = (
                densities.destandardise(base, coordinates)
                if name in standard
                else (coordinates, 1.0)
            )
            transform = biject_to(base.support)
            result = transform(unconstrained)
            # NumPyro's scan stacks this entry of a site along with its value.
            site["intermediates"] = _LatentIntermediates(
                coordinates,
                unconstrained,
                scale,
                transform.log_abs_det_jacobian(unconstrained, result),
            )
            return result

        return handlers.trace(handlers.substitute(self.call, substitute_fn=value)).get_trace()

    def get_parameter(self, name: str, theta: Any) -> Any:
        site = self.sites.params[name]
        coordinates = site.read(theta)
        return coordinates if site.constraint is None else biject_to(site.constraint)(coordinates)

    def _collect_outputs(self, trace: Trace) -> DensityOutputs:
        outputs = DensityOutputs({}, {})
        for name, site in trace.items():
            kind = get_role(site)
            if kind in ("latent", "deterministic") and hasattr(site["value"], "shape"):
                outputs.values[name] = site["value"]
            if kind == "latent" and site["intermediates"]:
                outputs.terms[name] = self._compute_prior_terms(
                    site, name in self.standardised_latents
                )
            elif kind in ("latent", "observed", "factor"):
                outputs.terms[name] = self.compute_terms(site)
        return outputs

    def compute_terms(self, site: dict[str, Any]) -> Any:
        parts, value = densities.unwrap_distribution(site), site["value"]
        observed = self.sites.observed.get(site["name"])
        if observed and observed.values.ndim > 1 and not parts.base.event_dim:
            present = ~np.isnan(observed.values) | (not observed.is_replaceable)
            if not present.all():
                parts = parts._replace(mask=present if parts.mask is None else parts.mask & present)
        return densities.compute_log_density(parts, value)

    def _compute_prior_terms(self, site: dict[str, Any], is_standardised: bool) -> Any:
        parts, intermediates = densities.unwrap_distribution(site), site["intermediates"]
        if is_standardised:
            exact = densities.compute_standard_log_density(parts.base, intermediates.coordinates)
            if exact is not None:
                return exact
        jacobian = intermediates.log_jacobian
        if is_standardised:
            log_scale = jnp.broadcast_to(
                jnp.log(intermediates.scale), intermediates.coordinates.shape
            )
            jacobian += log_scale.sum(tuple(range(jnp.ndim(jacobian), log_scale.ndim)))
        if parts.mask is not None and parts.mask is not False:
            jacobian = jnp.where(parts.mask, jacobian, 0.0)
        return jacobian + densities.compute_log_density(parts, site["value"], in_support=True)
