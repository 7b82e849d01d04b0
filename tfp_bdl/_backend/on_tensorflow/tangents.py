"""Forward-mode derivatives of the graph that is being traced.

TensorFlow's own are made of gradient kernels, which LiteRT and ONNX lack, and fail in loops. So the
usual operations have rules here, and a graph with any other is differentiated twice in reverse.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tfp_bdl._backend.on_tensorflow.graphs import in_order
from tfp_bdl._backend.on_tensorflow.internals import copy_operation

Tangent: TypeAlias = tf.Tensor | None
_Rule = Callable[[tf.Operation, list[Tangent]], list[tf.Tensor]]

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


def push_forward(
    outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], tangents: Sequence[tf.Tensor]
) -> list[Tangent]:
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
    for operation in in_order(inputs[0].graph):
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


def _linear(operation: tf.Operation, tangents: list[Tangent]) -> list[tf.Tensor]:
    inputs = [
        tangent if tangent is not None else tf.zeros_like(value) if _is_real(value) else value
        for value, tangent in zip(operation.inputs, tangents, strict=True)
    ]
    return list(copy_operation(operation, inputs).outputs)


def _bilinear(operation: tf.Operation, tangents: list[Tangent]) -> list[tf.Tensor]:
    values = list(operation.inputs)
    terms = [
        copy_operation(operation, [*values[:i], tangent, *values[i + 1 :]]).outputs[0]
        for i, tangent in enumerate(tangents)
        if tangent is not None
    ]
    return [sum(terms[1:], terms[0])]


def _elementwise(operation: tf.Operation, tangents: list[Tangent]) -> list[tf.Tensor]:
    slopes = _SLOPES[operation.type](*operation.inputs, *operation.outputs)
    terms = [slope * t for slope, t in zip(slopes, tangents, strict=True) if t is not None]
    return [sum(terms[1:], terms[0])]


def _softmax(operation: tf.Operation, tangents: list[Tangent]) -> list[tf.Tensor]:
    [shares], [tangent] = operation.outputs, tangents
    return [shares * (tangent - tf.reduce_sum(shares * tangent, -1, keepdims=True))]


def _max_pool(operation: tf.Operation, tangents: list[Tangent]) -> list[tf.Tensor]:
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
) -> list[Tangent]:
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
    """A variant may be a list of such tensors."""
    return tensor.dtype.is_floating or tensor.dtype.is_complex or tensor.dtype == tf.variant
