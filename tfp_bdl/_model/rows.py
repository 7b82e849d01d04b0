"""Whether a model treats each row of a batch alone, so that added rows change no other's outputs.

No trial could show that for all inputs. So it is read from the model's parts, and code of the
user's own counts as mixing the rows.
"""

from typing import Any

import keras

from tfp_bdl._keras import is_users_layer, keras_internals

_MAY_MIX = {
    *("Lambda", "JaxLayer", "FlaxLayer", "TorchModuleWrapper", "TFSMLayer", "ServedDraws"),
    *("Attention", "AdditiveAttention"),  # Given a matrix, they attend over its rows.
    "SDEBNN",  # Its steps may adapt to the whole batch.
}
# The `keras.ops` of a functional model that are elementwise, or show any other axis that they use.
_PLAIN_OPERATIONS = {
    *("Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Negative", "Power", "Square", "Sqrt"),
    *("Exp", "Log", "Abs", "Absolute", "Maximum", "Minimum", "Clip", "Sin", "Cos", "Tanh", "Cast"),
    *("Relu", "Gelu", "Silu", "Sigmoid", "Softplus", "Softmax", "LogSoftmax", "Equal", "NotEqual"),
    *("LogicalAnd", "LogicalOr", "Any", "All", "Sum", "Mean", "Max", "Concatenate", "ExpandDims"),
}


def treats_rows_alone(model: keras.Layer) -> bool:
    layers = keras_internals.all_layers(model)
    graphs = [each for each in layers if isinstance(each, keras.Function)]
    operations = [
        op for each in graphs for op in each.operations if not isinstance(op, keras.Layer)
    ]
    return all(map(_is_plain_layer, layers)) and all(map(_is_plain_operation, operations))


def _is_plain_layer(layer: keras.Layer) -> bool:
    if is_users_layer(layer) or type(layer).__name__ in _MAY_MIX:
        return False
    activations = [value for name, value in vars(layer).items() if name.endswith("activation")]
    return all(map(_is_stock, activations)) and _spares_rows(layer) and _keeps_first_index(layer)


def _is_plain_operation(operation: keras.Operation) -> bool:
    """Broadcasting between ranks would move the rows to another axis."""
    if type(operation).__name__ not in _PLAIN_OPERATIONS or not _is_stock(type(operation)):
        return False
    shapes = _shapes(operation, "input")
    is_aligned = len(set(map(len, shapes))) == 1 and shapes[0][:1] == (None,)
    return is_aligned and _spares_rows(operation)


def _is_stock(code: Any) -> bool:
    """A layer is judged as a part of the model."""
    is_function = callable(code) and not isinstance(code, keras.Layer)
    return not is_function or getattr(code, "__module__", "").partition(".")[0] == "keras"


def _spares_rows(part: keras.Operation) -> bool:
    """Whether the rows stay on the first axis, and the part does not work along that one."""
    inputs, outputs = _shapes(part, "input"), _shapes(part, "output")
    if len({shape[:1] for shape in [*inputs, *outputs]}) > 1 or any(len(s) < 2 for s in outputs):
        return False
    rank = min(map(len, inputs), default=2)
    axes = keras.tree.flatten([vars(part).get(n, ()) for n in ("axis", "axes", "_attention_axes")])
    if isinstance(part, keras.layers.Normalization):  # Its statistics are weights.
        axes = [axis for axis in axes if axis is not None]
    return all(isinstance(axis, int) and axis != 0 and axis > -rank for axis in axes)


def _keeps_first_index(layer: keras.Layer) -> bool:
    if not isinstance(layer, keras.layers.EinsumDense):
        return True
    inputs, kernel, outputs = layer.equation.replace("->", ",").split(",")
    return inputs[0] == outputs[0] and inputs[0] not in kernel


def _shapes(part: keras.Operation, side: str) -> list[tuple[int | None, ...]]:
    """Empty for a part that is in no functional model."""
    try:
        return [tuple(each.shape) for each in keras.tree.flatten(getattr(part, side))]
    except (AttributeError, ValueError):
        return []
