"""Simulators and priors that JAX evaluates in batches."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from likewise.errors import ModelError, check_choice
from likewise.inference.abc.base_prior import Prior
from likewise.inference.abc.numpyro_priors import compute_log_mass, get_support_bounds
from likewise.inference.abc.priors import ProductPrior
from likewise.models.custom.coordinates.parameter_transform import make_element_names
from likewise.models.custom.simulation import expand_mask, trace_simulation
from likewise.models.custom.tracing.binding import bind_data, get_named_entries
from likewise.models.custom.tracing.checks import translate_errors
from likewise.models.custom.tracing.compiled import TracedFunction
from likewise.models.custom.tracing.densities import unwrap_distribution
from likewise.models.custom.tracing.indices import check_indices
from likewise.models.custom.tracing.precision import check_constant_precision
from likewise.models.custom.tracing.sites import get_role
from likewise.numerics.arrays import Array

_MAX_PARAMETER_SIZE = 10


class BatchedFunction:
    """Vectorises `function(params, key)` over parameters, compiled for one batch size."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchedFunction, (self.function,)

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        def run(params: Any, seeds: Any) -> Any:
            return jax.vmap(self.function)(params, jax.vmap(jax.random.key)(seeds))

        return jax.jit(run)

    def __call__(self, params: dict[str, Array], count: int, rng: np.random.Generator) -> Any:
        size, seeds = 1000, rng.integers(2**62, size=count)
        batches = []
        with jax.enable_x64(True):
            for first in range(0, count, size):
                rows = np.minimum(np.arange(first, first + size), count - 1)
                batches.append(self._compiled({k: v[rows] for k, v in params.items()}, seeds[rows]))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *batches)


class NumPyroSimulator(Prior):
    """A NumPyro function as both prior and simulator.

    The parameters are its `param` sites, whose priors are given, and the small sample sites at
    the top of its hierarchy. Other latent variables are drawn afresh in each simulation.
    """

    def __init__(
        self, function: Callable[..., Any], data: Any, explicit_prior: ProductPrior
    ) -> None:
        with jax.enable_x64(True), translate_errors():
            self.call, self.explicit_prior = (
                bind_data(function, get_named_entries(data), _get_trace),
                explicit_prior,
            )
            trace = _get_trace(self.call)
            samples = {
                k: site for k, site in trace.items() if get_role(site) in ("observed", "latent")
            }
            observed = {name: site for name, site in samples.items() if site["is_observed"]}
            self.responses = {name: np.asarray(site["value"]) for name, site in observed.items()}
            self.masks = {name: _get_value_mask(site) for name, site in observed.items()}
            self._check_sites(trace, samples)
            self.shapes = self._find_root_sites(samples)
            limits = [
                get_support_bounds(samples[k]["fn"], int(np.prod(s)))
                for k, s in self.shapes.items()
            ]
        self.names = explicit_prior.names + [
            element
            for name, shape in self.shapes.items()
            for element in make_element_names(name, shape)
        ]
        limits.insert(0, (explicit_prior.lower, explicit_prior.upper, explicit_prior.is_discrete))
        self.lower, self.upper, self.is_discrete = map(np.concatenate, zip(*limits, strict=True))
        self._compile()
        self._check_simulation()

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if not isinstance(v, BatchedFunction)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._compile()

    def _compile(self) -> None:
        self.simulate, self._draw_batch, self._log_prior_batch = map(
            BatchedFunction, (self._simulate_data, self._draw_parameters, self._compute_log_prior)
        )

    @property
    def observed(self) -> Any:
        return _unwrap_single_site(self.responses)

    @property
    def mask(self) -> Any:
        """Shaped like `observed`, and False where it is masked; None if nothing is."""
        return (
            None
            if all(mask.all() for mask in self.masks.values())
            else _unwrap_single_site(self.masks)
        )

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        first = self.explicit_prior.sample(n, rng)
        return np.hstack(
            [first, self._draw_batch(self.explicit_prior.to_named_columns(first), n, rng)]
        )

    def log_mass(self, values: Array) -> Array:
        site_log_prior = self._log_prior_batch(
            self.to_named_columns(values), len(values), np.random.default_rng(0)
        )
        return np.nan_to_num(
            site_log_prior, nan=-np.inf, neginf=-np.inf
        ) + self.explicit_prior.log_mass(values[:, : len(self.explicit_prior.names)])

    def _trace(self, params: Mapping[str, Any], key: Any) -> dict[str, Any]:
        values = {name: params[name] for name in self.explicit_prior.names}
        elements = iter([params[name] for name in self.names[len(values) :] if name in params])
        if len(params) > len(values):
            for name, shape in self.shapes.items():
                values[name] = jnp.stack([next(elements) for _ in np.ndindex(shape)]).reshape(shape)
        return trace_simulation(self.call, values, key)

    def _simulate_data(self, params: Mapping[str, Any], key: Any) -> Any:
        trace = self._trace(params, key)
        return _unwrap_single_site({name: trace[name]["value"] for name in self.responses})

    def _draw_parameters(self, params: Mapping[str, Any], key: Any) -> Any:
        trace = self._trace(params, key)
        return jnp.concatenate([jnp.empty(0), *(jnp.ravel(trace[k]["value"]) for k in self.shapes)])

    def _compute_log_prior(self, params: Mapping[str, Any], key: Any) -> Any:
        trace = self._trace(params, key)
        return sum(
            (compute_log_mass(trace[k]["fn"], trace[k]["value"]).sum() for k in self.shapes),
            jnp.zeros(()),
        )

    def _check_sites(self, trace: Mapping[str, Any], samples: Mapping[str, Any]) -> None:
        if not self.responses:
            raise ModelError(
                "This function observes nothing. A simulator takes (params, rng) and needs a "
                "prior; a NumPyro function takes the entries of the data, and has an obs= site."
            )
        if any(get_role(site) == "factor" for site in trace.values()):
            raise ModelError("A model with numpyro.factor cannot be simulated.")
        for name in samples.keys() - {*self.responses, *self.explicit_prior.names}:
            if unwrap_distribution(samples[name]).mask is False:
                raise ModelError(f"The prior of {name!r} is masked, so it cannot be sampled.")
        free = [name for name, site in trace.items() if site["type"] == "param"]
        for name in self.explicit_prior.names:
            check_choice("parameter", name, [*free, *(samples.keys() - self.responses.keys())])
        if missing := [name for name in free if name not in self.explicit_prior.names]:
            raise ModelError(
                f"Give a prior for {', '.join(missing)}, as in prior={{name: distribution}}."
            )

    def _check_simulation(self) -> None:
        """Trace one simulation, and refuse rounded constants and out-of-range indices."""
        draws = self.explicit_prior.to_named_columns(
            self.explicit_prior.sample(1, np.random.default_rng(0))
        )
        arguments = {name: values[0] for name, values in draws.items()}, np.array(0)
        with translate_errors():
            traced = TracedFunction(
                lambda params, k: self._simulate_data(params, jax.random.key(k)), *arguments
            )
        check_constant_precision(traced.jaxpr)
        check_indices(traced, arguments)

    def _find_root_sites(self, samples: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        """Return the shapes of small sites whose distribution does not depend on other latents."""
        root_values: dict[str, Any] = {
            name: samples[name]["value"] for name in self.explicit_prior.names if name in samples
        }
        for name, site in samples.items():
            if (
                name in root_values
                or name in self.responses
                or np.size(site["value"]) > _MAX_PARAMETER_SIZE
            ):
                continue
            if unwrap_distribution(site).mask is not None:  # A masked element has no prior density.
                continue
            other = _get_trace(handlers.substitute(self.call, root_values), 1)[name]["fn"]
            if np.array_equal(other.log_prob(site["value"]), site["fn"].log_prob(site["value"])):
                root_values[name] = site["value"]
        return {
            name: np.shape(value)
            for name, value in root_values.items()
            if name not in self.explicit_prior.names
        }


def _get_value_mask(site: dict[str, Any]) -> Array:
    """Return False at the elements of an observed site that are masked or NaN."""
    parts, value = unwrap_distribution(site), np.asarray(site["value"])
    mask = np.asarray(True if parts.mask is None else parts.mask)
    batch_shape = value.shape[: value.ndim - parts.base.event_dim]
    return expand_mask(mask, batch_shape, value.shape) & ~np.isnan(value)


def _get_trace(model: Callable[[], Any], seed: int = 0) -> dict[str, Any]:
    try:
        return handlers.trace(handlers.seed(model, seed)).get_trace()
    except NotImplementedError:
        raise ModelError("A prior of this model is improper, so it cannot be sampled.") from None


def _unwrap_single_site(sites: dict[str, Any]) -> Any:
    return next(iter(sites.values())) if len(sites) == 1 else sites
