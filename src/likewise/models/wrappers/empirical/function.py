"""Estimating equations that a user writes as a JAX function of `(params, data)`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from likewise.data.tables import as_frame
from likewise.errors import DataError, ModelError, check_options
from likewise.inference.model import Model, Observations, Term
from likewise.likelihoods.empirical.equations import Moments
from likewise.likelihoods.empirical.likelihood import compute_whitening_matrix
from likewise.likelihoods.empirical.roots import estimate_by_moments
from likewise.models.custom.build import Bounds, LogLikelihood, Params
from likewise.models.custom.coordinates.parameter_transform import make_element_names
from likewise.models.custom.tracing.binding import BoundData, Columns, bind_data, get_named_entries
from likewise.models.custom.tracing.checks import translate_errors
from likewise.models.custom.tracing.compiled import TracedFunction
from likewise.models.custom.tracing.indices import check_indices
from likewise.models.custom.tracing.precision import check_constant_precision
from likewise.numerics.arrays import Array
from likewise.numerics.parameters import Bounded, Parameters, validate_value


class BoundFunction:
    """A user's function on its data, as a function of the flat vector of natural values."""

    def __init__(
        self, function: Callable[..., Any], data: Any, start: Any, bounds: Bounds | None = None
    ) -> None:
        is_bare_array = isinstance(data, np.ndarray | jax.Array | pd.Series | list | tuple)
        log_likelihood = LogLikelihood.from_function(function, start, bounds or {}, is_bare_array)
        try:
            self.starts = {
                name: np.asarray(value, float) for name, value in log_likelihood.start.items()
            }
        except TypeError, ValueError:
            raise ModelError(f"start= must hold numbers, unlike {start!r}.") from None
        self.limits, self.bare = log_likelihood.limits, is_bare_array
        self.theta = np.concatenate([value.ravel() for value in self.starts.values()])
        split_indices = np.cumsum([value.size for value in self.starts.values()])[:-1]

        def run(theta: Any, columns: Any) -> Any:
            segments = zip(self.starts.items(), jnp.split(theta, split_indices), strict=True)
            params = Params(
                {name: segment.reshape(initial.shape) for (name, initial), segment in segments}
            )
            return function(params, columns["values"] if is_bare_array else columns)

        source = get_named_entries({"values": data} if is_bare_array else data)
        with translate_errors():
            call = bind_data(lambda df: run(jnp.asarray(self.theta), df), source, _trace_call)
            complete, row_mask = (
                call.data.drop_missing_rows() if call.data.missing_masks else (call.data, None)
            )
            self.data: BoundData = complete
            self.complete_row_mask: Array | None = row_mask
            columns = Columns(self.data.entries, self.data.entries.__getitem__)
            result = TracedFunction(lambda theta: run(theta, columns), self.theta).shapes
            #: Whether the result has columns, as the terms of a log-likelihood would not.
            self.has_columns = isinstance(result, list | tuple) or result.ndim > 1
            self.traced = TracedFunction(
                lambda theta: _stack_equations(run(theta, columns)), self.theta
            )

    def check_trace(self) -> None:
        """Raise an error for rounded constants, or for indices out of range at the start."""
        check_constant_precision(self.traced.jaxpr)
        check_indices(self.traced, [self.theta])

    @property
    def shape(self) -> tuple[int, int]:
        """The number of equations, and of rows."""
        return self.traced.shapes.shape


@dataclass
class AutodiffEquations:
    """The equations in working coordinates, which are the natural values over `scales`."""

    traced: TracedFunction
    scales: Array
    parameters: Parameters
    is_linear: bool = False

    def evaluate(self, x: Array) -> Moments:
        theta, traced = self.scales * x, self.traced
        return Moments(
            traced(theta),
            lambda weights: traced.run(_compute_total_jacobian, theta, weights) * self.scales,
            lambda multipliers: (
                traced.run(_compute_row_gradients, theta, multipliers) * self.scales[:, None]
            ),
        )


class EstimatingEquationsModel(Model):
    """A model with no likelihood. Each coordinate is scaled by the information of one row."""

    def __init__(
        self,
        function: Callable[..., Any],
        data: Any,
        *,
        start: Mapping[str, Any] | None = None,
        bounds: Bounds | None = None,
        **unknown_options: Any,
    ) -> None:
        check_options(unknown_options, ["start", "bounds", "known_means", "adjusted"])
        self.function, self.bound_function = function, BoundFunction(function, data, start, bounds)
        self.description = getattr(getattr(function, "func", function), "__name__", "equations")
        self.bound_function.check_trace()
        count, self.nobs = self.bound_function.shape
        if count < len(self.bound_function.theta):
            raise ModelError(
                f"The function gives {count} equation(s) for {len(self.bound_function.theta)} "
                "parameters. "
                "Return at least one column for each parameter, with a row for each observation."
            )
        self.summary_metadata = {"Equations": str(count)}
        starts = self.bound_function.starts.items()
        self.elements = {name: make_element_names(name, value.shape) for name, value in starts}
        self.terms = {name: Term(self.elements[name]) for name, value in starts if value.ndim}
        self._read_rows(data)
        self._rescale()

    def likelihood(self, method: str = "auto", seed: int | None = 0) -> NoReturn:
        self.raise_unsupported("a density")

    def flatten_values(self, values: Mapping[str, Any]) -> dict[str, float]:
        scalar_values = {}
        for name, value in dict(values).items():
            if name not in self.terms:
                scalar_values[name] = value
            elif np.size(value) in (1, len(names := self.elements[name])):
                scalar_values.update(zip(names, np.resize(value, len(names)).tolist(), strict=True))
            else:
                raise ModelError(f"{name!r} needs {len(names)} numbers; got {np.size(value)}.")
        return scalar_values

    def make_recipe(self) -> dict[str, Any]:
        options = {"start": self.bound_function.starts, "bounds": self.bound_function.limits}
        recipe = {"kind": "equations", "options": options, "bare": self.bound_function.bare}
        recipe["check"] = [self.nobs, self.compute_checksum()]
        return (
            recipe
            if self.table is not None
            else recipe | {"data": self.bound_function.data.decode_entries()}
        )

    def compute_checksum(self) -> float:
        """Return a checksum that detects a function other than the fitted one."""
        return float(np.abs(self.bound_function.traced(self.bound_function.theta)).sum())

    def _set_scales(self, scales: Array) -> None:
        limits, unbounded = self.bound_function.limits, (-np.inf, np.inf)
        named = [
            (e, limits.get(name, unbounded))
            for name, elements in self.elements.items()
            for e in elements
        ]
        blocks = [Bounded(e, *interval, s) for (e, interval), s in zip(named, scales, strict=True)]
        self.parameters = Parameters(blocks)
        self.equations = AutodiffEquations(self.bound_function.traced, scales, self.parameters)

    def _rescale(self) -> None:
        theta, ones = self.bound_function.theta, np.ones(self.nobs)
        self._set_scales(np.ones(len(theta)))
        for name, value in zip(self.parameters.names, theta, strict=True):
            validate_value(name, value, *self.parameters.limits[self.parameters.index(name)])
        if not np.isfinite(self.equations.evaluate(theta).values).all():
            raise ModelError("The equations are not finite at start=. Give other values there.")
        if not self.equations.evaluate(theta).compute_total_jacobian(ones).any():
            raise ModelError(
                "The Jacobian of the equations is zero at start=. They must be smooth: "
                "for a quantile, use lw.Design(data).quantile, or smooth the step."
            )
        theta = estimate_by_moments(self.equations, ones, theta)
        values, compute_total_jacobian, _ = self.equations.evaluate(theta)
        jacobian = compute_whitening_matrix(values @ values.T) @ compute_total_jacobian(ones)
        inverse = compute_whitening_matrix(jacobian.T @ jacobian)
        scales = np.sqrt(self.nobs) * np.linalg.norm(inverse, axis=0)
        # Scaling by a power of two is exact, so a value that a user specifies is not rounded.
        self._set_scales(2 ** np.round(np.log2(np.where(scales > 0, scales, 1))))
        self.start = theta / self.equations.scales

    def _read_rows(self, source: Any) -> None:
        data, row_mask, rows = (
            self.bound_function.data,
            self.bound_function.complete_row_mask,
            np.arange(self.nobs),
        )
        if self.nobs < 2:
            raise DataError("The function must give the equations of each row, not their sums.")
        if row_mask is not None:
            self.notes = [
                f"Dropped {(~row_mask).sum():,} of {len(row_mask):,} rows with missing values."
            ]
            rows = np.flatnonzero(row_mask) if row_mask.sum() == self.nobs else rows
        if data.entries and all(np.shape(v) == (self.nobs,) for v in data.entries.values()):
            index = rows if self.bound_function.bare or isinstance(source, Mapping) else None
            index = as_frame(source).index[rows] if index is None else index
            self.table = pd.DataFrame(data.decode_entries(), index)
        self.observations = Observations(self.description, np.empty(0), rows)


def restore_equations_model(
    function: Callable[..., Any], recipe: Mapping[str, Any], table: Any
) -> EstimatingEquationsModel:
    """Rebuild the estimating equations of a saved fit."""
    data = recipe.get("data", table)
    model = EstimatingEquationsModel(
        function, data["values"] if recipe["bare"] else data, **recipe["options"]
    )
    rows, signature = recipe["check"]
    if rows == model.nobs and not np.isclose(model.compute_checksum(), signature, 1e-8):
        raise ModelError(f"{model.description} is not the function that this fit was made with.")
    return model


def _trace_call(run: Callable[[], Any]) -> None:
    TracedFunction(lambda: [run()][:0])


def _stack_equations(result: Any) -> Any:
    """Stack one or more arrays to shape (equations, rows). The rows are the longer axis."""
    if isinstance(result, list | tuple):
        return jnp.concatenate([_stack_equations(part) for part in result])
    matrix = jnp.atleast_2d(jnp.asarray(result, float))
    if matrix.ndim > 2:
        raise ModelError(f"The equations must have shape (rows, equations), not {matrix.shape}.")
    return matrix.T if matrix.shape[0] >= matrix.shape[1] else matrix


def _compute_total_jacobian(function: Callable[..., Any], theta: Any, weights: Any) -> Any:
    return jax.jacfwd(lambda point: function(point) @ weights)(theta)


def _compute_row_gradients(function: Callable[..., Any], theta: Any, multipliers: Any) -> Any:
    return jax.jacfwd(lambda point: multipliers @ function(point))(theta).T
