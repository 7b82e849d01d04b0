"""A traced function as a graph that can be read, compared, run in parts and linearised.

TensorFlow's own forward-mode derivatives are made of gradient kernels, which LiteRT and ONNX lack,
and they fail in loops. So the usual operations have rules here, and a graph with any other
operation is differentiated twice in reverse mode.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfp_bdl._base import Nest
from tfp_bdl._graph import programs
from tfp_bdl._graph.programs import Graph, digest

# Stateful operations that always give the same result. A call or loop does, if its body does.
_DETERMINISTIC = (
    *("LookupTable", "ReadVariableOp", "ResourceGather", "Assert", "CheckNumerics", "Print"),
    *("StatefulPartitionedCall", "While", "If", "Case"),
)
_RANDOM = ("Random", "Rng", "Multinomial", "TruncatedNormal", "ParameterizedTruncatedNormal")
_VECTORIZING = {
    *programs.OF_DENSE_NETWORKS,
    *(
        "Mean",
        "Sum",
        "Max",
        "SquaredDifference",
        "StopGradient",
        "Erfc",
        "Erfinv",
        "Log1p",
        "Expm1",
    ),
    *("Abs", "Sign", "Pow", "Sin", "Cos", "Less", "LessEqual", "Greater", "GreaterEqual", "Equal"),
    *("ExpandDims", "Squeeze", "StridedSlice", "Pack", "Unpack", "Transpose", "IdentityN", "AddN"),
    *(
        "Einsum",
        "BatchMatMulV2",
        "BitwiseAnd",
        "BitwiseOr",
        "BitwiseXor",
        "LeftShift",
        "RightShift",
    ),
}

# Abramowitz & Stegun 1964, 7.1.26 for erfc, highest power first. The error is below 1.5e-7.
_ERFC_RATE = 0.3275911
_ERFC_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)

_Tangent: TypeAlias = tf.Tensor | None
_Rule = Callable[[tf.Operation, list[_Tangent]], list[tf.Tensor]]

_SELU_SCALE, _SELU_FLOOR = 1.0507009873554805, -1.7580993408473766
_CONSTANT = {"StopGradient", "ZerosLike", "OnesLike", "Floor", "Ceil", "Round", "Sign"}
# Linear in all their real inputs together.
_LINEAR = {
    *("Identity", "IdentityN", "Cast", "Neg", "AddN", "Reshape", "Squeeze", "ExpandDims"),
    *("Transpose", "BroadcastTo", "Tile", "ConcatV2", "Pack", "Unpack", "Split", "SplitV", "Slice"),
    *("StridedSlice", "GatherV2", "Pad", "PadV2", "MirrorPad", "Sum", "Mean", "Cumsum", "AvgPool"),
    *("AvgPool3D", "ResizeBilinear", "ResizeNearestNeighbor", "SpaceToBatchND", "BatchToSpaceND"),
    *("SelectV2", "EnsureShape", "Add", "AddV2", "Sub", "BiasAdd"),
}
_BILINEAR = {
    *("Mul", "MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "Conv2D", "Conv3D"),
    *("DepthwiseConv2dNative", "Conv2DBackpropInput"),
}
# The slope in each input, from the inputs and then the output.
_SLOPES: dict[str, Callable[..., Sequence[Any]]] = {
    "Relu": lambda x, y: [_one_if(x > 0, x)],
    "Relu6": lambda x, y: [_one_if((x > 0) & (x < 6), x)],
    "LeakyRelu": lambda x, y: [tf.where(x > 0, tf.ones_like(x), y.op.get_attr("alpha"))],
    "Elu": lambda x, y: [tf.minimum(y, 0) + 1],
    "Selu": lambda x, y: [tf.where(x < 0, y - _SELU_FLOOR, _SELU_SCALE)],
    "Tanh": lambda x, y: [1 - y * y],
    "Sigmoid": lambda x, y: [y * (1 - y)],
    "Softplus": lambda x, y: [tf.sigmoid(x)],
    "Erf": lambda x, y: [2 / math.sqrt(math.pi) * tf.exp(-x * x)],
    "Erfc": lambda x, y: [-2 / math.sqrt(math.pi) * tf.exp(-x * x)],
    "Exp": lambda x, y: [y],
    "Log": lambda x, y: [1 / x],
    "Sqrt": lambda x, y: [0.5 / y],
    "Rsqrt": lambda x, y: [-0.5 * y / x],
    "Square": lambda x, y: [2 * x],
    "RealDiv": lambda a, b, y: [1 / b, -y / b],
    "SquaredDifference": lambda a, b, y: [2 * (a - b), 2 * (b - a)],
    "Maximum": lambda a, b, y: [_one_if(a >= b, y), _one_if(a < b, y)],
    "Minimum": lambda a, b, y: [_one_if(a <= b, y), _one_if(a > b, y)],
}


class Program(Graph):
    """The graph of a function, traced for arguments of these specs. Tensors go by their names.

    Args:
        function: The function to trace. It may return None in place of a tensor.
        specs: A nest of specs for each argument.
        xla: Whether the function is to be compiled with XLA.
        autograph: Whether the function may run a user's code, which may need AutoGraph.
        tables: The lookup tables that the function may capture.
    """

    def __init__(
        self,
        function: Callable[..., Nest],
        specs: Sequence[Nest],
        *,
        xla: bool | None = None,
        autograph: bool = False,
        tables: Sequence[Any] = (),
    ) -> None:
        traced = tf.function(function, jit_compile=xla, autograph=autograph).get_concrete_function(
            *specs
        )
        self.traced, self._tables = traced, tables
        self.operations = _in_order(traced.graph)
        self.specs = traced.structured_input_signature[0]
        placeholders = iter(traced.inputs)
        self.inputs: Nest = tf.nest.map_structure(lambda s: s and next(placeholders), self.specs)
        self.outputs: Nest = traced.structured_outputs

    @property
    def variables(self) -> Sequence[Any]:
        """The `value` of each variable that the graph captures."""
        return self.traced.variables

    def has_effect(self, operation: tf.Operation) -> bool:
        return operation._is_stateful

    def can_hand_over(self, tensor: tf.Tensor) -> bool:
        """Whether one function can pass the tensor to another."""
        return tensor.dtype not in (tf.variant, tf.resource)

    def bytes_per_example(self, tensors: Sequence[tf.Tensor]) -> int | None:
        """The tensors' size for each example; None if their shapes are not known."""
        if not all(
            t.shape.rank and t.shape[0] is None and t.shape[1:].is_fully_defined() for t in tensors
        ):
            return None
        return sum(t.shape[1:].num_elements() * t.dtype.size for t in tensors)

    def replay(
        self,
        feeds: Mapping[str, Any],
        fetches: Sequence[tf.Tensor],
        effects: Collection[tf.Operation] = (),
        substitutes: Mapping[str, Callable[..., tf.Tensor]] | None = None,
    ) -> list[tf.Tensor]:
        """Adds the operations between the feeds and the fetches to the graph being traced.

        A tape does not see the added operations, but it sees a call of a `tf.function` around them.
        `substitutes` maps types of operation to functions that compute their float32 results.
        """
        values = {inner.name: outer for outer, inner in self.traced.graph.captures} | dict(feeds)
        wanted = [*(tensor.op for tensor in fetches if tensor.name not in values), *effects]
        for variable in self.traced.variables:  # An export keeps those that its graph has seen.
            tf.compat.v1.get_default_graph().watch_variable(variable)
        for operation in self.upstream(wanted, lambda tensor: tensor.name in values)[0]:
            inputs = [values[tensor.name] for tensor in operation.inputs]
            substitute = (substitutes or {}).get(operation.type)
            if substitute and operation.outputs[0].dtype == tf.float32:
                results = [substitute(*inputs)]
            else:
                results = _copy_operation(operation, inputs).outputs
            for old, new in zip(operation.outputs, results, strict=True):
                values.setdefault(old.name, new)
        return [values[tensor.name] for tensor in fetches]

    @functools.cached_property
    def has_custom_gradient(self) -> bool:
        """A custom gradient is a closure over this graph's tensors, so `replay` cannot copy it."""
        return any(
            node.op == "IdentityN" and "_gradient_op_type" in node.attr
            for operation in self.operations
            if operation.type != "Const"
            and not (operation.type == "IdentityN" and _is_silu(operation))
            for node in self._nodes_within(operation.node_def)
        )

    def may_vary(self, operation: tf.Operation) -> bool:
        """Whether the operation may give another result each time, as a random one does."""
        return self.has_effect(operation) and any(
            self.traced.graph.op_def_for_type(node.op).is_stateful
            and not node.op.startswith(_DETERMINISTIC)
            for node in self._nodes_within(operation.node_def)
        )

    @property
    def has_unseeded_noise(self) -> bool:
        """Whether the results depend on random numbers that the arguments do not determine."""
        wanted = [each.op for each in tf.nest.flatten(self.outputs) if each is not None]
        return any(
            node.op.startswith(_RANDOM)
            for operation in filter(self.has_effect, self.upstream(wanted, lambda _: False)[0])
            for node in self._nodes_within(operation.node_def)
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal only for programs that compute the same, whatever their layers are named."""
        tables = {id(table.resource_handle): table for table in self._tables}
        captured = [_contents(tables.get(id(each), each)) for each in self.traced.captured_inputs]
        nests = tf.nest.map_structure(
            lambda t: getattr(t, "shape", None), (self.inputs, self.outputs)
        )
        code = _canonical(self.traced.function_def, self._library)
        return digest(code, captured, nests, self.has_custom_gradient and id(self))

    @functools.cached_property
    def _library(self) -> dict[str, Any]:
        return {f.signature.name: f for f in self.traced.graph.as_graph_def().library.function}

    def _nodes_within(self, node: Any) -> Iterator[Any]:
        """The node, and the nodes of the functions that it calls."""
        yield node
        for name in _functions_named_in(node.attr.values()):
            for inner in self._library[name].node_def:
                yield from self._nodes_within(inner)


def vectorizes(operation: tf.Operation) -> bool:
    """Whether it runs well on many draws at once. A convolution would become a grouped one."""
    shapes = [tensor.shape for tensor in operation.outputs]
    return operation.type in _VECTORIZING and all(each[1:].is_fully_defined() for each in shapes)


def tables_in(values: Iterable[Any]) -> list[Any]:
    """The lookup tables and the like that are among the values, or that they hold."""
    holders = [each for each in values if isinstance(each, tf.__internal__.tracking.Trackable)]
    held = (each for holder in holders for each in tf.train.TrackableView(holder).descendants())
    kind = tf.saved_model.experimental.TrackableResource
    return list({id(each): each for each in held if isinstance(each, kind)}.values())


def linearized(
    run: Callable[[list[tf.Tensor]], tuple[list[tf.Tensor], Nest]],
    weights: list[tf.Tensor],
    deviations: dict[int, tf.Tensor],
) -> tuple[list[tf.Tensor], Nest]:
    """The heads and masks of `run(weights)`, to first order in deviations of some weights.

    A last softmax, sigmoid, exponential or softplus stays as it is, to keep a head in its range.
    """
    heads, masks = run(weights)
    return _to_first_order(
        heads, [weights[i] for i in deviations], list(deviations.values())
    ), masks


def tables_holder(tables: Sequence[Any]) -> Any:
    """An object in which an export finds the lookup tables, if it is an attribute of a layer."""
    holder = tf.Module()
    holder.tables = tables
    return holder


def _in_order(graph: tf.Graph) -> list[tf.Operation]:
    """The operations, each after its inputs. A loop's gradient adds later inputs to the loop."""
    done: dict[tf.Operation, None] = {}
    pending = graph.get_operations()[::-1]
    while pending:
        if missing := [tensor.op for tensor in pending[-1].inputs if tensor.op not in done]:
            pending += missing
        else:
            done[pending.pop()] = None
    return list(done)


def _copy_operation(operation: tf.Operation, inputs: list[tf.Tensor]) -> tf.Operation:
    """The operation, on other inputs, in the graph that is being traced."""
    from tensorflow.python.ops import handle_data_util

    graph, settings = tf.compat.v1.get_default_graph(), dict(operation.node_def.attr)
    settings.pop("_class", None)  # This attribute names operations of the old graph.
    if operation.type == "IdentityN":  # A custom gradient reads the old graph's tensors.
        settings.pop("_gradient_op_type", None)
    for name in _functions_named_in(settings.values()):
        graph._add_function_recursive(operation.graph._functions[name])
    dtypes = [tensor.dtype for tensor in operation.outputs]
    copy = graph._create_op_internal(operation.type, inputs, dtypes, attrs=settings)
    for old, new in zip(operation.outputs, copy.outputs, strict=True):
        new.set_shape(old.shape)
        handle_data_util.copy_handle_data(old, new)
    return copy


def _functions_named_in(settings: Iterable[Any]) -> list[str]:
    """The names of the functions that an operation's attributes call, such as a loop's body."""
    return [each.name for value in settings for each in (value.func, *value.list.func) if each.name]


def _is_silu(operation: tf.Operation) -> bool:
    """TensorFlow gives SiLU a custom gradient only to save memory, so that one can be dropped."""
    product = operation.inputs[0].op
    return product.type == "Mul" and product.inputs[1].op.type == "Sigmoid"


def _canonical(function: Any, library: Mapping[str, Any]) -> str:
    """A digest of a `FunctionDef`, with numbers in place of its names."""
    arguments = function.signature.input_arg
    number = {each.name: i for i, each in enumerate([*arguments, *function.node_def])}

    def renamed(reference: str) -> tuple[int, str]:
        name, _, output = reference.removeprefix("^").partition(":")
        return number[name], output

    def setting(value: Any) -> Any:
        if called := _functions_named_in([value]):
            return [_canonical(library[name], library) for name in called]
        return hashlib.sha256(value.SerializeToString(deterministic=True)).digest()

    nodes = [
        (
            node.op,
            list(map(renamed, node.input)),
            sorted((k, setting(v)) for k, v in node.attr.items() if not k.startswith("_")),
        )
        for node in function.node_def
    ]
    results = [renamed(function.ret[each.name]) for each in function.signature.output_arg]
    return digest([each.type for each in arguments], nodes, results)


def _contents(captured: Any) -> Any:
    if hasattr(captured, "export"):
        return sorted(zip(*(part.numpy().tolist() for part in captured.export()), strict=True))
    if not tf.is_tensor(captured) or not (captured.dtype.is_numeric or captured.dtype.is_bool):
        return id(captured)
    return captured.shape, hashlib.sha256(np.asarray(captured).tobytes()).digest()


@tf.autograph.experimental.do_not_convert
def _to_first_order(
    heads: Sequence[tf.Tensor], weights: Sequence[tf.Tensor], deviations: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    raw = programs.before_endings(heads)
    changes = zip(raw, _push_forward(raw, weights, deviations), strict=True)
    moved = {value.name: value if change is None else value + change for value, change in changes}
    for operation in itertools.chain(*map(programs.ending_of, heads)):
        inputs = [moved.get(tensor.name, tensor) for tensor in operation.inputs]
        moved[operation.outputs[0].name] = _copy_operation(operation, inputs).outputs[0]
    return [moved[head.name] for head in heads]


def _push_forward(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], tangents: Sequence[tf.Tensor]
) -> list[_Tangent]:
    """The Jacobian times the tangents; None for an output that does not depend on the inputs."""
    path = _between(inputs, outputs)
    rules = list(map(_rule_for, path))
    if None in rules:
        return _twice_in_reverse(outputs, inputs, tangents)
    found = {tensor.name: tangent for tensor, tangent in zip(inputs, tangents, strict=True)}
    for operation, rule in zip(path, filter(None, rules), strict=True):
        results = rule(operation, [found.get(tensor.name) for tensor in operation.inputs])
        pairs = zip(operation.outputs, results, strict=True)
        found |= {tensor.name: result for tensor, result in pairs if _is_real(tensor)}
    return [found.get(tensor.name) for tensor in outputs]


def _between(inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]) -> list[tf.Operation]:
    """The operations that carry a change of the inputs to the outputs, in order."""
    changing, reached = {tensor.name for tensor in inputs}, []
    for operation in _in_order(inputs[0].graph):
        results = {tensor.name for tensor in operation.outputs if _is_real(tensor)}
        is_reached = any(tensor.name in changing for tensor in operation.inputs)
        if results and is_reached and operation.type not in _CONSTANT:
            changing |= results
            reached.append(operation)
    needed = {tensor.op for tensor in outputs}
    for operation in reversed(reached):
        if operation in needed:
            needed |= {tensor.op for tensor in operation.inputs}
    return [operation for operation in reached if operation in needed]


def _rule_for(operation: tf.Operation) -> _Rule | None:
    if operation.type == "MaxPool":
        is_plain = operation.get_attr("data_format") == b"NHWC"
        return _max_pool if is_plain and operation.inputs[0].shape[1:].is_fully_defined() else None
    kinds: list[tuple[Any, _Rule]] = [
        (_LINEAR, _linear),
        (_BILINEAR, _bilinear),
        (_SLOPES, _elementwise),
        (("Softmax",), _softmax),
    ]
    return next((rule for types, rule in kinds if operation.type in types), None)


def _linear(operation: tf.Operation, tangents: list[_Tangent]) -> list[tf.Tensor]:
    inputs = [
        tangent if tangent is not None else tf.zeros_like(value) if _is_real(value) else value
        for value, tangent in zip(operation.inputs, tangents, strict=True)
    ]
    return list(_copy_operation(operation, inputs).outputs)


def _bilinear(operation: tf.Operation, tangents: list[_Tangent]) -> list[tf.Tensor]:
    values = list(operation.inputs)
    terms = [
        _copy_operation(operation, [*values[:i], tangent, *values[i + 1 :]]).outputs[0]
        for i, tangent in enumerate(tangents)
        if tangent is not None
    ]
    return [sum(terms[1:], terms[0])]


def _elementwise(operation: tf.Operation, tangents: list[_Tangent]) -> list[tf.Tensor]:
    slopes = _SLOPES[operation.type](*operation.inputs, *operation.outputs)
    terms = [slope * t for slope, t in zip(slopes, tangents, strict=True) if t is not None]
    return [sum(terms[1:], terms[0])]


def _softmax(operation: tf.Operation, tangents: list[_Tangent]) -> list[tf.Tensor]:
    [shares], [tangent] = operation.outputs, tangents
    return [shares * (tangent - tf.reduce_sum(shares * tangent, -1, keepdims=True))]


def _max_pool(operation: tf.Operation, tangents: list[_Tangent]) -> list[tf.Tensor]:
    """The tangent at the first place in each window that holds its maximum."""
    [values], [pooled] = operation.inputs, operation.outputs
    window, strides = (operation.get_attr(name)[1:3] for name in ("ksize", "strides"))
    spans = [(n - 1) * stride + 1 for n, stride in zip(pooled.shape[1:3], strides, strict=True)]
    extra = [
        max(s + w - 1 - n, 0) for s, w, n in zip(spans, window, values.shape[1:3], strict=True)
    ]
    padding = [[0, 0], *([each // 2, each - each // 2] for each in extra), [0, 0]]
    tangent: tf.Tensor = tangents[0]
    if any(extra):
        values = tf.pad(values, padding, constant_values=values.dtype.min)
        tangent = tf.pad(tangent, padding)
    found = None
    for start in reversed(list(itertools.product(*map(range, window)))):
        ranges = zip(start, spans, strides, strict=True)
        place = slice(None), *(slice(first, first + span, step) for first, span, step in ranges)
        here = tangent[place]
        found = here if found is None else tf.where(tf.equal(values[place], pooled), here, found)
    return [found]


def _twice_in_reverse(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], tangents: Sequence[tf.Tensor]
) -> list[_Tangent]:
    """J'u is linear in u, and the transpose of that map is J."""
    dummies = [tf.identity(tf.zeros_like(output)) for output in outputs]
    pairs = zip(tf.gradients(outputs, list(inputs), dummies), tangents, strict=True)
    known = [(tf.convert_to_tensor(back), tangent) for back, tangent in pairs if back is not None]
    backs, directions = map(list, zip(*known, strict=True))
    found = tf.gradients(backs, dummies, directions)
    return [
        None if each is None else tf.ensure_shape(tf.convert_to_tensor(each), output.shape)
        for each, output in zip(found, outputs, strict=True)
    ]


def _one_if(condition: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return tf.cast(condition, like.dtype)


def _is_real(tensor: tf.Tensor) -> bool:
    """Whether the tensor can have a derivative. A variant may be a list of such tensors."""
    return tensor.dtype.is_floating or tensor.dtype.is_complex or tensor.dtype == tf.variant


def _erfc(x: tf.Tensor) -> tf.Tensor:
    sign = tf.where(x < 0, -1.0, 1.0)  # The gradient of `abs` would be wrong at zero.
    t = 1 / (1 + _ERFC_RATE * sign * x)
    return 1 - sign + sign * tf.math.polyval(list(_ERFC_POLYNOMIAL), t) * tf.exp(-x * x)


def _expm1(x: tf.Tensor) -> tf.Tensor:
    return tf.tanh(x / 2) * (tf.exp(x) + 1)


def _asinh(x: tf.Tensor) -> tf.Tensor:
    sign = 1 - 2 * tf.cast(x < 0, x.dtype)
    return sign * tf.math.log(sign * x + tf.sqrt(1 + x * x))


# For `Program.replay`: the operations of GELU, CELU and tables that ONNX or LiteRT lacks.
EXPORT_SUBSTITUTES: dict[str, Callable[..., tf.Tensor]] = {
    "Asinh": _asinh,
    "Erfc": _erfc,
    "Expm1": _expm1,
}
