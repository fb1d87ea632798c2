"""The points at which a NumPyro model is probed for links between its terms and its latents."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from likewise.models.custom.blocks.dependence import (
    Links,
    Probe,
    find_links,
    has_missing_links,
    label_components,
)
from likewise.models.custom.tracing.program import Program, Response
from likewise.models.custom.tracing.sites import UNBOUNDED
from likewise.numerics.arrays import Array

#: The absolute value of each standardised latent at the extreme probes.
_EXTREME_Z = 6.0


def compute_flat_terms(
    function: Callable[..., Any], arguments: tuple[Any, Response], w: Any
) -> Any:
    """Return every term of the log density as one vector. A kernel for `TracedFunction`."""
    theta, response = arguments
    return jnp.concatenate([terms.ravel() for terms in function(theta, w, response).terms.values()])


def _apply_prior_map(
    function: Callable[..., Any], arguments: tuple[Any, Response], noise: Any
) -> Any:
    return function(arguments[0], noise, arguments[1])


def draw_prior_points(
    program: Program, theta: Array, scales: Array, rng: np.random.Generator
) -> Array:
    """Draw a row of latents for each of `scales`, which are relative to the prior's scale."""
    counts = program.support_sizes
    noise = scales[:, None] * rng.standard_normal((len(scales), len(counts)))
    if counts.any():
        upper_bounds = 2 ** rng.integers(1, 16, (len(scales), 1))
        ranks = rng.integers(
            np.where(counts == UNBOUNDED, upper_bounds, counts.clip(1)), size=noise.shape
        )
        noise = np.where(counts != 0, ranks, noise)
    return _transform_noise(program, theta, noise)


def _transform_noise(program: Program, theta: Array, noise: Array) -> Array:
    if set(program.continuous_latents) <= set(program.standardised_latents):
        return noise
    mapped = program.prior.map(_apply_prior_map, (theta, program.response), [noise])
    return np.where(np.isfinite(mapped), mapped, noise)


def perturb_parameters(theta: Array, limits: Array) -> Array:
    """Return parameters near `theta`: a zero or a tie between them can hide a link."""
    step = 0.1 * np.cos(np.arange(len(theta))) * np.where(abs(theta) < 1e-8, 1, theta)
    inside = [(limits[:, 0] < theta + s) & (theta + s < limits[:, 1]) for s in (step, -step)]
    return theta + np.select(inside, [step, -step])


def find_verified_links(program: Program, thetas: list[Array]) -> Links | None:
    """Return links that pass a check at new points, or None to link every term to every latent."""
    if not len(program.support_sizes):
        return Links(*np.empty((2, 0), int))
    rng, theta = np.random.default_rng(0), thetas[0]
    probes, never_finite = _select_finite_probes(program, thetas, rng)
    probes += _make_edge_case_probes(program, theta, probes[-1])
    for extra_count in (8, 32, 0):
        links = find_links(probes, np.arange(len(never_finite)), never_finite, rng)
        if (
            links is None
            or (nan_links := _find_links_by_nan(program, links, probes[0], rng)) is None
        ):
            return None
        links = (
            links
            | nan_links
            | _extend_scalar_links(program, links | nan_links)
            | _get_prior_links(program)
        )
        if (failing_probe := find_counterexample(program, links, theta)) is None:
            return links
        probes.append(failing_probe)
        for probe in _draw_random_probes(
            program, theta, np.resize([1.0, 3.0], extra_count + 1), rng
        ):
            is_unperturbed = (program.support_sizes != 0) & (rng.random(len(probe.base)) < 0.5)
            probes.append(
                probe._replace(perturbed=np.where(is_unperturbed, probe.base, probe.perturbed))
            )
    return None


def find_counterexample(program: Program, links: Links, theta: Array) -> Probe | None:
    """Return a probe at which a term changes with an unlinked latent, or None."""
    rng, size = np.random.default_rng(1), len(program.support_sizes)
    if not size:
        return None
    labels = label_components(links, len(program.observed_term_mask), size)[1]
    for probe in _draw_random_probes(program, theta, np.array([0.3, 1, 1, 3, 10]), rng):
        halves = (rng.random((4, labels.max() + 1)) < 0.5)[:, labels]
        scattered = rng.random((3, size)) < np.array([[0.5], [0.25], [0.1]])
        if has_missing_links(probe, links, np.vstack([halves, ~halves, scattered])):
            return probe
    return None


def _evaluate_terms(program: Program, theta: Array, w: Array) -> Array:
    return program.density.map(compute_flat_terms, (theta, program.response), [w])


def _draw_random_probes(
    program: Program, theta: Array, scales: Array, rng: np.random.Generator
) -> list[Probe]:
    points = draw_prior_points(program, theta, np.repeat(scales, 2), rng)
    bases, others, counts = points[::2], points[1::2], program.support_sizes
    following = np.where(counts > 0, (bases + 1) % counts.clip(1), bases + 1)
    others = np.where((counts != 0) & (others == bases), following, others)
    return [
        Probe(partial(_evaluate_terms, program, theta), *pair)
        for pair in zip(bases, others, strict=True)
    ]


def _select_finite_probes(
    program: Program, thetas: list[Array], rng: np.random.Generator
) -> tuple[list[Probe], Array]:
    """Return a few probes at one of which each term is finite, and the mask of exceptions."""
    chosen: list[Probe] = []
    finite_counts: Any = 0
    for scales in (np.array([1.0]), np.array([1.0]), np.tile([1.0, 0.3, 0.01, 3.0], 8)):
        for probe in (
            p for theta in thetas for p in _draw_random_probes(program, theta, scales, rng)
        ):
            finite = np.isfinite(probe.evaluate_terms(probe.base[None])[0])
            if len(chosen) < max(2, len(thetas)) or (finite & (finite_counts < 2)).any():
                chosen.append(probe)
                finite_counts = finite_counts + finite
        if np.min(finite_counts) >= 2:
            break
    return chosen, finite_counts == 0


def _make_edge_case_probes(program: Program, theta: Array, reference: Probe) -> list[Probe]:
    """Return probes for links that random points can miss.

    A move from one extreme to the other crosses every threshold. Neighbours in a chain are
    perturbed separately, since flipping both may change nothing. Each value of a category is tried
    in turn.
    """
    counts, terms = program.support_sizes, partial(_evaluate_terms, program, theta)
    extremes = [
        np.where(counts, 0, -_EXTREME_Z),
        np.where(counts, np.where(counts > 0, counts - 1, 999), _EXTREME_Z),
    ]
    probes = [Probe(terms, *_transform_noise(program, theta, np.array(extremes)))]
    for third in range(3 * counts.any()):
        mask = (counts != 0) & (np.arange(len(counts)) % 3 == third)
        probes.append(
            reference._replace(perturbed=np.where(mask, reference.perturbed, reference.base))
        )
    for rank in range(1, min(counts.max(), 32)) if counts.max() > 2 else ():
        pair = (np.where(counts > 0, np.minimum(r, counts - 1), reference.base) for r in (0, rank))
        probes.append(Probe(terms, *pair))
    return probes


def _find_links_by_nan(
    program: Program, links: Links, reference: Probe, rng: np.random.Generator
) -> Links | None:
    """Find links by NaN propagation, for terms that no continuous latent changed.

    A narrow peak depends on its latent position even where it has underflowed to zero.
    """
    is_continuous = program.support_sizes == 0
    nan_probe = reference._replace(perturbed=np.where(is_continuous, np.nan, reference.base))
    is_undetected = nan_probe.find_changed_terms(is_continuous[None])[0]
    is_undetected[links.terms[is_continuous[links.elements]]] = False
    if not is_undetected.any():
        return Links(*np.empty((2, 0), int))
    return find_links(
        [nan_probe], np.flatnonzero(is_undetected), np.zeros(len(is_undetected), bool), rng
    )


def _extend_scalar_links(program: Program, links: Links) -> Links:
    """Link a scalar that affects some terms of a site, such as a change point, to all of them."""
    indices = [
        s.coordinate_slice.start
        for s in program.sites.latents.values()
        if len(s.support_sizes) == 1
    ]
    scalar = np.isin(links.elements, indices)
    result = Links(*np.empty((2, 0), int))
    for terms in program.term_ranges.values():
        within = scalar & (terms.start <= links.terms) & (links.terms < terms.stop)
        if len(elements := np.unique(links.elements[within])) <= 4:
            result |= Links(np.repeat(terms, len(elements)), np.tile(elements, len(terms)))
    return result


def _get_prior_links(program: Program) -> Links:
    """Link each discrete element to its prior term, which probes miss if the prior is uniform."""
    result = Links(*np.empty((2, 0), int))
    for name, site in program.sites.latents.items():
        if site.support_sizes.any() and len(terms := program.term_ranges[name]) == len(
            site.support_sizes
        ):
            unmasked = np.flatnonzero(~site.masked_elements)
            result |= Links(terms.start + unmasked, site.coordinate_slice.start + unmasked)
    return result
