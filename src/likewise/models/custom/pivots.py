"""The canonical parameter for r* in a NumPyro model without latent variables.

A continuous site gives directions from a pivot of its distribution, given the sites before it.
A discrete site gives the covariance of its score with its log density, summed over its values.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import solve_triangular

from likewise.inference.higher_order.canonical import (
    EXPECTED_SCORES_FORM,
    SKOVGAARD_EXACT_FORM,
    TANGENT_EXPONENTIAL_FORM,
    CanonicalParameter,
    Phi,
)
from likewise.models.custom.coordinates.parameter_transform import ParameterTransform
from likewise.models.custom.tracing.compiled import TracedFunction
from likewise.models.custom.tracing.densities import unwrap_distribution
from likewise.models.custom.tracing.program import Program, Response
from likewise.numerics import normal_scores
from likewise.numerics.arrays import Array

_LOCATION_SCALE = (dist.Normal, dist.Cauchy, dist.Laplace, dist.Logistic, dist.Gumbel)
_LINEAR_IN_COUNT = (
    dist.Poisson,
    dist.BernoulliLogits,
    dist.BernoulliProbs,
    dist.BinomialLogits,
    dist.BinomialProbs,
)
#: Gauss-Hermite's rule for the normal scores and log densities, whose products are quartics.
_HERMITE_RULE = {-(3**0.5): 1 / 6, 0.0: 2 / 3, 3**0.5: 1 / 6}
_MAX_DEPENDENT_VALUES = 2000
_MAX_SUPPORT_SIZE = 512


class _SitePivot(NamedTuple):
    terms: Any
    #: The derivative of the whole log-likelihood in this site's values.
    gradient: Any = None
    #: A standardised value, and any shape parameters of its distribution. For a count, the mean.
    arguments: Any = ()
    #: The derivative of the standardised value in the value.
    jacobian: Any = None


class _TracedPivots:
    """A program traced for the pivots of r*, with arguments `(theta, response, response)`.

    Later sites condition on the first response, and the pivots are functions of the second.
    """

    def __init__(self, program: Program, substitutes_response: bool) -> None:
        self.program, self.substitutes_response = program, substitutes_response
        #: The function that turns each continuous site's arguments into a pivot, if one is needed.
        self.normal_score_functions: dict[str, Callable[..., Array] | None] = {}
        self.distribution_types: dict[str, type] = {}
        self.is_scaled = False
        response = _to_sorted_floats(program.response)
        self.traced = TracedFunction(self._trace_sites, np.zeros(program.size), response, response)
        dependence = self.traced.get_dependence(1)
        self.is_dependent = any(any(site.arguments) for site in dependence.values())

    def _trace_sites(
        self, theta: Any, response: Response, pivot_values: Response
    ) -> dict[str, _SitePivot]:
        def total(values: Response) -> tuple[Any, dict[str, _SitePivot]]:
            trace = self._substitute_response(values).trace(theta, np.empty(0), values)
            sites = {name: self._make_pivot(trace[name], pivot_values[name]) for name in values}
            return sum(site.terms.sum() for site in sites.values()), sites

        counts = {k: v for k, v in response.items() if self.program.sites.observed[k].is_discrete}
        continuous = {k: v for k, v in response.items() if k not in counts}
        derivatives, sites = jax.grad(lambda values: total(values | counts), has_aux=True)(
            continuous
        )
        return {name: site._replace(gradient=derivatives.get(name)) for name, site in sites.items()}

    def _make_pivot(self, site: dict[str, Any], pivot_values: Any) -> _SitePivot:
        name, parts = site["name"], unwrap_distribution(site)
        base, terms = parts.base, self.program.compute_terms(site)
        self.distribution_types[name] = type(base)
        self.is_scaled |= parts.scale is not None

        def standardised(value: Any) -> list[Any]:
            self.normal_score_functions[name], arguments = _standardise(base, value)
            return [jnp.broadcast_to(argument, pivot_values.shape) for argument in arguments]

        if not base.support.is_discrete:
            arguments, tangents = jax.jvp(
                standardised, (pivot_values,), (jnp.ones_like(pivot_values),)
            )
            return _SitePivot(terms, None, arguments, tangents[0])
        if base.event_dim:
            raise NotImplementedError
        # For other counts, the parameters serve only to show any dependence on earlier sites.
        means = (
            [base.mean]
            if type(base) in _LINEAR_IN_COUNT
            else [sum(map(jnp.sum, jax.tree.leaves(base)))]
        )
        return _SitePivot(
            terms, None, [jnp.broadcast_to(means[0], pivot_values.shape).astype(float)]
        )

    def _substitute_response(self, response: Response) -> Program:
        """Return the program with `response` substituted in the data arrays that end with it.

        Such arrays may also serve as covariates, as in an autoregression.
        """
        call, entries = self.program.call, {}
        for name, site in self.program.sites.observed.items() if self.substitutes_response else ():
            for key, array in call.data.arrays.items():
                first = len(array) - len(np.atleast_1d(site.values))
                if first >= 0 and np.array_equal(array[first:], site.values):
                    entries[key] = jnp.concatenate([array[:first], response[name]])
        return Program(replace(call, data=call.data.with_entries(entries)), self.program.sites)


def _standardise(base: Any, value: Any) -> tuple[Callable[..., Array] | None, list[Any]]:
    """Return a normal-score function, or None, and the arguments of the pivot of `value`.

    NumPyro cannot differentiate the t, gamma and beta distribution functions in their shapes.
    """
    if type(base) in _LOCATION_SCALE:
        return None, [(value - base.loc) / base.scale]
    if type(base) is dist.StudentT:
        return normal_scores.compute_student_score, [(value - base.loc) / base.scale, base.df]
    if isinstance(base, dist.Gamma):
        return normal_scores.compute_gamma_score, [value * base.rate, base.concentration]
    if isinstance(base, dist.Beta):
        return normal_scores.compute_beta_score, [value, base.concentration1, base.concentration0]
    if type(base) is dist.Exponential:
        return None, [value * base.rate]
    if type(base) is dist.Weibull:
        return None, [base.concentration * jnp.log(value / base.scale)]
    if type(base) in (dist.HalfNormal, dist.HalfCauchy):
        return None, [value / base.scale]
    if type(base) is dist.MultivariateNormal:
        # Zero in value, but with the derivatives at fixed Cholesky residuals.
        deviation = (value - base.loc)[..., None]
        factor = jnp.broadcast_to(base.scale_tril, deviation.shape[:-1] + base.event_shape)
        residuals = jax.lax.stop_gradient(solve_triangular(factor, deviation, lower=True))
        return None, [(deviation - factor @ residuals)[..., 0]]
    if base.event_dim:
        raise NotImplementedError
    if isinstance(base, dist.TransformedDistribution):
        for transform in reversed(base.transforms):
            value = transform.inv(value)
        return _standardise(unwrap_distribution({"fn": base.base_dist}).base, value)
    return None, [base.cdf(value)]


@lru_cache(maxsize=8)
def _trace_pivots(program: Program) -> _TracedPivots | None:
    for substitutes_response in (True, False):
        try:
            return _TracedPivots(program, substitutes_response)
        except NotImplementedError:
            return None
        except TypeError, IndexError, ValueError:
            # The function does ordinary arithmetic on its response, or indexes with it.
            continue
    return None


def build_site_canonical(
    program: Program, transform: ParameterTransform, x: Array, response: Response, mean: bool
) -> CanonicalParameter | None:
    """Build the canonical parameter at estimates `x`, or return None if r* requires simulation.

    `x` and each array of `response` have one leading entry for each estimate. `mean` selects
    Skovgaard's form.
    """
    sites = program.sites
    if sites.latents or sites.factors or len(program.response) < len(sites.observed):
        return None
    pivots = _trace_pivots(program)
    if pivots is None:
        return None
    canonical = _WeightedSumCanonical(pivots, transform, x, _to_sorted_floats(response))
    try:
        return canonical if canonical.select_weights(mean) else None
    except NotImplementedError:
        return None


class _WeightedSumCanonical(CanonicalParameter):
    """Weighted sums of the sites' log densities, or their gradients, at a few responses."""

    def __init__(
        self, pivots: _TracedPivots, transform: ParameterTransform, x: Array, response: Response
    ) -> None:
        self.pivots, self.transform, self.x, self.response = pivots, transform, x, response
        #: By site, each shaped (nodes, estimates, ...).
        self.nodes = {name: values[None] for name, values in response.items()}
        #: By site and the `_SitePivot` field they multiply: (nodes, estimates, elements, p).
        self.weights: dict[tuple[str, str], Array] = {}

    def compute_phi(self, points: Array) -> Phi:
        sites, tangents = self._evaluate(points)
        value, derivatives = np.zeros(points.shape), np.zeros((*points.shape, points.shape[1]))
        for (name, field), weights in self.weights.items():
            used = (weights != 0).any(axis=-1, keepdims=True)
            primal, tangent = (
                np.where(
                    used, getattr(part[name], field)[: len(used)].reshape(*used.shape[:3], -1), 0
                )
                for part in (sites, tangents)
            )
            value += (weights * primal).sum(axis=(0, 2))
            derivatives += (weights.mT @ tangent).sum(axis=0)
        return Phi(value, derivatives @ self.transform.compute_derivatives(points)[0])

    def select_weights(self, mean: bool) -> bool:
        """Set the nodes and weights. Return False if the model's sites do not permit it."""
        pivots = self.pivots
        continuous = list(pivots.normal_score_functions)
        counts = [name for name in self.response if name not in continuous]
        summed = [
            name for name in counts if pivots.distribution_types[name] not in _LINEAR_IN_COUNT
        ]
        is_normal = all(pivots.distribution_types[name] is dist.Normal for name in continuous)
        size = sum(values[0].size for values in self.response.values())
        if pivots.is_dependent and (mean or counts or size > _MAX_DEPENDENT_VALUES):
            return False
        if (mean and not is_normal) or (summed and pivots.is_scaled):
            return False
        self.form = TANGENT_EXPONENTIAL_FORM if continuous else EXPECTED_SCORES_FORM
        self.form = SKOVGAARD_EXACT_FORM if mean or summed else self.form
        sites, tangents = self._evaluate(self.x)
        if mean:
            self._set_hermite_weights({name: sites[name] for name in continuous})
        elif continuous:
            self._set_pivot_weights({name: sites[name] for name in continuous}, tangents)
        for name in (name for name in counts if name not in summed):
            derivative = self._apply_chain_rule(tangents[name].arguments[0])
            possible = sites[name].arguments[0].reshape(*derivative.shape[:3], 1) > 0
            self._set_nodes(name, [1.0, 0.0])
            self.weights[name, "terms"] = np.concatenate([derivative, -derivative]) * possible
        return not summed or self._set_support_weights(summed)

    def _set_pivot_weights(
        self, sites: dict[str, _SitePivot], tangents: dict[str, _SitePivot]
    ) -> None:
        sensitivities = {
            name: _compute_value_sensitivities(self.pivots.normal_score_functions[name], site)
            for name, site in sites.items()
        }

        def compute_directions(tangent: dict[str, list[Array]]) -> Array:
            """Return the derivatives of the values at fixed pivots, from those of the arguments."""
            each = [
                sum(
                    sensitivity[..., None] * d
                    for sensitivity, d in zip(sensitivities[name], tangent[name], strict=True)
                )
                for name in sites
            ]
            return np.concatenate(
                [np.reshape(m, (1, len(self.x), -1, np.shape(m)[-1])) for m in each], 2
            )

        directions = self._apply_chain_rule(
            compute_directions({name: tangents[name].arguments for name in sites})
        )
        if self.pivots.is_dependent:
            rows = [self.transform.to_theta(self.x), self.response]
            argument_jacobians = self.pivots.traced.map(
                _differentiate_arguments, None, rows, directions.shape[2], len(self.x)
            )
            feedback = compute_directions(
                {name: [a[None] for a in argument_jacobians[name]] for name in sites}
            )
            directions = np.linalg.solve(np.eye(feedback.shape[-1]) - feedback, directions)
        ends = np.cumsum([self.response[name][0].size for name in sites])[:-1]
        for name, weights in zip(sites, np.split(directions, ends, axis=2), strict=True):
            is_valid = ~np.isnan(self.response[name]) & (sites[name].gradient != 0)
            is_valid |= np.isfinite(weights).all(-1).reshape(is_valid.shape)
            self.weights[name, "gradient"] = np.where(
                is_valid.reshape(*weights.shape[:3], 1), weights, 0
            )

    def _set_hermite_weights(self, sites: dict[str, _SitePivot]) -> None:
        for name, site in sites.items():
            z = np.reshape(list(_HERMITE_RULE), (-1, *[1] * self.response[name].ndim))
            self.nodes[name] = self.response[name] + (z - site.arguments[0]) / site.jacobian
        tangents = self._evaluate(self.x)[1]
        for name in sites:
            probabilities = np.reshape(list(_HERMITE_RULE.values()), (-1, 1, 1, 1))
            self.weights[name, "terms"] = probabilities * self._apply_chain_rule(
                tangents[name].terms
            )

    def _set_support_weights(self, names: list[str]) -> bool:
        count = 8
        while count <= _MAX_SUPPORT_SIZE:
            for name in names:
                self._set_nodes(name, np.arange(count, dtype=float))
            sites, tangents = self._evaluate(self.x)
            probabilities = {name: np.nan_to_num(np.exp(sites[name].terms)) for name in names}
            if all((each.sum(axis=0) > 1 - 1e-8).all() for each in probabilities.values()):
                for name, each in probabilities.items():
                    each = each.reshape(count, len(self.x), -1, 1)
                    scores = self._apply_chain_rule(tangents[name].terms)
                    self.weights[name, "terms"] = np.where(each > 0, each * scores, 0)
                return True
            count *= 2
        return False

    def _set_nodes(self, name: str, values: Array | list[float]) -> None:
        self.nodes[name] = np.multiply.outer(values, np.ones_like(self.response[name]))

    def _apply_chain_rule(self, tangents: Array) -> Array:
        """Convert derivatives in theta to derivatives in x: (nodes, estimates, elements, p)."""
        flat = tangents.reshape(*tangents.shape[:2], -1, tangents.shape[-1])
        return flat @ self.transform.compute_derivatives(self.x)[0]

    def _evaluate(self, points: Array) -> tuple[dict[str, _SitePivot], dict[str, _SitePivot]]:
        """Return the sites and their derivatives in theta, padding each with its last node."""
        count = max(map(len, self.nodes.values()))
        responses = {
            name: nodes[np.minimum(np.arange(count), len(nodes) - 1)].reshape(-1, *nodes.shape[2:])
            for name, nodes in self.nodes.items()
        }
        thetas = np.tile(
            self.transform.move_off_bounds(self.transform.to_theta(points)), (count, 1)
        )
        max_batch_size = 2 if len(points) == 1 else 256
        rows = self.pivots.traced.map(
            _differentiate_sites, None, [thetas, responses], points.shape[1], max_batch_size
        )
        return jax.tree.map(lambda a: a.reshape(count, len(points), *a.shape[1:]), rows)


def _compute_value_sensitivities(
    score: Callable[..., Array] | None, site: _SitePivot
) -> list[Array]:
    """Return the derivative of a value in each argument, at a fixed pivot."""
    if score is None:
        return [-1 / site.jacobian]
    derivatives = []
    for k, argument in enumerate(site.arguments):
        step = 1e-5 * np.abs(argument)
        if k == 0 and score is not normal_scores.compute_gamma_score:
            beta = score is normal_scores.compute_beta_score
            step = 1e-5 * (np.minimum(argument, 1 - argument) if beta else 1 + np.abs(argument))
        forward, backward = (
            score(*site.arguments[:k], argument + h, *site.arguments[k + 1 :])
            for h in (step, -step)
        )
        derivatives.append((forward - backward) / step)
    return [-derivative / (derivatives[0] * site.jacobian) for derivative in derivatives]


def _differentiate_sites(
    function: Callable[..., Any], shared: None, theta: Any, response: Any
) -> Any:
    def duplicate_output(point: Any) -> tuple[Any, Any]:
        sites = function(point, response, response)
        return sites, sites

    return jax.jacfwd(duplicate_output, has_aux=True)(theta)[::-1]


def _differentiate_arguments(
    function: Callable[..., Any], shared: None, theta: Any, response: Any
) -> Any:
    """Return the derivatives of each site's arguments in all preceding observed values."""
    flat, unflatten = ravel_pytree(response)

    def arguments(values: Any) -> Any:
        return {
            k: site.arguments for k, site in function(theta, unflatten(values), response).items()
        }

    return jax.jacfwd(arguments)(flat)


def _to_sorted_floats(response: Response) -> Response:
    """Convert `response` to float arrays, in the sorted key order in which JAX flattens a dict."""
    return {name: np.asarray(response[name], float) for name in sorted(response)}
