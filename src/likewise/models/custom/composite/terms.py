"""A user's function of one component, applied to all of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from likewise.errors import ModelError
from likewise.models.custom.composite.layout import validate_weights
from likewise.models.custom.tracing.binding import Columns
from likewise.numerics.arrays import Array
from likewise.numerics.reference_distributions import LOG_2PI


def map_components(function: Callable[..., Any], params: Any, data: Any, members: Array) -> Any:
    """Apply `function` to each component in `members`, with columns restricted to its rows."""

    def evaluate_component(rows: Any) -> Any:
        result = function(params, Columns(data, lambda name: jnp.asarray(data[name])[rows]))
        if not isinstance(result, tuple):
            if jnp.size(result) != 1:
                raise ModelError(
                    "The function must give one log density for the rows of a component, or their "
                    f"(mean, covariance), but it gave an array of shape {jnp.shape(result)}."
                )
            return jnp.reshape(result, ())
        if len(result) != 2 or jnp.shape(result[1]) != (len(rows),) * 2:
            raise ModelError(
                f"For {len(rows)} rows the function must give their mean and a {len(rows)} by "
                f"{len(rows)} covariance matrix."
            )
        return jnp.broadcast_to(result[0], rows.shape).astype(float), result[1].astype(float)

    return jax.vmap(evaluate_component)(members.T)


@dataclass(frozen=True)
class ComponentTerms:
    """The weighted log-likelihood of each component, as a function of `(params, data)`."""

    function: Callable[..., Any]
    #: None if the function takes all the data and gives the components itself.
    members: list[Array] | None
    weights: Any
    response: str | None
    #: Columns that must be complete, although the function may not read them.
    labels: tuple[str, ...] = ()

    def __call__(self, params: Any, data: Mapping[str, Any]) -> Any:
        for name in self.labels:
            data[name]
        if self.response is not None:
            # A masked observed site makes the response an argument, which avoids recompilation.
            y, original_data = data[self.response], data
            y = numpyro.sample(self.response, dist.Normal().expand(y.shape).mask(False), obs=y)
            data = Columns(
                original_data, lambda name: y if name == self.response else original_data[name]
            )
        if self.members is None:
            terms = jnp.atleast_1d(self.function(params, data))
        else:
            terms = jnp.concatenate(
                [self._evaluate_batch(params, data, members) for members in self.members]
            )
        if self.weights is None:
            return terms
        weights = validate_weights(self.weights, terms.shape)
        return jnp.where(weights != 0, weights * terms, 0.0)

    def _evaluate_batch(self, params: Any, data: Mapping[str, Any], members: Array) -> Any:
        result = map_components(self.function, params, data, members)
        if not isinstance(result, tuple):
            return result
        assert self.response is not None
        return _compute_normal_log_density(
            jnp.asarray(data[self.response])[members.T] - result[0], result[1]
        )


def _compute_normal_log_density(residuals: Any, covariance: Any) -> Any:
    """Return Gaussian log densities. Up to dimension 4, unrolling is faster than LAPACK."""
    size = residuals.shape[1]
    if size > 4:
        return dist.MultivariateNormal(0.0, covariance, validate_args=False).log_prob(residuals)
    total = size * LOG_2PI
    for _ in range(size):
        variance, first = covariance[:, 0, 0], residuals[:, 0]
        total += jnp.log(variance) + first**2 / variance
        coefficients = covariance[:, 1:, 0] / variance[:, None]
        residuals = residuals[:, 1:] - coefficients * first[:, None]
        covariance = covariance[:, 1:, 1:] - coefficients[:, :, None] * covariance[:, None, 0, 1:]
    return -total / 2
