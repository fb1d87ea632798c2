"""Detection of the dependence of log-density terms on latents, by perturbing the latents."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from likewise.numerics.arrays import Array

_MAX_LINKS = 20_000_000
#: The number of parts into which each segment of elements is split at each level.
_BRANCHING_FACTOR = 8
_MAX_COLOURS = 128


class Links(NamedTuple):
    """Pairs of a term and a latent element that it may depend on."""

    terms: Array
    elements: Array

    def __or__(self, other: Links) -> Links:
        return Links(*map(np.concatenate, zip(self, other, strict=True)))


class Probe(NamedTuple):
    """A base and a perturbed point, and a function from rows of points to their terms."""

    evaluate_terms: Callable[[Array], Array]
    base: Array
    perturbed: Array

    def find_changed_terms(self, masks: Array) -> Array:
        """Return which terms change (n, terms) when each row of `masks` is perturbed."""
        values = self.evaluate_terms(
            np.vstack([self.base, np.where(masks, self.perturbed, self.base)])
        )
        before, after = values[0], values[1:]
        with np.errstate(invalid="ignore"):
            close = np.abs(after - before) <= 1e-12 * (1 + np.minimum(abs(before), abs(after)))
        return ~(close | (after == before) | (np.isnan(after) & np.isnan(before)))


def find_links(
    probes: Sequence[Probe], terms: Array, never_finite: Array, rng: np.random.Generator
) -> Links | None:
    """Return the links of `terms` that any probe detects, or None if there are too many.

    This is group testing. Segments of elements are split level by level, and many are perturbed at
    once: an unchanged term depends on none of them. The cost is logarithmic in the number of
    elements. The terms marked in `never_finite` are linked to every element.
    """
    size = len(probes[0].base)
    width = _BRANCHING_FACTOR ** int(np.ceil(np.log(size) / np.log(_BRANCHING_FACTOR)))
    segments = np.zeros(len(terms), int)
    while True:
        if len(terms) * _BRANCHING_FACTOR > _MAX_LINKS:
            return None
        width = max(1, width // _BRANCHING_FACTOR)
        count = -(-size // width)
        terms = np.repeat(terms, _BRANCHING_FACTOR)
        segments = (_BRANCHING_FACTOR * segments[:, None] + np.arange(_BRANCHING_FACTOR)).ravel()
        terms, segments = terms[segments < count], segments[segments < count]
        colours, stalled_rounds = _BRANCHING_FACTOR, 0
        colour = np.arange(count) % colours
        while stalled_rounds < 3:
            kept = never_finite[terms]
            for colour_batch in np.array_split(
                np.arange(colours), max(1, colours // _BRANCHING_FACTOR)
            ):
                masks = colour[np.arange(size) // width] == colour_batch[:, None]
                changed = np.logical_or.reduce(
                    [probe.find_changed_terms(masks) for probe in probes]
                )
                batch_index = colour[segments] - colour_batch[0]
                tested = np.flatnonzero((batch_index >= 0) & (batch_index < len(colour_batch)))
                kept[tested] |= changed[batch_index[tested], terms[tested]]
            stalled_rounds = stalled_rounds + 1 if kept.all() else 0
            terms, segments = terms[kept], segments[kept]
            degree = int(np.bincount(terms, minlength=1).max())
            if degree <= 1 or colours >= count or degree > _MAX_COLOURS:
                break
            colours = min(count, _MAX_COLOURS, max(_BRANCHING_FACTOR, 2 * degree))
            colour = rng.permutation(count) % colours
        if width == 1:
            return Links(terms, segments)


def has_missing_links(probe: Probe, links: Links, masks: Array) -> bool:
    """Return whether perturbing the elements in a row of `masks` changes an unlinked term."""
    changed = probe.find_changed_terms(masks)
    rows, link = np.nonzero(masks[:, links.elements])
    changed[rows, links.terms[link]] = False
    return bool(changed.any())


def label_components(links: Links, terms: int, elements: int) -> tuple[Array, Array]:
    """Return the connected-component label of each term and of each element."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = np.ones(len(links.terms), bool), (links.terms, terms + links.elements)
    _, labels = connected_components(coo_array(edges, (terms + elements,) * 2), directed=False)
    return labels[:terms], labels[terms:]
