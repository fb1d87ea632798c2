"""A wrapper for JAX functions: double precision, NumPy inputs and outputs, cached compilation."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from hashlib import sha256
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from likewise.errors import ModelError
from likewise.models.custom.tracing.degree import compute_degrees

#: Below this many operations a call, compilation dominates, so optimisation is reduced.
_QUICK_COMPILE_MAX_WORK = 200_000
_QUICK_COMPILE_OPTIONS = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1}
#: About how many numbers one batch of calls computes.
_BATCH_WORK = 2**19
_NOT_DIFFERENTIABLE_MESSAGES = (
    "custom_vjp function",
    "Reverse-mode differentiation",
    "do not support JVP",
)


class TracedFunction:
    """A Python function run once, with the arrays that it closes over lifted out as arguments.

    Two traces that differ only in those arrays, such as one model on two data sets of the same
    shape, share every compilation.
    """

    def __init__(self, function: Callable[..., Any], *examples: Any) -> None:
        with jax.enable_x64(True):
            closed, self.shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
            self.jaxpr, self.constants = closed.jaxpr, jax.device_put(list(closed.consts))
        self.function, self.examples = function, examples
        self.output_tree: Any = jax.tree.structure(self.shapes)
        #: About how many numbers one call computes.
        self.work = 1 + sum(
            getattr(var.aval, "size", 1) for equation in self.jaxpr.eqns for var in equation.outvars
        )

    def __getstate__(self) -> dict[str, Any]:
        """JAX's programs cannot be pickled, so a worker traces the function again."""
        if "_sent" in vars(self):
            return vars(self)
        constants = jax.tree.map(np.asarray, self.constants)
        return {"_sent": (self.function, self.examples, constants, self._fingerprint)}

    def __getattr__(self, name: str) -> Any:
        # Not while unpickling: the function's closure may not be fully restored yet.
        if name.startswith("__") or (state := vars(self).get("_sent")) is None:
            raise AttributeError(name)
        function, examples, constants, fingerprint = state
        retraced = TracedFunction(function, *examples)
        if retraced._fingerprint != fingerprint:
            raise ModelError(
                "On a worker the model's function does not compute what it did here. It may read "
                "a variable that has changed, or the worker may have another version of JAX."
            )
        with jax.enable_x64(True):
            vars(self).update(vars(retraced), constants=jax.device_put(constants))
        vars(self).pop("_sent", None)
        return getattr(self, name)

    def __call__(self, *arguments: Any) -> Any:
        return self.run(_call_function, *arguments)

    def run(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        """Compile `kernel(function, *arguments)` unless that has been done, and call it.

        Compilations are found again by the identity of `kernel`: define it at module level.
        """
        kernels = self._kernels
        if kernel not in kernels:
            evaluate = self._make_evaluator()
            kernels[kernel] = jax.jit(
                lambda constants, *inputs: kernel(lambda *a: evaluate(constants, *a), *inputs),
                compiler_options=_get_quick_compile_options()
                if self.work < _QUICK_COMPILE_MAX_WORK
                else None,
            )
        try:
            with jax.enable_x64(True):
                return jax.tree.map(np.asarray, kernels[kernel](self.constants, *arguments))
        except (TypeError, ValueError) as error:
            if not any(fragment in str(error) for fragment in _NOT_DIFFERENTIABLE_MESSAGES):
                raise
            raise ModelError(
                "JAX cannot take second derivatives through a while_loop, a callback or a "
                "custom_vjp such as odeint. Use lax.scan with a fixed number of steps, or give "
                "that part a custom_jvp."
            ) from error

    def map(
        self,
        kernel: Callable[..., Any],
        shared: Any,
        rows: Sequence[Any],
        cost: int = 1,
        max_batch_size: int = 256,
    ) -> Any:
        """Evaluate `kernel(function, shared, *row)` for every row of the arrays in `rows`.

        Batches have a fixed size, so that a new row count does not recompile. `cost` is the number
        of function calls that a row is equivalent to, and `max_batch_size` caps the batch size.
        """
        size = int(np.clip(_BATCH_WORK // (self.work * cost), 1, min(max_batch_size, 256)))
        count, batches = len(jax.tree.leaves(rows)[0]), []
        for begin in range(0, count, size):
            index = np.minimum(np.arange(begin, begin + size), count - 1)
            batch = jax.tree.map(itemgetter(index), rows)
            batches.append(self.run(_vectorize_kernel(kernel), shared, *batch))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *batches)

    def get_degrees(self, argument: int) -> Any:
        """Return for each output an upper bound on its polynomial degree in `argument`.

        An output of degree zero is certain not to depend on it.
        """
        input_degrees = [
            jax.tree.map(lambda _, k=k: k == argument, e) for k, e in enumerate(self.examples)
        ]
        return self.output_tree.unflatten(
            compute_degrees(self.jaxpr, jax.tree.leaves(input_degrees))
        )

    def get_dependence(self, argument: int) -> Any:
        """Return for each output whether it may depend on `argument`. False is certain."""
        return jax.tree.map(bool, self.get_degrees(argument))

    def _make_evaluator(self) -> Callable[..., Any]:
        jaxpr, outputs = self.jaxpr, self.output_tree
        return lambda constants, *arguments: outputs.unflatten(
            jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(arguments))
        )

    @cached_property
    def _fingerprint(self) -> str | None:
        with jax.enable_x64(True):
            function = jax.jit(self._make_evaluator(), keep_unused=True)
            text = function.lower(self.constants, *self.examples).as_text()
        if "callback" in text:  # The text does not say what Python code is called.
            return None
        return sha256((text + str(self.output_tree)).encode()).hexdigest()

    @cached_property
    def _kernels(self) -> dict[Any, Any]:
        return {} if self._fingerprint is None else _get_kernel_cache(self._fingerprint)


@cache
def _get_quick_compile_options() -> dict[str, Any]:
    """Return the options that this XLA version accepts. It rejects others before compiling."""
    options = dict(_QUICK_COMPILE_OPTIONS)
    while options:
        try:
            jax.jit(lambda x: x, compiler_options=options).lower(0).compile()
            break
        except jax.errors.JaxRuntimeError:
            options.pop(next(iter(options)))
    return options


@lru_cache(maxsize=64)
def _get_kernel_cache(fingerprint: str) -> dict[Any, Any]:
    return {}


@lru_cache(maxsize=256)
def _vectorize_kernel(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return lambda function, shared, *rows: jax.vmap(lambda *row: kernel(function, shared, *row))(
        *rows
    )


def _call_function(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
