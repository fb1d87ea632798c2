"""A pilot fit, which finds the region of the maximum and the scale of each parameter.

Initial values in a user's function are often 0 and 1 whatever the units of the data. The pilot
maximises from them and from other starts, and centres the working coordinates on the result.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from likewise.models.custom.blocks.probing import draw_prior_points
from likewise.models.custom.blocks.structure import ReductionPlan
from likewise.models.custom.coordinates.scaling import build_scaled_transform, evaluate_loglik
from likewise.models.custom.likelihood import LikelihoodSurface
from likewise.models.custom.tracing.checks import check_interior, make_infeasible_start_error
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, maximize, vectorize_objective

#: Above this many operations an evaluation, other starts are tried only if the first fails.
_MULTISTART_MAX_WORK = 2e7


class _LocalMaximum(NamedTuple):
    x: Array
    value: float
    converged: bool


def run_pilot_fit(
    surface: LikelihoodSurface,
    theta: Array,
    fixed_mask: Array,
    typical_values: Array,
    rng: np.random.Generator,
) -> LikelihoodSurface:
    """Return `surface` in coordinates centred and scaled at its maximum.

    `fixed_mask` marks the fixed coordinates, and `typical_values` are candidate parameter values
    derived from the data.
    """
    with np.errstate(all="ignore"):
        unbounded = _use_unbounded_scales(replace(surface, max_doublings=0), theta, fixed_mask)
        pilot = _PilotSearch(replace(unbounded, is_unimodal=True), fixed_mask, typical_values, rng)
        maximum = pilot.search()
        if (
            unbounded.structure.parts
            and not abs(
                evaluate_loglik(unbounded.make_pilot_likelihood(), maximum.x) - maximum.value
            )
            < 1
        ):
            pilot = _PilotSearch(unbounded, fixed_mask, typical_values, rng)
            maximum = pilot.search()
        if not np.isfinite(maximum.value):
            program = surface.structure.program
            centre = draw_prior_points(program, theta, np.zeros(1), rng)[0]
            raise make_infeasible_start_error(program, theta, centre)
        if not maximum.converged and not unbounded.structure.parts:
            check_interior(pilot.likelihood, maximum.x, fixed_mask)
        transform, start = build_scaled_transform(pilot.surface, maximum.x, fixed_mask)
    return replace(surface, transform=transform, start=start)


def _use_unbounded_scales(
    surface: LikelihoodSurface, theta: Array, fixed_mask: Array
) -> LikelihoodSurface:
    """Put bounded parameters on log or logit scales, which tolerate a badly scaled start."""
    lower, upper = surface.transform.limits.T
    is_bounded = np.isfinite(lower) | np.isfinite(upper)
    margin = np.where(fixed_mask, 0, np.minimum((upper - lower) / 10, 0.1))
    theta = np.where(
        theta == lower, lower + margin, np.where(theta == upper, upper - margin, theta)
    )
    scale = np.where(is_bounded, 1.0, np.maximum(np.abs(theta), 1))
    origin = np.where(is_bounded, 0, theta)
    transform = replace(
        surface.transform, origin=origin, basis=np.diag(scale), open_mask=is_bounded & ~fixed_mask
    )
    return surface.with_transform(transform, theta)


class _PilotSearch:
    def __init__(
        self,
        surface: LikelihoodSurface,
        fixed_mask: Array,
        typical_values: Array,
        rng: np.random.Generator,
    ) -> None:
        self.surface, self.fixed_mask, self.typical_values, self.rng = (
            surface,
            fixed_mask,
            typical_values,
            rng,
        )
        self.likelihood, structure = surface.make_pilot_likelihood(), surface.structure
        self.maxima: list[_LocalMaximum] = []
        self.is_inexpensive = (
            structure.program.density.work * structure.cost * len(fixed_mask) < _MULTISTART_MAX_WORK
        )

    def search(self) -> _LocalMaximum:
        structure, start = self.surface.structure, self.surface.start
        if not structure.parts:
            return self._escape_plateaus(self._run_multistart(self.likelihood.evaluate, 6))
        starts, competitors = [start], list[Array]()
        if set(structure.program.continuous_latents) <= set(structure.program.standardised_latents):
            pooled = self._make_pooled_objective()
            maximum = self._run_multistart(pooled, 12)
            starts.append(maximum.x)
            competitors = self._find_competing_maxima(pooled, maximum)
        starts.sort(key=lambda x: -evaluate_loglik(self.likelihood, x))
        best, *maxima = self._maximize(
            self.likelihood.evaluate, np.vstack([starts[0], *competitors]), 40
        )
        best = self._refine(_select_best(best, maxima))
        if not best.converged or structure.plan.summation is not None:
            others = np.vstack([*starts[1:], self._jitter(starts[0], 3)])
            best = _select_best(best, self._maximize(self.likelihood.evaluate, others, 40))
        return self._escape_plateaus(best)

    def _refine(self, maximum: _LocalMaximum) -> _LocalMaximum:
        """Restart with the observed information: quasi-Newton stops early under bad scaling."""
        for _ in range(8 if np.isfinite(maximum.value) else 0):
            information = np.nan_to_num(self.likelihood.compute_information(maximum.x))
            scale = np.sqrt(np.abs(np.diag(information)) + 1e-30)
            eigenvalues, eigenvectors = np.linalg.eigh(information / np.outer(scale, scale))
            guess = (
                (eigenvectors * (abs(eigenvalues) + 1e-6)) @ eigenvectors.T * np.outer(scale, scale)
            )
            previous, maximum = (
                maximum,
                self._maximize(self.likelihood.evaluate, maximum.x[None], 30, guess)[0],
            )
            if maximum.value < previous.value + 0.1:
                break
        return maximum

    def _make_pooled_objective(self) -> Callable[[Array], Evaluation]:
        """Return the log density of the data with each continuous latent at its prior's centre."""
        structure = self.surface.structure
        blocks = np.ones(len(structure.plan.blocks), int)
        blocks[: len(structure.term_units)] = ~structure.program.get_term_mask(
            structure.program.continuous_latents
        )
        split = replace(structure, plan=ReductionPlan(blocks, structure.plan.summation, 2))
        surface = replace(self.surface, structure=split)
        return lambda x: surface.evaluate(x, np.array([0.0, 1.0]))

    def _run_multistart(self, evaluate: Callable[[Array], Evaluation], count: int) -> _LocalMaximum:
        """Maximise from the user's start and `count` others, and from more if the maxima differ."""
        best = self._maximize(evaluate, self.surface.start[None])[0]
        self.maxima.append(best)
        if not (self.is_inexpensive or self.surface.structure.plan.summation) and best.converged:
            return best
        for start_count in (count, 4 * count if self.is_inexpensive else count):
            candidates = self._draw_candidates(best.x, 4 * start_count)
            values = np.array([evaluate(guess).value for guess in candidates])
            promising = candidates[np.argsort(-values)[: start_count // 2]]
            starts = np.vstack([self._jitter(self.surface.start, start_count // 2), promising])
            maxima = self._maximize(evaluate, starts, 50)
            self.maxima += maxima
            matches = [abs(maximum.value - best.value) < 0.01 for maximum in maxima]
            agreed = all(same for same, p in zip(matches, maxima, strict=True) if p.converged)
            best = _select_best(best, maxima)
            if agreed and any(matches):
                break
        return best if best.converged else self._maximize(evaluate, best.x[None])[0]

    def _find_competing_maxima(
        self, evaluate: Callable[[Array], Evaluation], best: _LocalMaximum
    ) -> list[Array]:
        """Return up to two other maxima about as high as `best`, which latents may favour."""
        result = [best.x]
        for maximum in self.maxima:
            if maximum.converged and maximum.value > best.value - 2 and len(result) < 3:
                midpoint_values = [evaluate((maximum.x + x) / 2).value for x in result]
                result += [maximum.x] * (not max(midpoint_values) > maximum.value - 0.1)
        return result[1:]

    def _jitter(self, x: Array, count: int) -> Array:
        return x + ~self.fixed_mask * 0.5 * self.rng.standard_normal((count, len(x)))

    def _draw_candidates(self, best: Array, count: int) -> Array:
        """Draw `count` points at which some parameters take typical values of the data."""
        transform, shape = self.surface.transform, (count, len(best))
        values = self.rng.choice(self.typical_values, shape)
        one_sided = np.isfinite(transform.limits).sum(axis=1) == 1
        candidates = (values - transform.origin) / np.diag(transform.basis)
        candidates = np.where(one_sided, np.log(np.abs(values)), candidates)
        scalar = np.concatenate(
            [
                np.full(segment.stop - segment.start, isinstance(names, tuple))
                for segment, names in transform.segments
            ]
        )
        free = scalar & ~self.fixed_mask & ~np.isfinite(transform.limits).all(axis=1)
        chosen = free & (self.rng.random(shape) < self.rng.uniform(0.3, 1.2, (count, 1)))
        others = np.where(self.rng.random((count, 1)) < 0.5, best, self.surface.start)
        return np.where(chosen & np.isfinite(candidates), candidates, others)

    def _maximize(
        self,
        evaluate: Callable[[Array], Evaluation],
        starts: Array,
        iterations: int = 200,
        guess: Array | None = None,
    ) -> list[_LocalMaximum]:
        result = maximize(
            vectorize_objective(evaluate),
            starts,
            np.where(self.fixed_mask, starts, -np.inf),
            np.where(self.fixed_mask, starts, np.inf),
            tolerance=1e-3,
            max_iterations=iterations,
            max_step=3.0,
            guess=guess,
        )
        values = np.where(np.isnan(result.value), -np.inf, result.value)
        return [
            _LocalMaximum(*maximum)
            for maximum in zip(result.x, values, result.converged, strict=True)
        ]

    def _escape_plateaus(self, best: _LocalMaximum) -> _LocalMaximum:
        """Search past flat regions: on a log scale the gradient vanishes near any bound."""
        for i in np.flatnonzero(self.surface.transform.open_mask & np.isfinite(best.value)):
            steps = np.outer([2, -2], np.arange(len(best.x)) == i)
            changes = [
                abs(evaluate_loglik(self.likelihood, best.x + step) - best.value) for step in steps
            ]
            for step, change in zip(steps, changes, strict=True):
                if change < max(changes) - 1e-10 or change > 0.01:
                    continue
                values = [best.value]
                while len(values) < 20 and values[-1] > max(values) - 0.01:
                    values.append(evaluate_loglik(self.likelihood, best.x + len(values) * step))
                if max(values) > best.value + 1e-3:
                    start = best.x + np.argmax(values) * step
                    best = self._maximize(self.likelihood.evaluate, start[None])[0]
                    break
        return best


def _select_best(best: _LocalMaximum, others: list[_LocalMaximum]) -> _LocalMaximum:
    """Return the best maximum. Ties go to `best`, and a divergent run loses to a converged one."""
    for maximum in others:
        if maximum.converged and not best.converged:
            best = maximum if maximum.value > best.value - _get_divergence_margin(best) else best
        elif maximum.converged == best.converged and maximum.value > best.value + 1e-3:
            best = maximum
    return best


def _get_divergence_margin(maximum: _LocalMaximum) -> float:
    return np.inf if np.abs(maximum.x).max() > 15 else 1e-3
