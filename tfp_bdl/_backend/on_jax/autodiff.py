"""Gradients on JAX, and what its tracers show of them. The TensorFlow twin documents each name."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import keras
import numpy as np
from jax import numpy as jnp
from jax.extend import core

from tfp_bdl._backend.on_jax.ops import OPS
from tfp_bdl._backend.ops import positions_of
from tfp_bdl._base import Nest, Tensor

Mark: TypeAlias = Callable[[Tensor], Tensor]
PullBack: TypeAlias = Callable[[Sequence[Tensor | None]], list[Tensor | None]]

_OF_GRADIENTS = ("JVPTracer", "LinearizeTracer")
# They only rearrange values, so that probabilities stay probabilities.
_REARRANGING = {
    *("convert_element_type", "copy", "copy_p", "sharding_constraint", "broadcast_in_dim"),
    *("reshape", "squeeze", "transpose", "slice", "dynamic_slice", "stack"),
}
_CALLS = {"jit", "pjit", "closed_call", "checkpoint", "remat2", "custom_jvp_call"}
_LIBRARIES = tuple(str(Path(library.__file__).parent) for library in (jax, keras))


def gradient(function: Callable[[Nest], Nest], at: Nest, cotangents: Nest = None) -> Nest:
    return gradient_with_aux(lambda at: (function(at), None), at, cotangents)[0]


def gradient_with_aux(
    function: Callable[[Nest], tuple[Nest, Nest]], at: Nest, cotangents: Nest = None
) -> tuple[Nest, Nest]:
    value, pull_back, extra = jax.vjp(function, jax.tree.map(OPS.convert, at), has_aux=True)
    given = jax.tree.map(jnp.ones_like, value) if cotangents is None else cotangents
    return pull_back(jax.tree.map(_cotangent, value, given))[0], extra


def vjp_at_marks(run: Callable[[Mark], tuple[list[Tensor], Nest]]) -> tuple[Nest, PullBack]:
    """The gradient in a marked tensor is found as the gradient in zeros that are added to it."""
    specs = []

    def measure(tensor: Tensor) -> Tensor:
        specs.append((tensor.shape, tensor.dtype))
        return tensor

    def nudged(zeros: list[Tensor]) -> Nest:
        remaining = iter(zeros)
        return run(lambda tensor: tensor + next(remaining))

    jax.eval_shape(lambda: run(measure))
    values, back, extra = jax.vjp(nudged, [jnp.zeros(*each) for each in specs], has_aux=True)
    return extra, lambda cotangents: back(list(map(_cotangent, values, cotangents)))[0]


def minimizer(
    loss: Callable[..., Tensor],
    model: keras.Layer,
    variables: Sequence[keras.Variable],
    optimizer: keras.Optimizer,
) -> Callable[..., None]:
    everything, trained = model.variables, positions_of(variables, model.variables)

    def replaced(values: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        by_position = dict(zip(trained, weights, strict=True))
        return [by_position.get(i, value) for i, value in enumerate(values)]

    def scored(weights: list[Tensor], values: list[Tensor], batch: Nest) -> Nest:
        return _on_values(everything, replaced(values, weights), lambda: loss(*batch))

    @jax.jit
    def move(values: list[Tensor], slots: list[Tensor], batch: Nest) -> list[Tensor]:
        weights = [values[i] for i in trained]
        gradients, values = jax.grad(scored, has_aux=True)(weights, values, batch)
        weights, slots = optimizer.stateless_apply(slots, gradients, weights)
        return [*replaced(values, weights), *slots]

    def step(*batch: Nest) -> None:
        values, slots = ([v.value for v in each] for each in (everything, optimizer.variables))
        moved = move(values, slots, batch)
        for variable, value in zip([*everything, *optimizer.variables], moved, strict=True):
            variable.assign(value)

    return step


def with_custom_gradient(
    function: Callable[..., tuple[Nest, Callable[..., Nest]]],
) -> Callable[..., Nest]:
    return lambda *arguments: function(*arguments)[0]


def on_backward(value: Tensor, note: Callable[[], None]) -> Tensor:
    def backward(_: None, cotangent: Tensor) -> tuple[Tensor]:
        note()
        return (cotangent,)

    noted = jax.custom_vjp(lambda value: value)
    noted.defvjp(lambda value: (value, None), backward)
    return noted(value)


def count_gradients(tensors: list[Tensor]) -> int:
    traces = {id(trace) for tensor in tensors for trace in _gradient_traces(tensor)}
    return min(len(traces), 2)


@contextlib.contextmanager
def recording_reads(*, is_on: bool = True) -> Iterator[Callable[[], Sequence[Any]]]:
    """On JAX a captured variable is a constant of the trace, which `Program.variables` lists."""
    yield list


class TracedCall:
    def __init__(self, function: Callable[[Nest], dict[str, Tensor]]) -> None:
        def run(inputs: Nest, values: list[Tensor]) -> dict[str, Tensor]:
            return _on_values(self._variables, values, lambda: function(inputs))[0]

        self._variables: Sequence[keras.Variable] = ()
        self._run = jax.jit(run)

    def __call__(self, inputs: Nest, variables: Sequence[keras.Variable]) -> dict[str, Tensor]:
        self._variables = variables
        inputs = jax.tree.map(OPS.convert, keras.tree.lists_to_tuples(inputs))
        return self._run(inputs, [variable.value for variable in variables])


def _gradient_traces(tensor: Tensor) -> list[Any]:
    """The traces of the gradients being taken in a tensor. One outside a `jit` does not show."""
    return [each._trace for each in _unwrapped(tensor) if type(each).__name__ in _OF_GRADIENTS]


def trace_of(tensor: Tensor) -> Any:
    """The trace of the innermost `jit`, `checkpoint` or loop around a tensor, or None."""
    *_, innermost = _unwrapped(tensor)
    return innermost._trace if isinstance(innermost, jax.core.Tracer) else None


def is_probability(tracer: Tensor) -> bool:
    """Whether it came from a softmax or a sigmoid."""
    _require_readable_tracers()
    *wrappers, innermost = _unwrapped(tracer)
    if isinstance(innermost, jax.core.Tracer):
        return _was_squashed(innermost)
    # Under `grad` alone only the tangent has a history, and adding a constant leaves none in it.
    tangents = [each.tangent for each in wrappers if type(each).__name__ in _OF_GRADIENTS]
    return any(map(_was_squashed, tangents)) and bool(jnp.all((innermost >= 0) & (innermost <= 1)))


def _on_values(
    variables: Sequence[keras.Variable], values: Sequence[Tensor], function: Callable[[], Nest]
) -> tuple[Nest, list[Tensor]]:
    """Makes variables the arguments of a compiled function, which would take them for constants.

    It returns the function's result and the variables' next values.
    """
    pairs = list(zip(variables, values, strict=True))
    with keras.StatelessScope(pairs, initialize_variables=False) as scope:
        return function(), list(map(scope.get_current_value, variables))


def _cotangent(value: Tensor, given: Tensor | None) -> Tensor:
    if not jnp.issubdtype(value.dtype, jnp.inexact):
        return np.zeros(value.shape, jax.dtypes.float0)
    return jnp.zeros_like(value) if given is None else jnp.asarray(given, value.dtype)


def _unwrapped(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, and what lies inside each `grad` and `vmap` around it."""
    yield tensor
    if type(tensor).__name__ in _OF_GRADIENTS:
        yield from _unwrapped(tensor.primal)
    elif type(tensor).__name__ == "BatchTracer":
        yield from _unwrapped(tensor.val)


def _was_squashed(value: Any, jaxpr: Any = None) -> bool:
    """`value` is a tracer of a trace that is running, or a variable of a finished `jaxpr`."""
    if jaxpr is None:
        equation, variable = getattr(value, "parent", None), getattr(value, "val", None)
    else:
        makers = (each for each in jaxpr.eqns if any(out is value for out in each.outvars))
        equation, variable = next(makers, None), value
    if equation is None:
        return False
    name = equation.primitive.name
    if name == "logistic" or _is_in_activation(equation):
        return True
    if name in _CALLS:
        called = next(iter(core.jaxprs_in_params(equation.params)))
        position = [each is variable for each in equation.outvars].index(True)
        return _was_squashed(called.outvars[position], called)
    return name in _REARRANGING and _was_squashed(equation.invars[0], jaxpr)


def _is_in_activation(equation: Any) -> bool:
    """JAX writes a softmax as several operations, so this looks at the function that made one."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    # A cached trace keeps the frames of its first caller, which say nothing of this one.
    own = itertools.takewhile(lambda frame: "trace_to_jaxpr" not in frame.function_name, frames)
    return any(
        frame.function_name in ("softmax", "sigmoid") and frame.file_name.startswith(_LIBRARIES)
        for frame in own
    )


@functools.cache
def _require_readable_tracers() -> None:
    found = []

    def look(logits: Tensor) -> None:
        for activation in (keras.activations.softmax, keras.activations.log_softmax):
            found.append(_was_squashed(activation(logits)))

    jax.make_jaxpr(look)(jax.ShapeDtypeStruct((2, 3), "float32"))
    if found != [True, False]:
        raise RuntimeError(
            f"tfp_bdl cannot tell probabilities from logits in JAX {jax.__version__}. Upgrade "
            "tfp_bdl, or install a JAX that it is tested with: 0.10 to 0.12."
        )
