"""Bounds checks for a traced function.

JAX clamps a read that is out of range and drops such a write, so group codes that start at 1
would merge two groups without an error. This module evaluates the function's jaxpr with a check
at each indexing operation, also inside `jit`, `vmap`, `scan`, `cond` and `while_loop`.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from likewise.errors import DataError
from likewise.models.custom.tracing.compiled import TracedFunction
from likewise.models.custom.tracing.degree import get_carry_slice

_JAX_DIRECTORY = Path(jax.__file__).parent
#: Code that indexes out of range on purpose, as `jnp.repeat` does, or never does so.
_TRUSTED_DIRECTORIES = (
    *(_JAX_DIRECTORY / "_src" / name for name in ("numpy", "scipy", "random")),
    Path(numpyro.distributions.__file__).parent,
    Path(__file__).parents[1],
)
#: The modules of `jax.numpy` that pass the caller's indices on.
_INDEXING_MODULES = ("indexing.py", "array_methods.py")
#: The position of the first start index among the operands.
_SLICE_PRIMITIVES = {"dynamic_slice": 1, "dynamic_update_slice": 2}

#: An out-of-range index and the length of its axis. The length is -1 if there is no such index.
type Violation = jax.Array


def make_index_error(index: int, size: int) -> DataError:
    """Build the error for `index` on an axis of length `size`."""
    return DataError(
        f"The function looks up index {index} in an array of {size} elements. Codes "
        f"must run from 0 to {size - 1}: a text or categorical column is coded so."
    )


def check_indices(traced: TracedFunction, *argument_sets: Sequence[Any]) -> None:
    """Raise DataError if an out-of-range index affects the outputs for one of `argument_sets`.

    A value that `jnp.where` or a mask discards has no effect. That is tested by replacing each
    out-of-range result with +inf and with -inf, and comparing the outputs.
    """
    if not _needs_check(traced.jaxpr):
        return

    def evaluate(sign: Any, constants: Any, arguments: Any) -> tuple[list[Any], Violation]:
        interpreter = _BoundsInterpreter(sign)
        inputs = jax.tree.leaves(arguments)
        return interpreter.run(traced.jaxpr, inputs, jnp.array([0, -1]), constants)

    checked = TracedFunction(evaluate, np.zeros(()), traced.constants, argument_sets[0])
    for arguments in argument_sets:
        index, size = checked.run(_get_violation, np.zeros(()), traced.constants, arguments)
        if size < 0:
            continue
        original, *replaced = (
            checked(np.array(sign), traced.constants, arguments)[0] for sign in (0.0, 1.0, -1.0)
        )
        if not all(jax.tree.all(jax.tree.map(np.array_equal, original, r)) for r in replaced):
            raise make_index_error(index, size)


def _get_violation(function: Callable[..., Any], *arguments: Any) -> Violation:
    return function(*arguments)[1]


def _needs_check(jaxpr: Jaxpr) -> bool:
    return any(map(_contains_indexing, jaxpr.eqns))


def _contains_indexing(equation: JaxprEqn) -> bool:
    """Whether `equation` is, or encloses, an indexing operation that must be in range."""
    name = equation.primitive.name
    if name == "gather" or name.startswith("scatter") or name in _SLICE_PRIMITIVES:
        return not _is_trusted(equation) and not _has_explicit_mode(equation)
    return any(map(_needs_check, jaxprs_in_params(equation.params))) and not _is_trusted(equation)


def _get_calling_frames(equation: JaxprEqn) -> Iterator[Any]:
    """Yield the frames that created `equation`, innermost first, up to the first outside JAX."""
    if (traceback := equation.source_info.traceback) is None:
        return
    for frame in traceback.frames:
        yield frame
        if not frame.file_name.startswith(str(_JAX_DIRECTORY)):
            return


def _is_trusted(equation: JaxprEqn) -> bool:
    prefixes = tuple(map(str, _TRUSTED_DIRECTORIES))
    return any(
        frame.file_name.startswith(prefixes) and not frame.file_name.endswith(_INDEXING_MODULES)
        for frame in _get_calling_frames(equation)
    )


def _has_explicit_mode(equation: JaxprEqn) -> bool:
    """Whether the caller chose the out-of-range result, with `mode="clip"` or a `fill_value`."""
    if equation.params.get("mode") == lax.GatherScatterMode.CLIP:
        # vmap also turns a dynamic slice into a clipped gather or scatter.
        frames = _get_calling_frames(equation)
        return not any("dynamic_" in frame.function_name for frame in frames)
    fill_value = equation.params.get("fill_value")
    # The defaults are NaN and the extreme value of an integer type.
    return fill_value is not None and (np.isinf(fill_value) or abs(fill_value) < 2**31)


class _BoundsInterpreter:
    """Evaluates a jaxpr, and returns the first violation along with its outputs.

    If `sign` is 1 or -1, an extreme value of that sign replaces each out-of-range result.
    """

    def __init__(self, sign: Any) -> None:
        self.sign = sign

    def run(
        self, jaxpr: Jaxpr, inputs: Sequence[Any], violation: Violation, constants: Any = None
    ) -> tuple[list[Any], Violation]:
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values.update(zip(jaxpr.constvars, constants or jaxpr.consts, strict=True))

        def read(variable: Any) -> Any:
            return variable.val if isinstance(variable, Literal) else values[variable]

        for equation in jaxpr.eqns:
            outputs, violation = self._apply(equation, [*map(read, equation.invars)], violation)
            values.update(zip(equation.outvars, outputs, strict=True))
        return [*map(read, jaxpr.outvars)], violation

    def _apply(
        self, equation: JaxprEqn, inputs: list[Any], violation: Violation
    ) -> tuple[list[Any], Violation]:
        params = equation.params
        if not _contains_indexing(equation):
            return _bind(equation, inputs), violation
        match equation.primitive.name:
            case "jit" | "remat2" | "closed_call" | "custom_jvp_call" | "custom_vjp_call":
                return self.run(params.get("call_jaxpr") or params["jaxpr"], inputs, violation)
            case "scan":
                return self._run_scan(equation, inputs, violation)
            case "while":
                return self._run_while(params, inputs, violation)
            case "cond":
                branches = [
                    lambda jaxpr=jaxpr: self.run(jaxpr, inputs[1:], violation)
                    for jaxpr in params["branches"]
                ]
                return lax.switch(inputs[0], branches)
            case name if name == "gather" or name.startswith(("scatter", "dynamic_")):
                return self._run_indexing(equation, inputs, violation)
        return _bind(equation, inputs), violation

    def _run_scan(
        self, equation: JaxprEqn, inputs: list[Any], violation: Violation
    ) -> tuple[list[Any], Violation]:
        carried, params = get_carry_slice(equation), equation.params
        constants, carry_count = inputs[: carried.start], carried.stop - carried.start

        def step(state: Any, row: list[Any]) -> tuple[Any, list[Any]]:
            outputs, found = self.run(params["jaxpr"], [*constants, *state[0], *row], state[1])
            return (outputs[:carry_count], found), outputs[carry_count:]

        (carry, violation), stacked = lax.scan(
            step,
            (inputs[carried], violation),
            inputs[carried.stop :],
            length=params["length"],
            reverse=params["reverse"],
        )
        return [*carry, *stacked], violation

    def _run_while(
        self, params: dict[str, Any], inputs: list[Any], violation: Violation
    ) -> tuple[list[Any], Violation]:
        body_start = params["cond_nconsts"]
        carry_start = body_start + params["body_nconsts"]

        def test(carry: list[Any], found: Violation) -> tuple[Any, list[Any], Violation]:
            (active,), found = self.run(params["cond_jaxpr"], inputs[:body_start] + carry, found)
            return active, carry, found

        def step(state: Any) -> tuple[Any, list[Any], Violation]:
            active, carry, found = state
            arguments = inputs[body_start:carry_start] + carry
            updated, found = self.run(params["body_jaxpr"], arguments, found)
            # Under vmap there is one predicate for each leading index of the carry.
            pairs = zip(updated, carry, strict=True)
            return test([jnp.where(active.T, new.T, old.T).T for new, old in pairs], found)

        # A replaced value could keep the loop from ending, so any violation in it is an error.
        self.sign, sign = 0.0, self.sign
        initial = test(inputs[carry_start:], jnp.array([0, -1]))
        _, carry, found = lax.while_loop(lambda state: state[0].any(), step, initial)
        self.sign = sign
        outputs = [self._replace(value, found[1] >= 0) for value in carry]
        return outputs, jnp.where(violation[1] >= 0, violation, found)

    def _run_indexing(
        self, equation: JaxprEqn, inputs: list[Any], violation: Violation
    ) -> tuple[list[Any], Violation]:
        (result,) = _bind(equation, inputs)
        starts, sizes, widths = _get_windows(equation, inputs)
        if not starts.size:
            return [result], violation
        outside = (starts < 0) | (starts > sizes - widths)
        # JAX has already added the length of the axis to a negative index.
        indices = jnp.where(starts < 0, starts - sizes, starts + widths - 1)
        first = outside.argmax()
        found = jnp.stack([indices.ravel()[first], jnp.asarray(sizes)[first % len(sizes)]])
        violation = jnp.where((violation[1] < 0) & outside.any(), found, violation)
        if equation.primitive.name == "gather":
            window_axes = equation.params["dimension_numbers"].offset_dims
            affected = jnp.expand_dims(outside.any(-1), window_axes)
        else:
            affected = outside.any()
        return [self._replace(result, affected)], violation

    def _replace(self, value: Any, where: Any) -> Any:
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return value
        magnitude = np.inf if jnp.issubdtype(value.dtype, jnp.inexact) else 2**20
        extreme = self.sign > 0 if value.dtype == bool else self.sign * magnitude
        return jnp.where(where & (self.sign != 0), jnp.asarray(extreme).astype(value.dtype), value)


def _bind(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    primitive = equation.primitive
    result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(result) if primitive.multiple_results else [result]


def _get_windows(equation: JaxprEqn, inputs: list[Any]) -> tuple[Any, Any, Any]:
    """Return the start indices (..., axes), and the axis lengths and window widths (axes,)."""
    name, params, shape = equation.primitive.name, equation.params, np.array(jnp.shape(inputs[0]))
    if name in _SLICE_PRIMITIVES:
        widths = params.get("slice_sizes", jnp.shape(inputs[1]))
        return jnp.array(inputs[_SLICE_PRIMITIVES[name] :], int), shape, np.array(widths)
    numbers = params["dimension_numbers"]
    if name == "gather":
        axes, widths = list(numbers.start_index_map), np.array(params["slice_sizes"])
    else:
        axes, widths = list(numbers.scatter_dims_to_operand_dims), np.ones(len(shape), int)
        collapsed = [*numbers.inserted_window_dims, *numbers.operand_batching_dims]
        window_axes = np.delete(np.arange(len(shape)), collapsed)
        widths[window_axes] = [jnp.shape(inputs[2])[axis] for axis in numbers.update_window_dims]
    return jnp.asarray(inputs[1], int), shape[axes], widths[axes]
