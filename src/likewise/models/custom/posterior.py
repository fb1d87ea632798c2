"""The posterior of a NumPyro model's latents, given the data and the parameters."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from likewise.likelihoods.marginal.integrands import IntegrandBatch
from likewise.likelihoods.marginal.quadrature import QuadratureIntegrals
from likewise.models.custom.blocks.integrand import NumPyroIntegrand, compute_site_values
from likewise.models.custom.blocks.structure import (
    BlockStructure,
    KernelContext,
    compute_block_values,
)
from likewise.models.custom.coordinates.parameter_transform import make_element_names
from likewise.numerics.arrays import Array
from likewise.numerics.reference_distributions import compute_critical_value

_MAX_LISTED_VALUES = 12


def choose_draw_count(size: int) -> int:
    """Return the number of draws to average, for draws of `size` elements."""
    return int(np.clip(2**25 // max(size, 1), 256, 4096))


def sample_latents(
    structure: BlockStructure, context: KernelContext, n: int, rng: np.random.Generator
) -> Array:
    """Draw `n` rows of all the latents.

    Each discrete element is drawn from its marginal, given the continuous latents.
    """
    w = np.zeros((n, len(structure.program.support_sizes)))
    for part in structure.parts:
        blocks = NumPyroIntegrand(structure, context, part)
        w[:, part.elements] = (_resample_nodes if blocks.dim < 3 else _sample_by_mcmc)(
            blocks, n, rng
        )
    if (summation := structure.plan.summation) is not None:
        distinct = w[:256] if structure.parts else w[:1]
        w = distinct[np.arange(n) % len(distinct)]
        uniform = _draw_stratified_uniforms(n, len(summation.elements), rng)
        for k, probabilities in enumerate(_compute_marginals(structure, context, distinct)):
            rows = slice(k, None, len(distinct))
            for total in probabilities.cumsum(axis=0)[:-1]:
                w[rows, summation.elements] += uniform[rows] > total
        w[:, summation.elements] = np.minimum(w[:, summation.elements], summation.support_sizes - 1)
    return w


def _draw_stratified_uniforms(n: int, count: int, rng: np.random.Generator) -> Array:
    shift = 0.5 if n > 1 else rng.random(count)
    return rng.permuted((np.arange(n)[:, None] + np.broadcast_to(shift, count)) / n, axis=0)


def _resample_nodes(blocks: IntegrandBatch, n: int, rng: np.random.Generator) -> Array:
    """Return `n` quadrature nodes for each block, resampled in proportion to their weights."""
    uniform = _draw_stratified_uniforms(n, blocks.count, rng)
    draws, cumulative_weight = np.zeros((n, blocks.count, blocks.dim)), np.zeros(blocks.count)
    for index, points, weights in QuadratureIntegrals(blocks).posterior():
        columns = np.arange(len(index))
        totals = (cumulative_weight[index] + weights.cumsum(axis=0) + 2 * columns).T.ravel()
        nodes = np.searchsorted(totals, uniform[:, index] + 2 * columns) - len(points) * columns
        chosen = points[np.minimum(nodes, len(points) - 1), columns]
        is_unassigned = (uniform[:, index] > cumulative_weight[index])[..., None]
        draws[:, index] = np.where(is_unassigned, chosen, draws[:, index])
        cumulative_weight[index] += weights.sum(axis=0)
    return draws


def _sample_by_mcmc(blocks: IntegrandBatch, n: int, rng: np.random.Generator) -> Array:
    from likewise.likelihoods.marginal.sampling.integrator import Integrator

    integrator = Integrator(blocks, 2e5, rng)
    integrator.advance(np.full(blocks.count, 2.0))
    draws = integrator.sample_posterior(-(-n // integrator.chains)).reshape(
        -1, blocks.count, blocks.dim
    )
    return rng.permutation(draws)[:n]


def _compute_marginals(structure: BlockStructure, context: KernelContext, w: Array) -> Array:
    """Return the probability of each value of each discrete element: (n, values, elements)."""
    return structure.program.density.map(
        _compute_discrete_probabilities, context, [w], 3 * structure.cost
    )


def _compute_discrete_probabilities(
    function: Callable[..., Any], context: KernelContext, w: Any
) -> Any:
    summation: Any = context.plan.summation

    def total(log_mask: Any) -> Any:
        plan = replace(context.plan, summation=replace(summation, log_mask=log_mask))
        return compute_block_values(function, context._replace(plan=plan), w).sum()

    probabilities = jax.grad(total)(summation.log_mask)
    return probabilities.reshape(len(probabilities), -1)[:, summation.cells]


def build_latent_table(
    structure: BlockStructure, context: KernelContext, rng: np.random.Generator
) -> pd.DataFrame:
    """Tabulate posterior means and standard deviations of latents and sites derived from them."""
    program = structure.program
    depends_on_latents = program.density.get_dependence(1).values
    size = sum(shape.size for shape in program.density.shapes.values.values())
    w = sample_latents(structure, context, choose_draw_count(size), rng)
    values = program.density.map(compute_site_values, context[1:], [w])
    frames = []
    for name in sorted(
        filter(depends_on_latents.get, values), key=lambda n: n not in program.sites.latents
    ):
        draws = values[name].reshape(len(w), -1).astype(float)
        mean, se = draws.mean(axis=0), draws.std(axis=0)
        limits = mean + np.outer([-1, 1], compute_critical_value(0.95) * se)
        lower, upper = limits.clip(draws.min(axis=0), draws.max(axis=0))
        frame = pd.DataFrame(
            {"site": name, "estimate": mean, "se": se, "lower": lower, "upper": upper}
        )
        site = program.sites.latents.get(name)
        if site is not None and 0 < site.support_sizes.max() <= _MAX_LISTED_VALUES:
            for value in np.unique(draws):
                frame[f"p({value:g})"] = (draws == value).mean(axis=0)
        frame = frame.set_axis(_make_labels(name, values[name].shape[1:], program.call.data.levels))
        frames.append(
            frame[~site.masked_elements]
            if site and len(site.masked_elements) == len(frame)
            else frame
        )
    return pd.concat(frames)


def _make_labels(name: str, shape: tuple[int, ...], levels: dict[str, list[Any]]) -> list[str]:
    """Return element labels, using a text column's levels if only it matches an axis's length."""
    if not shape:
        return make_element_names(name, shape)
    axes = []
    for length in shape:
        matching = [labels for labels in levels.values() if len(labels) == length]
        axes.append(matching[0] if len(matching) == 1 else range(length))
    return [f"{name}[{','.join(map(str, key))}]" for key in pd.MultiIndex.from_product(axes)]
