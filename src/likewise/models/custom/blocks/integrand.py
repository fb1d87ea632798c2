"""The integrands of a NumPyro model at given parameters, for the integration engines."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from numpyro import handlers

from likewise.errors import NotApplicableError, TooLargeError
from likewise.likelihoods.marginal.integrands import IntegrandBatch, JointIntegrand
from likewise.models.custom.blocks.components import maximize_components
from likewise.models.custom.blocks.probing import draw_prior_points
from likewise.models.custom.blocks.structure import (
    BlockGroup,
    BlockStructure,
    KernelContext,
    compute_block_values,
)
from likewise.models.custom.tracing.compiled import TracedFunction
from likewise.models.custom.tracing.program import Response
from likewise.models.custom.tracing.sites import get_role, get_scan_step
from likewise.numerics.arrays import Array
from likewise.numerics.grouping import rank_within_groups

_MAX_BLOCK_DIMENSION = 5000


def build_joint(structure: BlockStructure, context: KernelContext) -> JointIntegrand:
    """Build the integrands in `context`, and the sum of the blocks that need no integral."""
    origin = np.zeros((1, len(structure.program.support_sizes)))
    closed = structure.closed_form_blocks
    constant = structure.values(context, origin)[0, closed].sum() if len(closed) else 0.0
    parts = [NumPyroIntegrand(structure, context, part) for part in structure.parts]
    return JointIntegrand(parts, float(constant), lambda: DeclaredLatents(structure, context))


def _compute_gradient(
    function: Callable[..., Any], context: KernelContext, w: Any
) -> tuple[Any, Any]:
    values, vjp = jax.vjp(lambda point: compute_block_values(function, context, point), w)
    return values, vjp(np.ones(values.shape))[0]


def _compute_hessian_rows(
    function: Callable[..., Any], arguments: tuple[KernelContext, Any, Any], w: Any
) -> Any:
    """Return values, gradients and row j of every block's Hessian, for each j in `axes`."""
    context, element_axes, axes = arguments
    (values, gradient), jvp = jax.linearize(
        lambda point: _compute_gradient(function, context, point), w
    )
    return (
        values,
        gradient,
        jax.lax.map(lambda j: jvp((element_axes == j).astype(float))[1], axes).T,
    )


class NumPyroIntegrand(IntegrandBatch):
    """Blocks of one size. One run of the model evaluates each of them once."""

    is_user_parameterised = True

    def __init__(self, structure: BlockStructure, context: KernelContext, part: BlockGroup) -> None:
        self.structure, self.context, self.part = structure, context, part
        self.count, self.dim = part.elements.shape
        self.is_unimodal = structure.program.is_gaussian
        if self.dim > _MAX_BLOCK_DIMENSION:
            raise TooLargeError(
                f"{self.dim:,} latents of this model depend on each other, and the limit for a "
                f"NumPyro model is {_MAX_BLOCK_DIMENSION:,}. Formula models take far more."
            )
        # A block that is selected twice requires a second run.
        self.run_indices = rank_within_groups(part.blocks)
        self.run_count = int(self.run_indices.max(initial=0)) + 1

    def take(self, index: Array) -> NumPyroIntegrand:
        return NumPyroIntegrand(self.structure, self.context, self.part.take(index))

    def log_density(self, w: Array) -> Array:
        return self.gather_blocks(
            self.map(compute_block_values, self.context, [self.scatter_points(w)], 1)
        )

    def gradient(self, w: Array) -> tuple[Array, Array]:
        values, gradient = self.map(_compute_gradient, self.context, [self.scatter_points(w)], 2)
        return self.gather_blocks(values), self.gather_elements(gradient)

    def expand(self, w: Array) -> tuple[Array, Array, Array]:
        rows, axes = self.scatter_points(w[None]), np.arange(self.dim)
        element_axes = np.full(rows.shape[1], -1)
        element_axes[self.part.elements] = axes
        values, gradient, hessian_rows = self.map(
            _compute_hessian_rows, (self.context, element_axes, axes), [rows], 16 * self.dim, 8
        )
        hessian = self.gather_elements(hessian_rows)[0]
        return (
            self.gather_blocks(values)[0],
            self.gather_elements(gradient)[0],
            -(hessian + hessian.mT) / 2,
        )

    def sample_starts(self, n: int, rng: np.random.Generator) -> Array:
        scales = np.repeat(np.arange(n) > 0, self.run_count).astype(float)
        program = self.structure.program
        return self.gather_elements(draw_prior_points(program, self.context.theta, scales, rng))

    def find_component_starts(self, w: Array) -> Array:
        rows = maximize_components(self.structure, self.context, self.scatter_points(w[None])[0])
        return rows[:, self.part.elements]

    def map(
        self,
        kernel: Callable[..., Any],
        arguments: Any,
        rows: Sequence[Any],
        cost: int,
        max_batch_size: int = 256,
    ) -> Any:
        """Call `TracedFunction.map`, with `cost` counted in evaluations of the blocks."""
        density = self.structure.program.density
        return density.map(kernel, arguments, rows, cost * self.structure.cost, max_batch_size)

    def scatter_points(self, w: Array) -> Array:
        """Scatter points (n, count, dim) into rows of all the latents."""
        rows = np.zeros((len(w), self.run_count, len(self.structure.program.support_sizes)))
        rows[:, self.run_indices[:, None], self.part.elements] = w
        return rows.reshape(len(w) * self.run_count, -1)

    def gather_blocks(self, rows: Array) -> Array:
        return self._split_runs(rows)[:, self.run_indices, self.part.blocks]

    def gather_elements(self, rows: Array) -> Array:
        return self._split_runs(rows)[:, self.run_indices[:, None], self.part.elements]

    def _split_runs(self, rows: Array) -> Array:
        return rows.reshape(len(rows) // self.run_count, self.run_count, *rows.shape[1:])


def compute_site_values(
    function: Callable[..., Any], arguments: tuple[Any, Response], w: Any
) -> Any:
    """Return the value of each site at the latents `w`. A kernel for `TracedFunction`."""
    return function(arguments[0], w, arguments[1]).values


def _call_on_row(function: Callable[..., Any], arguments: Any, *row: Any) -> Any:
    return function(*arguments, *row)


class DeclaredLatents:
    """The latents as the function declares them, with none summed out."""

    def __init__(self, structure: BlockStructure, context: KernelContext) -> None:
        self.structure, self.program, self.arguments = structure, structure.program, context[1:]
        sites = sorted(self.program.sites.latents.values(), key=lambda site: site.name)
        self.continuous_sites = [site for site in sites if not site.support_sizes.any()]
        self.discrete_sites = [site for site in sites if site.support_sizes.any()]
        self.key: Hashable = tuple(
            (site.name, site.shape, bool(site.support_sizes.any())) for site in sites
        )
        if self.program.masked_elements.any():
            raise NotApplicableError("Truncated ratios do not apply to latents under a mask.")
        origin = self._compute_values(np.zeros((1, len(self.program.support_sizes))))
        self.levels: Sequence[Array] = [
            minimum + np.arange(count if count > 0 else structure.truncation)
            for site in self.discrete_sites
            for minimum, count in zip(origin[site.name].ravel(), site.support_sizes, strict=True)
        ]

    def get_continuous_latents(self, n: int, parts: Sequence[Array]) -> Array:
        w = np.zeros((n, len(self.program.support_sizes)))
        for part, points in zip(self.structure.parts, parts, strict=True):
            w[:, part.elements] = points
        values = self._compute_values(w)
        return np.hstack(
            [np.empty((n, 0)), *(values[s.name].reshape(n, -1) for s in self.continuous_sites)]
        )

    def log_density(self, continuous: Array, discrete: Array) -> Array:
        return self._density.map(_call_on_row, self.arguments, [continuous, discrete.astype(int)])

    def _compute_values(self, w: Array) -> dict[str, Array]:
        return self.program.density.map(compute_site_values, self.arguments, [w])

    @cached_property
    def _density(self) -> TracedFunction:
        program, groups = self.program, (self.continuous_sites, self.discrete_sites)
        ends = [np.cumsum([0, *(np.prod(s.shape, dtype=int) for s in group)]) for group in groups]

        def density(theta: Any, response: Response, *vectors: Any) -> Any:
            values = dict(response)
            for group, vector, end in zip(groups, vectors, ends, strict=True):
                for k, site in enumerate(group):
                    values[site.name] = vector[end[k] : end[k + 1]].reshape(site.shape)

            def value(site: dict[str, Any]) -> Any:
                if site["type"] == "param":
                    return program.get_parameter(site["name"], theta)
                site_value, step = values.get(site["name"]), get_scan_step(site)
                return site_value if site_value is None or step is None else site_value[step]

            trace = handlers.trace(handlers.substitute(program.call, substitute_fn=value))
            return sum(
                program.compute_terms(site).sum()
                for site in trace.get_trace().values()
                if get_role(site) in ("latent", "observed", "factor")
            )

        return TracedFunction(
            density, *self.arguments, np.zeros(ends[0][-1]), np.zeros(ends[1][-1], int)
        )
