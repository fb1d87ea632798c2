"""Construction of a model from a user's function and data."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import numpyro
import pandas as pd
from numpyro import handlers
from numpyro.distributions import constraints

from likewise.data.tables import as_frame
from likewise.errors import (
    LikewiseError,
    ModelError,
    check_choice,
    check_options,
    format_unknown_name,
)
from likewise.introspection import get_parameters
from likewise.models.custom.blocks.probing import compute_flat_terms, draw_prior_points
from likewise.models.custom.coordinates.parameter_transform import (
    ParameterTransform,
    get_initial_theta,
)
from likewise.models.custom.model import NumPyroModel
from likewise.models.custom.tracing.binding import BoundCall, bind_data, get_named_entries
from likewise.models.custom.tracing.checks import (
    check_observations,
    check_program,
    translate_errors,
)
from likewise.models.custom.tracing.compiled import TracedFunction
from likewise.models.custom.tracing.indices import make_index_error
from likewise.models.custom.tracing.program import Program
from likewise.numerics.arrays import Array

_BareData = np.ndarray | jax.Array | pd.Series | list | tuple
Bounds = Mapping[str, tuple[float | None, float | None]]
_NUMPY_INDEX_ERROR = re.compile(r"index (-?\d+) is out of bounds for axis \d+ with size (\d+)")


def build_custom_model(
    function: Callable[..., Any],
    data: Any = None,
    *,
    start: Mapping[str, Any] | None = None,
    bounds: Bounds | None = None,
    response: str | None = None,
    **unknown_options: Any,
) -> NumPyroModel:
    """Build a model from a NumPyro function, or from a JAX log-likelihood of `(params, data)`.

    `start` names the parameters of a log-likelihood, and `bounds` gives limits to any of them.
    `response` names the entry of `data` whose probability a log-likelihood or a `factor` is.
    """
    check_options(unknown_options, ["start", "bounds", "response", "fixed", "method", "seed"])
    model = _build_model(function, data, start, bounds, response)
    with translate_errors():
        check_program(model.program, model.transform.to_theta(model.start))
    return model


def _build_model(
    function: Callable[..., Any],
    data: Any,
    start: Mapping[str, Any] | None = None,
    bounds: Bounds | None = None,
    response: str | None = None,
) -> NumPyroModel:
    if not callable(function):
        raise ModelError(f"A model is a formula or a function, not {type(function).__name__}.")
    bare = isinstance(data, _BareData)
    source = get_named_entries({"data": data} if bare else data)
    options = {"start": start, "bounds": bounds, "response": response}
    numpyro_function = function
    if takes_params(function, source, start):
        numpyro_function = LogLikelihood.from_function(function, start, bounds or {}, bare)
    elif bounds:
        raise ModelError("bounds= is for a plain log-likelihood. Give numpyro.param a constraint.")
    elif bare:
        source, bare = dict.fromkeys(list(get_parameters(function))[:1], data), False
    program, kept = bind_program(numpyro_function, source)
    if not program.sites.observed and not program.sites.factors:
        unobserved = [name for name in program.sites.latents if name not in source]
        hint = (
            f" {format_unknown_name('column', unobserved[-1], source)}"
            if unobserved and source
            else ""
        )
        raise ModelError(f"The function observes nothing: no sample has obs= data.{hint}")
    check_observations(program)
    index = None if data is None or isinstance(data, Mapping | _BareData) else as_frame(data).index
    return NumPyroModel(function, options, program, kept, index)


def restore_custom_model(
    function: Callable[..., Any], recipe: Mapping[str, Any], table: Any
) -> NumPyroModel:
    """Rebuild the model of a saved fit, with its saved working coordinates."""
    data = recipe.get("data", table)
    model = _build_model(function, data["data"] if recipe["bare"] else data, **recipe["options"])
    *coordinates, start = recipe["coordinates"]
    rows, signature = recipe["check"]
    has_same_size = len(start) == model.parameters.size
    if has_same_size:
        model.set_transform(ParameterTransform(model.program.sites.params, *coordinates), start)
    if not has_same_size or (
        rows == model.program.row_count
        and not np.isclose(model.compute_checksum(), signature, 1e-8)
    ):
        raise ModelError(f"{model.description} is not the function that this fit was made with.")
    return model


def takes_params(function: Callable[..., Any], source: Mapping[Any, Any], start: Any) -> bool:
    """Return whether `function` has the signature `(params, data)`, unlike a NumPyro function."""
    signature = get_parameters(function).values()
    required = [p for p in signature if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    if len(required) != 2 or required[0].name in source:
        return False
    if required[0].name in ("params", "parameters", "theta") or required[1].name == "data":
        return True
    return start is not None and required[1].name not in source


@dataclass(frozen=True)
class LogLikelihood:
    """A function of `(params, data)`, as a NumPyro function of the data."""

    function: Callable[..., Any]
    start: dict[str, Array]
    limits: dict[str, tuple[float, float]]
    #: Whether the data are a single array, which is passed without a mapping around it.
    bare: bool

    @classmethod
    def from_function(
        cls, function: Callable[..., Any], start: Any, bounds: Bounds, bare: bool
    ) -> LogLikelihood:
        if not hasattr(start, "keys") or not len(start):
            raise ModelError(
                "A function of (params, data) needs start=, a dict with a value for each parameter."
            )
        start, limits = dict(start), {}
        for name, interval in bounds.items():
            check_choice("parameter", name, start)
            try:
                lower, upper = interval
                lower = -np.inf if lower is None else float(lower)
                upper = np.inf if upper is None else float(upper)
            except TypeError, ValueError:
                lower = upper = np.nan
            if not lower < upper:
                raise ModelError(
                    f"The bounds of {name!r} must be (lower, upper), not {interval!r}."
                )
            limits[name] = lower, upper
        return cls(function, start, limits, bare)

    def __call__(self, data: Any, /) -> None:
        params = Params()
        for name, initial in self.start.items():
            limits = constraints.interval(*self.limits.get(name, (-np.inf, np.inf)))
            params[name] = numpyro.param(name, initial, constraint=limits)
        terms = self.function(params, data["data"] if self.bare else data)
        numpyro.factor("loglik", jax.numpy.asarray(terms, float))


@jax.tree_util.register_pytree_node_class
class Params(dict[str, Any]):
    """The parameters passed to a plain function. An unknown name raises `ModelError`."""

    def tree_flatten(self) -> tuple[list[Any], tuple[str, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: list[Any]) -> Params:
        return cls(zip(names, values, strict=True))

    def __missing__(self, name: str) -> Any:
        raise ModelError(
            format_unknown_name("parameter", name, self) + " start= names the parameters."
        )


def bind_program(
    function: Callable[..., Any], source: Mapping[Any, Any]
) -> tuple[Program, Array | None]:
    """Return the program, and the mask of retained rows or None if no row was dropped."""
    with translate_errors():
        call = bind_data(function, source, _trace_abstractly)
    if not call.data.missing_masks:
        return _build_program(call), None
    if (program := _try_with_missing_values(call)) is not None:
        return program, None
    data, kept = call.data.drop_missing_rows()
    return _build_program(replace(call, data=data)), kept


def _trace_abstractly(run: Callable[[], Any]) -> None:
    TracedFunction(lambda: [handlers.seed(run, 0)()][:0])


def _build_program(call: BoundCall) -> Program:
    with translate_errors():
        try:
            return _trace_program(call)
        except LikewiseError:
            raise
        except Exception as error:
            if match := _NUMPY_INDEX_ERROR.match(str(error)):
                raise make_index_error(*map(int, match.groups())) from error
            # NumPy arrays cannot be indexed by a latent, and shapes cannot come from traced ones.
            return _trace_program(replace(call, is_eager=True))


def _trace_program(call: BoundCall) -> Program:
    """Build the program and trace its density, so that a failure is raised here."""
    program = Program(call)
    _ = program.density
    return program


def _try_with_missing_values(call: BoundCall) -> Program | None:
    """Return the program on all rows, or None if rows with missing values must be dropped.

    Rows are retained if the function masks the missing values, or they are cells of an observed
    matrix.
    """
    missing_masks = call.data.missing_masks
    if any(name in call.data.levels for name in missing_masks):
        return None
    try:
        program = _build_program(call)
    except LikewiseError:
        return None
    if not program.sites.has_mask and any(mask.ndim == 1 for mask in missing_masks.values()):
        return None
    theta, rng = get_initial_theta(program.sites.params), np.random.default_rng(0)
    w = draw_prior_points(program, theta, np.zeros(1), rng)[0]
    finite = program.density.run(_is_finite, (theta, program.response), w)
    return program if finite else None


def _is_finite(function: Callable[..., Any], arguments: Any, w: Any) -> Any:
    def total(theta: Any, w: Any) -> Any:
        return compute_flat_terms(function, (theta, arguments[1]), w).sum()

    value, gradients = jax.value_and_grad(total, (0, 1))(arguments[0], w)
    return jax.numpy.isfinite(value) & ~jax.numpy.isnan(jax.numpy.concatenate(gradients)).any()
