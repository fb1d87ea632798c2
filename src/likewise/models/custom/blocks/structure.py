"""The independent blocks of a model: detected once, and verified at each new point."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp

from likewise.errors import ModelError, TooLargeError, format_truncated_list
from likewise.models.custom.blocks.dependence import Links, label_components
from likewise.models.custom.blocks.discrete import Summation, plan_summation
from likewise.models.custom.blocks.probing import (
    compute_flat_terms,
    draw_prior_points,
    find_counterexample,
    find_verified_links,
)
from likewise.models.custom.tracing.program import Program, Response
from likewise.models.custom.tracing.sites import UNBOUNDED, format_improper_prior_message
from likewise.numerics.arrays import Array

#: The initial and the maximum length of a sum over a count with no upper bound.
_INITIAL_TRUNCATION, _MAX_TRUNCATION = 32, 2**15


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ReductionPlan:
    """The reduction of the log-density terms to one sum for each block."""

    #: The block of each term, and then of each chain of discrete latents.
    blocks: Array
    summation: Summation | None
    block_count: int = field(metadata={"static": True})

    def merge_blocks(self) -> ReductionPlan:
        return ReductionPlan(self.blocks[:0], self.summation, 1)


class KernelContext(NamedTuple):
    """The arguments of a compiled kernel other than the latents."""

    plan: ReductionPlan
    theta: Array
    response: Response


class BlockGroup(NamedTuple):
    """Blocks of one size: their numbers (count,) and their continuous elements (count, dim)."""

    blocks: Array
    elements: Array

    def take(self, index: Array) -> BlockGroup:
        return BlockGroup(self.blocks[index], self.elements[index])


def compute_block_values(function: Callable[..., Any], context: KernelContext, w: Any) -> Any:
    """Return the log density of each block, with its discrete latents summed out."""
    plan = context.plan
    if plan.summation is None:
        terms = compute_flat_terms(function, context[1:], w)
    else:
        sums, terms = plan.summation(
            lambda point: compute_flat_terms(function, context[1:], point), w
        )
        terms = jnp.concatenate([terms, sums])
    return (
        terms.sum()[None]
        if plan.block_count == 1
        else jax.ops.segment_sum(terms, plan.blocks, plan.block_count)
    )


@dataclass(frozen=True)
class BlockStructure:
    """A program's independent blocks, and the plan by which one run evaluates them all."""

    program: Program
    #: None if every term may depend on every latent.
    links: Links | None
    plan: ReductionPlan
    #: The blocks that have continuous latents. The others need no integral.
    parts: list[BlockGroup]
    #: The number of values summed for each discrete latent that has no upper bound.
    truncation: int

    @cached_property
    def term_units(self) -> Array:
        return _assign_term_units(self.program)

    @cached_property
    def closed_form_blocks(self) -> Array:
        integrated = np.concatenate([np.empty(0, int), *(part.blocks for part in self.parts)])
        return np.setdiff1d(np.arange(self.plan.block_count), integrated)

    def values(self, context: KernelContext, w: Array) -> Array:
        return self.program.density.map(compute_block_values, context, [w], self.cost)

    @property
    def cost(self) -> int:
        return int(np.prod(self.plan.summation.radices)) if self.plan.summation else 1

    def is_valid_at(self, theta: Array, response: Response) -> bool:
        return not self.is_contradicted(theta) and self._is_truncation_sufficient(theta, response)

    def extend_truncation(
        self, theta: Array, response: Response, doublings: int = 4
    ) -> BlockStructure:
        """Return this structure with its truncation doubled until it suffices at `theta`.

        It is doubled at most `doublings` times.
        """
        if (
            not doublings
            or self.truncation >= _MAX_TRUNCATION
            or self._is_truncation_sufficient(theta, response)
        ):
            return self
        return self._doubled.extend_truncation(theta, response, doublings - 1)

    @cached_property
    def _doubled(self) -> BlockStructure:
        return _build_structure(self.program, self.links, 2 * self.truncation)

    def is_contradicted(self, theta: Array) -> bool:
        if self.links is None or (self.plan.block_count == 1 and self.plan.summation is None):
            return False
        return find_counterexample(self.program, self.links, theta) is not None

    def _is_truncation_sufficient(self, theta: Array, response: Response) -> bool:
        """Return whether the upper half of each truncated sum is negligible."""
        summation = self.plan.summation
        if summation is None or not self.program.has_unbounded_latents:
            return True
        unbounded = self.program.support_sizes[summation.elements] == UNBOUNDED
        halved = summation.truncate(
            np.where(unbounded, self.truncation // 2, summation.support_sizes)
        )
        draws = np.ones(256 if self.parts else 1)
        points = draw_prior_points(self.program, theta, draws, np.random.default_rng(2))
        full, half = (
            logsumexp(self.values(KernelContext(plan, theta, response), points), axis=0)
            for plan in (self.plan, replace(self.plan, summation=halved))
        )
        if np.isneginf(full).any():
            return self.truncation >= 1024
        return not (full - half > 1e-6).any()


def find_structure(program: Program, thetas: list[Array], response: Response) -> BlockStructure:
    """Detect blocks that are valid at all `thetas`, with a truncation that suits the first."""
    structure = _build_structure(program, find_verified_links(program, thetas), _INITIAL_TRUNCATION)
    structure = structure.extend_truncation(thetas[0], response, 16)
    if structure.truncation >= _MAX_TRUNCATION and not structure._is_truncation_sufficient(
        thetas[0], response
    ):
        raise TooLargeError(
            f"The sum over {_format_discrete_names(program)} has not converged after "
            f"{_MAX_TRUNCATION:,} values. Use a continuous latent, or one with a lighter tail."
        )
    return structure


def _assign_term_units(program: Program) -> Array:
    """Return each term's data row, or a unique index beyond the rows if it has none."""
    rows = program.row_count
    units, end = [], rows
    for terms in program.density.shapes.terms.values():
        shape, size = terms.shape, terms.size
        if shape and shape[0] == rows:
            units.append(np.repeat(np.arange(rows), size // rows))
        else:
            units.append(end + np.arange(size))
            end += size
    return np.concatenate(units)


def _build_structure(program: Program, links: Links | None, truncation: int) -> BlockStructure:
    units = _assign_term_units(program)
    terms, size = len(units), len(program.support_sizes)
    counts = np.where(program.support_sizes == UNBOUNDED, truncation, program.support_sizes)
    # A star graph has the same connectivity as links from every term to every element.
    effective_links = links or Links(
        np.concatenate([np.arange(terms), np.zeros(size, int)]),
        np.concatenate([np.full(terms, np.argmax(counts)), np.arange(size)]),
    )
    used = ~program.masked_elements
    used[effective_links.elements] = True
    _check_proper(program, used)
    counts = np.where(used, counts, 0)
    continuous = np.flatnonzero(used & (counts == 0))
    term_labels, labels = (
        label_components(effective_links, terms, size) if size else (units, units[:0])
    )
    is_unlinked = np.ones(terms, bool)
    is_unlinked[effective_links.terms] = False
    term_labels = np.where(
        is_unlinked, terms + size + (0 if len(continuous) else units), term_labels
    )
    distinct = np.unique(np.concatenate([labels[used], term_labels]))
    blocks, summation, chain_blocks = np.searchsorted(distinct, labels), None, labels[:0]
    if counts.any():
        summation = plan_summation(effective_links, terms, counts, _format_discrete_names(program))
        chain_blocks = np.zeros(summation.log_mask.shape[-1], int)
        chain_blocks[summation.chains] = blocks[summation.elements]
    targets = np.concatenate([np.searchsorted(distinct, term_labels), chain_blocks])
    plan = ReductionPlan(targets, summation, len(distinct))
    continuous = continuous[np.argsort(blocks[continuous], kind="stable")]
    dims = np.bincount(blocks[continuous])[blocks[continuous]]
    members = [continuous[dims == dim].reshape(-1, dim) for dim in np.unique(dims)]
    return BlockStructure(
        program, links, plan, [BlockGroup(blocks[m[:, 0]], m) for m in members], truncation
    )


def _check_proper(program: Program, used: Array) -> None:
    """Reject a used latent with a masked prior, unless it imputes a missing observation."""
    if all(site.is_replaceable for site in program.sites.observed.values()):
        for name, site in program.sites.latents.items():
            if (used[site.coordinate_slice] & site.masked_elements).any():
                raise ModelError(format_improper_prior_message(name))


def _format_discrete_names(program: Program) -> str:
    names = [repr(name) for name, site in program.sites.latents.items() if site.support_sizes.any()]
    return format_truncated_list(names, 3)
