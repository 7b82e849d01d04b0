"""A model that standardises a network's inputs, and gives its outputs in the targets' units.

For a plain network, the same shifts and scales can instead be folded into its weights.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl._backend import ops, replicas
from tfp_bdl._base import Nest, Tensor
from tfp_bdl._data import arrays
from tfp_bdl._keras import apply, keras_internals
from tfp_bdl._model import forward_pass, mark_preprocessed
from tfp_bdl.likelihoods import inverse_softplus, softplus

_NO_SUCH_WEIGHTS = (
    "This posterior standardises the data around the model, and no weights of the model alone "
    "compute a draw's function. Use `predict_draws` or `as_model`; or standardise the data "
    "yourself, and sample again."
)


@dataclasses.dataclass(frozen=True)
class Units:
    """The shifts and scales around a network, as JSON, with a number for each column.

    Attributes:
        inputs: By `input_keys`, the `shift` and `scale` of each input that is standardised, and
            the `padding` that marks the steps to leave as they are, if there is one.
        outputs: By its position, the `shift`, `scale` and `is_softplus` of each head with units.
    """

    inputs: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    outputs: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs)


@keras.saving.register_keras_serializable("tfp_bdl")
class InUnits(keras.Model):
    """Wraps a network whose inputs and outputs are near unit scale. It adds no weights."""

    def __init__(self, network: keras.Model, units: Units, **kwargs: Any) -> None:
        super().__init__(**{"dtype": network.variable_dtype, **kwargs, "autocast": False})
        self.network, self.units = network, units
        self.output_names = getattr(network, "output_names", None)
        self._heads = {key: _ToUnits(units.outputs[key]) for key in units.outputs}
        self.run_eagerly, self.jit_compile = network.run_eagerly, network.jit_compile
        self.built = True

    @property
    def preprocessor(self) -> Any:
        """A keras-hub task's preprocessor, which runs before the inputs are standardised."""
        return self.network.preprocessor

    @property
    def preprocess_samples(self) -> Any:
        return self.network.preprocess_samples

    def call(self, inputs: Nest, training: bool | None = None) -> Nest:
        inputs = standardized(self.network, inputs, self.units.inputs)
        outputs = self.network(inputs, training=training)
        heads = [
            self._heads[str(index)](head) if str(index) in self._heads else head
            for index, head in enumerate(keras.tree.flatten(outputs))
        ]
        return keras.tree.pack_sequence_as(outputs, heads)

    def get_config(self) -> dict[str, Any]:
        network = keras.saving.serialize_keras_object(self.network)
        return {"name": self.name, "network": network, "units": dataclasses.asdict(self.units)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        network = keras.saving.deserialize_keras_object(config["network"])
        return cls(network, Units(**config["units"]), name=config["name"])

    def get_build_config(self) -> None:
        """None, since the network is rebuilt from its own build config."""


class _ToUnits(keras.Layer):
    """A layer, so that Keras carries a head's mask past it."""

    def __init__(self, scaling: Mapping[str, Any]) -> None:
        super().__init__(autocast=False)
        self._scaling = tuple(np.array(scaling[key]) for key in ("shift", "scale", "is_softplus"))
        self.supports_masking = self.built = True

    def call(self, head: Tensor) -> Tensor:
        return _in_units(head, *self._scaling)


def wrap_in_units(model: keras.Model, units: Units) -> keras.Model:
    if not units or isinstance(model, InUnits):
        return model
    with replicas.scope_of(model):
        return InUnits(model, units)


def network_of(model: keras.Layer) -> keras.Layer:
    return model.network if isinstance(model, InUnits) else model


def units_of(model: keras.Layer) -> Units:
    return model.units if isinstance(model, InUnits) else Units()


def input_keys(model: keras.Layer, x: Nest) -> list[str]:
    """A key for each array of `x`, the same whether an input is given by position or by name."""
    paths = ["/".join(map(str, path)) or "0" for path, _ in keras.tree.flatten_with_path(x)]
    declared = model.inputs if isinstance(model, keras.Function) else []
    if not declared or isinstance(model.input, Mapping) or not isinstance(x, Mapping):
        return paths
    positions = {tensor.name: str(index) for index, tensor in enumerate(declared)}
    return [positions.get(path, path) for path in paths]


def standardized(model: keras.Layer, x: Nest, scalings: Mapping[str, Any]) -> Nest:
    pairs = zip(keras.tree.flatten(x), input_keys(model, x), strict=True)
    leaves = [_standardized(leaf, scalings.get(key)) for leaf, key in pairs]
    return keras.tree.pack_sequence_as(x, leaves)


def _standardized(x: Tensor, scaling: Mapping[str, Any] | None) -> Tensor:
    if scaling is None or x is None:
        return x
    x = _as_float(x)
    if len(scaling["scale"]) not in (1, x.shape[-1]):
        raise ValueError(
            f"The inputs must have the {len(scaling['scale'])} columns of training on their last "
            f"axis. Received: shape {tuple(x.shape)}"
        )
    shift, scale = (ops.cast(np.array(scaling[key]), x.dtype) for key in ("shift", "scale"))
    if scaling.get("padding") is None:
        return (x - shift) / scale
    is_padding = ops.all(ops.equal(x, scaling["padding"]), -1)[..., None]
    return ops.where(is_padding, x, (x - shift) / scale)


def _in_units(
    head: Tensor, shift: np.ndarray, scale: np.ndarray, is_softplus: np.ndarray
) -> Tensor:
    """Where a likelihood takes the softplus of an output, it is the softplus that is scaled."""
    head = _as_float(head)
    shift, scale = ops.cast(shift, head.dtype), ops.cast(scale, head.dtype)
    if not is_softplus.any():
        return shift + scale * head
    spread = scale * softplus(ops.maximum(head, -40.0))
    return ops.where(is_softplus, inverse_softplus(spread), shift + scale * head)


def _as_float(values: Tensor) -> Tensor:
    """Half precision would round a price or a year."""
    return values if ops.dtype_of(values) == "float64" else ops.cast(values, "float32")


def weights_in_users_model(model: keras.Layer, weights: list[np.ndarray]) -> list[np.ndarray]:
    """The weights with which the bare network computes what `model` does with `weights`.

    The units are folded into its first and last layers, and the result is checked on a few inputs.
    """
    network, units = network_of(model), units_of(model)
    if not units:
        return weights
    declared = getattr(network, "inputs", None) or []
    layers = [each for each in keras_internals.all_layers(network) if hasattr(each, "bias")]
    # Keras lists a nested model's layers backwards, but not its weights.
    order = {id(variable): position for position, variable in enumerate(network.weights)}
    layers.sort(key=lambda layer: min((order[id(v)] for v in layer.weights), default=0))
    if len(declared) != 1 or not layers or len(units.outputs) > 1:
        raise ValueError(_NO_SUCH_WEIGHTS)
    folded = {
        id(v): each.astype(np.float64) for v, each in zip(model.weights, weights, strict=True)
    }
    x = np.random.default_rng(0).random([size or 16 for size in declared[0].shape])
    try:
        for scaling in units.inputs.values():
            shift, scale = np.array(scaling["shift"]), np.array(scaling["scale"])
            _fold_input(folded, layers[0], shift, scale)
            x = shift + scale * x
        for scaling in units.outputs.values():
            _fold_output(folded, layers[-1], model, *map(np.array, scaling.values()))
    except (KeyError, ValueError, AttributeError):
        raise ValueError(_NO_SUCH_WEIGHTS) from None
    found = [each.astype(old.dtype) for each, old in zip(folded.values(), weights, strict=True)]
    wanted, given = _outputs(model, weights, x), _outputs(network, found, x)
    if not np.allclose(given, wanted, 1e-5, 1e-2 * wanted.std(axis=0).max()):
        raise ValueError(_NO_SUCH_WEIGHTS)
    return found


def _fold_input(
    weights: dict[int, np.ndarray], layer: keras.Layer, shift: np.ndarray, scale: np.ndarray
) -> None:
    kernel, bias = _kernel_and_bias_ids(layer)
    weights[kernel] = weights[kernel] / scale[:, np.newaxis]
    if shift.any():
        offsets = weights[kernel] * shift[:, np.newaxis]
        weights[bias] = weights[bias] - offsets.reshape(-1, offsets.shape[-1]).sum(axis=0)


def _fold_output(
    weights: dict[int, np.ndarray],
    layer: keras.Layer,
    model: keras.Layer,
    shift: np.ndarray,
    scale: np.ndarray,
    is_softplus: np.ndarray,
) -> None:
    kernel, bias = _kernel_and_bias_ids(layer)
    count = weights[kernel].shape[-1]
    weights[kernel] = weights[kernel] * scale[:count]
    if bias in weights:
        weights[bias] = weights[bias] * scale[:count] + shift[:count]
    for key in (id(each) for each in model.weights if each.name == "raw_scale"):
        rest = shift[count:], scale[count:], is_softplus[count:]
        weights[key] = np.asarray(_in_units(weights[key], *rest))


def _kernel_and_bias_ids(layer: keras.Layer) -> tuple[int, int]:
    return id(keras_internals.own_weights(layer)[0]), id(layer.bias)


def _outputs(model: keras.Layer, weights: list[np.ndarray], x: np.ndarray) -> np.ndarray:
    values, inputs = arrays.as_tensors(weights), arrays.as_tensors(x.astype(np.float32))
    forward = forward_pass(mark_preprocessed(inputs), training=False)
    heads = keras.tree.flatten(apply(model, model.weights, values, forward).outputs)
    return np.hstack([np.reshape(head, (len(x), -1)) for head in heads])
