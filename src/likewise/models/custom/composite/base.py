"""The components of a user-defined composite likelihood, their moments and their simulation."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from likewise.errors import DataError
from likewise.likelihoods.composite import traces
from likewise.models.custom import build_custom_model
from likewise.models.custom.composite.layout import ComponentLayout, validate_weights
from likewise.models.custom.composite.terms import ComponentTerms, map_components
from likewise.models.custom.model import NumPyroModel
from likewise.models.custom.tracing.checks import translate_errors
from likewise.models.custom.tracing.compiled import TracedFunction
from likewise.numerics.arrays import Array


class ComponentModel(NumPyroModel):
    """A model whose log-density terms are weighted components. `ComponentLikelihood` reads it."""

    layout: ComponentLayout | None = None
    #: The coordinates of each component.
    points: Array | None = None
    #: The rows of whole replicates, if the function gives their Gaussian moments.
    replicate_batches: list[Array] | None = None

    def __init__(self, terms: ComponentTerms, data: Any, options: dict[str, Any]) -> None:
        start, bounds = options["start"], options["bounds"]
        base_model = build_custom_model(
            terms, data, start=start, bounds=bounds, response=terms.response
        )
        vars(self).update(vars(base_model))
        self.function, self.data, self.options = terms.function, data, options
        self.description = getattr(terms.function, "__name__", "composite likelihood")
        self.methods, self.simulator = ("composite",), options["simulate"]
        self.shape = self.program.density.shapes.terms["loglik"].shape
        self.weights = validate_weights(
            1 if terms.weights is None else terms.weights, self.shape
        ).ravel()
        #: The replicate of each component.
        self.groups = np.zeros(len(self.weights), int)
        self.summary_metadata = {"Components": f"{len(self.weights):,}"}

    @property
    def patterns(self) -> tuple[Array, Sequence[Any]]:
        if self.layout is not None:
            return self.layout.patterns
        if len(self.shape) != 2:
            self.raise_unsupported("terms of shape (replicates, components)")
        return np.tile(np.arange(self.shape[1]), self.shape[0]), range(self.shape[1])

    @cached_property
    def _traced_moments(self) -> TracedFunction:
        program, data = self.program, self.program.call.data.entries

        def moments(theta: Any) -> Any:
            params = {name: program.get_parameter(name, theta) for name in program.sites.params}
            return [
                map_components(self.function, params, data, batch)
                for batch in self.replicate_batches or []
            ]

        return TracedFunction(moments, np.zeros(program.size))

    def iter_moments(self, x: Array) -> Iterator[tuple[Array, traces.GaussianMoments]]:
        arguments = (
            self.transform.move_off_bounds(self.transform.to_theta(x)),
            self.transform.compute_derivatives(x)[0],
        )
        values, derivatives = self._traced_moments.run(_compute_jvps, *arguments)
        for batch, (_, covariance), batch_derivatives in zip(
            self.replicate_batches or [], values, derivatives, strict=True
        ):
            yield batch, traces.GaussianMoments(covariance, *batch_derivatives)

    def simulate(self, x: Array, n: int, rng: np.random.Generator) -> Array:
        theta, shape = self.transform.to_theta(x), self.observations.values.shape
        if self.simulator is not None:
            params = {k: site.read(theta)[()] for k, site in self.program.sites.params.items()}
            with translate_errors():
                draws = np.array([self.simulator(params, rng) for _ in range(n)], float)
            if draws.shape[1:] != shape or not np.isfinite(draws).all():
                raise DataError(
                    f"simulate must give finite values of the response's shape {shape}."
                )
            return draws.reshape(n, -1)
        if self.replicate_batches is None:
            self.raise_unsupported("simulate=, or the Gaussian moments of whole replicates")
        draws = np.empty((n, self.nobs))
        for batch, (mean, covariance) in zip(
            self.replicate_batches, self._traced_moments(theta), strict=True
        ):
            draws[:, batch.T] = mean + traces.draw_normal_vectors(covariance, n, rng)
        return draws


def _compute_jvps(function: Callable[..., Any], theta: Any, directions: Any) -> Any:
    return jax.vmap(lambda d: jax.jvp(function, (theta,), (d,)), 1, (None, 0))(directions)
