"""Tracing and compiling functions."""

import contextlib
import functools
import platform
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tfp_bdl._backend.on_tensorflow import internals
from tfp_bdl._base.types import DType, Nest

_Function = TypeVar("_Function", bound=Callable[..., Any])
_FEWEST_TO_FUSE = 1000

# What a run raises for bad data, what XLA raises for an operation that it lacks, and what tracing
# raises for code that needs values.
BAD_DATA: tuple[type[Exception], ...] = (tf.errors.InvalidArgumentError,)
UNSUPPORTED: tuple[type[Exception], ...] = (*BAD_DATA, tf.errors.UnimplementedError)
UNTRACEABLE: tuple[type[Exception], ...] = (tf.errors.OperatorNotAllowedInGraphError,)
# The dtype of a variable that holds unsigned 32-bit words.
WORDS = "int64"


def as_written(function: _Function) -> _Function:
    """Keeps AutoGraph from rewriting it, and all that it calls."""
    return tf.autograph.experimental.do_not_convert(function)


def with_autograph(function: _Function) -> _Function:
    """For a user's code, which may need AutoGraph, inside ours, which has it off."""
    return tf.autograph.to_graph(function)


def jit(
    function: Callable[..., Any], *, xla: bool = False, autograph: bool = False, loose: bool = False
) -> Callable[..., Any]:
    """With `loose` it is traced anew less often, where shapes vary."""
    return tf.function(
        function, jit_compile=xla or None, autograph=autograph, reduce_retracing=loose
    )


def disposable(function: Callable[..., Any], *like: Nest, xla: bool) -> Callable[..., Any]:
    """As `jit`, for eager calls on arguments like these. Its machine code is freed with it.

    A device keeps all that XLA has compiled for it, and the eager devices last as long as the
    process. A session has a CPU device of its own, but shares no table or variable with them, and
    would copy its arguments to an accelerator in each call.
    """
    compiled: Any = jit(function, xla=xla)
    traced = compiled.get_concrete_function(*like)
    if has_accelerator() or any(t.dtype in (tf.resource, tf.variant) for t in traced.inputs):
        return compiled
    with tf.Graph().as_default() as graph:
        inputs = [tf.compat.v1.placeholder(each.dtype, each.shape) for each in traced.inputs]
        outputs = internals.call_with_captures(traced, inputs)
    config = internals.eager_config()
    config.graph_options.rewrite_options.disable_meta_optimizer |= xla  # As in an eager call.
    session = tf.compat.v1.Session(graph=graph, config=config)

    def run(*arguments: Nest) -> Nest:
        given = [each for each in tf.nest.flatten(arguments) if each is not None]
        feeds = dict(zip(inputs, map(np.asarray, given + traced.captured_inputs), strict=True))
        return tf.nest.map_structure(tf.constant, session.run(outputs, feeds))

    return run


def for_specs(function: Callable[..., Any], *specs: Nest) -> Callable[..., Any]:
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def for_any_batch(function: Any, batch: Nest, *others: Nest) -> Nest:
    """Calls a result of `jit`, which is traced once for all numbers of examples in `batch`."""
    return function.get_concrete_function(batch_specs(batch), *others)(batch, *others)


def for_any_length(function: Callable[..., Any], *like: Any) -> Callable[..., Any]:
    """A function of arrays of these ranks, and the first one's width. NumPy's have no trace."""
    specs = [tf.TensorSpec([None] * each.ndim, each.dtype) for each in like]
    if like[0].ndim > 1:
        specs[0] = tf.TensorSpec([*specs[0].shape[:-1], like[0].shape[-1]], specs[0].dtype)
    return for_specs(function, *specs)


def in_double(function: Callable[[Nest], Nest]) -> Callable[[Nest], Nest]:
    """A function of a batch, run where there is float64. On JAX that is in NumPy."""
    return functools.partial(for_any_batch, jit(function))


def fused(function: Callable[..., Any]) -> Callable[..., list[Any]]:
    """Maps `function` over lists with an entry per variable, in one XLA call where that pays."""

    def mapped(*columns: Sequence[Any]) -> list[Any]:
        return [function(*row) for row in zip(*columns, strict=True)]

    @functools.cache
    def compiled(*signature: Any) -> Any:
        return jit(mapped, xla=True)

    def run(firsts: Sequence[tf.Tensor], *others: Sequence[Any]) -> list[Any]:
        if firsts[0].shape.num_elements() < _FEWEST_TO_FUSE or tf.executing_eagerly():
            return mapped(firsts, *others)
        return compiled(firsts[0].dtype, *(tuple(t.shape) for t in firsts))(firsts, *others)

    return run


def softplus(raw: tf.Tensor) -> tf.Tensor:
    """For a `fused` function, whose gradient is written out."""
    if raw.dtype != tf.float32 or not is_in_xla():
        return tf.nn.softplus(raw)
    # XLA's log1p is slow. log1p(e) = 2 atanh(z) with z <= 1/3, where seven terms are exact.
    small = tf.exp(-tf.abs(raw))
    z = small / (2 + small)
    return tf.nn.relu(raw) + z * tf.math.polyval([2 / n for n in range(13, 0, -2)], z * z)


def spec(shape: Sequence[int | None], dtype: DType) -> tf.TensorSpec:
    """JAX cannot trace for an unknown length, and takes None for some length."""
    return tf.TensorSpec(shape, dtype)


def batch_specs(batch: Nest) -> Nest:
    """For all numbers of examples; on JAX, for this one."""
    return tf.nest.map_structure(
        lambda t: t if t is None else spec([None, *t.shape[1:]], t.dtype), batch
    )


def key_of(specs: Nest) -> Hashable:
    return repr(specs)


def widened(first: Nest, second: Nest) -> Nest:
    """Specs that cover both nests, or None if there are none."""

    def cover(a: tf.TensorSpec | None, b: tf.TensorSpec | None) -> tf.TensorSpec | None:
        if a == b:
            return a
        if a is None or b is None or a.dtype != b.dtype or a.shape.rank != b.shape.rank:
            raise ValueError
        return a.most_specific_common_supertype([b])

    try:
        return tf.nest.map_structure(cover, first, second)
    except (TypeError, ValueError):
        return None


def rehearse(action: Callable[[], None]) -> None:
    """Runs its Python code, and leaves nothing in a function that is being traced."""
    action() if tf.executing_eagerly() else tf.function(action).get_concrete_function()


@contextlib.contextmanager
def outside_trace() -> Iterator[None]:
    with tf.init_scope():
        yield


def outside_control_flow() -> contextlib.AbstractContextManager[Hashable]:
    """Operations go before the loops and branches being traced, into the trace that it yields."""
    return internals.outside_control_flow()


def current_trace() -> Any:
    """It is another inside a loop, a branch or a nested function."""
    return internals.current_graph()


def untraced(value: Any, rebind: Callable[[Any], Any]) -> Any:
    """If it is a `tf.function`, one of `rebind(its Python function)` without a trace; or None."""
    is_traced = isinstance(value, tf.types.experimental.PolymorphicFunction)
    return internals.retraceable(value, rebind) if is_traced else None


def must_run_eagerly(model: keras.Layer) -> bool:
    return bool(getattr(model, "run_eagerly", False))


def is_in_xla() -> bool:
    """Whether the function being traced will be compiled with XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


@functools.cache
def has_xla() -> bool:
    uses_metal = platform.system() == "Darwin" and tf.config.list_physical_devices("GPU")
    return not uses_metal


def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())
