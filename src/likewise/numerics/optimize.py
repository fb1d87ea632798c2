"""The one optimiser: Newton's method in a box, for a batch of independent problems."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from likewise.numerics.arrays import Array
from likewise.numerics.newton_step import (
    apply_secant_update,
    compute_newton_step,
    make_positive_definite,
)

#: The fraction of the predicted increase that a step must achieve.
_ARMIJO_CONSTANT = 1e-4
#: The relative error taken to be in any value.
_RELATIVE_ROUNDING_ERROR = 1e-13
_MAX_HALVINGS = 30


class Solver(Protocol):
    """A positive definite curvature that is too large or too structured to hold densely."""

    def solve(self, right: Array) -> Array: ...


class Evaluation(NamedTuple):
    """A function at one point, or at a batch of points along the leading axis."""

    value: Array | float
    gradient: Array
    #: Minus the Hessian, or a stand-in for it. With None it is learnt from the gradients.
    curvature: Array | Solver | None = None

    @classmethod
    def make_infeasible(cls, x: Array) -> Evaluation:
        """At a point where the function is not defined, from which a search steps back."""
        return cls(-np.inf, np.zeros(len(x)), np.eye(len(x)))


#: Takes points (n, p) and the indices (n,), ascending, of the problems that they belong to.
type Objective = Callable[[Array, Array], Evaluation]


@dataclass
class Optimum:
    """Where the search for each problem ended."""

    x: Array
    value: Array
    gradient: Array
    #: At `x`: dense for every problem, or the solver from the last evaluation.
    curvature: Array | Solver
    converged: Array
    evaluations: int

    def overwrite(self, other: Optimum, better: Array, rows: Array | None = None) -> None:
        """Take `other`'s results where `better`. `rows` places its problems among these."""
        indices = better if rows is None else rows[better]
        for name in ("x", "value", "gradient", "curvature", "converged"):
            getattr(self, name)[indices] = getattr(other, name)[better]


def maximize(
    objective: Objective,
    start: Array,
    lower: ArrayLike = -np.inf,
    upper: ArrayLike = np.inf,
    *,
    tolerance: float = 1e-6,
    max_iterations: int = 200,
    max_step: float = np.inf,
    secant: bool = False,
    guess: Array | None = None,
) -> Optimum:
    """Maximise each of a batch of functions from `start`, of shape (problems, p).

    A problem has converged when its Newton step is under `tolerance` in the norm of the
    curvature: for a log-likelihood, that many standard errors. Finished problems are not
    evaluated again, and a failure is reported in `converged`, never raised. A value that is not
    finite rejects the point. Equal bounds hold a coordinate fixed.

    `max_step` caps the move of any coordinate; the cap doubles while it binds with success.
    `secant` corrects a stand-in curvature, such as Fisher's, by the changes of gradient near
    the maximum. `guess` starts off a curvature that must be learnt. A `Solver` takes no bounds.
    """
    lower, upper = np.broadcast_to(lower, start.shape), np.broadcast_to(upper, start.shape)
    search = _LineSearch(objective, np.clip(start, lower, upper), lower, upper, max_step, secant)
    converged = np.zeros(len(start), bool)
    with np.errstate(all="ignore"):
        rows = search.initialize(guess)
        for iteration in range(max_iterations + 1):
            if not len(rows):
                break
            step, decrement = search.compute_direction(rows)
            done = decrement <= tolerance**2
            converged[rows[done]] = True
            is_running = decrement > tolerance**2
            if iteration == max_iterations or not is_running.any():
                break
            rows, step, decrement = rows[is_running], step[is_running], decrement[is_running]
            moved = search.backtrack(rows, step, decrement)
            # A predicted increase below the rounding error of the value counts as convergence.
            floor = np.maximum(
                max(tolerance, 1e-7), 100 * _RELATIVE_ROUNDING_ERROR * np.abs(search.value[rows])
            )
            converged[rows[~moved & (decrement < floor)]] = True
            rows = rows[moved]
    return Optimum(
        search.x, search.value, search.gradient, search.curvature, converged, search.evaluations
    )


def vectorize_objective(function: Callable[[Array], Evaluation]) -> Objective:
    """Return a batched objective from a function of one point, with a dense curvature or none."""
    return lambda points, rows: stack_evaluations([function(point) for point in points])


def vectorize_indexed_objective(function: Callable[[Array, int], Evaluation]) -> Objective:
    """Return a batched objective from a function of one point and the index of its problem."""
    return lambda points, rows: stack_evaluations(list(map(function, points, rows, strict=True)))


def stack_evaluations(results: list[Evaluation]) -> Evaluation:
    """Evaluations at single points, as one batch."""
    values, gradients, curvatures = zip(*results, strict=True)
    if all(curvature is None for curvature in curvatures):
        return Evaluation(np.array(values, float), np.array(gradients, float))
    rejected = np.full((len(gradients[0]),) * 2, np.nan)
    dense = [rejected if curvature is None else curvature for curvature in curvatures]
    return Evaluation(np.array(values, float), np.array(gradients, float), np.array(dense))


class _LineSearch:
    """The current point of every problem, and the line search that moves them."""

    def __init__(
        self, objective: Objective, x: Array, lower: Array, upper: Array, cap: float, secant: bool
    ) -> None:
        self.objective, self.lower, self.upper, self.secant = objective, lower, upper, secant
        self.x = np.array(x, float)
        self.is_bounded = bool(np.isfinite(lower).any() or np.isfinite(upper).any())
        self.step_limit = np.full(len(x), float(cap))
        self.evaluations = 0

    def initialize(self, guess: Array | None) -> Array:
        count, size = self.x.shape
        value, gradient, curvature = self._evaluate(self.x.copy(), np.arange(count))
        self.value, self.gradient = np.array(value, float), np.array(gradient, float)
        self.curvature: Array | Solver
        if curvature is None and guess is not None:
            self.curvature = np.tile(guess, (count, 1, 1))
        elif curvature is None:
            steepest = np.maximum(np.abs(self.gradient).max(axis=1, initial=0), 1e-3)
            self.curvature = steepest[:, None, None] * np.eye(size)
        elif isinstance(curvature, np.ndarray):
            self.curvature = np.array(curvature, float)
        else:
            self.curvature = curvature
            self.steps = curvature.solve(self.gradient)
        return np.flatnonzero(np.isfinite(self.value))

    def compute_direction(self, rows: Array) -> tuple[Array, Array]:
        """Return the Newton step, and twice its predicted increase."""
        gradient = self.gradient[rows]
        if not isinstance(self.curvature, np.ndarray):
            step = self.steps[rows]
        elif self.is_bounded:
            step_bounds = self.lower[rows] - self.x[rows], self.upper[rows] - self.x[rows]
            step = compute_newton_step(gradient, self.curvature[rows], step_bounds)
        else:
            step = compute_newton_step(gradient, self.curvature[rows])
        return step, np.einsum("ij,ij->i", gradient, step)

    def backtrack(self, rows: Array, step: Array, decrement: Array) -> Array:
        """Backtrack along each step until the value increases. Return which problems moved."""
        length = np.minimum(1, self.step_limit[rows] / np.abs(step).max(axis=1))
        self.step_limit[rows[length < 1]] *= 2
        moved = np.zeros(len(rows), bool)
        pending = np.arange(len(rows))
        for _ in range(_MAX_HALVINGS):
            indices = rows[pending]
            trial = self.x[indices] + length[pending, None] * step[pending]
            if self.is_bounded:
                trial = _snap_to_bounds(trial, self.lower[indices], self.upper[indices])
            result = self._evaluate(trial, indices)
            gain, predicted_gain = (
                result.value - self.value[indices],
                length[pending] * decrement[pending],
            )
            noise = _RELATIVE_ROUNDING_ERROR * (1 + np.abs(self.value[indices]))
            # Below the rounding of the value, only the slope can tell that a step helped.
            slope = np.einsum("ij,ij->i", result.gradient, step[pending])
            flattened = (gain >= -10 * noise) & (np.abs(slope) < 0.9 * decrement[pending])
            is_accepted = (gain > _ARMIJO_CONSTANT * predicted_gain) | flattened
            is_accepted &= np.isfinite(result.value) & np.isfinite(slope)
            self._accept(indices, trial, result, is_accepted)
            moved[pending[is_accepted]] = True
            shrink = np.nan_to_num(0.5 * predicted_gain / (predicted_gain - gain), nan=0.25)
            length[pending] *= np.clip(shrink, 0.1, 0.5)
            pending = pending[~is_accepted & (predicted_gain > noise)]
            if not len(pending):
                break
            self.step_limit[rows[pending]] = np.where(
                np.isfinite(self.step_limit[rows[pending]]),
                np.minimum(
                    self.step_limit[rows[pending]],
                    4 * length[pending] * np.abs(step[pending]).max(axis=1),
                ),
                np.inf,
            )
        return moved

    def _accept(self, rows: Array, trial: Array, result: Evaluation, is_accepted: Array) -> None:
        if not is_accepted.any():
            return
        keep = slice(None) if is_accepted.all() else is_accepted
        indices, gradient, curvature = rows[keep], result.gradient[keep], result.curvature
        if not isinstance(self.curvature, np.ndarray):
            assert curvature is not None
            assert not isinstance(curvature, np.ndarray)
            self.curvature = curvature
            self.steps[indices] = curvature.solve(result.gradient)[keep]
        elif curvature is None or self.secant:
            move, change = trial[keep] - self.x[indices], self.gradient[indices] - gradient
            known = (
                self.curvature[indices]
                if curvature is None
                else make_positive_definite(self.curvature[indices])
            )
            updated = apply_secant_update(known, move, change)
            if curvature is not None:
                # Over more than a standard error the curvature itself changes: start afresh.
                distance = np.einsum("ij,ij->i", move, change)
                near = (distance > 0) & (distance < 1)
                updated = np.where(near[:, None, None], updated, np.asarray(curvature)[keep])
            self.curvature[indices] = updated
        else:
            self.curvature[indices] = np.asarray(curvature)[keep]
        self.x[indices], self.value[indices] = trial[keep], np.asarray(result.value)[keep]
        self.gradient[indices] = gradient

    def _evaluate(self, points: Array, rows: Array) -> Evaluation:
        self.evaluations += 1
        return self.objective(points, rows)


def _snap_to_bounds(x: Array, lower: Array, upper: Array) -> Array:
    """Land exactly on a bound that a step reaches up to rounding."""
    return np.where(x <= lower + 1e-14, lower, np.where(x >= upper - 1e-14, upper, x))
