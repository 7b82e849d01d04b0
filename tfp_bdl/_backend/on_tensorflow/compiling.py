"""Tracing, compiling and vectorising functions.

It also has what a traced function needs from its backend: assigning variables in a branch, and
products in full precision.
"""

import contextlib
import functools
import platform
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tfp_bdl._base import DType, Nest, warn

_Function = TypeVar("_Function", bound=Callable[..., Any])
_FEWEST_TO_FUSE = 1000  # Elements of a tensor. For fewer, a call of XLA costs more than it saves.

# What a run raises for bad data, what XLA raises for an operation that it lacks, and what tracing
# raises for code that needs values.
BAD_DATA_ERRORS: tuple[type[Exception], ...] = (tf.errors.InvalidArgumentError,)
XLA_ERRORS: tuple[type[Exception], ...] = (*BAD_DATA_ERRORS, tf.errors.UnimplementedError)
TRACING_ERRORS: tuple[type[Exception], ...] = (tf.errors.OperatorNotAllowedInGraphError,)
# The dtype of a variable that holds unsigned 32-bit words.
KEY_DTYPE = "int64"
# Whether a traced function can read a variable that Keras does not track.
HAS_UNTRACKED_VARIABLES = True


def without_autograph(function: _Function) -> _Function:
    """Keeps AutoGraph from rewriting the function and all that it calls."""
    return tf.autograph.experimental.do_not_convert(function)


def skip_autograph(function: _Function) -> _Function:
    """As `without_autograph`, but AutoGraph stays on for a user's `tf.map_fn` further in."""
    vars(function)["autograph_info__"] = None  # AutoGraph's mark of a converted function.
    return function


def with_autograph(function: _Function) -> _Function:
    """Turns AutoGraph on for a user's function that is called from ours, which has it off."""
    return tf.autograph.to_graph(function)


def jit(
    function: Callable[..., Any], *, xla: bool = False, autograph: bool = False, loose: bool = False
) -> Callable[..., Any]:
    """Traces the function. With `loose`, arguments of varying shapes cause fewer new traces."""
    # TensorFlow counts traces by a function's code, and so would warn of retracing after five runs
    # that each trace once. A partial has no code, and is counted alone.
    own = functools.partial(function)
    return tf.function(own, jit_compile=xla or None, autograph=autograph, reduce_retracing=loose)


def jit_disposable(function: Callable[..., Any], *like: Nest, xla: bool) -> Callable[..., Any]:
    """As `jit`, for eager calls on arguments `like` these, but its machine code is freed with it.

    A device keeps all that XLA has compiled for it, and the eager devices last as long as the
    process. So the function runs in a session, which has a CPU device of its own. A session is not
    used if the function reads a table or a variable, which it could not share, or if there is an
    accelerator, to which it would copy the arguments in each call.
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


def trace_for_specs(function: Callable[..., Any], *specs: Nest) -> Callable[..., Any]:
    """Traces the function now, for arguments of these specs."""
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def call_for_any_batch(function: Any, batch: Nest, *others: Nest) -> Nest:
    """Calls a result of `jit`, which is traced once for all numbers of examples in `batch`."""
    return function.get_concrete_function(batch_specs(batch), *others)(batch, *others)


def in_float64(function: Callable[[Nest], Nest]) -> Callable[[Nest], Nest]:
    """Runs a function of a batch in a library that has float64. On JAX, that is NumPy."""
    return functools.partial(call_for_any_batch, jit(function))


def map_fused(function: Callable[..., Any]) -> Callable[..., list[Any]]:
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


def for_loops(function: Callable[..., Nest]) -> Callable[..., Nest]:
    """Prepares a function of tensors that a loop will differentiate. Only JAX on a CPU needs it."""
    return function


def softplus(raw: tf.Tensor) -> tf.Tensor:
    """A softplus that is fast under XLA, for a `map_fused` function with a custom gradient."""
    if raw.dtype != tf.float32 or not is_in_xla():
        return tf.nn.softplus(raw)
    # XLA's log1p is slow. log1p(e) = 2 atanh(z) with z <= 1/3, where seven terms are exact.
    small = tf.exp(-tf.abs(raw))
    z = small / (2 + small)
    return tf.nn.relu(raw) + z * tf.math.polyval([2 / n for n in range(13, 0, -2)], z * z)


def spec(shape: Sequence[int | None], dtype: DType) -> tf.TensorSpec:
    """A length of None is unknown. JAX cannot trace for that, and uses an arbitrary length."""
    return tf.TensorSpec(shape, dtype)


def batch_specs(batch: Nest) -> Nest:
    """The specs of a batch of any number of examples; on JAX, of this number."""
    return tf.nest.map_structure(
        lambda t: t if t is None else spec([None, *t.shape[1:]], t.dtype), batch
    )


def key_of_specs(specs: Nest) -> Hashable:
    return repr(specs)


def covering_specs(first: Nest, second: Nest) -> Nest:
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


def dry_run(action: Callable[[], None]) -> None:
    """Runs the action's Python code, and adds no operation to a function being traced."""
    if tf.executing_eagerly():
        action()
    else:
        tf.function(action).get_concrete_function()


@contextlib.contextmanager
def outside_trace() -> Iterator[None]:
    with tf.init_scope():
        yield


def current_trace() -> Any:
    """The graph being traced, or None. Each loop, branch and nested function has its own."""
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


@contextlib.contextmanager
def outside_control_flow(most: int) -> Iterator[Hashable]:
    """Adds operations outside up to `most` enclosing loops and branches, and yields that trace."""
    graph = inner = current_trace()
    while most and getattr(graph, "is_control_flow_graph", False):
        graph, most = graph.outer_graph, most - 1
    with contextlib.nullcontext() if graph is inner else graph.as_default():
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


def untracked_variable(value: tf.Tensor) -> Any:
    """A variable that Keras does not save, but that traces read and an export includes."""
    return tf.Variable(value, trainable=False)


def is_in_xla() -> bool:
    """Whether the function being traced will be compiled with XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


@functools.cache
def has_xla() -> bool:
    uses_metal = platform.system() == "Darwin" and tf.config.list_physical_devices("GPU")
    return not uses_metal


def has_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())


def assign_one_of(
    variables: Sequence[Any], cases: Sequence[tuple[Any, Callable[[], Sequence[tf.Tensor]]]]
) -> None:
    """Assigns the values of the one case whose condition holds, and computes no other case."""

    def assign(compute: Callable[[], Sequence[tf.Tensor]]) -> None:
        for variable, value in zip(variables, compute(), strict=True):
            variable.assign(value)

    for condition, compute in cases:
        _run_if(condition, functools.partial(assign, compute))


def waiting_for(gradients: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """Makes the operations of the block wait for the batch.

    Keras 3.13 reads the batch inside the step's graph. Where data of unknown length ends, that
    fails, but whatever does not wait for it runs, such as counting the step. The last layer's
    gradient is the first to be ready, so waiting for it delays nothing.
    """
    return tf.control_dependencies([g for g in gradients if tf.is_symbolic_tensor(g)][-1:])


def scale_gradient(gradient: Any, factor: tf.Tensor) -> Any:
    """The gradient times a scalar. A sparse gradient stays sparse."""
    return tf.scalar_mul(tf.cast(factor, gradient.dtype), gradient)


def variables_to_list(variables: Sequence[keras.Variable]) -> list[keras.Variable]:
    """Which of these unsaved variables an optimizer must list, for a step to assign them."""
    return []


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
    """The stacked results of `function` on each draw. The draws lie along a leading axis."""
    last = tf.nest.flatten(draws)[-1]
    if last.shape[0] is not None:
        return tf.vectorized_map(function, draws)

    # Given tensors of unknown length, TensorFlow would trace a test for broadcasting of each one.
    @without_autograph
    def of_draw(index: tf.Tensor) -> list[tf.Tensor]:
        return function(tf.nest.map_structure(lambda each: tf.gather(each, index), draws))

    return tf.vectorized_map(of_draw, tf.range(tf.shape(last)[0]))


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

    @without_autograph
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


@contextlib.contextmanager
def full_precision(feature: str) -> Iterator[None]:
    """Keeps the block's float32 products in float32, which GPUs and TPUs would round.

    If a function is being traced on entry, it runs later, so rounding then stays off, with a
    warning that names `feature`. Without an accelerator nothing changes.
    """
    if not has_accelerator():
        yield
        return
    with _rounding.held_off():
        if not tf.executing_eagerly() and _rounding.leave_off():
            warn(
                f"{feature} needs float32 products in full precision, which GPUs and TPUs round by "
                "default. That rounding is now off for the whole process, which may slow other "
                "models. To choose that yourself, and see no warning, first call "
                "`tf.config.experimental.enable_tensor_float_32_execution(False)`."
            )
        yield


def _run_if(condition: tf.Tensor, action: Callable[[], None]) -> None:
    """`tf.cond` as a loop of at most one iteration: XLA runs a branch on one core only."""

    def body(_: tf.Tensor) -> list[tf.Tensor]:
        action()
        return [tf.constant(False)]

    tf.while_loop(lambda pending: pending, body, [condition])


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
    """A loop's gradient would take minutes, and strings and grouped convolutions would fail."""
    if operation.type.startswith("Conv") and operation.type.endswith(("2D", "3D")):
        channels = operation.get_attr("data_format").index(b"C")
        return operation.inputs[0].shape[channels] == operation.inputs[1].shape[-2]
    is_compiled = "_XlaMustCompile" in operation.node_def.attr  # Keras's grouped convolutions are.
    return not (is_compiled or operation.type.endswith("While") or "StringSplit" in operation.type)


class _RoundingSwitch:
    """TensorFlow's switch for TF32 and bfloat16 products, which is off while any thread holds it.

    There is one switch for the whole process. A GPU's kernel reads it as it runs and XLA as it
    compiles, so setting it only around a trace would do nothing.
    """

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
        """Keeps the switch off after its holders leave. Returns whether it would have gone on."""
        with self._lock:
            was_on, self._rounds_afterwards = self._rounds_afterwards, False
        return was_on


_rounding = _RoundingSwitch()
