"""Adapters from a user's simulator or model to a `SimulationSource` of simulations."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from likewise.errors import ModelError
from likewise.inference.abc.base_prior import Prior
from likewise.inference.abc.priors import ProductPrior
from likewise.inference.abc.sources import BatchSimulator, SimulationSource, vectorize_simulator
from likewise.inference.model import Model
from likewise.introspection import get_parameters
from likewise.models.formula.model import FormulaModel
from likewise.numerics.arrays import Array

_SCALAR_BATCH_SIZE, _VECTORISED_BATCH_SIZE = 250, 1000
_KEY_ARGUMENT_NAMES = ("key", "rng_key", "prng_key")


def build_source(
    simulator: Model | Callable[..., Any],
    observed: Any,
    prior: Any,
    where: Callable[..., Any] | None,
    summaries: Callable[..., Any] | None,
    vectorised: bool,
    batch: int | None,
) -> SimulationSource:
    """Build a source from a model, a NumPyro function, or a simulator of a generator or a key."""
    resolved_prior: Prior = ProductPrior({} if prior is None else prior, where)
    simulate: BatchSimulator
    basis, mask, batch_size = None, None, _VECTORISED_BATCH_SIZE
    if isinstance(simulator, Model):
        simulate, observed, basis = _adapt_model(simulator, resolved_prior)
        mask, batch_size = simulator.observations.mask, _SCALAR_BATCH_SIZE
    elif not callable(simulator):
        raise ModelError(f"A simulator is a function or a model, not a {type(simulator).__name__}.")
    elif _is_numpyro(simulator, observed):
        from likewise.models.custom.simulators.with_jax import NumPyroSimulator

        resolved_prior = NumPyroSimulator(simulator, observed, ProductPrior(prior or {}, where))
        simulate, observed, mask = (
            resolved_prior.simulate,
            resolved_prior.observed,
            resolved_prior.mask,
        )
    elif _get_argument_names(simulator)[1:2] in [[name] for name in _KEY_ARGUMENT_NAMES]:
        from likewise.models.custom.simulators.with_jax import BatchedFunction

        simulate = BatchedFunction(simulator)
    elif vectorised:
        simulate = partial(_simulate_vectorised, simulator)
    else:
        simulate, batch_size = vectorize_simulator(simulator), _SCALAR_BATCH_SIZE
    return SimulationSource(
        resolved_prior, simulate, observed, summaries, batch or batch_size, basis, mask
    )


def _get_argument_names(function: Callable[..., Any]) -> list[str]:
    return list(get_parameters(function))


def _is_numpyro(function: Callable[..., Any], observed: Any) -> bool:
    """Return whether the arguments of `function` name data entries, not `(params, rng)`."""
    if not isinstance(observed, Mapping) and not hasattr(observed, "columns"):
        return False
    names = _get_argument_names(function)
    entries = observed if isinstance(observed, Mapping) else observed.columns
    return len(names) < 2 or any(name in entries for name in names)


def _simulate_vectorised(
    simulator: Callable[..., Any], params: dict[str, Array], count: int, rng: np.random.Generator
) -> Any:
    data = simulator(params, rng)
    if isinstance(data, Mapping):
        return {name: np.asarray(values) for name, values in data.items()}
    return data if isinstance(data, list) else np.asarray(data)


def _adapt_model(model: Model, prior: Prior) -> tuple[BatchSimulator, Array, Array | None]:
    """Return the simulator, the response in its output format, and a basis of the design."""
    fixed_values = dict(model.fit_defaults.get("fixed") or {})
    parameters = model.parameters
    for name in prior.names:
        parameters.index(name)
    if missing := [name for name in parameters.names if name not in {*prior.names, *fixed_values}]:
        raise ModelError(f"Give a prior for {', '.join(missing)}, or hold it with fixed=.")

    def simulator(params: dict[str, float], rng: np.random.Generator) -> Array:
        return model.simulate(parameters.parse_values(fixed_values | params), 1, rng)[0]

    if not isinstance(model, FormulaModel):
        return vectorize_simulator(simulator), model.observations.values, None
    fixed = model.fixed.expand_frequencies()
    y, event = fixed.response.y, fixed.response.event
    observed = y if event is None else np.column_stack([y, event])
    return vectorize_simulator(simulator), observed, np.linalg.qr(np.asarray(fixed.mean.matrix))[0]
