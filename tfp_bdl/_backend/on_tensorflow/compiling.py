"""Tracing and compiling functions."""

import contextlib
import functools
import platform
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tfp_bdl._base import DType, Nest, warn

# MERGED compiling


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
    from tensorflow.python.eager import context

    compiled: Any = jit(function, xla=xla)
    traced = compiled.get_concrete_function(*like)
    if has_accelerator() or any(t.dtype in (tf.resource, tf.variant) for t in traced.inputs):
        return compiled
    with tf.Graph().as_default() as graph:
        inputs = [tf.compat.v1.placeholder(each.dtype, each.shape) for each in traced.inputs]
        count = len(inputs) - len(traced.captured_inputs)
        outputs = traced._call_flat(inputs[:count], captured_inputs=inputs[count:])
    config = context.context().config  # A copy of what `tf.config` has set, such as the threads.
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


def current_trace() -> Any:
    """The graph being traced, or None. Each loop, branch and nested function has its own."""
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


@contextlib.contextmanager
def outside_control_flow() -> Iterator[Hashable]:
    """Adds operations before the loops and branches being traced, to the trace that it yields."""
    graph = current_trace()
    if not getattr(graph, "is_control_flow_graph", False):
        yield graph
        return
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    with graph.as_default():
        yield graph


def is_in_control_flow_of(inner: Any, outer: tf.Graph | None) -> bool:
    """Whether the graph `inner` lies in a loop or branch of `outer`."""
    is_controlled = False
    while hasattr(inner, "outer_graph"):
        is_controlled |= getattr(inner, "is_control_flow_graph", False)
        inner = inner.outer_graph
        if inner is outer:
            return is_controlled
    return False


def untraced_copy(function: Any, rebind: Callable[[Any], Any]) -> Any:
    """A copy of a `tf.function` that has no traces and runs `rebind(its Python function)`.

    It is None for any other callable.
    """
    if not isinstance(function, tf.types.experimental.PolymorphicFunction):
        return None
    return tf.function(
        rebind(function.python_function),
        input_signature=function.input_signature,
        autograph=function._autograph,
        jit_compile=function._jit_compile,
    )


def is_in_xla() -> bool:
    """Whether the function being traced will be compiled with XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


@functools.cache
def has_xla() -> bool:
    uses_metal = platform.system() == "Darwin" and tf.config.list_physical_devices("GPU")
    return not uses_metal


def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


# MERGED updating:
# Applying an optimizer's update to one variable, compiled whether or not the model is.
#
# XLA can slow a model's convolutions, but an update gains from it always: unfused, each of its
# operations is a pass over memory.


# It gives what to add to the variable, and the slots' next values.
Move: TypeAlias = Callable[[], tuple[tf.Tensor, Sequence[tf.Tensor]]]


class FusedUpdates:
    """Runs `update(tag, variable, slots, *tensors)`, compiled once per tag, shape and device."""

    def __init__(self, update: Callable[..., None]) -> None:
        self._update = update
        self._compiled: dict[Hashable, Callable[..., None]] = {}

    def __call__(self, tag: Hashable, variable: Any, slots: Sequence[Any], *tensors: Any) -> None:
        slots = [copy_beside(variable, slot) for slot in slots]
        if is_in_xla() or not has_xla():
            self._update(tag, variable, slots, *tensors)
            return
        signature = (tag, tuple(variable.shape), variable.dtype, variable.device)
        if signature not in self._compiled:
            update = functools.partial(self._update, tag)
            self._compiled[signature] = jit(update, xla=True)
        self._compiled[signature](variable, slots, *tensors)


def write(variable: Any, slots: Sequence[Any], move: Move) -> None:
    displacement, state = move()
    for slot, value in zip(slots, state, strict=True):
        slot.assign(value)
    variable.assign_add(tf.cast(displacement, variable.dtype))


def write_one_of(variable: Any, slots: Sequence[Any], cases: Sequence[tuple[Any, Move]]) -> None:
    """Computes only the move whose condition holds. Exactly one must."""
    for condition, move in cases:
        run_if(condition, functools.partial(write, variable, slots, move))


def assign_one_of(
    variables: Sequence[Any], cases: Sequence[tuple[Any, Callable[[], Sequence[tf.Tensor]]]]
) -> None:
    """Assigns the values of the one case whose condition holds, and computes no other case."""

    def assign(compute: Callable[[], Sequence[tf.Tensor]]) -> None:
        for variable, value in zip(variables, compute(), strict=True):
            variable.assign(value)

    for condition, compute in cases:
        run_if(condition, functools.partial(assign, compute))


def run_if(condition: tf.Tensor, action: Callable[[], None]) -> None:
    """`tf.cond` as a loop of at most one turn: XLA runs a branch on one core, a loop on all."""

    def body(_: tf.Tensor) -> list[tf.Tensor]:
        action()
        return [tf.constant(False)]

    tf.while_loop(lambda pending: pending, body, [condition])


def after(gradients: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """What is done inside it waits for the batch.

    Keras 3.13 reads the batch inside the step's graph. Where data of unknown length ends, that
    fails, but whatever does not wait for it runs, such as counting the step. The last layer's
    gradient is the first to be ready, so waiting for it delays nothing.
    """
    return tf.control_dependencies([g for g in gradients if tf.is_symbolic_tensor(g)][-1:])


def scaled(gradient: Any, factor: tf.Tensor) -> Any:
    """A sparse one stays sparse."""
    return tf.scalar_mul(tf.cast(factor, gradient.dtype), gradient)


def to_carry(variables: Sequence[keras.Variable]) -> list[keras.Variable]:
    """Of those that a step assigns and no file holds, the ones that an optimizer must list."""
    return []


def copy_beside(local: Any, variable: Any) -> Any:
    """The copy of a mirrored variable that lies on the device of `local`."""
    variable = variable.value if isinstance(variable, keras.Variable) else variable
    if isinstance(local, tf.distribute.DistributedValues):
        return variable
    copies = tf.distribute.get_strategy().experimental_local_results(variable)
    return next((copy for copy in copies if copy.device == local.device), variable)


def device_of(variable: Any) -> Hashable:
    return (variable.value if isinstance(variable, keras.Variable) else variable).device


def scope_of(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager[Any]:
    """In which to add variables to an optimizer that has been built."""
    return optimizer._distribution_strategy.scope()


# MERGED vectorizing:
# Running a function on each example of a batch, or on each draw, vectorised where that pays.


def map_examples(function: Callable[[Any], Any], batch: Any) -> Any:
    """The stacked results of `function` on each example, which it gets as a batch of one."""

    @tf.autograph.experimental.do_not_convert
    def on_example(example: Any) -> Any:
        return function(tf.nest.map_structure(lambda row: row[tf.newaxis], example))

    specs = tf.nest.map_structure(lambda part: tf.TensorSpec(part.shape[1:], part.dtype), batch)
    traced = tf.function(on_example, autograph=False).get_concrete_function(specs)
    if not all(map(_can_vectorize, traced.graph.get_operations())):
        dtypes = tf.nest.map_structure(lambda part: part.dtype, traced.structured_outputs)
        return tf.map_fn(on_example, batch, fn_output_signature=dtypes)
    return tf.vectorized_map(on_example, batch)


def vectorize_draws(function: Callable[[Any], list[tf.Tensor]], draws: Any) -> list[tf.Tensor]:
    return tf.vectorized_map(function, draws)


def loop_over_draws(
    function: Callable[[Nest], list[tf.Tensor]],
    draws: Nest,
    like: Sequence[Any],
    *,
    for_export: bool = False,
) -> list[tf.Tensor]:
    """As `vectorize_draws`, but holding only one draw's activations at a time.

    `like` has the dtypes and shapes of one draw's results. With `for_export` the loop needs no
    `TensorArray`, which LiteRT and ONNX lack; but its time is quadratic in the number of draws,
    and a TPU refuses its dynamic shapes.
    """

    @as_written
    def of_draw(index: tf.Tensor) -> list[tf.Tensor]:
        def take(tensor: tf.Tensor) -> tf.Tensor:
            return tf.gather(tensor, index) if for_export else tensor[index]

        return function(tf.nest.map_structure(take, draws))

    last = tf.nest.flatten(draws)[-1]
    if for_export:
        return _loop_appending(of_draw, last.shape[0], like)
    dtypes = [each.dtype for each in like]
    indices = tf.range(tf.shape(last)[0])
    return tf.map_fn(of_draw, indices, fn_output_signature=dtypes, parallel_iterations=1)


def _loop_appending(
    function: Callable[[tf.Tensor], list[tf.Tensor]], count: int, like: Sequence[Any]
) -> list[tf.Tensor]:
    """Stacks the results for the indices up to `count`, by appending them to flat tensors."""

    def step(index: tf.Tensor, results: list[tf.Tensor], _: Nest) -> Nest:
        found = function(index)
        pairs = zip(results, found, strict=True)
        results = [tf.concat([old, tf.reshape(new, [-1])], 0) for old, new in pairs]
        return index + 1, results, [tf.shape(each) for each in found]

    results = [tf.zeros([1], each.dtype) for each in like]  # Converters refuse an empty tensor.
    shapes = [tf.zeros([each.shape.rank], tf.int32) for each in like]
    _, results, shapes = tf.while_loop(
        lambda index, *_: index < count,
        step,
        (0, results, shapes),
        shape_invariants=(
            tf.TensorShape([]),
            [tf.TensorShape([None])] * len(like),
            [each.shape for each in shapes],
        ),
        parallel_iterations=1,
        maximum_iterations=count,
    )
    return [
        tf.reshape(flat[1:], [count, *(n or shape[axis] for axis, n in enumerate(each.shape))])
        for flat, shape, each in zip(results, shapes, like, strict=True)
    ]


def _can_vectorize(operation: tf.Operation) -> bool:
    """The gradient of a recurrent layer's loop takes minutes. Words and groups would fail."""
    if operation.type.startswith("Conv") and operation.type.endswith(("2D", "3D")):
        channels = operation.get_attr("data_format").index(b"C")
        return operation.inputs[0].shape[channels] == operation.inputs[1].shape[-2]
    is_compiled = "_XlaMustCompile" in operation.node_def.attr  # As Keras's grouped ones are.
    return not (is_compiled or operation.type.endswith("While") or "StringSplit" in operation.type)


# MERGED precision:
# Keeping float32 products in float32. GPUs round their factors to TF32, and TPUs to bfloat16.
#
# TensorFlow has one switch for both, for the whole process. A GPU's kernel reads it as it runs and
# XLA as it compiles, so setting it around a trace would do nothing.


class _Switch:
    """Off while any thread holds it; the last one to leave puts it back."""

    def __init__(self) -> None:
        self._lock, self._holders, self._rounds_afterwards = threading.Lock(), 0, False

    @contextlib.contextmanager
    def held_off(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._rounds_afterwards = tf.config.experimental.tensor_float_32_execution_enabled()
            self._holders += 1
            tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders and self._rounds_afterwards:
                    tf.config.experimental.enable_tensor_float_32_execution(True)

    def leave_off(self) -> bool:
        """For a holder to call. Returns whether it would have gone back on."""
        with self._lock:
            was_on, self._rounds_afterwards = self._rounds_afterwards, False
        return was_on


_switch = _Switch()


@contextlib.contextmanager
def full_precision(feature: str) -> Iterator[None]:
    """What runs inside it, or is traced inside it, multiplies in full precision.

    A function that was being traced on entry runs later, so then the switch stays off, with a
    warning that names `feature`. Without an accelerator it is left alone.
    """
    if not has_accelerator():
        yield
        return
    with _switch.held_off():
        if not tf.executing_eagerly() and _switch.leave_off():
            warn(
                f"{feature} needs float32 products in full precision, which GPUs and TPUs round by "
                "default. That rounding is now off for the whole process, which may slow other "
                "models. To choose that yourself, and see no warning, first call "
                "`tf.config.experimental.enable_tensor_float_32_execution(False)`."
            )
        yield
