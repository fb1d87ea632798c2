"""Exact sums over discrete latents, by variable elimination along each connected chain.

The elements of a chain are arranged in rounds of `span` positions, so that the elements of any term
are less than `span` apart. Elements at the same position in their rounds never share a term, so one
run of the model evaluates a value for all of them, in every chain. A mixture has a span of one and
a hidden Markov model a span of two; a small dense graph is one round, which is plain enumeration.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from likewise.errors import TooLargeError
from likewise.models.custom.blocks.dependence import Links, label_components
from likewise.numerics.arrays import Array

#: A finite substitute for log(0), whose derivatives would be NaN.
LOG_ZERO = -1e200
_MAX_CELLS = 50_000_000


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Summation:
    """The layout of the discrete latents. Calling it sums them out."""

    #: Where each discrete element is among the latents, its count of values, and its cell.
    elements: Array
    support_sizes: Array
    cells: Array
    #: The cell at which each term is added: that of the last element that it depends on.
    #: Terms that depend on none are past the end.
    term_cells: Array
    #: Added for each value in each cell (value, round, position, chain): 0 if the value exists.
    log_mask: Array
    radices: tuple[int, ...] = field(metadata={"static": True})

    @property
    def chains(self) -> Array:
        return self.cells % self.log_mask.shape[-1]

    def truncate(self, counts: Array) -> Summation:
        """Return the sum restricted to the first `counts` values of each element."""
        sizes = np.ones(self.log_mask[0].size, int)
        sizes[self.cells] = counts
        exists = np.arange(len(self.log_mask))[:, None] < sizes
        return replace(self, log_mask=np.where(exists, 0, LOG_ZERO).reshape(self.log_mask.shape))

    def __call__(self, evaluate_terms: Callable[[Any], Any], w: Any) -> tuple[Any, Any]:
        """Return the log of each chain's sum, and the terms with those in a chain set to zero."""
        rounds, span, chains = shape = self.log_mask.shape[1:]
        assignments = jnp.indices(self.radices).reshape(span, -1).T
        ranks = jnp.minimum(assignments[:, self.cells // chains % span], self.support_sizes - 1)
        terms = jax.vmap(lambda r: evaluate_terms(w.at[self.elements].set(r.astype(float))))(ranks)
        floored = jnp.where(terms < LOG_ZERO, LOG_ZERO, terms)
        tables = jax.ops.segment_sum(floored.T, self.term_cells, prod(shape)).T.reshape(-1, *shape)
        tables += self.log_mask[assignments, :, jnp.arange(span)].transpose(0, 2, 1, 3)

        def advance(message: Any, table: Any) -> tuple[Any, None]:
            for offset in range(span):
                message = jax.nn.logsumexp(message, offset, keepdims=True)
                message += table[:, offset].reshape(*self.radices, chains)
            return message, None

        total = tables[:, 0].sum(1)
        if rounds > 1:
            total = total.reshape(*self.radices, chains)
            total, _ = jax.lax.scan(advance, total, jnp.moveaxis(tables[:, 1:], 1, 0))
        sums = jax.nn.logsumexp(total.reshape(-1, chains), 0)
        outside = jnp.where(self.term_cells < prod(shape), 0.0, terms[0])
        return jnp.where(sums < LOG_ZERO / 2, -np.inf, sums), outside


def plan_summation(links: Links, terms: int, counts: Array, names: str) -> Summation:
    """Build the layout for the elements whose entry of `counts` is not zero."""
    elements = np.flatnonzero(counts)
    discrete = counts[links.elements] > 0
    links = Links(links.terms[discrete], np.searchsorted(elements, links.elements[discrete]))
    counts = counts[elements]
    chain = np.unique(label_components(links, terms, len(elements))[1], return_inverse=True)[1]
    edges = np.ones(len(links.terms), bool), (links.terms, terms + links.elements)
    graph = coo_array(edges, (terms + len(elements),) * 2)
    banded = np.argsort(reverse_cuthill_mckee((graph + graph.T).tocsr(), symmetric_mode=True))
    position, last, span = min(
        (
            _compute_chain_positions(chain, order, links, terms)
            for order in (elements, banded[terms:])
        ),
        key=lambda layout: layout[2],
    )
    radices = [int(counts[position % span == offset].max()) for offset in range(span)]
    shape = int(position.max()) // span + 1, span, int(chain.max()) + 1
    if prod(radices) * max(terms, prod(shape)) > _MAX_CELLS:
        raise TooLargeError(
            f"Summing out {names} would take about 10^{np.log10(radices).sum():.0f} runs of the "
            f"model, with {span} values enumerated jointly. Sum them out in the model itself, "
            "or make them depend on each other less."
        )
    term_cells = np.full(terms, prod(shape))
    term_cells[links.terms] = last[links.terms] * shape[2] + chain[links.elements]
    cells, log_mask = position * shape[2] + chain, np.empty((max(radices), *shape))
    return Summation(elements, counts, cells, term_cells, log_mask, (*radices,)).truncate(counts)


def _compute_chain_positions(
    chain: Array, order: Array, links: Links, terms: int
) -> tuple[Array, Array, int]:
    """Return each element's position in its chain, each term's last position, and the span."""
    ranked = np.lexsort((order, chain))
    position = np.empty_like(chain)
    position[ranked] = np.arange(len(chain)) - np.searchsorted(chain[ranked], chain[ranked])
    first, last = np.full(terms, len(chain)), np.zeros(terms, int)
    np.minimum.at(first, links.terms, position[links.elements])
    np.maximum.at(last, links.terms, position[links.elements])
    return position, last, int((last - first).max(initial=0)) + 1
