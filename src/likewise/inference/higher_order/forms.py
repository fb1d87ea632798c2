"""Selection of the form of r* for a fit, and the checks that r* is defined."""

from collections.abc import Callable
from typing import Any, Literal, NoReturn

import numpy as np

from likewise.errors import ModelError, NotApplicableError, TooLargeError, check_choice
from likewise.inference.description import ModelDescription
from likewise.inference.fitted import FitState
from likewise.inference.higher_order.canonical import (
    JACKKNIFE_GROUP_COUNT,
    SKOVGAARD_EXACT_FORM,
    CanonicalParameter,
    DirectionalCanonical,
    IdentityCanonical,
    SimulatedCanonical,
)
from likewise.inference.higher_order.gaussian_model import GaussianCanonicalParameter
from likewise.inference.quantities import evaluate_user_function
from likewise.numerics.arrays import Array
from likewise.numerics.differences import approximate_jacobian
from likewise.numerics.parallel import make_rng

Form = Literal["auto", "skovgaard", "canonical"]
#: Takes the parameters by name and the response. Its distribution must be parameter-free.
Pivot = Callable[[Any, Array], Any]

_MAX_DEPENDENT_PIVOT_SIZE = 2000
_MAX_SIMULATED_VALUES = 50_000_000


def raise_rstar_undefined(reason: str) -> NoReturn:
    """Raise NotApplicableError for r*. `reason` is a complete sentence."""
    raise NotApplicableError(f'r* does not apply: {reason} Use method="bootstrap".')


def require_regular_fit(fit: FitState) -> FitState:
    """Return the ML fit, or raise NotApplicableError if higher-order theory does not apply."""
    fit = fit.ml_fit if fit.estimates.kind == "restricted" else fit
    if fit.estimates.kind not in ("full", "partial") or fit.get_statistics([]).is_corrected:
        raise NotApplicableError(
            "Higher-order inference needs a full likelihood, and not a composite, weighted or "
            "empirical one or sandwich errors. Use the default method, which is corrected for that."
        )
    if not fit.df:
        raise NotApplicableError("This fit estimates nothing, so it has nothing to correct.")
    messages = fit.status_messages[bool(fit.model.aliased) :]
    # The last message of an approximate fit is about its bias, and not about its maximum.
    if messages[: -1 if fit.status == "approximate" else None]:
        reasons = {
            "separation": "the data are separated, and it needs finite estimates.",
            "not-identified": "the data do not determine every parameter.",
        }
        first = messages[0].split(". ")[0].rstrip(".")
        boundary = f"it needs a maximum inside the parameter space. {first}."
        raise_rstar_undefined(
            boundary if "boundary" in first else reasons.get(fit.status, boundary)
        )
    return fit


def select_canonical(
    fit: FitState, form: Form, pivot: Pivot | None, replicates: int | None, seed: int | None
) -> CanonicalParameter:
    """Return the canonical parameter at the estimate, as `form` and `pivot` specify."""
    check_choice("form", form, ("auto", "skovgaard", "canonical"))
    if pivot is not None:
        if form != "auto":
            raise ModelError(f"form={form!r} uses no pivot. Give pivot= or form=, not both.")
        return _build_pivot_canonical(fit, pivot)
    if form == "canonical":
        sample = fit.model.describe_sample()
        if sample is None or not sample.is_canonical:
            raise NotApplicableError("form='canonical' requires a Cox model without a frailty.")
        return IdentityCanonical()
    return build_canonical(fit, fit.maximum.point.x, form == "skovgaard", replicates, seed)


def build_canonical(
    fit: FitState, x: Array, mean: bool, replicates: int | None, seed: int | None
) -> CanonicalParameter:
    """Return the canonical parameter for an estimate `x`: exact, or else simulated."""
    return build_exact_canonical(fit.model, x[None], None, mean) or _simulate_canonical(
        fit, x, replicates, seed
    )


def build_exact_canonical(
    model: ModelDescription, x: Array, responses: Array | None, mean: bool = False
) -> CanonicalParameter | None:
    """Return the canonical parameter, or None if it requires simulation."""
    with np.errstate(all="ignore"):
        canonical = model.build_canonical_parameter(x, responses, mean)
    if (
        canonical is None
        and (gaussian_model := model.build_gaussian_model()) is not None
        and gaussian_model.designs
    ):
        return GaussianCanonicalParameter(gaussian_model, x, model.parameters)
    return canonical


def describe_form(canonical: CanonicalParameter) -> str:
    """Return the note that names the form of r* used."""
    if isinstance(canonical, SimulatedCanonical):
        return f"r* is in Skovgaard's form, from {len(canonical.values)} simulated data sets."
    if canonical.form == SKOVGAARD_EXACT_FORM:
        return "r* is in Skovgaard's form, with exact expectations."
    return f"r* is in the {canonical.form} form."


def get_observed_response(model: ModelDescription) -> Array:
    """Return the observed response in the layout of one result of `Model.simulate`."""
    values, counts = np.asarray(model.observations.values, float), model.observations.weights
    return values if counts is None else np.repeat(values, counts.astype(np.intp), axis=0)


def compute_difference_steps(information: Array, row_count: int) -> Array:
    """Return finite-difference steps that are small relative to one observation's sd."""
    diagonal = np.abs(np.nan_to_num(np.diagonal(information, axis1=-2, axis2=-1)))
    return 1e-4 / np.sqrt(np.maximum(diagonal / row_count, 1e-2))


def _simulate_canonical(
    fit: FitState, x: Array, replicates: int | None, seed: int | None
) -> SimulatedCanonical:
    model = fit.model
    row_count, min_replicates = (
        len(model.observations.rows),
        max(5 * JACKKNIFE_GROUP_COUNT, 10 * len(x)),
    )
    if replicates is None:
        # The error falls with the size of the data as it does with the number of data sets.
        budget, max_replicates = (200_000, 4000) if fit.method == "exact" else (20_000, 250)
        is_batched = (
            type(model).make_replicate_objective is not ModelDescription.make_replicate_objective
        )
        replicates = max(
            min_replicates,
            min(budget // row_count, max_replicates if is_batched else min(max_replicates, 600)),
        )
    if not isinstance(replicates, int | np.integer) or replicates < min_replicates:
        raise ModelError(
            f"replicates must be a whole number of {min_replicates} or more for this model."
        )
    if replicates * row_count > _MAX_SIMULATED_VALUES:
        raise TooLargeError(
            f"r* would hold {replicates * row_count:,} simulated values, and the limit is "
            f"{_MAX_SIMULATED_VALUES:,}. With so many rows the ratio test is seldom far out."
        )
    # phi enters only a correction, for which Laplace's approximation is good enough.
    method = "laplace" if fit.method == "monte-carlo" else fit.method
    try:
        responses = model.simulate(x, replicates, make_rng(seed))
    except NotApplicableError as error:
        raise NotApplicableError(
            f"r* needs distribution functions, simulation, or a pivot given in pivot=. {error}"
        ) from None
    with np.errstate(all="ignore"):
        canonical = SimulatedCanonical(
            model.make_replicate_evaluator(responses, method, fit.seed), x
        )
    if canonical.is_finite.mean() < 0.98:
        raise_rstar_undefined(
            "the likelihood could not be evaluated for many of the simulated data sets."
        )
    return canonical


def _build_pivot_canonical(fit: FitState, pivot: Pivot) -> DirectionalCanonical:
    """Build phi along the directions V = -(dz/dy)^-1 dz/dx, by finite differences."""
    model, x = fit.model, fit.maximum.point.x
    if not callable(pivot):
        raise ModelError(f"pivot must be a function of (params, y); got {pivot!r}.")
    if model.observations.discrete:
        raise ModelError("A pivot is for continuous data. Discrete data need none.")
    y = get_observed_response(model)

    def z(point: Array, values: Array) -> Array:
        result = evaluate_user_function(
            model, lambda params: pivot(params, values.reshape(y.shape)), point
        )
        if result.size != y.size:
            raise ModelError(f"A pivot must give {y.size} values, one for each response.")
        return result.ravel()

    steps, flat = compute_difference_steps(fit.maximum.information, len(y)), y.ravel()
    bounds = model.parameters.lower, model.parameters.upper
    with np.errstate(all="ignore"):
        parameter_jacobian = approximate_jacobian(lambda point: z(point, flat), x, steps, *bounds)
        directions = -_solve_pivot_jacobian(lambda values: z(x, values), flat, parameter_jacobian)
    if not np.isfinite(directions).all() or not directions.any():
        raise ModelError("The pivot must change smoothly with the response and the parameters.")
    displacements = (directions * steps).T.reshape(1, len(x), *y.shape)
    return DirectionalCanonical(
        lambda responses: model.make_replicate_objective(responses, fit.method, fit.seed),
        y[None],
        displacements,
        steps[None],
    )


def _solve_pivot_jacobian(z: Callable[[Array], Array], y: Array, rhs: Array) -> Array:
    """Return (dz/dy)^-1 `rhs`. The Jacobian is diagonal for independent observations."""
    scale = np.median(np.abs(y - np.median(y))) or np.abs(y).max() or 1.0
    # Keep positive data positive.
    steps = 1e-5 * (np.minimum(scale, y) if (y > 0).all() else np.full(len(y), scale))
    step_factors = np.random.default_rng(0).uniform(0.5, 1.5, len(y))
    diagonal, other = ((z(y + h) - z(y - h)) / (2 * h) for h in (steps, step_factors * steps))
    if np.allclose(diagonal, other, rtol=1e-4, atol=0):
        return rhs / diagonal[:, None]
    if len(y) > _MAX_DEPENDENT_PIVOT_SIZE:
        raise TooLargeError(
            f"A pivot with a non-diagonal Jacobian supports at most {_MAX_DEPENDENT_PIVOT_SIZE} "
            f"responses; got {len(y)}."
        )
    try:
        return np.linalg.solve(approximate_jacobian(z, y, steps), rhs)
    except np.linalg.LinAlgError:
        return rhs * np.nan
