"""Maxima of the components of a density that a model's function writes as a sum.

Outside its own basin, a narrow component of `log(exp(a) + exp(b))` changes neither the value nor
the gradient. The traced computation still holds `a` and `b`, which can be maximised separately.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from likewise.models.custom.blocks.structure import (
    BlockStructure,
    KernelContext,
    compute_block_values,
)
from likewise.models.custom.tracing.degree import compute_degrees
from likewise.numerics.arrays import Array
from likewise.numerics.optimize import Evaluation, maximize

#: Operations whose operands may be the log densities of components.
_OPERATIONS = {"logaddexp", "logsumexp", "_logsumexp_impl", "reduce_max", "max", "exp"}
#: A larger operand has an element for each observation, and not for each component.
_MAX_OPERAND_SIZE = 32
_MAX_COMPONENTS = 64


def maximize_components(structure: BlockStructure, context: KernelContext, start: Array) -> Array:
    """Maximise each component separately from `start`; return a row of all latents for each."""
    density = structure.program.density
    component_count = int(density.run(_count_components, context, start))
    if not component_count:
        return np.empty((0, len(start)))

    def objective(points: Array, indices: Array) -> Evaluation:
        rows = [points, indices]
        return Evaluation(*density.map(_differentiate, context, rows, 2 * structure.cost, 8))

    starts = np.tile(start, (component_count, 1))
    return maximize(objective, starts, tolerance=0.03, max_iterations=60, max_step=1.0).x


def _count_components(function: Callable[..., Any], context: KernelContext, w: jax.Array) -> int:
    return len(_evaluate_components(function, context, w))


def _differentiate(
    function: Callable[..., Any], context: KernelContext, w: jax.Array, index: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return jax.value_and_grad(lambda x: _evaluate_components(function, context, x)[index])(w)


def _evaluate_components(
    function: Callable[..., Any], context: KernelContext, w: jax.Array
) -> jax.Array:
    closed = jax.make_jaxpr(lambda x: compute_block_values(function, context, x))(w)
    operands = _collect_operands(closed.jaxpr, closed.consts, [w], [1])
    return jnp.concatenate([jnp.empty(0), *operands])[:_MAX_COMPONENTS]


def _collect_operands(
    jaxpr: Any, constants: Sequence[Any], inputs: Sequence[Any], input_degrees: Sequence[float]
) -> list[jax.Array]:
    """Return the small operands of `_OPERATIONS` that are nonlinear in the latents, flattened."""
    equations = [e for e in jaxpr.eqns if _get_name(e) in _OPERATIONS or e.primitive.name == "jit"]
    exposed = jaxpr.replace(outvars=[var for equation in equations for var in equation.invars])
    values = jax.core.eval_jaxpr(exposed, constants, *inputs)
    all_degrees, end = compute_degrees(exposed, input_degrees), 0
    collected: list[jax.Array] = []
    for equation in equations:
        span = slice(end, end := end + len(equation.invars))
        name, operands, operand_degrees = _get_name(equation), values[span], all_degrees[span]
        if name not in _OPERATIONS:
            if any(operand_degrees):
                inner = equation.params["jaxpr"]
                collected += _collect_operands(inner.jaxpr, inner.consts, operands, operand_degrees)
        elif name != "max" or all(operand_degrees):  # A maximum with a constant is a clip.
            for operand, degree in zip(operands, operand_degrees, strict=True):
                is_real = jnp.issubdtype(jnp.result_type(operand), jnp.floating)
                if degree > 1 and is_real and operand.size <= _MAX_OPERAND_SIZE:
                    collected.append(operand.ravel())
                    if name == "exp" and operand.size > 1:  # It may be the factors of a product.
                        collected.append(operand.sum()[None])
    return collected


def _get_name(equation: Any) -> str:
    """Return the name of the function that `equation` calls, or else of its primitive."""
    if equation.primitive.name == "custom_jvp_call":
        return str(equation.params["call_jaxpr"].jaxpr.debug_info.func_name)
    return str(equation.params.get("name", equation.primitive.name))
