"""What JAX's private tracers show: the transformations around a value, and where it came from."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import keras
from jax import numpy as jnp
from jax.extend import core

from tfp_bdl._base.types import Tensor

_OF_GRADIENTS = ("JVPTracer", "LinearizeTracer")
# They only rearrange values, so that probabilities stay probabilities.
_REARRANGING = {
    *("convert_element_type", "copy", "copy_p", "sharding_constraint", "broadcast_in_dim"),
    *("reshape", "squeeze", "transpose", "slice", "dynamic_slice", "stack"),
}
_CALLS = {"jit", "pjit", "closed_call", "checkpoint", "remat2", "custom_jvp_call"}
_LIBRARIES = tuple(str(Path(library.__file__).parent) for library in (jax, keras))


def gradient_traces(tensor: Tensor) -> list[Any]:
    """Those of the gradients being taken in it. One from outside a `jit` does not show."""
    return [each._trace for each in _unwrapped(tensor) if type(each).__name__ in _OF_GRADIENTS]


def trace_of(tensor: Tensor) -> Any:
    """That of the innermost `jit`, `checkpoint` or loop which it is in; None if it has a value."""
    *_, innermost = _unwrapped(tensor)
    return innermost._trace if isinstance(innermost, jax.core.Tracer) else None


def is_squashed(tracer: Tensor) -> bool:
    """Whether it came from a softmax or a sigmoid."""
    _require_readable_tracers()
    *wrappers, innermost = _unwrapped(tracer)
    if isinstance(innermost, jax.core.Tracer):
        return _was_squashed(innermost)
    # Under `grad` alone only the tangent has a history, and adding a constant leaves none in it.
    tangents = [each.tangent for each in wrappers if type(each).__name__ in _OF_GRADIENTS]
    return any(map(_was_squashed, tangents)) and bool(jnp.all((innermost >= 0) & (innermost <= 1)))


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
